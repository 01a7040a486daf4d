"""Returns and advantages. Arrays are [time, env]."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rollbook.rollouts.batch import Transitions


def generalised_advantages(
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    valid: jax.Array,
    gamma: float,
    lam: float,
) -> jax.Array:
    """GAE (Schulman et al. 2016, equation 16).

        delta_t = r_t + gamma V(s_t+1) (1 - terminated_t) - V(s_t)
        A_t = delta_t + gamma lambda A_t+1, where the episode goes on

    `next_values` are those of the true successors, so a timeout bootstraps from the final
    observation. Either flag stops the sum, so no advantage crosses a reset. Invalid rows get 0.
    """
    deltas = rewards + gamma * jnp.where(terminated, 0, next_values) - values
    carries = jnp.where(valid & ~(terminated | truncated), gamma * lam, 0.0)
    return _discounted_sums(jnp.where(valid, deltas, 0), carries, jnp.zeros_like(values[0]), True)


def successor_values(
    value: Callable[[Any], jax.Array], successors: Any, values: jax.Array, batch: Transitions
) -> jax.Array:
    """`value(successors)`: the next row's value, except after a timeout or the last valid row."""
    followed = jnp.concatenate([batch.valid[1:], jnp.zeros_like(batch.valid[:1])])
    own = batch.valid & ~batch.terminated & (batch.truncated | ~followed)
    wanted = own.any(axis=1)
    rows = jnp.argsort(~wanted)

    def fill(number: jax.Array, known: jax.Array) -> jax.Array:
        row = rows[number]
        found = value(jax.tree.map(lambda leaf: leaf[row], successors))
        return known.at[row].set(jnp.where(own[row], found, known[row]))

    filled: jax.Array = jax.lax.fori_loop(0, wanted.sum(), fill, jnp.roll(values, -1, axis=0))
    return filled


def running_returns(
    rewards: jax.Array, ended: jax.Array, valid: jax.Array, before: jax.Array, gamma: float
) -> tuple[jax.Array, jax.Array]:
    """R_t = r_t + gamma R_t-1 within each episode, whose spread is what rewards are scaled by.

    Returns R, and the `before` of the next block.
    """
    restarts = jnp.concatenate([jnp.zeros_like(ended[:1]), (ended & valid)[:-1]])
    carries = jnp.where(restarts, 0.0, jnp.where(valid, gamma, 1.0))
    returns = _discounted_sums(jnp.where(valid, rewards, 0), carries, before, False)
    return returns, jnp.where(ended[-1] & valid[-1], 0, returns[-1])


def _discounted_sums(
    terms: jax.Array, carries: jax.Array, start: jax.Array, reverse: bool
) -> jax.Array:
    def add(total: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = row[0] + row[1] * total
        return total, total

    return jax.lax.scan(add, start, (terms, carries), reverse=reverse)[1]
