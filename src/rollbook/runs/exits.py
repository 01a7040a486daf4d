"""How a program leaves an open run: by a signal, by an error, or by exiting."""

import builtins
import dis
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

GUARDED = {"rollbook.episodes.tracker", "rollbook.runs.writer", "rollbook.runs.trackers"}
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
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    return "failed" if isinstance(error, Exception) else "interrupted"


class ScriptExit:
    """How the script ends, for a run that is still open then.

    Python tells `atexit` of an error, but not of a `SystemExit`. So `sys.exit` is watched for its
    code, and the frames that opened the run show whether they came to their ends.
    """

    def __init__(self) -> None:
        self._exit: SystemExit | None = None
        self._frames: list[tuple[FrameType, int, int]] = []  # Innermost first.
        frame = sys._getframe(2) if _in_main_thread() else None  # The caller of `Run`.
        while frame:
            self._frames.append((frame, frame.f_lasti, frame.f_lineno))
            frame = frame.f_back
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

    def status(self) -> str:
        if hasattr(sys, "ps1"):  # A prompt notes every error, and none of them ended it.
            return "finished"
        if error := getattr(sys, "last_value", None):
            return status_after(error)
        if not self._frames or _returned(self._frames[-1][0]):
            return "finished"
        if self._exit is not None:
            return status_after(self._exit)
        # `sys.exit(main())` took its function before the run was open. There, `main` has returned.
        frame, instruction, line = next(each for each in self._frames if not _returned(each[0]))
        on_its_result = frame.f_lineno == line and frame.f_lasti != instruction
        return "finished" if on_its_result and frame is not self._frames[0][0] else "interrupted"

    def forget(self) -> None:
        self._frames = []
        originals, self._originals = self._originals, {}
        for (module, name), watched in originals.items():
            watched.watchers.remove(self)
            if not watched.watchers and getattr(module, name) is watched:
                setattr(module, name, watched.original)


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


def _returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("RETURN", "YIELD"))
