"""The components of the binary and the multiclass test: null samplers, Monte Carlo p-values and e-values."""

import itertools

import numpy as np
import pytest
from samples import draw_labels, is_within_binomial_bound, make_binary, make_multiclass, make_posterior
from scipy import stats

import calibrant as cb
from calibrant._inference import binary_test, multiclass_test
from calibrant._tuning import BinaryTest

N_DRAWS = 200_000


def assert_draws_match(standardized_draws, distribution):
    counts = np.round(standardized_draws * distribution.std() + distribution.mean())
    values, frequencies = np.unique(counts, return_counts=True)
    assert (distribution.pmf(values) > 0).all()
    assert np.cumsum(frequencies) / N_DRAWS == pytest.approx(distribution.cdf(values), abs=0.005)


def test_binomial_sampler_matches_scipy():
    n_trials, probs = np.array([1, 5, 40, 1e9, 3000, 2]), np.array([0.3, 0.5, 0.9, 4e-9, 0.999, 1e-4])
    draws = binary_test.sample_standardized_binomial(n_trials, probs, N_DRAWS, np.random.default_rng(0))
    for bin_draws, *parameters in zip(draws, n_trials, probs, strict=True):
        assert_draws_match(bin_draws, stats.binom(*parameters))


def test_hypergeometric_sampler_matches_scipy():
    cases = [(1, 4, 1), (9, 10, 7), (500, 2000, 12), (3, 5000, 4000), (4990, 5000, 900)]
    draws = binary_test.sample_standardized_hypergeometric(*np.array(cases, float).T, N_DRAWS, np.random.default_rng(0))
    for bin_draws, (n_events, n_total, n_selected) in zip(draws, cases, strict=True):
        assert_draws_match(bin_draws, stats.hypergeom(n_total, n_events, n_selected))


@pytest.mark.parametrize(("n_samples", "prob", "n_events"), [(40, 0.05, 5), (20, 0.1, 6), (10_000, 0.5, 5090)])
def test_binary_pvalue_constant_prediction_matches_binomial_test(n_samples, prob, n_events):
    probs, y = np.full(n_samples, prob), np.arange(n_samples) < n_events
    pvalues = [binary_test.compute_binary_pvalue(make_posterior(probs, y, seed=seed), 1e-5) for seed in range(400)]
    exact = stats.binomtest(n_events, n_samples, prob, "two-sided" if prob == 0.5 else "greater").pvalue
    assert 0.98 < np.mean(pvalues) / (exact * BinaryTest.SAFETY_FACTOR) < 1.3  # early stopping biases a p-value high


def test_binary_pvalue_same_seed_different_predictions_resamples_independently():
    """Each case has one bin and the same z-score, so identical resamples would give identical p-values."""
    cases = [(0.2, 400, 88), (0.8, 400, 328), (0.1, 100, 13), (0.9, 100, 93)]
    pvalues = {cb.calibration_error([prob] * size, np.arange(size) < n_events).pvalue for prob, size, n_events in cases}
    assert len(pvalues) > 2


def test_binary_pvalue_bins_without_upweighted_samples_controls_type_i_error():
    """Negatives are sampled at 1 in 50, so bins with a high event rate often contain none."""
    n_rejections = 0
    for seed in range(200):
        probs, y, _ = make_binary(6000, slope=1, seed=seed)
        mask = np.random.default_rng([1, seed]).random(6000) < np.where(y, 1, 0.02)
        n_rejections += cb.calibration_error(probs[mask], y[mask], sample_weight=np.where(y, 1, 50)[mask]).significant
    assert is_within_binomial_bound(n_rejections, 200)


@pytest.mark.parametrize("n_classes", [3, 7])
def test_simulate_scores_matches_residual_sums_and_null_moments(n_classes):
    probs, y, _ = make_multiclass(300, n_classes)
    design, rng = make_posterior(probs, y).design, np.random.default_rng(0)
    weights, uniforms = rng.random(300, np.float32), rng.random((2000, 300), np.float32)
    scores = multiclass_test.simulate_scores(design, weights, uniforms, y)
    residuals = (np.eye(n_classes)[y] - probs).T * weights
    assert scores[0, :, :8] == pytest.approx(
        np.einsum("kn,kjn->kj", residuals, design.shared_features[:, :8]), abs=1e-3
    )
    bias_scores = scores[1:, :, 8]
    assert bias_scores.mean(axis=0) == pytest.approx(0, abs=0.4)
    assert bias_scores.var(axis=0) == pytest.approx(weights**2 @ (probs * (1 - probs)), rel=0.12)


@pytest.mark.parametrize("level", [0.95, 0.99, 0.999])
def test_multiclass_pvalue_resolution_follows_confidence_level(level):
    """The error is between the two less probable classes, so the top-label test cannot detect it."""
    probs = np.tile([0.6, 0.3, 0.1], (2000, 1))
    y, weights = np.resize([0] * 6 + [1] + [2] * 3, 2000), 1 + np.arange(2000) // 1000
    assert cb.calibration_error(probs, y, sample_weight=weights, confidence_level=level).pvalue < (1 - level) / 5


def test_multiclass_pvalue_label_dependent_weights_controls_type_i_error():
    """The two rare classes are sampled at 1 in 10, so the largest residuals have the largest weights."""
    n_rejections = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        probs = rng.dirichlet([30, 2, 2], 1500)
        y = draw_labels(probs, rng)
        mask = rng.random(1500) < np.where(y, 0.1, 1)
        n_rejections += cb.calibration_error(probs[mask], y[mask], sample_weight=np.where(y, 10, 1)[mask]).significant
    assert is_within_binomial_bound(n_rejections, 60)


def test_binomial_evalue_under_null_has_mean_one():
    probs, n_trials = np.array([0.02, 0.4, 0.9]), np.array([9, 6, 4])
    outcomes = np.array(list(itertools.product(*map(range, n_trials + 1))))
    evalues = np.exp(
        [binary_test.compute_binomial_log_evalue(probs, n_trials, counts / n_trials) for counts in outcomes]
    )
    assert evalues @ stats.binom.pmf(outcomes, n_trials, probs).prod(axis=1) == pytest.approx(1)


@pytest.mark.parametrize("df", [2, 9, 50])
@pytest.mark.parametrize("z", [4, 10, 100])
def test_evalue_pvalue_finite_df_bounds_student_tail(z, df):
    assert 1 < binary_test.convert_evalue_to_pvalue(z**2 / 2, df) / (2 * stats.t.sf(z, df)) < 12


@pytest.mark.parametrize("option", [None, "sample_weight", "clusters"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_pvalue_large_error_is_below_monte_carlo_resolution(n_classes, option):
    rng = np.random.default_rng(0)
    probs, y, true_probs = make_binary(8000, shift=3) if n_classes == 2 else make_multiclass(8000, slope=1)
    if n_classes > 2:  # permute all classes but the top one, so that the confidence stays calibrated
        order, sample_indices = np.argsort(probs, axis=1), np.arange(8000)[:, None]
        true_probs[sample_indices, order] = probs[sample_indices, order[:, [2, 1, 0, 3]]]
        y = draw_labels(true_probs, rng)
    options = {option: rng.integers(1, 200, 8000)} if option else {}
    assert 0 < cb.calibration_error(probs, y, confidence_level=0.995, **options).pvalue < 1e-20
