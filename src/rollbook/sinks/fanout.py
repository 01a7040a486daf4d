"""Several sinks as one."""

import warnings
from collections.abc import Iterable
from typing import Any

from rollbook.sinks.background import bare
from rollbook.sinks.update import About, Sink, Update


class Fanout(Sink):
    """A sink that fails is turned off with a warning: no view of the run may stop the run."""

    def __init__(self, sinks: Iterable[Sink] = ()):
        self._sinks = list(sinks)

    @property
    def recalling(self) -> list[Sink]:
        """The sinks that take a reopened run's earlier rows."""
        return [each for each in self._sinks if hasattr(bare(each), "recall")]

    def open(self, about: About) -> None:
        self._call(self._sinks, "open", about)

    def recall(self, update: Update) -> None:
        self._call(self.recalling, "recall", update)

    def write(self, update: Update) -> None:
        self._call(self._sinks, "write", update)

    def close(self, status: str = "finished") -> None:
        asking = [each for each in self._sinks if hasattr(bare(each), "set_status")]
        self._call(asking, "set_status", status)
        self._call(self._sinks, "close")

    def _call(self, sinks: list[Sink], method: str, *arguments: Any) -> None:
        for sink in list(sinks):
            try:
                getattr(sink, method)(*arguments)
            except Exception as error:  # noqa: BLE001
                self._sinks.remove(sink)
                name = getattr(sink, "name", type(sink).__name__)
                warnings.warn(
                    f"{name} failed and is turned off ({error!r}); "
                    "the run folder still gets every row",
                    stacklevel=1,
                )
