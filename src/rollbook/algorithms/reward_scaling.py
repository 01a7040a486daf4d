"""Scaling the learner's rewards, so that a few outliers cannot shrink all the others.

An outlier is a reward that is larger than the discounted returns, and more than `OUTLIER_RATIO`
times the recurring rewards. It is clipped, and does not set the scale. Once rewards of its size
have come `RECURRING` times, they are part of the task, and count in full. Arrays are [time, env].
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.returns import running_returns
from rollbook.episodes.table import Array
from rollbook.networks.normaliser import Moments, scale
from rollbook.rollouts.batch import Transitions

Values = Array | jax.Array

OUTLIER_RATIO = 10.0
RECURRING = 16
MAX_BONUS = 100.0  # In standard deviations of the returns.


def no_largest_rewards() -> Array:
    return np.zeros(RECURRING, np.float32)


def largest_rewards_with(largest_rewards: jax.Array, batch: Transitions) -> jax.Array:
    """The `RECURRING` largest absolute rewards so far, in falling order."""
    sizes = jnp.where(batch.valid, jnp.abs(batch.rewards), 0).ravel()
    return jax.lax.top_k(jnp.concatenate([largest_rewards, sizes]), RECURRING)[0]


class RewardRange(NamedTuple):
    low: Values  # The bounds to which rewards are clipped.
    high: Values
    size: Values  # That of the returns, or of the largest reward that is no outlier.


def reward_range(largest_rewards: Values, return_size: Values, xp: ModuleType) -> RewardRange:
    usual = OUTLIER_RATIO * _recurring(largest_rewards, xp)
    ordinary = xp.where(largest_rewards <= xp.maximum(usual, return_size), largest_rewards, 0).max()
    bound = xp.maximum(usual, ordinary)
    # A penalty that is made too light recurs by itself. A rare goal recurs only if it is sought, so
    # it must still be worth the costs on the way to it.
    return RewardRange(-bound, xp.maximum(bound, return_size), xp.maximum(return_size, ordinary))


def _recurring(largest_rewards: Values, xp: ModuleType) -> Values:
    """The size of the largest recurring reward or, while rewards are few, of the smallest."""
    size: Values = xp.where(largest_rewards > 0, largest_rewards, largest_rewards[0]).min()
    return size


class ScaledRewards(NamedTuple):
    rewards: jax.Array
    largest_rewards: jax.Array
    return_moments: Moments
    running_returns: jax.Array


def scaled_by_deviation(
    batch: Transitions,
    largest_before: jax.Array,
    moments: Moments,
    running: jax.Array,
    gamma: float,
) -> ScaledRewards:
    """The rewards over the running standard deviation of their discounted sums."""
    largest = largest_rewards_with(largest_before, batch)
    # If the first reward of a run is an outlier, only later ones show it. The moments then restart.
    misled = _recurring(largest_before, jnp) > OUTLIER_RATIO * _recurring(largest, jnp)
    moments, running = jax.tree.map(lambda x: jnp.where(misled, 0, x), (moments, running))
    mean_square = jnp.where(moments.count > 0, moments.var + moments.mean**2, 0)
    low, high, _ = reward_range(largest, jnp.sqrt(mean_square), jnp)
    rewards, ended = jnp.clip(batch.rewards, low, high), batch.terminated | batch.truncated
    returns, running = running_returns(rewards, ended, batch.valid, running, gamma)
    moments = moments.updated(returns.ravel(), batch.valid.ravel(), jnp)
    # Sums that hardly vary must not make the rewards huge.
    spread = moments._replace(var=jnp.maximum(moments.var, (moments.mean / 10) ** 2))
    # A batch is used once, so a rare goal must dominate its update. That leaves no lasting harm.
    factor = scale(spread)
    scaled = jnp.clip(batch.rewards, low, jnp.maximum(high, MAX_BONUS / factor)) * factor
    return ScaledRewards(scaled, largest, moments, running)


def largest_return_with(
    batch: Transitions,
    largest_rewards: jax.Array,
    largest_return: jax.Array,
    running: jax.Array,
    gamma: float,
) -> tuple[jax.Array, jax.Array]:
    """The largest absolute discounted sum of recurring rewards so far, and the running sums."""
    rewards = jnp.clip(batch.rewards, -largest_rewards[-1], largest_rewards[-1])
    # Values look past a time limit, so these sums run on through it too.
    returns, running = running_returns(rewards, batch.terminated, batch.valid, running, gamma)
    return jnp.maximum(largest_return, jnp.abs(returns).max()), running
