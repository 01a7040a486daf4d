"""The append-only file that holds a live run's rows.

A commit is a header (payload length, CRC32C), then the payload: a line of JSON with the run's
counters and each table's size, then one Arrow stream per table. Tables and counters land together
or not at all, so the books balance after any crash. A journal holds all of its rank's rows, those
of earlier attempts too.
"""

import json
import os
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import pyarrow as pa

from rollbook.runs.folder import sync_folder
from rollbook.runs.state import RunState
from rollbook.runs.tables import Tables

_HEADER = struct.Struct("<QI")
_OPENING = b'{"state": {'
OpenRows = dict[str, list[Any]] | None  # The open episodes by column, if there are few.


class Chunk(NamedTuple):
    """Rows that follow on from the chunk before, and the counters after them."""

    state: RunState
    tables: Tables
    open_rows: OpenRows = None


class Commit(NamedTuple):
    state: RunState
    streams: dict[str, pa.Buffer]
    open_rows: OpenRows
    end: int

    def table(self, name: str) -> pa.Table:
        return pa.ipc.open_stream(self.streams[name]).read_all()

    def chunk(self, only: str | None = None) -> Chunk:
        """With copies of the rows, or a small table that waits would keep its whole commit."""
        tables = {
            name: pa.ipc.open_stream(stream.to_pybytes()).read_all()
            for name, stream in self.streams.items()
            if only in (None, name)
        }
        return Chunk(self.state, tables, self.open_rows)


def encode(chunk: Chunk) -> bytes:
    streams = {}
    for name, table in chunk.tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        streams[name] = sink.getvalue()
    sizes = {name: stream.size for name, stream in streams.items()}
    head = json.dumps({"state": chunk.state.to_json(), "sizes": sizes, "open": chunk.open_rows})
    # Arrow reads its buffers in place, so they start on a multiple of 8.
    head += " " * (-(len(head) + 1) % 8) + "\n"
    payload = b"".join([head.encode(), *streams.values()])
    return _HEADER.pack(len(payload), google_crc32c.value(payload)) + payload


class JournalWriter:
    def __init__(self, path: Path):
        path.parent.mkdir(exist_ok=True)
        self.path = path
        path.touch()
        self._file = path.open("r+b", buffering=0)
        self.position = path.stat().st_size
        sync_folder(path.parent)

    def append(self, commit: bytes) -> None:
        """Write and sync. After a failure, the same commit can be tried again."""
        self._file.seek(self.position)
        unwritten = memoryview(commit)
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        os.fsync(self._file.fileno())
        self.position += len(commit)

    def touch(self) -> None:
        """Show readers that the writer is alive."""
        os.utime(self.path)

    def close(self) -> None:
        self._file.close()


def read_chunks(path: Path) -> Iterator[Chunk]:
    return map(Commit.chunk, read_commits(path))


def read_commits(path: Path, position: int = 0) -> Iterator[Commit]:
    """Every whole commit. A torn tail is what a crash or a live writer leaves, and is ignored."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(position)
        while (start := file.tell()) + _HEADER.size <= size:
            length, checksum = _HEADER.unpack(file.read(_HEADER.size))
            if not 0 < length <= size - file.tell():
                # A torn tail holds one commit's opening at most, and that comes first.
                if _OPENING in file.read(size - file.tell())[1:]:
                    _warn_of_damage(path, start)
                return
            payload = file.read(length)
            if google_crc32c.value(payload) != checksum:
                if file.tell() < size:
                    _warn_of_damage(path, start)
                return
            offset = payload.index(b"\n") + 1
            head, buffer, streams = json.loads(payload[:offset]), pa.py_buffer(payload), {}
            for name, stream_size in head["sizes"].items():
                streams[name] = buffer.slice(offset, stream_size)
                offset += stream_size
            yield Commit(RunState.from_json(head["state"]), streams, head.get("open"), file.tell())


def _warn_of_damage(path: Path, position: int) -> None:
    warnings.warn(f"{path} is damaged at byte {position:,}; later rows are left out", stacklevel=3)
