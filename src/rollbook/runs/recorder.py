"""Moving rows from memory to the journal, and on to the sinks."""

import threading
import warnings
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from rollbook.episodes.agents import AGENTS, agent_rows
from rollbook.episodes.table import Episodes, Rows, join_rows
from rollbook.runs.intake import Intake
from rollbook.runs.journal import Chunk, JournalWriter, encode
from rollbook.runs.saved import Position
from rollbook.runs.state import RunState
from rollbook.runs.tables import SCHEMAS, Tables, to_arrow
from rollbook.sinks.fanout import Fanout
from rollbook.sinks.update import Evaluation, Text, Update

FLUSH_SECONDS = 0.5
MAX_WAITING_EPISODES = 100_000


class Recorder:
    """Commits twice a second from its own thread, whatever the training loop is busy with."""

    def __init__(self, intake: Intake, journal: JournalWriter, sinks: Fanout, position: Position):
        self.journal = journal
        self._intake = intake
        self._sinks = sinks
        self._position = dict(position)
        self._state = RunState()
        self._unwritten: deque[tuple[bytes, Update]] = deque()
        self._flushing = threading.Lock()
        self._stop = threading.Event()
        self._warned = False
        # Arrow imports pandas, if installed, on its first conversion. That would fail at exit.
        to_arrow("iterations", {"step": np.zeros(1, np.int64)})
        self._thread = threading.Thread(target=self._keep_flushing, name="rollbook", daemon=True)
        self._thread.start()

    def flush(self, *, last: bool = False, saving: bool = False) -> dict[str, Any]:
        """Put everything so far on the disk. What a failed write leaves is kept for the next.

        Returns the position and counters; when `saving`, also the trackers as of the same tick.
        """
        with self._flushing:
            with self._intake.clock.lock:
                state, update = self._intake.take()
                open_rows = self._intake.slots.open_rows()
                trackers = self._intake.slots.states() if saving else None
            tables = _tables(update, self._intake.attempt)
            if tables or last or replace(state, time=self._state.time) != self._state:
                self._unwritten.append((encode(Chunk(state, tables, open_rows)), update))
                self._state, self._position["step"] = state, state.step
                for name, table in tables.items():
                    self._position[name] += len(table)
            self.journal.touch()
            while self._unwritten:
                self.journal.append(self._unwritten[0][0])
                self._sinks.write(self._unwritten.popleft()[1])
            return {"position": dict(self._position), "counters": state, "trackers": trackers}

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
            self._sinks.close()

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


def _tables(update: Update, attempt: int) -> Tables:
    """The tables that have new rows."""
    rows = _episode_rows(update.episodes, update.evaluations)
    iterations, texts = update.iterations, update.texts
    logged: dict[str, dict[str, Any]] = {
        "scalars": update.scalars._asdict(),
        "texts": {name: [getattr(each, name) for each in texts] for name in Text._fields},
        "iterations": {
            "step": [each.step for each in iterations],
            "iteration": [each.number for each in iterations],
            "time": [each.time for each in iterations],
        },
    }
    for name, table in logged.items():
        rows[name] = table | {"attempt": np.full(len(table["step"]), attempt, np.int64)}
    return {name: to_arrow(name, table) for name, table in rows.items() if len(table["step"])}


def _episode_rows(trained: Episodes, evaluations: list[Evaluation]) -> dict[str, Rows]:
    played = {"episodes": trained}
    if evaluations:
        played["evaluations"] = Episodes.concat(each.episodes for each in evaluations)
    played = {name: table.with_defaults(table.context.unseen) for name, table in played.items()}
    rows = {name: _without(table.rows, AGENTS) for name, table in played.items()}
    excluded = join_rows([table.excluded.rows for table in played.values()])
    rows["excluded"] = _without(excluded, AGENTS, "mode")
    if teams := [agent_rows(table.rows) for table in played.values() if AGENTS in table.rows]:
        agents = join_rows(teams)
        agents["agent_return"] = agents["episode_return"]
        rows["agents"] = {name: agents[name] for name in SCHEMAS["agents"].names if name in agents}
    return rows


def _without(rows: Rows, *names: str) -> Rows:
    return {name: values for name, values in rows.items() if name not in names}
