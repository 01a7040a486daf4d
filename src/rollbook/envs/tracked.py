"""Tracking proxies for single and vector envs in Gymnasium's manner."""

import warnings
from typing import Any

import numpy as np

from rollbook.envs.conventions import Convention
from rollbook.envs.layers import elapsed_steps
from rollbook.envs.old_gym import final_values, five_values
from rollbook.envs.proxy import Proxy
from rollbook.envs.scoring import Scorer
from rollbook.envs.simulator import COUNTER
from rollbook.episodes.columns import StepView
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError

DEAD = "an env was stepped after its end with no reset; those steps are excluded as partial"
_FLAGS = np.array([False]), np.array([True])


class TrackedEnv(Proxy):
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

    def _set_aside(self) -> Any:
        self._state = "unseen"
        return super()._set_aside()


class TrackedVector(Proxy):
    __slots__ = ("_actions", "_convention", "_dead", "_mask", "_started", "_unchecked")

    def __init__(self, convention: Convention, tracker: Tracker):
        super().__init__(convention.env, tracker)
        self._convention = convention
        self._started = False
        self._dead: Any = None  # With autoreset disabled, the envs that wait for a reset.
        self._unchecked: Any = None
        self._actions: Any = None
        self._mask: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == COUNTER:  # A trainer is spreading the envs' episodes out.
            self._tracker.mark_partial(self._convention.mid_episode())
            self._started = False
        super().__setattr__(name, value)

    def reset(self, *args: Any, **options: Any) -> Any:
        mask = self._convention.reset_mask(args, options)
        return self._note_reset(mask, self._inner.reset(*args, **options))

    def step(self, actions: Any, *args: Any, **options: Any) -> Any:
        if not self._started or self._dead is not None:
            self._before_step()
        try:
            result = self._inner.step(actions, *args, **options)
        except BaseException:
            self._tracker.mark_partial()  # Some envs may have taken the step, unseen.
            raise
        return self._note_step(result, actions)

    def reset_async(self, *args: Any, **options: Any) -> Any:
        self._mask = self._convention.reset_mask(args, options)
        return self._inner.reset_async(*args, **options)

    def reset_wait(self, *args: Any, **options: Any) -> Any:
        return self._note_reset(self._mask, self._inner.reset_wait(*args, **options))

    def step_async(self, actions: Any) -> Any:
        self._before_step()
        self._actions = actions
        return self._inner.step_async(actions)

    def step_wait(self, *args: Any, **options: Any) -> Any:
        return self._note_step(self._inner.step_wait(*args, **options), self._actions)

    def _catch_up(self) -> None:
        """Before counting steps that somebody takes on the env itself, who may have reset it."""
        if self._started:
            self._tracker.reset(~self._convention.mid_episode())
        self._before_step()

    def _before_step(self) -> None:
        if not self._started:
            if self._convention.counts_in_results:
                self._unchecked = np.ones(self._convention.num_envs, bool)
            else:
                self._tracker.mark_partial(self._convention.mid_episode())
        elif self._dead is not None:
            self._tracker.mark_partial(self._dead)
            warnings.warn(DEAD, stacklevel=3)
        self._started, self._dead = True, None

    def _note_step(self, result: Any, actions: Any) -> Any:
        convention, tracker = self._convention, self._tracker
        score, terminated, truncated, envs, idle, restarted = convention.counts(result)
        if restarted is not None:
            tracker.reset(restarted)
        if self._unchecked is not None:
            self._check_first_rows(result, envs)
        view = convention.view(result, actions) if tracker.columns else None
        tracker.step(score, terminated, truncated, view, envs, idle)
        if convention.autoreset == "disabled":
            ended = np.logical_or(terminated, truncated)
            self._dead = ended if ended.any() else None
        return result

    def _check_first_rows(self, result: Any, envs: Any) -> None:
        """Where the env's own counter comes with its rows, each env's first row tells."""
        self._tracker.mark_partial(self._unchecked & self._convention.begun_before(result))
        self._unchecked[slice(None) if envs is None else envs] = False
        if not self._unchecked.any():
            self._unchecked = None

    def _note_reset(self, mask: Any, result: Any) -> Any:
        if mask is not None and not self._started:
            self._before_step()
        restarted, unknown = self._convention.after_reset(mask, result)
        dead, self._dead = self._dead, None
        self._started = mask is not None or not self._convention.starts_at_random
        if dead is not None and restarted is not None:
            self._dead = dead & ~restarted if (dead & ~restarted).any() else None
        # Resetting only envs that have just ended cuts nothing, and need not cost a settlement.
        if dead is None or restarted is None or (restarted & ~dead).any():
            self._tracker.reset(restarted)
        if unknown is not None and unknown.any():
            self._tracker.mark_partial(unknown)
        return result

    def _set_aside(self) -> Any:
        self._started, self._dead = False, None
        self._convention.after_reset(None, None)
        return super()._set_aside()


class TrackedPool(TrackedVector):
    """Adds the async calls of EnvPool and ale-py."""

    __slots__ = ()

    def async_reset(self) -> None:
        self._inner.async_reset()
        self._note_reset(None, None)

    def recv(self, *args: Any, **options: Any) -> Any:
        self._before_step()
        return self._note_step(self._inner.recv(*args, **options), None)

    def xla(self) -> Any:
        raise InputError(
            "steps taken through xla() run inside compiled code, where they cannot be watched; "
            "call xla() on the untracked env, and give its blocks to run.record()"
        )
