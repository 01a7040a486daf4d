"""Named parameters kept in one flat vector, so that an optimiser step is a few operations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbook.episodes.table import Array

Shapes = Mapping[str, tuple[int, ...]]
Params = dict[str, Any]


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

    def unpack(self, flat: Any) -> Params:
        params, start = {}, 0
        for name, shape in self.shapes:
            stop = start + math.prod(shape)
            params[name], start = flat[start:stop].reshape(shape), stop
        return params
