"""The `Outcomes` interface for the `y` argument, and its implementation for hard labels.

An implementation validates itself against a `PredictionInput` and expands to `LabeledSamples`, so code downstream of
`validate_inputs` does not depend on the type of outcome.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from calibrant._data.columns import (
    RowError,
    factorize,
    get_column_names,
    has_unsorted_numbers,
    is_missing,
    parse_class_names,
    raise_if_any,
    resolve_column_order,
    to_label_key,
    translate_row_errors,
)
from calibrant._data.scores import pad_if_ragged
from calibrant._utils.arrays import Array, ArrayLike, Label, Tensor, to_host
from calibrant._utils.text import format_list
from calibrant._utils.threads import BLOCK_SIZE, map_blocks

_UNSIGNED_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_N_LABELS_TO_MATCH = 1000  # The number of labels that are compared with the column names of a frame.


def to_float_array(values: ArrayLike, name: str) -> Array:
    """Convert the parameter `name` to a float64 array, padding ragged rows with zeros."""
    array = to_host(pad_if_ragged(values), name)
    if array.dtype.kind in "mM":
        raise ValueError(f"{name} must be numbers, not dates or durations. Convert them to a unit such as days.")
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers: {error}") from None


@dataclass(frozen=True, eq=False)
class PredictionInput:
    """The predictions and options against which outcomes are validated.

    Attributes:
        shape: The shape of the caller's `probs`.
        n_classes: The number of classes, which is 2 for a single column.
        is_multi_label: Whether the columns are independent binary labels.
        classes: The `classes` option, shape (n_classes,).
        column_names: The column names of `probs`, if it is a data frame.
        ignore_label: The `ignore_label` option.
        scores: The flattened predictions before `check_scores`, shape (n_predictions,) or (n_predictions, n_classes).
        logits: Whether `scores` are logits.
        weights: The validated `sample_weight` option, shape (n_predictions,).
        class_axis: The non-negative index of the class axis in `shape`.
    """

    shape: tuple[int, ...]
    n_classes: int
    is_multi_label: bool
    classes: Array | None
    column_names: list[Label] | None
    ignore_label: Label | None
    scores: Tensor
    logits: bool = False
    weights: Array | None = None
    class_axis: int = 1

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """`shape` without the class axis."""
        return self.shape[: self.class_axis] + self.shape[self.class_axis + 1 :]

    @property
    def sample_mask(self) -> Array | None:
        """Whether each weight is positive, or None if all are. Outcomes with zero weight are not validated."""
        return None if self.weights is None or self.weights.all() else self.weights > 0

    def validate_numbers(self, values: ArrayLike, name: str) -> Array:
        """Convert the parameter `name` to one float per prediction, shape (n_predictions,)."""
        column = to_float_array(values, name)
        if column.shape not in (self.sample_shape, (*self.sample_shape, 1)):
            raise ValueError(f"Lengths differ: {name} has shape {column.shape}, and probs has {self.shape}.")
        return column.reshape(-1)

    def flatten_samples(self, table: Array) -> Array:
        """Reshape `table` from the layout of `probs` to (n_predictions, n_classes)."""
        return np.moveaxis(table, self.class_axis, -1).reshape(-1, table.shape[self.class_axis])

    def reorder_columns(self, outcomes: object, table: Array) -> Array:
        """Permute the columns of `table`, the array form of `outcomes`, into class order if `outcomes` names them."""
        if (names := get_column_names(outcomes)) is None:
            return table
        classes = None if self.classes is None else self.classes.tolist()
        order = resolve_column_order(names, classes, self.column_names, range(len(names)))
        return table if order is None else table[:, order]

    def infer_classes(self, outcomes: object) -> Array | None:
        """Return `classes` if set, else `column_names` if the task is multi-label or `outcomes` has the same names."""
        if self.classes is not None or not self.column_names:
            return self.classes
        has_same_names = set(self.column_names) == set(get_column_names(outcomes) or ())
        return np.array(self.column_names) if self.is_multi_label or has_same_names else None


@dataclass(frozen=True, eq=False)
class LabeledSamples:
    """Outcomes expanded to samples with hard labels. A prediction can have any number of samples, including none.

    `input_indices` has the index of each sample's prediction, or is None if they correspond one to one. The other
    attributes are those of `CalibrationData` and `SamplingDesign` with the same names.
    """

    labels: Array
    input_indices: Array | None = None
    freq_weights: Array | None = None
    fold_keys: Array | None = None
    classes: Array | None = None
    label_mask: Array | None = None
    dispersion: Array | None = None
    censoring_status: Array | None = None


class Outcomes(ABC):
    """The base class of the outcome types that can be passed as `y`."""

    @property
    @abstractmethod
    def columns(self) -> tuple[object, ...]:
        """The caller's original containers, whose pandas indexes must agree with those of the other inputs."""

    @abstractmethod
    def to_samples(self, predictions: PredictionInput, /) -> LabeledSamples:
        """Validate the outcomes against `predictions`, and expand them to samples with hard labels."""


