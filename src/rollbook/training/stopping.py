"""Letting Ctrl-C and SIGTERM stop training between iterations, where it can be resumed exactly."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType

from rollbook.training import watchdog

Handler = Callable[[int, FrameType | None], object]
DEFAULTS: dict[int, Handler | signal.Handlers] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class StopRequest:
    """Notes the first signal and says so. A second one is obeyed at once."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._first_time, self._pid = 0.0, os.getpid()
        self._watchdog: _Watchdog | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Have signals answered even while Python cannot run a handler."""
        with ExitStack() as stack:
            can_start = os.name == "posix" and not hasattr(sys, "frozen")
            if can_start and (signals := _untouched(DEFAULTS)):
                with suppress(OSError), ExitStack() as starting:  # Or the handler does without.
                    self._watchdog = _Watchdog(signals, starting)
                    stack.enter_context(starting.pop_all())
            yield

    def listening(self) -> AbstractContextManager[None]:
        return _handling(DEFAULTS, self._note)

    def obey(self, advice: str = "") -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt(advice)
        if self.signal is not None:
            sys.exit(128 + self.signal)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A process that an env has forked has nothing to finish.
            signal.signal(number, DEFAULTS[number])
            signal.raise_signal(number)
        before, self.signal, now = self.signal, number, time.monotonic()
        if self._watchdog and self._watchdog.process.poll() is None:
            # A handler may run long after its signal, so only the watchdog knows when that came.
            if self._watchdog.saw_second() or before == number == signal.SIGINT:
                self._watchdog.tell(watchdog.OBEYING)
                self.obey()
        elif before is None:
            self._first_time = now
            watchdog.announce(number)
        elif watchdog.is_second(before, number, now - self._first_time):
            self.obey()


class _Watchdog:
    """Our side of `watchdog.py`. The interpreter writes each signal's number to it, from C."""

    running = False

    def __init__(self, signals: Collection[int], stack: ExitStack):
        (their_in, self._out), (self._in, their_out) = os.pipe(), os.pipe()
        for end in (their_in, self._out, self._in, their_out):
            stack.callback(os.close, end)
        for end in (self._out, self._in):
            os.set_blocking(end, False)
        if (other := signal.set_wakeup_fd(self._out, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)
            raise BlockingIOError("an event loop is told of signals already")
        _Watchdog.running = True
        stack.callback(self.disconnect)
        # Killing a prompt or a notebook would lose all else that it holds.
        may_kill = not (hasattr(sys, "ps1") or "ipykernel" in sys.modules)
        numbers = (str(int(each)) for each in (os.getpid(), may_kill, *signals))
        command = [sys.executable, "-I", "-S", watchdog.__file__, *numbers]
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=their_in, stdout=their_out, start_new_session=True)
        )
        stack.callback(self.tell, watchdog.DONE)

    def tell(self, message: int) -> None:
        with suppress(BlockingIOError):
            os.write(self._out, bytes([message]))

    def saw_second(self) -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(self._in, 64))
        return False

    @classmethod
    def disconnect(cls) -> None:
        if cls.running:
            cls.running = False
            signal.set_wakeup_fd(-1)


if os.name == "posix":  # A signal to an env's own process is none to this one.
    os.register_at_fork(after_in_child=_Watchdog.disconnect)


def exit_on_sigterm() -> AbstractContextManager[None]:
    """Let SIGTERM unwind the program, as Ctrl-C does."""
    return _handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number))


def _untouched(signals: Iterable[int]) -> list[int]:
    """Those for which the program has no handler of its own. Only the main thread can have any."""
    in_main = threading.current_thread() is threading.main_thread()
    return [each for each in signals if in_main and signal.getsignal(each) is DEFAULTS[each]]


@contextmanager
def _handling(signals: Iterable[int], handler: Handler) -> Iterator[None]:
    taken = _untouched(signals)
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, DEFAULTS[number])
