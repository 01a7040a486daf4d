"""Playing a patient, and noting what is seen."""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollbook.doctor.patient import Patient, Row, fingerprint
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array
from rollbook.trees import tree_leaves

MAX_SECONDS = 30
USUAL_STEPS = 1200
MAX_STEPS = 10_000


class Ending(NamedTuple):
    length: int
    truncated: bool


@dataclass
class Notes:
    """What was seen while playing."""

    steps: int = 0
    endings: list[Ending] = field(default_factory=list)
    longest: int = 0
    repeats: int = 1  # The most inner steps in one step.
    starts: dict[int, list[bytes]] = field(default_factory=dict)
    lives_lost: int = 0
    changed_reward: tuple[float, float] | None = None  # (paid underneath, handed over)
    reuses_buffer: bool = False
    non_finite: str | None = None
    repeats_under_one_seed: bool = True
    varies_with_the_seed: bool = True
    plain_start: bool = True  # Whether the first observation looks fixed by design.


def examine(patient: Patient, steps: int | None) -> Notes:
    notes = Notes()
    if patient.seedable:
        first, again, other = (patient.opening(seed) for seed in (1, 1, 1001))
        if first and again and other:
            notes.repeats_under_one_seed = first == again
            notes.varies_with_the_seed = first[0] != other[0]
    obs = patient.reset(1)
    _note_values(notes, Row(obs, 0.0, False, False, {}))
    leaves = [to_host(leaf).astype(float) for leaf in tree_leaves(obs)]
    notes.plain_start = all(
        np.allclose(leaf, leaf.round(3), rtol=0, atol=1e-6, equal_nan=True) for leaf in leaves
    )
    notes.starts = {env: [fingerprint(obs, env)] for env in range(patient.num_envs)}
    limit = max([patient.declared_limit or 0, *patient.limits])
    steps = steps or min(MAX_STEPS, max(USUAL_STEPS, 2 * limit + 10))
    lengths, deadline = np.zeros(patient.num_envs, int), math.inf
    held, held_print = None, b""
    while notes.steps < steps and time.monotonic() < deadline:
        row = patient.step()
        deadline = min(deadline, time.monotonic() + MAX_SECONDS)  # From after any compilation.
        notes.reuses_buffer |= patient.lost_finals or (
            held is not None and fingerprint(held) != held_print
        )
        held, held_print = row.held, fingerprint(row.held)
        _note_values(notes, row)
        notes.repeats = max(notes.repeats, row.inner_steps)
        played = ~np.broadcast_to(row.idle, lengths.shape)
        lengths += played
        notes.steps, notes.longest = notes.steps + 1, max(notes.longest, int(lengths.max()))
        done = np.logical_or(row.terminated, row.truncated) & played
        notes.lives_lost += int(np.count_nonzero(done & row.game_goes_on))
        for env in np.flatnonzero(done & ~np.asarray(row.game_goes_on)).tolist():
            notes.endings.append(Ending(int(lengths[env]), bool(row.truncated[env])))
            lengths[env] = 0
        for env, start in row.starts.items():
            notes.starts[env].append(start)
    return notes


def _note_values(notes: Notes, row: Row) -> None:
    rewards: Array = np.asarray(row.rewards, float)
    observed = [to_host(leaf) for leaf in tree_leaves(row.held)]
    for what, values in [("reward", rewards), *(("observation", leaf) for leaf in observed)]:
        if not notes.non_finite and values.dtype.kind == "f" and not np.isfinite(values).all():
            notes.non_finite = f"{what} {values[~np.isfinite(values)][0]} at step {notes.steps}"
    if row.inner_rewards is not None and not notes.changed_reward:
        inner = np.asarray(row.inner_rewards, float)
        same = np.isclose(rewards, inner, rtol=1e-5, atol=1e-7, equal_nan=True) | row.idle
        for env in np.flatnonzero(~same)[:1]:
            notes.changed_reward = float(inner[env]), float(rewards[env])
