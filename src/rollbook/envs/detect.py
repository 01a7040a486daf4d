"""Telling env libraries apart, without importing any that the program has not."""

from typing import Any

import gymnasium

from rollbook.envs.adapters.ale import AleVector
from rollbook.envs.adapters.envpool import EnvPool
from rollbook.envs.adapters.gymnasium import GymVector
from rollbook.envs.adapters.sb3 import VecEnv
from rollbook.envs.adapters.simulators import COUNTER, Simulator
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.envs.wrappers import comes_from, is_gymnasium, walk
from rollbook.episodes.devices import is_torch

COMPILED = {"gymnax": "gymnax", "brax": "brax", "mujoco_playground": "brax"}  # Library: adapter.


def compiled_adapter(env: Any) -> str | None:
    """The module of ours that compiles this env, or the (env, params) of `gymnax.make`."""
    env = env[0] if isinstance(env, tuple) and env else env
    *_, base = walk(env)
    while "_env" in getattr(base, "__dict__", {}):  # As gymnax's wrappers name theirs.
        base = base._env
    found = (name for library, name in COMPILED.items() if comes_from(base, library))
    # Brax's and gymnax's own Gymnasium wrappers are host envs like any other.
    hosted = isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
    return None if hosted else next((f"rollbook.envs.adapters.{name}" for name in found), None)


def vector_adapter(env: Any) -> VectorEnvAdapter | None:
    """How to read this env, or None if it is not a vector env."""
    if VecEnv.accepts(env):
        return VecEnv(env)
    for layer in reversed(list(walk(env))):
        if is_torch(getattr(layer, "__dict__", {}).get(COUNTER)):
            return Simulator(env, layer)
        if comes_from(layer, "envpool"):
            return EnvPool(env, layer)
        if is_gymnasium(layer, "VectorEnv") and not is_gymnasium(layer, "VectorWrapper"):
            return AleVector(env, layer) if comes_from(layer, "ale_py") else GymVector(env)
    return None
