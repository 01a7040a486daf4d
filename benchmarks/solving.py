"""Whole commands, from their start to a solved env, each side on its own tuned settings.

Every side evaluates 10 episodes at the same intervals, and stops at the first mean that reaches the
mark. The peers' settings are the RL Baselines3 Zoo's. A round is one seed, and a seed that never
solves its env counts as the slowest.
"""

import importlib
import json
import sys
import tempfile
from functools import partial
from typing import NamedTuple

from benchmarks.commands import rollbook, timed, with_cache
from benchmarks.row import Row, this_round


class Task(NamedTuple):
    env: str
    mark: float
    every: int
    num_envs: int  # This and the rest are the peers'.
    steps: int
    options: dict


TASKS = {
    "ppo": Task(
        "CartPole-v1",
        475,
        2048,
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
    ),
    "dqn": Task(
        "CartPole-v1",
        475,
        2048,
        1,
        50_000,
        {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
        | {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        | {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        | {"policy_kwargs": {"net_arch": [256, 256]}},
    ),
    "sac": Task("Pendulum-v1", -200, 512, 1, 20_000, {"learning_rate": 1e-3}),
}


def figures(task, seconds, steps, mean):
    return {"rate": 1 / seconds if mean >= task.mark else 0, "steps": steps}


def ours(algorithm, cached):
    task = TASKS[algorithm]
    flags = f"--target-return={task.mark} --eval-every {task.every} --seed {this_round()} --json"

    def train(*more, **options):
        with tempfile.TemporaryDirectory() as out:
            return rollbook(
                "train", algorithm, task.env, *flags.split(), *more, "--out", out, **options
            )

    seconds, printed = with_cache(train) if cached else train()
    result = json.loads(printed)
    return figures(task, seconds, result["steps"], result["evaluation"]["mean"])


def theirs(package, algorithm, *widths):
    seconds, printed = timed(sys.executable, "-m", __name__, package, algorithm, *widths)
    return figures(TASKS[algorithm], seconds, *json.loads(printed.splitlines()[-1]))


def train_peer(package, algorithm, *widths):
    import torch
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    task, seed = TASKS[algorithm], this_round()
    torch.set_num_threads(1 if algorithm == "ppo" else 2)  # Whichever is quicker.
    options = task.options | (
        {"policy_kwargs": {"net_arch": [*map(int, widths)]}} if widths else {}
    )
    make = getattr(importlib.import_module(package), algorithm.upper())
    model = make("MlpPolicy", make_vec_env(task.env, task.num_envs, seed), seed=seed, **options)
    stop = StopTrainingOnRewardThreshold(task.mark)
    judge = EvalCallback(
        make_vec_env(task.env, 10, seed), stop, None, 10, task.every // task.num_envs
    )
    model.learn(task.steps, judge)
    print(json.dumps([model.num_timesteps, judge.best_mean_reward]))


def row(algorithm):
    contenders = {
        "Rollbook": partial(ours, algorithm, False),
        "Rollbook, cached": partial(ours, algorithm, True),
        "SB3": partial(theirs, "stable_baselines3", algorithm),
        "SBX": partial(theirs, "sbx", algorithm),
    }
    if algorithm == "sac":  # Our preset's network is much smaller than theirs.
        contenders["SBX with 64 × 64"] = partial(theirs, "sbx", algorithm, "64", "64")
    return Row(f"solve-{algorithm}", "s", 2, contenders, rounds=5)


ROWS = list(map(row, TASKS))

if __name__ == "__main__":
    train_peer(*sys.argv[1:])
