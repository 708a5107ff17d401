"""Calibration by group: each group's error, tests of differences between groups, and pass/fail gates.

Groups are compared within bins of nearly equal predicted probability, so that a different distribution of
predictions is not mistaken for a different calibration curve. Throughout, `pooled` is the posterior of the curve of
all samples, and `pooled.bins.fold_stats` has one stratum per group or time block, shape (n_strata, n_bins).
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal

import numpy as np

from calibrant._inference.binary_test import (
    compute_binary_pvalue,
    compute_score_pvalue,
    sample_standardized_hypergeometric,
)
from calibrant._inference.error import InferenceConfig, estimate_l1_error
from calibrant._inference.estimate import Estimate
from calibrant._inference.result import (
    CalibrationError,
    compute_decision_size_factor,
    compute_minority_size_factor,
    get_expected_minority_count,
    has_few_clusters,
    round_sample_size,
)
from calibrant._metrics.clinical import Agreement
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._statistics.intervals import shift_odds
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import GridStatistics, LogitGrid
from calibrant._summary.summary import DataSummary
from calibrant._summary.trials import convert_to_trials
from calibrant._utils.arrays import TINY, Array, Label
from calibrant._utils.limits import MAX_CONFIDENCE_LEVEL
from calibrant._utils.seeds import make_rng
from calibrant._utils.text import get_repr_fields
from calibrant._utils.threads import map_parallel, set_serial_blas

GateStatus = Literal["within", "above", "undecided"]

GATE_STATUS_ORDER: list[GateStatus] = ["above", "undecided", "within"]  # From worst to best.
_MAX_DEFERRED_BINS = 1000  # A posterior with more fine bins takes too much memory to keep for lazy evaluation.


class LazyErrorEstimate:
    """A subgroup's p-value and its L1 error, which for a small subgroup is computed on first access."""

    def __init__(self, posterior: BinaryPosterior, config: InferenceConfig) -> None:
        self.pvalue = compute_binary_pvalue(posterior, config.min_pvalue)
        self._config = replace(config, n_observations=posterior.n_observations)
        self._posterior: BinaryPosterior | None = posterior  # Released once the error is computed.
        if len(posterior.fine_bins.grid_indices) > _MAX_DEFERRED_BINS:
            self.get_error()

    def get_error(self) -> CalibrationError:
        if (posterior := self._posterior) is not None:
            with set_serial_blas():
                self._error = estimate_l1_error(posterior, self._config, self.pvalue)
            self._posterior = None
        return self._error


@dataclass(frozen=True, eq=False)
class Part:
    """The calibration of a subset of the samples. It is the base class of `Group`, `Period` and `ClassError`.

    Attributes:
        name: Name of the subset.
        n: Number of observations.
        predicted: Mean predicted probability.
        observed: Observed event rate.
    """

    name: Label
    n: int
    predicted: float
    observed: float
    _lazy_error: LazyErrorEstimate = field(repr=False)

    @property
    def error(self) -> CalibrationError:
        """The L1 calibration error."""
        return self._lazy_error.get_error()

    @property
    def pvalue(self) -> float:
        """The p-value for perfect calibration of this subset, without a multiple-testing correction."""
        return self._lazy_error.pvalue

    def to_dict(self) -> dict[str, object]:
        """Return the public fields and `error`."""
        return get_repr_fields(self) | {"error": self.error}


@dataclass(frozen=True, eq=False)
class Group(Part):
    """The calibration of one group. Both flags are corrected for the number of groups by Holm's method.

    Attributes:
        miscalibrated: Whether the test of perfect calibration rejects.
        differs: Whether the group's curve differs from that of a reference set of mutually consistent groups. One
            miscalibrated group therefore does not make all the others differ.
        differs_pvalue: The uncorrected p-value of that comparison.
        events: Number of observed events. It is given for binary predictions with at most 100 groups.
        agreement: O/E ratio, calibration intercept and slope, under the same condition.
    """

    miscalibrated: bool
    differs: bool
    differs_pvalue: float
    events: int | None = None
    agreement: Agreement | None = None


def evaluate_subgroup(name: Label, posterior: BinaryPosterior, config: InferenceConfig) -> Part:
    """Return the rates and the error of the samples that `posterior` was fitted to."""
    total = posterior.bins.stats.sum(axis=0)
    error = LazyErrorEstimate(posterior, config)
    return Part(name, posterior.n_observations, float(total.mean_prediction), float(total.event_rate), error)


def reject_holm(pvalues: list[float], alpha: float) -> list[bool]:
    """Return whether Holm's step-down method rejects each hypothesis at family-wise error rate `alpha`."""
    order = np.argsort(pvalues, kind="stable")
    is_rejected = np.logical_and.accumulate(np.array(pvalues)[order] * np.arange(len(order), 0, -1) <= alpha)
    return is_rejected[np.argsort(order)].tolist()


