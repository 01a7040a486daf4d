"""Gymnasium's vector envs, from 0.29 on."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rollbook.envs import infos
from rollbook.envs import wrappers as layers
from rollbook.envs.batching import with_final_rows
from rollbook.envs.driver import VectorDriver
from rollbook.envs.scoring import BatchScorer
from rollbook.envs.vector import Counts, VectorEnvAdapter
from rollbook.episodes.columns import Column, StepView
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array

VERSION = tuple(int(part) for part in gymnasium.__version__.split(".")[:2])
_MODES = {"nextstep": "next_step", "samestep": "same_step", "disabled": "disabled"}


def normalised_mode(mode: Any) -> str | None:
    return _MODES.get(str(getattr(mode, "value", mode)).lower().replace("_", ""))


def declared_autoreset(env: Any) -> str:
    # The attribute comes first: before 1.4, envs of one class share the metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return normalised_mode(mode) or ("same_step" if VERSION < (1, 0) else "next_step")


class GymVector(VectorEnvAdapter):
    def __init__(self, env: Any):
        super().__init__(env)
        self._base = base = env.unwrapped
        self.num_envs = base.num_envs
        self.observation_space = _outermost(env, "single_observation_space")
        self.action_space = _outermost(env, "single_action_space")
        self.autoreset = declared_autoreset(env)
        outer = layers.wrapper_names(env)
        if self.autoreset == "disabled" or (
            self.autoreset == "same_step" and (1, 1) <= VERSION < (1, 4)
        ):
            # There, the vector recorder loses steps.
            outer = [name for name in outer if not layers.is_recorder(name)]
        self.each = [layers.Layers.of(outer + names) for names in self.inner_names()]
        self.reward = layers.weakest(self.each)
        self._vector_record = self.each[0].uses_record and any(map(layers.is_recorder, outer))
        self.each *= self.num_envs // len(self.each)
        self._scorer = BatchScorer.of(self.each)
        self.marks_idle = self._scorer is not None
        self._done = np.zeros(self.num_envs, bool)
        self._between_lives = np.zeros(self.num_envs, bool)

    def inner_names(self) -> list[list[str]]:
        if layers.is_gymnasium(self._base, "SyncVectorEnv"):
            return [layers.wrapper_names(env) for env in self._base.envs]
        if layers.is_gymnasium(self._base, "AsyncVectorEnv"):
            return layers.names_in(self._base.call("__str__"))
        return [[]]

    def counts(self, result: Any) -> Counts:
        _, rewards, terminated, truncated, info = result
        if self._scorer is None:
            return Counts(rewards, terminated, truncated)
        rewards, terminated, truncated = map(to_host, (rewards, terminated, truncated))
        idle = self._done if self.autoreset == "next_step" else np.zeros(self.num_envs, bool)
        self._done = done = (terminated | truncated) & ~idle
        played = np.where(idle, 0, rewards)
        lives = info.get("lives") if isinstance(info, Mapping) else None
        ending = partial(infos.ending, info)
        score, over = self._scorer.read(played, done, truncated, ending, lives)
        self._between_lives = done & ~over
        return Counts(score, terminated & over, over, idle=idle if idle.any() else None)

    def view(self, result: Any, actions: Any) -> StepView:
        obs, rewards, terminated, truncated, info = result
        if VERSION < (1, 0) and isinstance(info, Mapping):
            info = infos.with_inner_dicts_batched(info)
        if self.autoreset == "same_step" and np.any(ended := np.logical_or(terminated, truncated)):
            envs = ended.nonzero()[0].tolist()
            finals = [infos.final_obs(info, env) for env in envs]
            obs = with_final_rows(obs, self.observation_space, envs, finals)
            info = infos.with_finals(info, ended)
        return StepView(obs, actions, rewards, terminated, truncated, info)

    def after_reset(self, mask: Array | None, result: Any) -> tuple[Array | None, Array | None]:
        # Gymnasium's native envs, and all before 1.1, ignore the mask and reset everything.
        own = type(self._base).__module__.startswith("gymnasium.")
        if mask is None or (own and not hasattr(self._base, "autoreset_mode")):
            mask = np.ones(self.num_envs, bool)
        restarted = mask & ~self._between_lives
        self._done, self._between_lives = self._done & ~mask, self._between_lives & ~mask
        if self._scorer is None:
            return restarted, None
        # A vector recorder wipes every env's total at any reset.
        return restarted, self._scorer.restart(restarted) | (~mask & self._vector_record)

    def mid_episode(self) -> Array:
        if all(each.has_limit for each in self.each):
            return np.array(self._base.call("get_wrapper_attr", "_elapsed_steps"), bool)
        steps = getattr(self._base, "steps", None)
        known = steps is not None and np.shape(steps) == (self.num_envs,)
        return to_host(steps) != 0 if known else np.ones(self.num_envs, bool)

    def time_limit(self) -> int | None:
        if layers.is_gymnasium(self._base, "SyncVectorEnv"):
            return layers.time_limit(self._base.envs[0])
        if all(each.has_limit for each in self.each):
            return int(self._base.call("get_wrapper_attr", "_max_episode_steps")[0])
        return getattr(self._base, "max_episode_steps", None)

    def driver(self, columns: Mapping[str, Column], *, owned: bool) -> VectorDriver:
        return VectorDriver(self, columns, owned=owned)


def _outermost(env: Any, name: str) -> Any:
    """An attribute that 0.29's plain wrappers would forward only with a warning."""
    return next(
        getattr(layer, name)
        for layer in layers.walk(env)
        if name in vars(layer) or hasattr(layer.__class__, name)
    )
