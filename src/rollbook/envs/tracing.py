"""Learning from a JAX trace what the wrappers of a compiled env do to its reward."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

Env = Any  # Brax's, Playground's and gymnax's have no base class in common.
_MAGNITUDES = np.geomspace(1.37e-9, 1.37e9, 55)
TRIAL_REWARDS = np.concatenate([-_MAGNITUDES, [0], _MAGNITUDES]).astype(np.float32)


class RewardEffect(NamedTuple):
    shapes: bool  # Whether the reward can differ from the sum of what the env underneath paid.
    inner_steps: int


class Passthrough:
    """A wrapper that forwards whatever it does not define."""

    def __init__(self, env: Env):
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # Not set yet, while being copied.
            raise AttributeError(name)
        return getattr(self.env, name)


def inner_name(wrapper: Env) -> str:
    """The attribute that holds the wrapped env: `_env` in gymnax, and `env` in Brax."""
    return "_env" if "_env" in vars(wrapper) and "env" not in vars(wrapper) else "env"


def rewrapped(wrappers: Sequence[Env], env: Env) -> Env:
    """`env` in copies of these wrappers, which are listed outermost first."""
    for wrapper in reversed(wrappers):
        copy = object.__new__(type(wrapper))  # `copy.copy` recurses in gymnax's `__getattr__`.
        vars(copy).update(vars(wrapper), **{inner_name(wrapper): env})
        env = copy
    return env


def reward_effect(
    wrappers: Sequence[Env], env: Env, step: Callable[..., jax.Array], *arguments: object
) -> RewardEffect:
    """What these wrappers do around `env`. `step(wrapped, *arguments)` gives one step's reward.

    Under the wrappers, the env's reward is replaced by an input of the trace. A reward that then
    depends on any other input is shaped, however seldom it would show in play. One that depends
    on that input alone is tried on many values. No callback of a wrapper is run.
    """
    spy = _Spy(env)

    def trace(paid: jax.Array, *arguments: object) -> jax.Array:
        spy.paid = paid
        with jax.disable_jit():  # This lays the wrappers' inner `jit` and `scan` open.
            return step(rewrapped(wrappers, spy), *arguments)

    traced = jax.make_jaxpr(trace)(np.float32(0), *arguments)
    if (of_paid := _function_of_first_input(traced)) is None:
        return RewardEffect(True, spy.steps)
    with jax.ensure_compile_time_eval():  # The caller may itself be inside a trace.
        given = np.reshape(jax.vmap(of_paid)(TRIAL_REWARDS)[0], (len(TRIAL_REWARDS), -1))
    total = TRIAL_REWARDS[:, None] * sum(range(spy.steps + 1))
    return RewardEffect(not np.allclose(given, total, rtol=1e-5, atol=0), spy.steps)


class _Spy(Passthrough):
    """Pays `paid` at its first step, twice that at its second, and so on."""

    paid: jax.Array
    steps = 0

    @property
    def unwrapped(self) -> Env:  # Domain randomisation steps the innermost env directly.
        inner = getattr(self.env, "unwrapped", self.env)
        return self if inner is self.env else inner

    def step(self, *arguments: object, **keywords: object) -> Any:
        self.steps += 1
        with jax.disable_jit(False):
            result = self.env.step(*arguments, **keywords)
        reward = self.paid * self.steps
        if isinstance(result, tuple):  # gymnax's, in which the reward comes third.
            return *result[:2], reward, *result[3:]
        return result.replace(reward=jnp.broadcast_to(reward, jnp.shape(result.reward)))


def _function_of_first_input(traced: ClosedJaxpr) -> Callable[[Any], Any] | None:
    """The equations that lead to the output, or None if they need another input."""
    jaxpr, equations = traced.jaxpr, []
    needed = {each for each in jaxpr.outvars if isinstance(each, Var)}
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            equations.append(equation)
            needed.update(each for each in equation.invars if isinstance(each, Var))
    if not needed.isdisjoint(jaxpr.invars[1:]) or any(each.effects for each in equations):
        return None
    part = jaxpr.replace(invars=jaxpr.invars[:1], eqns=equations[::-1], effects=frozenset())
    function: Callable[[Any], Any] = jaxpr_as_fun(ClosedJaxpr(part, traced.consts))
    return function
