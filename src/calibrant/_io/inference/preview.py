"""The first rows of a table, from which an `InputSpec` is inferred, and association tests on them."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import polars as pl

from calibrant._data.columns import POSITIVE_LABELS, normalize_label, to_casefolded, to_label_key
from calibrant._data.scores import pad_values
from calibrant._io import values
from calibrant._io.labels import MISSING_CODE, YES_NO_CODES
from calibrant._io.table import InputTable, find_empty_rows
from calibrant._maps.input_spec import InputSpec
from calibrant._utils.arrays import TINY, Array

MIN_SIGNIFICANT_Z = 3
MIN_ASSOCIATION_EVENTS = 5  # With fewer outcomes outside the modal class, associations are not tested.
_MAX_DISTINCT_LABELS = 5000  # A column with more distinct values is not treated as categorical.


class TablePreview:
    """Lenient conversions of the columns in a table's head. Invalid values are reported later, by `Dataset`.

    Attributes:
        frame: The head of `table`, without empty rows.
        get_label_keys: Cached `_compute_label_keys`.
        get_labels: Returns the distinct label keys of a column, without the one for missing values. Cached.
        get_numbers: Cached `_compute_numbers`.
        get_width: Cached `InputTable.compute_max_list_length`.
    """

    def __init__(self, table: InputTable, spec: InputSpec) -> None:
        self.table = table
        self.frame = table.head.filter(~find_empty_rows(table.head))
        self._spec = spec
        self.get_label_keys = cache(self._compute_label_keys)
        self.get_labels = cache(self._compute_labels)
        self.get_numbers = cache(self._compute_numbers)
        self.get_width = cache(table.compute_max_list_length)

    def _compute_label_keys(self, name: str) -> Array:
        """Return each row's `to_label_key`, shape (n_rows,); "" if it is missing or the column is not categorical."""
        column = self.frame[name]
        if not self.is_scalar(name) or column.n_unique() > _MAX_DISTINCT_LABELS:
            return np.full(len(column), "")
        markers = values.get_missing_markers(self._spec)
        distinct, indices = values.factorize_column(column)
        keys = ["" if value is None or to_casefolded(value) in markers else to_label_key(value) for value in distinct]
        return np.array(keys)[indices]

    def _compute_labels(self, name: str) -> frozenset[str]:
        return frozenset(self.get_label_keys(name).tolist()) - {""}

    def _compute_numbers(self, name: str) -> Array:
        """Return floats of shape (n_rows, width), with NaN for a non-number. Short lists are padded with -inf."""
        column = self.frame[name]
        if not values.is_list_column(column):
            return self._coerce_numbers(column)[:, None]
        items, lengths = values.flatten_lists(column)
        return pad_values(self._coerce_numbers(items), lengths, logits=True, width=self.get_width(name))

    def _coerce_numbers(self, column: pl.Series) -> Array:
        if column.dtype != pl.String and not column.dtype.is_numeric():
            return np.full(len(column), np.nan)
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() > column.null_count():
            numbers, is_percentage = values.convert_text_to_numbers(column, self._spec, is_score=True)
            if self._spec.unit != "percent":
                numbers /= 100.0 ** is_percentage.cast(pl.Int8)
        return np.where(np.isin(numbers.to_numpy(), self._spec.missing_numbers), np.nan, numbers.to_numpy())

    def stack_numbers(self, names: Iterable[str]) -> Array:
        return np.hstack([self.get_numbers(name) for name in names])

    def get_finite_values(self, name: str) -> Array:
        return self.get_numbers(name)[np.isfinite(self.get_numbers(name))]

    def get_cell_text(self, name: str, label: str) -> str:
        """Return the text of the first cell whose key is `label`, for use in a message or a flag."""
        return normalize_label(self.frame[name][int((self.get_label_keys(name) == label).argmax())])

    def is_scalar(self, name: str) -> bool:
        return not (values.is_list_column(self.frame[name]) or self.frame[name].dtype.is_nested())

    def has_fractions(self, name: str) -> bool:
        return bool((self.get_finite_values(name) % 1).any())

    def is_yes_no(self, name: str) -> bool:
        """Return whether a column has labels, and all of them are synonyms of "yes" or "no"."""
        labels = self.get_labels(name)
        return bool(labels) and labels <= YES_NO_CODES.keys()

    def get_normalized_labels(self, name: str) -> frozenset[str]:
        """Return the distinct labels, with those of a yes/no column replaced by "1" and "0"."""
        labels = self.get_labels(name)
        if self.is_yes_no(name) and len(labels) <= 2:
            return frozenset(str(YES_NO_CODES[label]) for label in labels)
        return labels

    def encode_labels(self, name: str, classes: tuple[str, ...] = ()) -> Array:
        """Return each row's index in `classes`, or `MISSING_CODE` for another value, shape (n_rows,).

        Without `classes`, the column is encoded as binary, where 1 is "yes" or else the second label in sort order.
        """
        if self.is_yes_no(name) and not classes:
            codes = YES_NO_CODES
        else:
            labels = classes or sorted(self.get_labels(name), key=lambda label: (label in POSITIVE_LABELS, label))[:2]
            codes = {to_label_key(label): index for index, label in enumerate(labels)}
        return np.array([codes.get(label, MISSING_CODE) for label in self.get_label_keys(name).tolist()], int)


def select_labeled_rows(probs: Array, codes: Array) -> tuple[Array, Array]:
    """Drop the rows with a missing class code or a non-finite probability."""
    mask = (codes >= 0) & np.isfinite(probs).all(axis=1)
    return probs[mask], codes[mask]


def compute_association_z(probs: Array, codes: Array) -> float:
    """Test whether a class has a higher predicted probability in the rows where it is the label.

    Args:
        probs: Predicted probabilities, shape (n_rows, n_classes).
        codes: Class indices, shape (n_rows,).

    Returns:
        The z-score under independence, or 0 if the labels or the probabilities have too little variation.
    """
    probs, codes = select_labeled_rows(probs, codes)
    class_counts = np.bincount(codes, minlength=probs.shape[1])
    if len(codes) - class_counts.max() < MIN_ASSOCIATION_EVENTS or not np.ptp(probs, axis=0).any():
        return 0.0
    centered = probs - probs.mean(axis=0)
    variance = np.square(centered).mean(axis=0) @ class_counts
    if probs.shape[1] == 2:  # Gives the z-score of the Pearson correlation, which is not deflated by a rare class.
        variance *= 4 * codes.mean() * (1 - codes.mean())
    return float(centered[np.arange(len(codes)), codes].sum() / np.sqrt(variance + TINY))


def is_predicted_class(probs: Array, codes: Array) -> bool:
    """Return whether non-constant `codes` are the argmax of `probs` or, for two classes, result from any threshold."""
    probs, codes = select_labeled_rows(probs, codes)
    if not len(codes) or not np.ptp(codes):
        return False
    if probs.shape[1] == 2:
        return bool(probs[codes == 0, 1].max() <= probs[codes == 1, 1].min() and np.ptp(probs[:, 1]))
    return bool((probs[np.arange(len(codes)), codes] >= probs.max(axis=1)).all())
