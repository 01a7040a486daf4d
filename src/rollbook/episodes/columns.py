"""Users' own columns: what to read at each step, and how to reduce it over an episode."""

import difflib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.agents import AGENTS, AgentTotals
from rollbook.episodes.plain import plain, restored
from rollbook.episodes.segments import Segments
from rollbook.episodes.table import RESERVED_NAMES, Array, Unseen, is_none

REDUCERS = ("sum", "mean", "max", "min", "first", "last", "any")
AT_RESET = 2
MAX_NOTED_KEYS = 1000


class StepView(NamedTuple):
    """One step as the env returned it. On an ending step, `obs` and `info` are the final ones."""

    obs: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any
    info: Any


@dataclass(frozen=True, slots=True)
class AtReset:
    """A value from the info of an episode's reset. It counts only if no step has one."""

    value: object


class _KeySearch:
    """The keys that infos had in place of a column's, to name the nearest if it is never found."""

    def __init__(self, key: str | None):
        self.key, self.found = key, key is None
        self._others: set[str] = set()

    def note(self, info: object, value: object) -> None:
        self.found = value is not None
        if not self.found and len(self._others) < MAX_NOTED_KEYS:
            self._others.update(_keys_in(info))

    def explain(self) -> str:
        if self.key is None:
            return "its function gave None at every step"
        nearest = difflib.get_close_matches(self.key, self._others - {self.key}, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        return f"no info had the key {self.key!r}{hint}"


def _keys_in(info: object) -> Iterator[str]:
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(key, str) and not key.startswith("_"):
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{inner}" for inner in _keys_in(value))


@dataclass(frozen=True)
class Column:
    """An info key (`"a.b"` looks inside `info["a"]`) or a function of the step, and a reducer."""

    source: str | Callable[[StepView], Any]
    reduce: str
    _search: _KeySearch = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        key = self.source if isinstance(self.source, str) else None
        object.__setattr__(self, "_search", _KeySearch(key))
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
                values[env] = self._look_up(info, self.source)[0]
            return values, None
        return self._look_up(step.info, self.source)

    def _look_up(self, info: object, key: str) -> tuple[Any, Any]:
        found = _look_up(info, key)
        if not self._search.found and key == self._search.key:
            self._search.note(info, found[0])
        return found

    def unseen(self) -> Unseen:
        return Unseen({"sum": 0.0, "any": False}.get(self.reduce), self._search.explain())

    def read_as(self, name: str) -> "Column":
        """The same column, for values that have already been read and put under this key."""
        column = Column(name, self.reduce)
        object.__setattr__(column, "_search", self._search)
        return column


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
        columns[encodable(name)] = spec
    return columns


def warn_of_unseen(unseen: Mapping[str, Unseen]) -> None:
    for name, (_, why) in unseen.items():
        warnings.warn(f"column {name!r} never had a value: {why}", stacklevel=3)


def keyed_by_name(columns: Mapping[str, Column]) -> dict[str, Column]:
    """The same reducers, for values that an adapter has already read under the columns' names."""
    return {name: column.read_as(name) for name, column in columns.items()}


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
        self._at_reset: Array | None = None  # Made when a reset first gives a value.
        self.ever_seen = False

    def settle(self, segments: Segments, values: Array, kinds: Array) -> Array:
        """Take in a block, and return the value of each episode that ended in it."""
        self.ever_seen = self.ever_seen or bool(kinds.any())
        seen, from_reset, at_reset = kinds == 1, kinds == AT_RESET, None
        if self._at_reset is None and from_reset.any():
            self._at_reset = np.full(segments.num_envs, None)
        if self._at_reset is not None:
            at_reset = _pick(segments, self._at_reset, values, from_reset, first=True)
        if self._picks:
            picked = _pick(segments, self._value, values, seen, first=self._reduce == "first")
            return self._finish(picked, ~is_none(picked), at_reset)
        numbers = np.where(seen, values != 0 if self._reduce == "any" else values, self._identity)
        folded = segments.reduce(self._ufunc, self._value, numbers, self._identity)
        return self._finish(folded, segments.reduce(np.add, self._count, seen, 0), at_reset)

    def cut(self, envs: Array) -> Array:
        """The values so far of these envs' episodes, which start afresh."""
        value, count = self._value[envs], self._count[envs]
        self._value[envs], self._count[envs] = None if self._picks else self._identity, 0
        at_reset = None
        if self._at_reset is not None:
            at_reset, self._at_reset[envs] = self._at_reset[envs], None
        return self._finish(value, ~is_none(value) if self._picks else count, at_reset)

    def state_dict(self) -> dict[str, Any]:
        value = _storable(self._value) if self._picks else self._value
        state = {"value": plain(value), "count": plain(self._count), "seen": self.ever_seen}
        if self._at_reset is not None:
            state["at_reset"] = plain(_storable(self._at_reset))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._value = restored(state["value"], self._value)
        self._count = restored(state["count"], self._count)
        self.ever_seen = bool(state["seen"])
        if "at_reset" in state:
            self._at_reset = restored(state["at_reset"], self._value.astype(object))

    def _finish(self, folded: Array, count: Array, at_reset: Array | None) -> Array:
        if at_reset is not None:
            stands_in = (count == 0) & ~is_none(at_reset)
            folded[stands_in] = (
                at_reset[stands_in] != 0 if self._reduce == "any" else at_reset[stands_in]
            )
            count = count + stands_in
        if self._picks:
            return _narrowed(folded)
        if self._reduce == "any":
            return folded > 0
        if self._reduce == "sum":
            return folded
        if self._reduce == "mean":
            folded = folded / np.maximum(count, 1)
        return np.where(count > 0, folded, np.nan)


def _pick(segments: Segments, open_: Array, values: Array, seen: Array, *, first: bool) -> Array:
    """Each ended episode's first or last value. `open_` has those of the open episodes."""
    ufunc, nowhere = (np.minimum, len(values)) if first else (np.maximum, -1)
    rows = np.where(seen, np.arange(len(values))[:, None], nowhere)
    open_rows = np.full(segments.num_envs, nowhere)
    ended_rows = segments.reduce(ufunc, open_rows, rows, nowhere)
    ended = segments.hand_over(open_, np.full(len(segments), None))
    for kept, found, envs in (
        (ended, ended_rows, segments.envs),
        (open_, open_rows, np.arange(segments.num_envs)),
    ):
        replaced = (found != nowhere) & (is_none(kept) if first else True)
        kept[replaced] = values[found[replaced], envs[replaced]]
    return ended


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


def _storable(values: Array) -> Array:
    """Each value as its row will hold it."""
    alone = (_narrowed(np.fromiter([item], object)) for item in values.tolist())
    return np.array([each.tolist()[0] for each in alone], object)


def encodable(value: object) -> str:
    """Text that can be stored, even from a file name that was not valid UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()
