"""The layout of a run folder, and writing files into it safely."""

import errno
import json
import os
import shutil
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rollbook.errors import InputError, NoRunError, RunExistsError
from rollbook.runs.lock import WriterLock
from rollbook.runs.manifest import (
    FORMAT_VERSION,
    Manifest,
    is_compacted,
    migrated,
    writers,
)

# A table that a run lacks is empty, so adding one needs no new format.
TABLES = (
    *("episodes", "evaluations", "excluded", "agents", "scalars", "iterations", "texts"),
    *("media", "envs", "superseded"),
)
PathLike = str | os.PathLike[str]
SHARING_SECONDS = 2.0


class RunFolder:
    def __init__(self, path: PathLike):
        self._path = Path(path).expanduser().absolute()
        self._descriptor: int | None = None

    @property
    def path(self) -> Path:
        if self._has_left():
            assert self._descriptor is not None
            with suppress(OSError):
                self._path = _path_of(self._descriptor)
        return self._path

    @property
    def is_deleted(self) -> bool:
        """Whether the folder that is followed is nowhere on its disk."""
        return bool(self._has_left() and self.path and self._has_left())

    def _has_left(self) -> bool:
        try:
            held = self._descriptor
            return held is not None and not os.path.samestat(os.fstat(held), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return True

    def follow(self, path: Path | None = None) -> None:
        """From now on, find the folder wherever it is moved. Windows moves none that is in use."""
        self.stop_following()
        self._path = path or self._path
        if os.name == "posix":
            self._descriptor = os.open(self._path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, self._descriptor)
            self._close.atexit = False  # Runs close at exit too, and need it.

    def stop_following(self) -> None:
        if self._descriptor is not None:
            self._path, self._descriptor = self.path, None
            self._close()

    def __reduce__(self) -> tuple[type["RunFolder"], tuple[Path]]:
        return RunFolder, (self.path,)

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def journals(self) -> Path:
        return self.path / "journal"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def journal(self, attempt: int, rank: int = 0) -> Path:
        return self.journals / f"attempt-{attempt:d}-rank-{rank:d}.log"

    def journals_of(self, manifest: Manifest) -> dict[int, Path]:
        return {rank: self.journal(w["attempt"], rank) for rank, w in writers(manifest).items()}

    def parquet(self, table: str, attempt: int) -> Path:
        """The table's one file, which holds every attempt up to this one."""
        return self.path / table / f"through-attempt-{attempt:d}.parquet"

    def files_of(self, manifest: Manifest) -> list[Path]:
        """The files that hold the run's rows."""
        if is_compacted(manifest):
            return [self.parquet(table, manifest["compacted_attempt"]) for table in TABLES]
        return list(self.journals_of(manifest).values())

    def check_unused(self) -> None:
        if self.manifest.exists():
            raise RunExistsError(f"{self.path} already holds a run; choose another folder")
        if self.path.exists() and not self.path.is_dir():
            raise RunExistsError(f"{self.path} is a file; choose a folder for the run")
        ours = [self.journals, self.tensorboard, self.checkpoints]
        for folder in ours + [self.path / table for table in TABLES]:
            if folder.exists() and (not folder.is_dir() or any(map(_is_used, folder.iterdir()))):
                raise RunExistsError(f"{folder} is already in use; choose another run folder")

    def claim(self) -> WriterLock:
        """Become the one writer of a new run."""
        self.check_unused()
        lock = self.lock()
        try:
            self.check_unused()  # A whole run may have come and gone since the first look.
        except RunExistsError:
            lock.release()
            raise
        return lock

    def lock_file(self, rank: int | None = None) -> Path:
        return self.path / ".lock" if rank is None else self.journals / f"rank-{rank}.lock"

    def lock(self, rank: int | None = None) -> WriterLock:
        """Take the folder's lock, or one rank's."""
        try:
            self.lock_file(rank).parent.mkdir(parents=True, exist_ok=True)
            return WriterLock(lambda: self.lock_file(rank))
        except BlockingIOError:
            role = "" if rank is None else f" as rank {rank}"
            raise RunExistsError(f"another process is writing to {self.path}{role}") from None
        except OSError as error:
            raise InputError(f"cannot write a run to {self.path}: {error.strerror}") from None

    def tidy(self, keep: Collection[Path]) -> None:
        """Remove our journals and tables, whole or half written, except those to keep."""
        patterns = {self.journals: "*attempt-*-rank-*"}
        patterns |= {self.path / table: "*through-attempt-*" for table in TABLES}
        kept = {(file.parent.name, file.stem) for file in keep}
        for folder, pattern in patterns.items():
            # A journal goes before its tail, or a reader would take it for all the rows.
            for file in sorted(folder.glob(pattern), reverse=True):
                if (folder.name, file.name.partition(".")[0]) not in kept:  # With their tails.
                    with suppress(PermissionError):  # On Windows, while a reader has it open.
                        file.unlink()
            with suppress(OSError):  # It holds something, or is not there.
                folder.rmdir()

    def discard(self) -> None:
        """Remove a closed run that holds nothing. Other people's files stay."""
        self.tidy(keep=())
        for folder in (self.tensorboard, self.checkpoints):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.manifest, self.lock_file()):
            file.unlink(missing_ok=True)
        if not any(self.path.iterdir()):
            self.path.rmdir()

    def write_manifest(self, manifest: Manifest) -> None:
        with replacing(self.manifest) as file:
            file.write(json.dumps(manifest, indent=2, allow_nan=False).encode() + b"\n")

    def read_manifest(self, *, raw: bool = False) -> Manifest:
        """In the present format's shape. Only `raw` shows the secrets that format 1 stored."""
        try:
            manifest = json.loads(self.manifest.read_bytes())
            if (version := int(manifest["format"])) <= FORMAT_VERSION:
                return migrated(manifest, mask=not raw)
        except (FileNotFoundError, NotADirectoryError):
            inside = sorted(self.path.glob("*/run.json"))
            hint = f"; did you mean {inside[0].parent}?" if inside else ""
            raise NoRunError(f"{self.path} holds no run (it has no run.json){hint}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{self.manifest} is not a Rollbook manifest: {error}") from None
        raise InputError(
            f"{self.path} has format version {version}, and this Rollbook reads up to "
            f"{FORMAT_VERSION}; upgrade Rollbook"
        )


