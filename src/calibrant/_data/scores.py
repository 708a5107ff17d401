"""Validation of predictions, which are called scores because they may be probabilities or logits.

The steps are `convert_scores` (container and dtype), `resolve_class_axis` and `flatten_scores` (shape), and
`check_scores` (values, with repair of rounding errors). Ragged input, such as multiple-choice questions with different
numbers of options, is padded with zero probabilities.
"""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import is_torch_array

from calibrant._data.columns import RowError, raise_if_any
from calibrant._utils import arrays, limits
from calibrant._utils.arrays import Array, ArrayLike, Tensor, as_dtype, get_precision_bits, sum_rows, to_host
from calibrant._utils.threads import BLOCK_SIZE, map_blocks

SUM_TOLERANCE = 2e-6  # A probability vector whose sum is this close to 1 is not renormalized.
MAX_SUM_ERROR = 0.08  # A larger deviation of the sum from 1 is an error, however many classes were rounded.
_PROB_TOLERANCE = 1e-4  # Values this far outside [0, 1] are rounding errors, and are clipped.
# A small fraction of the samples may lack a small probability mass, as when a very rare class has no column.
_MAX_MISSING_MASS = 1e-3
_MAX_INCOMPLETE_FRACTION = 0.01
_SIMPLEX_TOLERANCE = 0.02  # Scores whose sums are all this close to 1 are taken to be probabilities.
_MIN_SIMPLEX_SAMPLES = 4  # Fewer logit vectors could meet that tolerance at random.
_MIN_LOGIT_CHECK_SAMPLES = 50  # This many binary logits are unlikely to be all in [0, 1].


def pad_values(values: Array, lengths: Array, logits: bool, width: int = 0) -> Array:
    """Arrange concatenated ragged rows as a 2-D array, padded on the right with zero probability.

    Args:
        values: The concatenated rows, shape (lengths.sum(),).
        lengths: The length of each row, shape (n_samples,).
        logits: Whether to pad with -inf instead of 0.
        width: The minimum number of columns.
    """
    padded = np.full((len(lengths), max(width, lengths.max(initial=0))), -np.inf if logits else 0.0)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


@dataclass(frozen=True, eq=False)
class PaddedArray:
    """The result of `pad_values`, with the original length of each row."""

    values: Array
    lengths: Array

    def __array__(self, dtype: None = None, copy: None = None) -> Array:
        return self.values

    def check_labels(self, labels: Array, input_indices: Array | None) -> None:
        """Raise RowError if a label refers to padding. `input_indices` is as in `LabeledSamples`."""
        lengths = self.lengths if input_indices is None else self.lengths[input_indices]
        if (is_padding := labels >= lengths).any():
            index = int(is_padding.argmax())
            label, length = labels[index], lengths[index]
            reason = f"The outcome is option {label}, counting from 0, of a question with {length} options"
            row = index if input_indices is None else input_indices[index]
            raise RowError(reason, row, "Correct the outcome, or the list.")


def _is_list_column(column: object) -> bool:
    """Return whether `column` is a 1-D NumPy, pandas or Polars column whose dtype can hold lists."""
    dtype_name = str(getattr(column, "dtype", "")).lower() if getattr(column, "ndim", 1) == 1 else ""
    return dtype_name.startswith(("object", "list", "large_list"))


def pad_if_ragged(values: ArrayLike, logits: bool = False) -> ArrayLike:
    """Return a `PaddedArray` if `values` has 1-D rows of different lengths, and `values` itself otherwise."""
    if not isinstance(values, list | tuple) and not _is_list_column(values):
        return values
    rows: list[Any] = list(values)  # type: ignore[arg-type]
    if not rows or np.ndim(rows[0]) != 1 or not all(isinstance(row, Sized) for row in rows):
        return values
    lengths = np.array([len(row) for row in rows])
    if lengths.min() == lengths.max():
        return values
    if lengths.min() < 2:
        raise RowError("The rows differ in length, and there are under two options", int(lengths.argmin()), "Drop it.")
    concatenated = np.concatenate([to_host(row) for row in rows]).astype(float)
    return PaddedArray(pad_values(concatenated, lengths, logits), lengths)


