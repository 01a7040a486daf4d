"""What an attempt takes over from the ones before it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollbook.episodes.plain import restored
from rollbook.episodes.summary import Summary
from rollbook.episodes.table import CORE_COLUMNS, Array, Episodes, no_rows
from rollbook.runs.journal import Chunk, OpenRows
from rollbook.runs.replay import training_episodes
from rollbook.runs.saved import Position, origin
from rollbook.runs.state import RunState
from rollbook.runs.tables import is_training, live_rows

# Each tracked batch numbers its episodes in a range of its own, so that ids never depend on the
# order in which batches are settled.
IDS_PER_SOURCE = 10**12


@dataclass
class Past:
    state: RunState = field(default_factory=RunState)
    position: Position = field(default_factory=origin)
    open_rows: OpenRows = None
    next_ids: dict[int, int] = field(default_factory=dict)  # By range.
    next_evaluation: int = 0
    columns: set[str] = field(default_factory=set)
    unmarked: tuple[Summary, Summary] = (Summary(), Summary())  # The open iteration so far.
    trackers: list[dict[str, Any]] | None = None  # Only a saved state has these two.
    paused: list[bool] | None = None

    def add(self, chunk: Chunk) -> None:
        """Take in the next of the rows that are kept."""
        if chunk.state.iterations != self.state.iterations:
            self.unmarked = Summary(), Summary()
        self.state, self.open_rows = chunk.state, chunk.open_rows
        for name in chunk.tables.keys() & {"episodes", "evaluations", "excluded"}:
            part = live_rows(name, chunk.tables[name])
            self.columns.update(part.column_names)
            self._note_ids(part["episode"].to_numpy()[is_training(name, part)])
            if name != "episodes":
                last = int(part["evaluation"].fill_null(-1).to_numpy().max(initial=-1))
                self.next_evaluation = max(self.next_evaluation, last + 1)
        episodes = training_episodes(chunk).iteration(self.state.iterations)
        returns, lengths = self.unmarked
        self.unmarked = returns + episodes.summary(), lengths + episodes.summary("length")

    def cut_open(self, first_range: int) -> Episodes:
        """The episodes that a crash left open. Where the journal has only their total, one row."""
        state = self.state
        listed = self.open_rows or {
            "episode": [self.next_ids.get(first_range, first_range * IDS_PER_SOURCE)],
            "step": [state.step - 1],
            "env": [0],
            "episode_return": [np.nan],
            "length": [state.open_steps],
        }
        rows = {
            name: restored(items, np.empty(len(items), CORE_COLUMNS[name]))
            for name, items in listed.items()
        }
        self._note_ids(rows["episode"])
        return Episodes(no_rows(), rows).with_columns(
            end="cut", time=state.time, reason="cut", iteration=state.iterations
        )

    def _note_ids(self, ids: Array) -> None:
        ranges = ids // IDS_PER_SOURCE
        for number in np.unique(ranges).tolist():
            following = int(ids[ranges == number].max()) + 1
            self.next_ids[number] = max(following, self.next_ids.get(number, 0))
