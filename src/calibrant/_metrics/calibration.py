"""`calibration_error`, the default metric."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack, overload

from calibrant._calibration.crossfit import cross_predict_with_features
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.distances import Metric, map_metrics, resolve_distance
from calibrant._data.features import FeaturesLike
from calibrant._data.notions import Notion, NotionName, resolve_notion
from calibrant._inference import conditional
from calibrant._inference.conditional import FeatureError, OutOfFoldPredictions
from calibrant._inference.error import estimate_summary_errors
from calibrant._inference.result import CalibrationError
from calibrant._summary.summary import DataSummary
from calibrant._utils.arrays import ArrayLike, to_host


class _CalibrationErrorOptions(RowOptions, total=False):
    notion: NotionName
    confidence_level: float
    seed: int


def estimate_feature_errors(
    data: CalibrationData,
    held_out: OutOfFoldPredictions,
    marginal_errors: Sequence[CalibrationError],
    metrics: Sequence[Metric],
    seed: int,
) -> list[FeatureError]:
    """Return the error conditional on `data.features` for each of `metrics`.

    Args:
        held_out: Out-of-fold predictions for the result of `prepare_fit_data`.
        marginal_errors: The error without features for each of `metrics`.
    """
    notion = resolve_notion(marginal_errors[0].notion, data)
    pvalue = conditional.compute_search_pvalue(data, notion.name, marginal_errors[0].confidence_level, seed)
    return [
        conditional.estimate_conditional_error(error, pvalue, held_out, notion, resolve_distance(metric, notion))
        for error, metric in zip(marginal_errors, metrics, strict=True)
    ]


def prepare_fit_data(data: CalibrationData, notion: Notion) -> CalibrationData:
    """Return the data that a calibrator with features is fitted to under `notion`, with the scores in host memory."""
    problem = data if notion.is_per_class else notion.reduce(data)
    return replace(problem, scores=to_host(problem.scores))


@overload
def calibration_error(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    features: FeaturesLike,
    metric: Metric = ...,
    **options: Unpack[_CalibrationErrorOptions],
) -> FeatureError: ...
@overload
def calibration_error[M: Metric](
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    features: FeaturesLike,
    metric: list[M] | tuple[M, ...],
    **options: Unpack[_CalibrationErrorOptions],
) -> dict[M, FeatureError]: ...
@overload
def calibration_error(
    probs: ArrayLike, y: OutcomesLike, *, metric: Metric = ..., **options: Unpack[_CalibrationErrorOptions]
) -> CalibrationError: ...
@overload
def calibration_error[M: Metric](
    probs: ArrayLike, y: OutcomesLike, *, metric: list[M] | tuple[M, ...], **options: Unpack[_CalibrationErrorOptions]
) -> dict[M, CalibrationError]: ...
@add_row_options
def calibration_error[M: Metric](
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    metric: Metric | list[M] | tuple[M, ...] = "l1",
    notion: NotionName = "full",
    features: FeaturesLike | None = None,
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> CalibrationError | Mapping[M, CalibrationError]:
    """Estimate the calibration error: the mean distance d(f, C) from the prediction f to C = E[y | f].

    Args:
        probs: Predictions, shape (n_samples,) for the positive class, (n_samples, n_classes), or
            (n_samples, n_classes, height, width).
        y: Labels, in the shape of `probs` without the class axis.
        metric: "l1", "l2", "linf", a number p >= 1, "brier", "kl", "over", "under", a function d(f, c) that is convex
            in c, or a list of these. A norm is over the classes of one sample, so all norms agree on binary data.
        notion: "full", "top-label", "class-wise" or "multi-label".
        features: A data frame or array with one row per sample. If given, C is E[y | f, features].
        confidence_level: The level of the interval and the test.
        seed: The random seed. Results are reproducible for the same input and seed.

    Returns:
        A `CalibrationError`, or a `FeatureError` if `features` is given. A list of metrics gives a dict from each
        metric to its result, computed from one fit.

    Examples:
        >>> import numpy as np, calibrant as cb
        >>> rng = np.random.default_rng(0)
        >>> true_probs = rng.uniform(0.2, 0.8, 20_000)
        >>> result = cb.calibration_error(true_probs + 0.1, rng.random(20_000) < true_probs)
        >>> round(result.estimate, 2), result.direction
        (0.1, 'too high')
    """
    data = validate_inputs(probs, y, options, notion, features=features)
    summary, reduction = DataSummary.from_data(data, seed), resolve_notion(notion, data)

    def estimate_errors(metrics: Sequence[Metric]) -> list[CalibrationError]:
        errors = estimate_summary_errors(summary, metrics, reduction, confidence_level)
        if not data.features:
            return errors
        held_out = cross_predict_with_features(prepare_fit_data(data, reduction), seed)
        return list(estimate_feature_errors(data, held_out, errors, metrics, seed))

    return map_metrics(metric, estimate_errors)
