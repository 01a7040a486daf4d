"""Action distributions. Noise comes in from outside, and zero noise gives the likeliest action."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollbook.episodes.table import Array
from rollbook.errors import InputError
from rollbook.networks.layout import Params, Shapes

MASKED_LOGIT = -1e9


@dataclass(frozen=True)
class Categorical:
    """For Discrete actions. Sampled by the Gumbel-max trick."""

    size: int
    start: int = 0

    @property
    def shapes(self) -> Shapes:
        return {}

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        waits = rng.standard_exponential((*batch, self.size), np.float32)
        return np.asarray(-np.log(np.maximum(waits, np.float32(1e-30))))

    def sample(self, params: Params, outputs: Any, mask: Any, noise: Any, xp: Any) -> Any:
        return (_masked(outputs, mask, xp) + noise).argmax(axis=-1)

    def log_prob_and_entropy(
        self, params: Params, outputs: Any, mask: Any, actions: Any, xp: Any
    ) -> tuple[Any, Any]:
        logits = _masked(outputs, mask, xp).T
        logits = logits - logits.max(axis=0)
        log_probs = logits - xp.log(xp.exp(logits).sum(axis=0))
        chosen = xp.where(xp.arange(self.size)[:, None] == actions, log_probs, 0).sum(axis=0)
        return chosen, -(xp.exp(log_probs) * log_probs).sum(axis=0)

    def to_env(self, actions: Any, xp: Any) -> Any:
        return actions + self.start


@dataclass(frozen=True)
class Gaussian:
    """For Box actions: a diagonal normal whose [-1, 1] spans the bounds, where they are finite."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def shapes(self) -> Shapes:
        return {"log_std": (self.size,)}

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...]) -> Array:
        return rng.standard_normal((*batch, self.size), np.float32)

    def sample(self, params: Params, outputs: Any, mask: Any, noise: Any, xp: Any) -> Any:
        actions = outputs + xp.exp(params["log_std"]) * noise
        return actions.reshape(-1, *self.shape)

    def log_prob_and_entropy(
        self, params: Params, outputs: Any, mask: Any, actions: Any, xp: Any
    ) -> tuple[Any, Any]:
        log_std = params["log_std"]
        z = (actions.reshape(outputs.shape) - outputs).T * xp.exp(-log_std)[:, None]
        log_scale = log_std.sum() + self.size * math.log(2 * math.pi) / 2
        entropy = xp.full(len(outputs), log_scale + self.size / 2)
        return -(z * z).sum(axis=0) / 2 - log_scale, entropy

    def to_env(self, actions: Any, xp: Any) -> Any:
        middle, half, low, high = self._bounds
        actions = xp.minimum(xp.maximum(middle + half * actions, low), high)
        return actions.astype(self.dtype, copy=False) if xp is np else actions

    @cached_property
    def _bounds(self) -> tuple[Array, ...]:
        low, high = (
            np.array(bound, np.float32).reshape(self.shape) for bound in (self.low, self.high)
        )
        # Some envs write "unbounded" as the largest float.
        bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30)
        start, stop = np.where(bounded, low, np.float32(-1)), np.where(bounded, high, np.float32(1))
        return (start + stop) / 2, (stop - start) / 2, low, high


Head = Categorical | Gaussian


def head_for(space: gymnasium.Space[Any]) -> Head:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), int(space.start))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
        return Gaussian(tuple(map(int, space.shape)), low, high, str(space.dtype))
    raise InputError(f"the action space {space} is not supported; use Discrete or a float Box")


def _masked(logits: Any, mask: Any, xp: Any) -> Any:
    return logits if mask is None else xp.where(mask, logits, MASKED_LOGIT)
