"""Which parts of an observation an actor reads, and how large values keep their precision."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.episodes.devices import to_host
from rollbook.episodes.table import Array

Space: TypeAlias = gymnasium.Space[object]
KeyPath = tuple[str | int, ...]
Origin = tuple[float, ...]  # One value for each element, or one for all. Integers stay exact.
Observations: TypeAlias = "Array | dict[str, Observations] | tuple[Observations, ...]"

# The actor's key, and the key that only a critic may read: MuJoCo Playground's, then mjlab's.
PRIVILEGED = {"state": "privileged_state", "actor": "critic"}
# Below this, float32 rounds more finely than the least deviation that the normaliser divides by.
LARGE = 1024


class FullyObserved(spaces.Dict):
    """A space of which a stored actor reads every part, so that its training can go on."""


class CentredBox(spaces.Box):
    """A Box whose `origin` is subtracted from observations before they are rounded to float32."""

    def __init__(self, box: spaces.Box, origin: Origin):
        vars(self).update(vars(box), origin=origin)

    origin: Origin


class Centred(NamedTuple):
    """Float32 values from which their origin has been subtracted already."""

    values: Array


def actor_space(space: Space) -> Space:
    """The space without its privileged parts, which exist only in simulation."""
    if not isinstance(space, spaces.Dict) or isinstance(space, FullyObserved):
        return space
    keys = set(space.spaces)
    if "policy" in keys:  # In Isaac Lab, every other group is for a critic or a teacher.
        keys &= {"policy", "action_mask"}
    keys -= {privileged for own, privileged in PRIVILEGED.items() if own in keys}
    return spaces.Dict({key: part for key, part in space.spaces.items() if key in keys})


def part_at(obs: object, path: KeyPath) -> object:
    for key in path:
        obs = obs[key]  # type: ignore[index]
    return obs


def first_origins(space: Space, first_obs: Observations, centre: bool) -> dict[KeyPath, Origin]:
    """The origins of the actor's parts that float32 cannot hold, from a batch of observations.

    Float32 rounds a Unix time to 128 seconds, but it holds the time since the first observation.
    With `centre` off, the only origins are zeros.
    """
    origins: dict[KeyPath, Origin] = {}

    def note(path: KeyPath, box: spaces.Box) -> Space:
        if np.can_cast(box.dtype, np.float32):
            return box
        whole = np.issubdtype(box.dtype, np.integer)
        first = to_host(part_at(first_obs, path))[0].ravel().astype(np.int64 if whole else float)
        large = np.isfinite(first) & (np.abs(first) >= LARGE)
        if centre and large.any():
            origins[path] = tuple(np.where(large, first, 0).tolist())
        elif whole and max(-int(box.low.min(initial=0)), int(box.high.max(initial=0))) >= 2**31:
            origins[path] = (0,)  # It is made float32 on the host, as JAX would wrap it to int32.
        return box

    _map_boxes(note, actor_space(space))
    return origins


def with_origins(space: Space, origins: dict[KeyPath, Origin]) -> Space:
    return _map_boxes(
        lambda path, box: CentredBox(box, origins[path]) if path in origins else box, space
    )


def _map_boxes(
    function: Callable[[KeyPath, spaces.Box], Space], space: Space, path: KeyPath = ()
) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({k: _map_boxes(function, v, (*path, k)) for k, v in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_map_boxes(function, v, (*path, k)) for k, v in enumerate(space)])
    return function(path, space) if isinstance(space, spaces.Box) else space
