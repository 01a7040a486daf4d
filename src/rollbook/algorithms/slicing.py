"""Working through a large batch in slices.

On a CPU, a slice's activations stay in the core's cache, where a whole batch's would not. That is
two or three times faster. Other devices slice only images, to bound their memory.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rollbook.networks.encoder import Features
from rollbook.networks.layout import Params
from rollbook.networks.policy import PolicyNetwork

PADDING = -1
CPU_SLICE = 512
CPU_PATCH_VALUES = 1 << 23
PATCH_VALUES_A_PIXEL = 16  # A guess, for a user's own network.
DEVICE_IMAGE_VALUES = 1 << 26


def slice_limit(network: PolicyNetwork) -> int:
    """The most samples in a slice."""
    values = max(1, sum(part.size for part in network.encoder.images))
    if jax.default_backend() != "cpu":
        return DEVICE_IMAGE_VALUES // values
    patches = sum(cnn.patch_values for cnn in network.torso.cnns) or PATCH_VALUES_A_PIXEL * values
    return max(1, min(CPU_SLICE, CPU_PATCH_VALUES // patches))


def slice_size(count: int, limit: int) -> int:
    """The size of the fewest near-equal slices that cover `count` samples."""
    return -(-count // -(-count // limit))


def in_slices(function: Callable[[Any], Any], inputs: Any, limit: int) -> Any:
    """`function(inputs)`, for a function that treats each row by itself."""
    count = len(jax.tree.leaves(inputs)[0])
    size = slice_size(count, limit)
    if size == count:
        return function(inputs)

    def sliced(array: jax.Array) -> jax.Array:
        padding = [(0, -count % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    outputs = jax.lax.map(function, jax.tree.map(sliced, inputs))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], outputs)


def summed(function: Callable[[jax.Array], Any], indices: jax.Array, limit: int) -> Any:
    """The sum of `function` over slices of `indices`, the last of which may end in PADDING."""
    size = slice_size(len(indices), limit)
    slices = jnp.pad(indices, (0, -len(indices) % size), constant_values=PADDING).reshape(-1, size)
    traced = jax.jit(function)  # Once, for its shapes and for the loop.

    def add(sums: Any, indices: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, traced(indices)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced, slices[0]))
    return jax.lax.scan(add, zeros, slices)[0]


def rows_of(samples: Any, indices: jax.Array) -> Any:
    return jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), samples)


def torso_outputs(
    network: PolicyNetwork, params: Params, features: Features, memory: Any, starts: Any
) -> tuple[Any, Any]:
    """For flat [time, env] rows: the torso's outputs, and any memory after each time."""
    torso = network.torso
    embed = partial(torso.embed, params, xp=jnp)
    x = in_slices(embed, features, slice_limit(network)) if torso.shapes else embed(features)
    if torso.lstm is None:
        return x, None
    x, memories = torso.lstm.unroll(params, x.reshape(*starts.shape, -1), memory, starts)
    return flat(x), memories


def flat(array: Any) -> Any:
    """The first two axes as one."""
    return array.reshape(math.prod(array.shape[:2]), *array.shape[2:])
