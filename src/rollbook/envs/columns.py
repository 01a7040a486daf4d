"""Reading users' columns from an env's steps and resets."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from rollbook.envs.infos import batched, of_env
from rollbook.episodes.columns import AtReset, Column, StepView
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array, is_none
from rollbook.errors import InputError
from rollbook.trees import tree_map

# How a function of the step expects to get it: one env's, or a batch with either kind of info.
Form = Literal["single", "dict", "list"]


def value_at_reset(column: Column, info: object) -> AtReset | None:
    """For a single env."""
    value = _read_info(column, info)[0]
    return None if value is None or np.size(value) != 1 else AtReset(np.asarray(value).item())


def read_single(
    columns: Mapping[str, Column], view: StepView, reset_info: object
) -> dict[str, Any]:
    """A single env's values by name. On an episode's first step, pass the info of its reset."""
    values = {name: column.read(view)[0] for name, column in columns.items()}
    for name, column in columns.items() if reset_info else ():
        if values[name] is None:
            values[name] = value_at_reset(column, reset_info)
    return values


def _read_info(column: Column, info: object) -> tuple[Any, Any]:
    if not isinstance(column.source, str):
        return None, None
    return column.read(StepView(None, None, None, None, None, info))


class VectorColumns:
    """A vector env's values. Those of a reset's info wait for the episode's first step."""

    def __init__(self, columns: Mapping[str, Column], num_envs: int):
        self._columns, self._num_envs = columns, num_envs
        self._waiting: dict[str, Array] = {}

    def note_reset(self, info: object, rows: Array | None, envs: Array | None = None) -> None:
        """`rows` marks the rows of `info` that are a reset's. `envs` names each row's env."""
        ids = np.arange(self._num_envs) if envs is None else envs
        rows = np.ones(len(ids), bool) if rows is None else rows
        for name, column in self._columns.items():
            values, seen = _read_info(column, info)
            if name in self._waiting:
                self._waiting[name][ids[rows]] = None
            if values is None or tuple(np.shape(values)) != ids.shape:
                continue
            values = with_gaps(values, seen)
            for row in np.flatnonzero(rows & ~is_none(values)):
                waiting = self._waiting.setdefault(name, np.full(self._num_envs, None))
                waiting[ids[row]] = AtReset(values[row : row + 1].item())

    def read(self, view: StepView, idle: Any, envs: Array | None) -> dict[str, tuple[Any, Any]]:
        """Each column's values, and a mask if only some envs have one."""
        found = {name: column.read(view) for name, column in self._columns.items()}
        for name, waiting in list(self._waiting.items()):
            ids = np.arange(self._num_envs) if envs is None else envs
            due = ~is_none(waiting[ids]) & (True if idle is None else ~idle)
            values, seen = found[name]
            if (
                values is None
                or seen is not None
                or getattr(values, "dtype", None) == np.dtype("O")
            ):
                values = np.full(len(ids), None) if values is None else with_gaps(values, seen)
                found[name] = np.where(due & is_none(values), waiting[ids], values), None
            waiting[ids[due]] = None
            if is_none(waiting).all():
                del self._waiting[name]
        return found


def with_gaps(values: Any, seen: Any) -> Array:
    """A copy on the host, with None where an env has no value."""
    values = to_host(values).copy()
    whole = seen is None or to_host(seen).all()
    return values if whole else np.where(to_host(seen), values, np.array(None))


def one_per_env(name: str, values: Any, seen: Any, count: int) -> Array:
    if values is None:
        return np.full(count, None)
    if (shape := tuple(np.shape(values))) not in ((count,), (count, 1)):
        raise InputError(f"column {name!r} must be one value per env, not shape {shape}")
    return with_gaps(to_host(values).ravel(), seen)


class Inherited(Column):
    """A tracked env's column, in an evaluation whose env may have nothing of the kind."""


def for_any_form(
    columns: Mapping[str, Column], form: Form, kind: type[Column]
) -> dict[str, Column]:
    """A tracked env's columns, for an evaluation whose steps may come in another form."""
    call = _call_if_it_fits if kind is Inherited else _call_in_form
    return {
        name: kind(
            each.source if isinstance(each.source, str) else partial(call, each, form), each.reduce
        )
        for name, each in columns.items()
    }


def asked_for(columns: Mapping[str, Column]) -> dict[str, Column]:
    return {name: each for name, each in columns.items() if not isinstance(each, Inherited)}


def _call_if_it_fits(column: Column, form: Form, step: StepView) -> Any:
    try:
        return _call_in_form(column, form, step)
    except (LookupError, AttributeError, TypeError, ValueError):
        return None


def _call_in_form(column: Column, form: Form, step: StepView) -> Any:
    if np.ndim(step.terminated) == 0:
        if form == "single":
            return column.read(step)[0]
        batch = tree_map(lambda leaf: np.asarray(leaf)[None], step._replace(info=None))
        info = [step.info] if form == "list" else _stacked(batched([step.info]))
        values = column.read(batch._replace(info=info))[0]
        return None if values is None else to_host(values).item()
    count, listed = len(step.terminated), isinstance(step.info, Sequence)
    if form != "single" and listed == (form == "list"):
        return column.read(step)[0]
    infos = step.info if listed else [of_env(step.info, env) for env in range(count)]
    if form != "single":
        return column.read(step._replace(info=infos if form == "list" else batched(infos)))[0]
    rows = (tree_map(itemgetter(env), step._replace(info=None)) for env in range(count))
    views = (row._replace(info=info) for row, info in zip(rows, infos, strict=True))
    return np.array([column.read(view)[0] for view in views])


def _stacked(info: Any) -> Any:
    """With arrays as Gymnasium 1.x batches them."""

    def stack(values: Array) -> Array:
        return np.stack(list(values)) if isinstance(values[0], np.ndarray) else values

    return tree_map(stack, info)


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
