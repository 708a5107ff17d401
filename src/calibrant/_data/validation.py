"""`validate_inputs`, its variants for several models, and the `RowOptions` that all public functions share."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Literal, TypedDict, TypeGuard

import numpy as np

from calibrant._data.censored import add_censoring_strata
from calibrant._data.class_weights import adjust_for_class_weights
from calibrant._data.columns import (
    RowError,
    check_alignment,
    compute_cluster_keys,
    factorize,
    get_column_names,
    has_default_names,
    match_names,
    translate_row_errors,
    validate_column,
    validate_weights,
)
from calibrant._data.dataset import CalibrationData, Provenance
from calibrant._data.features import Feature, FeaturesLike, check_label_leakage, validate_features
from calibrant._data.outcomes import (
    HardLabels,
    LabeledSamples,
    Outcomes,
    OutcomesLike,
    PredictionInput,
    get_outcome_columns,
)
from calibrant._data.scores import (
    PaddedArray,
    check_scores,
    convert_scores,
    count_classes,
    flatten_scores,
    pad_if_ragged,
    resolve_class_axis,
)
from calibrant._statistics.sampling import SamplingDesign
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, Tensor, to_host
from calibrant._utils.threads import set_thread_limit

SINGLE_CLUSTER_MESSAGE = "All rows are in one cluster, so their uncertainty is unknown. At least two are needed."
# The thresholds of `has_count_weights`.
_MIN_COUNT_SAMPLES, _MIN_MEAN_COUNT, _MIN_PAIRED_FRACTION = 6, 10, 0.6


class RowOptions(TypedDict, total=False):
    """The keyword options that every function of predictions and outcomes accepts.

    logits: Whether the predictions are logits or decision scores instead of probabilities.
    class_axis: The axis of the classes: 1 for (n, k) and (n, k, height, width), -1 for (batch, tokens, k).
    classes: The label of each column; [negative, positive] for a single column.
    sample_weight: A relative weight for each sample. Samples with weight 0 are excluded.
    clusters: A cluster id for each sample. Intervals, tests and folds account for correlation within a cluster.
        Averages do not change.
    ignore_label: Samples with this label are excluded.
    n_jobs: The number of threads; all cores by default. Results do not depend on it.
    """

    logits: bool
    class_axis: int | None
    classes: ArrayLike | None
    sample_weight: ArrayLike | None
    clusters: ArrayLike | None
    ignore_label: Label | None
    n_jobs: int | None


_ROW_OPTION_PARAMETERS = [
    inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=False if name == "logits" else None, annotation=hint
    )
    for name, hint in RowOptions.__annotations__.items()
]


def add_row_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function whose last parameter is `**options: Unpack[RowOptions]`.

    The wrapper lists the options in its signature and docstring, rejects unknown keywords, and applies `n_jobs`.
    """
    signature = inspect.signature(function)
    *explicit_parameters, _ = signature.parameters.values()
    signature = signature.replace(parameters=[*explicit_parameters, *_ROW_OPTION_PARAMETERS])
    parameter_names = set(signature.parameters)

    @wraps(function)
    def run_with_options(*args: P.args, **kwargs: P.kwargs) -> R:
        if unknown := kwargs.keys() - parameter_names:
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {min(unknown)!r}")
        with set_thread_limit(kwargs.get("n_jobs")):
            return function(*args, **kwargs)

    run_with_options.__signature__ = signature  # type: ignore[attr-defined]
    run_with_options.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.getdoc(RowOptions)}"
    return run_with_options


