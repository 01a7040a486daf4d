"""Finding where a NaN or an infinity came from."""

import math
from collections.abc import Mapping

import numpy as np

from rollbook.rollouts.batch import Batch
from rollbook.trees import tree_leaves


def bad_input(batch: Batch, first_step: int, *, observations: bool) -> str | None:
    """The first non-finite reward (or observation), with its env and its step on the run's clock."""
    suspects = [("reward", batch.rewards)]
    if observations:
        suspects = [("observation", leaf) for leaf in tree_leaves((batch.obs, batch.next_obs))]
    for what, values in suspects:
        with np.errstate(over="ignore"):  # The learner works in float32.
            finite = np.isfinite(np.asarray(values, np.float32))
        if finite.all():
            continue
        bad = ~finite.reshape(*batch.valid.shape, -1).all(axis=2) & batch.valid
        if bad.any():
            row, env = np.argwhere(bad)[0]
            value = np.asarray(values)[row, env][~finite[row, env]].ravel()[0]
            step = first_step + np.count_nonzero(
                batch.delivered.ravel()[: row * bad.shape[1] + env]
            )
            return (
                f"env {env} gave the {what} {value} at step {step:,} "
                f"(episode {batch.episode[row, env]}, t={batch.t[row, env]})"
            )
    return None


def bad_scalar(scalars: Mapping[str, float]) -> str | None:
    for tag, value in scalars.items():
        if not math.isfinite(value):
            return f"{tag} became {value}"
    return None
