"""Writing runs, and reading one while it is written.

The TensorBoard row writes a return and a length per episode. Rollbook's side is the whole
run: counting, the journal, the event file and the Parquet tables.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.row import Row

NUM_ENVS = 100
COMMITS_A_DAY = 2 * 86_400
READER = """
import json, sys, time
start = time.perf_counter()
import rollbook as rb
data = rb.read(sys.argv[1])
assert (data.status, len(data.episodes)) == ("running", 2 * int(sys.argv[2]))
assert sum(len(each.steps) for each in data.scalars.values()) == 10 * int(sys.argv[2])
assert data.books.balanced
seconds = time.perf_counter() - start
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"rate": 1 / seconds, "peak MB": int(peak) / 1024}))
"""


def rollbook():
    import rollbook as rb

    rewards = np.random.default_rng(0).random((10_000, NUM_ENVS))
    ends = np.ones(rewards.shape, bool)
    with tempfile.TemporaryDirectory() as folder:
        run = rb.Run(folder)
        start = time.perf_counter()
        with run:
            run.tracker(NUM_ENVS).step_block(rewards, ends, ~ends)
        return {"rate": 2 * rewards.size / (time.perf_counter() - start)}


def memory(episodes):
    import rollbook as rb

    rewards, ends, start = np.ones(NUM_ENVS), np.ones(NUM_ENVS, bool), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, rb.Run(folder) as run:
        tracker = run.tracker(NUM_ENVS)
        for _ in range(episodes // NUM_ENVS):
            tracker.step(rewards, ends, ends)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"rate": episodes / (time.perf_counter() - start), "peak MB": peak}


def live_day():
    """A slow env's day: every commit has two episodes, ten scalars and an iteration."""
    import rollbook as rb

    os.fsync = lambda descriptor: None  # Only the reading is timed.
    with tempfile.TemporaryDirectory() as folder, rb.Run(folder, tensorboard=False) as run:
        tracker, ends = run.tracker(4), np.arange(4) < 2
        for _ in range(COMMITS_A_DAY):
            tracker.step(np.ones(4), ends, ends)
            run.log({f"losses/loss_{number}": 0.5 for number in range(10)})
            run.mark_iteration()
            run.flush()
        size = sum(file.stat().st_size for file in run.folder.journals.iterdir())
        command = [sys.executable, "-c", READER, folder, str(COMMITS_A_DAY)]
        reads = [json.loads(subprocess.check_output(command)) for _ in range(3)]
    return sorted(reads, key=lambda each: each["rate"])[1] | {"journal MB": size / 2**20}


def short_lived(count):
    """A new tracked env for each episode."""
    import gymnasium as gym

    import rollbook as rb

    with tempfile.TemporaryDirectory() as folder:
        run, start = rb.Run(folder), time.perf_counter()
        with run:
            for seed in range(count):
                with run.track(gym.make("CartPole-v1")) as env:
                    env.reset(seed=seed)
                    while not any(env.step(0)[2:4]):
                        pass
        seconds = time.perf_counter() - start
        assert len(rb.read(folder).episodes) == count
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"rate": count / seconds, "peak MB": peak}


def torch():
    from torch.utils.tensorboard import SummaryWriter

    returns = np.random.default_rng(0).random(30_000).tolist()
    with tempfile.TemporaryDirectory() as folder:
        writer = SummaryWriter(folder)
        start = time.perf_counter()
        for step, episode_return in enumerate(returns):
            writer.add_scalar("charts/episodic_return", episode_return, step)
            writer.add_scalar("charts/episodic_length", 1, step)
        writer.close()
        return {"rate": 2 * len(returns) / (time.perf_counter() - start)}


ROWS = [Row("tensorboard", "scalars/s", 15, {"Rollbook": rollbook, "torch": torch})]
ROWS += [
    Row(
        "memory",
        "episodes/s",
        None,
        {"Rollbook": partial(memory, 10**7), "1M": partial(memory, 10**6)},
    ),
    Row("live-day", "s", None, {"Rollbook": live_day}, rounds=1),
    Row(
        "short-lived",
        "envs/s",
        None,
        {"Rollbook": partial(short_lived, 10_000), "1,000": partial(short_lived, 1000)},
    ),
]
