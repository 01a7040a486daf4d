"""Envs and wrappers for generated setups, and the truth about whatever was played in them.

Each env writes every step and reset to a file of its own: at the bottom, at the place where the
score is to be taken, and at the top. The episodes are worked out from that file alone.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Game(gym.Env):
    """Random rewards and lengths, with lives. It has what the usual Atari wrappers ask for."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, log, seed, tells_lives, sparse):
        self.file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.dice, self.tells_lives, self.sparse = np.random.default_rng(seed), tells_lives, sparse
        self.ale, self.games, self.left, self.t = self, 0, 0, 0

    def note(self, *event):
        os.write(self.file, f"{json.dumps(event)}\n".encode())

    def lives(self):
        return self.left

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if seed is None and not self.games else seed)
        self.games, self.left, self.t = self.games + 1, 3, 0
        self.length = int(self.dice.integers(1, 15))
        self.note("bottom", "reset", seed, None)
        return np.zeros(2, np.float32), {"game": self.games, **self.info()}

    def step(self, action):
        self.t += 1
        paid = not self.sparse or self.dice.random() < 0.3
        reward, over = paid * int(self.dice.integers(-8, 25)) / 4, self.t >= self.length
        terminated, truncated = over and self.length % 3 > 0, over and self.length % 3 == 0
        self.left = 0 if terminated else max(1, self.left - (self.dice.random() < 0.25))
        self.note("bottom", "step", reward, terminated, truncated)
        return np.float32([self.t, reward]), reward, terminated, truncated, self.info()

    def info(self):
        return {"lives": self.left} if self.tells_lives else {}

    def close(self):
        if self.file is not None:
            os.close(self.file)
        self.file = None


class Witness(gym.ObservationWrapper):
    """It overrides neither `step` nor `reset`, so Rollbook takes no notice of it."""

    def __init__(self, env, level):
        super().__init__(env)
        self.level = level

    def observation(self, obs):
        seen, note = sys._getframe(1).f_locals, self.unwrapped.note
        if "reward" in seen:
            flags = bool(seen["terminated"]), bool(seen["truncated"])
            note(self.level, "step", float(seen["reward"]), *flags)
        else:
            note(self.level, "reset", seen["seed"], seen["info"].get("game"))
        return obs


class Paying(gym.Wrapper):
    def __init__(self, env, pay):
        super().__init__(env)
        self.pay = pay

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, self.pay(reward), *rest


class Ending(gym.Wrapper):
    """Ends each episode after some steps, with either flag."""

    def __init__(self, env, steps, terminates):
        super().__init__(env)
        self.steps, self.terminates, self.used = steps, terminates, 0

    def reset(self, **options):
        self.used = 0
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.used += 1
        ends = self.used >= self.steps
        flags = (
            terminated or (ends and self.terminates),
            truncated or (ends and not self.terminates),
        )
        return obs, reward, *flags, info


class Dying(gym.Wrapper):
    """Ends an episode at each death. If it `goes_on`, only a game that is over is really reset."""

    def __init__(self, env, goes_on):
        super().__init__(env)
        self.goes_on, self.over = goes_on, True

    def reset(self, **options):
        if self.over or not self.goes_on:
            self.last = self.env.reset(**options)
        self.had = self.unwrapped.lives()
        return self.last

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.over, self.last = terminated or truncated, (obs, {})
        died, self.had = self.unwrapped.lives() < self.had, self.unwrapped.lives()
        return obs, reward, terminated or died, truncated, info


class Repeating(gym.Wrapper):
    """A `careless` one steps on past the end."""

    def __init__(self, env, times, careless):
        super().__init__(env)
        self.times, self.careless = times, careless

    def step(self, action):
        total, terminated, truncated = 0.0, False, False
        for _ in range(self.times):
            obs, reward, *flags, info = self.env.step(action)
            total, terminated, truncated = (
                total + reward,
                terminated or flags[0],
                truncated or flags[1],
            )
            if (terminated or truncated) and not self.careless:
                break
        return obs, total, terminated, truncated, info


