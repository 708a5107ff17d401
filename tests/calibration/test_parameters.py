"""The fitted attributes and printed equations reproduce the predictions through their documented formulas."""

import re

import numpy as np
import pytest
from samples import make_binary, make_multiclass
from scipy.special import expit, logit, softmax

import calibrant as cb


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize(
    "method", [cb.PlattScaling, cb.QuadraticScaling, cb.BetaCalibration, cb.TemperatureScaling, cb.PriorShift]
)
def test_printed_equation_reproduces_predictions(method, logits):
    p, y, _ = make_binary(2000, shift=-0.5)
    calibrator = method(logits=logits).fit(scores := logit(p) if logits else p, y)
    equation = str(calibrator).split(": ")[-1].replace("^", "**")
    equation = re.sub(r"(\d) (logit|score|ln)", r"\1 * \2", equation)
    expected = eval(equation, {"sigmoid": expit, "logit": logit, "ln": np.log, "p": p, "score": scores})
    assert expected == pytest.approx(calibrator.predict_proba(scores)[:, 1], abs=1e-3)


@pytest.mark.parametrize(
    "method", [cb.VectorScaling, cb.MatrixScaling, cb.StructuredVectorScaling, cb.StructuredMatrixScaling]
)
def test_weights_and_bias_reproduce_predictions(method):
    probs, y, _ = make_multiclass(2000)
    fitted = method().fit(probs, y)
    weights = fitted.weights_ if fitted.weights_.ndim == 2 else np.diag(fitted.weights_)
    x = np.log((1 - fitted.mixing_) * softmax(np.log(probs) / fitted.temperature_, axis=1) + fitted.mixing_ / 4)
    assert softmax(x @ weights.T + fitted.bias_, axis=1) == pytest.approx(fitted.predict_proba(probs), abs=1e-8)


def test_polynomial_coefficients_reproduce_predictions():
    p, y, _ = make_binary(2000, shift=-0.5)
    platt, quadratic = cb.PlattScaling().fit(p, y), cb.QuadraticScaling().fit(p, y)
    assert expit(platt.slope_ * logit(p) + platt.intercept_) == pytest.approx(platt.transform(p)[:, 1])
    assert expit(np.polyval(quadratic.coefficients_[::-1], logit(p))) == pytest.approx(quadratic.transform(p)[:, 1])


def test_knots_and_bins_reproduce_predictions():
    p, y, _ = make_binary(2000)
    isotonic, binned = cb.IsotonicCalibration().fit(p, y), cb.HistogramBinning().fit(p, y)
    assert np.interp(p, isotonic.knots_, isotonic.values_) == pytest.approx(isotonic.predict_proba(p)[:, 1], abs=1e-6)
    assert binned.values_[np.searchsorted(binned.edges_[1:], p, "right")] == pytest.approx(binned.transform(p)[:, 1])


def test_platt_on_multiclass_input_has_parameters_per_class():
    assert cb.PlattScaling().fit(*make_multiclass(500)[:2]).slope_.shape == (4,)
