"""Drawing one env, or one aggregate, on one pair of axes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from rollbook.analysis import wording
from rollbook.analysis.results import Aggregate, EnvResult, Results
from rollbook.analysis.statistics import Estimate
from rollbook.episodes.table import Array
from rollbook.text import counted

INK, MUTED, RULE = "#1c2330", "#5b6472", "#e4e7ec"
# The first six are Okabe and Ito's, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#444444")
DASHES = ("-", "--", ":", "-.")
RUNS_FOR_A_BAND = 3
HISTOGRAM_BINS = 40
MAX_MARKED_POINTS = 25


class Pen(NamedTuple):
    colour: str
    dashes: Any


Pens = Mapping[str, Pen]


def pens_for(labels: Sequence[str]) -> Pens:
    return {
        label: Pen(COLOURS[i % len(COLOURS)], DASHES[i // len(COLOURS) % len(DASHES)])
        for i, label in enumerate(labels)
    }


def curves(ax: Axes, results: Results, env: EnvResult, pens: Pens) -> None:
    measure = results.measure
    for group in env.groups:
        pen = pens[group.label]
        for run in group.runs:
            x, y = run.curve
            ax.update_datalim(np.column_stack([x, y]))
            if len(group.runs) != 2 and len(group.x):
                y = np.where((group.x[0] < x) & (x < group.x[-1]), np.nan, y)
            marker = "." if len(x) == 1 else ""
            ax.plot(x, y, color=pen.colour, linewidth=0.7, alpha=0.45, marker=marker)
        marked = len(group.x) == 1 or (measure.evaluations and len(group.x) <= MAX_MARKED_POINTS)
        _line(ax, group.x, group.curve.value, pen, "o" if marked else "")
    _hold_limits(ax)
    if env.early_until:
        ax.axvspan(0, env.early_until, color=RULE, linewidth=0, zorder=0)
    for group in env.groups:
        if len(group.runs) >= RUNS_FOR_A_BAND:
            _band(ax, group.x, group.curve, pens[group.label])

    approximate = " (approximate)" * any(result.run.approximate for result in env.runs)
    ax.set_xlabel(measure.axis + approximate if measure.x == "steps" else "wall time (s)")
    ax.set_ylabel(wording.metric_name(results, env))
    ax.set_xlim(0, env.end * 1.02 or 1)
    _few_ticks(ax)
    if measure.x == "steps":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    count = sum(result.covered for result in env.runs if not result.run.smoothed)
    what = counted(count, "episode") if count else "logged means"
    _titles(ax, env.name, f"{what}, {measure.span(0, env.end)}")


def scores(ax: Axes, results: Results, env: EnvResult, pens: Pens) -> None:
    rows = _rows(ax, results.labels)
    for group in env.groups:
        row, colour = rows[group.label], pens[group.label].colour
        values = [run.score for run in group.runs]
        spread = np.linspace(0.14, 0.3, len(values))
        ax.plot(values, row + spread, "o", color=colour, markersize=3.5, alpha=0.6, mew=0)
        _interval(ax, row - 0.1, group.score, colour)
    ax.set_xlabel(wording.metric_name(results, env))
    _titles(ax, env.name, env.window)


def distributions(ax: Axes, results: Results, env: EnvResult, pens: Pens) -> None:
    rows = _rows(ax, results.labels)
    finals = [run.final for run in env.runs if not run.run.smoothed]
    edges = _bin_edges(finals) if finals else np.empty(0)
    for group in env.groups:
        floor, colour = rows[group.label] + 0.38, pens[group.label].colour
        note = "no episodes" if group.smoothed else f"n = {group.episodes:,}"
        place = ax.get_yaxis_transform()
        ax.text(0.01, floor - 0.74, note, transform=place, va="center", color=MUTED, fontsize=7)
        if not group.smoothed:
            shares = sum(np.histogram(run.final, edges)[0] / len(run.final) for run in group.runs)
            heights = 0.62 * shares / np.max(shares)
            ax.stairs(floor - heights, edges, baseline=floor, fill=True, color=colour, alpha=0.8)
            ax.axhline(floor, color=RULE, linewidth=0.8, zorder=0)
    if finals:
        margin = max(1.0, (HISTOGRAM_BINS / 2 - len(edges)) / 2) * (edges[1] - edges[0])
        ax.set_xlim(edges[0] - margin, edges[-1] + margin)
    ax.set_xlabel(wording.metric_name(results, env))
    _titles(ax, env.name, env.window)


def iqm(ax: Axes, aggregate: Aggregate, pens: Pens, window: str) -> None:
    for label, row in _rows(ax, list(aggregate.iqm)).items():
        _interval(ax, row, aggregate.iqm[label], pens[label].colour)
    ax.set_xlabel("normalised score")
    _titles(ax, "Interquartile mean", f"{window}, in {counted(len(aggregate.reference), 'env')}")


def profiles(ax: Axes, aggregate: Aggregate, pens: Pens) -> None:
    for label, profile in aggregate.profiles.items():
        _line(ax, aggregate.thresholds, profile.value, pens[label])
        if profile.low is not None:
            _band(ax, aggregate.thresholds, profile, pens[label])
    ax.set(xlabel="normalised score τ", ylabel="share of runs above τ", ylim=(-0.03, 1.03))
    _titles(ax, "Performance profile", "higher is better")


def improvements(ax: Axes, aggregate: Aggregate, pens: Pens) -> None:
    pairs = aggregate.improvements
    _rows(ax, [f"{pair.first}\nover {pair.second}" for pair in pairs])
    for row, pair in enumerate(pairs):
        _interval(ax, row, pair.probability, pens[pair.first].colour)
    ax.axvline(0.5, color=MUTED, linewidth=0.8, linestyle="--", zorder=1)
    ax.set(xlabel="probability", xlim=(-0.04, 1.04), xticks=[0, 0.25, 0.5, 0.75, 1])
    _titles(ax, "Probability of improvement", "that one run beats another, in a random env")


def _bin_edges(samples: Sequence[Array]) -> Array:
    low, high = min(each.min() for each in samples), max(each.max() for each in samples)
    if all((each == each.round()).all() for each in samples) and max(-low, high) < 2**50:
        # Bins that hold unequal numbers of whole values would draw a comb.
        width = (high - low) // HISTOGRAM_BINS + 1
        return np.arange(low - 0.5, high + width, width)
    margin = max(abs(low), abs(high)) * 1e-9
    return np.linspace(low - margin, high + margin, HISTOGRAM_BINS + 1)


def _titles(ax: Axes, title: str, covers: str) -> None:
    ax.set_title(title, loc="left", pad=15)
    above: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
    ax.annotate(covers, (0, 1), (0, 5), color=MUTED, fontsize=7.5, **above)


def _rows(ax: Axes, labels: Sequence[str]) -> dict[str, int]:
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", labelcolor=INK)
    ax.grid(False, axis="y")
    _few_ticks(ax)
    return {label: row for row, label in enumerate(labels)}


def _few_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def _interval(ax: Axes, row: float, estimate: Estimate, colour: str) -> None:
    if estimate.low is not None:
        ax.plot(estimate[1:], [row, row], color=colour, linewidth=2.5, solid_capstyle="butt")
    ax.plot(estimate.value, row, "D", color=colour, markersize=6.5, mec="white", mew=0.8)


def _line(ax: Axes, x: Array, y: Array, pen: Pen, marker: str = "") -> None:
    ax.plot(x, y, color=pen.colour, linestyle=pen.dashes, marker=marker, markersize=3)


def _band(ax: Axes, x: Array, estimate: Estimate, pen: Pen) -> None:
    ax.fill_between(x, estimate.low, estimate.high, color=pen.colour, alpha=0.16, linewidth=0)


def _hold_limits(ax: Axes) -> None:
    """Keep to the range that runs reached, however wide a band is."""
    ax.autoscale_view()
    ax.set_ylim(ax.get_ylim())
