"""Gymnasium's vector envs, from 0.29 on."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rollbook.envs import layers
from rollbook.envs.batching import with_final_rows
from rollbook.envs.conventions import Convention, Counts
from rollbook.envs.driver import VectorDriver
from rollbook.envs.scoring import BatchScorer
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


class GymVector(Convention):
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
        self.layers, self.reward = self.each[0], layers.weakest(self.each)
        self._vector_record = self.layers.uses_record and any(map(layers.is_recorder, outer))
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
        score, over = self._scorer.read(played, done, truncated, partial(ending_info, info), lives)
        self._between_lives = done & ~over
        return Counts(score, terminated & over, over, idle=idle if idle.any() else None)

    def view(self, result: Any, actions: Any) -> StepView:
        obs, rewards, terminated, truncated, info = result
        if self.autoreset == "same_step" and np.any(ended := np.logical_or(terminated, truncated)):
            obs = self._final_obs(obs, info, ended)
            info = self._final_info(info, ended)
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

    def _final_obs(self, obs: Any, info: Any, ended: Array) -> Any:
        envs = ended.nonzero()[0].tolist()
        owns = [info[env] if isinstance(info, Sequence) else _of_env(info, env) for env in envs]
        finals = [own.get("final_obs", own.get("final_observation")) for own in owns]
        return with_final_rows(obs, self.observation_space, envs, finals)

    def _final_info(self, info: Any, ended: Array) -> Any:
        if isinstance(info, Sequence):
            return [ending_info(info, env) if end else info[env] for env, end in enumerate(ended)]
        finals = info.get("final_info")
        if finals is None:
            return info
        if not isinstance(finals, Mapping):  # 0.29 gives one dict per env.
            finals = _batched(list(finals))
        return _merged(ended, finals, info)


def _outermost(env: Any, name: str) -> Any:
    """An attribute that 0.29's plain wrappers would forward only with a warning."""
    return next(
        getattr(layer, name)
        for layer in layers.walk(env)
        if name in vars(layer) or hasattr(layer.__class__, name)
    )


def _of_env(info: Mapping[str, Any], env: int) -> dict[str, Any]:
    """One env's entries in a vector env's info."""
    own = {}
    for key, values in info.items():
        mask = info.get(f"_{key}")
        if not key.startswith("_") and (mask is None or mask[env]):
            if isinstance(values, Mapping):
                own[key] = _of_env(values, env)
            elif np.ndim(values):
                own[key] = values[env]
    return own


def ending_info(info: Any, env: int) -> dict[str, Any]:
    """The info of the step that ended this env's episode, plus a vector recorder's entry."""
    own = info[env] if isinstance(info, Sequence) else _of_env(info, env)
    if own.get("final_info") is None:
        return dict(own)
    records = {key: item for key, item in own.items() if isinstance(item, Mapping)}
    return {**records, **own["final_info"]}


def _batched(infos: list[Any]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for key in {key for info in infos if info for key in info}:
        items = [info.get(key) if info else None for info in infos]
        present = [item for item in items if item is not None]
        if any(isinstance(item, Mapping) for item in present):
            batch[key] = _batched(items)
        elif present:
            batch[key] = np.array([present[0] if item is None else item for item in items])
        batch[f"_{key}"] = np.array([item is not None for item in items])
    return batch


def _merged(ended: Array, finals: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    """`finals` for the envs that ended, whose entries in `info` come from their reset."""
    merged: dict[str, Any] = {}
    for key in {*finals, *info}:
        if key.startswith(("_", "final_obs", "final_info")):
            continue
        final, other = finals.get(key), info.get(key)
        if isinstance(final, Mapping) or isinstance(other, Mapping):
            merged[key] = _merged(ended, final or {}, other or {})
        elif final is None or other is None or np.shape(final) != np.shape(other):
            merged[key] = other if final is None else final
        else:
            merged[key] = np.where(ended.reshape((-1,) + (1,) * (np.ndim(final) - 1)), final, other)
        has_final = finals.get(f"_{key}", final is not None)
        merged[f"_{key}"] = np.where(ended, has_final, info.get(f"_{key}", other is not None))
    return merged
