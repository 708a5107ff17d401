"""V-ECE: absence of label leakage, the lower bound property, and compatibility with the paper's script."""

from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import REFERENCE_DISTANCES, make_binary, make_dataset, make_fine_structure, make_multiclass
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import calibrant as cb

requires_catboost = pytest.mark.skipif(not find_spec("catboost"), reason="requires catboost")
RECALIBRATORS = [
    None,
    pytest.param("ws-catboost", marks=requires_catboost),
    cb.IsotonicCalibration(),
    cb.StructuredMatrixScaling(),
    cb.Calibrator(),
    LogisticRegression(),
    RandomForestClassifier(5),
]


@pytest.mark.parametrize("n_classes", [2, 3, 7])
@pytest.mark.parametrize("recalibrator", RECALIBRATORS, ids=str)
def test_recalibrate_oof_changed_label_does_not_affect_same_sample(recalibrator, n_classes):
    probs, y, _ = make_dataset(n_classes, 250)
    weights = np.random.default_rng(0).lognormal(size=250) if n_classes != 3 else None
    before = cb.recalibrate_oof(probs, y, recalibrator, sample_weight=weights)
    y[17] = (y[17] + 1) % n_classes
    after = cb.recalibrate_oof(probs, y, recalibrator, sample_weight=weights)
    assert before.shape == (250, n_classes)
    assert before.sum(axis=1) == pytest.approx(1)
    assert np.array_equal(before[17], after[17])
    assert not np.array_equal(before, after)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_recalibrate_oof_changed_labels_do_not_affect_same_cluster(n_classes):
    probs, y, _ = make_dataset(n_classes)
    clusters = np.arange(600) // 20
    before = cb.recalibrate_oof(probs, y, clusters=clusters)
    y[:20] = (y[:20] + 1) % n_classes
    assert np.array_equal(before[:20], cb.recalibrate_oof(probs, y, clusters=clusters)[:20])


def test_recalibrate_oof_fine_structure_is_fitted_without_leakage():
    probs, y = make_fine_structure()
    before = cb.recalibrate_oof(probs, y)
    true_error = REFERENCE_DISTANCES["brier"](probs, np.eye(7)[y]).mean()
    assert -cb.proper_loss(before, y, probs, "brier").mean() > 0.95 * true_error
    assert cb.calibration_error(probs, y, metric="brier").estimate == pytest.approx(true_error, rel=0.05)
    y[17] = (y[17] + 1) % 7
    assert np.array_equal(before[17], cb.recalibrate_oof(probs, y)[17])


@pytest.mark.parametrize("metric", REFERENCE_DISTANCES)
@given(st.integers(0, 10**6))
def test_proper_loss_expected_gain_is_maximal_at_true_probs(metric, seed):
    probs, true_probs, arbitrary_probs = np.random.default_rng(seed).dirichlet(np.ones(4), (3, 6))
    true_errors = REFERENCE_DISTANCES[metric](probs, true_probs)

    def compute_expected_gain(recalibrated):
        losses = [cb.proper_loss(recalibrated, np.full(6, label), probs, metric) for label in range(4)]
        return -(true_probs.T * losses).sum(axis=0)

    assert compute_expected_gain(true_probs) == pytest.approx(true_errors)
    assert np.all(compute_expected_gain(arbitrary_probs) <= true_errors + 1e-12)
    assert compute_expected_gain(probs) == pytest.approx(0)


def test_proper_loss_ignored_label_is_nan_at_its_index():
    probs, y, _ = make_multiclass(200)
    y[5] = -100
    oof_probs = cb.recalibrate_oof(probs, y, ignore_label=-100)
    assert np.flatnonzero(np.isnan(cb.proper_loss(oof_probs, y, probs, ignore_label=-100))).tolist() == [5]


@pytest.mark.parametrize("n_classes", [2, 3])
def test_estimate_ce_equals_negated_mean_proper_loss(n_classes):
    probs, y, _ = make_dataset(n_classes, 1500)
    probs = np.column_stack([1 - probs, probs]) if n_classes == 2 else probs
    oof_probs = cb.recalibrate_oof(probs, y)
    for metric, estimate in cb.estimate_ce(probs, y, metric=["l1", "l2", "brier"]).items():
        assert estimate == pytest.approx(max(0, -cb.proper_loss(oof_probs, y, probs, metric).mean()))
        assert estimate == pytest.approx(cb.calibration_error(probs, y, metric=metric).vece)
        assert estimate == cb.estimate_ce(probs, y, metric) > 0


