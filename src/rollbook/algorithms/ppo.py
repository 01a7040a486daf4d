"""Proximal policy optimisation, with the clipped objective (Schulman et al. 2017).

Actor and critic share nothing, not even a gradient norm, so they are fitted side by side.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.fitting import Fit, Schedule, compiled, fit, schedule, side_by_side
from rollbook.algorithms.returns import generalised_advantages, running_returns, successor_values
from rollbook.algorithms.slicing import in_slices
from rollbook.networks.layout import Layout, Params
from rollbook.networks.mlp import MLP
from rollbook.networks.normaliser import Moments, clipped, scale
from rollbook.networks.policy import Policy, PolicyNetwork, PolicyParams
from rollbook.rollouts.batch import Batch, Transitions
from rollbook.settings import Settings

ACTOR_SCALARS = ("policy_loss", "entropy", "approx_kl", "clip_fraction", "policy_grad_norm")
CRITIC_SCALARS = ("value_loss", "value_grad_norm")


@dataclass(frozen=True)
class Config:
    """The settings that PPO reads. Runs that agree on them share compiled programs."""

    epochs: int
    minibatch_size: int
    shuffle: bool
    learning_rate: float
    anneal: bool
    gamma: float
    gae_lambda: float
    clip: float
    entropy_coef: float
    max_grad_norm: float
    normalise_obs: bool
    normalise_reward: bool
    log_std: float


class State(NamedTuple):
    actor: Fit
    critic: Fit
    obs_moments: Moments | None
    return_moments: Moments | None
    running_returns: Any


class Samples(NamedTuple):
    """What the losses receive, one row per transition."""

    features: Any
    actions: Any
    action_masks: Any
    rewards: Any
    log_probs: Any
    advantages: Any
    targets: Any
    episode: Any
    t: Any


def policy_loss(
    network: PolicyNetwork, clip: float, entropy_coef: float, params: Params, samples: Samples
) -> tuple[jax.Array, jax.Array]:
    """-min(rho A, clip(rho, 1 - e, 1 + e) A) - c H, with rho = pi(a|s) / pi_old(a|s)."""
    outputs = network.body(params, samples.features, jnp)
    log_probs, entropy = network.head.log_prob_and_entropy(
        params, outputs, samples.action_masks, samples.actions, jnp
    )
    log_ratio = log_probs - samples.log_probs
    ratio = jnp.exp(log_ratio)
    bounded = jnp.clip(ratio, 1 - clip, 1 + clip)
    loss = -jnp.minimum(ratio * samples.advantages, bounded * samples.advantages)
    statistics = jnp.stack([loss, entropy, ratio - 1 - log_ratio, ratio != bounded])
    return loss - entropy_coef * entropy, statistics


def value_loss(critic: MLP, params: Params, samples: Samples) -> tuple[jax.Array, jax.Array]:
    loss = (critic(params, samples.features, jnp)[:, 0] - samples.targets) ** 2 / 2
    return loss, loss[None]


@dataclass(frozen=True)
class PPO:
    config: Config
    network: PolicyNetwork
    critic: MLP

    @classmethod
    def create(
        cls, settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
    ) -> "PPO":
        config = Config(*(getattr(settings, field.name) for field in fields(Config)))
        network = PolicyNetwork.of(observations, actions, settings.hidden, settings.activation)
        return cls(config, network, MLP((*network.body.sizes[:-1], 1), settings.activation))

    @cached_property
    def critic_layout(self) -> Layout:
        return Layout.of(self.critic.shapes)

    def init(self, rng: np.random.Generator, num_envs: int) -> State:
        config, encoder = self.config, self.network.encoder
        return State(
            Fit.of(self.network.init(rng, config.log_std)),
            Fit.of(self.critic_layout.pack(self.critic.init(rng, output_gain=1.0))),
            Moments.empty((encoder.size,)) if config.normalise_obs and encoder.continuous else None,
            Moments.empty(()) if config.normalise_reward else None,
            np.zeros(num_envs, np.float32),
        )

    def policy(self, state: State) -> Policy:
        params = PolicyParams(state.actor.weights, state.obs_moments)
        return Policy(self.network, params, deterministic=False)

    def with_weights(self, state: State, other: State) -> State:
        actor, critic = Fit.of(other.actor.weights), Fit.of(other.critic.weights)
        return other._replace(actor=actor, critic=critic, running_returns=state.running_returns)

    def update(
        self, state: State, batch: Batch, rng: np.random.Generator, progress: float
    ) -> tuple[State, Callable[[], dict[str, float]]]:
        config = self.config
        valid = batch.transitions.valid
        *normalisers, samples, explained = self._prepare(state, batch.transitions)
        cells = np.flatnonzero(valid) if config.shuffle else batch.episode_order()
        shuffler = rng if config.shuffle else None
        order = schedule(cells, valid.size, config.minibatch_size, config.epochs, shuffler)
        samples = samples._replace(episode=batch.labels.episode.ravel(), t=batch.labels.t.ravel())
        rate = config.learning_rate * (1 - progress if config.anneal else 1)
        (actor, of_actor), (critic, of_critic) = side_by_side(
            partial(self._fit_actor, state.actor, samples, order, rate),
            partial(self._fit_critic, state.critic, samples, order, rate),
        )

        def scalars() -> dict[str, float]:
            names = (*ACTOR_SCALARS, *CRITIC_SCALARS, "explained_variance")
            values = np.hstack([np.asarray(each) for each in (of_actor, of_critic, explained)])
            losses = {f"losses/{k}": v for k, v in zip(names, values.tolist(), strict=True)}
            return losses | {"charts/learning_rate": rate}

        return State(actor, critic, *normalisers), scalars

    @compiled
    def _prepare(self, state: State, batch: Transitions) -> tuple[Any, ...]:
        """Everything that stays fixed through the epochs, in one pass after the rollout."""
        config, network = self.config, self.network
        valid, shape = batch.valid.ravel(), batch.valid.shape
        actor = network.unpack(PolicyParams(state.actor.weights, state.obs_moments))
        actions, masks = jax.tree.map(_flat, (batch.actions, batch.action_masks))

        def log_prob(rows: Any) -> Any:
            features, actions, masks = rows
            outputs = network.body(actor, features, jnp)
            return network.head.log_prob_and_entropy(actor, outputs, masks, actions, jnp)[0]

        log_probs = in_slices(log_prob, (network.features(actor, batch.obs, jnp), actions, masks))

        # The log-probabilities above are those of the policy that acted. The normaliser moves now,
        # so that the weights are always fitted to the one that they are saved with.
        obs_moments = state.obs_moments
        if obs_moments is not None:
            obs_moments = obs_moments.updated(network.encoder(batch.obs, jnp), valid, jnp)
            actor = network.unpack(PolicyParams(state.actor.weights, obs_moments))
        features = network.features(actor, batch.obs, jnp)
        critic = self.critic_layout.unpack(state.critic.weights)

        def value(features: jax.Array) -> Any:
            return self.critic(critic, features, jnp)[:, 0]

        values = in_slices(value, features).reshape(shape)
        next_values = successor_values(
            lambda obs: in_slices(value, network.features(actor, obs, jnp)), values, batch
        )

        rewards, return_moments, running = (
            batch.rewards,
            state.return_moments,
            state.running_returns,
        )
        if return_moments is not None:
            ended = batch.terminated | batch.truncated
            returns, running = running_returns(rewards, ended, batch.valid, running, config.gamma)
            return_moments = return_moments.updated(returns.ravel(), valid, jnp)
            rewards = clipped(rewards * scale(return_moments), jnp)

        flags = batch.terminated, batch.truncated, batch.valid
        advantages = generalised_advantages(
            rewards, values, next_values, *flags, config.gamma, config.gae_lambda
        ).ravel()
        targets = advantages + values.ravel()
        spread, target_spread = (
            Moments.empty(()).updated(x, valid, jnp) for x in (advantages, targets)
        )
        advantages = (advantages - spread.mean) * scale(spread)
        explained = 1 - spread.var * scale(target_spread) ** 2
        samples = Samples(
            features,
            actions,
            masks,
            batch.rewards.ravel(),
            log_probs,
            advantages,
            targets,
            None,
            None,
        )
        return obs_moments, return_moments, running, samples, explained

    @compiled
    def _fit_actor(self, state: Fit, samples: Samples, order: Schedule, rate: Any) -> Any:
        config = self.config
        loss = partial(policy_loss, self.network, config.clip, config.entropy_coef)
        return fit(loss, self.network.layout, state, samples, order, rate, config.max_grad_norm)

    @compiled
    def _fit_critic(self, state: Fit, samples: Samples, order: Schedule, rate: Any) -> Any:
        loss = partial(value_loss, self.critic)
        return fit(loss, self.critic_layout, state, samples, order, rate, self.config.max_grad_norm)


def _flat(array: jax.Array) -> jax.Array:
    return array.reshape(-1, *array.shape[2:])
