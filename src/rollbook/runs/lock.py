"""The lock that gives a run one writer at a time, and that a killed job never leaves behind."""

import errno
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

LEASE_SECONDS = 15.0
BEAT_SECONDS = 1.0
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP


class WriterLock:
    """The kernel's lock on a file. Raises BlockingIOError if somebody else has it.

    Where the disk has no locks, as Lustre and NFS may not, it is a lease: a file that its holder
    keeps rewriting, and that the next writer takes over once it has stood still for a while.
    `path` is a function because the folder may be moved while the lock is held.
    """

    def __init__(self, path: Callable[[], Path]):
        self._path = path
        self._released = threading.Event()
        self._heartbeat: threading.Thread | None = None
        self._descriptor = _locked(path())
        if self._descriptor is None:
            self._descriptor = _leased(self._lease)
            self._heartbeat = threading.Thread(target=self._beat, name="rollbook", daemon=True)
            self._heartbeat.start()
        _held.add(self)

    @property
    def is_held(self) -> bool:
        """A lease is lost by a process that stood still while another came for the run."""
        if self._descriptor is None or self._heartbeat is None:
            return self._descriptor is not None
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._lease.stat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        self._released.set()
        if self._heartbeat:
            self._heartbeat.join()
        leased = self._heartbeat and self.is_held
        self._let_go()
        if leased:
            self._lease.unlink(missing_ok=True)

    @property
    def _lease(self) -> Path:
        return self._path().with_name(f"{self._path().name}.lease")

    def _let_go(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _beat(self) -> None:
        for number in count():
            assert self._descriptor is not None
            with suppress(OSError):  # The journal's own writes report a full disk.
                os.lseek(self._descriptor, 0, os.SEEK_SET)
                os.write(self._descriptor, b"%d" % number)
                os.fsync(self._descriptor)
            if self._released.wait(BEAT_SECONDS):
                return


def _locked(path: Path) -> int | None:
    """The locked file's descriptor, or None if it cannot be locked here."""
    if sys.platform == "win32":
        return None
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if error.errno in _NO_LOCKS:
            return None
        raise
    return descriptor


def _leased(path: Path) -> int:
    while True:
        with suppress(FileExistsError):
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(FileNotFoundError):  # Its holder has just left.
            # The content is watched, as the clocks of two machines need not agree.
            beat, deadline = path.read_bytes(), time.monotonic() + LEASE_SECONDS
            while time.monotonic() < deadline:
                time.sleep(BEAT_SECONDS / 10)
                if path.read_bytes() != beat:
                    raise BlockingIOError
            path.unlink()


_held: weakref.WeakSet[WriterLock] = weakref.WeakSet()


def _after_fork() -> None:
    """An env's worker may outlive a killed job, and would keep its lock."""
    for lock in _held:
        lock._let_go()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
