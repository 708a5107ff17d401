"""Validation of per-sample columns, such as weights and clusters, and matching of column names to class labels.

The Python API, the data frame engines and the file readers all use these functions, so they match names consistently.
"""

import datetime
import hashlib
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import product, takewhile

import numpy as np

from calibrant._utils.arrays import Array, ArrayLike, Label, to_host
from calibrant._utils.seeds import hash_uint64
from calibrant._utils.text import format_list

POSITIVE_LABELS = ("1", "true", "yes", "y", "t", "positive", "pos", "correct")
NEGATIVE_LABELS = ("0", "-1", "false", "no", "n", "f", "negative", "neg", "incorrect")

_MAX_SAMPLE_WEIGHT = 1e100
_INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,20}")
_DECIMAL_PATTERN = re.compile(r"[-+]?\d{1,30}[.,]0*|\+\d{1,30}|[-+]?\d\.\d*[eE]\+\d\d?")  # "1.0", "+1", "1.0e+00"
_BOOLEAN_LABELS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_POLARITY_LABELS = {"positive": "1", "negative": "0"}  # Only for two classes, since a third ("neutral") could be 1.
_NAME_SEPARATORS = " _.:=()[]"


class RowError(ValueError):
    """Invalid input at a specific row. The message is "{reason} at row {row}. {hint}".

    Attributes:
        reason: What is invalid, without a final period.
        row: The zero-based index of the first invalid row.
        hint: How to correct the input.
        cli_hint: The hint in terms of command-line flags, if it differs.
    """

    def __init__(self, reason: str, row: int, hint: str, cli_hint: str | None = None) -> None:
        super().__init__(reason, int(row), hint, cli_hint)
        self.reason, self.row, self.hint, self.cli_hint = reason, int(row), hint, cli_hint

    def format_message(self, location: str, *, for_cli: bool = False) -> str:
        """Return the message with `location`, such as "line 7", in place of the row index."""
        return f"{self.reason} at {location}. {self.cli_hint if for_cli and self.cli_hint else self.hint}"

    def __str__(self) -> str:
        return self.format_message(f"row {self.row}")


def raise_if_any(is_invalid: Array | np.bool, reason: str, hint: str, cli_hint: str | None = None) -> None:
    """Raise RowError for the first row in which `is_invalid`, shape (n_samples,), is true."""
    if is_invalid.any():
        raise RowError(reason, int(is_invalid.argmax()), hint, cli_hint)


@contextmanager
def translate_row_errors(input_indices: Array | None) -> Iterator[None]:
    """Re-raise a RowError at row i of a selection as one at the caller's row `input_indices[i]`."""
    try:
        yield
    except RowError as error:
        if input_indices is None:
            raise
        raise RowError(error.reason, input_indices[error.row], error.hint, error.cli_hint) from None


def check_alignment(*columns: object) -> None:
    """Raise ValueError if pandas inputs have the same index in different orders, since rows are matched by position."""
    indexes = [column.index for column in columns if hasattr(column, "iloc") and hasattr(column, "index")]
    for index in indexes[1:]:
        if len(index) == len(indexes[0]) and not index.equals(indexes[0]) and index.isin(indexes[0]).all():
            raise ValueError(
                "The pandas inputs have the same index in different orders. "
                "Use .reindex() to match rows by index, or .to_numpy() to match them by position."
            )


def validate_column(values: ArrayLike, name: str, sample_shape: tuple[int, ...]) -> Array:
    """Return the parameter `name` as a flat array with one value per prediction.

    Args:
        values: One value per prediction, or one per entry of the first axis. In the latter case, the value of an image
            is repeated for each of its pixels.
        name: The parameter name for error messages.
        sample_shape: The shape of the predictions without the class axis.
    """
    column, n_rows = to_host(values, name), sample_shape[0]
    if column.shape in (sample_shape, (math.prod(sample_shape),)):
        return column.reshape(-1)
    if column.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"Lengths differ: {name} has shape {column.shape}, and there are {n_rows:,} rows.")
    return column.repeat(math.prod(sample_shape[1:]))


