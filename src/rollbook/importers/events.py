"""Every scalar and text of a TensorBoard event file, in the order written."""

import itertools
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

from rollbook.errors import InputError
from rollbook.importers.log import LARGEST_STEP, Points
from rollbook.sinks.events import masked_checksums
from rollbook.sinks.update import Text
from rollbook.text import counted

HEADER = struct.Struct("<Q4s")
BATCH_BYTES = 1 << 20


@dataclass
class EventFile:
    path: Path
    started: float = np.nan
    scalars: dict[str, Points] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)
    hparams: dict[str, Any] = field(default_factory=dict)
    purge_step: int | None = None  # Where the writer said that it took over from an earlier one.


def read_events(path: Path, notes: list[str]) -> EventFile:
    found, parse = EventFile(path), Event.FromString
    columns: dict[str, array[float]] = {}  # Step, time and value, point after point.
    with path.open("rb") as file:
        records = itertools.chain.from_iterable(_intact_records(file, path, notes))
        try:
            if first := next(records, b""):
                found.started = parse(first).wall_time
            for record in itertools.chain([first], records):
                event = parse(record)  # A reused message would keep the memory of every record.
                values = event.summary.value[:]
                if not values and event.session_log.status == SessionLog.START:
                    found.purge_step = event.step
                for value in values:
                    number = value.simple_value
                    if not number and (number := _other_value(value, event, found)) is None:
                        continue
                    point = [event.step, event.wall_time, number]
                    try:
                        columns[value.tag].fromlist(point)
                    except KeyError:
                        columns[value.tag] = array("d", point)
        except DecodeError:
            raise InputError(f"{path} holds records that are not TensorBoard events") from None
    for tag, column in columns.items():
        steps, times, numbers = np.frombuffer(column).reshape(-1, 3).T
        found.scalars[tag] = Points(steps.clip(0, LARGEST_STEP).astype(np.int64), times, numbers)
    return found


def _other_value(value: Any, event: Any, found: EventFile) -> float | None:
    """A zero, or a scalar written as a tensor. Text and hyperparameters are put in `found`."""
    if value.HasField("simple_value"):
        return 0.0
    plugin, tensor = value.metadata.plugin_data, value.tensor
    if plugin.plugin_name == "hparams":
        given = HParamsPluginData.FromString(plugin.content).session_start_info.hparams
        found.hparams |= {
            name: setting
            for name in sorted(given)
            for _, setting in given[name].ListFields()
            if isinstance(setting, bool | float | str)
        }
    elif plugin.plugin_name == "text":
        text = b"\n".join(tensor.string_val).decode(errors="replace")
        tag = value.tag.removesuffix("/text_summary")
        found.texts.append(Text(event.step, event.wall_time, tag, text))
    elif tensor.dtype not in (0, DT_STRING) and not tensor.tensor_shape.dim:
        return float(make_ndarray(tensor))
    return None


def _intact_records(file: BinaryIO, path: Path, notes: list[str]) -> Iterator[list[bytes]]:
    """Batches of the records whose checksums hold."""
    sizes: dict[bytes, int] = {}  # Few headers differ, so each is checked once.
    data, unread, damaged = b"", path.stat().st_size, 0
    total, wanted = unread, BATCH_BYTES
    while wanted and (more := file.read(min(wanted, unread))):
        data, unread, wanted = data + more, unread - len(more), BATCH_BYTES
        records, checksums, start, end = [], [], 0, len(data)
        while (body := start + HEADER.size) <= end:
            header = data[start:body]
            if (size := sizes.get(header)) is None:
                size, checksum = HEADER.unpack(header)
                if [checksum] != masked_checksums([header[:8]]):
                    wanted = 0
                    break
                sizes[header] = size
            if (stop := body + size) + 4 > end:
                wanted += size
                break
            start = stop + 4
            records.append(data[body:stop])
            checksums.append(data[stop:start])
        data = data[start:]
        if (computed := masked_checksums(records)) != checksums:
            intact = [a == b for a, b in zip(computed, checksums, strict=True)]
            records = list(itertools.compress(records, intact))
            damaged += intact.count(False)
        yield records

    if damaged:
        notes.append(f"{path.name}: left out {counted(damaged, 'damaged record')}")
    left = len(data) + unread
    if not wanted and data.strip(b"\0"):  # A crash can leave zeros, but nothing else.
        if left == total:
            raise InputError(f"{path} is not a TensorBoard event file")
        notes.append(
            f"{path.name} is damaged at byte {total - left:,}; "
            f"the {left / total:.0%} of it that follows could not be read"
        )
    elif left:
        notes.append(f"{path.name}: ignored a torn tail of {counted(left, 'byte')}")
