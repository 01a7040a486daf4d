"""ManiSkill: a batch of envs in torch tensors, which only a wrapper or the loop resets.

Its wrappers add the time limit and may ignore terminations, so the outermost flags end episodes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollbook.envs.adapters.simulators import Simulator
from rollbook.envs.wrappers import is_from_gym, walk

if TYPE_CHECKING:
    from torch import Tensor


class ManiSkill(Simulator):
    counter_name = "elapsed_steps"
    seeds_globally = False

    def __init__(self, env: Any, core: Any):
        super().__init__(env, core)
        # Its vector wrapper's metadata says "same step" even with `auto_reset=False`.
        if any(getattr(layer, "__dict__", {}).get("auto_reset") for layer in walk(env)):
            self.autoreset = "same_step"

    def _resets_itself(self) -> bool:
        return False

    def _ids_to_reset(self, options: Mapping[str, Any]) -> object:
        return (options.get("options") or {}).get("env_idx")

    def reset_envs(self, ids: Tensor) -> object:
        return self.env.reset(options={"env_idx": ids})


def is_unbatched(env: object, core: Any) -> bool:
    """Whether a wrapper such as CPUGymWrapper declares one env's space in place of the batch's."""
    if not ManiSkill.recognises(core) or core.num_envs != 1:
        return False
    wrappers = (layer for layer in walk(env) if is_from_gym(layer, "Wrapper"))
    declared = (vars(wrapper).get("_observation_space") for wrapper in wrappers)
    return any(space == core.single_observation_space for space in declared if space is not None)
