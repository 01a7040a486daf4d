"""Observations of any supported space, as a vector of features and any number of images."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, Literal, NamedTuple, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.envs.batching import unsupported_observations
from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.networks.observations import (
    Centred,
    CentredBox,
    FullyObserved,
    KeyPath,
    Observations,
    Origin,
    Space,
    actor_space,
    part_at,
    with_origins,
)

MAX_FEATURES = 1 << 17
MAX_IMAGE_VALUES = 1 << 22
MIN_IMAGE_SIDE = 5
MIN_GREY_SIDE = 16  # A smaller matrix of bytes is more likely a stack of vectors.


class Features(NamedTuple):
    vector: Any  # [batch, features] in float32, or None.
    images: tuple[Any, ...]  # Each [batch, channels, height, width], in the env's own type.


@dataclass(frozen=True)
class Part:
    """One array of an observation. `choices` holds (first value, count) of each one-hot element."""

    path: KeyPath
    shape: tuple[int, ...]
    choices: tuple[tuple[int, int], ...] = ()
    scale: float = 1.0
    channels: Literal["first", "last"] | None = None  # Only an image has any.
    in_bytes: bool = False  # Whether the env gives uint8.
    origin: Origin = ()  # Subtracted in the env's own precision.

    @cached_property
    def size(self) -> int:
        return sum(count for _, count in self.choices) or math.prod(self.shape)

    @cached_property
    def planes(self) -> tuple[int, int, int]:
        """An image's (channels, height, width). Stacked frames count as more channels."""
        height, width = self.shape[-3:-1] if self.channels == "last" else self.shape[-2:]
        return self.size // (height * width), height, width

    def of(self, obs: Any) -> Any:
        return part_at(obs, self.path)

    @cached_property
    def origin_array(self) -> Array:
        return np.resize(self.origin, self.shape)

    def centred(self, values: Array | Centred, xp: ModuleType) -> Array:
        """The values less their origin, in float32."""
        if isinstance(values, Centred):
            return values.values
        x, origin = xp.asarray(values), self.origin_array
        x = x.astype(int if x.dtype.kind in "iu" and origin.dtype.kind == "i" else float)
        return cast(Array, (x - origin.astype(x.dtype)).astype(xp.float32))

    def rows(self, obs: Any, xp: Any) -> Any:
        """This part of the observations, with any number of leading axes made one."""
        x = self.centred(self.of(obs), xp) if self.origin else xp.asarray(self.of(obs))
        if self.channels is None:
            return x.reshape(-1, len(self.choices) or self.size)
        return (xp.moveaxis(x, -1, -3) if self.channels == "last" else x).reshape(-1, *self.planes)

    def features(self, rows: Any, xp: Any) -> Any:
        if not self.choices:
            x = xp.asarray(rows, dtype=xp.float32)
            return x if self.scale == 1 else x * self.scale
        hot = [
            rows[:, i, None] == xp.arange(first, first + n)
            for i, (first, n) in enumerate(self.choices)
        ]
        return xp.concatenate(hot, axis=1).astype(xp.float32)


