"""Conversion of the `features` argument to typed columns, and the check for features that leak the label."""

import datetime
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, Literal, Protocol

import numpy as np

from calibrant._data.columns import encode_by_first_occurrence, get_column_names, is_missing
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Index, Label, to_host
from calibrant._utils.text import format_list

FeatureKind = Literal["number", "flag", "date", "text"]
type FeaturesLike = ArrayLike | Mapping[str, ArrayLike | Feature]

EPOCH, DAY = np.datetime64(0, "us"), np.timedelta64(1, "D")
_MAX_LEAKAGE_PVALUE = 1e-9  # A feature is rejected only if a random permutation of it is less likely to match.
_N_LEAKAGE_SCREEN_SAMPLES = 2000
# In order of precedence, because a bool is also a Number.
_TYPES_BY_KIND: dict[FeatureKind, Any] = {
    "flag": bool | np.bool,
    "number": Number,
    "date": datetime.date | np.datetime64,
}


@dataclass(frozen=True, eq=False)
class Feature:
    """One feature column.

    Attributes:
        name: The column name, or "x0", "x1" and so on for an unnamed array.
        kind: The type of the values.
        values: Shape (n_samples,). For text, indices into `levels`. Otherwise floats, where a flag is 0 or 1, a date is
            days since 1970, and NaN or an infinity is a missing value.
        levels: The distinct text values, where "" is a missing value.
        aliases: Maps alternative spellings in an input file to their level.
    """

    name: str
    kind: FeatureKind
    values: Array
    levels: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)

    def take(self, index: Index) -> Feature:
        """Return the feature for the samples at `index`."""
        return replace(self, values=self.values[index])

    def as_kind(self, kind: FeatureKind) -> Feature:
        """Convert to the `kind` at fit time. A batch's inferred kind can differ, as when all its values are missing."""
        if self.kind == kind or {self.kind, kind} == {"number", "flag"}:
            return self
        if self.kind == "text":
            parsed_levels = np.array([self._parse_level(level, kind) for level in self.levels])
            return Feature(self.name, kind, parsed_levels[self.values])
        if kind == "text" and self.kind != "date":
            unique, codes = np.unique(self.values, return_inverse=True)
            distinct = unique.tolist()
            if self.kind == "flag":
                distinct = [value if is_missing(value) else bool(value) for value in distinct]
            return _build_text_feature(self.name, distinct, codes)
        if not np.isnan(self.values).all():
            raise ValueError(f"The feature {self.name!r} is a {self.kind} here, but was a {kind} when it was fitted.")
        return Feature(self.name, kind, np.zeros(len(self.values), int), [""]) if kind == "text" else self

    def _parse_level(self, level: str, kind: FeatureKind) -> float:
        if not level:
            return math.nan
        try:
            return _to_epoch_days(datetime.datetime.fromisoformat(level)) if kind == "date" else float(level)
        except ValueError:
            message = f"The feature {self.name!r} holds {level!r}, but was a {kind} when it was fitted."
            raise ValueError(message) from None


def _to_epoch_days(timestamp: Any) -> float:
    if isinstance(timestamp, datetime.datetime) and timestamp.tzinfo:
        timestamp = timestamp.astimezone(datetime.UTC).replace(tzinfo=None)
    return float((np.datetime64(timestamp, "us") - EPOCH) / DAY)


