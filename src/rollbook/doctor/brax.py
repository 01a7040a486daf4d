"""A user's Brax or Playground env as a patient, under its own wrappers."""

from typing import Any

import jax
import numpy as np

from rollbook.doctor.patient import Patient, Row, fingerprint, wrapper_types
from rollbook.envs import wrappers as layers
from rollbook.envs.functional import choose_rows

NUM_ENVS = 2


class BraxPatient(Patient):
    def __init__(self, env: Any):
        self.wrappers = wrapper_types(env)
        own = [vars(layer) for layer in layers.walk(env)]
        episodes = [each for each in own if "episode_length" in each and "env" in each]
        self.limits = [-(-each["episode_length"] // each["action_repeat"]) for each in episodes]
        self.declared_limit = next(iter(self.limits), None)
        self.known_shaping = next(filter(layers.shapes, self.wrappers), None)
        batches = [each["batch_size"] for each in own if "batch_size" in each and "env" in each]
        batched = any("Vmap" in name for name in self.wrappers)
        self._one_key = any(batches)
        self.num_envs = next(filter(None, batches), NUM_ENVS)
        functions = (env.reset, env.step) if batched else map(jax.vmap, (env.reset, env.step))
        self._reset, self._step = map(jax.jit, functions)
        self._resets_itself = any("AutoReset" in name for name in self.wrappers)
        self._action_size = env.action_size

    def reset(self, seed: int) -> Any:
        self._rng = np.random.default_rng(seed)
        self._state = self._fresh()
        return self._state.obs

    def _fresh(self) -> Any:
        keys = self._rng.integers(1 << 30, size=(self.num_envs, 2)).astype(np.uint32)
        return self._reset(keys[0] if self._one_key else keys)

    def step(self) -> Row:
        actions = self._rng.uniform(-1, 1, (self.num_envs, self._action_size)).astype(np.float32)
        state = self._state = self._step(self._state, actions)
        done = np.asarray(state.done) > 0
        truncated = done & (np.asarray(state.info.get("truncation", 0)) > 0)
        if done.any() and not self._resets_itself:
            self._state = choose_rows(done, self._fresh(), state)
        starts = {env: fingerprint(self._state.obs, env) for env in np.flatnonzero(done).tolist()}
        return Row(state.obs, state.reward, done & ~truncated, truncated, starts)