def _path_of(descriptor: int) -> Path:
    """Where an open folder is now, found by climbing to the root as `getcwd` does."""
    names: list[str] = []
    with ExitStack() as stack:
        while True:
            parent = os.open("..", os.O_RDONLY, dir_fd=descriptor)
            stack.callback(os.close, parent)
            own = os.fstat(descriptor)
            if os.path.samestat(own, os.fstat(parent)):
                return Path("/", *reversed(names))
            names.append(_name_in(parent, own))
            descriptor = parent


def _name_in(parent: int, wanted: os.stat_result) -> str:
    for name in os.listdir(parent):
        with suppress(OSError):
            if os.path.samestat(os.lstat(name, dir_fd=parent), wanted):
                return name
    raise FileNotFoundError


def _is_used(file: Path) -> bool:
    """A writer that was killed before it wrote `run.json` leaves a lock and an empty journal."""
    if file.match("journal/attempt-0-rank-*.log"):
        return file.stat().st_size > 0
    if file.parent.name in ("media", "envs"):  # Scripts may have folders of these names.
        return file.suffix == ".parquet"
    return not file.match("journal/rank-*.lock*")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash leaves either the old one or the whole new one."""
    path.parent.mkdir(exist_ok=True)
    # Parquet readers pass over names that start with a dot.
    temporary = path.with_name(f".{path.stem}.tmp")
    try:
        temporary.unlink(missing_ok=True)  # In a folder that was received, it may be a link.
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def _replace(new: Path, old: Path) -> None:
    """Windows replaces no file that a reader has open, but does let it be overwritten."""
    deadline = time.monotonic() + SHARING_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.02)
    shutil.copyfile(new, old)


def sync_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some disks sync only files.
                raise
        finally:
            os.close(descriptor)
