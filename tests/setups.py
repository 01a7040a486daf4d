"""Seeded setups: a stack of wrappers, a vector env around it, and a way into Rollbook."""

import importlib.util
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from toys import HAS_MODES, MODES, vector
from witness import Dying, Ending, Game, Listed, Paying, Repeating, Settling, Witness

HAS_SB3, HAS_JAX = (importlib.util.find_spec(name) for name in ("stable_baselines3", "jax"))
if HAS_SB3:
    from stable_baselines3.common import atari_wrappers as atari
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.monitor import Monitor

NAMES = (
    *("Bonus", "RewardLogger", "ClipReward", "BatteryLife", "EpisodicLifeEnv", "Monitor"),
    *("RecordEpisodeStatistics", "TimeLimit", "NormalizeObservation", "Autoreset", "Mine"),
)


@dataclass
class Part:
    name: str
    wrap: Callable
    kind: str = "neutral"  # Or "recorder", "normaliser", "ends", or "shapes" for all that may.
    pay: Callable | None = (
        float  # For a vector wrapper: what it makes of a reward, if that is known.
    )


def renamed(rng, kind):
    return type(rng.choice(NAMES), (kind,), {})


def home_made(rng, base, kind, **options):
    made = renamed(rng, base)
    about = ", ".join(
        f"{key}={getattr(value, '__name__', value)}" for key, value in options.items()
    )
    return Part(f"{made.__name__}:{base.__name__}({about})", partial(made, **options), kind)


def library(wrapper, kind="neutral", **options):
    return Part(wrapper.__name__, partial(wrapper, **options), kind)


def bonus(reward):
    return reward + 5


def halved(reward):
    return reward / 2


def unchanged(reward):
    return reward


def single_part(rng, below):
    # A Monitor refuses steps past the end, and past a wrapper's end there are two true scores.
    ended = any(part.name in ("Monitor", "TimeLimit") or part.kind == "ends" for part in below)
    careless = not ended and rng.random() < 0.4
    pay = rng.choice([bonus, halved, np.sign])
    parts = [
        home_made(rng, Paying, "shapes", pay=pay),
        home_made(rng, Paying, "neutral", pay=unchanged),
        home_made(rng, gym.Wrapper, "neutral"),
        home_made(rng, Settling, "shapes"),
        home_made(rng, Ending, "ends", steps=rng.randint(2, 8), terminates=rng.random() < 0.7),
        home_made(rng, Dying, "shapes", goes_on=rng.random() < 0.7),
        home_made(rng, Repeating, "shapes" if careless else "neutral", times=2, careless=careless),
        library(wrappers.TimeLimit, max_episode_steps=rng.randint(3, 10)),
        library(wrappers.OrderEnforcing),
        library(wrappers.NormalizeReward, "shapes"),
        library(wrappers.NormalizeObservation, "normaliser"),
        Part("TransformReward", lambda env: wrappers.TransformReward(env, pay), "shapes"),
    ]
    if HAS_MODES:
        key = f"episode{len(below) or ''}"
        parts += [library(wrappers.RecordEpisodeStatistics, "recorder", stats_key=key)] * 3
        parts.append(library(wrappers.ClipReward, "shapes", min_reward=-1, max_reward=1))
    elif not any(part.kind == "recorder" for part in below):
        parts += [library(wrappers.RecordEpisodeStatistics, "recorder")] * 3
    if HAS_SB3:
        parts += [library(Monitor, "recorder")] * 2
        parts += [library(atari.MaxAndSkipEnv, skip=2), library(atari.ClipRewardEnv, "shapes")]
        parts += [library(atari.EpisodicLifeEnv, "shapes"), library(atari.FireResetEnv, "shapes")]
        parts.append(library(atari.NoopResetEnv, "shapes", noop_max=2))
    return rng.choice(parts)


