"""Parsing of numbers and lists.

Given an `InputSpec`, the value of a cell does not depend on the other rows. If the spec does not determine a value,
the parser raises `AmbiguousInputError` instead of guessing.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import polars as pl

from calibrant._data.columns import RowError, to_casefolded
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._maps.input_spec import DecimalMark, InputSpec
from calibrant._utils.arrays import Array
from calibrant._utils.spark_vectors import convert_spark_vectors, is_spark_vector

_MISSING_MARKERS = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "--", "?", "."))
# Includes the apostrophe, with which a spreadsheet marks a number that is stored as text.
_PADDING_CHARACTERS = " \t\r\n\u00a0\u202f\u200b'\""
_THOUSANDS_SEPARATOR_PATTERN = r"[ ',\u00a0\u202f]"


def raise_if_any(is_invalid: pl.Series, column: pl.Series, reason: str, hint: str) -> None:
    """Raise `RowError` for the first value of `column` at which `is_invalid` is true, if there is one."""
    if is_invalid.any():
        row = is_invalid.arg_true()[0]
        raise RowError(f"{column.name!r} holds {column[row]!r}, {reason},", row, hint)


def get_missing_markers(spec: InputSpec) -> frozenset[str]:
    """Return the casefolded strings that denote a missing value. In censored data, "none" is a valid status."""
    defaults = _MISSING_MARKERS - {"none"} if spec.duration else _MISSING_MARKERS
    return defaults.union(map(to_casefolded, spec.missing))


def strip_text(column: pl.Series, spec: InputSpec) -> pl.Series:
    """Return `column` as strings without padding, with null for each missing value."""
    text = column.cast(pl.String).str.strip_chars(_PADDING_CHARACTERS)
    return text.set(text.str.to_lowercase().is_in(get_missing_markers(spec)).fill_null(False), None)


def is_list_column(column: pl.Series) -> bool:
    """Return whether `column` holds lists, arrays, Spark ML vectors or strings such as "[0.2, 0.8]"."""
    if column.dtype == pl.String:
        first_value = next(iter(column.head(1000).drop_nulls()), "")
        return bool(re.fullmatch(r"\s*\[[^][{]*\]\s*", first_value))
    return column.dtype in (pl.List, pl.Array) or is_spark_vector(column)


def convert_to_lists(column: pl.Series) -> pl.Series:
    """Convert a column that satisfies `is_list_column` to the `List` dtype. Strings give lists of strings."""
    if is_spark_vector(column):
        return convert_spark_vectors(column)
    if column.dtype == pl.String:
        return column.str.extract_all(r"[^\s,;\[\]]+")
    return column.arr.to_list() if column.dtype == pl.Array else column


def flatten_lists(column: pl.Series) -> tuple[pl.Series, Array]:
    """Return the concatenated items of a list column, and the length of each list (0 for a null)."""
    lists = convert_to_lists(column)
    lengths = lists.list.len().fill_null(0).to_numpy().astype(int)
    return lists.filter(lengths > 0).explode().head(int(lengths.sum())), lengths


def find_score_decimal(columns: Iterable[pl.Series]) -> DecimalMark | None:
    """Return the decimal mark of the prediction `columns`, or None if none of them is text with a mark."""
    text_columns = [column for column in columns if column.dtype == pl.String and not is_list_column(column)]
    for mark in (",", "."):
        if any(column.str.contains(mark, literal=True).any() for column in text_columns):
            return mark
    return None


def update_score_decimal(spec: InputSpec, columns: Iterable[pl.Series]) -> InputSpec:
    """Return `spec` with the decimal mark of the prediction `columns` as its `score_decimal`.

    A mark that differs from the stored one indicates another locale, so the stored `decimal` is then cleared.
    """
    mark = find_score_decimal(columns) or spec.score_decimal
    return replace(spec, score_decimal=mark, decimal=spec.decimal if spec.score_decimal in (None, mark) else None)


def infer_decimal(spec: InputSpec, columns: Iterable[pl.Series]) -> InputSpec:
    """Return `spec` with `decimal` set from the numeric `columns`, if it is unset and a value has a point or a comma.

    Raises:
        AmbiguousInputError: Neither the columns nor `spec.score_decimal` determine the meaning of "1,250".
    """
    text_columns = [] if spec.decimal else [column for column in columns if column.dtype == pl.String]
    marked = [strip_text(text.filter(text.str.contains("[.,]")), spec).drop_nulls() for text in text_columns]
    if not any(map(len, marked)):
        return spec
    values = pl.concat(marked).str.replace_all(r"[^\d.,eE]", "")
    # A single mark before exactly three digits could be a thousands separator.
    unambiguous = values.filter(~values.str.contains(r"^[1-9]\d{0,2}[.,]\d{3}$"))
    if len(unambiguous):
        has_decimal_comma = unambiguous.str.contains(r"^[^,]*,\d+([eE]\d+)?$|\.\d{3}\.").any()
        return replace(spec, decimal="," if has_decimal_comma else ".")
    if spec.score_decimal == ",":
        return replace(spec, decimal=",")
    for column in marked:
        if len(examples := column.filter(column.str.contains(","))):
            decimal = Interpretation("the comma is a decimal mark", {"decimal": ","})
            thousands = Interpretation("the comma separates thousands", {"decimal": "."})
            message = f"{column.name!r} holds {examples[0]!r}, which has two interpretations."
            raise AmbiguousInputError(message, [decimal, thousands])
    return replace(spec, decimal=".")


def convert_percentages(numbers: pl.Series) -> pl.Series:
    """Divide by 100. Rounding makes 70% the same float as 0.7, so that both fall in the same bin."""
    return (numbers.cast(pl.Float64) / 100).round_sig_figs(15)


def convert_text_to_numbers(column: pl.Series, spec: InputSpec, is_score: bool) -> tuple[pl.Series, pl.Series]:
    """Convert formatted numbers to floats without raising. See `parse_numbers` for `is_score`.

    Returns:
        The floats, with null for a missing or invalid value; and whether each value ends in "%", with null for a
        missing value. Percentages are not divided by 100.
    """
    text = strip_text(column, spec)
    is_percentage = text.str.ends_with("%")
    text = text.str.strip_suffix("%").str.strip_chars(_PADDING_CHARACTERS).str.replace("\u2212", "-", literal=True)
    if is_score:
        text = text.str.replace(",", ".", literal=True)
    else:
        text = text.str.replace_many([",", "."], [".", ","]) if spec.decimal == "," else text
        is_grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({_THOUSANDS_SEPARATOR_PATTERN}\d{{3}})+(\.\d*)?$")
        text = text.str.replace_all(_THOUSANDS_SEPARATOR_PATTERN, "").zip_with(is_grouped.fill_null(False), text)
    return text.cast(pl.Float64, strict=False), is_percentage


def _parse_formatted_numbers(column: pl.Series, spec: InputSpec, is_score: bool) -> tuple[pl.Series, bool]:
    """Implement `parse_numbers` for strings that a cast cannot convert."""
    numbers, is_percentage = convert_text_to_numbers(column, spec, is_score)
    reason = "which is not a number"
    if spec.decimal and not is_score:
        reason += f" with the decimal mark {spec.decimal!r}"
    hint = "Correct it or, if it stands for a missing value, name it with --missing."
    raise_if_any(numbers.is_null() & is_percentage.is_not_null(), column, reason, hint)
    if not is_percentage.any():
        return numbers, False
    lacks_sign = ~is_percentage & (numbers != 0)
    raise_if_any(lacks_sign, column, "without a % sign among percentages", "Write them all one way.")
    return convert_percentages(numbers), True


def parse_numbers(column: pl.Series, spec: InputSpec, *, is_score: bool = False) -> tuple[pl.Series, bool]:
    """Parse a column of any scalar dtype as floats.

    Args:
        is_score: Whether the values are too small for thousands separators, so that "." and "," are both decimal marks.

    Returns:
        The floats, with null for each missing value; and whether they had "%" signs and were thus divided by 100.

    Raises:
        RowError: A value is neither a number nor missing.
    """
    has_percent_signs = False
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        numbers = column if column.dtype.is_float() else column.cast(pl.Float64)
    else:
        text = column.cast(pl.String)
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() > text.null_count() or (spec.decimal == "," and not is_score):
            numbers, has_percent_signs = _parse_formatted_numbers(text, spec, is_score)
    numbers = numbers.fill_nan(None)
    for marker in pl.Series(spec.missing_numbers, dtype=numbers.dtype):
        numbers = numbers.set((numbers == marker).fill_null(False), None)
    return numbers, has_percent_signs


def factorize_column(column: pl.Series) -> tuple[list[object], Array]:
    """Return the distinct values, with None for a missing one, and each row's index among them, shape (n_rows,)."""
    column = column.fill_nan(None) if column.dtype.is_float() else column
    column = column.cast(pl.UInt8) if column.dtype == pl.Boolean else column
    if column.dtype.is_nested():
        raise ValueError(f"{column.name!r} holds lists, where one value for each row is needed.")
    if column.dtype.is_integer() and not column.has_nulls():
        low, high = cast(int, column.min()), cast(int, column.max())
        if low >= 0 and high <= 1:  # Fast path for 0/1 labels, which need no hashing.
            return list(range(low, high + 1)), column.to_numpy() - low
    values = column.drop_nulls().unique(maintain_order=True)
    if values.is_empty():
        return [None], pl.zeros(len(column), pl.UInt32, eager=True).to_numpy()
    codes = pl.int_range(len(values), eager=True)
    indices = column.replace_strict(values, codes, default=len(values), return_dtype=pl.UInt32)
    if values.dtype == pl.String:  # The CSV parser keeps the quotes of a value that is preceded by a space.
        values = values.str.replace(r'^ +"(.*)"$', "$1")
    return values.to_list() + ([None] if column.has_nulls() else []), indices.to_numpy()