def validate_inputs(
    probs: ArrayLike,
    y: OutcomesLike,
    options: RowOptions,
    notion: str | None = None,
    *,
    is_batch: bool = False,
    purpose: Literal["inference", "average", "fit"] = "inference",
    features: FeaturesLike | None = None,
) -> CalibrationData:
    """Validate the arguments of a public function, and convert them to a `CalibrationData`.

    This is the first call of every function that takes predictions and outcomes. It does no I/O, and never modifies
    its arguments. The steps are:

    1. Convert `probs` to floats and flatten it to one prediction per row.
    2. Expand `y` to samples with hard labels, excluding those with `ignore_label` or zero weight.
    3. Check the scores of those samples, repair rounding errors, and reduce two classes to the positive one.
    4. Collect the weights and clusters in a `SamplingDesign`.

    Args:
        probs: Probabilities or logits, as a list, array, series, frame or tensor. The shape is (n,) for the positive
            class, (n, n_classes), or has further axes for pixels or tokens. Ragged rows and the list of arrays from a
            scikit-learn multi-output classifier are also accepted.
        y: Labels, one-hot rows, multi-label indicators, or an `Outcomes` object such as `Counts`.
        options: The caller's shared options.
        notion: The caller's `notion`. It matters here only if it is "multi-label", which makes the columns independent
            labels. Use `resolve_notion` on the result to validate it.
        is_batch: Whether this is one batch of a larger data set. A batch may have no remaining samples, a single
            cluster or an unobserved label, and the adjustment for class weights is left to the caller.
        purpose: How the data will be used. "inference" is for intervals and tests: it runs every check, and adjusts
            variances for class-dependent weights. "average" accepts weights that look like counts, which give the
            same mean. "fit" accepts binary logits that look like probabilities, since any score can be calibrated.
        features: Covariates with one row per prediction.

    Returns:
        The validated data, which may share memory with the arguments.

    Raises:
        ValueError: If an argument is invalid. It is a `RowError`, with the index in the caller's input, if a specific
            row is the cause.

    Examples:
        >>> options = RowOptions(classes=["ham", "spam"], ignore_label="unsure")
        >>> data = validate_inputs([[0.8, 0.2], [0.5, 0.5], [0.1, 0.9]], ["ham", "unsure", "spam"], options)
        >>> data.scores.tolist(), data.labels.tolist(), data.provenance.input_indices.tolist()
        ([0.2, 0.9], [0, 1], [0, 2])
    """
    logits, clusters = bool(options.get("logits")), options.get("clusters")
    outcomes = y if isinstance(y, Outcomes) else HardLabels(y)
    check_alignment(probs, *outcomes.columns, options.get("sample_weight"), clusters, features)
    if y is None:  # scikit-learn's estimator checks match this wording.
        raise ValueError("This call requires y to be passed, but the target y is None.")
    if options.get("class_axis") is None and is_multi_output(probs, y):
        if notion not in (None, "full", "multi-label"):
            raise ValueError(f"probs has an array for each column of y, which is multi-label; got notion={notion!r}.")
        probs, notion = stack_positive_scores(probs, logits=logits), "multi-label"

    probs = pad_if_ragged(probs, logits)
    predictions, precision_bits = _prepare_predictions(probs, options, notion)
    shape = predictions.sample_shape
    cluster_keys = None if clusters is None else compute_cluster_keys(validate_column(clusters, "clusters", shape))

    samples = outcomes.to_samples(predictions)
    input_indices = samples.input_indices
    if isinstance(probs, PaddedArray) and samples.labels.ndim == 1:
        probs.check_labels(samples.labels, input_indices)
    scores = predictions.scores if input_indices is None else predictions.scores[input_indices]
    if is_batch and not len(scores):
        return CalibrationData(scores, samples.labels, SamplingDesign(0))
    sampling = _build_sampling_design(samples, predictions.weights, cluster_keys)
    if not is_batch:
        _check_complete_dataset(sampling, samples.label_mask)
    with translate_row_errors(input_indices):
        exclusive = not predictions.is_multi_label
        scores = check_scores(scores, logits=logits, exclusive=exclusive, require_log_odds=purpose != "fit")

    data = CalibrationData(
        scores,
        samples.labels,
        sampling,
        logits=logits,
        label_mask=samples.label_mask,
        classes=predictions.classes if samples.classes is None else samples.classes,
        precision_bits=53 if logits else precision_bits,
        provenance=Provenance(input_indices, None if input_indices is None else math.prod(shape), shape),
    )
    if purpose != "average" and isinstance(outcomes, HardLabels):
        check_weights_are_relative(data)
    if purpose == "inference" and not is_batch:
        data = adjust_for_class_weights(data)
    return attach_input_features(features, data)


def _prepare_predictions(probs: ArrayLike, options: RowOptions, notion: str | None) -> tuple[PredictionInput, int]:
    """Flatten `probs` and validate its classes and weights. Also return the significand bits of its dtype."""
    logits = bool(options.get("logits"))
    original, precision_bits = convert_scores(probs, logits)
    axis = resolve_class_axis(original, options.get("class_axis"), logits)
    scores, shape = flatten_scores(original, axis), tuple(original.shape)
    weights, classes, n_classes = None, None, count_classes(scores)
    if (sample_weight := options.get("sample_weight")) is not None:
        weights = validate_weights(validate_column(sample_weight, "sample_weight", shape[:axis] + shape[axis + 1 :]))
    if (class_labels := options.get("classes")) is not None:
        classes = validate_classes(class_labels, n_classes)
    scores, columns = reorder_score_columns(classes, get_column_names(probs) if axis == 1 else None, scores)
    is_multi_label, ignore_label = notion == "multi-label" and scores.ndim == 2, options.get("ignore_label")
    predictions = PredictionInput(
        shape, n_classes, is_multi_label, classes, columns, ignore_label, scores, logits, weights, class_axis=axis
    )
    return predictions, precision_bits


