"""Performance estimation without labels.

Each metric is its expectation under the calibrated probabilities of the new samples. It is computed under both
covariate shift and label shift, and its variance comes from the delta method.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrant._calibration.class_ratios import estimate_class_ratios
from calibrant._calibration.crossfit import fit_calibration_map, fit_default_map
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, validate_inputs
from calibrant._data.censored import check_uncensored
from calibrant._data.columns import get_column_names, resolve_column_order
from calibrant._data.scores import convert_scores, count_classes
from calibrant._diagnostics.shift import ShiftType, classify_shift, compute_score_psi, compute_weight_fractions
from calibrant._inference.estimate import NAN_ESTIMATE, Estimate
from calibrant._maps.primitives import apply_map, clip_probabilities
from calibrant._plotting.style import COLORS, GRAY, add_legend, create_axes, format_axes
from calibrant._statistics.intervals import compute_critical_z
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, ArrayLike, Label, sum_rows, to_host, to_two_columns
from calibrant._utils.threads import set_serial_blas, set_thread_limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_CLASSES = 1000
_MAX_PROB_VALUES = 50_000_000  # Limit on n_samples * n_classes, for each data set.
_MIN_MINORITY_SAMPLES = 5  # Minimum number of reference observations outside the majority class.
_LOG_RATIO_PRIOR_STD = 2.0  # Prior on the log change of a class's frequency, for scores that barely identify it.
_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "prevalence": "Prevalence",
    "precision": "Precision",
    "recall": "Recall",
    "auroc": "AUROC",
    "brier": "Brier score",
}
_SHIFT_DESCRIPTIONS: dict[ShiftType, str] = {
    "none": "The scores are distributed as in the reference",
    "label": "The scores have shifted as they would if only the frequencies of the classes had changed",
    "covariate": "The scores have shifted in a way that no plausible change in the frequencies of the classes explains",
}
_CONCEPT_DRIFT_CAVEAT = (
    "The intervals allow for a change in either the class frequencies or the inputs, which can look alike. "
    "Without labels, a change in how outcomes depend on the inputs cannot be seen, nor can a fault that leaves the "
    "scores plausible. These figures assume that there is none."
)


@dataclass(frozen=True)
class PerformanceEstimate:
    """The expected metrics on unlabeled samples. An undefined metric is NaN.

    Attributes:
        accuracy: Fraction of correct predictions.
        prevalence: Frequency of the positive class; NaN for multiclass input.
        precision: Precision of the positive class, or its macro average for multiclass input.
        recall: Recall of the positive class, or its macro average.
        auroc: Area under the ROC curve, or its one-vs-rest macro average.
        brier: Brier score.
        psi: Population stability index of the scores.
        shift: "none", "label" if a change in class frequencies explains the new scores, or else "covariate".
        shift_pvalue: The p-value for the hypothesis that at most the class frequencies changed.
        n: Number of new samples.
        confidence_level: Coverage of each interval.
        class_prevalences: Estimated frequency of each class.
        reference: Each metric on the labeled reference.
    """

    accuracy: Estimate
    prevalence: Estimate
    precision: Estimate
    recall: Estimate
    auroc: Estimate
    brier: Estimate
    psi: float
    shift: ShiftType
    shift_pvalue: float
    n: int
    confidence_level: float
    class_prevalences: dict[Label, float] = field(repr=False)
    reference: dict[str, float] = field(repr=False)

    def _list_defined_metrics(self) -> list[tuple[str, Estimate, float]]:
        """Return the title, estimate and reference value of each metric that is not NaN."""
        names = [name for name in _METRIC_TITLES if not math.isnan(getattr(self, name).estimate)]
        return [(_METRIC_TITLES[name], getattr(self, name), self.reference.get(name, math.nan)) for name in names]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with None for an undefined metric."""
        undefined = {name: None for name in _METRIC_TITLES if math.isnan(getattr(self, name).estimate)}
        prevalences = {str(name): value for name, value in self.class_prevalences.items()}
        return asdict(self) | undefined | {"class_prevalences": prevalences}

    def __str__(self) -> str:
        summary = f"{_SHIFT_DESCRIPTIONS[self.shift]} (PSI {self.psi:.2f})."
        header = f"{'':12} {'Reference':>9}  Estimate for {self.n:,} rows ({100 * self.confidence_level:g}% interval)"
        rows = [
            f"{title:12} {reference:9.3g}  {value.estimate:.3g} ({value.low:.3g} to {value.high:.3g})"
            for title, value, reference in self._list_defined_metrics()
        ]
        return "\n".join([summary, header, *rows, _CONCEPT_DRIFT_CAVEAT])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each estimate, its interval and its reference value on `ax` or in a new figure, and return the axes."""
        ax = ax or create_axes((6.4, 3.2))
        titles, metrics, references = zip(*self._list_defined_metrics(), strict=True)
        estimates, lows, highs = np.transpose([(metric.estimate, metric.low, metric.high) for metric in metrics])
        positions = range(len(titles))
        ax.hlines(positions, lows, highs, color=COLORS[0], alpha=0.35, linewidth=6)
        estimate_handle = ax.plot(estimates, positions, "o", color=COLORS[0], markersize=5)[0]
        reference_handle = ax.plot(references, positions, "|", color=GRAY, markersize=14, markeredgewidth=2)[0]
        ax.set_yticks(positions, titles)
        ax.set(xlim=(0, max(1, *highs)), ylim=(len(titles) - 0.5, -0.5))
        label = f"Estimated, with its {100 * self.confidence_level:g}% interval"
        add_legend(ax, [(estimate_handle, label), (reference_handle, "Reference")], "lower left", 2, (0, 1))
        format_axes(ax, f"Shift: {self.shift}; PSI {self.psi:.2f}", "")
        return ax


def _compute_expected_auroc(ranks: Array, positives: Array, negatives: Array) -> tuple[float, Array]:
    """Return the AUROC, and its gradient with respect to each sample's positive weight, shape (n_samples,).

    Args:
        ranks: Dense rank of each sample's score, from 0.
        positives: Weight of each sample as a positive.
        negatives: Weight of each sample as a negative.
    """
    positive_totals, negative_totals = np.bincount(ranks, positives) + TINY, np.bincount(ranks, negatives) + TINY
    positive_mass, negative_mass = positive_totals.sum(), negative_totals.sum()
    negatives_below = (np.cumsum(negative_totals) - negative_totals / 2) / negative_mass
    positives_above = 1 - (np.cumsum(positive_totals) - positive_totals / 2) / positive_mass
    auroc = float(positive_totals @ negatives_below / positive_mass)
    return auroc, ((negatives_below - auroc) / positive_mass - (positives_above - auroc) / negative_mass)[ranks]


class _MetricCalculator:
    """The metrics of fixed predictions, as functions of the probabilities of the labels."""

    def __init__(self, data: CalibrationData, threshold: float) -> None:
        self.weight_fractions = compute_weight_fractions(data)
        self._probs = to_two_columns(data.probs)
        self._is_binary = data.is_binary
        predicted_classes = data.probs >= threshold if data.is_binary else data.probs.argmax(axis=1)
        self._is_predicted = (predicted_classes[:, None] == np.arange(data.n_classes)).astype(float)
        # The classes that precision, recall and AUROC are averaged over.
        self._is_averaged = np.array([False, True]) if data.is_binary else np.ones(data.n_classes, bool)
        scores = data.scores[:, None] if data.is_binary else data.probs
        self._ranks = [np.unique(column, return_inverse=True)[1] for column in scores.T]

    def iter_expectations(self, label_probs: Array) -> Iterator[tuple[str, float, Array]]:
        """Yield the name, expected value and gradient of each defined metric.

        `label_probs` and each gradient have shape (n_samples, n_classes). `gradient[i, c]` is the change in the metric
        per unit weight of sample i if its label is c.
        """
        fractions, probs = self.weight_fractions, self._probs
        is_predicted, is_averaged = self._is_predicted, self._is_averaged
        brier_losses = (sum_rows(probs * probs)[:, None] + 1 - 2 * probs) / (2 if self._is_binary else 1)
        linear_gradients = {"accuracy": is_predicted, "brier": brier_losses}
        if self._is_binary:
            linear_gradients["prevalence"] = np.broadcast_to([0.0, 1.0], probs.shape)
        predicted_mass = fractions @ is_predicted
        has_precision = is_averaged & (predicted_mass > 0)
        if has_precision.any():
            denominators = np.maximum(predicted_mass, TINY) * has_precision.sum()
            linear_gradients["precision"] = is_predicted * has_precision / denominators
        for name, gradient in linear_gradients.items():
            yield name, float(fractions @ sum_rows(gradient * label_probs)), gradient

        class_mass = fractions @ label_probs + TINY
        recalls = fractions @ (is_predicted * label_probs) / class_mass
        gradient = (is_predicted - recalls) * is_averaged / (class_mass * is_averaged.sum())
        yield "recall", float(recalls[is_averaged].mean()), gradient

        aurocs, gradient = [], np.zeros_like(probs)
        for ranks, column in zip(self._ranks, np.flatnonzero(is_averaged), strict=True):
            positives = fractions * label_probs[:, column]
            auroc, gradient[:, column] = _compute_expected_auroc(ranks, positives, fractions - positives)
            aurocs.append(auroc)
        yield "auroc", float(np.mean(aurocs)), gradient / len(aurocs)


def _estimate_ratio_covariance(label_probs: Array, new: CalibrationData, reference: CalibrationData) -> Array:
    """Return the covariance of the log class ratios, shape (n_classes, n_classes).

    It includes the sampling error of both the new scores and each class's reference scores.
    """
    fractions = compute_weight_fractions(new)
    prevalences = fractions @ label_probs
    information = (label_probs.T * fractions) @ label_probs - np.outer(prevalences, prevalences)
    weights = reference.sampling.weights_or_ones
    class_weights = np.bincount(reference.labels, weights, new.n_classes)
    class_variances = np.bincount(reference.labels, reference.sampling.scale_variance(weights**2), new.n_classes)
    class_sizes = np.maximum(class_weights**2 / (class_variances + TINY), 1)
    effective_n = 1 / (1 / new.sampling.effective_n + np.sum(prevalences**2 / class_sizes))
    return np.linalg.inv(effective_n * information + np.eye(new.n_classes) / _LOG_RATIO_PRIOR_STD**2)


def _build_wilson_interval(value: float, variance: float, max_value: float, z: float) -> Estimate:
    """Return the Wilson interval for a metric in [0, `max_value`], treated as a proportion with this `variance`."""
    proportion, variance = min(max(value / max_value, 0), 1), variance / max_value**2
    shrinkage = z * z * variance / (proportion * (1 - proportion) + 1e-12)
    center, margin = proportion + shrinkage / 2, math.sqrt(z * z * variance + shrinkage**2 / 4)
    low, high = (float(bound / (1 + shrinkage) * max_value) for bound in (center - margin, center + margin))
    return Estimate(value, min(max(low, 0.0), value), max(min(high, max_value), value))


def _estimate_metrics(
    calculator: _MetricCalculator, label_probs: Array, variance_factors: Array, ratio_covariance: Array | None, z: float
) -> dict[str, Estimate]:
    """Return each metric under one shift assumption, with a delta-method interval.

    Args:
        label_probs: Probability of each label under the assumption, shape (n_samples, n_classes).
        variance_factors: Multiplier of each sample's label variance, shape (n_samples,).
        ratio_covariance: Covariance of the log class ratios, if `label_probs` depend on estimated ratios.
        z: Normal quantile of the interval.
    """
    estimates = {}
    for name, value, gradient in calculator.iter_expectations(label_probs):
        centered = gradient - sum_rows(gradient * label_probs)[:, None]
        variance = variance_factors @ sum_rows(centered * centered * label_probs)
        if ratio_covariance is not None:
            ratio_gradient = calculator.weight_fractions @ (centered * label_probs)
            variance += ratio_gradient @ ratio_covariance @ ratio_gradient
        max_value = 2.0 if name == "brier" and label_probs.shape[1] > 2 else 1.0
        estimates[name] = _build_wilson_interval(value, variance, max_value, z)
    return estimates


def _build_performance_estimate(
    new: CalibrationData, reference: CalibrationData, threshold: float, level: float, seed: int
) -> PerformanceEstimate:
    calibration_map = fit_calibration_map(reference, partial(fit_default_map, seed=seed))
    reference_probs, covariate_shift_probs = (
        clip_probabilities(to_two_columns(apply_map(calibration_map, data.scores))) for data in (reference, new)
    )
    fractions = compute_weight_fractions(new)
    reference_prevalences = np.average(reference_probs, axis=0, weights=reference.sampling.weights)
    class_ratios = estimate_class_ratios(covariate_shift_probs, fractions, reference_prevalences)
    label_shift_probs = covariate_shift_probs * class_ratios
    label_shift_probs /= sum_rows(label_shift_probs)[:, None]

    # A sample adds the variance of its label, and that of the calibration map in its bin of the reference.
    diagnosis = classify_shift(reference, new)
    bin_fractions = np.bincount(diagnosis.bin_indices, fractions)[diagnosis.bin_indices]
    variance_factors = fractions * (fractions + bin_fractions / (diagnosis.reference_bin_sizes + 1))
    ratio_covariance = _estimate_ratio_covariance(label_shift_probs, new, reference)
    calculator, z = _MetricCalculator(new, threshold), compute_critical_z(level)
    covariate_metrics = _estimate_metrics(calculator, covariate_shift_probs, variance_factors, None, z)
    label_metrics = _estimate_metrics(calculator, label_shift_probs, variance_factors, ratio_covariance, z)

    # The scores cannot rule out a mixture of both shifts, so each interval is the hull of the two.
    is_label_shift = diagnosis.shift == "label"
    metrics = dict.fromkeys(_METRIC_TITLES, NAN_ESTIMATE)
    for name, under_label in label_metrics.items():
        under_covariate = covariate_metrics[name]
        low, high = min(under_covariate.low, under_label.low), max(under_covariate.high, under_label.high)
        metrics[name] = Estimate(under_label.estimate if is_label_shift else under_covariate.estimate, low, high)
    prevalences = fractions @ (label_shift_probs if is_label_shift else covariate_shift_probs)
    one_hot_labels = np.eye(reference.n_classes)[reference.labels]
    reference_metrics = _MetricCalculator(reference, threshold).iter_expectations(one_hot_labels)
    return PerformanceEstimate(
        **metrics,
        psi=compute_score_psi(reference, new),
        shift=diagnosis.shift,
        shift_pvalue=diagnosis.pvalue,
        n=new.n_samples,
        confidence_level=level,
        class_prevalences=dict(zip(reference.class_names, prevalences.tolist(), strict=True)),
        reference={name: value for name, value, _ in reference_metrics},
    )


def _check_reference(reference: CalibrationData, threshold: float) -> None:
    if reference.is_multi_label or len(reference.provenance.sample_shape) > 1:
        raise ValueError("estimate_performance takes scores of shape (n,) or (n, k). Call it once for each label.")
    n_classes = reference.n_classes
    if reference.is_multiclass and threshold != 0.5:
        raise ValueError(f"threshold is for two classes, and these scores have {n_classes}; got {threshold!r}.")
    limits.check_limit(n_classes, _MAX_CLASSES, "classes")
    class_counts = np.bincount(reference.labels, reference.count_observed()[0])
    n_minority = reference.sampling.n_observations - class_counts.max()
    if n_minority < _MIN_MINORITY_SAMPLES:
        raise ValueError(
            f"reference needs {_MIN_MINORITY_SAMPLES} samples outside its majority class; got {n_minority:.0f}."
        )


def _validate_new_probs(
    new_probs: ArrayLike, sample_weight: ArrayLike | None, reference_probs: ArrayLike, reference: CalibrationData
) -> CalibrationData:
    """Return `new_probs` with its columns in the reference's order, and with placeholder labels."""
    scores = convert_scores(new_probs, reference.logits)[0]
    n_classes = reference.n_classes
    if scores.ndim not in (1, 2) or max(count_classes(scores), 2) != n_classes:
        raise ValueError(f"new_probs has shape {tuple(scores.shape)}, but the reference has {n_classes} classes.")
    column_names = get_column_names(new_probs)
    if column_names and len(column_names) > 1:
        orders = [get_column_names(reference_probs), reference.class_names]
        if reference.classes is not None:  # Explicit classes take precedence over the reference's column names.
            orders.reverse()
        scores = scores[:, resolve_column_order(column_names, *orders) or slice(None)]
    options = RowOptions(logits=reference.logits, sample_weight=sample_weight)
    return validate_inputs(to_host(scores), np.zeros(len(scores), np.uint8), options, purpose="average")


