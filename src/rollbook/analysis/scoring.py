"""One env's curves and final scores.

Within a run every episode weighs once. Across runs every run weighs once, since runs are the
independent repeats: pooling their episodes would favour whichever run has the shortest.
"""

import math
from collections.abc import Sequence

import numpy as np

from rollbook.analysis import statistics
from rollbook.analysis.loading import SLACK, Entry, Measure, samples
from rollbook.analysis.results import EnvResult, GroupResult, Line, RunResult
from rollbook.episodes.table import Array
from rollbook.runs.read import read

FINAL_SHARE = 0.1
EPISODES_PER_POINT = 10
MIN_POINTS, MAX_POINTS = 10, 100
MAX_LOGGED_POINTS = 500


def score_env(name: str, groups: dict[str, list[Entry]], end: float, measure: Measure) -> EnvResult:
    """Runs with nothing before `end` are missing from the result."""
    counts = [
        run.count * end / run.end
        for runs in groups.values()
        for run in runs
        if run.end and not run.smoothed
    ]
    points = np.clip(min(counts, default=0) // EPISODES_PER_POINT, MIN_POINTS, MAX_POINTS)
    edges, results = np.linspace(0, end, int(points) + 1), []
    for label, runs in groups.items():
        if scored := [found for run in runs if (found := _score_run(run, edges, measure))]:
            score = statistics.mean(np.array([run.score for run in scored]))
            results.append(GroupResult(label, scored, score, *_mean_curve(scored)))
    scored = [run for group in results for run in group.runs]
    return EnvResult(name, end, _window(scored, end, measure) if scored else "", results)


def _final_start(end: float, measure: Measure) -> float:
    start = end - end * FINAL_SHARE
    return math.floor(start) if measure.x == "steps" else start


def _score_run(run: Entry, edges: Array, measure: Measure) -> RunResult | None:
    x, values, invalid, early = samples(read(run.path), measure)
    end, as_logged = edges[-1], measure.evaluations or run.smoothed
    # An episode's step is the tick of its last row, so tick `end` is already past the range.
    reach = end - 1 if measure.x == "steps" and not as_logged else end
    if measure.evaluations:
        reach = _final_evaluation(x, end)
    if not (count := int(np.count_nonzero(x <= reach))):
        return None
    x, values = x[:count], values[:count]

    if run.smoothed:
        curve, first, start = Line(x, values), count - 1, x[-1]
    elif measure.evaluations:
        places, starts = np.unique(x, return_index=True)
        curve, first, start = Line(places, _means(values, starts)), starts[-1], x[-1]
    else:
        starts = x.searchsorted(edges[:-1])
        filled = np.diff(starts, append=count) > 0
        curve = Line(((edges[:-1] + edges[1:]) / 2)[filled], _means(values, starts[filled]))
        start = x[max(0, count - measure.last)] if measure.last else _final_start(end, measure)
        first = max(0, count - measure.last) if measure.last else int(x.searchsorted(start))
    stale, first = bool(first == count), min(first, count - 1)
    return RunResult(
        run,
        curve,
        count,
        values[first:].copy(),
        (x[first].item(), x[-1].item()),
        invalid=int(np.count_nonzero((start <= invalid) & (invalid <= reach))),
        early=count <= early,
        early_until=x[min(early, count) - 1].item() if early else 0,
        stale=stale,
    )


def _final_evaluation(x: Array, end: float) -> float:
    """Where a run's range ends. Runs of one budget may stop, or be evaluated, a few steps apart."""
    near = x[(end * (1 - SLACK) <= x) & (x * (1 - SLACK) <= end)]
    if not len(near) or end in near:
        return end
    return float(x[-1] if near[-1] == x[-1] else near[np.abs(near - end).argmin()])


def _means(values: Array, starts: Array) -> Array:
    return np.asarray(np.add.reduceat(values, starts) / np.diff(starts, append=len(values)))


def _mean_curve(runs: Sequence[RunResult]) -> tuple[Array, statistics.Estimate]:
    """Only where every run has begun and none has ended, so that each point has them all."""
    curves = [run.curve for run in runs]
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[(max(curve.x[0] for curve in curves) <= x) & (x <= min(curve.x[-1] for curve in curves))]
    if len(x) > MAX_LOGGED_POINTS:
        x = x[np.linspace(0, len(x) - 1, MAX_LOGGED_POINTS).astype(int)]
    return x, statistics.mean(np.array([np.interp(x, *curve) for curve in curves]))


def _window(runs: Sequence[RunResult], end: float, measure: Measure) -> str:
    if all(run.run.smoothed for run in runs):
        return f"last logged mean by {measure.place(end)}"
    if measure.evaluations:
        first, last = min(run.window[0] for run in runs), max(run.window[1] for run in runs)
        if first == last:
            return f"evaluation at {measure.place(last)}"
        return f"last evaluation, {measure.span(first, last)}"
    if measure.last:
        return f"last {measure.last:,} episodes by {measure.place(end)}"
    span = measure.span(_final_start(end, measure), end)
    return span if measure.counts_episodes else f"episodes of {span}"
