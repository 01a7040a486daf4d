"""Categorical DQN (Bellemare, Dabney and Munos 2017): DQN, on distributions of returns."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import jax.numpy as jnp

from rollbook.algorithms.dqn import DQN
from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Sample
from rollbook.errors import InputError
from rollbook.networks.choices import Distributional, chosen, log_softmax
from rollbook.networks.heads import head_of
from rollbook.networks.policy import PolicyNetwork
from rollbook.settings import Settings


def projected(probs: Any, returns: Any, support: Any) -> Any:
    """Mass `probs` at `returns`, both [atom, batch], shared between the two nearest of `support`.

    Equation 7.
    """
    places = (jnp.clip(returns, support[0], support[-1]) - support[0]) / (support[1] - support[0])
    shares = jnp.maximum(1 - jnp.abs(places.T[:, None] - jnp.arange(len(support))[:, None]), 0)
    return jnp.einsum("bji,bi->jb", shares, probs.T, precision="highest")


@dataclass(frozen=True)
class C51(DQN):
    layouts = DQN.layouts

    def targets(self, next_outputs: Any, next_actions: Any, sample: Sample) -> Any:
        support = self.network.head.support
        probs = jnp.exp(self._log_probs(next_outputs, next_actions))
        return projected(probs, sample.target(support[:, None]), support)

    def loss(
        self, outputs: Any, targets: Any, sample: Sample, progress: Any
    ) -> tuple[Any, Statistics]:
        """The cross-entropy with the projected target."""
        log_probs = self._log_probs(outputs, sample.actions)
        losses = -(targets * log_probs).sum(axis=0)
        return losses, {"q_loss": losses, "q_value": self.network.head.support @ jnp.exp(log_probs)}

    def _log_probs(self, outputs: Any, actions: Any) -> Any:
        """[atom, batch]"""
        return log_softmax(chosen(self.network.head.logits(outputs), actions, jnp), jnp)


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> OffPolicy:
    if settings.v_min >= settings.v_max:
        raise InputError(f"v_min={settings.v_min} must be less than v_max={settings.v_max}")
    options = {name: getattr(settings, name) for name in ("epsilon", "atoms", "v_min", "v_max")}
    network = PolicyNetwork.of(settings, observations, head_of(Distributional, actions, **options))
    return OffPolicy(C51(network, settings.double), settings, observations)
