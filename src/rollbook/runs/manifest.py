"""What `run.json` says about a run when it starts."""

import argparse
import dataclasses
import math
import os
import platform
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

from rollbook.errors import InputError
from rollbook.runs.folder import FORMAT_VERSION

# Module name: distribution name. Only the ones that the program has imported are recorded.
PACKAGES = {
    "ale_py": "ale-py",
    "mujoco_playground": "playground",
    "stable_baselines3": "stable-baselines3",
    "sbx": "sbx-rl",
    **{
        name: name
        for name in (
            *("rollbook", "numpy", "pyarrow", "gymnasium", "jax", "optax", "torch", "gymnax"),
            *("brax", "mujoco", "envpool", "pettingzoo", "skrl", "ray", "torchrl"),
        )
    },
}


def new_manifest(run_id: str, config: Any) -> dict[str, Any]:
    if isinstance(config, argparse.Namespace):
        config = vars(config)
    config = jsonable({} if config is None else config)
    if not isinstance(config, dict):
        raise InputError(f"config must be a mapping or a dataclass, not {config!r}")
    return {
        "format": FORMAT_VERSION,
        "id": run_id,
        "status": "running",
        "started": time.time(),
        "config": config,
        "seeds": {key: value for key, value in config.items() if "seed" in key.lower()},
        "command": sys.argv,
        "versions": package_versions(),
        "writer": {"host": platform.node(), "pid": os.getpid()},
        "attempt": 0,
        "folded_attempt": None,
    }


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for module, name in PACKAGES.items():
        if module in sys.modules:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
    return versions


def jsonable(value: Any) -> Any:
    """Plain JSON data for any config value. What JSON cannot hold is kept as text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
