"""The order in which a CSV's episodes ended, and which of its columns count up over the run."""

from collections.abc import Sequence

import numpy as np

from rollbook.episodes.table import Array

RISES_PER_FALL = 5


def is_clock(values: Array) -> bool:
    """Whether values count up over a run, with rare falls where it was resumed.

    Lengths and durations fall about as often as they rise, or stay level, as under a time limit.
    """
    values = values[~np.isnan(values)]
    changes = np.flatnonzero(np.diff(values))
    longest_level = np.diff(changes, prepend=-1, append=len(values) - 1).max()
    rises = len(changes) - falls(values)
    level = longest_level > max(2, len(values) / 2)
    return bool(rises > 0 and rises >= RISES_PER_FALL * falls(values) and not level)


def falls(values: Array) -> int:
    return int((np.diff(values[~np.isnan(values)]) < 0).sum())


def is_unique(numbers: Array | None) -> bool:
    return numbers is not None and len(np.unique(numbers)) == len(numbers)


def episode_order(
    count: int, numbers: Array | None, dates: Array | None, counters: Sequence[Array]
) -> Array:
    """By the episodes' numbers, else by times that are known to be a clock, else as in the file.

    A file is turned round if one of the `counters` runs backwards as a clock, and none forwards.
    """
    if numbers is not None and is_unique(numbers):
        return numbers.argsort()
    order = np.arange(count)
    counters = [each for each in (numbers, *counters) if each is not None]
    if not any(map(is_clock, counters)) and any(is_clock(each[::-1]) for each in counters):
        order = order[::-1]
    if dates is not None and not np.isnan(dates).any():
        return np.asarray(order[dates[order].argsort(kind="stable")])
    return order


def continued(values: Array, restarts: Array) -> Array:
    """A clock that counts on where it began again. `restarts` marks the last value before each."""
    ends = np.where(restarts, values[:-1], 0)
    return np.concatenate([values[:1], values[1:] + ends.cumsum()])
