"""`threshold` and its results."""

import re

import numpy as np
import polars as pl
import pytest
from samples import is_within_binomial_bound, make_binary, make_multiclass
from scipy.special import expit, logit
from scipy.stats import beta, binom

import calibrant as cb


@pytest.mark.parametrize("logits", [False, True])
def test_cost_threshold_matches_true_break_even_score(logits):
    probs, y, true_probs = make_binary(100_000, slope=0.6, shift=-1)
    optimal_logit = (logit(0.2) + 1) / 0.6
    result = cb.threshold(logit(probs) if logits else probs, y, costs=(1, 4), logits=logits)
    assert (result.value if logits else logit(result.value)) == pytest.approx(optimal_logit, abs=0.08)
    cost, naive_cost = (
        np.where(probs >= x, 1 - true_probs, 4 * true_probs).mean() for x in (expit(optimal_logit), 0.2)
    )
    assert (result.cost, result.naive_cost, result.miscalibration_cost) == pytest.approx(
        (cost, naive_cost, naive_cost - cost), abs=0.005
    )
    assert "miscalibration adds" in str(result)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_cost_threshold_inverts_calibrator_at_any_score_scale(scale):
    probs, y, _ = make_binary()
    scores = scale * logit(probs)
    value = cb.threshold(scores, y, costs=(11, 9), logits=True).value
    assert cb.Calibrator(logits=True).fit(scores, y).predict_proba([value])[0, 1] == pytest.approx(0.55, rel=1e-12)


def test_extreme_costs_select_no_samples_or_all():
    probs, y = np.linspace(0.1, 0.9, 5000), np.arange(5000) % 2
    assert cb.threshold(probs, y, costs=(1000, 1)).kept == 0
    assert cb.threshold(probs, y, costs=(1, 1000)).kept == 1


def make_beta_data(n, seed):
    """Return calibrated probabilities from Beta(4, 2), and their labels."""
    rng = np.random.default_rng([seed, n])
    true_probs = rng.beta(4, 2, n)
    return true_probs, rng.random(n) < true_probs


@pytest.mark.simulation
@pytest.mark.parametrize(("n", "power"), [(2500, 1), (600, 0.3), (20_000, 1)])
def test_precision_guarantee_holds_with_or_without_calibration(n, power):
    thresholds = [
        cb.threshold(true_probs**power, y, precision=0.9, confidence_level=0.9).value
        for true_probs, y in (make_beta_data(n, seed) for seed in range(150))
    ]
    cutoffs = np.array([value or 1 for value in thresholds]) ** (1 / power)
    # For p ~ Beta(4, 2), E[p; p >= t] = 2/3 P(Beta(5, 2) >= t).
    selection_rates, true_positive_rates = beta.sf(cutoffs, 4, 2), 2 / 3 * beta.sf(cutoffs, 5, 2)
    assert is_within_binomial_bound(np.sum(true_positive_rates < 0.9 * selection_rates), 150, 0.1)
    assert power != 1 or selection_rates.mean() > (0.07 if n == 2500 else 0.13)


def test_recall_threshold_is_highest_significant_order_statistic():
    probs, y = make_beta_data(500, 0)
    positives, result = np.sort(probs[y]), cb.threshold(probs, y, recall=0.8)
    n_missed = int(np.flatnonzero(binom.cdf(np.arange(len(positives)), len(positives), 0.2) <= 0.05)[-1])
    assert result.value == positives[n_missed] and result.exact and result.recall > 0.8


@pytest.mark.parametrize("goal", ["precision", "recall"])
def test_small_sample_reports_sufficient_rows_needed(goal):
    result = cb.threshold(*make_beta_data(300 if goal == "precision" else 20, 1), **{goal: 0.9})
    assert result.value is None and f"About {result.rows_needed:,} rows would do" in str(result)
    repeats = [cb.threshold(*make_beta_data(2 * result.rows_needed, seed), **{goal: 0.9}) for seed in range(20)]
    assert np.mean([repeat.value is not None for repeat in repeats]) > 0.5


def test_unreachable_precision_gives_no_value_and_no_rows_needed():
    result = cb.threshold(np.linspace(0.2, 0.8, 4000), np.arange(4000) % 2, precision=0.9)
    assert (result.value, result.rows_needed) == (None, None) and "none reaches it" in str(result)


def test_precision_threshold_supports_counts_weights_and_top_label():
    counts = cb.Counts([500, 880, 970], [1000] * 3)
    assert cb.threshold([0.5, 0.88, 0.97], counts, precision=0.9).value == 0.88
    probs, y = make_beta_data(40_000, 0)
    mask = y | (np.arange(40_000) % 5 == 0)
    weighted = cb.threshold(probs[mask], y[mask], precision=0.85, sample_weight=np.where(y[mask], 1, 5))
    assert not weighted.exact and 0.85 < y[probs >= weighted.value].mean() < 0.88
    probs, y, _ = make_multiclass(5000, slope=1)
    is_selected = probs.max(axis=1) >= cb.threshold(probs, y, precision=0.8, notion="top-label").value
    assert 0.8 < (probs.argmax(axis=1) == y)[is_selected].mean() < 0.85


