"""An update as tagged numbers, for the sinks that draw curves."""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from rollbook.episodes.summary import Summary
from rollbook.sinks.update import Update

RETURN_TAG, LENGTH_TAG = "charts/episodic_return", "charts/episodic_length"
SHAPED_RETURN_TAG = "charts/episodic_shaped_return"
_OURS = (
    *(RETURN_TAG, SHAPED_RETURN_TAG, LENGTH_TAG, "iteration/", "window/", "columns/"),
    *("eval/return_", "eval/shaped_return_", "eval/episodes", "eval/invalid_episodes"),
    "eval/cut_episodes",
)


class Point(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


def summary_values(prefix: str, summary: Summary) -> dict[str, float]:
    """With no episodes there is no mean, least of all a zero."""
    values: dict[str, float] = {}
    if summary.count:
        figures: tuple[Any, ...] = summary.mean, summary.std, summary.min, summary.max
        values = dict(
            zip(_summary_tags(prefix, summary.shaped), (*figures, summary.count), strict=True)
        )
    if summary.invalid:
        values[f"{prefix}/invalid_episodes"] = summary.invalid
    return values


@cache
def _summary_tags(prefix: str, shaped: bool) -> tuple[str, ...]:
    name = f"{prefix}/shaped_return" if shaped else f"{prefix}/return"
    return f"{name}_mean", f"{name}_std", f"{name}_min", f"{name}_max", f"{prefix}/episodes"


def logged_points(update: Update) -> Iterator[Point]:
    """One point per call of `log`, then the summaries of iterations and evaluations."""
    scalars = update.scalars
    # A trainer's own curve under one of our tags would spoil ours, so it is moved.
    moved = {tag: f"trainer/{tag}" for tag in set(scalars.tag) if tag.startswith(_OURS)}
    tags = map(moved.get, scalars.tag, scalars.tag) if moved else scalars.tag
    pairs = zip(tags, scalars.value, strict=True)
    for (step, time), call in itertools.groupby(zip(scalars.step, scalars.time, strict=True)):
        yield Point(step, time, dict(itertools.islice(pairs, len(list(call)))))
    for each in update.iterations:
        if values := summary_values("iteration", each.summary):
            if each.lengths.mean:
                values["iteration/length_mean"] = each.lengths.mean
            yield Point(each.step, each.time, values)
    for evaluation in update.evaluations:
        summary = evaluation.episodes.summary()
        # The episodes that did end are the short ones, so their mean is no score.
        values = (
            {"eval/cut_episodes": summary.cut} if summary.cut else summary_values("eval", summary)
        )
        if values:
            yield Point(evaluation.step, evaluation.time, values)


class TrackerPoints:
    """What a network tracker is sent: exact summaries, and single episodes on request."""

    def __init__(self, episodes: bool):
        self._episodes = episodes
        self._marked = False

    def __call__(self, update: Update) -> Iterator[Point]:
        episodes = update.episodes
        if self._episodes:
            tag = SHAPED_RETURN_TAG if episodes.context.shaped else RETURN_TAG
            columns = episodes.steps, episodes["time"], episodes.returns, episodes.lengths
            for step, time, total, length in zip(*(c.tolist() for c in columns), strict=True):
                known = {} if math.isnan(length) else {LENGTH_TAG: length}
                yield Point(step, time, {tag: total, **known})
        # A loop that marks no iterations still gets a curve: each episode is in one window.
        self._marked = self._marked or bool(update.iterations)
        if not self._marked and (values := summary_values("window", episodes.summary())):
            yield Point(update.step, update.time, values)
        yield from logged_points(update)
