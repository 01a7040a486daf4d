"""Action repeat for EnvPool, whose `frame_skip` sums rewards only in Atari."""

from typing import Any

import numpy as np

from rollbook.trees import tree_map


class RepeatingPool:
    """Passes for the sync pool inside it. Any stack is made here, of the frames that it returns."""

    def __init__(self, pool: Any, repeat: int, stack: int):
        self.pool, self.repeat, self._stack = pool, repeat, stack
        self._frames: Any = None
        space = pool.single_observation_space
        if stack > 1:
            bounds = (np.concatenate([bound] * stack) for bound in (space.low, space.high))
            space = type(space)(*bounds, dtype=space.dtype)
        self.single_observation_space = space

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)

    def reset(self) -> Any:
        obs, info = self.pool.reset()
        return self._stacked(obs, info), info

    def step(self, actions: Any) -> Any:
        obs, first, terminated, truncated, info = self.pool.step(actions)
        rewards = first.astype(np.float64)
        for _ in range(self.repeat - 1):
            going = np.flatnonzero(~(terminated | truncated) & (info["elapsed_step"] > 0))
            if not len(going):
                break
            new_obs, paid, *rest = self.pool.step(actions[going], going.astype(np.int32))
            ids = rest[-1]["env_id"]
            rewards[ids] += paid
            tree_map(
                lambda old, new, ids=ids: old.__setitem__(ids, new),
                (obs, terminated, truncated, info),
                (new_obs, *rest),
            )
        return self._stacked(obs, info), rewards, terminated, truncated, info

    def _stacked(self, obs: Any, info: Any) -> Any:
        if self._stack == 1:
            return obs
        frames = np.concatenate([obs] * self._stack, axis=1)
        if (goes_on := info["elapsed_step"] > 0).any():
            frames[goes_on, : -obs.shape[1]] = self._frames[goes_on, obs.shape[1] :]
        self._frames = frames
        return frames
