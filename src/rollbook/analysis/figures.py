"""Laying panels out as figures, and encoding them."""

import io
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from rollbook.analysis import plots, tables
from rollbook.analysis.notes import caveats, left_out_notes, run_counts
from rollbook.analysis.plots import INK, MUTED, RULE
from rollbook.analysis.results import GroupResult, PanelResult, Results
from rollbook.text import counted, listed

COLUMNS = 3
# Sizes are in inches.
PANEL_WIDTH, MIN_WIDTH, CURVE_HEIGHT = 3.4, 6.5, 2.7
ROW_HEIGHT, MARGINS, LINE_HEIGHT, LETTER_WIDTH = 0.42, 1.0, 0.17, 0.066
HEADING_HEIGHT, TITLE_LETTER_WIDTH = 0.38, 0.092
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
    "figure.constrained_layout.hspace": 0,  # It is a share of the whole sheet, however tall.
    "figure.constrained_layout.h_pad": 0.07,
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


def sheet(results: Results, names: Sequence[str], *, bare: bool = False) -> Sheet:
    """The named figures, one above the other.

    Several get their captions, and the notes. One alone gets only what qualifies its numbers,
    unless it is `bare` because the page around it says that.
    """
    width, captions, captioned = width_of(results), tables.captions(results), len(names) > 1
    blocks: list[tuple[str, str, float]] = []  # Either a figure's name, or a heading and its text.
    for name in names:
        if captioned:
            blocks.append(_paragraphs(captions[name][0], [captions[name][1]], width))
        blocks.append((name, "", _height(results, name)))
    lines = _caveat_lines(results) + left_out_notes(results.left_out) * (not captioned)
    if lines and not bare:
        blocks.append(_paragraphs("", lines, width))
    if captioned and results.notes:
        blocks.append(_paragraphs("Notes", results.notes, width))
    heights = [height for _, _, height in blocks]
    with mpl.rc_context(STYLE):
        figure = Sheet((width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(blocks), 1, squeeze=False, height_ratios=heights)
        for (name, text, height), part in zip(blocks, parts.flat, strict=True):
            if text:
                top = 1 - (HEADING_HEIGHT if name else 0.04) / height
                part.text(0.005, 1 - 0.16 / height, name, va="top", fontsize=11, weight="bold")
                part.text(0.005, top, text, va="top", color=MUTED, linespacing=1.3)
            elif name == "aggregate":
                _aggregate(part, results)
            else:
                _by_panel(part, results, name)
    return figure


def width_of(results: Results) -> float:
    """With room for long labels beside the panels."""
    columns = COLUMNS if results.aggregate else min(COLUMNS, len(_cells(results, "curves")))
    longest = max(map(len, results.labels)) * LETTER_WIDTH
    return max(MIN_WIDTH, columns * PANEL_WIDTH) + max(0, longest - 1.5)


def _paragraphs(heading: str, texts: Sequence[str], width: float) -> tuple[str, str, float]:
    lines = [line for text in texts for line in textwrap.wrap(text, int(width / LETTER_WIDTH))]
    above = HEADING_HEIGHT if heading else 0.04
    return heading, "\n".join(lines), above + 0.02 + LINE_HEIGHT * len(lines)


def _caveat_lines(results: Results) -> list[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for panel in results.panels:
        for group in panel.groups:
            if found := caveats([group], results.measure):
                places.setdefault((group.label, "; ".join(found)), []).append(panel.name)
    return [
        f"{label}{f' ({listed(names)})' * (len(names) < len(results.panels))}: {text}."
        for (label, text), names in places.items()
    ]


def _cells(results: Results, name: str) -> dict[tuple[int, int], PanelResult]:
    """The panels by their row and column. Curves of an env's columns follow its own."""
    rows = [[panel, *tables.shown_columns(panel) * (name == "curves")] for panel in results.panels]
    if max(map(len, rows)) == 1:
        rows = [results.panels]
    longest = max(map(len, rows))
    columns = 2 if longest == 4 else min(COLUMNS, longest)
    lines = [row[first : first + columns] for row in rows for first in range(0, len(row), columns)]
    return {(i, j): panel for i, line in enumerate(lines) for j, panel in enumerate(line)}


def _grid(cells: Collection[tuple[int, int]]) -> tuple[int, int]:
    return 1 + max(row for row, _ in cells), 1 + max(column for _, column in cells)


def _legend_columns(results: Results) -> int:
    entry = max(map(len, _legend_texts(results))) * LETTER_WIDTH + 0.7
    return max(1, min(len(results.labels), int(width_of(results) / entry)))


def _legend_texts(results: Results) -> list[str]:
    groups: dict[str, list[GroupResult]] = {label: [] for label in results.labels}
    for group in (group for panel in results.panels for group in panel.groups):
        groups[group.label].append(group)
    texts = []
    for label, own in groups.items():
        sizes = {len(group.runs) for group in own}
        runs = f"{min(sizes)} to " * (len(sizes) > 1) + counted(max(sizes), "run")
        texts.append(f"{label} ({'; '.join([runs, *run_counts(own, results.measure)])})")
    return texts


def _aggregate_heights(results: Results) -> list[float]:
    assert results.aggregate
    rows = len(results.aggregate.iqm), len(results.aggregate.improvements)
    return [MARGINS + ROW_HEIGHT * count for count in rows if count]


def _height(results: Results, name: str) -> float:
    if name == "aggregate":
        return max(CURVE_HEIGHT, sum(_aggregate_heights(results)))
    cells, groups = _cells(results, name), len(results.labels)
    rows = _grid(cells)[0]
    if name == "curves":
        legend = 0.15 + LINE_HEIGHT * 1.1 * -(-groups // _legend_columns(results))
        return legend + rows * CURVE_HEIGHT * (1.2 if len(cells) == 1 else 1)
    return rows * (MARGINS + groups * ROW_HEIGHT * (1.4 if name == "distributions" else 1.15))


def _by_panel(part: SubFigure, results: Results, name: str) -> None:
    cells, pens = _cells(results, name), plots.pens_for(results)
    grid = part.add_gridspec(*_grid(cells))
    # Beside the labels of the rows, a panel has about this many letters for its title.
    room = (width_of(results) / grid.ncols - 0.7) / TITLE_LETTER_WIDTH
    for (row, column), panel in cells.items():
        ax = part.add_subplot(grid[row, column])
        getattr(plots, name)(ax, results, panel, pens)
        ax.set_title(textwrap.fill(panel.name, int(room)), loc="left", pad=15)
        if name != "curves" and column:
            ax.tick_params(labelleft=False)
    if name == "curves":
        lines = [
            Line2D([], [], color=pen.colour, linestyle=pen.dashes)
            for pen in map(pens.__getitem__, results.labels)
        ]
        blank, count = ["-"] * len(lines), _legend_columns(results)
        legend = part.legend(lines, blank, loc="outside upper left", ncols=count)
        # Given at once, a label that starts with an underscore would be dropped.
        for text, label in zip(legend.get_texts(), _legend_texts(results), strict=True):
            text.set_text(label)


def _aggregate(part: SubFigure, results: Results) -> None:
    assert results.aggregate
    heights, pens = _aggregate_heights(results), plots.pens_for(results)
    ratios = [height - MARGINS * 0.8 for height in heights]
    grid = part.add_gridspec(len(heights), 2, height_ratios=ratios)
    plots.iqm(part.add_subplot(grid[0, 0]), results.aggregate, pens, tables.final_window(results))
    plots.profiles(part.add_subplot(grid[:, 1]), results.aggregate, pens)
    if results.aggregate.improvements:
        plots.improvements(part.add_subplot(grid[1, 0]), results.aggregate, pens)
