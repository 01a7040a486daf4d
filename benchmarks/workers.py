"""PPO on slow envs: on Ray workers, beside RLlib's env runners and beside one process."""

import time
from functools import partial

from benchmarks.learners import Work, figures, rollbook
from benchmarks.row import Row
from benchmarks.training import on_policy


def waiting(config=None):
    """CartPole that waits a millisecond a step, as if for a simulator in another process."""
    import gymnasium as gym

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: time.sleep(1e-3) or r)


def rllib(work):
    began, ends = time.time(), []
    import ray.tune
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    torch.set_num_threads(1)
    ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, num_cpus=8)
    ray.tune.register_env("waiting", waiting)
    sizes = {"train_batch_size_per_learner": work.batch, "minibatch_size": work.minibatch_size}
    algorithm = (
        PPOConfig()
        .environment("waiting" if ":" in work.env else work.env)
        .env_runners(
            num_env_runners=work.workers, num_envs_per_env_runner=work.num_envs // work.workers
        )
        .training(num_epochs=work.epochs, **sizes)
        .rl_module(model_config={"fcnet_hiddens": list(work.hidden), "vf_share_layers": False})
        .build_algo()
    )
    for _ in range(work.iterations):
        algorithm.train()
        ends.append(time.time())
    ray.shutdown()
    return figures(work, began, ends)


def rows(name, env, workers):
    work = on_policy("ppo", env, 8, 8, 128, 4, 256, workers=workers)
    alone = Work(**vars(work) | {"workers": 0, "iterations": 5})
    contenders = {"Rollbook": partial(rollbook, work), "RLlib": partial(rllib, work)}
    yield Row(f"workers-{name}", "steps/s", 2, contenders, "pinned", starts_ray=True)
    yield Row(
        f"workers-{name}-none", "steps/s", None, {"Rollbook": partial(rollbook, alone)}, "pinned"
    )


ROWS = [*rows("waiting", "benchmarks.workers:waiting", 4), *rows("humanoid", "Humanoid-v5", 2)]
