"""A [time, env] block, cut into episodes."""

from functools import cached_property
from typing import Any

import numpy as np

from rollbook.episodes.table import Array

# From this width on, one NumPy call per row is cheaper than an index per cell.
ROW_WISE_WIDTH = 100


class Segments:
    """The episode ends of one block, in the order in which they were delivered.

    Both methods take per-env state, which they bring up to the block's end in place, and return
    one value per end.
    """

    def __init__(self, shape: tuple[int, ...], cells: Array):
        self.num_rows, self.num_envs = shape
        self.rows = cells // self.num_envs
        self.envs = cells - self.rows * self.num_envs

    def __len__(self) -> int:
        return len(self.rows)

    def reduce(self, ufunc: np.ufunc, carry: Array, values: Array, identity: float) -> Array:
        """Fold `values` over each episode.

        Always strictly left to right: NumPy's pairwise sums would make a return's last bits depend
        on where the blocks fall.
        """
        with np.errstate(invalid="ignore", over="ignore"):
            if self.num_envs >= ROW_WISE_WIDTH:
                edges = self.rows.searchsorted(np.arange(self.num_rows + 1)).tolist()
                ended, fresh = [carry[:0]], np.array(identity, carry.dtype)
                for row, start, stop in zip(values, edges, edges[1:], strict=False):
                    ufunc(carry, row, out=carry)
                    if start < stop:
                        envs = self.envs[start:stop]
                        ended.append(carry[envs])
                        carry[envs] = fresh
                return np.concatenate(ended)
            totals = np.concatenate([carry, np.full(len(self), identity, carry.dtype)])
            flat = values.astype(carry.dtype, copy=False).ravel()
            ufunc.at(totals, self._slots[:-1].ravel(), flat)
        carry[:] = totals[self._slots[-1]]
        return np.asarray(totals[self._slots[self.rows, self.envs]])

    def hand_over(self, state: Array, successors: Any) -> Array:
        """Each ended episode's `state`, where the one that follows end i gets successors[i]."""
        earlier, later, last = self._links
        ended: Array = state[self.envs]
        ended[later] = successors[earlier]
        state[self.envs[last]] = successors[last]
        return ended

    @cached_property
    def _slots(self) -> Array:
        """Each cell's episode: its env if open before the block, else num_envs + the end before."""
        # Where ends are few, only the rows that change are worked out, and then repeated.
        few = 2 * len(self) < self.num_rows
        slots = np.zeros((1 + (len(self) if few else self.num_rows), self.num_envs), np.intp)
        ends = np.arange(len(self))
        slots[0] = np.arange(self.num_envs)
        slots[1 + (ends if few else self.rows), self.envs] = self.num_envs + ends
        np.maximum.accumulate(slots, axis=0, out=slots)
        if not few:
            return slots
        edges = np.concatenate([[-1], self.rows, [self.num_rows]])
        return slots.repeat(edges[1:] - edges[:-1], axis=0)

    @cached_property
    def _links(self) -> tuple[Array, Array, Array]:
        """Pairs of consecutive ends of one env, and each env's last end."""
        keys = (self.envs << 32) + np.arange(len(self))
        keys.sort()
        order, envs = keys & 0xFFFFFFFF, keys >> 32
        followed = np.zeros(len(self), bool)
        np.equal(envs[:-1], envs[1:], out=followed[:-1])
        pairs = followed.nonzero()[0]
        return order[pairs], order[pairs + 1], order[~followed]
