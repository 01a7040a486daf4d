"""Keeping users' text as text."""

import re


def printable(text: object) -> str:
    """With control characters spelled out, so that it cannot drive a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))
