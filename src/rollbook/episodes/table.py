"""The episode table, and the windows on it."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from rollbook.episodes import display
from rollbook.episodes.agents import AGENTS, agent_rows
from rollbook.episodes.summary import OpenCounts, Summary, merge_open, statistics

Array = NDArray[Any]
Rows = dict[str, Array]

CORE_COLUMNS: dict[str, type] = {
    "episode": np.int64,
    "step": np.int64,
    "env": np.int64,
    "episode_return": np.float64,
    "length": np.int64,
    "end": object,
    "time": np.float64,
}
RESERVED_NAMES = {*CORE_COLUMNS, "iteration", "attempt", "reason", "evaluation", "mode", AGENTS}
RESERVED_NAMES |= {"eval_name", "eval_env", "eval_policy", "eval_seed"}
NEVER = np.iinfo(np.int64).max


class Unseen(NamedTuple):
    """A column for which no step has had a value, perhaps because its key is mistyped."""

    default: float | bool | None  # What its episodes so far get, once some step has one.
    why: str


@dataclass(frozen=True)
class Context:
    """What a summary must know beyond the rows themselves."""

    open_counts: OpenCounts = field(default_factory=dict)
    early_until: int = 0  # The tick at which the last env finished its first episode.
    shaped: bool = False
    counts_episodes: bool = False  # `step` is a row number, for want of env steps.
    unseen: Mapping[str, Unseen] = field(default_factory=dict)
    played_in: object = None  # The identity of an evaluation's env, for a run to record.


def no_rows() -> Rows:
    return {name: np.empty(0, dtype) for name, dtype in CORE_COLUMNS.items()}


def join_rows(parts: Sequence[Rows]) -> Rows:
    """Stack tables in order of step. A column that a part lacks is None there."""
    parts = [part for part in parts if len(part["step"])] or parts[:1]
    if len(parts) == 1:
        rows = parts[0]
    else:
        rows = {}
        for name in dict.fromkeys(itertools.chain(*parts)):
            pieces = [p[name] if name in p else np.full(len(p["step"]), None) for p in parts]
            rows[name] = np.concatenate(pieces)
    steps = rows["step"]
    if (steps[1:] < steps[:-1]).any():
        return take_rows(rows, np.argsort(steps, kind="stable"))
    return rows


def take_rows(rows: Mapping[str, Array], index: Array | slice) -> Rows:
    return {name: values[index] for name, values in rows.items()}


class Episodes:
    """Whole, finite episodes, one row each, in order of step.

    The episodes of the same window that do not score are kept beside them, in `excluded`.
    """

    def __init__(self, rows: Rows, excluded: Rows | None = None, context: Context | None = None):
        self.rows = rows
        self.context = context or Context()
        self._excluded = excluded if excluded and len(excluded["step"]) else None

    @classmethod
    def concat(cls, tables: Iterable[Episodes]) -> Episodes:
        """Join tables, ordered by step."""
        tables = list(tables)
        if not tables:
            return cls(no_rows())
        open_counts: OpenCounts = {}
        for table in tables:
            open_counts = merge_open(open_counts, table.context.open_counts)
        # A later drain of the same clock knows better when its early phase ended.
        current = [t for t in tables if t.context.open_counts.items() <= open_counts.items()]
        seen = {name for table in tables for name in table.rows.keys() - table.context.unseen}
        tables = [table.with_defaults(seen) for table in tables]
        context = Context(
            open_counts,
            max(table.context.early_until for table in current or tables),
            any(table.context.shaped for table in tables),
            all(table.context.counts_episodes for table in tables),
            {name: each for table in tables for name, each in table.context.unseen.items()},
        )
        excluded = [table._excluded for table in tables if table._excluded]
        rows = join_rows([table.rows for table in tables])
        return cls(rows, join_rows(excluded) if excluded else None, context)

    def __add__(self, other: Episodes) -> Episodes:
        return Episodes.concat([self, other])

    def __len__(self) -> int:
        return len(self.rows["step"])

    @property
    def columns(self) -> list[str]:
        return list(self.rows)

    @property
    def ids(self) -> NDArray[np.int64]:
        return self.rows["episode"]

    @property
    def returns(self) -> NDArray[np.float64]:
        return self.rows["episode_return"]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Where an imported log lacked some, they are floats, with NaN for those."""
        return self.rows["length"]

    @property
    def steps(self) -> NDArray[np.int64]:
        return self.rows["step"]

    @property
    def envs(self) -> NDArray[np.int64]:
        return self.rows["env"]

    @property
    def excluded(self) -> Episodes:
        """This window's cut, partial and invalid episodes, each with its `reason`."""
        none = {**take_rows(self.rows, slice(0)), "reason": np.empty(0, object)}
        return Episodes(self._excluded or none)

    @property
    def agents(self) -> dict[str, Episodes]:
        """For a multi-agent env: each agent's episodes, with its own return and length."""
        return Episodes(agent_rows(self.rows), None, self.context).group_by("agent")

    @overload
    def __getitem__(self, key: str) -> Array: ...
    @overload
    def __getitem__(self, key: slice | Array | list[int] | list[bool]) -> Episodes: ...
    def __getitem__(self, key: Any) -> Array | Episodes:
        """A column by name, or rows by slice, mask or indices (kept in order of step)."""
        if isinstance(key, str):
            if key not in self.rows:
                raise KeyError(f"no column {key!r}; the columns are {', '.join(self.rows)}")
            return self.rows[key]
        if isinstance(key, int | np.integer):
            raise TypeError("index episodes by column name, slice or mask, not by one integer")
        excluded = None
        if self._excluded and len(self):
            # Each excluded row goes with the next episode to end, so a split shares them out.
            chosen = np.zeros(len(self), bool)
            chosen[key] = True
            owner = np.searchsorted(self.steps, self._excluded["step"]).clip(max=len(self) - 1)
            excluded = take_rows(self._excluded, chosen[owner])
        return Episodes(join_rows([take_rows(self.rows, key)]), excluded, self.context)

    def with_columns(self, /, **values: Any) -> Episodes:
        """Set columns here and in `excluded`, each to a constant or a function of the rows."""

        def extend(rows: Rows) -> Rows:
            count = len(rows["step"])
            return rows | {
                name: value(rows)
                if callable(value)
                else np.full(count, value, object if isinstance(value, str) else None)
                for name, value in values.items()
            }

        return Episodes(extend(self.rows), self._excluded and extend(self._excluded), self.context)

    def with_context(self, **changes: Any) -> Episodes:
        return Episodes(self.rows, self._excluded, replace(self.context, **changes))

    def without_defaults(self, names: Collection[str]) -> Episodes:
        """These unseen columns are to have no value, even if their keys are seen elsewhere."""
        unseen = {
            n: u._replace(default=None) if n in names else u for n, u in self.context.unseen.items()
        }
        return self.with_columns(**dict.fromkeys(names)).with_context(unseen=unseen)

    def without_values(self, unseen: Mapping[str, Unseen]) -> Episodes:
        """With no value in these columns, since a 0 would pass for a measurement."""
        if not unseen:
            return self
        blank = {name: np.nan for name, each in unseen.items() if each.default is not None}
        return self.with_columns(**blank).with_context(unseen=unseen)

    def with_defaults(self, names: Iterable[str]) -> Episodes:
        """Undo `without_values` for the columns whose keys have been seen elsewhere."""
        unseen = self.context.unseen
        if not (found := unseen.keys() & names):
            return self
        defaults = {n: unseen[n].default for n in found if unseen[n].default is not None}
        rest = {name: each for name, each in unseen.items() if name not in found}
        return self.with_columns(**defaults).with_context(unseen=rest)

    def last(self, count: int) -> Episodes:
        """The last `count` episodes to end."""
        if count < 0:
            raise ValueError(f"last() takes a count of 0 or more, not {count}")
        return self if count >= len(self) and count else self[len(self) - count :]

    def between(self, start: int = 0, stop: int = NEVER) -> Episodes:
        """Episodes that ended at `start <= step < stop`."""

        def within(rows: Rows) -> Rows:
            return take_rows(rows, (start <= rows["step"]) & (rows["step"] < stop))

        return Episodes(within(self.rows), self._excluded and within(self._excluded), self.context)

    def iteration(self, index: int) -> Episodes:
        """Exactly the episodes that ended in one iteration of a run, counted from 0."""
        if index < 0:
            raise ValueError(f"iterations count from 0, so there is no iteration {index}")
        return self.where(iteration=index)

    def where(self, **wanted: Any) -> Episodes:
        """Episodes whose columns equal the given values. None selects missing values."""

        def matching(table: Episodes) -> Rows:
            mask = np.ones(len(table), bool)
            for name, value in wanted.items():
                mask &= _missing(table[name]) if value is None else table[name] == value
            return take_rows(table.rows, mask)

        return Episodes(matching(self), self._excluded and matching(self.excluded), self.context)

    def group_by(self, column: str, *, with_excluded: bool = False) -> dict[Any, Episodes]:
        """One table per value of a column, in order of first appearance.

        `with_excluded` adds the values that only excluded episodes have, whose tables are empty.
        """
        groups = _indices_by_value(self[column])
        left_out = _indices_by_value(self.excluded[column])
        none, excluded = np.empty(0, np.intp), self.excluded.rows
        return {
            value: Episodes(
                take_rows(self.rows, groups.get(value, none)),
                take_rows(excluded, left_out.get(value, none)),
                self.context,
            )
            for value in (groups | left_out if with_excluded else groups)
        }

    def summary(self, column: str = "episode_return") -> Summary:
        """Statistics of a numeric column, each episode weighed once."""
        return self.summaries([], column)[0]

    def summaries(
        self, cuts: Sequence[int] | Array, column: str = "episode_return"
    ) -> list[Summary]:
        """One summary per range of steps: before the first cut, between cuts, and from the last."""
        values, steps = self._numbers(column), self.steps
        invalid = unfinished = np.empty(0, np.int64)
        if excluded := self._excluded:
            invalid, unfinished = (
                excluded["step"][excluded["reason"] == r] for r in ("invalid", "cut")
            )
        finite = np.isfinite(values)
        if not finite.all():
            invalid = np.sort(np.concatenate([invalid, steps[~finite]]))
            values, steps = values[finite], steps[finite]

        def edges_in(steps: Array) -> Array:
            return np.array([0, *steps.searchsorted(cuts).tolist(), len(steps)])

        edges = edges_in(steps)
        invalids, cut_counts = (np.diff(edges_in(each)).tolist() for each in (invalid, unfinished))
        all_early = edges[1:] <= steps.searchsorted(self.context.early_until)
        earlies = (all_early & (np.diff(edges) > 0)).tolist()
        shaped = self.context.shaped and column == "episode_return"
        ranges = zip(statistics(values, edges), invalids, earlies, cut_counts, strict=True)
        return [
            Summary(count, mean, std, low, high, bad, early, shaped, self.context.open_counts, cut)
            for (count, mean, std, low, high), bad, early, cut in ranges
        ]

    def _numbers(self, column: str) -> NDArray[np.float64]:
        try:
            return np.asarray(self[column], np.float64)
        except ValueError:
            raise ValueError(f"column {column!r} holds text; use group_by({column!r})") from None

    def to_arrow(self) -> Any:
        """A `pyarrow.Table`, in which missing values are null."""
        from rollbook.episodes.arrow import arrow_table

        return arrow_table(self.rows)

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Any:
        return importlib.import_module("polars").from_arrow(self.to_arrow())

    def plot(self, column: str = "episode_return", ax: Any = None, **style: Any) -> Any:
        """Draw episodes as dots, and their means over equal ranges of steps as a line.

        Returns the matplotlib axes, which another table can take as `ax`. `style` is the line's.
        The means cover every episode, though at most 5,000 dots are drawn.
        """
        from rollbook.episodes.plot import plot_episodes

        name = "shaped " * self.context.shaped + "return" if column == "episode_return" else column
        values, evaluations = self._numbers(column), "evaluation" in self.rows
        ax = plot_episodes(self.steps, values, name, evaluations, ax, style)
        if self.context.counts_episodes:
            ax.set_xlabel("episode")
        return ax

    def __repr__(self) -> str:
        return display.as_text(f"Episodes, return: {self.summary()}", self.rows)

    def _repr_html_(self) -> str:
        return display.as_html(f"Episodes, return: {self.summary()}", self.rows)


def is_none(values: Array) -> Array:
    return np.asarray(np.equal(values, np.array(None)))


def holds_text(values: Array) -> bool:
    return values.dtype == object and any(isinstance(value, str) for value in values)


def _missing(values: Array) -> Array:
    return np.asarray(is_none(values) | (values != values))


def _indices_by_value(values: Array) -> dict[Any, Array]:
    groups: dict[Any, list[int]] = {}
    for index, value in enumerate(values.tolist()):
        groups.setdefault(value if value == value else None, []).append(index)
    return {value: np.array(indices) for value, indices in groups.items()}
