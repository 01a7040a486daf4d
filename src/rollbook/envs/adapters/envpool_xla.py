"""EnvPool through its XLA interface, compiled with the policy."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from rollbook.envs.adapters.envpool import EnvPool
from rollbook.envs.adapters.pools import AtariSignal
from rollbook.envs.functional import read_traced
from rollbook.envs.protocol import CompiledEnvs, Step
from rollbook.episodes.columns import Column, StepView


class XlaPool(CompiledEnvs):
    """The state lives in the pool, so steps must be taken once each and in order."""

    pure = False

    def __init__(
        self,
        first: EnvPool,
        make: Callable[[int], EnvPool],
        columns: Mapping[str, Column],
        signal: AtariSignal | None,
    ):
        self.num_envs, self.reward = first.num_envs, first.reward
        self.observation_space, self.action_space = first.spaces()
        self._pool, self._make, self._columns, self._signal = first.env, make, columns, signal
        self._handle = None

    def reset(self, seed: int) -> tuple[Any, Any]:
        if self._handle is None:  # Only once: the compiled programs hold this very pool.
            self._pool = self._make(seed).env
            self._handle, _, _, self._step = self._pool.xla()
        obs, info = self._pool.reset()
        return (self._handle, info.get("lives")), obs

    def step(self, state: Any, actions: Any) -> tuple[Any, Step]:
        handle, lives = state
        discrete = np.issubdtype(actions.dtype, np.integer)
        sent = actions.astype(jnp.int32 if discrete else jnp.float32)
        handle, (obs, reward, terminated, truncated, info) = self._step(handle, sent)
        view = StepView(obs, actions, reward, terminated, truncated, info)
        values = {
            name: read_traced(name, column, view, (self.num_envs,))
            for name, column in self._columns.items()
        }
        idle = info["elapsed_step"] == 0
        step = Step(obs, obs, reward, terminated, truncated, idle=idle, columns=values)
        if self._signal:
            step = self._signal.apply(step, lives, info, jnp)
        return (handle, info.get("lives")), step

    def close(self) -> None:
        self._pool.close()
