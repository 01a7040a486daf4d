"""Counts and lists in words, and keeping users' text as text."""

import re
from collections.abc import Iterable

MAX_LISTED = 4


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
