"""The search for miscalibrated segments, and the calibration error conditional on features."""

import datetime
from itertools import product

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from samples import draw_labels, is_within_binomial_bound, make_multiclass, make_segment_data
from scipy.special import expit, logit, ndtr, softmax

import calibrant as cb
from calibrant._data import validate_inputs
from calibrant._inference.segment_rules import RuleFamily

IS_INCOME_MISSING = pl.col("income").is_null()
RULES = {
    "country is BR and age is at least 50": (pl.col("country") == "BR") & (pl.col("age") >= 50),
    "country is not DE": pl.col("country") != "DE",
    "age is at least 30 but under 40": pl.col("age").is_between(30, 39),
    "income is missing and member is true": IS_INCOME_MISSING & pl.col("member"),
    "income is under 20,000": (pl.col("income") < 20_000) & ~IS_INCOME_MISSING,
    "income is at least 20,000 or missing": (pl.col("income") >= 20_000) | IS_INCOME_MISSING,
    "country is US and age is under 60 and member is false": (pl.col("country") == "US")
    & (pl.col("age") < 60)
    & ~pl.col("member"),
}


def make_shifted_segment(rule, n_samples=20_000):
    """Return predictions, labels, features and the mask of `rule`, within which the log-odds are 2.5 too low."""
    probs, _, X, _, _ = make_segment_data(n_samples)
    mask = X.select(rule).to_series().to_numpy()
    return probs, np.random.default_rng(0).random(n_samples) < expit(logit(probs) + 2.5 * mask), X, mask


@pytest.mark.parametrize("description", RULES)
def test_find_segments_recovers_injected_rule(description):
    probs, y, X, mask = make_shifted_segment(RULES[description])
    result = cb.find_segments(probs, y, X)
    (segment,) = result.segments
    assert segment.description == description
    assert np.array_equal(segment.contains(X.to_pandas()), mask)
    expected = mask.sum(), probs[mask].mean(), y[mask].mean()
    assert (segment.n, segment.stated, segment.observed) == pytest.approx(expected)
    assert segment.low < expit(logit(probs) + 2.5)[mask].mean() < segment.high
    assert result.pvalue < 1e-10 and result.shared == cb.calibration_error(probs[~mask], y[~mask])
    assert result.to_frame()["n"].to_list() == [segment.n] and description in str(result)


def test_find_segments_date_threshold_matches_description():
    probs, y, X, mask = make_shifted_segment(pl.col("day") >= datetime.date(2026, 8, 1))
    segment = cb.find_segments(probs, y, X).segments[0]
    day = datetime.date.fromisoformat(segment.description.removeprefix("day is on or after "))
    assert np.array_equal(segment.contains(X[["day"]]), X["day"] >= day)
    assert (segment.contains(X) == mask).mean() > 0.99


def test_sum_by_rule_matches_explicit_masks():
    probs, y, X, _, _ = make_segment_data(400)
    family = RuleFamily.from_data(validate_inputs(probs, y, {}, features=X))
    values = np.random.default_rng(0).normal(size=(2, 400))
    masks = np.ones((len(family), 400), bool)
    for index in range(len(family)):
        for condition in family.get_conditions(index):
            masks[index] &= condition.compute_mask(family.codes[condition.feature_index])
    assert family.sum_by_rule(family.codes, values) == pytest.approx(values @ masks.T, abs=1e-4)
    assert np.exp(family.log_prior).sum() == pytest.approx(1)


def test_find_segments_uniform_miscalibration_finds_none():
    probs, _, X, _, _ = make_segment_data(30_000)
    y = np.random.default_rng(0).random(len(probs)) < expit(0.5 * logit(probs) + 0.7)
    result = cb.find_segments(probs, y, X.with_columns(score_copy=probs))
    assert result.segments == [] and result.shared.significant and "shared by all rows" in str(result)
    assert result.to_frame().is_empty()
    assert result.plot(Figure().subplots()).texts[0].get_text() == "No segment stands out"


def test_report_rare_event_segment_sets_status():
    rng = np.random.default_rng(1)
    shop = rng.integers(40, size=60_000).astype(str)
    y = rng.random(60_000) < np.where(shop == "7", 0.03, 0.0095)
    report = cb.report(np.full(60_000, 0.01), y, features={"shop": shop, "amount": rng.lognormal(3, 1, 60_000)})
    assert str(report).startswith("Badly miscalibrated where shop is 7") and report.status == "severe"
    assert report.to_dict()["features"]["segments"][0]["description"] == "shop is 7"
    assert "Stated and seen rates" in report.to_html()


def test_find_segments_multiclass_identifies_class():
    (probs, _, _), (_, _, X, rule, _) = make_multiclass(9000, 4), make_segment_data(9000)
    y = draw_labels(softmax(np.log(probs) + 1.5 * rule[:, None] * np.eye(4)[2], axis=1), np.random.default_rng(0))
    segment = cb.find_segments(probs, np.array(list("abcd"))[y], X, classes=list("abcd")).segments[0]
    assert segment.label == "c" and (segment.contains(X) == rule).mean() > 0.98


def test_find_segments_aggregated_counts_finds_cell():
    cells = pl.DataFrame(product("abc", "xyz"), ["site", "plan"], orient="row")
    result = cb.find_segments([0.1] * 9, cb.Counts([1000] * 8 + [1300], [10_000] * 9), cells)
    assert [(segment.description, segment.n) for segment in result.segments] == [("site is c and plan is z", 10_000)]


