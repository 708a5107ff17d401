"""`Counts` give the results of the individual trials, and `SoftLabels` give valid scores and intervals."""

from dataclasses import is_dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
from samples import PUBLIC_FUNCTIONS, is_within_binomial_bound, make_binary, make_dataset, make_multiclass

import calibrant as cb


def to_class_columns(probs):
    return np.column_stack([1 - probs, probs]) if probs.ndim == 1 else probs


def make_counts(n_classes, n_predictions=40, max_trials=400, seed=0, **options):
    """Return predictions, their class counts, and the prediction index and the label of each individual trial."""
    probs, _, true_probs = make_dataset(n_classes, n_predictions, seed=seed, **options)
    rng = np.random.default_rng(seed)
    table = rng.multinomial(rng.integers(max_trials, size=n_predictions), to_class_columns(true_probs))
    indices, labels = np.nonzero(table)
    return probs, table, indices.repeat(table[table > 0]), labels.repeat(table[table > 0])


def compute_panel(probs, y, **options):
    panel = cb.clinical_panel(probs, y, notion="top-label", **options)
    estimates = panel.observed_expected, panel.intercept, panel.slope
    return [value for estimate in estimates for value in vars(estimate).values()]


def compute_top_label_error(probs, y, **options):
    error = cb.calibration_error(probs, y, notion="top-label", **options)
    return error.n, error.effective_n, error.estimate, error.low, error.high, error.pvalue


def compute_streaming_metrics(probs, y, **options):
    accumulator = cb.Accumulator().update(probs, y, **options)
    upper_bound = accumulator.calibration_error(notion="top-label").high
    return accumulator.n, accumulator.ece(), accumulator.brier_score(), upper_bound


def compute_brier_difference(probs, y, **options):
    smoothed = probs * 0.9 + 0.1 / (2 if probs.ndim == 1 else probs.shape[1])
    difference = cb.compare({"a": probs, "b": smoothed}, y, notion="top-label", **options).differences[1]
    return difference.estimate, difference.low


# Functions that depend only on sufficient statistics, so aggregation must not change their results.
EXACT_FUNCTIONS = [
    *(cb.ece, cb.mce, cb.smooth_ece, cb.brier_score, cb.log_loss, partial(cb.ece, strategy="quantile", norm="rms")),
    *(cb.decompose, cb.spiegelhalter_test, cb.hosmer_lemeshow_test, cb.ks_test, cb.kuiper_test),
    *(compute_panel, compute_top_label_error, compute_streaming_metrics, compute_brier_difference),
]


@pytest.mark.parametrize("function", EXACT_FUNCTIONS)
@pytest.mark.parametrize(("n_classes", "max_trials"), [(2, 400), (3, 400), (2, 4)])
@pytest.mark.parametrize("option", [None, "sample_weight", "clusters"])
def test_metric_with_counts_matches_individual_trials(function, n_classes, max_trials, option):
    probs, table, indices, labels = make_counts(n_classes, max_trials=max_trials)
    column = np.arange(40) % 8 / 2
    actual = function(probs, cb.Counts(table), **({option: column} if option else {}))
    expected = function(probs[indices], labels, **({option: column[indices]} if option else {}))
    if is_dataclass(actual):
        actual, expected = vars(actual), vars(expected)
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_fitted_models_with_counts_approximate_individual_trials(n_classes):
    probs, table, indices, labels = make_counts(n_classes, 100)
    actual, expected = cb.calibration_error(probs, cb.Counts(table)), cb.calibration_error(probs[indices], labels)
    for name in ("n", "effective_n", "estimate", "low", "high", "vece"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=0.04)
    for cls in (cb.Calibrator, cb.TemperatureScaling, cb.IsotonicCalibration):
        expected = cls().fit(probs[indices], labels).predict_proba(probs)
        assert np.abs(cls().fit(probs, cb.Counts(table)).predict_proba(probs) - expected).mean() < 0.004


