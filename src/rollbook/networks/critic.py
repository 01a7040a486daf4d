"""Value networks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from rollbook.episodes.table import Array
from rollbook.networks.encoder import Features
from rollbook.networks.layout import Layout, Params
from rollbook.networks.mlp import MLP
from rollbook.networks.policy import PolicyNetwork
from rollbook.networks.torso import Torso


@dataclass(frozen=True)
class Critic:
    """One or more MLPs on one torso."""

    torso: Torso
    bodies: tuple[MLP, ...]

    @classmethod
    def like(
        cls, network: PolicyNetwork, *, count: int = 1, actions: int = 0, outputs: int = 1
    ) -> "Critic":
        """With the policy's architecture, and `actions` more inputs to its hidden layers."""
        inputs, *hidden, _ = network.body.sizes
        body = replace(network.body, sizes=(inputs + actions, *hidden, outputs))
        return cls(network.torso, tuple(replace(body, name=f"critic{n}.") for n in range(count)))

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.torso.shapes, *(body.shapes for body in self.bodies))

    @cached_property
    def first(self) -> "Critic":
        return replace(self, bodies=self.bodies[:1])

    def init(self, rng: np.random.Generator, output_gain: float = 1.0) -> Array:
        params = self.torso.init(rng)
        for body in self.bodies:
            params |= body.init(rng, output_gain)
        return self.layout.pack(params)

    def __call__(self, params: Params, features: Features, xp: Any, actions: Any = None) -> Any:
        """[critic, output, batch]"""
        x = self.torso.embed(params, features, xp)
        if actions is not None:
            x = xp.concatenate([x, actions.reshape(len(x), -1)], axis=1)
        return xp.stack([body(params, x, xp).T for body in self.bodies])
