"""Bringing single envs back to the middle of their episodes, with no code for any one env.

Each env gets the generator state that it had before its last reset, and the actions since. That is
exact even for MuJoCo, where copying the simulator's state is not. Every reward and the last
observation are checked, so an env with other sources of chance is found out.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.envs.protocol import Start
from rollbook.envs.serial import SerialEnvs
from rollbook.episodes.table import Array
from rollbook.trees import tree_leaves


def replay(envs: SerialEnvs, saved: Mapping[str, Any], seed: int) -> tuple[Start, Array]:
    """Returns where the envs stand, and which go on. The others have begun anew, from `seed`."""
    actions, rewards, ages = saved["actions"], saved["rewards"], saved["ages"]
    same = ages <= len(rewards)
    try:
        envs.restart(dict(enumerate(saved["origins"])))
        for left in range(min(len(rewards), ages.max()), 0, -1):
            active = same & (ages >= left)
            step = envs.step(actions[-left], active)
            over = step.game_over or np.logical_or(step.terminated, step.truncated)
            same &= ~active | ((rewards[-left] == step.reward) & ~np.asarray(over))
        now = envs.restart({}).obs
        for found, expected in zip(tree_leaves(now), saved["obs"], strict=True):
            same &= (found == expected).reshape(len(same), -1).all(axis=1)
    except Exception:  # noqa: BLE001 - Off its old path, an env may well refuse the old actions.
        same[:] = False
    return envs.restart({index: seed + index for index in np.flatnonzero(~same).tolist()}), same
