"""Brax's own PPO, or in the same way its SAC.

If you stop it, the same command goes on.
"""

from brax import envs
from brax.training.agents.ppo import train as ppo

from rollbook.integrations.brax import resumable

ENV, STEPS = "inverted_pendulum", 200_000

settings = {"num_envs": 64, "batch_size": 64, "num_minibatches": 4, "unroll_length": 8}
settings |= {"episode_length": 200, "num_evals": 5, "num_eval_envs": 8}
train = resumable(ppo.train, "runs/with_brax")
_, weights, _ = train(envs.get_environment(ENV), STEPS, **settings)
