"""A Gymnasium vector env's info: a dict of batches with `_key` masks, or a list of dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollbook.envs.batching import rows_where
from rollbook.episodes.table import Array

_FINALS = "final_obs", "final_info"  # As prefixes: 0.29 says `final_observation`.


def ending(info: Any, env: int) -> dict[str, Any]:
    """The info of the step that ended this env's episode, plus a vector recorder's entry."""
    own = _of_env(info, env)
    if own.get("final_info") is None:
        return dict(own)
    records = {key: item for key, item in own.items() if isinstance(item, Mapping)}
    return {**records, **own["final_info"]}


def final_obs(info: Any, env: int) -> Any:
    own = _of_env(info, env)
    return own.get("final_obs", own.get("final_observation"))


def with_finals(info: Any, ended: Array) -> Any:
    """The envs that ended get their last step's entries, in place of those of their reset."""
    if isinstance(info, Sequence):
        return [ending(info, env) if end else info[env] for env, end in enumerate(ended)]
    finals = info.get("final_info")
    if finals is None:
        return info
    return _merged(ended, finals if isinstance(finals, Mapping) else _batched(finals), info)


def with_inner_dicts_batched(info: Mapping[str, Any]) -> dict[str, Any]:
    """0.29 leaves an inner dict as one dict per env, where later versions batch its entries."""
    inner = (key for key in info if not str(key).startswith(_FINALS) and _holds_dicts(info[key]))
    return {**info, **{key: _batched(info[key]) for key in inner}}


def _holds_dicts(values: Any) -> bool:
    of_objects = isinstance(values, np.ndarray) and values.dtype == object
    return of_objects and any(isinstance(item, Mapping) for item in values)


def _of_env(info: Any, env: int) -> Any:
    if isinstance(info, Sequence):
        return info[env]
    own = {}
    for key, values in info.items():
        mask = info.get(f"_{key}")
        if not str(key).startswith("_") and (mask is None or mask[env]):
            if isinstance(values, Mapping):
                own[key] = _of_env(values, env)
            elif np.ndim(values):
                own[key] = values[env]
    return own


def _batched(infos: Any) -> dict[str, Any]:
    """From one dict per env. As in 0.29, whatever is not a scalar stays an object."""
    dicts = [info if isinstance(info, Mapping) else {} for info in infos]
    batch: dict[str, Any] = {}
    for key in {key for info in dicts for key in info}:
        items = [info.get(key) for info in dicts]
        present = [item for item in items if item is not None]
        if any(isinstance(item, Mapping) for item in present):
            batch[key] = _batched(items)
        elif present:
            filled = [present[0] if item is None else item for item in items]
            scalars = all(map(np.isscalar, present))
            batch[key] = np.array(filled) if scalars else np.fromiter(filled, object)
        batch[f"_{key}"] = np.array([item is not None for item in items])
    return batch


def _merged(ended: Array, finals: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key in {*finals, *info}:
        if str(key).startswith(("_", *_FINALS)):
            continue
        final, other = finals.get(key), info.get(key)
        if isinstance(final, Mapping) or isinstance(other, Mapping):
            inner = (each if isinstance(each, Mapping) else {} for each in (final, other))
            merged[key] = _merged(ended, *inner)
        elif final is None or other is None or np.shape(final) != np.shape(other):
            merged[key] = other if final is None else final
        else:
            merged[key] = rows_where(ended, np.asarray(final), np.asarray(other))
        has_final = finals.get(f"_{key}", final is not None)
        merged[f"_{key}"] = np.where(ended, has_final, info.get(f"_{key}", other is not None))
    return merged
