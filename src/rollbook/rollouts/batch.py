"""Transitions as a learner takes them, and as a user reads them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.table import Array, Episodes
from rollbook.trees import tree_map


class Batch(NamedTuple):
    """[time, env] arrays, in time order. Where `valid` is False, the other fields mean nothing."""

    obs: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any  # False where `terminated` holds.
    next_obs: Any  # The true final observation, where an episode ends.
    action_masks: Any
    valid: Any  # False for reset-only rows and for padding.
    delivered: Any  # Cells that took a tick of the clock: all but the padding.
    episode: Any
    t: Any


def episode_order(batch: Batch) -> Array:
    """The valid cells of the flattened batch, episode by episode, each in time order."""
    cells = np.flatnonzero(batch.valid)
    return cells[np.argsort(batch.episode.ravel()[cells], kind="stable")]


@dataclass(frozen=True, repr=False)
class Rollout:
    """Flat transitions, episode by episode in order of their start, each in time order."""

    obs: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    next_obs: Any
    action_masks: Array | None
    episode: Array
    t: Array
    env: Array
    episodes: Episodes | None = None  # Those that ended in the rollout, with their raw scores.

    @classmethod
    def of(cls, batch: Batch, cells: Array, episodes: Episodes | None = None) -> "Rollout":
        rows, envs = np.divmod(cells, batch.valid.shape[1])
        flat = tree_map(lambda array: np.asarray(array)[rows, envs], batch._asdict())
        del flat["valid"], flat["delivered"]
        return cls(**flat, env=envs, episodes=episodes)

    def __len__(self) -> int:
        return len(self.t)

    def __repr__(self) -> str:
        return f"<Rollout: {len(self):,} steps of {len(np.unique(self.episode)):,} episodes>"
