"""Running jobs in processes on this machine. A process that dies fails its one job."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from rollbook.sweeps.job import Outcome, failure
from rollbook.sweeps.plan import Job

Tell = Callable[[Job, float | Outcome], None]


def cores() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def run_locally(jobs: list[Job], width: int, tell: Tell) -> None:
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)
    width, usable = min(width, len(jobs)), cores()
    # Each process has cores of its own, since thread pools that share them slow each other down.
    slots = [_Slot(usable[number % len(usable) :: width]) for number in range(width)]
    with ThreadPoolExecutor(width) as threads:
        futures = []
        try:
            futures += [threads.submit(slot.work, waiting, tell) for slot in slots]
            for future in futures:
                future.result()
        finally:
            while True:
                # A second signal is passed on too, so that a run whose env hangs obeys it.
                with suppress(KeyboardInterrupt, SystemExit):
                    for slot in slots:
                        slot.stop()
                    wait(futures)
                    break


class _Slot:
    def __init__(self, own_cores: list[int]):
        self._cores, self._stopped, self._lock = own_cores, False, threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def work(self, waiting: "queue.SimpleQueue[Job]", tell: Tell) -> None:
        while not waiting.empty() and (process := self._start()):
            with suppress(queue.Empty, BrokenPipeError), process:
                while not self._stopped and self._run(process, waiting.get_nowait(), tell):
                    pass

    def stop(self) -> None:
        """SIGTERM has a run take a checkpoint."""
        with self._lock:
            self._stopped = True
            if self._process:
                self._process.terminate()

    def _start(self) -> "subprocess.Popen[str] | None":
        with self._lock:
            if self._stopped:
                return None
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rollbook.sweeps.job"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="ascii",
                env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},  # To share a GPU.
            )
            if sys.platform == "linux":
                os.sched_setaffinity(self._process.pid, self._cores)
            return self._process

    def _run(self, process: "subprocess.Popen[str]", job: Job, tell: Tell) -> bool:
        """Returns whether the process lives on."""
        assert process.stdin
        assert process.stdout
        tell(job, 0.0)
        with suppress(BrokenPipeError):
            print(ascii(tuple(job)), file=process.stdin, flush=True)
        for message in map(json.loads, process.stdout):
            if isinstance(message, list):
                tell(job, Outcome(*message))
                return True
            tell(job, message)
        if (status := process.wait()) != 130 and not self._stopped:
            tell(job, failure(job, f"its process ended with status {status}"))
        self._stopped |= status == 130  # Ctrl-C reaches it before it reaches the sweep.
        return False
