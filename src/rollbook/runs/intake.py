"""What a run has been given since its last commit."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs
from rollbook.episodes.scores import Reward
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.runs.state import RunState, Source
from rollbook.sinks.update import Evaluation, Iteration, Scalars, Text, Update

# Each tracked batch numbers its episodes in a range of its own, so that ids never depend on the
# order in which batches are settled.
IDS_PER_SOURCE = 10**12


class Intake:
    """Gathers a run's trackers, logs and evaluations onto one clock. Safe across threads."""

    def __init__(self, clock: Clock, attempt: int):
        self.clock = clock
        self.trackers: list[Tracker] = []
        self.iterations = 0
        self.evaluations = 0
        self.waiting = 0
        self._attempt = attempt
        self._rewards: list[Callable[[], Reward]] = []  # An env may reveal more as it is played.
        self._evaluations_shaped = False
        self._marks: list[tuple[int, float]] = []
        self._unmarked = Summary(), Summary()  # Returns and lengths since the last mark.
        self._clear()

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
    ) -> Tracker:
        with self.clock.lock:
            tracker = Tracker(
                num_envs,
                autoreset,
                columns,
                clock=self.clock,
                first_episode=len(self.trackers) * IDS_PER_SOURCE,
                on_settled=on_settled,
            )
            self._rewards.append(reward)
            self.trackers.append(tracker)
            return tracker

    @property
    def _sources(self) -> list[Source]:
        sizes = [tracker.num_envs for tracker in self.trackers]
        firsts = itertools.accumulate(sizes, initial=0)
        return list(map(Source, firsts, sizes, (reward() for reward in self._rewards)))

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
                attempt=self._attempt,
                evaluation=self.evaluations,
                mode=mode,
            )
            self._evaluations.append(Evaluation(step, time, episodes))
            self._evaluations_shaped |= episodes.context.shaped
            self.evaluations += 1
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
            books = [tracker.books() for tracker in self.trackers]
            state = RunState(
                step=self.clock.now,
                time=self.clock.elapsed(),
                iterations=self.iterations,
                open_episodes=context.open_counts[self.clock.id][1],
                open_steps=sum(each.open for each in books),
                reset_only=sum(each.reset_only for each in books),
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
        drained = [tracker.drain() for tracker in self.trackers]
        context: dict[str, Any] = {
            "open_counts": {
                self.clock.id: (self.clock.now, sum(t.open_episodes for t in self.trackers))
            },
            "early_until": max((each.context.early_until for each in drained), default=0),
            "shaped": any(source.reward == "shaped" for source in self._sources),
        }
        episodes = Episodes.concat(map(_in_the_run, drained, self._sources))
        marks, self._marks = self._marks, []
        cuts, first = np.array([step for step, _ in marks], np.int64), self.iterations - len(marks)
        episodes = episodes.with_context(**context).with_columns(
            iteration=lambda rows: first + cuts.searchsorted(rows["step"], side="right"),
            attempt=self._attempt,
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
