"""A user's Brax or Playground env as a patient, under its own wrappers."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from rollbook.doctor.patient import Patient, Row, fingerprint
from rollbook.envs.adapters.brax import AUTORESET, endings, is_known, reward_label, shapes_reward
from rollbook.envs.functional import choose_rows
from rollbook.envs.tracing import Env
from rollbook.envs.wrappers import library_names, walk

NUM_ENVS = 2


class BraxPatient(Patient):
    def __init__(self, env: Env):
        self.wrappers = library_names(env)
        *wrappers, _ = layers = list(walk(env))
        episodes = [each for each in wrappers if is_known(each, "EpisodeWrapper")]
        self.limits = [-(-each.episode_length // each.action_repeat) for each in episodes]
        self.declared_limit = next(iter(self.limits), None)
        self._keys, state = _first_state(env)
        self.num_envs = next(iter(state.done.shape), NUM_ENVS)
        functions = env.reset, env.step
        if not state.done.shape:
            self._keys, functions = (NUM_ENVS, 2), (jax.vmap(env.reset), jax.vmap(env.step))
        self._reset, self._step = map(jax.jit, functions)
        if reward_label(env, state) == "shaped":
            depths = range(1, len(layers))
            depth = next(n for n in depths if shapes_reward(layers[:n], layers[n], state))
            self.known_shaping = type(layers[depth - 1]).__name__
        self._resets_itself = any(is_known(each, *AUTORESET) for each in wrappers)
        self._action_size = env.action_size

    def reset(self, seed: int) -> Any:
        self._rng = np.random.default_rng(seed)
        self._state = self._fresh()
        return self._state.obs

    def _fresh(self) -> Any:
        return self._reset(self._rng.integers(1 << 30, size=self._keys).astype(np.uint32))

    def step(self) -> Row:
        actions = self._rng.uniform(-1, 1, (self.num_envs, self._action_size)).astype(np.float32)
        state = self._state = self._step(self._state, actions)
        terminated, truncated = map(np.asarray, endings(state))
        done = terminated | truncated
        if done.any() and not self._resets_itself:
            self._state = choose_rows(done, self._fresh(), state)
        starts = {env: fingerprint(self._state.obs, env) for env in np.flatnonzero(done).tolist()}
        return Row(state.obs, state.reward, terminated, truncated, starts)


def _first_state(env: Env) -> tuple[tuple[int, ...], Any]:
    """The shape of the keys that `reset` takes, one or a batch, and the shapes that it returns."""
    with suppress(TypeError, ValueError):
        state = jax.eval_shape(env.reset, np.zeros((NUM_ENVS, 2), np.uint32))
        if state.done.shape == (NUM_ENVS,):
            return (NUM_ENVS, 2), state
    return (2,), jax.eval_shape(env.reset, np.zeros(2, np.uint32))