def _format_level(value: object) -> str:
    """Convert a category to text, so that 7, 7.0 and "7" are the same level."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bool | np.bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _build_text_feature(name: str, distinct: Sequence[object], codes: Array) -> Feature:
    """Build the text feature whose values are `distinct[codes]`."""
    levels, level_codes = encode_by_first_occurrence([_format_level(value) for value in distinct])
    return Feature(name, "text", level_codes.astype(np.int32)[codes], levels)


def _build_object_feature(name: str, distinct: Sequence[Any], codes: Array) -> Feature:
    """Build the feature whose values are `distinct[codes]`. It is text unless all values are of one other kind."""
    value_types = {type(value) for value in distinct if not is_missing(value)}
    for kind, base_type in _TYPES_BY_KIND.items():
        if value_types and all(issubclass(value_type, base_type) for value_type in value_types):
            convert = _to_epoch_days if kind == "date" else float
            values = np.array([math.nan if is_missing(value) else convert(value) for value in distinct])
            return Feature(name, kind, values[codes])
    return _build_text_feature(name, distinct, codes)


def _build_array_feature(name: str, values: Array) -> Feature:
    if values.ndim != 1 or values.dtype.kind in "cV":
        raise TypeError  # `validate_feature` supplies the message.
    if values.dtype.kind == "m":
        raise ValueError(f"The feature {name!r} holds durations. Give them as numbers, in a unit of your choice.")
    if values.dtype.kind == "M":
        return Feature(name, "date", (values - EPOCH) / DAY)
    if values.dtype.kind in "biuf":
        return Feature(name, "flag" if values.dtype.kind == "b" else "number", values.astype(float, copy=False))
    items = (values.astype(str) if values.dtype.kind == "S" else values).tolist()
    return _build_object_feature(name, *encode_by_first_occurrence(items))


def validate_feature(name: str, column: Any) -> Feature:
    """Convert one column to a `Feature`. pandas and Polars columns are factorized natively, which is much faster."""
    if isinstance(column, Feature):
        return column
    dtype = getattr(column, "dtype", None)
    try:
        if hasattr(column, "factorize") and dtype is not None:  # pandas
            if dtype.kind == "M":
                return _build_array_feature(name, column.to_numpy("datetime64[us]"))
            if dtype.kind in "biuf":
                return Feature(name, "flag" if dtype.kind == "b" else "number", column.to_numpy(float, na_value=np.nan))
            if dtype.kind != "m":
                codes, distinct = column.factorize(use_na_sentinel=False)
                build_feature = _build_text_feature if dtype.name == "category" else _build_object_feature
                return build_feature(name, distinct.tolist(), codes)
        if hasattr(column, "replace_strict") and str(dtype).startswith(("String", "Categorical", "Enum")):  # Polars
            column = column.cast(str)
            distinct = column.drop_nulls().unique(maintain_order=True)
            codes = column.replace_strict(distinct, np.arange(len(distinct)), default=len(distinct), return_dtype=int)
            return _build_text_feature(name, [*distinct.to_list(), None], codes.to_numpy())
        if isinstance(column, list | tuple):
            column = np.fromiter(column, object, len(column))
        return _build_array_feature(name, to_host(column, name))
    except TypeError:
        raise ValueError(f"The feature {name!r} must be a list with one number, date or text for each row.") from None


def _get_feature_columns(table: Any) -> tuple[dict[str, Any], bool]:
    """Return the columns of `table` by name, and whether the names are the caller's instead of "x0", "x1" and so on."""
    names: list[Label] | None = list(table) if isinstance(table, Mapping) else get_column_names(table)
    if names is not None:
        if len(set(map(str, names))) < len(names):
            raise ValueError("Two of the features have the same name. Rename one.")
        return {str(name): table[name] for name in names}, True
    if isinstance(table, str) or hasattr(table, "toarray"):
        type_name = type(table).__name__
        raise ValueError(f"features must be a data frame, a dense array or a dict of columns; got {type_name}.")
    if hasattr(table, "name") and hasattr(table, "dtype"):  # A series.
        return {str(table.name or "x0"): table}, bool(table.name)
    array = np.array(table, object) if isinstance(table, list | tuple) else to_host(table, "features")
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}, True
    if array.ndim not in (1, 2):
        raise ValueError(f"features must be 1-D, or 2-D with a column for each feature; got shape {array.shape}.")
    return {f"x{index}": column for index, column in enumerate(array.T if array.ndim == 2 else [array])}, False