type OutcomesLike = ArrayLike | Outcomes


def get_outcome_columns(y: OutcomesLike) -> tuple[object, ...]:
    """Return the caller's original containers in `y`."""
    return y.columns if isinstance(y, Outcomes) else (y,)


@dataclass(frozen=True, eq=False)
class HardLabels(Outcomes):
    """An array-like `y`: one label per prediction, one-hot rows, or multi-label indicators."""

    values: ArrayLike

    @property
    def columns(self) -> tuple[object, ...]:
        return (self.values,)

    def to_samples(self, predictions: PredictionInput) -> LabeledSamples:
        y = _reshape_labels(to_host(self.values, "y"), predictions)
        y = y if y.ndim == 1 else predictions.reorder_columns(self.values, y)
        input_indices = _select_samples(y, predictions)
        y = y if input_indices is None else y[input_indices]
        classes = _infer_classes(y, predictions) if y.ndim == 1 else predictions.infer_classes(self.values)
        label_mask = None
        with translate_row_errors(input_indices):
            if not len(y):
                labels = np.zeros(y.shape, int)
            elif predictions.is_multi_label:
                labels, label_mask = _validate_multi_label(y, predictions.ignore_label)
            else:
                labels = _decode_one_hot(y) if y.ndim == 2 else _encode_labels(y, predictions.n_classes, classes)
        return LabeledSamples(labels, input_indices, classes=classes, label_mask=label_mask)


def _reshape_labels(y: Array, predictions: PredictionInput) -> Array:
    """Return `y` with shape (n_predictions,), or (n_predictions, n_classes) if it has the shape of `probs`."""
    shape, sample_shape = predictions.shape, predictions.sample_shape
    n_rows = sample_shape[0]
    if y.shape != shape and (y.ndim == 0 or len(y) != n_rows):
        actual = f"{len(y):,}" if y.ndim else "a single value"
        raise ValueError(f"Lengths differ: probs has {n_rows:,} rows and y has {actual}. Give one label per row.")
    if not predictions.is_multi_label and y.shape in (sample_shape, (n_rows, 1, *sample_shape[1:])):
        return y.reshape(-1)
    if y.shape == shape:
        return y.reshape(-1) if predictions.n_classes == 2 and y.size == len(y) else predictions.flatten_samples(y)
    if len(shape) == 1 and y.ndim == 2:
        raise ValueError(f"y has shape {y.shape} and probs {shape}. Are they swapped? Predictions come first.")
    expected = shape if predictions.is_multi_label else sample_shape
    hint = " If the classes are on the last axis, pass class_axis=-1." if y.shape == shape[:-1] else ""
    raise ValueError(f"y has shape {y.shape}, but probs of shape {shape} needs labels of shape {expected}.{hint}")


def _select_samples(y: Array, predictions: PredictionInput) -> Array | None:
    """Return the indices of the predictions with a positive weight and no `ignore_label`, or None if that is all."""
    mask, ignore_label = predictions.sample_mask, predictions.ignore_label
    if ignore_label is not None and not predictions.is_multi_label:
        if y.ndim == 2:
            raise ValueError("ignore_label needs one label for each row, not one-hot columns.")
        if y.dtype == object:  # Missing labels are retained, so that they are reported later.
            is_included = np.array([is_missing(label) or label != ignore_label for label in y.tolist()], dtype=bool)
        else:
            is_included = np.asarray(y != ignore_label)
        mask = is_included if mask is None else mask & is_included
    return None if mask is None or mask.all() else np.flatnonzero(mask)


def _infer_classes(y: Array, predictions: PredictionInput) -> Array | None:
    """Return the `classes` option if set, else the classes that the column names of `probs` encode, else None."""
    columns = predictions.column_names
    if predictions.classes is not None or columns is None or len(columns) == 1:
        return predictions.classes
    labels = {label for label in y[:_N_LABELS_TO_MATCH].tolist() if not is_missing(label)}
    if labels <= set(columns):
        return np.array(columns)
    if names := parse_class_names(columns, labels):
        # Each class gets the value that it has in `y`. For an unobserved class, the name is parsed to the same type.
        label_by_key = {to_label_key(label): label for label in labels}
        parse_name = str if any(isinstance(label, str) for label in labels) else _parse_class_name
        return np.array([label_by_key.get(to_label_key(name), parse_name(name)) for name in names])
    if has_unsorted_numbers(columns):
        raise ValueError(
            f"The columns {format_list(columns, 8)} are not in the order of their numbers, and do not name the labels. "
            "Pass classes= with the label of each column."
        )
    return None


