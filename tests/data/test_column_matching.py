"""Columns are matched to classes by name, in metrics, calibrators and data frame engines."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb

PROBS, Y, _ = make_multiclass(400, 3, bias=1)
EXPECTED_BRIER = cb.brier_score(PROBS, Y)
ANIMALS = np.array(["cat", "cow", "sea lion"])
PERMUTATION = [2, 0, 1]


def make_frame(names, order=PERMUTATION, values=PROBS):
    """Return `values` as a frame with one of `names` per class, and the columns permuted by `order`."""
    return pd.DataFrame(values[:, order], columns=[names[index] for index in order])


@pytest.mark.parametrize(
    ("probs", "y", "options"),
    [
        (make_frame(ANIMALS), pd.get_dummies(ANIMALS[Y]), {}),
        (make_frame(["p_cat", "p_cow", "p_sea_lion"]), pd.get_dummies(ANIMALS[Y], prefix="is"), {}),
        (make_frame(["p_cat", "p_cow", "p_sea_lion"]), ANIMALS[Y], {}),
        (make_frame(["p0", "p1", "p2"]), Y, {}),
        (make_frame(["0", "1", "2"]), Y, {}),
        (make_frame(["p1", "p2", "p3"]), Y + 1, {}),
        (make_frame(ANIMALS), ANIMALS[Y], {"classes": ANIMALS}),
        (make_frame([0, 1, 2]), pd.get_dummies(Y), {}),
        (pl.from_pandas(make_frame(ANIMALS)), pl.Series(ANIMALS[Y]).to_dummies(), {}),
        (pa.Table.from_pandas(make_frame(ANIMALS)), ANIMALS[Y], {}),
        (PROBS, pd.get_dummies(Y)[PERMUTATION], {}),
        (PROBS, pd.get_dummies(ANIMALS[Y])[ANIMALS[PERMUTATION]], {"classes": ANIMALS}),
        (pd.DataFrame(PROBS[:, PERMUTATION]), Y, {"classes": PERMUTATION}),
        (make_frame(["p1", "p2", "p3"], [0, 1, 2]), Y, {}),
    ],
    ids=range(14),
)
def test_permuted_columns_with_class_names_are_reordered(probs, y, options):
    assert cb.brier_score(probs, y, **options) == pytest.approx(EXPECTED_BRIER)
    fitted = cb.VectorScaling(**options).fit(probs, y)
    expected = cb.VectorScaling().fit(PROBS, Y).predict_proba(PROBS)
    assert np.sort(fitted.predict_proba(probs)) == pytest.approx(np.sort(expected), abs=1e-3)


def test_brier_score_with_conflicting_column_names_raises_value_error():
    with pytest.raises(ValueError, match="order of their numbers"):
        cb.brier_score(make_frame(["p1", "p2", "p3"]), Y)
    with pytest.raises(ValueError, match="differ from"):
        cb.brier_score(make_frame(["cat", "cow", "dog"]), pd.get_dummies(ANIMALS[Y]))


def test_multi_label_columns_are_matched_by_name():
    probs, y, _ = map(np.column_stack, zip(*(make_binary(200, seed=seed) for seed in range(3)), strict=True))
    actual = cb.ece(make_frame(ANIMALS, values=probs), make_frame(ANIMALS, [1, 2, 0], y), notion="multi-label")
    assert actual == pytest.approx(cb.ece(probs, y, notion="multi-label"))


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_frame_engines_with_permuted_columns_match_by_name(convert_frame):
    probs, one_hot = make_frame(ANIMALS).add_prefix("p_"), pd.get_dummies(ANIMALS[Y], prefix="is")
    table = convert_frame(pd.concat([probs, one_hot], axis=1).assign(y=ANIMALS[Y]))
    prob_columns, label_columns = list(probs.columns), list(one_hot.columns)
    for label in ("y", label_columns, cb.Counts(label_columns), cb.SoftLabels(label_columns)):
        assert cb.accumulate(table, prob_columns, label).brier_score() == pytest.approx(EXPECTED_BRIER)
    fitted = cb.VectorScaling(classes=ANIMALS).fit(PROBS, ANIMALS[Y])
    output = cb.apply_calibrator(fitted, table, prob_columns)
    assert np.asarray(output["calibrated_cow"]) == pytest.approx(fitted.predict_proba(PROBS)[:, 1])


def test_frame_engines_with_integer_column_names_match_by_name():
    table = make_frame([0, 1, 2]).assign(y=Y).rename(columns={"y": 9})
    assert cb.accumulate(table, PERMUTATION, 9).brier_score() == pytest.approx(EXPECTED_BRIER)
    fitted = cb.VectorScaling().fit(PROBS, Y)
    output = cb.apply_calibrator(fitted, table, PERMUTATION)
    assert output["calibrated_0"].to_numpy() == pytest.approx(fitted.predict_proba(PROBS)[:, 0])


def test_calibrator_with_only_negative_class_column_raises_value_error():
    probs, y, _ = make_binary(200)
    table = pd.DataFrame({"ham": 1 - probs, "spam": probs})
    fitted = cb.PlattScaling().fit(table, np.array(["ham", "spam"])[y])
    assert fitted.predict_proba(table[["spam"]]) == pytest.approx(fitted.predict_proba(table))
    for call in (lambda: fitted.predict_proba(table[["ham"]]), lambda: fitted.to_sql("ham")):
        with pytest.raises(ValueError, match="probability of 'spam'"):
            call()
