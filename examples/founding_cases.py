"""Five faults of RL bookkeeping, reproduced on the peers that are installed, beside Rollbook.

Run it in the environment that has them all: .venvs/pinned/bin/python examples/founding_cases.py
"""

import contextlib
import importlib.util
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from pathlib import Path

import gymnasium as gym
import loopback
import numpy as np

import rollbook as rb


class Scripted(gym.Env):
    """Plays the given episodes, each a list of rewards, in a cycle."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, episodes):
        self.episodes, self.played, self.t = episodes, 0, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        rewards, self.t = self.episodes[self.played % len(self.episodes)], self.t + 1
        self.played += self.t == len(rewards)
        return np.zeros(1, np.float32), rewards[self.t - 1], self.t == len(rewards), False, {}


class TwoStep(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(11), gym.spaces.Discrete(10)

    def __init__(self, config=None):
        self.t = 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 10, {}

    def step(self, action):
        self.t += 1
        return int(action), float(action) * (self.t == 2), self.t == 2, False, {}


def points_served(logdir):
    """How many returns a real TensorBoard server gives its page."""
    command = [Path(sys.executable).with_name("tensorboard"), "--logdir", logdir]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", "true"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            address = next(
                m[0] for line in server.stderr if (m := re.search(r"http://127\S+/", line))
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            url = f"{address}data/plugin/scalars/scalars?run=.&tag=charts/episodic_return"
            for _ in range(100):
                time.sleep(0.3)
                with contextlib.suppress(OSError), opener.open(url) as response:
                    return len(json.load(response))
            raise TimeoutError("TensorBoard served nothing")
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def together():
    from torch.utils.tensorboard import SummaryWriter

    with rb.Run("together") as run, SummaryWriter("theirs") as writer:
        envs = run.track(gym.vector.SyncVectorEnv([lambda: Scripted([[1] * 250])] * 4))
        envs.reset()
        for step in range(1, 251):
            for _ in np.flatnonzero(envs.step([0] * 4)[2]):
                writer.add_scalar("charts/episodic_return", 250, step * 4)
    return points_served("theirs"), points_served("together/tensorboard")


def mean_of_means():
    from skrl.agents.torch.base import Agent, AgentCfg
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.trainers.torch import SequentialTrainer

    from rollbook.integrations.skrl import recorded

    logged = []

    class Idle(Agent):
        def act(self, observations, states, **_):
            return observations.long(), {}

        def pre_interaction(self, **_):
            pass

        update = pre_interaction

        def post_interaction(self, **when):
            super().post_interaction(**when)

        def write_tracking_data(self, **_):
            logged.append(np.mean(self.tracking_data["Reward / Total reward (mean)"]))

    episodes = [[-10] * 3, [-1, -1, -2], [-3, -3, -4]]
    with rb.Run("means") as run:
        for kind, env in (
            (Idle, Scripted(episodes)),
            (recorded(Idle, run), run.track(Scripted(episodes))),
        ):
            agent = kind(
                models={}, cfg=AgentCfg(experiment={"write_interval": 9, "checkpoint_interval": 0})
            )
            training = {"timesteps": 9, "headless": True, "disable_progressbar": True}
            training["close_environment_at_exit"] = False
            SequentialTrainer(
                cfg=training, env=wrap_env(env, "gymnasium", verbose=False), agents=agent
            ).train()
    return tuple(f"{value:.2f}" for value in logged)


def wrapped_twice():
    import jax
    import jax.numpy as jnp
    from brax import envs
    from brax.training import acting

    class Steady(envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            return envs.State(jnp.zeros(1), jnp.zeros(1), jnp.zeros(()), jnp.zeros(()))

        def step(self, state, action):
            return state.replace(reward=jnp.ones_like(state.reward))

    envs.register_environment("steady", Steady)
    env = envs.create("steady", episode_length=1000)
    # What Brax's trainers do with the env that they are given.
    again = envs.training.wrap(env, episode_length=1000)
    evaluator = acting.Evaluator(
        again, lambda _: lambda obs, key: (obs, {}), 10, 1000, 1, jax.random.PRNGKey(0)
    )
    theirs = evaluator.run_evaluation(None, {})["eval/episode_reward"]
    return f"{theirs:g}", f"{rb.evaluate(lambda obs: obs, env, 10).summary().mean:g}"


def scrambled():
    loopback.start_ray()
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
    from ray.rllib.connectors.env_to_module import FlattenObservations

    theirs, ours = [], []

    class Watched(PPOTorchLearner):
        def compute_loss_for_module(self, *, batch, **others):
            theirs.append({"t", "eps_id"} <= set(batch))
            return super().compute_loss_for_module(batch=batch, **others)

    config = PPOConfig().environment(TwoStep).learners(learner_class=Watched)
    config.env_runners(
        num_env_runners=0,
        batch_mode="complete_episodes",
        env_to_module_connector=lambda *_, **__: FlattenObservations(),
    )
    config.training(
        train_batch_size_per_learner=10, minibatch_size=10, num_epochs=1
    ).build_algo().train()

    def look(iteration):
        rollout = iteration.rollout
        ours.append(rollout.t.tolist() == [0, 1] * 5 and set(rollout.obs[::2]) == {10})

    settings = {"steps": 10, "num_envs": 1, "rollout_steps": 10, "batch_mode": "complete_episodes"}
    rb.train("ppo", TwoStep, callback=look, progress=False, **settings)
    return tuple("yes" if answers[0] else "no" for answers in (theirs, ours))


def windows():
    from stable_baselines3 import PPO

    from rollbook.integrations.sb3 import RollbookCallback

    # Ten steps a rollout: ten one-step episodes, and then five of two steps.
    episodes = [[value] for value in range(10)] + [[0, value] for value in range(100, 150, 10)]
    model = PPO("MlpPolicy", Scripted(episodes), n_steps=10, batch_size=10)
    model.learn(20, callback=RollbookCallback("windows"))
    data = rb.read("windows")
    return (
        f"{data.scalars['rollout/ep_rew_mean'].values[1]:g}",
        f"{data.episodes.iteration(1).summary().mean:g}",
    )


CASES = [
    ("4 episodes end together: points in TensorBoard", "CleanRL's way", "torch", together, 4),
    ("Returns of -30, -4 and -10: the mean logged", "skrl", "skrl", mean_of_means, "-14.67"),
    ("1,000 steps of reward 1, wrapped twice: the score", "Brax", "brax", wrapped_twice, 1000),
    ("Can a batch be put back in order?", "RLlib", "ray", scrambled, "yes"),
    (
        "Returns of 100 to 140 after 0 to 9: this iteration's mean",
        "SB3",
        "stable_baselines3",
        windows,
        120,
    ),
]

if __name__ == "__main__":
    if importlib.util.find_spec("ray"):
        loopback.enter()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    lines = ["| Case | Peer | Theirs | Rollbook | Truth |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.chdir(folder)
        for case, peer, module, reproduce, truth in CASES:
            theirs, ours = (
                reproduce() if importlib.util.find_spec(module) else ("not installed", "")
            )
            lines.append(f"| {case} | {peer} | {theirs} | {ours} | {truth} |")
    print(*lines, sep="\n")
