"""An update as tagged numbers, for the sinks that draw curves."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.summary import Summary
from rollbook.episodes.table import RESERVED_NAMES, Array, Episodes, holds_text
from rollbook.sinks.update import Evaluation, Scalars, Update

RETURN_TAG, LENGTH_TAG = "charts/episodic_return", "charts/episodic_length"
SHAPED_RETURN_TAG = "charts/episodic_shaped_return"
NOTES_TAG = "rollbook/notes"
_OURS = (
    *(RETURN_TAG, SHAPED_RETURN_TAG, LENGTH_TAG, "iteration/", "window/", "columns/"),
    *("eval/return_", "eval/shaped_return_", "eval/episodes", "eval/invalid_episodes"),
    "eval/cut_episodes",
)


class Point(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


def numeric_columns(episodes: Episodes) -> dict[str, Array]:
    """The user's columns that hold numbers or flags, with NaN where an episode has no value."""
    return {
        name: values.astype(float)
        for name, values in episodes.rows.items()
        if name not in RESERVED_NAMES and not holds_text(values)
    }


def column_means(episodes: Episodes) -> dict[str, float]:
    """Each over the episodes that have a value."""
    known = {name: each[np.isfinite(each)] for name, each in numeric_columns(episodes).items()}
    return {name: float(values.mean()) for name, values in known.items() if len(values)}


def summary_values(prefix: str, summary: Summary, means: Mapping[str, float]) -> dict[str, float]:
    """With no episodes there is no mean, least of all a zero."""
    values: dict[str, float] = {}
    if summary.count:
        figures: tuple[Any, ...] = summary.mean, summary.std, summary.min, summary.max
        values = dict(
            zip(_summary_tags(prefix, summary.shaped), (*figures, summary.count), strict=True)
        )
        for name, mean in means.items():
            clashes = name in ("return", "shaped_return")
            values[f"{prefix}/{'columns/' * clashes}{name}_mean"] = mean
    if summary.invalid:
        values[f"{prefix}/invalid_episodes"] = summary.invalid
    return values


@cache
def _summary_tags(prefix: str, shaped: bool) -> tuple[str, ...]:
    name = f"{prefix}/shaped_return" if shaped else f"{prefix}/return"
    return f"{name}_mean", f"{name}_std", f"{name}_min", f"{name}_max", f"{prefix}/episodes"


class IterationColumns:
    """The columns' means over each iteration, whose episodes may come in several updates."""

    def __init__(self) -> None:
        self._totals: dict[int, dict[str, tuple[float, int]]] = {}  # Sums and counts.
        self._unseen: set[str] = set()

    def add(self, update: Update) -> list[dict[str, float]]:
        """The means for each of the update's iterations."""
        episodes, unseen = update.episodes, update.episodes.context.unseen
        # If a key shows up later in the iteration, the episodes before it count with its default.
        if len(episodes) and (columns := numeric_columns(episodes.with_defaults(unseen))):
            self._count(episodes.rows.get("iteration", np.zeros(len(episodes), int)), columns)
        self._unseen = set(unseen)
        return [self._means(self._totals.pop(each.number, {})) for each in update.iterations]

    def so_far(self) -> dict[str, float]:
        """The means over the oldest iteration that is still open."""
        return self._means(next(iter(self._totals.values()), {}))

    def _means(self, totals: Mapping[str, tuple[float, int]]) -> dict[str, float]:
        known = (item for item in totals.items() if item[0] not in self._unseen)
        return {name: total / count for name, (total, count) in known if count}

    def _count(self, iterations: Array, columns: Mapping[str, Array]) -> None:
        numbers, places = np.unique(iterations, return_inverse=True)
        totals = [self._totals.setdefault(number, {}) for number in numbers.tolist()]
        for name, values in columns.items():
            known = np.isfinite(values)
            sums = np.bincount(places[known], values[known], len(totals)).tolist()
            counts = np.bincount(places[known], minlength=len(totals)).tolist()
            for each, total, count in zip(totals, sums, counts, strict=True):
                before = each.get(name, (0.0, 0))
                each[name] = before[0] + total, before[1] + count


