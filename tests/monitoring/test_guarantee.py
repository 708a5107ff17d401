"""The bound on a monitor's false alarm probability, and the power that remains under it."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import is_within_binomial_bound
from scipy.special import expit, logit, ndtr
from scipy.stats import binom

import calibrant as cb
from calibrant._monitoring import correlation
from calibrant._monitoring.evidence import SHIFT, Alternatives, _compute_log_start_weight
from calibrant._monitoring.monitor import get_engine
from calibrant._summary.bins import BinStatistics


def set_zero_correlation(monkeypatch):
    monkeypatch.setattr(correlation, "estimate_correlation", lambda moments, _: np.zeros(moments.shape[1]))


@given(st.floats(-8, 8), st.floats(0, 1), st.floats(-1, 1), st.floats(1, 50), st.floats(0.01, 1), st.booleans())
def test_likelihood_ratios_within_tolerance_have_mean_bounded_by_one(
    predicted_logit, tolerance, relative_error, max_weight, weight_fraction, is_undersampled
):
    """The mean is exact, over both labels of one sample. Undersampling retains one in `max_weight` negatives."""
    true_prob = expit(predicted_logit + relative_error * tolerance)
    max_weights = np.array([max_weight, 1 if is_undersampled else max_weight])
    weights = (max_weights if is_undersampled else max_weights * weight_fraction)[:, None]
    labels = np.array([[0], [1]])  # one stream for each label
    bin_stats = BinStatistics.from_sums(
        weights, weights * labels, weights * expit(predicted_logit), weights**2, weights**2 * labels
    )
    alternatives = Alternatives.build_default()
    log_ratios = alternatives.compute_log_ratios(bin_stats, np.array([predicted_logit]), tolerance, max_weights)
    label_probs = [(1 - true_prob) / (max_weight if is_undersampled else 1), true_prob]
    assert (label_probs @ np.expm1(log_ratios)).max() < 1e-12


def test_log_ratios_without_weights_equal_binomial_log_likelihood_ratio():
    alternatives = Alternatives.build_default()
    (index,) = np.flatnonzero((alternatives.shapes == SHIFT) & (alternatives.effect_sizes == 0.4))
    bin_stats = BinStatistics(np.array([100, 40, 30, 100, 40.0])[:, None, None])  # 40 events in 100, predicted at 0.3
    log_ratios = alternatives.compute_log_ratios(bin_stats, np.zeros(1), tolerance=0.1, max_weights=np.ones(2))
    null_prob, alternative_prob = expit(logit(0.3) + np.array([0.1, 0.1 + 0.4]))
    expected = binom.logpmf(40, 100, alternative_prob) - binom.logpmf(40, 100, null_prob)
    assert log_ratios[0, index] == pytest.approx(expected)


def test_mixture_weights_with_added_groups_have_sum_bounded_by_one():
    assert 0.99 < np.exp(_compute_log_start_weight(np.arange(1_000_000))).sum() < 1
    monitor = cb.Monitor()
    for n_groups in (3, 4, 30, 31):
        monitor.update(np.full((n_groups, 3), 1 / 3), np.arange(n_groups) % 3, by=np.arange(n_groups))
    assert 0.95 < np.exp(get_engine(monitor).state.e_process.mixture.log_stream_weights).sum() < 1


def test_e_value_over_all_label_sequences_has_mean_of_started_weight(monkeypatch):
    set_zero_correlation(monkeypatch)
    probs, mean_e_value = np.array([0.2, 0.7, 0.5, 0.9, 0.3, 0.3]), 0
    for y in map(np.array, product([0, 1], repeat=6)):
        evidence = cb.Monitor(tolerance=0).update(probs, y, time=np.arange(6) // 2).status.evidence
        mean_e_value += np.prod(np.where(y, probs, 1 - probs)) * evidence
    assert mean_e_value == pytest.approx(1 - 1.3**-0.5)  # the mixture weight of the first three start steps


@pytest.mark.simulation
@pytest.mark.parametrize("has_clusters", [False, True])
def test_false_alarm_rate_with_correlated_days_is_bounded(has_clusters):
    alarm_count = 0
    for seed in range(30):
        rng, day = np.random.default_rng(seed), np.arange(30).repeat(200)
        probs = rng.beta(2, 6, len(day))
        labels = ndtr(0.4 * rng.normal(size=30)[day] + 0.84**0.5 * rng.normal(size=len(day))) < probs
        clusters = day if has_clusters else None
        alarm_count += cb.Monitor(tolerance=0).update(probs, labels, time=day, clusters=clusters).alarm
    assert is_within_binomial_bound(alarm_count, 30)


def test_design_effects_of_split_day_preserve_its_information():
    batch = np.tile([0.0, 20, 20, 20, 100], (1, 2, 1))
    moments = correlation.StepMoments(np.arange(20.0), np.tile(batch, (20, 1, 1, 1)))
    moments.moments[..., correlation.SCORE_INDEX] = np.random.default_rng(0).normal(0, 20, (20, 1, 1))
    day_effect = correlation.compute_step_design_effects(*moments.add_batch(20, batch, True)[1:])
    information = 0
    for _ in range(4):
        moments, *arguments = moments.add_batch(20, batch / 4, True)
        information += 0.25 / correlation.compute_step_design_effects(*arguments)
    assert day_effect > 10 and information == pytest.approx(1 / day_effect, rel=0.1)


@pytest.mark.simulation
def test_false_alarm_rate_with_rare_events_or_undersampling_is_bounded():
    alarm_counts = np.zeros(2, int)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rare_event_monitor = cb.Monitor()
        weighted_monitor = cb.Monitor()
        for day in range(12):
            rare_event_monitor.update(np.full(200, 0.002), rng.random(200) < 0.002)
            labels = rng.random(1000) < (probs := expit(rng.normal(-2.5, 1, 1000)))
            weights = np.where(labels, 1, 500 * (rng.random(1000) < 0.002))
            weighted_monitor.update(probs, labels, sample_weight=weights, time=day)
        alarm_counts += [rare_event_monitor.alarm, weighted_monitor.alarm]
        assert rare_event_monitor.n == 2400
    assert is_within_binomial_bound(alarm_counts.max(), 30)


def test_alarm_for_severe_miscalibration_is_not_delayed_by_correlation_estimate():
    rng, days = np.random.default_rng(0), np.arange(14).repeat(1000)
    labels = rng.random(len(days)) < (probs := rng.beta(2, 6, len(days)))
    assert cb.Monitor().update(np.where(days > 12, probs / 100, probs), labels, time=days).status.raised == 13
    assert cb.Monitor().update(probs / 100, labels, time=days).status.raised <= 5


def test_alarm_for_small_error_in_large_sample_depends_on_tolerance():
    counts = cb.Counts([1_060_000] * 30, [10_000_000] * 30)
    assert not cb.Monitor().update([0.1] * 30, counts, time=range(30)).alarm
    assert cb.Monitor(tolerance=0).update([0.1] * 30, counts, time=range(30)).alarm


def test_e_value_after_warmup_with_independent_samples_is_undiscounted(monkeypatch):
    def compute_evidence():
        counts = cb.Counts([130, 450] * 12, [1000] * 24)
        return cb.Monitor(tolerance=0).update([0.1, 0.4] * 12, counts, time=np.arange(24) // 2).status.evidence

    evidence = compute_evidence()
    set_zero_correlation(monkeypatch)
    assert evidence == pytest.approx(compute_evidence())


@pytest.mark.simulation
def test_false_alarm_rate_with_correlated_untimed_batches_is_bounded():
    rng, alarm_count = np.random.default_rng(5), 0
    for _ in range(80):
        monitor = cb.Monitor()
        for random_effect in rng.normal(0, 0.35, 6):
            logits = rng.normal(-1, 1, 500)
            monitor.update(expit(logits), rng.random(500) < expit(logits + random_effect))
        alarm_count += monitor.alarm
    assert is_within_binomial_bound(alarm_count, 80)


@pytest.mark.parametrize(
    ("shift", "time", "prefix"),
    [(0, None, "Quiet"), (0.4, None, "No alarm yet"), (1, None, "Alarm"), (1, 0, "No alarm yet")],
)
def test_status_after_first_step_with_moderate_shift_is_inconclusive(shift, time, prefix):
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 1, 5000)
    monitor = cb.Monitor().update(expit(logits), rng.random(5000) < expit(logits + shift), time=time)
    assert str(monitor).startswith(prefix) and monitor.status.inconclusive == (prefix == "No alarm yet")
