"""The append-only files that hold a live run's rows.

A commit is a header (payload length, CRC32C), then the payload: a line of JSON with the run's
counters and each table's size, then one Arrow stream per table. Tables and counters land together
or not at all, so the books balance after any crash. A journal holds all of its rank's rows, those
of earlier attempts too.

A slow env makes 172,800 commits a day of a few rows each. So that size and reading time follow the
rows, small commits go to a tail file, and a full tail is appended to the journal as one commit. A
tail is named after the length of the journal that it follows on from, so that append retires it.
"""

import json
import os
import shutil
import struct
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import pyarrow as pa

from rollbook.runs.folder import replacing, sync_folder
from rollbook.runs.state import RunState
from rollbook.runs.tables import Tables, stacked

MAX_TAIL_COMMITS = 128
MAX_TAIL_BYTES = 1 << 20
MAX_COPIED_BYTES = 4 * MAX_TAIL_BYTES  # A reader of a larger file keeps it open.
_HEADER = struct.Struct("<QI")
_OPENING = b'{"state": {'
OpenRows = dict[str, list[object]] | None  # The open episodes by column, if there are few.


class Chunk(NamedTuple):
    """Rows that follow on from the chunk before, and the counters after them."""

    state: RunState
    tables: Tables
    open_rows: OpenRows = None


def joined_chunks(chunks: Sequence[Chunk]) -> Chunk:
    names = dict.fromkeys(name for chunk in chunks for name in chunk.tables)
    parts = {name: [each.tables[name] for each in chunks if name in each.tables] for name in names}
    return chunks[-1]._replace(tables={n: stacked(n, p).combine_chunks() for n, p in parts.items()})


def encode(chunk: Chunk) -> bytes:
    streams = {}
    for name, table in chunk.tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        streams[name] = sink.getvalue()
    sizes = {name: stream.size for name, stream in streams.items()}
    head = json.dumps({"state": chunk.state.to_json(), "sizes": sizes, "open": chunk.open_rows})
    payload = b"".join([head.encode(), b"\n", *streams.values()])
    return _HEADER.pack(len(payload), google_crc32c.value(payload)) + payload


def _tail_of(journal: Path, length: int) -> Path:
    return journal.with_suffix(f".{length}.tail")


class _AppendedFile:
    def __init__(self, path: Path):
        path.touch()
        self.file = FileIO(path, "r+")
        self.length = path.stat().st_size
        sync_folder(path.parent)

    def append(self, commit: bytes) -> None:
        """Write and sync. After a failure, the same commit can be tried again."""
        self.file.seek(self.length)
        unwritten = memoryview(commit)
        while unwritten:
            unwritten = unwritten[self.file.write(unwritten) :]
        os.fsync(self.file.fileno())
        self.length += len(commit)


class JournalWriter:
    """`path` is a function because the run's folder may be moved."""

    def __init__(self, path: Callable[[], Path]):
        path().parent.mkdir(exist_ok=True)
        self._path, self._journal = path, _AppendedFile(path())
        self._tail: _AppendedFile | None = None
        self._in_tail: list[Chunk] = []

    @property
    def path(self) -> Path:
        return self._path()

    def append(self, chunk: Chunk) -> None:
        """Write and sync. After a failure, the same chunk can be tried again."""
        commit, tail = encode(chunk), _tail_of(self.path, self._journal.length)
        size = len(commit) + (self._tail.length if self._tail else 0)
        if size <= MAX_TAIL_BYTES and len(self._in_tail) < MAX_TAIL_COMMITS:
            if self._tail is None:
                tail.unlink(missing_ok=True)
                self._tail = _AppendedFile(tail)
            self._tail.append(commit)
            self._in_tail.append(chunk)
            return
        self._journal.append(
            encode(joined_chunks([*self._in_tail, chunk])) if self._tail else commit
        )
        self._close_tail()
        self._in_tail = []
        with suppress(OSError):  # If it stays, no reader takes it.
            tail.unlink()

    def write_again(self) -> None:
        """Into a new folder, from the files that are still open, if the old one is gone."""
        with replacing(self.path) as file:
            self._journal.file.truncate(self._journal.length)
            self._journal.file.seek(0)
            shutil.copyfileobj(self._journal.file, file)
            file.writelines(map(encode, self._in_tail))
        self.close()
        self._journal, self._in_tail = _AppendedFile(self.path), []

    def touch(self) -> None:
        """Show readers that the writer is alive."""
        os.utime(self.path)

    def close(self) -> None:
        self._journal.file.close()
        self._close_tail()

    def _close_tail(self) -> None:
        if self._tail:
            self._tail.file.close()
        self._tail = None


