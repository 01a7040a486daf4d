"""Reading a run, be it live, crashed or closed. Readers never lock or write."""

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.envs.identity import EnvIdentity
from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.books import Books
from rollbook.episodes.table import CORE_COLUMNS, Array, Context, Episodes, Rows, join_rows
from rollbook.errors import InputError, unknown
from rollbook.runs.compact import masked_texts
from rollbook.runs.folder import TABLES, PathLike, RunFolder
from rollbook.runs.identity import Identity, identity_of
from rollbook.runs.journal import Chunk, gathered, read_commits
from rollbook.runs.manifest import is_compacted, is_writing, world_size_of, writers
from rollbook.runs.ranks import RANK_SCHEMA, Merge, SharedClock
from rollbook.runs.state import RunState
from rollbook.runs.tables import (
    SCHEMAS,
    excluded_rows,
    joined,
    text_columns,
    to_rows,
    widest_schema,
    with_columns,
    without_values,
)

SCALAR_ROWS = 1 << 16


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
        self.axis: str = self.manifest["axis"]  # What `step` counts. Only imports vary.
        self.counts_episodes = self.axis == "episodes"

    def _open(self) -> None:
        self.status: str = self.manifest["status"]
        if is_compacted(self.manifest):
            self.state = RunState.from_json(self.manifest.get("state", {}))
            return
        paths = self.folder.journals_of(self.manifest)
        if not any(map(is_writing, writers(self.manifest).values(), paths.values())):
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
        if is_compacted(self.manifest):
            parts = [self._parquet(name, columns)]
        else:
            parts = list(self._journal_parts(name))
        schema = widest_schema(name, (part.schema for part in parts))
        table = joined(_chosen(name, schema, columns), parts)
        if name == "texts" and "stored_format" in self.manifest and "text" in table.column_names:
            table = masked_texts(self.folder, table)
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
        columns = ["tag", "step", "value"]
        live = not is_compacted(self.manifest)
        parts = self._journal_parts("scalars") if live else [self._parquet("scalars", columns)]
        pieces: dict[str, list[Series]] = {}
        # A piece at a time, since the tags take more memory than the numbers.
        for chunk in gathered((Chunk(self.state, {"scalars": p}) for p in parts), SCALAR_ROWS):
            grouped = chunk.tables["scalars"].group_by("tag", use_threads=False)
            lists = grouped.aggregate([("step", "list"), ("value", "list")])
            for tag, *own in zip(
                lists["tag"], lists["step_list"], lists["value_list"], strict=True
            ):
                series = Series(*(each.values.to_numpy(zero_copy_only=False) for each in own))
                pieces.setdefault(tag.as_py(), []).append(series)
        return {
            tag: Series(*map(np.concatenate, zip(*pieces.pop(tag), strict=True)))
            for tag in list(pieces)
        }

    @cached_property
    def envs(self) -> dict[str, EnvIdentity]:
        """The envs that the run was trained or evaluated in, by their digests."""
        return {env.digest: env for _, env in self._envs}

    @cached_property
    def identity(self) -> Identity:
        """What the run is of: its training envs, its settings and its code."""
        trained = [env for role, env in self._envs if role == "training"]
        return identity_of(self.manifest, trained, step=self.state.step)

    @cached_property
    def _envs(self) -> list[tuple[str, EnvIdentity]]:
        rows = self.table("envs", ["role", "name", "digest", "description"]).to_pylist()
        distinct = {(row["role"], row["digest"]): row for row in rows}
        return [
            (role, EnvIdentity(row["name"], digest, json.loads(row["description"])))
            for (role, digest), row in distinct.items()
        ]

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

    def _journal_parts(self, name: str) -> Iterable[pa.Table]:
        if not self._shared:
            return (commit.table(name) for commit in self._commits[0] if name in commit.streams)
        feeds = {
            rank: (commit.chunk(only=name) for commit in commits)
            for rank, commits in self._commits.items()
        }
        merged = (part for chunk in Merge(feeds, self._states) for part in chunk.tables.values())
        return itertools.chain([RANK_SCHEMA.empty_table()], merged)

    def _parquet(
        self,
        name: str,
        columns: Sequence[str] | None = None,
        without: Collection[str] = (),
        coded_text: bool = False,
    ) -> pa.Table:
        if name not in self.manifest["tables"]:
            return SCHEMAS[name].empty_table()
        path = self.folder.parquet(name, self.manifest["compacted_attempt"])
        try:
            with pq.ParquetFile(path) as plain:
                stored = plain.schema_arrow
                chosen = _chosen(name, widest_schema(name, [stored]), columns).names
                wanted = [each for each in chosen if each in stored.names and each not in without]
                coded = set(text_columns(SCHEMAS[name])) & set(wanted) if coded_text else None
                with pq.ParquetFile(path, metadata=plain.metadata, read_dictionary=coded) as file:
                    return file.read(wanted or ["step"])
        except (OSError, pa.ArrowException) as error:
            if self.folder.read_manifest() != self.manifest:
                raise InputError(f"{self.path} has been reopened; read it again") from None
            raise InputError(f"cannot read {path}: {error}") from None

    def _rows(self, name: str, without: Collection[str] = ()) -> Rows:
        if not is_compacted(self.manifest):
            table = self.table(name)
            return to_rows(table.select([n for n in table.column_names if n not in without]))
        table = self._parquet(name, without=without, coded_text=True)
        missing = [f for f in SCHEMAS[name] if f.name not in {*table.column_names, *without}]
        return to_rows(
            with_columns(table, **{f.name: pa.nulls(len(table), f.type) for f in missing})
        )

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
