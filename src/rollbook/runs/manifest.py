"""What `run.json` says about a run, its attempts and its writers, in every format version."""

import argparse
import dataclasses
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.masking import masked

Manifest = dict[str, Any]  # JSON. docs/format.md lists its keys.

FORMAT_VERSION = 2
FORMAT_1_TABLES = "episodes", "evaluations", "excluded", "agents", "scalars", "iterations", "texts"
ENV_STEPS = "env steps"
STATUSES = "finished", "interrupted", "crashed", "failed"  # Of a closed run, from best to worst.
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


def new_manifest(run_id: str, config: object, code: Manifest | None = None) -> Manifest:
    """`code` is what `describe_code` gave, if the code is known."""
    # Together, so that a secret which is named in one is masked in the other.
    given: Manifest = masked({"config": plain_config(config), "command": sys.argv})
    opening = {"started": time.time(), **given, "versions": package_versions()}
    return {
        "format": FORMAT_VERSION,
        "id": run_id,
        "status": "running",
        "axis": ENV_STEPS,
        **opening,
        "seeds": seeds_in(given["config"]),
        "writer": {"host": platform.node(), "pid": os.getpid()},
        "attempt": 0,
        # `positions` gets the position that each rank went on from.
        "attempts": [{**opening, "code": code, "positions": {}}],
        "compacted_attempt": None,
    }


def plain_config(config: object) -> Manifest:
    from rollbook.runs.identity import stored_value

    if isinstance(config, argparse.Namespace):
        config = vars(config)
    is_dataclass = dataclasses.is_dataclass(config) and not isinstance(config, type)
    if not (is_dataclass or isinstance(config, Mapping | None)):
        raise InputError(f"config must be a mapping or a dataclass, not a {type(config).__name__}")
    stored: Manifest = jsonable(config or {}, stored_value)
    return stored


def seeds_in(config: Manifest) -> Manifest:
    return {key: value for key, value in config.items() if "seed" in key.lower()}


def migrated(manifest: Manifest, *, mask: bool = True) -> Manifest:
    """Format 1 listed attempts only once reopened, named no code, and masked no secrets."""
    if manifest["format"] == 1:
        first = {key: manifest.get(key) for key in ("started", "command", "versions", "config")}
        manifest = manifest | {
            "format": FORMAT_VERSION,
            "axis": "episodes" if manifest.pop("counts_episodes", False) else ENV_STEPS,
            "stored_format": 1,
            "compacted_attempt": manifest.pop("folded_attempt"),
            "tables": list(FORMAT_1_TABLES),
            "attempts": manifest.get("attempts") or [first | {"positions": {}}],
        }
        manifest["attempts"] = [{"config": {}, "code": None} | a for a in manifest["attempts"]]
        return masked(manifest) if mask else manifest
    return manifest


def writers(manifest: Manifest) -> dict[int, Manifest]:
    """The `attempt`, `writer` and `status` of each rank that has joined, and its last `state`."""
    found = manifest.get("ranks", {0: manifest})
    return {int(rank): found[rank] for rank in sorted(found, key=int)}


def world_size_of(manifest: Manifest) -> int:
    return int(manifest.get("world_size", 1))


def is_compacted(manifest: Manifest) -> bool:
    """Whether the rows lie in Parquet files, and not in journals."""
    return manifest["compacted_attempt"] is not None


def is_writing(entry: Manifest, journal: Path) -> bool:
    """Whether a rank's process shows signs of life."""
    writer = entry["writer"]
    if entry["status"] != "running" or time.time() - journal.stat().st_mtime > SILENT_SECONDS:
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


def jsonable(value: Any, describe: Callable[[object], object] = str) -> Any:
    """Plain JSON data for any config value. What JSON cannot hold is described."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item, describe) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item, describe) for item in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value) if isinstance(value, float | os.PathLike) else describe(value)
