"""Small envs with known answers, and helpers that many tests share."""

import importlib.util
import time
from importlib.metadata import version
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

HAS_MODES = hasattr(gym.vector, "AutoresetMode")
MODES = ["same_step", "next_step", "disabled"] if HAS_MODES else ["same_step"]


OLD_ENVPOOL = "envpool<1"


def needs(*modules):
    """Skips without these modules. "envpool" is EnvPool 1.x, and "envpool<1" is CleanRL's."""
    return pytest.mark.skipif(not all(map(_has, modules)), reason=f"needs {' '.join(modules)}")


def _has(module):
    name = module.partition("<")[0]
    if importlib.util.find_spec(name) is None:
        return False
    return name != "envpool" or version(name).startswith("0.") == (module == OLD_ENVPOOL)


needs_modes = pytest.mark.skipif(not HAS_MODES, reason="needs Gymnasium 1.1")


def vector(makers, mode="same_step", kind=gym.vector.SyncVectorEnv):
    if not HAS_MODES:
        return kind(makers)
    return kind(makers, autoreset_mode=gym.vector.AutoresetMode[mode.upper()])


def zeros(obs):
    """The policy that always takes action 0."""
    while isinstance(obs, dict | tuple):
        obs = next(iter(obs.values())) if isinstance(obs, dict) else obs[0]
    return np.zeros(len(obs), np.int64)


def play(envs, steps, mode="same_step"):
    """Step a vector env with action 0, resetting by mask where it does not reset itself."""
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(np.zeros(envs.num_envs, np.int64))
        if mode == "disabled" and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def eventually(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


class Scripted(gym.Env):
    """Plays the given episodes (lists of rewards) in a cycle. It observes (episode, t)."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, episodes=((1, 1, 1),), infos=None, ending="terminated"):
        self.episodes, self.infos, self.ending = episodes, infos, ending
        self.episode, self.t, self.calls = -1, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        number = self.episode % len(self.episodes)
        rewards, t = self.episodes[number], min(self.t, len(self.episodes[number]) - 1)
        info = dict(self.infos[number][t]) if self.infos else {}
        self.t, self.calls = self.t + 1, self.calls + 1
        done = self.t >= len(rewards)
        flags = done and self.ending != "truncated", done and self.ending != "terminated"
        return np.array([self.episode, self.t], np.float32), float(rewards[t]), *flags, info


class Counting(gym.Env):
    """Random lengths and rewards. Every instance notes its own finished episodes in `truth`."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    truth: ClassVar[list] = []

    def __init__(self, longest=9):
        self.longest = longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length, self.t, self.total = int(self.np_random.integers(1, self.longest + 1)), 0, 0.0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        reward = float(self.np_random.integers(-8, 24)) / 4
        self.t, self.total = self.t + 1, self.total + reward
        done = self.t == self.length
        if done:
            self.truth.append((self.total, self.t))
        flags = done and self.t % 2 == 0, done and self.t % 2 == 1
        return self.np_random.random(2, np.float32), reward, *flags, {}


def pairs(episodes):
    return sorted(zip(episodes.returns.tolist(), episodes.lengths.tolist(), strict=True))


class TwoStep(gym.Env):
    """First observes 10, then the action taken. Pays 0, then the action."""

    observation_space = spaces.Discrete(11)
    action_space = spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 10, {}

    def step(self, action):
        self.t += 1
        return int(action), float(action) if self.t == 2 else 0.0, self.t == 2, False, {}


class Target(gym.Env):
    """One step. Pays more the nearer the action is to `goal`. Observations are large."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Box(100, 200, (1,), np.float32)

    def __init__(self, goal=170.0):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(1000, 50, 1).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), -abs(float(action[0]) - self.goal), True, False, {}


class ScaleReward(gym.RewardWrapper):
    def __init__(self, env, factor=0.1):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor


class Constant(gym.Env):
    """One blank step that pays 1. Its value is 1, or 1 / (1 - gamma) if it times out."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, ending="terminated", continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.flags = ending == "terminated", ending == "truncated"

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, *self.flags, {}


class Cue(gym.Env):
    """Shows one of two cues, then nothing for `delay` steps. The last action must match it."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, delay=0, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.show(2 * self.cue - 1), {}

    def step(self, action):
        self.t += 1
        done = self.t > self.delay
        return self.show(0), float(done and (np.sum(action) > 0) == self.cue), done, False, {}

    def show(self, sign):
        return np.array([sign], np.float32)


class PixelCue(Cue):
    """The cue is the side on which a bright square lies, at any height."""

    def __init__(self, side=16, continuous=False):
        super().__init__(0, continuous)
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)

    def show(self, sign):
        image = np.zeros(self.observation_space.shape, np.uint8)
        size = len(image) // 4
        top, left = self.np_random.integers(3 * size), 3 * size * (sign > 0)
        image[top : top + size, left : left + size] = 255 * abs(sign)
        return image
