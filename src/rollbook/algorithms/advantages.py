"""From a rollout to the samples that on-policy losses take, and the networks that they share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rollbook.algorithms.adam import Fit
from rollbook.algorithms.launching import compiled
from rollbook.algorithms.returns import generalised_advantages, successor_values
from rollbook.algorithms.reward_scaling import scaled_by_deviation
from rollbook.algorithms.scalars import Packed
from rollbook.algorithms.slicing import flat, in_slices, slice_limit, torso_outputs
from rollbook.networks.critic import Critic
from rollbook.networks.encoder import Features
from rollbook.networks.layout import Layout, Params
from rollbook.networks.normaliser import Moments, scale
from rollbook.networks.policy import PolicyNetwork, normalised
from rollbook.networks.torso import Torso
from rollbook.rollouts.batch import Transitions


class State(NamedTuple):
    actor: Fit  # With a shared torso, the critic's layers too.
    critic: Fit | None
    obs_moments: Moments | None
    return_moments: Moments | None
    running_returns: Any
    largest_rewards: Any = None


class Samples(NamedTuple):
    """What the losses receive, one row per transition."""

    features: Features
    actions: Any
    action_masks: Any
    rewards: Any
    log_probs: Any  # Under the policy that acted.
    advantages: Any  # Normalised over the whole batch.
    targets: Any  # The critic's.
    episode: Any = None
    t: Any = None


@dataclass(frozen=True)
class ActorCritic:
    network: PolicyNetwork
    shared: bool  # Whether the critic stands on the actor's torso.
    gamma: float
    gae_lambda: float

    @cached_property
    def critic(self) -> Critic:
        critic = Critic.like(self.network)
        return replace(critic, torso=Torso(critic.torso.size)) if self.shared else critic

    @cached_property
    def actor_layout(self) -> Layout:
        shapes = self.network.layout.shapes
        return Layout(shapes + self.critic.layout.shapes if self.shared else shapes)

    def value(self, params: Params, features: Features) -> Any:
        return self.critic(params, features, jnp)[0, 0]

    @compiled
    def prepare(
        self, state: State, batch: Transitions, memory: Any, starts: Any
    ) -> tuple[State, Samples, Packed]:
        """Everything that stays fixed through an update, in one pass after the rollout."""
        network, valid = self.network, batch.valid.ravel()
        limit, actor = slice_limit(network), self.actor_layout.unpack(state.actor.weights)
        actions, masks = jax.tree.map(flat, (batch.actions, batch.action_masks))
        raw = network.encoder(batch.obs, jnp)

        def log_prob(rows: Any) -> Any:
            outputs = network.body(actor, rows[0], jnp)
            return network.head.log_prob_and_entropy(actor, outputs, *rows[1:], jnp)[0]

        features = normalised(raw, state.obs_moments, jnp)
        x, memories = torso_outputs(network, actor, features, memory, starts)
        log_probs = in_slices(log_prob, (x, masks, actions), limit)

        # The log-probabilities above are those of the policy that acted. The normaliser moves now,
        # so that the weights are always fitted to the one that they are saved with.
        if state.obs_moments is not None:
            state = state._replace(obs_moments=state.obs_moments.updated(raw.vector, valid, jnp))
            features = normalised(raw, state.obs_moments, jnp)
            x, memories = torso_outputs(network, actor, features, memory, starts)
        critic = actor if state.critic is None else self.critic.layout.unpack(state.critic.weights)

        def value(features: Features) -> Any:
            return in_slices(lambda rows: self.value(critic, rows), features, limit)

        def next_value(row: tuple[Any, Any]) -> Any:
            features = normalised(network.encoder(row[0], jnp), state.obs_moments, jnp)
            if not self.shared:
                return value(features)
            never = jnp.zeros((1, batch.valid.shape[1]), bool)
            return value(Features(torso_outputs(network, actor, features, row[1], never)[0], ()))

        values = value(Features(x, ()) if self.shared else features).reshape(batch.valid.shape)
        next_values = successor_values(next_value, (batch.next_obs, memories), values, batch)
        state, rewards = self._scaled_rewards(state, batch)
        flags = batch.terminated, batch.truncated, batch.valid
        advantages = generalised_advantages(
            rewards, values, next_values, *flags, self.gamma, self.gae_lambda
        ).ravel()
        targets = advantages + values.ravel()
        spread, of_targets = (
            Moments.empty(()).updated(x, valid, jnp) for x in (advantages, targets)
        )
        explained = Packed.of({"explained_variance": 1 - spread.var * scale(of_targets) ** 2})
        advantages = (advantages - spread.mean) * scale(spread)
        known = features, actions, masks, batch.rewards.ravel(), log_probs, advantages, targets
        return state._replace(actor=None, critic=None), Samples(*known), explained  # type: ignore[arg-type]

    def _scaled_rewards(self, state: State, batch: Transitions) -> tuple[State, Any]:
        if state.return_moments is None:
            return state, batch.rewards
        rewards, largest, moments, running = scaled_by_deviation(
            batch, state.largest_rewards, state.return_moments, state.running_returns, self.gamma
        )
        state = state._replace(return_moments=moments, running_returns=running)
        return state._replace(largest_rewards=largest), rewards
