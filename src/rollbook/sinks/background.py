"""Keeping a sink that may stall from ever holding up the run."""

import queue
import threading
import time

from rollbook.sinks.update import About, Sink, Update

MAX_WAITING_ROWS = 2_000_000
BYTES_PER_ROW = 500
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
        progress = None
        while self._thread.is_alive() and progress != self._progress():
            progress = self._progress()
            self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive() and not self._error:
            self._error = TimeoutError(f"it made no progress for {CLOSE_SECONDS:g} s")
        self._check()

    def _progress(self) -> tuple[int, object]:
        return self._taken, getattr(self.sink, "progress", None)

    def _check(self) -> None:
        if self._error:
            raise self._error

    def _serve(self, about: About) -> None:
        opened = not hasattr(self.sink, "open") or self._try("open", about)
        self._opened.set()
        if not opened:
            return
        while (item := self._queue.get()) is not None:
            if not self._error:
                self._try(*item)
                self._taken += _size(item[1])
        # Even one that has failed is closed, so that a tracker does not show the run as running.
        if self._status:
            self._try("set_status", self._status)
        self._try("close")

    def _try(self, method: str, *arguments: object) -> bool:
        try:
            getattr(self.sink, method)(*arguments)
        except BaseException as error:  # noqa: BLE001 - It is raised again in the run's thread.
            plain = error if isinstance(error, Exception) else RuntimeError(repr(error))
            self._error = self._error or plain
            return False
        return True


def _size(update: Update) -> int:
    """In rows, with an allowance for the update itself."""
    media = sum(len(row.data) for row in update.media) // BYTES_PER_ROW
    return 100 + len(update.episodes) + len(update.scalars.step) + media


def bare(sink: Sink) -> Sink:
    """The sink itself, without its thread."""
    return sink.sink if isinstance(sink, Background) else sink
