"""Brax's own PPO. `sac.train` takes the same hooks."""

from brax import envs
from brax.training.agents.ppo import train as ppo

from rollbook.integrations.brax import hooks

ENV, STEPS = "inverted_pendulum", 200_000

settings = {"num_envs": 64, "batch_size": 64, "num_minibatches": 4, "unroll_length": 8}
settings |= {"episode_length": 200, "num_evals": 5, "num_eval_envs": 8}
_, weights, _ = ppo.train(envs.get_environment(ENV), STEPS, **settings, **hooks("runs/with_brax"))
