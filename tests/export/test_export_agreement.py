"""Python, ONNX, torch and SQL agree on every input that Python accepts."""

from contextlib import ExitStack
from functools import cache

import duckdb
import numpy as np
import polars as pl
import pytest
from databases import open_memory_database
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import CALIBRATOR_CLASSES, make_fitted_calibrator

import calibrant as cb
from calibrant._maps.input_spec import InputSpec

EXPORTERS = ["onnx", "torch", "sqlite", "duckdb"]
PROBS = st.sampled_from([0, 1, -5e-5, 1 + 5e-5, 1e-300, 0.5, 0.2, 1 / 3]) | st.floats(0, 1)
LOGITS = st.sampled_from([-np.inf, -1e300, 1e99, -800, 800, 0]) | st.floats(-30, 30)


@st.composite
def draw_rounded_rows(draw, width):
    """Draw a row of probabilities with two decimals, whose sum is 0.99, 1 or 1.01."""
    total = draw(st.sampled_from([99, 100, 101]))
    cut_points = sorted(
        draw(st.lists(st.integers(1 if total > 100 else 0, 99), min_size=width - 1, max_size=width - 1))
    )
    return np.diff([0, *cut_points, total]) / 100


def build_row_strategy(width, logits):
    if width == 1:
        return st.tuples(LOGITS | st.just(np.inf) if logits else PROBS)
    if logits:
        return st.tuples(*[LOGITS] * width).filter(lambda row: max(row) > -1e3 and not 0 <= min(row) <= max(row) <= 1)
    return draw_rounded_rows(width)


def build_runner(exporter, calibrator, width, connect):
    """Return a function from scores and features to the exported calibrator's probabilities, or None if unsupported."""
    if exporter == "onnx":
        pytest.importorskip("onnx")
        model = calibrator.to_onnx().SerializeToString()
        session = pytest.importorskip("onnxruntime").InferenceSession(model)
        return lambda scores, features: session.run(None, {"scores": scores} | features)[0]
    if exporter == "torch":
        torch, module = pytest.importorskip("torch"), calibrator.to_torch()
        return lambda scores, features: module(torch.tensor(scores), features or None).numpy()
    if width > 2 and not isinstance(calibrator, cb.TemperatureScaling | cb.PriorShift):
        return None
    names, database = [f"p{index}" for index in range(width)], connect(exporter)
    expressions = calibrator.to_sql(names, dialect=exporter)
    return lambda scores, features: database.select(
        expressions, pl.DataFrame(scores, names, orient="row").with_columns(**features)
    )


@pytest.fixture
def connect():
    """A function that opens an in-memory database, which is closed after the test."""
    with ExitStack() as stack:
        yield lambda dialect: stack.enter_context(open_memory_database(dialect))


@cache
def fit_calibrator(calibrator_class, width, logits):
    calibrator = make_fitted_calibrator(calibrator_class, max(width, 2), logits)[0]
    calibrator.n_features_in_ = width
    return calibrator


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_exports_on_valid_scores_match_python(exporter, logits, width, connect):
    calibrators = [fit_calibrator(calibrator_class, width, logits) for calibrator_class in CALIBRATOR_CLASSES]
    runners = [build_runner(exporter, calibrator, width, connect) for calibrator in calibrators]

    @settings(max_examples=3)
    @given(st.lists(build_row_strategy(width, logits), min_size=30, max_size=30))
    def check_rows(rows):
        scores = np.array(rows, float)
        for calibrator, run_export in zip(calibrators, runners, strict=True):
            if run_export is not None:
                actual = run_export(scores, {})
                expected = calibrator.predict_proba(scores if width > 1 else scores[:, 0])[:, -actual.shape[1] :]
                assert actual == pytest.approx(expected, abs=1e-6), calibrator

    assert any(runners)
    check_rows()


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("has_missing_values", [False, True])
def test_exports_with_infinite_or_sentinel_features_treat_values_as_missing(exporter, has_missing_values, connect):
    rng = np.random.default_rng(0)
    probs, amounts = rng.uniform(0.2, 0.8, 1500), rng.normal(size=1500)
    y = rng.random(1500) < probs ** np.exp(1.5 * amounts)
    amounts[:200] = np.nan if has_missing_values else amounts[:200]
    calibrator = cb.Calibrator().fit(probs, y, features={"amount": amounts})
    calibrator.set_input_spec(InputSpec(prob=("p0",), missing=("-999",)))
    scores, features = np.full((5, 1), 0.5), {"amount": np.array([-np.inf, np.inf, -999, -3, 3])}
    expected = calibrator.predict_proba(scores[:, 0], features={"amount": [np.nan, np.nan, np.nan, -3, 3]})[:, 1]
    assert abs(expected[0] - expected[3]) > 0.1
    assert calibrator.predict_proba(scores[:, 0], features=features)[:, 1] == pytest.approx(expected)
    assert build_runner(exporter, calibrator, 1, connect)(scores, features)[:, -1] == pytest.approx(expected, abs=1e-6)


def test_apply_calibrator_in_duckdb_with_infinite_logits_matches_python():
    calibrator, _ = make_fitted_calibrator(cb.Calibrator, 2, True)
    frame = pl.DataFrame({"logit": [-np.inf, 0.0, np.inf]})
    actual = cb.apply_calibrator(calibrator, duckdb.from_arrow(frame.to_arrow()), "logit").pl()["calibrated"]
    assert actual.to_numpy() == pytest.approx(calibrator.predict_proba(frame["logit"])[:, 1], abs=1e-6)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_exports_with_mirrored_correction_match_python(exporter, connect):
    rng = np.random.default_rng(0)
    probs, features = rng.uniform(0.5, 1, (1000, 1)).round(2), {"amount": rng.normal(size=1000)}
    y = rng.random(1000) < probs[:, 0] ** np.exp(1.5 * features["amount"])
    calibrator = cb.Calibrator().fit(probs, y, features=features)
    expected = calibrator.predict_proba(probs, features=features)[:, 1]
    assert calibrator.feature_map_.is_mirrored
    assert cb.brier_score(expected, y) < 0.9 * cb.brier_score(probs, y)
    assert build_runner(exporter, calibrator, 1, connect)(probs, features)[:, -1] == pytest.approx(expected, abs=1e-6)