@dataclass(frozen=True)
class Encoder:
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, space: gymnasium.Space[Any], images: bool | None = None) -> "Encoder":
        """`images` says whether arrays shaped like images are such. By default, if bounded."""
        encoder = cls(tuple(parts_of(actor_space(space), images)))
        if encoder.size > MAX_FEATURES or not any(part.size for part in encoder.parts):
            raise InputError(
                f"the observation space {space} has {encoder.size:,} features; "
                f"the limit is {MAX_FEATURES:,}"
            )
        if (values := sum(part.size for part in encoder.images)) > MAX_IMAGE_VALUES:
            raise InputError(
                f"the images of {space} have {values:,} values; the limit is {MAX_IMAGE_VALUES:,}"
            )
        return encoder

    @cached_property
    def images(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.channels)

    @property
    def size(self) -> int:
        """Of the vector."""
        return sum(part.size for part in self.parts if not part.channels)

    @property
    def continuous(self) -> bool:
        """Whether any feature has a scale that is worth normalising."""
        return any(not (part.choices or part.channels) and part.scale == 1 for part in self.parts)

    @cached_property
    def _plain_size(self) -> int:
        """The size of an observation that is already its own features, or else 0."""
        first = self.parts[0]
        special = first.path or first.choices or first.channels or first.origin
        return 0 if special or first.scale != 1 else first.size

    @cached_property
    def centred_parts(self) -> dict[KeyPath, Part]:
        return {part.path: part for part in self.parts if part.origin}

    def centred(self, obs: Observations) -> Observations:
        """Observations for a compiled program, which would round them before centring them."""

        def visit(node: object, path: KeyPath) -> object:
            if isinstance(node, Mapping):
                return {key: visit(item, (*path, key)) for key, item in node.items()}
            if isinstance(node, tuple):
                return tuple(visit(item, (*path, key)) for key, item in enumerate(node))
            if isinstance(node, np.ndarray) and (part := self.centred_parts.get(path)):
                return Centred(part.centred(node, np))
            return node

        return cast(Observations, visit(obs, ())) if self.centred_parts else obs

    def __call__(self, obs: Any, xp: Any) -> Features:
        if size := self._plain_size:  # The usual case, and the one to keep quick.
            return Features(xp.asarray(obs, xp.float32).reshape(-1, size), ())
        return self.join(self.split(obs, xp), xp)

    def split(self, obs: Any, xp: Any) -> tuple[Any, ...]:
        """Each part's rows, as compact as the env gave them."""
        return tuple(part.rows(obs, xp) for part in self.parts)

    def join(self, split: tuple[Any, ...], xp: Any) -> Features:
        pairs = list(zip(self.parts, split, strict=True))
        vectors = [part.features(rows, xp) for part, rows in pairs if not part.channels]
        images = tuple(rows for part, rows in pairs if part.channels)
        return Features(xp.concatenate(vectors, axis=1) if vectors else None, images)

    def batch_shape(self, obs: Any) -> tuple[int, ...]:
        """() for one observation, and (n,) for a batch."""
        found = set()
        for part in self.parts:
            try:
                shape = tuple(np.shape(part.of(obs)))
            except (KeyError, IndexError, TypeError):
                raise InputError(f"the observation has no part {list(part.path)}") from None
            leading = len(shape) - len(part.shape)
            if leading not in (0, 1) or shape[leading:] != part.shape:
                raise InputError(
                    f"the observation{list(part.path) or ''} has shape {shape}, but the policy "
                    f"takes {part.shape}, or a batch of those"
                )
            found.add(shape[:leading])
        if len(found) > 1:
            raise InputError(f"the observation's parts have different batch sizes: {sorted(found)}")
        return found.pop()

    def fits(self, space: Space) -> bool:
        return self._reads_all_of(actor_space(space)) or self._reads_all_of(space)

    def view_of(self, space: Space) -> Space:
        """An env's space, marked so that `Encoder.of` reads it as this encoder does."""
        space = with_origins(space, {path: p.origin for path, p in self.centred_parts.items()})
        if isinstance(space, spaces.Dict) and not self._reads_all_of(actor_space(space)):
            return FullyObserved(space.spaces)
        return space

    def _reads_all_of(self, space: Space) -> bool:
        theirs = list(parts_of(space, bool(self.images)))
        return len(theirs) == len(self.parts) and all(
            (a.path, a.shape, a.choices) == (b.path, b.shape, b.choices)
            and (a.scale == b.scale or a.channels != b.channels)
            for a, b in zip(self.parts, theirs, strict=True)
        )


def pixels(image: Any, scale: float, xp: Any) -> Any:
    """An image of `Features` as networks take it: float32 [batch, height, width, channels]."""
    return image.transpose(0, 2, 3, 1).astype(xp.float32) * scale


def parts_of(
    space: gymnasium.Space[Any], images: bool | None, path: KeyPath = ()
) -> Iterator[Part]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from parts_of(space[key], images, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, each in enumerate(space.spaces):
            yield from parts_of(each, images, (*path, index))
    elif isinstance(space, spaces.Discrete):
        yield Part(path, (), ((int(space.start), int(space.n)),))
    elif isinstance(space, spaces.MultiDiscrete):
        pairs = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        yield Part(path, space.shape, tuple(pairs))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield _array_part(space, images, path)
    else:
        raise unsupported_observations(space)


def _array_part(space: Any, images: bool | None, path: KeyPath) -> Part:
    shape, bound = tuple(map(int, space.shape)), 1.0
    if isinstance(space, spaces.Box):
        bound = max(-float(space.low.min(initial=0)), float(space.high.max(initial=0)))
    in_bytes, bounded = space.dtype == np.uint8 and bound == 255, 0 < bound < 1e6
    part = Part(path, shape, scale=1 / 255 if in_bytes else 1.0, in_bytes=space.dtype == np.uint8)
    part = replace(part, origin=space.origin) if isinstance(space, CentredBox) else part
    grey = len(shape) == 2 and (images or (in_bytes and min(shape) >= MIN_GREY_SIDE))
    if not (bounded if images is None else images) or not (grey or len(shape) in (3, 4)):
        return part
    last = not grey and shape[-1] <= shape[-3]
    image = replace(part, scale=1 / bound if bounded else 1.0, channels="last" if last else "first")
    image = replace(image, origin=())
    return image if min(image.planes[1:]) >= MIN_IMAGE_SIDE else part
