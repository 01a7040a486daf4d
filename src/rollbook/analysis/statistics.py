"""Estimates with nominal 95% intervals, from one score per run.

The aggregates are those of Agarwal et al. (2021), "Deep Reinforcement Learning at the Edge of the
Statistical Precipice". They take one array of scores per env, and every env weighs the same
however many runs it has. Each is a function of the runs' weights, so a bootstrap resample is only
another row of weights.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from rollbook.episodes.table import Array

TAIL = 0.025
RESAMPLES = 10_000
ROUNDING = 1e-13  # An interval this narrow, against its value, is only rounding error.
Strata = Sequence[Array]
# Which runs each stratum is of. Strata of the same runs, as on held-out envs, are drawn together.
Runs = Sequence[Hashable] | None


class Estimate(NamedTuple):
    """Numbers, or arrays of them. The bounds are None where the samples give no interval."""

    value: Any
    low: Any = None
    high: Any = None

    def clipped(self, low: float, high: float) -> "Estimate":
        if self.low is None:
            return self
        return Estimate(self.value, np.clip(self.low, low, high), np.clip(self.high, low, high))


def pointwise_mean(samples: Array) -> Estimate:
    """The mean along the first axis, with Student's t interval."""
    count, value = len(samples), samples.mean(axis=0)
    if count < 2:
        return Estimate(value)
    reach = special.stdtrit(count - 1, 1 - TAIL) * samples.std(axis=0, ddof=1) / np.sqrt(count)
    return Estimate(value, value - reach, value + reach)


def mean(samples: Array) -> Estimate:
    """With Student's t interval. Samples that tie give none: they say nothing of the spread."""
    return _unless_tied(pointwise_mean(samples))


def mean_rate(rates: Array) -> Estimate:
    """The mean of runs' success rates, with an interval that stays between 0 and 1."""
    if len(rates) < 2:
        return mean(rates)
    if np.isin(rates, (0, 1)).all():
        return proportion(int(rates.sum()), len(rates))
    return _within_0_and_1(mean(rates), len(rates))


def unseen_share(count: int) -> float:
    """The largest share of runs that could be unlike `count` runs that all came out the same."""
    return float(proportion(0, count).high)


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


def interquartile_mean(scores: Strata, runs: Runs = None) -> Estimate:
    """The mean of the middle half of all scores. A quarter, rounded down, is cut from each end."""
    pooled = np.concatenate(scores)
    order, cut = pooled.argsort(), len(pooled) // 4 / len(pooled)
    weights, sizes = _resamples(scores, runs, np.random.default_rng(0))
    below = (np.hstack(weights) / len(scores))[:, order].cumsum(axis=1).clip(cut, 1 - cut)
    values = np.diff(below, prepend=cut) @ pooled[order] / (1 - 2 * cut)
    return _unless_tied(_estimate(values, sizes))


def performance_profile(scores: Strata, thresholds: Array, runs: Runs = None) -> Estimate:
    """The share of runs that score above each threshold."""
    above = (np.concatenate(scores)[:, None] > thresholds).astype(np.float64)
    weights, sizes = _resamples(scores, runs, np.random.default_rng(0))
    return _estimate(np.hstack(weights) / len(scores) @ above, sizes).clipped(0, 1)


def probability_of_improvement(
    first: Strata, second: Strata, first_runs: Runs = None, second_runs: Runs = None
) -> Estimate:
    """The chance that a run of `first` beats one of `second`, in a random env. Ties count half."""
    rng, total = np.random.default_rng(0), np.zeros(1 + RESAMPLES)
    left, sizes = _resamples(first, first_runs, rng)
    right, more = _resamples(second, second_runs, rng)
    for ours, theirs, a, b in zip(first, second, left, right, strict=True):
        total += (a @ ((1 + np.sign(ours[:, None] - theirs)) / 2) * b).sum(axis=1)
    estimate = _estimate(total / len(first), sizes + more)
    if estimate.low is None:
        return estimate
    independent_pairs = min(sizes + more) * min(len(sizes), len(more))
    return _within_0_and_1(_unless_tied(estimate), independent_pairs)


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


def _resamples(
    scores: Strata, runs: Runs, rng: np.random.Generator
) -> tuple[list[Array], list[int]]:
    """Each stratum's weights, and the sizes of the independent strata.

    Weights are [1 + resamples, runs]: the runs as they are, then drawn with replacement.
    """
    keys, drawn = runs or range(len(scores)), {}
    for key, count in dict(zip(keys, map(len, scores), strict=True)).items():
        even = np.full(count, 1 / count)
        drawn[key] = np.vstack([even, rng.multinomial(count, even, RESAMPLES) / count])
    return [drawn[key] for key in keys], [each.shape[1] for each in drawn.values()]


def _estimate(values: Array, sizes: Sequence[int]) -> Estimate:
    if min(sizes) < 2:
        return Estimate(values[0])
    tail = widened_tail(sizes)
    return Estimate(values[0], *np.quantile(values[1:], [tail, 1 - tail], axis=0))


def _unless_tied(estimate: Estimate) -> Estimate:
    value, low, high = estimate
    return Estimate(value) if low is None or high - low <= ROUNDING * abs(value) else estimate


def _within_0_and_1(estimate: Estimate, count: int) -> Estimate:
    """Where `count` samples tie, the unseen ones could be anywhere in that range."""
    if estimate.low is None:
        reach = unseen_share(count)
        estimate = Estimate(estimate.value, estimate.value - reach, estimate.value + reach)
    return estimate.clipped(0, 1)