def _broadcast_feature(feature: Feature, sample_shape: tuple[int, ...]) -> Feature:
    """Check the length of `feature`, and repeat a per-image value for each pixel."""
    length, n_samples = len(feature.values), math.prod(sample_shape)
    if length not in (n_samples, sample_shape[0]):
        mismatch = f"the feature {feature.name!r} has {length:,} rows, and there are {n_samples:,}"
        raise ValueError(f"Lengths differ: {mismatch}.")
    return feature if length == n_samples else replace(feature, values=feature.values.repeat(n_samples // length))


def validate_features(table: FeaturesLike, sample_shape: tuple[int, ...]) -> tuple[Feature, ...]:
    """Convert `table` to features. `sample_shape` is the shape of the predictions without the class axis."""
    columns, _ = _get_feature_columns(table)
    if not columns:
        raise ValueError("features has no columns.")
    limits.check_limit(len(columns), limits.MAX_FEATURES, "features")
    return tuple(_broadcast_feature(validate_feature(name, column), sample_shape) for name, column in columns.items())


class FittedFeature(Protocol):
    """The schema of a feature at fit time."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> FeatureKind: ...
    @property
    def levels(self) -> Sequence[str]: ...


def _coerce_feature(column: object, fitted: FittedFeature) -> Feature:
    """Convert `column` to the kind of `fitted`. Numbers are rejected if none of the fitted levels is numeric."""
    original = validate_feature(fitted.name, column)
    feature, levels = original.as_kind(fitted.kind), [level for level in fitted.levels if level]
    if original.kind == "number" and any(feature.levels) and levels and not any(text[-1].isdigit() for text in levels):
        raise ValueError(f"The feature {fitted.name!r} holds numbers here, but was fitted on {format_list(levels, 5)}.")
    return feature


def align_features(
    table: FeaturesLike,
    fitted: Sequence[FittedFeature],
    sample_shape: tuple[int, ...] | None = None,
    indices: Sequence[int] = (),
) -> list[Feature]:
    """Extract the `fitted` features from a new table: by name or, if either side is unnamed, by position.

    Args:
        table: The features at prediction time.
        fitted: The schema of all features at fit time.
        sample_shape: The shape of the predictions without the class axis; None to skip the length check.
        indices: The positions in `fitted` of the required features; by default all.
    """
    columns, has_names = _get_feature_columns(table)
    names = [schema.name for schema in fitted]
    is_fitted_unnamed = names == [f"x{index}" for index in range(len(names))]
    if not has_names or (is_fitted_unnamed and not set(names) <= columns.keys()):
        if len(columns) != len(names):
            raise ValueError(f"There are {len(columns)} features here, but {len(names)} were fitted.")
        columns = dict(zip(names, columns.values(), strict=True))
    required = [fitted[index] for index in indices] or fitted
    if missing := [schema.name for schema in required if schema.name not in columns]:
        raise ValueError(f"The features lack {format_list(missing, 8)}. They have {format_list(list(columns), 8)}.")
    features = (_coerce_feature(columns[schema.name], schema) for schema in required)
    return [feature if sample_shape is None else _broadcast_feature(feature, sample_shape) for feature in features]


def _is_label_copy(values: Array, labels: Array) -> bool:
    """Return whether `values` is a one-to-one recoding of `labels` or the indicator of one class, beyond chance."""
    # A strided subsample is enough to exclude a feature that has more distinct values than there are classes.
    if not len(values) or len(np.unique(values[:: 1 + len(values) // _N_LEAKAGE_SCREEN_SAMPLES])) > labels.max() + 1:
        return False
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    pairs = np.unique(labels.astype(np.int64) * len(distinct) + codes)  # The distinct (label, value) pairs.
    is_function_of_label = len(pairs) == len(np.unique(labels))
    if not is_function_of_label or len(pairs) > len(distinct) > 2:  # The latter is neither one-to-one nor binary.
        return False
    identifies_class = np.bincount(pairs % len(distinct)).min() == 1
    log_n_permutations = math.lgamma(len(values) + 1) - sum(math.lgamma(count + 1) for count in counts)
    return bool(identifies_class and log_n_permutations > -math.log(_MAX_LEAKAGE_PVALUE))


def check_label_leakage(features: Sequence[Feature], labels: Array) -> None:
    """Raise ValueError if the non-missing values of a feature, or its pattern of missing values, copy `labels`."""
    for feature in features:
        if feature.kind == "text":
            is_null = np.array([not level for level in feature.levels])[feature.values]
        else:
            is_null = np.isnan(feature.values)
        present = ~is_null if is_null.any() else slice(None)
        is_copy = _is_label_copy(feature.values[present], labels[present])
        if is_copy or (is_null.any() and _is_label_copy(is_null, labels)):
            raise ValueError(
                f"The feature {feature.name!r} is the outcome, or a copy of it. "
                "Give only what was known when the predictions were made."
            )
