"""Turning journals into plain Parquet."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.runs.folder import TABLES, RunFolder, replacing
from rollbook.runs.journal import Chunk, read_chunks, read_commits
from rollbook.runs.manifest import journals, seats
from rollbook.runs.ranks import RANK_SCHEMA, Merge, SharedClock
from rollbook.runs.state import RunState
from rollbook.runs.tables import joined, text_columns, widest_schema, without_values

ROW_GROUP = 1 << 18
MAX_WAITING_PARTS = 2048


def fold(folder: RunFolder, manifest: dict[str, Any]) -> None:
    """Write the tables, commit them by replacing `run.json`, then drop the journals.

    Readers use the journals until the manifest names the files, so a crash at any moment neither
    loses nor doubles a row. Memory is bounded by one row group per table.
    """
    attempt, paths = manifest["attempt"], journals(folder, manifest)
    folder.tidy(keep=paths.values())
    found: dict[str, dict[pa.Schema, None]] = {table: {} for table in TABLES}
    states = dict.fromkeys(paths, RunState())
    for rank, path in paths.items():
        for commit in read_commits(path):
            states[rank] = commit.state
            for table, stream in commit.streams.items():
                found[table][pa.ipc.open_stream(stream).schema] = None

    feeds = {rank: read_chunks(path) for rank, path in paths.items()}
    chunks: Iterable[Chunk] = feeds[0]
    state, added = states[0], []
    if len(paths) > 1:
        chunks, state, added = Merge(feeds, states), SharedClock(states).state(), [RANK_SCHEMA]
        ranks = {rank: s | {"state": states[rank].to_json()} for rank, s in seats(manifest).items()}
        manifest = manifest | {"ranks": ranks}
    files = {table: folder.parquet(table, attempt) for table in TABLES}
    with ExitStack() as stack:
        writers = {}
        for table in TABLES:
            file = stack.enter_context(replacing(files[table]))
            writers[table] = _RowGroups(file, widest_schema(table, [*added, *found[table]]))
            stack.callback(writers[table].close)
        for chunk in chunks:
            for table, part in chunk.tables.items():
                writers[table].add(without_values(table, part, state.unseen_columns))

    folder.write_manifest({**manifest, "folded_attempt": attempt, "state": state.to_json()})
    folder.tidy(keep=files.values())


class _RowGroups:
    def __init__(self, file: Any, schema: pa.Schema):
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=text_columns(schema))
        self._parts: list[pa.Table] = []
        self._rows = 0

    def add(self, part: pa.Table) -> None:
        self._parts.append(part)
        self._rows += len(part)
        if self._rows >= ROW_GROUP or len(self._parts) >= MAX_WAITING_PARTS:
            self._write()

    def close(self) -> None:
        with self._writer:
            self._write()

    def _write(self) -> None:
        if self._parts:
            self._writer.write_table(joined(self._writer.schema, self._parts))
            self._parts, self._rows = [], 0
