"""What EnvPool and ale-py's vector env share: rows named by `env_id`, in batches of any size."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollbook.envs.adapters.atari_signal import AtariSignal
from rollbook.envs.driver import VectorDriver
from rollbook.envs.protocol import Start, Step
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.episodes.columns import Column
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.trees import tree_map


class Pool(VectorEnvAdapter):
    batch_size: int

    def __init__(self, env: Any, base: Any):
        super().__init__(env)
        self.base = base
        self.num_envs = base.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._in_order = np.arange(self.num_envs, dtype=np.int32).tobytes()

    def env_ids(self, info: Mapping[str, Any]) -> Array | None:
        """None for a full batch in order."""
        ids: Array = info["env_id"]
        return None if ids.tobytes() == self._in_order else ids

    def driver(self, columns: Mapping[str, Column], *, owned: bool) -> VectorDriver:
        return PoolDriver(self, columns, owned=owned)

    def reset_env(self, seed: int) -> Any:
        return self.env.reset(seed=seed)

    def send(self, actions: Any, ids: Array) -> None:
        self.env.send(actions)


class PoolDriver(VectorDriver):
    """Drives an async pool in lockstep: every env's row is gathered before any env acts again."""

    adapter: Pool

    def __init__(
        self,
        adapter: Pool,
        columns: Mapping[str, Column],
        *,
        owned: bool,
        signal: AtariSignal | None = None,
        remake: Callable[[int], Pool] | None = None,
    ):
        super().__init__(adapter, columns, owned=owned)
        if self.num_envs % adapter.batch_size:
            raise InputError(
                f"to be played by Rollbook, an async pool's batch_size ({adapter.batch_size}) "
                f"must divide its num_envs ({self.num_envs})"
            )
        self._signal, self._remake = signal, remake
        self._batches: list[Array] = []
        self._info: Any = None

    def reset(self, seed: int, *, seed_each_episode: bool = False) -> Start:
        if self._remake and (seed_each_episode or self._info is None):
            self.env.close()
            self.adapter = self._remake(seed)
            self.env = self.adapter.env
        return super().reset(seed)

    def step(self, actions: Any, active: Array | None = None) -> Step:
        before, step = self._info, super().step(actions)
        return self._signal.apply(step, before["lives"], self._info, np) if self._signal else step

    def _reset_env(self, seed: int) -> Any:
        return self._gathered(self.adapter.reset_env(seed))

    def _step_env(self, actions: Any) -> Any:
        if len(self._batches) == 1:
            result = self.env.step(actions)
            self._info = result[-1]
            return result
        for ids in self._batches:
            self.adapter.send(actions[ids], ids)
        return self._gathered(self.env.recv())

    def _gathered(self, first: Any) -> Any:
        """The first batch of rows and all the others, as one result in order of env."""
        others = [self.env.recv() for _ in range(self.num_envs // self.adapter.batch_size - 1)]
        parts = [first, *((each[0], each[-1]) if len(first) == 2 else each for each in others)]
        self._batches = [part[-1]["env_id"] for part in parts]
        order = np.argsort(np.concatenate(self._batches))
        result = tree_map(lambda *rows: np.concatenate(rows)[order], *parts)
        self._info = result[-1]
        return result