def convert_scores(values: ArrayLike, logits: bool = False) -> tuple[Tensor, int]:
    """Return `probs` as float32 or float64, and the significand bits of its original dtype.

    A tensor on an accelerator stays there, and everything else becomes a NumPy array.
    """
    if is_torch_array(values):
        bits = get_precision_bits(values)
        tensor = values.detach() if arrays.is_on_device(values) else to_host(values)
        return as_dtype(tensor, "float32" if bits <= 24 else "float64"), bits
    scores = to_host(pad_if_ragged(values, logits), "probs")
    if scores.dtype == object and scores.ndim == 0:
        hint = " Convert a sparse matrix with .toarray()." if hasattr(values, "toarray") else ""
        raise ValueError(f"probs must be a list, array, frame or tensor, not {type(values).__name__}.{hint}")
    if scores.dtype.kind in "cmM":
        prefix = "Complex data not supported: " if scores.dtype.kind == "c" else ""  # scikit-learn's checks match it.
        raise ValueError(f"{prefix}probs must be real numbers, not {scores.dtype}.")
    bits = get_precision_bits(scores)
    try:
        return as_dtype(scores, "float32" if bits <= 24 else "float64"), bits
    except TypeError, ValueError:
        entries = np.ndenumerate(np.atleast_1d(scores).astype(object))
        index, value = next((index, value) for index, value in entries if not _is_number(value))
        hint = "Drop missing values. If these are the labels, the arguments are swapped: predictions come first."
        raise RowError(f"probs holds {value!r}, which is not a number,", index[0], hint) from None


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except TypeError, ValueError:
        return False
    return True


def _is_normalized(scores: Tensor) -> bool:
    """Return whether every row of `scores` sums to about 1."""
    tolerance = _SIMPLEX_TOLERANCE if len(scores) >= _MIN_SIMPLEX_SAMPLES else SUM_TOLERANCE
    return bool(abs(sum_rows(scores) - 1).max() < tolerance)


def resolve_class_axis(scores: Tensor, class_axis: int | None, logits: bool, *, has_labels: bool = True) -> int:
    """Return `class_axis` as a non-negative index. The default is 1, unless the last axis is equally plausible.

    The shape of the labels, if there are any, excludes the last axis unless all axes after the first have the same
    size. Probabilities also exclude it if they do not sum to 1 along it.
    """
    if class_axis is not None and scores.ndim > 1:
        return limits.check_integer(class_axis, "class_axis", -scores.ndim, scores.ndim - 1) % scores.ndim
    sizes = set(scores.shape[1:] if has_labels else (*scores.shape[1:2], *scores.shape[-1:]))
    is_ambiguous = scores.ndim > 2 and len(sizes) == 1 and scores.shape[1] > 1 and len(scores) > 0
    if is_ambiguous and (logits or _is_normalized(scores[:_MIN_SIMPLEX_SAMPLES].reshape(-1, scores.shape[-1]))):
        raise ValueError(
            f"In probs of shape {tuple(scores.shape)}, the classes could be on axis 1 or on the last. "
            "Pass class_axis=1, or class_axis=-1."
        )
    return 1