def test_report_by_group_and_time_with_counts_matches_individual_trials():
    def get_subgroup_values(report, name):
        return [subgroup["error"][name] for subgroup in [*report["groups"], *report["time"]["periods"]]]

    probs, table, indices, labels = make_counts(2, 120)
    site, day = np.arange(120) % 3, np.arange(120) // 2
    actual = cb.report(probs, cb.Counts(table[:, 1], table.sum(axis=1)), by=site, time=day).to_dict()
    expected = cb.report(probs[indices], labels, by=site[indices], time=day[indices]).to_dict()
    for name in ("n", "estimate"):
        assert get_subgroup_values(actual, name) == pytest.approx(get_subgroup_values(expected, name))
    assert actual["recalibration"]["brier_gain"] == pytest.approx(expected["recalibration"]["brier_gain"], rel=0.1)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_rejection_rate_for_calibrated_counts_does_not_exceed_alpha(n_classes):
    datasets = (make_counts(n_classes, 20, 50_000, seed, slope=1) for seed in range(40))
    results = [cb.calibration_error(probs, cb.Counts(table)) for probs, table, *_ in datasets]
    assert is_within_binomial_bound(sum(result.significant for result in results), 40)
    assert max(result.high for result in results) < 0.02


def test_calibration_error_with_trillions_of_trials_does_not_expand():
    result = cb.calibration_error([0.1, 0.5], cb.Counts([1.01e11, 5e11], [1e12, 1e12]))
    assert (result.n, result.estimate) == (2 * 10**12, pytest.approx(0.0005, rel=0.01))


def test_accumulator_with_counts_and_labels_round_trips(tmp_path):
    probs, table, indices, labels = make_counts(3)
    cb.Accumulator().update(probs, cb.Counts(table)).update(probs[indices], labels).save(tmp_path / "accumulator.json")
    result = cb.load(tmp_path / "accumulator.json").calibration_error()
    assert result.n == 2 * len(labels) == pytest.approx(result.effective_n)


def test_effective_n_of_subsampled_counts_does_not_exceed_subsample_size(monkeypatch):
    monkeypatch.setattr("calibrant._models.multiclass.design._MAX_FIT_SAMPLES", 3000)
    probs, table, *_ = make_counts(3, 1000, 1000, slope=1)
    for result in (
        cb.calibration_error(probs, cb.Counts(table)),
        cb.Accumulator().update(probs, cb.Counts(table)).calibration_error(),
    ):
        assert not result.significant
        assert result.effective_n < 3000


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_with_counts_or_soft_labels_returns_no_nan(name):
    probs, table, *_ = make_counts(2, 60)
    for y in (cb.Counts(table + 1), cb.SoftLabels((table[:, 1] + 1) / (table.sum(axis=1) + 2))):
        assert "nan" not in repr(PUBLIC_FUNCTIONS[name](probs, y))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_scores_with_soft_labels_match_definitions(n_classes):
    probs, fractions = make_dataset(n_classes, 300)[0], make_dataset(n_classes, 300, seed=1)[2]
    y, class_probs, class_fractions = cb.SoftLabels(fractions), to_class_columns(probs), to_class_columns(fractions)
    brier = cb.brier_score(probs, y)
    assert brier == pytest.approx(np.square(probs - fractions).sum() / 300)
    assert cb.log_loss(probs, y) == pytest.approx(-np.sum(class_fractions * np.log(class_probs)) / 300)
    top_residuals = (class_probs - class_fractions)[np.arange(300), class_probs.argmax(axis=1)]
    assert cb.brier_score(probs, y, notion="top-label") == pytest.approx(np.square(top_residuals).mean())
    components = cb.decompose(probs, y)
    assert components.uncertainty == pytest.approx(fractions.var(axis=0).sum())
    assert components.miscalibration - components.discrimination + components.uncertainty == pytest.approx(brier)
    assert cb.Accumulator().update(probs, y).brier_score() == pytest.approx(brier)


def test_calibration_error_with_binary_soft_labels_matches_hard_labels():
    probs, y, _ = make_binary(2000)
    assert compute_top_label_error(probs, cb.SoftLabels(y)) == pytest.approx(compute_top_label_error(probs, y))