def _build_sampling_design(samples: LabeledSamples, weights: Array | None, keys: Array | None) -> SamplingDesign:
    """Return the design of `samples`, given the sample weight and the cluster key of each prediction."""
    if samples.input_indices is not None:
        weights, keys = (None if column is None else column[samples.input_indices] for column in (weights, keys))
    if (freq_weights := samples.freq_weights) is not None:
        weights = freq_weights if weights is None else weights * freq_weights
    return SamplingDesign(
        len(samples.labels),
        weights,
        freq_weights,
        samples.fold_keys,
        samples.dispersion,
        samples.censoring_status,
        keys,
    )


def _check_complete_dataset(sampling: SamplingDesign, label_mask: Array | None) -> None:
    """Check the conditions that a complete data set must meet, but a single batch need not."""
    if not sampling.n_samples:
        raise ValueError("The input is empty: every row has ignore_label, a weight of zero or no trials.")
    if sampling.cluster_keys is not None and np.ptp(sampling.cluster_keys) == 0:
        raise ValueError(SINGLE_CLUSTER_MESSAGE)
    if label_mask is not None and not label_mask.any(axis=0).all():
        raise ValueError(f"Every row of label {label_mask.any(axis=0).argmin()} is ignored. Leave its column out.")


def validate_classes(classes: ArrayLike, n_classes: int) -> Array:
    """Return the `classes` option as an array of `n_classes` distinct labels."""
    labels = to_host(classes, "classes")
    if labels.shape != (n_classes,):
        hint = " For one column, give [negative, positive]." if n_classes == 2 else ""
        raise ValueError(f"classes must name each of the {n_classes} classes once; got {labels.size} names.{hint}")
    if len(set(labels.tolist())) != n_classes:
        raise ValueError("classes names the same class twice.")
    return labels


def reorder_score_columns(
    classes: Array | None, columns: list[Label] | None, scores: Tensor
) -> tuple[Tensor, list[Label] | None]:
    """Return `scores` and their column names in the order of `classes`, if the names match the classes."""
    if classes is None or columns is None or has_default_names(columns):
        return scores, columns
    order = match_names(columns, classes.tolist())
    if order is None or order == sorted(order):
        return scores, columns
    return scores[:, order], [columns[index] for index in order]


def is_array_list(probs: object) -> TypeGuard[Sequence[Array]]:
    """Return whether `probs` is a list of two or more 2-D NumPy arrays of equal length."""
    return (
        isinstance(probs, list | tuple)
        and len(probs) > 1
        and all(isinstance(output, np.ndarray) and output.ndim == 2 for output in probs)
        and len(set(map(len, probs))) == 1
    )


def is_multi_output(probs: object, y: OutcomesLike) -> TypeGuard[Sequence[Array]]:
    """Return whether `probs` has an array for each column of `y`, as a scikit-learn multi-output classifier returns."""
    return is_array_list(probs) and not isinstance(y, Outcomes) and to_host(y, "y").shape == (len(probs[0]), len(probs))


def stack_positive_scores(outputs: Sequence[Array], *, logits: bool) -> Array:
    """Convert one (n_samples, 2) array per label to the positive-class scores, shape (n_samples, n_labels)."""
    columns = []
    for index, output in enumerate(outputs):
        if output.shape[1] != 2:
            raise ValueError(
                f"probs[{index}] has shape {output.shape}, but a binary label needs 2 columns. Leave out a label that "
                "was constant in training, and pass an output with more classes separately."
            )
        try:
            columns.append(check_scores(convert_scores(output)[0], logits=logits))
        except ValueError as error:
            raise ValueError(f"probs[{index}]: {error}") from None
    return np.column_stack(columns)


