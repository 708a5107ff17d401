"""scikit-learn's estimator checks on every estimator. An exempt check must fail, so that none is obsolete."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.utils import estimator_checks

import calibrant as cb
from calibrant._calibration import CALIBRATOR_METHODS
from calibrant._calibration.fitted import get_calibrator_class

pytestmark = pytest.mark.filterwarnings("ignore")  # The checks pass random scores and record warnings themselves.

RELATIVE_WEIGHTS = "Weights are relative, so a weight of 3 is not three independent samples; Counts expresses those."
# These pass an X whose width is not the number of classes, or labels that are not column indices.
# test_calibrator_passes_exempt_checks_on_valid_scores runs them on valid input.
NEED_VALID_SCORES = [
    "check_classifier_data_not_an_array",
    "check_classifiers_classes",
    "check_estimators_fit_returns_self",
    "check_estimators_overwrite_params",
    "check_fit2d_1feature",
    "check_readonly_memmap_input",
    "check_sample_weights_not_an_array",
    "check_sample_weights_not_overwritten",
    "check_sample_weights_pandas_series",
    "check_sample_weights_shape",
]
CALIBRATOR_EXEMPTIONS = dict.fromkeys(NEED_VALID_SCORES, "X must have a score for each class.") | {
    "check_classifiers_train": "It requires 83% accuracy from coordinates that are not scores.",
    "check_dtype_object": "A value that is not a number raises the documented ValueError, not TypeError.",
    "check_sample_weight_equivalence_on_dense_data": RELATIVE_WEIGHTS,
    "check_supervised_y_2d": "A column of labels is valid input, so it raises no DataConversionWarning.",
}
PARTIAL_FIT_EXEMPTIONS = {
    "check_fit_score_takes_y": "partial_fit after fit raises, since fit keeps no statistics to add to.",
    "check_estimators_partial_fit_n_features": "It passes partial_fit 2 columns for 3 classes.",
    "check_n_features_in_after_fitting": "It passes partial_fit 4 columns for 3 classes.",
}


def get_failed_checks(estimator):
    results = estimator_checks.check_estimator(estimator, on_fail=None)
    assert len(results) > 50
    return {result["check_name"] for result in results if result["status"] == "failed"}


def test_classifier_fails_only_exempt_checks():
    exemptions = {f"check_sample_weight_equivalence_on_{data}_data": RELATIVE_WEIGHTS for data in ("dense", "sparse")}
    assert get_failed_checks(cb.CalibratedClassifier(LogisticRegression(), n_jobs=1)) == exemptions.keys()


@pytest.mark.parametrize("method", CALIBRATOR_METHODS)
def test_calibrator_fails_only_exempt_checks(method):
    calibrator = get_calibrator_class(method)(logits=True)
    exemptions = CALIBRATOR_EXEMPTIONS | (PARTIAL_FIT_EXEMPTIONS if hasattr(calibrator, "partial_fit") else {})
    if method == "online":  # Its partial_fit can continue after fit.
        del exemptions["check_fit_score_takes_y"]
    assert get_failed_checks(calibrator) == exemptions.keys()


class ValidScoresMixin:
    """Repeats or drops columns of X to give one for each class in y."""

    def select_columns(self, X, n_classes):
        return np.asarray(X).take(np.arange(n_classes), axis=1, mode="wrap")

    def fit(self, X, y, sample_weight=None):
        classes = np.unique(np.asarray(y))
        return super().fit(self.select_columns(X, len(classes)), y, sample_weight, classes=classes)

    def predict_proba(self, X, **options):
        return super().predict_proba(self.select_columns(X, len(self.classes_)), **options)


@pytest.mark.parametrize("method", CALIBRATOR_METHODS)
def test_calibrator_passes_exempt_checks_on_valid_scores(method):
    adapted_class = type("Adapted", (ValidScoresMixin, get_calibrator_class(method)), {})
    # check_classifiers_classes also requires every class to be predicted from coordinates that are not scores.
    for name in set(NEED_VALID_SCORES) - {"check_classifiers_classes"}:
        getattr(estimator_checks, name)("Adapted", adapted_class(logits=True))


@pytest.mark.parametrize("name", ["check_set_output_transform", "check_set_output_transform_pandas"])
@pytest.mark.parametrize("method", CALIBRATOR_METHODS)
def test_calibrator_passes_set_output_checks(method, name):
    adapted_class = type("Adapted", (ValidScoresMixin, get_calibrator_class(method)), {})
    getattr(estimator_checks, name)("Adapted", adapted_class(logits=True))
