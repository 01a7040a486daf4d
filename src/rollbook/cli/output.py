"""Printing a command's result."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

from rollbook.text import printable

STEPS_UNKNOWN = "unknown, so episodes are counted in their place"
_JSON_OUT: ContextVar[TextIO | None] = ContextVar("json_out", default=None)


@contextmanager
def only_json_on_stdout(*, whole_process: bool) -> Iterator[None]:
    """Send everything but `print_json` to stderr.

    `whole_process` also takes in C libraries and child processes. That is never undone, since C
    flushes its buffers, and simulators say goodbye, only as the process exits.
    """
    with ExitStack() as stack:
        out = sys.stdout
        if whole_process:
            out = stack.enter_context(os.fdopen(os.dup(1), "w", encoding="utf-8"))
            os.dup2(2, 1)
        stack.callback(_JSON_OUT.reset, _JSON_OUT.set(out))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def print_json(result: Mapping[str, Any]) -> None:
    from rollbook.runs.manifest import jsonable

    print(json.dumps(jsonable(result), indent=2), file=_JSON_OUT.get())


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
