"""Ordered rollouts for users."""

from contextlib import closing
from typing import Any

import numpy as np

from rollbook.envs.making import open_envs
from rollbook.envs.protocol import first_seed
from rollbook.episodes.columns import ColumnSpecs, keyed_by_name
from rollbook.episodes.table import Array
from rollbook.episodes.tracker import Tracker
from rollbook.errors import unknown
from rollbook.rollouts.arguments import check_counts, recipe_for
from rollbook.rollouts.batch import Batch, Rollout, episode_order
from rollbook.rollouts.collector import BATCH_MODES, STEP_CAP, Collector, joined, player_for
from rollbook.rollouts.policies import as_actor

BLOCK_ROWS = 1024


def collect(
    policy: Any,
    env: Any,
    steps: int,
    *,
    batch_mode: str = "truncate_episodes",
    num_envs: int | None = None,
    seed: int = 0,
    deterministic: bool | None = None,
    columns: ColumnSpecs | None = None,
    step_cap: int = STEP_CAP,
    **env_options: Any,
) -> Rollout:
    """Transitions, episode by episode. Episode k is seeded from (seed, k), as in `evaluate`.

    "truncate_episodes" gives exactly `steps` of them. "complete_episodes" gives the first episodes
    to start, whole, until there are `steps` or more. There is one env unless `num_envs` says more.
    """
    check_counts(seed, steps=steps, num_envs=num_envs, step_cap=step_cap)
    if batch_mode not in BATCH_MODES:
        raise unknown("batch_mode", batch_mode, BATCH_MODES)
    whole = batch_mode == "complete_episodes"
    recipe = recipe_for(env, columns, env_options)
    with closing(open_envs(recipe, num_envs, 1)) as envs:
        actor = as_actor(policy, deterministic, on_device=getattr(envs, "on_device", False))
        width = envs.num_envs
        tracker = Tracker(width, columns=keyed_by_name(recipe.columns))
        collector = Collector(player_for(envs, actor), tracker, np.random.default_rng([seed, 1]))
        collector.reset(actor, first_seed(seed), seed_each_episode=True)
        stubs = collector.partial.nonzero()[0] if whole else []

        def usable(batch: Batch) -> Batch:
            return batch._replace(valid=batch.valid & ~np.isin(batch.episode, stubs))

        # Finishing adds at least one step per env.
        batches, missing = [], steps - width * whole
        while missing > 0:
            batches.append(usable(collector.collect(actor, min(BLOCK_ROWS, -(-missing // width)))))
            missing -= int(batches[-1].valid.sum())
        if whole:
            batches += map(usable, collector.finish(actor, cap=step_cap))

    batch = joined(batches)
    batch = batch._replace(actions=actor.to_env(batch.actions))
    cells = _whole_episodes(batch, steps) if whole else _earliest(batch, steps)
    episodes = tracker.drain().with_context(shaped=envs.reward == "shaped")
    ids, counts = np.unique(batch.episode.ravel()[cells], return_counts=True)
    held = dict(zip(ids.tolist(), counts.tolist(), strict=True))
    inside = [
        held.get(i) == n for i, n in zip(episodes.ids.tolist(), episodes.lengths, strict=True)
    ]
    return Rollout.of(batch, cells, episodes[np.array(inside, bool)])


def _earliest(batch: Batch, steps: int) -> Array:
    in_time = batch.valid & (batch.valid.cumsum().reshape(batch.valid.shape) <= steps)
    return episode_order(batch._replace(valid=in_time))


def _whole_episodes(batch: Batch, steps: int) -> Array:
    cells = episode_order(batch)
    ids = batch.episode.ravel()[cells]
    return cells[ids <= ids[steps - 1]]
