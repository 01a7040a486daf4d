"""Building an env so that it can be seen, and finding the camera that sees it."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rollbook.envs.adapters.ale import AleVector
from rollbook.envs.adapters.envpool import EnvPool
from rollbook.envs.config import EnvConfig, takes_any_keyword
from rollbook.envs.make import is_name
from rollbook.envs.protocol import HostEnvs
from rollbook.envs.serial import SerialEnvs
from rollbook.envs.vector_envs import VectorEnvs
from rollbook.filming import cameras
from rollbook.references import resolve


@contextmanager
def headless() -> Iterator[None]:
    """Draw without a screen or a sound card, unless the user has said how to."""
    before = dict(os.environ)
    wanted = {"SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        wanted |= {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "offscreen"}
    changed = {name: value for name, value in wanted.items() if name not in before}
    # Neither driver opens a window, but highway-env takes "dummy" as an order to draw nothing.
    if before.get("SDL_VIDEODRIVER") == "dummy":
        changed["SDL_VIDEODRIVER"] = "offscreen"
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in changed if name in before})


def drawing(env_config: EnvConfig) -> EnvConfig:
    """With `render_mode="rgb_array"`, if whatever makes the env takes it."""
    if "render_mode" in env_config.env_kwargs or _takes_render_mode(env_config.env):
        return replace(env_config, env_kwargs={**env_config.env_kwargs, "render_mode": "rgb_array"})
    return env_config


def _takes_render_mode(env: Any) -> bool:
    if is_name(env) and env.startswith("envpool/"):
        return True
    try:
        maker = _maker(env)
        signature = inspect.signature(maker)
    except (ImportError, TypeError, ValueError, gymnasium.error.Error):
        return False  # A ready env, or one whose making will say what is wrong.
    metadata = getattr(getattr(maker, "func", maker), "metadata", None)
    modes = metadata.get("render_modes") if isinstance(metadata, dict) else None
    named = "render_mode" in signature.parameters
    if not modes:
        return named
    return "rgb_array" in modes and (named or takes_any_keyword(signature))


def _maker(env: Any) -> Any:
    if not is_name(env):
        return resolve(env) if isinstance(env, str) else env
    module, _, env_id = env.rpartition(":")
    if module:  # Importing it registers the id.
        importlib.import_module(module)
    entry = getattr(gymnasium.registry.get(env_id), "entry_point", None)
    if not isinstance(entry, str):
        return entry
    # By name, Atari is ale-py's vector env rather than the class that is registered.
    return None if entry.startswith("ale_py.") else load_env_creator(entry)


def own_camera(envs: HostEnvs, env_config: EnvConfig, count: int) -> cameras.Camera | None:
    """The envs' own way to draw the first `count` of them, if they may have one."""
    if isinstance(envs, SerialEnvs):
        return cameras.Rendered(envs.envs[:count], env_config.action_repeat, sees_last_state=True)
    if not isinstance(envs, VectorEnvs):
        from rollbook.filming.compiled import InspectedEnvs

        return envs.camera() if isinstance(envs, InspectedEnvs) else None
    if isinstance(envs.adapter, EnvPool):
        return cameras.RenderedByPool(envs, env_config.env)
    if isinstance(envs.adapter, AleVector):
        return cameras.AtariTwin(env_config, count) if is_name(env_config.env) else None
    waits = envs.adapter.autoreset == "next_step"
    if singles := getattr(envs.env.unwrapped, "envs", None):
        return cameras.Rendered(singles[:count], None, waits)
    if getattr(envs.env, "render_mode", None) == "rgb_array":
        return cameras.RenderedTogether(envs.env, waits)
    return None
