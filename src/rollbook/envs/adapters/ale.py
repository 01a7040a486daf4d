"""ale-py's `AtariVectorEnv`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rollbook.envs.adapters.gymnasium import declared_autoreset
from rollbook.envs.adapters.pools import AtariSignal, Pool, PoolEnvs
from rollbook.envs.config import EnvConfig, checked_call
from rollbook.envs.infos import VectorStep
from rollbook.envs.vector import Counts, Restart
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError, require, unknown

FRAME_SKIP = 4
FRAME_LIMIT = "max_num_frames_per_episode"


def frame_skip(config: EnvConfig) -> int:
    return config.repeat(config.env_kwargs.get("frameskip"), FRAME_SKIP)


def by_name(name: str, config: EnvConfig, num_envs: int) -> PoolEnvs:
    """The standard preprocessing: 84 by 84, grey, 4 frames skipped and 4 stacked, no-op starts."""
    make = require("ale_py.vector_env", "atari").AtariVectorEnv
    if name not in gymnasium.registry:
        raise unknown("env", name, gymnasium.registry)
    skip = frame_skip(config)
    keywords = {**gymnasium.spec(name).kwargs, **config.env_kwargs, "frameskip": skip}
    if config.max_episode_steps:
        if frames := config.env_kwargs.get(FRAME_LIMIT):
            config.limit(math.ceil(frames / skip))
        keywords[FRAME_LIMIT] = config.max_episode_steps * skip
    signal = AtariSignal.take(keywords, "reward_clipping", "episodic_life", "life_loss_info")
    env = checked_call(make, **keywords, num_envs=num_envs, reward_clipping=False)
    env.spec = dataclasses.replace(gymnasium.spec(name), kwargs=keywords)  # As `make_vec` would.
    return PoolEnvs(AleVector(env, env, raw=True), config.columns, owned=True, signal=signal)


class AleVector(Pool):
    """The env tells neither its options nor its raw reward, so both are read from its behaviour."""

    def __init__(self, env: Any, core: Any, *, raw: bool = False):
        super().__init__(env, core, core.num_envs)
        self.batch_size = core.batch_size
        self.autoreset = declared_autoreset(core)
        options = core.spec.kwargs if core.spec else {}
        # Clipping is the env's default, so it is assumed until a larger reward disproves it.
        self.clips = not raw and options.get("reward_clipping", True)
        self.restarts_at_deaths = bool(options.get("episodic_life"))
        self._plain = raw or (bool(options) and not options.get("life_loss_info"))
        self._frames = np.zeros(self.num_envs, np.int64)
        self._lives = np.zeros(self.num_envs, np.int64)
        self._awaits_reset = np.zeros(self.num_envs, bool)
        self._lost_life = np.zeros(self.num_envs, bool)
        self.must_play_whole_games = False

    @property
    def reward(self) -> Reward:
        return "shaped" if self.clips or self.restarts_at_deaths else "raw"

    def counts(self, step: VectorStep) -> Counts:
        _, rewards, terminated, truncated, info = step
        ids, frames, lives = info["env_id"], info["episode_frame_number"], info["lives"]
        rewound, idle, restarted = frames <= self._frames[ids], self._awaits_reset[ids], None
        over = (terminated | truncated) & ~idle
        if self.autoreset == "same_step":
            over &= rewound  # A game that has ended already shows its successor's frame.
        elif not self._plain:
            if (surprise := self._lost_life[ids] & rewound).any():
                # `episodic_life=True` starts a new game at the first death.
                self.restarts_at_deaths = self._plain = True
                if self.must_play_whole_games:  # The game ended a row ago, which only now shows.
                    raise InputError(
                        "this env starts a new game at the first death, so it has no whole games; "
                        "make it with episodic_life=False, or give Rollbook its name"
                    )
                restarted = Restart(np.isin(np.arange(self.num_envs), ids[surprise]))
                idle = idle | surprise
            lost = over & ~truncated & (lives > 0) & (lives < self._lives[ids]) & (not self._plain)
            self._lost_life[ids] = lost
            over &= ~lost
        self._awaits_reset[ids] = over & (self.autoreset == "next_step")
        self._frames[ids], self._lives[ids] = frames, lives
        self.clips = self.clips and not (np.abs(rewards) > 1).any()
        return Counts(rewards, terminated & over, over, self.env_ids(info), idle, None, restarted)

    def prepare_to_play(self) -> None:
        self.must_play_whole_games = True

    def after_reset(self, mask: Array | None, result: Any) -> Restart:
        mask = np.ones(self.num_envs, bool) if mask is None else mask
        # In an async pool, the rows that this reset did not return come with later steps.
        self._awaits_reset[mask], self._lost_life[mask] = result is not None, False
        if result is not None:
            info: Mapping[str, Any] = result[1]
            rows = mask[info["env_id"]]
            ids = info["env_id"][rows]
            self._awaits_reset[ids] = False
            self._frames[ids] = info["episode_frame_number"][rows]
            self._lives[ids] = info["lives"][rows]
        return Restart(mask)

    def send(self, actions: Any, ids: Array) -> None:
        raise InputError("Rollbook plays ale-py's vector env only in sync; leave out batch_size")
