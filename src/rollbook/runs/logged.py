"""What users log, as the tags, floats and steps that a run stores."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollbook.episodes.columns import encodable
from rollbook.errors import InputError


def checked_scalars(
    scalars: Mapping[str, Any], step: Any
) -> tuple[list[str], list[float], int | None]:
    tags, values = [], []
    for tag, value in scalars.items():
        if value is not None:
            tags.append(tag if type(tag) is str and tag.isascii() else encodable(tag))
            values.append(value if type(value) is float else number(tag, value))
    return tags, values, None if step is None else _whole_step(step)


def _whole_step(step: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if 0 <= (whole := int(step)) < 2**63 and whole == step:
            return whole
    raise InputError(f"step must be a whole number from 0, not {step!r}")


def number(tag: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise InputError(f"log() takes one number per tag, but {tag!r} has {found}")
