"""`make_scorer`."""

import numpy as np
import pytest
from sklearn.datasets import make_classification, make_multilabel_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain
from sklearn.tree import DecisionTreeClassifier

import calibrant as cb


@pytest.mark.parametrize("k", [2, 3])
def test_scorers_work_in_cross_validation_and_grid_search(k):
    X, y = make_classification(400, n_informative=5, n_classes=k, random_state=0)
    y = np.array(["b", "a", "c"])[y]
    names = ["ece", "mce", "smooth_ece", "brier_score", "log_loss", "calibration_error", "decompose", "kuiper_test"]
    scoring = {name: cb.make_scorer(name) for name in names} | {"reference": "neg_log_loss"}
    scores = cross_validate(LogisticRegression(), X, y, scoring=scoring, cv=2, error_score="raise")
    assert scores["test_log_loss"] == pytest.approx(scores["test_reference"])
    assert np.all(scores["test_ece"] < 0)
    search = GridSearchCV(
        DecisionTreeClassifier(random_state=0),
        {"min_samples_leaf": [300, 20]},
        scoring=cb.make_scorer(cb.brier_score),
        error_score="raise",
    )
    assert search.fit(X, y, sample_weight=np.ones(400)).best_params_ == {"min_samples_leaf": 20}


def test_make_scorer_with_unknown_option_raises_type_error():
    with pytest.raises(TypeError):
        cb.make_scorer("ece", binz=3)


def test_make_scorer_with_non_metric_name_raises_value_error():
    for name in ("report", "Calibrator", "nonsense"):
        with pytest.raises(ValueError, match=r"one of auroc, brier_score, calibration_error, .*estimate_ce"):
            cb.make_scorer(name)


def test_classes_option_names_the_positive_class_without_inverting_scores():
    X, y = make_classification(300, random_state=0)
    labels = np.where(y, "fraud", "ok")
    model = LogisticRegression().fit(X, labels)
    assert cb.make_scorer("log_loss", classes=["ok", "fraud"])(model, X, labels) == pytest.approx(
        get_scorer("neg_log_loss")(model, X, labels)
    )
    with pytest.raises(ValueError, match="estimator's classes_"):
        cb.make_scorer("log_loss", classes=["ok", "bad"])(model, X, labels)
    with pytest.raises(ValueError, match="logits"):
        cb.make_scorer("log_loss", logits=True)


@pytest.mark.parametrize("wrapper", [ClassifierChain, OneVsRestClassifier])
def test_multi_label_classifier_is_scored_by_label(wrapper):
    X, y = make_multilabel_classification(200, 5, n_classes=3, random_state=0)
    model = wrapper(LogisticRegression(max_iter=1000)).fit(X, y)
    assert cb.make_scorer("brier_score")(model, X, y) == pytest.approx(-np.mean((model.predict_proba(X) - y) ** 2))
