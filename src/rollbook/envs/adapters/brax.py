"""Brax and MuJoCo Playground."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rollbook.envs.config import EnvConfig, checked_call, errors_explained
from rollbook.envs.functional import SCORE, Dynamics, FunctionalEnvs, Moved
from rollbook.envs.identity import BRAX_LIMIT
from rollbook.envs.raw import raw_step
from rollbook.envs.tracing import Env, Passthrough, reward_effect, rewrapped
from rollbook.envs.wrappers import comes_from, is_instance, walk
from rollbook.episodes.scores import Reward
from rollbook.errors import InputError, require, unknown

State = Any  # Brax's or Playground's.
LIBRARIES = "brax", "mujoco_playground"
AUTORESET = "AutoResetWrapper", "BraxAutoResetWrapper"
RANDOMISATION = "DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"
# What these do, `FunctionalEnvs` does: with fresh resets, and with the final observation kept.
REPLACED = "EpisodeWrapper", "VmapWrapper", "EvalWrapper", *AUTORESET


def by_name(name: str, config: EnvConfig, num_envs: int) -> FunctionalEnvs:
    family = config.env.partition("/")[0]
    if family == "brax":
        known = require("brax.envs", "brax")._envs
        make, keywords = known.get(name), config.env_kwargs
    else:
        registry = require("mujoco_playground", "playground").registry
        known, make = registry.ALL_ENVS, registry.load
        keywords = {"env_name": name, "config_overrides": dict(config.env_kwargs)}
    if name not in known:
        raise unknown("env", config.env, (f"{family}/{each}" for each in known))
    return from_env(checked_call(make, **keywords), config, num_envs)


def from_env(env: Env, config: EnvConfig, num_envs: int) -> FunctionalEnvs:
    """A bare env and a wrapped one give the same episodes. The user's object is left as it is."""
    own_env, limits, repeats = _stripped(env)
    env = own_env
    if config.wrappers:
        env, more_limits, more_repeats = _stripped(config.wrap(_Tap(env)))
        limits, repeats = limits + more_limits, repeats + more_repeats
    # A bare env has no limit; it gets the one that its library would wrap it in.
    own = getattr(env, "_config", {})
    limit = config.limit(min(limits, default=None)) or own.get("episode_length", BRAX_LIMIT)
    own_repeat = math.prod(repeats) if repeats else None
    repeat = config.repeat(own_repeat, default=own.get("action_repeat", 1))
    dynamics = BraxDynamics(env, tapped=bool(config.wrappers))
    dynamics.reward = reward_label(own_env)
    return FunctionalEnvs(dynamics, num_envs, config.columns, limit, repeat)


def is_known(wrapper: Env, *names: str) -> bool:
    """Whether this is one of these classes of Brax's or Playground's, or a subclass."""
    return any(is_instance(wrapper, library, *names) for library in LIBRARIES)


def reward_label(env: Env, state: State = None) -> Reward:
    """What the env's reward is, given its wrappers. A batched env needs a `state` as an example."""
    *wrappers, base = walk(env)
    if all(is_known(each, *REPLACED, *RANDOMISATION) and _is_stock(each) for each in wrappers):
        return "raw"
    state = jax.eval_shape(env.reset, np.zeros(2, np.uint32)) if state is None else state
    return "shaped" if shapes_reward(wrappers, base, state) else "seen"


def shapes_reward(wrappers: Sequence[Env], inner: Env, state: State) -> bool:
    """Whether these wrappers, outermost first, change the reward that `inner` pays."""
    action = np.zeros((*state.done.shape, wrappers[0].action_size), np.float32)
    return reward_effect(wrappers, inner, _reward_of_step, state, action).shapes


def _reward_of_step(env: Env, state: State, action: jax.Array) -> jax.Array:
    reward: jax.Array = env.step(state, action).reward
    return reward


def _is_stock(wrapper: Env) -> bool:
    """Whether it resets and steps by the library's own code."""
    return all(f.__module__.partition(".")[0] in LIBRARIES for f in (wrapper.reset, wrapper.step))


def _stripped(env: Env) -> tuple[Env, list[int], list[int]]:
    """The bare env in copies of its other wrappers, and the limits and repeats dropped."""
    *wrappers, base = walk(env)
    for wrapper in wrappers:
        if is_known(wrapper, *RANDOMISATION):
            raise InputError(
                "domain randomisation wrappers are not supported; pass the env without"
            )
        if is_known(wrapper, *REPLACED) and not _is_stock(wrapper):
            raise InputError(
                f"{type(wrapper).__name__} overrides a wrapper that Rollbook replaces, so its "
                "changes would be lost; move them to a plain Wrapper"
            )
    episodes = [each for each in wrappers if is_known(each, "EpisodeWrapper")]
    limits = [int(each.episode_length) for each in episodes]
    repeats = [int(each.action_repeat) for each in episodes]
    kept = [each for each in wrappers if not is_known(each, *REPLACED)]
    return rewrapped(kept, base), limits, repeats


class _Tap(Passthrough):
    """Carries the reward up past the wrappers that Rollbook applies, which may repeat a step."""

    def reset(self, key: jax.Array) -> State:
        return _with_score(self.env.reset(key), jnp.float32(0))

    def step(self, state: State, action: jax.Array) -> State:
        if SCORE not in state.info:
            raise _score_lost()
        so_far, over = state.info[SCORE], state.done
        state = self.env.step(state, action)
        return _with_score(state, so_far + jnp.where(over, 0, state.reward).reshape(()))


def _with_score(state: State, score: jax.Array) -> State:
    return state.replace(info={**state.info, SCORE: score})


def _score_lost() -> InputError:
    return InputError("a wrapper drops entries of state.info, where the raw reward is kept")


class BraxDynamics(Dynamics):
    def __init__(self, env: Env, *, tapped: bool):
        self.env, self._tapped = env, tapped
        self._precision = jax.config.values["jax_default_matmul_precision"]
        # Playground asks for this, since a GPU's default of TF32 makes its physics unstable.
        if self._precision is None and any(comes_from(x, "mujoco_playground") for x in walk(env)):
            self._precision = "highest"
        self._reset = jax.jit(self._first_state)  # Traced once, for its shapes and every program.
        with errors_explained("cannot reset the env from one key"):
            state = jax.eval_shape(self._reset, np.zeros(2, np.uint32))
        if state.done.size != 1:
            raise InputError("a wrapper makes a batch of envs; pass the env without it")
        boxes = jax.tree.map(lambda x: spaces.Box(-np.inf, np.inf, x.shape, np.float32), state.obs)
        self.observation_space = spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)

    def _first_state(self, key: jax.Array) -> State:
        with jax.default_matmul_precision(self._precision):
            return self.env.reset(key)

    def reset(self, key: jax.Array) -> tuple[State, Any]:
        state = self._reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: State, action: jax.Array) -> Moved:
        # Envs write into their input's dicts, so they get new ones.
        state = jax.tree.map(lambda leaf: leaf, state)
        if self._tapped:
            state = _with_score(state, jnp.float32(0))
        with jax.default_matmul_precision(self._precision):
            state = self.env.step(state, action)
        info = {**state.info, **state.metrics}
        if self._tapped and SCORE not in info:
            raise _score_lost()
        return Moved(state, state.obs, state.reward, *endings(state), info, info.get(SCORE))


def endings(state: State) -> tuple[jax.Array, jax.Array]:
    """(terminated, truncated). Brax's `done` covers both."""
    step = raw_step(state.reward, jnp.asarray(state.done), info=state.info)
    return step.terminated, step.truncated
