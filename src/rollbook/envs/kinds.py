"""Telling env libraries apart, without importing any that the program has not."""

from typing import Any

import gymnasium

from rollbook.envs.conventions import Convention
from rollbook.envs.gym_vector import GymVector
from rollbook.envs.layers import walk


def comes_from(env: Any, *packages: str) -> bool:
    """Whether the env's class, or one of its bases, is defined in one of these packages."""
    return any(kind.__module__.partition(".")[0] in packages for kind in env.__class__.__mro__)


def vector_convention(env: Any) -> Convention | None:
    """How to read this env, or None if it is not a vector env."""
    *_, base = walk(env)
    if isinstance(base, gymnasium.vector.VectorEnv):
        return GymVector(env)
    return None
