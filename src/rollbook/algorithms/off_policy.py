"""What the off-policy algorithms share: exploration, normalisers, replay, and when to update.

An iteration collects its steps with one policy, then runs every update that they have earned in one
compiled loop.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.adam import Adam, joined
from rollbook.algorithms.launching import compiled
from rollbook.algorithms.learner import Scalars, centred, configured
from rollbook.algorithms.reward_scaling import (
    largest_return_with,
    largest_rewards_with,
    no_largest_rewards,
    reward_range,
)
from rollbook.algorithms.scalars import Packed
from rollbook.algorithms.updates import Rule, Sample, Update, nets_in_pieces
from rollbook.errors import InputError
from rollbook.networks.normaliser import Moments
from rollbook.networks.policy import Policy, PolicyParams, normalised
from rollbook.replay.buffer import Draws, Replay, gathered
from rollbook.rollouts.batch import Batch, Transitions
from rollbook.settings import Settings

LARGEST_RETURN = 10.0
MAX_DRAWN_SAMPLES = 1 << 17  # For one launch.


class Scales(NamedTuple):
    """Replay keeps what the env gave, and these apply when it is sampled."""

    obs_moments: Moments | None
    largest_return: Any  # None if rewards are not scaled, as is `largest_rewards`.
    running_returns: Any
    largest_rewards: Any


class State(NamedTuple):
    nets: Any
    scales: Scales
    steps: Any  # Transitions collected. This and the next stay on the host.
    updates: Any
    owed: Any  # The part of an update that steps have earned but not had.


@dataclass(frozen=True)
class Programs:
    rule: Rule
    adam: Adam
    gamma: float
    tau: float
    target_every: int

    @compiled
    def observe(self, scales: Scales, batch: Transitions) -> Scales:
        """The scales, with this batch taken in."""
        moments, largest, running, rewards = scales
        if moments is not None:
            features = self.rule.network.encoder(batch.obs, jnp)
            moments = moments.updated(features.vector, batch.valid.ravel(), jnp)
        if largest is not None:
            rewards = largest_rewards_with(rewards, batch)
            largest, running = largest_return_with(batch, rewards, largest, running, self.gamma)
        return Scales(moments, largest, running, rewards)

    @compiled
    def learn(
        self, nets: Any, scales: Scales, storage: Any, draws: Draws, noise: Any, counts: Any
    ) -> tuple[Any, Packed]:
        """`counts` is (updates before, updates now, progress). Returns the statistics' sums."""
        (first, count, progress), encoder = counts, self.rule.network.encoder

        @jax.jit  # Traced once, for its shapes and for the loop.
        def step(nets: Any, number: jax.Array) -> tuple[Any, Packed]:
            draw, normal = jax.tree.map(lambda array: array[number], (draws, noise))
            start, end = gathered(storage, draw)
            features, next_features = (
                normalised(encoder.join(side.obs, jnp), scales.obs_moments, jnp)
                for side in (start, end)
            )
            moves = features, start.actions, draw.rewards, draw.discounts
            sample = Sample(*moves, next_features, start.masks, end.masks, start.extras, normal)
            update = Update(first + number, progress, self.adam, self.tau, self.target_every)
            nets, statistics = self.rule.step(nets, sample, update)
            return nets, Packed.of({name: each.mean() for name, each in statistics.items()})

        def add_step(number: jax.Array, carry: tuple[Any, Packed]) -> Any:
            nets, report = step(carry[0], number)
            return nets, jax.tree.map(jnp.add, carry[1], report)

        nets = nets_in_pieces(self.rule, nets)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, nets, jnp.int32(0))[1])
        nets, sums = jax.lax.fori_loop(0, count, add_step, (nets, zeros))
        return joined(nets), sums


