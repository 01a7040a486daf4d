"""Telling env libraries apart, without importing any that the program has not."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import gymnasium

from rollbook.envs.adapters.ale import AleVector
from rollbook.envs.adapters.envpool import EnvPool
from rollbook.envs.adapters.gymnasium import GymVector, known_autoreset, normalised_mode
from rollbook.envs.adapters.maniskill import ManiSkill, is_unbatched
from rollbook.envs.adapters.playground_torch import PlaygroundTorch
from rollbook.envs.adapters.pools import Pool, PoolEnvs
from rollbook.envs.adapters.pufferlib import Puffer, is_puffer
from rollbook.envs.adapters.simulator_envs import SimulatorEnvs, SimulatorVecEnvs
from rollbook.envs.adapters.simulators import Simulator, SimulatorVecEnv
from rollbook.envs.protocol import HostEnvs
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.envs.vector_envs import VectorEnvs
from rollbook.envs.vector_wrappers import WrappedVector
from rollbook.envs.wrappers import (
    comes_from,
    is_from_gym,
    is_instance,
    is_neutral,
    walk,
    wrappers_above,
)
from rollbook.episodes.columns import Column
from rollbook.episodes.tracker import AUTORESET_MODES
from rollbook.errors import InputError, unknown

COMPILED = {"gymnax": "gymnax", "brax": "brax", "mujoco_playground": "brax"}  # Library: adapter.
SIMULATORS = PlaygroundTorch, Simulator, ManiSkill


def compiled_adapter(env: Any) -> str | None:
    """The module of ours that compiles this env, or the (env, params) of `gymnax.make`."""
    env = env[0] if isinstance(env, tuple) and env else env
    # Brax's and gymnax's own Gymnasium wrappers are host envs like any other.
    hosted = gymnasium.Env | gymnasium.vector.VectorEnv
    *_, base = layers = list(walk(env))
    if any(isinstance(layer, hosted) or _simulator_kind(layer) for layer in layers):
        return None
    while "_env" in getattr(base, "__dict__", {}):  # As gymnax's wrappers name theirs.
        base = base._env
    found = (name for library, name in COMPILED.items() if comes_from(base, library))
    return next((f"rollbook.envs.adapters.{name}" for name in found), None)


def vector_core(env: Any) -> Any:
    """The innermost layer that steps a batch of envs, or None if this is a single env."""
    layers = list(walk(env))
    core = next(filter(_is_vector, reversed(layers)), None)
    if is_unbatched(env, core):
        return None
    # An env of its own that keeps a batch inside is a single env all the same.
    outer = next(
        layer for layer in layers if layer is layers[-1] or not is_from_gym(layer, "Wrapper")
    )
    return None if is_from_gym(outer, "Env") and not _is_vector(outer) else core


def _simulator_kind(layer: object) -> type[Simulator] | None:
    return next((kind for kind in SIMULATORS if kind.recognises(layer)), None)


def _is_vector(layer: Any) -> bool:
    if _simulator_kind(layer) or comes_from(layer, "envpool") or is_from_gym(layer, "VectorEnv"):
        return True
    if is_instance(layer, "stable_baselines3", "VecEnv") or is_puffer(layer):
        return True
    own = getattr(layer, "__dict__", {})
    batched = isinstance(
        own.get("num_envs", getattr(type(layer), "num_envs", None)), Integral | property
    )
    return batched and (hasattr(layer, "single_action_space") or not is_from_gym(layer, "Env"))


def vector_adapter(env: Any, autoreset: object = None) -> VectorEnvAdapter | None:
    """How to read this env, or None if it is not a vector env. Close it when done."""
    if (core := vector_core(env)) is None:
        return None
    mode = normalised_mode(autoreset)
    if autoreset is not None and mode is None:
        raise unknown("autoreset mode", autoreset, AUTORESET_MODES)
    adapter: VectorEnvAdapter
    layers = list(walk(env))
    if kind := _simulator_kind(core):
        on_host = [layer for layer in layers if is_instance(layer, "stable_baselines3", "VecEnv")]
        adapter = SimulatorVecEnv(env, kind(on_host[-1], core)) if on_host else kind(env, core)
    elif is_puffer(core):
        adapter = Puffer(env, core, mode)
    elif comes_from(core, "envpool"):
        adapter = EnvPool(env, core)
    elif comes_from(core, "ale_py"):
        adapter = AleVector(env, core)
    else:
        adapter = GymVector(env, core, known_autoreset(core) or mode)
    if mode not in (None, adapter.autoreset):
        adapter.close()
        raise InputError(
            f"autoreset={mode!r} cannot take effect: {type(core).__name__} is known to have "
            f"the mode {adapter.autoreset!r}"
        )
    wrappers = wrappers_above(env, adapter.core)
    if adapter.sees_through_wrappers or all(map(is_neutral, wrappers)):
        return adapter
    return WrappedVector(adapter, wrappers)


def as_envs(adapter: VectorEnvAdapter, columns: Mapping[str, Column], *, owned: bool) -> HostEnvs:
    """The vector env in the step protocol, for Rollbook to play."""
    if isinstance(adapter, Simulator):
        return SimulatorEnvs(adapter, columns, owned=owned)
    if isinstance(inner := getattr(adapter, "inner", adapter), SimulatorVecEnv):
        return SimulatorVecEnvs(adapter, inner.simulator, columns, owned=owned)
    if isinstance(adapter, Pool):
        return PoolEnvs(adapter, columns, owned=owned)
    return VectorEnvs(adapter, columns, owned=owned)
