"""Batches of envs as patients."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from rollbook.doctor.autoreset import real_autoreset
from rollbook.doctor.patient import Patient, Row, fingerprint, is_standard, seeded
from rollbook.doctor.spy import Spy
from rollbook.envs.adapters.ale import AleVector
from rollbook.envs.adapters.envpool import EnvPool
from rollbook.envs.adapters.gymnasium import GymVector, normalised_mode
from rollbook.envs.adapters.pufferlib import Puffer
from rollbook.envs.adapters.simulators import Simulator, SimulatorVecEnv
from rollbook.envs.detect import as_envs
from rollbook.envs.hooks import Hooks
from rollbook.envs.infos import VectorStep
from rollbook.envs.normalisers import normalisers_in
from rollbook.envs.protocol import HostEnvs
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.envs.wrappers import library_names, walk
from rollbook.episodes.devices import to_host
from rollbook.trees import tree_leaves, tree_map


class BatchPatient(Patient):
    """An env as Rollbook itself plays it: for those that Rollbook builds, and for simulators."""

    def __init__(self, envs: HostEnvs):
        self.num_envs, self._envs = envs.num_envs, envs

    def reset(self, seed: int) -> Any:
        self._actions = seeded(batch_space(self._envs.action_space, self.num_envs), seed)
        return self._envs.reset(seed, seed_each_episode=True).obs

    def step(self) -> Row:
        step = self._last = tree_map(to_host, self._envs.step(self._actions.sample()))
        done = step.terminated | step.truncated
        over = done if step.game_over is None else step.game_over
        began = over if step.idle is None or not self._resets_late() else step.idle
        starts = {env: fingerprint(step.obs, env) for env in np.flatnonzero(began).tolist()}
        idle = False if step.idle is None else step.idle
        outcome = step.reward, step.terminated, step.truncated
        return Row(step.obs, *outcome, starts, step.score, game_goes_on=done & ~over, idle=idle)

    def _resets_late(self) -> bool:
        adapter = getattr(self._envs, "adapter", None)
        return adapter is not None and bool(adapter.autoreset == "next_step")


class VectorPatient(BatchPatient):
    """A user's vector env, played in the mode that it really has."""

    def __init__(self, adapter: VectorEnvAdapter):
        self._adapter, self._inner = adapter, getattr(adapter, "inner", adapter)
        env, inner = adapter.env, self._inner
        self._hooks = Hooks()
        self._spy: Spy | None = None
        self._repeats = 1
        self._finals_match: list[bool] = []
        self.declared_limit = adapter.time_limit()
        self.wrappers = library_names(env)
        self.seedable = not isinstance(inner, EnvPool | Simulator | SimulatorVecEnv)
        self.from_a_library = isinstance(inner, EnvPool | AleVector)
        if isinstance(inner, GymVector):
            self._look_inside(inner)
        self._raw: Any = None
        self._gives_finals = False
        super().__init__(as_envs(adapter, {}, owned=False))
        if isinstance(inner, AleVector):
            inner.must_play_whole_games = False  # To be reported, not refused.
        unpack = adapter.unpack

        def noting(result: Any) -> VectorStep:
            self._raw = result[0]
            self._gives_finals |= any(str(key).startswith("final_obs") for key in result[-1])
            return unpack(result)

        if not (adapter.on_device or isinstance(inner, Puffer)):  # They reuse buffers by design.
            adapter.unpack = noting  # type: ignore[method-assign]

    def _look_inside(self, adapter: GymVector) -> None:
        env, core = adapter.env, adapter.core
        stated = normalised_mode((getattr(env, "metadata", None) or {}).get("autoreset_mode"))
        self.declared_mode = (adapter.autoreset and stated) or adapter.autoreset
        self.real_mode = real_autoreset(adapter)
        adapter.assume(self.real_mode or "same_step")
        self._spy = Spy(core, self._hooks)
        for stack in adapter.stacks[:1]:
            self.wrappers = [*self.wrappers, *stack.library_names]
            self.limits, self._repeats = stack.limits, stack.repeat or 1
            self.declared_limit = next(iter(self.limits), None)
        # A wrapper may keep a game going past a reset, and a normaliser moves by design.
        self.seedable = all(stack.resets_plainly for stack in adapter.stacks)
        self.seedable &= not normalisers_in(env) and "NormalizeReward" not in self.wrappers
        *_, base = walk(getattr(core, "envs", [core])[0])
        self.from_a_library = is_standard(base)

    def step(self) -> Row:
        if self._spy:
            self._spy.take()
        row = super().step()
        adapter, label = self._inner, self._adapter.reward
        self.has_raw_score = label in ("raw", "record")
        self.known_shaping = "a wrapper" if label == "shaped" else None
        if isinstance(adapter, AleVector):
            self.known_shaping = "reward_clipping=True, its default" if adapter.clips else None
            self.splits_lives = adapter.restarts_at_deaths
        if isinstance(adapter, GymVector) and adapter.autoreset == "same_step":
            self._finals_match += [
                start == fingerprint(self._last.next_obs, env) for env, start in row.starts.items()
            ]
            floats = all(leaf.dtype.kind == "f" for leaf in tree_leaves(self._last.obs))
            always_match = self._finals_match[:10] == [True] * 10
            self.lost_finals = floats and always_match and self._gives_finals
        inner = self._spy.take() if self._spy else row.inner_rewards
        in_sync = getattr(adapter, "batch_size", self.num_envs) == self.num_envs
        held = self._raw if in_sync and self._raw is not None else row.held
        return row._replace(held=held, inner_rewards=inner, inner_steps=self._repeats)

    def close(self) -> None:
        self._hooks.close()
