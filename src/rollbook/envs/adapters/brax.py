"""Brax and MuJoCo Playground."""

import copy
import math
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from rollbook.envs import wrappers as layers
from rollbook.envs.config import EnvConfig, checked_call
from rollbook.envs.functional import SCORE, Dynamics, FunctionalEnvs, Moved
from rollbook.errors import InputError, require, unknown

# What these do, `FunctionalEnvs` does: with fresh resets, and with the final observation kept.
REPLACED = {
    "EpisodeWrapper",
    "VmapWrapper",
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EvalWrapper",
}
BRAX_LIMIT = 1000


def by_name(name: str, config: EnvConfig, num_envs: int) -> FunctionalEnvs:
    family = config.env.partition("/")[0]
    if family == "brax":
        known = require("brax.envs", "brax")._envs
        make, keywords = known.get(name), config.env_kwargs
    else:
        registry = require("mujoco_playground", "playground").registry
        known, make = registry.ALL_ENVS, registry.load
        keywords = {"env_name": name, "config_overrides": dict(config.env_kwargs)}
    if name not in known:
        raise unknown("env", config.env, (f"{family}/{each}" for each in known))
    return from_env(checked_call(make, **keywords), config, num_envs)


def from_env(env: Any, config: EnvConfig, num_envs: int) -> FunctionalEnvs:
    """A bare env and a wrapped one give the same episodes. The user's object is left as it is."""
    env, limits, repeats = _stripped(env)
    names = layers.wrapper_names(env)
    if config.wrappers:
        env, more_limits, more_repeats = _stripped(config.wrap(_Tap(env)))
        limits, repeats = limits + more_limits, repeats + more_repeats
    # A bare env has no limit; it gets the one that its library would wrap it in.
    own = getattr(env, "_config", {})
    limit = config.limit(min(limits, default=None)) or own.get("episode_length", BRAX_LIMIT)
    own_repeat = math.prod(repeats) if repeats else None
    repeat = config.repeat(own_repeat, default=own.get("action_repeat", 1))
    dynamics = BraxDynamics(env)
    dynamics.reward = layers.reward_under(names)
    return FunctionalEnvs(dynamics, num_envs, config.columns, limit, repeat)


def _stripped(env: Any) -> tuple[Any, list[int], list[int]]:
    """The bare env in copies of its other wrappers, and the limits and repeats dropped."""
    *wrappers, env = layers.walk(env)
    limits, repeats = [], []
    for wrapper in reversed(wrappers):
        kinds = layers.class_names(wrapper)
        if any("DomainRandomization" in kind for kind in kinds):
            raise InputError(
                "domain randomisation wrappers are not supported; pass the env without"
            )
        if "EpisodeWrapper" in kinds:
            limits.append(int(wrapper.episode_length))
            repeats.append(int(wrapper.action_repeat))
        if kinds.isdisjoint(REPLACED):
            inner, env = env, copy.copy(wrapper)
            env.env = inner
    return env, limits, repeats


class _Tap:
    """Carries the reward up past the wrappers that Rollbook applies."""

    def __init__(self, env: Any):
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # Not set yet, while being copied.
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, key: jax.Array) -> Any:
        return self._noted(self.env.reset(key))

    def step(self, state: Any, action: Any) -> Any:
        return self._noted(self.env.step(state, action))

    @staticmethod
    def _noted(state: Any) -> Any:
        return state.replace(info={**state.info, SCORE: state.reward})


class BraxDynamics(Dynamics):
    def __init__(self, env: Any):
        self.env = env
        self._reset = jax.jit(env.reset)  # Traced once, for its shapes and for every program.
        obs = jax.eval_shape(self._reset, np.zeros(2, np.uint32)).obs
        boxes = jax.tree.map(lambda leaf: spaces.Box(-np.inf, np.inf, leaf.shape, np.float32), obs)
        self.observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Moved:
        # Envs write into their input's dicts, so they get new ones.
        state = self.env.step(jax.tree.map(lambda leaf: leaf, state), action)
        info = {**state.info, **state.metrics}
        return Moved(state, state.obs, state.reward, state.done, False, info, info.get(SCORE))
