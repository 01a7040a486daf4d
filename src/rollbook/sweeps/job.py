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
from rollbook.masking import masked_text, secrets_in
from rollbook.sinks.update import About, Sink, Update
from rollbook.sweeps.plan import Job


class Outcome(NamedTuple):
    path: str
    status: str  # "trained", "skipped" (it was done already) or "failed".
    steps: int = 0
    evaluation: dict[str, Any] | None = None  # The last one's summary.
    error: str | None = None
    evaluations: dict[str, dict[str, Any]] | None = None  # The same for every env, by name.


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
        return failure(job, str(error))
    except Exception as error:  # noqa: BLE001 - One run's fault must not stop the others.
        traceback.print_exc()
        return failure(job, repr(error))
    scores = {name: each.summary().to_dict() for name, each in result.evaluations.items()}
    status = "skipped" if result.resumed_at == result.steps else "trained"
    first = next(iter(scores.values()), None)
    return Outcome(str(job.path), status, result.steps, first, None, scores)


def failure(job: Job, error: str) -> Outcome:
    error = masked_text(error.replace(str(job.path), job.path.name), secrets_in(list(job)))
    return Outcome(str(job.path), "failed", error=error)


def serve() -> None:
    """One process takes many jobs, so that seeds share their compiled programs."""
    reports, lock = os.fdopen(os.dup(sys.stdout.fileno()), "w"), threading.Lock()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever an env prints.

    orphaned = False

    def send(message: float | Outcome) -> None:
        nonlocal orphaned
        try:
            with lock:
                print(json.dumps(message), file=reports, flush=True)
        except BrokenPipeError:  # The sweep was killed. The run takes a checkpoint, and ends too.
            if not orphaned:  # A second signal would not wait for that.
                orphaned = True
                os.kill(os.getpid(), signal.SIGTERM)

    for line in sys.stdin:
        send(run_job(Job(*ast.literal_eval(line)), send))


if __name__ == "__main__":
    try:
        serve()
    except KeyboardInterrupt:
        sys.exit(130)
