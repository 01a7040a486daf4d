"""Observation normalisers that live in a user's wrappers."""

import copy
from collections.abc import Sequence
from typing import Any

from rollbook.envs.wrappers import walk_with_sub_envs
from rollbook.errors import InputError


def normalisers_in(env: Any) -> list[Any]:
    """The wrappers that keep running statistics, those of sub-envs in this process included."""
    return [each for each in walk_with_sub_envs(env) if "obs_rms" in getattr(each, "__dict__", {})]


def frozen_like(env: Any, trained: Any) -> Any:
    """A new env, given a frozen copy of the statistics that this wrapper has gathered."""
    for wrapper in normalisers_in(env):
        copied = wrapper.obs_rms = copy.deepcopy(trained.obs_rms)
        for moments in copied.values() if isinstance(copied, dict) else [copied]:
            moments.update = lambda _: None
    return env


def refuse_normalisers(envs: Sequence[Any]) -> None:
    if found := [each for env in envs for each in normalisers_in(env)]:
        raise InputError(
            f"{type(found[0]).__name__} keeps statistics that evaluations and saved policies would "
            "lack; remove it, and normalise_obs will do its job"
        )
