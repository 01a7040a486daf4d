"""Finding where a stored run left off."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from rollbook.errors import InputError, NoRunError
from rollbook.runs.folder import RunFolder
from rollbook.runs.manifest import jsonable
from rollbook.settings import PER_ATTEMPT
from rollbook.training import checkpoints, snapshots

FREE = {*PER_ATTEMPT, "out", "resume", "env_kwargs"}  # `env_literals` stands for the last.


class Resumption(NamedTuple):
    checkpoint: checkpoints.Checkpoint
    snapshot: snapshots.Snapshot


def check_same_run(folder: RunFolder, stored: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    for name, value in jsonable(asked).items():
        if name not in FREE and value != stored.get(name, value):
            raise InputError(
                f"{folder.path} holds another run: it has {name}={stored[name]!r}, not {value!r}"
            )


def last_good(folder: RunFolder) -> Resumption | None:
    """The newest checkpoint that training can go on from. None if the run never reached one."""
    damage: list[InputError] = []
    for name in ("latest", "previous"):
        try:
            checkpoint = checkpoints.load(folder.path, name)
            if "snapshot" not in checkpoint.about:
                raise InputError(f"{checkpoint.path} has weights alone; use it as init_from")
            if checkpoint.about["snapshot"] is None:  # Saved by an error, in mid-iteration.
                continue
            snapshot = snapshots.read(folder.checkpoints / checkpoint.about["snapshot"])
        except NoRunError:
            continue
        except InputError as error:
            damage.append(error)
            continue
        for fault in damage:
            step = checkpoint.about["step"]
            warnings.warn(f"{fault}; resuming from the one before, at step {step:,}", stacklevel=1)
        return Resumption(checkpoint, snapshot)
    if damage:
        raise InputError(f"cannot resume {folder.path}: {'; '.join(map(str, damage))}")
    return None
