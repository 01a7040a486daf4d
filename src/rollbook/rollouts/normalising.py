"""Evaluating a policy on observations that are normalised as they were in its training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rollbook.envs.normalisers import Normaliser, Statistics, normalised_like
from rollbook.envs.protocol import Envs
from rollbook.rollouts.policies import Actor, TraceableActor


@contextmanager
def as_trained(actor: Actor, envs: Envs, statistics: Statistics | None) -> Iterator[Actor]:
    """Rollbook's own policies carry their statistics with them, and need none."""
    if statistics is None or isinstance(actor, TraceableActor):
        yield actor
        return
    with ExitStack() as stack:
        trained = statistics.normalisers
        originals = envs.originals or [None]
        missing, *_ = [stack.enter_context(normalised_like(env, trained)) for env in originals]
        if missing:
            missing.check_fits(envs.observation_space)
        yield _Normalising(actor, missing, statistics) if missing else actor


class _Normalising(Actor):
    """For an env that lacks the normaliser, unless the policy is seen to apply it by itself."""

    def __init__(self, actor: Actor, normaliser: Normaliser, statistics: Statistics):
        self._actor, self._normaliser, self._statistics = actor, normaliser, statistics
        self.stateful = actor.stateful
        self._does_it_itself: bool | None = None

    def initial_state(self, num_envs: int) -> Any:
        return self._actor.initial_state(num_envs)

    def noise(self, rng: np.random.Generator, rows: int, num_envs: int) -> Any:
        return self._actor.noise(rng, rows, num_envs)

    def sample(self, obs: Any, state: Any, starts: Any, mask: Any, noise: Any) -> tuple[Any, Any]:
        if self._does_it_itself is None:
            with self._statistics.watched() as reads:
                first = self._actor.sample(self._normaliser(obs), state, starts, mask, noise)
            self._does_it_itself = bool(reads)
            if not reads:
                return first
        obs = obs if self._does_it_itself else self._normaliser(obs)
        return self._actor.sample(obs, state, starts, mask, noise)

    def to_env(self, actions: Any) -> Any:
        return self._actor.to_env(actions)
