"""Making and checking the parts of a training run. Nothing here writes to the disk."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from rollbook.algorithms.catalogue import Algorithm
from rollbook.algorithms.learner import Learner
from rollbook.envs.config import EnvConfig, check_arguments
from rollbook.envs.make import is_ready, open_envs
from rollbook.envs.normalisers import refuse_normalisers
from rollbook.envs.protocol import Envs, first_seed
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError, NonFiniteError, require
from rollbook.networks.observations import Space
from rollbook.networks.policy import Policy
from rollbook.rollouts.batch import Batch
from rollbook.rollouts.collector import Collector, player_for, refuse_team
from rollbook.rollouts.evaluate import DEFAULT_NUM_ENVS, Evaluator
from rollbook.rollouts.global_rngs import preserved_global_rngs
from rollbook.settings import Settings
from rollbook.training import checkpoints, checks
from rollbook.training.faults import bad_input
from rollbook.training.resuming import Resumption

NUM_ENVS = 8
REHEARSAL_STREAM = 3


class EnvMaker:
    """Opens envs here or on Ray's workers, and has `stack` close them."""

    def __init__(self, settings: Settings, stack: ExitStack):
        self._settings, self._stack, self._open = settings, stack, open_envs
        if settings.workers:
            workers = require("rollbook.workers.pool", "ray")
            pool = workers.Pool(settings.workers, settings.ray_address)
            self._open = stack.enter_context(closing(pool)).open_envs
        elif settings.ray_address:
            raise InputError("ray_address cannot take effect without workers")

    def for_training(self, env_config: EnvConfig) -> Envs:
        settings = self._settings
        usual = max(NUM_ENVS, settings.workers)
        envs = self._open(env_config, settings.num_envs, usual, for_training=True)
        self._stack.callback(envs.close)
        refuse_team(envs)
        refuse_normalisers(envs.originals[:1])
        return envs

    def evaluator(self, env_config: EnvConfig, eval_env: Any, training: Envs) -> Evaluator | None:
        settings, why_not = self._settings, None
        if not settings.eval_episodes:
            why_not = "eval_episodes is 0"
        elif eval_env is None and training.on_device:
            # A process may have only one simulator, so it is evaluated in, once training is over.
            why = "a simulator is evaluated only at the end"
            checks.check_nothing_needs_evaluation(settings, why)
            return Evaluator(training, env_config.columns, settings.step_cap)
        elif eval_env is None and is_ready(env_config.env):
            why_not = "evaluating in the ready env would disturb training; pass eval_env"
        if why_not:
            checks.check_nothing_needs_evaluation(settings, why_not)
            return None
        if eval_env is not None and (is_ready(eval_env) or is_ready(env_config.env)):
            env_config = EnvConfig(eval_env, columns=env_config.columns)
        elif eval_env is not None:
            env_config = dataclasses.replace(env_config, env=eval_env)
        with preserved_global_rngs():
            envs = self._open(env_config, None, min(settings.eval_episodes, DEFAULT_NUM_ENVS))
        self._stack.callback(envs.close)
        return Evaluator(envs, env_config.columns, settings.step_cap)


def make_learner(
    algorithm: Algorithm, settings: Settings, observations: Space, actions: Space
) -> Learner:
    if isinstance(settings.teacher, str):
        teacher = checkpoints.load(settings.teacher).trusted_policy()
        settings = dataclasses.replace(settings, teacher=teacher)
    check_arguments(algorithm.create, settings, observations, actions)
    learner: Learner = algorithm.create(settings, observations, actions)
    return learner


def observation_space(envs: Envs, settings: Settings, last: Resumption | None) -> Space:
    """Stored weights go on reading the observations as they did when they were trained."""
    if last:
        return last.checkpoint.encoder.view_of(envs.observation_space)
    if settings.init_from is not None:
        return checkpoints.load(settings.init_from).encoder.view_of(envs.observation_space)
    return envs.observation_space


def with_first_weights(learner: Learner, state: Any, settings: Settings, envs: Envs) -> Any:
    if settings.init_from is None:
        return state
    checkpoint, ours = checkpoints.load(settings.init_from), learner.policy(state).program
    theirs = checkpoint.trusted_policy(settings.network if ours.torso.custom else None).program
    theirs.check_fits(envs.observation_space, envs.action_space)
    if (theirs.layout, theirs.body.activation) != (ours.layout, ours.body.activation):
        raise InputError(f"init_from has {theirs.describe()}, but this run has {ours.describe()}")
    return learner.with_weights(state, checkpoint.learner_state(state))


def rehearsal(
    envs: Envs, settings: Settings, rng: np.random.Generator
) -> Callable[[Policy], Batch]:
    """Collects outside the run: another policy's episodes are not this one's."""
    collector: Collector | None = None

    def play(actor: Policy) -> Batch:
        nonlocal collector
        if collector is None:
            collector = Collector(player_for(envs, actor), Tracker(envs.num_envs), rng)
            collector.reset(actor, first_seed(settings.seed, REHEARSAL_STREAM))
        start, batch = collector.tracker.clock.now, collector.collect(actor, settings.rollout_steps)
        collector.count()
        for observations in (True, False):
            if fault := bad_input(batch, start, observations=observations):
                raise NonFiniteError(f"before training began, {fault}")
        return batch

    return play
