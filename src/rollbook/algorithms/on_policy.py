"""What the on-policy algorithms share: a critic, advantages, and epochs over each batch.

Plain MLPs share nothing, not even a gradient norm, so actor and critic are fitted side by side.
A CNN, an LSTM or a user's network serves both, and is fitted to the sum of their losses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.adam import Adam, Fit
from rollbook.algorithms.advantages import ActorCritic, Samples, State
from rollbook.algorithms.fitting import Objective, Schedule, Statistics, schedule
from rollbook.algorithms.launching import compiled, side_by_side
from rollbook.algorithms.learner import Scalars, centred, configured
from rollbook.algorithms.reward_scaling import no_largest_rewards
from rollbook.algorithms.scalars import Packed
from rollbook.algorithms.slicing import flat, slice_limit
from rollbook.networks.encoder import Features
from rollbook.networks.heads import head_for
from rollbook.networks.layout import Params
from rollbook.networks.normaliser import Moments
from rollbook.networks.policy import Policy, PolicyNetwork, PolicyParams
from rollbook.rollouts.batch import Batch
from rollbook.settings import Settings

# (each sample's log-probability under the new policy, the samples) -> (losses, statistics)
PolicyLoss = Callable[[jax.Array, Samples], tuple[jax.Array, Statistics]]


class Sequences(NamedTuple):
    """For an LSTM, the unit of a minibatch is one env's whole rollout, in order."""

    samples: Samples  # [env, time]
    memory: Any
    weights: Any  # 0 for rows that are not valid.


