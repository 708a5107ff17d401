"""`Accumulator` gives the in-memory results for any batching, in bounded memory."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import draw_labels, make_binary, make_dataset, make_multiclass

import calibrant as cb


def accumulate_batches(probs, y, batch_size, weights=None, clusters=None, **options):
    accumulator = cb.Accumulator(**options)
    for start in range(0, len(y), batch_size):
        batch = slice(start, start + batch_size)
        batch_weights, batch_clusters = (None if column is None else column[batch] for column in (weights, clusters))
        accumulator.update(probs[batch], y[batch], sample_weight=batch_weights, clusters=batch_clusters)
    return accumulator


@pytest.mark.parametrize(
    ("n_classes", "notion"), [(2, "full"), (2, "top-label"), (4, "top-label"), (4, "class-wise"), (20, "class-wise")]
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_accumulator_for_every_notion_matches_in_memory_results(n_classes, notion, is_weighted):
    probs, y, _ = make_dataset(n_classes, 6000)
    weights = np.random.default_rng(0).lognormal(size=6000) if is_weighted else None
    accumulator = accumulate_batches(probs, y, 777, weights)
    options = {"notion": notion, "sample_weight": weights}
    for name in ("ece", "mce", "brier_score", "log_loss"):
        expected = getattr(cb, name)(probs, y, **options)
        assert getattr(accumulator, name)(notion=notion) == pytest.approx(expected, rel=1e-10)
    actual, expected = accumulator.calibration_error(notion=notion), cb.calibration_error(probs, y, **options)
    for name in ("estimate", "low", "high"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-3)
    assert actual.vece == pytest.approx(expected.vece, rel=0.2)
    curve = accumulator.reliability(notion=notion).to_frame()["observed"].to_numpy()
    assert curve == pytest.approx(cb.reliability(probs, y, **options).to_frame()["observed"].to_numpy(), abs=1e-3)


def test_calibrator_from_batches_matches_fit_and_reduces_error():
    probs, y, _ = make_binary(5000)
    expected = cb.Calibrator().fit(probs, y).predict_proba(probs)
    assert accumulate_batches(probs, y, 300).calibrator().predict_proba(probs) == pytest.approx(expected, abs=1e-6)
    probs, y, true_probs = make_multiclass(5000)
    accumulator = accumulate_batches(np.log(probs), y, 300, logits=True)
    for notion in ("full", "class-wise"):
        calibrated = accumulator.calibrator(notion=notion).predict_proba(np.log(probs))
        assert np.abs(calibrated - true_probs).mean() < np.abs(probs - true_probs).mean() / 3


def test_calibration_error_after_shuffle_merge_and_save_is_identical(tmp_path):
    probs, y, true_probs = make_multiclass(5000, 1000)
    order = np.random.default_rng(0).permutation(5000)
    expected = accumulate_batches(probs, y, 5000, notions="full").calibration_error()
    first = accumulate_batches(probs[order[:2000]], y[order[:2000]], 64, notions="full")
    second = accumulate_batches(probs[order[2000:]], y[order[2000:]], 999, notions="full")
    second.save(tmp_path / "a.json")
    assert pickle.loads(pickle.dumps(first)).merge(cb.load(tmp_path / "a.json")).calibration_error() == expected
    assert (expected.n, expected.effective_n) == (5000, 3000)
    assert expected.low < np.abs(true_probs - probs).sum(axis=1).mean() < expected.high


def test_calibration_error_with_duplicate_samples_is_unbiased():
    rng = np.random.default_rng(0)
    probs = np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1]])[rng.integers(2, size=400_000)]
    y = draw_labels(0.7 * probs + 0.1, rng)
    true_error = np.abs(0.1 - 0.3 * probs).sum(axis=1).mean()
    result = accumulate_batches(probs, y, 5000, notions="full").calibration_error()
    assert result.estimate == pytest.approx(true_error, rel=0.03)


def test_pickle_size_with_more_samples_is_constant():
    probs, y, _ = make_binary(200_000)
    small, large = (accumulate_batches(probs[:n], y[:n], 10_000) for n in (10_000, 200_000))
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 100


def test_update_with_invalid_batch_leaves_state_unchanged():
    accumulator = cb.Accumulator(ignore_label=255).update([0.2, 0.7], [0, 1]).update([], []).update([0.5], [255])
    with pytest.raises(ValueError, match="NaN"):
        accumulator.update([0.5, np.nan], [0, 1])
    with pytest.raises(ValueError, match="same columns"):
        accumulator.update([[0.2, 0.3, 0.5]], [0])
    assert (accumulator.n, accumulator.ece()) == (2, pytest.approx(0.25))


def test_accumulator_with_incompatible_options_or_no_samples_raises():
    with pytest.raises(ValueError, match="bins is 15 in one and 10"):
        cb.Accumulator().update([0.2, 0.7], [0, 1]).merge(cb.Accumulator(bins=10))
    with pytest.raises(ValueError, match="no rows"):
        cb.Accumulator().ece()
    with pytest.raises(ValueError, match="not accumulated"):
        cb.Accumulator(notions="top-label").update([[0.2, 0.3, 0.5]], [0]).calibration_error()


def test_accumulator_with_multi_label_matches_in_memory_results():
    probs, y, _ = (column.reshape(-1, 3) for column in make_binary(3000))
    accumulator = accumulate_batches(probs, y, 100, notions="multi-label")
    assert accumulator.ece() == pytest.approx(cb.ece(probs, y, notion="multi-label"))
    assert accumulator.brier_score() == pytest.approx(cb.brier_score(probs, y, notion="multi-label"))
    expected = cb.calibration_error(probs, y, notion="multi-label")
    assert accumulator.calibration_error().estimate == pytest.approx(expected.estimate)


@pytest.mark.parametrize(("n_classes", "notion"), [(2, "full"), (3, "top-label"), (3, "class-wise"), (3, "full")])
@pytest.mark.parametrize("n_clusters", [12, 3000])
def test_accumulator_with_clusters_across_batches_matches_in_memory_results(n_classes, notion, n_clusters, tmp_path):
    probs, y, _ = make_dataset(n_classes, n_clusters)
    ids = np.random.default_rng(0).permutation(np.arange(n_clusters).repeat(12_000 // n_clusters))
    probs, y, clusters = probs[ids], y[ids], np.char.add("user ", ids.astype(str))
    accumulate_batches(probs[:5000], y[:5000], 999, clusters=clusters[:5000]).save(tmp_path / "a.json")
    accumulator = accumulate_batches(probs[5000:], y[5000:], 2500, clusters=clusters[5000:])
    actual = accumulator.merge(cb.load(tmp_path / "a.json")).calibration_error(notion=notion)
    expected = cb.calibration_error(probs, y, notion=notion, clusters=clusters)
    tolerance = 0.1 if (n_classes, notion) == (3, "full") else 1e-6  # the multiclass fit depends on the sample order
    assert (actual.effective_n, actual.high) == pytest.approx((expected.effective_n, expected.high), rel=tolerance)
    assert actual.effective_n < 1.1 * n_clusters


def test_vece_with_duplicated_clusters_has_no_leakage_between_folds():
    vece_values = []
    for seed in range(30):
        probs, y, _ = (column.repeat(50) for column in make_binary(60, slope=1, seed=seed))
        result = accumulate_batches(probs, y, 700, clusters=np.arange(3000) // 50).calibration_error()
        vece_values.append(result._unclipped_vece)
    assert np.mean(vece_values) < 0.02  # about 0.2 if the duplicates are in different folds


def test_pickle_size_with_more_clusters_is_bounded():
    probs, y, _ = make_binary(200_000)
    small, large = (accumulate_batches(probs[:n], y[:n], 10_000, clusters=np.arange(n)) for n in (10_000, 200_000))
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 100


def test_accumulator_with_single_or_inconsistent_clusters_raises():
    accumulator = cb.Accumulator().update([0.2, 0.7], [0, 1], clusters=["a", "a"])
    with pytest.raises(ValueError, match="one cluster"):
        accumulator.calibration_error()
    with pytest.raises(ValueError, match="every batch or none"):
        accumulator.update([0.5], [1])
    with pytest.raises(ValueError, match="every batch or none"):
        accumulator.merge(cb.Accumulator().update([0.5], [1]))
    with pytest.raises(ValueError, match="independent"):
        accumulator.ece(norm="rms", debiased=True)
    assert accumulator.update([0.5], [1], clusters=["b"]).calibration_error().n == 3


@pytest.mark.parametrize("n_classes", [2, 3])
def test_accumulator_with_concurrent_threads_loses_no_batch(n_classes):
    probs, y, _ = make_dataset(n_classes, 8000)
    accumulator, switch_interval = cb.Accumulator(), sys.getswitchinterval()

    def add_batch(indices):
        if indices[0] % 80:  # alternate between update and merge
            return accumulator.update(probs[indices], y[indices]).ece()
        return accumulator.merge(cb.Accumulator().update(probs[indices], y[indices]))

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add_batch, np.arange(8000).reshape(200, 40)))
    finally:
        sys.setswitchinterval(switch_interval)
    expected = cb.Accumulator().update(probs, y)
    assert (accumulator.n, accumulator.brier_score()) == (8000, pytest.approx(expected.brier_score()))
    assert accumulator.calibration_error().estimate == pytest.approx(expected.calibration_error().estimate)


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_accumulator_after_copy_or_input_mutation_is_unchanged(make_copy):
    probs, y, _ = make_multiclass(400)
    original = cb.Accumulator().update(probs, y)
    before = original.calibration_error()
    assert make_copy(original).update(probs, y).n == 800
    probs[:], y[:] = 0.25, 0
    assert original.calibration_error() == before
    original.reset()
    assert original.n == 0


def test_log_loss_above_model_class_limit_is_computed():
    logits = np.zeros((3, 30_000))
    assert cb.Accumulator(logits=True).update(logits, [0, 1, 2]).log_loss() == pytest.approx(np.log(30_000))
    assert cb.log_loss(logits, [0, 1, 2], logits=True) == pytest.approx(np.log(30_000))


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("logits", [False, True])
def test_update_with_reused_small_arrays_counts_every_batch(n_classes, logits):
    rng = np.random.default_rng(n_classes)
    probs, y = rng.dirichlet(np.ones(n_classes), 8800), rng.integers(n_classes, size=8800)
    scores, weights = np.log(probs) if logits else probs, np.ones(len(y))
    accumulator, buffer, labels = cb.Accumulator(logits=logits), np.empty((8, n_classes)), np.empty(8, int)
    for start in range(0, len(y), 8):
        buffer[:], labels[:] = scores[start : start + 8], y[start : start + 8]
        is_weighted = start % 400 == 8
        weights[start : start + 8] += is_weighted
        accumulator.update(buffer, labels, sample_weight=np.full(8, 2.0) if is_weighted else None)
    assert accumulator.n == len(y)
    assert accumulator.brier_score() == pytest.approx(cb.brier_score(probs, y, sample_weight=weights), rel=1e-12)


@pytest.mark.parametrize(
    ("probs", "y", "message"),
    [
        ([[0.2, 0.3, np.nan]], [0], "NaN"),
        ([[0.2, 0.3, 0.9]], [0], "sum to"),
        ([[0.2, 0.3, 0.5]], [3], "outside"),
        ([[0.2, 0.3, 0.5]], [-1], "outside"),
        ([[0.5, 0.5]], [0], "classes"),
        ([[0.2, 0.3, 0.5]], [0, 1], "Lengths"),
    ],
)
def test_update_with_invalid_small_batch_raises_immediately(probs, y, message):
    accumulator = cb.Accumulator()
    for _ in range(4):
        accumulator.update(np.array([[0.2, 0.3, 0.5]]), np.array([2]))
    with pytest.raises(ValueError, match=message):
        accumulator.update(np.array(probs), np.array(y))
    assert accumulator.n == 4
