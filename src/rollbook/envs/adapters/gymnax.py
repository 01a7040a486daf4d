"""gymnax, both 1.x and 0.0.9."""

import copy
import dataclasses
from typing import Any

import gymnasium
import gymnax
import jax
import numpy as np
from gymnasium import spaces
from gymnax.environments.environment import Environment

from rollbook.envs.config import EnvConfig
from rollbook.envs.functional import SCORE, Dynamics, FunctionalEnvs, Moved
from rollbook.envs.tracing import Env, Passthrough, RewardEffect, inner_name, reward_effect
from rollbook.envs.wrappers import is_instance
from rollbook.errors import InputError, unknown


def by_name(name: str, config: EnvConfig, num_envs: int) -> FunctionalEnvs:
    if name not in gymnax.registered_envs:
        raise unknown("env", config.env, (f"gymnax/{each}" for each in gymnax.registered_envs))
    _, params = gymnax.make(name)
    fields = {field.name for field in dataclasses.fields(params)}
    changes = {key: value for key, value in config.env_kwargs.items() if key in fields}
    arguments = {key: value for key, value in config.env_kwargs.items() if key not in fields}
    try:
        env, params = gymnax.make(name, **arguments)
    except TypeError as error:
        if not (blamed := [key for key in arguments if repr(key) in str(error)]):
            raise
        raise unknown(f"argument of {config.env}:", blamed[0], fields) from None
    if limit := config.limit(changes.get("max_steps_in_episode")):
        changes["max_steps_in_episode"] = limit
    return from_env((env, params.replace(**changes)), config, num_envs)


def from_env(source: Any, config: EnvConfig, num_envs: int) -> FunctionalEnvs:
    """`source` is an env, or the (env, params) that `gymnax.make` returns."""
    env, params = source if isinstance(source, tuple) else (source, source.default_params)
    config.limit(int(params.max_steps_in_episode))
    dynamics = GymnaxDynamics(env, params)
    own = dynamics.reward_effect()
    if config.wrappers:
        dynamics = GymnaxDynamics(config.wrap(env), params)
        if (added := dynamics.reward_effect(above=env)) and added.shapes:
            if added.inner_steps != 1:
                raise InputError(
                    "these wrappers both repeat steps and change the reward, which hides the "
                    "score; use action_repeat for the repeat"
                )
            dynamics = GymnaxDynamics(config.wrap(_Tap(env)), params)
    dynamics.reward = "raw" if own is None else "shaped" if own.shapes else "seen"
    return FunctionalEnvs(dynamics, num_envs, config.columns, repeat=config.repeat(None))


class _Tap(Passthrough):
    """Carries the reward up past the wrappers that Rollbook applies."""

    def step(self, *arguments: object, **keywords: object) -> tuple[Any, ...]:
        *result, info = self.env.step(*arguments, **keywords)
        return *result, {**info, SCORE: result[2]}


class GymnaxDynamics(Dynamics):
    def __init__(self, env: Any, params: Any):
        self.env, self.params = env, params
        self.observation_space = _space(env.observation_space(params))
        self.action_space = _space(env.action_space(params))
        # `step_env` spares the reset that `step` computes every time, but it bypasses wrappers.
        self._bare = isinstance(env, Environment) and type(env).step is Environment.step

    def reward_effect(self, above: Env = None) -> RewardEffect | None:
        """That of the env's wrappers, or of those outside `above`. None if there are none."""
        wrappers, env = [], self.env
        while env is not above and inner_name(env) in vars(env):
            if not hasattr(inner := vars(env)[inner_name(env)], "step_env"):
                break  # It is a helper of the env's own.
            wrappers.append(env)
            env = inner
        if not wrappers:
            return None

        def step(wrapped: Env, key: jax.Array, state: object, action: object) -> Any:
            return wrapped.step(key, state, action, self.params)[2]

        key = np.zeros(2, np.uint32)
        state, _ = jax.eval_shape(self.reset, key)
        action = copy.deepcopy(self.action_space).sample()
        return reward_effect(wrappers, env, step, key, state, action)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, self.params)
        return state, obs

    def step(self, key: jax.Array, state: Any, action: Any) -> Moved:
        env, params = self.env, self.params
        if not self._bare:
            result = env.step(key, state, action, params)
            if len(result) != 6:
                raise InputError(
                    "a wrapped gymnax 0.0.9 env hides its final observations; "
                    "pass it bare, or install gymnax>=1.1"
                )
            _, state, reward, terminated, truncated, info = result
            # After an end, `state` is gymnax's own reset, which ours then replaces.
            final = info["final_observation"]
            return Moved(state, final, reward, terminated, truncated, info, info.get(SCORE))
        obs, state, reward, done, info = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            return Moved(state, obs, reward, done, env.is_truncated(state, params), info)
        # 0.0.9 folds the limit into `done`. Ask the env whether it would end with no limit.
        timed_out = state.time >= params.max_steps_in_episode
        unlimited = params.replace(max_steps_in_episode=np.iinfo(np.int32).max)
        terminated = done & (~timed_out | env.is_terminal(state, unlimited))
        return Moved(state, obs, reward, terminated, timed_out, info)


def _space(space: Any) -> gymnasium.Space[Any]:
    def is_a(name: str) -> bool:
        return is_instance(space, "gymnax", name) or is_instance(space, "gymnasium", name)

    if is_a("Discrete"):
        return spaces.Discrete(int(space.n))
    if is_a("Box"):
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        low, high = (np.broadcast_to(np.float32(b), shape) for b in (space.low, space.high))
        return spaces.Box(low, high, shape, np.float32)
    if is_a("Dict"):
        return spaces.Dict({key: _space(each) for key, each in space.spaces.items()})
    if is_a("Tuple"):
        return spaces.Tuple([_space(each) for each in space.spaces])
    raise InputError(f"the gymnax space {space!r} is not supported")
