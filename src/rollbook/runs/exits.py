"""How a program leaves an open run: by a signal, by an error, or by exiting."""

import atexit
import builtins
import dis
import multiprocessing.util
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import dropwhile, filterfalse, takewhile
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from rollbook.sources import is_users_module

GUARDED = {
    *("rollbook.episodes.tracker", "rollbook.runs.trackers"),
    *("rollbook.runs.buffer", "rollbook.runs.writer"),
}
SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)
]


class _Deferring:
    """Holds Ctrl-C back while the books are being written.

    A signal handler's exception can land between any two bytecodes, and one that lands while a
    block is half settled would leave wrong rows. The counting code pays nothing for this guard: the
    handler looks at the stack, and if it finds that code there, it waits for it to return.
    """

    def __init__(self, handler: Callable[[int, FrameType | None], Any]):
        self.handler = handler
        self.users = 0
        self._waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        outermost = next(filter(_is_guarded, reversed(_stack(frame))), None)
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


def defer_signals() -> Callable[[], None]:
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


def status_after(error: object) -> str:
    code = error.code if isinstance(error, SystemExit) else error
    if code is None or (isinstance(code, int) and not code):
        return "finished"
    return "failed" if isinstance(error, Exception) else "interrupted"


class ScriptExit:
    """Closes a run that is still open when the script ends, with the status of that end.

    Python tells `atexit` of an error, but not of a `SystemExit`. So `sys.exit` is watched for its
    code, and the calls that opened the run show whether they came to their ends.
    """

    def __init__(self, close: Callable[[str], None]) -> None:
        self._close = close
        self._exit: SystemExit | None = None
        frames = _stack(sys._getframe(2))  # From the caller of `Run`.
        if not _in_main_thread():  # How a pool's or a queue's own calls end says nothing.
            main = _stack(sys._current_frames().get(threading.main_thread().ident or 0))
            frames = [*filterfalse(_is_a_librarys, frames), *dropwhile(_is_a_librarys, main)]
        self._calls = [_Call(each, each.f_lasti, each.f_lineno) for each in frames]
        self._originals = {
            (module, name): getattr(module, name)
            for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit"))
            if hasattr(module, name) and not hasattr(sys, "ps1")
        }
        for (module, name), original in self._originals.items():
            if not isinstance(original, _WatchedExit):
                setattr(module, name, original := _WatchedExit(original))
                self._originals[module, name] = original
            original.watchers.append(self)
        atexit.register(self._at_exit)
        self._in_child = None
        if multiprocessing.parent_process() and _in_main_thread():  # A fork skips `atexit`.
            self._in_child = multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def stop_watching(self) -> None:
        """For a `with` block, which knows how it ends. If it never does, it was interrupted."""
        self._calls = []
        originals, self._originals = self._originals, {}
        for (module, name), watched in originals.items():
            watched.watchers.remove(self)
            if not watched.watchers and getattr(module, name) is watched:
                setattr(module, name, watched.original)

    def cancel(self) -> None:
        self.stop_watching()
        atexit.unregister(self._at_exit)
        if self._in_child:
            self._in_child.cancel()

    def _at_exit(self) -> None:
        self._close(self._status())

    def _status(self) -> str:
        if hasattr(sys, "ps1"):  # A prompt notes every error, and none of them ended it.
            return "finished"
        if error := getattr(sys, "last_value", None) or sys.exc_info()[1]:
            return status_after(error)
        if not self._calls:
            return "interrupted"
        running = _stack(sys._getframe())  # In a child process, those of `multiprocessing`.
        returned = list(takewhile(lambda call: call.has_returned, self._calls))
        left = self._calls[len(returned) : len(returned) + 1]
        if not left or left[0].frame in running:
            return "finished"
        if self._exit is not None:
            return status_after(self._exit)
        # `sys.exit(main())` took its function before the run was open, so it is not watched.
        if not (returned and left[0].ended_on_its_line):
            return "interrupted"
        return status_after(SystemExit(_result(returned) if left[0].only_passed_on else None))


class _Call(NamedTuple):
    """A frame, and where it stood when the run was opened."""

    frame: FrameType
    offset: int
    line: int

    @property
    def has_returned(self) -> bool:
        last = self.frame.f_code.co_code[self.frame.f_lasti]
        return dis.opname[last].startswith(("RETURN", "YIELD"))

    @property
    def ended_on_its_line(self) -> bool:
        return self.frame.f_lineno == self.line and self.frame.f_lasti != self.offset

    @property
    def only_passed_on(self) -> bool:
        """Whether it ended by giving what it was waiting for to another call, or to `raise`."""
        since = [each.opname for each in self.instructions() if each.offset > self.offset]
        return all("CALL" in name or name == "RAISE_VARARGS" for name in since)

    def instructions(self) -> list[dis.Instruction]:
        """Up to the one at which it ended."""
        every = dis.get_instructions(self.frame.f_code)
        return [each for each in every if each.offset <= self.frame.f_lasti]


def _result(returned: list[_Call]) -> object:
    """What the outermost gave back, if its `return` names a constant or a variable. Else None."""
    for call in reversed(returned):
        *_, before, last = call.instructions()
        if last.opname == "RETURN_CONST":
            return last.argval
        if last.is_jump_target:  # The value may have come from either branch.
            break
        if before.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return before.argval
        if "LOAD_FAST" in before.opname or before.opname == "LOAD_DEREF":
            name = before.argval  # From Python 3.13, one instruction may name two variables.
            return call.frame.f_locals.get(name[-1] if isinstance(name, tuple) else name)
        if not before.offset <= call.offset < last.offset:  # Unless it is `return train()`.
            break
    return None


def _is_a_librarys(frame: FrameType) -> bool:
    return not is_users_module(frame.f_globals.get("__name__"))


def _stack(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


class _WatchedExit:
    def __init__(self, original: Callable[..., NoReturn]):
        self.original = original
        self.watchers: list[ScriptExit] = []

    def __call__(self, *code: object, **named: object) -> NoReturn:
        try:
            self.original(*code, **named)
        except SystemExit as exit_:
            for watcher in self.watchers if _in_main_thread() else ():
                watcher._exit = SystemExit(exit_.code)
            raise
