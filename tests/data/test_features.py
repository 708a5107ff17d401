"""Conversion of feature columns, and the label leakage check."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import make_binary, make_multiclass, make_segment_data

import calibrant as cb
from calibrant._data.features import validate_feature, validate_features

NOON = datetime.datetime(1970, 1, 2, 12)


@pytest.mark.parametrize(
    ("column", "kind", "value"),
    [
        ([2, None], "number", 2),
        ([Decimal("2.5"), None], "number", 2.5),
        (pd.Series([2, None], dtype="Int64"), "number", 2),
        (pl.Series([2, None]), "number", 2),
        (pd.Series([True, None], dtype="boolean"), "flag", 1),
        (pl.Series([True, None]), "flag", 1),
        ([NOON.date(), None], "date", 1),
        (pl.Series([NOON, None]), "date", 1.5),
        (pd.Series([NOON, None]).dt.tz_localize("Etc/GMT+6"), "date", 1.75),
        (pl.Series([NOON, None]).dt.replace_time_zone("Etc/GMT+6"), "date", 1.75),
    ],
)
def test_validate_feature_with_missing_numeric_value_gives_nan(column, kind, value):
    feature = validate_feature("x", column)
    assert (feature.kind, feature.values[0], np.isnan(feature.values[1])) == (kind, value, True)


@pytest.mark.parametrize(
    "column",
    [
        ["7", None, ""],
        pd.Series(["7", None, np.nan]),
        pd.Series([7, None, None], dtype="category"),
        pl.Series(["7", None, ""]),
        pl.Series(["7", None, None], dtype=pl.Categorical),
        np.array([b"7", b"", b""]),
    ],
)
def test_validate_feature_with_missing_text_gives_empty_level(column):
    feature = validate_feature("x", column)
    assert (feature.kind, [feature.levels[code] for code in feature.values]) == ("text", ["7", "", ""])


def test_find_segments_for_any_table_type_gives_same_result():
    probs, y, X, _, _ = make_segment_data(3000, 1.5)
    tables = X, X.to_pandas(), X.to_arrow(), X.to_dict(as_series=False)
    assert len({str(cb.find_segments(probs, y, table)) for table in tables}) == 1
    assert cb.find_segments(probs, y, X.rows()).segments[0].description.startswith("x0 is BR and x1 is at least")


def test_validate_features_with_per_image_values_repeats_per_pixel():
    (feature,) = validate_features({"site": [1, 2]}, (2, 2, 3))
    assert feature.values.tolist() == [1] * 6 + [2] * 6


@pytest.mark.parametrize(
    "make_leak",
    [
        lambda y: y,
        lambda y: 100.0 - 3 * y,
        lambda y: y == 1,
        lambda y: np.array(["no", "yes", "maybe"])[y],
        lambda y: np.where(np.arange(len(y)) % 3, y, np.nan),
        lambda y: np.where(y == 1, np.arange(len(y)), np.nan),
    ],
)
@pytest.mark.parametrize("dataset", [make_binary(300), make_multiclass(300, 3)])
def test_fit_with_label_copy_as_feature_raises_value_error(make_leak, dataset):
    probs, y, _ = dataset
    with pytest.raises(ValueError, match="'leak' is the outcome, or a copy"):
        cb.Calibrator().fit(probs, y, features={"age": np.arange(300), "leak": make_leak(y)})


def test_leakage_check_with_predictive_feature_passes():
    probs, y, _ = make_binary(300)
    rare_flag = np.where(y & (np.arange(300) % 9 == 0), "flagged", None)
    assert cb.find_segments(probs, y, {"a": y ^ (np.arange(300) % 50 == 0), "b": rare_flag}).pvalue < 0.01
    assert cb.find_segments([0.5] * 4, [0, 1, 0, 1], [0, 1, 0, 1]).segments == []


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": [1, 2, 3]}, "Lengths differ: the feature 'a'"),
        ({}, "no columns"),
        ({"a": pd.Series(pd.to_timedelta([1, 2], unit="D"))}, "durations"),
        ("age", "must be a data frame"),
        (np.zeros((2, 2, 2)), "a column for each feature"),
        (pl.DataFrame({"a": [[1], [2]]}), "one number, date or text"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), "same name"),
        (pd.DataFrame({"a": [1, 2]}, index=[1, 0]), "different orders"),
        (np.zeros((2, 2001)), "above the limit"),
    ],
)
def test_find_segments_with_invalid_features_raises_value_error(features, message):
    with pytest.raises(ValueError, match=message):
        cb.find_segments(pd.Series([0.2, 0.7]), [0, 1], features)
