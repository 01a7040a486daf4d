"""Numbers from a sheet's text, with a decimal point or a decimal comma."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbook.episodes.table import Array
from rollbook.importing.log import LARGEST_STEP
from rollbook.importing.sheet import Sheet

MISSING = pa.array(["", "-", "na", "n/a", "#n/a", "#num!", "#div/0!", "null", "none"])
_SPACES = " '\u00a0\u2009\u202f\u2019"
_MINUS = "\u2212"


def read_numbers(
    sheet: Sheet, names: list[str], whole: list[str], decimal: str | None
) -> tuple[dict[str, Array], str]:
    """These columns, with NaN for blanks, and the one decimal mark under which all make sense."""
    readings: dict[str, dict[str, Array]] = {}
    faults = []
    for mark in decimal or ".,":
        columns = {}
        for name in names:
            columns[name], bad = parse(sheet.columns[name], mark)
            problem = "which is not a number"
            if name in whole and not bad.any():
                values = np.nan_to_num(columns[name], posinf=-1, neginf=-1)
                bad = (values % 1 > 0) | (values < 0) | (values > LARGEST_STEP)
                problem = "which is not a count of steps"
            if bad.any():
                faults.append((len(columns), int(bad.argmax()), name, problem))
                break
        else:
            readings[mark] = columns
            # 1.234 is a thousand and more only in lands whose files have semicolons.
            if sheet.delimiter != ";" or len(sheet.columns) == 1:
                commas = (pc.any(pc.match_substring(sheet.columns[n], ",")).as_py() for n in names)
                if not any(commas):
                    break
    if not readings:
        # The mark that read furthest is the file's.
        _, row, name, problem = max(faults, key=lambda fault: fault[:2])
        raise sheet.fault(name, row, problem)
    if len(readings) == 2:
        for name in names:
            differs = np.abs(
                np.nan_to_num(readings["."][name]) - np.nan_to_num(readings[","][name])
            )
            if differs.any():
                problem = "which can be read two ways; give --decimal . or --decimal ,"
                raise sheet.fault(name, int((differs > 0).argmax()), problem)
        # Nothing here had a mark, but the user's columns may.
        return readings["."], ""
    ((mark, columns),) = readings.items()
    return columns, mark


def parse(cells: pa.Array, mark: str) -> tuple[Array, Array]:
    """The values, and where a cell is neither a number nor blank."""
    if mark == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64()).to_numpy(), np.zeros(len(cells), bool)
    # NumPy prints one number as [1.5], and an apostrophe keeps a spreadsheet from reading one.
    cells = pc.replace_substring(pc.utf8_trim(pc.ascii_lower(cells), "[]' "), _MINUS, "-")
    group = f"[{',' if mark == '.' else '.'}{_SPACES}]"
    digits = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    number = rf"^[-+]?(({digits}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
    good = pc.match_substring_regex(cells, number)
    plain = pc.if_else(good, cells, "nan")
    if pc.any(pc.match_substring_regex(plain, group)).as_py():
        plain = pc.replace_substring_regex(plain, group, "")
    plain = pc.utf8_ltrim(pc.replace_substring(plain, ",", "."), "+")
    bad = pc.invert(pc.or_(good, pc.is_in(cells, MISSING.cast(cells.type))))
    return plain.cast(pa.float64()).to_numpy(), bad.to_numpy(zero_copy_only=False)


def typed(cells: pa.Array, marks: str) -> Array:
    """A column of the user's as flags, integers or floats where all of it is, and else as text."""
    words = pc.unique(cells)

    def spread(values: Array) -> Array:
        return np.asarray(values[pc.index_in(cells, words).to_numpy()])

    if len(words) < 10:
        flags = [word.lower() for word in words.to_pylist()]
        if set(flags) - {""} and set(flags) <= {"true", "false", ""}:
            values = [word == "true" if word else None for word in flags]
            return spread(np.array(values, object if "" in flags else bool))
    # Leading zeros, and digits past an integer's reach, mean that it is a label.
    if not pc.any(pc.match_substring_regex(words, r"^(0[\dxX]\w*|\d{19,})$")).as_py():
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.int64()))
        for mark in marks:
            numbers, bad = parse(cells, mark)
            if not bad.any():
                return numbers
    return spread(np.array([word or None for word in words.to_pylist()], object))
