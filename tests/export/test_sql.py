"""SQL exports, executed in each supported database."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
from databases import open_memory_database
from samples import CALIBRATOR_CLASSES, make_binary, make_feature_calibrator, make_fitted_calibrator
from scipy.special import expit, logit

import calibrant as cb

pytestmark = pytest.mark.xdist_group("servers")
INJECTION_NAME = 'p"`); DROP TABLE scores; --{}'


@pytest.mark.parametrize("logits", [False, True])
def test_to_sql_for_every_binary_calibrator_matches_python_or_gives_null(database, logits):
    calibrators = [make_fitted_calibrator(calibrator_class, 2, logits)[0] for calibrator_class in CALIBRATOR_CLASSES]
    extremes = [-1e30, -760] if logits else [1e-300, 1e-200]
    new_scores = np.append(make_fitted_calibrator(cb.PlattScaling, 2, logits)[1][-60:], extremes)
    expressions = [calibrator.to_sql(INJECTION_NAME, dialect=database.dialect) for calibrator in calibrators]
    result = database.select(expressions, pl.DataFrame({INJECTION_NAME: [*new_scores, None]}))
    expected = np.column_stack([calibrator.predict_proba(new_scores)[:, 1] for calibrator in calibrators])
    assert result[:-1] == pytest.approx(expected, abs=1e-7)
    assert np.isnan(result[-1]).all()
    if not logits:
        assert np.isnan(database.select(expressions, pl.DataFrame({INJECTION_NAME: [1e200, -0.1]}))).all()


@pytest.mark.parametrize(
    ("calibrator_class", "n_classes", "logits"), [(cb.TemperatureScaling, 5, True), (cb.PriorShift, 3, False)]
)
def test_to_sql_for_multiclass_calibrator_matches_python(database, calibrator_class, n_classes, logits):
    calibrator, new_scores = make_fitted_calibrator(calibrator_class, n_classes, logits)
    names = [f"p {column}" for column in range(n_classes)]
    result = database.select(calibrator.to_sql(names, dialect=database.dialect), pl.DataFrame(new_scores[-40:], names))
    assert result == pytest.approx(calibrator.predict_proba(new_scores[-40:]), abs=1e-7)


def test_to_sql_with_every_feature_type_matches_python(database):
    calibrator, scores, X = make_feature_calibrator()
    if database.dialect == "spark":
        with pytest.raises(ValueError, match="Use apply_calibrator"):
            calibrator.to_sql("p", dialect="spark")
        return
    # "br" is an unknown level, which a case-insensitive comparison would confuse with "BR".
    X = X.with_columns(pl.when(pl.int_range(100) == 9).then(pl.lit("br")).otherwise("country").alias("country"))
    result = database.select([calibrator.to_sql("p", dialect=database.dialect)], X.with_columns(p=scores))
    assert result[:, 0] == pytest.approx(calibrator.predict_proba(scores, features=X)[:, 1], abs=1e-6)


def test_to_sql_without_dialect_is_correct_or_syntax_error(database):
    calibrator, new_scores = make_fitted_calibrator(cb.IsotonicCalibration, 2, False)
    expressions, frame = [calibrator.to_sql("score")], pl.DataFrame({"score": new_scores})
    if database.dialect in ("mysql", "spark"):
        with pytest.raises(Exception, match=r"(?i)syntax"):
            database.select(expressions, frame)
        expressions = [calibrator.to_sql("score", quote="`")]
    result = database.select(expressions, frame)
    assert result[:, 0] == pytest.approx(calibrator.predict_proba(new_scores)[:, 1], abs=1e-7)


def test_to_sql_with_very_steep_segments_keeps_precision(database):
    scores = np.repeat(0.5 + 1e-12 * np.arange(150), 150)
    calibrator = cb.IsotonicCalibration().fit(scores, np.arange(150 * 150) % 150 < np.arange(150).repeat(150))
    new_scores = 0.5 + 1e-12 * np.linspace(-1, 151, 50)
    result = database.select([calibrator.to_sql("p", dialect=database.dialect)], pl.DataFrame({"p": new_scores}))
    assert result[:, 0] == pytest.approx(calibrator.predict_proba(new_scores)[:, 1], abs=1e-7)


@pytest.mark.parametrize("logits", [False, True])
def test_to_sql_after_million_samples_is_under_8_kb(logits):
    probs, _, _ = make_binary(1_000_000)
    true_probs = expit(logit(probs) + 0.3 * np.sin(3 * logit(probs)))
    scores = logit(probs) if logits else probs
    calibrator = cb.Calibrator(logits=logits).fit(scores, np.random.default_rng(1).random(len(probs)) < true_probs)
    assert len(calibrator.to_sql("predicted_probability")) < 8000
    assert np.abs(calibrator.predict_proba(scores)[:, 1] - true_probs).mean() < 0.003


def test_to_sql_with_unsupported_options_raises():
    calibrator = make_fitted_calibrator(cb.PlattScaling, 2, False)[0]
    with pytest.raises(ValueError, match="ONNX"):
        make_fitted_calibrator(cb.Calibrator, 3, False)[0].to_sql(["a", "b", "c"])
    with pytest.raises(ValueError, match="dialect must be one of"):
        calibrator.to_sql("p", dialect="oracle")
    with pytest.raises(ValueError, match="mutually exclusive"):
        calibrator.to_sql("p", dialect="mysql", quote="`")
    with pytest.raises(ValueError, match="Pass a dialect"):
        make_feature_calibrator()[0].to_sql("p", quote="`")


@pytest.mark.parametrize(
    "formula",
    [
        np.tanh,
        np.add.accumulate,
        lambda x: np.clip(x, 0, 1),
        lambda x: x if x > 0 else -x,
        lambda x: x[::-1],
        lambda x: x.clip(0),
        lambda x: np.exp(x, where=True),
    ],
)
def test_to_sql_with_untraceable_operation_raises(formula):
    with pytest.raises(ValueError, match="cannot be exported"):
        cb.PlattScaling().set_map(formula, [0, 1]).to_sql("p")


def test_to_sql_with_timestamp_feature_compares_in_utc():
    timestamps = pl.datetime_range(datetime(2026, 3, 1), datetime(2026, 3, 3), "1m", time_zone="Asia/Tokyo", eager=True)
    table, is_late = pl.DataFrame({"at": timestamps, "p": 0.5}), np.arange(len(timestamps)) > 2000
    y = np.random.default_rng(0).random(len(table)) < np.where(is_late, 0.9, 0.4)
    calibrator = cb.Calibrator().fit(table["p"], y, features=table["at"])
    expected = pytest.approx(calibrator.predict_proba(table["p"], features=table)[:, 1], abs=1e-6)
    with open_memory_database("duckdb") as database:
        database.connection.execute("SET timezone='America/New_York'").register("t", table.to_arrow())
        result = database.connection.sql(f"SELECT {calibrator.to_sql('p', dialect='duckdb')} FROM t")
        assert np.ravel(result.fetchall()) == expected
    with open_memory_database("sqlite") as database:
        as_text = table.with_columns(pl.col("at").dt.to_string("%+"))
        assert database.select([calibrator.to_sql("p", dialect="sqlite")], as_text)[:, 0] == expected
    with pytest.raises(ValueError, match="Pass a dialect"):
        calibrator.to_sql("p")
