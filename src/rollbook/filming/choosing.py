"""Building an env so that it can be seen, and finding the camera that sees it."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rollbook.envs.ale import AleVector
from rollbook.envs.driver import VectorDriver
from rollbook.envs.envpool import EnvPool
from rollbook.envs.making import is_name
from rollbook.envs.protocol import HostEnvs
from rollbook.envs.recipe import Recipe, takes_any_keyword
from rollbook.envs.references import resolve
from rollbook.envs.serial import SerialEnvs
from rollbook.filming import cameras


@contextmanager
def headless() -> Iterator[None]:
    """Draw without a screen or a sound card, unless the user has said how to."""
    wanted = {"SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        wanted |= {"MUJOCO_GL": "egl", "SDL_VIDEODRIVER": "dummy"}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def drawing(recipe: Recipe) -> Recipe:
    """With `render_mode="rgb_array"`, if whatever makes the env takes it."""
    if "render_mode" in recipe.env_kwargs or _takes_render_mode(recipe.env):
        return replace(recipe, env_kwargs={**recipe.env_kwargs, "render_mode": "rgb_array"})
    return recipe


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
    entry = getattr(gymnasium.registry.get(env), "entry_point", None)
    if not isinstance(entry, str):
        return entry
    # By name, Atari is ale-py's vector env rather than the class that is registered.
    return None if entry.startswith("ale_py.") else load_env_creator(entry)


def own_camera(envs: HostEnvs, recipe: Recipe, count: int) -> cameras.Camera | None:
    """The envs' own way to draw the first `count` of them, if they may have one."""
    if isinstance(envs, SerialEnvs):
        return cameras.Rendered(envs.envs[:count], recipe.action_repeat, sees_last_state=True)
    if not isinstance(envs, VectorDriver):
        from rollbook.filming.compiled import InspectedEnvs

        return envs.camera() if isinstance(envs, InspectedEnvs) else None
    if isinstance(envs.convention, EnvPool):
        return cameras.RenderedByPool(envs, recipe.env)
    if isinstance(envs.convention, AleVector):
        return cameras.AtariTwin(recipe, count) if is_name(recipe.env) else None
    waits = envs.convention.autoreset == "next_step"
    if singles := getattr(envs.env.unwrapped, "envs", None):
        return cameras.Rendered(singles[:count], None, waits)
    if getattr(envs.env, "render_mode", None) == "rgb_array":
        return cameras.RenderedTogether(envs.env, waits)
    return None
