"""Long short-term memory (Hochreiter and Schmidhuber 1997). `memory` is [batch, 2 * width]."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook.networks.layout import Params, Shapes
from rollbook.networks.mlp import orthogonal


@dataclass(frozen=True)
class LSTM:
    inputs: int
    width: int

    @property
    def shapes(self) -> Shapes:
        gates = 4 * self.width
        return {
            "lstm.input": (self.inputs, gates),
            "lstm.recurrent": (self.width, gates),
            "lstm.bias": (gates,),
        }

    def init(self, rng: np.random.Generator) -> Params:
        params = {}
        for name in ("lstm.input", "lstm.recurrent"):
            shape = self.shapes[name][0], self.width
            params[name] = np.hstack([orthogonal(rng, shape) for _ in range(4)]).astype(np.float32)
        # The forget gate starts mostly open.
        return params | {"lstm.bias": np.array([0, 1, 0, 0], np.float32).repeat(self.width)}

    def step(self, params: Params, x: Any, memory: Any, starts: Any, xp: Any) -> tuple[Any, Any]:
        """(outputs, memory). Memory is wiped where an episode `starts`."""
        memory = self._cell(params, self._projected(params, x), memory, starts, xp)
        return self._outputs(x, memory, xp), memory

    def unroll(self, params: Params, x: Any, memory: Any, starts: Any) -> tuple[Any, Any]:
        """`step` along the time of [time, batch] arrays, in JAX: (outputs, memory after each)."""
        import jax
        import jax.numpy as jnp

        def step(memory: Any, row: tuple[Any, Any]) -> tuple[Any, Any]:
            memory = self._cell(params, row[0], memory, row[1], jnp)
            return memory, memory

        _, memories = jax.lax.scan(step, memory, (self._projected(params, x), starts))
        return self._outputs(x, memories, jnp), memories

    def _projected(self, params: Params, x: Any) -> Any:
        return x @ params["lstm.input"] + params["lstm.bias"]

    def _cell(self, params: Params, projected: Any, memory: Any, starts: Any, xp: Any) -> Any:
        hidden, cell = xp.split(xp.where(starts[:, None], 0, memory), 2, axis=1)
        *gates, candidate = xp.split(projected + hidden @ params["lstm.recurrent"], 4, axis=1)
        write, keep, read = (xp.tanh(gate / 2) / 2 + 0.5 for gate in gates)  # The sigmoid.
        cell = keep * cell + write * xp.tanh(candidate)
        return xp.concatenate([read * xp.tanh(cell), cell], axis=1)

    def _outputs(self, x: Any, memory: Any, xp: Any) -> Any:
        """The input goes on beside the memory, so what needs none is learned as quickly."""
        return xp.concatenate([x, memory[..., : self.width]], axis=-1)
