"""Compatibility with scikit-learn's scorers, searches, pipelines and metadata routing."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import make_binary
from sklearn import config_context
from sklearn.compose import ColumnTransformer
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import calibrant as cb

X, Y = make_classification(400, 5, random_state=0)
WEIGHTS = np.where(Y, 1.0, 6.0)


class EvalSetClassifier(LogisticRegression):
    """Asserts that `fit` receives all 50 samples of the evaluation set."""

    def fit(self, X, y, eval_set=None):
        assert len(eval_set[0][1]) == 50
        return super().fit(X, y)


def test_scorers_with_unsorted_classes_match_roc_auc():
    probs, y, _ = make_binary(2000)
    labels = np.where(y, "no", "yes")
    calibrator = cb.PlattScaling(classes=["yes", "no"]).fit(probs, labels)
    assert (list(calibrator.classes_), calibrator.score_classes_) == (["no", "yes"], ["yes", "no"])
    assert get_scorer("roc_auc")(calibrator, probs, labels) == pytest.approx(roc_auc_score(y, probs))
    assert cb.make_scorer("auroc")(calibrator, probs, labels) == pytest.approx(roc_auc_score(y, probs))


def test_eval_set_reaches_classifier_unsplit():
    model = cb.CalibratedClassifier(EvalSetClassifier()).fit(X, Y, eval_set=[(X[:50], Y[:50])])
    assert model.score(X, Y) > 0.8


def test_transform_output_config_reaches_worker_threads():
    by_name = ColumnTransformer([("selected", "passthrough", ["a", "b"])])
    with config_context(transform_output="pandas"):
        model = cb.CalibratedClassifier(make_pipeline(StandardScaler(), by_name, LogisticRegression()), n_jobs=2)
        frame = pd.DataFrame(X, columns=list("abcde"))
        assert model.fit(frame, Y).predict_proba(frame).shape == (400, 2)


def test_list_of_splits_matches_splitter():
    actual = cb.CalibratedClassifier(LogisticRegression(), cv=list(KFold(3).split(X))).fit(X, Y)
    expected = cb.CalibratedClassifier(LogisticRegression(), cv=KFold(3)).fit(X, Y)
    assert np.array_equal(actual.predict_proba(X), expected.predict_proba(X))


def test_routed_weights_and_groups_reach_fit_and_score():
    groups = np.arange(400) // 10
    train, test = next(GroupKFold(2).split(X, Y, groups))
    unrouted = cb.CalibratedClassifier(LogisticRegression())
    unrouted.fit(X[train], Y[train], sample_weight=WEIGHTS[train], groups=groups[train])
    with config_context(enable_metadata_routing=True):
        model = cb.CalibratedClassifier(LogisticRegression().set_fit_request(sample_weight=True))
        scorer = cb.make_scorer("brier_score").set_score_request(sample_weight=True)
        params = {"sample_weight": WEIGHTS, "groups": groups}
        scores = cross_validate(model, X, Y, cv=GroupKFold(2), scoring=scorer, params=params, error_score="raise")
    expected = cb.brier_score(unrouted.predict_proba(X[test]), Y[test], sample_weight=WEIGHTS[test])
    assert scores["test_score"][0] == pytest.approx(-expected)
    assert isinstance(scorer, Hashable)


def test_scorer_requests_weights_as_scikit_learn_scorers_do():
    scoring = {"calibrant": cb.make_scorer("brier_score"), "reference": "neg_brier_score"}
    params = {"sample_weight": WEIGHTS}
    with config_context(enable_metadata_routing=True):
        scores = cross_validate(LogisticRegression(), X, Y, scoring=scoring, params=params, error_score="raise")
        with config_context(enable_metadata_auto_requests=False), pytest.raises(ValueError, match="sample_weight"):
            classifier = LogisticRegression().set_fit_request(sample_weight=True)
            cross_validate(classifier, X, Y, scoring=scoring["calibrant"], params=params, error_score="raise")
        scoring["calibrant"].set_score_request(sample_weight=False)
        unweighted = cross_validate(LogisticRegression(), X, Y, scoring=scoring, params=params, error_score="raise")
    assert scores["test_calibrant"] == pytest.approx(scores["test_reference"])
    assert unweighted["test_calibrant"] != pytest.approx(scores["test_reference"])


@pytest.mark.parametrize("declined_by_calibrator", [False, True])
def test_declined_weights_reach_only_wrapped_classifier(declined_by_calibrator):
    weighted = LogisticRegression().fit(X, Y, sample_weight=WEIGHTS)
    with config_context(enable_metadata_routing=True):
        model = cb.CalibratedClassifier(LogisticRegression(), cb.PlattScaling())
        (model.calibrator if declined_by_calibrator else model).set_fit_request(sample_weight=False)
        model.fit(X, Y, sample_weight=WEIGHTS)
    assert model.estimator_.coef_ == pytest.approx(weighted.coef_)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(Y.mean(), abs=0.02)
    assert weighted.predict_proba(X)[:, 1].mean() < Y.mean() - 0.05


def test_routed_groups_reach_a_wrapped_search():
    search = GridSearchCV(LogisticRegression(), {"fit_intercept": [False, True]}, cv=GroupKFold(2))
    with config_context(enable_metadata_routing=True):
        model = cb.CalibratedClassifier(search, cv=2).fit(X, Y, groups=np.arange(400) // 10)
    assert model.score(X, Y) > 0.8


@pytest.mark.parametrize(("container", "frame_type"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output_names_class_columns(container, frame_type):
    probs, y, _ = make_binary(300)
    pipeline = make_pipeline(cb.PlattScaling(classes=["no", "yes"])).set_output(transform=container)
    output = pipeline.fit_transform(probs[:, None], np.where(y, "yes", "no"))
    assert (type(output), list(output.columns)) == (frame_type, ["calibrated_no", "calibrated_yes"])
    assert np.array_equal(output.to_numpy(), pipeline.predict_proba(probs))


def test_features_reach_fit_transform_score_and_scorers():
    probs, y, _ = make_binary(2000)
    features = pd.DataFrame({"site": np.arange(2000) % 2})
    y = y * features["site"].to_numpy()
    calibrator = cb.Calibrator().fit(probs, y, features=features)
    expected = calibrator.predict_proba(probs, features=features)
    assert np.array_equal(cb.Calibrator().fit_transform(probs, y, features=features), expected)
    assert calibrator.score(probs, y, features=features) == np.mean(expected.argmax(axis=1) == y)
    scorer, split = cb.make_scorer("brier_score"), [(np.arange(2000), np.arange(2000))]
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(cb.Calibrator())
        scores = cross_validate(
            pipeline, probs, y, scoring=scorer, cv=split, params={"features": features}, error_score="raise"
        )
        stacked = make_pipeline(cb.Calibrator(), LogisticRegression()).fit(probs, y, features=features)
        assert stacked.score(probs, y, features=features) == LogisticRegression().fit(expected, y).score(expected, y)
    assert scores["test_score"][0] == pytest.approx(-np.mean((expected[:, 1] - y) ** 2))
