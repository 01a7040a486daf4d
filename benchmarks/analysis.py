"""Reading runs: `show`, `compare`, and loading episodes beside tbparse.

The commands are timed whole, from starting Python to its exit, on files that were just written.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.row import Row

NUM_ENVS, BLOCK = 1000, 100
ENVS, SETTINGS, SEEDS = 5, 2, 5


def write_run(path, episodes, config=None, tensorboard=False):
    """One-step episodes with noisy, rising returns."""
    import rollbook as rb

    rng, ends = np.random.default_rng(0), np.ones((BLOCK, NUM_ENVS), bool)
    with rb.Run(path, config, tensorboard=tensorboard) as run:
        tracker = run.tracker(NUM_ENVS)
        while run.step < episodes:
            tracker.step_block(rng.normal(run.step / episodes, size=ends.shape), ends, ~ends)
            run.mark_iteration()


def timed_command(episodes, *arguments):
    # A child's peak memory starts from its parent's, so the inputs are made in another child.
    command, start = [sys.executable, "-m", "rollbook", *arguments], time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{command} failed")
    used = {"CPU seconds": usage.ru_utime + usage.ru_stime, "peak MB": usage.ru_maxrss / 1024}
    return {"rate": episodes / seconds, "seconds": seconds, **used}


def write_elsewhere(path, episodes):
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_run, path, episodes).result()


def show(episodes):
    with tempfile.TemporaryDirectory() as folder:
        write_elsewhere(folder, episodes)
        return timed_command(episodes, "show", folder)


def compare(episodes):
    """Fifty runs, which are copies of one under different configs."""
    with tempfile.TemporaryDirectory() as folder:
        first, sweep = Path(folder, "first"), Path(folder, "sweep")
        write_elsewhere(first, episodes)
        manifest = json.loads((first / "run.json").read_text())
        for index, (env, setting, seed) in enumerate(np.ndindex(ENVS, SETTINGS, SEEDS)):
            copy = shutil.copytree(first, sweep / str(index))
            config = {"env": f"env-{env}", "setting": setting, "seed": seed}
            attempts = [manifest["attempts"][0] | {"config": config}]
            own = manifest | {"config": config, "attempts": attempts}
            (copy / "run.json").write_text(json.dumps(own))
        total = episodes * ENVS * SETTINGS * SEEDS
        return timed_command(total, "compare", sweep, "--out", Path(folder, "report.html"))


def load(read):
    """A row is one logged number. Both sides give a pandas frame of returns and lengths."""
    for episodes in (BLOCK * NUM_ENVS, 500_000):  # The first round pays for imports.
        with tempfile.TemporaryDirectory() as folder:
            write_run(folder, episodes, tensorboard=True)
            start, cpu = time.perf_counter(), time.process_time()
            rows = read(folder)
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
        assert rows == 2 * episodes
    return {"rate": rows / seconds, "CPU seconds": cpu}


def with_rollbook(folder):
    import rollbook as rb

    return rb.read(folder).episodes.to_pandas()[["episode_return", "length"]].size


def with_tbparse(folder):
    from tbparse import SummaryReader

    tags = SummaryReader(f"{folder}/tensorboard").scalars.tag
    return int(tags.str.startswith("charts/episodic_").sum())


ROWS = [
    Row(f"{command.__name__}-{name}", "episodes/s", None, {"Rollbook": partial(command, episodes)})
    for command, name, episodes in [
        (show, "10M", 10**7),
        (show, "1M", 10**6),
        (compare, "50x1M", 10**6),
        (compare, "50x100k", 10**5),
    ]
]
ROWS += [
    Row(
        "loading",
        "rows/s",
        100,
        {"Rollbook": partial(load, with_rollbook), "tbparse": partial(load, with_tbparse)},
    )
]
