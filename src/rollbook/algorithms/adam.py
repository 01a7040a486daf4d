"""Adam (Kingma and Ba 2015) on a network's flat weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rollbook.episodes.table import Array
from rollbook.networks.layout import Layout, Pieces


class Fit(NamedTuple):
    weights: Any  # Flat, or in `Pieces` inside a loop.
    adam: Any

    @classmethod
    def of(cls, weights: Array) -> "Fit":
        zeros = np.zeros_like(weights)
        return cls(weights, optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros))


@dataclass(frozen=True)
class Adam:
    learning_rate: float
    anneal: bool
    adam_epsilon: float
    max_grad_norm: float | None
    b1: float = 0.9

    def rate(self, progress: Any) -> Any:
        return self.learning_rate * (1 - progress if self.anneal else 1)

    def step(self, fit: Fit, gradient: Any, progress: Any) -> Fit:
        if self.max_grad_norm is not None:
            share = jnp.minimum(1, self.max_grad_norm / norm(gradient))
            gradient = jax.tree.map(lambda piece: piece * share, gradient)
        optimiser = optax.scale_by_adam(self.b1, eps=self.adam_epsilon)
        direction, adam = optimiser.update(gradient, fit.adam)
        rate = self.rate(progress)
        return Fit(jax.tree.map(lambda w, step: w - rate * step, fit.weights, direction), adam)


def norm(weights: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.vdot(piece, piece) for piece in jax.tree.leaves(weights)))


def in_pieces(layout: Layout, flats: Any) -> Any:
    """Each vector of a tree, such as a `Fit`, as `Pieces`."""
    return jax.tree.map(lambda leaf: layout.cut(leaf) if leaf.ndim else leaf, flats)


def joined(tree: Any) -> Any:
    """With flat vectors again."""
    return jax.tree.map(
        lambda leaf: jnp.concatenate(leaf.vectors) if isinstance(leaf, Pieces) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, Pieces),
    )
