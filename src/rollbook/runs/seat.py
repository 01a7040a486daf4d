"""A writer's hold on a run folder: taking it, for a new run or a next attempt, and leaving it.

A lone writer holds the folder's lock throughout. A rank holds its own, and the folder's only while
it opens or closes, so ranks never wait for each other to arrive.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from rollbook.errors import InputError, RunExistsError
from rollbook.runs.carrying import carry
from rollbook.runs.fold import fold
from rollbook.runs.folder import RunFolder
from rollbook.runs.history import history
from rollbook.runs.journal import JournalWriter
from rollbook.runs.manifest import (
    attempts,
    files_of,
    is_folded,
    is_writing,
    journals,
    new_attempt,
    new_manifest,
    package_versions,
    seats,
    world_size_of,
)
from rollbook.runs.past import Past
from rollbook.runs.saved import Resume, Saved

Manifest = dict[str, Any]


class Seat:
    def __init__(
        self,
        folder: RunFolder,
        config: Any,
        resume: Resume,
        rank: int,
        world_size: int,
        tensorboard: bool,
    ):
        numbers = isinstance(rank, Integral) and isinstance(world_size, Integral)
        if not (numbers and 0 <= rank < world_size):
            raise InputError(
                f"rank must be a whole number from 0 and below world_size, not rank={rank!r} "
                f"with world_size={world_size!r}"
            )
        self.folder, self.rank, self.world_size = folder, int(rank), int(world_size)
        self.past = Past()
        self._saved, self._resumes = Saved.parse(resume), bool(resume)
        self._fresh, self._has_config = new_manifest(uuid.uuid4().hex, config), config is not None
        self._tensorboard = bool(tensorboard)
        self._lock: BaseFileLock | None = None
        self._existing()  # Most refusals come before anything is touched.
        with self._alone(self._existing), ExitStack() as on_failure:
            self._lock = folder.lock(self.rank if self.world_size > 1 else None)
            on_failure.callback(self._leave)
            try:
                self._enter(self._existing())
            except OSError as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(f"cannot write a run to {folder.path}: {error.strerror}") from None
            on_failure.pop_all()

    def close(self, status: str, before_folding: Callable[[Manifest], None]) -> None:
        """The last writer to close folds the journals."""
        with self._alone():
            self.journal.close()
            manifest = self.folder.read_manifest() if self.world_size > 1 else self.manifest
            seats(manifest)[self.rank]["status"] = status
            for entry in (manifest, attempts(manifest)[self.attempt]):
                entry["versions"] = package_versions()
            statuses = [seat["status"] for seat in seats(manifest).values()]
            if self.world_size > 1 and (len(statuses) < self.world_size or "running" in statuses):
                self.folder.write_manifest(manifest)
            else:
                before_folding(manifest)
                worst = max(statuses, key=lambda each: (each == "failed", each != "finished"))
                fold(self.folder, manifest | {"status": worst})
            self._leave()

    def release(self) -> None:
        self.journal.close()
        if self._lock:
            self._lock.release()

    def _leave(self) -> None:
        assert self._lock
        self._lock.release()
        if self.world_size > 1:  # Safe, as a rank's lock is only ever taken under the folder's.
            Path(self._lock.lock_file).unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.journals.rmdir()

    @contextmanager
    def _alone(self, check: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Wait for other ranks to finish opening or closing. `check` may give up on that."""
        with ExitStack() as stack:
            while self.world_size > 1:
                with suppress(RunExistsError):
                    stack.callback(self.folder.lock(seconds=1).release)
                    break
                check()
            yield

    def _existing(self) -> Manifest | None:
        """The run that this writer is to join or reopen, or None for a new one."""
        folder, saved = self.folder, self._saved
        if not (saved and saved.run):
            try:
                folder.check_unused()
                return None
            except RunExistsError as error:
                if not folder.manifest.exists():
                    raise
                if not self._resumes and self.world_size == 1:
                    raise RunExistsError(f"{error}{_advice()}") from None
        manifest = folder.read_manifest()
        if not self._resumes and (self.rank in seats(manifest) or not self._is_joinable(manifest)):
            raise RunExistsError(f"{folder.path} already holds a run; choose another folder")
        if (ranks := world_size_of(manifest)) != self.world_size:
            raise InputError(f"{folder.path} has world_size={ranks}, not {self.world_size}")
        if saved:
            saved.check(manifest, self.rank, folder.path)
        return manifest

    def _is_joinable(self, manifest: Manifest) -> bool:
        """Whether the newest attempt waits for this rank, rather than having died without it."""
        found, attempt = seats(manifest), manifest["attempt"]
        if found.get(self.rank, {}).get("attempt") == attempt or "ranks" not in manifest:
            return False
        with suppress(FileNotFoundError):  # It has changed meanwhile, so it is alive.
            return any(
                seat["status"] != "running" or is_writing(seat, self.folder.journal(attempt, rank))
                for rank, seat in found.items()
                if seat["attempt"] == attempt
            )
        return True

    def _enter(self, old: Manifest | None) -> None:
        """The journal comes first: once the manifest names it, the run opens."""
        folder, fresh = self.folder, self._fresh
        manifest = fresh if old is None else self._next_manifest(old)
        self.attempt: int = manifest["attempt"]
        seat = {"attempt": self.attempt, "writer": fresh["writer"], "status": "running"}
        if self.world_size > 1:
            ranks = {str(self.rank): seat | {"tensorboard": self._tensorboard}}
            manifest |= {"world_size": self.world_size, "ranks": manifest.get("ranks", {}) | ranks}
        self.manifest = manifest | seat
        paths = journals(folder, self.manifest)
        try:
            if old and self.rank in seats(old):
                self._carry(old, paths)
            self.journal = JournalWriter(paths[self.rank])
            folder.write_manifest(self.manifest)
        finally:
            # Whichever manifest stands, the files that it does not name are left over.
            if old:
                folder.tidy(keep=files_of(folder, folder.read_manifest()))

    def _next_manifest(self, old: Manifest) -> Manifest:
        manifest = {key: value for key, value in old.items() if key != "state"}
        joins = self._is_joinable(old)
        if self._has_config and not (joins and self.rank):  # Rank 0's stands, whoever comes first.
            manifest |= {key: self._fresh[key] for key in ("config", "seeds")}
        if not joins:
            manifest["attempts"] = [*attempts(old), new_attempt(self._fresh)]
            manifest["attempt"] += 1
        return manifest | {"folded_attempt": None}

    def _carry(self, old: Manifest, paths: dict[int, Path]) -> None:
        self.past = carry(history(self.folder, old, self.rank), self._saved, paths[self.rank])
        attempts(self.manifest)[-1]["positions"][str(self.rank)] = self.past.position
        if is_folded(old):  # The tables go, so the other ranks' rows need journals too.
            for rank in paths.keys() - {self.rank}:
                carry(history(self.folder, old, rank), None, paths[rank])


def _advice() -> str:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        return ", or pass rank and world_size to share one among processes"
    return ", or resume it"
