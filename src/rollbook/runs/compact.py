"""Compacting journals into plain Parquet when a run closes, and the way back when it reopens."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.errors import InputError
from rollbook.masking import masked_text, secrets_in
from rollbook.runs.folder import TABLES, RunFolder, replacing
from rollbook.runs.journal import Chunk, read_chunks, read_commits
from rollbook.runs.manifest import Manifest, is_compacted, writers
from rollbook.runs.ranks import RANK_SCHEMA, Delivery, Interleaver, Merge, SharedClock, ticks_needed
from rollbook.runs.state import RunState
from rollbook.runs.tables import (
    is_superseded,
    is_training,
    joined,
    live_rows,
    stacked,
    text_columns,
    widest_schema,
    with_columns,
    without_values,
)

CHUNK_ROWS = 1 << 16
ROW_GROUP = 1 << 18
ROW_GROUP_BYTES = 1 << 26
MAX_WAITING_PARTS = 2048


def compact(folder: RunFolder, manifest: Manifest) -> None:
    """Write the tables, commit them by replacing `run.json`, then drop the journals.

    Readers use the journals until the manifest names the files, so a crash at any moment neither
    loses nor doubles a row. Memory is bounded by one row group per table.
    """
    attempt, paths = manifest["attempt"], folder.journals_of(manifest)
    folder.tidy(keep=paths.values())
    found: dict[str, dict[pa.Schema, None]] = {table: {} for table in TABLES}
    states = dict.fromkeys(paths, RunState())
    for rank, path in paths.items():
        for commit in read_commits(path):
            states[rank] = commit.state
            for table in commit.streams:
                found[table][commit.schema(table)] = None

    feeds = {rank: read_chunks(path) for rank, path in paths.items()}
    chunks: Iterable[Chunk] = feeds[0]
    state, added = states[0], []
    if len(paths) > 1:
        chunks, state, added = Merge(feeds, states), SharedClock(states).state(), [RANK_SCHEMA]
        ranks = {r: w | {"state": states[r].to_json()} for r, w in writers(manifest).items()}
        manifest = manifest | {"ranks": ranks}
    with ExitStack() as stack:
        files = {}
        for table in TABLES:
            file = stack.enter_context(replacing(folder.parquet(table, attempt)))
            files[table] = _RowGroups(file, widest_schema(table, [*added, *found[table]]))
            stack.callback(files[table].close)
        for chunk in chunks:
            for table, part in chunk.tables.items():
                files[table].add(without_values(table, part, state.unseen_columns))

    manifest = manifest | {"compacted_attempt": attempt, "tables": TABLES, "state": state.to_json()}
    folder.write_manifest(manifest)
    folder.tidy(keep=folder.files_of(manifest))


class _RowGroups:
    def __init__(self, file: BinaryIO, schema: pa.Schema):
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=text_columns(schema))
        self._parts: list[pa.Table] = []
        self._rows = self._bytes = 0

    def add(self, part: pa.Table) -> None:
        self._parts.append(part)
        self._rows += len(part)
        self._bytes += part.nbytes
        full = self._rows >= ROW_GROUP or self._bytes >= ROW_GROUP_BYTES
        if full or len(self._parts) >= MAX_WAITING_PARTS:
            self._write()

    def close(self) -> None:
        with self._writer:
            self._write()

    def _write(self) -> None:
        if self._parts:
            self._writer.write_table(joined(self._writer.schema, self._parts))
            self._parts, self._rows, self._bytes = [], 0, 0


def stored_chunks(folder: RunFolder, manifest: Manifest, rank: int) -> Iterator[Chunk]:
    """One rank's rows so far, in order and on its own clock, from its journal or from Parquet."""
    try:
        if is_compacted(manifest):
            chunks = _from_parquet(folder, manifest, rank)
        else:
            chunks = read_chunks(folder.journals_of(manifest)[rank])
        for chunk in chunks:
            if "texts" in chunk.tables:
                chunk.tables["texts"] = masked_texts(folder, chunk.tables["texts"])
            yield chunk
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read the rows of {folder.path}: {error}") from None


def masked_texts(folder: RunFolder, texts: pa.Table) -> pa.Table:
    """Format 1 stored texts with their secrets, as in CleanRL's table of hyperparameters."""
    known = secrets_in(folder.read_manifest(raw=True))
    safe = [text and masked_text(text, known) for text in texts["text"].to_pylist()]
    return with_columns(texts, text=pa.array(safe, pa.string()))


def _from_parquet(folder: RunFolder, manifest: Manifest, rank: int) -> Iterator[Chunk]:
    states = {r: RunState.from_json(w.get("state", {})) for r, w in writers(manifest).items()}
    final = states[rank]

    def parts(table: str) -> Iterator[pa.Table]:
        if table not in manifest["tables"]:
            return
        path = folder.parquet(table, manifest["compacted_attempt"])
        with pq.ParquetFile(path, pre_buffer=False) as file:
            for part in _batches(file):
                yield SharedClock(states).to_rank(rank, table, part) if len(states) > 1 else part

    def deliveries(table: str) -> Iterator[Delivery]:
        for part in parts(table):
            live = live_rows(table, part)
            due = ticks_needed(table, live, final.step)
            # The rest of an evaluation may be in the next batch.
            reach = int(due.max(initial=0)) - (table in ("evaluations", "excluded"))
            yield Delivery(reach, {table: live}, {table: due})

    interleaver = Interleaver(
        {table: deliveries(table) for table in TABLES if table != "superseded"}
    )
    ended = iterations = 0
    for released in interleaver:
        names = dict.fromkeys(name for _, name, _ in released)
        tables = {n: stacked(n, [part for _, name, part in released if name == n]) for n in names}
        ended += sum(_lengths(name, part) for name, part in tables.items())
        iterations += len(tables.get("iterations", ()))
        step = int(min(max(0, interleaver.moment), final.step))
        # The counters of that moment are gone. These keep the books in balance at every chunk.
        state = replace(final, step=step, iterations=iterations, open_steps=step - ended)
        yield Chunk(replace(state, reset_only=0), tables)
    yield Chunk(final, {})
    for table in ("excluded", "superseded"):
        for part in parts(table):
            yield Chunk(final, {table: part.filter(is_superseded(table, part))})


def _batches(file: pq.ParquetFile) -> Iterator[pa.Table]:
    """No batch spans row groups, since those bound the memory that large rows take."""
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(CHUNK_ROWS, [group], use_threads=False):
            yield pa.Table.from_batches([batch])


def _lengths(table: str, part: pa.Table) -> int:
    """The ticks that these rows account for."""
    if table == "excluded":
        part = part.filter(is_training(table, part))
    counts = table in ("episodes", "excluded")
    return int(part["length"].fill_null(0).to_numpy().sum()) if counts else 0
