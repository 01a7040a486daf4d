"""A column's value for one agent step that repeats its action."""

from typing import Any

from rollbook.episodes.columns import Column


def over_repeats(column: Column, so_far: Any, value: Any, repeat: Any, xp: Any) -> Any:
    """Fold in the value of inner step number `repeat` (from 0), with the column's own reducer."""
    match column.reduce:
        case "sum":
            return so_far + value
        case "mean":
            return so_far + (value - so_far) / (repeat + 1)
        case "max":
            return xp.maximum(so_far, value)
        case "min":
            return xp.minimum(so_far, value)
        case "any":
            return xp.maximum(abs(so_far), abs(value))
    return so_far if column.reduce == "first" else value
