"""Convolutional networks: an image to a vector."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rollbook.networks.encoder import pixels
from rollbook.networks.layers import Draw, Layers, depth_to_space
from rollbook.networks.layout import Params, Shapes
from rollbook.networks.mlp import orthogonal, relu

NATURE_MIN_SIDE = 36


def nature(net: Layers, x: Any) -> Any:
    """Mnih et al. 2015."""
    for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        x = relu(net.conv(x, filters, size, stride))
    return relu(net.dense(x, 512))


def impala(net: Layers, x: Any) -> Any:
    """The large network of Espeholt et al. 2018. Each residual block starts near the identity."""
    for filters in (16, 32, 32):
        x = net.max_pool(net.conv(x, filters, 3, pad=1, gain=1))
        for _ in range(2):
            inner = net.conv(relu(x), filters, 3, pad=1)
            x = x + net.conv(relu(inner), filters, 3, pad=1, gain=0.1)
    return relu(net.dense(relu(x), 256))


def small(net: Layers, x: Any) -> Any:
    """MinAtar's (Young and Tian 2019)."""
    return relu(net.dense(relu(net.conv(x, 16, 3)), 128))


def autoencoder(net: Layers, x: Any) -> Any:
    """The encoding half of SAC-AE's (Yarats et al. 2021)."""
    for stride in (2, 1, 1, 1):
        x = relu(net.conv(x, 32, 3, stride))
    return net.xp.tanh(net.layer_norm(net.dense(x, 50, gain=1)))


def decoder(net: Layers, latent: Any, planes: tuple[int, int, int]) -> Any:
    """The mirror of `autoencoder`. A fully padded convolution is a transposed one."""
    channels, height, width = planes
    inner = [(side - 1) // 2 - 6 for side in (height, width)]
    x = relu(net.dense(latent, inner[0] * inner[1] * 32)).reshape(-1, *inner, 32)
    for _ in range(3):
        x = relu(net.conv(x, 32, 3, pad=2))
    return depth_to_space(net.conv(x, 4 * channels, 2, pad=1, gain=1), 2)[:, :height, :width]


KINDS = {kind.__name__: kind for kind in (nature, impala, small, autoencoder)}


class _Measures(NamedTuple):
    shapes: Shapes
    size: int
    patch_values: int


@dataclass(frozen=True)
class CNN:
    kind: str
    planes: tuple[int, int, int]
    scale: float
    name: str

    @property
    def shapes(self) -> Shapes:
        return self._measures.shapes

    @property
    def size(self) -> int:
        return self._measures.size

    @property
    def patch_values(self) -> int:
        """For one image. This is most of the memory that it works in."""
        return self._measures.patch_values

    def init(self, rng: np.random.Generator) -> Params:
        return self._built(partial(orthogonal, rng))[0].params

    def __call__(self, params: Params, image: Any, xp: Any) -> Any:
        return KINDS[self.kind](Layers(self.name, params, xp), pixels(image, self.scale, xp))

    @cached_property
    def _measures(self) -> _Measures:
        net, outputs = self._built(np.zeros)
        shapes = {name: array.shape for name, array in net.params.items()}
        return _Measures(shapes, outputs.shape[1], net.patch_values)

    def _built(self, draw: Draw) -> tuple[Layers, Any]:
        net = Layers(self.name, {}, np, draw)
        return net, KINDS[self.kind](net, pixels(np.zeros((1, *self.planes)), 1, np))
