"""Bringing streams of rows into step with each other, in bounded memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rollbook.episodes.table import Array
from rollbook.runs.tables import Tables, is_superseded, is_training

Key = TypeVar("Key")


class Delivery(NamedTuple):
    """Rows, when each is due, and the moment up to which their stream has now given all."""

    reach: float
    tables: Tables
    due: dict[str, Array]


def ticks_needed(table: str, part: pa.Table, most: int) -> Array:
    """What the clock showed when each row was recorded, as far as its step tells."""
    ticks: Array = np.minimum(part["step"].to_numpy(), most) + is_training(table, part)
    return np.where(is_superseded(part), 0, ticks) if table == "excluded" else ticks


class Interleaver(Generic[Key]):
    """Reads the stream that lags, and lets out the rows that all have passed, each in its order."""

    def __init__(self, streams: Mapping[Key, Iterable[Delivery | None]]):
        self.moment: float = -1
        self._streams = {key: iter(stream) for key, stream in streams.items()}
        self._reach: dict[Key, float] = dict.fromkeys(streams, -1)
        self._held: dict[tuple[Key, str], deque[tuple[pa.Table, Array]]] = {}

    def __iter__(self) -> Iterator[list[tuple[Key, str, pa.Table]]]:
        """Stops when the stream that lags gives None, as a live one may. Iterate again later."""
        while self.moment < math.inf:
            key = min(self._reach, key=self._reach.__getitem__)
            delivery = next(self._streams[key], Delivery(math.inf, {}, {}))
            if delivery is None:
                return
            self._reach[key] = max(self._reach[key], delivery.reach)
            for name, part in delivery.tables.items():
                due = np.maximum.accumulate(delivery.due[name])
                self._held.setdefault((key, name), deque()).append((part, due))
            self.moment = min(self._reach.values())
            yield list(self._release())

    def _release(self) -> Iterator[tuple[Key, str, pa.Table]]:
        for (key, name), waiting in self._held.items():
            while waiting:
                part, due = waiting.popleft()
                count = int(np.count_nonzero(due <= self.moment))
                if count:
                    yield key, name, part[:count]
                if count < len(part):
                    waiting.appendleft((part[count:], due[count:]))
                    break