@pytest.mark.parametrize(("n_classes", "n_runs"), [(2, 60), (3, 20)])
@pytest.mark.parametrize("slope", [1, 0.7])
def test_interval_with_vote_fractions_has_nominal_coverage(n_classes, n_runs, slope):
    n_misses = 0
    for seed in range(n_runs):
        probs, _, true_probs = make_dataset(n_classes, 800, slope=slope, seed=seed)
        votes = np.random.default_rng(seed).multinomial(3, to_class_columns(true_probs))
        result = cb.calibration_error(probs, cb.SoftLabels(votes / 3))
        assert result.n == 800 == pytest.approx(result.effective_n)
        n_misses += not result.low <= np.abs(true_probs - probs).sum() / 800 + 1e-9 <= result.high
    assert is_within_binomial_bound(n_misses, n_runs)


def test_out_of_fold_prediction_is_independent_of_held_out_counts():
    probs, table, *_ = make_counts(3)
    changed = np.vstack([table[:1, ::-1], table[1:]])
    before = cb.recalibrate_oof(probs, cb.Counts(table), cb.TemperatureScaling())
    after = cb.recalibrate_oof(probs, cb.Counts(changed), cb.TemperatureScaling())
    assert before[0] == pytest.approx(after[0], abs=1e-6)
    assert before[1:] != pytest.approx(after[1:], abs=1e-6)


def test_count_columns_are_matched_by_name():
    probs, table, *_ = make_counts(3)
    frame, counts = pd.DataFrame(probs, columns=["a", "b", "c"]), pd.DataFrame(table, columns=["n_a", "n_b", "n_c"])
    expected = cb.brier_score(probs, cb.Counts(table))
    assert cb.brier_score(frame, cb.Counts(counts[["n_c", "n_a", "n_b"]])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (cb.Counts([5, 3], [4, 3]), "events exceed trials, at row 0"),
        (cb.Counts([0.2, 0.3], [4, 3]), "not their rate"),
        (cb.Counts([1, np.nan], [4, 3]), "missing at row 1"),
        (cb.Counts([0, 0], [0, 0]), "empty"),
        (cb.Counts([1], [4]), "Lengths differ"),
        (cb.Counts([1, 2]), "Without trials"),
        (cb.Counts([1, 2], [1e16, 3]), "above the limit"),
        (cb.Counts(pd.Series([1, 2]), pd.Series([3, 4])[::-1]), "different orders"),
        (cb.SoftLabels([0.5, 1.5]), "outside .* at row 1"),
        (cb.SoftLabels([[0.5, 0.4], [0.5, 0.5]]), "do not sum to 1 at row 0"),
        ([0.5, 1], "SoftLabels"),
    ],
)
def test_brier_score_with_invalid_aggregated_outcomes_raises_value_error(y, message):
    with pytest.raises(ValueError, match=message):
        cb.brier_score([0.2, 0.7], y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_counts_passed_as_weights_are_rejected_except_for_averages(n_classes):
    probs, table, *_ = make_counts(n_classes)
    indices, labels = np.nonzero(table)
    scores, counts = probs[indices], table[table > 0]
    for call in (cb.calibration_error, cb.report, cb.Calibrator().fit):
        with pytest.raises(ValueError, match="Counts"):
            call(scores, labels, sample_weight=counts)
    assert cb.calibration_error(scores, labels, sample_weight=counts / counts.sum()).n == len(labels)
    assert cb.ece(scores, labels, sample_weight=counts) == pytest.approx(cb.ece(probs, cb.Counts(table)))


def test_integer_survey_weights_are_accepted():
    probs, y, _ = make_binary(3000)
    weights = np.random.default_rng(0).integers(100, 5000, 3000)
    for scores in (probs, probs.round(1), probs.round(3)):
        assert cb.calibration_error(scores, y, sample_weight=weights).n == 3000
    assert cb.calibration_error(*make_multiclass(3000)[:2], sample_weight=weights).n == 3000
