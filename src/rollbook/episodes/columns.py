"""Users' own columns: what to read at each step, and how to reduce it over an episode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.plain import plain, restored
from rollbook.episodes.segments import Segments
from rollbook.episodes.table import RESERVED_NAMES, Array, is_none

REDUCERS = ("sum", "mean", "max", "min", "first", "last", "any")


class StepView(NamedTuple):
    """One step as the env returned it. On an ending step, `obs` and `info` are the final ones."""

    obs: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any
    info: Any


@dataclass(frozen=True)
class Column:
    """An info key (`"a.b"` looks inside `info["a"]`) or a function of the step, and a reducer."""

    source: str | Callable[[StepView], Any]
    reduce: str

    def __post_init__(self) -> None:
        if self.reduce not in REDUCERS:
            raise ValueError(f"unknown reducer {self.reduce!r}; use one of {', '.join(REDUCERS)}")

    @property
    def takes_text(self) -> bool:
        return self.reduce in ("first", "last")

    def read(self, step: StepView) -> tuple[Any, Any]:
        """This step's values (None if there are none), and a mask if only some envs have one."""
        if not isinstance(self.source, str):
            return self.source(step), None
        if isinstance(step.info, Sequence):
            values = np.empty(len(step.info), object)
            for env, info in enumerate(step.info):
                values[env] = _look_up(info, self.source)[0]
            return values, None
        return _look_up(step.info, self.source)


AGENT_TOTALS = Column(AGENTS, "last")
ColumnSpecs = Mapping[str, Column | str | tuple[Any, str]]


def parse_columns(specs: ColumnSpecs | None) -> dict[str, Column]:
    """Accepts a Column, `(source, reducer)`, `"key:reducer"`, or `"reducer"` for its own name."""
    if not isinstance(specs, Mapping | None):
        raise ValueError("columns must map names to reducers, such as {'success': 'any'}")
    columns = {}
    for name, spec in (specs or {}).items():
        if (name.lower() in RESERVED_NAMES or name.startswith("_")) and spec is not AGENT_TOTALS:
            raise ValueError(f"the column name {name!r} is reserved; choose another")
        if isinstance(spec, str):
            key, _, reduce = spec.rpartition(":")
            spec = (key or name, reduce)
        if isinstance(spec, tuple | list) and len(spec) == 2:
            spec = Column(*spec)
        if not isinstance(spec, Column):
            raise ValueError(f"column {name!r} needs a source and a reducer: Column(source, 'sum')")
        columns[name] = spec
    return columns


def keyed_by_name(columns: Mapping[str, Column]) -> dict[str, Column]:
    """The same reducers, for values that an adapter has already read under the columns' names."""
    return {name: Column(name, column.reduce) for name, column in columns.items()}


def _look_up(info: Any, key: str) -> tuple[Any, Any]:
    if not isinstance(info, Mapping):
        return None, None
    if key in info or "." not in key:
        return info.get(key), info.get(f"_{key}")
    outer, _, inner = key.partition(".")
    return _look_up(info.get(outer), inner)


class Accumulator:
    """One column's running value for each env's open episode."""

    def __init__(self, reduce: str, num_envs: int):
        self._reduce = reduce
        self._ufunc, self._identity = _FOLDS.get(reduce, (np.add, 0.0))
        self._picks = reduce in ("first", "last")
        self._value = np.full(num_envs, None if self._picks else self._identity)
        self._count = np.zeros(num_envs, np.int64)
        self.ever_seen = False

    def settle(self, segments: Segments, values: Array, seen: Array) -> Array:
        """Take in a block, and return the value of each episode that ended in it."""
        self.ever_seen = self.ever_seen or bool(seen.any())
        if self._picks:
            return self._pick(segments, values, seen)
        numbers = np.where(seen, values != 0 if self._reduce == "any" else values, self._identity)
        folded = segments.reduce(self._ufunc, self._value, numbers, self._identity)
        return self._finish(folded, segments.reduce(np.add, self._count, seen, 0))

    def cut(self, envs: Array) -> Array:
        """The values so far of these envs' episodes, which start afresh."""
        value, count = self._value[envs], self._count[envs]
        self._value[envs], self._count[envs] = None if self._picks else self._identity, 0
        return _narrowed(value) if self._picks else self._finish(value, count)

    def state_dict(self) -> dict[str, Any]:
        value = self._value
        if self._picks:
            value = np.array([_storable(item) for item in value.tolist()], object)
        return {"value": plain(value), "count": plain(self._count), "seen": self.ever_seen}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._value = restored(state["value"], self._value)
        self._count = restored(state["count"], self._count)
        self.ever_seen = bool(state["seen"])

    def _finish(self, folded: Array, count: Array) -> Array:
        if self._reduce == "any":
            return folded > 0
        if self._reduce == "sum":
            return folded
        if self._reduce == "mean":
            folded = folded / np.maximum(count, 1)
        return np.where(count > 0, folded, np.nan)

    def _pick(self, segments: Segments, values: Array, seen: Array) -> Array:
        first = self._reduce == "first"
        ufunc, nowhere = (np.minimum, len(values)) if first else (np.maximum, -1)
        rows = np.where(seen, np.arange(len(values))[:, None], nowhere)
        open_rows = np.full(segments.num_envs, nowhere)
        ended_rows = segments.reduce(ufunc, open_rows, rows, nowhere)
        ended = segments.hand_over(self._value, np.full(len(segments), None))
        for kept, found, envs in (
            (ended, ended_rows, segments.envs),
            (self._value, open_rows, np.arange(segments.num_envs)),
        ):
            replaced = (found != nowhere) & (is_none(kept) if first else True)
            kept[replaced] = values[found[replaced], envs[replaced]]
        return _narrowed(ended)


_FOLDS: dict[str, tuple[np.ufunc, float]] = {
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
}


def _narrowed(values: Array) -> Array:
    """Python objects as numbers or flags if they all are, and otherwise as text."""
    items = [item.item() if isinstance(item, np.generic) else item for item in values.tolist()]
    # An integer past 64 bits, such as a seed, stays exact as text.
    items = [str(i) if isinstance(i, int) and not -(2**63) <= i < 2**63 else i for i in items]
    if all(isinstance(item, int | float) for item in items):
        return np.array(items)
    if all(isinstance(item, int | float | AgentTotals | None) for item in items):
        return np.array(items, object)
    return np.array([None if item is None else encodable(item) for item in items], object)


def _storable(item: Any) -> Any:
    """One value as its row will hold it."""
    return _narrowed(np.fromiter([item], object)).tolist()[0]


def encodable(value: object) -> str:
    """Text that can be stored, even from a file name that was not valid UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()
