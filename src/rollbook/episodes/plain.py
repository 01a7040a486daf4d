"""Per-env arrays as lists that strict JSON holds exactly."""

import math
from typing import Any

import numpy as np

from rollbook.episodes.table import Array


def plain(values: Array) -> list[Any]:
    """NaN and the infinities become `["nan"]` and so on, which no text can be mistaken for."""
    items: list[Any] = values.tolist()
    if values.dtype.kind in "biu":
        return items
    return [[str(i)] if isinstance(i, float) and not math.isfinite(i) else i for i in items]


def restored(items: list[Any], like: Array) -> Array:
    values = np.array([float(i[0]) if isinstance(i, list) else i for i in items], like.dtype)
    if values.shape != like.shape:
        raise ValueError(f"the state has {len(values):,} values for {len(like):,} envs")
    return values
