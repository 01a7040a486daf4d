"""Laying panels out as figures, and encoding them."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rollbook.analysis import panels, wording
from rollbook.analysis.panels import INK, MUTED, RULE
from rollbook.analysis.results import Results
from rollbook.text import counted

COLUMNS = 3
# Sizes are in inches.
PANEL_WIDTH, MIN_WIDTH, CURVE_HEIGHT = 3.4, 6.5, 2.7
ROW_HEIGHT, MARGINS, LINE_HEIGHT, LETTER_WIDTH = 0.42, 1.0, 0.17, 0.066
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Dollar signs in users' text stay dollar signs.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "rollbook",
    "font.size": 8.5,
    "text.color": INK,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#b6bcc6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.color": RULE,
    "lines.linewidth": 1.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "figure.constrained_layout.wspace": 0.05,
}
_NO_DATES = {
    "pdf": {"CreationDate": None},
    "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
}


class Sheet(Figure):
    """Keeps its style when it is saved later, and shows in a notebook without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with mpl.rc_context(STYLE):
            super().savefig(*arguments, **options)

    def encoded(self, kind: str, dpi: int = 200) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format=kind, dpi=dpi, metadata=_NO_DATES.get(kind))
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png", 100)


def sheet(results: Results, names: Sequence[str]) -> Sheet:
    """The named figures, one above the other. Several get their captions, and the notes."""
    width, captions, captioned = width_of(results), wording.captions(results), len(names) > 1
    blocks: list[tuple[str, str, float]] = []  # Either a figure's name, or a heading and its text.
    for name in names:
        if captioned:
            blocks.append(_paragraphs(captions[name][0], [captions[name][1]], width))
        blocks.append((name, "", _height(results, name)))
    if captioned and results.notes:
        blocks.append(_paragraphs("Notes", results.notes, width))
    heights = [height for _, _, height in blocks]
    with mpl.rc_context(STYLE):
        figure = Sheet((width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(blocks), 1, squeeze=False, height_ratios=heights)
        for (name, text, height), part in zip(blocks, parts.flat, strict=True):
            if text:
                part.text(0.005, 1 - 0.16 / height, name, va="top", fontsize=11, weight="bold")
                part.text(0.005, 1 - 0.38 / height, text, va="top", color=MUTED, linespacing=1.3)
            elif name == "aggregate":
                _aggregate(part, results)
            else:
                _by_env(part, results, name)
    return figure


def width_of(results: Results) -> float:
    """With room for long labels beside the panels."""
    columns = COLUMNS if results.aggregate else min(COLUMNS, len(results.envs))
    longest = max(map(len, results.labels)) * LETTER_WIDTH
    return max(MIN_WIDTH, columns * PANEL_WIDTH) + max(0, longest - 1.5)


def _paragraphs(heading: str, texts: Sequence[str], width: float) -> tuple[str, str, float]:
    lines = [line for text in texts for line in textwrap.wrap(text, int(width / LETTER_WIDTH))]
    return heading, "\n".join(lines), 0.4 + LINE_HEIGHT * len(lines)


def _grid(results: Results) -> tuple[int, int]:
    count = len(results.envs)
    columns = 2 if count == 4 else min(COLUMNS, count)
    return -(-count // columns), columns


def _legend_columns(results: Results) -> int:
    entry = max(map(len, _legend_texts(results))) * LETTER_WIDTH + 0.7
    return max(1, min(len(results.labels), int(width_of(results) / entry)))


def _legend_texts(results: Results) -> list[str]:
    counts: dict[str, set[int]] = {label: set() for label in results.labels}
    for group in (group for env in results.envs for group in env.groups):
        counts[group.label].add(len(group.runs))
    return [
        f"{label} ({f'{min(own)} to ' * (len(own) > 1)}{counted(max(own), 'run')})"
        for label, own in counts.items()
    ]


def _aggregate_heights(results: Results) -> list[float]:
    assert results.aggregate
    rows = len(results.aggregate.iqm), len(results.aggregate.improvements)
    return [MARGINS + ROW_HEIGHT * count for count in rows if count]


def _height(results: Results, name: str) -> float:
    if name == "aggregate":
        return max(CURVE_HEIGHT, sum(_aggregate_heights(results)))
    rows, groups = _grid(results)[0], len(results.labels)
    if name == "curves":
        legend = 0.15 + LINE_HEIGHT * 1.1 * -(-groups // _legend_columns(results))
        return legend + rows * CURVE_HEIGHT * (1.2 if len(results.envs) == 1 else 1)
    return rows * (MARGINS + groups * ROW_HEIGHT * (1.4 if name == "distributions" else 1))


def _by_env(part: Any, results: Results, name: str) -> None:
    (rows, columns), pens = _grid(results), panels.pens_for(results.labels)
    grid = part.add_gridspec(rows, columns)
    for index, env in enumerate(results.envs):
        ax = part.add_subplot(grid[divmod(index, columns)])
        getattr(panels, name)(ax, results, env, pens)
        if name != "curves" and index % columns:
            ax.tick_params(labelleft=False)
    if name == "curves":
        lines = [Line2D([], [], color=pen.colour, linestyle=pen.dashes) for pen in pens.values()]
        place = {"loc": "outside upper left", "ncols": _legend_columns(results)}
        legend = part.legend(lines, ["-"] * len(lines), **place)
        # Given at once, a label that starts with an underscore would be dropped.
        for text, label in zip(legend.get_texts(), _legend_texts(results), strict=True):
            text.set_text(label)


def _aggregate(part: Any, results: Results) -> None:
    assert results.aggregate
    heights, pens = _aggregate_heights(results), panels.pens_for(results.labels)
    grid = part.add_gridspec(len(heights), 2, height_ratios=[h - MARGINS * 0.8 for h in heights])
    panels.iqm(part.add_subplot(grid[0, 0]), results.aggregate, pens, wording.final_window(results))
    panels.profiles(part.add_subplot(grid[:, 1]), results.aggregate, pens)
    if results.aggregate.improvements:
        panels.improvements(part.add_subplot(grid[1, 0]), results.aggregate, pens)
