"""Letting Ctrl-C and SIGTERM stop training between iterations, where it can be resumed exactly."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class StopRequest:
    """Notes the first signal, and obeys a second Ctrl-C at once."""

    def __init__(self) -> None:
        self.signal: int | None = None

    def listening(self) -> AbstractContextManager[None]:
        return _handling(DEFAULTS, self._note)

    def obey(self, advice: str = "") -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt(advice)
        if self.signal is not None:
            sys.exit(128 + self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Schedulers often send SIGTERM twice, to the process and to its group.
        again, self.signal = self.signal == number == signal.SIGINT, number
        if again:
            self.obey()


def exit_on_sigterm() -> AbstractContextManager[None]:
    """Let SIGTERM unwind the program, as Ctrl-C does."""
    return _handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number))


@contextmanager
def _handling(signals: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    """Only where the program has no handler of its own, and only in the main thread."""
    in_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in signals if in_main and signal.getsignal(each) is DEFAULTS[each]]
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, DEFAULTS[number])
