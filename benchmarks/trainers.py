"""Logging's share of a training run, ours or an outside trainer's.

Two whole runs differ by more than the share itself, so it is sampled within one: the CPU time of
the main thread in Rollbook's recording code and of its writing thread, over the wall time from the
first tracked step on. Brax's cost lies inside its compiled loop, so there two runs are compared.
"""

import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.row import Row

ROOT = Path(__file__).parent.parent
RECORDING = ("episodes", "runs", "sinks", "integrations", "envs")
# Frames of these belong to whoever called them.
HELPERS = (
    "numpy",
    "pyarrow",
    "google",
    "tensorboard",
    "json",
    "threading",
    "functools",
    "dataclasses",
)


def is_recording(frame, packages):
    while frame:
        parts = frame.f_globals.get("__name__", "").split(".")
        # These two modules only move arrays, for collecting as well as for counting.
        if parts[0] == "rollbook" and parts[-1] not in ("trees", "devices"):
            return parts[1] in packages
        if parts[0] not in HELPERS and not parts[0].startswith(("namedtuple", "rollbook")):
            return False
        frame = frame.f_back
    return False


def share(train, packages=RECORDING):
    from rollbook.runs.buffer import WriteBuffer
    from rollbook.runs.writer import Writer

    spent, marks, clocks = [0.0], [], []
    flush, add_tracker = Writer._flush_in_background, WriteBuffer.add_tracker

    def timed_flush(writer):
        start = time.thread_time()
        flush(writer)
        spent[0] += time.thread_time() - start

    def noted_tracker(buffer, *arguments):
        clocks.append(buffer.clock)
        # Only now, since a run holds back the handlers that it finds. SIGPROF would crash XLA.
        signal.signal(signal.SIGALRM, sample)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        return add_tracker(buffer, *arguments)

    def sample(_, frame):
        if clocks and clocks[0].now:
            marks.append((time.perf_counter(), time.thread_time()))
            spent[0] += (marks[-1][1] - marks[-2:][0][1]) * is_recording(frame, packages)

    Writer._flush_in_background, WriteBuffer.add_tracker = timed_flush, noted_tracker
    os.chdir(tempfile.mkdtemp())
    train()
    signal.setitimer(signal.ITIMER_REAL, 0)
    seconds = marks[-1][0] - marks[0][0]
    return {"rate": clocks[0].now / seconds, "logging %": 100 * spent[0] / seconds}


def example(name, steps, **options):
    sys.path += [str(ROOT / "tests"), str(ROOT / "examples")]
    from running_examples import run_example

    return run_example(name, None, steps, **options)


def ours(env, steps):
    import rollbook as rb

    settings = {"rollout_steps": 128, "epochs": 4, "eval_episodes": 0, "progress": False}
    rb.train("ppo", env, steps=steps, **settings)


def brax(plain):
    changes = [(r"\*\*settings", "**settings, policy_params_fn=lambda *_: note(time())")]
    changes += [
        ("ENV, STEPS", "from time import time\ntimes = []\nnote = times.append\nENV, STEPS")
    ]
    os.chdir(tempfile.mkdtemp())
    times = example("with_brax", 409_600, plain=plain, changes=changes)["times"]
    return {"rate": 3 * 102_400 / (times[4] - times[1])}


def row(name, train, *where, packages=RECORDING):
    return Row(
        f"share-{name}", "steps/s", None, {"Rollbook": partial(share, train, packages)}, *where
    )


NO_EVALUATION = [(", eval_env=ENV", "")]
SBX = [*NO_EVALUATION, ("stable_baselines3 import PPO", "sbx import PPO")]
# One process does RLlib's sampling too, so that the sampler sees both sides of the callback.
LOCAL = [("num_env_runners=2", "num_env_runners=0"), (r"\.evaluation\(.*", "")]
# As in CleanRL's MuJoCo scripts, rewards are normalised outside a writer, so each env is watched.
_RECORDED = "gym.wrappers.RecordEpisodeStatistics(gym.make(ENV))"
WATCHED = [(r"lambda: gym.make\(ENV\)", f"lambda: gym.wrappers.NormalizeReward({_RECORDED})")]
ROWS = [
    row("ours-gymnasium", partial(ours, "CartPole-v1", 500_000), packages=RECORDING[:3]),
    row("ours-gymnax", partial(ours, "gymnax/CartPole-v1", 2_000_000), packages=RECORDING[:3]),
    row("single-file-ppo", partial(example, "single_file_ppo", 60_000)),
    row("single-file-ppo-watched", partial(example, "single_file_ppo", 60_000, changes=WATCHED)),
    row("single-file-dqn", partial(example, "single_file_dqn", 30_000)),
    row("sb3", partial(example, "with_sb3", 30_000, changes=NO_EVALUATION)),
    row("sbx", partial(example, "with_sb3", 50_000, changes=SBX)),
    row("skrl", partial(example, "with_skrl", 20_000)),
    row("torchrl", partial(example, "with_torchrl", 10_000)),
    row("rllib", partial(example, "with_rllib", 10_000, changes=LOCAL), "pinned", True),
    Row(
        "brax-ppo",
        "steps/s",
        None,
        {"Rollbook": partial(brax, False), "plain": partial(brax, True)},
        "pinned",
    ),
]
