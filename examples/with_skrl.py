"""skrl. Its own TensorBoard curves and its best agent come from the run's exact episodes.

If you stop it, the same command goes on.
"""

from pathlib import Path

import gymnasium as gym
from skrl.agents.torch.ppo import PPO
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import categorical_model, deterministic_model

from rollbook.integrations.skrl import Run, recorded, resumed

ENV, STEPS = "CartPole-v1", 30_000
NUM_ENVS = 4

last = max(Path("runs/skrl").rglob("agent_*.pt"), key=lambda p: p.stat().st_mtime, default=None)
run: Run = resumed("runs/with_skrl", last)
set_seed(0)
env = wrap_env(run.track(gym.make_vec(ENV, NUM_ENVS, "sync")))

spaces = {
    "observation_space": env.observation_space,
    "action_space": env.action_space,
    "device": "cpu",
}
network = [{"name": "net", "input": "OBSERVATIONS", "layers": [64, 64], "activations": "tanh"}]
models = {
    "policy": categorical_model(**spaces, network=network, output="ACTIONS"),
    "value": deterministic_model(**spaces, network=network, output="ONE"),
}
memory = RandomMemory(memory_size=128, num_envs=NUM_ENVS, device="cpu")
settings = {"rollouts": 128, "experiment": {"directory": "runs/skrl", "write_interval": 128}}
agent = recorded(PPO, run)(models=models, memory=memory, cfg=settings, **spaces)
if last:
    agent.load(last)

left = STEPS // NUM_ENVS - agent.timesteps_done
training = {"timesteps": left, "headless": True, "disable_progressbar": True}
SequentialTrainer(cfg=training, env=env, agents=agent).train()
