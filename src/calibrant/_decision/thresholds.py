"""Decision thresholds that minimize an expected cost, or that guarantee a precision or a recall."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_FLOOR, ROUND_HALF_EVEN, Context
from itertools import product
from numbers import Real
from typing import Literal, NamedTuple, Self, Unpack, overload

import numpy as np

from calibrant._calibration.crossfit import fit_default_map, split_by_label
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.columns import RowError, get_column_names, has_default_names, resolve_column_order
from calibrant._data.notions import TOP_LABEL, NotionName, resolve_notion
from calibrant._data.scores import check_scores, convert_scores, count_classes, flatten_scores, resolve_class_axis
from calibrant._data.validation import is_array_list, stack_positive_scores
from calibrant._decision.guarantees import RankedScores, count_min_trials, find_precision_index, find_recall_index
from calibrant._inference.result import format_percentage_points, round_sample_size
from calibrant._kernels.logistic import logit, sigmoid
from calibrant._maps.primitives import CalibrationMap, apply_map
from calibrant._statistics.intervals import compute_critical_z
from calibrant._statistics.sampling import SamplingDesign
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, to_host
from calibrant._utils.text import to_printable

ThresholdGoal = Literal["costs", "precision", "recall"]
ThresholdScale = Literal["probability", "logit", "logit difference", "confidence"]

_SCALE_NAMES: dict[ThresholdScale, str] = {
    "probability": "scores",
    "logit": "logits",
    "logit difference": "logit differences",
    "confidence": "confidences",
}
_TARGET_POWER = 0.8  # `rows_needed` aims at this probability of finding a threshold.
_MAX_ASINH_LOGIT = 25  # The root search runs over asinh(logit), which covers logits up to 3.6e10.


class ScoreConverter(NamedTuple):
    """Converts new scores to a threshold's scale, and checks that they have the form of the original scores.

    Attributes:
        classes: The label of each score column.
        columns: The names of those columns, if they had any.
        may_be_in_unit_interval: Whether the original scores were all in [0, 1]. If not, new logits that are all in that
            range are rejected as probabilities.
    """

    classes: tuple[Label, ...]
    columns: tuple[Label, ...] | None
    logits: bool
    class_axis: int | None
    scale: ThresholdScale
    multi_label: bool
    may_be_in_unit_interval: bool

    @classmethod
    def from_input(cls, probs: ArrayLike, data: CalibrationData, class_axis: int | None, is_top_label: bool) -> Self:
        """Describe the original scores `probs`, whose validation gave `data`."""
        scale: ThresholdScale = "logit" if data.logits else "probability"
        if is_top_label:
            scale = "confidence"
        elif data.logits and data.is_binary:
            scores, _ = convert_scores(probs, logits=True)
            if flatten_scores(scores, resolve_class_axis(scores, class_axis, logits=True)).ndim == 2:
                scale = "logit difference"
        classes, columns = tuple(data.class_names), tuple(get_column_names(probs) or ()) or None
        is_in_unit_interval = not data.logits or 0 <= float(data.scores.min()) <= float(data.scores.max()) <= 1
        return cls(classes, columns, data.logits, class_axis, scale, data.is_multi_label, is_in_unit_interval)

    def convert_scores(self, scores: ArrayLike) -> Array:
        """Return a float64 value on `scale` for each sample. Multi-label input has the labels on the last axis."""
        if self.multi_label and self.class_axis is None and is_array_list(scores):
            scores = stack_positive_scores(scores, logits=self.logits)
        original, precision_bits = convert_scores(scores, self.logits)
        axis = resolve_class_axis(original, self.class_axis, self.logits, has_labels=False)
        values = flatten_scores(original, axis)
        # One column of logits and two are on different scales, whereas probabilities may come in either form.
        required_ndim = 2 if self.multi_label else {"logit": 1, "logit difference": 2}.get(self.scale)
        if count_classes(values) != len(self.classes) or required_ndim not in (None, values.ndim):
            raise ValueError(
                f"scores has shape {tuple(original.shape)}, but this threshold has {len(self.classes)} classes and "
                f"the scale {self.scale!r}. Pass the same columns as to threshold."
            )
        if values.ndim == 2 and (columns := get_column_names(scores)) is not None and not has_default_names(columns):
            values = values[:, resolve_column_order(columns, self.classes, self.columns) or slice(None)]
        exclusive, require_log_odds = not self.multi_label, not self.may_be_in_unit_interval
        try:
            values = check_scores(values, logits=self.logits, exclusive=exclusive, require_log_odds=require_log_odds)
        except RowError as error:
            hint = f"This threshold takes {'logits' if self.logits else 'probabilities'}, without missing values."
            raise RowError(error.reason, error.row, hint) from None
        if self.scale == "confidence":  # Placeholder labels give confidences that are rounded as in `threshold`.
            labels, sampling = np.zeros(len(values), int), SamplingDesign(len(values))
            data = CalibrationData(values, labels, sampling, self.logits, precision_bits=precision_bits)
            values = data.top_label.scores
        shape = (*original.shape[:axis], *original.shape[axis + 1 :], *values.shape[1:])
        return to_host(values).astype(float).reshape(shape)


def _format_threshold(value: float, scores: Array) -> str:
    """Return the shortest decimal of 6 or more digits that selects the same `scores` as `value` does."""
    is_below = scores < value
    max_below = scores.compress(is_below).max(initial=-np.inf)
    min_above = scores.compress(~is_below).min(initial=np.inf)
    for n_digits, rounding in product(range(6, 17), (ROUND_HALF_EVEN, ROUND_FLOOR)):
        rounded = float(Context(n_digits, rounding).create_decimal_from_float(value))
        with np.errstate(over="ignore"):  # NumPy casts a Python float to float32 to compare it with float32 scores.
            is_valid_in_float32 = np.float32(rounded) > max_below or np.float32(max_below) != max_below
        if max_below < rounded <= min_above and is_valid_in_float32:
            return f"{rounded:.{n_digits}g}"
    return repr(value)


@dataclass(frozen=True)
class Threshold:
    """The result of `threshold`: act where the score is at least `value`. `predict` applies the rule to new scores.

    Attributes:
        goal: "costs", "precision" or "recall".
        value: The threshold. It is None if no threshold meets the guarantee, and infinite if acting never pays.
        scale: What `value` is compared with: the positive class's "probability" or "logit"; for two columns of logits,
            the "logit difference", second minus first; or for "top-label", the "confidence", which is a probability.
        kept: The fraction of the input samples that reach the threshold.
        precision: The observed precision on the input samples.
        recall: The observed recall on the input samples.
        cost: With `costs`, the expected cost per sample under the calibration curve.
        naive_value: With `costs`, the threshold that would be optimal if the scores were calibrated.
        naive_cost: The expected cost per sample at `naive_value`.
        target: The requested precision or recall.
        confidence_level: The probability with which the guarantee holds.
        exact: Whether the binomial tests are exact. With weights or clusters, they use effective counts.
        rows_needed: If `value` is None, roughly how many such samples would give a threshold; None if no number would.
    """

    goal: ThresholdGoal
    value: float | None
    kept: float
    precision: float
    recall: float
    cost: float | None = None
    naive_value: float | None = None
    naive_cost: float | None = None
    target: float | None = None
    confidence_level: float | None = None
    exact: bool = True
    rows_needed: int | None = None
    scale: ThresholdScale = "probability"
    _value_text: str = field(default="", repr=False)
    _converter: ScoreConverter | None = field(default=None, repr=False, compare=False)

    @property
    def miscalibration_cost(self) -> float | None:
        """The expected cost per sample of using `naive_value` instead of `value`."""
        return None if self.cost is None or self.naive_cost is None else max(self.naive_cost - self.cost, 0.0)

    def _apply_threshold(self, values: Array) -> Array:
        if self.value is None:
            raise ValueError(f"This threshold has no value to apply. {self}")
        return (values >= self.value) & (self.value < math.inf)

    def predict(self, scores: ArrayLike) -> Array:
        """Return a boolean array of whether to act on each sample. `scores` must have the form given to `threshold`.

        Raises:
            ValueError: `value` is None, or the scores have another form.
        """
        assert self._converter is not None
        return self._apply_threshold(self._converter.convert_scores(scores))

    def __str__(self) -> str:
        target, level = (f"{100 * (fraction or 0):g}%" for fraction in (self.target, self.confidence_level))
        guarantee = f"{self.goal} of at least {target} with {level} confidence"
        if self.value is None and self.rows_needed:
            return f"No threshold is safe for {guarantee}. About {self.rows_needed:,} rows would do."
        if self.value is None:
            return f"No threshold is safe for {guarantee}. These rows suggest that none reaches it."
        percent = format_percentage_points(self.kept)
        rule = f"Act at {_SCALE_NAMES[self.scale]} of {self._value_text} or more, which is {percent}% of these rows."
        if self.value == math.inf:
            rule = "Acting never pays."
        if self.goal != "costs":
            return f"{rule} That gives {guarantee}."
        return (
            f"{rule} The expected cost is {self.cost:.4g} a row. At the naive threshold of {self.naive_value:.4g}, "
            f"miscalibration adds {self.miscalibration_cost:.2g} to that."
        )


class Thresholds(dict[Label, Threshold]):
    """The result of `threshold` for multi-label input: a `Threshold` by label. Each guarantee covers only its label."""

    def __init__(self, thresholds: dict[Label, Threshold], converter: ScoreConverter) -> None:
        super().__init__(thresholds)
        self._converter = converter

    def predict(self, scores: ArrayLike) -> Array:
        """Return a boolean array of whether to act on each label of each sample, with the labels on the last axis.

        Raises:
            ValueError: The `value` of some label is None, or the scores have another form.
        """
        for label, result in self.items():
            if result.value is None:
                raise ValueError(
                    f"Label {label!r} has no threshold to apply. {result} "
                    "Apply the others one at a time, as thresholds[label].predict(column)."
                )
        values, labels = self._converter.convert_scores(scores), self._converter.classes
        return np.stack([self[label]._apply_threshold(values[..., i]) for i, label in enumerate(labels)], axis=-1)

    def __str__(self) -> str:
        return "\n".join(to_printable(f"{label}: {result}") for label, result in self.items())


def _evaluate_threshold(data: CalibrationData, goal: ThresholdGoal, value: float | None) -> Threshold:
    """Return a `Threshold` with the observed selection rate, precision and recall of `value` on binary `data`."""
    is_selected = np.zeros(data.n_samples, bool) if value is None else data.scores >= value
    selected, true_positives = data.sampling.mean(is_selected), data.sampling.mean(is_selected & (data.labels == 1))
    precision = true_positives / selected if selected else math.nan
    recall = true_positives / data.sampling.mean(data.labels)
    value_text = "" if value is None else _format_threshold(value, data.scores)
    return Threshold(goal, value, selected, precision, recall, _value_text=value_text)


def _invert_calibration_map(increasing_map: CalibrationMap, probability: float, logits: bool) -> float:
    """Return the lowest score that is mapped to at least `probability`, or infinity if there is none."""
    from scipy.optimize import brentq

    def to_score(x: float) -> float:
        return math.sinh(x) if logits else float(sigmoid(np.array(math.sinh(x))))

    def compute_residual(x: float) -> float:
        return increasing_map(np.array([to_score(x)]))[0] - probability

    if compute_residual(_MAX_ASINH_LOGIT) < 0:
        return math.inf
    if compute_residual(-_MAX_ASINH_LOGIT) >= 0:
        return -math.inf if logits else 0.0
    # Decision scores can have any scale, so the absolute tolerance is negligible and the relative one decides.
    return to_score(brentq(compute_residual, -_MAX_ASINH_LOGIT, _MAX_ASINH_LOGIT, xtol=1e-22, maxiter=1000))


def _find_cost_threshold(data: CalibrationData, costs: tuple[float, float], seed: int) -> Threshold:
    """Return the score at which the calibrated probability makes acting and not acting equally costly."""
    if np.shape(costs) != (2,) or not all(isinstance(cost, Real) and 0 < float(cost) < math.inf for cost in costs):
        raise ValueError(f"costs must be two positive numbers, (false positive, false negative); got {costs!r}.")
    false_positive_cost, false_negative_cost = map(float, costs)
    break_even = false_positive_cost / (false_positive_cost + false_negative_cost)
    calibration_map = fit_default_map(data, seed)
    probs = apply_map(calibration_map, data.scores)

    def compute_cost(value: float) -> float:
        sample_costs = np.where(data.scores >= value, false_positive_cost * (1 - probs), false_negative_cost * probs)
        return data.sampling.mean(sample_costs)

    value = _invert_calibration_map(calibration_map, break_even, data.logits)
    naive_value = float(logit(np.array(break_even))) if data.logits else break_even
    result = _evaluate_threshold(data, "costs", value)
    return replace(result, cost=compute_cost(value), naive_value=naive_value, naive_cost=compute_cost(naive_value))


def _estimate_sample_ratio(
    ranked: RankedScores, n_trials: Array, precision: float, alpha: float, seed: int
) -> float | None:
    """Return the factor by which the sample must grow for some threshold to pass, or None if none would.

    This is a power calculation for each threshold, with its true precision taken from the calibration curve.
    """
    expected = ranked.compute_selected_means(apply_map(fit_default_map(ranked.data, seed), ranked.scores))
    if not (is_feasible := expected > precision).any():
        return None
    expected = expected[is_feasible]
    null_term = compute_critical_z(1 - 2 * alpha) * math.sqrt(precision * (1 - precision))
    power_term = compute_critical_z(2 * _TARGET_POWER - 1) * np.sqrt(expected * (1 - expected).clip(0))
    required_trials = np.square((null_term + power_term) / (expected - precision))
    required_trials = np.maximum(required_trials, count_min_trials(1 - precision, alpha))
    return max(float((required_trials / n_trials[is_feasible]).min()), 1 / _TARGET_POWER)


def _find_guaranteed_threshold(
    data: CalibrationData, goal: ThresholdGoal, target: float | None, confidence_level: float, seed: int
) -> Threshold:
    """Return a threshold whose precision or recall is at least `target`, with probability `confidence_level`."""
    if target is None or not (isinstance(target, Real) and 0 < float(target) < 1):
        raise ValueError(f"{goal} must lie strictly between 0 and 1, such as 0.9; got {target!r}.")
    ranked, sampling, alpha = RankedScores.from_data(data), data.sampling, 1 - confidence_level
    tests = ranked.build_recall_tests(target) if goal == "recall" else ranked.build_precision_tests(target)
    n_trials = tests.null_errors / (1 - target)  # The number of unweighted trials with as many expected errors.
    sample_ratio = None
    if goal == "recall":
        index = find_recall_index(tests, np.flatnonzero(ranked.positive_weights > 0), alpha)
        if index is None:
            sample_ratio = max(math.ceil(count_min_trials(1 - target, alpha)) / n_trials[-1], 1) / _TARGET_POWER
    else:
        predicted_precision = ranked.compute_selected_means(sigmoid(ranked.scores) if data.logits else ranked.scores)
        index = find_precision_index(tests, predicted_precision, target, alpha)
        if index is None:
            sample_ratio = _estimate_sample_ratio(ranked, n_trials, target, alpha, seed)
    n_required = None if sample_ratio is None else round_sample_size(sampling.n_observations * sample_ratio)
    has_equal_weights = sampling.weights is None or np.ptp(sampling.scale_variance(sampling.weights)) == 0
    is_exact = sampling.cluster_keys is None and bool(has_equal_weights)
    result = _evaluate_threshold(data, goal, None if index is None else float(ranked.scores[index]))
    return replace(result, target=target, confidence_level=confidence_level, exact=is_exact, rows_needed=n_required)


class _ThresholdOptions(RowOptions, total=False):
    costs: tuple[float, float] | None
    precision: float | None
    recall: float | None
    confidence_level: float
    seed: int


@overload
def threshold(
    probs: ArrayLike, y: OutcomesLike, *, notion: Literal["multi-label"], **options: Unpack[_ThresholdOptions]
) -> Thresholds: ...
@overload
def threshold(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    notion: Literal["full", "top-label", "class-wise"] = ...,
    **options: Unpack[_ThresholdOptions],
) -> Threshold: ...
@add_row_options
def threshold(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    costs: tuple[float, float] | None = None,
    precision: float | None = None,
    recall: float | None = None,
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Threshold | Thresholds:
    """Find the score at or above which to act. Specify exactly one of `costs`, `precision` and `recall`.

    Args:
        probs: Predictions, of shape (n_samples,) or (n_samples, n_classes).
        y: Labels, of shape (n_samples,), or other outcomes such as `Counts`.
        costs: The costs (false positive, false negative). The threshold is where the calibration curve reaches the
            first cost divided by their sum (Elkan, 2001).
        precision: The minimum fraction of positives among the selected samples. It holds in the population with
            probability `confidence_level`, whether or not the scores are calibrated.
        recall: The minimum fraction of the positives that are selected, with the same guarantee.
        notion: "top-label" sets a threshold on the confidence, so precision is the accuracy on the selected samples.
            "multi-label" sets a threshold for each label.
        confidence_level: The probability with which the precision or recall holds.
        seed: The random seed for the calibration curve.

    Returns:
        A `Threshold`, or `Thresholds` for multi-label input.

    Examples:
        >>> import calibrant as cb
        >>> scores, labels = [0.2, 0.9] * 500, [0, 1, 0, 1, 1, 1, 0, 1] * 125
        >>> cb.threshold(scores, labels, precision=0.9).value
        0.9
    """
    if sum(goal is not None for goal in (costs, precision, recall)) != 1:
        raise ValueError("Give exactly one of costs, precision and recall.")
    data = validate_inputs(probs, y, options, notion, purpose="fit")
    reduction = resolve_notion(notion, data, fits_model=False)
    confidence_level = limits.check_confidence_level(confidence_level)
    converter = ScoreConverter.from_input(probs, data, options.get("class_axis"), reduction == TOP_LABEL)

    def find_threshold(binary_data: CalibrationData, converter: ScoreConverter, context: str = "") -> Threshold:
        binary_data = replace(binary_data, scores=to_host(binary_data.scores).astype(float, copy=False))
        if not binary_data.sampling.mean(binary_data.labels):
            raise ValueError(f"y has no positive sample{context}, so no threshold can be estimated.")
        if costs is not None:
            result = _find_cost_threshold(binary_data, costs, seed)
        elif precision is not None:
            result = _find_guaranteed_threshold(binary_data, "precision", precision, confidence_level, seed)
        else:
            result = _find_guaranteed_threshold(binary_data, "recall", recall, confidence_level, seed)
        return replace(result, scale=converter.scale, _converter=converter)

    if not data.is_multi_label:
        return find_threshold(reduction.reduce_to_single(data, "threshold"), converter)
    label_converter = converter._replace(classes=(0, 1), columns=None, multi_label=False)
    thresholds = {
        label: find_threshold(binary_data, label_converter, f" for label {label!r}")
        for label, binary_data in zip(data.class_names, split_by_label(data), strict=True)
    }
    return Thresholds(thresholds, converter)
