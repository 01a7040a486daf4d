"""Simulators that step thousands of envs in torch tensors, in Isaac Lab's or rsl_rl's manner.

They reset within the step, reuse their buffers, and count steps in `episode_length_buf`. Nothing
here waits for the device during a step.
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.envs.hooks import Hooks
from rollbook.envs.infos import VectorStep
from rollbook.envs.protocol import HostEnvs, Start, Step
from rollbook.envs.vector import Counts, Restart, VectorEnvAdapter
from rollbook.episodes.columns import Column, StepView
from rollbook.episodes.devices import is_torch, to_host
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.trees import tree_map

COUNTER = "episode_length_buf"


def is_simulator(layer: object) -> bool:
    return is_torch(getattr(layer, "__dict__", {}).get(COUNTER))


class Simulator(VectorEnvAdapter):
    autoreset = "same_step"
    on_device = sees_through_wrappers = True

    def __init__(self, env: Any, core: Any):
        super().__init__(env, core)
        self.base = core
        self.num_envs = core.num_envs
        self._ages: Any = None
        self._hooks = Hooks()
        self._hooks.add(core, "step", self._core_steps)

    @property
    def reward(self) -> Reward:
        return "seen"

    def _core_steps(self, step: Any, /, *args: Any, **options: Any) -> Any:
        counter = getattr(self.core, COUNTER)
        self._ages = counter * 0 if self._ages is None else self._ages
        self._partial = counter != self._ages
        return step(*args, **options)

    def unpack(self, result: Any) -> VectorStep:
        return VectorStep(*_five_values(result)) if is_torch(result[1]) else super().unpack(result)

    def counts(self, step: VectorStep) -> Counts:
        done = (
            self._ages.new_tensor(step.terminated | step.truncated)
            if not is_torch(step.terminated)
            else step.terminated | step.truncated
        )
        self._ages = (self._ages + 1) * (done == 0)
        return Counts(step.rewards, step.terminated, step.truncated, partial=self._partial)

    def close(self) -> None:
        self._hooks.close()

    def view(self, step: VectorStep, actions: Any) -> StepView:
        obs, rewards, terminated, truncated, extras = step
        if "final_obs" in extras:
            obs = _ending_with(terminated.bool() | truncated.bool(), extras["final_obs"], obs)
        return StepView(obs, actions, rewards, terminated, truncated, extras)

    def reset_mask(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Array | None:
        ids = keywords.get("env_ids")
        return None if ids is None else np.isin(np.arange(self.num_envs), to_host(ids))

    def after_reset(self, mask: Array | None, result: Any) -> Restart:
        mask = np.ones(self.num_envs, bool) if mask is None else mask
        if self._ages is not None:
            self._ages = self._ages * self._ages.new_tensor(~mask)
        return Restart(mask)

    def mid_episode(self) -> Array:
        self._ages = None
        return np.zeros(self.num_envs, bool)

    def time_limit(self) -> int | None:
        limit = getattr(self.base, "max_episode_length", None)
        return None if limit is None else int(to_host(limit).max())


def _five_values(result: Any) -> Any:
    if len(result) == 5:
        return result
    obs, rewards, dones, extras = result
    dones, timed_out = dones.bool(), extras.get("time_outs")
    if timed_out is None:
        return obs, rewards, dones, dones & False, extras
    return obs, rewards, dones & ~timed_out.bool(), dones & timed_out.bool(), extras


class SimulatorEnvs(HostEnvs):
    """Policies are given the simulator's tensors, on its device."""

    on_device = True

    def __init__(self, adapter: Simulator, columns: Mapping[str, Column], *, owned: bool):
        self._torch = sys.modules["torch"]
        self._adapter, self._columns, self._owned = adapter, columns, owned
        self.env, base = adapter.env, adapter.base
        self.originals = [self.env]
        self.num_envs, self.reward = adapter.num_envs, adapter.reward
        self._device = getattr(base, COUNTER).device
        # Buffers that a trainer made in inference mode can only be written in it.
        tensors = [value for value in vars(base).values() if is_torch(value)]
        self._inference = any(tensor.is_inference() for tensor in tensors)
        if hasattr(self.env, "get_observations"):
            self.observation_space = _space_of(self.env.get_observations())
            self.action_space = spaces.Box(-np.inf, np.inf, (self.env.num_actions,), np.float32)
        else:
            self.observation_space = base.single_observation_space
            self.action_space = base.single_action_space
        if isinstance(groups := self.observation_space, spaces.Dict) and "policy" in groups.spaces:
            # The other groups are privileged: a policy must not learn to rely on them.
            self.observation_space = spaces.Dict(policy=groups["policy"])

    def reset(self, seed: int, *, seed_each_episode: bool = False) -> Start:
        with self._torch.inference_mode(self._inference):
            if hasattr(self.env, "reset"):
                # Isaac Lab's seed also reseeds torch's global stream, which a trainer may be using.
                seeded = self._owned and "seed" in inspect.signature(self.env.reset).parameters
                result = self.env.reset(seed=seed) if seeded else self.env.reset()
            has_getter = hasattr(self.env, "get_observations")
            obs = self.env.get_observations() if has_getter else result[0]
        self._obs = _cloned(obs)
        starts = self._torch.ones(self.num_envs, dtype=self._torch.bool, device=self._device)
        self._adapter.after_reset(None, None)
        return Start(self._obs, starts=starts)

    def step(self, actions: Any, active: Array | None = None) -> Step:
        actions = self._torch.as_tensor(actions, device=self._device)
        with self._torch.inference_mode(self._inference):
            result = self.env.step(actions)
        step = self._adapter.unpack(result)
        view, partial = self._adapter.view(step, actions), self._adapter.counts(step).partial
        done = view.terminated.bool() | view.truncated.bool()
        # With no final observation, the last one seen stands in for it, as in rsl_rl.
        next_obs = view.obs if "final_obs" in view.info else _ending_with(done, self._obs, view.obs)
        self._obs = _cloned(result[0])
        values = {name: self._read(name, column, view) for name, column in self._columns.items()}
        flags = view.terminated.bool().clone(), view.truncated.bool().clone()
        return Step(
            self._obs, next_obs, view.rewards.clone(), *flags, columns=values, partial=partial
        )

    def close(self) -> None:
        self._adapter.close()
        if self._owned and hasattr(self.env, "close"):
            self.env.close()

    def _read(self, name: str, column: Column, view: StepView) -> Any:
        values, _ = column.read(view)
        if not is_torch(values) or values.shape != (self.num_envs,):
            raise InputError(
                f"column {name!r} must be a tensor with one value per env at each step"
            )
        return values.clone()


def _ending_with(done: Any, final: Any, obs: Any) -> Any:
    def rows(end: Any, now: Any) -> Any:
        return end.where(done.view(-1, *[1] * (now.ndim - 1)), now)

    return tree_map(rows, final, obs)


def _cloned(obs: Any) -> Any:
    """A TensorDict stays one, as rsl_rl's policies need."""
    return obs.clone() if hasattr(obs, "clone") else tree_map(lambda leaf: leaf.clone(), obs)


def _space_of(obs: Any) -> gymnasium.Space[Any]:
    boxes = tree_map(lambda leaf: spaces.Box(-np.inf, np.inf, leaf.shape[1:], np.float32), obs)
    return spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
