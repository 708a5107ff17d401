"""A summary gives the same results from buffered samples and from streamed statistics."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_binary, make_calibration_data, make_dataset
from scipy.special import expit

from calibrant._data.notions import resolve_notion
from calibrant._summary.grid import GridStatistics, LogitGrid
from calibrant._summary.sampling import ReservoirSample
from calibrant._summary.summary import DataSummary, SummaryConfig, select_grids
from calibrant._utils.threads import make_blocks


def summarize_in_batches(data, batch_size, config):
    first, *remaining = (data.take(block) for block in make_blocks(data.n_samples, batch_size))
    summary = DataSummary.from_batch(first, config)
    for batch in remaining:
        summary = summary.add_batch(batch)
    return summary


def flatten_statistics(grid_stats):
    """Return the sums over all folds, which are random, followed by the design effect."""
    return np.append(grid_stats.stats.sum(axis=0).drop_empty_bins().stacked, grid_stats.design_effect)


@given(st.sampled_from([2, 4]), st.sampled_from([7, 100, 300]), st.sampled_from([0, 150, 300]), st.booleans())
def test_summary_with_any_batch_size_matches_in_memory_summary(n_classes, batch_size, buffer_size, is_clustered):
    probs, y, _ = make_dataset(n_classes, 300)
    options = {"sample_weight": 1 + np.arange(300) % 3, "clusters": np.arange(300) % 17} if is_clustered else {}
    data = replace(make_calibration_data(probs, y, **options), groups=np.arange(300) % 2 * 5)
    notions = [resolve_notion(name, data) for name in ("top-label", "class-wise")]
    config = SummaryConfig(0, buffer_size, select_grids(notions, n_classes), reservoir_size=50)
    actual, expected = summarize_in_batches(data, batch_size, config), DataSummary.from_data(data, 0)

    assert (actual.n_observations, actual.group_codes) == (300, {0, 5})
    assert actual.sample.n_samples == (300 if buffer_size == 300 else 50)
    expected_group = flatten_statistics(expected.get_group_statistics(5))
    assert flatten_statistics(actual.get_group_statistics(5)) == pytest.approx(expected_group)
    for notion in notions:
        expected_bins = expected.get_bin_statistics(notion)[-1].stacked
        expected_grid = expected.map_grid_statistics(notion, flatten_statistics)[-1]
        assert actual.compute_mean_loss("brier", notion) == pytest.approx(expected.compute_mean_loss("brier", notion))
        assert actual.get_bin_statistics(notion)[-1].stacked == pytest.approx(expected_bins)
        assert actual.map_grid_statistics(notion, flatten_statistics)[-1] == pytest.approx(expected_grid)


def test_grid_statistics_with_weights_match_numpy_histogram():
    probs, y, _ = make_binary(200)
    w = np.random.default_rng(0).lognormal(size=200)
    # With scale 2, the positions 1/8, 2/8, ..., 7/8 are at these log-odds.
    upper_edges = np.array([2 / 7, 2 / 3, 6 / 5, 2, 10 / 3, 6, 14, np.inf])
    edges = expit([*-upper_edges[::-1], 0, *upper_edges])
    expected = [np.histogram(probs, edges, weights=term)[0] for term in (w, w * y, w * probs, w**2, w**2 * y)]
    data, grid = make_calibration_data(probs, y, sample_weight=w), LogitGrid(n_bins=16, softsign_scale=2)
    assert GridStatistics.from_data(data, grid).stats[0].stacked == pytest.approx(np.array(expected))


@pytest.mark.parametrize("is_order_invariant", [False, True])
def test_reservoir_over_many_batches_is_uniform_and_bounded(is_order_invariant):
    probs, y, _ = make_dataset(3, 50_000)
    data = replace(make_calibration_data(probs, y), groups=np.arange(50_000))  # `groups` tracks the sample indices
    reservoir = ReservoirSample.create_empty(2000, is_order_invariant)
    for block in make_blocks(50_000, 700):
        reservoir = reservoir.add_batch(data.take(block), block.start, seed=0)
        assert len(pickle.dumps(reservoir)) < 450_000
    subsample = reservoir.to_data()
    assert len(set(subsample.groups)) == 2000
    assert np.array_equal(subsample.probs, probs[subsample.groups])
    assert np.bincount(subsample.groups // 10_000) == pytest.approx(400, abs=65)
