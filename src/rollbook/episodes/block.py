"""The rows that a tracker has been given and has not yet settled."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollbook.episodes.devices import DeviceRows, is_jax, is_torch, to_host
from rollbook.episodes.table import Array

MAX_CELLS = 1 << 20
MAX_ROWS = 1024
MAX_RAW_WIDTH = 64
FLAG = np.dtype(bool)
ABSENT = -1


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
                self._device = DeviceRows(value, len(self.host))
            self._device.put(index, value)
            return
        if self._widens and value.dtype != self.host.dtype:
            dtype = object if value.dtype.kind in "US" else value.dtype
            self.host = self.host.astype(np.result_type(self.host.dtype, dtype), copy=False)
        self.host[index] = value

    def take(self, rows: int) -> Array:
        self._transfer()
        return self.host[:rows]

    def _transfer(self) -> None:
        if self._device is not None and self._device.rows:
            self.put(*self._device.transfer())


class Block:
    """A bounded buffer of rows, each with the tick of its first cell and its time."""

    def __init__(self, num_envs: int, columns: Iterable[str]):
        self.capacity = max(1, min(MAX_ROWS, MAX_CELLS // num_envs))
        self._shape = shape = (self.capacity, num_envs)
        self.rewards = Lane(shape, np.float64)
        self.terminated = Lane(shape, bool)
        self.truncated = Lane(shape, bool)
        self.columns = {name: (Lane(shape, None), Lane(shape, bool)) for name in columns}
        self.first_ticks: list[int] = []
        self.times: list[float] = []
        # For few envs, keeping a row's bytes costs half as much as three writes into arrays.
        self.raw: list[bytes] = []  # Rewards, terminated and truncated of the newest rows, in turn.
        self.raw_dtype: np.dtype[Any] | None = None
        self._checked_dtype: np.dtype[Any] | None = None
        # These two exist only once a row has needed them.
        self.positions: Array | None = None  # Each cell's place in its row's batch, or ABSENT.
        self.idle: Lane | None = None

    def __len__(self) -> int:
        return len(self.times)

    def put_plain(self, rewards: Array, terminated: Array, truncated: Array) -> None:
        """Write the next row, and let rows of its type take the quicker way from now on."""
        if rewards.dtype is not self._checked_dtype or self.raw:
            self.unpack_raw()
            self._checked_dtype = checked("rewards", rewards, rewards.shape).dtype
            self.raw_dtype = rewards.dtype if len(rewards) <= MAX_RAW_WIDTH else None
        row = len(self.times)
        self.rewards.host[row] = rewards
        self.terminated.host[row] = terminated
        self.truncated.host[row] = truncated

    def unpack_raw(self) -> None:
        if self.raw:
            rows = slice(len(self) - len(self.raw) // 3, len(self))
            lanes = (self.rewards, self.raw_dtype), (self.terminated, FLAG), (self.truncated, FLAG)
            for first, (lane, dtype) in enumerate(lanes):
                values = np.frombuffer(b"".join(self.raw[first::3]), dtype)
                lane.host[rows] = values.reshape(-1, self._shape[1])
            self.raw.clear()

    def put_positions(self, index: Any, positions: Array) -> None:
        if self.positions is None:
            self.positions = np.tile(np.arange(self._shape[1]), (self.capacity, 1))
        self.positions[index] = positions

    def put_idle(self, index: Any, idle: Any) -> None:
        self.idle = self.idle or Lane(self._shape, bool)
        self.idle.put(index, idle)

    def clear(self) -> None:
        self.first_ticks.clear()
        self.times.clear()
        self.raw.clear()
        self.positions = self.idle = None


def checked(name: str, value: Any, shape: tuple[int, ...], *, text: bool = False) -> Any:
    """`value` as a NumPy array of `shape`, or as it is if it is one row on a device."""
    if not isinstance(value, np.ndarray):
        if (is_torch(value) or is_jax(value)) and value.shape == shape and len(shape) == 1:
            return value
        try:
            value = to_host(value)
        except ValueError:
            raise ValueError(f"{name} is ragged, but must have shape {shape}") from None
    if value.shape != shape:
        if shape != (1,) or value.size != 1:
            axes = "one value per env" if len(shape) == 1 else "[time, env]"
            raise ValueError(f"{name} has shape {value.shape}, but must be {axes}: {shape}")
        value = value.reshape(1)
    if not text and value.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers or flags, not {value.ravel()[:1].tolist()}")
    return value
