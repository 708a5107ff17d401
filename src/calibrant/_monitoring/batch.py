"""Validation of a monitor's input: predictions with their times, groups and ids, and the outcomes that have arrived."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, columns, validation
from calibrant._data.censored import check_uncensored
from calibrant._data.columns import RowError
from calibrant._data.outcomes import HardLabels, LabeledSamples, Outcomes, PredictionInput, get_outcome_columns
from calibrant._data.scores import check_scores, convert_scores, count_classes, flatten_scores, resolve_class_axis
from calibrant._data.times import NO_TIMES, TimesLike, TimeType, validate_sample_times
from calibrant._statistics.sampling import SamplingDesign
from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import Array, ArrayLike, Index, Label, to_host
from calibrant._utils.seeds import hash_uint64
from calibrant._utils.text import format_list

_MAX_ID_BYTES = 256


@dataclass(frozen=True, eq=False)
class PredictionArrays:
    """Arrays whose first axis has one entry per prediction.

    Attributes:
        scores: Probabilities or logits that have passed `check_scores`.
        times: Numbers, or days since 1970.
        weights: Sample weights.
        clusters: Hashes of the cluster ids.
        groups: Indices into a list of group names.
        raw_scores: The input of the deployed calibrator, if `scores` are its output.
    """

    scores: Array
    times: Array | None = None
    weights: Array | None = None
    clusters: Array | None = None
    groups: Array | None = None
    raw_scores: Array | None = None

    def take(self, index: Index) -> PredictionArrays:
        arrays: dict[str, Any] = {name: array[index] for name, array in vars(self).items() if array is not None}
        return PredictionArrays(**arrays)

    def select(self, mask: Array) -> PredictionArrays:
        """Return the predictions in a Boolean `mask`, without copying if it selects all."""
        return self if mask.all() else self.take(mask)


@dataclass(frozen=True, eq=False)
class ArrivedOutcomes:
    """The outcomes that are known for a batch of predictions.

    Attributes:
        observed: The labeled samples. A prediction has several if its outcome is a count or a soft label, and none if
            its outcome is missing or ignored.
        has_outcome: Whether each prediction's outcome has arrived, even if it is ignored, shape (n_predictions,).
    """

    observed: LabeledSamples
    has_outcome: Array

    @property
    def prediction_indices(self) -> Array:
        """The prediction that each labeled sample belongs to, shape (n_samples,)."""
        indices = self.observed.input_indices
        return np.arange(len(self.observed.labels)) if indices is None else indices

    def select(self, mask: Array) -> ArrivedOutcomes:
        """Return the outcomes of the predictions in a Boolean `mask`, with indices into those predictions."""
        if mask.all():
            return self
        observed = self.observed
        indices = np.flatnonzero(mask[self.prediction_indices])
        selected = LabeledSamples(
            observed.labels[indices],
            input_indices=(np.cumsum(mask) - 1)[self.prediction_indices[indices]],
            freq_weights=None if observed.freq_weights is None else observed.freq_weights[indices],
            classes=observed.classes,
            label_mask=None if observed.label_mask is None else observed.label_mask[indices],
        )
        return ArrivedOutcomes(selected, self.has_outcome[mask])


class SourceFile(NamedTuple):
    """A file that a batch was read from: its name, its `hash_file_identity`, and the indices of its predictions."""

    name: str
    identity_hash: int
    indices: Array


@dataclass(frozen=True, eq=False)
class MonitorBatch:
    """The validated input of one update.

    Attributes:
        group_names: The name of each code in `predictions.groups`.
        columns: The names of a data frame's score columns, which labels may later show to be class names.
        id_hashes: The result of `hash_ids`, shape (n_predictions,).
        has_raw_logits: Whether `predictions.raw_scores` are logits.
        files: Set by the command line, which deduplicates whole files if there are no ids.
    """

    predictions: PredictionArrays
    outcomes: ArrivedOutcomes
    time_type: TimeType
    is_multi_label: bool = False
    group_names: Sequence[str] = ()
    columns: Sequence[Label] | None = None
    id_hashes: Array | None = None
    has_raw_logits: bool = False
    files: Sequence[SourceFile] = ()

    @property
    def n_predictions(self) -> int:
        return len(self.outcomes.has_outcome)


@saved_as(
    "feed",
    *("classes", "has_class_names", "columns", "is_multi_label", "has_raw_scores", "has_raw_logits"),
    clock="time_type",
    grouped="has_groups",
    clustered="has_clusters",
)
@dataclass(frozen=True)
class StreamSchema:
    """The properties that all batches of a monitor must share.

    Until the first labels arrive, `has_class_names` is false and `classes` holds column indices.
    """

    classes: tuple[Label, ...]
    time_type: TimeType
    has_groups: bool
    has_clusters: bool
    has_class_names: bool = True
    columns: tuple[Label, ...] | None = None
    is_multi_label: bool = False
    has_raw_scores: bool = False
    has_raw_logits: bool = False

    @classmethod
    def from_batch(cls, batch: MonitorBatch) -> StreamSchema:
        predictions = batch.predictions
        return cls(
            classes=tuple(range(count_classes(predictions.scores))),
            time_type=batch.time_type,
            has_groups=predictions.groups is not None,
            has_clusters=predictions.clusters is not None,
            has_class_names=False,
            columns=None if batch.columns is None else tuple(batch.columns),
            is_multi_label=batch.is_multi_label,
            has_raw_scores=predictions.raw_scores is not None,
            has_raw_logits=predictions.raw_scores is not None and batch.has_raw_logits,
        )

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one prediction."""
        return () if len(self.classes) == 2 and not self.is_multi_label else (len(self.classes),)

    def is_confidence(self, problem_index: int) -> bool:
        """Return whether an index into `list_monitored_problems` is that of the top-label confidence."""
        return problem_index == 0 and len(self.classes) > 2 and not self.is_multi_label

    def get_label(self, problem_index: int) -> Label | None:
        """Return the class or label of a binary problem, or None for binary input and the top-label confidence."""
        if self.is_multi_label:
            return self.classes[problem_index]
        return self.classes[problem_index - 1] if problem_index else None

    def check_compatible(self, new: StreamSchema) -> None:
        """Raise ValueError unless a batch with the schema `new` may follow batches with this one."""
        if len(new.classes) != len(self.classes):
            raise ValueError(f"This batch has {len(new.classes)} classes, but earlier ones had {len(self.classes)}.")
        differences = {
            "times of the same type": new.time_type != self.time_type,
            "groups": new.has_groups != self.has_groups,
            "clusters": new.has_clusters != self.has_clusters,
            "multi-label input": new.is_multi_label != self.is_multi_label,
            "raw scores": (new.has_raw_scores, new.has_raw_logits) != (self.has_raw_scores, self.has_raw_logits),
        }
        for name, differs in differences.items():
            if differs:
                raise ValueError(f"A monitor needs {name} with every batch or with none, until it is restarted.")

    def add_class_names(self, outcomes: ArrivedOutcomes) -> StreamSchema:
        """Return this schema with the classes of `outcomes`, which must equal those of any earlier outcomes."""
        observed = outcomes.observed
        if not len(observed.labels) or (observed.classes is None and self.is_multi_label):
            return self
        classes = tuple(range(len(self.classes)) if observed.classes is None else observed.classes.tolist())
        if self.has_class_names and classes != self.classes:
            actual, expected = format_list(classes, 8), format_list(self.classes, 8)
            raise ValueError(f"This batch has the classes {actual}, but earlier ones had {expected}.")
        return replace(self, classes=classes, has_class_names=True)


