"""Estimates with 95% intervals, from one score per run.

The aggregates are those of Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the
Statistical Precipice". They take one array of scores per env, and every env weighs the same
however many runs it has. Each is a function of the runs' weights, so a bootstrap resample is only
another row of weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rollbook.episodes.table import Array

TAIL = 0.025
RESAMPLES = 10_000
Strata = Sequence[Array]


class Estimate(NamedTuple):
    """Numbers, or arrays of them. The bounds are None where one sample can give no interval."""

    value: Any
    low: Any = None
    high: Any = None


def mean(samples: Array) -> Estimate:
    """The mean along the first axis, with Student's t interval."""
    count, value = len(samples), samples.mean(axis=0)
    if count < 2:
        return Estimate(value)
    reach = special.stdtrit(count - 1, 1 - TAIL) * samples.std(axis=0, ddof=1) / np.sqrt(count)
    return Estimate(value, value - reach, value + reach)


def proportion(successes: int, count: int) -> Estimate:
    """The share of independent trials that succeeded, with Clopper and Pearson's exact interval."""
    if not 0 <= successes <= count or not count:
        raise ValueError(f"{successes} successes in {count} trials are no proportion")
    failures = count - successes
    low = special.betaincinv(successes, failures + 1, TAIL) if successes else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - TAIL) if failures else 1.0
    return Estimate(successes / count, float(low), float(high))


def mean_of_episodes(values: Array) -> Estimate:
    """One policy's mean. Where every episode scored 0 or 1, that is a proportion."""
    if np.isin(values, (0, 1)).all():
        return proportion(int(values.sum()), len(values))
    return mean(values)


def interquartile_mean(scores: Strata) -> Estimate:
    """The mean of the middle half of all scores. A quarter, rounded down, is cut from each end."""
    pooled = np.concatenate(scores)
    order, cut = pooled.argsort(), len(pooled) // 4 / len(pooled)
    below = _pooled_weights(scores)[:, order].cumsum(axis=1).clip(cut, 1 - cut)
    return _estimate(np.diff(below, prepend=cut) @ pooled[order] / (1 - 2 * cut), scores)


def performance_profile(scores: Strata, thresholds: Array) -> Estimate:
    """The share of runs that score above each threshold."""
    above = np.concatenate(scores)[:, None] > thresholds
    return _estimate(_pooled_weights(scores) @ above.astype(np.float64), scores)


def probability_of_improvement(first: Strata, second: Strata) -> Estimate:
    """The chance that a run of `first` beats one of `second`, in a random env. Ties count half."""
    rng, total = np.random.default_rng(0), np.zeros(1 + RESAMPLES)
    for ours, theirs in zip(first, second, strict=True):
        wins = (1 + np.sign(ours[:, None] - theirs)) / 2
        total += (_weights(len(ours), rng) @ wins * _weights(len(theirs), rng)).sum(axis=1)
    return _estimate(total / len(first), [*first, *second])


def widened_tail(sizes: Sequence[int]) -> float:
    """The percentile at which resamples of strata this small give 95% intervals.

    Resampling n runs finds only (n - 1) / n of their variance, and takes it as known. Going out to
    where a t interval would end makes up for both.
    """
    counts = np.array(sizes)
    variances = 1 / counts
    inflation = variances.sum() / (variances * (counts - 1) / counts).sum()
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()  # Welch's.
    return float(special.ndtr(np.sqrt(inflation) * special.stdtrit(freedom, TAIL)))


def _weights(count: int, rng: np.random.Generator) -> Array:
    """[1 + resamples, runs]: the runs as they are, then drawn with replacement."""
    even = np.full(count, 1 / count)
    return np.vstack([even, rng.multinomial(count, even, RESAMPLES) / count])


def _pooled_weights(scores: Strata) -> Array:
    rng = np.random.default_rng(0)
    return np.hstack([_weights(len(each), rng) / len(scores) for each in scores])


def _estimate(values: Array, strata: Strata) -> Estimate:
    sizes = [len(each) for each in strata]
    if min(sizes) < 2:
        return Estimate(values[0])
    tail = widened_tail(sizes)
    return Estimate(values[0], *np.quantile(values[1:], [tail, 1 - tail], axis=0))
