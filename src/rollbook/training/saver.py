"""When a run's checkpoints are taken, and which are kept."""

import shutil
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rollbook.errors import InputError, RollbookError
from rollbook.networks.policy import Policy
from rollbook.runs.folder import RunFolder, replacing
from rollbook.training import checkpoints, snapshots
from rollbook.training.checkpoints import RESUMABLE

SECONDS = 60
MAX_SHARE = 0.02  # Of a run's time. A large replay buffer is saved less often.


def crossed(every: int, since: int, now: int) -> bool:
    return every > 0 and now // every > since // every


class Saver:
    def __init__(self, folder: RunFolder, every: int | None, step: int, resumed_from: str | None):
        # Only a `latest` that is known to serve may replace the one before it.
        self._latest_serves = resumed_from == "latest"
        self._folder, self._every, self._step = folder, every, step
        self._next_time = time.monotonic() + SECONDS
        self._saved: dict[str, Any] | None = None

    def due(self, step: int) -> bool:
        if self._every is None:
            return time.monotonic() >= self._next_time
        return crossed(self._every, self._step, step)

    def save(
        self,
        policy: Policy,
        state: Any,
        about: dict[str, Any],
        snapshot: Callable[[], tuple[dict[str, Any], Any]] | None,
        *,
        must: bool,
    ) -> None:
        """Write `latest`. Unless it `must`, a full disk costs this checkpoint and not the run."""
        if about == self._saved:
            return
        began, folder = time.monotonic(), self._folder
        name = snapshot and f"step-{about['step']}-{uuid.uuid4().hex[:8]}.npz"
        try:
            if snapshot:
                snapshots.write(folder.checkpoints / str(name), *snapshot())
            if self._latest_serves:
                self._keep_previous()
            checkpoints.save(folder, "latest", policy, state, about | {"snapshot": name})
            self._saved, self._latest_serves = about, bool(snapshot)
        except OSError as error:
            self._cannot_write(error, must)
        finally:
            self._drop_unused_snapshots()
        self._step, now = about["step"], time.monotonic()
        self._next_time = now + max(SECONDS, (now - began) / MAX_SHARE)

    def save_best(self, policy: Policy, state: Any, about: dict[str, Any]) -> bool:
        try:
            checkpoints.save(self._folder, "best", policy, state, about)
        except OSError as error:
            self._cannot_write(error, must=False)
            return False
        return True

    def _keep_previous(self) -> None:
        latest, previous = (checkpoints.path_of(self._folder, name) for name in RESUMABLE)
        with suppress(FileNotFoundError), latest.open("rb") as old, replacing(previous) as file:
            shutil.copyfileobj(old, file)

    def _drop_unused_snapshots(self) -> None:
        paths = (checkpoints.path_of(self._folder, name) for name in RESUMABLE)
        try:
            used = {checkpoints.about(path).get("snapshot") for path in paths if path.exists()}
        except (InputError, OSError):  # Perhaps only for the moment.
            return
        for pattern in ("step-*.npz", ".step-*.tmp"):
            for path in self._folder.checkpoints.glob(pattern):
                if path.name not in used:
                    path.unlink()

    def _cannot_write(self, error: OSError, must: bool) -> None:
        fault = f"cannot write a checkpoint to {self._folder.checkpoints} ({error.strerror})"
        if must:
            raise RollbookError(f"{fault}; make room, then resume the run") from None
        warnings.warn(f"{fault}; the earlier ones are kept", stacklevel=1)