def build_labeled_data(predictions: PredictionArrays, outcomes: ArrivedOutcomes, logits: bool) -> CalibrationData:
    """Return the labeled samples that have nonzero weight. Their `provenance.input_indices` index `predictions`."""
    observed, indices = outcomes.observed, outcomes.prediction_indices
    selected = predictions if observed.input_indices is None else predictions.take(indices)
    weights = selected.weights
    if observed.freq_weights is not None:
        weights = observed.freq_weights if weights is None else weights * observed.freq_weights
    sampling = SamplingDesign(len(observed.labels), weights, observed.freq_weights, cluster_keys=selected.clusters)
    data = CalibrationData(
        selected.scores, observed.labels, sampling, logits, label_mask=observed.label_mask, groups=selected.groups
    )
    if weights is None or weights.all():
        return data.replace_input_indices(indices)
    return data.take(np.flatnonzero(weights)).replace_input_indices(indices[weights > 0])


def _hash_byte_strings(strings: Array) -> Array:
    """Return an int64 hash of each byte string that does not depend on the array's zero padding."""
    n_words = math.ceil(strings.itemsize / 8)
    words = strings.astype(f"S{8 * n_words}").view("<u8").reshape(len(strings), -1)
    hashes = np.full(len(strings), 0x9E3779B97F4A7C15, np.uint64)
    for word in words.T:
        hashes = np.where(word, hash_uint64(hashes ^ word) + word, hashes)
    return hash_uint64(hashes).view(np.int64)


