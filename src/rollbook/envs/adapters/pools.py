"""What EnvPool and ale-py's vector env share: rows named by `env_id`, in batches of any size."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs import infos
from rollbook.envs.protocol import Start, Step
from rollbook.envs.vector import VectorEnvAdapter
from rollbook.envs.vector_envs import VectorEnvs
from rollbook.envs.wrappers import comes_from
from rollbook.episodes.columns import Column
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.trees import tree_map


class AtariSignal(NamedTuple):
    """What the learner sees of an Atari game that Rollbook builds. The record has whole games."""

    clip: bool
    lives_end_episodes: bool

    @classmethod
    def take(cls, keywords: dict[str, Any], clip: str, *lives: str) -> "AtariSignal":
        """Remove the library's own options, which would spoil the score. Both default to on."""
        given = [keywords.pop(name) for name in lives if name in keywords]
        return cls(bool(keywords.pop(clip, True)), any(given) or not given)

    def apply(self, step: Step, lives_before: Any, info: Mapping[str, Any], xp: Any) -> Step:
        over = (step.terminated | step.truncated) & ~step.idle
        lost = (info["lives"] < lives_before) & ~step.idle & self.lives_end_episodes
        return step._replace(
            reward=xp.sign(step.reward) if self.clip else step.reward,
            terminated=step.terminated | (lost & ~over),
            score=step.reward,
            game_over=over,
        )


class Pool(VectorEnvAdapter):
    batch_size: int

    def __init__(self, env: Any, core: Any, num_envs: int):
        super().__init__(env, core)
        self.num_envs = num_envs
        self._in_order = np.arange(num_envs, dtype=np.int32).tobytes()

    def env_ids(self, info: Any) -> Array | None:
        ids: Array | None = info.get("env_id") if isinstance(info, Mapping) else None
        return None if ids is None or ids.tobytes() == self._in_order else ids

    def send(self, actions: Any, ids: Array) -> None:
        self.env.send(actions)


class PoolEnvs(VectorEnvs):
    """Plays an async pool in lockstep: every env's row is gathered before any env acts again."""

    adapter: Pool

    def __init__(
        self,
        adapter: Pool,
        columns: Mapping[str, Column],
        *,
        owned: bool,
        signal: AtariSignal | None = None,
        remake: Callable[[int], Pool] | None = None,
    ):
        super().__init__(adapter, columns, owned=owned)
        if self.num_envs % adapter.batch_size:
            raise InputError(
                f"to be played by Rollbook, an async pool's batch_size ({adapter.batch_size}) "
                f"must divide its num_envs ({self.num_envs})"
            )
        self._signal, self._remake = signal, remake
        # EnvPool fixes its seeds when it is made.
        self.takes_seeds = remake is not None or not comes_from(adapter.core, "envpool")
        self._batches: list[Array] = []
        self._info: Any = None

    def reset(self, seed: int, *, seed_each_episode: bool = False) -> Start:
        if self._remake and (seed_each_episode or self._info is None):
            self.env.close()
            self._use(self._remake(seed))
        return super().reset(seed)

    def step(self, actions: Any, active: Array | None = None) -> Step:
        before, step = self._info, super().step(actions)
        return self._signal.apply(step, before["lives"], self._info, np) if self._signal else step

    def _reset_env(self, seed: int) -> Any:
        result = self.adapter.reset_env(seed)
        if infos.reset_values(result)[1]:
            return self._gathered(result)
        if self.adapter.batch_size != self.num_envs:  # Gym's old reset does not name its rows.
            raise InputError("an async pool in Gym's old manner can be tracked, but not played")
        self._batches = [np.arange(self.num_envs)]
        return result

    def _step_env(self, actions: Any) -> Any:
        if len(self._batches) == 1:
            result = self.env.step(actions)
            self._info = result[-1]
            return result
        for ids in self._batches:
            self.adapter.send(actions[ids], ids)
        return self._gathered(self.env.recv())

    def _gathered(self, first: Any) -> Any:
        """The first batch of rows and all the others, as one result in order of env."""
        others = [self.env.recv() for _ in range(self.num_envs // self.adapter.batch_size - 1)]
        parts = [first, *((each[0], each[-1]) if len(first) == 2 else each for each in others)]
        self._batches = [part[-1]["env_id"] for part in parts]
        order = np.argsort(np.concatenate(self._batches))
        result = tree_map(lambda *rows: np.concatenate(rows)[order], *parts)
        self._info = result[-1]
        return result
