"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018).

For Discrete actions, expectations over the policy are exact sums (Christodoulou 2019).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rollbook.algorithms.adam import Adam, Fit
from rollbook.algorithms.ddpg import regression
from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.learner import configured
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Followed, Sample, Update
from rollbook.networks.choices import chosen
from rollbook.networks.controls import Squashed
from rollbook.networks.critic import Critic
from rollbook.networks.encoder import Features
from rollbook.networks.heads import head_for, head_of
from rollbook.networks.layout import Layout, Params
from rollbook.networks.policy import PolicyNetwork
from rollbook.settings import Settings


class Nets(NamedTuple):
    actor: Fit
    critic: Followed
    log_alpha: Fit
    report: Any  # The policy's loss and entropy, as of its last step.


@dataclass(frozen=True)
class SAC:
    network: PolicyNetwork
    critic: Critic
    alpha: float
    target_entropy: float | None
    policy_delay: int
    draws = 2

    @cached_property
    def actor_layout(self) -> Layout:
        """The policy's parameters that its loss trains. It borrows any others from the critic."""
        return self.network.layout

    @property
    def layouts(self) -> Any:
        return Nets._make([self.actor_layout, self.critic.layout, None, None])

    @property
    def taus(self) -> Any:
        """One for each of the critic's weights, or None for the run's `tau`."""
        return None

    def alpha_optimiser(self, adam: Adam) -> Adam:
        return adam

    def init(self, rng: np.random.Generator) -> Any:
        actor = self.actor_layout.pack(self.network.layout.unpack(self.network.init(rng)))
        critic = Followed.of(self.critic.init(rng, output_gain=0.01))
        log_alpha = Fit.of(np.full(1, math.log(self.alpha), np.float32))
        return Nets(Fit.of(actor), critic, log_alpha, np.zeros(2, np.float32))

    def policy_weights(self, nets: Any) -> Any:
        return nets.actor.weights

    def step(self, nets: Any, sample: Sample, update: Update) -> tuple[Any, Statistics]:
        targets, alpha = self.targets(nets, sample), jnp.exp(nets.log_alpha.weights[0])
        fit, statistics = update.descend(
            lambda params: regression(self.values_taken(params, sample), targets),
            self.critic.layout,
            nets.critic.fit,
        )
        judge = self.critic.layout.unpack(fit.weights)

        def actor_loss(params: Params) -> tuple[Any, Any]:
            """-E[Q(s, a) + alpha H], by the lower critic."""
            state = sample.features, sample.action_masks, sample.noise[1:]
            values, entropy = self.expected(judge | params, judge, *state)
            losses = -(values + alpha * entropy)
            return losses, jnp.stack([losses.mean(), entropy.mean()])

        def improved() -> tuple[Fit, Fit, Any]:
            actor, report = update.descend(actor_loss, self.actor_layout, nets.actor)
            # The gradient of log(alpha) (H - H_target).
            surplus = report[1:] - self.wanted_entropy(sample)
            optimiser = self.alpha_optimiser(update.adam)
            return actor, optimiser.step(nets.log_alpha, surplus, update.progress), report

        unchanged = nets.actor, nets.log_alpha, nets.report
        actor, log_alpha, report = update.every(self.policy_delay, improved, unchanged)
        statistics |= {"policy_loss": report[0], "entropy": report[1], "alpha": alpha}
        critic = update.follow(fit, nets.critic.target, self.taus)
        return Nets(actor, critic, log_alpha, report), statistics

    def targets(self, nets: Nets, sample: Sample) -> Any:
        """y = r + gamma E[Q'(s', a') + alpha H], by the lower target critic."""
        unpack = self.critic.layout.unpack
        actor = unpack(nets.critic.fit.weights) | self.actor_layout.unpack(nets.actor.weights)
        state = sample.next_features, sample.next_action_masks, sample.noise
        values, entropy = self.expected(actor, unpack(nets.critic.target), *state)
        return sample.target(values + jnp.exp(nets.log_alpha.weights[0]) * entropy)

    def expected(
        self, actor: Params, critic: Params, features: Features, masks: Any, noise: Any
    ) -> tuple[Any, Any]:
        """Estimates of the lower critic's value under the policy, and of the policy's entropy."""
        outputs = self.network(actor, features, jnp)
        actions, log_probs = self.network.head.with_log_prob(outputs, noise[0], jnp)
        return self.critic(critic, features, jnp, actions)[:, 0].min(axis=0), -log_probs

    def values_taken(self, critic: Params, sample: Sample) -> Any:
        return self.critic(critic, sample.features, jnp, sample.actions)[:, 0]

    def wanted_entropy(self, sample: Sample) -> Any:
        return -self.network.head.size if self.target_entropy is None else self.target_entropy


@dataclass(frozen=True)
class DiscreteSAC(SAC):
    entropy_share: float
    draws = 0
    layouts = SAC.layouts

    def expected(
        self, actor: Params, critic: Params, features: Features, masks: Any, noise: Any
    ) -> tuple[Any, Any]:
        log_probs = self.network.head.log_probs(self.network(actor, features, jnp), masks, jnp)
        values, probs = self.critic(critic, features, jnp).min(axis=0), jnp.exp(log_probs)
        return (probs * values).sum(axis=0), -(probs * log_probs).sum(axis=0)

    def values_taken(self, critic: Params, sample: Sample) -> Any:
        return chosen(self.critic(critic, sample.features, jnp), sample.actions, jnp)

    def wanted_entropy(self, sample: Sample) -> Any:
        if self.target_entropy is not None:
            return self.target_entropy
        masks = sample.action_masks
        legal = self.network.head.size if masks is None else jnp.maximum(masks.sum(axis=1), 1)
        return self.entropy_share * jnp.log(legal).mean()


def create(
    settings: Settings,
    observations: gymnasium.Space[Any],
    actions: gymnasium.Space[Any],
    kind: type[SAC] = SAC,
) -> OffPolicy:
    if isinstance(actions, spaces.Discrete):
        kind, network = DiscreteSAC, PolicyNetwork.of(settings, observations, head_for(actions))
        critic = Critic.like(network, count=2, outputs=network.head.size)
    else:
        network = PolicyNetwork.of(settings, observations, head_of(Squashed, actions))
        critic = Critic.like(network, count=2, actions=network.head.size)
    rule = configured(kind, settings, network=network, critic=critic)
    return OffPolicy(rule, settings, observations)
