"""`CalibratedClassifier`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import make_classification
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC

import calibrant as cb

RECORDED_SPLITS = []


class RecordingClassifier(ClassifierMixin, BaseEstimator):
    """Records its training and test indices, which are the first column of X, in `RECORDED_SPLITS`."""

    def fit(self, X, y):
        self.classes_, self.train_indices_ = np.unique(y), X[:, 0].astype(int)
        return self

    def predict_proba(self, X):
        RECORDED_SPLITS.append((self.train_indices_, X[:, 0].astype(int)))
        return np.full((len(X), 2), 0.5)


@pytest.mark.parametrize("cv", [4, 0.25])
@pytest.mark.parametrize("has_groups", [False, True])
@pytest.mark.parametrize("has_time", [False, True])
def test_splits_are_disjoint_in_samples_groups_and_time(cv, has_groups, has_time):
    RECORDED_SPLITS.clear()
    order = np.random.default_rng(0).permutation(400)
    groups, time = order // 7, order // 3
    options = ({"groups": groups} if has_groups else {}) | ({"time": time} if has_time else {})
    cb.CalibratedClassifier(RecordingClassifier(), cv=cv).fit(np.arange(400)[:, None], order % 2, **options)
    assert len(RECORDED_SPLITS) == (4 if cv == 4 else 1)
    for train, test in RECORDED_SPLITS:
        assert 60 < len(test) < 130
        assert not set(train) & set(test)
        assert not has_groups or not set(groups[train]) & set(groups[test])
        assert not has_time or time[train].max() < time[test].min()


@pytest.mark.parametrize("k", [2, 3])
def test_calibration_reduces_held_out_log_loss(k):
    X, y = make_classification(6000, n_informative=4, n_redundant=12, n_classes=k, random_state=0)
    y, names = np.array(list("cab"))[y], sorted("cab"[:k])
    uncalibrated = GaussianNB().fit(X[:1500], y[:1500])
    before = cb.log_loss(uncalibrated.predict_proba(X[3000:]), y[3000:], classes=names)
    for model in (
        cb.CalibratedClassifier(FrozenEstimator(uncalibrated)),
        cb.CalibratedClassifier(GaussianNB(), cb.TemperatureScaling(), cv=TimeSeriesSplit()),
        cb.CalibratedClassifier(make_pipeline(StandardScaler(), LinearSVC())),
        cb.CalibratedClassifier(RandomForestClassifier(30, random_state=0), cv=0.3),
    ):
        model.fit(X[1500:3000], y[1500:3000], sample_weight=np.ones(1500))
        assert cb.log_loss(model.predict_proba(X[3000:]), y[3000:], classes=names) < before


@pytest.mark.parametrize("estimator", [GaussianNB(), LinearSVC()], ids=str)
@pytest.mark.parametrize("k", [2, 3])
def test_saved_calibrator_reproduces_classifier_predictions(estimator, k, tmp_path):
    X, y = make_classification(400, n_informative=4, n_classes=k, random_state=0)
    model = cb.CalibratedClassifier(estimator).fit(X, np.array(list("cab"), object)[y])
    model.calibrator_.save(tmp_path / "c.json")
    loaded = cb.load(tmp_path / "c.json", kind=cb.Calibrator)
    scores = getattr(model.estimator_, "decision_function" if loaded.logits else "predict_proba")(X)
    assert np.array_equal(loaded.predict_proba(scores), model.predict_proba(X))
    assert np.array_equal(loaded.predict(scores), model.predict(X))


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize("cv", [5, 0.3, [(np.arange(6), np.arange(6, 12))]], ids=str)
@pytest.mark.parametrize(
    "metadata",
    [{}, {"groups": np.arange(12) // 2}, {"time": np.arange(12) // 4}],
    ids=lambda metadata: "".join(metadata),
)
def test_fit_accepts_few_samples_groups_and_times(cv, metadata):
    X, y = np.arange(12)[:, None], [0, 1, 0, 2, 1, 0, 1, 0, 1, 0, 3, 1]
    model = cb.CalibratedClassifier(DummyClassifier(), cv=cv)
    if "time" in metadata and isinstance(cv, list):
        with pytest.raises(ValueError, match="not both"):
            model.fit(X, y, **metadata)
    else:
        assert model.fit(X, y, **metadata).predict_proba(X).shape == (12, 4)


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        ([(np.arange(20), np.arange(15, 30))], None, "a sample on both sides"),
        ([(np.arange(20), np.arange(20, 30))], np.arange(30) % 6, "a group on both sides"),
        ([], None, "too few splits"),
        (0.25, np.arange(30) % 3, "too few splits, samples, groups"),
        ((np.arange(20), np.arange(20, 30)), None, "pairs"),
        ([(np.arange(20), np.arange(20, 31))], None, "under 30"),
    ],
)
def test_invalid_cv_raises_value_error(cv, groups, message):
    with pytest.raises(ValueError, match=message):
        cb.CalibratedClassifier(DummyClassifier(), cv=cv).fit(np.zeros((30, 1)), np.arange(30) % 2, groups=groups)


def make_classes(k, n_samples=300):
    return make_classification(n_samples, 8, n_informative=5, n_classes=k, class_sep=2, random_state=0)


def test_adaboost_accepts_calibrated_classifier():
    X, y = make_classes(2)
    booster = AdaBoostClassifier(cb.CalibratedClassifier(GaussianNB(), cv=2), n_estimators=3).fit(X, y)
    assert len(booster.estimators_) == 3 and booster.score(X, y) > 0.85


@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsClassifier(),
        GridSearchCV(make_pipeline(StandardScaler(), KNeighborsClassifier()), {}, cv=2),
        OneVsRestClassifier(GaussianNB()),
    ],
)
def test_weights_apply_to_calibrator_only_if_classifier_lacks_sample_weight(estimator):
    X, y = np.random.default_rng(0).normal(size=(1000, 2)), np.arange(1000) % 2
    with pytest.warns(UserWarning, match="only the calibrator is weighted"):
        model = cb.CalibratedClassifier(estimator, cb.PlattScaling()).fit(X, y, np.where(y, 3.0, 1.0))
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("cv", [3, 0.3])
def test_precomputed_kernel_matches_linear_kernel(cv):
    X, y = make_classes(3)
    train, test = X[:200], X[200:]
    linear = cb.CalibratedClassifier(SVC(kernel="linear"), cb.VectorScaling(), cv=cv).fit(train, y[:200])
    precomputed = cb.CalibratedClassifier(SVC(kernel="precomputed"), cb.VectorScaling(), cv=cv)
    precomputed.fit(train @ train.T, y[:200])
    assert precomputed.predict_proba(test @ train.T) == pytest.approx(linear.predict_proba(test), abs=1e-3)
    with pytest.raises(ValueError, match="200"):
        precomputed.predict_proba(test @ X.T)


def test_refit_on_an_array_removes_feature_names():
    X, y = make_classes(2)
    model = cb.CalibratedClassifier(GaussianNB()).fit(pd.DataFrame(X, columns=list("abcdefgh")), y)
    assert list(model.feature_names_in_) == list("abcdefgh")
    assert not hasattr(model.fit(X[:, :3], y), "feature_names_in_") and model.n_features_in_ == 3


@pytest.mark.parametrize("k", [3, 4])
def test_one_vs_one_scores_raise_value_error(k):
    (X, y), one_vs_one = make_classes(k), SVC(decision_function_shape="ovo")
    for estimator in (
        one_vs_one,
        make_pipeline(StandardScaler(), one_vs_one),
        GridSearchCV(SVC(), {"decision_function_shape": ["ovo"]}, cv=2),
        FrozenEstimator(SVC(decision_function_shape="ovo").fit(X, y)),
    ):
        with pytest.raises(ValueError, match='Set decision_function_shape="ovr"'):
            cb.CalibratedClassifier(estimator, cv=2).fit(X, y)
    assert cb.CalibratedClassifier(one_vs_one).fit(X, y == 0).score(X, y == 0) > 0.9


def test_missing_training_class_raises_and_preserves_previous_fit():
    X, y = make_classes(3)
    order, model = np.argsort(y), cb.CalibratedClassifier(GaussianNB(), cv=KFold(2)).fit(X, y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match="cv leaves class 'a' out of the training set"):
        model.fit(X[order], np.array(list("abc"))[y[order]])
    assert np.array_equal(model.predict(X), expected)


def test_late_class_is_calibrated_on_splits_that_contain_the_class():
    X, y = make_classes(3, 1500)
    time = np.random.default_rng(0).integers(np.where(y == 2, 30, 0), 100)
    model = cb.CalibratedClassifier(GaussianNB(), cb.TemperatureScaling()).fit(X, y, time=time)
    assert cb.log_loss(model.predict_proba(X), y) < 1.1 * cb.log_loss(model.estimator_.predict_proba(X), y)
