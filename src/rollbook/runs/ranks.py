"""Several ranks' rows on one clock.

Each rank counts its own ticks. The run's clock takes a vector step from each rank in turn, and
passes over ranks that have no more, so the order never depends on which process was quicker.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rollbook.episodes.table import NEVER, Array
from rollbook.runs.journal import Chunk
from rollbook.runs.state import RunState
from rollbook.runs.tables import Tables, is_superseded, is_training, stacked, with_columns

RANK_SCHEMA = pa.schema({"rank": pa.int64(), "rank_step": pa.int64()})
Key = TypeVar("Key")


def _width(state: RunState) -> int:
    return state.sources[0].num_envs if state.sources else 1


class SharedClock:
    def __init__(self, states: Mapping[int, RunState]):
        self._states = states
        self._first_envs, envs = {}, 0
        for rank, state in states.items():
            self._first_envs[rank] = envs
            envs += max((each.first_env + each.num_envs for each in state.sources), default=0)

    def state(self) -> RunState:
        states = self._states.values()
        early = [
            state.early_until
            if state.early_until == NEVER
            else int(self._steps(rank, np.array(state.early_until), False))
            for rank, state in self._states.items()
        ]
        totals: dict[str, Any] = {
            name: combine(getattr(state, name) for state in states)
            for combine, names in (
                (sum, ("step", "open_episodes", "open_steps", "reset_only")),
                (max, ("time", "iterations", "evaluations_shaped")),
            )
            for name in names
        }
        sources = tuple(
            replace(source, first_env=source.first_env + self._first_envs[rank])
            for rank, state in self._states.items()
            for source in state.sources
        )
        first, *others = (state.unseen_columns for state in states)
        totals["unseen_columns"] = {k: v for k, v in first.items() if all(k in o for o in others)}
        totals["notes"] = tuple(dict.fromkeys(note for state in states for note in state.notes))
        totals["main_evaluation"] = next(filter(None, (s.main_evaluation for s in states)), None)
        return RunState(**totals, early_until=max(early), sources=sources)

    def from_rank(self, rank: int, table: str, part: pa.Table) -> pa.Table:
        own = part["step"].to_numpy()
        steps = self._steps(rank, own, is_training(table, part))
        part = with_columns(part, step=steps, rank=np.full(len(part), rank), rank_step=own)
        return _shifted(table, part, self._first_envs[rank])

    def to_rank(self, rank: int, table: str, part: pa.Table) -> pa.Table:
        part = part.filter(part["rank"].to_numpy() == rank)
        part = with_columns(part, step=part["rank_step"]).drop_columns(RANK_SCHEMA.names)
        return _shifted(table, part, -self._first_envs[rank])

    def _steps(self, rank: int, own: Array, is_tick: Array | bool) -> Array:
        """A tick follows the lower ranks' vector step; a moment between ticks follows all."""
        state = self._states[rank]
        rows = -(-(np.minimum(own, state.step) + is_tick) // _width(state))
        steps = own.astype(np.int64)
        for other, theirs in self._states.items():
            if other != rank:
                before = rows - (is_tick & (other > rank))
                steps = steps + np.minimum(before * _width(theirs), theirs.step)
        return steps


def _shifted(table: str, part: pa.Table, envs: int) -> pa.Table:
    if envs and table == "envs":  # An evaluation's env has no number.
        numbers = [None if each is None else each + envs for each in part["env"].to_pylist()]
        return with_columns(part, env=pa.array(numbers, pa.int64()))
    if not envs or table not in ("episodes", "excluded"):
        return part
    return with_columns(part, env=part["env"].to_numpy() + envs * is_training(table, part))


class Delivery(NamedTuple):
    """Rows, when each is due, and the moment up to which their stream has now given all."""

    reach: float
    tables: Tables
    due: dict[str, Array]


def ticks_needed(table: str, part: pa.Table, most: int) -> Array:
    """What the clock showed when each row was recorded, as far as its step tells."""
    ticks: Array = np.minimum(part["step"].to_numpy(), most) + is_training(table, part)
    return np.where(is_superseded(table, part), 0, ticks)


class Interleaver(Generic[Key]):
    """Reads the stream that lags, and lets out the rows that all have passed, each in its order."""

    def __init__(self, streams: Mapping[Key, Iterable[Delivery | None]]):
        self.moment: float = -1
        self._streams = {key: iter(stream) for key, stream in streams.items()}
        self._reach: dict[Key, float] = dict.fromkeys(streams, -1)
        self._held: dict[tuple[Key, str], deque[tuple[pa.Table, Array]]] = {}

    def __iter__(self) -> Iterator[list[tuple[Key, str, pa.Table]]]:
        """Stops when the stream that lags gives None, as a live one may. Iterate again later."""
        while self.moment < math.inf:
            key = min(self._reach, key=self._reach.__getitem__)
            delivery = next(self._streams[key], Delivery(math.inf, {}, {}))
            if delivery is None:
                return
            self._reach[key] = max(self._reach[key], delivery.reach)
            for name, part in delivery.tables.items():
                due = np.maximum.accumulate(delivery.due[name])
                self._held.setdefault((key, name), deque()).append((part, due))
            self.moment = min(self._reach.values())
            yield list(self._release())

    def _release(self) -> Iterator[tuple[Key, str, pa.Table]]:
        for (key, name), waiting in self._held.items():
            while waiting:
                part, due = waiting.popleft()
                count = int(np.count_nonzero(due <= self.moment))
                if count:
                    yield key, name, part[:count]
                if count < len(part):
                    waiting.appendleft((part[count:], due[count:]))
                    break


class Merge:
    """Ranks' chunks as the run's. Without their `final` states, it goes by the latest ones."""

    def __init__(
        self,
        feeds: Mapping[int, Iterable[Chunk | None]],
        final: Mapping[int, RunState] | None = None,
    ):
        self._latest = dict.fromkeys(feeds, RunState())
        self._states = final or self._latest
        self._interleaver = Interleaver({r: self._deliveries(r, feed) for r, feed in feeds.items()})

    @property
    def ended(self) -> bool:
        return self._interleaver.moment == math.inf

    def __iter__(self) -> Iterator[Chunk]:
        for released in self._interleaver:
            clock = SharedClock(self._states)
            found: dict[str, dict[int, list[pa.Table]]] = {}
            for rank, name, part in released:
                found.setdefault(name, {}).setdefault(rank, []).append(part)
            tables = {name: _in_order(clock, name, parts) for name, parts in found.items()}
            rows = max(0, self._interleaver.moment)
            passed = {
                rank: replace(state, step=int(min(state.step, rows * _width(state))))
                for rank, state in self._latest.items()
            }
            yield Chunk(SharedClock(passed).state(), tables)

    def _deliveries(self, rank: int, feed: Iterable[Chunk | None]) -> Iterator[Delivery | None]:
        for chunk in feed:
            if chunk is None:
                yield None
                continue
            self._latest[rank] = chunk.state
            step, width = chunk.state.step, _width(self._states[rank])
            # A rank that has reached a step may still log there, so such rows wait for the next.
            due = {
                name: -(-ticks_needed(name, part, step) // width) + ~is_training(name, part) / 2
                for name, part in chunk.tables.items()
            }
            yield Delivery(step // width, chunk.tables, due)


def _in_order(clock: SharedClock, table: str, by_rank: Mapping[int, list[pa.Table]]) -> pa.Table:
    """By step, as far as each rank's own order allows: positions rest on that."""
    parts = [clock.from_rank(r, table, stacked(table, by_rank[r])) for r in sorted(by_rank)]
    keys = np.concatenate([np.maximum.accumulate(part["step"].to_numpy()) for part in parts])
    return stacked(table, parts).take(keys.argsort(kind="stable"))
