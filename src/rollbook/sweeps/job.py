"""One run of a sweep. As a program, it takes jobs on stdin and reports on stdout, a line each."""

import ast
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from rollbook.errors import RollbookError
from rollbook.sinks.update import About, Sink, Update
from rollbook.sweeps.plan import Job


class Outcome(NamedTuple):
    path: str
    status: str  # "trained", "skipped" (it was done already) or "failed".
    steps: int = 0
    evaluation: dict[str, Any] | None = None  # The last one's summary.
    error: str | None = None


class ShareDone(Sink):
    """A sink that passes on how far a run has come, from 0 to 1."""

    def __init__(self, tell: Callable[[float], None]):
        self._tell = tell

    def open(self, about: About) -> None:
        self._steps = about.config["steps"]

    def write(self, update: Update) -> None:
        self._tell(update.step / self._steps)


def run_job(job: Job, tell: Callable[[float], None] | None = None) -> Outcome:
    """With `tell`, progress goes there and not to the terminal."""
    from rollbook.training.train import train

    settings = dict(job.settings)
    if tell:
        settings |= {"progress": False, "sinks": [*settings.get("sinks", ()), ShareDone(tell)]}
    try:
        result = train(job.algorithm, job.env, **settings)
    except RollbookError as error:
        return Outcome(str(job.path), "failed", error=str(error))
    except Exception as error:  # noqa: BLE001 - One run's fault must not stop the others.
        traceback.print_exc()
        return Outcome(str(job.path), "failed", error=repr(error))
    summary = None if result.evaluation is None else result.evaluation.summary().to_dict()
    status = "skipped" if result.resumed_at == result.steps else "trained"
    return Outcome(str(job.path), status, result.steps, summary)


def serve() -> None:
    """One process takes many jobs, so that seeds share their compiled programs."""
    reports, lock = os.fdopen(os.dup(sys.stdout.fileno()), "w"), threading.Lock()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever an env prints.

    def send(message: Any) -> None:
        try:
            with lock:
                print(json.dumps(message), file=reports, flush=True)
        except BrokenPipeError:  # The sweep was killed. The run takes a checkpoint, and ends too.
            os.kill(os.getpid(), signal.SIGTERM)

    for line in sys.stdin:
        send(run_job(Job(*ast.literal_eval(line)), send))


if __name__ == "__main__":
    try:
        serve()
    except KeyboardInterrupt:
        sys.exit(130)
