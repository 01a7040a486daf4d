"""The one training loop: collect, update, record. It serves every algorithm and kind of env."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any

from rollbook.envs.protocol import MAX_SEED
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes
from rollbook.errors import NonFiniteError
from rollbook.networks.policy import Policy
from rollbook.rollouts.batch import Batch, Rollout
from rollbook.rollouts.collector import Collector
from rollbook.runs.run import Run
from rollbook.training import checkpoints
from rollbook.training.evaluation import column_of, score_of
from rollbook.training.faults import bad_input, bad_scalar
from rollbook.training.saver import Saver, crossed
from rollbook.training.setup import Parts
from rollbook.training.stopping import StopRequest

APPROXIMATE_TIMEOUTS = (
    "Timeouts were bootstrapped approximately, from the last observation seen, since the env gave "
    "no final one."
)


@dataclass
class Iteration:
    """What a callback is given after each update."""

    number: int
    step: int
    summary: Summary  # Of exactly the episodes that ended in this iteration.
    scalars: dict[str, float]
    evaluations: dict[str, Episodes]  # By name. Empty unless this iteration was evaluated.
    policy: Policy
    run: Run
    batch: Batch
    stopped: bool = False

    @property
    def evaluation(self) -> Episodes | None:
        """The one that picks `best`."""
        return next(iter(self.evaluations.values()), None)

    @cached_property
    def rollout(self) -> Rollout:
        """This iteration's transitions, episode by episode."""
        return Rollout.of(self.batch, self.batch.episode_order())

    def stop(self) -> None:
        """End training after this iteration."""
        self.stopped = True


Callback = Callable[[Iteration], Any]


@dataclass
class Position:
    """How far the loop has come."""

    step: int = 0  # That the learner has learned up to.
    iterations: int = 0
    evaluated_step: int = 0
    stopped: bool = False  # By a callback or a target, before the last step.
    masked: bool = False  # Whether the envs give action masks.
    evaluations: dict[str, int] = field(default_factory=dict)  # The last ones' numbers, by name.

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "Position":
        """From a checkpoint's description."""
        return cls(**{each.name: about[each.name] for each in fields(cls) if each.name in about})


