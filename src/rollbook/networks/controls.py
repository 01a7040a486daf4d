"""Heads for Box actions. Noise comes in from outside, and zero noise gives the best action."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollbook.episodes.table import Array
from rollbook.networks.layout import Params, Shapes

LOG_STD_RANGE = -5.0, 2.0
LOG_ROOT_TAU = math.log(2 * math.pi) / 2


class Scaling(NamedTuple):
    """An env's action is `middle + half * action`, clipped to `low` and `high`."""

    middle: Array
    half: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class Controls:
    """Learners see actions whose [-1, 1] spans the bounds, where those are finite."""

    shape: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def outputs(self) -> int:
        return self.size

    @property
    def shapes(self) -> Shapes:
        return {}

    @property
    def bounded(self) -> Array:
        # Some envs write "unbounded" as the largest float.
        return np.asarray(np.abs([self.low, self.high]).max(axis=0) < 1e30).reshape(self.shape)

    def to_env(self, actions: Any, xp: Any) -> Any:
        middle, half, low, high = self.scaling if xp is np else self._float32_scaling
        actions = xp.minimum(xp.maximum(middle + half * actions, low), high)
        return actions.astype(self.dtype, copy=False) if xp is np else actions

    @cached_property
    def scaling(self) -> Scaling:
        """In float64 for a float64 space, whose bounds may have no float32 between them."""
        return self._scaling_in(np.float64) if self.dtype == "float64" else self._float32_scaling

    @cached_property
    def _float32_scaling(self) -> Scaling:
        return self._scaling_in(np.float32)

    def _scaling_in(self, dtype: type[np.floating]) -> Scaling:
        exact = np.array([self.low, self.high]).reshape(2, *self.shape)
        with np.errstate(over="ignore"):
            low, high = exact.astype(dtype)
            # Rounded inwards, so that the space contains every action.
            low = np.where(low < exact[0], np.nextafter(low, dtype(np.inf)), low)
            high = np.where(high > exact[1], np.nextafter(high, dtype(-np.inf)), high)
        start, stop = np.where(self.bounded, low, dtype(-1)), np.where(self.bounded, high, dtype(1))
        return Scaling((start + stop) / 2, (stop - start) / 2, low, high)


@dataclass(frozen=True)
class Gaussian(Controls):
    """A diagonal normal, whose deviations do not depend on the observation."""

    @property
    def noise_size(self) -> int:
        return self.size

    @property
    def shapes(self) -> Shapes:
        return {"log_std": (self.size,)}

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...], explore: float = 0) -> Array:
        return rng.standard_normal((*batch, self.size), np.float32)

    def sample(self, params: Params, outputs: Any, mask: Any, noise: Any, xp: Any) -> Any:
        actions = outputs + xp.exp(params["log_std"]) * noise
        return actions.reshape(-1, *self.shape)

    def log_prob_and_entropy(
        self, params: Params, outputs: Any, mask: Any, actions: Any, xp: Any
    ) -> tuple[Any, Any]:
        log_std = params["log_std"]
        z = (actions.reshape(outputs.shape) - outputs).T * xp.exp(-log_std)[:, None]
        log_scale = log_std.sum() + self.size * LOG_ROOT_TAU
        entropy = xp.full(len(outputs), log_scale + self.size / 2)
        return -(z * z).sum(axis=0) / 2 - log_scale, entropy

    def kl(self, old: tuple[Params, Any], new: tuple[Params, Any], mask: Any, xp: Any) -> Any:
        """KL(old || new), each given as (params, outputs)."""
        log_ratio = old[0]["log_std"] - new[0]["log_std"]
        z = (old[1] - new[1]) * xp.exp(-new[0]["log_std"])
        return ((z * z + xp.expm1(2 * log_ratio)) / 2 - log_ratio).sum(axis=1)


@dataclass(frozen=True)
class Bounded(Controls):
    """Noise is a normal draw, then a uniform one that replaces the action wherever it is not 0."""

    @property
    def noise_size(self) -> int:
        return 2 * self.size

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...], explore: float = 0) -> Array:
        shape = (*batch, self.size)
        uniform = rng.uniform(-1, 1, shape) * (rng.random((*batch, 1)) < explore)
        return np.concatenate([rng.standard_normal(shape), uniform], axis=-1, dtype=np.float32)

    def sample(self, params: Params, outputs: Any, mask: Any, noise: Any, xp: Any) -> Any:
        normal, uniform = noise[:, : self.size], noise[:, self.size :]
        actions = xp.where(uniform == 0, self.perturbed(outputs, normal, xp), uniform)
        return actions.reshape(-1, *self.shape)

    def perturbed(self, outputs: Any, normal: Any, xp: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Deterministic(Bounded):
    """The tanh of the outputs, with normal noise for exploring."""

    deviation: float = 0.1

    def perturbed(self, outputs: Any, normal: Any, xp: Any) -> Any:
        return xp.minimum(xp.maximum(xp.tanh(outputs) + self.deviation * normal, -1), 1)


@dataclass(frozen=True)
class Squashed(Bounded):
    """The tanh of a normal draw, whose means and log deviations are the outputs."""

    @property
    def outputs(self) -> int:
        return 2 * self.size

    def perturbed(self, outputs: Any, normal: Any, xp: Any) -> Any:
        return xp.tanh(self._draw(outputs, normal, xp)[0])

    def with_log_prob(self, outputs: Any, normal: Any, xp: Any) -> tuple[Any, Any]:
        """(actions, their log densities), by Haarnoja et al. 2018, appendix C."""
        u, log_std = self._draw(outputs, normal, xp)
        log_slope = 2 * (math.log(2) - xp.logaddexp(u, -u))  # log(1 - tanh(u)^2), for any u.
        return xp.tanh(u), -(normal**2 / 2 + log_std + LOG_ROOT_TAU + log_slope).sum(axis=1)

    def _draw(self, outputs: Any, normal: Any, xp: Any) -> tuple[Any, Any]:
        low, high = LOG_STD_RANGE
        log_std = low + (high - low) / 2 * (xp.tanh(outputs[:, self.size :]) + 1)
        return outputs[:, : self.size] + xp.exp(log_std) * normal, log_std
