"""One panel's range, curves and final scores.

Within a run every episode weighs once. Across runs every run weighs once, since runs are the
independent repeats: pooling their episodes would favour whichever run has the shortest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median_high, median_low

import numpy as np

from rollbook.analysis import statistics
from rollbook.analysis.load import SLACK, Measure, RunSeries, Samples
from rollbook.analysis.results import GroupResult, Line, Panel, PanelResult, RunResult, Unscored
from rollbook.episodes.table import Array

Groups = Mapping[str, Sequence[RunSeries]]

FINAL_SHARE = 0.1
TRIAL_SHARE = 0.2
EPISODES_PER_POINT = 10
MIN_POINTS, MAX_POINTS = 10, 100
MAX_LOGGED_POINTS = 500


def score_panel(panel: Panel, groups: Groups, measure: Measure, until: float | None) -> PanelResult:
    """Finished runs with nothing in the range are missing from the result."""
    stopped = {series for own in groups.values() for series in _stopped_early(own)}
    trials = _trials(groups, stopped) if measure.x == "steps" else set()
    end = until or _range(groups, stopped | trials)
    counts = [
        series.count * end / series.end
        for own in groups.values()
        for series in own
        if series.end and _reaches(series.end, end) and not series.smoothed
    ]
    episodes = min(counts, default=0)
    by_metric: dict[str, list[GroupResult]] = {measure.metric: []}
    for label, own in groups.items():
        over = any(each.count and each.run.finished and each not in trials for each in own)
        behind = not over and not any(_reaches(each.end, end) for each in own if each.count)
        for metric, group in _score_group(
            label, own, end, episodes, behind, measure, until
        ).items():
            by_metric.setdefault(metric, []).append(group)
    found = {
        metric: PanelResult(panel, metric, end, _window(own, end, measure), own)
        for metric, own in by_metric.items()
    }
    return replace(found.pop(measure.metric), columns=found)


def _reaches(x: float, end: float) -> bool:
    return x >= end * (1 - SLACK)


def _stopped_early(repeats: Sequence[RunSeries]) -> list[RunSeries]:
    """Finished runs that are short of their own budget, or of half the length of their repeats."""
    finished = [series for series in repeats if series.run.finished]
    usual = median_low([series.run.step for series in finished] or [0])
    return [each for each in finished if each.run.under_budget or each.run.step < usual / 2]


def _trials(groups: Groups, stopped: set[RunSeries]) -> set[RunSeries]:
    """A few finished runs of under half the usual length, as from trying a script out."""
    others = [each for own in groups.values() for each in own if each not in stopped]
    usual = median_low([each.run.step for each in others] or [0])
    short = {each for each in others if each.run.finished and each.run.step < usual / 2}
    return short if len(short) < len(others) * TRIAL_SHARE else set()


def _range(groups: Groups, stopped: set[RunSeries]) -> float:
    """Where the shortest run that went its whole way ends."""
    everyone = [series for own in groups.values() for series in own if series.count]
    if whole := [each.end for each in everyone if each.run.finished and each not in stopped]:
        return min(whole)
    ends = [series.end for series in stopped] + [_progress(own) for own in groups.values()]
    return min(end for end in ends if _reaches(end, max(ends)))


def _progress(repeats: Sequence[RunSeries]) -> float:
    """How far at least half of these runs have come."""
    return median_high([series.end for series in repeats if series.count] or [0])


def _points(episodes: float) -> int:
    return int(np.clip(episodes // EPISODES_PER_POINT, MIN_POINTS, MAX_POINTS))


def _score_group(
    label: str,
    repeats: Sequence[RunSeries],
    end: float,
    episodes: float,
    behind: bool,
    measure: Measure,
    until: float | None,
) -> dict[str, GroupResult]:
    """By column, starting with the metric. `episodes` is the fewest that a run has in the range."""
    if behind:
        end = _progress(repeats)
        episodes = min(each.count for each in repeats if _reaches(each.end, end))
    scored: dict[str, list[RunResult]] = {measure.metric: []}
    short: dict[RunSeries, dict[str, RunResult]] = {}
    for series in repeats:
        samples = series.samples(measure) if series.count else {}
        reached, found = _reaches(series.end, end), {}
        if reached:
            own_end, edges = end, _edges(end, episodes, min(series.end, until or math.inf))
        else:
            own_end, edges = series.end, np.linspace(0, series.end, _points(series.count) + 1)
        for metric, own in samples.items():
            if result := _score_run(series, own, own_end, edges, measure):
                found[metric] = replace(result, stopped=series.run.finished and not reached)
        if measure.metric in found and (reached or series.run.finished):
            for metric, result in found.items():
                scored.setdefault(metric, []).append(result)
        elif not series.run.finished:
            short[series] = found
    return {
        metric: GroupResult(
            label,
            runs,
            [Unscored(series, found.get(metric)) for series, found in short.items()],
            end,
            behind and bool(runs),
            _mean_score(runs),
            *_mean_curve(runs),
        )
        for metric, runs in scored.items()
        if runs or short
    }


def _edges(end: float, episodes: float, last: float) -> Array:
    """Equal slices of the range, which all runs share, and more of them up to a run's own end."""
    points = _points(episodes)
    edges = np.linspace(0, end, points + 1)
    if not end or _reaches(end, last):
        return edges
    # Slices grow by doubling, so that runs of like length still share them.
    wanted = max(end / points, last / _points(episodes * last / end))
    width = end / points * 2 ** round(math.log2(wanted * points / end))
    further = end + width * np.arange(1, round((last - end) / width))
    return np.concatenate([edges, further, [last]])


