"""A run's trackers, each with its env numbers and its range of episode ids."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.clock import Clock
from rollbook.episodes.plain import plain
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import NEVER, Episodes, join_rows
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.runs.journal import OpenRows
from rollbook.runs.past import IDS_PER_SOURCE, Past
from rollbook.runs.ranks import RANK_SCHEMA
from rollbook.runs.saved import saved_tracker
from rollbook.runs.state import Source

# Every commit lists the open episodes if they are this few, for a crash may leave nothing else.
MAX_LISTED_OPEN = 128


class _Slot(NamedTuple):
    tracker: Tracker
    first_env: int
    reward: Callable[[], Reward]  # An env may reveal more as it is played.


class Slots:
    """An earlier attempt's trackers keep their slots until new ones take them."""

    def __init__(self, clock: Clock, past: Past, rank: int, world_size: int):
        self.added: list[Tracker] = []  # In this attempt.
        self._clock, self._past, self._rank, self._world_size = clock, past, rank, world_size
        self._slots = [self._old_slot(*each) for each in enumerate(past.state.sources)]
        kept = sum(each.books().reset_only for each in self.trackers)
        self._former_reset_only = past.state.reset_only - kept  # Of trackers that are gone.

    @property
    def trackers(self) -> list[Tracker]:
        return [slot.tracker for slot in self._slots]

    @property
    def sources(self) -> list[Source]:
        return [Source(s.first_env, s.tracker.num_envs, s.reward()) for s in self._slots]

    @property
    def reset_only(self) -> int:
        return self._former_reset_only + sum(each.books().reset_only for each in self.trackers)

    def add(
        self,
        make: Callable[..., Tracker],
        reward: Callable[[], Reward],
        continues: bool,
        drain: Callable[[], Episodes],
    ) -> Tracker:
        """Fill the next slot. `drain` is called while an old tracker's cut episodes can be had."""
        index = len(self.added)
        old = self._slots[index] if index < len(self._slots) else None
        tracker = make(
            clock=self._clock,
            first_episode=old.tracker.next_id if old else self._first_id(index),
            early_until=old.tracker.early_until if old else NEVER,
        )
        if self._world_size > 1 and (taken := set(RANK_SCHEMA.names) & set(tracker.columns)):
            raise InputError(f"in a run of ranks the column name {min(taken)!r} is reserved")
        if old and continues:
            self._continue(old.tracker, tracker)
        elif old:
            old.tracker.close()
            drain()
            self._former_reset_only += old.tracker.books().reset_only
        if old and old.reward() == "shaped":  # Its episodes are still in the run.
            reward = old.reward
        self._slots[index : index + 1] = [_Slot(tracker, self._place(index, tracker), reward)]
        self.added.append(tracker)
        return tracker

    def states(self) -> list[dict[str, Any]]:
        return [tracker.state_dict() for tracker in self.trackers]

    def open_rows(self) -> OpenRows:
        if not 0 < sum(tracker.open_episodes for tracker in self.trackers) <= MAX_LISTED_OPEN:
            return None
        parts = [tracker.open_rows() for tracker in self.trackers]
        for rows, source in zip(parts, self.sources, strict=True):
            rows["env"] += source.first_env
            if source.reward == "record":
                rows["episode_return"][:] = np.nan
        return {name: plain(values) for name, values in join_rows(parts).items()}

    def _continue(self, old: Tracker, new: Tracker) -> None:
        if self._past.trackers is None:
            raise InputError("continues=True needs resume=state, from the run's state_dict()")
        try:
            new.load_state_dict(old.state_dict())
        except ValueError as error:
            raise InputError(f"cannot continue the open episodes: {error}") from None

    def _place(self, index: int, tracker: Tracker) -> int:
        """The first env's number: the old tracker's, unless a wider one would run into another."""
        others = [source for i, source in enumerate(self.sources) if i != index]
        if index < len(self._slots):
            first = self._slots[index].first_env
            if not any(first < other.first_env < first + tracker.num_envs for other in others):
                return first
        return max((other.first_env + other.num_envs for other in others), default=0)

    def _old_slot(self, index: int, source: Source) -> _Slot:
        if self._past.trackers is None:
            first, early = self._first_id(index), self._past.state.early_until
            tracker = Tracker(
                source.num_envs, clock=self._clock, first_episode=first, early_until=early
            )
        else:
            tracker = saved_tracker(self._past.trackers[index], self._clock)
        return _Slot(tracker, source.first_env, lambda: source.reward)

    def _first_id(self, index: int) -> int:
        number = index * self._world_size + self._rank  # Ranks take the ranges in turn.
        return self._past.next_ids.get(number, number * IDS_PER_SOURCE)
