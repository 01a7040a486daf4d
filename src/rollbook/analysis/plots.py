"""Drawing one panel, or one aggregate, on one pair of axes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from rollbook.analysis import tables
from rollbook.analysis.notes import run_counts
from rollbook.analysis.results import Aggregate, PanelResult, Results
from rollbook.analysis.statistics import Estimate
from rollbook.episodes.table import Array
from rollbook.runs.manifest import ENV_STEPS
from rollbook.text import counted

INK, MUTED, RULE = "#1c2330", "#5b6472", "#e4e7ec"
# The first six are Okabe and Ito's, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3fbf", "#2b2b2b")
DASHES = ("-", "--", ":", "-.")
RUNS_FOR_A_BAND = 3
HISTOGRAM_BINS = 40
MAX_MARKED_POINTS = 25


class Pen(NamedTuple):
    colour: str
    dashes: Any


Pens = Mapping[str, Pen]


def pens_for(results: Results) -> Pens:
    return {
        label: Pen(COLOURS[i % len(COLOURS)], DASHES[i // len(COLOURS) % len(DASHES)])
        for label, i in results.colours.items()
    }


def curves(ax: Axes, results: Results, panel: PanelResult, pens: Pens) -> None:
    measure = results.measure
    for group in panel.groups:
        pen = pens[group.label]
        for index, run in enumerate(group.drawn):
            x, y = run.curve
            ax.update_datalim(np.column_stack([x, y]))
            if index < len(group.runs) != 2 and len(group.x):
                y = np.where((group.x[0] < x) & (x < group.x[-1]), np.nan, y)
            marker = "." if len(x) == 1 else ""
            ax.plot(x, y, color=pen.colour, linewidth=0.7, alpha=0.45, marker=marker)
            if run.run.status not in ("finished", "running"):
                ax.plot(x[-1], run.curve.y[-1], "x", color=pen.colour, markersize=4)
        marked = len(group.x) == 1 or (measure.evaluations and len(group.x) <= MAX_MARKED_POINTS)
        _line(ax, group.x, group.curve.value, pen, "o" if marked else "")
        if len(group.runs) >= RUNS_FOR_A_BAND:
            _band(ax, group.x, group.curve, pen)
    if panel.early_until:
        ax.axvspan(0, panel.early_until, color=RULE, linewidth=0, zorder=0)
    if panel.goes_further:
        ax.axvline(panel.end, color=MUTED, linewidth=0.8, linestyle="--", zorder=1)

    drawn = [run for group in panel.groups for run in group.drawn]
    end = max(panel.end, *(run.curve_end for run in drawn))
    approximate = measure.counts == ENV_STEPS and any(r.run.origin.approximate_steps for r in drawn)
    steps = measure.axis + " (approximate)" * approximate
    ax.set_xlabel(steps if measure.x == "steps" else "wall time (s)")
    ax.set_ylabel(tables.metric_name(results, panel))
    ax.set_xlim(0, end * 1.02 or 1)
    _few_ticks(ax)
    if measure.x == "steps":
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    count = sum(run.covered for run in drawn if not run.series.smoothed)
    what = counted(count, "episode") if count else "logged means"
    _titles(ax, panel.name, f"{what}, {measure.span(0, end)}")


def scores(ax: Axes, results: Results, panel: PanelResult, pens: Pens) -> None:
    rows = _rows(ax, results.labels)
    for group in panel.groups:
        row, colour = rows[group.label], pens[group.label].colour
        values = [run.score for run in group.runs]
        spread = np.linspace(0.14, 0.3, len(values))
        ax.plot(values, row + spread, "o", color=colour, markersize=3.5, alpha=0.6, mew=0)
        if group.runs:
            _interval(ax, row - 0.1, group.score, colour, hollow=group.behind)
        _remark(ax, row - 0.36, run_counts([group], results.measure))
    ax.set_xlabel(tables.metric_name(results, panel))
    _titles(ax, panel.name, panel.window)


def distributions(ax: Axes, results: Results, panel: PanelResult, pens: Pens) -> None:
    rows = _rows(ax, results.labels)
    finals = [run.final for run in panel.runs if not run.series.smoothed]
    edges = _bin_edges(finals) if finals else np.empty(0)
    if panel.binary:
        edges = np.array([0, 0.05, 0.95, 1])  # A bar at each end.
    for group in panel.groups:
        floor, colour = rows[group.label] + 0.38, pens[group.label].colour
        count = f"n = {group.episodes:,}" if group.episodes else "no episodes"
        _remark(ax, floor - 0.74, [count, *run_counts([group], results.measure)])
        if group.episodes:
            shares = sum(np.histogram(run.final, edges)[0] / len(run.final) for run in group.runs)
            heights = 0.62 * shares / np.max(shares)
            ax.stairs(floor - heights, edges, baseline=floor, fill=True, color=colour, alpha=0.8)
            ax.axhline(floor, color=RULE, linewidth=0.8, zorder=0)
    if panel.binary:
        ax.set(xlim=(0, 1), xticks=[0, 1])
    elif finals:
        margin = 0.02 * (edges[-1] - edges[0])
        ax.set_xlim(edges[0] - margin, edges[-1] + margin)
    ax.set_xlabel(tables.metric_name(results, panel))
    _titles(ax, panel.name, panel.window)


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
    margin = max(abs(low), abs(high)) * (1e-9 if low < high else 0.1)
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


def _remark(ax: Axes, row: float, texts: Sequence[str]) -> None:
    place, text = ax.get_yaxis_transform(), "; ".join(texts)
    ax.text(0.01, row, text, transform=place, va="center", color=MUTED, fontsize=7, in_layout=False)


def _interval(ax: Axes, row: float, estimate: Estimate, colour: str, hollow: bool = False) -> None:
    if estimate.low is not None:
        ax.plot(estimate[1:], [row, row], color=colour, linewidth=2.5, solid_capstyle="butt")
    face, edge = ("white", colour) if hollow else (colour, "white")
    ax.plot(estimate.value, row, "D", color=colour, markersize=6.5, mfc=face, mec=edge, mew=0.8)


def _line(ax: Axes, x: Array, y: Array, pen: Pen, marker: str = "") -> None:
    ax.plot(x, y, color=pen.colour, linestyle=pen.dashes, marker=marker, markersize=3)


def _band(ax: Axes, x: Array, estimate: Estimate, pen: Pen) -> None:
    ax.fill_between(x, estimate.low, estimate.high, color=pen.colour, alpha=0.16, linewidth=0)
