"""Printing a command's result."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO, cast

from rollbook.errors import RollbookError

_JSON_OUT: ContextVar[TextIO | None] = ContextVar("json_out", default=None)


class _Stdout:
    """A stream whose failure, as on a full disk, is told from that of any other file."""

    def __init__(self, stream: TextIO):
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._explained():
            try:
                return self._stream.write(text)
            except UnicodeEncodeError:  # As in a pipe on Windows, which has no bars for curves.
                encoding = self._stream.encoding
                return self._stream.write(text.encode(encoding, "replace").decode(encoding))

    def flush(self) -> None:
        with self._explained():
            self._stream.flush()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python would try the rest of the buffer again as it exits, and complain.
            with suppress(OSError), Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise RollbookError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def checked_stdout(stream: TextIO | None) -> Iterator[TextIO | None]:
    """Print to this stream, and flush it while a failure can still be explained."""
    if stream is None:  # The command was started with it closed.
        yield None
        return
    with redirect_stdout(cast(TextIO, _Stdout(stream))) as out:
        try:
            yield out
        finally:
            out.flush()


@contextmanager
def only_json_on_stdout(*, whole_process: bool) -> Iterator[None]:
    """Send everything but `print_json` to stderr.

    `whole_process` also takes in C libraries and child processes. That is never undone, since C
    flushes its buffers, and simulators say goodbye, only as the process exits.
    """
    with ExitStack() as stack:
        out: TextIO | None = sys.stdout
        if whole_process and out:
            copy = stack.enter_context(os.fdopen(os.dup(1), "w", encoding="utf-8"))
            out = stack.enter_context(checked_stdout(copy))
            os.dup2(2, 1)
        stack.callback(_JSON_OUT.reset, _JSON_OUT.set(out))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


def print_json(result: Mapping[str, Any]) -> None:
    from rollbook.runs.manifest import jsonable

    print(json.dumps(jsonable(result), indent=2), file=_JSON_OUT.get())


def print_rows(rows: Mapping[str, object] | Iterable[tuple[str, object]]) -> None:
    """Labelled lines, leaving out those with nothing to say. They never wrap, so they paste."""
    from rollbook.runs.identity import shown

    pairs = rows.items() if isinstance(rows, Mapping) else rows
    lines = [(shown(label), shown(str(text))) for label, text in pairs if text]
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:<{width}}  {text}")


def print_notes(notes: Iterable[str]) -> None:
    from rollbook.runs.identity import shown

    for note in notes:
        print(f"note: {shown(note)}")
