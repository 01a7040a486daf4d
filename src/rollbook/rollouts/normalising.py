"""Evaluating a policy on observations that are normalised as they were in its training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rollbook.envs.normalisers import Statistics, with_normaliser
from rollbook.envs.protocol import Envs
from rollbook.errors import InputError
from rollbook.rollouts.policies import Actor, TraceableActor


@contextmanager
def as_trained(actor: Actor, envs: Envs, statistics: Statistics | None) -> Iterator[Actor]:
    """Rollbook's own policies carry their statistics with them, and need none."""
    if statistics is None or isinstance(actor, TraceableActor):
        yield actor
        return
    originals, space, trained = (
        envs.originals or [None],
        envs.observation_space,
        statistics.normalisers,
    )
    with ExitStack() as stack:
        if statistics.suit(originals[0]):
            for env in originals:
                stack.enter_context(statistics.given_to(env))
        elif statistics.asked_for:
            missing, *_ = [
                stack.enter_context(with_normaliser(e, space, trained)) for e in originals
            ]
            actor = _Observing(actor, missing) if missing else actor
        elif trained[0].above or trained[0].fits(space):  # Otherwise this is another task.
            actor = _SelfNormalising(actor, statistics)
        yield actor


class _Observing(Actor):
    """An actor that is given a function of the observations."""

    def __init__(self, actor: Actor, see: Callable[[Any], Any]):
        self._actor, self._see, self.stateful = actor, see, actor.stateful

    def initial_state(self, num_envs: int) -> Any:
        return self._actor.initial_state(num_envs)

    def noise(self, rng: np.random.Generator, rows: int, num_envs: int) -> Any:
        return self._actor.noise(rng, rows, num_envs)

    def sample(self, obs: Any, state: Any, starts: Any, mask: Any, noise: Any) -> tuple[Any, Any]:
        return self._actor.sample(self._see(obs), state, starts, mask, noise)

    def to_env(self, actions: Any) -> Any:
        return self._actor.to_env(actions)


class _SelfNormalising(_Observing):
    """In an env with no normaliser, a policy must be seen to read training's statistics itself."""

    def __init__(self, actor: Actor, statistics: Statistics):
        super().__init__(actor, lambda obs: obs)
        self._unchecked: Statistics | None = statistics

    def sample(self, obs: Any, state: Any, starts: Any, mask: Any, noise: Any) -> tuple[Any, Any]:
        statistics, self._unchecked = self._unchecked, None
        if statistics is None:
            return super().sample(obs, state, starts, mask, noise)
        with statistics.watched() as reads:
            result = super().sample(obs, state, starts, mask, noise)
        if not reads:
            raise InputError(
                f"training normalises its observations with {statistics.normalisers[0].name}, and "
                "this env does not; give it that wrapper, or pass normalise_like= the training env "
                "to have them normalised, or False if the policy needs them as they are"
            )
        return result
