"""What comes before the hidden layers: a CNN per image or a user's network, then any LSTM."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from rollbook.errors import InputError, unknown
from rollbook.networks.cnn import CNN, KINDS, NATURE_MIN_SIDE
from rollbook.networks.custom import Custom
from rollbook.networks.encoder import Encoder, Features
from rollbook.networks.layout import Params, Shapes
from rollbook.networks.lstm import LSTM
from rollbook.references import is_reference

NETWORKS = ("auto", "mlp", *KINDS)


def encoder_for(observations: gymnasium.Space[Any], network: Any) -> Encoder:
    """`network` is one of `NETWORKS`, or a user's own."""
    if not isinstance(network, str) or is_reference(network) or network == "auto":
        return Encoder.of(observations)
    if network == "lstm":
        raise InputError("an LSTM goes after any network; give its width, as in lstm=128")
    if network not in NETWORKS:
        raise unknown("network", network, NETWORKS)
    encoder = Encoder.of(observations, images=network != "mlp")
    if network != "mlp" and not encoder.images:
        raise InputError(f"network={network} needs images, but the env gives {observations}")
    return encoder


@dataclass(frozen=True)
class Torso:
    """With no parts at all, it passes the vector of features through."""

    vector: int
    cnns: tuple[CNN, ...] = ()
    custom: Custom | None = None
    memory: int = 0

    @classmethod
    def of(cls, encoder: Encoder, network: Any, memory: int = 0) -> "Torso":
        if network not in NETWORKS:
            return cls(encoder.size, (), Custom(network, encoder), memory)
        cnns = []
        for number, part in enumerate(encoder.images):
            suited = "nature" if min(part.planes[1:]) >= NATURE_MIN_SIDE else "small"
            kind = suited if network == "auto" else network
            cnns.append(CNN(kind, part.planes, part.scale, f"image{number}"))
        return cls(encoder.size, tuple(cnns), None, memory)

    @cached_property
    def lstm(self) -> LSTM | None:
        return LSTM(self.size - self.memory, self.memory) if self.memory else None

    @property
    def size(self) -> int:
        embedded = self.custom.size if self.custom else self.vector
        return embedded + sum(cnn.size for cnn in self.cnns) + self.memory

    @cached_property
    def shapes(self) -> Shapes:
        return {name: shape for part in self._parts for name, shape in part.shapes.items()}

    def init(self, rng: np.random.Generator) -> Params:
        return {name: array for part in self._parts for name, array in part.init(rng).items()}

    def embed(self, params: Params, features: Features, xp: Any) -> Any:
        """[batch, size], less the LSTM's part. The CNNs' outputs come first."""
        if self.custom:
            return self.custom(params, features, xp)
        if not self.cnns:
            return features.vector
        seen = [cnn(params, x, xp) for cnn, x in zip(self.cnns, features.images, strict=True)]
        return xp.concatenate(seen + [features.vector] * bool(self.vector), axis=1)

    @property
    def _parts(self) -> list[CNN | Custom | LSTM]:
        return [part for part in (*self.cnns, self.custom, self.lstm) if part]