def compute_bin_residuals(pooled: BinaryPosterior, stats: BinStatistics, design_effect: float) -> tuple[Array, Array]:
    """Return each bin's effective number of trials, and its event rate minus the pooled curve.

    `stats` and both results have shape (..., n_bins).
    """
    predicted = np.where(stats.weight > 0, stats.mean_prediction, pooled.bins.probs)
    trials = convert_to_trials(stats, pooled.bins.binomial_counts.label_weights)
    expected_rate = shift_odds(np.interp(predicted, pooled.bins.probs, pooled.mean_probs), -trials.log_ratio)
    n_trials = trials.n_trials
    if trials.label_weights is not None:
        # A stratum's weights may be larger or smaller than the pooled ones. Smaller weights increase its trials only
        # if weights are independent of the label: otherwise the heavily weighted label may just be absent by chance.
        label_totals = stats.split_by_label()[0]
        expected_squares = label_totals[0] * trials.label_weights[0] + label_totals[1] * trials.label_weights[1]
        scale = expected_squares / (stats.squared_weight + TINY)
        n_trials = n_trials * np.where(np.abs(trials.log_ratio) < 1e-9, scale, np.minimum(scale, 1))
    return n_trials / design_effect, trials.event_rate - expected_rate


def estimate_bernoulli_variance(rate: Array, n_trials: Array) -> Array:
    """Return the unbiased variance of one outcome given its `rate` in `n_trials`. The correction is at most 2."""
    return rate * (1 - rate) * n_trials / np.maximum(n_trials - 1, n_trials / 2)


def _compute_contrast_pvalue(
    pooled: BinaryPosterior,
    group: BinStatistics,
    reference: BinStatistics,
    design_effect: float,
    rng: np.random.Generator,
    min_pvalue: float,
) -> float:
    """Return the p-value for `group` and `reference`, each of shape (n_bins,), having the same calibration curve."""
    n_group, group_residuals = compute_bin_residuals(pooled, group, design_effect)
    n_reference, reference_residuals = compute_bin_residuals(pooled, reference, design_effect)
    rate = shift_odds((group + reference).event_rate, -pooled.bins.binomial_counts.log_ratio)
    n_total = np.maximum(n_group + n_reference, TINY)
    contrast_weights = n_group * n_reference / n_total
    variances = contrast_weights * estimate_bernoulli_variance(rate, n_total)

    def sample_null(bin_indices: Array, n_draws: int) -> Array:
        """Permute each bin's outcomes between the group and the reference."""
        n_drawn, n_remaining = (np.ceil(counts[bin_indices] - 1e-9).clip(1) for counts in (n_group, n_reference))
        n_population = n_drawn + n_remaining
        n_events = np.round(rate[bin_indices] * n_population).clip(1, n_population - 1)
        return sample_standardized_hypergeometric(n_events, n_population, n_drawn, n_draws, rng)

    # The adjustment for unequal predictions within a bin must not move a count outside the permutation's support.
    min_excess = -np.minimum(n_group * rate, n_reference * (1 - rate))
    max_excess = np.minimum(n_group * (1 - rate), n_reference * rate)
    excess_events = (contrast_weights * (group_residuals - reference_residuals)).clip(min_excess, max_excess)
    return compute_score_pvalue(pooled.bins, excess_events, variances, sample_null, rng, min_pvalue)


def _subtract_statistics(total: BinStatistics, subset: BinStatistics) -> BinStatistics:
    """Return the statistics of the complement of `subset`. A bin with only rounding error left is set to 0."""
    is_nonempty = total.weight > subset.weight * (1 + 1e-9)
    return BinStatistics(np.where(is_nonempty, np.maximum(total.stacked - subset.stacked, 0), 0))


