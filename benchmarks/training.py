"""PPO: the same env, networks, batch sizes and updates on every side, with our full logging on.

Steady state leaves out the first iterations. Start-up runs from before the first import to the end
of the first iteration, so it holds all compilation.
"""

import tempfile
import time
from functools import partial
from typing import NamedTuple

from benchmarks.row import Row

WARM_UP = 3


class Work(NamedTuple):
    env: str
    num_envs: int
    rollout_steps: int
    epochs: int
    minibatch_size: int
    iterations: int

    @property
    def batch(self):
        return self.num_envs * self.rollout_steps


def figures(work, began, ends):
    steady = (len(ends) - 1 - WARM_UP) * work.batch / (ends[-1] - ends[WARM_UP])
    return {"rate": steady, "start-up s": ends[0] - began}


def rollbook(work, prefix=""):
    began = time.time()
    import rollbook as rb

    with tempfile.TemporaryDirectory() as folder:
        result = rb.train(
            "ppo",
            prefix + work.env,
            steps=work.batch * work.iterations,
            num_envs=work.num_envs,
            rollout_steps=work.rollout_steps,
            epochs=work.epochs,
            minibatch_size=work.minibatch_size,
            hidden=(64, 64),
            learning_rate=3e-4,
            anneal=False,
            normalise_obs=False,
            normalise_reward=False,
            eval_episodes=0,
            out=folder,
        )
        ends = result.run.manifest["started"] + result.run.table("iterations")["time"].to_numpy()
    return figures(work, began, ends.tolist())


def stable_baselines(work, package):
    began, ends = time.time(), []
    import importlib

    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Stopwatch(BaseCallback):
        def _on_rollout_start(self):
            ends.append(time.time())

        def _on_step(self):
            return True

    torch.set_num_threads(1)  # Quicker than the default for networks this small.
    model = importlib.import_module(package).PPO(
        "MlpPolicy",
        make_vec_env(work.env, work.num_envs, seed=0),
        n_steps=work.rollout_steps,
        n_epochs=work.epochs,
        batch_size=work.minibatch_size,
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    )
    model.learn(work.batch * max(10, work.iterations // 4), callback=Stopwatch())
    return figures(work, began, ends[1:])


def rejax(work):
    began = time.time()
    import jax
    from rejax import PPO

    steps = work.batch * work.iterations
    algorithm = PPO.create(
        env=work.env,
        total_timesteps=steps,
        eval_freq=steps,
        num_envs=work.num_envs,
        num_steps=work.rollout_steps,
        num_epochs=work.epochs,
        num_minibatches=work.batch // work.minibatch_size,
        skip_initial_evaluation=True,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    ).replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(0)
    train = jax.jit(algorithm.train).lower(key).compile()
    start = time.time()
    jax.block_until_ready(train(key))
    return {"rate": steps / (time.time() - start), "start-up s": start - began}


def on_host(name, target, work):
    peers = {"SBX": "sbx", "SB3": "stable_baselines3"}
    contenders = {
        label: partial(stable_baselines, work, package) for label, package in peers.items()
    }
    return Row(name, "steps/s", target, {"Rollbook": partial(rollbook, work), **contenders})


def compiled(name, target, work):
    contenders = {"Rollbook": partial(rollbook, work, "gymnax/"), "rejax": partial(rejax, work)}
    return Row(name, "steps/s", target, contenders)


ROWS = [
    on_host("ppo-cartpole-8x128", 4, Work("CartPole-v1", 8, 128, 4, 256, 300)),
    on_host("ppo-halfcheetah-8x256", 3, Work("HalfCheetah-v5", 8, 256, 10, 64, 40)),
    compiled("ppo-gymnax-8x128", 2, Work("CartPole-v1", 8, 128, 4, 256, 1500)),
    compiled("ppo-gymnax-1024x32", 2, Work("CartPole-v1", 1024, 32, 4, 4096, 50)),
]
