"""A fit does not depend on the order of its samples or of its class columns."""

import numpy as np
import pytest
from samples import make_binary, make_multiclass, make_segment_data

import calibrant as cb

SAMPLE_ORDER = np.random.default_rng(0).permutation(1500)


@pytest.mark.parametrize("n_classes", [3, 12])
@pytest.mark.parametrize("has_features", [False, True])
def test_multiclass_fit_is_invariant_to_sample_and_class_order(n_classes, has_features):
    probs, y, _ = make_multiclass(1500, n_classes, bias=1)
    rng = np.random.default_rng(1)
    sites, class_order = rng.choice(list("abcd"), 1500), np.roll(np.arange(n_classes), 1)
    y = np.where((sites == "a") & (rng.random(1500) < 0.5), 0, y)

    def build_features(indices):
        return {"site": sites[indices], "x": np.arange(1500)[indices] % 17} if has_features else None

    original = cb.Calibrator().fit(probs, y, features=build_features(slice(None)))
    reordered = cb.Calibrator().fit(
        probs[SAMPLE_ORDER][:, class_order],
        np.argsort(class_order)[y[SAMPLE_ORDER]],
        features=build_features(SAMPLE_ORDER),
    )
    assert not has_features or any(original.feature_map_.corrections)
    expected = original.predict_proba(probs, features=build_features(slice(None)))[:, class_order]
    actual = reordered.predict_proba(probs[:, class_order], features=build_features(slice(None)))
    assert actual == pytest.approx(expected, abs=1e-6)


def test_binary_fit_with_features_is_invariant_to_sample_order():
    probs, y, features, _, _ = make_segment_data(1500, 2)
    original = cb.Calibrator().fit(probs, y, features=features)
    reordered = cb.Calibrator().fit(probs[SAMPLE_ORDER], y[SAMPLE_ORDER], features=features[SAMPLE_ORDER])
    assert any(original.feature_map_.corrections)
    expected = original.predict_proba(probs, features=features)
    assert reordered.predict_proba(probs, features=features) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("decimals", [2, 15])
def test_binary_fit_is_invariant_to_class_order(decimals):
    probs, y, _ = make_binary(1500)
    probs = probs.round(decimals)
    expected = cb.Calibrator().fit(probs, y).predict_proba(probs)
    actual = cb.Calibrator().fit((1 - probs).round(decimals), 1 - y).predict_proba(1 - probs)[:, ::-1]
    assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("decimals", [2, 12])
def test_binary_fit_with_features_is_invariant_to_class_order(decimals):
    probs, y, features, _, _ = make_segment_data(1500, 2)
    columns = np.column_stack([1 - probs, probs]).round(decimals)
    original = cb.Calibrator().fit(columns, y, features=features)
    swapped = cb.Calibrator().fit(columns[:, ::-1], 1 - y, features=features)
    assert any(original.feature_map_.corrections)
    expected = original.predict_proba(columns, features=features)[:, ::-1]
    assert swapped.predict_proba(columns[:, ::-1], features=features) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("outcome", ["counts", "soft_labels"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_fit_of_aggregated_outcomes_is_invariant_to_sample_order(outcome, n_classes):
    rng = np.random.default_rng(2)
    probs = rng.dirichlet(np.full(n_classes, 3), 40)[rng.integers(40, size=1500)]
    sites = rng.choice(list("abc"), 1500)
    true_probs = np.where((sites == "a")[:, None], (probs + np.eye(n_classes)[0]) / 2, probs)
    counts = rng.multinomial(30 if outcome == "counts" else 3, true_probs)

    def fit_and_predict(order):
        y = cb.Counts(counts[order]) if outcome == "counts" else cb.SoftLabels(counts[order] / 3)
        calibrator = cb.Calibrator().fit(probs[order], y, features={"site": sites[order]})
        return calibrator.predict_proba(probs, features={"site": sites})

    expected = fit_and_predict(slice(None))
    assert np.abs(expected - true_probs).mean() < 0.4 * np.abs(probs - true_probs).mean()
    assert fit_and_predict(SAMPLE_ORDER) == pytest.approx(expected, abs=1e-6)
