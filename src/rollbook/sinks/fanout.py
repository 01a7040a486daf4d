"""Several sinks as one."""

import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress

from rollbook.masking import masked_text
from rollbook.sinks.background import bare
from rollbook.sinks.update import About, Sink, Update


class Fanout(Sink):
    """A sink that fails is turned off with a warning: no view of the run may stop the run."""

    def __init__(self, sinks: Iterable[Sink] = ()):
        self._sinks = list(sinks)
        self._failed: list[Sink] = []
        self._title = "the run"

    @property
    def recalling(self) -> list[Sink]:
        """The sinks that take a reopened run's earlier rows."""
        return _having("recall", self._sinks)

    def open(self, about: About) -> None:
        self._title = about.title
        self._call(self._sinks, "open", about)

    def recall(self, update: Update) -> None:
        self._call(self.recalling, "recall", update)

    def write(self, update: Update) -> None:
        self._call(self._sinks, "write", update)

    def close(self, status: str = "finished") -> None:
        failed, self._failed = self._failed, []
        self._call(_having("set_status", self._sinks), "set_status", status)
        self._call(self._sinks, "close")
        for sink in failed:
            with suppress(Exception):  # It has had its warning.
                if hasattr(bare(sink), "set_status"):
                    sink.set_status(status)  # type: ignore[attr-defined]
                sink.close()

    def _call(self, sinks: list[Sink], method: str, *arguments: object) -> None:
        for sink in list(sinks):
            try:
                getattr(sink, method)(*arguments)
            except Exception as error:  # noqa: BLE001
                self._sinks.remove(sink)
                self._failed.append(sink)
                self._warn(sink, error)

    def _warn(self, sink: Sink, error: Exception) -> None:
        # Python shows a text only once, so it names the run. A tracker's URI may hold a password.
        message = (
            f"{type(bare(sink)).__name__} failed and is turned off ({masked_text(repr(error))}); "
            f"the folder of {self._title} still gets every row"
        )
        try:
            warnings.warn(message, stacklevel=1)
        except UserWarning:  # Warnings are errors, and this one would stop the writing thread.
            print(message, file=sys.stderr)


def _having(method: str, sinks: list[Sink]) -> list[Sink]:
    return [each for each in sinks if hasattr(bare(each), method)]
