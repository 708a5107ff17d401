"""The list of (n_samples, 2) arrays that a multi-output classifier predicts is multi-label input."""

import numpy as np
import pytest
from samples import PUBLIC_FUNCTIONS
from sklearn.datasets import make_multilabel_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss
from sklearn.multioutput import MultiOutputClassifier

import calibrant as cb

X, Y = make_multilabel_classification(300, 6, n_classes=3, random_state=0)
MODEL = MultiOutputClassifier(LogisticRegression(max_iter=1000)).fit(X, Y)
OUTPUTS = MODEL.predict_proba(X)
STACKED = np.column_stack([output[:, 1] for output in OUTPUTS])
EXPECTED_BRIER = np.mean([brier_score_loss(Y[:, index], STACKED[:, index]) for index in range(3)])


def format_result_or_error(function, *args, **kwargs):
    try:
        return str(function(*args, **kwargs))
    except ValueError:  # A function without multi-label support rejects both forms, with different messages.
        return "ValueError"


@pytest.mark.parametrize("name", [name for name in PUBLIC_FUNCTIONS if name not in ("compare", "proper_loss")])
def test_function_with_output_list_matches_stacked_array(name):
    expected = format_result_or_error(PUBLIC_FUNCTIONS[name], STACKED, Y, notion="multi-label")
    assert format_result_or_error(PUBLIC_FUNCTIONS[name], OUTPUTS, Y) == expected


def test_brier_score_with_output_list_matches_scikit_learn():
    assert cb.brier_score(OUTPUTS, Y) == pytest.approx(EXPECTED_BRIER)
    assert cb.Accumulator().update(OUTPUTS, Y).brier_score() == pytest.approx(EXPECTED_BRIER)
    assert cb.brier_score([np.log(output) for output in OUTPUTS], Y, logits=True) == pytest.approx(EXPECTED_BRIER)


def test_compare_with_output_lists_matches_stacked_arrays():
    expected = cb.compare({"a": STACKED, "b": 1 - STACKED}, Y, notion="multi-label")
    assert str(cb.compare({"a": OUTPUTS, "b": [1 - output for output in OUTPUTS]}, Y)) == str(expected)


def test_scorer_with_text_labels_uses_classes_of_outputs():
    names = np.array(["absent", "present"])[Y]
    model = MultiOutputClassifier(LogisticRegression(max_iter=1000)).fit(X, names)
    assert cb.make_scorer("brier_score")(model, X, names) == pytest.approx(-EXPECTED_BRIER)


def test_calibrator_with_output_list_matches_stacked_array():
    expected = cb.PlattScaling().fit(STACKED, Y, notion="multi-label").predict_proba(STACKED)
    assert np.array_equal(cb.PlattScaling().fit(OUTPUTS, Y).predict_proba(OUTPUTS), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.ece([*OUTPUTS[:2], np.ones((300, 1))], Y), r"probs\[2\] has shape \(300, 1\)"),
        (lambda: cb.ece([*OUTPUTS[:2], OUTPUTS[2] / 2], Y), r"probs\[2\]: Probabilities sum to 0.5"),
        (lambda: cb.ece(OUTPUTS, Y, notion="top-label"), "multi-label"),
        (lambda: cb.PriorShift().fit(OUTPUTS, Y), "exclude each other"),
        (lambda: cb.TemperatureScaling().partial_fit(OUTPUTS, Y), "multi-label"),
    ],
)
def test_output_list_in_unsupported_call_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_monitor_with_output_list_matches_stacked_array():
    expected = cb.Monitor(notion="multi-label").update(STACKED, Y).status
    assert cb.Monitor().update(OUTPUTS, Y).status == expected
    assert expected.n == 300