class OffPolicy:
    def __init__(
        self,
        rule: Rule,
        settings: Settings,
        observations: gymnasium.Space[Any],
        *,
        offline_steps: int = 0,
    ):
        self.rule, self.settings = rule, settings
        self.programs = configured(Programs, settings, rule=rule, adam=configured(Adam, settings))
        iteration = (settings.num_envs or 1) * settings.rollout_steps
        if settings.buffer_size < iteration:
            raise InputError(
                f"buffer_size={settings.buffer_size:,} cannot hold one iteration: num_envs times "
                f"rollout_steps is {iteration:,}"
            )
        capacity = min(settings.buffer_size, settings.steps + offline_steps + iteration)
        self.replay = Replay(rule.network, observations, capacity, iteration)
        earned = -(-iteration // settings.train_every)
        self._launch_size = int(max(1, min(earned, MAX_DRAWN_SAMPLES // settings.batch_size)))

    def init(self, rng: np.random.Generator, num_envs: int) -> State:
        moments = self.rule.network.first_moments(self.settings.normalise_obs)
        largest = np.float32(0) if self.settings.normalise_reward else None
        rewards = no_largest_rewards() if self.settings.normalise_reward else None
        scales = Scales(moments, largest, np.zeros(num_envs, np.float32), rewards)
        return State(self.rule.init(rng), scales, np.int64(0), np.int64(0), np.float64(0))

    def policy(self, state: State) -> Policy:
        explore = self._explore(state)
        params = PolicyParams(self.rule.policy_weights(state.nets), state.scales.obs_moments)
        return Policy(self.rule.network, params, False, explore=explore, has_jax=True)

    def _explore(self, state: State) -> float:
        """The share of uniformly random actions that the schedule asks for."""
        settings = self.settings
        if state.steps < settings.learning_starts:
            return 1.0
        falling = settings.explore_share * settings.steps
        return max(0.0, 1 - int(state.steps) / max(1, falling)) if falling else 0.0

    def with_weights(self, state: State, other: State) -> State:
        scales = other.scales._replace(running_returns=state.scales.running_returns)
        return state._replace(nets=other.nets, scales=scales)

    def update(
        self,
        state: State,
        batch: Batch,
        rng: np.random.Generator,
        progress: float,
        extras: Any = None,
    ) -> tuple[State, Scalars]:
        explore = {"charts/random_actions": self.rule.network.random_share(self._explore(state))}
        state, faults = self.remember(state, batch, extras)
        added = int(np.count_nonzero(batch.transitions.valid))
        counted = min(added, max(0, state.steps + added - self.settings.learning_starts))
        count, owed = divmod(state.owed + counted / self.settings.train_every + 1e-9, 1)
        state = state._replace(steps=state.steps + added, owed=owed)
        state, losses = self.learn(state, int(count), rng, progress)
        return state, lambda: faults() | losses() | explore

    def remember(self, state: State, batch: Batch, extras: Any = None) -> tuple[State, Scalars]:
        """`extras` are more [time, env] arrays to keep. The scalars name what is not finite."""
        batch = centred(batch, self.rule.network.encoder)
        if self.settings.normalise_obs or self.settings.normalise_reward:
            state = state._replace(scales=self.programs.observe(state.scales, batch.transitions))
        finite = self.replay.add(batch, extras)
        return state, lambda: {} if finite else {"an observation": np.nan}

    def learn(
        self, state: State, count: int, rng: np.random.Generator, progress: float
    ) -> tuple[State, Scalars]:
        settings, size, reports = self.settings, self._launch_size, []
        nets, shape = state.nets, (size, settings.batch_size)
        bounds, reward_scale = self._reward_scaling(state.scales) if count else (None, 1.0)
        for done in range(0, count, size):
            draws = self.replay.draw(rng, shape, settings.n_step, settings.gamma, bounds)
            draws = draws._replace(rewards=draws.rewards * np.float32(reward_scale))
            noise = rng.standard_normal(
                (size, self.rule.draws, settings.batch_size, self.rule.network.head.size),
                np.float32,
            )
            counts = np.int32(state.updates + done), np.int32(min(size, count - done)), progress
            nets, report = self.programs.learn(
                nets, state.scales, self.replay.storage, draws, noise, counts
            )
            reports.append(report)

        def scalars() -> dict[str, float]:
            if not reports:
                return {}
            total: Packed = replace(
                reports[0], values=sum(np.asarray(each.values) for each in reports)
            )
            return total.read(count) | {"charts/learning_rate": self.programs.adam.rate(progress)}

        return state._replace(nets=nets, updates=state.updates + count), scalars

    def _reward_scaling(self, scales: Scales) -> tuple[tuple[float, float] | None, float]:
        """The bounds to clip rewards to if there are outliers, and the factor to scale them by."""
        if scales.largest_return is None:
            return None, 1.0
        rewards = np.asarray(scales.largest_rewards)
        low, high, size = map(float, reward_range(rewards, np.asarray(scales.largest_return), np))
        return (low, high) if rewards[0] > -low else None, LARGEST_RETURN / size if size else 1.0
