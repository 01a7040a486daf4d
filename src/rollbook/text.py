"""Numbers and lists as people write them, and keeping users' text as text."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real

MAX_LISTED = 4
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}


def printable(text: object) -> str:
    """With control characters spelled out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[str], most: int = MAX_LISTED) -> str:
    *first, last = names = list(items) or ["nothing"]
    if len(names) > most:
        first, last = names[: most - 1], f"{len(names) - most + 1:,} more"
    comma = "; " if any("," in name for name in names) else ", "
    return f"{comma.join(first)} and {last}" if first else last


def quoted(names: Iterable[str], most: int = 9) -> str:
    """A list of names from a user's file, which may be of any length."""
    return listed((repr(name[:80]) for name in names), most)


def natural(text: str) -> str:
    """A key for sorting, by which 2 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def parse_number(value: object) -> Decimal | None:
    """Takes 100000, 100_000, 1e5 and 100k alike."""
    if isinstance(value, bool) or not isinstance(value, str | Real):
        return None
    text = str(value).strip().lower()
    factor = _SUFFIXES.get(text[-1:])
    try:
        number = Decimal(text[:-1]) * factor if factor else Decimal(text)
    except ArithmeticError:
        return None
    return number if number.is_finite() and math.isfinite(number) else None
