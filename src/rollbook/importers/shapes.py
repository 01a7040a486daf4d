"""Refusing a CSV whose rows are not the episodes of one run."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rollbook.episodes.table import Array, Rows
from rollbook.errors import InputError
from rollbook.importers.ordering import is_unique

_RUN = "(run|trial|exp|experiment)(id|name)?|algorithm|algo|alg|method"
_SEED = "(run|random)?seed"
_ENV = "(env|environment|task|game)(id|name)?"
_PART_OF_A_RUN = "(env|worker|actor|rank|process|attempt)(id|idx|index)?"
_DONE = "(is)?(dones?|last)"
_TERMINATED = "(is)?(terminated|terminals?|terminations?)"
_TRUNCATED = "(is)?(truncated|truncations?|timeouts?)"


def check_rows_are_episodes(path: Path, found: Rows, numbers: Array | None, columns: Rows) -> None:
    """`found` is by role, and the other `columns` are by their plain names."""
    if is_unique(numbers) or ("lengths" in found and not _mostly(np.diff(found["lengths"]) == 1)):
        return
    repeated = numbers is not None and len(numbers) > 2 and _mostly(np.diff(numbers) == 0)
    if (repeated and "env" not in columns) or _has_unfinished_rows(found, columns):
        raise InputError(
            f"{path} seems to have a row for each step, not for each episode; "
            "if its rows are episodes, name the column of returns with --returns"
        )


def _has_unfinished_rows(found: Rows, columns: Rows) -> bool:
    done, terminated, truncated = (
        [values == 0 for name, values in columns.items() if re.fullmatch(pattern, name)]
        for pattern in (_DONE, _TERMINATED, _TRUNCATED)
    )
    if not (flags := [*done, *terminated, *truncated]):
        return False
    unflagged = np.logical_and.reduce(flags)
    if done or (terminated and truncated):
        return bool(unflagged.any())
    # With one flag of the two, an episode may have ended in the other way.
    return _mostly(unflagged) and not ("steps" in found and _mostly(np.diff(found["steps"]) > 1))


def check_one_run(path: Path, steps: Array | None, numbers: Array | None, columns: Rows) -> None:
    for name in _marks_of_runs(steps, numbers, columns):
        raise InputError(
            f"{path} holds several runs, which differ in {name}; save each in a file of its own"
        )


def _marks_of_runs(steps: Array | None, numbers: Array | None, columns: Rows) -> Iterator[str]:
    stands = [np.diff(counter) <= 0 for counter in (steps, numbers) if counter is not None]
    for name, values in columns.items():
        if values.dtype != object and re.fullmatch(_PART_OF_A_RUN, name):
            continue
        if re.fullmatch(f"{_RUN}|{_SEED}|{_ENV}", name):
            if _labels_runs(name, values, stands):
                yield name
        elif numbers is not None and len(numbers):
            # Any setting that changes only where the episodes are counted from the start again.
            anew = (numbers[1:] == numbers.min()) & (np.diff(numbers) < 0)
            if anew.any() and (changes := values[1:] != values[:-1]).any() and anew[changes].all():
                yield name


def _labels_runs(name: str, values: Array, stands: list[Array]) -> bool:
    """`stands` marks, for each count of steps or episodes, the rows where it does not go on."""
    labels, codes = np.unique(values.astype(str), return_inverse=True)
    if not 1 < len(labels) <= len(values) / 2:  # A seed for each episode marks no run.
        return False
    changes = np.diff(codes) != 0
    if not stands:  # One run may take turns among its seeds or envs.
        return bool(re.fullmatch(_RUN, name) or changes.sum() == len(labels) - 1)
    if re.fullmatch(_ENV, name):  # Two envs of one run may end on the same step.
        return any(_mostly(each[changes]) for each in stands)
    return any(each[changes].any() for each in stands)


def _mostly(flags: Array) -> bool:
    return bool(flags.sum() > len(flags) / 2)
