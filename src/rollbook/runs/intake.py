"""What a run has been given since its last commit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.runs.past import Past
from rollbook.runs.slots import Slots
from rollbook.runs.state import RunState, Source
from rollbook.sinks.update import Evaluation, Iteration, Scalars, Text, Update


class Intake:
    """Gathers a run's trackers, logs and evaluations onto one clock. Safe across threads."""

    def __init__(self, clock: Clock, past: Past, attempt: int, rank: int, world_size: int):
        state = past.state
        clock.set(state.step, state.time)
        self.clock, self.attempt = clock, attempt
        self.iterations = state.iterations
        # Ranks take evaluations' numbers in turn.
        self._world_size = world_size
        self._next_evaluation = past.next_evaluation + (rank - past.next_evaluation) % world_size
        self._evaluations_shaped = state.evaluations_shaped
        self.unseen_columns = dict(state.unseen_columns)
        self._seen_columns = past.columns - self.unseen_columns.keys()
        self._blanks_given: set[str] = set()  # Columns that sinks have been given with no values.
        self.notes = dict.fromkeys(state.notes)
        self._marks: list[tuple[int, float]] = []
        self._unmarked = past.unmarked  # Returns and lengths since the last mark.
        self._clear()
        if past.trackers is None and state.open_steps:
            self._episodes.append(past.cut_open(rank).with_columns(attempt=attempt))
        self.slots = Slots(clock, past, rank, world_size)
        self.trackers = self.slots.added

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
        make = partial(
            Tracker,
            num_envs,
            autoreset,
            columns,
            on_settled=on_settled,
            before_late_rows=self._end_marked,
        )
        with self.clock.lock:
            return self.slots.add(make, reward, continues, self._drain)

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
            episodes = self._note_columns(episodes).with_columns(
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
            for tracker in self.trackers:
                tracker.end_iteration()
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
            books = [tracker.books() for tracker in self.slots.trackers]
            state = RunState(
                step=self.clock.now,
                time=self.clock.elapsed(),
                iterations=self.iterations,
                open_episodes=context.open_counts[self.clock.id][1],
                open_steps=sum(each.open for each in books),
                reset_only=self.slots.reset_only,
                early_until=context.early_until,
                sources=tuple(self.slots.sources),
                evaluations_shaped=self._evaluations_shaped,
                unseen_columns=self.unseen_columns,
                notes=tuple(self.notes),
            )
            parts = self._episodes
            others = self._evaluations, self._iterations, self._scalars, self._texts
            if self.waiting or self._evaluations:
                self._blanks_given |= self.unseen_columns.keys()
            self._clear()
            seen = set(self._seen_columns)
        episodes = Episodes.concat(parts).with_defaults(seen)
        return state, Update(state.step, state.time, episodes, *others)

    @property
    def outdates_sinks(self) -> bool:
        """Whether rows that sinks were given with no value have one after all."""
        return bool(self._blanks_given & self._seen_columns)

    def _note_columns(self, episodes: Episodes) -> Episodes:
        """A column has values once any step of the run has had one."""
        self._seen_columns |= episodes.rows.keys() - episodes.context.unseen
        unseen = {**self.unseen_columns, **episodes.context.unseen}
        self.unseen_columns = {k: v for k, v in unseen.items() if k not in self._seen_columns}
        return episodes.with_defaults(self._seen_columns)

    def _end_marked(self) -> None:
        """An episode whose end shows only later belongs to the iteration in which it shows."""
        if self._marks:
            self._drain()

    def _drain(self) -> Episodes:
        trackers = self.slots.trackers
        drained = [tracker.drain() for tracker in trackers]
        still_open = sum(tracker.open_episodes for tracker in trackers)
        context: dict[str, Any] = {
            "open_counts": {self.clock.id: (self.clock.now, still_open)},
            "early_until": max((each.context.early_until for each in drained), default=0),
            "shaped": any(source.reward == "shaped" for source in self.slots.sources),
        }
        episodes = self._note_columns(
            Episodes.concat(map(_in_the_run, drained, self.slots.sources))
        )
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
