"""Named parameters kept in one flat vector, so that an optimiser step is a few operations."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.table import Array

Shapes = Mapping[str, tuple[int, ...]]
Params = dict[str, Any]
LARGE = 1 << 14


class Pieces(NamedTuple):
    """A flat vector, cut around its large arrays so that a loop need not copy them at each step."""

    vectors: tuple[Any, ...]


@dataclass(frozen=True)
class Layout:
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, *shapes: Shapes) -> "Layout":
        return cls(tuple(item for each in shapes for item in each.items()))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def pack(self, params: Params, xp: Any = np) -> Array:
        flat: Array = xp.concatenate([params[name].reshape(-1) for name, _ in self.shapes])
        return flat

    def pack_like(self, like: Any, params: Params, xp: Any) -> Any:
        if not isinstance(like, Pieces):
            return self.pack(params, xp)
        return Pieces(tuple(piece.pack(params, xp) for piece in self._pieces))

    def cut(self, flat: Any) -> Pieces:
        ends = itertools.accumulate((piece.size for piece in self._pieces), initial=0)
        return Pieces(tuple(flat[start:stop] for start, stop in itertools.pairwise(ends)))

    def unpack(self, flat: Any) -> Params:
        if isinstance(flat, Pieces):
            parts = map(Layout.unpack, self._pieces, flat.vectors)
            return {name: array for part in parts for name, array in part.items()}
        params, start = {}, 0
        for name, shape in self.shapes:
            stop = start + math.prod(shape)
            params[name], start = flat[start:stop].reshape(shape), stop
        return params

    @cached_property
    def _pieces(self) -> "list[Layout]":
        """Each large array alone, and the small ones between them together."""
        runs = itertools.groupby(self.shapes, lambda each: math.prod(each[1]) >= LARGE and each[0])
        return [Layout(tuple(run)) for _, run in runs]
