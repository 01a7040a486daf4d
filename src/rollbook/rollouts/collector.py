"""Turning what a player plays into counted episodes and labelled batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rollbook.envs.protocol import CompiledEnvs, Envs, HostEnvs
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.rollouts.batch import Batch
from rollbook.rollouts.players import HostPlayer, Player, Trace, game_over
from rollbook.rollouts.policies import Actor, TraceableActor
from rollbook.trees import tree_map

BATCH_MODES = ("truncate_episodes", "complete_episodes")
STEP_CAP = 200_000


def player_for(envs: Envs, actor: Actor) -> Player:
    if isinstance(actor, TraceableActor):
        actor.program.check_fits(envs.observation_space, envs.action_space)
    if isinstance(envs, HostEnvs):
        return HostPlayer(envs)
    from rollbook.rollouts.compiled import CompiledPlayer, SteppedEnvs

    assert isinstance(envs, CompiledEnvs)
    return (
        CompiledPlayer(envs) if isinstance(actor, TraceableActor) else HostPlayer(SteppedEnvs(envs))
    )


class Collector:
    """Feeds one tracker, and names each sample's episode as that tracker does."""

    def __init__(
        self, player: Player, tracker: Tracker, rng: np.random.Generator, samples: bool = True
    ):
        self.tracker = tracker
        self._player = player
        self._rng = rng
        self._samples = samples
        self._episodes = np.arange(tracker.num_envs)
        self._next_episode = tracker.num_envs
        self._t = np.zeros(tracker.num_envs, np.int64)
        self.partial = np.zeros(tracker.num_envs, bool)

    def reset(self, actor: Actor, seed: int, *, seed_each_episode: bool = False) -> None:
        """Only before the first block, or after `finish`: no episode may be open."""
        self.note_start(self._player.reset(actor, seed, seed_each_episode=seed_each_episode))

    def note_start(self, partial: Array | None) -> None:
        if partial is not None:
            self.partial = partial.copy()
            self.tracker.mark_partial(partial)

    def collect(self, actor: Actor, rows: int, size: int | None = None) -> Batch:
        """`rows` vector steps. A last block may be padded to `size`, which saves a compilation."""
        size = size or rows
        fixed_length = not isinstance(self._player, HostPlayer)
        trace = self._player.play(
            actor, self._rng, size if fixed_length else rows, None, self._samples
        )
        present = None
        if rows < size and fixed_length:
            present = np.broadcast_to(np.arange(size)[:, None] < rows, trace.steps.reward.shape)
        return padded(self._count(trace, present), size)

    def finish(
        self, actor: Actor, wanted: Array | None = None, cap: int = STEP_CAP
    ) -> Iterator[Batch]:
        """Play each env (or each `wanted` one) to the end of its first whole episode."""
        ends_left = (1 + self.partial) * (True if wanted is None else wanted)
        played = 0
        while ends_left.any():
            if played >= cap:
                raise InputError(
                    f"an episode is still going after {played:,} steps; give the env a time limit "
                    "with max_episode_steps, or raise step_cap"
                )
            rows = min(self._player.finishing_rows, cap)
            trace = self._player.play(actor, self._rng, rows, ends_left, self._samples)
            over = game_over(trace.steps)
            present = over.cumsum(axis=0) - over < ends_left
            ends_left = ends_left - (over & present).sum(axis=0)
            played += rows
            yield self._count(trace, present)

    def _count(self, trace: Trace, present: Array | None) -> Batch:
        step = trace.steps
        over = game_over(step)
        score = step.reward if step.score is None else step.score
        self.tracker.step_block(
            score, step.terminated & over, over, step.columns, present=present, idle=step.idle
        )
        delivered = np.ones(over.shape, bool) if present is None else present
        valid = delivered if step.idle is None else delivered & ~step.idle
        episode, t = self._labels(over & valid, valid)
        flags = step.terminated, step.truncated & ~step.terminated
        seen = trace.obs, trace.actions, step.reward, *flags, step.next_obs, trace.action_masks
        return Batch(*seen, valid, delivered, episode, t)

    def _labels(self, ends: Array, valid: Array) -> tuple[Array, Array]:
        """Episodes are numbered in order of their start; `t` counts an episode's steps from 0."""
        rows, envs = ends.nonzero()
        tally = valid.cumsum(axis=0)
        # Both labels only rise from one episode to the next, so a running maximum spreads them.
        marks = np.full((2, len(ends) + 1, ends.shape[1]), np.iinfo(np.int64).min)
        marks[:, 0] = self._episodes, -self._t
        marks[:, rows + 1, envs] = self._next_episode + np.arange(len(rows)), tally[rows, envs]
        episode, origin = np.maximum.accumulate(marks, axis=1)
        self._episodes, self._t = episode[-1], tally[-1] - origin[-1]
        self._next_episode += len(rows)
        self.partial[envs] = False
        return episode[:-1], tally - 1 - origin[:-1]


def padded(batch: Batch, rows: int) -> Batch:
    """The batch at this length, with more or fewer rows of padding after its last."""
    if rows == len(batch.valid):
        return batch
    missing = max(0, rows - len(batch.valid))
    resized: Batch = tree_map(
        lambda array: np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))[:rows], batch
    )
    return resized


def joined(batches: list[Batch]) -> Batch:
    def join(*arrays: Any) -> Array:
        return np.concatenate(arrays)

    whole: Batch = tree_map(join, *batches)
    return whole
