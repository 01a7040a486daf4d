"""What a run has been given since its last commit: episodes, evaluations and logged values."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs.identity import EnvIdentity
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs, encodable
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.runs.journal import OpenRows
from rollbook.runs.resume import ResumeState
from rollbook.runs.state import RunState, Source
from rollbook.runs.trackers import TrackerSlots
from rollbook.sinks.update import Evaluation, Iteration, Media, Scalars, Text, Update


class Taken(NamedTuple):
    """One commit's worth, all as of one tick."""

    state: RunState
    update: Callable[[], Update]  # Joining the rows can wait until the clock's lock is free.
    envs: list[dict[str, object]]
    open_rows: OpenRows
    trackers: list[dict[str, Any]] | None


class WriteBuffer:
    """What a run has been given since its last commit, on one clock. Safe across threads."""

    def __init__(
        self, clock: Clock, resumed: ResumeState, attempt: int, rank: int, world_size: int
    ):
        state = resumed.state
        clock.set(state.step, state.time)
        self.clock, self.attempt = clock, attempt
        self.iterations, self.has_logged = state.iterations, False
        # Ranks take evaluations' numbers in turn.
        self._world_size = world_size
        self._next_evaluation = (
            resumed.next_evaluation + (rank - resumed.next_evaluation) % world_size
        )
        self._evaluations_shaped = state.evaluations_shaped
        self._curves, self._main_evaluation = resumed.curves, state.main_evaluation
        self._listed_envs: dict[object, str] = {}  # Digests, by where each was last used.
        self.unseen_columns = dict(state.unseen_columns)
        self._seen_columns = resumed.columns - self.unseen_columns.keys()
        self._blanks_given: set[str] = set()  # Columns that sinks have been given with no values.
        self.notes = dict.fromkeys(state.notes)
        self._marks: list[tuple[int, float]] = []
        self._unmarked = resumed.unmarked  # Returns and lengths since the last mark.
        self._clear()
        if resumed.trackers is None and state.open_steps:
            self._episodes.append(resumed.cut_open(rank).with_columns(attempt=attempt))
        self.slots = TrackerSlots(clock, resumed, rank, world_size)

    def _clear(self) -> None:
        self._episodes: list[Episodes] = []
        self._evaluations: list[Evaluation] = []
        self._iterations: list[Iteration] = []
        self._texts: list[Text] = []
        self._scalars = Scalars([], [], [], [], [])
        self._media: list[Media] = []
        self._envs: list[dict[str, object]] = []
        self.waiting = 0  # Episodes, and media by the kilobyte.

    def add_tracker(
        self,
        num_envs: int,
        autoreset: str,
        columns: ColumnSpecs | None,
        reward: Callable[[], Reward],
        on_settled: Callable[[int], None],
        continues: bool = False,
        env: EnvIdentity | None = None,
    ) -> Tracker:
        def take_slot(tracker: Tracker, continues: bool = False) -> None:
            with self.clock.lock:
                first_env = self.slots.add(tracker, reward, continues, self._drain)
                if env:
                    self.add_env(env, "training", first_env, tracker.num_envs)

        tracker = Tracker(
            num_envs,
            autoreset,
            columns,
            clock=self.clock,
            on_settled=on_settled,
            before_late_rows=self._end_marked,
            on_used_again=take_slot,
        )
        take_slot(tracker, continues)
        return tracker

    def add_env(
        self, env: EnvIdentity, role: str, first_env: int | None = None, num_envs: int | None = None
    ) -> None:
        """A row says which env the env numbers from `first_env` stand for, from this step on."""
        with self.clock.lock:
            place = (role, env.digest) if first_env is None else first_env
            if self._listed_envs.get(place) != env.digest:
                self._listed_envs[place] = env.digest
                row = {"name": encodable(env.name), "description": json.dumps(env.description)}
                where = {"step": self.clock.now, "env": first_env, "num_envs": num_envs}
                self._envs.append({"role": role, "digest": env.digest, **row, **where})

    def log(self, tags: list[str], values: list[float], step: int | None) -> None:
        count = len(tags)
        with self.clock.lock:
            scalars, self.has_logged = self._scalars, True
            scalars.step.extend([self.clock.now if step is None else step] * count)
            scalars.tag.extend(tags)
            scalars.value.extend(values)
            scalars.iteration.extend([self.iterations] * count)
            scalars.time.extend([self.clock.elapsed()] * count)

    def add_text(self, tag: str, text: str) -> None:
        with self.clock.lock:
            self._texts.append(Text(self.clock.now, self.clock.elapsed(), tag, text))

    def add_media(self, tag: str, kind: str, data: bytes, metadata: str, step: int | None) -> None:
        with self.clock.lock:
            step = self.clock.now if step is None else step
            self._media.append(Media(step, self.clock.elapsed(), tag, kind, data, metadata))
            self.waiting += len(data) >> 10

    def add_evaluation(
        self,
        episodes: Episodes,
        mode: str,
        name: str | None,
        env: EnvIdentity | None,
        policy: str | None,
    ) -> Episodes:
        with self.clock.lock:
            if name is None:
                name = self._curves.default_name(env)
                self._main_evaluation = self._main_evaluation or name
            if env:
                self.add_env(env, "evaluation")
            step, time = self.clock.now, self.clock.elapsed()
            episodes = self._note_columns(episodes).with_columns(
                step=step,
                iteration=self.iterations,
                time=time,
                attempt=self.attempt,
                evaluation=self._next_evaluation,
                mode=mode,
                eval_name=name,
                eval_env=env and env.digest,
                eval_policy=policy,
                eval_seed=lambda rows: rows.get("eval_seed", np.full(len(rows["step"]), None)),
            )
            curve = self._curves.label(episodes, self._main_evaluation)
            self._evaluations.append(Evaluation(step, time, episodes, curve))
            self._evaluations_shaped |= episodes.context.shaped
            self._next_evaluation += self._world_size
            return episodes

    def mark_iteration(self) -> None:
        """End an iteration at this tick, and leave the counting for later."""
        with self.clock.lock:
            for tracker in self.slots.trackers:
                tracker.end_iteration()
            self._marks.append((self.clock.now, self.clock.elapsed()))
            self.iterations += 1

    def end_iteration(self) -> Iteration:
        with self.clock.lock:
            self.mark_iteration()
            self._drain()
            return self._iterations[-1]

    def take(self, *, with_trackers: bool = False) -> Taken:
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
                main_evaluation=self._main_evaluation,
            )
            parts, envs, open_rows = self._episodes, self._envs, self.slots.open_rows()
            trackers = self.slots.states() if with_trackers else None
            others = self._evaluations, self._iterations, self._scalars, self._texts, self._media
            if self.waiting or self._evaluations:
                self._blanks_given |= self.unseen_columns.keys()
            self._clear()
            seen = set(self._seen_columns)

        def update() -> Update:
            episodes = Episodes.concat(parts).with_defaults(seen)
            return Update(state.step, state.time, episodes, *others, state.notes)

        return Taken(state, update, envs, open_rows, trackers)

    @property
    def has_logs(self) -> bool:
        """Whether anything but training's steps waits for the next commit."""
        return bool(self._scalars.step or self._evaluations or self._texts or self._media)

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
        drained = [
            _in_the_run(tracker.drain(), self.slots.source(index))
            for index, tracker in enumerate(trackers)
            if tracker.columns or tracker.has_ended_episodes
        ]
        still_open = sum(tracker.open_episodes for tracker in trackers)
        context: dict[str, Any] = {
            "open_counts": {self.clock.id: (self.clock.now, still_open)},
            "early_until": max((tracker.early_until for tracker in trackers), default=0),
            "shaped": any(source.reward == "shaped" for source in self.slots.sources),
        }
        episodes = self._note_columns(Episodes.concat(drained))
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