def validate_weights(column: Array) -> Array:
    """Return a float64 copy of `sample_weight`, after checking that it is finite and non-negative."""
    try:
        weights = column.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sample_weight must be numbers: {error}") from None
    if not (is_valid := (weights >= 0) & (weights < np.inf)).all():
        row = int(is_valid.argmin())
        raise RowError(f"sample_weight is {weights[row]}", row, "Weights must be finite and not negative.")
    if weights.max() > _MAX_SAMPLE_WEIGHT or 0 < weights.max() < 1 / _MAX_SAMPLE_WEIGHT:
        raise ValueError("sample_weight is too large or too small to square. Divide it by its largest value.")
    return weights


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT or `pandas.NA`."""
    is_nan = value != value  # For `pandas.NA`, the comparison returns NA instead of a boolean.
    return value is None or not isinstance(is_nan, bool | np.bool) or bool(is_nan)


def encode_by_first_occurrence[T: Label](values: Sequence[T]) -> tuple[list[T], Array]:
    """Return the distinct `values` in order of first occurrence, and the index of each value among them."""
    code_by_value: dict[T, int] = {}
    codes = np.fromiter((code_by_value.setdefault(value, len(code_by_value)) for value in values), np.intp, len(values))
    return list(code_by_value), codes


def factorize(values: Array, name: str) -> tuple[list[Label], Array]:
    """Return the distinct `values`, sorted if they have one type, and the index of each value among them.

    Raises:
        RowError: If a value is missing. `name` describes the values in the message.
    """
    if values.dtype.kind in "OUST":
        distinct, codes = encode_by_first_occurrence(values.tolist())
        distinct = [value.item() if isinstance(value, np.generic) else value for value in distinct]
        if len(set(map(type, distinct))) == 1 and not is_missing(distinct[0]):
            order = np.argsort(np.fromiter(distinct, object))
            distinct, codes = [distinct[index] for index in order], np.argsort(order)[codes]
    else:
        unique = np.unique(values)
        distinct, codes = unique.tolist(), np.searchsorted(unique, values)
    if missing_codes := [code for code, value in enumerate(distinct) if is_missing(value)]:
        raise_if_any(np.isin(codes, missing_codes), f"Missing {name}", "Drop or fill those rows.")
    return distinct, codes


def _format_cluster_id(cluster: Label) -> str:
    """Return canonical text for a cluster id, so that str and bytes agree, and so do all date and time types."""
    if isinstance(cluster, datetime.datetime):
        utc = cluster.astimezone(datetime.UTC).replace(tzinfo=None) if cluster.tzinfo else cluster
        return str(utc).removesuffix(" 00:00:00")
    return cluster.decode(errors="backslashreplace") if isinstance(cluster, bytes) else str(cluster)


def _encode_cluster_id(cluster: Label) -> int:
    """Return a uint64 value: the id itself if it is integral (as an int, a float or text), else a hash of its text."""
    if isinstance(cluster, int) or (isinstance(cluster, float) and cluster.is_integer()):
        return int(cluster) % 2**64
    text = _format_cluster_id(cluster)
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text) % 2**64
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def compute_cluster_keys(column: Array) -> Array:
    """Hash the cluster id of each sample to a uint64 key that is stable across batches, processes and releases."""
    if column.dtype.kind in "iub":
        return hash_uint64(column.astype(np.uint64))
    if column.dtype.kind == "M":
        column = column.astype("datetime64[us]")  # The resolution of `datetime.datetime`.
    distinct, codes = factorize(column, "cluster")
    return hash_uint64(np.array([_encode_cluster_id(cluster) for cluster in distinct], np.uint64))[codes]


def normalize_label(value: object) -> str:
    """Convert a label or group to NFC-normalized text with collapsed whitespace. Integral numbers lose decimals."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    if not _DECIMAL_PATTERN.fullmatch(text):
        return text
    if "e" in text.lower():  # `np.savetxt` writes integers in scientific notation.
        return str(int(float(text))) if float(text).is_integer() else text
    return str(int(re.split("[.,]", text)[0]))


def to_casefolded(value: object) -> str:
    """Return the case-insensitive form of `normalize_label(value)`."""
    return normalize_label(value).casefold()


def to_label_key(value: object) -> str:
    """Return a key that is equal for a label and a column name that refers to it, as "Sea lion" and "sea_lion"."""
    text = re.sub(r"^label_(?=\d+$)", "", to_casefolded(value))  # Hugging Face's default class names are "LABEL_0" etc.
    return _BOOLEAN_LABELS.get(text) or re.sub(r"(?<=\w)[\s_-]+(?=\w)", "_", text)


def get_column_names(table: object) -> list[Label] | None:
    """Return the column names of a pandas, Polars or Arrow table, or None for any other object."""
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return None if names is None else list(names)


