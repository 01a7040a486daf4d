"""The multilayer perceptron."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rollbook.episodes.table import Array
from rollbook.networks.layout import Params, Shapes
from rollbook.networks.products import product_in

ZERO = np.zeros((), np.float32)  # NumPy takes this quicker than a Python number.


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
        product, last = product_in(xp, transposed=True), self._names[-1]
        activation = xp.tanh if self.activation == "tanh" else relu
        for names in self._names:
            x = product(x, params[names[0]].T)
            x += params[names[1]].T
            if names is not last:
                x = activation(x)
        return x


def relu(x: Any) -> Any:
    # JAX's gradient of a maximum costs more than that of this product.
    return np.maximum(x, ZERO) if type(x) is np.ndarray else x * (x > 0)


def orthogonal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """A uniformly drawn matrix with orthonormal rows or columns (Saxe et al. 2014)."""
    q, r = np.linalg.qr(rng.standard_normal((max(shape), min(shape))))
    q *= np.sign(np.diag(r))
    return q if shape[0] >= shape[1] else q.T
