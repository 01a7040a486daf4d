"""From what a run is given to its journal, and on to its sinks."""

import json
import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs.identity import EnvIdentity
from rollbook.episodes.agents import AGENTS, agent_rows
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs, encodable
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Episodes, Rows, join_rows
from rollbook.episodes.tracker import Tracker
from rollbook.errors import RollbookError
from rollbook.runs.attempt import RunAttempt
from rollbook.runs.journal import Chunk, OpenRows
from rollbook.runs.resume import Position, ResumeState
from rollbook.runs.state import RunState, Source
from rollbook.runs.tables import SCHEMAS, Tables, to_arrow
from rollbook.runs.trackers import TrackerSlots
from rollbook.sinks.fanout import Fanout
from rollbook.sinks.update import Evaluation, Iteration, Media, Scalars, Text, Update

FLUSH_SECONDS = 0.5
MAX_WAITING_EPISODES = 100_000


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


class Writer:
    """Commits twice a second from its own thread, whatever the training loop is busy with.

    Rows leave the queue only once they are on the disk. A failed write is tried again, and any
    other error is raised in the loop, at its next call.
    """

    def __init__(self, buffer: WriteBuffer, attempt: RunAttempt, sinks: Fanout):
        self.error: BaseException | None = None
        self.folder_was_lost = False
        self._buffer, self._attempt, self._sinks = buffer, attempt, sinks
        self._position = dict(attempt.resumed.position)
        self._state = replace(attempt.resumed.state, iterations=-1)  # The first is never left out.
        self._queue: deque[Taken] = deque()
        self._flushing = threading.Lock()
        self._stop = threading.Event()
        self._warned = self._loop_takes = False
        # Arrow imports pandas, if installed, on its first conversion. That would fail at exit.
        to_arrow("iterations", {"step": np.zeros(1, np.int64)})
        self._thread = threading.Thread(target=self._keep_flushing, name="rollbook", daemon=True)
        self._thread.start()

    def flush(self, *, with_trackers: bool = False) -> tuple[Position, Taken]:
        """Put everything so far on the disk. Returns where the run then stands."""
        with self._flushing:
            taken = self._take(with_trackers=with_trackers)
            self._write(through=taken)
            return dict(self._position), taken

    def keep_up(self, waiting: int) -> None:
        """Make a loop that ends episodes faster than they can be written wait, to bound memory."""
        self.check()
        if self._stop.is_set():
            return
        if waiting + self._buffer.waiting > MAX_WAITING_EPISODES:
            self._try(self.flush)
        elif self._loop_takes:
            self._take()

    @property
    def is_abandoned(self) -> bool:
        """Whether the folder is deleted and nothing new has come, as in a notebook's old run."""
        buffer, folder = self._buffer, self._attempt.folder
        idle = buffer.clock.now == self._state.step and not (self._queue or buffer.has_logs)
        return idle and folder.is_deleted

    def check(self) -> None:
        if self.error:
            raise RollbookError(
                f"cannot write {self._attempt.folder.path} any further: {self.error!r}; it holds "
                f"every row up to step {self._state.step:,}"
            ) from self.error

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def close(self) -> None:
        self.stop()
        self._state = replace(self._state, iterations=-1)  # The last commit is never left out.
        try:
            self.flush()
        except OSError:
            raise
        except Exception as error:  # noqa: BLE001 - The rows before it can still be compacted.
            self.error = self.error or error

    def _take(self, *, with_trackers: bool = False) -> Taken:
        with self._buffer.clock.lock:
            self._loop_takes = False
            self._queue.append(taken := self._buffer.take(with_trackers=with_trackers))
            return taken

    def _write(self, through: Taken | None = None) -> None:
        self.folder_was_lost |= self._attempt.keep_folder()
        self._attempt.journal.touch()
        while self._queue:
            taken = self._queue[0]
            state, update = taken.state, taken.update()
            tables = _tables(update, taken.envs, self._buffer.attempt)
            if changed := tables or replace(state, time=self._state.time) != self._state:
                self._attempt.journal.append(Chunk(state, tables, taken.open_rows))
                self._state, self._position["step"] = state, state.step
                for name, table in tables.items():
                    self._position[name] += len(table)
            self._queue.popleft()
            if changed:
                self._sinks.write(update)
            if taken is through:
                break

    def _keep_flushing(self) -> None:
        try:
            while not self._stop.wait(FLUSH_SECONDS):
                self._try(self._flush_in_background)
        except BaseException as error:  # noqa: BLE001 - `check` raises it in the loop.
            self.error = error

    def _flush_in_background(self) -> None:
        with self._flushing:
            if self.is_abandoned:
                return
            with self._buffer.clock.lock:
                # A copy from a GPU in this thread would break a CUDA graph that the loop captures.
                if [each for each in self._buffer.slots.trackers if each.settle_in_its_loop()]:
                    self._loop_takes = True
                else:
                    self._take()
            self._write()

    def _try(self, flush: Callable[[], object]) -> None:
        try:
            flush()
            self._warned = False
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"cannot write {self._attempt.journal.path} ({error.strerror}); "
                    "rows are kept in memory until a write succeeds",
                    stacklevel=1,
                )


def _tables(update: Update, envs: list[dict[str, object]], attempt: int) -> Tables:
    """The tables that have new rows."""
    rows = _episode_rows(update.episodes, update.evaluations)
    iterations = update.iterations
    logged: dict[str, dict[str, Any]] = {
        "scalars": update.scalars._asdict(),
        "texts": {name: [getattr(each, name) for each in update.texts] for name in Text._fields},
        "media": {name: [getattr(each, name) for each in update.media] for name in Media._fields},
        "envs": {name: [each.get(name) for each in envs] for name in SCHEMAS["envs"].names},
        "iterations": {
            "step": [each.step for each in iterations],
            "iteration": [each.number for each in iterations],
            "time": [each.time for each in iterations],
        },
    }
    for name, table in logged.items():
        rows[name] = table | {"attempt": np.full(len(table["step"]), attempt, np.int64)}
    return {name: to_arrow(name, table) for name, table in rows.items() if len(table["step"])}


def _episode_rows(trained: Episodes, evaluations: list[Evaluation]) -> dict[str, Rows]:
    played = {"episodes": trained}
    if evaluations:
        played["evaluations"] = Episodes.concat(each.episodes for each in evaluations)
    played = {name: table.with_defaults(table.context.unseen) for name, table in played.items()}
    rows = {name: _without(table.rows, AGENTS) for name, table in played.items()}
    excluded = join_rows([table.excluded.rows for table in played.values()])
    rows["excluded"] = _without(excluded, AGENTS)
    if teams := [agent_rows(table.rows) for table in played.values() if AGENTS in table.rows]:
        agents = join_rows(teams)
        agents["agent_return"] = agents["episode_return"]
        rows["agents"] = {name: agents[name] for name in SCHEMAS["agents"].names if name in agents}
    return rows


def _without(rows: Rows, *names: str) -> Rows:
    return {name: values for name, values in rows.items() if name not in names}
