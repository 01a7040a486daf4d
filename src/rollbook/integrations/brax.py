"""Brax's own PPO and SAC."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from brax.envs.base import Wrapper
from brax.envs.wrappers import training
from jax.experimental import io_callback

from rollbook.envs import wrappers as layers
from rollbook.envs.adapters.brax import REPLACED
from rollbook.episodes.scores import Reward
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
) -> dict[str, Any]:
    """Keywords for one call of `ppo.train` or `sac.train`. Pass your own functions here instead."""
    opened: list[Run] = []

    def wrap(env: Any, **options: Any) -> Any:
        if doubled := REPLACED & layers.wrapper_classes(env):
            raise InputError(
                f"the env is already wrapped in {', '.join(sorted(doubled))}, and wrapping it "
                "again halves episodes and scores; use envs.get_environment, not envs.create"
            )
        wrapped = wrap_env_fn(env, **options)
        if opened:  # The trainers wrap the training env first, and then the one for evaluation.
            return wrapped
        limits = {name: options[name] for name in ("episode_length", "action_repeat")}
        opened.append(as_run(run, {"env": type(env.unwrapped).__name__, **limits}))
        return _Recorder(wrapped, opened[0], layers.reward_under(layers.wrapper_names(env)))

    def progress(steps: int, metrics: Mapping[str, Any]) -> None:
        opened[0].log(dict(numbers_in(metrics, "brax/")))
        opened[0].mark_iteration()
        if progress_fn:
            progress_fn(steps, metrics)

    return {"wrap_env_fn": wrap, "progress_fn": progress}


class _Recorder(Wrapper):  # type: ignore[misc]
    def __init__(self, env: Any, run: Run, reward: Reward):
        super().__init__(env)
        self._run, self._reward = run, reward
        self._trackers: dict[int, Tracker] = {}

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        return state.replace(info={**state.info, STARTED: jnp.zeros(state.done.shape, bool)})

    def step(self, state: Any, action: jax.Array) -> Any:
        info = dict(state.info)
        started = info.pop(STARTED)
        state = self.env.step(state.replace(info=info), action)
        # One array costs one transfer. Each call needs the last one's result, which orders them.
        device = jnp.full_like(state.done, jax.lax.axis_index(DEVICE_AXIS))
        row = jnp.stack([state.reward, state.done, state.info["truncation"], started, device])
        started = io_callback(self._count, started, row)
        return state.replace(info={**state.info, STARTED: started})

    def _count(self, row: Any) -> Any:
        rewards, done, truncation, started, devices = np.asarray(row)
        if (tracker := self._trackers.get(device := int(devices[0]))) is None:
            tracker = self._trackers[device] = self._run.tracker(len(done), reward=self._reward)
        if not started[0]:
            tracker.reset()
        tracker.step(rewards, done > truncation, done > 0)
        return np.ones(len(done), bool)
