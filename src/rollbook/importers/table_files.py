"""CSV and JSON Lines files as people save them, cut into columns of text and read as numbers."""

import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook.episodes.columns import encodable
from rollbook.episodes.table import Array, Rows
from rollbook.errors import InputError
from rollbook.importers.log import LARGEST_STEP
from rollbook.text import counted

Record = dict[str, object]  # One line of JSON, with nested keys joined by slashes.

# A lone column has no delimiter, and the first of these leaves its decimal commas whole.
DELIMITERS = ";,\t|"
MAX_TITLE_LINES = 100
MAX_COLUMNS = 2000
MAX_LINE = 1 << 26  # Characters.
MAX_KEYS = 20_000
MAX_CELLS = 300_000_000
BATCH_ROWS = 512  # Larger batches are slower, as Python's collector keeps going through them.
FIRST_ROWS = 200  # Enough to rule out a wrong reading cheaply.
MISSING = pa.array(["", "-", "na", "n/a", "#n/a", "#num!", "#div/0!", "null", "none"])
_NUMERIC = r"\pN|^[-+]?(nan|inf)"
_SUMMARY = r"^(grand |sub)?(totals?|sum|mean|average|avg|median|std|min|max|count):?$"
_SPACES = " '\u00a0\u2009\u202f\u2019"
_MINUS = "\u2212"


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, pa.Array]  # Of text, which is empty for a blank.
    lines: Array  # Where each row is in the file.
    delimiter: str = ","
    titles: Sequence[str] = ()  # The lines above the header.
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def filter(self, kept: Array) -> "Table":
        if kept.all():
            return self
        columns = {name: cells.filter(kept) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[kept])

    def is_in(self, name: str, values: Iterable[str]) -> Array:
        return _mask(pc.is_in(self.columns[name], pa.array(list(values), pa.string())))

    def distinct(self, name: str, most: int = 100) -> list[str]:
        return list(pc.unique(self.columns[name])[:most].to_pylist())

    def holds_counts(self, name: str) -> bool:
        readings = [_parse(self.columns[name], mark) for mark in self._possible_marks([name])]
        return any(bad is None and _first_non_count(values) is None for values, bad in readings)

    def fault(self, name: str, row: int, problem: str) -> InputError:
        cell = self.columns[name][row].as_py()[:40]
        return InputError(f"{self.path}, line {self.lines[row]:,}: {name} is {cell!r}, {problem}")

    def numbers(
        self, names: list[str], whole: list[str], decimal: str | None
    ) -> tuple[Rows, str | None]:
        """These columns, with NaN for blanks, and the decimal mark if they show it."""
        readings: dict[str, Rows] = {}
        faults = []
        for mark in decimal or self._possible_marks(names):
            columns: Rows = {}
            for name in names:
                values, bad = _parse(self.columns[name], mark)
                problem = "which is not a number"
                if name in whole and bad is None:
                    bad = _first_non_count(values)
                    problem = "which is not a count of steps"
                if bad is not None:
                    faults.append((len(columns), bad, name, problem))
                    break
                columns[name] = values
            else:
                readings[mark] = columns
        if not readings:
            # The mark that read furthest is the file's.
            _, row, name, problem = max(faults, key=lambda fault: fault[:2])
            raise self.fault(name, row, problem)
        (mark, columns), *others = readings.items()
        for _, other in others:
            for name in names:
                if (unsure := _first_difference(columns[name], other[name])) is not None:
                    problem = "which can be read two ways; give --decimal . or --decimal ,"
                    raise self.fault(name, unsure, problem)
        shown = any(_holds(self.columns[name], each) for name in names for each in ".,")
        return columns, mark if decimal or shown else None

    def as_numbers(self, name: str, decimal: str | None) -> Array | None:
        """A column that need not hold numbers, if it has just one reading as numbers."""
        parsed = [_parse(self.columns[name], m) for m in decimal or self._possible_marks([name])]
        readings = [values for values, bad in parsed if bad is None]
        if readings and _first_difference(readings[0], readings[-1]) is None:
            return readings[0]
        return None

    def typed(self, name: str, decimal: str | None) -> Array:
        """A user's column as flags, integers or floats where all of it is, and else as text."""
        cells = self.columns[name]
        words = pc.unique(cells)
        lower = pc.utf8_lower(words)
        if set(pc.unique(lower)[:4].to_pylist()) - {""} in ({"true"}, {"false"}, {"true", "false"}):
            flags = [word == "true" if word else None for word in lower.to_pylist()]
            values = np.array(flags, object if None in flags else bool)
        # Leading zeros, or more digits than a float can hold, mean that it is a label.
        elif pc.any(pc.match_substring_regex(words, r"^(0\d+|\d{16,})$")).as_py() or (
            (numbers := self.as_numbers(name, decimal)) is None
        ):
            values = np.array([word or None for word in words.to_pylist()], object)
        else:
            whole = (np.abs(numbers) <= LARGEST_STEP).all() and not (numbers % 1).any()
            return numbers.astype(np.int64) if whole else numbers
        return np.asarray(values[pc.index_in(cells, words).to_numpy()])

    def _possible_marks(self, names: list[str]) -> str:
        """1.234 is over a thousand only where people write semicolons or decimal commas."""
        semicolons = self.delimiter == ";" and len(self.columns) > 1
        return ".," if semicolons or any(_holds(self.columns[name], ",") for name in names) else "."


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it in UTF-8") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InputError(f"{path} has a line of over {MAX_LINE:,} characters, so it is no log")
        yield line


