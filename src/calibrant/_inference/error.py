"""Assembly of a `CalibrationError` from a posterior: estimate, interval, V-ECE, p-value, direction and sample size."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from calibrant._data.distances import L1, Distance, Metric, resolve_distance
from calibrant._data.notions import TOP_LABEL, Notion
from calibrant._inference import intervals, result
from calibrant._inference.adapters import SubsampledPosterior, map_binary_posteriors
from calibrant._inference.binary_test import compute_binary_pvalue, compute_min_pvalue
from calibrant._inference.estimate import Estimate
from calibrant._inference.intervals import is_significant
from calibrant._inference.multiclass_test import compute_multiclass_pvalue
from calibrant._inference.result import CalibrationError, Direction
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._models.posterior import Posterior
from calibrant._summary.summary import DataSummary
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Label
from calibrant._utils.threads import set_serial_blas

_MAX_SINGLE_PASS_TESTS = 16
_PVALUE_REFINE_FACTOR = 6  # p-values within this factor of the Monte Carlo resolution are candidates for refinement

# The fraction of the error that a direction must account for to be reported.
_TOP_LABEL_MAJORITY = 0.7  # among two directions
_BINARY_MAJORITY = 0.75  # among four overlapping directions
_MULTICLASS_MAJORITY = 0.4  # of the total variation distance
# If nearly all predictions are on one side of 1/2, two directions tie, and "too high" or "too low" is the clearer one.
_SHIFT_DIRECTION_BONUS = 0.05


@dataclass(frozen=True)
class InferenceConfig:
    """The settings of one calibration error estimate.

    Attributes:
        level: The confidence level.
        n_observations: The size of the full data set, which may exceed what the posterior is fitted to.
        n_tests: The number of tests in the multiple testing correction that the p-value will enter.
    """

    notion: Notion
    level: float
    n_observations: int
    n_classes: int = 2
    n_tests: int = 1

    @property
    def min_pvalue(self) -> float:
        return compute_min_pvalue(self.level, self.n_tests)


def _select_direction(fractions: dict[Direction, float], min_fraction: float) -> Direction:
    direction = max(fractions, key=fractions.__getitem__)
    return direction if fractions[direction] >= min_fraction else "mixed"


def _classify_binary_direction(posterior: BinaryPosterior, is_top_label: bool) -> Direction:
    """Return the direction that accounts for most of the L1 distance to the posterior mean."""
    bins = posterior.bins
    excess = (bins.probs - posterior.mean_probs) * bins.weight_fraction
    excess /= np.abs(excess).sum() + TINY
    too_high = float(excess[excess > 0].sum())
    if is_top_label:
        return _select_direction({"over-confident": too_high, "under-confident": 1 - too_high}, _TOP_LABEL_MAJORITY)
    excess_confidence = excess * np.sign(bins.probs - 0.5)
    fractions: dict[Direction, float] = {
        "over-confident": float(excess_confidence[excess_confidence > 0].sum()),
        "under-confident": -float(excess_confidence[excess_confidence < 0].sum()),
        "too high": too_high + _SHIFT_DIRECTION_BONUS,
        "too low": 1 - too_high + _SHIFT_DIRECTION_BONUS,
    }
    return _select_direction(fractions, _BINARY_MAJORITY)


def _classify_multiclass_direction(posterior: SubsampledPosterior) -> Direction:
    """Return the direction of the top class's net error, if it is a large fraction of the total variation distance."""
    data, fitted_probs = posterior.eval_data, posterior.mean_probs
    top_index = np.arange(data.n_samples), data.probs.argmax(axis=1)
    total_variation = data.sampling.mean(posterior.compute_distances_to(fitted_probs, L1)) / 2
    excess = data.sampling.mean(data.probs[top_index] - fitted_probs[top_index]) / (total_variation + TINY)
    return _select_direction({"over-confident": excess, "under-confident": -excess}, _MULTICLASS_MAJORITY)