@pytest.mark.parametrize("notion", ["top-label", "class-wise"])
def test_estimate_ce_binary_reductions_match_proper_loss_and_vece(notion):
    probs, y, _ = make_multiclass()
    oof_probs, estimate = cb.recalibrate_oof(probs, y, notion=notion), cb.estimate_ce(probs, y, notion=notion)
    assert -cb.proper_loss(oof_probs, y, probs, notion=notion).mean() == pytest.approx(estimate)
    assert cb.calibration_error(probs, y, notion=notion).vece == pytest.approx(estimate)


@pytest.mark.parametrize(("n_classes", "n_trials"), [(2, 1000), (3, 60)])
def test_unclipped_vece_calibrated_input_has_nonpositive_mean(n_classes, n_trials):
    estimates = []
    for seed in range(n_trials):
        probs, y, _ = make_dataset(n_classes, 300, slope=1, seed=seed)
        order = np.argsort(y)  # sorting by label would expose folds that are stratified by position
        probs, y = probs[order], y[order]
        oof_probs = cb.recalibrate_oof(probs, y, seed=seed)
        estimates.append([-cb.proper_loss(oof_probs, y, probs, metric).mean() for metric in ("l1", "brier")])
    assert np.all(np.mean(estimates, axis=0) < 2 * np.std(estimates, axis=0) / np.sqrt(n_trials))


def test_estimate_ce_over_and_under_sum_to_l1():
    probs, y, true_probs = make_binary(50_000, slope=0.7, shift=0.4)
    estimates = cb.estimate_ce(probs, y, ["over", "under", "l1"])
    assert estimates["over"] + estimates["under"] == pytest.approx(estimates["l1"])
    true_overconfidence = np.maximum(np.sign(probs - 0.5) * (probs - true_probs), 0).mean()
    assert estimates["over"] == pytest.approx(true_overconfidence, abs=0.004)


def test_estimate_ce_top_label_below_half_can_be_overconfident():
    estimates = cb.estimate_ce([[0.4, 0.3, 0.3]] * 1000, [0, 1, 1, 2, 2] * 200, ["over", "under"], notion="top-label")
    assert estimates == pytest.approx({"over": 0.2, "under": 0})


def test_custom_distance_matches_builtin():
    probs, y, _ = make_multiclass()
    for name in ("l2", "brier"):
        expected = cb.estimate_ce(probs, y, name)
        assert cb.estimate_ce(probs, y, REFERENCE_DISTANCES[name]) == pytest.approx(expected, rel=1e-4)
    probs, y, _ = make_binary()
    custom = cb.calibration_error(probs, y, metric=cb.Distance(lambda f, c: (c - f) ** 2, lambda f, c: 2 * (c - f)))
    assert custom.estimate == pytest.approx(cb.calibration_error(probs, y, metric="brier").estimate, rel=0.05)


@pytest.mark.parametrize("metric", [lambda f, c: np.abs(c - f) ** 0.5, lambda f, c: 1.0, 0.5, "l3"])
def test_estimate_ce_invalid_metric_raises(metric):
    with pytest.raises(ValueError, match="metric"):
        cb.estimate_ce(*make_binary()[:2], metric)


@requires_catboost
def test_recalibrate_oof_script_arguments_equal_keywords():
    probs, y, _ = make_binary(300)
    assert np.array_equal(cb.recalibrate_oof(probs, y, 3), cb.recalibrate_oof(probs, y, n_outer=3))
    one_tree = cb.recalibrate_oof(probs, y, 2, 2, iterations=1, learning_rate=0.3)
    assert np.array_equal(one_tree, cb.recalibrate_oof(probs, y, n_outer=2, n_inner=2, n_estimators=1, eta=0.3))
    assert not np.array_equal(one_tree, cb.recalibrate_oof(probs, y, 2, 2, iterations=30, learning_rate=0.3))


@requires_catboost
def test_recalibrate_oof_misspelled_or_inapplicable_keyword_raises():
    probs, y, _ = make_binary(300)
    with pytest.raises(TypeError, match="depht"):
        cb.recalibrate_oof(probs, y, depht=3)
    with pytest.raises(ValueError, match="ws-catboost"):
        cb.recalibrate_oof(probs, y, "isotonic", n_inner=3)


def test_proper_loss_keyword_f_is_alias_of_probs():
    probs, y, true_probs = make_binary(300)
    assert np.array_equal(cb.proper_loss(f=probs, g=true_probs, y=y), cb.proper_loss(true_probs, y, probs))
