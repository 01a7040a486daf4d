"""Proximal policy optimisation, with the clipped objective (Schulman et al. 2017)."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp

from rollbook.algorithms.advantages import Samples
from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.on_policy import OnPolicy
from rollbook.settings import Settings


@dataclass(frozen=True)
class ClippedLoss:
    """-min(rho A, clip(rho, 1 - e, 1 + e) A), with rho = pi(a|s) / pi_old(a|s). Equation 7."""

    clip: float

    def __call__(self, log_probs: jax.Array, samples: Samples) -> tuple[jax.Array, Statistics]:
        log_ratio = log_probs - samples.log_probs
        ratio = jnp.exp(log_ratio)
        bounded = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        losses = -jnp.minimum(ratio * samples.advantages, bounded * samples.advantages)
        clipped = (ratio != bounded).astype(jnp.float32)
        return losses, {"approx_kl": ratio - 1 - log_ratio, "clip_fraction": clipped}


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> Any:
    return OnPolicy.create(ClippedLoss(settings.clip), settings, observations, actions)
