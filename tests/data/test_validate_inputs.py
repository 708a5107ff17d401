"""Accepted containers and label types, repair of rounding errors, and the messages for invalid input."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import make_binary, make_multiclass
from scipy.special import logit

import calibrant as cb
from calibrant._data.columns import compute_cluster_keys, is_missing

PROBS, Y = [0.15, 0.25, 0.65, 0.85], [0, 1, 1, 1]
EXPECTED_ECE = (0.15 + 0.75 + 0.35 + 0.15) / 4
MULTICLASS_PROBS = [[0.6, 0.3, 0.1], [0.2, 0.5, 0.3]]


@pytest.mark.parametrize(
    "container",
    [
        list,
        tuple,
        np.array,
        pd.Series,
        pl.Series,
        pd.DataFrame,
        pl.DataFrame,
        lambda values: pd.Series(values).convert_dtypes(),
        lambda values: np.array(values)[:, None],
    ],
)
def test_ece_for_any_container_gives_same_value(container):
    assert cb.ece(container(PROBS), container(Y)) == pytest.approx(EXPECTED_ECE)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        ([False, True, True, True], {}),
        ([0.0, 1.0, 1.0, 1.0], {}),
        (np.array(Y, ">i4"), {}),
        (np.array(Y, np.uint64), {}),
        (["no", "yes", "yes", "yes"], {"classes": ["no", "yes"]}),
        (pd.Categorical(["z", "a", "a", "a"]), {"classes": ["z", "a"]}),
        ([1, 0, 0, 0], {"classes": [1, 0]}),
        ([-1, 1, 1, 1], {"classes": [-1, 1]}),
    ],
)
def test_ece_for_any_label_type_gives_same_value(y, options):
    assert cb.ece(PROBS, y, **options) == pytest.approx(EXPECTED_ECE)


@pytest.mark.parametrize(
    ("probs", "y", "options", "message"),
    [
        ([0.2, np.nan, 0.4], [0, 1, 1], {}, "NaN probability at row 1"),
        ([0.2, None, 0.4], [0, 1, 1], {}, "row 1"),
        (pd.Series([0.2, None], dtype="Float64"), [0, 1], {}, "row 1"),
        ([0.2, 0.3, np.nan], [9, 1, 1], {"ignore_label": 9}, "row 2"),
        ([0.2, -1.5], [0, 1], {}, "row 1.*logits=True"),
        ([20, 85], [0, 1], {}, "percentages"),
        ([0, 1], [0.2, 0.9], {}, "swapped"),
        ([0, 1], MULTICLASS_PROBS, {}, "swapped"),
        (["cat", "dog"], [0.2, 0.9], {}, "swapped"),
        ([0.2, 0.9], [1, 2], {}, "positive class"),
        ([0.2, 0.9], ["a", "b"], {}, "positive class"),
        ([0.2, 0.9], ["a", "c"], {"classes": ["a", "b"]}, "Unknown label 'c'.*row 1"),
        ([0.2, 0.9], [0, None], {}, "Missing label at row 1"),
        ([0.2, 0.9], [0, np.nan], {}, "Missing label at row 1"),
        (MULTICLASS_PROBS, [0, -100], {}, "-100 is outside 0..2 at row 1.*ignore_label"),
        ([[0.5, 0.5, 0], [0.5, 0.3, 0.1]], [0, 1], {}, "sum to 0.9.*row 1"),
        ([[0.5, 0.5], [1.0]], [0, 1], {}, "differ in length"),
        ([[np.inf, 0, 0]], [0], {"logits": True}, "Infinite"),
        (PROBS, [0, 1], {}, "Lengths differ"),
        ([], [], {}, "empty"),
        (PROBS, Y, {"sample_weight": [1, -1, 1, 1]}, "row 1"),
        (PROBS, Y, {"sample_weight": [0, 0, 0, 0]}, "empty"),
        (PROBS, Y, {"sample_weight": [1, 1]}, "Lengths differ"),
        (PROBS, Y, {"bins": 10**7}, "bins"),
        (PROBS, Y, {"strategy": "quantiles"}, "strategy"),
        (PROBS, Y, {"notion": "toplabel"}, "notion"),
        (MULTICLASS_PROBS, [0, 1], {"notion": "full"}, "not defined"),
        (pd.Series(PROBS), pd.Series(Y)[::-1], {}, "different orders"),
        (np.ma.masked_greater(PROBS, 0.8), Y, {}, "masked"),
    ],
)
def test_ece_with_invalid_input_raises_value_error_with_cause(probs, y, options, message):
    with pytest.raises(ValueError, match=message):
        cb.ece(probs, y, **options)


def test_probabilities_with_rounding_errors_are_repaired():
    assert cb.brier_score([-5e-5, 1.00005], [0, 1]) == 0
    probs, y, _ = make_multiclass(k=8)
    for rounded in (probs.round(2), probs.round(4), probs.astype(np.float16)):
        assert cb.brier_score(rounded, y) == pytest.approx(cb.brier_score(probs, y), abs=2e-3)
    with pytest.raises(ValueError, match="sum to"):
        cb.brier_score(probs * 0.99, y)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bins", [5, 10, 20, 50, 100])
def test_bin_edge_in_any_precision_belongs_to_upper_bin(dtype, bins):
    edges = (np.arange(1, bins) / bins).astype(dtype)
    for edge in edges[:: 1 + bins // 20]:
        pair = np.array([np.nextafter(edge, dtype(0)), edge])
        # If both were in one bin, their residuals would partly cancel.
        assert cb.ece(pair, [1, 0], bins=bins) == pytest.approx(0.5, abs=1e-3)


def test_report_with_read_only_arrays_succeeds():
    probs, y, _ = make_multiclass(300)
    for scores, logits in ((probs.round(3), False), (np.log(probs), True), (probs[:, 0].copy(), False)):
        labels = y if scores.ndim == 2 else y == 0
        scores.flags.writeable = labels.flags.writeable = False
        assert cb.report(scores, labels, logits=logits).to_dict()["n"] == 300


def test_metrics_from_logits_match_probabilities():
    for probs, y, _ in (make_binary(), make_multiclass()):
        logits = logit(probs) if probs.ndim == 1 else np.log(probs) + 7
        for metric in (cb.ece, cb.mce, cb.smooth_ece, cb.brier_score, cb.log_loss):
            assert metric(logits, y, logits=True) == pytest.approx(metric(probs, y))
        assert cb.estimate_ce(logits, y, logits=True) == pytest.approx(cb.estimate_ce(probs, y), rel=0.02)
    assert cb.log_loss([-2000.0], [1], logits=True) == 2000


def test_frame_column_names_are_used_as_classes():
    frame = pd.DataFrame(MULTICLASS_PROBS, columns=["z", "a", "m"])
    expected = cb.brier_score(MULTICLASS_PROBS, [0, 2])
    assert cb.brier_score(frame, ["z", "m"]) == expected
    assert cb.brier_score(MULTICLASS_PROBS, np.eye(3)[[0, 2]]) == expected


def test_ece_of_images_matches_flattened_pixels():
    probs, y, _ = make_multiclass(120, 3)
    y[::7] = 255
    images = probs.reshape(4, 5, 6, 3).transpose(0, 3, 1, 2)
    assert cb.ece(images, y.reshape(4, 5, 6), ignore_label=255) == cb.ece(probs[y != 255], y[y != 255])


def test_multi_label_metric_equals_mean_over_labels():
    probs, y, _ = map(np.column_stack, zip(*(make_binary(500, seed=seed) for seed in range(3)), strict=True))
    for metric in (cb.ece, cb.brier_score, cb.log_loss):
        expected = np.mean([metric(probs[:, index], y[:, index]) for index in range(3)])
        assert metric(probs, y, notion="multi-label") == pytest.approx(expected)
    per_label = cb.calibration_error(probs, y, notion="multi-label").per_class
    assert per_label[2].estimate == cb.calibration_error(probs[:, 2], y[:, 2]).estimate


def test_calibration_error_with_too_many_classes_raises_value_error():
    with pytest.raises(ValueError, match="above the limit"):
        cb.calibration_error(np.zeros((2, 30_000)), [0, 1], logits=True)


def test_core_metrics_import_no_heavy_library():
    code = (
        "import sys, calibrant; calibrant.calibration_error([.2, .7], [0, 1]); calibrant.ece([.2], [0]);"
        "print({'scipy', 'sklearn', 'pandas', 'polars', 'torch', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_column_matching_with_ignore_label_uses_column_names():
    probs, y, _ = make_multiclass(50, 3)
    y[3] = -1
    frame = pd.DataFrame(probs)[[2, 0, 1]]
    assert cb.brier_score(frame, y, ignore_label=-1) == pytest.approx(cb.brier_score(probs, y, ignore_label=-1))


def test_cluster_keys_for_equal_ids_of_any_type_are_equal():
    integers = [np.array([7, -3]), np.array([7, -3], np.int8), np.array([7.0, -3]), np.array(["7", "-3"])]
    days = np.array(["2026-01-01", "2026-01-02"], "datetime64[D]")
    timezone_aware = np.array([datetime.datetime.fromisoformat(f"{day}T02:00+02:00") for day in days])
    dates = [days, *(days.astype(dtype) for dtype in ("datetime64[ns]", object, str, "S10")), timezone_aware]
    for columns in (integers, dates):
        assert len({tuple(compute_cluster_keys(column)) for column in columns}) == 1
    assert len(set(compute_cluster_keys(np.array(["a", "b", "A", "7.5", 7, "a"], object)))) == 5


@pytest.mark.parametrize(
    ("value", "expected"), [(np.int64(1), False), (np.float32(0), False), (np.float32("nan"), True), (None, True)]
)
def test_is_missing_for_numpy_scalars_detects_only_nan(value, expected):
    assert is_missing(value) is expected
