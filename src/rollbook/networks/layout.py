"""Named parameters kept in one flat vector, so that an optimiser step is a few operations."""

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
    """A flat vector with its large arrays taken out, which spares a loop copying them each step."""

    large: Params
    rest: Any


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

    def pieces(self, params: Params, xp: Any) -> Pieces:
        small = dict(self._small.shapes)
        large = {name: params[name] for name, _ in self.shapes if name not in small}
        return Pieces(large, self._small.pack(params, xp) if small else None)

    def pack_like(self, like: Any, params: Params, xp: Any) -> Any:
        return self.pieces(params, xp) if isinstance(like, Pieces) else self.pack(params, xp)

    def unpack(self, flat: Any) -> Params:
        if isinstance(flat, Pieces):
            return flat.large | self._small.unpack(flat.rest)
        params, start = {}, 0
        for name, shape in self.shapes:
            stop = start + math.prod(shape)
            params[name], start = flat[start:stop].reshape(shape), stop
        return params

    @cached_property
    def _small(self) -> "Layout":
        return Layout(tuple(each for each in self.shapes if math.prod(each[1]) < LARGE))
