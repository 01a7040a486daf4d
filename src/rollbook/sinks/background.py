"""Keeping a sink that may stall from ever holding up the run."""

import queue
import threading
import time
from typing import Any

from rollbook.sinks.update import About, Sink, Update

MAX_WAITING_ROWS = 2_000_000
OPEN_SECONDS = 10.0
CLOSE_SECONDS = 30.0


class Background(Sink):
    """Runs a sink in its own thread. A failure or a stall there is raised by the next call here."""

    def __init__(self, sink: Sink):
        self.sink = sink
        self._queue: queue.SimpleQueue[tuple[str, Update] | None] = queue.SimpleQueue()
        self._opened = threading.Event()
        self._error: Exception | None = None
        self._put = self._taken = 0
        self._status: str | None = None

    @property
    def name(self) -> str:
        return type(self.sink).__name__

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
        self._send("write", update)

    def recall(self, update: Update) -> None:
        """Old rows come faster than any sink takes them, so this waits for the last ones."""
        deadline = time.monotonic() + CLOSE_SECONDS
        while self._taken < self._put and not self._error:
            if time.monotonic() > deadline:
                self._error = TimeoutError(f"it made no progress for {CLOSE_SECONDS:g} s")
            time.sleep(0.002)
        self._send("recall", update)

    def set_status(self, status: str) -> None:
        self._status = status

    def _send(self, method: str, update: Update) -> None:
        self._check()
        self._put += _size(update)
        self._queue.put((method, update))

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
        sink: Any = self.sink
        try:
            if hasattr(sink, "open"):
                sink.open(about)
            self._opened.set()
            while (item := self._queue.get()) is not None and not self._error:
                method, update = item
                getattr(sink, method)(update)
                self._taken += _size(update)
            if self._status:
                sink.set_status(self._status)
            sink.close()
        except Exception as error:  # noqa: BLE001 - It is raised again in the run's thread.
            self._error = error
            self._opened.set()


def _size(update: Update) -> int:
    """In rows, with an allowance for the update itself."""
    return 100 + len(update.episodes) + len(update.scalars.step)


def bare(sink: Sink) -> Sink:
    """The sink itself, without its thread."""
    return sink.sink if isinstance(sink, Background) else sink
