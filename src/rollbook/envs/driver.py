"""A ready vector env, driven through the step protocol."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.envs.batching import action_mask_in, check_shapes, rows_where
from rollbook.envs.protocol import HostEnvs, Start, Step
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.episodes.columns import Column, StepView
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.trees import tree_map


class VectorDriver(HostEnvs):
    def __init__(self, adapter: VectorEnvAdapter, columns: Mapping[str, Column], *, owned: bool):
        self.adapter = adapter
        self.env = adapter.env
        self.originals = [self.env]
        self.num_envs = adapter.num_envs
        self.observation_space = adapter.observation_space
        self.action_space = adapter.action_space
        self.reward = adapter.reward
        self._columns = columns
        self._owned = owned
        self._mask: Array | None = None
        self._done = np.zeros(self.num_envs, bool)

    def reset(self, seed: int, *, seed_each_episode: bool = False) -> Start:
        result = obs, info = self._reset_env(seed)
        restarted, _ = self.adapter.after_reset(None, result)
        self._done = np.zeros(self.num_envs, bool)
        check_shapes("the env's observation", obs, self.observation_space, (self.num_envs,))
        self._mask = action_mask_in(obs, info)
        return Start(_copied(obs), self._mask, None if restarted is None else ~restarted)

    def step(self, actions: Any, active: Array | None = None) -> Step:
        adapter = self.adapter
        result = raw_obs, rewards, terminated, truncated, info = self._step_env(actions)
        counts, view = adapter.counts(result), adapter.view(result, actions)
        self.reward = adapter.reward
        terminated, truncated = to_host(terminated).astype(bool), to_host(truncated).astype(bool)
        idle = counts.idle
        if adapter.autoreset == "next_step" and not adapter.marks_idle:
            idle = self._done
        game_over = to_host(counts.terminated).astype(bool) | to_host(counts.truncated).astype(bool)
        if counts.restarted is not None:  # The game ended a row ago, which only now shows.
            raise InputError(
                "this env starts a new game at the first death, so it has no whole games; "
                "make it with episodic_life=False, or give Rollbook its name"
            )
        if idle is None:
            idle = np.zeros(self.num_envs, bool)
        self._done = done = (terminated | truncated) & ~idle
        obs, mask = _copied(raw_obs), self._mask_or_last(raw_obs, info)
        next_mask = self._mask_or_last(view.obs, view.info)
        next_obs = obs if view.obs is raw_obs else view.obs
        values = _read_columns(self._columns, view, self.num_envs)
        rewards, score = to_host(rewards).copy(), to_host(counts.score).copy()
        if adapter.autoreset == "disabled" and done.any():
            result = fresh, info = self.env.reset(options={"reset_mask": done.copy()})
            adapter.after_reset(done, result)
            obs = rows_where(done, _copied(fresh), obs)
            mask = rows_where(done, self._mask_or_last(fresh, info), mask)
        self._mask = mask
        flags = terminated, truncated, score, game_over & ~idle, idle
        return Step(obs, next_obs, rewards, *flags, values, mask, next_mask)

    def close(self) -> None:
        if self._owned:
            self.env.close()

    def _mask_or_last(self, obs: Any, info: Any) -> Any:
        """Some envs give no mask at an episode's end."""
        if self._mask is None or (mask := action_mask_in(obs, info)) is None:
            return self._mask
        return rows_where(mask.any(axis=1), mask, self._mask)

    def _reset_env(self, seed: int) -> Any:
        return self.env.reset(seed=seed)

    def _step_env(self, actions: Any) -> Any:
        return self.env.step(actions)


def _read_columns(columns: Mapping[str, Column], view: StepView, count: int) -> dict[str, Array]:
    """Each column's values for one vector step, with None where an env has none."""
    batch = {}
    for name, column in columns.items():
        values, seen = column.read(view)
        values = np.full(count, None) if values is None else to_host(values).copy()
        if values.shape != (count,):
            raise InputError(f"column {name!r} must be one value per env, not shape {values.shape}")
        all_seen = seen is None or seen.all()
        batch[name] = values if all_seen else np.where(seen, values, np.array(None))
    return batch


def _copied(obs: Any) -> Any:
    return tree_map(lambda leaf: to_host(leaf).copy(), obs)
