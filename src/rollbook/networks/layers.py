"""Layers for image networks. Arrays are [batch, height, width, channels]."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rollbook.errors import InputError
from rollbook.networks.layout import Params
from rollbook.networks.products import product_in, tuned_for_cpu

Draw = Callable[[tuple[int, int]], Any]


class Layers:
    """Hands out each layer's parameters in the order of the calls.

    Given a way to `draw` a matrix, it makes them too, so one function defines and runs a network.
    """

    def __init__(self, name: str, params: Params, xp: Any, draw: Draw | None = None):
        self.params, self.xp = params, xp
        self._name, self._draw, self._numbers = name, draw, itertools.count()
        self.patch_values = 0  # In all the windows that its convolutions have looked through.

    def conv(
        self, x: Any, filters: int, size: int, stride: int = 1, pad: int = 0, gain: float = 2**0.5
    ) -> Any:
        x = _padded(x, pad, 0, self.xp)
        if min(x.shape[1:3]) < size:
            raise InputError("the image is too small for this network; choose network=small")
        weight, bias = self._take("conv", (size, size, x.shape[3], filters), gain)
        by_patches = self.xp is np or tuned_for_cpu(self.xp)
        convolve = convolve_by_patches if by_patches else convolve_natively
        y = convolve(x, weight, stride, self.xp)
        self.patch_values += math.prod((*y.shape[1:3], *weight.shape[:3]))
        return y + bias

    def dense(self, x: Any, width: int, gain: float = 2**0.5) -> Any:
        x = x.reshape(len(x), -1)
        weight, bias = self._take("dense", (x.shape[1], width), gain)
        return product_in(self.xp)(x, weight) + bias

    def layer_norm(self, x: Any) -> Any:
        """Ba et al. 2016. The gain is kept as its distance from 1."""
        gain, bias = self._take("norm", (1, x.shape[1]), 0.0)
        centred = x - x.mean(axis=1, keepdims=True)
        variance = (centred**2).mean(axis=1, keepdims=True)
        return centred * (variance + 1e-5) ** -0.5 * (1 + gain) + bias

    def max_pool(self, x: Any) -> Any:
        """3 by 3, with stride 2."""
        if hasattr(self.xp, "native_layers"):
            return _max_pool_natively(x)
        windows = _windows(_padded(x, 1, -np.inf, self.xp), 3, 2)
        return functools.reduce(self.xp.maximum, windows)

    def _take(self, kind: str, shape: tuple[int, ...], gain: float) -> tuple[Any, Any]:
        name = f"{self._name}.{kind}{next(self._numbers)}"
        if self._draw is not None:
            weight = gain * self._draw((math.prod(shape[:-1]), shape[-1]))
            self.params[f"{name}.weight"] = weight.reshape(shape).astype(np.float32)
            self.params[f"{name}.bias"] = np.zeros(shape[-1], np.float32)
        return self.params[f"{name}.weight"], self.params[f"{name}.bias"]


def convolve_by_patches(x: Any, weight: Any, stride: int, xp: Any) -> Any:
    """One matrix product. In a loop on a CPU, XLA's own gradient of this is 15 times slower."""
    size, _, _, filters = weight.shape
    if stride > 1 and size % stride == 0:
        x, size = _space_to_depth(x, stride), size // stride
        weight = _space_to_depth(weight.transpose(3, 0, 1, 2), stride).transpose(1, 2, 3, 0)
        stride = 1
    patches = xp.concatenate(_windows(x, size, stride), axis=3)
    products = product_in(xp)(patches.reshape(-1, patches.shape[3]), weight.reshape(-1, filters))
    return products.reshape(*patches.shape[:3], filters)


def convolve_natively(x: Any, weight: Any, stride: int, xp: Any) -> Any:
    import jax

    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, weight, (stride,) * 2, "VALID", dimension_numbers=axes)


def _max_pool_natively(x: Any) -> Any:
    import jax

    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def depth_to_space(x: Any, block: int) -> Any:
    count, height, width, _ = x.shape
    x = x.reshape(count, height, width, block, block, -1).transpose(0, 1, 3, 2, 4, 5)
    return x.reshape(count, height * block, width * block, -1)


def _space_to_depth(x: Any, block: int) -> Any:
    count, height, width = len(x), x.shape[1] // block, x.shape[2] // block
    x = x[:, : height * block, : width * block].reshape(count, height, block, width, block, -1)
    return x.transpose(0, 1, 3, 2, 4, 5).reshape(count, height, width, -1)


def _windows(x: Any, size: int, stride: int) -> list[Any]:
    """For each cell of a window, its values at all of the window's positions."""
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    cells = itertools.product(range(size), repeat=2)
    return [x[:, i : i + height : stride, j : j + width : stride] for i, j in cells]


def _padded(x: Any, pad: int, value: float, xp: Any) -> Any:
    return xp.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=value) if pad else x
