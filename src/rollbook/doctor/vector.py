"""Batches of envs as patients."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from rollbook.doctor.autoreset import real_autoreset
from rollbook.doctor.patient import Patient, Row, fingerprint, is_standard, seeded, wrapper_types
from rollbook.doctor.spy import Spy
from rollbook.envs import wrappers as layers
from rollbook.envs.adapters.ale import AleVector
from rollbook.envs.adapters.envpool import EnvPool
from rollbook.envs.adapters.gymnasium import GymVector, normalised_mode
from rollbook.envs.adapters.simulators import Simulator
from rollbook.envs.protocol import HostEnvs
from rollbook.envs.vector import VectorEnvAdapter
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
        env = adapter.env
        self._adapter = adapter
        self._spy: Spy | None = None
        self._repeats = 1
        self._finals_match: list[bool] = []
        self.declared_limit = adapter.time_limit()
        self.wrappers = wrapper_types(env)
        self.seedable = not isinstance(adapter, EnvPool | Simulator)
        self.from_a_library = isinstance(adapter, EnvPool | AleVector)
        if isinstance(adapter, GymVector):
            self._look_inside(adapter)
        self._raw: Any = None
        self._gives_finals = False
        super().__init__(adapter.driver({}, owned=False))
        counts = adapter.counts

        def noting(result: Any) -> Any:
            self._raw = result[0]
            self._gives_finals |= any(str(key).startswith("final_obs") for key in result[-1])
            return counts(result)._replace(restarted=None)  # To be reported, not refused.

        if not isinstance(adapter, Simulator):  # Simulators reuse their buffers by design.
            adapter.counts = noting  # type: ignore[method-assign]

    def _look_inside(self, adapter: GymVector) -> None:
        env, inner_names = adapter.env, adapter.inner_names()[0]
        stated = normalised_mode(env.metadata.get("autoreset_mode"))
        self.declared_mode = stated or adapter.autoreset
        self.real_mode = adapter.autoreset = real_autoreset(adapter)
        self.wrappers = [*self.wrappers, *(name.split()[0] for name in inner_names)]
        shaping = filter(layers.shapes, layers.wrapper_names(env) + inner_names)
        self.known_shaping = next((name.split()[0] for name in shaping), None)
        self.splits_lives = adapter.each[0].has_lives
        self.seedable = not self.splits_lives and not any("Normalize" in n for n in self.wrappers)
        base = env.unwrapped
        self._spy = Spy(base)
        if layers.is_gymnasium(base, "SyncVectorEnv"):
            self.limits = layers.time_limits(first := base.envs[0])
            self.declared_limit = next(iter(self.limits), None)
            self._repeats, base = layers.action_repeat(first) or 1, first.unwrapped
        elif any("Skip" in name or "Repeat" in name for name in self.wrappers):
            self.declared_limit = None  # The skip's size lies in another process.
        self.from_a_library = is_standard(base)

    def step(self) -> Row:
        if self._spy:
            self._spy.take()
        row = super().step()
        adapter = self._adapter
        self.has_raw_score = adapter.reward in ("raw", "record")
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
        if self._spy:
            self._spy.remove()
