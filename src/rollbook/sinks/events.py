"""TensorBoard's file format: events as bytes, and the checksummed records that hold them."""

import itertools
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from time import time as unix_time
from typing import BinaryIO

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR
from tensorboard.compat.proto.types_pb2 import DT_STRING

from rollbook.episodes.table import Array

EVENT_FILES = "events.out.tfevents.*.rollbook"
# An event opens with a key and 8 bytes of time, then a key and its step, at 7 bits a byte.
_TIME, _STEP = slice(1, 9), 10
_SHIFTS = 7 * np.arange(9, dtype=np.int64)
_WIDER_FROM = 1 << _SHIFTS


def new_event_file(folder: Path) -> BinaryIO:
    """A file with a new name, as a running server reads a known one only from where it left off.

    TensorBoard's Python loader follows only the file whose name sorts last. Other writers' names
    go on with digits, so a letter keeps this one live beside theirs.
    """
    folder.mkdir(exist_ok=True)
    return (folder / EVENT_FILES.replace("*", f"t{unix_time():.6f}")).open("wb")


def opening_event(time: float) -> bytes:
    return bytes(Event(wall_time=time, file_version="brain.Event:2").SerializeToString())


def scalar_events(tags: tuple[str, ...], steps: Array, times: Array, values: Array) -> list[bytes]:
    """One event for each of the rising `steps`, with its row of `values` under the `tags`.

    Protobuf lays out one event, and NumPy fills in the copies, several times faster.
    """
    with np.errstate(over="ignore"):
        value_bytes = np.ascontiguousarray(values, "<f4").view(np.uint8)
    time_bytes = np.ascontiguousarray(times[:, None], "<f8").view(np.uint8)
    edges, events = [0, *steps.searchsorted(_WIDER_FROM).tolist(), len(steps)], []
    for width, (start, stop) in enumerate(itertools.pairwise(edges)):
        if start < stop:
            template, value_places = _template(tags, width)
            rows = template[None].repeat(stop - start, axis=0)
            rows[:, _TIME] = time_bytes[start:stop]
            digits = (steps[start:stop, None] >> _SHIFTS[:width]) & 0x7F
            rows[:, _STEP : _STEP + width] = digits | (template[_STEP : _STEP + width] & 0x80)
            rows[:, value_places] = value_bytes[start:stop]
            events += rows.view(f"V{len(template)}").ravel().tolist()
    return events


@lru_cache(4096)
def _template(tags: tuple[str, ...], step_width: int) -> tuple[Array, Array]:
    """The bytes of an event whose step takes this many, and which of them hold its values."""

    def encoded(value: float) -> Array:
        event = Event(wall_time=1, step=128**step_width - 1)
        for tag in tags:
            event.summary.value.add(tag=tag, simple_value=value)
        return np.frombuffer(event.SerializeToString(), np.uint8)

    template = encoded(0)
    return template, np.flatnonzero(template != encoded(1 / 3))  # No byte of a third is zero.


def labelled(event: bytes, name: str, description: str) -> bytes:
    """The event, with a label that TensorBoard then shows on its first tag's whole curve."""
    parsed = Event.FromString(event)
    label = parsed.summary.value[0].metadata
    label.plugin_data.plugin_name, label.data_class = "scalars", DATA_CLASS_SCALAR
    label.display_name, label.summary_description = name, description
    return bytes(parsed.SerializeToString())


def text_event(tag: str, step: int, time: float, text: str) -> bytes:
    event = Event(step=step, wall_time=time)
    value = event.summary.value.add(tag=f"{tag}/text_summary")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(text.encode())
    return bytes(event.SerializeToString())


def as_records(events: Sequence[bytes]) -> bytes:
    framed = zip(map(_header, map(len, events)), events, masked_checksums(events), strict=True)
    return b"".join(itertools.chain.from_iterable(framed))


@cache
def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + masked_checksums([packed])[0]


def masked_checksums(records: Sequence[bytes]) -> list[bytes]:
    crc = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    masked = ((crc >> np.uint32(15)) | (crc << np.uint32(17))) + np.uint32(0xA282EAD8)
    checksums: list[bytes] = masked.astype("<u4").view("V4").tolist()
    return checksums