def _format_id(value: object) -> str | None:
    """Return an id as a string, or None if it is missing."""
    if isinstance(value, bytes):
        # NumPy arrays drop trailing zero bytes, so they must not be significant in other containers either.
        return quote(value.rstrip(b"\0"), safe=" /:")
    return None if columns.is_missing(value) else str(value)


def hash_ids(ids: Any) -> Array:
    """Map a NumPy array or series of ids to int64 keys that are stable across batches, file formats and releases.

    An integer, or a string that represents one, is its own key, so that increasing ids are inserted in index order.
    """
    if isinstance(ids, np.ndarray) and ids.dtype.kind == "i":
        return ids.astype(np.int64)
    import polars as pl

    if isinstance(ids, pl.Series) and ids.dtype in (pl.Binary, pl.Object):
        ids = ids.to_numpy()
    if isinstance(ids, np.ndarray) and ids.dtype.kind in "OUTS":
        values = ids.tolist()
        ids = values if set(map(type, values)) == {str} else [_format_id(value) for value in values]
    series = pl.Series(ids, dtype=pl.String if isinstance(ids, list) else None)
    if series.dtype.is_float():
        mantissa_bits = 24 if series.dtype == pl.Float32 else 53
        is_inexact = (series % 1 != 0) | (series.abs() >= 2**mantissa_bits)
        if is_inexact.any():
            row = is_inexact.arg_true()[0]
            raise RowError(f"The float id {series[row]} is not an exact integer", row, "Use integers or strings.")
        series = series.cast(pl.Int64)
    if series.dtype.is_signed_integer() and series.dtype != pl.Int128 and not series.has_nulls():
        return series.cast(pl.Int64).to_numpy()

    strings = series.cast(pl.String).str.strip_chars()
    if strings.str.ends_with(".0").any():
        strings = strings.str.replace(r"^(-?\d+)\.0$", "$1")
    is_invalid = ~strings.str.len_bytes().fill_null(0).is_between(1, _MAX_ID_BYTES)
    if is_invalid.any():
        reason = f"An id is missing or longer than {_MAX_ID_BYTES} bytes"
        raise RowError(reason, is_invalid.arg_true()[0], "Give every row a short id.")
    integers = strings.cast(pl.Int64, strict=False)
    keys = integers.fill_null(0).to_numpy(writable=True)
    needs_hash = (integers.cast(pl.String) != strings).fill_null(True)
    if needs_hash.any():
        keys[needs_hash.to_numpy()] = _hash_byte_strings(np.array(strings.filter(needs_hash).cast(pl.Binary).to_list()))
    return keys


def validate_ids(ids: Any, n_predictions: int | None = None) -> Array:
    """Check that `ids` is one-dimensional, with length `n_predictions` if that is given, and return `hash_ids`."""
    column = ids if hasattr(ids, "to_arrow") else to_host(ids, "ids")
    if len(column.shape) != 1 or n_predictions not in (None, len(column)):
        expected = "prediction" if n_predictions is None else f"of the {n_predictions} predictions"
        raise ValueError(f"ids must have one value for each {expected}; got shape {column.shape}.")
    return hash_ids(column)


def _find_missing_outcomes(values: object, sample_shape: tuple[int, ...]) -> Array:
    """Return whether each prediction's outcome contains None or NaN. A wrong shape is left to later validation."""
    array = to_host(values, "y")
    n_predictions = math.prod(sample_shape)
    if array.dtype.kind not in "fO" or array.shape[:1] != sample_shape[:1] or array.size % n_predictions:
        return np.zeros(n_predictions, bool)
    is_float = array.dtype.kind == "f"
    is_missing = np.isnan(array) if is_float else np.fromiter(map(columns.is_missing, array.ravel().tolist()), bool)
    return is_missing.reshape(n_predictions, -1).any(axis=1)


def validate_arrived_outcomes(y: OutcomesLike | None, target: PredictionInput) -> ArrivedOutcomes:
    """Validate `y` against the predictions in `target`. None and NaN mark outcomes that have not arrived."""
    if y is None:
        labels = np.zeros((0, target.n_classes) if target.is_multi_label else 0, np.uint8)
        observed = LabeledSamples(labels, np.zeros(0, int), classes=target.classes)
        return ArrivedOutcomes(observed, np.zeros(math.prod(target.sample_shape), bool))
    check_uncensored(y, "A monitor", "Pass outcomes once they are known, and set maturity.")
    arrays = [column for column in get_outcome_columns(y) if column is not None]
    has_outcome = ~np.logical_or.reduce([_find_missing_outcomes(array, target.sample_shape) for array in arrays])
    # Outcomes with zero weight are exempt from validation.
    weights = has_outcome * (1.0 if target.weights is None else target.weights)
    outcomes = y if isinstance(y, Outcomes) else HardLabels(y)
    return ArrivedOutcomes(outcomes.to_samples(replace(target, weights=weights)), has_outcome)


