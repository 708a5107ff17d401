"""Encoding of labels, groups and clusters as integers that are consistent across batches."""

import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from calibrant._data.columns import (
    NEGATIVE_LABELS,
    POSITIVE_LABELS,
    RowError,
    compute_cluster_keys,
    normalize_label,
    to_casefolded,
    to_label_key,
)
from calibrant._io.values import factorize_column, get_missing_markers
from calibrant._maps.input_spec import InputSpec
from calibrant._utils.arrays import Array
from calibrant._utils.seeds import hash_uint64
from calibrant._utils.text import format_list

MISSING_CODE = -1
YES_NO_CODES = dict.fromkeys(NEGATIVE_LABELS, 0) | dict.fromkeys(POSITIVE_LABELS, 1)

_CONDITION_PATTERN = re.compile(r"\s*([<>!=]=|[<>=])\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE)
_COMPARISON_OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "!=": operator.ne}
_CLASS_HINT = "Correct it, pass --classes, or name a marker of missing values with --missing."
_STATUS_HINT = "Name the predicted event with --cause, and each censoring value with --censored. Any other competes."
_BINARY_HINT = (
    "Name the positive one of two labels with --positive, and a marker of missing values with --missing. For shares, "
    "pass --soft; for a measured value, --event-if; for more classes, a --prob column for each, or --pred."
)


def encode_column(column: pl.Series, encode: Callable[[object], int]) -> Array:
    """Return the code of each row, shape (n_rows,), with `MISSING_CODE` for a null.

    `encode` is called once per distinct value. A `RowError` from it is completed with the column, value and row.
    """
    values, indices = factorize_column(column)
    codes = np.empty(len(values), np.int32)
    for index, value in enumerate(values):
        try:
            codes[index] = MISSING_CODE if value is None else encode(value)
        except RowError as error:
            reason = f"{column.name!r} holds {value!r}, {error.reason},"
            raise RowError(reason, int((indices == index).argmax()), error.hint) from None
    return codes.take(indices)


def encode_events(values: Array, condition: str) -> Array:
    """Return 1 where a measurement satisfies `condition`, such as "<=0", 0 where not, and `MISSING_CODE` for NaN."""
    match = _CONDITION_PATTERN.fullmatch(condition)
    if not match:
        raise ValueError(f'--event-if must be a comparison with a number, such as "<=0" or ">2.5"; got {condition!r}.')
    compare = _COMPARISON_OPERATORS.get(match[1], operator.eq)
    return np.where(np.isnan(values), MISSING_CODE, compare(values, float(match[2])))


def _hash_cluster_column(column: pl.Series, missing_markers: Collection[str]) -> pl.Series:
    integers = column.cast(pl.Int64, strict=False) if column.dtype == pl.String else column
    if integers.dtype.is_integer() and not integers.has_nulls() and not any(missing_markers):  # Fast path.
        return pl.Series(compute_cluster_keys(integers.to_numpy()))
    values, indices = factorize_column(column)
    ids = ["" if value is None else value.strip() if isinstance(value, str) else value for value in values]
    missing_indices = [index for index, value in enumerate(ids) if to_casefolded(value) in missing_markers]
    return pl.Series(compute_cluster_keys(np.array(ids, object))).scatter(missing_indices, None).gather(indices)


def hash_clusters(columns: Sequence[pl.Series], missing_markers: Collection[str]) -> pl.Series:
    """Return a UInt64 key for each row's combination of values in `columns`, or null if one of them is missing."""
    keys = _hash_cluster_column(columns[0], missing_markers)
    for column in columns[1:]:
        # Rehashing before the XOR makes the key depend on the order of the columns.
        rehashed = pl.Series(hash_uint64(keys.fill_null(0).to_numpy())).set(keys.is_null(), None)
        keys = rehashed ^ _hash_cluster_column(column, missing_markers)
    return keys


@dataclass(eq=False)
class NameEncoder:
    """Assigns consecutive codes to names in order of first occurrence.

    Attributes:
        missing_markers: Casefolded values that are encoded as `MISSING_CODE`.
        to_key: Normalization. Values with equal keys have the same code.
        codes: Code of each key.
        names: Display name of each code.
    """

    missing_markers: Collection[str]
    to_key: Callable[[object], str] = to_casefolded
    codes: dict[str, int] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)

    def __call__(self, value: object) -> int:
        if to_casefolded(value) in self.missing_markers:
            return MISSING_CODE
        code = self.codes.setdefault(self.to_key(value), len(self.names))
        if code == len(self.names):
            self.names.append(normalize_label(value))
        return code