def make_calibrated_inputs(design, seed):
    """Return the arguments and options of `find_segments` for calibrated predictions under a sampling `design`."""
    n_samples = 7000 if design in ("large", "undersampled") else 1000
    logit_mean = -3 if design in ("rare", "undersampled") else 0
    probs, y, X, _, _ = make_segment_data(n_samples, 0, seed, logit_mean)
    rng = np.random.default_rng(seed)
    if design == "undersampled":
        mask = (y == 1) | (rng.random(len(y)) < 0.1)
        return (probs[mask], y[mask], X.filter(mask)), {"sample_weight": np.where(y[mask], 1, 10)}
    if design == "clusters":
        clusters = np.arange(1000) // 20
        uniforms = ndtr((rng.normal(size=50)[clusters] + rng.normal(size=1000)) / np.sqrt(2))
        return (probs, uniforms < probs, X[clusters]), {"clusters": clusters}
    return (probs, y, X), {}


@pytest.mark.simulation
@pytest.mark.parametrize("design", ["iid", "large", "rare", "undersampled", "clusters"])
def test_find_segments_calibrated_data_controls_false_positive_rate(design):
    inputs = (make_calibrated_inputs(design, seed) for seed in range(40))
    pvalues = [cb.find_segments(*args, **options).pvalue for args, options in inputs]
    assert is_within_binomial_bound(np.sum(np.array(pvalues) <= 0.05), 40)
    assert design not in ("iid", "large") or 0.35 < np.mean(pvalues) < 0.7


@pytest.mark.parametrize("metric", ["l1", "brier"])
def test_feature_error_covers_true_value(metric):
    probs, y, X, _, true_probs = make_segment_data(6000, 2)
    error = cb.calibration_error(probs, y, features=X[:, :2], metric=metric)
    true_error = np.mean(np.abs(probs - true_probs) ** (1 if metric == "l1" else 2))
    assert error.low < true_error < error.high and error.estimate == pytest.approx(true_error, rel=0.3)
    assert error.plain == cb.calibration_error(probs, y, metric=metric) and error.significant


def test_feature_error_cancelling_residuals_need_features():
    rng = np.random.default_rng(0)
    is_high_risk = rng.random(3000) < 0.5
    y = rng.random(3000) < np.where(is_high_risk, 0.7, 0.3)
    for notion, probs in (("full", np.full(3000, 0.5)), ("class-wise", np.tile([0.5, 0.5, 0], (3000, 1)))):
        error = cb.calibration_error(probs, y, features={"is_high_risk": is_high_risk}, notion=notion)
        assert error.needs_features == pytest.approx(0.2 if notion == "full" else 0.4 / 3, abs=0.03)
        assert "needs the features" in str(error)
    uninformative = cb.calibration_error(np.full(3000, 0.5), y, features=np.arange(3000) % 3)
    assert (uninformative.needs_features, uninformative.low) == (0, 0) and "show no error beyond" in str(uninformative)


def test_feature_error_needs_features_is_measured_after_marginal_calibration():
    """A third of the samples are off by 0.3. Marginal calibration adds 0.1 to all, leaving errors of 0.2 and 0.1."""
    rng = np.random.default_rng(0)
    group = rng.integers(3, size=6000)
    error = cb.calibration_error(np.full(6000, 0.3), rng.random(6000) < 0.3 + 0.3 * (group == 0), features=group)
    assert (error.estimate, error.needs_features) == pytest.approx((0.1, 0.4 / 3), abs=0.02)
    assert "could fix none of that" in str(error)


def test_find_segments_sorts_by_excess_loss_and_reports_complement():
    rng = np.random.default_rng(0)
    plan = np.where(rng.random(20_000) < 0.1, "trial", "paid")
    probs, y = np.full(20_000, 0.2), rng.random(20_000) < np.where(plan == "trial", 0.5, 0.35)
    assert cb.find_segments(probs, y, {"plan": plan}).segments[0].description == "plan is trial"
    assert "In the other rows" in str(cb.report(probs, y, features={"plan": plan}))


@pytest.mark.parametrize(("rate_of_e", "expected"), [(0.4, [{"b", "e"}]), (0.05, [{"e"}, {"b"}])])
def test_find_segments_merges_only_categories_with_equal_shift(rate_of_e, expected):
    rng = np.random.default_rng(0)
    plan = rng.choice(list("abcdefgh"), 16_000)
    y = rng.random(16_000) < np.select([plan == "b", plan == "e"], [0.4, rate_of_e], 0.25)
    segments = cb.find_segments(np.full(16_000, 0.25), y, {"plan": plan}).segments
    assert [set(plan[segment.contains({"plan": plan})]) for segment in segments] == expected


@pytest.mark.parametrize("seed", range(4))
def test_find_segments_categories_with_different_shifts_stay_separate(seed):
    rng = np.random.default_rng(seed)
    countries, logits = rng.choice(list("ABCDEFGH"), 30_000), rng.normal(-1.5, 1, 30_000)
    shifts = 1.5 * (countries == "A") + 0.6 * np.isin(countries, ["B", "C"]) - (countries == "D")
    y = rng.random(30_000) < expit(logits + shifts)
    segments = cb.find_segments(expit(logits), y, {"country": countries}).segments
    assert segments[0].name == "country is A"
