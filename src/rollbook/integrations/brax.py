"""Brax's own PPO and SAC."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Wrapper
from brax.envs.wrappers import training
from jax.experimental import io_callback

from rollbook.envs.adapters.brax import AUTORESET, REPLACED, State, endings, is_known, reward_label
from rollbook.envs.functional import read_traced
from rollbook.envs.tracing import Env
from rollbook.envs.wrappers import walk
from rollbook.episodes.columns import Column, ColumnSpecs, StepView, keyed_by_name, parse_columns
from rollbook.episodes.scores import Reward
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.integrations.common import RunOrPath, as_run, numbers_in
from rollbook.runs.run import Run

STARTED = "rollbook_started"
DEVICE_AXIS = "i"  # The name under which both trainers map over devices.


def hooks(
    run: RunOrPath,
    wrap_env_fn: Callable[..., Any] = training.wrap,
    progress_fn: Callable[[int, Any], None] | None = None,
    *,
    columns: ColumnSpecs | None = None,
) -> dict[str, Any]:
    """Keywords for one call of `ppo.train` or `sac.train`. Pass your own functions here instead."""
    opened: list[Run] = []
    parsed = parse_columns(columns)

    def wrap(env: Env, **options: Any) -> Env:
        if doubled := {type(each).__name__ for each in walk(env) if is_known(each, *REPLACED)}:
            raise InputError(
                f"the env is already wrapped in {', '.join(sorted(doubled))}, and wrapping it "
                "again halves episodes and scores; use envs.get_environment, not envs.create"
            )
        wrapped = wrap_env_fn(env, **options)
        if opened:  # The trainers wrap the training env first, and then the one for evaluation.
            return wrapped
        limits = {name: options[name] for name in ("episode_length", "action_repeat")}
        if limits["action_repeat"] > 1 and any(each.reduce != "last" for each in parsed.values()):
            raise InputError("under Brax's action_repeat, a column can only use the reducer 'last'")
        opened.append(as_run(run, {"env": type(env.unwrapped).__name__, **limits}))
        # An autoreset wrapper overwrites an episode's last observation, and Playground's can also
        # erase its info and `truncation`. So steps are recorded just beneath it.
        for layer in walk(wrapped):
            if is_known(layer, *AUTORESET):
                layer.env = _Recorder(layer.env, opened[0], parsed)
                return wrapped
        return _Recorder(wrapped, opened[0], parsed)

    def progress(steps: int, metrics: Mapping[str, Any]) -> None:
        opened[0].log(dict(numbers_in(metrics, "brax/")))
        opened[0].mark_iteration()
        if progress_fn:
            progress_fn(steps, metrics)

    return {"wrap_env_fn": wrap, "progress_fn": progress}


class _Recorder(Wrapper):  # type: ignore[misc]
    def __init__(self, env: Env, run: Run, columns: Mapping[str, Column]):
        super().__init__(env)
        self._run, self._columns = run, columns
        self._reward: Reward | None = None
        self._trackers: dict[int, Tracker] = {}
        self._playing: dict[int, Array] = {}

    def reset(self, rng: jax.Array) -> State:
        state = self.env.reset(rng)
        return state.replace(info={**state.info, STARTED: jnp.zeros(state.done.shape, bool)})

    def step(self, state: State, action: jax.Array) -> State:
        info = dict(state.info)
        started = info.pop(STARTED)
        state = state.replace(info=info)
        self._reward = self._reward or reward_label(self.env, state)
        state = self.env.step(state, action)
        flags = endings(state)
        view = StepView(state.obs, action, state.reward, *flags, {**state.info, **state.metrics})
        values = {
            name: read_traced(name, column, view, started.shape)
            for name, column in self._columns.items()
        }
        # One array costs one transfer. Each call needs the last one's result, which orders them.
        device = jnp.full(started.shape, jax.lax.axis_index(DEVICE_AXIS))
        row = jnp.stack([state.reward, *flags, started, device])
        started = io_callback(self._count, started, row, values)
        return state.replace(info={**state.info, STARTED: started})

    def _count(self, row: jax.Array, values: Mapping[str, jax.Array]) -> Array:
        rewards, terminated, truncated, started, devices = np.asarray(row)
        if (tracker := self._trackers.get(device := int(devices[0]))) is None:
            assert self._reward
            tracker = self._trackers[device] = self._run.tracker(
                len(rewards), columns=keyed_by_name(self._columns), reward=self._reward
            )
        elif (cut := self._playing[device] & (started == 0)).any():
            tracker.reset(cut)
        tracker.step(rewards, terminated > 0, truncated > 0, jax.tree.map(np.asarray, values))
        self._playing[device] = terminated + truncated == 0
        return np.ones(len(rewards), bool)
