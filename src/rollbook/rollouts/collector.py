"""Turning what a player plays into counted episodes and labelled batches."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from rollbook.envs.adapters.pettingzoo import Team
from rollbook.envs.protocol import CompiledEnvs, Envs, HostEnvs, Step
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import InputError
from rollbook.rollouts.batch import Batch, Labels, Transitions
from rollbook.rollouts.players import (
    HostPlayer,
    Player,
    SelfPlayingEnvs,
    Trace,
    game_over,
    whole_ends,
)
from rollbook.rollouts.policies import Actor, TraceableActor
from rollbook.settings import STEP_CAP
from rollbook.trees import tree_map

BATCH_MODES = ("truncate_episodes", "complete_episodes")


class StepCapError(InputError):
    """An episode did not end."""


def too_long(steps: int) -> StepCapError:
    return StepCapError(
        f"an episode is still going after {steps:,} steps; give the env a time limit with "
        "max_episode_steps, or raise step_cap"
    )


def refuse_team(envs: Envs) -> None:
    if isinstance(envs, Team):
        raise InputError(
            "multi-agent envs can be tracked and evaluated, but not trained or collected"
        )


def player_for(envs: Envs, actor: Actor) -> Player:
    refuse_team(envs)
    if isinstance(actor, TraceableActor):
        actor.program.check_fits(envs.observation_space, envs.action_space)
    if isinstance(envs, SelfPlayingEnvs):
        return envs.player()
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
        self.compiled = player.compiled
        self._player = player
        self._rng = rng
        self._samples = samples
        self._follow_tracker()
        self._overplayed = False  # Whether the envs have gone on past the rows that were counted.
        self._uncounted: tuple[Batch, Callable[[], Step]] | None = None

    def reset(self, actor: Actor, seed: int, *, seed_each_episode: bool = False) -> None:
        """Only before the first block, or after `finish`: no episode may be open."""
        self._player.reset(actor, seed, seed_each_episode=seed_each_episode)

    def cut(self, envs: Array | None) -> None:
        """These envs have lost their open episodes."""
        if envs is not None:
            self.tracker.reset(envs)
            self._follow_tracker()

    def saved(self) -> dict[str, Any]:
        player = None if self._overplayed and self.compiled else self._player.saved()
        return {"player": player, "rng": self._rng.bit_generator.state}

    def collect(self, actor: Actor, rows: int, size: int | None = None) -> Batch:
        """`rows` vector steps. A last block may be padded to `size`, which saves a compilation."""
        self.count()
        size = size or rows
        trace, present = self._play(actor, size if self.compiled else rows, None), None
        self._overplayed = rows < size and self.compiled
        if self._overplayed:
            present = np.broadcast_to(np.arange(size)[:, None] < rows, trace.steps.reward.shape)
        return self._batch(trace, present).resized(size)

    def finish(
        self, actor: Actor, wanted: Array | None = None, cap: int = STEP_CAP
    ) -> Iterator[Batch]:
        """Play each env (or each `wanted` one) to the end of its first whole episode."""
        self.count()
        wanted = np.ones(self.tracker.num_envs, bool) if wanted is None else wanted
        played, self._overplayed = 0, True
        while wanted.any():
            if played >= cap:
                raise too_long(played)
            rows = min(self._player.finishing_rows, cap - played)
            trace = self._play(actor, rows, wanted)
            over = whole_ends(_on_host(trace.steps))
            present = wanted & (over.cumsum(axis=0) == over)
            wanted = wanted & ~over.any(axis=0)
            played += rows
            batch = self._batch(trace, present)
            self.count()
            yield batch

    def count(self) -> None:
        """Give the tracker the last batch, unless it has it already."""
        if self._uncounted is None:
            return
        (batch, counts), self._uncounted = self._uncounted, None
        step = counts()
        over, score = game_over(step), step.reward if step.score is None else step.score
        present = batch.labels.delivered
        self.tracker.step_block(
            score,
            step.terminated & over,
            over,
            step.columns,
            present=present,
            idle=step.idle,
            partial=step.partial,
        )

    def _play(self, actor: Actor, rows: int, wanted: Array | None) -> Trace:
        noise = actor.noise(self._rng, rows, self.tracker.num_envs)
        trace = self._player.play(actor, noise, wanted, self._samples)
        self.cut(trace.restarted)
        return trace

    def _follow_tracker(self) -> None:
        tracker = self.tracker
        self._episodes, self._t = tracker.open_ids.copy(), tracker.open_lengths.copy()
        self._next_episode = tracker.next_id

    def _batch(self, trace: Trace, present: Array | None) -> Batch:
        step = trace.steps
        delivered = np.ones(step.reward.shape, bool) if present is None else present
        valid = delivered if step.idle is None else delivered & ~np.asarray(step.idle)
        moves = trace.obs, trace.actions, step.reward, step.terminated, step.truncated
        counts = cache(lambda: _on_host(step))  # Later, as it waits for any device.
        batch = Batch(
            Transitions(*moves, step.next_obs, trace.action_masks, valid, step.next_mask),
            lambda: Labels(
                *self._labels(game_over(counts()) & valid, valid), delivered, counts().partial
            ),
            trace.memory,
        )
        self._uncounted = batch, counts
        return batch

    def _labels(self, ends: Array, valid: Array) -> tuple[Array, Array]:
        """Episodes are numbered in order of their start; `t` counts an episode's steps from 0."""
        rows, envs = ends.nonzero()
        tally = valid.cumsum(axis=0)
        # Both labels only rise from one episode to the next, so a running maximum spreads them.
        episode = np.zeros((len(ends) + 1, ends.shape[1]), np.int64)
        origin = np.full_like(episode, np.iinfo(np.int64).min)
        episode[0], origin[0] = self._episodes, -self._t
        episode[rows + 1, envs] = np.arange(self._next_episode, self._next_episode + len(rows))
        origin[rows + 1, envs] = tally[rows, envs]
        episode, origin = np.maximum.accumulate(episode), np.maximum.accumulate(origin)
        self._episodes, self._t = episode[-1], tally[-1] - origin[-1]
        self._next_episode += len(rows)
        return episode[:-1], tally - 1 - origin[:-1]


def _on_host(step: Step) -> Step:
    """What counting needs of a block."""
    counts: Step = tree_map(
        np.asarray, step._replace(next_obs=None, action_mask=None, next_mask=None)
    )
    return counts
