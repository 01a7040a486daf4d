"""The vanilla policy gradient (Williams 1992), with a critic as its baseline.

The actor takes one step on each batch, so every sample is on-policy. A critic takes epochs.
"""

from typing import Any

import gymnasium
import jax

from rollbook.algorithms.advantages import Samples
from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.on_policy import OnPolicy
from rollbook.settings import Settings


def policy_loss(log_probs: jax.Array, samples: Samples) -> tuple[jax.Array, Statistics]:
    """-log pi(a|s) A"""
    return -log_probs * samples.advantages, {}


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> Any:
    return OnPolicy.create(policy_loss, settings, observations, actions, whole_batch=True)
