"""A writer's hold on a run folder: taking it, for a new run or a next attempt, and leaving it.

A lone writer holds the folder's lock throughout. A rank holds its own, and the folder's only while
it opens or closes, so ranks never wait for each other to arrive.
"""

import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from numbers import Integral
from pathlib import Path

from rollbook.errors import InputError, RollbookError, RunExistsError
from rollbook.runs.compact import compact, stored_chunks
from rollbook.runs.folder import PathLike, RunFolder
from rollbook.runs.identity import describe_code
from rollbook.runs.journal import JournalWriter
from rollbook.runs.lock import WriterLock
from rollbook.runs.manifest import (
    STATUSES,
    Manifest,
    is_compacted,
    is_writing,
    new_manifest,
    package_versions,
    seeds_in,
    world_size_of,
    writers,
)
from rollbook.runs.resume import Resume, ResumeState, SavedState, copy_rows


class RunAttempt:
    def __init__(
        self,
        folder: RunFolder,
        config: object,
        code: Sequence[object] | None,
        path: PathLike,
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
        self.resumed = ResumeState()
        self._saved, self._resumes = SavedState.parse(resume), bool(resume)
        self._fresh, self._has_config = new_manifest(uuid.uuid4().hex, config), config is not None
        opening = self._fresh["attempts"][0]
        opening |= {"code": describe_code(code, opening["config"]), "path": os.fspath(path)}
        self.earlier_status: str | None = None  # Of the rows that a reopening keeps whole.
        self._tensorboard = bool(tensorboard)
        self._lock: WriterLock | None = None
        self._existing()  # Most refusals come before anything is touched.
        with self._alone(self._existing), ExitStack() as on_failure:
            self._lock = folder.lock(self.rank if self.world_size > 1 else None)
            on_failure.callback(self._leave)
            on_failure.callback(folder.stop_following)
            try:
                folder.follow()
                self._enter(self._existing())
            except OSError as error:
                if isinstance(error, InputError):
                    raise
                raise InputError(f"cannot write a run to {folder.path}: {error.strerror}") from None
            on_failure.pop_all()

    def close(self, status: str, before_compacting: Callable[[Manifest], None]) -> None:
        """The last writer to close compacts the journals."""
        with self._alone():
            self.keep_folder()
            self.journal.close()
            manifest = self.folder.read_manifest() if self.world_size > 1 else self.manifest
            writers(manifest)[self.rank]["status"] = status
            for entry in (manifest, manifest["attempts"][self.attempt]):
                entry["versions"] = package_versions()
            statuses = [entry["status"] for entry in writers(manifest).values()]
            if self.world_size > 1 and (len(statuses) < self.world_size or "running" in statuses):
                self.folder.write_manifest(manifest)
            else:
                before_compacting(manifest)
                worst = max(statuses, key=STATUSES.index)
                compact(self.folder, manifest | {"status": worst})
            self._leave()

    def release(self) -> None:
        self.journal.close()
        if self._lock:
            self._lock.release()
        self.folder.stop_following()

    def add_config(self, added: Manifest, step: int) -> Manifest:
        """Returns the whole config. `step` is 0 unless the attempt has rows under the old one."""
        with self._alone():
            if self.world_size > 1:
                self.manifest = self.folder.read_manifest()
            manifest = self.manifest
            own = manifest["config"].keys() - manifest.get("trainer_keys", ())
            added = {key: value for key, value in added.items() if key not in own}
            config: Manifest = manifest["config"] | added
            if not self.rank:
                # As in a second call of `learn`.
                if step and any(config[key] != old for key, old in manifest["config"].items()):
                    earlier = {"config": manifest["config"], "until": step}
                    manifest["attempts"][-1].setdefault("earlier_configs", []).append(earlier)
                manifest["trainer_keys"] = [key for key in config if key not in own]
                _set_config(manifest, config)
                self.folder.write_manifest(manifest)
            return config

    def keep_folder(self) -> bool:
        """Before a write. Returns whether the run had to be written anew, as its folder is gone."""
        assert self._lock
        folder, path = self.folder, self.folder.path
        if not folder.is_deleted:
            if not self._lock.is_held:
                raise RollbookError(f"another process has taken over {path}")
            return False
        cause = f"{path} was deleted, or moved to another disk, while the run was open"
        if self.world_size > 1:
            raise RollbookError(cause)
        # The name may be another run's by now.
        path = path.with_name(f"{path.name}-{self.manifest['id'][:8]}") if path.exists() else path
        path.mkdir(parents=True, exist_ok=True)
        self._lock.release()
        folder.follow(path)
        self._lock = folder.lock()
        self.journal.write_again()
        folder.write_manifest(self.manifest)
        warnings.warn(f"{cause}; all its rows are in {path}, where it goes on", stacklevel=1)
        return True

    def _leave(self) -> None:
        assert self._lock
        self._lock.release()
        if self.world_size > 1:  # Safe, as a rank's lock is only ever taken under the folder's.
            self.folder.lock_file(self.rank).unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.journals.rmdir()

    @contextmanager
    def _alone(self, check: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Wait for other ranks to finish opening or closing. `check` may give up on that."""
        with ExitStack() as stack:
            while self.world_size > 1:
                with suppress(RunExistsError):
                    stack.callback(self.folder.lock().release)
                    break
                check()
                time.sleep(0.02)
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
        if not self._resumes and (
            self.rank in writers(manifest) or not self._is_joinable(manifest)
        ):
            raise RunExistsError(f"{folder.path} already holds a run; choose another folder")
        if (ranks := world_size_of(manifest)) != self.world_size:
            raise InputError(f"{folder.path} has world_size={ranks}, not {self.world_size}")
        if saved:
            saved.check(manifest, self.rank, folder.path)
        return manifest

    def _is_joinable(self, manifest: Manifest) -> bool:
        """Whether the newest attempt waits for this rank, rather than having died without it."""
        found, attempt = writers(manifest), manifest["attempt"]
        if found.get(self.rank, {}).get("attempt") == attempt or "ranks" not in manifest:
            return False
        with suppress(FileNotFoundError):  # It has changed meanwhile, so it is alive.
            return any(
                entry["status"] != "running"
                or is_writing(entry, self.folder.journal(attempt, rank))
                for rank, entry in found.items()
                if entry["attempt"] == attempt
            )
        return True

    def _enter(self, old: Manifest | None) -> None:
        """The journal comes first: once the manifest names it, the run opens."""
        folder, fresh = self.folder, self._fresh
        manifest = fresh if old is None else self._next_manifest(old)
        self.attempt: int = manifest["attempt"]
        entry = {"attempt": self.attempt, "writer": fresh["writer"], "status": "running"}
        if self.world_size > 1:
            ranks = {str(self.rank): entry | {"tensorboard": self._tensorboard}}
            manifest |= {"world_size": self.world_size, "ranks": manifest.get("ranks", {}) | ranks}
        self.manifest = manifest | entry
        paths = folder.journals_of(self.manifest)
        try:
            if old and self.rank in writers(old):
                self.earlier_status = None if self._saved else _ended(writers(old)[self.rank])
                self._copy_rows(old, paths)
            self.journal = JournalWriter(partial(folder.journal, self.attempt, self.rank))
            folder.write_manifest(self.manifest)
        finally:
            # Whichever manifest stands, the files that it does not name are left over.
            if old:
                folder.tidy(keep=folder.files_of(folder.read_manifest()))

    def _next_manifest(self, old: Manifest) -> Manifest:
        manifest = {
            key: value for key, value in old.items() if key not in ("state", "stored_format")
        }
        joins = self._is_joinable(old)
        if not joins:
            *earlier, last = old["attempts"]
            last = last | {"status": _ended(old)}
            manifest["attempts"] = [*earlier, last, self._fresh["attempts"][0]]
            manifest["attempt"] += 1
        config = old["config"]
        if self._has_config and not (joins and self.rank):  # Rank 0's stands, whoever comes first.
            given = self._fresh["config"]
            kept = [key for key in old.get("trainer_keys", ()) if key not in given]
            config, manifest["trainer_keys"] = given | {key: config[key] for key in kept}, kept
        _set_config(manifest, config)
        return manifest | {"compacted_attempt": None}

    def _copy_rows(self, old: Manifest, paths: dict[int, Path]) -> None:
        self.resumed = copy_rows(
            stored_chunks(self.folder, old, self.rank), self._saved, paths[self.rank]
        )
        self.manifest["attempts"][-1]["positions"][str(self.rank)] = self.resumed.position
        if is_compacted(old):  # The tables go, so the other ranks' rows need journals too.
            for rank in paths.keys() - {self.rank}:
                copy_rows(stored_chunks(self.folder, old, rank), None, paths[rank])


def _set_config(manifest: Manifest, config: Manifest) -> None:
    manifest |= {"config": config, "seeds": seeds_in(config)}
    manifest["attempts"][-1]["config"] = config


def _ended(entry: Manifest) -> str:
    return "crashed" if entry["status"] == "running" else str(entry["status"])


def _advice() -> str:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        return ", or pass rank and world_size to share one among processes"
    return ", or resume it"
