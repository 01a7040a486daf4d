"""A run that is being written."""

import atexit
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from types import TracebackType
from typing import Any, TypeVar, cast, get_args

from rollbook.envs.proxy import trackers_in
from rollbook.envs.track import tracked
from rollbook.episodes.clock import Clock
from rollbook.episodes.columns import ColumnSpecs, encodable, parse_columns, warn_of_unseen
from rollbook.episodes.scores import Reward
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError, unknown
from rollbook.rollouts.evaluate import evaluate
from rollbook.rollouts.policies import action_mode
from rollbook.runs import interrupts
from rollbook.runs.blocks import BlockFeed, as_block
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.runs.intake import Intake
from rollbook.runs.logged import checked_scalars, number
from rollbook.runs.recorder import Recorder
from rollbook.runs.saved import Resume, as_plain_data
from rollbook.runs.seat import Seat
from rollbook.runs.tracked_envs import TrackedEnvs
from rollbook.runs.views import Views
from rollbook.sinks.choosing import chosen_sinks
from rollbook.sinks.tensorboard import tensorboard_command
from rollbook.sinks.terminal import TerminalSink
from rollbook.sinks.update import Sink

Env = TypeVar("Env")


class Run:
    """Records episodes, logs and evaluations into a folder, on one clock.

    Rows reach the disk within about a second. Closing folds them into Parquet; a run that is never
    closed is closed when Python exits.

    `resume` reopens a run: at a `state_dict()`, after its last row (True), or at step 0
    ("restart"). Processes that share a run each give their `rank`, and the `world_size`.
    """

    def __init__(
        self,
        path: PathLike,
        config: Any = None,
        *,
        resume: Resume = None,
        rank: int = 0,
        world_size: int = 1,
        tensorboard: bool = True,
        terminal: bool = False,
        sinks: Iterable[Sink | str] = (),
    ):
        self.folder = RunFolder(path)
        self.path = self.folder.path
        self.closed = False
        self._tracked = TrackedEnvs()
        self._pid = os.getpid()
        self._clock = Clock()
        outputs = chosen_sinks(sinks) + chosen_sinks([TerminalSink(self.path.name)] * terminal)
        self._seat = seat = Seat(self.folder, config, resume, rank, world_size, tensorboard)
        self.attempt, self.rank, self.world_size = seat.attempt, seat.rank, seat.world_size
        self.config: dict[str, Any] = seat.manifest["config"]
        with ExitStack() as on_failure:
            on_failure.callback(seat.release)
            self._views = Views(seat, outputs, tensorboard)
            past = seat.past
            self._clock.id = seat.manifest["id"] + f"-{self.rank}" * (self.world_size > 1)
            self._intake = Intake(self._clock, past, self.attempt, self.rank, self.world_size)
            self.first_step = self.step  # Where this attempt began.
            self._blocks = BlockFeed(self.tracker, self._intake.log, self.step, past.paused)
            self._recorder = Recorder(self._intake, seat.journal, self._views.own, past.position)
            on_failure.pop_all()
        self._release_signals = interrupts.guard()
        atexit.register(self._close_at_exit)

    @property
    def step(self) -> int:
        """Rows delivered so far, over all of this process's tracked envs."""
        return self._clock.now

    @property
    def iterations(self) -> int:
        """Iterations ended so far."""
        return self._intake.iterations

    @property
    def tensorboard_command(self) -> str:
        """The command that shows every episode. By default TensorBoard keeps a sample of 1,000."""
        return tensorboard_command(self.folder.tensorboard)

    def track(
        self, env: Env, columns: ColumnSpecs | None = None, *, autoreset: object = None
    ) -> Env:
        """The same kind of env, with every episode recorded here. What it returns is unchanged.

        `autoreset` is needed only for a vector env whose mode can be neither read nor seen.
        """
        self._check_open()
        if self.tracks(env):
            raise InputError(
                "this env is already tracked by this run; its episodes would count twice"
            )
        proxy = tracked(env, self._add_tracker, parse_columns(columns), autoreset)
        self._tracked.proxies.append(proxy)
        return cast(Env, proxy)

    def tracks(self, env: Any) -> bool:
        """Whether this run already tracks the env, at any of its layers."""
        return any(tracker in self._intake.trackers for tracker in trackers_in(env))

    def tracker(
        self,
        num_envs: int,
        autoreset: str = "same_step",
        columns: ColumnSpecs | None = None,
        reward: Reward | Callable[[], Reward] = "seen",
        *,
        continues: bool = False,
    ) -> Tracker:
        """A tracker for you to feed. The run drains it.

        In a reopened run the k-th takes the k-th old one's place. It `continues` that one's open
        episodes if you have restored your envs; otherwise they are cut.
        """
        self._check_open()
        if callable(reward):  # An env may show more as it is played.
            return self._add_tracker(num_envs, autoreset, columns, reward, continues)
        if reward not in get_args(Reward):
            raise unknown("kind of reward", reward, get_args(Reward))
        return self._add_tracker(num_envs, autoreset, columns, lambda: reward, continues)

    def record(
        self,
        rewards: Any,
        terminated: Any = None,
        truncated: Any = None,
        info: Any = None,
        *,
        autoreset: str = "same_step",
        columns: ColumnSpecs | None = None,
        continues: bool = False,
    ) -> None:
        """Count one [time, env] block of a compiled loop. Each block follows on from the last.

        It also takes the stacked results of `raw_step`, which need no `autoreset`.
        """
        self._check_open()
        block = as_block(rewards, terminated, truncated)
        self._blocks.feed(block, info, autoreset, columns, continues)

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        """As in TensorBoard's `SummaryWriter`, but on the run's clock, whatever the script counts.

        The script's step stands only where nothing is tracked.
        """
        if self._blocks.tracker is None:
            self.log({tag: scalar_value}, None if self._intake.trackers else global_step)
        else:
            self._check_open()
            self._blocks.hold(encodable(tag), number(tag, scalar_value))

    def add_text(self, tag: str, text_string: str, *_: Any, **__: Any) -> None:
        """As in TensorBoard's `SummaryWriter`, at the current step."""
        self._check_open()
        self._intake.add_text(encodable(tag), encodable(text_string))

    def add_note(self, note: str) -> None:
        """Store a sentence that qualifies the run's figures. `show` and `compare` print it."""
        self._check_open()
        self._intake.notes[encodable(note)] = None

    def log(self, scalars: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers, by default at the current step. A value of None is not recorded."""
        self._check_open()
        self._intake.log(*checked_scalars(scalars, step))

    def end_iteration(self) -> Summary:
        """Close an iteration, and summarise exactly the episodes that ended in it."""
        self._check_open()
        self.last_iteration = self._intake.end_iteration()
        self._recorder.keep_up(0)
        return self.last_iteration.summary

    def mark_iteration(self) -> None:
        """`end_iteration` for a caller that does not need the summary now. It costs less."""
        self._check_open()
        self._intake.mark_iteration()

    def evaluate(
        self,
        policy: Any,
        env: Any,
        *,
        mode: str | None = None,
        columns: ColumnSpecs | None = None,
        normalise_like: object = None,
        **options: Any,
    ) -> Episodes:
        """`rollbook.evaluate`, recorded in `evaluations/` at the current step, as `mode`.

        It has the tracked envs' columns, and their observation statistics, frozen.
        `normalise_like` names another env to take those from, or is False for none.
        """
        self._check_open()
        asked_for = parse_columns(columns)
        columns = {**self._tracked.columns, **asked_for}
        statistics = self._tracked.statistics_for(env, normalise_like)
        episodes = evaluate(
            policy, env, columns=columns, statistics=statistics, warn_unseen=False, **options
        )
        # This env may lack what training's had, and a default of 0 would be no measurement.
        episodes = episodes.without_defaults(episodes.context.unseen.keys() - asked_for)
        mode = mode or action_mode(policy, options.get("deterministic"))
        return self.add_evaluation(episodes, mode)

    def add_evaluation(self, episodes: Episodes, mode: str) -> Episodes:
        """Record evaluation episodes that were played elsewhere, at the current step."""
        self._check_open()
        return self._intake.add_evaluation(episodes, encodable(mode))

    def flush(self) -> dict[str, int]:
        """Sync everything so far to the disk, and return the journal's position."""
        self._check_open()
        self._blocks.release()
        self._recorder.flush()
        return {"attempt": self.attempt, "offset": self._recorder.journal.position}

    def state_dict(self) -> dict[str, Any]:
        """Sync, and return plain data for your checkpoint, to reopen with `Run(resume=state)`."""
        self._check_open()
        self._blocks.release()
        synced = self._recorder.flush(saving=True)
        return as_plain_data(self._seat.manifest, self.rank, self._blocks.paused, **synced)

    def close(self, status: str = "finished") -> None:
        """Exclude the open episodes as cut, and fold the journal into Parquet."""
        if self.closed or os.getpid() != self._pid:
            return
        self.closed = True
        atexit.unregister(self._close_at_exit)
        try:
            with closing(self._views):
                self._blocks.release()
                idle = self.step == self.first_step and status == "finished"
                if unused := self._tracked.close(idle):
                    status = "failed"
                for tracker in self._intake.slots.trackers:
                    tracker.close()
                self._recorder.close()
            unseen = self._intake.unseen_columns if self._intake.outdates_sinks else None
            self._seat.close(status, partial(self._views.rebuild, unseen=unseen))
        finally:
            self._seat.release()
            self._release_signals()
        if unused:
            raise unused
        warn_of_unseen(self._intake.unseen_columns if self.step else {})

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.close(_status_after(error))

    def _close_at_exit(self) -> None:
        # Python notes the exception that ended a script. In a prompt, it notes every one.
        self.close(_status_after(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)))

    def __repr__(self) -> str:
        return f"<Run {self.path}: {'closed' if self.closed else 'open'} at step {self.step:,}>"

    def _add_tracker(
        self,
        num_envs: int,
        autoreset: str,
        columns: ColumnSpecs | None,
        reward: Callable[[], Reward],
        continues: bool = False,
    ) -> Tracker:
        return self._intake.add_tracker(
            num_envs, autoreset, columns, reward, self._on_settled, continues
        )

    def _on_settled(self, waiting: int) -> None:
        if not self.closed and os.getpid() == self._pid:
            self._recorder.keep_up(waiting)
        else:
            message = f"steps taken now do not reach {self.path}: {self._why_not()}"
            warnings.warn(message, stacklevel=1)

    def _check_open(self) -> None:
        if self.closed or os.getpid() != self._pid:
            raise InputError(f"cannot add to {self.path}: {self._why_not()}")

    def _why_not(self) -> str:
        if self.closed:
            return "the run is closed"
        return "another process opened it; track the vector env, not the envs inside its workers"


def _status_after(error: object) -> str:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    return "failed" if isinstance(error, Exception) else "interrupted"
