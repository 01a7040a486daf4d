"""Reading a run, be it live, crashed or closed. Readers never lock or write."""

import os
import platform
import time
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.books import Books
from rollbook.episodes.table import Array, Context, Episodes, Rows, join_rows, take_rows
from rollbook.errors import InputError
from rollbook.runs.folder import TABLES, PathLike, RunFolder
from rollbook.runs.journal import read_commits
from rollbook.runs.state import RunState
from rollbook.runs.tables import SCHEMAS, joined, to_rows, widest_schema

SILENT_SECONDS = 60


class Series(NamedTuple):
    steps: Array
    values: Array


def read(path: PathLike) -> "RunData":
    """The run in this folder, as it stands now."""
    return RunData(RunFolder(path))


class RunData:
    """One consistent view of a run. Read again to see what a live run has added."""

    def __init__(self, folder: RunFolder):
        self.folder = folder
        self.path = folder.path
        try:
            self._open()
        except FileNotFoundError:  # The run may have closed between the manifest and the journal.
            self.manifest = folder.read_manifest()
            if self.manifest["folded_attempt"] is None:
                raise InputError(f"{self.path} is incomplete: its journal is missing") from None
            self._open()
        self.config: dict[str, Any] = self.manifest["config"]

    def _open(self) -> None:
        self.manifest = self.folder.read_manifest()
        state = self.manifest.get("state", {})
        self._streams: dict[str, list[pa.Buffer]] = {table: [] for table in TABLES}
        self.status: str = self.manifest["status"]
        if self.manifest["folded_attempt"] != self.manifest["attempt"]:
            journal = self.folder.journal(self.manifest["attempt"])
            if not _alive(self.manifest["writer"], journal.stat().st_mtime):
                self.status = "crashed"
            for commit in read_commits(journal):
                state = commit.state
                for table, stream in commit.streams.items():
                    self._streams[table].append(stream)
        self.state = RunState.from_json(state)

    def table(self, name: str) -> pa.Table:
        """One of the run's tables, as Arrow."""
        if name not in TABLES:
            raise InputError(f"a run has no table {name!r}; choose from {', '.join(TABLES)}")
        parts = [pa.ipc.open_stream(stream).read_all() for stream in self._streams[name]]
        if self.manifest["folded_attempt"] is not None:
            parts.insert(0, self._parquet(name))
        return joined(widest_schema(name, (part.schema for part in parts)), parts)

    @cached_property
    def episodes(self) -> Episodes:
        """Finished training episodes."""
        state = self.state
        open_counts = {self.manifest["id"]: (state.step, state.open_episodes)}
        context = Context(open_counts, state.early_until, state.shaped)
        return Episodes(
            self._with_agents(self._rows("episodes")), self._excluded(training=True), context
        )

    @cached_property
    def evaluations(self) -> Episodes:
        """Evaluation episodes. `group_by("evaluation")` gives one table per evaluation."""
        context = Context(shaped=self.state.evaluations_shaped)
        return Episodes(
            self._with_agents(self._rows("evaluations")), self._excluded(training=False), context
        )

    @property
    def excluded(self) -> Episodes:
        """Training episodes that do not score, each with its `reason`."""
        return self.episodes.excluded

    @cached_property
    def scalars(self) -> dict[str, Series]:
        """Everything that was logged, by tag."""
        grouped = self.table("scalars").group_by("tag", use_threads=False)
        lists = grouped.aggregate([("step", "list"), ("value", "list")])
        return {
            tag.as_py(): Series(steps.values.to_numpy(), values.values.to_numpy())
            for tag, steps, values in zip(
                lists["tag"], lists["step_list"], lists["value_list"], strict=True
            )
        }

    @property
    def books(self) -> Books:
        """The writer's clock, beside the lengths found in the tables."""
        excluded = self.excluded
        by_reason = {
            reason: int(excluded.lengths[excluded["reason"] == reason].sum())
            for reason in ("cut", "partial", "invalid")
        }
        return Books(
            self.state.step,
            finished=int(self.episodes.lengths.sum()),
            open=self.state.open_steps,
            reset_only=self.state.reset_only,
            **by_reason,
        )

    def _parquet(self, name: str, **options: Any) -> pa.Table:
        path = self.folder.parquet(name, self.manifest["folded_attempt"])
        try:
            return pq.ParquetFile(path, **options).read()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read {path}: {error}") from None

    def _rows(self, name: str) -> Rows:
        if self._streams[name] or self.manifest["folded_attempt"] is None:
            return to_rows(self.table(name))
        text = [field.name for field in SCHEMAS[name] if field.type == pa.string()]
        return to_rows(self._parquet(name, read_dictionary=text))

    def _with_agents(self, rows: Rows) -> Rows:
        totals: dict[tuple[int | None, int], AgentTotals] = {}
        for row in self.table("agents").to_pylist():
            own = totals.setdefault((row["evaluation"], row["episode"]), AgentTotals())
            own[row["agent"]] = row["agent_return"], row["length"]
        if not totals:
            return rows
        evaluations = rows.get("evaluation", np.full(len(rows["step"]), None))
        keys = zip(evaluations.tolist(), rows["episode"].tolist(), strict=True)
        return rows | {AGENTS: np.array([totals.get(key) for key in keys], object)}

    def _excluded(self, training: bool) -> Rows:
        rows = self._rows("excluded")
        rows = take_rows(rows, np.isnan(rows["evaluation"]) == training)
        evaluation = rows.pop("evaluation")
        return join_rows([rows if training else rows | {"evaluation": evaluation.astype(np.int64)}])

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.status} at step {self.state.step:,}>"


def _alive(writer: dict[str, Any], last_sign: float) -> bool:
    if time.time() - last_sign > SILENT_SECONDS:
        return False
    if os.name == "posix" and writer["host"] == platform.node():
        try:
            os.kill(writer["pid"], 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True
