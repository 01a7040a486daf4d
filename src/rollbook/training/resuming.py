"""Finding where a stored run left off."""

import warnings
from collections.abc import Callable, Mapping
from itertools import product, starmap
from typing import Any, NamedTuple, TypeVar

from rollbook.errors import InputError, NoRunError, RunExistsError
from rollbook.references import without_folders
from rollbook.runs.folder import RunFolder
from rollbook.runs.manifest import attempts, jsonable
from rollbook.runs.moving import PLACE, config_as_moved
from rollbook.settings import PER_ATTEMPT
from rollbook.training import checkpoints, snapshots

FREE = {*PER_ATTEMPT, PLACE, "out", "resume", "env_kwargs"}  # `env_literals` stands for the last.
Outcome = TypeVar("Outcome")


class UnusableError(InputError):
    """The run's rows no longer reach as far as a checkpoint."""


class Stored(NamedTuple):
    """A run that Rollbook trained, as it stood when it was looked at."""

    folder: RunFolder
    manifest: dict[str, Any]
    latest: int | None  # When that checkpoint was written.

    @classmethod
    def of(cls, folder: RunFolder) -> "Stored":
        manifest, latest = folder.read_manifest(), checkpoints.path_of(folder, "latest")
        if "env_literals" not in manifest["config"]:
            raise RunExistsError(f"{folder.path} holds a run that Rollbook did not train")
        return cls(folder, manifest, latest.stat().st_mtime_ns if latest.exists() else None)

    @property
    def steps(self) -> int:
        return int(self.manifest["config"]["steps"])

    @property
    def first_steps(self) -> int:
        """Before any extension."""
        return int(attempts(self.manifest)[0].get("config", {}).get("steps", self.steps))

    @property
    def finished(self) -> bool:
        return bool(self.manifest["status"] == "finished")

    def check_unchanged(self) -> None:
        if Stored.of(self.folder)[1:] != self[1:]:
            raise RunExistsError(f"another process is writing to {self.folder.path}")

    def check_same_run(self, *readings: Mapping[str, Any]) -> None:
        """One of these configs must be the stored one. A project's folder may have moved."""
        stored = self.manifest["config"]
        configs = stored, config_as_moved(stored, self.folder.path, loading=False)

        def differences(config: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
            asked = jsonable(asked) | {"num_envs": asked["num_envs"] or config["num_envs"]}
            pairs = ((name, config.get(name), asked.get(name)) for name in {**config, **asked})
            return [
                f"{name}={theirs!r}, not {ours!r}"
                for name, theirs, ours in pairs
                if name not in FREE and _placeless(theirs) != _placeless(ours)
            ]

        if found := min(starmap(differences, product(configs, readings)), key=len):
            raise InputError(
                f"{self.folder.path} holds another run: it has {found[0]}; `rollbook resume` goes "
                "on with its own settings"
            )


def _placeless(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_placeless, value))
    return without_folders(value) if isinstance(value, str) else value


class Resumption(NamedTuple):
    name: str
    checkpoint: checkpoints.Checkpoint
    snapshot: snapshots.Snapshot
    faults: list[InputError]  # Of a newer checkpoint.

    def warn_of_faults(self) -> None:
        for fault in self.faults:
            step = self.checkpoint.about["step"]
            warnings.warn(f"{fault}; resuming from the one before, at step {step:,}", stacklevel=1)


def from_last_good(stored: Stored, attempt: Callable[[Resumption | None], Outcome]) -> Outcome:
    """Go on from the newest checkpoint that serves, or from None if the run never reached one."""
    folder, faults = stored.folder, list[InputError]()
    for name in checkpoints.RESUMABLE:
        try:
            checkpoint = checkpoints.load(folder.path, name)
            if "snapshot" not in checkpoint.about:
                raise InputError(f"{checkpoint.path} has weights alone; use it as init_from")
            if checkpoint.about["snapshot"] is None:  # Saved by an error, in mid-iteration.
                continue
            snapshot = snapshots.read(folder.checkpoints / checkpoint.about["snapshot"])
        except NoRunError as error:
            faults += [error] * stored.finished  # They were deleted, so starting again is no help.
            continue
        except InputError as error:
            faults.append(error)
            continue
        try:
            return attempt(Resumption(name, checkpoint, snapshot, faults))
        except UnusableError as error:
            faults.append(error)
    if faults:
        raise InputError(f"cannot resume {folder.path}: {faults[0]}")
    return attempt(None)
