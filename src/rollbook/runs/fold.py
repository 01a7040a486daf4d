"""Turning a journal into plain Parquet."""

from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.runs.folder import TABLES, RunFolder, replacing
from rollbook.runs.journal import read_commits
from rollbook.runs.tables import joined, widest_schema

ROW_GROUP = 1 << 18
MAX_WAITING_PARTS = 2048


def fold(folder: RunFolder, manifest: dict[str, Any]) -> None:
    """Write the tables, commit them by replacing `run.json`, then drop the journal.

    Readers use the journal until the manifest names the files, so a crash at any moment neither
    loses nor doubles a row. Memory is bounded by one row group per table.
    """
    attempt = manifest["attempt"]
    journal = folder.journal(attempt)
    found: dict[str, dict[pa.Schema, None]] = {table: {} for table in TABLES}
    state: dict[str, Any] = {}
    for commit in read_commits(journal):
        state = commit.state
        for table, stream in commit.streams.items():
            found[table][pa.ipc.open_stream(stream).schema] = None

    with ExitStack() as stack:
        writers = {}
        for table in TABLES:
            file = stack.enter_context(replacing(folder.parquet(table, attempt)))
            writers[table] = _RowGroups(file, widest_schema(table, found[table]))
            stack.callback(writers[table].close)
        for commit in read_commits(journal):
            for table in commit.streams:
                writers[table].add(commit.table(table))

    folder.write_manifest({**manifest, "folded_attempt": attempt, "state": state})
    journal.unlink()
    if not any(folder.journals.iterdir()):
        folder.journals.rmdir()


class _RowGroups:
    def __init__(self, file: Any, schema: pa.Schema):
        text = [field.name for field in schema if field.type == pa.string()]
        self._writer = pq.ParquetWriter(file, schema, use_dictionary=text)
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
