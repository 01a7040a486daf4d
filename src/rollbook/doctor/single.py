"""Single and multi-agent envs as patients."""

import copy
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary

from rollbook.doctor.patient import (
    OPENING_STEPS,
    Patient,
    Row,
    fingerprint,
    is_standard,
    seeded,
)
from rollbook.doctor.spy import Spy
from rollbook.envs.adapters.old_gym import OldGym
from rollbook.envs.adapters.pettingzoo import check_parallel
from rollbook.envs.batching import action_mask_in, check_shapes, stacker
from rollbook.envs.hooks import Hooks
from rollbook.envs.scoring import ScoreProbe
from rollbook.envs.wrappers import WrapperStack, library_names, walk
from rollbook.trees import tree_map


class SinglePatient(Patient):
    def __init__(self, env: Any, beneath: object = None):
        """`beneath` is the layer that Rollbook would apply wrappers to, and take the score at."""
        *_, base = walk(env)
        stack = WrapperStack.of(env)
        self.wrappers, self.limits = stack.library_names, stack.limits
        in_spec = getattr(getattr(env, "spec", None), "max_episode_steps", None)
        self.declared_limit = in_spec or next(iter(self.limits), None)
        self.from_a_library = is_standard(base)
        self._env = OldGym(env)
        self._stack = stacker(self._env.observation_space)
        self._hooks = Hooks()
        self._spy = Spy(base, self._hooks)
        self._probe = ScoreProbe(self._env, self._hooks, beneath)
        self._marks_score = stack.recorded or beneath is not None
        self._lives: Any = None

    def reset(self, seed: int) -> Any:
        self._actions = seeded(copy.deepcopy(self._env.action_space), seed)
        obs, info = self._env.reset(seed=seed)
        check_shapes("the env's observation", obs, self._env.observation_space, ())
        mask, space = action_mask_in(obs, info), self._env.action_space
        if mask is not None and isinstance(space, Discrete):
            check_shapes("the action mask", mask, MultiBinary(int(space.n)), ())
        return self._stack([obs])

    def step(self) -> Row:
        self._spy.take()
        before = self._spy.steps
        obs, reward, terminated, truncated, info = self._env.step(self._actions.sample())
        inner_steps = self._spy.steps - before
        paid, starts, goes_on = self._spy.take(), {}, False
        held = _batch_of_one(obs)
        if terminated or truncated:
            resets, lives = self._spy.resets, info.get("lives")
            first, info = self._env.reset()
            # Either the reset never reached the env, or the env came back from it a life short.
            short = bool(lives) and info.get("lives") == lives < (self._lives or 0)
            goes_on = self._spy.resets == resets or short
            starts = {} if goes_on else {0: fingerprint(self._stack([first]))}
        self._lives, self.has_raw_score = (
            info.get("lives"),
            self._marks_score and not self._probe.shaped,
        )
        outcome = np.reshape(reward, 1), [terminated], [truncated]
        return Row(held, *outcome, starts, paid, goes_on, inner_steps=inner_steps)

    def opening(self, seed: int) -> list[bytes] | None:
        """As seen underneath, since a normaliser gives other values each time by design."""
        self._spy.shown, resets = [], self._spy.resets
        self.reset(seed)
        if self._spy.resets == resets:  # A lives wrapper has kept the game going.
            return None
        for _ in range(OPENING_STEPS):
            self.step()
        return self._spy.shown

    def close(self) -> None:
        self._hooks.close()


class TeamPatient(Patient):
    """A PettingZoo parallel env. Its observation is that of all agents."""

    def __init__(self, env: Any):
        check_parallel(env)
        self._env = env
        self.wrappers = library_names(env)
        self.from_a_library = is_standard(env.unwrapped)

    def reset(self, seed: int) -> Any:
        self._rng = np.random.default_rng(seed)
        return _batch_of_one(self._env.reset(seed=seed)[0])

    def step(self) -> Row:
        env = self._env
        obs, rewards, terminated, _, _ = env.step({a: self._action(a) for a in env.agents})
        over, held = not env.agents, _batch_of_one(obs)
        starts = {0: fingerprint(_batch_of_one(env.reset()[0]))} if over else {}
        ended = over and any(terminated.values())
        return Row(held, [sum(rewards.values())], [ended], [over and not ended], starts)

    def _action(self, agent: Any) -> Any:
        return seeded(self._env.action_space(agent), int(self._rng.integers(1 << 30))).sample()


def _batch_of_one(obs: Any) -> Any:
    return tree_map(lambda leaf: np.asarray(leaf)[None], obs)
