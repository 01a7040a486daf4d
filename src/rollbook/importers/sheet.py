"""A CSV file as people save it, cut into columns of text."""

import csv
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.text import counted

# A lone column has no delimiter, and the first of these leaves its decimal commas whole.
DELIMITERS = ";,\t|"
MAX_TITLE_LINES = 100
MAX_COLUMNS = 2000
MAX_CELLS = 300_000_000
BATCH_ROWS = 512  # Larger batches are slower, as Python's collector keeps going through them.
_NUMERIC = r"\pN|^[-+]?(nan|inf)"
_SUMMARY = r"^(grand |sub)?(totals?|sum|mean|average|avg|median|std|min|max|count):?$"


@dataclass
class Sheet:
    path: Path
    delimiter: str
    titles: list[str]  # The lines above the header.
    columns: dict[str, pa.Array]
    lines: Array  # Where each row is in the file.

    def fault(self, name: str, row: int, problem: str) -> InputError:
        cell = self.columns[name][row].as_py()[:40]
        return InputError(f"{self.path}, line {self.lines[row]:,}: {name} is {cell!r}, {problem}")


def read_sheet(path: Path, is_known: Callable[[str], bool], notes: list[str]) -> Sheet:
    """The header is the first of the top lines to have the most known names."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            top = list(itertools.islice(file, MAX_TITLE_LINES + 1))
            start, delimiter, header = _header(path, top, is_known)
            rows, lines = _rows(path, top[start + 1 :], file, delimiter, start + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None

    widths = pc.list_value_length(rows).to_numpy()
    width = max(len(header), int(widths.max(initial=0)))
    if width > MAX_COLUMNS or width * len(widths) > MAX_CELLS:
        raise InputError(
            f"{path} has {len(widths):,} rows of up to {width:,} cells, "
            f"and the limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        )
    columns = _columns(rows, widths, width)
    del rows
    filled = [_mask(pc.not_equal(column, "")) for column in columns]
    kept = np.logical_or.reduce(filled)
    kept &= ~_mask(pc.starts_with(columns[0], "#")) | (widths >= max(2, len(header)))
    kept &= ~np.logical_and.reduce(
        [_mask(pc.equal(column, name)) for column, name in zip(columns, header, strict=False)]
    )
    if len(remarks := _remarks(columns, kept)) and len(header) > 1:
        kept[remarks] = False
        what = f"{counted(len(remarks), 'line')} with no number"
        notes.append(f"{path.name}: ignored {what}, from line {lines[remarks[0]]:,} on")
    if len(kept) and kept[-1] and _is_torn(path, widths, len(header)):
        kept[-1] = False
        notes.append(f"{path.name}: ignored its last line, which is torn")
    if footer := _footer(columns, np.flatnonzero(kept)):
        kept[footer] = False
        notes.append(f"{path.name}: ignored {counted(len(footer), 'summary row')} at the end")
    for used in filled[len(header) :]:
        if (used & kept).any():
            row = (used & kept).argmax()
            raise InputError(
                f"{path}, line {lines[row]:,}: {widths[row]} cells under a header of "
                f"{len(header)}; put quotes round any value that holds {delimiter!r}"
            )

    named: dict[str, pa.Array] = {}
    for index, name in enumerate(header):
        if name in named and is_known(name):
            raise InputError(f"{path} has two columns named {name!r}")
        if name or (filled[index] & kept).any():
            label = name if name and name not in named else f"{name or 'column'}_{index + 1}"
            named[label] = columns[index] if kept.all() else columns[index].filter(kept)
    return Sheet(path, delimiter, top[:start], named, lines[kept])


def _header(
    path: Path, top: list[str], is_known: Callable[[str], bool]
) -> tuple[int, str, list[str]]:
    if not any(line.strip() for line in top):
        raise InputError(f"{path} is empty")
    if any("\0" in line.rstrip("\0") for line in top):
        raise InputError(f"{path} is not UTF-8 text; save it as CSV in UTF-8")
    candidates = []
    for (start, line), delimiter in itertools.product(enumerate(top), DELIMITERS):
        if not line.startswith(("#{", '"#{')) and len(line) < csv.field_size_limit():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            candidates.append((start, delimiter, names))
    if not candidates:
        raise InputError(f"{path} has no header line")

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        names = list(filter(None, candidate[2]))
        return sum(map(is_known, names[:MAX_COLUMNS])), len(names)

    best = max(candidates, key=merit)
    if len(best[2]) > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_COLUMNS:,} columns")
    return best


def _rows(
    path: Path, top: list[str], rest: TextIO, delimiter: str, skipped: int
) -> tuple[pa.ChunkedArray, Array]:
    # A crash can leave zeros, and monitors that were joined leave their titles, which are not CSV.
    text = ("" if line[:2] == "#{" else line.rstrip("\0") for line in itertools.chain(top, rest))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    kind, batches, lines = pa.list_(pa.string()), [], [np.empty(0, np.int64)]
    first = skipped + 1
    try:
        while rows := list(itertools.islice(reader, BATCH_ROWS)):
            batches.append(pa.array(rows, kind))
            spans = np.ones(len(rows), np.int64)
            if first + len(rows) != skipped + reader.line_num + 1:
                spans += ["".join(row).count("\n") for row in rows]
            lines.append(first + spans.cumsum() - spans)
            first = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skipped + reader.line_num:,}: {error}; look for a stray quote"
        ) from None
    return pa.chunked_array(batches, kind), np.concatenate(lines)


def _columns(rows: pa.ChunkedArray, widths: Array, width: int) -> list[pa.Array]:
    """With blanks for the cells that a short row lacks."""
    cells = pa.concat_arrays([*pc.list_flatten(rows).chunks, pa.array([""])])
    firsts, blank = widths.cumsum() - widths, len(cells) - 1
    return [
        pc.utf8_trim_whitespace(cells.take(np.where(index < widths, firsts + index, blank)))
        for index in range(width)
    ]


def _is_torn(path: Path, widths: Array, expected: int) -> bool:
    """The last line has no end, and it alone is short of cells."""
    if widths[-1] >= expected or ((widths[:-1] > 1) & (widths[:-1] < expected)).any():
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() not in b"\r\n"


def _remarks(columns: list[pa.Array], kept: Array) -> Array:
    """Rows of words alone, such as units or a signature."""
    rows = np.flatnonzero(kept)
    for column in columns:
        cells = column.take(rows)
        rows = rows[~_mask(pc.match_substring_regex(cells, _NUMERIC, ignore_case=True))]
    return rows


def _footer(columns: list[pa.Array], rows: Array) -> list[int]:
    """The last rows, if each is labelled as a total or a mean where no other row is."""
    tail = rows[-10:]
    labels = [_labelled(column.take(tail)) for column in columns]
    count = int(np.logical_or.reduce(labels)[::-1].cumprod().sum())
    above = rows[: len(rows) - count]
    if not count or not len(above):
        return []
    for column, label in zip(columns, labels, strict=True):
        if label.any() and _labelled(column.take(above)).any():
            return []
    return list(rows[-count:])


def _labelled(cells: pa.Array) -> Array:
    return _mask(pc.match_substring_regex(cells, _SUMMARY, ignore_case=True))


def _mask(flags: pa.Array) -> Array:
    return np.asarray(flags.to_numpy(zero_copy_only=False), bool)