class Points:
    """Turns a run's updates, in order, into the points of its curves."""

    def __init__(self) -> None:
        self._columns = IterationColumns()
        self._tags: dict[str, str] = {}  # Where each logged tag is drawn.
        self._evaluation_tags: dict[str, str] = {}  # The same for the evaluations' tags.
        self._first_logged: dict[str, float] = {}
        self._cut = Counter[int]()  # By iteration.

    def __call__(self, update: Update) -> list[Point]:
        """One point per call of `log`, then the summaries of iterations and evaluations."""
        summaries = self.summaries(update)
        return [*self._logged(update.scalars), *summaries]

    def summaries(self, update: Update) -> list[Point]:
        points, scalars = [], update.scalars
        for tag in set(scalars.tag).difference(self._first_logged):
            self._first_logged[tag] = scalars.time[scalars.tag.index(tag)]
        excluded = update.episodes.excluded
        if len(excluded) and "iteration" in excluded.rows:
            self._cut.update(excluded["iteration"][excluded["reason"] == "cut"].tolist())
        for each, means in zip(update.iterations, self._columns.add(update), strict=True):
            if each.lengths.mean:
                means = {"length": each.lengths.mean, **means}
            values = summary_values("iteration", each.summary, means)
            if cut := self._cut.pop(each.number, 0):
                values["iteration/cut_episodes"] = cut
            if values:
                points.append(Point(each.step, each.time, values))
        for evaluation in update.evaluations:
            if values := self._evaluation_values(evaluation):
                points.append(Point(evaluation.step, evaluation.time, values))
        return points

    def _evaluation_values(self, evaluation: Evaluation) -> dict[str, float]:
        episodes, summary = evaluation.episodes, evaluation.episodes.summary()
        prefix = f"eval/{evaluation.curve}" if evaluation.curve else "eval"
        if summary.cut:  # The episodes that did end are the short ones, so their mean is no score.
            values: dict[str, float] = {f"{prefix}/cut_episodes": summary.cut}
        else:
            means = {"length": float(episodes.lengths.mean())} if len(episodes) else {}
            values = summary_values(prefix, summary, means | column_means(episodes))
        # These tags are not known in advance, so one that the trainer has used first stays its.
        for tag in values.keys() - self._evaluation_tags.keys():
            taken = self._first_logged.get(tag, math.inf) <= evaluation.time
            self._evaluation_tags[tag] = "rollbook/" * (taken and not tag.startswith(_OURS)) + tag
        return {self._evaluation_tags[tag]: value for tag, value in values.items()}

    def _logged(self, scalars: Scalars) -> Iterator[Point]:
        for tag in set(scalars.tag).difference(self._tags):
            # A trainer's own curve under one of our tags would spoil ours, so it is moved.
            taken = tag.startswith(_OURS) or self._evaluation_tags.get(tag) == tag
            self._tags[tag] = "trainer/" * taken + tag
        pairs = zip(map(self._tags.__getitem__, scalars.tag), scalars.value, strict=True)
        for (step, time), call in itertools.groupby(zip(scalars.step, scalars.time, strict=True)):
            yield Point(step, time, dict(itertools.islice(pairs, len(list(call)))))


class TrackerPoints(Points):
    """What a network tracker is sent: exact summaries, and single episodes on request."""

    def __init__(self, episodes: bool):
        super().__init__()
        self._episodes = episodes
        self._marked = False

    def recall(self, update: Update) -> None:
        """Count rows that an earlier attempt has sent, so that the open iteration is whole."""
        self._marked = self._marked or bool(update.iterations)
        super().__call__(update)

    def __call__(self, update: Update) -> list[Point]:
        episodes, points = update.episodes, []
        if self._episodes:
            tag = SHAPED_RETURN_TAG if episodes.context.shaped else RETURN_TAG
            columns = episodes.steps, episodes["time"], episodes.returns, episodes.lengths
            for step, time, total, length in zip(*(c.tolist() for c in columns), strict=True):
                known = {} if math.isnan(length) else {LENGTH_TAG: length}
                points.append(Point(step, time, {tag: total, **known}))
        # A loop that marks no iterations still gets a curve: each episode is in one window.
        self._marked = self._marked or bool(update.iterations)
        if not self._marked and (
            values := summary_values("window", episodes.summary(), column_means(episodes))
        ):
            points.append(Point(update.step, update.time, values))
        return points + super().__call__(update)
