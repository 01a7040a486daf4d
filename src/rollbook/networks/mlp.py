"""The multilayer perceptron."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rollbook.episodes.table import Array
from rollbook.networks.layout import Params, Shapes


@dataclass(frozen=True)
class MLP:
    sizes: tuple[int, ...]  # Inputs, hidden layers, outputs.
    activation: str = "tanh"
    name: str = ""  # Goes before its parameters' names.

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        layers = (f"{self.name}{layer}" for layer in range(len(self.sizes) - 1))
        return [(f"{layer}.weight", f"{layer}.bias") for layer in layers]

    @property
    def shapes(self) -> Shapes:
        shapes = {}
        for (weight, bias), (n_in, n_out) in zip(
            self._names, itertools.pairwise(self.sizes), strict=True
        ):
            shapes[weight], shapes[bias] = (n_out, n_in), (n_out, 1)
        return shapes

    def init(self, rng: np.random.Generator, output_gain: float) -> Params:
        params = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        gains = [math.sqrt(2)] * (len(self._names) - 1) + [output_gain]
        for (weight, _), gain in zip(self._names, gains, strict=True):
            params[weight][:] = gain * orthogonal(rng, params[weight].shape)
        return params

    def __call__(self, params: Params, x: Any, xp: Any) -> Any:
        """[batch, inputs] to [batch, outputs]."""
        # With the batch as the last axis, XLA's quick CPU kernels also serve the weight gradients.
        x = x.T
        *hidden, (last_weight, last_bias) = self._names
        for weight, bias in hidden:
            x = xp.dot(params[weight], x) + params[bias]
            x = xp.tanh(x) if self.activation == "tanh" else relu(x)
        return (xp.dot(params[last_weight], x) + params[last_bias]).T


def relu(x: Any) -> Any:
    return x * (x > 0)


def orthogonal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A uniformly drawn matrix with orthonormal rows or columns (Saxe et al. 2014)."""
    q, r = np.linalg.qr(rng.standard_normal((max(shape), min(shape))))
    q *= np.sign(np.diag(r))
    return q if shape[0] >= shape[1] else q.T
