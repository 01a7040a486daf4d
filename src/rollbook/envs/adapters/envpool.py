"""EnvPool, sync and async."""

import ctypes
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, cast

import numpy as np

from rollbook.envs import infos
from rollbook.envs import wrappers as layers
from rollbook.envs.adapters.atari_signal import AtariSignal
from rollbook.envs.adapters.envpool_repeat import RepeatingPool
from rollbook.envs.adapters.pools import Pool, PoolDriver
from rollbook.envs.config import EnvConfig
from rollbook.envs.protocol import Envs
from rollbook.envs.scoring import BatchScorer
from rollbook.envs.vector import Counts
from rollbook.episodes.table import Array
from rollbook.errors import InputError, require, unknown


@cache
def _library() -> tuple[Any, bool]:
    """EnvPool, and whether it can draw. With the EGL that it ships, MuJoCo ends the process."""
    can_draw = sys.platform != "linux"
    if not can_draw and "envpool" not in sys.modules:
        with suppress(OSError):
            can_draw = bool(ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL))
    return require("envpool", "envpool"), can_draw


def check_can_draw_mujoco() -> None:
    if not _library()[1]:
        raise InputError(
            "EnvPool draws MuJoCo only if the system's EGL (libegl1 on Debian) is loaded first: "
            "install it, and leave importing envpool to Rollbook"
        )


def by_name(name: str, config: EnvConfig, num_envs: int) -> Envs:
    envpool, _ = _library()
    if name not in envpool.list_all_envs():
        raise unknown("env", config.env, (f"envpool/{each}" for each in envpool.list_all_envs()))
    config.refuse("EnvPool's envs take no wrappers", "wrappers")
    keywords = dict(config.env_kwargs)
    from_pixels = bool(keywords.get("from_pixels"))
    if from_pixels:
        check_can_draw_mujoco()
    try:
        options = envpool.make_spec(name, from_pixels=from_pixels).config._asdict()
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot make {config.env}: {error}") from None
    for key in keywords.keys() - options.keys() - {"from_pixels", "render_mode"}:
        raise unknown(f"argument of {config.env}:", key, options)
    for key in keywords.keys() & {"seed", "num_envs"}:
        raise InputError(f"give {key} as a setting of its own, not in env_kwargs")
    if "start_level" in options:
        config.refuse("Procgen's games keep their own limits", "max_episode_steps")
    if limit := config.limit(keywords.get("max_episode_steps")):
        keywords["max_episode_steps"] = limit
    signal, repeat, stack = None, config.action_repeat or 1, 1
    if "episodic_life" in options:
        signal, repeat = AtariSignal.take(keywords, "reward_clip", "episodic_life"), 1
        keywords["frame_skip"] = config.repeat(keywords.get("frame_skip"), options["frame_skip"])
    elif repeat > 1:
        if config.columns or keywords.get("batch_size"):
            config.refuse("EnvPool repeats only in sync, and without columns", "action_repeat")
        stack = keywords.pop("frame_stack", 1) if from_pixels else 1

    def make(seed: int) -> EnvPool:
        """A pool's seeds are fixed when it is made."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            pool = envpool.make(name, "gymnasium", num_envs=num_envs, seed=seed, **keywords)
            pool = RepeatingPool(pool, repeat, stack) if repeat > 1 else pool
            return EnvPool(pool, pool)

    return NamedPool(make(0), config.columns, owned=True, signal=signal, remake=make)


class NamedPool(PoolDriver):
    def seeded_once(self) -> Envs:
        pool: Any = self.adapter
        if not pool.compiles or isinstance(pool.base, RepeatingPool):
            return self
        from rollbook.envs.adapters.envpool_xla import XlaPool

        return XlaPool(pool, cast(Any, self._remake), self._columns, self._signal)


class EnvPool(Pool):
    autoreset = "next_step"
    counts_in_results = True

    def __init__(self, env: Any, base: Any):
        super().__init__(env, base)
        config = base.config
        self.batch_size = config["batch_size"] or self.num_envs
        self._atari = "episodic_life" in config
        self._splits_lives = bool(config.get("episodic_life"))
        self._limit: int = config["max_episode_steps"]
        self._fresh = True
        self._done = np.zeros(self.num_envs, bool)
        own = layers.Layers.of(layers.wrapper_names(env))
        in_sync = self.batch_size == self.num_envs
        may_use_record = in_sync and not self._atari
        self._scorer = BatchScorer.of([own] * self.num_envs) if may_use_record else None
        self.marks_idle = self._splits_lives or not in_sync or self._scorer is not None
        self.reward = own.reward if self._scorer else "shaped" if own.distorted else "seen"
        if self._atari or env is base:
            self.reward = "raw"

    @property
    def compiles(self) -> bool:
        """The XLA interface needs Linux, and JAX's x64 mode for any 64-bit array (as in MuJoCo)."""
        arrays = {**self.base.spec.state_array_spec, **self.base.spec.action_array_spec}
        narrow = all(np.dtype(array.dtype).itemsize <= 4 for array in arrays.values())
        return narrow and self.batch_size == self.num_envs and sys.platform == "linux"

    def counts(self, result: Any) -> Counts:
        _, score, terminated, truncated, info = result
        idle: Any = None
        if self.marks_idle or self._fresh:
            # A pool that was never reset, or that had just ended an episode, opens with reset rows.
            idle, self._fresh = info["elapsed_step"] == 0, False
        if self._splits_lives:
            # After a lost life comes a dummy row, with `elapsed_step` as it was.
            idle |= self._done[info["env_id"]]
            self._done[info["env_id"]] = terminated | truncated
            terminated = terminated & (info["terminated"] != 0)
        if self._scorer:
            done, ending = terminated | truncated, partial(infos.ending, info)
            score, _ = self._scorer.read(score * ~idle, done, truncated, ending, None)
        score = info["reward"] if self._atari else score
        return Counts(score, terminated, truncated, self.env_ids(info), idle)

    def reset_mask(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Array | None:
        ids = arguments[0] if arguments else keywords.get("env_id")
        if ids is None:
            return super().reset_mask(arguments, keywords)
        return np.isin(np.arange(self.num_envs), ids)

    def after_reset(self, mask: Array | None, result: Any) -> tuple[Array | None, Array | None]:
        restarted = np.ones(self.num_envs, bool) if mask is None else mask.copy()
        self._done &= ~restarted
        if self._splits_lives and result is not None:
            # There, a reset goes on with the game unless it is over.
            restarted[result[1]["env_id"]] = result[1]["elapsed_step"] == 0
        # A vector recorder wipes every env's total at any reset.
        return restarted, ~restarted if self._scorer else None

    def begun_before(self, result: Any) -> Array:
        info = result[-1]
        return np.isin(np.arange(self.num_envs), info["env_id"][info["elapsed_step"] > 1])

    def time_limit(self) -> int | None:
        return self._limit

    def reset_env(self, seed: int) -> Any:
        return self.env.reset()

    def send(self, actions: Any, ids: Array) -> None:
        self.env.send(actions, ids)
