"""Moving rows from memory to the journal, and on to the sinks."""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from rollbook.episodes.agents import AGENTS, agent_rows
from rollbook.episodes.table import Episodes, Rows, join_rows
from rollbook.runs.intake import Intake
from rollbook.runs.journal import JournalWriter, encode
from rollbook.runs.state import RunState
from rollbook.runs.tables import SCHEMAS, to_arrow
from rollbook.sinks.update import About, Sink, Text, Update

FLUSH_SECONDS = 0.5
MAX_WAITING_EPISODES = 100_000


class Recorder:
    """Commits twice a second from its own thread, whatever the training loop is busy with."""

    def __init__(
        self, intake: Intake, journal: JournalWriter, sinks: list[Sink], about: About, attempt: int
    ):
        self.journal = journal
        self._intake = intake
        self._sinks = sinks
        self._attempt = attempt
        self._state = RunState()
        self._unwritten: deque[tuple[bytes, Update]] = deque()
        self._flushing = threading.Lock()
        self._stop = threading.Event()
        self._warned = False
        # Arrow imports pandas, if installed, on its first conversion. That would fail at exit.
        to_arrow("iterations", {"step": np.zeros(1, np.int64)})
        self._each_sink(methodcaller("open", about))
        self._thread = threading.Thread(target=self._keep_flushing, name="rollbook", daemon=True)
        self._thread.start()

    def flush(self, *, last: bool = False) -> None:
        """Put everything so far on the disk. What a failed write leaves is kept for the next."""
        with self._flushing:
            state, update = self._intake.take()
            tables = _tables(update, self._attempt)
            if tables or last or replace(state, time=self._state.time) != self._state:
                self._unwritten.append((encode(asdict(state), tables), update))
                self._state = state
            self.journal.touch()
            while self._unwritten:
                self.journal.append(self._unwritten[0][0])
                self._each_sink(methodcaller("write", self._unwritten.popleft()[1]))

    def keep_up(self, waiting: int) -> None:
        """Make a loop that ends episodes faster than they can be written wait, to bound memory."""
        if waiting + self._intake.waiting > MAX_WAITING_EPISODES and not self._stop.is_set():
            self._try_flush()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        try:
            self.flush(last=True)
        finally:
            self.journal.close()
            self._each_sink(methodcaller("close"))

    def _keep_flushing(self) -> None:
        while not self._stop.wait(FLUSH_SECONDS):
            self._try_flush()

    def _try_flush(self) -> None:
        try:
            self.flush()
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"cannot write {self.journal.path} ({error.strerror}); "
                    "rows are kept in memory until a write succeeds",
                    stacklevel=1,
                )

    def _each_sink(self, action: Callable[[Sink], None]) -> None:
        for sink in list(self._sinks):
            try:
                action(sink)
            except Exception as error:  # noqa: BLE001 - No view of the run may stop the run.
                self._sinks.remove(sink)
                name = getattr(sink, "name", type(sink).__name__)
                warnings.warn(
                    f"{name} failed and is turned off ({error!r}); "
                    "the run folder still gets every row",
                    stacklevel=1,
                )


def _tables(update: Update, attempt: int) -> dict[str, pa.Table]:
    evaluated = Episodes.concat(evaluation.episodes for evaluation in update.evaluations)
    excluded: Rows = join_rows([update.episodes.excluded.rows, evaluated.excluded.rows])
    agents = join_rows([agent_rows(update.episodes.rows), agent_rows(evaluated.rows)])
    agents["agent_return"] = agents["episode_return"]
    rows: dict[str, dict[str, Any]] = {
        "episodes": _without(update.episodes.rows, AGENTS),
        "evaluations": _without(evaluated.rows, AGENTS),
        "excluded": _without(excluded, AGENTS, "mode"),
        "agents": {name: agents[name] for name in SCHEMAS["agents"].names if name in agents},
        "scalars": {**update.scalars._asdict(), "attempt": [attempt] * len(update.scalars.step)},
        "texts": {
            **{name: [getattr(each, name) for each in update.texts] for name in Text._fields},
            "attempt": [attempt] * len(update.texts),
        },
        "iterations": {
            "step": [each.step for each in update.iterations],
            "iteration": [each.number for each in update.iterations],
            "time": [each.time for each in update.iterations],
            "attempt": [attempt] * len(update.iterations),
        },
    }
    return {name: to_arrow(name, table) for name, table in rows.items() if len(table["step"])}


def _without(rows: Rows, *names: str) -> Rows:
    return {name: values for name, values in rows.items() if name not in names}
