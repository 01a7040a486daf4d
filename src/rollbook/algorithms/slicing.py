"""Working through a large batch in slices, on a CPU.

A slice's activations stay in the core's cache, where a whole batch's would not. That is about three
times faster at 4,096 samples. Other devices take the batch whole.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

CPU_SLICE = 512


def slice_size(count: int) -> int:
    """The size of the fewest near-equal slices that cover `count` samples."""
    slices = -(-count // CPU_SLICE) if jax.default_backend() == "cpu" else 1
    return -(-count // slices)


def in_slices(function: Callable[[Any], jax.Array], inputs: Any) -> jax.Array:
    """`function(inputs)`, for a function that treats each row by itself."""
    count = len(jax.tree.leaves(inputs)[0])
    size = slice_size(count)
    if size == count:
        return function(inputs)

    def sliced(array: jax.Array) -> jax.Array:
        padding = [(0, -count % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    outputs: jax.Array = jax.lax.map(function, jax.tree.map(sliced, inputs))
    return outputs.reshape(-1, *outputs.shape[2:])[:count]
