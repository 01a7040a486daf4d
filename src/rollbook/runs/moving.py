"""Finding the files that a run names, after its project's folder has been moved or copied."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PLACE = "run_dir"  # The config key that says where the run was when those names were stored.
NAMING = "algorithm", "env", "eval_env", "network", "wrappers", "teacher", "init_from"


def config_as_moved(config: Mapping[str, Any], run: Path, *, loading: bool) -> dict[str, Any]:
    """With each file at its old place relative to the run, where there is one.

    For `loading`, a file that is still where it was is kept, and any other is named in a warning.
    """

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        old = Path(re.sub(r"(?<=\.py):.*", "", value) if isinstance(value, str) else "")
        if not old.is_absolute() or (loading and old.exists()):
            return value
        new = Path(os.path.normpath(run.absolute() / os.path.relpath(old, config[PLACE])))
        if not new.exists():
            return value
        if loading:
            warnings.warn(f"{old} is gone; using {new}", stacklevel=1)
        return value.replace(str(old), str(new), 1)

    names = config.keys() & NAMING if isinstance(config.get(PLACE), str) else ()
    return {**config, **{key: moved(config[key]) for key in names}}
