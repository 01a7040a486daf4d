"""The layout of a run folder, its manifest and its writer's lock."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import BaseFileLock, FileLock, Timeout

from rollbook.errors import InputError, NoRunError, RunExistsError

FORMAT_VERSION = 1
TABLES = ("episodes", "evaluations", "excluded", "agents", "scalars", "iterations", "texts")
PathLike = str | os.PathLike[str]


class RunFolder:
    def __init__(self, path: PathLike):
        self.path = Path(path).expanduser().absolute()
        self.manifest = self.path / "run.json"
        self.journals = self.path / "journal"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"

    def journal(self, attempt: int, rank: int = 0) -> Path:
        return self.journals / f"attempt-{attempt}-rank-{rank}.log"

    def parquet(self, table: str, attempt: int) -> Path:
        """The table's one file, which holds every attempt up to this one."""
        return self.path / table / f"through-attempt-{attempt}.parquet"

    def check_unused(self) -> None:
        if self.manifest.exists():
            raise RunExistsError(f"{self.path} already holds a run; choose another folder")
        if self.path.exists() and not self.path.is_dir():
            raise RunExistsError(f"{self.path} is a file; choose a folder for the run")
        ours = [self.journals, self.tensorboard, self.checkpoints]
        for folder in ours + [self.path / table for table in TABLES]:
            if folder.exists() and (not folder.is_dir() or any(map(_is_used, folder.iterdir()))):
                raise RunExistsError(f"{folder} is already in use; choose another run folder")

    def claim(self) -> BaseFileLock:
        """Become the one writer of a new run. The kernel frees the lock if the process dies."""
        self.check_unused()
        lock = self.lock()
        try:
            self.check_unused()  # A whole run may have come and gone since the first look.
        except RunExistsError:
            lock.release()
            raise
        return lock

    def lock(self, rank: int | None = None, seconds: float = 0) -> BaseFileLock:
        """Take the folder's lock, or one rank's."""
        path = self.path / ".lock" if rank is None else self.journals / f"rank-{rank}.lock"
        lock = FileLock(path, timeout=seconds, thread_local=False)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            role = "" if rank is None else f" as rank {rank}"
            raise RunExistsError(f"another process is writing to {self.path}{role}") from None
        except OSError as error:
            raise InputError(f"cannot write a run to {self.path}: {error.strerror}") from None
        return lock

    def tidy(self, keep: Collection[Path]) -> None:
        """Remove our journals and tables, whole or half written, except those to keep."""
        patterns = {self.journals: "*attempt-*-rank-*"}
        patterns |= {self.path / table: "*through-attempt-*" for table in TABLES}
        for folder, pattern in patterns.items():
            for file in set(folder.glob(pattern)).difference(keep):
                file.unlink()
            with suppress(OSError):  # It holds something, or is not there.
                folder.rmdir()

    def discard(self) -> None:
        """Remove a closed run that holds nothing. Other people's files stay."""
        for folder in (self.tensorboard, self.checkpoints, *(self.path / name for name in TABLES)):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.manifest, self.path / ".lock"):
            file.unlink(missing_ok=True)
        if not any(self.path.iterdir()):
            self.path.rmdir()

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        with replacing(self.manifest) as file:
            file.write(json.dumps(manifest, indent=2, allow_nan=False).encode() + b"\n")

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self.manifest.read_bytes())
            version = int(manifest["format"])
        except (FileNotFoundError, NotADirectoryError):
            inside = sorted(self.path.glob("*/run.json"))
            hint = f"; did you mean {inside[0].parent}?" if inside else ""
            raise NoRunError(f"{self.path} holds no run (it has no run.json){hint}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest} is not a Rollbook manifest: {error}") from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this Rollbook reads up to "
                f"{FORMAT_VERSION}; upgrade Rollbook"
            )
        return manifest


def _is_used(file: Path) -> bool:
    """A writer that was killed before it wrote `run.json` leaves a lock and an empty journal."""
    if file.match("journal/attempt-0-rank-*.log"):
        return file.stat().st_size > 0
    return not file.match("journal/rank-*.lock")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash leaves either the old one or the whole new one."""
    path.parent.mkdir(exist_ok=True)
    # Parquet readers pass over names that start with a dot.
    temporary = path.with_name(f".{path.stem}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