@dataclass(frozen=True)
class OnPolicy:
    loss: PolicyLoss
    nets: ActorCritic
    adam: Adam
    whole_batch: bool  # Whether the actor takes just one step, on every sample at once.
    epochs: int
    minibatch_size: int
    shuffle: bool
    entropy_coef: float
    value_coef: float
    normalise_obs: bool
    normalise_reward: bool
    log_std: float

    @classmethod
    def create(
        cls,
        loss: PolicyLoss,
        settings: Settings,
        observations: gymnasium.Space[Any],
        actions: gymnasium.Space[Any],
        *,
        whole_batch: bool = False,
        share_torso: bool = True,
    ) -> Any:
        network = PolicyNetwork.of(settings, observations, head_for(actions))
        shared = share_torso and bool(network.torso.shapes)
        nets = configured(ActorCritic, settings, network=network, shared=shared)
        adam = configured(Adam, settings)
        return configured(cls, settings, loss=loss, nets=nets, adam=adam, whole_batch=whole_batch)

    def init(self, rng: np.random.Generator, num_envs: int) -> State:
        nets = self.nets
        actor, critic = nets.network.init(rng, self.log_std), nets.critic.init(rng)
        return State(
            Fit.of(np.concatenate([actor, critic]) if nets.shared else actor),
            None if nets.shared else Fit.of(critic),
            nets.network.first_moments(self.normalise_obs),
            Moments.empty(()) if self.normalise_reward else None,
            np.zeros(num_envs, np.float32),
            no_largest_rewards() if self.normalise_reward else None,
        )

    def policy(self, state: State) -> Policy:
        params = PolicyParams(state.actor.weights, state.obs_moments)
        return Policy(self.nets.network, params, deterministic=False, has_jax=True)

    def with_weights(self, state: State, other: State) -> State:
        actor, critic = Fit.of(other.actor.weights), other.critic and Fit.of(other.critic.weights)
        return other._replace(actor=actor, critic=critic, running_returns=state.running_returns)

    def update(
        self, state: State, batch: Batch, rng: np.random.Generator, progress: float
    ) -> tuple[State, Scalars]:
        batch = centred(batch, self.nets.network.encoder)
        valid, recurrent = batch.transitions.valid, batch.memory is not None
        starts = batch.labels.t == 0 if recurrent else None
        moved, samples, explained = self.nets.prepare(
            state, batch.transitions, batch.memory, starts
        )
        if recurrent:
            cells, units = np.flatnonzero(valid.any(axis=0)), valid.shape[1]
            size = max(1, self.minibatch_size // len(valid))
        else:
            cells = np.flatnonzero(valid) if self.shuffle else batch.episode_order()
            units, size = valid.size, self.minibatch_size
        shuffler = rng if self.shuffle else None
        order = schedule(cells, units, size, self.epochs, shuffler)
        actor_order = schedule(cells, units, units, 1, shuffler) if self.whole_batch else order
        data: Any = samples._replace(episode=batch.labels.episode.ravel(), t=batch.labels.t.ravel())
        if recurrent:
            data = _sequences(data, batch.memory, valid)

        fit_actor = partial(self.fit_actor, state.actor, data, actor_order, progress)
        if state.critic is None:
            (actor, *reports), critic = fit_actor(), None
        else:
            fit_critic = partial(self._fit_critic, state.critic, data, order, progress)
            (actor, of_actor), (critic, of_critic) = side_by_side(fit_actor, fit_critic)
            reports = [of_actor, of_critic]

        def scalars() -> dict[str, float]:
            read = {k: v for report in (*reports, explained) for k, v in report.read().items()}
            return read | {"charts/learning_rate": self.adam.rate(progress)}

        return moved._replace(actor=actor, critic=critic), scalars

    @compiled
    def fit_actor(self, fit: Fit, data: Any, order: Schedule, progress: Any) -> tuple[Fit, Packed]:
        fit, statistics = self.actor_objective(data, order).fit(self.adam, fit, progress)
        statistics["policy_grad_norm"] = statistics.pop("grad_norm")
        return fit, Packed.of(statistics)

    def actor_objective(self, data: Samples | Sequences, order: Schedule) -> Objective:
        layout, limit = self.nets.actor_layout, slice_limit(self.nets.network)
        if isinstance(data, Samples):
            return Objective(self._sample_loss, layout, data, order, limit)
        # Cutting a minibatch into slices would run the LSTM's loop once for each.
        limit = max(1, limit // data.weights.shape[1]) if data.samples.features.images else 1 << 30
        return Objective(self._sequence_loss, layout, data, order, limit)

    @compiled
    def _fit_critic(self, fit: Fit, samples: Samples, order: Schedule, progress: Any) -> Any:
        def loss(params: Params, samples: Samples) -> tuple[jax.Array, Statistics]:
            losses = value_loss(self.nets.value(params, samples.features), samples)
            return losses, {"value_loss": losses}

        limit = slice_limit(self.nets.network)
        objective = Objective(loss, self.nets.critic.layout, samples, order, limit)
        fit, statistics = objective.fit(self.adam, fit, progress)
        statistics["value_grad_norm"] = statistics.pop("grad_norm")
        return fit, Packed.of(statistics)

    def _sample_loss(self, params: Params, samples: Samples) -> tuple[jax.Array, Statistics]:
        x = self.nets.network.torso.embed(params, samples.features, jnp)
        return self._loss_on(params, x, samples)

    def _sequence_loss(self, params: Params, data: Sequences) -> tuple[jax.Array, Statistics]:
        torso, samples = self.nets.network.torso, jax.tree.map(flat, data.samples)
        assert torso.lstm is not None
        x = torso.embed(params, samples.features, jnp).reshape(*data.weights.shape, -1)
        x, _ = torso.lstm.unroll(params, x.swapaxes(0, 1), data.memory, data.samples.t.T == 0)

        def by_env(values: jax.Array) -> Any:
            return (values.reshape(data.weights.shape) * data.weights).sum(axis=1)

        losses, statistics = self._loss_on(params, flat(x.swapaxes(0, 1)), samples)
        return by_env(losses), jax.tree.map(by_env, statistics)

    def _loss_on(self, params: Params, x: Any, samples: Samples) -> tuple[jax.Array, Statistics]:
        """`x` is the torso's output."""
        network = self.nets.network
        log_probs, entropy = network.head.log_prob_and_entropy(
            params, network.body(params, x, jnp), samples.action_masks, samples.actions, jnp
        )
        losses, statistics = self.loss(log_probs, samples)
        statistics = {"policy_loss": losses, "entropy": entropy, **statistics}
        losses -= self.entropy_coef * entropy
        if self.nets.shared:
            statistics["value_loss"] = value_loss(self.nets.value(params, Features(x, ())), samples)
            losses += self.value_coef * statistics["value_loss"]
        return losses, statistics


def value_loss(values: jax.Array, samples: Samples) -> Any:
    return (values - samples.targets) ** 2 / 2


@jax.jit
def _sequences(samples: Samples, memory: Any, valid: jax.Array) -> Sequences:
    by_env = jax.tree.map(lambda a: a.reshape(*valid.shape, *a.shape[1:]).swapaxes(0, 1), samples)
    # The mean over envs of their weighted sums is then the mean over valid rows.
    return Sequences(by_env, memory, valid.T * (valid.any(axis=0).sum() / valid.sum()))
