"""Twin delayed DDPG (Fujimoto, van Hoof and Meger 2018).

It is DDPG with two critics, of which targets take the lower; with an actor and targets that move
only every `policy_delay` updates; and with noise on the target's action.
"""

from dataclasses import dataclass
from typing import Any

import gymnasium
import jax.numpy as jnp

from rollbook.algorithms import ddpg
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Sample
from rollbook.settings import Settings

NOISE_LIMIT = 0.5


@dataclass(frozen=True)
class TD3(ddpg.DDPG):
    target_noise: float
    draws = 1
    layouts = ddpg.DDPG.layouts

    def next_actions(self, of_target_actor: Any, sample: Sample) -> Any:
        """Target policy smoothing, equation 14."""
        noise = jnp.clip(self.target_noise * sample.noise[0], -NOISE_LIMIT, NOISE_LIMIT)
        return jnp.clip(of_target_actor + noise, -1, 1)


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> OffPolicy:
    return ddpg.create(settings, observations, actions, TD3, critics=2)
