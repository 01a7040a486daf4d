"""Adam (Kingma and Ba 2015) on a network's flat weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rollbook.episodes.table import Array


class Fit(NamedTuple):
    weights: Any  # Flat.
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

    def rate(self, progress: Any) -> Any:
        return self.learning_rate * (1 - progress if self.anneal else 1)

    def step(self, fit: Fit, gradient: jax.Array, progress: Any) -> Fit:
        if self.max_grad_norm is not None:
            gradient *= jnp.minimum(1, self.max_grad_norm / norm(gradient))
        direction, adam = optax.scale_by_adam(eps=self.adam_epsilon).update(gradient, fit.adam)
        return Fit(fit.weights - self.rate(progress) * direction, adam)


def norm(flat: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.dot(flat, flat))
