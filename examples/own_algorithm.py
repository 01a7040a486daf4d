"""Your own algorithm: Munchausen DQN (Vieillard, Pietquin and Geist 2020).

rollbook train "examples/own_algorithm.py:munchausen(bonus=0.9)" CartPole-v1 --n-step 1

It writes one gradient step. The loop, replay, evaluation and checkpoints are Rollbook's.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rollbook.algorithms import dqn
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Followed
from rollbook.networks.choices import chosen
from rollbook.networks.policy import PolicyNetwork


@dataclass(frozen=True)
class Munchausen:
    network: PolicyNetwork
    bonus: float
    temperature: float
    draws = 0  # It needs no noise.

    def init(self, rng):
        return Followed.of(self.network.init(rng))

    def policy_weights(self, nets):
        return nets.fit.weights

    def step(self, nets, sample, update):
        def values(params, features):
            return self.network(params, features, jnp).T  # [action, batch]

        def soft_maximum(q):
            return self.temperature * jax.nn.logsumexp(q / self.temperature, axis=0)

        target = self.network.layout.unpack(nets.target)
        here, there = values(target, sample.features), values(target, sample.next_features)
        scaled_log_prob = jnp.clip(chosen(here, sample.actions, jnp) - soft_maximum(here), -1, 0)
        targets = self.bonus * scaled_log_prob + sample.target(soft_maximum(there))

        def loss(params):
            errors = (chosen(values(params, sample.features), sample.actions, jnp) - targets) ** 2
            return errors, {"q_loss": errors}

        fit, statistics = update.descend(loss, self.network.layout, nets.fit)
        return update.follow(fit, nets.target), statistics


def munchausen(settings, observations, actions, bonus=0.9, temperature=0.03):
    network = dqn.network_for(settings, observations, actions)
    return OffPolicy(Munchausen(network, bonus, temperature), settings, observations)


munchausen.like = "dqn"  # Whose defaults and presets it takes.
