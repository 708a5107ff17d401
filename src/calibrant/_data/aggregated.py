"""`Counts` and `SoftLabels`: outcomes that expand to several weighted samples per prediction."""

import math
from dataclasses import dataclass

import numpy as np

from calibrant._data.columns import check_alignment, raise_if_any
from calibrant._data.outcomes import LabeledSamples, Outcomes, PredictionInput, to_float_array
from calibrant._statistics.sampling import N_FOLDS
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, to_two_columns
from calibrant._utils.seeds import make_rng

_SOFT_LABEL_TOLERANCE = 0.02  # On the sum of a soft label. It admits thirds that are rounded to two decimals.
_N_SOFT_FOLD_KEYS = 1000  # Any common number of folds divides this many keys almost evenly.


def _validate_class_table(values: ArrayLike, name: str, predictions: PredictionInput) -> tuple[Array, Array | None]:
    """Return `values` as floats of shape (n_predictions, n_classes) in class order, and the class labels."""
    table, binary_shape = to_float_array(values, name), (predictions.shape[0], 2)
    expected = binary_shape if len(predictions.shape) == 1 else predictions.shape
    if table.shape != expected and not (predictions.n_classes == 2 and table.shape == binary_shape):
        raise ValueError(f"The shape of {name} is {table.shape}. With a column for each class it would be {expected}.")
    return predictions.reorder_columns(values, predictions.flatten_samples(table)), predictions.infer_classes(values)


def _mask_zero_weights(table: Array, predictions: PredictionInput) -> Array:
    """Return `table` with zeros in the rows whose weight is 0, after rejecting the unsupported options."""
    if predictions.is_multi_label or predictions.ignore_label is not None:
        raise ValueError("Counts and SoftLabels take neither ignore_label nor multi-label input.")
    return table if predictions.sample_mask is None else np.where(predictions.sample_mask[:, None], table, 0)


def _check_expanded_size(n_samples: int, n_classes: int) -> None:
    hint = "Pass fewer rows, or only the predicted class's probability with its count or fraction."
    unit = "probabilities, after expansion to one row per label,"
    limits.check_limit(n_samples * n_classes, limits.MAX_EXPANDED_VALUES, unit, hint)


def split_counts_by_fold(counts: Array) -> tuple[Array, Array, Array]:
    """Assign each trial of `counts`, shape (n_counts,), to one of `N_FOLDS` fold keys, independently of its label.

    Returns:
        For each non-empty pair of a count and a fold key: the index in `counts`, the key, and the number of trials.
    """
    rng = make_rng(0, "folds", len(counts), int(counts.sum()))
    fold_counts = rng.multinomial(counts, np.full(N_FOLDS, 1 / N_FOLDS))
    indices, fold_keys = np.nonzero(fold_counts)
    return indices, fold_keys, fold_counts[indices, fold_keys].astype(float)


