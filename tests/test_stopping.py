"""Signals are answered even while the training is stuck in C code."""

import signal
import subprocess
import sys
import time

from rollbook.training import watchdog

# A C call that never returns, holds the GIL, and is not interrupted by a signal.
DEADLOCK = "list(map(ctypes.PyDLL(None).pthread_mutex_lock, [ctypes.create_string_buffer(99)] * 2))"
PROGRAM = """
import ctypes, os, signal, time
from rollbook.training.stopping import StopRequest
signal.signal(signal.SIGINT, signal.default_int_handler)
request = StopRequest()
with request.watched(), request.listening():
    print(flush=True)
    {}
"""


def started(code):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", PROGRAM.format(code)], text=True, **pipes)
    process.stdout.readline()
    return process


def test_the_first_is_announced_its_echo_is_let_pass_and_a_second_is_obeyed():
    stuck, hanging, going = (started(code) for code in (DEADLOCK, "time.sleep(600)", "input()"))
    with stuck, hanging, going:
        try:
            for process in (stuck, hanging, going):
                process.terminate()
                assert "a second SIGTERM does not wait" in process.stderr.readline()
            going.terminate()
            time.sleep(watchdog.ECHO_SECONDS)
            assert (going.communicate("\n")[1], going.returncode) == ("", 0)
            for process in (stuck, hanging):
                process.terminate()
            assert (hanging.wait(60), stuck.wait(60)) == (143, -signal.SIGKILL)
            assert "does not answer" in stuck.stderr.read()
        finally:
            for process in (stuck, hanging):
                process.kill()


def test_a_second_ctrl_c_does_not_wait():
    twice = started("for _ in range(2): signal.raise_signal(signal.SIGINT)")
    assert "KeyboardInterrupt" in twice.communicate(timeout=60)[1]


def test_a_signal_to_a_forked_env_is_none_to_the_training():
    code = "os.wait() if os.fork() else (signal.raise_signal(signal.SIGTERM), os._exit(0))"
    assert started(code).communicate(timeout=60)[1] == ""
