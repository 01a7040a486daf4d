"""Epochs of minibatch Adam on one network."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rollbook.algorithms.slicing import slice_size
from rollbook.episodes.table import Array
from rollbook.networks.layout import Layout, Params

PADDING = -1
ADAM = optax.scale_by_adam(eps=1e-5)

# For methods of a hashable algorithm. XLA leaves AVX-512 unused unless it is asked.
compiled = partial(jax.jit, static_argnums=0, compiler_options={"xla_cpu_prefer_vector_width": 512})

# (params, minibatch) -> (loss per sample, [statistic, sample])
Loss = Callable[[Params, Any], tuple[jax.Array, jax.Array]]


class Fit(NamedTuple):
    weights: Any  # Flat.
    adam: Any

    @classmethod
    def of(cls, weights: Array) -> "Fit":
        zeros = np.zeros_like(weights)
        return cls(weights, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros))


class Schedule(NamedTuple):
    """Which samples each gradient step takes."""

    indices: Array  # [step, sample], with PADDING after an epoch's last sample.
    steps: int  # Rows of `indices` in use. The rest only keep the shape, and so the program, fixed.


def schedule(
    cells: Array, capacity: int, minibatch_size: int, epochs: int, rng: np.random.Generator | None
) -> Schedule:
    """Each of `cells` once per epoch: in the given order, or shuffled if there is an `rng`."""
    size = min(minibatch_size, capacity)
    per_epoch = -(-len(cells) // size)
    indices = np.full((epochs * -(-capacity // size), size), PADDING, np.int32)
    used = indices[: epochs * per_epoch].reshape(epochs, per_epoch * size)[:, : len(cells)]
    for epoch in used:
        epoch[:] = cells if rng is None else rng.permutation(cells)
    return Schedule(indices, epochs * per_epoch)


def fit(
    loss: Loss,
    layout: Layout,
    state: Fit,
    samples: Any,
    order: Schedule,
    learning_rate: jax.Array,
    max_grad_norm: float,
) -> tuple[Fit, jax.Array]:
    """Returns the statistics' means over all samples seen, then the largest gradient norm."""

    def minibatch(indices: jax.Array) -> Any:
        # Padding repeats a real sample, since a NaN in a masked one would still reach the gradient.
        real = jnp.where(indices == PADDING, order.indices[0, 0], indices)
        return jax.tree.map(lambda array: array.at[real].get(mode="promise_in_bounds"), samples)

    count = order.indices.shape[1]
    size = slice_size(count)

    def objective(params: Params, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses, statistics = loss(params, minibatch(indices))
        # Over the full size, so that the samples of a short last minibatch weigh no more.
        real = indices != PADDING
        return (losses * real).sum() / count, statistics * real

    @jax.jit  # Traced once, for its shapes and for the loop.
    def gradient(weights: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        grads, statistics = jax.grad(objective, has_aux=True)(layout.unpack(weights), indices)
        return jnp.asarray(layout.pack(grads, jnp)), statistics

    def step(number: jax.Array, carry: tuple[Fit, jax.Array, jax.Array]) -> Any:
        (weights, adam), totals, largest = carry

        def add_slice(sums: Any, indices: jax.Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, gradient(weights, indices)), None

        indices = jnp.pad(order.indices[number], (0, -count % size), constant_values=PADDING)
        sums = jnp.zeros_like(weights), totals
        (flat, totals), _ = jax.lax.scan(add_slice, sums, indices.reshape(-1, size))
        norm = jnp.sqrt(jnp.dot(flat, flat))
        direction, adam = ADAM.update(flat * jnp.minimum(1, max_grad_norm / norm), adam)
        return Fit(weights - learning_rate * direction, adam), totals, jnp.maximum(largest, norm)

    _, shape = jax.eval_shape(gradient, state.weights, order.indices[0, :size])
    start = state, jnp.zeros(shape.shape), jnp.float32(0)
    state, totals, largest = jax.lax.fori_loop(0, order.steps, step, start)
    means = totals.sum(axis=1) / jnp.maximum((order.indices != PADDING).sum(), 1)
    return state, jnp.append(means, largest)


def side_by_side(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
    """Launch two independent programs at once. XLA runs one thread's programs one at a time."""
    launched = first()
    return launched, _helper().submit(second).result()


@cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="rollbook-launch")