@dataclass(frozen=True, eq=False)
class Counts(Outcomes):
    """Aggregated outcomes, to pass as `y`. The results are those of the individual trials.

    Args:
        events: The number of positive trials for each prediction, shape (n_samples,). If `trials` is omitted, the
            count of each class, shape (n_samples, n_classes).
        trials: The number of independent trials for each binary prediction, shape (n_samples,).

    Examples:
        >>> import calibrant as cb
        >>> round(cb.calibration_error([0.1, 0.5], cb.Counts([2000, 5000], [10_000, 10_000])).estimate, 2)
        0.05
    """

    events: ArrayLike
    trials: ArrayLike | None = None

    @property
    def columns(self) -> tuple[object, ...]:
        return self.events, self.trials

    def _to_count_table(self, predictions: PredictionInput) -> tuple[Array, Array | None]:
        """Return the counts with shape (n_predictions, n_classes), and the class labels."""
        if self.trials is None:
            if to_float_array(self.events, "counts").ndim < 2:
                raise ValueError("Without trials, Counts needs a table with a column for each class.")
            return _validate_class_table(self.events, "counts", predictions)
        if (n_classes := predictions.n_classes) != 2:
            raise ValueError(f"trials requires binary predictions. For {n_classes} classes, pass a table of counts.")
        check_alignment(self.events, self.trials)
        events = predictions.validate_numbers(self.events, "events")
        trials = predictions.validate_numbers(self.trials, "trials")
        return np.column_stack([trials - events, events]), predictions.classes

    def to_samples(self, predictions: PredictionInput) -> LabeledSamples:
        table, classes = self._to_count_table(predictions)
        table = _mask_zero_weights(table, predictions)
        raise_if_any(~np.isfinite(table).all(axis=1), "A count is missing", "Drop or fill those rows.")
        raise_if_any((table % 1).any(axis=1), "A count is not an integer", "Give the number of events, not their rate.")
        raise_if_any((table < 0).any(axis=1), "A count is negative, or events exceed trials,", "Are the two swapped?")
        limits.check_limit(int(table.sum()), limits.MAX_TRIALS, "trials")
        input_indices, labels = np.nonzero(table)
        counts = table[input_indices, labels].astype(np.int64)
        _check_expanded_size(int(np.minimum(counts, N_FOLDS).sum()), predictions.n_classes)
        if counts.sum() <= N_FOLDS * len(counts):  # One sample per trial is then no larger than one per fold key.
            return LabeledSamples(labels.repeat(counts), input_indices.repeat(counts), classes=classes)
        indices, fold_keys, freq_weights = split_counts_by_fold(counts)
        return LabeledSamples(labels[indices], input_indices[indices], freq_weights, fold_keys, classes)


@dataclass(frozen=True, eq=False)
class SoftLabels(Outcomes):
    """Fractional outcomes, such as 0.5 for a drawn game or the fractions of annotators' votes, to pass as `y`.

    Each soft label is assigned the variance of one hard label. That is an upper bound, so intervals and tests are
    conservative. If the fractions come from a known number of independent votes, `Counts` is more precise.

    Args:
        shares: The fraction of the positive class for each prediction, shape (n_samples,), or the fraction of each
            class, shape (n_samples, n_classes).

    Examples:
        >>> import calibrant as cb
        >>> round(cb.brier_score([0.5, 0.8], cb.SoftLabels([0.5, 1])), 3)
        0.02
    """

    shares: ArrayLike

    @property
    def columns(self) -> tuple[object, ...]:
        return (self.shares,)

    def to_samples(self, predictions: PredictionInput) -> LabeledSamples:
        n_predictions = math.prod(predictions.sample_shape)
        if predictions.n_classes == 2 and to_float_array(self.shares, "shares").size == n_predictions:
            table, classes = to_two_columns(predictions.validate_numbers(self.shares, "shares")), predictions.classes
        else:
            table, classes = _validate_class_table(self.shares, "shares", predictions)
        table = _mask_zero_weights(table, predictions)
        is_in_range = ((table >= 0) & (table <= 1)).all(axis=1)
        raise_if_any(~is_in_range, "A soft label is missing or outside [0, 1]", "Correct that row.")
        totals = table.sum(axis=1)
        is_unnormalized = np.abs(totals - 1) > _SOFT_LABEL_TOLERANCE
        if predictions.sample_mask is not None:
            is_unnormalized &= predictions.sample_mask
        raise_if_any(is_unnormalized, "The soft labels do not sum to 1", "Give every class a column.")
        input_indices, labels = np.nonzero(table)
        _check_expanded_size(len(labels), predictions.n_classes)
        freq_weights = table[input_indices, labels] / totals[input_indices]
        fold_keys = make_rng(0, "folds", len(table)).integers(_N_SOFT_FOLD_KEYS, size=len(table))
        return LabeledSamples(labels, input_indices, freq_weights, fold_keys[input_indices], classes)
