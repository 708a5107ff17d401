"""Reliability curves and their plots."""

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from samples import make_binary, make_multiclass
from scipy import stats
from scipy.special import expit, logit

import calibrant as cb

TIED_PROBS = [0.9] * 40 + [0.95] * 10
TIED_LABELS = [1] * 30 + [0] * 10 + [1] * 10


def test_reliability_smooth_matches_true_curve():
    curve = cb.reliability(*make_binary(20_000)[:2])
    true_probs = expit(0.6 * logit(curve.predicted))
    assert curve.share @ np.abs(curve.observed - true_probs) < 0.01
    assert curve.share @ ((curve.low <= true_probs) & (true_probs <= curve.high)) > 0.9
    assert curve.share @ (curve.high - curve.low) < 0.04
    assert curve.to_frame().columns == ["predicted", "observed", "low", "high", "share"]


def test_reliability_few_distinct_predictions_gives_wilson_intervals():
    curve = cb.reliability(TIED_PROBS, TIED_LABELS)
    expected_interval = stats.binomtest(30, 40).proportion_ci(method="wilson")
    assert (curve.method, curve.observed.tolist()) == ("levels", [0.75, 1])
    assert (curve.low[0], curve.high[0]) == pytest.approx(tuple(expected_interval))


def test_reliability_binned_pools_predictions_in_one_bin():
    curve = cb.reliability(TIED_PROBS, TIED_LABELS, method="binned", bins=5)
    assert (curve.predicted.tolist(), curve.observed.tolist()) == (pytest.approx([0.91]), [0.8])


def test_reliability_isotonic_pools_adjacent_violators():
    curve = cb.reliability([0.1, 0.2, 0.3, 0.4], [0, 1, 0, 1], method="isotonic")
    assert curve.observed.tolist() == [0, 0, 0.5, 0.5, 1, 1]


@pytest.mark.parametrize("method", ["smooth", "binned", "isotonic"])
@pytest.mark.parametrize("logit_axis", [False, True])
def test_plot_uses_provided_axes_and_preserves_rcparams(method, logit_axis, tmp_path):
    probs, y, true_probs = make_multiclass(500, 3)
    probs[0] = [1, 0, 0]
    rc_params, ax = mpl.rcParams.copy(), Figure().subplots()
    models = {"$5 to $\\bad{": probs, "_hidden": true_probs}
    assert cb.reliability(models, y, method=method).plot(ax, logit_axis=logit_axis) is ax
    assert [text.get_text().replace("\\$", "$") for text in ax.get_legend().get_texts()] == list(models)
    ax.figure.savefig(tmp_path / "plot.png")
    class_curves = cb.reliability(probs, y, method=method, notion="class-wise")
    assert len(class_curves.plot(Figure().subplots(), logit_axis=logit_axis).get_legend().get_texts()) == 3
    assert mpl.rcParams.copy() == rc_params


def test_plot_second_curve_widens_axes():
    probs, y, _ = make_binary()
    ax = Figure().subplots()
    cb.reliability(0.1 + probs / 10, np.arange(2000) % 7 == 0).plot(ax)
    assert ax.get_xlim()[1] < 0.4
    assert cb.reliability(probs, y).plot(ax).get_xlim()[1] > 1
