"""A run's trackers and tracked envs: their env numbers, their episode ids, and their ends."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs import proxy
from rollbook.envs.normalisers import Statistics
from rollbook.envs.proxy import Tracked
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import Column
from rollbook.episodes.plain import plain
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import NEVER, Episodes, join_rows
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.runs.journal import OpenRows
from rollbook.runs.ranks import RANK_SCHEMA
from rollbook.runs.resume import IDS_PER_SOURCE, ResumeState, saved_tracker
from rollbook.runs.state import Source

# Every commit lists the open episodes if they are this few, for a crash may leave nothing else.
MAX_LISTED_OPEN = 128
_BYPASSED = (
    "the env was stepped, but never through what run.track() returned, so none of its episodes "
    "were recorded; write envs = run.track(envs)"
)


class _Slot(NamedTuple):
    tracker: Tracker
    first_env: int
    reward: Callable[[], Reward]  # An env may reveal more as it is played.


class TrackerSlots:
    """A slot is a range of env numbers and one of episode ids.

    An earlier attempt's trackers keep their slots until new ones take them, in order. A slot that
    is released goes to the next tracker of its width, so a run's cost follows the envs in use.
    """

    def __init__(self, clock: Clock, resumed: ResumeState, rank: int, world_size: int):
        self.used = 0  # Slots that this attempt has taken.
        self.own: weakref.WeakSet[Tracker] = weakref.WeakSet()  # This attempt's trackers.
        self._clock, self._resumed, self._rank, self._world_size = clock, resumed, rank, world_size
        self._slots = [self._old_slot(*each) for each in enumerate(resumed.state.sources)]
        self._indices: dict[Tracker, int] = {}
        self._free: dict[int, list[int]] = {}  # By width.
        self._next_env = max((s.first_env + s.num_envs for s in resumed.state.sources), default=0)
        kept = sum(each.books().reset_only for each in self.trackers)
        self._former_reset_only = resumed.state.reset_only - kept  # Of trackers that are gone.

    @property
    def trackers(self) -> list[Tracker]:
        return [slot.tracker for slot in self._slots]

    @property
    def sources(self) -> list[Source]:
        return list(map(self.source, range(len(self._slots))))

    def source(self, index: int) -> Source:
        tracker, first_env, reward = self._slots[index]
        return Source(first_env, tracker.num_envs, reward())

    @property
    def reset_only(self) -> int:
        return self._former_reset_only + sum(each.books().reset_only for each in self.trackers)

    def add(
        self,
        tracker: Tracker,
        reward: Callable[[], Reward],
        continues: bool,
        drain: Callable[[], Episodes],
    ) -> int:
        """Give a tracker a slot, and return its first env's number.

        `drain` is called while an old tracker's cut episodes can be had.
        """
        if self._world_size > 1 and (taken := set(RANK_SCHEMA.names) & set(tracker.columns)):
            raise InputError(f"in a run of ranks the column name {min(taken)!r} is reserved")
        free = None if continues else self._free.get(tracker.num_envs)
        index = free.pop() if free else self.used
        old = self._slots[index] if index < len(self._slots) else None
        if old is None:
            tracker.begin_at(self._first_id(index), NEVER)
        elif continues:
            self._continue(old.tracker, tracker)
        else:
            tracker.begin_at(old.tracker.next_id, old.tracker.early_until)
            old.tracker.close()
            if old.tracker.has_ended_episodes:
                drain()
            self._former_reset_only += old.tracker.books().reset_only
        if old and old.reward() == "shaped":  # Its episodes are still in the run.
            reward = old.reward
        first_env = self._first_env(old, tracker.num_envs)
        self._slots[index : index + 1] = [_Slot(tracker, first_env, reward)]
        self._next_env = max(self._next_env, first_env + tracker.num_envs)
        self.used, self._indices[tracker] = max(self.used, index + 1), index
        self.own.add(tracker)
        return first_env

    def release(self, tracker: Tracker) -> None:
        """Free a closed tracker's slot. The tracker asks for another if it is stepped again."""
        if (index := self._indices.pop(tracker, None)) is not None:
            slot = self._slots[index]
            reward = slot.reward()
            self._slots[index] = _Slot(tracker.retire(), slot.first_env, lambda: reward)
            self._free.setdefault(tracker.num_envs, []).append(index)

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
        if self._resumed.trackers is None:
            raise InputError("continues=True needs resume=state, from the run's state_dict()")
        try:
            new.load_state_dict(old.state_dict())
        except ValueError as error:
            raise InputError(f"cannot continue the open episodes: {error}") from None

    def _first_env(self, old: _Slot | None, num_envs: int) -> int:
        """The old tracker's, unless a wider one would run into another."""
        if old is None:
            return self._next_env
        first = old.first_env
        fits = num_envs <= old.tracker.num_envs or not any(
            first < other.first_env < first + num_envs for other in self._slots
        )
        return first if fits else self._next_env

    def _old_slot(self, index: int, source: Source) -> _Slot:
        if self._resumed.trackers is None:
            tracker = Tracker(source.num_envs, clock=self._clock)
            tracker.begin_at(self._first_id(index), self._resumed.state.early_until)
        else:
            tracker = saved_tracker(self._resumed.trackers[index], self._clock)
        return _Slot(tracker, source.first_env, lambda: source.reward)

    def _first_id(self, index: int) -> int:
        number = index * self._world_size + self._rank  # Ranks take the ranges in turn.
        return self._resumed.next_ids.get(number, number * IDS_PER_SOURCE)