class Settling(gym.Wrapper):
    """Its reset takes a step through its own `step`."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        obs, _, terminated, truncated, _ = self.step(0)
        return self.env.reset() if terminated or truncated else (obs, info)


class Listed(gym.vector.VectorEnv):
    """A home-made vector env. Its envs are `envs`, unless it hides them."""

    def __init__(self, makers, mode, declared, hidden, gives_finals):
        self.parts = [make() for make in makers]
        if not hidden:
            self.envs = self.parts
        self.num_envs, self.mode, self.gives_finals = len(makers), mode, gives_finals
        self.metadata = {"autoreset_mode": mode} if declared else {}
        self.single_observation_space = self.parts[0].observation_space
        self.single_action_space = self.parts[0].action_space
        batch = gym.vector.utils.batch_space
        self.observation_space = batch(self.single_observation_space, self.num_envs)
        self.action_space = batch(self.single_action_space, self.num_envs)
        self.obs, self.ended = [None] * self.num_envs, [False] * self.num_envs

    def reset(self, *, seed=None, options=None):
        mask, infos = (options or {}).get("reset_mask", [True] * self.num_envs), {}
        for env in np.flatnonzero(mask).tolist():
            self.obs[env], info = self.parts[env].reset(seed=None if seed is None else seed + env)
            self.ended[env], infos = False, self._add_info(infos, info, env)
        return np.array(self.obs), infos

    def step(self, actions):
        outcomes, infos = [], {}
        for env, part in enumerate(self.parts):
            if self.ended[env] and self.mode == "next_step":
                (obs, info), outcome = part.reset(), (0.0, False, False)
            else:
                obs, *outcome, info = part.step(actions[env])
            self.ended[env] = any(outcome[1:])
            if self.ended[env] and self.mode == "same_step":
                finals = {"final_obs": obs, "final_info": info}
                obs, reset_info = part.reset()
                info = reset_info | finals if self.gives_finals else info
            self.obs[env], infos = obs, self._add_info(infos, info, env)
            outcomes.append(outcome)
        return np.array(self.obs), *map(np.array, zip(*outcomes, strict=True)), infos

    def close(self, **_):
        for part in self.parts:
            part.close()


@dataclass
class Episode:
    seed: int | None  # The last that the env had been given when this episode began.
    game: int | None  # From the info of its reset.
    whole: bool = True  # Whether it began with a game.
    total: float = 0.0
    length: int = 0
    end: str = "open"  # Then "terminated", "truncated" or "cut".
    in_doubt: bool = False  # A wrapper has ended it, and no reset has shown whether for good.
    cut_by: int | None = None  # The seed of the reset that cut it.

    @property
    def scores(self):
        return self.whole and self.end in ("terminated", "truncated")


def episodes_in(log, level, pay=float):
    """An episode is one game of that level, in steps of the top, unless the top cuts it short."""
    episodes, now, seed = [], Episode(None, None), None
    over = was_reset = False
    unclaimed = late = 0.0  # Paid at that level since the top last returned; and before a reset.
    for line in Path(log).read_text().splitlines():
        where, kind, *values = json.loads(line)
        if where == level and kind == "reset":
            late, unclaimed, over, was_reset = late if was_reset else unclaimed, 0.0, False, True
        elif where == level and not over:
            unclaimed, over = unclaimed + pay(values[0]), any(values[1:])
        if where != "top":
            continue
        if kind == "step" and now.end != "open":  # An env that has ended is stepped again.
            continue
        if kind == "step":
            _, terminated, truncated = values
            now.total, now.length, unclaimed = now.total + unclaimed, now.length + 1, 0.0
            now.in_doubt = terminated and not (over or truncated)
            if truncated or (terminated and over):
                now.end = "terminated" if terminated else "truncated"
            continue
        seed = seed if values[0] is None else values[0]
        if now.in_doubt and not was_reset:
            now.in_doubt = False
            continue
        if now.in_doubt:
            now.total, now.end, now.in_doubt = now.total + late, "terminated", False
        elif now.end == "open":
            now.end, now.cut_by = "cut", values[0]
        episodes.append(now)
        whole = was_reset or (now.whole and not now.length)
        now, was_reset = Episode(seed, values[1], whole), False
    return [episode for episode in (*episodes, now) if episode.length]