def read_records(path: Path, notes: list[str]) -> Iterator[tuple[int, Record]]:
    """The number and the content of each line of a JSON Lines file."""
    with _opened(path) as file:
        for number, line in enumerate(_lines(path, file), 1):
            if not (text := line.strip().strip("\0")):
                continue
            try:
                yield number, dict(_flattened({**json.loads(text)}, ""))
            except (ValueError, TypeError, RecursionError):
                if line.endswith("\n") or number == 1:
                    problem = "is not a JSON object; the file must have one on each line"
                    raise InputError(f"{path}, line {number:,} {problem}") from None
                notes.append(f"{path.name}: left out its last line, which is cut short")


def _flattened(record: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif key != "config":  # Ray Tune repeats it on every line.
            yield from _flattened(value, f"{prefix}{key}/")


def table_of_records(path: Path, records: Iterable[tuple[int, Record]], notes: list[str]) -> Table:
    """Lists are left out."""
    cells: dict[str, list[str]] = {}
    lines: list[int] = []
    for line, record in records:
        for name, value in record.items():
            if isinstance(value, int | float | str):
                column = cells.setdefault(name, [])
                column += [""] * (len(lines) - len(column))
                column.append(encodable(value) if isinstance(value, str) else repr(value))
        lines.append(line)
        _check_size(path, len(lines), len(cells), MAX_KEYS)
    if not cells:
        raise InputError(f"{path} is empty")
    columns = {
        encodable(name): pa.array(column + [""] * (len(lines) - len(column)))
        for name, column in cells.items()
    }
    return Table(path, columns, np.array(lines), notes=notes)


def _check_size(path: Path, rows: int, width: int, max_width: int) -> None:
    if width > max_width or width * rows > MAX_CELLS:
        raise InputError(
            f"{path} has {rows:,} rows of up to {width:,} cells, "
            f"and the limits are {max_width:,} columns and {MAX_CELLS:,} cells"
        )


def read_header(path: Path, is_known: Callable[[str], bool]) -> list[str]:
    with _opened(path) as file:
        return _header(
            path, list(itertools.islice(_lines(path, file), MAX_TITLE_LINES + 1)), is_known
        )[2]


def read_csv(path: Path, is_known: Callable[[str], bool], is_score: Callable[[str], bool]) -> Table:
    """The header is the first of the top lines to have the most known names."""
    with _opened(path) as file:
        top = list(itertools.islice(_lines(path, file), MAX_TITLE_LINES + 1))
        start, delimiter, header = _header(path, top, is_known)
        rows, lines = _rows(path, top[start + 1 :], file, delimiter, start + 1)

    notes: list[str] = []
    widths = pc.list_value_length(rows).to_numpy()
    width = max(len(header), int(widths.max(initial=0)))
    _check_size(path, len(widths), width, MAX_COLUMNS)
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
    ends_in_score = bool(header) and is_score(header[-1])
    if kept[-1:].any() and _is_cut_short(path, columns[: len(header)], widths, kept, ends_in_score):
        kept[-1] = False
        notes.append(
            f"{path.name}: left out its last line, which may be cut short; "
            "if it is whole, end the file with a line break"
        )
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
    return Table(path, named, lines[kept], delimiter, top[:start], notes)


def _header(
    path: Path, top: list[str], is_known: Callable[[str], bool]
) -> tuple[int, str, list[str]]:
    if not any(line.strip() for line in top):
        raise InputError(f"{path} is empty")
    if any("\0" in line.rstrip("\0") for line in top):
        raise InputError(f"{path} is not UTF-8 text; save it in UTF-8")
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


def _is_cut_short(
    path: Path, columns: list[pa.Array], widths: Array, kept: Array, ends_in_score: bool
) -> bool:
    """Whether the last line has no end, and has less in it than the lines above.

    A missing line break alone shows nothing, since spreadsheets and editors leave it out. A score
    must show that it is whole, since the last episode is in every final mean.
    """
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        end = file.read()
    if end in b"\r\n":
        return False
    above = np.flatnonzero(kept)[-21:-1]
    if widths[-1] < len(columns):
        return bool((widths[above] >= len(columns)).all())
    last, cells = columns[-1][-1].as_py(), columns[-1].take(above).to_pylist()
    others = [cell for cell in cells if cell.lower() not in ("", "nan", "inf", "-inf")]
    if end == b"\0" and last:  # A crash can leave zeros.
        return True
    if end == b'"' or not others or (not last and "" in cells):
        return False
    if not all(re.fullmatch(r"[-+]?\d[\d.,e+-]*", cell) for cell in others):
        return last not in others and any(cell.startswith(last) for cell in others)
    digits, decimals = zip(*map(_digits, others), strict=True)
    if not re.search(r"\d$", last):
        return last.lower() not in ("nan", "inf", "-inf")
    if _digits(last)[1]:
        return len(others) > 2 and len(set(decimals)) == 1 and _digits(last)[1] < decimals[0]
    if ends_in_score:
        return all(decimals) or _digits(last)[0] < max(digits)
    return len(others) > 1 and (all(decimals) or _digits(last)[0] < min(digits))


def _digits(number: str) -> tuple[int, int]:
    """How many characters stand before the decimal mark, and how many after it."""
    whole, _, fraction = number.lstrip("+-").replace(",", ".").partition(".")
    return len(whole), len(fraction)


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


def _parse(cells: pa.Array, mark: str) -> tuple[Array, int | None]:
    """The values, or the first row that is neither a number nor blank."""
    if len(cells) > FIRST_ROWS and (first := _parse(cells[:FIRST_ROWS], mark))[1] is not None:
        return first
    group = "," if mark == "." else "."
    if not _holds(cells, group):
        with suppress(pa.ArrowInvalid):
            return _floats(cells, mark), None
    # NumPy prints one number as [1.5], and an apostrophe keeps a spreadsheet from reading one.
    cells = pc.replace_substring(pc.utf8_trim(pc.ascii_lower(cells), "[]' "), _MINUS, "-")
    group = f"[{group}{_SPACES}]"
    digits = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    number = rf"^[-+]?(({digits}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
    good = pc.match_substring_regex(cells, number)
    bad = pc.invert(pc.or_(good, pc.is_in(cells, MISSING)))
    plain = pc.replace_substring_regex(pc.if_else(good, cells, "nan"), rf"{group}|^\+", "")
    return _floats(plain, mark), _first(bad.to_numpy(zero_copy_only=False))


def _floats(cells: pa.Array, mark: str) -> Array:
    cells = cells if mark == "." else pc.replace_substring(cells, mark, ".")
    cells[:FIRST_ROWS].cast(pa.float64())  # Arrow goes through every cell before it raises.
    return np.asarray(cells.cast(pa.float64()))


def _holds(cells: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, text)).as_py())


def _first_non_count(values: Array) -> int | None:
    counts = np.nan_to_num(values, posinf=-1, neginf=-1)
    return _first((counts % 1 > 0) | (counts < 0) | (counts > LARGEST_STEP))


def _first_difference(one: Array, other: Array) -> int | None:
    return _first((one != other) & ~np.isnan(one))


def _first(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _mask(flags: pa.Array) -> Array:
    return np.asarray(flags.to_numpy(zero_copy_only=False), bool)