class TrackedEnvs:
    """The envs that a run tracks, and what its evaluations take over from them.

    It keeps no env alive that the user is done with, as a loop may make one for each episode.
    """

    def __init__(self, on_close: Callable[[], None]) -> None:
        self.columns: dict[str, Column] = {}
        self._on_close = on_close
        self._live: dict[int, weakref.ref[Tracked]] = {}
        self._kept: list[Tracked] = []  # Dropped before any step went through them.
        self._normalising: Tracked | None = None
        self._done: dict[int, tuple[Tracked, int | None]] = {}  # With their steps, if closed.
        self._any = False

    def add(self, env: Tracked) -> None:
        self.columns |= proxy.columns_of(env)
        self._live[id(env)], self._any = weakref.ref(env), True
        if self._normalising is None and proxy.normalises(env):
            self._normalising = env
        proxy.when_done(env, self._note_done)

    def ended(self) -> list[Tracker]:
        """End the envs that were closed or dropped, and not stepped since. Gives their trackers."""
        trackers = []
        for key in list(self._done):  # Other threads and the garbage collector change it.
            env, steps = self._done.pop(key, (None, None))
            if env is None:
                continue
            if steps is None:
                del self._live[id(env)]
            if steps in (None, proxy.tracker_of(env).steps):
                trackers.append(proxy.end_episodes(env, for_good=steps is None))
        return trackers

    def statistics_for(self, env: object, like: object) -> Statistics | None:
        """Those of `like`, or else of the first tracked env that normalises its observations."""
        if like is False:
            return None
        source = like if like is not None else env if proxy.is_tracked(env) else self._normalising
        if proxy.is_tracked(source):
            return proxy.statistics_of(source, asked_for=like is not None)
        return None if source is None else Statistics.of(source, asked_for=True)

    def close(self, counted_nothing: bool) -> InputError | None:
        """Returns the error to raise once the run is safely closed, if it missed every step."""
        found = [*(each() for each in list(self._live.values())), *self._kept]
        found += [env for env, *_ in list(self._done.values())]
        envs = list({id(each): each for each in found if each is not None}.values())
        for env in envs:
            proxy.stop_tracking(env)
        self._live, self._kept, self._done, self._normalising = {}, [], {}, None
        if any(map(proxy.was_bypassed, envs)):
            if counted_nothing:
                return InputError(_BYPASSED)
            warnings.warn(_BYPASSED, stacklevel=3)
        elif self._any and counted_nothing:
            warnings.warn("the run has no episodes: no tracked env was stepped", stacklevel=3)
        return None

    def _note_done(self, env: Tracked, dropped: bool) -> None:
        """For a dropped env the garbage collector calls it, at any moment, so it takes no lock."""
        if not dropped:
            self._done[id(env)] = env, proxy.tracker_of(env).steps
            if proxy.is_simulator(env):  # Isaac Sim is about to exit without `atexit`.
                self._on_close()
        elif proxy.was_used(env):
            self._done[id(env)] = env, None
        else:  # Somebody may yet step the env past its proxy.
            self._kept.append(env)
