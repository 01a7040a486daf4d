"""Tracking proxies for single and vector envs in Gymnasium's manner."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rollbook.envs.adapters.old_gym import final_values, five_values
from rollbook.envs.adapters.simulators import COUNTER
from rollbook.envs.monitor import DEAD, EpisodeMonitor
from rollbook.envs.proxy import Tracked
from rollbook.envs.scoring import Scorer
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.envs.wrappers import elapsed_steps
from rollbook.episodes.columns import StepView
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError

_FLAGS = np.array([False]), np.array([True])


class TrackedEnv(Tracked):
    __slots__ = ("_resetting", "_scorer", "_state")

    def __init__(self, env: Any, tracker: Tracker, scorer: Scorer | None):
        super().__init__(env, tracker)
        self._scorer, self._resetting = scorer, False
        self._state = "unseen"  # Then "playing", "between lives" or "over".

    def reset(self, *args: Any, **options: Any) -> Any:
        result = self._inner.reset(*args, **options)
        if self._state in ("playing", "unseen"):
            self._tracker.reset()
            if self._scorer and self._scorer.restart():
                self._tracker.mark_partial()
        self._state, self._resetting = "playing", False
        return result

    def step(self, action: Any, *args: Any, **options: Any) -> Any:
        if self._state != "playing":
            self._step_without_reset()
        try:
            result = self._inner.step(action, *args, **options)
        except BaseException:
            self._tracker.mark_partial()  # The step may have happened, unseen.
            raise
        obs, reward, terminated, truncated, info = final_values(five_values(result))
        view = None
        if self._tracker.columns:
            view = StepView(obs, action, reward, terminated, truncated, info)
        over = done = bool(terminated or truncated)
        if self._scorer and not self._resetting:
            reward, over = self._scorer.read(reward, done, truncated, info)
        self._resetting = done and self._tracker.autoreset == "next_step"
        score = np.array([reward]) if isinstance(reward, float | int) else reward
        self._tracker.step(score, _FLAGS[over and bool(terminated)], _FLAGS[over], view)
        if done and self._tracker.autoreset == "disabled":
            self._state = "over" if over else "between lives"
        return result

    def _step_without_reset(self) -> None:
        """Fine if the env has reset itself. Otherwise this is a dead env or an unseen start."""
        if self._state != "between lives" and elapsed_steps(self._inner) != 0:
            self._tracker.mark_partial()
            if self._state == "over":
                warnings.warn(DEAD, stacklevel=3)
        self._state = "playing"

    def _cut_episodes(self) -> None:
        self._state = "unseen"
        super()._cut_episodes()


class TrackedVector(Tracked):
    __slots__ = ("_actions", "_mask", "_watcher")

    def __init__(self, adapter: VectorEnvAdapter, tracker: Tracker):
        super().__init__(adapter.env, tracker)
        self._watcher = EpisodeMonitor(adapter, tracker)
        self._actions: Any = None
        self._mask: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == COUNTER:  # A trainer is spreading the envs' episodes out.
            self._watcher.before_counters_change()
        super().__setattr__(name, value)

    def reset(self, *args: Any, **options: Any) -> Any:
        mask = self._watcher.adapter.reset_mask(args, options)
        return self._watcher.note_reset(mask, self._inner.reset(*args, **options))

    def step(self, actions: Any, *args: Any, **options: Any) -> Any:
        watcher = self._watcher
        if not watcher.started or watcher.dead is not None:
            watcher.before_step()
        try:
            result = self._inner.step(actions, *args, **options)
        except BaseException:
            self._tracker.mark_partial()  # Some envs may have taken the step, unseen.
            raise
        return watcher.note_step(result, actions)

    def reset_async(self, *args: Any, **options: Any) -> Any:
        self._mask = self._watcher.adapter.reset_mask(args, options)
        return self._inner.reset_async(*args, **options)

    def reset_wait(self, *args: Any, **options: Any) -> Any:
        return self._watcher.note_reset(self._mask, self._inner.reset_wait(*args, **options))

    def step_async(self, actions: Any) -> Any:
        self._watcher.before_step()
        self._actions = actions
        return self._inner.step_async(actions)

    def step_wait(self, *args: Any, **options: Any) -> Any:
        return self._awaited(self._inner.step_wait, args, options)

    def _awaited(self, wait: Callable[..., Any], args: Any, options: Any) -> Any:
        try:
            result = wait(*args, **options)
        except BaseException:
            self._tracker.mark_partial()
            raise
        return self._watcher.note_step(result, self._actions)

    def _cut_episodes(self) -> None:
        self._watcher.cut_episodes()


def watcher_of(proxy: TrackedVector) -> EpisodeMonitor:
    """For a caller that sees the steps which a trainer takes on the env itself."""
    return proxy._watcher


class TrackedPool(TrackedVector):
    """Adds the async calls of EnvPool and ale-py."""

    __slots__ = ()

    def async_reset(self) -> None:
        self._inner.async_reset()
        self._watcher.note_reset(None, None)

    def recv(self, *args: Any, **options: Any) -> Any:
        self._watcher.before_step()
        return self._awaited(self._inner.recv, args, options)

    def xla(self) -> Any:
        raise InputError(
            "steps taken through xla() run inside compiled code, where they cannot be watched; "
            "call xla() on the untracked env, and give its blocks to run.record()"
        )
