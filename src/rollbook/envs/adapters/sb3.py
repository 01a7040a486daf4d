"""Stable-Baselines3's `VecEnv`: resets within the step, one `done`, and a list of infos."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.envs import wrappers as layers
from rollbook.envs.adapters.old_gym import as_gymnasium_space
from rollbook.envs.batching import with_final_rows
from rollbook.envs.driver import VectorDriver
from rollbook.envs.scoring import BatchScorer
from rollbook.envs.vector import Counts, VectorEnvAdapter
from rollbook.episodes.columns import Column, StepView
from rollbook.episodes.table import Array


class VecEnv(VectorEnvAdapter):
    autoreset = "same_step"

    @staticmethod
    def accepts(env: Any) -> bool:
        return layers.comes_from(env, "stable_baselines3") and hasattr(env, "step_wait")

    def __init__(self, env: Any):
        super().__init__(env)
        self.num_envs = env.num_envs
        self.observation_space = as_gymnasium_space(env.observation_space)
        self.action_space = as_gymnasium_space(env.action_space)
        *wrappers, self._base = layers.walk(env)
        names = layers.wrapper_names(env)
        # The innermost VecNormalize keeps the reward that it was given, which hides all above it.
        depths = [depth for depth, name in enumerate(names) if "VecNormalize" in name.split()]
        self._normaliser = wrappers[depths[-1]] if depths else None
        recorded_above = depths and any(map(layers.is_recorder, names[: depths[-1]]))
        names = names[depths[-1] + 1 :] if depths else names
        inner: list[list[str]] = [[]] * self.num_envs
        if hasattr(self._base, "envs"):
            inner = [layers.wrapper_names(each) for each in self._base.envs]
        elif hasattr(self._base, "remotes"):
            inner = layers.names_in(self._base.env_method("__str__"))
        stacks = [names + own for own in inner]
        if recorded_above:  # That VecMonitor overwrites every record with a normalised total.
            stacks = [[name for name in stack if not layers.is_recorder(name)] for stack in stacks]
        each = [layers.Layers.of(stack) for stack in stacks]
        self._limited = all(own.has_limit for own in each)
        self.reward, self._scorer = layers.weakest(each), BatchScorer.of(each)

    def counts(self, result: Any) -> Counts:
        _, rewards, terminated, truncated, infos = _five_values(result)
        if self._normaliser is not None:
            rewards = self._normaliser.get_original_reward()
        if self._scorer is None:
            return Counts(rewards, terminated, truncated)
        lives = [info.get("lives") for info in infos] if "lives" in infos[0] else None
        done = terminated | truncated
        score, over = self._scorer.read(rewards, done, truncated, infos.__getitem__, lives)
        return Counts(score, terminated & over, over)

    def view(self, result: Any, actions: Any) -> StepView:
        obs, rewards, terminated, truncated, infos = _five_values(result)
        envs = np.flatnonzero(terminated | truncated).tolist()
        finals = [infos[env].get("terminal_observation") for env in envs]
        obs = with_final_rows(obs, self.observation_space, envs, finals)
        return StepView(obs, actions, rewards, terminated, truncated, infos)

    def after_reset(self, mask: Array | None, result: Any) -> tuple[Array | None, Array | None]:
        return None, self._scorer.restart(np.ones(self.num_envs, bool)) if self._scorer else None

    def mid_episode(self) -> Array:
        if not self._limited:
            return super().mid_episode()
        return np.array(self._base.env_method("get_wrapper_attr", "_elapsed_steps"), bool)

    def time_limit(self) -> int | None:
        if not self._limited:
            return None
        return int(self._base.env_method("get_wrapper_attr", "_max_episode_steps", indices=0)[0])

    def driver(self, columns: Mapping[str, Column], *, owned: bool) -> VectorDriver:
        return _Driver(self, columns, owned=owned)


class _Driver(VectorDriver):
    def _reset_env(self, seed: int) -> Any:
        self.env.seed(seed)
        return self.env.reset(), {}

    def _step_env(self, actions: Any) -> Any:
        return _five_values(self.env.step(actions))


def _five_values(result: Any) -> Any:
    if len(result) == 5:
        return result
    obs, rewards, dones, infos = result
    truncated = np.zeros(len(dones), bool)
    ended = dones.nonzero()[0].tolist()
    for env in ended:
        truncated[env] = infos[env].get("TimeLimit.truncated", False)
    return obs, rewards, dones & ~truncated if ended else dones, truncated, infos
