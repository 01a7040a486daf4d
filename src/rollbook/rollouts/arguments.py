"""Checks shared by `collect` and `evaluate`."""

from typing import Any

import numpy as np

from rollbook.envs.config import EnvConfig
from rollbook.episodes.columns import ColumnSpecs, parse_columns
from rollbook.errors import InputError, unknown
from rollbook.settings import ENV_SETTINGS

MAX_COUNT = 10**9


def check_counts(seed: Any, **counts: Any) -> None:
    for name, value in {**counts, "seed": seed}.items():
        low, high = (0, 2**63 - 1) if name == "seed" else (1, MAX_COUNT)
        if value is not None and not (isinstance(value, int | np.integer) and low <= value <= high):
            raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")


def env_config_for(env: Any, columns: ColumnSpecs | None, options: dict[str, Any]) -> EnvConfig:
    for name in options.keys() - set(ENV_SETTINGS):
        raise unknown("option", name, (*ENV_SETTINGS, "episodes", "steps", "num_envs", "seed"))
    check_counts(0, **{name: options.get(name) for name in ("max_episode_steps", "action_repeat")})
    given = {name: value for name, value in options.items() if value is not None}
    return EnvConfig(env, columns=parse_columns(columns), **given)
