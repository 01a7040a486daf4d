"""Writing a return and a length per episode to TensorBoard.

Rollbook's side is the whole run: counting, the journal, the event file and the Parquet tables.
"""

import resource
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.row import Row

NUM_ENVS = 100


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
    )
]
