"""The estimators of the V-ECE paper."""

import numpy as np
import pytest
from samples import REFERENCE_DISTANCES, make_binary, make_multiclass
from scipy.stats import dirichlet

import calibrant as cb


def test_ws_catboost_absent_classes_and_constant_scores_fit_silently(capfd):
    pytest.importorskip("catboost")
    probs, y, _ = make_multiclass(300)
    y[y == 3] = 0
    y[0] = 3
    serial, parallel = (cb.recalibrate_oof(probs, y, "ws-catboost", n_jobs=n_jobs) for n_jobs in (1, 4))
    assert np.array_equal(serial, parallel)
    assert cb.estimate_ce([0.9] * 200, [0, 1] * 100, recalibrator="ws-catboost") == pytest.approx(0.4)
    assert cb.estimate_ce(probs[:, 0], np.zeros(300), recalibrator="ws-catboost") > 0.1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", cb.estimators)
def test_estimator_large_error_is_recovered(name):
    if name == "WS-CatBoost":
        pytest.importorskip("catboost")
    estimator = cb.estimators[name]
    metric, power = ("l1", 1) if estimator.defines("l1") else ("brier", 2)
    probs, y, true_probs = make_binary(2000, slope=0.3)
    assert estimator(probs, y, metric=metric) == pytest.approx(np.mean(np.abs(true_probs - probs) ** power), rel=0.3)
    probs, y, true_probs = make_multiclass(1000, 3, slope=0.3)
    if estimator.multiclass:
        assert estimator(probs, y) == pytest.approx(REFERENCE_DISTANCES["l1"](probs, true_probs).mean(), rel=0.3)
    else:
        with pytest.raises(ValueError, match="not defined"):
            estimator(probs, y, metric)
        assert estimator(probs, y, metric, notion="top-label") > 0.02


def test_estimators_match_equivalent_functions():
    probs, y, _ = make_binary()
    assert sum(estimator.binary for name, estimator in cb.estimators.items() if "Calibrant" not in name) == 17
    assert cb.estimators["Quantile-ECE"](probs, y) == pytest.approx(cb.ece(probs, y, strategy="quantile"))
    assert cb.estimators["Isotonic-IS"](probs, y, "brier") == pytest.approx(cb.decompose(probs, y).miscalibration)


@pytest.mark.parametrize(("name", "metric"), [("Debiased-ECE", "l1"), ("Smooth-ECE", "brier")])
def test_estimator_unsupported_metric_raises(name, metric):
    with pytest.raises(ValueError, match="does not define"):
        cb.estimators[name]([0.2, 0.9], [0, 1], metric)


def test_kde_estimator_matches_regression_with_scipy_dirichlet_kernel():
    probs, y, _ = make_multiclass(150, 3)
    smoothed = (probs * 150 + 1 / 3) / 151

    def compute_kernel(bandwidth):
        densities = np.transpose([dirichlet.pdf(smoothed.T, center / bandwidth + 1) for center in smoothed])
        return densities * (1 - np.eye(150)) + 1e-300

    kernels = map(compute_kernel, [*np.logspace(-5, -1, 15), 0.2, 0.4, 0.6, 0.8, 1])
    best_kernel = max(kernels, key=lambda kernel: np.log(kernel.sum(axis=1)).sum())
    fitted_probs = best_kernel @ np.eye(3)[y] / best_kernel.sum(axis=1, keepdims=True)
    assert cb.estimators["KDE-ECE"](probs, y) == pytest.approx(np.abs(fitted_probs - probs).sum(axis=1).mean())


def test_kde_estimator_clusters_are_held_out_together():
    probs, y, _ = make_binary(300, slope=1)
    assert cb.estimators["KDE-CV"](probs.repeat(4), y.repeat(4)) > 0.15
    assert cb.estimators["KDE-CV"](probs.repeat(4), y.repeat(4), clusters=np.arange(300).repeat(4)) < 0.06


def test_debiased_estimator_clusters_raise():
    with pytest.raises(ValueError, match="independent"):
        cb.estimators["Debiased-ECE"](*make_binary(300)[:2], "brier", clusters=np.arange(300) // 4)
