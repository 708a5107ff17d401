"""The classic calibration methods against independent solvers."""

import numpy as np
import pytest
from samples import make_binary, make_multiclass
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import calibrant as cb


def predict_unpenalized(X, y):
    """Return the fitted probabilities of a logistic regression. Scaling `X` by 100 makes its penalty negligible."""
    return LogisticRegression(solver="newton-cg", tol=1e-8).fit(100 * X, y).predict_proba(100 * X)


@pytest.mark.parametrize(
    ("method", "compute_features"),
    [
        (cb.PlattScaling, lambda p: [logit(p)]),
        (cb.QuadraticScaling, lambda p: [logit(p), logit(p) ** 2]),
        (cb.BetaCalibration, lambda p: [np.log(p), np.log(1 - p)]),
        (cb.VectorScaling, lambda p: [np.log(p), np.log(1 - p)]),
    ],
)
@pytest.mark.parametrize("n", [3000, 100_000])
def test_logistic_methods_match_sklearn_logistic_regression(method, compute_features, n):
    probs, y, _ = make_binary(n, shift=0.3)
    X = np.column_stack(compute_features(probs))
    expected = predict_unpenalized(X, y)
    assert np.abs(method().fit(probs, y).predict_proba(probs) - expected).max() < 2e-4


def test_beta_with_nonmonotone_truth_is_nondecreasing():
    rng = np.random.default_rng(0)
    probs = rng.random(4000)
    y = rng.random(4000) < 0.3 + 2 * (probs - 0.4) ** 2
    assert np.diff(cb.BetaCalibration().fit(probs, y).predict_proba(np.linspace(0.01, 0.99, 50))[:, 1]).min() >= 0


def test_isotonic_matches_sklearn():
    probs, y, _ = make_binary()
    grid = np.linspace(0, 1, 500)
    expected = IsotonicRegression(out_of_bounds="clip").fit(probs, y).predict(grid)
    assert cb.IsotonicCalibration().fit(probs, y).predict_proba(grid)[:, 1] == pytest.approx(expected, abs=3e-4)