@dataclass(eq=False)
class LabelEncoder:
    """Maps each label to the code of its role in `spec`, and records the labels that occur.

    Attributes:
        codes: Code of each known label, keyed by `to_label_key`.
        fallback_code: Code of any other label; None to raise `RowError` instead.
        hint: Advice in that error's message.
        is_binary: Whether each code is restricted to one label, apart from synonyms of "yes" and "no".
        observed_codes: Code of each label that has been encoded, in order of first occurrence.
    """

    spec: InputSpec
    codes: dict[str, int]
    fallback_code: int | None
    hint: str
    is_binary: bool = False
    observed_codes: dict[str, int] = field(default_factory=dict)

    def __call__(self, value: object) -> int:
        label = to_label_key(value)
        # A known label, such as the class "none", overrides the default markers but not the user's.
        markers = set(map(to_casefolded, self.spec.missing)) if label in self.codes else get_missing_markers(self.spec)
        if to_casefolded(value) in markers:
            return MISSING_CODE
        code = self.codes.get(label, self.fallback_code)
        if code is None:
            expected = "a spelling of yes or no" if self.is_binary else f"one of {format_list(list(self.codes), 10)}"
            raise RowError(f"which is not {expected}", 0, self.hint)
        if self.is_binary:
            synonyms = [other for other in self.observed_codes if self.observed_codes[other] == code and other != label]
            if {"0", "-1"} <= {label, *synonyms}:
                raise RowError("which gives both 0 and -1 one role", 0, self.hint)
            if synonyms and not {label, *synonyms} <= YES_NO_CODES.keys():
                raise RowError(f"which is neither {self.spec.positive!r} nor {synonyms[0]!r}", 0, self.hint)
        self.observed_codes[label] = code
        return code

    def get_binary_names(self) -> list[str]:
        """Return the first observed negative and positive labels, with a default for a class that has not occurred."""
        names = {code: label for label, code in reversed(self.observed_codes.items())}
        return [names.get(0, "other"), names.get(1, to_label_key(self.spec.positive or "1"))]

    def check_named_labels(self) -> None:
        """Raise `ValueError` if a label that a flag names has not occurred, which suggests a typo."""
        spec = self.spec
        has_custom_positive = self.is_binary and to_label_key(spec.positive) not in YES_NO_CODES
        flags = [("--positive", spec.positive if has_custom_positive else None), ("--cause", spec.cause)]
        for flag, label in [*flags, *(("--censored", label) for label in spec.censored)]:
            if label and to_label_key(label) not in self.observed_codes:
                observed = format_list(list(self.observed_codes))
                raise ValueError(f"{flag} {label!r} never occurs in {spec.label[0]!r}, which holds {observed}.")


def build_binary_encoder(spec: InputSpec) -> LabelEncoder:
    """Return an encoder that maps `spec.positive`, or by default each synonym of "yes", to 1, and the other to 0."""
    positive = to_label_key("1" if spec.positive is None else spec.positive)
    codes = {positive: 1}
    if positive in YES_NO_CODES:
        codes = {label: int(code == YES_NO_CODES[positive]) for label, code in YES_NO_CODES.items()}
    hint = _STATUS_HINT if spec.duration else _BINARY_HINT
    return LabelEncoder(spec, codes, None if spec.positive is None else 0, hint, is_binary=True)


def build_class_encoder(spec: InputSpec, classes: Sequence[str]) -> LabelEncoder:
    """Return an encoder that maps each label to its index in `classes`. Classes 0 and 1 also match "no" and "yes"."""
    codes = {to_label_key(name): index for index, name in enumerate(classes)}
    return LabelEncoder(spec, codes | YES_NO_CODES if list(codes) == ["0", "1"] else codes, None, _CLASS_HINT)


def build_label_encoder(spec: InputSpec) -> LabelEncoder:
    """Return the encoder for the outcome column of a complete `spec`.

    With `spec.cause`, the codes are 0 for a censored row, 1 for that cause and 2 for a competing event.
    """
    if spec.task == "classes":
        return build_class_encoder(spec, spec.classes)
    if not spec.cause:
        return build_binary_encoder(spec)
    codes = dict.fromkeys(map(to_label_key, spec.censored), 0) | {to_label_key(spec.cause): 1}
    return LabelEncoder(spec, codes, 2 if spec.has_competing_events else None, _STATUS_HINT)