class Commit:
    """A commit that has passed its checksum. Its rows stay in the file until they are asked for."""

    def __init__(self, file: pa.NativeFile, start: int, payload: bytes):
        line = payload[: payload.index(b"\n") + 1]
        self._file, self._head = file, json.loads(line)
        self.end = start + len(line)
        self.streams: dict[str, tuple[int, int]] = {}  # Each table's size and offset.
        for name, size in self._head["sizes"].items():
            self.streams[name] = size, self.end
            self.end += size

    @property
    def state(self) -> RunState:
        return RunState.from_json(self._head["state"])

    def schema(self, name: str) -> pa.Schema:
        return self._reader(name).schema

    def table(self, name: str) -> pa.Table:
        return self._reader(name).read_all()

    def chunk(self, only: str | None = None) -> Chunk:
        tables = {name: self.table(name) for name in self.streams if only in (None, name)}
        return Chunk(self.state, tables, self._head.get("open"))

    def _reader(self, name: str) -> pa.RecordBatchStreamReader:
        return pa.ipc.open_stream(self._file.read_at(*self.streams[name]))


class JournalReader:
    """Gives each row once, however often it is asked while the journal grows."""

    def __init__(self, path: Callable[[], Path]):
        self._path = path
        self._position = self._tail_position = 0
        self._from_tail: Counter[str] = Counter()  # Rows given, which the journal will repeat.

    def commits(self) -> Iterator[tuple[Commit, bool]]:
        """The new commits, each with whether it is in the tail."""
        while True:
            path = self._path()
            journal = pa.OSFile(os.fsencode(path))
            length = journal.size()
            for commit in _commits_in(journal, self._position, path):
                self._position, self._tail_position = commit.end, 0
                yield commit, False
            try:
                tail = pa.BufferReader(_tail_of(self._path(), self._position).read_bytes())
                break
            except FileNotFoundError:
                if self._path().stat().st_size == length:  # Else it has just joined the journal.
                    return
        for commit in _commits_in(tail, self._tail_position, _tail_of(path, self._position)):
            self._tail_position = commit.end
            yield commit, True

    def chunks(self) -> Iterator[Chunk]:
        """The rows that are new since the last call."""
        for commit, in_tail in self.commits():
            chunk = commit.chunk()
            if in_tail:
                self._from_tail.update({name: len(part) for name, part in chunk.tables.items()})
            elif self._from_tail:
                rest = {name: part[self._from_tail[name] :] for name, part in chunk.tables.items()}
                chunk = chunk._replace(tables={name: p for name, p in rest.items() if len(p)})
                self._from_tail.clear()
            yield chunk


def read_commits(path: Path) -> Iterator[Commit]:
    return (commit for commit, _ in JournalReader(lambda: path).commits())


def read_chunks(path: Path) -> Iterator[Chunk]:
    return map(Commit.chunk, read_commits(path))


def gathered(chunks: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """Many small chunks as a few of about this many rows, or fewer if the rows are large."""
    waiting: list[Chunk] = []
    count = size = 0
    for chunk in chunks:
        waiting.append(chunk)
        count += sum(map(len, chunk.tables.values()))
        size += sum(part.nbytes for part in chunk.tables.values())
        if count >= rows or size >= 64 * MAX_TAIL_BYTES or len(waiting) >= 8 * MAX_TAIL_COMMITS:
            yield joined_chunks(waiting)
            waiting, count, size = [], 0, 0
    if waiting:
        yield joined_chunks(waiting)


def _commits_in(file: pa.NativeFile, position: int, path: Path) -> Iterator[Commit]:
    """Every whole commit. A torn last one is what a crash or a live writer leaves."""
    size = file.size()
    if position == 0 and size <= MAX_COPIED_BYTES:  # A thousand runs must not need as many files.
        file = pa.BufferReader(file.read_at(size, 0))
    while (start := position + _HEADER.size) <= size:
        length, checksum = _HEADER.unpack(file.read_at(_HEADER.size, position))
        if not 0 < length <= size - start:
            # A torn commit holds one opening at most, and that comes first.
            if _OPENING in file.read_at(size - start, start)[1:]:
                _warn_of_damage(path, position)
            return
        payload = file.read_at(length, start)
        if google_crc32c.value(payload) != checksum:
            if start + length < size:
                _warn_of_damage(path, position)
            return
        yield Commit(file, start, payload)
        position = start + length


def _warn_of_damage(path: Path, position: int) -> None:
    warnings.warn(f"{path} is damaged at byte {position:,}; later rows are left out", stacklevel=3)