def _estimate_size_factor(
    effective_n: float, notion: Notion, l1_high: float, ratio: Estimate | None, mean_prediction: float | None
) -> float:
    """Return the factor by which the sample size must grow to exclude a severe error, or 1 if it suffices."""
    factors = [1.0, result.MIN_EFFECTIVE_SAMPLES / effective_n]
    severe_error = result.SEVERE_ERROR * (2 if notion.is_full_vector else 1)  # L1 counts misplaced probability twice
    if l1_high > severe_error:
        factors.append(result.compute_bound_size_factor(l1_high, severe_error))
    if ratio is not None and mean_prediction is not None and notion != TOP_LABEL:
        minority_factor = result.compute_minority_size_factor(min(mean_prediction, 1 - mean_prediction) * effective_n)
        factors.append(minority_factor)
        if minority_factor == 1 and ratio.high > result.SEVERE_RATIO:
            factors.append(result.compute_bound_size_factor(np.log(ratio.high), np.log(result.SEVERE_RATIO)))
    return max(factors)


def _build_errors[P: Posterior](
    posterior: P,
    compute_interval: Callable[[P, Distance, float, float, float], Estimate],
    distances: Sequence[Distance],
    config: InferenceConfig,
    pvalue: float,
    direction: Direction,
    ratio: Estimate | None = None,
    mean_prediction: float | None = None,
    is_subsampled: bool = False,
) -> list[CalibrationError]:
    """Return a result for each of `distances`, given the quantities that are specific to the type of `posterior`.

    Args:
        compute_interval: Takes the posterior, a distance, the level, the p-value and V-ECE.
        ratio: The relative error of a binary problem.
        mean_prediction: The mean prediction of a binary problem.
        is_subsampled: Whether `posterior` is fitted to a subsample, in which case more samples would not help.
    """

    @cache
    def estimate_distance(distance: Distance) -> tuple[Estimate, float]:
        vece = posterior.compute_vece(distance)
        interval = compute_interval(posterior, distance, config.level, pvalue, vece)
        return interval, np.inf if interval.estimate == np.inf else vece

    size_factor = 1.0
    if not is_significant(pvalue, config.level):
        l1_high = estimate_distance(L1)[0].high
        size_factor = _estimate_size_factor(posterior.effective_n, config.notion, l1_high, ratio, mean_prediction)
    has_few_clusters = posterior.df < result.MIN_CLUSTERS - 1
    needs_samples = size_factor > 1 and not is_subsampled and not has_few_clusters

    def build_error(distance: Distance) -> CalibrationError:
        interval, vece = estimate_distance(distance)
        return CalibrationError(
            **vars(interval),
            vece=max(vece, 0.0),
            pvalue=pvalue,
            metric=distance.name,
            notion=config.notion.name,
            confidence_level=config.level,
            n=config.n_observations,
            n_classes=config.n_classes,
            effective_n=float(posterior.effective_n),
            direction=direction,
            enough_rows=bool(size_factor == 1),
            rows_needed=result.round_sample_size(size_factor * config.n_observations) if needs_samples else None,
            ratio=ratio.estimate if ratio else None,
            ratio_low=ratio.low if ratio else None,
            ratio_high=ratio.high if ratio else None,
            _few_clusters=has_few_clusters,
            _mean_prediction=mean_prediction,
            _unclipped_vece=vece,
        )

    return [build_error(distance) for distance in distances]


def _estimate_binary_errors(
    posterior: BinaryPosterior, distances: Sequence[Distance], config: InferenceConfig, pvalue: float | None = None
) -> list[CalibrationError]:
    pvalue = compute_binary_pvalue(posterior, config.min_pvalue) if pvalue is None else pvalue
    direction = _classify_binary_direction(posterior, config.notion == TOP_LABEL)
    ratio = intervals.estimate_relative_error(posterior, config.level, is_significant(pvalue, config.level))
    compute_interval, mean_prediction = intervals.compute_error_interval, intervals.compute_mean_prediction(posterior)
    return _build_errors(posterior, compute_interval, distances, config, pvalue, direction, ratio, mean_prediction)


def estimate_l1_error(
    posterior: BinaryPosterior, config: InferenceConfig, pvalue: float | None = None
) -> CalibrationError:
    """Return the L1 error of a binary problem. The test is run unless `pvalue` is given."""
    return _estimate_binary_errors(posterior, [L1], config, pvalue)[0]


def compute_multiclass_errors(
    posterior: SubsampledPosterior, distances: Sequence[Distance], config: InferenceConfig
) -> list[CalibrationError]:
    """Return a result for each of `distances` between full probability vectors."""
    pvalue = compute_multiclass_pvalue(posterior, config.level, config.min_pvalue)
    direction, compute_interval = _classify_multiclass_direction(posterior), intervals.compute_multiclass_interval
    is_subsampled = posterior.sampling.n_observations != config.n_observations
    return _build_errors(posterior, compute_interval, distances, config, pvalue, direction, is_subsampled=is_subsampled)


