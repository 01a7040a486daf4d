"""What `run.json` says about a run, its attempts and its writers."""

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
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.runs.folder import FORMAT_VERSION, TABLES, RunFolder

SILENT_SECONDS = 60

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


def seats(manifest: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """The `attempt`, `writer` and `status` of each rank that has joined, and its last `state`."""
    found = manifest.get("ranks", {0: manifest})
    return {int(rank): found[rank] for rank in sorted(found, key=int)}


def world_size_of(manifest: dict[str, Any]) -> int:
    return int(manifest.get("world_size", 1))


def is_folded(manifest: dict[str, Any]) -> bool:
    return manifest["folded_attempt"] is not None


def journals(folder: RunFolder, manifest: dict[str, Any]) -> dict[int, Path]:
    return {rank: folder.journal(seat["attempt"], rank) for rank, seat in seats(manifest).items()}


def files_of(folder: RunFolder, manifest: dict[str, Any]) -> list[Path]:
    """The files that hold the run's rows."""
    if is_folded(manifest):
        return [folder.parquet(table, manifest["folded_attempt"]) for table in TABLES]
    return list(journals(folder, manifest).values())


def attempts(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """The list is written at the first reopening."""
    found: list[dict[str, Any]] = manifest.get("attempts") or [new_attempt(manifest)]
    return found


def new_attempt(manifest: dict[str, Any]) -> dict[str, Any]:
    """`positions` gets the position that each rank went on from."""
    kept = {key: manifest.get(key) for key in ("started", "command", "versions", "config")}
    return kept | {"positions": {}}


def is_writing(seat: dict[str, Any], journal: Path) -> bool:
    """Whether an open seat's process shows signs of life."""
    writer = seat["writer"]
    if seat["status"] != "running" or time.time() - journal.stat().st_mtime > SILENT_SECONDS:
        return False
    if os.name == "posix" and writer["host"] == platform.node():
        try:
            os.kill(writer["pid"], 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True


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
