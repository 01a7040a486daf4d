"""Running means and variances, for normalising observations and rewards."""

from typing import Any, NamedTuple

import numpy as np

CLIP = 10.0
EPSILON = 1e-8


class Moments(NamedTuple):
    mean: Any
    var: Any
    count: Any

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Moments":
        """Normalises nothing until it has seen data."""
        return cls(
            np.zeros(shape, np.float32), np.ones(shape, np.float32), np.zeros((), np.float32)
        )

    def updated(self, x: Any, valid: Any, xp: Any) -> "Moments":
        """With the valid rows of `x` [batch, ...] merged in (Chan, Golub and LeVeque 1979)."""
        valid = valid.reshape((-1,) + (1,) * (x.ndim - 1))
        added = valid.sum().astype(xp.float32)
        # Summing deviations from the old mean keeps float32 exact for a feature that never changes.
        deviations = xp.where(valid, x - self.mean, 0)
        gap = deviations.sum(axis=0) / xp.maximum(added, 1)
        var = (xp.where(valid, deviations - gap, 0) ** 2).sum(axis=0) / xp.maximum(added, 1)
        share = added / xp.maximum(self.count + added, 1)
        var = (1 - share) * self.var + share * var + share * (1 - share) * gap**2
        return Moments(self.mean + share * gap, var, self.count + added)


def scale(moments: Moments) -> Any:
    """One over the deviation."""
    return (moments.var + EPSILON) ** -0.5


def clipped(x: Any, xp: Any) -> Any:
    return xp.minimum(xp.maximum(x, -CLIP), CLIP)
