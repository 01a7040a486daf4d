"""Running jobs as Ray tasks, which write to a folder that all nodes share."""

import os
import tempfile
from pathlib import Path
from typing import Any

from rollbook.sweeps.job import Outcome, failure, run_job
from rollbook.sweeps.local import Tell
from rollbook.sweeps.plan import Job
from rollbook.workers.cluster import connected

RETRIES = 3  # After a lost worker or node. The run then resumes from its checkpoint.


def run_on_ray(jobs: list[Job], width: int, tell: Tell, address: str, out: Path) -> None:
    with connected(address, 0) as ray, tempfile.NamedTemporaryFile(dir=out, prefix=".") as mark:
        task = ray.remote(num_cpus=1, max_retries=RETRIES)(_run_there)
        waiting = jobs[::-1]
        running: dict[Any, Job] = {}
        while waiting or running:
            while waiting and len(running) < width:
                job = waiting.pop()
                running[task.remote(job, mark.name, Path.cwd())] = job
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                tell(job, ray.get(done))
            except ray.exceptions.RayError as error:
                tell(job, failure(job, str(error)))


def _run_there(job: Job, mark: str, folder: Path) -> Outcome:
    if not Path(mark).exists():  # The run would lie on that node's own disk, and be lost.
        return failure(job, f"{job.path.parent} is not on a disk that the node shares")
    if folder.is_dir():  # For the names of the user's modules and files.
        os.chdir(folder)
    return run_job(job, lambda _: None)
