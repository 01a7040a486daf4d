"""One-step envs with awkward observations or sources of chance. Stored runs name these."""

# ruff: noqa: NPY002 - One env draws from the global generator.

import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toys import Scripted


def unbounded(size=1, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, (size,), dtype)


class Guess(gym.Env):
    """Pays 1 if the action's sign matches the coin, which `show` turns into an observation."""

    def __init__(self, observations, show, actions=None):
        self.observation_space, self.show = observations, show
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin = int(self.np_random.integers(2))
        return self.show(self.coin), {}

    def step(self, action):
        assert self.action_space.contains(action)
        paid = float((np.ravel(action)[-1] > 0) == self.coin)
        return self.show(self.coin), paid, True, False, {"coin": self.coin, "side": "ht"[self.coin]}


def in_parts(own="state", others=("privileged_state",)):
    """Every part shows the coin."""
    keys = own, *others
    space = spaces.Dict({key: unbounded() for key in keys})
    return Guess(space, lambda coin: {key: np.float32([coin]) for key in keys})


def clock(start=1.7e9, gap=30, dtype="float64", continuous=False):
    """The coin is a small gap between two large times."""
    space = unbounded(1, dtype) if dtype == "float64" else spaces.Box(0, 2 * start, (1,), dtype)
    actions = spaces.Box(-1, 1, (1,)) if continuous else None
    return Guess(space, lambda coin: np.array([start + gap * coin], dtype), actions)


class GlobalDice(Scripted):
    """Pays a draw of the global generators, which it seeds when it is made or given a seed."""

    def __init__(self):
        super().__init__()
        self.seed_all(0)

    def seed_all(self, seed):
        random.seed(seed)
        np.random.seed(seed)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seed_all(seed)
        self.episodes = [[np.random.random() + random.random()]]
        return super().reset(seed=seed)
