"""Playing compiled envs: in one program with an actor that can be traced, else step by step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rollbook.envs.protocol import CompiledEnvs, HostEnvs, Start, Step
from rollbook.episodes.table import Array
from rollbook.rollouts.players import Player, Trace, kept, next_starts
from rollbook.rollouts.policies import Actor, TraceableActor


class CompiledPlayer(Player):
    """One call and one transfer per block. Observations and actions stay on the device."""

    finishing_rows, compiled = 128, True

    def __init__(self, envs: CompiledEnvs):
        self._envs, self.num_envs = envs, envs.num_envs
        self._scan = jax.jit(partial(_scan, envs), static_argnums=(0, 1))

    def reset(self, actor: Actor, seed: int, *, seed_each_episode: bool) -> None:
        count = self._envs.num_envs
        self._carry = (*self._envs.reset(seed), actor.initial_state(count), np.ones(count, bool))

    def observations(self) -> Any:
        return self._carry[1]

    def saved(self) -> Any:
        if not self._envs.pure:
            return None
        leaves = jax.tree.leaves(self._carry)
        return {"carry": [np.asarray(jax.random.key_data(a) if _is_key(a) else a) for a in leaves]}

    def restore(self, actor: Actor, saved: Any, seed: int) -> Array:
        cut = super().restore(actor, saved, seed)
        fresh, structure = jax.tree.flatten(self._carry)
        arrays = (saved or {}).get("carry", ())
        if len(arrays) != len(fresh):
            return cut
        self._carry = jax.tree.unflatten(
            structure,
            [
                jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
                if _is_key(like)
                else array
                for array, like in zip(arrays, fresh, strict=True)
            ],
        )
        return ~cut

    def play(self, actor: Actor, noise: Any, wanted: Array | None, samples: bool) -> Trace:
        assert isinstance(actor, TraceableActor)
        memory = self._carry[2]
        self._carry, trace = self._scan(actor.program, samples, actor.params, self._carry, noise)
        if jax.default_backend() != "cpu":
            for array in jax.tree.leaves(trace.steps._replace(next_obs=None)):
                array.copy_to_host_async()
        played: Trace = trace._replace(memory=memory)
        return played


def _scan(
    envs: CompiledEnvs, program: Any, samples: bool, params: Any, carry: Any, noise: Any
) -> tuple[Any, Trace]:
    params = program.unpack(params)

    def row(carry: Any, noise: Any) -> tuple[Any, Trace]:
        env_state, obs, state, starts = carry
        mask = _mask_in(obs)
        actions, state = program.sample(params, obs, state, starts, mask, noise, jnp)
        env_state, step = envs.step(env_state, program.to_env(actions, jnp))
        step = _with_masks(step)
        carry = env_state, step.obs, state, next_starts(starts, step)
        return carry, kept(obs, actions, mask, step, samples)

    return jax.lax.scan(row, carry, noise)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _with_masks(step: Step) -> Step:
    return step._replace(action_mask=_mask_in(step.obs), next_mask=_mask_in(step.next_obs))


def _mask_in(obs: Any) -> Any:
    return obs["action_mask"] != 0 if isinstance(obs, dict) and "action_mask" in obs else None


class SteppedEnvs(HostEnvs):
    """Compiled envs for a policy that cannot be traced."""

    def __init__(self, envs: CompiledEnvs):
        self.num_envs, self.reward = envs.num_envs, envs.reward
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self._envs = envs
        self._step = jax.jit(envs.step)

    def reset(self, seed: int, *, seed_each_episode: bool = False) -> Start:
        self._state, obs = self._envs.reset(seed)
        return Start(*jax.device_get((obs, _mask_in(obs))))

    def step(self, actions: Any, active: Array | None = None) -> Step:
        self._state, step = self._step(self._state, actions)
        on_host: Step = jax.tree.map(np.asarray, _with_masks(step))
        return on_host