@pytest.mark.parametrize(
    "options", [{}, {"costs": (1, 2), "recall": 0.9}, {"costs": (1, 0)}, {"costs": 3}, {"precision": 90}]
)
def test_invalid_goal_raises_value_error(options):
    with pytest.raises(ValueError, match=r"exactly one|two positive|between 0 and 1"):
        cb.threshold([0.2, 0.7], [0, 1], **options)


@pytest.mark.parametrize("goal", [{"costs": (1, 4)}, {"recall": 0.8}, {"precision": 0.8}])
def test_labels_without_positives_raise_value_error(goal):
    with pytest.raises(ValueError, match="y has no positive sample"):
        cb.threshold([0.2, 0.4, 0.9], [0, 0, 0], **goal)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("goal", [{"recall": 0.6}, {"precision": 0.7}, {"costs": (1, 1)}], ids=str)
def test_printed_value_selects_same_samples(goal, dtype):
    scores = (np.arange(4000) % 4 / 3).astype(dtype)
    result = cb.threshold(scores, np.random.default_rng(0).random(4000) < scores, **goal)
    printed = float(re.search(r"of (\S+) or more", str(result))[1])
    assert np.array_equal(scores >= printed, result.predict(scores))
    assert result.predict(scores).mean() == result.kept == np.mean(scores.astype(float) >= printed)


@pytest.mark.parametrize("scale", ["probability", "logit", "logit difference", "confidence"])
def test_predict_applies_the_value_on_its_scale(scale):
    probs, y, _ = make_multiclass(3000) if scale == "confidence" else make_binary(3000)
    scores, expected_values = {
        "probability": lambda: (np.column_stack([1 - probs, probs]), probs),
        "logit": lambda: (logit(probs), logit(probs)),
        "logit difference": lambda: (np.column_stack([np.full(3000, 4.0), 4 + logit(probs)]), logit(probs)),
        "confidence": lambda: (np.log(probs), probs.max(axis=1)),
    }[scale]()
    notion = "top-label" if scale == "confidence" else "full"
    result = cb.threshold(scores, y, recall=0.7, logits=scale != "probability", notion=notion)
    assert result.scale == scale and 0.1 < result.kept < 0.9
    assert np.array_equal(result.predict(scores), expected_values >= result.value - 1e-12)


def test_predict_matches_columns_by_name_and_rejects_other_shapes():
    probs, y, _ = make_binary(1000)
    frame = pl.DataFrame({"no": logit(1 - probs) / 2, "yes": logit(probs) / 2})
    result = cb.threshold(frame, np.where(y, "yes", "no"), recall=0.8, logits=True)
    assert np.array_equal(result.predict(frame.select("yes", "no")), result.predict(frame.to_numpy()))
    with pytest.raises(ValueError, match="logit difference"):
        result.predict(frame["yes"])
    with pytest.raises(ValueError, match="no value to apply"):
        cb.threshold([0.2, 0.9], [0, 1], recall=0.9).predict([0.5])


@pytest.mark.parametrize("correct_count", [172, 181, 200])
@pytest.mark.parametrize("power", [0.1, 1, 5])
def test_precision_selects_at_least_bonferroni_set_under_increasing_transform(power, correct_count):
    confidence, is_correct = np.linspace(0.6, 0.1, 300) ** power, np.arange(300) < correct_count
    assert 0.95**correct_count < 0.05 / 300
    assert cb.threshold(confidence, is_correct, precision=0.95).predict(confidence).sum() >= correct_count


@pytest.mark.parametrize("logits", [False, True])
def test_multi_label_input_returns_per_label_thresholds(logits):
    probs, y, _ = make_multiclass(2000)
    scores, labels = logit(probs) if logits else probs, np.eye(4)[y]
    results = cb.threshold(scores, labels, recall=0.8, notion="multi-label", logits=logits)
    expected = [cb.threshold(scores[:, index], labels[:, index], recall=0.8, logits=logits) for index in range(4)]
    assert list(results.values()) == expected
    assert np.array_equal(results.predict(scores), scores >= [result.value for result in expected])
    assert np.array_equal(results[2].predict(scores[:, 2]), scores[:, 2] >= expected[2].value)
    assert str(results).splitlines()[3] == f"3: {expected[3]}"


@pytest.mark.parametrize("power", [0.5, 3])
def test_precision_selection_rate_is_robust_to_miscalibration(power):
    selected_fractions = []
    for seed in range(40):
        true_probs = (rng := np.random.default_rng(seed)).beta(4, 2, 10_000)
        y = rng.random(10_000) < true_probs
        selected_fractions.append(
            [cb.threshold(true_probs**exponent, y, precision=0.9).kept for exponent in (1, power)]
        )
    calibrated, miscalibrated = np.mean(selected_fractions, axis=0)
    assert miscalibrated > 0.88 * calibrated > 0.1


def test_logit_threshold_rejects_probabilities():
    probs, y, _ = make_binary(500)
    result = cb.threshold(logit(probs), y, recall=0.8, logits=True)
    with pytest.raises(ValueError, match="takes logits"):
        result.predict(probs)


def test_float32_logits_preserve_ranking_of_large_margins():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (3000, 4))
    y, scores = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), (8 * logits).astype(np.float32)
    single, double = (
        cb.threshold(values, y, logits=True, notion="top-label", precision=0.9).kept
        for values in (scores, scores.astype(float))
    )
    assert single == pytest.approx(double, abs=0.002) and double > 0.2
