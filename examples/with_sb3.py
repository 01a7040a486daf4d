"""Stable-Baselines3. If you stop it, the same command goes on.

For SBX, import PPO from sbx instead.
"""

from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rollbook.integrations.sb3 import RollbookCallback

ENV, STEPS = "CartPole-v1", 30_000

env = make_vec_env(ENV, 4, seed=0)
# SB3 writes the statistics after the model, so the newest of them names the checkpoint.
if last := max(Path("runs/sb3").glob("*.pkl"), key=lambda p: p.stat().st_mtime, default=None):
    weights = last.with_name(last.stem.replace("vecnormalize_", ""))
    model = PPO.load(weights, VecNormalize.load(last, env))
else:
    model = PPO("MlpPolicy", VecNormalize(env), n_steps=128, seed=0)

callbacks = [CheckpointCallback(1000, "runs/sb3", save_vecnormalize=True)]
callbacks += [RollbookCallback("runs/with_sb3", eval_env=ENV, resume=True)]
model.learn(STEPS - model.num_timesteps, callbacks, reset_num_timesteps=False)
