"""Single envs, stepped one after another and reset by Rollbook."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from rollbook.envs.batching import action_mask_in, check_shapes, stacker, unstack
from rollbook.envs.protocol import HostEnvs, Start, Step
from rollbook.envs.repeat import over_repeats
from rollbook.envs.scoring import Scorer
from rollbook.envs.wrappers import walk
from rollbook.episodes.columns import Column, StepView
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.errors import InputError


class SerialEnvs(HostEnvs):
    """No reset-only rows, true final observations, and a seed per episode when asked."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        scorers: Sequence[Scorer | None],
        reward: Reward,
        columns: Mapping[str, Column],
        action_repeat: int = 1,
        *,
        owned: bool = True,
    ):
        self.envs = self.originals = envs
        self.num_envs = len(envs)
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        self.reward = reward
        self._scorers = scorers if any(scorers) else ()
        self._columns = columns
        self._repeat = action_repeat
        self._owned = owned
        self._stack = stacker(self.observation_space)
        self._seeds: Any = itertools.repeat(None)
        self.origins: list[Any] = [None] * len(envs)  # What each env's episode began from.
        self._obs: list[Any] = [None] * len(envs)
        self._masks: list[Any] = [None] * len(envs)
        self._mask_methods = [_mask_method(env) for env in envs]

    def reset(self, seed: int, *, seed_each_episode: bool = False) -> Start:
        later = seed + self.num_envs
        self._seeds = itertools.count(later) if seed_each_episode else itertools.repeat(None)
        return self.restart({index: seed + index for index in range(self.num_envs)})

    def restart(self, origins: Mapping[int, Any]) -> Start:
        """Begin these envs' episodes, each from a seed or from a state of its generator."""
        for index, origin in origins.items():
            env, seeded = self.envs[index], isinstance(origin, int)
            if self._scorers and (scorer := self._scorers[index]):
                scorer.restart()
            if origin and not seeded:
                if self._obs[index] is None:  # Some envs make their generator when first seeded.
                    env.reset(seed=0)
                env.unwrapped.np_random.bit_generator.state = origin
            obs, info = env.reset(seed=origin if seeded else None)
            self._obs[index], self.origins[index] = obs, origin
            self._masks[index] = self._mask(index, obs, info)
        check_shapes("the env's observation", self._obs[0], self.observation_space, ())
        return Start(self._stack(self._obs), self._action_mask())

    def step(self, actions: Any, active: Array | None = None) -> Step:
        count, observations = self.num_envs, self._obs
        masks = None if self._masks[0] is None else self._masks
        rewards: list[Any] = [0.0] * count
        terminations, truncations = [False] * count, [False] * count
        plain = not self._scorers and not self._columns and self._repeat == 1
        scores, game_overs = (None, None) if plain else ([0.0] * count, [False] * count)
        values = {name: np.full(count, None) for name in self._columns}
        finals, final_masks = {}, {}
        choices = unstack(actions, count)
        for index in range(count) if active is None else active.nonzero()[0].tolist():
            env = self.envs[index]
            if scores is None or game_overs is None:
                obs, reward, terminated, truncated, info = env.step(choices[index])
                over = True
            else:
                result, scores[index], over = self._full_step(index, choices[index], values)
                obs, reward, terminated, truncated, info = result
                game_overs[index] = over
            rewards[index] = reward if type(reward) is float else _number(reward)
            if terminated or truncated:
                terminations[index], truncations[index] = bool(terminated), bool(truncated)
                # The reset may write into the same array.
                finals[index] = obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)
                if masks:
                    mask = self._mask(index, obs, info) if truncated else None
                    final_masks[index] = masks[index] if mask is None else mask
                # A finished env waits for its seed, as lives wrappers swallow a second reset.
                if not over:
                    obs, info = env.reset()
                elif active is None:
                    self.origins[index] = _generator_state(env)
                    obs, info = env.reset(seed=next(self._seeds))
            observations[index] = obs
            if masks and (mask := self._mask(index, obs, info)) is not None:
                masks[index] = mask
        try:
            next_obs = batch = self._stack(observations)
        except (ValueError, KeyError, TypeError):
            for obs in observations:
                check_shapes("the env's observation", obs, self.observation_space, ())
            raise
        if finals:
            next_obs = self._stack([finals.get(i, obs) for i, obs in enumerate(observations)])
        flags = terminations, truncations, scores, game_overs
        mask = next_mask = self._action_mask()
        if masks and finals:
            next_mask = np.array([final_masks.get(i, own) for i, own in enumerate(masks)], bool)
        return Step(batch, next_obs, rewards, *flags, None, values, mask, next_mask)

    def close(self) -> None:
        for env in self.envs if self._owned else ():
            env.close()

    def _mask(self, index: int, obs: Any, info: Any) -> Array | None:
        method = self._mask_methods[index]
        return action_mask_in(obs, {"action_mask": method()} if method else info)

    def _action_mask(self) -> Array | None:
        return None if self._masks[0] is None else np.array(self._masks, bool)

    def _full_step(self, index: int, action: Any, values: Any) -> tuple[Any, float, bool]:
        """One agent step, with repeats, scoring and columns: (result, score, game over)."""
        total = score = 0.0
        for repeat in range(self._repeat):
            obs, reward, terminated, truncated, info = self.envs[index].step(action)
            earned = reward = _number(reward)
            over = done = bool(terminated or truncated)
            if self._scorers and (scorer := self._scorers[index]):
                earned, over = scorer.read(reward, done, truncated, info)
            total, score = total + reward, score + earned
            view = StepView(obs, action, reward, terminated, truncated, info)
            for name, column in self._columns.items():
                value, before = _one_value(name, column.read(view)[0]), values[name][index]
                if value is not None:
                    merged = before is not None
                    value = over_repeats(column, before, value, repeat, np) if merged else value
                    values[name][index] = value
            if done:
                break
        return (obs, total, terminated, truncated, info), score, over


def _generator_state(env: Any) -> Any:
    generator = getattr(env.unwrapped, "np_random", None)
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None


def _mask_method(env: Any) -> Any:
    """The outermost `action_masks()`, as envs written for SB3's MaskablePPO have."""
    return next((e.action_masks for e in walk(env) if hasattr(type(e), "action_masks")), None)


def _number(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise InputError(f"the env's reward must be one number, not {reward!r}") from None


def _one_value(name: str, value: Any) -> Any:
    if np.size(value) != 1:
        raise InputError(f"column {name!r} must be one value a step, not shape {np.shape(value)}")
    return value.item() if hasattr(value, "item") else value
