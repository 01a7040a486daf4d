"""One run's learning curves, in the terminal."""

from collections.abc import Mapping

import numpy as np

from rollbook.analysis.load import (
    RETURN,
    metric_label,
    numeric_columns,
    origin_of,
    smoothed_means,
    whole_evaluations,
)
from rollbook.episodes.table import Array, Episodes
from rollbook.runs.evaluations import Curve
from rollbook.runs.identity import shown
from rollbook.runs.manifest import ENV_STEPS
from rollbook.runs.read import RunData
from rollbook.sinks.chart import ReturnChart

WIDTH, HEIGHT, SMALL_HEIGHT = 60, 8, 3
MAX_COLUMNS = 8


def sketches(
    data: RunData,
    episodes: Episodes,
    window: tuple[str, Episodes],
    evaluations: Mapping[Curve, Episodes],
) -> list[list[str]]:
    """The return and each column, in training and in each evaluation curve, on one axis."""
    origin, shaped = origin_of(data.config), "shaped " * data.state.shaped
    logged = smoothed_means(data, origin.curve) if origin.curve else None
    lasts = [episodes.steps[-1:] + 1, *(each.steps[-1:] for each in evaluations.values())]
    end = int(np.concatenate([[data.state.step, 1], *lasts, logged.steps if logged else []]).max())
    unit = shown(data.axis)
    if data.axis == ENV_STEPS:
        unit = "approximate " * origin.approximate_steps + "steps"
    extent, found = f"{unit} 0 to {end:,}", []
    if logged:
        heading = f"smoothed means of {shaped}return as logged, not episodes, {extent}"
        found.append(_framed(heading, _line(*logged, end), end, HEIGHT))
    for column in [RETURN, *numeric_columns(data, episodes)[:MAX_COLUMNS]]:
        bars = ReturnChart(end, WIDTH)
        bars.add(Episodes({"step": episodes.steps, RETURN: episodes[column]}))
        if column == RETURN:
            found.append(_framed(f"mean {shaped}return, {extent}", bars, end, HEIGHT, window))
        else:
            found.append(_framed(f"mean {shown(column)}, {extent}", bars, end, SMALL_HEIGHT))
    for curve, played in evaluations.items():
        if len(set((played := whole_evaluations(played)).steps.tolist())) < 2:
            continue  # One evaluation is a number, and the rows above have it.
        for column in [RETURN, *numeric_columns(data, played)[:MAX_COLUMNS]]:
            name = "shaped " * (played.context.shaped and column == RETURN) + metric_label(column)
            heading = f"{curve_title(curve)}: mean {name}, {extent}"
            bars = _line(*evaluation_means(played, column), end)
            found.append(_framed(heading, bars, end, SMALL_HEIGHT))
    return [lines for lines in found if lines]


def curve_title(curve: Curve) -> str:
    label = shown(curve.label)
    return label if label.startswith("evaluation") else f"evaluation {label}"


def evaluation_means(episodes: Episodes, column: str) -> tuple[Array, Array]:
    """The steps at which a curve has a mean, and those means."""
    steps = np.unique(episodes.steps)
    means = np.array([each.mean for each in episodes.summaries(steps, column)[1:]], np.float64)
    return steps[np.isfinite(means)], means[np.isfinite(means)]


def _span(end: int) -> int:
    return -(-end // WIDTH)


def _line(steps: Array, means: Array, end: int) -> ReturnChart:
    """Each bar is one of the means, or is read off the line through them: never their mean."""
    bars, span = ReturnChart(end, WIDTH), _span(end)
    if len(steps):
        own = (steps // span).clip(max=-(-end // span) - 1)
        places = np.arange(own[0], own[-1] + 1) * span
        heights = np.interp(places + span / 2, steps, means)
        heights[own - own[0]] = means  # The last in each bar.
        bars.add(Episodes({"step": places, RETURN: heights}))
    return bars


def _framed(
    heading: str,
    bars: ReturnChart,
    end: int,
    height: int,
    window: tuple[str, Episodes] | None = None,
) -> list[str]:
    """With an axis on which the window is marked. No lines for no curve."""
    if not (lines := bars.lines(height)):
        return []
    axis, legend = ["─"] * -(-end // _span(end)), ""
    if window and len(window[1]):
        first, last = window[1].steps[[0, -1]] // _span(end)
        axis[first : last + 1], legend = "━" * (last + 1 - first), f"  ━ {shown(window[0])}"
    return [heading, *lines, f"{' ' * lines[0].index('│')}└{''.join(axis)}{legend}"]
