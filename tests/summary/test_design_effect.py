"""The cluster design effect, compared with its theoretical value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import is_within_binomial_bound, make_binary, make_calibration_data
from scipy.special import ndtr

import calibrant as cb
from calibrant._summary.grid import GridStatistics, LogitGrid, estimate_cluster_design_effect


def estimate_design_effect(probs, y, clusters):
    return estimate_cluster_design_effect(make_calibration_data(probs, y, clusters=clusters))


@pytest.mark.parametrize("n_clusters", [500, 30_000], ids=["one cluster per bucket", "hashed clusters"])
@pytest.mark.parametrize("slope", [1, 0.4])
def test_design_effect_is_one_if_independent_and_cluster_size_if_duplicated(n_clusters, slope):
    probs, y, _ = make_binary(6 * n_clusters, slope=slope)
    clusters = np.arange(n_clusters).repeat(6)
    assert 1 <= estimate_design_effect(probs, y, clusters) < 1.2
    assert estimate_design_effect(probs[clusters], y[clusters], clusters) == pytest.approx(6, rel=0.12)


def test_design_effect_with_few_large_clusters_equals_size_weighted_mean_size():
    large_clusters = np.arange(20).repeat(1000)
    clusters = np.append(np.arange(50_000), -1 - large_clusters)
    y = np.append(np.random.default_rng(0).random(50_000) < 0.5, large_clusters % 2)
    expected = (50_000 + 20 * 1000**2) / 70_000
    assert estimate_design_effect(np.full(70_000, 0.5), y, clusters) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize(
    "basis", [lambda f: f - 0.5, lambda f: np.sign(f - 0.5) * np.cos(6 * np.pi * f) / 2], ids=["slope", "cosine"]
)
def test_design_effect_without_random_intercept_detects_random_shape(basis):
    rng, clusters = np.random.default_rng(0), np.arange(200).repeat(200)
    probs = rng.uniform(1 / 6, 5 / 6, 40_000)
    y = rng.random(40_000) < probs + rng.choice([-0.3, 0.3], 200)[clusters] * basis(probs)
    assert estimate_design_effect(probs, y, clusters) > 2.2


@given(st.integers(2, 40), st.integers(1, 299))
def test_cluster_buckets_after_merge_equal_those_of_all_samples(n_clusters, split):
    probs, y, _ = make_binary(300)
    data = make_calibration_data(probs, y, clusters=np.arange(300) * n_clusters // 300)
    first, second, expected = (
        GridStatistics.from_data(data.take(block), LogitGrid(max_buckets=16)).cluster_buckets
        for block in (slice(split), slice(split, None), slice(None))
    )
    assert (second + first).stats.stacked == pytest.approx(expected.stats.stacked)
    assert expected.stats.shape == (min(n_clusters, 16), 32)


@pytest.mark.parametrize(
    "run_test", [cb.calibration_error, cb.spiegelhalter_test, cb.hosmer_lemeshow_test, cb.ks_test, cb.kuiper_test]
)
@pytest.mark.parametrize(("n_clusters", "cluster_size"), [(4, 150), (100, 10)])
def test_calibration_tests_with_clusters_control_type_one_error(run_test, n_clusters, cluster_size):
    clusters = np.arange(n_clusters).repeat(cluster_size)
    n_naive_rejections = n_rejections = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        probs = rng.uniform(0.1, 0.5, len(clusters))
        latent = 0.7**0.5 * rng.normal(size=n_clusters)[clusters] + 0.3**0.5 * rng.normal(size=len(clusters))
        y = ndtr(latent) < probs
        n_rejections += run_test(probs, y, clusters=clusters).pvalue <= 0.05
        if seed < 50:
            n_naive_rejections += run_test(probs, y).pvalue <= 0.05
    assert not is_within_binomial_bound(n_naive_rejections, 50)
    assert is_within_binomial_bound(n_rejections, 200)
