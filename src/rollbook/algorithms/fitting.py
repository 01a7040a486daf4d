"""Epochs of minibatch Adam on one network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms.adam import Adam, Fit, in_pieces, joined, norm
from rollbook.algorithms.slicing import PADDING, rows_of, summed
from rollbook.episodes.table import Array
from rollbook.networks.layout import Layout, Params

Statistics = dict[str, Any]
# (params, minibatch) -> (the loss of each sample, statistics of each sample)
Loss = Callable[[Params, Any], tuple[jax.Array, Statistics]]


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


@dataclass(frozen=True)
class Objective:
    """A loss as a function of flat weights, over the `samples` that `order` names."""

    loss: Loss
    layout: Layout
    samples: Any
    order: Schedule
    slice_limit: int

    def of_slice(self, params: Params, indices: jax.Array) -> tuple[jax.Array, Statistics]:
        """The summed loss, and each sample's statistics, with 0 for padding."""
        real = indices != PADDING
        # Padding repeats a real sample, since a NaN in a masked one would still reach the gradient.
        rows = rows_of(self.samples, jnp.where(real, indices, self.order.indices[0, 0]))
        losses, statistics = self.loss(params, rows)
        return (losses * real).sum(), {name: each * real for name, each in statistics.items()}

    def gradient(self, weights: Any, indices: jax.Array) -> tuple[Any, Statistics]:
        """Of the summed loss. Statistics are left as one partial sum per row of a slice."""

        def one(indices: jax.Array) -> tuple[Any, Statistics]:
            params = self.layout.unpack(weights)
            grads, statistics = jax.grad(self.of_slice, has_aux=True)(params, indices)
            return self.layout.pack_like(weights, grads, jnp), statistics

        sums: tuple[Any, Statistics] = summed(one, indices, self.slice_limit)
        return sums

    def fit(self, adam: Adam, start: Fit, progress: Any) -> tuple[Fit, Statistics]:
        """Returns the statistics' means over all samples seen, and the largest `grad_norm`."""
        order, gradient, start = self.order, jax.jit(self.gradient), in_pieces(self.layout, start)

        def step(number: jax.Array, carry: tuple[Fit, Statistics, jax.Array]) -> Any:
            fit, totals, largest = carry
            sums, statistics = gradient(fit.weights, order.indices[number])
            # Over the full size, so that the samples of a short last minibatch weigh no more.
            mean = jax.tree.map(lambda piece: piece / order.indices.shape[1], sums)
            totals = jax.tree.map(jnp.add, totals, statistics)
            return adam.step(fit, mean, progress), totals, jnp.maximum(largest, norm(mean))

        _, shapes = jax.eval_shape(gradient, start.weights, order.indices[0])
        first = start, jax.tree.map(jnp.zeros_like, shapes), jnp.float32(0)
        fit, totals, largest = jax.lax.fori_loop(0, order.steps, step, first)
        seen = jnp.maximum((order.indices != PADDING).sum(), 1)
        means = {name: sums.sum() / seen for name, sums in totals.items()}
        return joined(fit), means | {"grad_norm": largest}
