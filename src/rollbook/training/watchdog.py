"""A small process that answers Ctrl-C and SIGTERM for a training that may be stuck in C code.

No Python handler runs during a compilation or a simulator's step, nor any thread if that holds the
GIL. This reads the numbers of the training's signals on stdin, and writes a byte to stdout when one
must be obeyed at once. It imports nothing of ours, so that it starts in milliseconds.

    python watchdog.py PID MAY_KILL SIGNAL...
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress

OBEYING, DONE = 254, 255  # What the training writes itself.
ECHO_SECONDS = 1.0
STUCK_SECONDS = 2.0  # For Python to run its handler.
CLOSING_SECONDS = 30.0  # For the run and the envs to close after that.


def announce(number: int) -> None:
    name = "Ctrl-C" if number == signal.SIGINT else "SIGTERM"
    _say(f"stopping at the next point that can be resumed; a second {name} does not wait")


def is_second(first: int, number: int, seconds_between: float) -> bool:
    """Schedulers send SIGTERM twice within moments, to the process and to its group."""
    return first == number == signal.SIGINT or seconds_between >= ECHO_SECONDS


def watch(pid: int, may_kill: bool, signals: set[int]) -> None:
    first, first_time, repeated, deadline = None, 0.0, False, None
    while select.select([0], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
        number, now = (os.read(0, 1) or [DONE])[0], time.monotonic()
        if number == DONE:
            return
        if number == OBEYING and may_kill:
            deadline = now + CLOSING_SECONDS
        elif number not in signals:
            continue
        elif first is None:
            first, first_time = number, now
            announce(number)
        elif repeated:  # It is the one that was sent below.
            repeated = False
        elif is_second(first, number, now - first_time):
            os.write(1, b"!")
            if may_kill and deadline is None:
                deadline = now + STUCK_SECONDS
            if not first == number == signal.SIGINT:  # The handler may have looked too early.
                repeated = True
                os.kill(pid, number)
    if os.getppid() == pid:
        _say("the training does not answer, so it is killed; it resumes from its last checkpoint")
        os.kill(pid, signal.SIGKILL)


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"rollbook: {text}\n".encode())


if __name__ == "__main__":
    for each in (signal.SIGINT, signal.SIGTERM):  # Some schedulers signal every process of a job.
        signal.signal(each, signal.SIG_IGN)
    training, killing, *watched = map(int, sys.argv[1:])
    watch(training, bool(killing), set(watched))
