"""Observations of any supported space as one vector of features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.envs.batching import unsupported_observations
from rollbook.errors import InputError

MAX_FEATURES = 1 << 17


@dataclass(frozen=True)
class Part:
    """One array of an observation. `choices` holds (first value, count) of each one-hot element."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    choices: tuple[tuple[int, int], ...] = ()
    scale: float = 1.0

    @property
    def size(self) -> int:
        return sum(count for _, count in self.choices) or math.prod(self.shape)

    def of(self, obs: Any) -> Any:
        for key in self.path:
            obs = obs[key]
        return obs

    def features(self, obs: Any, xp: Any) -> Any:
        if not self.choices:
            x = xp.asarray(self.of(obs), dtype=xp.float32).reshape(-1, self.size)
            return x if self.scale == 1 else x * self.scale
        x = xp.asarray(self.of(obs)).reshape(-1, len(self.choices))
        hot = [
            x[:, i, None] == xp.arange(first, first + n)
            for i, (first, n) in enumerate(self.choices)
        ]
        return xp.concatenate(hot, axis=1).astype(xp.float32)


@dataclass(frozen=True)
class Encoder:
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, space: gymnasium.Space[Any]) -> "Encoder":
        encoder = cls(tuple(_parts(space, ())))
        if not 0 < encoder.size <= MAX_FEATURES:
            raise InputError(
                f"the observation space {space} has {encoder.size:,} features; "
                f"the limit is {MAX_FEATURES:,}"
            )
        return encoder

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def continuous(self) -> bool:
        """Whether any feature has a scale that is worth normalising."""
        return any(not part.choices and part.scale == 1 for part in self.parts)

    def __call__(self, obs: Any, xp: Any) -> Any:
        """Any number of leading axes become one: [batch, features]."""
        if len(self.parts) == 1:
            return self.parts[0].features(obs, xp)
        return xp.concatenate([part.features(obs, xp) for part in self.parts], axis=1)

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


def _parts(space: gymnasium.Space[Any], path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces):
            yield from _parts(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, each in enumerate(space.spaces):
            yield from _parts(each, (*path, index))
    elif isinstance(space, spaces.Discrete):
        yield Part(path, (), ((int(space.start), int(space.n)),))
    elif isinstance(space, spaces.MultiDiscrete):
        pairs = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        yield Part(path, space.shape, tuple(pairs))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        pixels = (
            isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
        )
        yield Part(path, tuple(map(int, space.shape)), scale=1 / 255 if pixels else 1.0)
    else:
        raise unsupported_observations(space)
