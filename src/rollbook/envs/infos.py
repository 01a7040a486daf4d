"""Reading a vector env's step, in each of the forms that libraries give it.

An info is a dict of batches with `_key` masks, or a list with a dict for each env.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollbook.envs.batching import rows_where
from rollbook.episodes.checks import FLAG
from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.trees import tree_map

TIMEOUT = "TimeLimit.truncated"
_FINAL_OBS = "final_obs", "final_observation", "terminal_observation"
_FINALS = *_FINAL_OBS, "final_info"

Info = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class VectorStep(NamedTuple):
    obs: Any
    rewards: Any
    terminated: Any
    truncated: Any
    info: Any


def vector_step(result: Any) -> VectorStep:
    """From five values, or from four, where one `done` covers both endings."""
    if len(result) == 5:
        return VectorStep(*result)
    if len(result) != 4:
        raise InputError(f"the env's step() returned {len(result)} values; it must return 5 (or 4)")
    obs, rewards, dones, info = result
    dones = _flags(dones)
    if not any_of(dones):
        return VectorStep(obs, rewards, dones, dones, info)
    if isinstance(info, Mapping):
        timeouts = dones & _flags(info.get(TIMEOUT, info.get("time_outs", False)))
    else:
        timeouts = np.zeros(len(dones), bool)
        for env in dones.nonzero()[0].tolist():
            timeouts[env] = info[env].get(TIMEOUT, False)
    return VectorStep(obs, rewards, dones ^ timeouts, timeouts, info)


def _flags(flags: Any) -> Array:
    if type(flags) is np.ndarray and flags.dtype is FLAG and flags.ndim == 1:
        return flags
    return to_host(flags).astype(bool).ravel()


def any_of(flags: Array) -> bool:
    """`flags.any()`, in a tenth of the time for the usual few envs."""
    return 1 in flags.tobytes()


def if_any(flags: Array) -> Array | None:
    """Rows with no marks take a quicker way through a tracker."""
    return flags if any_of(flags) else None


def reset_values(result: Any) -> tuple[Any, Any]:
    """(obs, info), also from a reset that gives only the observations."""
    pair = isinstance(result, tuple) and len(result) == 2
    return result if pair and isinstance(result[1], Mapping | list) else (result, {})


def on_host(step: VectorStep) -> VectorStep:
    """With rewards and flags as flat NumPy arrays, which may still be the env's own."""
    obs, rewards, terminated, truncated, info = step
    if type(rewards) is not np.ndarray or rewards.ndim != 1:
        if (rewards := to_host(rewards)).size != len(rewards):
            raise InputError(f"each env's reward must be one number, not shape {rewards.shape[1:]}")
        rewards = rewards.ravel()
    return VectorStep(obs, rewards, _flags(terminated), _flags(truncated), info)


def copied(step: VectorStep) -> VectorStep:
    """`on_host`, in arrays that neither the env nor its wrappers can change."""
    obs, rewards, terminated, truncated, info = on_host(step)
    return VectorStep(obs, rewards.copy(), terminated.copy(), truncated.copy(), info)


def ended(step: VectorStep) -> Array:
    return _flags(step.terminated) | _flags(step.truncated)


def has_final_obs(info: Info, ended: Array) -> bool:
    if isinstance(info, Mapping):
        return any(key in info for key in _FINAL_OBS)
    return all(
        env < len(info) and _final(info[env]) is not None for env in ended.nonzero()[0].tolist()
    )


def has_final_info(info: Info) -> bool:
    return any("final_info" in each for each in ([info] if isinstance(info, Mapping) else info))


def with_final_obs(obs: Any, info: Info, ended: Array) -> Any:
    """A copy of the batch, with the last observation of each episode in place of its reset's."""
    finals = _final(info) if isinstance(info, Mapping) else list(map(_final, info))
    obs = tree_map(to_host, obs)
    if not isinstance(finals, list) and getattr(finals, "dtype", None) != np.dtype(object):
        return rows_where(ended, tree_map(to_host, finals), obs)

    def replaced(batch: Array, *rows: Any) -> Array:
        batch = batch.copy()
        batch[ended] = [to_host(row) for row in rows]
        return batch

    return tree_map(replaced, obs, *(finals[env] for env in ended.nonzero()[0]))


def _final(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in _FINAL_OBS if info.get(key) is not None), None)


def with_final_infos(info: Any, ended: Array) -> Any:
    """The envs that ended get their last step's entries, in place of those of their reset."""
    if isinstance(info, Sequence):
        return [each.get("final_info") or each for each in info]
    finals = info.get("final_info")
    if finals is None:
        return info
    return _merged(ended, finals if isinstance(finals, Mapping) else batched(finals), info)


def recorded_return(info: Info, env: int) -> float | None:
    """The total in the entry that a recorder makes at an episode's end, if there is one."""
    own = info[env] if isinstance(info, Sequence) and env < len(info) else of_env(info, env)
    record = (own.get("final_info") or own).get("episode")
    return float(np.sum(record["r"])) if isinstance(record, Mapping) and "r" in record else None


def with_inner_dicts_batched(info: Mapping[str, Any]) -> dict[str, Any]:
    """0.29 leaves an inner dict as one dict per env, where later versions batch its entries."""
    inner = (key for key in info if key not in _FINALS and _holds_dicts(info[key]))
    return {**info, **{key: batched(info[key]) for key in inner}}


def _holds_dicts(values: Any) -> bool:
    of_objects = isinstance(values, np.ndarray) and values.dtype == object
    return of_objects and any(isinstance(item, Mapping) for item in values)


def of_env(info: Any, env: int) -> dict[str, Any]:
    """One env's entries, from a dict of batches."""
    own = {}
    for key, values in info.items() if isinstance(info, Mapping) else ():
        mask = info.get(f"_{key}")
        if not str(key).startswith("_") and (mask is None or mask[env]):
            if isinstance(values, Mapping):
                own[key] = of_env(values, env)
            elif getattr(values, "ndim", 0) and env < len(values):
                own[key] = values[env]
    return own


def batched(infos: Any) -> dict[str, Any]:
    """From one dict per env. As in 0.29, whatever is not a scalar stays an object."""
    dicts = [info if isinstance(info, Mapping) else {} for info in infos]
    batch: dict[str, Any] = {}
    for key in {key for info in dicts for key in info}:
        items = [info.get(key) for info in dicts]
        present = [item for item in items if item is not None]
        if any(isinstance(item, Mapping) for item in present):
            batch[key] = batched(items)
        elif present:
            filled = [present[0] if item is None else item for item in items]
            scalars = all(map(np.isscalar, present))
            batch[key] = np.array(filled) if scalars else np.fromiter(filled, object)
        batch[f"_{key}"] = np.array([item is not None for item in items])
    return batch


def _merged(ended: Array, finals: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key in {*finals, *info}:
        if key in _FINALS or str(key).startswith("_"):
            continue
        final, other = finals.get(key), info.get(key)
        if isinstance(final, Mapping) or isinstance(other, Mapping):
            inner = (each if isinstance(each, Mapping) else {} for each in (final, other))
            merged[key] = _merged(ended, *inner)
        elif final is None or other is None or np.shape(final) != np.shape(other):
            merged[key] = other if final is None else final
        else:
            merged[key] = rows_where(ended, to_host(final), to_host(other))
        has_final = finals.get(f"_{key}", final is not None)
        merged[f"_{key}"] = np.where(
            ended, to_host(has_final), to_host(info.get(f"_{key}", other is not None))
        )
    return merged