def gymnasium_vector_part(rng, mode, depth):
    kit, pay = wrappers.vector, rng.choice([bonus, halved, np.sign, unchanged])

    class VectorPaying(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, rewards, *rest = self.env.step(actions)
            rewards[:] = pay(rewards)
            return obs, rewards, *rest

    kind = "neutral" if pay is unchanged else "shapes"
    parts = [
        Part(f"VectorPaying({pay.__name__})", renamed(rng, VectorPaying), kind, pay),
        Part(f"TransformReward({pay.__name__})", lambda e: kit.TransformReward(e, pay), kind, pay),
        library(gym.vector.VectorWrapper),
    ]
    if mode is not None:  # These two ask for the mode themselves.
        parts.append(library(kit.RecordEpisodeStatistics, "recorder", stats_key=f"outer{depth}"))
    if mode == "next_step":
        parts.append(Part("NormalizeReward", kit.NormalizeReward, "shapes", None))
    return rng.choice(parts)


def sb3_vector_part(rng):
    pay = rng.choice([bonus, halved, np.sign, unchanged])

    class VecPaying(vec_env.VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            obs, rewards, *rest = self.venv.step_wait()
            return obs, pay(rewards), *rest

    kind = "neutral" if pay is unchanged else "shapes"
    return rng.choice(
        [
            Part(f"VecPaying({pay.__name__})", renamed(rng, VecPaying), kind, pay),
            library(vec_env.VecMonitor, "recorder"),
            library(vec_env.VecNormalize, "recorder", norm_obs=False),
            library(vec_env.VecCheckNan),
        ]
    )


@dataclass
class Setup:
    seed: int
    way: str
    batch: str
    mode: str
    declared: bool
    parts: list[Part]
    vector_parts: list[Part]
    applied: int  # How many of the parts Rollbook is to apply, as `wrappers`.
    num_envs: int
    tells_lives: bool
    sparse: bool
    gives_finals: bool
    loop: str
    logs: list[Path] = field(default_factory=list)

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        ways = {"track": 45, "evaluate": 16, "run.evaluate": 8, "collect": 19}
        way = pick(rng, ways | {"train": 5 * bool(HAS_JAX), "sb3": 7 * bool(HAS_SB3)})
        batches = {"dummy": 14 * bool(HAS_SB3), "subproc": 2 * bool(HAS_SB3)}
        if way != "sb3":
            batches |= {"single": 22, "sync": 26, "async": 5}
            batches |= {"listed": 8 * HAS_MODES, "hidden": 6 * HAS_MODES}
        if way not in ("sb3", "track"):
            batches |= {"function": 22, "registered": 8}
        batch = pick(rng, batches)
        mode = rng.choice(MODES) if batch in ("sync", "async", "listed", "hidden") else "same_step"
        if batch == "single":
            mode = "autoreset" if way == "track" and rng.random() < 0.25 else "disabled"
        declared = batch not in ("listed", "hidden") or rng.random() < 0.5
        parts, vector_parts = [], []
        for _ in range(rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 6])):
            parts.append(single_part(rng, parts))
        for depth in range(rng.choice([0, 0, 1, 2, 3])):
            if batch in ("dummy", "subproc"):
                vector_parts.append(sb3_vector_part(rng))
            elif batch in ("sync", "async", "listed", "hidden") and HAS_MODES:
                known = mode if batch in ("sync", "async") else None
                vector_parts.append(gymnasium_vector_part(rng, known, depth))
        named = batch in ("function", "registered", "single") and way != "track"
        applied = rng.randint(1, len(parts)) if named and parts and rng.random() < 0.4 else 0
        loop = rng.choice(["plain", "plain", "resets", "cap", "masked"])
        num_envs = 1 if batch == "single" else rng.randint(1, 3)
        flags = (rng.random() < share for share in (0.5, 0.3, 0.6))
        return cls(
            seed, way, batch, mode, declared, parts, vector_parts, applied, num_envs, *flags, loop
        )

    def __str__(self):
        names = [part.name for part in self.parts]
        names.insert(len(names) - self.applied, "|")
        outer = [part.name for part in self.vector_parts]
        mode = self.mode + "" * self.declared + ", undeclared" * (not self.declared)
        where = f"{self.num_envs} {self.batch} ({mode})"
        return f"{self.seed}: {self.way} ({self.loop}) of {' '.join(names)} in {where} {outer}"

    @property
    def mark(self):
        """How many of the parts lie beneath the place at which the score is to be taken."""
        kinds = [part.kind for part in self.parts]
        recorder = kinds.index("recorder") if "recorder" in kinds else len(kinds)
        return len(kinds) if self.batch == "hidden" else min(recorder, len(kinds) - self.applied)

    @property
    def scored_vector_parts(self):
        """The vector wrappers whose reward is the score."""
        if self.mark < len(self.parts):
            return []
        return list(itertools.takewhile(lambda part: part.kind != "recorder", self.vector_parts))

    def steps(self):
        """The functions that wrap an env, innermost first, with the witnesses among them."""
        steps = [part.wrap for part in self.parts]
        steps.insert(self.mark, partial(Witness, level="mark"))
        return [*steps, partial(Witness, level="top")]

    def maker(self):
        """A function that makes the next env, in the wrappers that Rollbook is not to apply."""
        self.logs.append(log := Path(f"env-{len(self.logs)}.log").absolute())
        log.touch()
        seed, steps = [self.seed, len(self.logs)], self.steps()
        steps = steps[: -self.applied - 1] if self.applied else steps

        def make():
            env = Game(log, seed, self.tells_lives, self.sparse)
            for wrap in steps:
                env = wrap(env)
            return env

        return make

    def options(self):
        return {"wrappers": self.steps()[-self.applied - 1 :]} if self.applied else {}

    def env(self):
        if self.batch in ("function", "registered"):
            return self._name() if self.batch == "registered" else lambda: self.maker()()
        makers = [self.maker() for _ in range(self.num_envs)]
        if self.batch == "single":
            resets_itself = getattr(wrappers, "Autoreset", None) or wrappers.AutoResetWrapper
            return resets_itself(makers[0]()) if self.mode == "autoreset" else makers[0]()
        if self.batch in ("sync", "async"):
            unshared = partial(gym.vector.AsyncVectorEnv, shared_memory=self.gives_finals)
            env = vector(
                makers, self.mode, unshared if self.batch == "async" else gym.vector.SyncVectorEnv
            )
        elif self.batch in ("listed", "hidden"):
            env = Listed(
                makers, self.mode, self.declared, self.batch == "hidden", self.gives_finals
            )
        elif self.batch == "dummy":
            env = vec_env.DummyVecEnv(makers)
        else:
            env = vec_env.SubprocVecEnv(makers, "fork")
        for part in self.vector_parts:
            env = part.wrap(env)
        return env

    def _name(self):
        gym.registry.pop("Generated-v0", None)
        gym.register(
            "Generated-v0", lambda: self.maker()(), order_enforce=False, disable_env_checker=True
        )
        return "Generated-v0"


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]