def has_default_names(columns: Sequence[Label]) -> bool:
    """Return whether `columns` are the names that pandas or Polars generates for an unnamed array."""
    return all(name in (index, f"column_{index}") for index, name in enumerate(columns))


def _count_common_prefix(names: list[str]) -> int:
    """Return the length of the longest common prefix of `names`."""
    return len(list(takewhile(lambda characters: len(set(characters)) == 1, zip(*names, strict=False))))


def iter_class_name_candidates(columns: Sequence[Label]) -> Iterator[list[str]]:
    """Yield the lists of distinct class names that `columns` may encode, the most plausible first.

    Each candidate strips part of the common prefix, and optionally the common suffix, from every column name.
    """
    names = [" ".join(str(column).split()) for column in columns]
    lowercase = [name.lower() for name in names]
    prefix_length = _count_common_prefix(lowercase)
    suffix_length = _count_common_prefix([name[::-1] for name in lowercase])
    # Prefer a prefix that ends at a separator: "p_cat" and "p_cow" mean "cat" and "cow", not "at" and "ow".
    preferred_length = len(re.sub(r"[^ _\-.:=(\[]*$", "", lowercase[0][:prefix_length])) or prefix_length
    all_lengths = product((suffix_length, 0), range(prefix_length, -1, -1))
    for n_trailing, n_leading in dict.fromkeys([(0, preferred_length), *all_lengths]):
        candidate = [name[n_leading : len(name) - n_trailing].strip(_NAME_SEPARATORS) for name in names]
        if all(candidate) and len(set(map(to_label_key, candidate))) == len(candidate):
            yield candidate


def match_names(names: Sequence[Label], expected: Sequence[Label]) -> list[int] | None:
    """Return the index in `names` of each name in `expected`, or None if there is no one-to-one match.

    An exact match takes precedence. Otherwise the class names that both lists encode are compared.
    """
    if len(names) != len(expected):
        return None
    index_by_key = {str(name): index for index, name in enumerate(names)}
    if index_by_key.keys() == set(map(str, expected)):
        return [index_by_key[str(name)] for name in expected]
    expected_keys = [[*map(to_label_key, candidate)] for candidate in iter_class_name_candidates(expected)]
    for candidate in iter_class_name_candidates(names):
        index_by_key = {to_label_key(name): index for index, name in enumerate(candidate)}
        for keys in expected_keys:
            if index_by_key.keys() == set(keys):
                return [index_by_key[key] for key in keys]
    return None


def resolve_column_order(columns: Sequence[Label], *candidates: Sequence[Label] | None) -> list[int] | None:
    """Return the permutation of `columns` that matches the first matching candidate, or None to match by position.

    Raises:
        ValueError: If no candidate matches, and matching by position would pair a name with a different one although
            the candidate contains it.
    """
    name_lists = [names for names in candidates if names is not None and len(names) == len(columns)]
    for expected in name_lists:
        if (order := match_names(columns, expected)) is not None:
            return order
    for expected in name_lists:
        index_by_name = {str(name): index for index, name in enumerate(expected)}
        has_conflict = any(index_by_name.get(str(name), index) != index for index, name in enumerate(columns))
        if has_conflict and not has_default_names(expected):
            mismatch = f"The columns {format_list(columns, 10)} differ from {format_list(expected, 10)}"
            raise ValueError(f"{mismatch}. Give them the same names.")
    return None


def parse_class_names(columns: Sequence[Label], labels: Collection[Label]) -> list[str] | None:
    """Return the class name that each column name encodes, or None unless every one of `labels` has a column.

    Labels in [0, n_classes) may be column indices, so they match only if the class names are exactly those integers.
    """
    label_keys, index_keys = set(map(to_label_key, labels)), set(map(str, range(len(columns))))
    may_be_indices = label_keys <= index_keys
    for names in iter_class_name_candidates(columns):
        if may_be_indices and set(map(to_label_key, names)) == _POLARITY_LABELS.keys():
            names = [_POLARITY_LABELS[to_label_key(name)] for name in names]
        name_keys = set(map(to_label_key, names))
        if label_keys and label_keys <= name_keys and (name_keys == index_keys or not may_be_indices):
            return names
    return None


def has_unsorted_numbers(columns: Sequence[Label]) -> bool:
    """Return whether the column names are numbered out of order, as "p1", "p10", "p2" are."""
    numbers = next((names for names in iter_class_name_candidates(columns) if all(map(str.isdecimal, names))), [])
    return numbers != sorted(numbers, key=int)
