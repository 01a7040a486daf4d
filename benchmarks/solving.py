"""Whole commands, from their start to a solved env, each side on its own tuned settings.

Both sides evaluate 10 episodes every so often, and stop at the first that reaches the mark. The
peers' settings are the RL Baselines3 Zoo's. A round is one seed.
"""

import importlib
import os
import tempfile
import time
from functools import partial

from benchmarks.row import Row


def seed():
    return int(os.environ["BENCHMARK_ROUND"])


def rollbook(algorithm, env, mark, every):
    began = time.time()
    from rollbook.cli.main import main

    with tempfile.TemporaryDirectory() as out:
        flags = f"--target-return={mark} --eval-every {every} --seed {seed()} --out {out}"
        main(["train", algorithm, env, *flags.split()])
    return {"rate": 1 / (time.time() - began)}


def peer(package, algorithm, env, mark, every):
    began = time.time()
    import torch
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1 if algorithm == "ppo" else 2)
    num_envs, steps, options = ZOO[algorithm]
    make = getattr(importlib.import_module(package), algorithm.upper())
    model = make("MlpPolicy", make_vec_env(env, num_envs, seed()), seed=seed(), **options)
    stop = StopTrainingOnRewardThreshold(mark)
    judge = EvalCallback(make_vec_env(env, 10, seed()), stop, None, 10, every // num_envs)
    model.learn(steps, judge)
    return {"rate": 1 / (time.time() - began)}


ZOO = {
    "ppo": (
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
    ),
    "dqn": (
        1,
        50_000,
        {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
        | {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        | {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        | {"policy_kwargs": {"net_arch": [256, 256]}},
    ),
    "sac": (1, 20_000, {"learning_rate": 1e-3}),
}


def row(*task):
    peers = {"SB3": partial(peer, "stable_baselines3", *task), "SBX": partial(peer, "sbx", *task)}
    return Row(
        f"solve-{task[0]}", "s", 2, {"Rollbook": partial(rollbook, *task), **peers}, rounds=5
    )


ROWS = [
    row("ppo", "CartPole-v1", 475, 2048),
    row("dqn", "CartPole-v1", 475, 2048),
    row("sac", "Pendulum-v1", -200, 512),
]
