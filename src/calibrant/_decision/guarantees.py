"""Binomial tests that find a threshold whose precision or recall holds in the population.

The candidate thresholds are the distinct scores in decreasing order, and arrays have shape (n_thresholds,) unless
stated otherwise. For precision, a trial is a selected sample and an error is a false positive. For recall, a trial is a
positive sample and an error is a false negative. `alpha` is the allowed probability that the guarantee fails.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant._data import CalibrationData
from calibrant._statistics.intervals import shift_odds
from calibrant._statistics.variance import estimate_max_design_effect
from calibrant._summary.bins import aggregate_by_score
from calibrant._summary.trials import estimate_label_weights
from calibrant._utils.arrays import TINY, Array, Index
from calibrant._utils.threads import make_blocks

# Between checkpoints, the allowed error count grows by the smaller of a factor and a number of standard deviations.
_CHECKPOINT_GROWTH_FACTOR, _CHECKPOINT_STEP_STD = 1.08, 0.5
# Alpha has three parts. Two are invariant to monotone transformations of the scores: one is allocated to each doubling
# of the trials, and one goes to a Bonferroni test. The remainder is allocated where the scores predict a rejection.
_DOUBLING_FRACTION, _MAX_BONFERRONI_FRACTION = 0.1, 0.05
_MIN_START_Z = 3.5  # With this predicted z-score, a checkpoint almost surely passes if the scores are calibrated.
_PVALUE_BLOCK_SIZE = 2048  # For a search that stops at the first rejection.
_N_DESIGN_EFFECT_KNOTS = 16  # The design effect of precision is interpolated between this many thresholds.


@dataclass(frozen=True, eq=False)
class BinomialTests:
    """A one-sided binomial test for each threshold.

    Attributes:
        n_errors: The effective number of errors, which accounts for weights and clusters.
        n_trials: The effective number of trials.
        null_error_rate: The error rate among those trials at which the threshold would exactly meet its target.
    """

    n_errors: Array
    n_trials: Array
    null_error_rate: Array

    @classmethod
    def from_counts(cls, n_successes: Array, n_errors: Array, target: float, log_ratio: Array | float) -> BinomialTests:
        """Build tests of the success rate `target`. `log_ratio` is the log of a success's weight over an error's."""
        return cls(n_errors, n_successes + n_errors, shift_odds(np.full(len(n_errors), 1 - target), log_ratio))

    @property
    def null_errors(self) -> Array:
        """The expected number of errors under the null hypothesis."""
        return self.n_trials * self.null_error_rate

    def compute_pvalues(self, indices: Index) -> Array:
        """Return the null probability of at most the observed number of errors, for the thresholds at `indices`."""
        from scipy.special import betainc

        n_errors, n_trials, rate = self.n_errors[indices], self.n_trials[indices], self.null_error_rate[indices]
        pvalues = betainc(np.maximum(n_trials - n_errors, 1e-12), n_errors + 1, 1 - rate)
        return np.where(n_errors < n_trials, pvalues, 1.0)


def count_min_trials(error_rate: float, alpha: float) -> float:
    """Return the number of error-free trials that reject `error_rate` at level `alpha`."""
    return float(np.log(alpha) / np.log1p(-error_rate))


def _find_checkpoints(n_trials: Array, error_rate: float, alpha: float) -> Array:
    """Return the indices of the thresholds to test.

    For each error count on a grid, this is the first threshold at which that count would be significant. A binomial
    test at any other number of trials would be conservative.
    """
    from scipy.special import bdtrin

    max_count = 2 + error_rate * n_trials[-1]
    crossover = min((_CHECKPOINT_STEP_STD / (_CHECKPOINT_GROWTH_FACTOR - 1)) ** 2, max_count)
    geometric = _CHECKPOINT_GROWTH_FACTOR ** np.arange(np.log(crossover) / np.log(_CHECKPOINT_GROWTH_FACTOR))
    quadratic = np.arange(np.sqrt(crossover), np.sqrt(max_count) + 1, _CHECKPOINT_STEP_STD / 2) ** 2
    error_counts = np.unique(np.floor(np.append(geometric, quadratic))) - 1
    min_trials = bdtrin(error_counts, alpha, error_rate)
    min_trials[error_counts <= 0] = count_min_trials(error_rate, alpha)
    last_index = len(n_trials) - 1
    return np.unique(np.append(np.searchsorted(n_trials, min_trials).clip(max=last_index), last_index))


def _split_alpha(n_trials: Array, predicted_z: Array) -> Array:
    """Return the fraction of alpha that is allocated to each checkpoint. All arrays have shape (n_checkpoints,).

    A checkpoint that passes transfers its alpha to the next, so for calibrated scores, an allocation to one that is
    certain to pass costs no power.
    """
    is_doubling = np.diff(np.floor(np.log2((n_trials + 1) / (n_trials[0] + 1))), prepend=0) > 0
    is_doubling[0] = not is_doubling.any()
    doubling_fractions, best_index = is_doubling / is_doubling.sum(), predicted_z.argmax()
    if predicted_z[best_index] <= 0:
        return doubling_fractions
    is_start = is_doubling & (predicted_z > _MIN_START_Z) & (np.arange(len(n_trials)) < best_index)
    is_start[best_index] = True
    return _DOUBLING_FRACTION * doubling_fractions + (1 - _DOUBLING_FRACTION) * is_start / is_start.sum()


def _run_fallback_procedure(tests: BinomialTests, predicted_precision: Array, precision: float, alpha: float) -> int:
    """Run Wiens' fallback procedure on the checkpoints, and return the last index that passes, or -1.

    The procedure is valid because the order of the checkpoints and their allocations do not depend on the labels.
    """
    n_trials = np.maximum.accumulate(tests.null_errors) / (1 - precision)
    indices = _find_checkpoints(n_trials, 1 - precision, alpha * (1 - _DOUBLING_FRACTION))
    n_trials = n_trials[indices]
    predicted_z = (predicted_precision[indices] - precision) * np.sqrt(n_trials / (precision * (1 - precision)))
    allocations = alpha * _split_alpha(n_trials, predicted_z)
    last_index, available_alpha = -1, 0.0
    for index, pvalue, allocation in zip(indices, tests.compute_pvalues(indices), allocations, strict=True):
        available_alpha += allocation
        if available_alpha > 0 and pvalue <= available_alpha:
            last_index = int(index)
        else:
            available_alpha = 0.0
    return last_index


def find_precision_index(
    tests: BinomialTests, predicted_precision: Array, precision: float, alpha: float
) -> int | None:
    """Return the index of the lowest threshold whose precision significantly exceeds `precision`, or None.

    Args:
        predicted_precision: The mean predicted probability of the samples that each threshold selects.
    """
    bonferroni_alpha = alpha * min(1 - precision, _MAX_BONFERRONI_FRACTION)
    last_index = _run_fallback_procedure(tests, predicted_precision, precision, alpha - bonferroni_alpha)
    # Errors only accumulate, so all thresholds that allow the same error count are a single Bonferroni test. There are
    # 1 - precision times as many counts as samples, so that fraction of alpha matches a Bonferroni test per sample.
    null_errors = tests.null_errors
    n_tests = min(max(null_errors.max(), 1), len(null_errors))
    # Skip the p-values of thresholds whose squared z-score is at most 2, which cannot be significant.
    shortfall = np.maximum(null_errors - tests.n_errors, 0)
    candidates = np.flatnonzero(np.square(shortfall) > 2 * null_errors * (1 - tests.null_error_rate))
    candidates = candidates[candidates > last_index]
    if len(significant := candidates[tests.compute_pvalues(candidates) <= bonferroni_alpha / n_tests]):
        return int(significant[-1])
    return last_index if last_index >= 0 else None


def find_recall_index(tests: BinomialTests, candidates: Array, alpha: float) -> int | None:
    """Return the first significant index among `candidates`, or None.

    Recall is monotone in the threshold, so the tests need no multiplicity correction.
    """
    candidates = candidates[(tests.n_errors < tests.null_errors)[candidates]]
    for block in make_blocks(len(candidates), _PVALUE_BLOCK_SIZE):
        if len(significant := candidates[block][tests.compute_pvalues(candidates[block]) <= alpha]):
            return int(significant[0])
    return None


def _estimate_rate_design_effect(data: CalibrationData, is_trial: Array, is_success: Array) -> float:
    """Return the design effect of the success rate among the trials. Both masks have shape (n_samples,)."""
    indices = np.flatnonzero(is_trial)
    sampling = replace(data.sampling, cluster_keys=data.sampling.cluster_codes).take(indices)
    successes = is_success[indices]
    return estimate_max_design_effect(sampling, successes.astype(np.uint8), [successes.astype(float)])


@dataclass(frozen=True, eq=False)
class RankedScores:
    """Binary data aggregated by distinct score.

    Attributes:
        scores: The distinct scores in decreasing order, which are the candidate thresholds.
        weights: The total sample weight at each score.
        positive_weights: The total weight of the positive samples at each score.
    """

    data: CalibrationData
    scores: Array
    weights: Array
    positive_weights: Array

    @classmethod
    def from_data(cls, data: CalibrationData) -> RankedScores:
        if data.sampling.weights is None and data.sampling.cluster_keys is None:  # Faster, as it needs no argsort.
            return cls(data, *(values[::-1] for values in aggregate_by_score(data)))
        (scores, ranks), weights = data.unique_scores, data.sampling.weights_or_ones
        totals, positive_totals = np.bincount(ranks, weights), np.bincount(ranks, weights * data.labels)
        return cls(data, scores[::-1], totals[::-1], positive_totals[::-1])

    @cached_property
    def _score_indices(self) -> Array:
        """The index in `scores` of each sample, shape (n_samples,)."""
        return len(self.scores) - 1 - self.data.unique_scores[1]

    @cached_property
    def _label_weights(self) -> tuple[Array, Array]:
        return estimate_label_weights(self.data)

    def compute_selected_means(self, values: Array) -> Array:
        """Return the weighted mean of `values`, which has an entry per score, at or above each threshold."""
        return np.cumsum(values * self.weights) / np.cumsum(self.weights)

    def _sum_by_threshold(self, values: Array, is_below: bool) -> Array:
        """Sum `values`, shape (n_samples,), over the samples at or above each threshold, or over those below it.

        No sample is below the lowest threshold, so that entry repeats the sum at the lowest score.
        """
        totals = np.bincount(self._score_indices, values)
        return np.append(np.cumsum(totals[::-1])[-2::-1], totals[-1]) if is_below else np.cumsum(totals)

    def _estimate_typical_weight(self, label: int, is_below: bool = False) -> Array | float:
        """Return the weight of one observation of `label` on one side of each threshold, even if none occurs there."""
        if (weights := self.data.sampling.weights) is None:
            return 1.0

        def compute_mean(sample_weight: Array) -> Array:
            totals = self._sum_by_threshold(sample_weight * self._label_weights[label], is_below)
            return totals / (self._sum_by_threshold(sample_weight, is_below) + TINY)

        return np.maximum(compute_mean(weights), compute_mean(weights * (self.data.labels == label)))

    def build_precision_tests(self, precision: float) -> BinomialTests:
        """Return the test that each threshold's precision exceeds `precision`."""
        design_effect: Array | float = 1.0
        if self.data.sampling.cluster_keys is not None:
            knots = np.unique(np.geomspace(1, len(self.scores), _N_DESIGN_EFFECT_KNOTS).round().astype(int)) - 1
            is_positive = self.data.labels == 1
            effects = [_estimate_rate_design_effect(self.data, self._score_indices <= i, is_positive) for i in knots]
            design_effect = np.interp(np.arange(len(self.scores)), knots, effects)
        negative_weight, positive_weight = self._estimate_typical_weight(0), self._estimate_typical_weight(1)
        n_successes = np.cumsum(self.positive_weights) / (positive_weight * design_effect)
        n_errors = np.cumsum((self.weights - self.positive_weights).clip(0)) / (negative_weight * design_effect)
        return BinomialTests.from_counts(n_successes, n_errors, precision, np.log(positive_weight / negative_weight))

    def build_recall_tests(self, recall: float) -> BinomialTests:
        """Return the test that each threshold's recall exceeds `recall`."""
        data, true_positives, design_effect = self.data, np.cumsum(self.positive_weights), 1.0
        if data.sampling.cluster_keys is not None:
            # Few positives lie below the threshold of a high recall, so the design effect is also taken at the median.
            cutoffs = self.scores[np.searchsorted(true_positives, np.multiply([recall, 0.5], true_positives[-1]))]
            design_effect = max(_estimate_rate_design_effect(data, data.labels == 1, data.scores >= x) for x in cutoffs)
        weight_above, weight_below = self._estimate_typical_weight(1), self._estimate_typical_weight(1, is_below=True)
        n_successes = true_positives / (weight_above * design_effect)
        n_errors = (true_positives[-1] - true_positives) / (weight_below * design_effect)
        return BinomialTests.from_counts(n_successes, n_errors, recall, np.log(weight_above / weight_below))
