"""Holding Ctrl-C back while the books are being written.

A signal handler's exception can land between any two bytecodes, and one that lands while a block
is half settled would leave wrong rows. The counting code pays nothing for this guard: the handler
looks at the stack, and if it finds that code there, it waits for it to return.
"""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

GUARDED = {"rollbook.episodes.tracker", "rollbook.runs.intake", "rollbook.runs.recorder"}
SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


class _Deferring:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]):
        self.handler = handler
        self.users = 0
        self._waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        outermost, caller = None, frame
        while caller:
            if _is_guarded(caller):
                outermost = caller
            caller = caller.f_back
        if outermost is None or self._waiting:  # A second Ctrl-C is never held back.
            return self.handler(number, frame)
        before, self._waiting = sys.getprofile(), True

        def on_return(returning: FrameType, event: str, _: Any) -> None:
            if returning is outermost and event == "return":
                sys.setprofile(before if callable(before) else None)
                self._waiting = False
                self.handler(number, returning.f_back)

        return sys.setprofile(on_return)


def _is_guarded(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    return module in GUARDED or (module == "rollbook.runs.run" and frame.f_code.co_name == "close")


def guard() -> Callable[[], None]:
    """Wrap the handlers that are in place. Returns the function that puts them back."""
    guards = {}
    for number in SIGNALS if _in_main_thread() else ():
        handler = signal.getsignal(number)
        if callable(handler):
            guards[number] = handler if isinstance(handler, _Deferring) else _Deferring(handler)
            guards[number].users += 1
            signal.signal(number, guards[number])

    def release() -> None:
        for number, each in guards.items():
            each.users -= 1
            if not each.users and signal.getsignal(number) is each and _in_main_thread():
                signal.signal(number, each.handler)

    return release


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
