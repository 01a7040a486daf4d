"""The clock that a run's trackers share."""

import threading
import time
import uuid


class Clock:
    """Gives each delivered row the next tick, from 0.

    Whoever holds `lock` sees every tracker on this clock at one and the same tick.
    """

    __slots__ = ("id", "lock", "now", "origin")

    def __init__(self) -> None:
        self.now = 0
        self.origin = time.monotonic()
        self.lock = threading.RLock()
        self.id = uuid.uuid4().hex

    def set(self, now: int, elapsed: float) -> None:
        self.now, self.origin = now, time.monotonic() - elapsed

    def elapsed(self) -> float:
        """Seconds that the clock has run."""
        return time.monotonic() - self.origin