def _score_run(
    series: RunSeries, samples: Samples, end: float, edges: Array, measure: Measure
) -> RunResult | None:
    """The score at `end`, and the curve up to the last edge."""
    x, values, invalid, early = samples
    count, reach = _count_by(series, x, end, measure)
    if not count:
        return None
    covered = max(count, _count_by(series, x, edges[-1], measure)[0])
    if series.smoothed:
        curve = Line(x[:covered], values[:covered])
    elif measure.evaluations:
        places, starts = np.unique(x[:covered], return_index=True)
        curve = Line(places, _means(values[:covered], starts))
    else:
        starts = x[:covered].searchsorted(edges[:-1])
        filled = np.diff(starts, append=covered) > 0
        curve = Line(
            ((edges[:-1] + edges[1:]) / 2)[filled], _means(values[:covered], starts[filled])
        )

    first, start = _final_window(series, x[:count], end, measure)
    stale, first = first == count, min(first, count - 1)
    latest = min(_final_window(series, x, series.end, measure)[0], len(x) - 1)
    return RunResult(
        series,
        curve,
        float(edges[-1]),
        covered,
        values[first:count].copy(),
        (x[first].item(), x[count - 1].item()),
        latest=float(values[latest:].mean()),
        binary=bool(((values == 0) | (values == 1)).all()) and not series.smoothed,
        invalid=int(np.count_nonzero((start <= invalid) & (invalid <= reach))),
        early=count <= early,
        early_until=x[min(early, count) - 1].item() if early else 0,
        stale=stale,
        stopped=False,
    )


def _count_by(series: RunSeries, x: Array, end: float, measure: Measure) -> tuple[int, float]:
    """How many values lie in the range up to `end`, and the last x that belongs to it."""
    reach = end
    if measure.evaluations:
        reach = _final_evaluation(x, end)
    elif measure.x == "steps" and not series.smoothed:
        reach = end - 1  # An episode's step is the tick of its last row.
    return int(x.searchsorted(reach, side="right")), reach


def _final_evaluation(x: Array, end: float) -> float:
    """Where a run's range ends. Runs of one budget may stop, or be evaluated, a few steps apart."""
    near = x[(end * (1 - SLACK) <= x) & (x * (1 - SLACK) <= end)]
    if not len(near) or end in near:
        return end
    return float(x[-1] if near[-1] == x[-1] else near[np.abs(near - end).argmin()])


def _final_window(series: RunSeries, x: Array, end: float, measure: Measure) -> tuple[int, float]:
    """The index of its first value, and the x at which it starts."""
    if series.smoothed:
        return len(x) - 1, x[-1]
    if measure.last:
        return (first := max(0, len(x) - measure.last)), x[first]
    start = x[-1] if measure.evaluations else _final_start(end, measure)
    return int(x.searchsorted(start)), start


def _final_start(end: float, measure: Measure) -> float:
    start = end - end * FINAL_SHARE
    return math.floor(start) if measure.x == "steps" else start


def _means(values: Array, starts: Array) -> Array:
    return np.asarray(np.add.reduceat(values, starts) / np.diff(starts, append=len(values)))


def _mean_score(runs: Sequence[RunResult]) -> statistics.Estimate:
    if not runs:
        return statistics.Estimate(None)
    scores = np.array([run.score for run in runs])
    return (statistics.mean_rate if all(run.binary for run in runs) else statistics.mean)(scores)


def _mean_curve(runs: Sequence[RunResult]) -> tuple[Array, statistics.Estimate]:
    """Only where each point has every run. One that stopped early keeps its last value."""
    if not runs:
        return np.empty(0), statistics.Estimate(np.empty(0))
    x = np.unique(np.concatenate([run.curve.x for run in runs]))
    last = min((run.curve.x[-1] for run in runs if not run.stopped), default=x[-1])
    x = x[(max(run.curve.x[0] for run in runs) <= x) & (x <= last)]
    if len(x) > MAX_LOGGED_POINTS:
        x = x[np.linspace(0, len(x) - 1, MAX_LOGGED_POINTS).astype(int)]
    curve = statistics.pointwise_mean(np.array([np.interp(x, *run.curve) for run in runs]))
    return x, curve.clipped(0, 1) if all(run.binary for run in runs) else curve


def _window(groups: Sequence[GroupResult], end: float, measure: Measure) -> str:
    runs = [run for group in groups if not group.behind for run in group.runs if not run.stopped]
    if runs and all(run.series.smoothed for run in runs):
        return f"last logged mean by {measure.place(end)}"
    if measure.evaluations:
        first = min((run.window[0] for run in runs), default=end)
        last = max((run.window[1] for run in runs), default=end)
        if first == last:
            return f"evaluation at {measure.place(last)}"
        return f"last evaluation, {measure.span(first, last)}"
    if measure.last:
        return f"last {measure.last:,} episodes by {measure.place(end)}"
    span = measure.span(_final_start(end, measure), end)
    return span if measure.axis == "episodes" else f"episodes of {span}"
