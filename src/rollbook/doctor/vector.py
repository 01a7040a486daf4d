"""Batches of envs as patients."""

from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from rollbook.doctor.patient import Patient, Row, class_names, fingerprint, is_standard, sampler
from rollbook.doctor.spy import Spy
from rollbook.envs import layers
from rollbook.envs.ale import AleVector
from rollbook.envs.conventions import Convention
from rollbook.envs.envpool import EnvPool
from rollbook.envs.gym_vector import GymVector, normalised_mode
from rollbook.envs.protocol import HostEnvs
from rollbook.envs.simulator import Simulator
from rollbook.episodes.devices import to_host
from rollbook.trees import tree_leaves, tree_map


class Protocolled(Patient):
    """An env as Rollbook itself plays it: for those that Rollbook builds, and for simulators."""

    def __init__(self, envs: HostEnvs):
        self.num_envs, self._envs = envs.num_envs, envs

    def reset(self, seed: int) -> Any:
        self._actions = sampler(batch_space(self._envs.action_space, self.num_envs), seed)
        return self._envs.reset(seed, seed_each_episode=True).obs

    def step(self) -> Row:
        step = self._last = tree_map(to_host, self._envs.step(self._actions.sample()))
        done = step.terminated | step.truncated
        over = done if step.game_over is None else step.game_over
        began = over if step.idle is None or not self._resets_late() else step.idle
        starts = {env: fingerprint(step.obs, env) for env in np.flatnonzero(began).tolist()}
        idle = False if step.idle is None else step.idle
        return Row(
            step.obs,
            step.reward,
            step.terminated,
            step.truncated,
            starts,
            step.score,
            done & ~over,
            idle,
        )

    def _resets_late(self) -> bool:
        convention = getattr(self._envs, "convention", None)
        return convention is not None and bool(convention.autoreset == "next_step")


class Vector(Protocolled):
    """A user's vector env, played in the mode that it really has."""

    def __init__(self, convention: Convention):
        env = convention.env
        self._convention = convention
        self._spies: list[Spy] = []
        self._repeats = 1
        self._finals_match: list[bool] = []
        self.declared_limit = convention.time_limit()
        self.wrappers = class_names(env)
        self.seedable = not isinstance(convention, EnvPool | Simulator)
        self.from_a_library = isinstance(convention, EnvPool | AleVector)
        if isinstance(convention, GymVector):
            self._look_inside(convention)
        self._raw: Any = None
        self._gives_finals = False
        super().__init__(convention.driver({}, owned=False))
        counts = convention.counts

        def noting(result: Any) -> Any:
            self._raw = result[0]
            self._gives_finals |= any(str(key).startswith("final_obs") for key in result[-1])
            return counts(result)._replace(restarted=None)  # To be reported, not refused.

        if not isinstance(convention, Simulator):  # Simulators reuse their buffers by design.
            convention.counts = noting  # type: ignore[method-assign]

    def _look_inside(self, convention: GymVector) -> None:
        base = convention.env.unwrapped
        stated = normalised_mode(convention.env.metadata.get("autoreset_mode"))
        self.declared_mode = stated or convention.autoreset
        self.real_mode = convention.autoreset = real_autoreset(base, convention)
        self.wrappers = [*self.wrappers, *(name.split()[0] for name in convention.inner_names()[0])]
        self._spies = [Spy(base)]
        if layers.is_gymnasium(base, "SyncVectorEnv"):
            self.limits = layers.time_limits(base.envs[0])
            self.declared_limit = next(iter(self.limits), None)
            base = base.envs[0].unwrapped
        self.from_a_library = is_standard(base)
        names = layers.wrapper_names(convention.env) + convention.inner_names()[0]
        shaping = [name.split()[0] for name in names if layers.shapes(name)]
        self.known_shaping = shaping[0] if shaping else None
        self.splits_lives = convention.layers.has_lives
        self.seedable = not self.splits_lives and not any("Normalize" in n for n in self.wrappers)
        if layers.is_gymnasium(convention.env.unwrapped, "SyncVectorEnv"):
            self._repeats = layers.action_repeat(convention.env.unwrapped.envs[0]) or 1
        elif any("Skip" in name or "Repeat" in name for name in self.wrappers):
            self.declared_limit = None  # The skip's size lies in another process.

    def step(self) -> Row:
        for spy in self._spies:
            spy.take()
        row = super().step()
        convention = self._convention
        self.has_raw_score = convention.reward in ("raw", "record")
        if isinstance(convention, AleVector):
            self.known_shaping = "reward_clipping=True, its default" if convention.clips else None
            self.splits_lives = convention.restarts_at_deaths
        if isinstance(convention, GymVector) and convention.autoreset == "same_step":
            self._finals_match += [
                start == fingerprint(self._last.next_obs, env) for env, start in row.starts.items()
            ]
            floats = all(leaf.dtype.kind == "f" for leaf in tree_leaves(self._last.obs))
            self.lost_finals = (
                floats and self._finals_match[:10] == [True] * 10 and self._gives_finals
            )
        inner = self._spies[0].take() if self._spies else row.inner_rewards
        lockstep = (
            self._raw is not None
            and getattr(convention, "batch_size", self.num_envs) == self.num_envs
        )
        return row._replace(
            held=self._raw if lockstep else row.held, inner_rewards=inner, inner_steps=self._repeats
        )

    def close(self) -> None:
        for spy in self._spies:
            spy.remove()


def real_autoreset(base: Any, convention: GymVector) -> str:
    """The mode that the env's behaviour shows, or the declared one where it shows nothing."""
    if any(layers.is_gymnasium(base, f"{kind}VectorEnv") for kind in ("Sync", "Async")):
        return convention.autoreset  # These follow their own attribute, whatever the metadata says.
    actions = sampler(batch_space(base.single_action_space, base.num_envs), 0)
    base.reset(seed=0)
    after_ends: list[tuple[float, bool]] = []
    first_rewards, ages, lengths = None, np.zeros(base.num_envs, int), []
    done = np.zeros(base.num_envs, bool)
    for _ in range(2 * (convention.time_limit() or 600) + 10):
        _, rewards, terminated, truncated, info = base.step(actions.sample())
        rewards, ended = to_host(rewards), to_host(terminated | truncated)
        if "final_obs" in info or "final_observation" in info:
            return "same_step"
        first_rewards = rewards.copy() if first_rewards is None else first_rewards
        after_ends += zip(rewards[done].tolist(), ended[done].tolist(), strict=True)
        ages += 1
        lengths += ages[ended].tolist()
        ages[ended], done = 0, ended.copy()
    if not after_ends or first_rewards is None:
        return convention.autoreset
    if all(again for _, again in after_ends) and lengths[0] > 1:
        return "disabled"
    if any(reward or again for reward, again in after_ends):
        return "disabled" if convention.autoreset == "disabled" else "same_step"
    # A reset-only row pays nothing, and makes every episode after the first look a step longer.
    firsts, laters = set(lengths[: base.num_envs]), set(lengths[base.num_envs :])
    if len(firsts) == len(laters) == 1 and laters.pop() - (first := firsts.pop()) in (0, 1):
        return "same_step" if lengths[-1] == first else "next_step"
    return "next_step" if first_rewards.all() else convention.autoreset
