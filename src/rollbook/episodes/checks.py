"""Checking what a tracker is given, before any of it is written."""

from typing import Any

import numpy as np

from rollbook.episodes.columns import AT_RESET, AtReset, Column, StepView
from rollbook.episodes.devices import is_jax, is_torch, to_host
from rollbook.episodes.table import Array, is_none

FLAG = np.dtype(bool)


def checked(name: str, value: Any, shape: tuple[int, ...], *, text: bool = False) -> Any:
    """`value` as a NumPy array of `shape`, or as it is if it is one row on a device."""
    if not isinstance(value, np.ndarray):
        if (is_torch(value) or is_jax(value)) and len(shape) == 1:
            if value.shape == shape:
                return value
            if value.shape == (*shape, 1):
                return value[:, 0]
        try:
            value = to_host(value)
        except ValueError:
            raise ValueError(f"{name} is ragged, but must have shape {shape}") from None
    if value.shape != shape:
        if value.shape != (*shape, 1) and (shape != (1,) or value.size != 1):
            axes = "one value per env" if len(shape) == 1 else "[time, env]"
            raise ValueError(f"{name} has shape {value.shape}, but must be {axes}: {shape}")
        value = value.reshape(shape)
    if not text and value.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers or flags, not {value.ravel()[:1].tolist()}")
    return value


def checked_envs(envs: Any, num_envs: int) -> Array:
    ids = to_host(envs)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= num_envs)).any():
        raise ValueError(f"envs must list env numbers from 0 to {num_envs - 1}, not {ids}")
    return ids


def checked_column(
    name: str, column: Column, step: StepView, shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """A column's values, and which cells have one: 1 from a step, and `AT_RESET` from a reset."""
    label = f"column {name!r}"
    values, seen = column.read(step)
    if values is None:
        values = seen = np.zeros(shape, bool)
    values = checked(label, values, shape, text=True)
    seen = np.ones(shape, bool) if seen is None else checked(label, seen, shape) != 0
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUS":
        values = values.astype(object)
        seen = to_host(seen).astype(bool) & ~is_none(values)
        if AtReset in map(type, values.flat):
            seen = seen.astype(np.int8)
            for cell, value in np.ndenumerate(values):
                if type(value) is AtReset:
                    values[cell], seen[cell] = value.value, AT_RESET
        if not column.takes_text:
            numbers = np.where(seen, values, 0).tolist()
            values = checked(f"{label} ({column.reduce})", numbers, shape)
    return values, seen


def checked_mask(name: str, mask: Any, shape: tuple[int, int], usual: bool) -> Array | None:
    """A block's mask, or None if every cell is `usual`, so that the quicker path applies."""
    if mask is None:
        return None
    flags: Array = mask
    if type(mask) is not np.ndarray or mask.dtype is not FLAG or mask.shape != shape:
        flags = checked(name, mask, shape).astype(bool)
    return flags if int(not usual) in flags.tobytes() else None  # Quicker than any() or all().
