"""Heads for discrete actions. Noise comes in from outside, and zero noise gives the best action."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rollbook.episodes.table import Array
from rollbook.networks.layout import Params, Shapes

MASKED_LOGIT = -1e9
OVERWHELMING = np.float32(1e30)  # Noise at this scale decides alone.


def masked(values: Any, mask: Any, xp: Any, lowest: float = MASKED_LOGIT) -> Any:
    return values if mask is None else xp.where(mask, values, lowest)


def log_softmax(logits: Any, xp: Any, axis: int = 0) -> Any:
    logits = logits - logits.max(axis=axis, keepdims=True)
    return logits - xp.log(xp.exp(logits).sum(axis=axis, keepdims=True))


def chosen(values: Any, actions: Any, xp: Any) -> Any:
    """Each sample's own action's entry of [..., action, batch] values."""
    return xp.where(xp.arange(values.shape[-2])[:, None] == actions, values, 0).sum(axis=-2)


@dataclass(frozen=True)
class Categorical:
    """For Discrete actions. Sampled by the Gumbel-max trick."""

    size: int
    start: int = 0

    @property
    def outputs(self) -> int:
        return self.size

    @property
    def noise_size(self) -> int:
        return self.size

    @property
    def shapes(self) -> Shapes:
        return {}

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...], explore: float = 0) -> Array:
        """A share `explore` of the actions will be uniformly random."""
        noise = _gumbel(rng, (*batch, self.size))
        if explore:
            noise[rng.random(batch) < explore] *= OVERWHELMING
        return noise

    def preferences(self, outputs: Any, xp: Any) -> Any:
        """[batch, action], where higher is better."""
        return outputs

    def sample(self, params: Params, outputs: Any, mask: Any, noise: Any, xp: Any) -> Any:
        return masked(self.preferences(outputs, xp) + noise, mask, xp, -np.inf).argmax(axis=-1)

    def log_probs(self, outputs: Any, mask: Any, xp: Any) -> Any:
        """[action, batch]"""
        return log_softmax(masked(outputs, mask, xp).T, xp)

    def log_prob_and_entropy(
        self, params: Params, outputs: Any, mask: Any, actions: Any, xp: Any
    ) -> tuple[Any, Any]:
        log_probs = self.log_probs(outputs, mask, xp)
        return chosen(log_probs, actions, xp), -(xp.exp(log_probs) * log_probs).sum(axis=0)

    def kl(self, old: tuple[Params, Any], new: tuple[Params, Any], mask: Any, xp: Any) -> Any:
        """KL(old || new), each given as (params, outputs)."""
        before, after = (self.log_probs(outputs, mask, xp) for _, outputs in (old, new))
        return (xp.exp(before) * (before - after)).sum(axis=0)

    def to_env(self, actions: Any, xp: Any) -> Any:
        return actions + self.start  # A new array, which the env may change.


@dataclass(frozen=True)
class Greedy(Categorical):
    """The action of highest value, or any legal one. A policy that samples explores `epsilon`."""

    epsilon: float = 0.0

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...], explore: float = 0) -> Array:
        wild = rng.random((*batch, 1)) < explore
        return np.asarray(_gumbel(rng, (*batch, self.size)) * (wild * OVERWHELMING))


@dataclass(frozen=True)
class Distributional(Greedy):
    """Greedy on the mean of each action's distribution over evenly spaced returns."""

    atoms: int = 51
    v_min: float = -10.0
    v_max: float = 10.0

    @property
    def outputs(self) -> int:
        return self.size * self.atoms

    @cached_property
    def support(self) -> Array:
        return np.linspace(self.v_min, self.v_max, self.atoms, dtype=np.float32)

    def logits(self, outputs: Any) -> Any:
        """[atom, action, batch]"""
        return outputs.T.reshape(self.atoms, self.size, -1)

    def preferences(self, outputs: Any, xp: Any) -> Any:
        logits = self.logits(outputs)
        weights = xp.exp(logits - logits.max(axis=0)).reshape(self.atoms, -1)
        totals, masses = xp.dot(self._support_and_ones, weights)
        return (totals / masses).reshape(self.size, -1).T

    @cached_property
    def _support_and_ones(self) -> Array:
        return np.stack([self.support, np.ones_like(self.support)])


@dataclass(frozen=True)
class MultiCategorical:
    """For MultiDiscrete and MultiBinary actions: independent choices, with masks end to end."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return sum(self.sizes)

    outputs = noise_size = size

    @property
    def shapes(self) -> Shapes:
        return {}

    def noise(self, rng: np.random.Generator, batch: tuple[int, ...], explore: float = 0) -> Array:
        return Categorical(self.size).noise(rng, batch, explore)

    def sample(self, params: Params, outputs: Any, mask: Any, noise: Any, xp: Any) -> Any:
        legal, noisy = self._legal(outputs, mask, xp), self._rows(outputs + noise)
        return self._widest.sample({}, noisy, legal, 0, xp).reshape(-1, *self.shape)

    def log_prob_and_entropy(
        self, params: Params, outputs: Any, mask: Any, actions: Any, xp: Any
    ) -> tuple[Any, Any]:
        log_probs, entropy = self._widest.log_prob_and_entropy(
            {}, self._rows(outputs), self._legal(outputs, mask, xp), actions.reshape(-1), xp
        )
        return self._totals(log_probs), self._totals(entropy)

    def kl(self, old: tuple[Params, Any], new: tuple[Params, Any], mask: Any, xp: Any) -> Any:
        before, after = ((params, self._rows(outputs)) for params, outputs in (old, new))
        return self._totals(self._widest.kl(before, after, self._legal(old[1], mask, xp), xp))

    def to_env(self, actions: Any, xp: Any) -> Any:
        actions = actions + np.reshape(self.starts, self.shape)
        return actions.astype(self.dtype) if xp is np else actions

    @cached_property
    def _widest(self) -> Categorical:
        return Categorical(max(self.sizes))

    @cached_property
    def _padding(self) -> tuple[Array, Array]:
        """With every choice as wide as the widest: which cells are real, and their columns."""
        real = np.arange(self._widest.size) < np.array(self.sizes)[:, None]
        return real.ravel(), (real.cumsum() - 1).astype(np.int32)

    def _rows(self, array: Any) -> Any:
        """[batch, size] as one row for each choice of each sample."""
        return array.reshape(-1, self.size)[:, self._padding[1]].reshape(-1, self._widest.size)

    def _legal(self, outputs: Any, mask: Any, xp: Any) -> Any:
        real = self._padding[0]
        real = xp.broadcast_to(real, (len(outputs), len(real))).reshape(-1, self._widest.size)
        return real if mask is None else real & self._rows(mask)

    def _totals(self, values: Any) -> Any:
        return values.reshape(-1, len(self.sizes)).sum(axis=1)


def _gumbel(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    waits = rng.standard_exponential(shape, np.float32)
    return np.asarray(-np.log(np.maximum(waits, np.float32(1e-30))))