def _compute_reference_set_pvalues(
    compute_pvalues: Callable[[list[int]], list[float]], groups: Sequence[Part], alpha: float
) -> list[float]:
    """Return each group's p-value against a reference set of mutually consistent groups.

    One miscalibrated group makes every other group differ from its complement. So the reference set starts as all
    groups, and each round removes the half of its differing members with the largest errors, until none differs.

    Args:
        compute_pvalues: Maps the indices of a reference set to the p-values of all groups.
    """
    reference_set = list(range(len(groups)))
    pvalues = compute_pvalues(reference_set)
    while len(reference_set) > 2:  # If only two groups are left and they differ, neither is the outlier.
        is_rejected = reject_holm([pvalues[index] for index in reference_set], alpha)
        differing = sorted(compress(reference_set, is_rejected), key=lambda index: groups[index].error.estimate)
        if not differing:
            break
        reference_set = sorted(set(reference_set).difference(differing[len(differing) // 2 :]))
        pvalues = compute_pvalues(reference_set)
    return pvalues


def _list_nonempty_groups(summary: DataSummary, names: Mapping[int, Label]) -> list[int]:
    nonempty_codes = summary.group_codes
    return [code for code in names if code in nonempty_codes]


def compare_groups(
    summary: DataSummary, names: Mapping[int, Label], config: InferenceConfig, alpha: float
) -> list[Group]:
    """Test each non-empty group for miscalibration and for a difference from the other groups.

    Args:
        names: Name of each group code, in the order of the result.
        alpha: Family-wise error rate, which the two families of tests split equally.
    """
    codes = _list_nonempty_groups(summary, names)
    config = replace(config, n_tests=math.ceil(2 * len(codes) * (1 - config.level) / alpha))

    def evaluate_group(code: int) -> tuple[Part, Array, float]:
        grid_stats = summary.get_group_statistics(code)
        group = evaluate_subgroup(names[code], BinaryPosterior(grid_stats, summary.seed), config)
        return group, grid_stats.stats.sum(axis=0).stacked, grid_stats.design_effect

    groups, group_stats, design_effects = zip(*map_parallel(evaluate_group, codes), strict=True)
    stacked_stats = BinStatistics(np.stack(group_stats, axis=1))
    pooled_stats = GridStatistics(LogitGrid.build_per_group(), summary.n_observations, stacked_stats)
    pooled = BinaryPosterior(pooled_stats, summary.seed)
    strata = pooled.bins.fold_stats
    mean_design_effect = float(np.average(design_effects, weights=[group.n for group in groups]))
    rng = make_rng(summary.seed, "bootstrap")

    def compute_pvalues(reference_set: list[int]) -> list[float]:
        total, members = strata[np.array(reference_set)].sum(axis=0), set(reference_set)
        pvalues = []
        for index, design_effect in enumerate(design_effects):
            reference = _subtract_statistics(total, strata[index]) if index in members else total
            effect = max(design_effect, mean_design_effect)
            pvalues.append(_compute_contrast_pvalue(pooled, strata[index], reference, effect, rng, config.min_pvalue))
        return pvalues

    pvalues = _compute_reference_set_pvalues(compute_pvalues, groups, alpha / 2)
    miscalibrated = reject_holm([group.pvalue for group in groups], alpha / 2)
    differs = reject_holm(pvalues, alpha / 2)
    return [
        Group(**vars(group), miscalibrated=miscalibrated[index], differs=differs[index], differs_pvalue=pvalues[index])
        for index, group in enumerate(groups)
    ]


@dataclass(frozen=True)
class GateLimits:
    """Upper limits on the L1 error and on the relative error. None disables a limit."""

    max_error: float | None
    max_ratio: float | None


@dataclass(frozen=True)
class GateDecision:
    """The result of comparing a confidence interval with `GateLimits`.

    Attributes:
        rows_needed: Approximate sample size that would resolve an undecided result, if the estimate is correct.
    """

    status: GateStatus
    rows_needed: int | None = None


def combine_gate_statuses(statuses: Iterable[GateStatus]) -> GateStatus:
    """Return the worst of `statuses`."""
    return min(statuses, key=GATE_STATUS_ORDER.index)


def evaluate_gate(limits: GateLimits, error: CalibrationError, binary_error: CalibrationError) -> GateDecision:
    """Decide whether the confidence intervals are within `limits`, above them, or inconclusive.

    Args:
        error: The result to compare with `limits.max_error`.
        binary_error: The result to compare with `limits.max_ratio`: `error` itself, or the top-label error.
    """
    checks = []
    if limits.max_error is not None:
        checks.append((Estimate(error.estimate, error.low, error.high), limits.max_error))
    if limits.max_ratio is not None:
        assert binary_error.ratio and binary_error.ratio_low and binary_error.ratio_high
        log_ratio = Estimate(*map(math.log, (binary_error.ratio, binary_error.ratio_low, binary_error.ratio_high)))
        checks.append((log_ratio, math.log(limits.max_ratio)))
    if any(value.low > limit for value, limit in checks):
        return GateDecision("above")
    size_factors = [compute_decision_size_factor(value, limit) for value, limit in checks if value.high > limit]
    if limits.max_ratio is not None and not binary_error.significant:
        size_factors.append(compute_minority_size_factor(get_expected_minority_count(binary_error)))
    size_factor = max(size_factors, default=1)
    if size_factor == 1 and all(value.high <= limit for value, limit in checks):
        return GateDecision("within")
    return GateDecision("undecided", None if has_few_clusters(error) else round_sample_size(size_factor * error.n))


def evaluate_group_gates(
    summary: DataSummary, names: Mapping[int, Label], config: InferenceConfig, limits: GateLimits
) -> list[tuple[Label, CalibrationError, GateDecision]]:
    """Return the name, error and gate decision of each non-empty group, in the order of `names`.

    A single group can fail the whole gate, so "above" must hold for a Bonferroni-corrected interval.
    """
    codes = _list_nonempty_groups(summary, names)
    corrected_level = min(1 - (1 - config.level) / len(codes), MAX_CONFIDENCE_LEVEL)

    def evaluate_group(code: int) -> tuple[Label, CalibrationError, GateDecision]:
        grid_stats = summary.get_group_statistics(code)
        posterior = BinaryPosterior(grid_stats, summary.seed)
        group_config = replace(config, n_observations=grid_stats.n_observations)
        error = estimate_l1_error(posterior, group_config)
        decision = evaluate_gate(limits, error, error)
        if decision.status == "above":
            corrected_error = estimate_l1_error(posterior, replace(group_config, level=corrected_level))
            decision = evaluate_gate(limits, corrected_error, corrected_error)
        return names[code], error, decision

    return map_parallel(evaluate_group, codes)