def flatten_scores(scores: Tensor, class_axis: int = 1) -> Tensor:
    """Merge all axes except `class_axis`, giving shape (n_samples, n_classes), or (n_samples,) for a single column."""
    shape = tuple(scores.shape)
    if scores.ndim == 0:
        raise ValueError("probs must have a row for each prediction; got a single value. Put it in a list.")
    if scores.ndim == 2 and shape[0] and not shape[1]:  # scikit-learn's estimator checks match this wording.
        raise ValueError(
            f"The input is empty: probs has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )
    if 0 in shape:
        raise ValueError(f"The input is empty: probs has shape {shape}.")
    if scores.ndim > 2 or class_axis != 1:
        scores = arrays.get_namespace(scores).moveaxis(scores, class_axis, -1).reshape(-1, shape[class_axis])
    if scores.ndim == 2:
        limits.check_limit(scores.shape[1], limits.MAX_CLASSES, "classes")
    return scores[:, 0] if scores.ndim == 2 and scores.shape[1] == 1 else scores


def count_classes(scores: Tensor) -> int:
    """Return the number of classes of flattened `scores`. A 1-D array is the positive class of two."""
    return 2 if scores.ndim == 1 else scores.shape[1]


def check_scores(scores: Tensor, *, logits: bool, exclusive: bool = True, require_log_odds: bool = False) -> Tensor:
    """Validate the values of flattened `scores` and repair rounding errors, without modifying the input.

    Args:
        scores: Shape (n_samples,) or (n_samples, n_classes).
        logits: Whether `scores` are logits.
        exclusive: Whether the classes are mutually exclusive; False for multi-label input.
        require_log_odds: Whether to reject binary logits that look like probabilities. Evaluation interprets logits
            as log-odds, whereas a calibrator can be fitted to any score.

    Returns:
        The repaired scores. Two exclusive classes are reduced to the positive class, shape (n_samples,).
    """
    block_size = arrays.get_block_size(scores, 2 * BLOCK_SIZE)
    ranges = map_blocks(lambda block: (float(scores[block].min()), float(scores[block].max())), len(scores), block_size)
    low, high = ranges[0] if len(ranges) == 1 else (np.min(ranges), np.max(ranges))
    if np.isnan(low):
        reason = "NaN logit" if logits else "NaN probability"
        raise RowError(reason, _find_first_row(scores != scores), "Drop or fill the rows with missing predictions.")
    is_distribution = scores.ndim == 2 and exclusive
    if logits:
        _check_logits(scores, low, high, is_distribution, require_log_odds)
        if is_distribution and scores.shape[1] == 2:
            return as_dtype(scores[:, 1], "float64") - as_dtype(scores[:, 0], "float64")
        return scores
    if low < -_PROB_TOLERANCE or high > 1 + _PROB_TOLERANCE:
        raise _build_range_error(scores, low, high)
    if low < 0 or high > 1:
        scores = scores.clip(0, 1)
    if is_distribution:
        scores = _normalize_probs(scores)
    return scores[:, 1] if is_distribution and scores.shape[1] == 2 else scores


def _find_first_row(is_invalid: Tensor) -> int:
    return int(to_host(is_invalid if is_invalid.ndim == 1 else is_invalid.any(axis=1)).argmax())


def _check_logits(logits: Tensor, low: float, high: float, is_distribution: bool, require_log_odds: bool) -> None:
    """Raise RowError if `logits`, with the range [low, high], look like probabilities or have an undefined softmax."""
    if 0 <= low < high <= 1 and (
        _is_normalized(logits) if is_distribution else require_log_odds and len(logits) >= _MIN_LOGIT_CHECK_SAMPLES
    ):
        reason = f"These logits all lie in [0, 1]{' and sum to 1' if is_distribution else ''}, as probabilities do"
        hint = "Leave out logits=True. A calibrator that was fitted to logits needs logits."
        raise RowError(f"{reason}, starting", 0, hint, hint.replace("logits=True", "--logits"))
    if is_distribution and (high == np.inf or low == -np.inf):
        is_undefined = ~np.isfinite(to_host(arrays.compute_row_max(logits)))
        raise_if_any(is_undefined, "Infinite logits", "Each row's largest logit must be finite, not inf.")


def _build_range_error(scores: Tensor, low: float, high: float) -> RowError:
    """Return the error for probabilities outside [0, 1], with a hint for each unit that fits the range [low, high]."""
    from_odds = "1 / odds" if scores.ndim == 1 else "1 / odds, with each row divided by its sum"
    units = [
        ("log-probabilities", high <= 0 and scores.ndim == 1, "pass np.exp(probs)", "--log-probs"),
        ("decimal odds", low >= 1, f"pass {from_odds}", "--odds"),
        ("percentages", low >= 0 and high <= 100, "divide them by 100", "--percent"),
        ("logits or decision scores", low < 1, "pass logits=True", "--logits"),
    ]
    hint = " ".join(f"If these are {unit}, {action}." for unit, is_possible, action, _ in units if is_possible)
    cli_hint = " ".join(f"If these are {unit}, pass {flag}." for unit, is_possible, _, flag in units if is_possible)
    row = _find_first_row((scores < -_PROB_TOLERANCE) | (scores > 1 + _PROB_TOLERANCE))
    return RowError(f"Probabilities outside [0, 1] (from {low:g} to {high:g}), first", row, hint, cli_hint)


def _normalize_probs(probs: Tensor) -> Tensor:
    """Rescale each row of `probs` to sum to 1, or raise RowError if rounding cannot explain the deviation."""
    sums = arrays.gather_blocks(lambda block: sum_rows(probs[block]), probs)
    errors = np.abs(sums - 1)
    if errors.max() <= SUM_TOLERANCE:
        return probs
    if errors.max() > _PROB_TOLERANCE:
        inexact_indices = np.flatnonzero(errors > _PROB_TOLERANCE)
        tolerance = _infer_sum_tolerance(to_host(probs[inexact_indices[:1000]]))
        if len(inexact_indices) <= _MAX_INCOMPLETE_FRACTION * len(probs):
            tolerance = max(tolerance, _MAX_MISSING_MASS)
        if errors.max() > tolerance:
            row = _find_first_row(errors > tolerance)
            raise RowError(
                f"Probabilities sum to {sums[row]:.6g}, not 1,",
                row,
                'Give every class a column. For logits pass logits=True; for independent labels, notion="multi-label".',
                "Give every class a column. For logits pass --logits; for separate models, --as models; "
                "for independent labels, --notion multi-label.",
            )
    return probs / arrays.to_device_of(np.where(errors > SUM_TOLERANCE, sums, 1), probs)[:, None]


def _infer_sum_tolerance(probs: Array) -> float:
    """Return the largest error in a row sum that rounding `probs` to decimals or to half precision can explain."""
    for decimals in (2, 3, 4, 5, 6):
        if np.allclose(probs, probs.round(decimals), rtol=2e-7, atol=0):
            return min(MAX_SUM_ERROR, _PROB_TOLERANCE + probs.shape[1] * 0.5 * 10.0**-decimals)
    for bits in (8, 11):  # bfloat16 and float16
        if np.array_equal(probs, arrays.round_to_bits(probs, bits)):
            return 2.0 ** (2 - bits)
    return _PROB_TOLERANCE
