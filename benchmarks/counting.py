"""The cost of counting one vector step, draining included, with 1% of the envs ending.

The peers are wrappers, so they wrap an env that replays recorded steps, and the time of that env
alone is taken off theirs.
"""

import itertools
import time
from functools import partial

import numpy as np

from benchmarks.row import Row

RECORDED = 200
DRAIN_EVERY = 1000


def recording(num_envs):
    rng = np.random.default_rng(0)
    ends = rng.random((RECORDED, num_envs)) < 0.01
    ends &= ~np.roll(ends, 1, axis=0)  # The row after an end only resets.
    rewards = rng.random((RECORDED, num_envs), np.float32)
    return [(r, e, np.zeros(num_envs, bool)) for r, e in zip(rewards, ends, strict=True)]


def step_count(num_envs):
    return DRAIN_EVERY * max(1, min(100, 40_000 // num_envs))


def seconds_a_step(step, argument, count):
    start = time.perf_counter()
    for _ in range(count):
        step(argument)
    return (time.perf_counter() - start) / count


def rollbook(num_envs):
    import rollbook as rb

    tracker, rows = rb.Tracker(num_envs, "next_step"), recording(num_envs)

    def seconds(count):
        start = time.perf_counter()
        for _ in range(count // DRAIN_EVERY):
            for rewards, terminated, truncated in rows * (DRAIN_EVERY // RECORDED):
                tracker.step(rewards, terminated, truncated)
            tracker.drain()
        return time.perf_counter() - start

    seconds(DRAIN_EVERY)
    return {"rate": step_count(num_envs) / seconds(step_count(num_envs))}


def wrapper_rate(bare, wrapped, count):
    wrapped.reset()
    seconds_a_step(wrapped.step, None, RECORDED)
    with_wrapper, alone = (seconds_a_step(env.step, None, count) for env in (wrapped, bare))
    return {"rate": 1 / (with_wrapper - alone)}


def gymnasium(num_envs):
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.wrappers.vector import RecordEpisodeStatistics

    rows = itertools.cycle(recording(num_envs))

    class Replay(VectorEnv):
        def reset(self, **_):
            return None, {}

        def step(self, _):
            return None, *next(rows), {}

    env = Replay()
    env.num_envs, env.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
    return wrapper_rate(env, RecordEpisodeStatistics(env), step_count(num_envs))


def stable_baselines(num_envs):
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

    rows, infos = itertools.cycle(recording(num_envs)), [{} for _ in range(num_envs)]

    class Replay(DummyVecEnv):
        def __init__(self):
            self.envs = []
            VecEnv.__init__(self, num_envs, Discrete(2), Discrete(2))

        def get_attr(self, *_):
            return [None]

        def env_is_wrapped(self, *_, **__):
            return [False]

        def reset(self):
            return None

        def step_wait(self):
            rewards, ends, _ = next(rows)
            return None, rewards, ends, infos

    env = Replay()
    return wrapper_rate(env, VecMonitor(env), max(RECORDED, step_count(num_envs) // 10))


CONTENDERS = {"Rollbook": rollbook, "Gymnasium": gymnasium, "SB3": stable_baselines}
ROWS = [
    Row(f"count-{width}-envs", "µs", target, {k: partial(f, width) for k, f in CONTENDERS.items()})
    for width, target in ((8, 2), (256, 5), (4096, 5), (65536, 5))
]