def estimate_performance(
    new_probs: ArrayLike,
    *,
    reference: tuple[ArrayLike, OutcomesLike],
    threshold: float = 0.5,
    logits: bool = False,
    classes: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    reference_weight: ArrayLike | None = None,
    confidence_level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
) -> PerformanceEstimate:
    """Estimate accuracy, prevalence, precision, recall, AUROC and the Brier score before the labels are available.

    It assumes that either the distribution of the label given the scores (covariate shift) or that of the scores given
    the label (label shift) is the same as in the reference. The intervals hold under both. No other change can be
    detected without labels.

    Args:
        new_probs: The model's scores on the new samples, shape (n_samples,) or (n_samples, n_classes). They need not
            be calibrated.
        reference: The same model's scores and the labels, on samples that it was not trained on.
        threshold: For two classes, the minimum probability of a positive prediction.
        logits: Whether both sets of scores are logits.
        classes: The label of each column; [negative, positive] for one column.
        sample_weight: Relative weights of the new samples.
        reference_weight: Relative weights of the reference samples.
        confidence_level: Coverage of each interval.
        seed: Seed for fitting the calibrator to the reference.
        n_jobs: Maximum number of threads.

    Returns:
        The estimated metrics, and the size and type of the shift.

    Examples:
        >>> import calibrant as cb
        >>> reference = [0.2, 0.8], cb.Counts([200, 800], [1000, 1000])
        >>> result = cb.estimate_performance([0.2] * 700 + [0.8] * 300, reference=reference)
        >>> result.shift, round(result.prevalence.estimate, 2)
        ('label', 0.17)
    """
    if not (isinstance(reference, tuple | list) and len(reference) == 2):
        raise ValueError(f"reference must be a pair (probs, y); got {type(reference).__name__}.")
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ValueError(f"threshold must be a probability from 0 to 1; got {threshold!r}.")
    check_uncensored(reference[1], "estimate_performance", "Use reference rows whose outcomes are known.")
    level = limits.check_confidence_level(confidence_level)
    options = RowOptions(logits=logits, classes=classes, sample_weight=reference_weight)
    with set_thread_limit(n_jobs), set_serial_blas():
        reference_data = validate_inputs(*reference, options, purpose="fit")
        _check_reference(reference_data, threshold)
        new_data = _validate_new_probs(new_probs, sample_weight, reference[0], reference_data)
        n_values = max(new_data.n_samples, reference_data.n_samples) * reference_data.n_classes
        limits.check_limit(n_values, _MAX_PROB_VALUES, "probabilities", "Pass a random sample of the rows.")
        reference_data = replace(reference_data, scores=to_host(reference_data.scores))
        return _build_performance_estimate(new_data, reference_data, float(threshold), level, seed)
