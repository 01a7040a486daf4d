"""Keeping a sink that may stall from ever holding up the run."""

import queue
import threading
from typing import Any

from rollbook.sinks.update import About, Sink, Update

MAX_WAITING_ROWS = 2_000_000
OPEN_SECONDS = 10.0
CLOSE_SECONDS = 30.0


class Background(Sink):
    """Runs a sink in its own thread. A failure or a stall there is raised by the next call here."""

    def __init__(self, sink: Sink):
        self._sink = sink
        self._queue: queue.SimpleQueue[Update | None] = queue.SimpleQueue()
        self._opened = threading.Event()
        self._error: Exception | None = None
        self._put = self._taken = 0

    @property
    def name(self) -> str:
        return type(self._sink).__name__

    def open(self, about: About) -> None:
        self._thread = threading.Thread(
            target=self._serve, args=[about], daemon=True, name="rollbook-sink"
        )
        self._thread.start()
        # So that the run's exit handler is registered after any of the sink's, and runs before it.
        self._opened.wait(OPEN_SECONDS)
        self._check()

    def write(self, update: Update) -> None:
        if self._put - self._taken > MAX_WAITING_ROWS:
            self._error = TimeoutError(f"it fell over {MAX_WAITING_ROWS:,} rows behind")
        self._check()
        self._put += _size(update)
        self._queue.put(update)

    def close(self) -> None:
        """Waits for as long as the sink makes progress."""
        self._queue.put(None)
        taken = None
        while self._thread.is_alive() and taken != self._taken:
            taken = self._taken
            self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._error = TimeoutError(f"it made no progress for {CLOSE_SECONDS:g} s")
        self._check()

    def _check(self) -> None:
        if self._error:
            raise self._error

    def _serve(self, about: About) -> None:
        sink: Any = self._sink
        try:
            if hasattr(sink, "open"):
                sink.open(about)
            self._opened.set()
            while (update := self._queue.get()) is not None and not self._error:
                sink.write(update)
                self._taken += _size(update)
            sink.close()
        except Exception as error:  # noqa: BLE001 - It is raised again in the run's thread.
            self._error = error
            self._opened.set()


def _size(update: Update) -> int:
    """In rows, with an allowance for the update itself."""
    return 100 + len(update.episodes) + len(update.scalars.step)
