"""RLlib, with two remote EnvRunners."""

import loopback

loopback.start_ray()

from ray.rllib.algorithms.ppo import PPOConfig

from rollbook.integrations.rllib import callbacks

ENV, STEPS = "CartPole-v1", 12_000

config = (
    PPOConfig()
    .environment(ENV)
    .env_runners(num_env_runners=2, num_envs_per_env_runner=2)
    .training(train_batch_size_per_learner=1000, num_epochs=4)
    .evaluation(evaluation_interval=2, evaluation_duration=4)
    .debugging(seed=0)
    .callbacks(callbacks("runs/with_rllib"))
)
algorithm = config.build_algo()
results = [algorithm.train() for _ in range(STEPS // 1000)]
print(results[-1].get("rollbook"))
