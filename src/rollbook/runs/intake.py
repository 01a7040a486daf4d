"""What a run has been given since its last commit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs
from rollbook.episodes.plain import plain
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import NEVER, Episodes, join_rows
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.runs.journal import OpenRows
from rollbook.runs.past import IDS_PER_SOURCE, Past
from rollbook.runs.ranks import RANK_SCHEMA
from rollbook.runs.saved import saved_tracker
from rollbook.runs.state import RunState, Source
from rollbook.sinks.update import Evaluation, Iteration, Scalars, Text, Update

# Every commit lists the open episodes if they are this few, for a crash may leave nothing else.
MAX_LISTED_OPEN = 128


class _Slot(NamedTuple):
    tracker: Tracker
    first_env: int
    reward: Callable[[], Reward]  # An env may reveal more as it is played.


class Intake:
    """Gathers a run's trackers, logs and evaluations onto one clock. Safe across threads.

    An earlier attempt's trackers keep their slots until new ones take them, or the run closes.
    """

    def __init__(self, clock: Clock, past: Past, attempt: int, rank: int, world_size: int):
        state = past.state
        clock.set(state.step, state.time)
        self.clock, self.attempt = clock, attempt
        self.trackers: list[Tracker] = []  # This attempt's.
        self.iterations = state.iterations
        self.waiting = 0
        self._past, self._rank, self._world_size = past, rank, world_size
        self._next_evaluation = self._numbered(-(-(past.next_evaluation - rank) // world_size))
        self._evaluations_shaped = state.evaluations_shaped
        self._marks: list[tuple[int, float]] = []
        self._unmarked = past.unmarked  # Returns and lengths since the last mark.
        self._clear()
        if past.trackers is None and state.open_steps:
            self._episodes.append(past.cut_open(self._numbered(0)).with_columns(attempt=attempt))
        self._slots = [self._old_slot(*each) for each in enumerate(state.sources)]
        # Those of trackers that are gone.
        self._reset_only = state.reset_only - sum(s.tracker.books().reset_only for s in self._slots)

    def _clear(self) -> None:
        self._episodes: list[Episodes] = []
        self._evaluations: list[Evaluation] = []
        self._iterations: list[Iteration] = []
        self._texts: list[Text] = []
        self._scalars = Scalars([], [], [], [], [])
        self.waiting = 0

    def add_tracker(
        self,
        num_envs: int,
        autoreset: str,
        columns: ColumnSpecs | None,
        reward: Callable[[], Reward],
        on_settled: Callable[[int], None],
        continues: bool = False,
    ) -> Tracker:
        with self.clock.lock:
            index = len(self.trackers)
            old = self._slots[index] if index < len(self._slots) else None
            tracker = Tracker(
                num_envs,
                autoreset,
                columns,
                clock=self.clock,
                first_episode=old.tracker.next_id if old else self._first_id(index),
                early_until=old.tracker.drain().context.early_until if old else NEVER,
                on_settled=on_settled,
            )
            if self._world_size > 1 and (taken := set(RANK_SCHEMA.names) & set(tracker.columns)):
                raise InputError(f"in a run of ranks the column name {min(taken)!r} is reserved")
            if old and continues:
                self._continue(old.tracker, tracker)
            elif old:
                old.tracker.reset()
                self._drain()
                self._reset_only += old.tracker.books().reset_only
            if old and old.reward() == "shaped":  # Its episodes are still in the run.
                reward = old.reward
            self._slots[index : index + 1] = [_Slot(tracker, self._place(index, tracker), reward)]
            self.trackers.append(tracker)
            return tracker

    def _continue(self, old: Tracker, new: Tracker) -> None:
        if self._past.trackers is None:
            raise InputError("continues=True needs resume=state, from the run's state_dict()")
        try:
            new.load_state_dict(old.state_dict())
        except ValueError as error:
            raise InputError(f"cannot continue the open episodes: {error}") from None

    def _place(self, index: int, tracker: Tracker) -> int:
        """The first env's number: the old tracker's, unless a wider one would run into another."""
        others = [s for i, s in enumerate(self._sources) if i != index]
        if index < len(self._slots):
            first = self._slots[index].first_env
            if not any(first < other.first_env < first + tracker.num_envs for other in others):
                return first
        return max((other.first_env + other.num_envs for other in others), default=0)

    def _old_slot(self, index: int, source: Source) -> _Slot:
        if self._past.trackers is None:
            first, early = self._first_id(index), self._past.state.early_until
            tracker = Tracker(
                source.num_envs, clock=self.clock, first_episode=first, early_until=early
            )
        else:
            tracker = saved_tracker(self._past.trackers[index], self.clock)
        return _Slot(tracker, source.first_env, lambda: source.reward)

    def _numbered(self, index: int) -> int:
        """Ranks take numbers in turn, so that no two give out the same one."""
        return index * self._world_size + self._rank

    def _first_id(self, index: int) -> int:
        number = self._numbered(index)
        return self._past.next_ids.get(number, number * IDS_PER_SOURCE)

    @property
    def _sources(self) -> list[Source]:
        return [Source(s.first_env, s.tracker.num_envs, s.reward()) for s in self._slots]

    def cut_open(self) -> None:
        for slot in self._slots:
            slot.tracker.reset()

    def tracker_states(self) -> list[dict[str, Any]]:
        return [slot.tracker.state_dict() for slot in self._slots]

    def open_rows(self, state: RunState) -> OpenRows:
        if not 0 < state.open_episodes <= MAX_LISTED_OPEN:
            return None
        parts = [slot.tracker.open_rows() for slot in self._slots]
        for rows, source in zip(parts, state.sources, strict=True):
            rows["env"] += source.first_env
            if source.reward == "record":
                rows["episode_return"][:] = np.nan
        return {name: plain(values) for name, values in join_rows(parts).items()}

    def log(self, tags: list[str], values: list[float], step: int | None) -> None:
        count = len(tags)
        with self.clock.lock:
            scalars = self._scalars
            scalars.step.extend([self.clock.now if step is None else step] * count)
            scalars.tag.extend(tags)
            scalars.value.extend(values)
            scalars.iteration.extend([self.iterations] * count)
            scalars.time.extend([self.clock.elapsed()] * count)

    def add_text(self, tag: str, text: str) -> None:
        with self.clock.lock:
            self._texts.append(Text(self.clock.now, self.clock.elapsed(), tag, text))

    def add_evaluation(self, episodes: Episodes, mode: str) -> Episodes:
        with self.clock.lock:
            step, time = self.clock.now, self.clock.elapsed()
            episodes = episodes.with_columns(
                step=step,
                iteration=self.iterations,
                time=time,
                attempt=self.attempt,
                evaluation=self._next_evaluation,
                mode=mode,
            )
            self._evaluations.append(Evaluation(step, time, episodes))
            self._evaluations_shaped |= episodes.context.shaped
            self._next_evaluation += self._world_size
            return episodes

    def mark_iteration(self) -> None:
        """End an iteration at this tick, and leave the counting for later."""
        with self.clock.lock:
            self._marks.append((self.clock.now, self.clock.elapsed()))
            self.iterations += 1

    def end_iteration(self) -> Iteration:
        with self.clock.lock:
            self.mark_iteration()
            self._drain()
            return self._iterations[-1]

    def take(self) -> tuple[RunState, Update]:
        """Everything since the last call, with the counters as of the same tick."""
        with self.clock.lock:
            context = self._drain().context
            books = [slot.tracker.books() for slot in self._slots]
            state = RunState(
                step=self.clock.now,
                time=self.clock.elapsed(),
                iterations=self.iterations,
                open_episodes=context.open_counts[self.clock.id][1],
                open_steps=sum(each.open for each in books),
                reset_only=self._reset_only + sum(each.reset_only for each in books),
                early_until=context.early_until,
                sources=tuple(self._sources),
                evaluations_shaped=self._evaluations_shaped,
            )
            parts, others = (
                self._episodes,
                (self._evaluations, self._iterations, self._scalars, self._texts),
            )
            self._clear()
        return state, Update(state.step, state.time, Episodes.concat(parts), *others)

    def _drain(self) -> Episodes:
        trackers = [slot.tracker for slot in self._slots]
        drained = [tracker.drain() for tracker in trackers]
        context: dict[str, Any] = {
            "open_counts": {
                self.clock.id: (self.clock.now, sum(t.open_episodes for t in trackers))
            },
            "early_until": max((each.context.early_until for each in drained), default=0),
            "shaped": any(source.reward == "shaped" for source in self._sources),
        }
        episodes = Episodes.concat(map(_in_the_run, drained, self._sources))
        marks, self._marks = self._marks, []
        cuts, first = np.array([step for step, _ in marks], np.int64), self.iterations - len(marks)
        episodes = episodes.with_context(**context).with_columns(
            iteration=lambda rows: first + cuts.searchsorted(rows["step"], side="right"),
            attempt=self.attempt,
        )
        returns, lengths = episodes.summaries(cuts), episodes.summaries(cuts, "length")
        returns[0], lengths[0] = self._unmarked[0] + returns[0], self._unmarked[1] + lengths[0]
        self._unmarked = returns.pop(), lengths.pop()
        for number, (step, time) in enumerate(marks):
            self._iterations.append(
                Iteration(first + number, step, time, returns[number], lengths[number])
            )
        self._episodes.append(episodes)
        self.waiting += len(episodes)
        return episodes


def _in_the_run(episodes: Episodes, source: Source) -> Episodes:
    if source.reward == "record":
        # A recorder gives the score only at the end, so a cut episode has none.
        excluded = episodes.excluded
        excluded.returns[excluded["reason"] == "cut"] = np.nan
    return episodes.with_columns(env=lambda rows: rows["env"] + source.first_env)
