"""The first and last rows of a table, for a terminal or a notebook."""

from collections.abc import Mapping
from html import escape
from typing import Any

from numpy.typing import NDArray

EDGE_ROWS = 5
MAX_CELL = 24


def as_text(heading: str, rows: Mapping[str, NDArray[Any]]) -> str:
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in _cells(rows)]
    return "\n".join([heading, *map("  ".join, zip(*columns, strict=True))])


def as_html(heading: str, rows: Mapping[str, NDArray[Any]]) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    header, *body = zip(*_cells(rows), strict=True)
    # The classes stop a notebook from typesetting users' text between dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(heading)}</p><table>'
        f"<thead>{line('th', header)}</thead>"
        f"<tbody>{''.join(line('td', cells) for cells in body)}</tbody></table></div>"
    )


def _cells(rows: Mapping[str, NDArray[Any]]) -> list[list[str]]:
    """Column by column, each under its name."""

    def shown(values: NDArray[Any]) -> list[Any]:
        if len(values) <= 2 * EDGE_ROWS:
            return list(values.tolist())
        return [*values[:EDGE_ROWS].tolist(), "…", *values[-EDGE_ROWS:].tolist()]

    return [[_cell(each) for each in (name, *shown(values))] for name, values in rows.items()]


def _cell(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    text = text if text.isprintable() else repr(text)[1:-1]
    return text if len(text) <= MAX_CELL else f"{text[: MAX_CELL - 1]}…"
