"""Calibrators whose correction depends on features."""

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_feature_calibrator, make_segment_data
from scipy.special import expit, logit

import calibrant as cb
from calibrant._calibration.crossfit import cross_predict_with_features
from calibrant._data import validate_inputs


def test_features_correct_miscalibrated_segment():
    probs, y, X, _, _ = make_segment_data(8000, 1.5)
    new_probs, _, new_X, in_segment, true_probs = make_segment_data(4000, 1.5, seed=1)
    marginal = cb.Calibrator().fit(probs, y).predict_proba(new_probs)[:, 1]
    conditional = cb.Calibrator().fit(probs, y, features=X).predict_proba(new_probs, features=new_X)[:, 1]
    assert (
        np.abs(conditional - true_probs)[in_segment].mean()
        < 0.07
        < 0.2
        < np.abs(marginal - true_probs)[in_segment].mean()
    )
    assert np.abs(conditional - true_probs).mean() < 0.5 * np.abs(marginal - true_probs).mean()


def test_uninformative_features_give_marginal_calibrator(capfd):
    n_identical = 0
    for seed in range(8):
        probs, y, X, _, _ = make_segment_data(800, 0, seed)
        marginal = cb.Calibrator().fit(probs, y).predict_proba(probs)
        conditional = cb.Calibrator().fit(probs, y, features=X).predict_proba(probs, features=X)
        n_identical += np.array_equal(conditional, marginal)
    assert n_identical >= 6
    id_calibrator = cb.Calibrator().fit(probs, y, features=X["id"])
    assert np.array_equal(id_calibrator.predict_proba(probs, features=X["id"]), marginal)
    assert capfd.readouterr() == ("", "")


def test_small_category_is_shrunk_toward_overall_mean():
    rng = np.random.default_rng(0)
    sizes, shifts = [3000, 3000, 3000, 8], np.array([0.8, -0.8, 0, 0])
    group, probs = np.arange(4).repeat(sizes), make_binary(sum(sizes))[0]
    y = (rng.random(len(group)) < expit(logit(probs) + shifts[group])) | (group == 3)
    calibrator = cb.Calibrator().fit(probs, y, features=np.array(list("abcd"))[group])
    conditional = calibrator.predict_proba([0.5] * 5, features=list("abcde"))[:, 1]
    assert conditional[:3] == pytest.approx(expit(shifts[:3]), abs=0.04)
    assert 0.5 < conditional[3] < 0.9 and conditional[4] == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("k", [2, 3, 40])
def test_saved_calibrator_matches_features_by_name(k, tmp_path):
    calibrator, scores, X = make_feature_calibrator(k)
    expected = calibrator.predict_proba(scores, features=X)
    assert expected.sum(axis=1) == pytest.approx(1)
    calibrator.save(tmp_path / "c.json")
    shuffled = X.select(reversed(X.columns)).with_columns(other=1).to_pandas()
    assert np.array_equal(cb.load(tmp_path / "c.json").predict_proba(scores, features=shuffled), expected)
    all_missing = {name: [None] for name in X.columns}
    assert calibrator.predict_proba(scores[:1], features=all_missing) == pytest.approx(expected[:1])
    as_strings = X.with_columns(pl.col("age", "day").cast(str))
    assert calibrator.predict_proba(scores, features=as_strings) == pytest.approx(expected)
    table = cb.apply_calibrator(calibrator, X.lazy().with_columns(p=scores), "p").collect()
    assert table[:, -1].to_numpy() == pytest.approx(expected[:, -1])


def test_fit_is_independent_of_n_jobs():
    for n in (1500, 21_000):
        probs, y, X, _, _ = make_segment_data(n, 2)
        serial, parallel = (cb.Calibrator(n_jobs=jobs).fit(probs, y, features=X[:, :2]) for jobs in (1, 2))
        assert np.array_equal(serial.predict_proba(probs, features=X), parallel.predict_proba(probs, features=X))


def test_weights_correct_undersampling_and_counts_act_as_samples():
    probs, y, X, in_segment, true_probs = make_segment_data(30_000, 1.5, logit_mean=-3)
    mask = (y == 1) | (np.arange(len(y)) % 5 == 0)
    weighted = cb.Calibrator().fit(probs[mask], y[mask], np.where(y[mask], 1, 5), features=X.filter(mask)[:, :2])
    assert weighted.predict_proba(probs, features=X)[in_segment, 1].mean() == pytest.approx(
        true_probs[in_segment].mean(), rel=0.15
    )
    counted = cb.Calibrator().fit([0.3, 0.3], cb.Counts([2000, 4000], [10_000, 10_000]), features=["a", "b"])
    assert counted.predict_proba([0.3, 0.3], features=["a", "b"])[:, 1] == pytest.approx([0.2, 0.4], abs=0.01)


def test_cluster_random_effect_is_not_fitted():
    rng = np.random.default_rng(0)
    clusters = np.arange(100).repeat(30)
    X, y = rng.normal(size=(100, 3))[clusters], (rng.random(100) < 0.5)[clusters]
    calibrator = cb.Calibrator().fit(np.full(3000, 0.5), y, clusters=clusters, features=X)
    assert calibrator.predict_proba(np.full(3000, 0.5), features=X)[:, 1].std() < 0.08


def test_cross_prediction_does_not_depend_on_held_out_label():
    probs, y, X, _, _ = make_segment_data(600, 2.5)
    before, after = (
        cross_predict_with_features(validate_inputs(probs, labels, {}, features=X), 0).conditional_probs
        for labels in (y, np.append(1 - y[0], y[1:]))
    )
    assert before[0] == after[0] and (before != after).mean() > 0.5


def test_mismatched_features_raise_value_error():
    calibrator, scores, X = make_feature_calibrator()
    for features, message in (
        (None, "Pass features="),
        (X.drop("age"), "lack 'age'"),
        (np.zeros((100, 2)), "2 features here, but 6"),
        (X.with_columns(age=pl.lit("old")), "holds 'old', but was a number"),
        (X.with_columns(country=2), "numbers here, but was fitted on"),
        (X.with_columns(day=3), "a number here, but was a date"),
    ):
        with pytest.raises(ValueError, match=message):
            calibrator.predict_proba(scores, features=features)
    with pytest.raises(ValueError, match="fitted without features"):
        cb.Calibrator().fit([0.2, 0.7], [0, 1]).predict_proba([0.5], features=[1])
    with pytest.raises(ValueError, match="one label at a time"):
        cb.Calibrator(notion="multi-label").fit(np.full((2, 3), 0.5), np.eye(2, 3), features=[1, 2])


def test_missing_value_unseen_in_training_is_imputed_by_median():
    probs, y, X, _, _ = make_segment_data(3000, 2)
    calibrator, ages = cb.Calibrator().fit(probs, y, features=X[:, :2]), [None, X["age"].median(), 75]
    missing, median, old = calibrator.predict_proba([0.4] * 3, features={"country": ["BR"] * 3, "age": ages})[:, 1]
    assert missing == median != old
