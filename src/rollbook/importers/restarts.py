"""Joining a folder's event files, where a later one may take back what an earlier one logged."""

import itertools
from collections import defaultdict

import numpy as np

from rollbook.episodes.table import NEVER, Array
from rollbook.errors import InputError
from rollbook.importers.configs import hyperparameters
from rollbook.importers.events import EventFile
from rollbook.importers.log import Points
from rollbook.text import counted


def check_one_run(files: list[EventFile], tag: str) -> None:
    """Files that both log returns must follow one another, with the same seed and env."""
    for first, second in itertools.pairwise(file for file in files if tag in file.scalars):
        before, after = hyperparameters(first), hyperparameters(second)
        differing = [
            key
            for key in ("seed", "env_id")
            if key in before and key in after and before[key] != after[key]
        ]
        if differing or second.scalars[tag].times[0] < first.scalars[tag].times[-1]:
            why = f"differ in {differing[0]}" if differing else "were written at the same time"
            raise InputError(
                f"{first.path} and {second.path.name} {why}, so they are not one run; "
                "import one file at a time"
            )


def valid_until(files: list[EventFile], tag: str, lengths: str | None) -> list[int]:
    """For each file, the step from which a later one replaces it."""
    limits, limit = [], NEVER
    first = next(file for file in files if tag in file.scalars)
    for file in reversed(files):
        limits.append(limit if tag in file.scalars else NEVER)
        if file.purge_step is not None:
            limit = min(limit, file.purge_step)
        elif tag in file.scalars:
            pace = _steps_per_length(file, tag, lengths)
            anew = pace is not None and pace == _steps_per_length(first, tag, lengths)
            limit = 0 if anew else min(limit, int(file.scalars[tag].steps.min()))
    return limits[::-1]


def _steps_per_length(file: EventFile, tag: str, lengths: str | None) -> int | None:
    """From step 0, the first episode ends at its length times the number of envs."""
    if lengths is None or lengths not in file.scalars:
        return None
    step, length = file.scalars[tag].steps[0], file.scalars[lengths].values[0]
    if step + 1 == length:
        return 1
    return int(step // length) if length >= 1 and step % length == 0 else None


def joined_scalars(
    files: list[EventFile], limits: list[int], notes: list[str]
) -> dict[str, Points]:
    """One curve for each tag, without the points that a restart logged again."""
    parts: dict[str, list[Points]] = defaultdict(list)
    resumed: dict[str, int] = {}
    taken_back = 0
    for file, limit in zip(reversed(files), reversed(limits), strict=True):
        for tag, points in file.scalars.items():
            again = resumed.get(tag, NEVER)
            resumed[tag] = min(again, int(points.steps.min()))
            kept: Array = points.steps < min(limit, again)
            taken_back += int((~kept).sum())
            if kept.any():
                parts[tag].insert(0, points if kept.all() else points.take(kept))
    if taken_back:
        notes.append(f"left out {counted(taken_back, 'scalar')} that a restart took back")
    return {
        tag: Points(*map(np.concatenate, zip(*pieces, strict=True)))
        for tag, pieces in parts.items()
    }
