"""Your own network, in JAX, for Box observations. It goes before the hidden layers.

rollbook train ppo CartPole-v1 --network "examples/own_network.py:Residual(width=64)"
"""

from dataclasses import dataclass

import jax


@dataclass
class Residual:
    width: int = 64
    blocks: int = 2

    def init(self, rng, obs):
        """Any tree of arrays. `rng` is NumPy's, and `obs` is a batch to take shapes from."""

        def matrix(rows):
            return rng.normal(0, rows**-0.5, (rows, self.width))

        return {
            "input": matrix(obs.shape[1]),
            "blocks": [matrix(self.width) for _ in range(self.blocks)],
        }

    def apply(self, params, obs):
        """[batch, features]"""
        x = obs @ params["input"]
        for weight in params["blocks"]:
            x += jax.nn.gelu(x) @ weight / self.blocks
        return x
