"""MuJoCo Playground's wrapper for rsl_rl, which steps a JAX env and hands out torch tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rollbook.envs.adapters.simulators import Simulator
from rollbook.envs.wrappers import is_instance

if TYPE_CHECKING:
    from torch import Tensor


class PlaygroundTorch(Simulator):
    seeds_globally = False

    @classmethod
    def recognises(cls, layer: object) -> bool:
        return is_instance(layer, "mujoco_playground", "RSLRLBraxWrapper")

    def _first_ages(self) -> Tensor:
        state = self.core.env_state
        # Before the first reset, only its keys show which device it is on.
        steps = self.core.key_reset[:, 0] * 0 if state is None else state.info["steps"]
        ages: Tensor = self.torch.from_dlpack(steps.astype("int32")).long()
        return ages

    def _counter(self) -> Tensor:
        return self._ages  # Its own is in the JAX state, where no trainer sets it.

    def reset_all(self, seed: int | None) -> tuple[object, object]:
        """It resets with the same keys every time, which would repeat an evaluation's episodes."""
        import jax

        keys = self.core.key_reset
        fresh = jax.random.split(jax.random.PRNGKey(seed or 0), self.num_envs)
        self.core.key_reset = jax.device_put(fresh, keys.sharding)
        try:
            return super().reset_all(None)
        finally:
            self.core.key_reset = keys
