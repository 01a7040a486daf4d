"""TensorBoard event files, written in bulk."""

import itertools
import shlex
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import time as unix_time
from typing import Any

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR
from tensorboard.compat.proto.types_pb2 import DT_STRING

from rollbook.episodes.table import RESERVED_NAMES, Episodes
from rollbook.sinks.points import LENGTH_TAG, RETURN_TAG, logged_points
from rollbook.sinks.update import About, FileSink, Text, Update

POINTS_SERVED = 10_000_000
_LENGTH = struct.Struct("<Q")


def tensorboard_command(folder: Path) -> str:
    # Unless told otherwise, the server keeps a random 1,000 points per curve; 0 would keep none.
    return shlex.join(
        ["tensorboard", "--logdir", str(folder), "--samples_per_plugin", f"scalars={POINTS_SERVED}"]
    )


def remove_events(folder: Path) -> None:
    for file in folder.glob("events.out.tfevents.*.rollbook"):
        file.unlink()


class TensorBoardSink(FileSink):
    """A point per episode at the episode's own step, as the server keeps one point per step."""

    def open(self, about: About) -> None:
        folder, started = about.path / "tensorboard", about.started
        folder.mkdir(exist_ok=True)
        remove_events(folder)
        self._started = started
        self._last_steps: dict[str, int] = {}
        # A running server reads a file of a known name only from where it left off.
        self._file = (folder / f"events.out.tfevents.{unix_time():.6f}.rollbook").open("wb")
        self._events: dict[tuple[str, ...], tuple[Any, list[Any]]] = {}
        self._headers: dict[int, bytes] = {}
        self._named_shaped = False
        self._write([Event(wall_time=started, file_version="brain.Event:2").SerializeToString()])

    def write(self, update: Update) -> None:
        records = self._episode_records(update.episodes)
        for step, time, values in logged_points(update):
            # A second value at one step would hide the first, so it moves on by a step.
            step = max(step, 1 + max(map(self._last_steps.get, values, itertools.repeat(-1))))
            self._last_steps.update(dict.fromkeys(values, step))
            records += self._records(tuple(values), [(step, time, *values.values())])
        records += [_text_record(text, self._started) for text in update.texts]
        self._write(records)

    def close(self) -> None:
        self._file.close()

    def _episode_records(self, episodes: Episodes) -> list[bytes]:
        if not len(episodes):
            return []
        steps, times = episodes.steps, episodes["time"]
        columns = [steps, times, episodes.returns, episodes.lengths.astype(float)]
        points = zip(*(column.tolist() for column in columns), strict=True)
        records = []
        if episodes.context.shaped and not self._named_shaped:
            self._named_shaped = True
            records.append(_named_as_shaped(next(points), self._started))
        if np.isnan(columns[-1]).any():  # An imported log may lack lengths.
            for unknown, part in itertools.groupby(points, lambda point: point[3] != point[3]):
                records += self._records(
                    [RETURN_TAG] if unknown else [RETURN_TAG, LENGTH_TAG], part
                )
        else:
            records += self._records([RETURN_TAG, LENGTH_TAG], points)
        for name in episodes.columns:
            if name in RESERVED_NAMES:
                continue
            values = episodes[name]
            if values.dtype != object or not any(isinstance(item, str) for item in values):
                values = values.astype(float)
                kept = ~np.isnan(values)
                lists = (column[kept].tolist() for column in (steps, times, values))
                records += self._records([f"columns/{name}"], zip(*lists, strict=True))
        return records

    def _records(self, tags: Sequence[str], points: Iterable[Sequence[Any]]) -> list[bytes]:
        """One event per point of (step, time, a value per tag), through one reused message."""
        key = tuple(tags)
        if key not in self._events:
            event = Event()
            self._events[key] = event, [event.summary.value.add(tag=tag) for tag in tags]
        event, slots = self._events[key]
        numbered, started, serialise = (
            list(enumerate(slots, 2)),
            self._started,
            event.SerializeToString,
        )
        records = []
        for point in points:
            event.step = point[0]
            event.wall_time = started + point[1]
            for index, slot in numbered:
                slot.simple_value = point[index]
            records.append(serialise())
        return records

    def _write(self, records: list[bytes]) -> None:
        lengths = list(map(len, records))
        for length in set(lengths) - self._headers.keys():
            packed = _LENGTH.pack(length)
            self._headers[length] = packed + masked_checksums([packed])[0]
        headers = map(self._headers.__getitem__, lengths)
        framed = zip(headers, records, masked_checksums(records), strict=True)
        self._file.write(b"".join(itertools.chain.from_iterable(framed)))
        self._file.flush()


def masked_checksums(records: list[bytes]) -> list[bytes]:
    crc = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    masked = ((crc >> np.uint32(15)) | (crc << np.uint32(17))) + np.uint32(0xA282EAD8)
    checksums: list[bytes] = masked.astype("<u4").view("V4").tolist()
    return checksums


def _text_record(text: Text, started: float) -> bytes:
    event = Event(step=text.step, wall_time=started + text.time)
    value = event.summary.value.add(tag=f"{text.tag}/text_summary")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(text.text.encode())
    return bytes(event.SerializeToString())


def _named_as_shaped(point: Sequence[Any], started: float) -> bytes:
    """The first episode's event, with the label that TensorBoard then shows on the whole curve."""
    step, time, episode_return, length = point
    event = Event(step=step, wall_time=started + time)
    label = event.summary.value.add(tag=RETURN_TAG, simple_value=episode_return).metadata
    label.plugin_data.plugin_name = "scalars"
    label.data_class = DATA_CLASS_SCALAR
    label.display_name = f"{RETURN_TAG} (shaped reward)"
    label.summary_description = "These returns are of a shaped reward, not the raw score."
    event.summary.value.add(tag=LENGTH_TAG, simple_value=length)
    return bytes(event.SerializeToString())