def _encode_groups(by: Any, sample_shape: tuple[int, ...]) -> tuple[list[str], Array]:
    """Return the group names and each prediction's index into them. A scalar `by` applies to all predictions."""
    is_scalar = np.ndim(by) == 0
    values = np.array([by]) if is_scalar else columns.validate_column(by, "by", sample_shape)
    names, codes = columns.factorize(values, "group")
    codes = np.zeros(math.prod(sample_shape), np.intp) if is_scalar else codes
    return [columns.normalize_label(name) for name in names], codes


def _flatten_probs(probs: ArrayLike, options: RowOptions, column_order: Sequence[Label] | None) -> PredictionInput:
    """Flatten `probs` on the host. A data frame's columns are sorted like the classes, or else like `column_order`."""
    logits = bool(options.get("logits"))
    tensor = convert_scores(probs, logits)[0]
    axis = resolve_class_axis(tensor, options.get("class_axis"), logits)
    scores = to_host(flatten_scores(tensor, axis))
    names = columns.get_column_names(probs) if axis == 1 else None
    if names and column_order and len(names) > 1 and (order := columns.resolve_column_order(names, column_order)):
        scores, names = scores[:, order], list(column_order)
    classes = options.get("classes")
    classes = None if classes is None else validation.validate_classes(classes, count_classes(scores))
    scores, names = validation.reorder_score_columns(classes, names, scores)
    shape, n_classes, ignore_label = tuple(tensor.shape), count_classes(scores), options.get("ignore_label")
    return PredictionInput(shape, n_classes, False, classes, names, ignore_label, scores, logits, class_axis=axis)


def validate_monitor_batch(
    probs: Any,
    y: OutcomesLike | None,
    options: RowOptions,
    *,
    is_multi_label: bool,
    column_order: Sequence[Label] | None,
    time: TimesLike | None,
    by: Any,
    clusters: Any,
    ids: ArrayLike | None,
    raw_probs: ArrayLike | None,
) -> MonitorBatch:
    """Validate the arguments of `Monitor.update`. `column_order` holds the score columns of earlier data frames."""
    logits, weights = bool(options.get("logits")), options.get("sample_weight")
    outcome_columns = () if y is None else get_outcome_columns(y)
    columns.check_alignment(probs, *outcome_columns, weights, clusters, time, by, ids, raw_probs)
    if options.get("class_axis") is None and (
        validation.is_array_list(probs) if y is None else validation.is_multi_output(probs, y)
    ):
        probs = validation.stack_positive_scores(probs, logits=logits)
        is_multi_label = True

    target = _flatten_probs(probs, options, column_order)
    shape = target.sample_shape
    is_multi_label = is_multi_label and target.scores.ndim == 2
    if weights is not None:
        weights = columns.validate_weights(columns.validate_column(weights, "sample_weight", shape))
    scores = check_scores(target.scores, logits=logits, exclusive=not is_multi_label, require_log_odds=True)
    outcomes = validate_arrived_outcomes(y, replace(target, is_multi_label=is_multi_label, weights=weights))

    raw_scores = None
    if raw_probs is not None:
        raw_scores = _flatten_probs(raw_probs, options, target.column_names).scores
        raw_scores = check_scores(raw_scores, logits=logits, exclusive=not is_multi_label)
        if raw_scores.shape != scores.shape:
            raise ValueError(f"raw_probs must have the shape of probs, {scores.shape}; got {raw_scores.shape}.")
    if clusters is not None:
        is_scalar = np.ndim(clusters) == 0
        clusters = np.zeros(len(scores), int) if is_scalar else columns.validate_column(clusters, "clusters", shape)
        clusters = columns.compute_cluster_keys(clusters)
    times, time_type = NO_TIMES if time is None else validate_sample_times(time, shape)
    group_names, groups = ([], None) if by is None else _encode_groups(by, shape)

    predictions = PredictionArrays(scores, times, weights, clusters, groups, raw_scores)
    if weights is not None and not isinstance(y, Outcomes):
        validation.check_weights_are_relative(build_labeled_data(predictions, outcomes, logits))
    id_hashes = None if ids is None else validate_ids(ids, len(scores))
    return MonitorBatch(
        predictions, outcomes, time_type, is_multi_label, group_names, target.column_names, id_hashes, logits
    )