def test_isotonic_distinguishes_tiny_probabilities():
    calibrator = cb.IsotonicCalibration().fit([1e-30] * 4 + [1e-20] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    assert calibrator.predict_proba([1e-30, 1e-20])[:, 1] == pytest.approx([0.25, 0.75])


def test_histogram_returns_bin_rates_and_base_rate_for_empty_bin():
    histogram = cb.HistogramBinning(bins=10).fit([0.3, 0.35, 0.39, 0.3, 0.7, 0.75], [1, 0, 0, 0, 1, 0])
    assert histogram.predict_proba([0.3, 0.7, 0.5])[:, 1] == pytest.approx([0.25, 0.5, 1 / 3])


@pytest.mark.parametrize(("n", "k", "dtype"), [(500, 3, float), (40_000, 100, np.float32)])
def test_temperature_minimizes_log_loss(n, k, dtype):
    probs, y, _ = make_multiclass(n, k)
    x = np.log(probs)
    temperature = cb.TemperatureScaling(logits=True).fit(x.astype(dtype), y).temperature_
    losses = [-log_softmax(x / (temperature * factor), axis=1)[np.arange(n), y].mean() for factor in (0.999, 1, 1.001)]
    assert np.argmin(losses) == 1


@pytest.mark.parametrize("is_matrix", [False, True])
def test_structured_scaling_matches_generic_optimizer(is_matrix):
    n, k = 400, 3
    probs, y, _ = make_multiclass(n, k, bias=0.8)
    z = np.log(cb.TemperatureScaling().fit(probs, y).predict_proba(probs) * n / (n + 1) + 1 / (n + 1) / k)

    def compute_logits(theta):
        return z + theta[:3] * z + theta[3:6] + is_matrix * z @ (theta[6:].reshape(3, 3) * (1 - np.eye(3))).T

    def compute_loss(theta):
        penalty = k / n * theta[:6] @ theta[:6] + k * (k - 1) / n * theta[6:] @ theta[6:]
        return penalty - log_softmax(compute_logits(theta), axis=1)[np.arange(n), y].mean()

    method = cb.StructuredMatrixScaling if is_matrix else cb.StructuredVectorScaling
    expected = softmax(compute_logits(minimize(compute_loss, np.zeros(15)).x), axis=1)
    assert method().fit(probs, y).predict_proba(probs) == pytest.approx(expected, abs=3e-4)


def test_matrix_scaling_matches_multinomial_regression():
    probs, y, _ = make_multiclass(bias=0.5)
    expected = predict_unpenalized(np.log(probs), y)
    assert cb.MatrixScaling().fit(probs, y).predict_proba(probs) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("k", [3, 60])
def test_prior_shift_satisfies_its_fixed_point_equations(k):
    probs, y, _ = make_multiclass(20_000, k, slope=1, bias=1.5)
    mean_probs = cb.PriorShift().fit(probs, y).predict_proba(probs).mean(axis=0)
    assert mean_probs == pytest.approx(np.bincount(y) / 20_000, rel=1e-5)
    shifted = probs[np.random.default_rng(0).random(20_000) < probs @ np.linspace(0.2, 1, k)]
    old_prior = np.full(k, 1 / k)
    calibrator = cb.PriorShift(old_prior=old_prior).fit(shifted)
    assert calibrator.predict_proba(shifted).mean(axis=0) == pytest.approx(calibrator.ratio_ * old_prior, abs=1e-6)


def test_prior_shift_with_both_priors_rescales_odds():
    calibrator = cb.PriorShift(old_prior=0.5, new_prior=0.1).fit([0.5])
    assert calibrator.predict_proba([0.5, 0.9])[:, 1] == pytest.approx([0.1, 0.5])


def test_prior_shift_with_unspecified_prior_estimates_prevalence():
    rng = np.random.default_rng(0)
    y = rng.random(30_000) < 0.1
    probs = expit(2 * rng.normal(2 * y - 1))  # The true posterior if the classes were balanced.
    for calibrator in (
        cb.PriorShift(old_prior=0.5).fit(probs),
        cb.PriorShift(old_prior=0.5).fit(probs, y),
        cb.PriorShift().fit(probs, y),
    ):
        assert calibrator.predict_proba([0.5])[0, 1] == pytest.approx(0.1, abs=0.006)
    with pytest.raises(ValueError, match="old_prior"):
        cb.PriorShift().fit(probs)


def test_isotonic_on_random_forest_matches_reference_metrics():
    X, y = make_classification(10_000, 20, n_informative=10, n_redundant=5, weights=[0.7, 0.3], random_state=10)
    X_train, X_held_out, y_train, y_held_out = train_test_split(X, y, test_size=0.4, random_state=42, stratify=y)
    X_cal, X_test, y_cal, y_test = train_test_split(
        X_held_out, y_held_out, test_size=0.5, random_state=42, stratify=y_held_out
    )
    forest = RandomForestClassifier(300, random_state=42, n_jobs=-1).fit(X_train, y_train).set_params(n_jobs=1)
    before = forest.predict_proba(X_test)
    after = cb.IsotonicCalibration().fit(forest.predict_proba(X_cal), y_cal).predict_proba(before)
    scores = [[metric(probs, y_test) for metric in (cb.brier_score, cb.log_loss, cb.ece)] for probs in (before, after)]
    assert scores[0] == pytest.approx([0.0496, 0.1930, 0.0860], abs=5e-5)
    assert scores[1][::2] == pytest.approx([0.0377, 0.0145], abs=2e-4)
    assert scores[1][1] < 0.1674  # The reference value clips probabilities of 0 to 2e-16.


def test_quadratic_does_not_decrease_outside_training_range():
    probs, y, _ = make_binary()
    for scores, labels in ((probs, y), (1 - probs, 1 - y)):
        low, high = cb.QuadraticScaling(logits=True).fit(logit(scores), labels).predict_proba([-1e4, 1e4])[:, 1]
        assert low < 0.1 < 0.9 < high
