"""Deep Q-learning (Mnih et al. 2015), with or without double targets (van Hasselt et al. 2016)."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Followed, Sample, Update
from rollbook.networks.choices import Greedy, chosen
from rollbook.networks.heads import head_of
from rollbook.networks.layout import Layout, Params
from rollbook.networks.policy import PolicyNetwork
from rollbook.settings import Settings


@dataclass(frozen=True)
class DQN:
    network: PolicyNetwork
    double: bool
    draws = 0

    @property
    def layouts(self) -> Layout:
        return self.network.layout

    def init(self, rng: np.random.Generator) -> Followed:
        return Followed.of(self.network.init(rng))

    def policy_weights(self, nets: Followed) -> Any:
        return nets.fit.weights

    def step(self, nets: Followed, sample: Sample, update: Update) -> tuple[Followed, Statistics]:
        targets = self.targets(*self.successors(nets, sample), sample)

        def loss(params: Params) -> tuple[Any, Statistics]:
            outputs = self.network(params, sample.features, jnp)
            return self.loss(outputs, targets, sample, update.progress)

        fit, statistics = update.descend(loss, self.network.layout, nets.fit)
        return update.follow(fit, nets.target), statistics

    def successors(self, nets: Followed, sample: Sample) -> tuple[Any, Any]:
        """The target network's outputs for the next observations, and the best legal actions.

        With `double`, the online network chooses those.
        """
        network = self.network

        def outputs(weights: Any) -> Any:
            return network(network.layout.unpack(weights), sample.next_features, jnp)

        of_target = outputs(nets.target)
        chooser = outputs(nets.fit.weights) if self.double else of_target
        return of_target, network.head.sample({}, chooser, sample.next_action_masks, 0, jnp)

    def targets(self, next_outputs: Any, next_actions: Any, sample: Sample) -> Any:
        """y = r + gamma Q'(s', a')"""
        return sample.target(chosen(next_outputs.T, next_actions, jnp))

    def loss(
        self, outputs: Any, targets: Any, sample: Sample, progress: Any
    ) -> tuple[Any, Statistics]:
        """(Q(s, a) - y)^2 / 2"""
        values = chosen(outputs.T, sample.actions, jnp)
        losses = (values - targets) ** 2 / 2
        return losses, {"q_loss": losses, "q_value": values}


def network_for(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> PolicyNetwork:
    head = head_of(Greedy, actions, epsilon=settings.epsilon)
    return PolicyNetwork.of(settings, observations, head)


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> OffPolicy:
    rule = DQN(network_for(settings, observations, actions), settings.double)
    return OffPolicy(rule, settings, observations)
