"""Telling a loop's own time limit from a reset that abandons an episode.

`env.reset(); for t in range(200): ...` never tells the env of its limit, so the best episodes end
in a reset. A loop that keeps resetting at one length, which no episode passes, has a time limit.
Episodes that are reset at the greatest length so far are held until that is known.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollbook.episodes.plain import plain, restored
from rollbook.episodes.table import CORE_COLUMNS, Rows

LIKELY = 2  # Resets at one length that settle it when an answer is due, as at the run's end.
CERTAIN = 10  # Those that settle it at any time. Env checkers also reset after equal stretches.


class LoopLimit:
    def __init__(self) -> None:
        self.length = 0  # Of the longest episode so far.
        self.resets = 0  # At that length.
        self.held: list[Rows] = []
        self._last_tick = -1

    def passed(self, length: int) -> list[Rows]:
        """Note an episode's length. Returns the held episodes if it shows that they were cut."""
        if length <= self.length:
            return []
        self.length, self.resets = length, 0
        return self.release()

    def hold(self, rows: Rows, tick: int) -> None:
        """Envs that are reset together count as one reset."""
        self.held.append(rows)
        self.resets += tick != self._last_tick
        self._last_tick = tick

    def confirm(self, resets: int) -> bool:
        if self.resets >= resets:
            self.resets = CERTAIN
        return self.resets == CERTAIN

    def release(self) -> list[Rows]:
        held, self.held = self.held, []
        return held

    @property
    def held_episodes(self) -> int:
        return sum(len(rows["step"]) for rows in self.held)

    def state_dict(self) -> dict[str, Any]:
        held = [{name: plain(values) for name, values in rows.items()} for rows in self.held]
        return {"length": self.length, "resets": self.resets, "held": held}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.length, self.resets = int(state["length"]), int(state["resets"])
        self.held = [
            {
                name: restored(items, np.empty(len(items), CORE_COLUMNS.get(name, object)))
                for name, items in rows.items()
            }
            for rows in state["held"]
        ]
