"""`run.track`: a stand-in for each kind of env, which counts what passes through it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rollbook.envs.adapters.gymnasium import DEAD
from rollbook.envs.adapters.old_gym import final_values, five_values, two_values
from rollbook.envs.adapters.pettingzoo import TeamProbe, TrackedTeam, team_columns
from rollbook.envs.batching import as_reward
from rollbook.envs.columns import read_single
from rollbook.envs.detect import compiled_adapter, vector_adapter
from rollbook.envs.hooks import Hooks
from rollbook.envs.monitor import EpisodeMonitor
from rollbook.envs.proxy import Tracked
from rollbook.envs.scoring import ScoreProbe
from rollbook.envs.wrappers import comes_from, elapsed_steps, is_instance
from rollbook.episodes.columns import Column, ColumnSpecs, StepView, keyed_by_name
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError

MakeTracker = Callable[[int, str, ColumnSpecs | None, Callable[[], Reward]], Tracker]
_NO, _YES = np.array([False]), np.array([True])


def check_trackable(env: object) -> None:
    if isinstance(env, type) or not (hasattr(env, "step") and callable(env.step)):
        raise InputError(f"track() takes an env, not {env!r}")
    if compiled_adapter(env):
        raise InputError(
            f"{type(env).__name__} runs inside compiled code, where it cannot be watched; "
            "give its rewards and flags to run.record()"
        )


def tracked(
    env: Any, make_tracker: MakeTracker, columns: Mapping[str, Column], autoreset: object
) -> Tracked:
    named = keyed_by_name(columns)
    if adapter := vector_adapter(env, autoreset):
        adapter.marks_idle |= bool(columns)  # A reset-only row has the info of the reset.
        mode = "same_step" if adapter.marks_idle else str(adapter.autoreset)
        tracker = make_tracker(adapter.num_envs, mode, named, lambda: adapter.reward)
        kind = TrackedPool if hasattr(env, "recv") else TrackedVector
        return kind(EpisodeMonitor(adapter, tracker, columns), columns)
    if autoreset is not None:
        raise InputError(f"autoreset={autoreset!r} cannot take effect: this is not a vector env")
    hooks = Hooks()
    if comes_from(env, "pettingzoo"):
        named, team = team_columns(env, columns), TeamProbe(env, hooks)
        tracker = make_tracker(1, "disabled", named, lambda: "shaped" if team.shaped else "seen")
        return TrackedTeam(env, tracker, columns, hooks)
    probe = ScoreProbe.needed(env, hooks)
    tracker = make_tracker(1, "disabled", named, lambda: probe.reward if probe else "seen")
    return TrackedEnv(env, tracker, columns, probe, hooks)


class TrackedEnv(Tracked):
    __slots__ = ("_probe", "_reset_info", "_state")

    def __init__(
        self,
        env: Any,
        tracker: Tracker,
        columns: Mapping[str, Column],
        probe: ScoreProbe | None,
        hooks: Hooks,
    ):
        super().__init__(env, tracker, columns, hooks)
        self._probe = probe
        self._reset_info: object = None
        self._state = "unseen"  # Then "playing", "in doubt" or "over".

    def reset(self, *args: Any, **kwargs: Any) -> Any:  # Env checkers look for this very name.
        if self._calls.missed:
            self._cut_episodes()
        result = self._calls.make(self._inner.reset, args, kwargs)
        if self._state == "in doubt":
            self._finish_late()
        elif self._state != "over":
            self._tracker.reset(by_loop=True)
        if self._columns and not (self._probe and self._probe.goes_on):
            self._reset_info = dict(two_values(result)[1])
        self._state = "playing"
        return result

    def step(self, action: Any, *args: Any, **options: Any) -> Any:
        calls, probe = self._calls, self._probe
        if calls.closed:
            self._warn_unseen()
            return self._inner.step(action, *args, **options)
        state = (
            "playing" if self._state == "playing" and not calls.missed else self._unusual_state()
        )
        try:
            result = calls.make(self._inner.step, (action, *args), options)
            obs, reward, terminated, truncated, info = final_values(five_values(result))
            score = probe.score if probe else reward if type(reward) is float else as_reward(reward)
        except BaseException:
            self._tracker.mark_partial()  # The step may have happened, unseen.
            raise
        calls.counted, over = True, bool(terminated or truncated)
        idle, partial = None, None if state == "playing" else self._stepped_on(state, over)
        self._state = "over" if over else "playing"
        if probe:
            idle = _YES if probe.idle else None
            partial = _YES if probe.partial else partial
            if over and (probe.restarted or probe.goes_on):
                self._state = "playing" if probe.restarted else "in doubt"
                over = not probe.goes_on
        values = None
        if self._columns:
            view = StepView(obs, action, reward, terminated, truncated, info)
            values = read_single(self._columns, view, self._reset_info)
            was_reset = probe and probe.restarted and (probe.idle or over)
            self._reset_info = result[-1] if was_reset else None
        ended, stopped = _YES if over else _NO, _YES if over and terminated else _NO
        self._tracker.step(np.array([score]), stopped, ended, values, None, idle, partial)
        return result

    def _unusual_state(self) -> str:
        """Before a step that no reset has been seen to prepare."""
        if self._calls.missed:
            self._cut_episodes()
        fresh = self._state != "in doubt" and elapsed_steps(self._inner) == 0
        return "playing" if fresh else self._state

    def _stepped_on(self, state: str, over: bool) -> Array | None:
        """After such a step: the mark of a partial episode, unless a wrapper made the reset."""
        if state == "in doubt":
            self._finish_late()
        if state == "in doubt" or (self._probe and self._probe.restarted and not over):
            return None
        if state == "over":
            warnings.warn(DEAD, stacklevel=3)
        return _YES

    def _finish_late(self) -> None:
        if self._probe and self._probe.late_score is not None:
            self._tracker.finish(_YES, np.array([self._probe.late_score]))

    def _finish_undecided(self) -> None:
        if self._state == "in doubt" and self._probe and self._probe.surely_over:
            self._tracker.finish(_YES, np.zeros(1))

    def _cut_episodes(self) -> None:
        if not self._calls.missed:
            self._finish_undecided()
        self._state, self._reset_info = "unseen", None
        super()._cut_episodes()

    def _stop(self) -> None:
        if not self._calls.missed:
            self._finish_undecided()
        super()._stop()


class TrackedVector(Tracked):
    __slots__ = ("_actions", "_mask", "_monitor")

    def __init__(self, monitor: EpisodeMonitor, columns: Mapping[str, Column]):
        super().__init__(monitor.adapter.env, monitor.tracker, columns, Hooks())
        self._monitor, calls = monitor, self._calls
        monitor.watch_single_resets(lambda: calls.expected)
        self._actions: Any = None
        self._mask: Any = None
        self._on_device = monitor.adapter.on_device
        self._form = "list" if is_instance(self._inner, "stable_baselines3", "VecEnv") else "dict"

    def reset(self, *args: Any, **options: Any) -> Any:
        self._mask = self._monitor.adapter.reset_mask(args, options)
        return self._reset(self._inner.reset, args, options)

    def reset_async(self, *args: Any, **options: Any) -> Any:
        self._mask = self._monitor.adapter.reset_mask(args, options)
        return self._inner.reset_async(*args, **options)

    def reset_wait(self, *args: Any, **options: Any) -> Any:
        return self._reset(self._inner.reset_wait, args, options)

    def step(self, actions: Any, *args: Any, **options: Any) -> Any:
        calls, monitor = self._calls, self._monitor
        if calls.missed or calls.closed or not (monitor.started and calls.counted):
            self._before_step(actions)
            return self._step(self._inner.step, (actions, *args), options)
        calls.expected = True  # As `_step` does, in three calls fewer.
        try:
            step = self._inner.step
            past_hook = step is calls.own_step
            result = (step.__wrapped__ if past_hook else step)(actions, *args, **options)
        except BaseException:
            self._tracker.mark_partial()
            raise
        finally:
            calls.expected = False
        monitor.note_step(result, actions)
        return result

    def step_async(self, actions: Any) -> Any:
        self._before_step(actions)
        return self._calls.make(self._inner.step_async, (actions,), {})

    def step_wait(self, *args: Any, **options: Any) -> Any:
        return self._step(self._inner.step_wait, args, options)

    def close(self, *args: Any, **options: Any) -> Any:
        if self._normaliser_count:
            with suppress(Exception):  # Workers that have failed must still be closed.
                self._last_normalisers = self._normalisers()  # An evaluation may follow.
        return super().close(*args, **options)

    def _reset(self, reset: Callable[..., Any], args: Any, options: Any) -> Any:
        if self._calls.missed:
            self._cut_episodes()
        if self._mask is not None and not self._calls.closed:
            self._monitor.before_step()  # The other envs go on from where they are.
        result = self._calls.make(reset, args, options)
        if not self._calls.closed:
            self._monitor.note_reset(self._mask, result)
        return result

    def _before_step(self, actions: Any) -> None:
        self._actions = actions
        if self._calls.missed:
            self._cut_episodes()
        if not self._monitor.started and not self._calls.closed:
            self._monitor.before_step()

    def _step(self, step: Callable[..., Any], args: Any, options: Any) -> Any:
        calls = self._calls
        if calls.closed:
            self._warn_unseen()
            return step(*args, **options)
        try:
            result = calls.make(step, args, options)
        except BaseException:
            self._tracker.mark_partial()  # Some envs may have taken the step, unseen.
            raise
        calls.counted = True
        self._monitor.note_step(result, self._actions)
        return result

    def _finish_undecided(self) -> None:
        self._monitor.finish_undecided()

    def _cut_episodes(self) -> None:
        self._monitor.cut_episodes()
        self._calls.missed = False

    def _stop(self) -> None:
        self._monitor.close()
        super()._stop()


class TrackedPool(TrackedVector):
    """Adds the async calls of EnvPool, ale-py and PufferLib."""

    __slots__ = ()

    def async_reset(self, *args: Any, **options: Any) -> None:
        self._mask = None
        self._reset(self._inner.async_reset, args, options)

    def send(self, actions: Any, *args: Any, **options: Any) -> Any:
        self._before_step(actions)
        return self._calls.make(self._inner.send, (actions, *args), options)

    def recv(self, *args: Any, **options: Any) -> Any:
        self._before_step(self._actions)
        return self._step(self._inner.recv, args, options)

    def xla(self) -> Any:
        raise InputError(
            "steps taken through xla() run inside compiled code, where they cannot be watched; "
            "call xla() on the untracked env, and give its blocks to run.record()"
        )


def monitor_of(proxy: TrackedVector) -> EpisodeMonitor:
    """For a caller that sees the steps which a trainer takes on the env itself."""
    proxy._hooks.close()
    proxy._calls.handed_over = True
    return proxy._monitor
