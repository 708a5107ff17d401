"""Isotonic regression and the softmax losses, against closed forms, SciPy and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_calibration_data, make_multiclass
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax

from calibrant._calibration.fit_linear import SoftmaxRegression
from calibrant._calibration.fit_scaling import sum_loss_derivatives
from calibrant._kernels.logistic import compute_cross_entropy, subtract_row_max
from calibrant._kernels.regression import fit_isotonic_blocks


def compute_max_min_fit(totals, weights):
    """Return the isotonic regression at each i: the max over j <= i of the min over k >= i of the mean from j to k."""
    fit = np.full(len(totals), -np.inf)
    for start in range(len(totals)):
        means = totals[start:].cumsum() / weights[start:].cumsum()
        fit[start:] = np.maximum(fit[start:], np.minimum.accumulate(means[::-1])[::-1])
    return fit


@given(st.integers(1, 300), st.integers(0, 1000))
def test_isotonic_blocks_match_max_min_formula(n_points, seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=n_points) + np.linspace(0, 3, n_points)).round(1)
    weights = rng.lognormal(size=n_points)
    starts, means, block_weights = fit_isotonic_blocks(values * weights, weights)
    assert means.repeat(np.diff(starts, append=n_points)) == pytest.approx(
        compute_max_min_fit(values * weights, weights)
    )
    assert block_weights == pytest.approx([block.sum() for block in np.split(weights, starts[1:])])


def test_isotonic_blocks_with_integer_counts_merge_equal_rates():
    # With this seed, SciPy returns two adjacent blocks that have the same exact rate.
    y = (np.random.default_rng(165).random(300) < np.linspace(0.2, 0.8, 300)).astype(float)
    means = fit_isotonic_blocks(y, np.ones(300))[1]
    assert means.tolist() == np.unique(compute_max_min_fit(y, np.ones(300))).tolist()


def test_cross_entropy_with_extreme_logits_matches_scipy():
    logits, at_labels = np.random.default_rng(0).normal(0, 50, (40, 5)), (np.arange(40), np.arange(40) % 5)
    terms = compute_cross_entropy(subtract_row_max(logits), lambda values: values[at_labels])
    assert terms.compute_losses() == pytest.approx(-log_softmax(logits, axis=1)[at_labels])
    assert terms.exp_logits / terms.normalizers[:, None] == pytest.approx(softmax(logits, axis=1))


def test_temperature_derivatives_with_zero_probabilities_match_finite_differences():
    probs, y, _ = make_multiclass(200)
    log_probs = np.where(probs < 0.01, -np.inf, np.log(probs))
    data = make_calibration_data(softmax(log_probs, axis=1), y, sample_weight=1 + y)

    def compute_loss(inverse_temperature):
        losses = -log_softmax(inverse_temperature * log_probs, axis=1)[np.arange(200), y]
        return data.sampling.normalized_weights @ np.nan_to_num(losses, posinf=0)

    lower, center, upper = map(compute_loss, (0.699, 0.7, 0.701))
    expected = [(upper - lower) / 2e-3, (upper + lower - 2 * center) / 1e-6]
    assert sum_loss_derivatives(data, 0.7) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("n_class_params", [2, 5])
def test_softmax_regression_gradient_matches_finite_differences(n_class_params):
    probs, y, _ = make_multiclass(200)
    data = make_calibration_data(probs, y, sample_weight=1 + y)
    regression = SoftmaxRegression(np.log(probs), data, 0.8, np.full((4, n_class_params), 3.0))
    params = np.random.default_rng(0).normal(size=4 * n_class_params)
    expected = approx_fprime(params, lambda x: regression.compute_objective(x)[0], 1e-6)
    assert regression.compute_objective(params)[1] == pytest.approx(expected, abs=1e-4)
