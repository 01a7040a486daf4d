"""The one training loop: collect, update, record. It serves every algorithm and kind of env."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rollbook.algorithms.learner import Learner
from rollbook.envs.protocol import MAX_SEED, first_seed
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import Episodes
from rollbook.errors import NonFiniteError
from rollbook.networks.policy import Policy
from rollbook.rollouts.batch import Batch, Rollout
from rollbook.rollouts.collector import Collector
from rollbook.rollouts.evaluate import Evaluator
from rollbook.rollouts.policies import action_mode
from rollbook.runs.run import Run
from rollbook.settings import Settings
from rollbook.training import checkpoints
from rollbook.training.faults import bad_input, bad_scalar

CHECKPOINT_SECONDS = 60
EVALUATION_STREAM = 2


@dataclass
class Iteration:
    """What a callback is given after each update."""

    number: int
    step: int
    summary: Summary  # Of exactly the episodes that ended in this iteration.
    scalars: dict[str, float]
    evaluation: Episodes | None
    policy: Policy
    run: Run
    batch: Batch
    stopped: bool = False

    @cached_property
    def rollout(self) -> Rollout:
        """This iteration's transitions, episode by episode."""
        return Rollout.of(self.batch, self.batch.episode_order())

    def stop(self) -> None:
        """End training after this iteration."""
        self.stopped = True


Callback = Callable[[Iteration], Any]


@dataclass
class Loop:
    name: str
    settings: Settings
    learner: Learner
    state: Any
    collector: Collector
    evaluator: Evaluator | None
    run: Run
    rng: np.random.Generator
    callback: Callback | None

    def __post_init__(self) -> None:
        self.iterations = 0
        self.evaluation: Episodes | None = None
        self._learned_step = 0  # The step that `state` has learned up to.
        self._evaluated_step = self._saved_step = 0
        self._saved_time = time.monotonic()
        self._best = -np.inf
        self._next_batch: Batch | None = None

    @property
    def policy(self) -> Policy:
        return self.learner.policy(self.state).with_mode(deterministic=True)

    def train(self) -> None:
        """However it ends, the last state that was good is saved as the latest."""
        try:
            while self._rows_left() > 0 and self._iterate():
                pass
            if self._evaluated_step < self._learned_step:
                self._evaluate()
        finally:
            if self._saved_step < self._learned_step or not self._saved_step:
                self._save("latest")

    def _rows_left(self) -> int:
        return (self.settings.steps - self.run.step) // self.collector.tracker.num_envs

    def _iterate(self) -> bool:
        """One iteration. Returns whether to go on."""
        settings, run, start = self.settings, self.run, self.run.step
        batch = self._next_batch or self._collect(self.state)
        state, read_scalars = self.learner.update(
            self.state, batch, self.rng, start / settings.steps
        )
        self.collector.count()
        # A device can play on while the host reads results. An unused batch is never counted.
        ahead = self.collector.compiled and settings.batch_mode == "truncate_episodes"
        self._next_batch = self._collect(state) if ahead and self._rows_left() > 0 else None
        scalars = read_scalars()
        if fault := bad_input(batch, start, observations=False):
            raise self._stopped(fault)
        if fault := bad_scalar(scalars):
            cause = bad_input(batch, start, observations=True)
            raise self._stopped(cause or f"{fault} in the update at step {run.step:,}")
        self.state, self._learned_step = state, run.step
        run.log(scalars)

        every = settings.steps // 10 if settings.eval_every is None else settings.eval_every
        due = self._crossed(every, self._evaluated_step) or self._rows_left() <= 0
        evaluation = self._evaluate() if due else None
        go_on = not (evaluation and self._reached_target(evaluation.summary()))
        if self.callback:
            seen = run.step, run.end_iteration(), scalars, evaluation, self.policy, run, batch
            iteration = Iteration(self.iterations, *seen)
            self.iterations += 1
            self.callback(iteration)
            go_on = go_on and not iteration.stopped
        else:
            run.mark_iteration()
            self.iterations += 1
        if self._checkpoint_due():
            self._save("latest")
        return go_on

    def _collect(self, state: Any) -> Batch:
        settings, collector, actor = self.settings, self.collector, self.learner.policy(state)
        if settings.batch_mode == "truncate_episodes":
            rows = min(settings.rollout_steps, self._rows_left())
            return collector.collect(actor, rows, settings.rollout_steps)
        if self.iterations:  # Envs that cannot be paused have run on past their last counted row.
            collector.reset(actor, int(self.rng.integers(MAX_SEED)))
        rows = settings.rollout_steps - 1
        blocks = [collector.collect(actor, rows)] if rows else []
        batch = Batch.joined([*blocks, *collector.finish(actor, cap=settings.step_cap)])
        # Lengths are powers of two, so that few programs are ever compiled.
        used = int(batch.transitions.valid.nonzero()[0][-1]) + 1
        return batch.resized(1 << (used - 1).bit_length())

    def _evaluate(self) -> Episodes | None:
        settings = self.settings
        if self.evaluator is None:
            return None
        policy = self.policy.with_mode(deterministic=settings.eval_deterministic)
        # The same start states every time, and other ones than `rollbook eval` uses by default.
        seed = first_seed(settings.seed, EVALUATION_STREAM)
        played = self.evaluator(policy, settings.eval_episodes, seed)
        self.evaluation = self.run.add_evaluation(played, action_mode(policy, None))
        self._evaluated_step, summary = self.run.step, played.summary()
        if summary.mean is not None and not summary.invalid and summary.mean >= self._best:
            self._best = summary.mean
            self._save("best", evaluation=summary.to_dict())
        return self.evaluation

    def _reached_target(self, summary: Summary) -> bool:
        target = self.settings.target_return
        if target is None or summary.mean is None:
            return False
        return summary.mean >= target and not summary.invalid

    def _crossed(self, every: int, since: int) -> bool:
        return every > 0 and self.run.step // every > since // every

    def _checkpoint_due(self) -> bool:
        if self.settings.checkpoint_every is None:
            return time.monotonic() - self._saved_time >= CHECKPOINT_SECONDS
        return self._crossed(self.settings.checkpoint_every, self._saved_step)

    def _save(self, name: str, **about: Any) -> None:
        about |= {"step": self._learned_step, "iterations": self.iterations}
        if name == "latest":
            self._saved_step, self._saved_time = self._learned_step, time.monotonic()
        checkpoints.save(self.run.folder, name, self.policy, self.state, about)

    def _stopped(self, fault: str) -> NonFiniteError:
        return NonFiniteError(
            f"training on {self.name} stopped: {fault}; the last good checkpoint, from step "
            f"{self._learned_step:,}, is in {self.run.folder.checkpoints}"
        )