class Loop:
    def __init__(
        self,
        name: str,
        parts: Parts,
        collector: Collector,
        run: Run,
        callback: Callback | None,
        stop_request: StopRequest,
        saver: Saver,
        at: Position,
    ):
        self.name, self.collector, self.run, self.callback = name, collector, run, callback
        self.stop_request, self.saver, self.at = stop_request, saver, at
        self.settings, self.learner, self.state = parts.settings, parts.learner, parts.state
        self.envs, self.eval_envs, self.rng = parts.envs, parts.eval_envs, parts.learn_rng
        self.evaluations: dict[str, Episodes] = {}  # The last in each env.
        self._best = checkpoints.best_mean(run.folder)
        self._next_batch: Batch | None = None
        self._between_iterations = True

    @property
    def policy(self) -> Policy:
        policy = self.learner.policy(self.state).with_mode(deterministic=True)
        policy.masked = self.at.masked
        return policy

    def train(self) -> None:
        """However it ends, the last state that was good is saved as the latest."""
        try:
            while self._rows_left() > 0 and not self.at.stopped:
                if self._next_batch is None and self.stop_request.signal:
                    command = shlex.join(["rollbook", "resume", str(self.run.path)])
                    self.stop_request.obey(f"at step {self.at.step:,}; to go on, run: {command}")
                self._iterate()
            if self.at.evaluated_step < self.at.step:
                self._evaluate(last=True)
        except BaseException:
            self.save(must=False)
            raise
        self.save(must=True)

    def save(self, *, must: bool) -> None:
        """Only between iterations do the learner, the envs and the rows all agree."""
        snapshot = self._snapshot if self._between_iterations else None
        digests = {name: each.evaluator.identity.digest for name, each in self.eval_envs.items()}
        about = asdict(self.at) | {"attempt": self.run.attempt, "eval_envs": digests}
        self.saver.save(self.policy, self.state, about, snapshot, must=must)

    def _snapshot(self) -> tuple[dict[str, Any], Any]:
        data = {
            "run": self.run.state_dict(),
            "collector": self.collector.saved(),
            "rng": self.rng.bit_generator.state,
            "eval_states": {name: each.saved_states() for name, each in self.eval_envs.items()},
        }
        if (replay := getattr(self.learner, "replay", None)) is None:
            return data, ()
        from rollbook.replay.saving import saved

        data["replay"], pieces = saved(replay)
        return data, pieces

    def _rows_left(self) -> int:
        return (self.settings.steps - self.run.step) // self.collector.tracker.num_envs

    def _iterate(self) -> None:
        settings, run, at, start = self.settings, self.run, self.at, self.run.step
        self._between_iterations = False
        batch, self._next_batch = self._next_batch or self._collect(self.state), None
        state, read_scalars = self.learner.update(
            self.state, batch, self.rng, start / settings.steps
        )
        self.collector.count()
        every = settings.steps // 10 if settings.eval_every is None else settings.eval_every
        last = self._rows_left() <= 0
        evaluate = self.eval_envs and (last or crossed(every, at.evaluated_step, run.step))
        save = self.saver.due(run.step)
        # A device can play on while the host reads results, unless the loop might pause here.
        pause = last or evaluate or save or self.callback or self.stop_request.signal
        if self.collector.compiled and settings.batch_mode == "truncate_episodes" and not pause:
            self._next_batch = self._collect(state)
        scalars = read_scalars()
        if fault := bad_input(batch, start, observations=False):
            raise self._stopped(fault)
        if fault := bad_scalar(scalars):
            cause = bad_input(batch, start, observations=True)
            raise self._stopped(cause or f"{fault} in the update at step {run.step:,}")
        self.state, at.step = state, run.step
        at.masked = batch.transitions.action_masks is not None
        run.log(scalars)
        if self.envs.approximate_timeouts:
            run.add_note(APPROXIMATE_TIMEOUTS)

        evaluations = self._evaluate(last=last) if evaluate else {}
        target = settings.target_return
        score = score_of(next(iter(evaluations.values()))) if evaluations else None
        at.stopped = score is not None and target is not None and score >= target
        at.iterations += 1
        if self.callback:
            seen = run.step, run.end_iteration(), scalars, evaluations, self.policy, run, batch
            self._between_iterations = True
            self.callback(iteration := Iteration(at.iterations - 1, *seen))
            at.stopped |= iteration.stopped
        else:
            run.mark_iteration()
            self._between_iterations = self._next_batch is None
        if save:
            self.save(must=False)

    def _collect(self, state: Any) -> Batch:
        settings, collector, actor = self.settings, self.collector, self.learner.policy(state)
        if settings.batch_mode == "truncate_episodes":
            rows = min(settings.rollout_steps, self._rows_left())
            return collector.collect(actor, rows, settings.rollout_steps)
        # Envs that cannot be paused have run on past their last counted row.
        if self.at.iterations:
            collector.reset(actor, int(self.rng.integers(MAX_SEED)))
        rows = settings.rollout_steps - 1
        blocks = [collector.collect(actor, rows)] if rows else []
        batch = Batch.joined([*blocks, *collector.finish(actor, cap=settings.step_cap)])
        # Lengths are powers of two, so that few programs are ever compiled.
        used = int(batch.transitions.valid.nonzero()[0][-1]) + 1
        return batch.resized(1 << (used - 1).bit_length())

    def _evaluate(self, *, last: bool) -> dict[str, Episodes]:
        """In every env. Only the first has a say in `best`, so the others stay held out."""
        if not self.eval_envs:
            return {}
        policy, at = self.policy.with_mode(deterministic=self.settings.eval_deterministic), self.at
        played = [
            each.evaluate(policy, self.run, self.settings, last=last)
            for each in self.eval_envs.values()
        ]
        self.evaluations = {str(column_of(each, "eval_name")): each for each in played}
        at.evaluations = {n: column_of(each, "evaluation") for n, each in self.evaluations.items()}
        at.evaluated_step, score = self.run.step, score_of(played[0])
        if score is not None and score >= self._best:
            summary = played[0].summary().to_dict()
            about = {"step": at.step, "iterations": at.iterations, "evaluation": summary}
            if self.saver.save_best(self.policy, self.state, about):
                self._best = score
        return self.evaluations

    def _stopped(self, fault: str) -> NonFiniteError:
        return NonFiniteError(
            f"training on {self.name} stopped: {fault}; the last good checkpoint, from step "
            f"{self.at.step:,}, is in {self.run.folder.checkpoints}"
        )
