"""EnvPool, sync and async."""

import ctypes
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numpy as np

from rollbook.envs import infos
from rollbook.envs.adapters.pools import AtariSignal, Pool, PoolEnvs
from rollbook.envs.columns import asked_for
from rollbook.envs.config import EnvConfig
from rollbook.envs.infos import VectorStep
from rollbook.envs.protocol import Envs
from rollbook.envs.vector import Counts, Restart
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError, require, unknown
from rollbook.trees import tree_map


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
    signal, repeat, stack, columns = None, config.action_repeat or 1, 1, config.columns
    if "episodic_life" in options:
        signal, repeat = AtariSignal.take(keywords, "reward_clip", "episodic_life"), 1
        keywords["frame_skip"] = config.repeat(keywords.get("frame_skip"), options["frame_skip"])
    elif repeat > 1:
        if (columns := asked_for(columns)) or keywords.get("batch_size"):
            config.refuse("EnvPool repeats only in sync, and without columns", "action_repeat")
        stack = keywords.pop("frame_stack", 1) if from_pixels else 1

    def make(seed: int) -> EnvPool:
        """A pool's seeds are fixed when it is made."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            pool = envpool.make(name, "gymnasium", num_envs=num_envs, seed=seed, **keywords)
            pool = RepeatingPool(pool, repeat, stack) if repeat > 1 else pool
            return EnvPool(pool, pool)

    return NamedPool(make(0), columns, owned=True, signal=signal, remake=make)


class NamedPool(PoolEnvs):
    def seeded_once(self) -> Envs:
        pool: Any = self.adapter
        if not pool.compiles or isinstance(pool.core, RepeatingPool):
            return self
        from rollbook.envs.adapters.envpool_xla import XlaPool

        return XlaPool(pool, cast(Any, self._remake), self._columns, self._signal)


class EnvPool(Pool):
    autoreset = "next_step"

    def __init__(self, env: Any, core: Any):
        config = core.config
        super().__init__(env, core, config["num_envs"])
        self.batch_size = config["batch_size"] or self.num_envs
        self.has_own_score = "episodic_life" in config  # Only Atari has a raw channel.
        self._splits_lives = bool(config.get("episodic_life"))
        self._limit: int = config["max_episode_steps"]
        self.marks_idle = self._splits_lives or self.batch_size != self.num_envs
        self._done, self._lost_life = np.zeros((2, self.num_envs), bool)
        self._game_steps = np.zeros(self.num_envs, np.int64)  # Of games that are not over.
        self._restarts_at_deaths = False
        # The envs whose next row must show by its counter whether their episode is whole.
        self._unchecked: Array | None = np.ones(self.num_envs, bool)

    @property
    def reward(self) -> Reward:
        return "shaped" if self._restarts_at_deaths else "raw"

    @property
    def compiles(self) -> bool:
        """The XLA interface needs Linux, and JAX's x64 mode for any 64-bit array (as in MuJoCo)."""
        arrays = {**self.core.spec.state_array_spec, **self.core.spec.action_array_spec}
        narrow = all(np.dtype(array.dtype).itemsize <= 4 for array in arrays.values())
        return narrow and self.batch_size == self.num_envs and sys.platform == "linux"

    def counts(self, step: VectorStep) -> Counts:
        _, score, terminated, truncated, info = step
        ids, elapsed = info["env_id"], info["elapsed_step"]
        idle = partial = before = None
        if self.marks_idle or self._unchecked is not None:
            # A pool that was never reset, or that had just ended an episode, opens with reset rows.
            idle = elapsed == 0
        if self._unchecked is not None:
            partial, self._unchecked[ids] = self._unchecked[ids] & (elapsed > 1), False
            self._unchecked = self._unchecked if self._unchecked.any() else None
        if self._splits_lives:
            # After a lost life comes a dummy row, with `elapsed_step` as it was.
            idle, self._done[ids] = idle | self._done[ids], terminated | truncated
            terminated = terminated & (info["terminated"] != 0)
            if (rewound := elapsed < self._game_steps[ids]).any():
                before = self._restart(np.isin(np.arange(self.num_envs), ids[rewound]))
            goes_on = ~(terminated | truncated)
            self._game_steps[ids], self._lost_life[ids] = (
                elapsed * goes_on,
                self._done[ids] & goes_on,
            )
        score = info["reward"] if self.has_own_score else score
        return Counts(score, terminated, truncated, self.env_ids(info), idle, partial, before)

    def reset_mask(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Array | None:
        ids = arguments[0] if arguments else keywords.get("env_id")
        if ids is None:
            return super().reset_mask(arguments, keywords)
        return np.isin(np.arange(self.num_envs), ids)

    def after_reset(self, mask: Array | None, result: Any) -> Restart:
        began = np.ones(self.num_envs, bool) if mask is None else mask.copy()
        self._done &= ~began
        if self._splits_lives:  # In some versions, a reset goes on with a game that is not over.
            if not (info := infos.reset_values(result)[1]):
                began &= self._game_steps == 0
                self._check(began)
                return Restart(began)  # For the others, the next row tells.
            began[info["env_id"]] = info["elapsed_step"] == 0
        if self._unchecked is not None:
            self._unchecked &= ~began
        return self._restart(began)

    def _restart(self, began: Array) -> Restart:
        """A game that is reset at a lost life has ended there."""
        finished = began & self._lost_life
        self._game_steps[began], self._lost_life[began] = 0, False
        if not finished.any():
            return Restart(began)
        self._restarts_at_deaths = True
        return Restart(began, finished, np.zeros(self.num_envs))

    def mid_episode(self) -> Array:
        """The pool's counters come only with its rows, so each env's next row tells."""
        self._check(np.ones(self.num_envs, bool))
        return np.zeros(self.num_envs, bool)

    def _check(self, envs: Array) -> None:
        self._unchecked = envs.copy() if self._unchecked is None else self._unchecked | envs

    def time_limit(self) -> int | None:
        return self._limit

    def reset_env(self, seed: int) -> Any:
        return self.env.reset()

    def send(self, actions: Any, ids: Array) -> None:
        self.env.send(actions, ids)


class RepeatingPool:
    """Action repeat, since EnvPool's `frame_skip` sums rewards only in Atari.

    It passes for the sync pool inside it. Any stack is made here, of the frames that it returns.
    """

    def __init__(self, pool: Any, repeat: int, stack: int):
        self.pool, self.repeat, self._stack = pool, repeat, stack
        self._frames: Any = None
        space = pool.single_observation_space
        if stack > 1:
            bounds = (np.concatenate([bound] * stack) for bound in (space.low, space.high))
            space = type(space)(*bounds, dtype=space.dtype)
        self.single_observation_space = space

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)

    def reset(self) -> Any:
        obs, info = self.pool.reset()
        return self._stacked(obs, info), info

    def step(self, actions: Any) -> Any:
        obs, first, terminated, truncated, info = self.pool.step(actions)
        rewards = first.astype(np.float64)
        for _ in range(self.repeat - 1):
            going = np.flatnonzero(~(terminated | truncated) & (info["elapsed_step"] > 0))
            if not len(going):
                break
            new_obs, paid, *rest = self.pool.step(actions[going], going.astype(np.int32))
            ids = rest[-1]["env_id"]
            rewards[ids] += paid
            tree_map(
                lambda old, new, ids=ids: old.__setitem__(ids, new),
                (obs, terminated, truncated, info),
                (new_obs, *rest),
            )
        return self._stacked(obs, info), rewards, terminated, truncated, info

    def _stacked(self, obs: Any, info: Any) -> Any:
        if self._stack == 1:
            return obs
        frames = np.concatenate([obs] * self._stack, axis=1)
        if (goes_on := info["elapsed_step"] > 0).any():
            frames[goes_on, : -obs.shape[1]] = self._frames[goes_on, obs.shape[1] :]
        self._frames = frames
        return frames