def _parse_class_name(name: str) -> Label:
    key = to_label_key(name)
    return int(key) if key.lstrip("-").isdecimal() else name


def _is_indicator_row(y: Array) -> Array:
    return np.asarray(((y == 0) | (y == 1)).all(axis=1))


def _validate_multi_label(y: Array, ignore_label: Label | None) -> tuple[Array, Array | None]:
    """Return uint8 indicators and, if any entry equals `ignore_label`, the mask of the observed entries."""
    label_mask = None if ignore_label is None or not (y == ignore_label).any() else np.asarray(y != ignore_label)
    y = y if label_mask is None else np.where(label_mask, y, 0)
    hint = "Correct it or, if it marks a label that is not known, pass it as ignore_label."
    raise_if_any(~_is_indicator_row(y), "A multi-label outcome is not 0 or 1", hint, "Correct that row.")
    return y.astype(np.uint8), label_mask


def _decode_one_hot(y: Array) -> Array:
    """Validate one-hot rows, and return the class index of each."""
    raise_if_any(
        ~_is_indicator_row(y) | (y.sum(axis=1) != 1),
        "y has several columns but is not one-hot",
        "If these are predictions, the arguments are swapped: predictions come first. "
        'For independent labels, pass notion="multi-label". For fractions or counts, wrap y in SoftLabels or Counts.',
        "For independent labels, pass --notion multi-label; for fractions, --soft; for counts, --events.",
    )
    return y.argmax(axis=1)


def _encode_labels(y: Array, n_classes: int, classes: Array | None) -> Array:
    """Return the index of each label in `classes`, which defaults to `range(n_classes)`."""
    is_range = classes is None or (classes.dtype.kind in "iub" and np.array_equal(classes, np.arange(n_classes)))
    if is_range and (class_indices := as_class_indices(y, n_classes)) is not None:
        return class_indices
    distinct, codes = factorize(y, "label")
    class_labels = range(n_classes) if classes is None else classes.tolist()
    index_by_label = {label: index for index, label in enumerate(class_labels)}
    class_indices = np.array([index_by_label.get(label, -1) for label in distinct])[codes]
    if class_indices.min() < 0:
        row = int(class_indices.argmin())
        raise _build_unknown_label_error(distinct[codes[row]], row, n_classes, classes)
    return class_indices


def as_class_indices(y: Array, n_classes: int) -> Array | None:
    """Return `y` as integers, without a copy if possible, if all values are in `range(n_classes)`; otherwise None."""
    if y.dtype.kind == "b":
        return y.view(np.uint8)
    if y.dtype.kind in "iu" and y.dtype.isnative:
        # Negative values wrap around in the unsigned view, so one maximum checks both bounds.
        unsigned = y.view(_UNSIGNED_DTYPES[y.itemsize])
        max_label = max(map_blocks(lambda block: unsigned[block].max(), len(y), 4 * BLOCK_SIZE))
        if max_label < n_classes and (y.itemsize > 2 or max_label <= np.iinfo(y.dtype).max):
            return y.view(np.int64) if y.itemsize == 8 else y
    if y.dtype.kind == "f" and y.min() >= 0 and y.max() < n_classes:
        class_indices = y.astype(np.uint8 if n_classes <= 256 else np.intp)
        return class_indices if np.array_equal(class_indices, y) else None
    return None


def _build_unknown_label_error(label: Label, row: int, n_classes: int, classes: Array | None) -> RowError:
    if isinstance(label, float) and not label.is_integer():
        hint = "For fractional outcomes, wrap y in SoftLabels. Or the arguments are swapped: predictions come first."
        return RowError(f"Label {label:g} is not a class but a continuous value", row, hint)
    if classes is not None:
        reason = f"Unknown label {label!r}, not among the classes {classes.tolist()[:10]},"
        return RowError(reason, row, "Correct it, or pass ignore_label to leave such rows out.")
    if n_classes == 2:
        hint = "Name the positive class with classes=[negative, positive], or pass ignore_label."
        return RowError(f"Labels are not 0/1: found {label!r}", row, hint)
    hint = "Pass classes= with the label of each column, or ignore_label to leave such rows out."
    return RowError(f"Label {label!r} is outside 0..{n_classes - 1}", row, hint)
