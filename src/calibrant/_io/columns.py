"""Conversion of a batch's columns to matrices of predictions or outcomes, and to features."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from calibrant._data.columns import RowError, normalize_label, to_casefolded, translate_row_errors
from calibrant._data.features import Feature, FeatureKind, validate_feature
from calibrant._io.dates import parse_dates
from calibrant._io.values import (
    convert_percentages,
    flatten_lists,
    infer_decimal,
    is_list_column,
    parse_numbers,
    raise_if_any,
    strip_text,
)
from calibrant._maps.features import FeatureBinning
from calibrant._maps.input_spec import UNIT_RANGES, InputSpec, as_probabilities
from calibrant._utils.arrays import Array

_ZERO_PROBABILITY_BY_UNIT = {"odds": np.inf, "log-probs": -np.inf}

_DATE_PATTERN = (
    r"^\d{4}[-/]\d\d?[-/]\d\d?|^\d\d?[./-]\d\d?[./-]\d{2,4}\b|^\d{8}[T ]\d\d|\b[A-Z][a-z]{2}\b.* \d{4}\b.*\d:\d\d"
)
_NUMBER_PATTERN = r"(?i)^[-+\u2212]?(inf|[\d.,]*\d[\d., \u00a0]*(e[-+]?\d+)?)\s*%?$"
_CURRENCY_PATTERN = r"\s*[$€£¥₹]\s*"
# A text feature is a date or a number if this fraction of its values match. The remaining values are then errors.
_MIN_MATCHING_FRACTION = 0.9


def _parse_scalar_column(column: pl.Series, spec: InputSpec, is_outcome: bool) -> Array:
    """Return floats of shape (n_rows,). Predictions are checked against the range of `spec.unit`."""
    numbers, has_percent_signs = parse_numbers(column, spec, is_score=not (is_outcome and spec.outcome == "counts"))
    if spec.unit and not (is_outcome or has_percent_signs):
        is_outside = ~numbers.is_between(*UNIT_RANGES[spec.unit])
        raise_if_any(is_outside, column, f"which --{spec.unit} does not allow", "Correct it, or leave out that flag.")
        numbers = convert_percentages(numbers) if spec.unit == "percent" else numbers
    return numbers.to_numpy()


def _parse_list_column(column: pl.Series, spec: InputSpec, is_outcome: bool) -> Array:
    """Return shape (n_rows, n_classes). A short list is padded with zero probability; a null or empty one is NaN."""
    items, lengths = flatten_lists(column)
    width = len(spec.classes) or lengths.max(initial=1)
    if (lengths > width).any():
        reason = f"A list in {column.name!r} has more than {width} values"
        raise RowError(reason, int(lengths.argmax()), "Put a row with the most classes first.")
    with translate_row_errors(np.arange(len(lengths), dtype=np.int32).repeat(lengths)):
        values = _parse_scalar_column(items, spec, is_outcome) if len(items) else np.empty(0)
    if (lengths == width).all():
        return values.reshape(-1, width)
    score_padding = -np.inf if spec.logits else _ZERO_PROBABILITY_BY_UNIT.get(spec.unit or "", 0)
    matrix = np.full((len(lengths), width), 0 if is_outcome else score_padding, dtype=float)
    matrix[np.arange(width) < lengths[:, None]] = values
    matrix[lengths == 0] = np.nan
    return matrix


def parse_matrix(columns: Sequence[pl.Series], spec: InputSpec, *, is_outcome: bool) -> Array:
    """Parse scalar columns, or one list column, to shape (n_rows, width), with NaN for a missing value.

    Args:
        is_outcome: Whether the values are outcomes (indicators, soft labels or counts), to which no unit applies.
    """
    if len(columns) == 1 and is_list_column(columns[0]):
        return _parse_list_column(columns[0], spec, is_outcome)
    arrays = [_parse_scalar_column(column, spec, is_outcome)[:, None] for column in columns]
    return arrays[0] if len(arrays) == 1 else np.hstack(arrays)  # A single column is not copied.


def parse_scores(batch: pl.DataFrame, spec: InputSpec) -> Array:
    """Return the columns `spec.prob` as probabilities, or as logits if `spec.logits`, shape (n_rows, n_scores).

    Odds of mutually exclusive classes are normalized, which removes the bookmaker's margin.
    """
    scores = parse_matrix([batch[name] for name in spec.prob], spec, is_outcome=False)
    if spec.unit in (None, "percent"):  # Percentages are converted during parsing.
        return scores
    return np.column_stack(as_probabilities(list(scores.T), spec.unit, spec.task == "classes"))


def _infer_feature_type(column: pl.Series, spec: InputSpec) -> FeatureKind:
    """Infer the type of a feature that is stored as text, as every column of a delimited file is."""
    distinct, counts = column.alias("value").value_counts().get_columns()
    text = strip_text(distinct.str.replace(_CURRENCY_PATTERN, ""), spec)
    counts = counts.filter(text.is_not_null())
    text = text.drop_nulls()
    if text.str.to_lowercase().is_in(["true", "false"]).all():
        return "flag" if len(text) else "text"
    min_count = _MIN_MATCHING_FRACTION * int(counts.sum())
    if counts.filter(text.str.contains(_DATE_PATTERN)).sum() >= min_count:
        return "date"
    is_numeric = counts.filter(text.str.contains(_NUMBER_PATTERN)).sum() >= min_count
    has_leading_zeros = text.str.contains(r"^0\d+$").any()  # Indicates identifiers, such as postal codes.
    return "number" if is_numeric and not has_leading_zeros else "text"


def _merge_levels(feature: Feature, fitted_levels: Collection[str], missing_markers: Sequence[str]) -> Feature:
    """Merge the levels that differ only in case or padding, preferring the form in `fitted_levels`.

    Only `missing_markers` become missing: "NA" and "None" can be valid levels, such as a country code or an answer.
    """
    level_by_key = {to_casefolded(level): level for level in fitted_levels}
    level_by_key |= dict.fromkeys(map(to_casefolded, missing_markers), "")
    for level in sorted(feature.levels):
        level_by_key.setdefault(to_casefolded(level), normalize_label(level))
    levels = [
        level if level in fitted_levels and level not in missing_markers else level_by_key[to_casefolded(level)]
        for level in feature.levels
    ]
    merged = validate_feature(feature.name, pl.Series(levels, dtype=pl.String))
    aliases = {original: level for original, level in zip(feature.levels, levels, strict=True) if original != level}
    return replace(merged, values=merged.values[feature.values], aliases=aliases)


def parse_feature(
    column: pl.Series, spec: InputSpec, binning: FeatureBinning | None = None
) -> tuple[Feature, InputSpec]:
    """Parse a feature column.

    Args:
        binning: The feature as a calibrator was fitted on it, which fixes its name, type and levels. If None, the
            type is inferred from `column`.

    Returns:
        The feature, and `spec` with the number and date formats that were inferred from it.
    """
    if column.dtype.is_nested():
        raise ValueError(f"The feature {column.name!r} holds lists, where one value for each row is needed.")
    is_text = column.dtype == pl.String
    name = binning.name if binning else column.name
    feature_type = binning.kind if binning else None
    if is_text and not binning:
        feature_type = _infer_feature_type(column, spec)
    if feature_type == "date" or column.dtype.is_temporal():
        column, spec = parse_dates(column, spec)
    elif is_text and feature_type == "text":
        # In reverse order, the first of several fitted levels with equal keys takes precedence.
        fitted_levels = dict.fromkeys(reversed(binning.level_codes if binning else {}))
        return _merge_levels(validate_feature(name, column), fitted_levels, spec.missing), spec
    elif is_text and feature_type == "flag":
        flags = strip_text(column, spec).str.to_lowercase().replace({"true": "1", "false": "0"})
        return validate_feature(name, flags).as_kind("flag"), spec
    elif is_text or column.dtype.is_numeric():
        column = column.str.replace(_CURRENCY_PATTERN, "") if is_text else column
        spec = infer_decimal(spec, [column])
        column, _ = parse_numbers(column, spec)
    return validate_feature(name, column), spec
