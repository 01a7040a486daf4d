"""Estimates against SciPy's, and intervals against the truth that simulated scores came from."""

import numpy as np
import pytest
from scipy import stats

from rollbook.analysis import statistics


def scores(seed, envs, runs):
    """Rounded, so that there are ties."""
    return list(np.random.default_rng(seed).lognormal(size=(envs, runs)).round(1))


@pytest.mark.parametrize(("envs", "runs"), [(1, 2), (2, 3), (3, 5), (4, 4), (7, 5)])
def test_estimates_equal_scipys(envs, runs):
    first, second = scores(0, envs, runs), scores(1, envs, runs)
    interval = stats.ttest_1samp(first[0], 0).confidence_interval()
    assert statistics.mean(first[0]) == pytest.approx((np.mean(first[0]), *interval))
    trimmed = stats.trim_mean(np.concatenate(first), 0.25)
    assert statistics.interquartile_mean(first).value == pytest.approx(trimmed)
    wins = stats.mannwhitneyu(first, second, axis=1).statistic.mean() / runs**2
    assert statistics.probability_of_improvement(first, second).value == pytest.approx(wins)
    thresholds = np.array([0.5, 1, 2])
    above = 1 - stats.percentileofscore(np.concatenate(first), thresholds, kind="weak") / 100
    assert statistics.performance_profile(first, thresholds).value == pytest.approx(above)


def test_the_bootstrap_equals_scipys_at_the_same_percentiles():
    strata = scores(2, 4, 6)
    theirs = stats.bootstrap(
        strata,
        lambda *parts, axis: stats.trim_mean(np.concatenate(parts, axis), 0.25, axis),
        confidence_level=1 - 2 * statistics.widened_tail([6] * 4),
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert statistics.interquartile_mean(strata)[1:] == pytest.approx(theirs, abs=0.03)


def test_the_widened_tail_reaches_as_far_as_a_t_interval():
    reach = stats.norm.isf(statistics.widened_tail([5])) * np.sqrt(4 / 5)
    assert reach == pytest.approx(2.776, abs=1e-3)
    assert statistics.widened_tail([10_000] * 3) == pytest.approx(0.025, abs=1e-4)


def test_an_env_with_more_runs_weighs_no_more():
    strata = [np.zeros(2), np.ones(6)]
    assert statistics.interquartile_mean(strata).value == pytest.approx(0.5)
    assert statistics.performance_profile(strata, np.array([0.5])).value == pytest.approx([0.5])


@pytest.mark.parametrize(("successes", "count"), [(0, 20), (4, 5), (20, 20), (1, 1), (37, 100)])
def test_a_score_of_0_or_1_gets_the_exact_interval_of_a_proportion(successes, count):
    found = statistics.mean_of_episodes(np.arange(count) < successes)
    exact = stats.binomtest(successes, count).proportion_ci()
    assert found == pytest.approx((successes / count, *exact))
    assert 0 <= found.low < found.high <= 1


def test_one_run_gives_no_interval():
    assert statistics.mean(np.array([3.0])) == (3, None, None)
    assert statistics.interquartile_mean([np.ones(1), np.ones(5)]).low is None


def test_runs_that_tie_do_not_pass_for_certainty():
    assert statistics.mean(np.full(5, 0.1 * 3)).low is None
    assert statistics.interquartile_mean([np.ones(5), np.ones(5)]).low is None
    never = stats.binomtest(0, 5).proportion_ci().high
    assert statistics.mean_rate(np.zeros(5)) == pytest.approx((0, 0, never))
    assert statistics.mean_rate(np.array([0.9, 1, 1])).high == 1
    always = statistics.probability_of_improvement([np.arange(5) + 10], [np.arange(5)])
    assert always == pytest.approx((1, 1 - never, 1))


def test_scores_of_the_same_runs_in_several_envs_are_no_more_evidence():
    (own,) = scores(0, 1, 8)
    alone, apart = (statistics.interquartile_mean([own] * count) for count in (1, 4))
    assert statistics.interquartile_mean([own] * 4, ["same"] * 4) == pytest.approx(alone)
    assert apart.high - apart.low < alone.high - alone.low


def test_intervals_cover_the_truth_95_times_in_100(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    rng, centres, covered = np.random.default_rng(0), np.linspace(-1, 1, 4)[:, None], []
    truths = 0, stats.norm.cdf(0.5 / np.sqrt(2)), -1
    for _ in range(600):
        first, second = rng.normal(centres + 0.5, size=(4, 5)), rng.normal(centres, size=(4, 5))
        estimates = (
            statistics.interquartile_mean(list(second)),
            statistics.probability_of_improvement(list(first), list(second)),
            statistics.mean(second[0]),
        )
        covered.append([e.low <= t <= e.high for e, t in zip(estimates, truths, strict=True)])
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.025)
