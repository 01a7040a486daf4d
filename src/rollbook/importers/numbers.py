"""Numbers from a sheet's text, with a decimal point or a decimal comma."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook.episodes.table import Array, Rows
from rollbook.importers.log import LARGEST_STEP
from rollbook.importers.sheet import Sheet

MISSING = pa.array(["", "-", "na", "n/a", "#n/a", "#num!", "#div/0!", "null", "none"])
GLANCE = 200  # Rows enough to rule out a wrong reading cheaply.
_SPACES = " '\u00a0\u2009\u202f\u2019"
_MINUS = "\u2212"


def read_numbers(
    sheet: Sheet, names: list[str], whole: list[str], decimal: str | None
) -> tuple[Rows, str | None]:
    """These columns, with NaN for blanks, and the file's decimal mark if they show it."""
    readings: dict[str, Rows] = {}
    faults = []
    for mark in decimal or _possible_marks(sheet, names):
        columns: Rows = {}
        for name in names:
            values, bad = _parse(sheet.columns[name], mark)
            problem = "which is not a number"
            if name in whole and bad is None:
                counts = np.nan_to_num(values, posinf=-1, neginf=-1)
                bad = _first((counts % 1 > 0) | (counts < 0) | (counts > LARGEST_STEP))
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
        raise sheet.fault(name, row, problem)
    (mark, columns), *others = readings.items()
    for _, other in others:
        for name in names:
            if (unsure := _first_difference(columns[name], other[name])) is not None:
                problem = "which can be read two ways; give --decimal . or --decimal ,"
                raise sheet.fault(name, unsure, problem)
    shown = any(_holds(sheet.columns[name], each) for name in names for each in ".,")
    return columns, mark if decimal or shown else None


def as_numbers(sheet: Sheet, name: str, decimal: str | None) -> Array | None:
    """A column that need not hold numbers, if it has just one reading as numbers."""
    parsed = [_parse(sheet.columns[name], m) for m in decimal or _possible_marks(sheet, [name])]
    readings = [values for values, bad in parsed if bad is None]
    if readings and _first_difference(readings[0], readings[-1]) is None:
        return readings[0]
    return None


def typed(sheet: Sheet, name: str, decimal: str | None) -> Array:
    """A column of the user's as flags, integers or floats where all of it is, and else as text."""
    cells = sheet.columns[name]
    words = pc.unique(cells)
    lower = pc.utf8_lower(words)
    if set(pc.unique(lower)[:4].to_pylist()) - {""} in ({"true"}, {"false"}, {"true", "false"}):
        flags = [word == "true" if word else None for word in lower.to_pylist()]
        values = np.array(flags, object if None in flags else bool)
    # Leading zeros, or more digits than a float can hold, mean that it is a label.
    elif pc.any(pc.match_substring_regex(words, r"^(0\d+|\d{16,})$")).as_py() or (
        (numbers := as_numbers(sheet, name, decimal)) is None
    ):
        values = np.array([word or None for word in words.to_pylist()], object)
    else:
        whole = (np.abs(numbers) <= LARGEST_STEP).all() and not (numbers % 1).any()
        return numbers.astype(np.int64) if whole else numbers
    return np.asarray(values[pc.index_in(cells, words).to_numpy()])


def _possible_marks(sheet: Sheet, names: list[str]) -> str:
    """1.234 is over a thousand only where people write semicolons or decimal commas."""
    semicolons = sheet.delimiter == ";" and len(sheet.columns) > 1
    return ".," if semicolons or any(_holds(sheet.columns[name], ",") for name in names) else "."


def _parse(cells: pa.Array, mark: str) -> tuple[Array, int | None]:
    """The values, or the first row that is neither a number nor blank."""
    if len(cells) > GLANCE and (glance := _parse(cells[:GLANCE], mark))[1] is not None:
        return glance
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
    cells[:GLANCE].cast(pa.float64())  # Arrow goes through every cell before it raises.
    return np.asarray(cells.cast(pa.float64()))


def _holds(cells: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, text)).as_py())


def _first_difference(one: Array, other: Array) -> int | None:
    return _first((one != other) & ~np.isnan(one))


def _first(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None
