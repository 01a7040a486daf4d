"""Making and checking the parts of a training run. Nothing here writes to the disk."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from rollbook.algorithms.catalogue import Algorithm
from rollbook.algorithms.learner import Learner, Pretraining, Scalars
from rollbook.envs.config import EnvConfig, check_arguments
from rollbook.envs.make import is_ready, open_envs
from rollbook.envs.normalisers import refuse_normalisers
from rollbook.envs.protocol import Envs, first_seed
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError, NonFiniteError, require
from rollbook.networks.observations import Space, first_origins, with_origins
from rollbook.networks.policy import Policy
from rollbook.rollouts.batch import Batch
from rollbook.rollouts.collector import Collector, player_for, refuse_team
from rollbook.rollouts.evaluate import DEFAULT_NUM_ENVS, Evaluator
from rollbook.rollouts.global_rngs import preserved_global_rngs
from rollbook.rollouts.players import Player
from rollbook.settings import Settings
from rollbook.training import checkpoints, checks
from rollbook.training.checkpoints import Checkpoint
from rollbook.training.evaluation import OWN, EvaluationEnv, held_out_config
from rollbook.training.faults import bad_input

NUM_ENVS = 8
TRAINING_STREAM, REHEARSAL_STREAM = 1, 3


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

    def for_training(self, env_config: EnvConfig, usual: int | None) -> Envs:
        """There are `usual` envs, unless the settings or a vector env say otherwise."""
        settings = self._settings
        usual = usual or max(NUM_ENVS, settings.workers)
        envs = self._open(env_config, settings.num_envs, usual, for_training=True)
        self._stack.callback(envs.close)
        refuse_team(envs)
        refuse_normalisers(envs.originals[:1])
        return envs

    def for_evaluation(
        self, env_config: EnvConfig, eval_env: object, training: Envs
    ) -> dict[str, EvaluationEnv]:
        """By name. The first one picks `best` and is held against `target_return`."""
        settings, found = self._settings, {}
        if not settings.eval_episodes:
            checks.check_nothing_needs_evaluation(settings, "eval_episodes is 0")
            return {}
        if own := self._own_evaluator(env_config, eval_env, training):
            name = own.identity.name
            found[OWN] = EvaluationEnv(f"{name} (own)" if name in settings.eval_envs else None, own)
        for name, table in settings.eval_envs.items():
            with naming_the_env(name):
                evaluator = self._evaluator(held_out_config(env_config, table))
            found[name] = EvaluationEnv(name, evaluator)
        return found

    def _own_evaluator(
        self, env_config: EnvConfig, eval_env: object, training: Envs
    ) -> Evaluator | None:
        settings, ready = self._settings, is_ready(env_config.env)
        if eval_env is not None and (ready or is_ready(eval_env)):
            return self._evaluator(EnvConfig(eval_env, columns=env_config.columns))
        if eval_env is not None:
            return self._evaluator(dataclasses.replace(env_config, env=eval_env))
        if not (ready or training.on_device):
            return self._evaluator(env_config)
        if settings.eval_envs:
            return None
        if training.on_device:
            # A process may have only one simulator, so it is evaluated in, once training is over.
            why = "a simulator is evaluated only at the end"
            checks.check_nothing_needs_evaluation(settings, why)
            return Evaluator(training, env_config.columns, settings.step_cap)
        why = "evaluating in the ready env would disturb training; pass eval_env"
        checks.check_nothing_needs_evaluation(settings, why)
        return None

    def _evaluator(self, env_config: EnvConfig) -> Evaluator:
        settings = self._settings
        with preserved_global_rngs():
            envs = self._open(env_config, None, min(settings.eval_episodes, DEFAULT_NUM_ENVS))
        self._stack.callback(envs.close)
        return Evaluator(envs, env_config.columns, settings.step_cap)


@contextmanager
def naming_the_env(name: str) -> Iterator[None]:
    """Have an error say which of `eval_envs` it is about."""
    try:
        yield
    except InputError as error:
        if name == OWN:
            raise
        raise InputError(f"cannot evaluate in {name}: {error}") from error


def make_learner(
    algorithm: Algorithm, settings: Settings, observations: Space, actions: Space
) -> Learner:
    if isinstance(settings.teacher, str):
        teacher = checkpoints.load(settings.teacher).trusted_policy(trust_code=settings.trust_code)
        settings = dataclasses.replace(settings, teacher=teacher)
    check_arguments(algorithm.create, settings, observations, actions)
    learner: Learner = algorithm.create(settings, observations, actions)
    return learner


class Parts(NamedTuple):
    """What is brought to an attempt's first step, afresh or from a checkpoint."""

    settings: Settings
    learner: Learner
    state: Any
    envs: Envs
    player: Player
    eval_envs: dict[str, EvaluationEnv]
    play_rng: np.random.Generator
    learn_rng: np.random.Generator

    @property
    def env_seed(self) -> int:
        return first_seed(self.settings.seed, TRAINING_STREAM)


class Beginning(NamedTuple):
    parts: Parts
    cut: Array | None = None  # Envs whose open episodes could not be brought back.
    inexact: str | None = None  # Why the run will differ from one that never stopped.
    offline: Scalars | None = None


def begin(
    parts: Parts, init_from: Checkpoint | None, learner_for: Callable[[Space], Learner]
) -> Beginning:
    """Start at step 0."""
    settings, learner, state, envs, player, *_ = parts
    if init_from:
        state = _with_first_weights(parts, init_from)
    player.reset(learner.policy(state), parts.env_seed, seed_each_episode=False)
    if not init_from:
        space, first = envs.observation_space, player.observations()
        if origins := first_origins(space, first, centre=settings.normalise_obs):
            learner = learner_for(with_origins(space, origins))  # Its state stays the same.
    offline = None
    if isinstance(learner, Pretraining):
        play = _rehearsal(envs, settings, parts.play_rng)
        state, offline = learner.pretrain(state, play, parts.learn_rng)
        player.reset(learner.policy(state), parts.env_seed, seed_each_episode=False)
    return Beginning(parts._replace(learner=learner, state=state), offline=offline)


def _with_first_weights(parts: Parts, checkpoint: Checkpoint) -> Any:
    settings, learner, state, envs, *_ = parts
    ours = learner.policy(state).program
    network = settings.network if ours.torso.custom else None
    theirs = checkpoint.trusted_policy(network, trust_code=settings.trust_code).program
    theirs.check_fits(envs.observation_space, envs.action_space)
    if (theirs.layout, theirs.body.activation) != (ours.layout, ours.body.activation):
        raise InputError(f"init_from has {theirs.describe()}, but this run has {ours.describe()}")
    return learner.with_weights(state, checkpoint.learner_state(state))


def _rehearsal(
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
