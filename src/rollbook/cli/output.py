"""Printing a command's result."""

import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from rollbook.text import printable

STEPS_UNKNOWN = "unknown, so episodes are counted in their place"


def stdout_kept_for(as_json: bool) -> AbstractContextManager[Any]:
    """Whatever an env or a progress line prints must not spoil the JSON."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def print_json(result: Mapping[str, Any]) -> None:
    from rollbook.runs.manifest import jsonable

    print(json.dumps(jsonable(result), indent=2))


def print_rows(rows: Mapping[str, object]) -> None:
    """Labelled lines, leaving out those with nothing to say. They never wrap, so they paste."""
    shown = {printable(label): printable(text) for label, text in rows.items() if text}
    width = max(map(len, shown))
    for label, text in shown.items():
        print(f"{label:<{width}}  {text}")


def print_notes(notes: Iterable[str]) -> None:
    from rollbook.analysis.configs import shown

    for note in notes:
        print(f"note: {shown(note)}")
