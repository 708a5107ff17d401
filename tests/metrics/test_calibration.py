"""`calibration_error` on data with a known error, and on degenerate input."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import assert_valid_result, draw_labels, make_binary, make_dataset, make_multiclass
from scipy.special import rel_entr

import calibrant as cb

BINARY_DISTANCES = {
    "l1": lambda f, c: np.abs(c - f),
    "brier": lambda f, c: (c - f) ** 2,
    "kl": lambda f, c: rel_entr(c, f) + rel_entr(1 - c, 1 - f),
    "over": lambda f, c: np.abs(c - f),  # every simulated prediction is over-confident
}


@pytest.mark.parametrize("metric", BINARY_DISTANCES)
def test_calibration_error_binary_recovers_true_error(metric):
    probs, y, true_probs = make_binary(200_000)
    result, expected = cb.calibration_error(probs, y, metric=metric), BINARY_DISTANCES[metric](probs, true_probs).mean()
    assert result.low < expected < result.high < 1.15 * expected
    assert result.vece == pytest.approx(expected, rel=0.05)
    assert result.direction == "over-confident"


@pytest.mark.parametrize(
    ("n_samples", "n_classes", "tolerance"), [(20_000, 3, 0.05), (6000, 12, 0.08), (3000, 300, 0.1), (130_000, 3, 0.03)]
)
def test_calibration_error_multiclass_recovers_true_error(n_samples, n_classes, tolerance):
    probs, y, true_probs = make_multiclass(n_samples, n_classes, bias=0.3)
    results = cb.calibration_error(probs, y, metric=["l1", "l2"])
    for order, result in enumerate(results.values(), 1):
        assert result.estimate == pytest.approx(np.linalg.norm(true_probs - probs, order, axis=1).mean(), rel=tolerance)
    assert results["l1"].effective_n == min(n_samples, 100_000)


def test_calibration_error_swapped_minor_classes_depends_on_notion():
    rng = np.random.default_rng(0)
    probs = np.array([[0.5, 0.3, 0.2], [0.5, 0.2, 0.3]])[rng.integers(2, size=4000)]
    y = draw_labels(probs[:, [0, 2, 1]], rng)
    assert cb.calibration_error(probs, y).estimate == pytest.approx(0.2, abs=0.03)
    assert cb.calibration_error(probs, y, notion="top-label").high < 0.03
    assert cb.calibration_error(probs, y, notion="class-wise").estimate == pytest.approx(0.2 / 3, abs=0.01)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_calibration_error_duplicates_within_clusters_add_no_information(n_classes):
    probs, y, _ = make_dataset(n_classes, 500)
    original = cb.calibration_error(probs, y)
    duplicated = cb.calibration_error(probs.repeat(8, axis=0), y.repeat(8), clusters=np.arange(500).repeat(8))
    assert duplicated.effective_n == pytest.approx(500, rel=0.1)
    assert duplicated.high - duplicated.low == pytest.approx(original.high - original.low, rel=0.3)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_calibration_error_weight_scale_and_thread_count_have_no_effect(n_classes):
    probs, y, _ = make_dataset(n_classes, 700_000 if n_classes == 2 else 2000)
    weights = np.random.default_rng(0).lognormal(size=len(y))
    expected = cb.calibration_error(probs, y, sample_weight=weights, n_jobs=1)
    assert cb.calibration_error(probs, y, sample_weight=weights, n_jobs=3) == expected
    scaled = cb.calibration_error(probs, y, sample_weight=weights * 1e-7)
    for name in ("estimate", "low", "high", "vece"):
        assert getattr(scaled, name) == pytest.approx(getattr(expected, name), rel=1e-4)
    assert expected.effective_n == pytest.approx(weights.sum() ** 2 / np.square(weights).sum())
    equally_weighted = cb.calibration_error(probs, y, sample_weight=np.full(len(y), 0.3))
    assert equally_weighted.high == pytest.approx(cb.calibration_error(probs, y).high)


@given(
    n_samples=st.integers(1, 40),
    n_classes=st.sampled_from([2, 3, 8]),
    concentration=st.sampled_from([0.01, 1, 100]),
    n_distinct=st.sampled_from([1, 1000, None]),  # None gives one-hot predictions
    is_single_class=st.booleans(),
)
def test_calibration_error_small_input_is_valid(n_samples, n_classes, concentration, n_distinct, is_single_class):
    rng = np.random.default_rng(n_samples)
    probs = rng.dirichlet(np.full(n_classes, concentration), n_samples)
    probs = np.eye(n_classes)[probs.argmax(axis=1)] if n_distinct is None else probs[np.arange(n_samples) % n_distinct]
    y = np.zeros(n_samples, int) if is_single_class else rng.integers(n_classes, size=n_samples)
    for notion in ("full", "top-label", "class-wise"):
        assert_valid_result(cb.calibration_error(probs, y, notion=notion))


def test_calibration_error_hard_predictions_follows_misclassification_rate():
    assert cb.calibration_error([0.0] * 500 + [1.0] * 500, [0] * 500 + [1] * 500).high < 0.005
    binary = cb.calibration_error([1.0] * 1000, [1] * 800 + [0] * 200, metric=["l1", "kl"])
    assert (binary["l1"].estimate, binary["l1"].pvalue) == pytest.approx((0.2, 0), abs=0.01)
    assert binary["kl"].estimate == np.inf
    multiclass = cb.calibration_error(np.eye(3)[[0, 1, 2] * 400], [0, 1, 2] * 300 + [1, 2, 0] * 100)
    assert multiclass.estimate == pytest.approx(0.5, abs=0.03)


def test_calibration_error_str_matches_result():
    assert str(cb.calibration_error(*make_binary(20, slope=1)[:2])).startswith("Too few rows to tell: with 20 rows")
    assert str(cb.calibration_error(*make_binary(20_000, slope=1)[:2])).startswith("No sign of miscalibration")
    assert str(cb.calibration_error(*make_binary(5000, slope=1.8)[:2])).endswith("; mostly under-confident.")
    assert str(cb.calibration_error(*make_binary(5000, slope=1, shift=0.5)[:2])).endswith("; mostly too low.")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_calibration_error_higher_confidence_level_widens_interval(n_classes):
    probs, y, _ = make_dataset(n_classes, 3000)
    narrow, wide = (cb.calibration_error(probs, y, confidence_level=level) for level in (0.8, 0.99))
    assert wide.low < narrow.low < narrow.high < wide.high


def test_calibration_error_confidence_level_in_percent_raises():
    with pytest.raises(ValueError, match="confidence_level"):
        cb.calibration_error([0.5], [1], confidence_level=95)
