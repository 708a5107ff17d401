"""Variances and intervals from influence values, against SciPy's intervals and distributions."""

import numpy as np
import pytest
from scipy import stats

from calibrant._statistics.intervals import adjust_for_skewness, compute_margins, compute_rate_interval
from calibrant._statistics.variance import ClusterSummary, estimate_variance


def estimate_mean_variance(values, cluster_codes=None):
    n_samples = len(values)
    clusters = None if cluster_codes is None else ClusterSummary(np.bincount(cluster_codes), n_samples)
    contributions = (values - values.mean()) / n_samples
    return estimate_variance(contributions, 1 / n_samples, cluster_codes=cluster_codes, clusters=clusters)


def test_margins_for_many_independent_samples_match_wald_interval():
    values = np.random.default_rng(0).normal(size=2000)
    margin = stats.norm.ppf(0.975) * stats.sem(values, ddof=0)
    assert compute_margins(estimate_mean_variance(values), 0.95) == pytest.approx((margin, margin))


def test_margins_for_equal_clusters_match_t_interval_of_cluster_means():
    means = np.array([-4.0, -3, -2, -1, 1, 2, 3, 4])
    sampling = estimate_mean_variance(means.repeat(20), np.arange(8).repeat(20))
    margin = stats.t.ppf(0.975, 7) * stats.sem(means)
    assert compute_margins(sampling, 0.95) == pytest.approx((margin, margin))


def test_upper_margin_for_rare_events_matches_wilson_interval():
    n_events, n_trials = 3, 1_000_000
    _, upper_margin = compute_margins(estimate_mean_variance((np.arange(n_trials) < n_events).astype(float)), 0.95)
    expected = stats.binomtest(n_events, n_trials).proportion_ci(method="wilson").high - n_events / n_trials
    assert upper_margin == pytest.approx(expected, rel=1e-3)


def test_design_effect_without_events_equals_cluster_size():
    assert ClusterSummary(np.full(50, 4.0), 200, n_events=0).compute_design_effect(1.0) == 4
    assert ClusterSummary(np.full(50, 4.0), 200, n_events=1e9).compute_design_effect(1.5) == pytest.approx(1.5)


@pytest.mark.parametrize(("n_events", "n_trials"), [(1, 500), (3, 2000), (40, 200), (0, 50), (3, 4)])
def test_rate_interval_matches_wilson_or_exact_bound_for_few_events(n_events, n_trials):
    low, high = compute_rate_interval(np.array(n_events / n_trials), np.array(n_trials), 0.95)
    result = stats.binomtest(n_events, n_trials)
    assert high == pytest.approx(result.proportion_ci(method="wilson").high)
    assert low == pytest.approx(result.proportion_ci(method="exact" if n_trials >= 500 else "wilson").low, abs=3e-5)


@pytest.mark.parametrize(("count", "mean"), [(3, 0.5), (12, 4.0)])
def test_skew_adjusted_z_for_poisson_count_matches_mid_pvalue(count, mean):
    z = adjust_for_skewness((count - mean) / np.sqrt(mean), 1 / np.sqrt(mean))
    mid_pvalue = stats.poisson.sf(count, mean) + stats.poisson.pmf(count, mean) / 2
    assert z == pytest.approx(stats.norm.isf(mid_pvalue), abs=0.1)
