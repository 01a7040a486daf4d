"""Stable-Baselines3. For SBX, import PPO from sbx instead."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rollbook.integrations.sb3 import RollbookCallback

ENV, STEPS = "CartPole-v1", 30_000

model = PPO("MlpPolicy", VecNormalize(make_vec_env(ENV, 4, seed=0)), n_steps=128, seed=0)
model.learn(STEPS, callback=RollbookCallback("runs/with_sb3", eval_env=ENV))
