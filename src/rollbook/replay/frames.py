"""Storing images so that each frame is kept once, however many observations show it."""

import math
from typing import Any

import numpy as np

from rollbook.episodes.table import Array

SPARE = 1.1  # An episode's first observation brings a whole stack of new frames.
ROOMY_BYTES = 1 << 29  # Up to this size, there is room for frames that no two observations share.


def likely_depth(channels: int) -> int:
    """The frames in an observation, if it is a stack of colour or of grey ones."""
    return channels // 3 if channels % 3 == 0 else channels


def shifted(obs: Any, next_obs: Any, depth: int) -> Any:
    """For [batch, channels, height, width] images: whether just one new frame has pushed in."""
    step = obs.shape[1] // depth
    return (obs[:, step:] == next_obs[:, : obs.shape[1] - step]).all(axis=(1, 2, 3))


def depth_of(obs: Array, next_obs: Array) -> int:
    """The deepest stack that most of these transitions bear out. A still image bears out any."""
    channels, moved = obs.shape[1], (obs != next_obs).any(axis=(1, 2, 3))
    if not moved.any():
        return likely_depth(channels)
    obs, next_obs = obs[moved], next_obs[moved]
    depths = [depth for depth in range(1, channels + 1) if channels % depth == 0]
    return max(d for d in depths if d == 1 or 2 * shifted(obs, next_obs, d).sum() > len(obs))


class Frames:
    """Numbers the frames of one image as they come. Frame n lies in row n % `room` of its ring.

    A frame is reused only where it is known to be the same, so nothing is assumed of the env.
    """

    def __init__(
        self, planes: tuple[int, ...], itemsize: int, depth: int, capacity: int, iteration: int
    ):
        self.depth, self.shape = depth, (planes[0] // depth, *planes[1:])
        frame_bytes = math.prod(self.shape) * itemsize
        roomy = min(2 * depth * capacity, ROOMY_BYTES // frame_bytes)
        self.room = max(int(SPARE * capacity), roomy, 4 * depth * iteration)
        self.nbytes = self.room * frame_bytes + capacity * (2 * depth + 1) * 8
        self.written = 0
        self.numbers = np.zeros((capacity, 2, depth), np.int64)  # Of obs, and of next_obs.
        self.needs = np.zeros(capacity, np.int64)  # No later transition shows an older frame.

    def add(self, slots: Array, before: Array, valid: Array, shifts: Array) -> Array:
        """Number a [time, env] block's frames. `before` is the slot that each row follows, or -1.

        Returns the ring's row for each [time, env, 2, depth] frame, or `room` if it is not new.
        """
        new = np.zeros((*valid.shape, 2, self.depth), bool)
        new[..., 0, :] = (valid & (before < 0))[..., None]
        new[..., 1, :] = (valid & ~shifts)[..., None]
        new[..., 1, -1] = valid
        numbers = self.written + new.cumsum().reshape(new.shape) - 1
        rows = np.where(new, numbers % self.room, self.room)
        for t, row in enumerate(numbers):
            row[:, 0] = np.where(new[t, :, 0], row[:, 0], self.numbers[before[t], 1])
            row[:, 1, :-1] = np.where(new[t, :, 1, :-1], row[:, 1, :-1], row[:, 0, 1:])
            self.numbers[slots[t, valid[t]]] = row[valid[t]]
        self.needs[slots[valid]] = numbers[valid].min(initial=self.written)
        self.written += int(new.sum())
        return rows

    @property
    def oldest(self) -> int:
        return max(0, self.written - self.room)