def has_count_weights(scores: Tensor, labels: Array, weights: Array) -> bool:
    """Return whether `weights` look like the counts of a table that is aggregated by prediction and label.

    Such weights are large integers, and most predictions occur equally often with two different labels.
    """
    if len(weights) < _MIN_COUNT_SAMPLES or weights.mean() < _MIN_MEAN_COUNT or (weights % 1).any():
        return False
    table, n_classes = to_host(scores).reshape(len(labels), -1).clip(-1e6, 1e6), int(labels.max()) + 1
    # A projection with irrational coefficients identifies the distinct rows without sorting a 2-D array.
    prediction_codes = np.unique(table @ np.sqrt(np.arange(table.shape[1]) + np.pi), return_inverse=True)[1]
    pairs, pair_counts = np.unique(prediction_codes * n_classes + labels, return_counts=True)
    is_paired = (np.diff(pairs // n_classes) == 0) & (np.diff(pair_counts) == 0)
    n_paired_samples = 2 * pair_counts[1:][is_paired].sum()
    return len(np.unique(weights)) > n_classes and n_paired_samples > _MIN_PAIRED_FRACTION * len(labels)


def check_weights_are_relative(data: CalibrationData) -> None:
    """Raise RowError if the sample weights look like counts, for which intervals would be far too wide."""
    weights = data.sampling.weights
    if weights is not None and not data.is_multi_label and has_count_weights(data.scores, data.labels, weights):
        hint = "Weights do not add to the sample size. Pass {}. If they are relative, divide them by their sum."
        api_hint = hint.format("Counts(events, trials) as y, or Counts(table)")
        cli_hint = hint.format("that column as --trials, not --weight")
        raise RowError("The weights look like counts of aggregated rows, starting", 0, api_hint, cli_hint)


def attach_input_features(features: FeaturesLike | None, data: CalibrationData) -> CalibrationData:
    """Validate `features`, which has one row per prediction of the original input, and attach it to `data`."""
    if features is None:
        return data
    columns = validate_features(features, data.provenance.sample_shape or (data.n_samples,))
    indices = data.provenance.input_indices
    return attach_features(data, columns if indices is None else [column.take(indices) for column in columns])


def attach_features(data: CalibrationData, features: Sequence[Feature]) -> CalibrationData:
    """Attach `features`, each with one value per sample, to `data`, after checking for label leakage."""
    if data.sampling.is_censored:
        raise ValueError("Features cannot allow for censoring, which may depend on them. Compare groups instead.")
    if data.is_multi_label:
        raise ValueError("Features are for one label at a time. Pass that label's predictions and outcomes.")
    check_label_leakage(features, data.labels)
    return replace(data, features=tuple(features))


def align_column(values: ArrayLike, name: str, data: CalibrationData) -> Array:
    """Convert the parameter `name`, with one value per prediction of the original input, to shape (data.n_samples,)."""
    column = validate_column(values, name, data.provenance.sample_shape or (data.n_samples,))
    return column if data.provenance.input_indices is None else column[data.provenance.input_indices]


def validate_models[Name: Label](
    probs: Mapping[Name, ArrayLike], y: OutcomesLike, options: RowOptions, notion: str | None
) -> dict[Label, CalibrationData]:
    """Call `validate_inputs` on each model's predictions, prefixing any error message with the model's name."""
    limits.check_limit(len(probs), limits.MAX_MODELS, "models")
    models: dict[Label, CalibrationData] = {}
    for name, scores in probs.items():
        try:
            models[name] = validate_inputs(scores, y, options, notion)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if len({tuple(data.class_names) for data in models.values()}) != 1:
        raise ValueError("There must be at least one model, and all must have the same classes in the same order.")
    return models


def validate_grouped_models[Name: Label](
    probs: ArrayLike | Mapping[Name, ArrayLike], y: OutcomesLike, by: ArrayLike | None, options: RowOptions, notion: str
) -> tuple[dict[Label, CalibrationData], dict[int, Label], CalibrationData]:
    """Validate the predictions of one model, or a mapping of several, together with the grouping column `by`.

    Returns:
        The data of each model with `groups` set, the name of each group code, and the first model's data without
        `groups`. A single model is named "Model".
    """
    check_alignment(*(probs.values() if isinstance(probs, Mapping) else [probs]), *get_outcome_columns(y), by)
    y = add_censoring_strata(y, by)
    if isinstance(probs, Mapping):
        models = validate_models(probs, y, options, notion)
    else:
        models = {"Model": validate_inputs(probs, y, options, notion)}
    first_data = next(iter(models.values()))
    group_names, groups = ([], None) if by is None else factorize(align_column(by, "by", first_data), "group")
    limits.check_limit(len(group_names), limits.MAX_GROUPS, "groups")
    grouped_models = {name: replace(data, groups=groups) for name, data in models.items()}
    return grouped_models, dict(enumerate(group_names)), first_data
