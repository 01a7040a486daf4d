"""Letting Ctrl-C and SIGTERM stop training between iterations, where it can be resumed exactly."""

import signal
import sys
import threading
from types import FrameType
from typing import Any

DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class StopRequest:
    """Notes the first signal, and obeys a second Ctrl-C at once. A program's own handlers stay."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._taken: list[signal.Signals] = []

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._taken = [n for n, default in DEFAULTS.items() if signal.getsignal(n) is default]
        for number in self._taken:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        for number in self._taken:
            signal.signal(number, DEFAULTS[number])

    def obey(self) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal is not None:
            sys.exit(128 + self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Schedulers often send SIGTERM twice, to the process and to its group.
        again, self.signal = self.signal == number == signal.SIGINT, number
        if again:
            self.obey()
