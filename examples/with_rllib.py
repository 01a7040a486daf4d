"""RLlib, with two remote EnvRunners. If you stop it, the same command goes on."""

import loopback

loopback.start_ray()

from pathlib import Path

from ray.rllib.algorithms.ppo import PPOConfig

from rollbook.integrations.rllib import callbacks

ENV, STEPS = "CartPole-v1", 12_000
CHECKPOINTS = Path("runs/rllib").absolute()

config = (
    PPOConfig()
    .environment(ENV)
    .env_runners(num_env_runners=2, num_envs_per_env_runner=2)
    .training(train_batch_size_per_learner=1000, num_epochs=4)
    .evaluation(evaluation_interval=2, evaluation_duration=4)
    .debugging(seed=0)
    .callbacks(callbacks("runs/with_rllib", resume=True))
)
algorithm = config.build_algo()
if last := max(CHECKPOINTS.glob("[0-9]*"), default=None):
    algorithm.restore_from_path(last)

while algorithm.iteration < STEPS // 1000:
    result = algorithm.train()
    print(result.get("rollbook"))
    if algorithm.iteration % 2 == 0:
        algorithm.save_to_path(CHECKPOINTS / "new")  # It gets its name once it is whole.
        (CHECKPOINTS / "new").rename(CHECKPOINTS / f"{algorithm.iteration:06}")