def _combine_simes(pvalues: Sequence[float]) -> float:
    return float((np.sort(pvalues) * len(pvalues) / np.arange(1, len(pvalues) + 1)).min())


def _estimate_problem_errors(
    summary: DataSummary, distances: Sequence[Distance], config: InferenceConfig
) -> list[list[CalibrationError]]:
    """Return the results of the notion's binary problems, indexed by problem and then by distance.

    With many classes, resolving p-values to the corrected significance level is expensive. A first pass then uses the
    default resolution, and small p-values are refined only if the combined test does not already reject.
    """

    def estimate_errors(n_tests: int, columns: list[int] | None = None) -> list[list[CalibrationError]]:
        estimate = partial(_estimate_binary_errors, distances=distances, config=replace(config, n_tests=n_tests))
        return map_binary_posteriors(summary, config.notion, estimate, columns)

    n_problems = summary.n_classes if config.notion.is_per_class else 1
    if n_problems <= _MAX_SINGLE_PASS_TESTS:
        return estimate_errors(n_problems)
    errors_by_class = estimate_errors(1)
    pvalues = [errors[0].pvalue for errors in errors_by_class]
    unresolved = np.flatnonzero(np.array(pvalues) <= _PVALUE_REFINE_FACTOR * config.min_pvalue).tolist()
    if unresolved and not is_significant(_combine_simes(pvalues), config.level):
        for index, errors in zip(unresolved, estimate_errors(n_problems, unresolved), strict=True):
            errors_by_class[index] = errors
    return errors_by_class


def _aggregate_class_errors(per_class: dict[Label, CalibrationError]) -> CalibrationError:
    """Return the mean error over classes, with Simes' p-value. Averaging the bounds allows for correlated classes."""
    errors = list(per_class.values())

    def compute_mean(attribute: str) -> float:
        return float(np.mean([getattr(error, attribute) for error in errors]))

    pvalue = _combine_simes([error.pvalue for error in errors])
    is_rejected = is_significant(pvalue, errors[0].confidence_level)
    mean_interval = Estimate(compute_mean("estimate"), compute_mean("low"), compute_mean("high"))
    direction_counts = Counter(error.direction for error in errors if error.significant)
    majority_directions = [direction for direction, count in direction_counts.items() if count > len(errors) / 2]
    enough_rows = is_rejected or compute_mean("enough_rows") >= 0.5
    required_sizes = [error.n if error.enough_rows else error.rows_needed or np.inf for error in errors]
    return replace(
        errors[0],
        **vars(intervals.align_interval_with_test(mean_interval, is_rejected)),
        vece=max(0.0, compute_mean("_unclipped_vece")),
        pvalue=pvalue,
        effective_n=compute_mean("effective_n"),
        direction=majority_directions[0] if majority_directions else "mixed",
        enough_rows=enough_rows,
        rows_needed=None if enough_rows else result.round_sample_size(np.median(required_sizes)),
        ratio=None,
        ratio_low=None,
        ratio_high=None,
        per_class=per_class,
        _mean_prediction=None,
        _unclipped_vece=compute_mean("_unclipped_vece"),
    )


def estimate_summary_errors(
    summary: DataSummary, metrics: Sequence[Metric], notion: Notion, level: float
) -> list[CalibrationError]:
    """Return the calibration error of `summary` for each of `metrics`, which share one fit and one test."""
    distances = [resolve_distance(metric, notion) for metric in metrics]
    config = InferenceConfig(notion, limits.check_confidence_level(level), summary.n_observations, summary.n_classes)
    if notion.is_full_vector:
        with set_serial_blas():
            posterior = SubsampledPosterior(summary.sample, summary.seed, summary=summary)
            return compute_multiclass_errors(posterior, distances, config)
    errors_by_problem = _estimate_problem_errors(summary, distances, config)
    if not notion.is_per_class:
        return errors_by_problem[0]
    class_names, errors_by_metric = summary.schema.class_names, zip(*errors_by_problem, strict=True)
    return [_aggregate_class_errors(dict(zip(class_names, errors, strict=True))) for errors in errors_by_metric]
