"""The rows that a tracker has been given and has not yet settled."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal

import numpy as np

from rollbook.episodes.checks import FLAG, checked
from rollbook.episodes.devices import DeviceRows
from rollbook.episodes.table import Array

MAX_CELLS = 1 << 20
MAX_ROWS = 1024
MIN_BLOCK_CELLS = 1 << 15
MAX_RAW_WIDTH = 64
ABSENT = -1

Mark = Literal["idle", "partial"]


class Lane:
    """One [time, env] array of a block. With no fixed dtype, it widens to hold what it is given."""

    def __init__(self, shape: tuple[int, int], dtype: type | None):
        self.host: Array = np.zeros(shape, dtype or bool)
        self._widens = dtype is None
        self._device: DeviceRows | None = None

    def put(self, index: Any, value: Any) -> None:
        if not isinstance(value, np.ndarray):
            if self._device is None or self._device.kind != (value.dtype, value.device):
                self._transfer()
                self._device = DeviceRows(value, min(MAX_ROWS, len(self.host)))
            self._device.put(index, value)
            return
        if self._widens and value.dtype != self.host.dtype:
            dtype = object if value.dtype.kind in "US" else value.dtype
            self.host = self.host.astype(np.result_type(self.host.dtype, dtype), copy=False)
        self.host[index] = value

    def take(self, rows: int) -> Array:
        self._transfer()
        return self.host[:rows]

    @property
    def holds_gpu_rows(self) -> bool:
        return bool(self._device and self._device.rows and self._device.is_torch_gpu)

    def _transfer(self) -> None:
        if self._device is not None and self._device.rows:
            self.put(*self._device.transfer())


class Block:
    """A bounded buffer of rows, each with the tick of its first cell and its time."""

    def __init__(self, num_envs: int, columns: Iterable[str]):
        self.max_steps = max(1, min(MAX_ROWS, MAX_CELLS // num_envs))  # For rows given singly.
        # Settling has a fixed cost, which narrow [time, env] arrays would pay every few calls.
        self.capacity = max(self.max_steps, MIN_BLOCK_CELLS // num_envs)
        self.rows, self.limit = 0, self.max_steps
        self._shape = shape = (self.capacity, num_envs)
        self.rewards = Lane(shape, np.float64)
        self.terminated = Lane(shape, bool)
        self.truncated = Lane(shape, bool)
        self.columns = {name: (Lane(shape, None), Lane(shape, np.int8)) for name in columns}
        self.first_ticks: list[int] = []
        self.times: list[float] = []
        self._spans: dict[int, int] = {}  # Entries of those two that stand for several full rows.
        # For few envs, keeping a row's bytes costs half as much as three writes into arrays.
        self.raw: list[bytes] = []  # Rewards, terminated and truncated of the newest rows, in turn.
        self.raw_dtype: np.dtype[Any] | None = None
        self._checked_dtype: np.dtype[Any] | None = None
        # These two exist only once a row has needed them.
        self.positions: Array | None = None  # Each cell's place in its row's batch, or ABSENT.
        self._marks: dict[Mark, Lane] = {}

    @property
    def holds_gpu_rows(self) -> bool:
        lanes = self.rewards, self.terminated, self.truncated, *self._marks.values()
        return any(lane.holds_gpu_rows for lane in chain(lanes, *self.columns.values()))

    def put_plain(self, rewards: Array, terminated: Array, truncated: Array) -> None:
        """Write the next row, and let rows of its type take the quicker way from now on."""
        if rewards.dtype is not self._checked_dtype or self.raw:
            self.expect_raw(checked("rewards", rewards, rewards.shape).dtype)
        self.rewards.host[self.rows] = rewards
        self.terminated.host[self.rows] = terminated
        self.truncated.host[self.rows] = truncated

    def expect_raw(self, dtype: np.dtype[Any]) -> None:
        self.unpack_raw()
        self._checked_dtype = dtype
        self.raw_dtype = dtype if self._shape[1] <= MAX_RAW_WIDTH else None

    def unpack_raw(self) -> None:
        if self.raw:
            lanes = (self.rewards, self.raw_dtype), (self.terminated, FLAG), (self.truncated, FLAG)
            for first, (lane, dtype) in enumerate(lanes):
                values = np.frombuffer(b"".join(self.raw[first::3]), dtype)
                values = values.reshape(-1, self._shape[1])
                lane.host[self.rows - len(values) : self.rows] = values
            self.raw.clear()

    def stamp_full_rows(self, count: int, first_tick: int, time: float) -> None:
        self._spans[len(self.times)] = count
        self.first_ticks.append(first_tick)
        self.times.append(time)
        self.rows += count

    def stamps(self) -> tuple[Array, Array]:
        """Each row's first tick and time."""
        ticks, times = np.array(self.first_ticks, np.int64), np.array(self.times)
        if not self._spans:
            return ticks, times
        counts, width = np.ones(len(ticks), np.intp), self._shape[1]
        counts[list(self._spans)] = list(self._spans.values())
        offsets = (ticks - (counts.cumsum() - counts) * width).repeat(counts)
        return offsets + np.arange(0, self.rows * width, width), times.repeat(counts)

    def put_positions(self, index: Any, positions: Array) -> None:
        if self.positions is None:
            self.positions = np.tile(np.arange(self._shape[1]), (self.capacity, 1))
        self.positions[index] = positions

    def put_marks(self, mark: Mark, index: Any, values: Any) -> None:
        if mark not in self._marks:
            self._marks[mark] = Lane(self._shape, bool)
        self._marks[mark].put(index, values)

    def marked(self, mark: Mark) -> Array | None:
        """The cells that have this mark, or None if no row has needed it."""
        return self._marks[mark].take(self.rows) if mark in self._marks else None

    def clear(self) -> None:
        self.first_ticks.clear()
        self.times.clear()
        self._spans.clear()
        self.raw.clear()
        self._marks.clear()
        self.rows, self.limit, self.positions = 0, self.max_steps, None
