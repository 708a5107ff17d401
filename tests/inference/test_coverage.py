"""Coverage of the calibration error's interval on simulated data, where the true error is known."""

from functools import cache

import numpy as np
import pytest
from samples import is_within_binomial_bound

import calibrant as cb
from calibrant._bench.simulations import MULTICLASS_FAMILIES, SIMULATION_FAMILIES, simulate_dataset

pytestmark = [pytest.mark.simulation, pytest.mark.xdist_group("coverage")]  # one worker, so that the cache is reused

SHAPES = {"binary": [(100, 2), (1000, 2), (10_000, 2)], "multiclass": [(200, 3), (2000, 3), (700, 8)]}
N_SEEDS = {"binary": 60, "multiclass": 20}
FAMILIES = {
    "binary": [family for family in SIMULATION_FAMILIES if family not in MULTICLASS_FAMILIES],
    "multiclass": list(SIMULATION_FAMILIES),
}


@cache
def simulate_intervals(task, family, level):
    """Return the true error, the estimate and the two bounds of each data set, shape (4, n_datasets)."""
    records = []
    for n_samples, n_classes in SHAPES[task]:
        for seed in range(N_SEEDS[task]):
            data = simulate_dataset(family, n_samples, n_classes, seed)
            options = {"sample_weight": data.weights, "clusters": data.clusters, "confidence_level": level}
            result = cb.calibration_error(data.probs, data.y, **options)
            distances = np.abs(data.true_probs - data.probs).reshape(n_samples, -1).sum(axis=1)
            records.append((np.average(distances, weights=data.weights), result.estimate, result.low, result.high))
    return np.transpose(records)


@pytest.mark.parametrize("task", SHAPES)
def test_interval_all_families_has_nominal_coverage_and_bounded_width(task):
    true_error, estimate, low, high = np.hstack([simulate_intervals(task, family, 0.95) for family in FAMILIES[task]])
    assert is_within_binomial_bound(np.sum((true_error < low) | (true_error > high)), len(true_error), 0.05)
    assert is_within_binomial_bound(np.sum(true_error < low), len(true_error), 0.025)
    # An exact normal interval is 4.9 times as wide as the mean absolute error of its estimate.
    assert np.mean(high - low) < 6.5 * np.mean(np.abs(estimate - true_error))


@pytest.mark.parametrize(("task", "family"), [(task, family) for task in SHAPES for family in FAMILIES[task]])
def test_interval_single_family_covers_at_least_90_percent(task, family):
    """The bound is on the observed coverage. A binomial allowance would accept 80% on 60 data sets."""
    true_error, _, low, high = simulate_intervals(task, family, 0.95)
    assert np.mean((low <= true_error) & (true_error <= high)) >= 0.9


@pytest.mark.parametrize("task", SHAPES)
@pytest.mark.parametrize("level", [0.8, 0.999])
def test_interval_nondefault_level_has_nominal_coverage(task, level):
    families = "slightly off", "far off", "weights"
    true_error, _, low, high = np.hstack([simulate_intervals(task, family, level) for family in families])
    assert is_within_binomial_bound(np.sum((true_error < low) | (true_error > high)), len(true_error), 1 - level)
