"""Reading a run, be it live, crashed or closed. Readers never lock or write."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.books import Books
from rollbook.episodes.table import CORE_COLUMNS, Array, Context, Episodes, Rows, join_rows
from rollbook.errors import InputError, unknown
from rollbook.runs.folder import TABLES, PathLike, RunFolder
from rollbook.runs.journal import read_commits
from rollbook.runs.manifest import is_folded, is_writing, journals, seats, world_size_of
from rollbook.runs.ranks import RANK_SCHEMA, Merge, SharedClock
from rollbook.runs.state import RunState
from rollbook.runs.tables import (
    SCHEMAS,
    excluded_rows,
    joined,
    text_columns,
    to_rows,
    widest_schema,
    without_values,
)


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
        self.manifest = folder.read_manifest()
        while True:
            try:
                self._open()
                break
            except FileNotFoundError:  # The run may have closed or reopened since its manifest.
                before, self.manifest = self.manifest, folder.read_manifest()
                if self.manifest == before:
                    raise InputError(f"{self.path} is incomplete: its journal is missing") from None
        self.config: dict[str, Any] = self.manifest["config"]
        # An imported log with neither env steps nor lengths has row numbers as its steps.
        self.counts_episodes: bool = self.manifest.get("counts_episodes", False)

    def _open(self) -> None:
        self.status: str = self.manifest["status"]
        if is_folded(self.manifest):
            self.state = RunState.from_json(self.manifest.get("state", {}))
            return
        paths = journals(self.folder, self.manifest)
        if not any(map(is_writing, seats(self.manifest).values(), paths.values())):
            self.status = "crashed"
        self._commits = {rank: list(read_commits(path)) for rank, path in paths.items()}
        self._states = {r: c[-1].state if c else RunState() for r, c in self._commits.items()}
        self._shared = world_size_of(self.manifest) > 1
        self.state = SharedClock(self._states).state() if self._shared else self._states[0]

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """One of the run's tables, as Arrow: all its columns, or only those that are named."""
        if name not in TABLES:
            raise InputError(f"a run has no table {name!r}; choose from {', '.join(TABLES)}")
        columns = [columns] if isinstance(columns, str) else columns
        if is_folded(self.manifest):
            parts = [self._parquet(name, columns)]
        else:
            parts = self._journal_parts(name)
        schema = widest_schema(name, (part.schema for part in parts))
        table = joined(_chosen(name, schema, columns), parts)
        return without_values(name, table, self.state.unseen_columns)

    @cached_property
    def episodes(self) -> Episodes:
        """Finished training episodes."""
        return self.episodes_without(())

    def episodes_without(self, columns: Collection[str]) -> Episodes:
        """`episodes`, sooner and in less memory for each column that is not read."""
        state = self.state
        open_counts = {self.manifest["id"]: (state.step, state.open_episodes)}
        context = Context(open_counts, state.early_until, state.shaped, self.counts_episodes)
        # Agents' rows are found by the episode, and take its columns.
        rows = self._rows("episodes", set(columns) - set(CORE_COLUMNS if self._agents else ()))
        rows = join_rows([rows])  # An episode is stored when its end is known, which may be late.
        return Episodes(self._with_agents(rows), self._excluded(training=True), context)

    @cached_property
    def evaluations(self) -> Episodes:
        """Evaluation episodes. `group_by("evaluation")` gives one table per evaluation."""
        context = Context(shaped=self.state.evaluations_shaped)
        rows = self._with_agents(self._rows("evaluations"))
        return Episodes(rows, self._excluded(training=False), context)

    @property
    def excluded(self) -> Episodes:
        """Training episodes that do not score, each with its `reason`."""
        return self.episodes.excluded

    @cached_property
    def scalars(self) -> dict[str, Series]:
        """Everything that was logged, by tag."""
        grouped = self.table("scalars", ["tag", "step", "value"]).group_by("tag", use_threads=False)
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
        return self.books_of(self.episodes)

    def books_of(self, episodes: Episodes) -> Books:
        """`books`, from all the training episodes if they have been read already."""
        excluded = episodes.excluded
        by_reason = {
            reason: int(np.nansum(excluded.lengths[excluded["reason"] == reason]))
            for reason in ("cut", "partial", "invalid")
        }
        return Books(
            self.state.step,
            finished=int(np.nansum(episodes.lengths)),
            open=self.state.open_steps,
            reset_only=self.state.reset_only,
            **by_reason,
        )

    def _journal_parts(self, name: str) -> list[pa.Table]:
        if not self._shared:
            return [commit.table(name) for commit in self._commits[0] if name in commit.streams]
        feeds = {
            rank: (commit.chunk(only=name) for commit in commits)
            for rank, commits in self._commits.items()
        }
        merged = (part for chunk in Merge(feeds, self._states) for part in chunk.tables.values())
        return [RANK_SCHEMA.empty_table(), *merged]

    def _parquet(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        without: Collection[str] = (),
        **options: Any,
    ) -> pa.Table:
        path = self.folder.parquet(name, self.manifest["folded_attempt"])
        try:
            file = pq.ParquetFile(path, **options)
            if columns is None:
                return file.read([each for each in file.schema_arrow.names if each not in without])
            schema = widest_schema(name, [file.schema_arrow])
            return file.read(_chosen(name, schema, columns).names)
        except (OSError, pa.ArrowException) as error:
            if self.folder.read_manifest() != self.manifest:
                raise InputError(f"{self.path} has been reopened; read it again") from None
            raise InputError(f"cannot read {path}: {error}") from None

    def _rows(self, name: str, without: Collection[str] = ()) -> Rows:
        if not is_folded(self.manifest):
            table = self.table(name)
            return to_rows(table.select([n for n in table.column_names if n not in without]))
        text = text_columns(SCHEMAS[name])
        return to_rows(self._parquet(name, without=without, read_dictionary=text))

    @cached_property
    def _agents(self) -> dict[tuple[int | None, int], AgentTotals]:
        totals: dict[tuple[int | None, int], AgentTotals] = {}
        for row in self.table("agents").to_pylist():
            own = totals.setdefault((row["evaluation"], row["episode"]), AgentTotals())
            own[row["agent"]] = row["agent_return"], row["length"]
        return totals

    def _with_agents(self, rows: Rows) -> Rows:
        if not (totals := self._agents):
            return rows
        evaluations = rows.get("evaluation", np.full(len(rows["step"]), None))
        keys = zip(evaluations.tolist(), rows["episode"].tolist(), strict=True)
        return rows | {AGENTS: np.array([totals.get(key) for key in keys], object)}

    def _excluded(self, training: bool) -> Rows:
        return excluded_rows(self._rows("excluded"), training)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.status} at step {self.state.step:,}>"


def _chosen(table: str, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    for column in columns:
        if column not in schema.names:
            raise unknown(f"column of {table}", column, schema.names)
    return pa.schema(map(schema.field, dict.fromkeys(columns)))
