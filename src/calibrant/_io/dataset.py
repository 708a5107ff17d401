"""Conversion of an `InputTable` to validated `CalibrationData`, batch by batch, according to a complete `InputSpec`.

No row is dropped silently: a missing value raises an error or, with `spec.drop_missing`, is reported in a note.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, cast, get_args

import numpy as np
import polars as pl

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, validate_inputs
from calibrant._data.aggregated import Counts, SoftLabels
from calibrant._data.censored import Censored
from calibrant._data.columns import RowError, to_casefolded, to_label_key
from calibrant._data.features import FeatureKind
from calibrant._data.scores import PaddedArray, check_scores
from calibrant._data.validation import attach_features
from calibrant._io import labels, values
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.columns import parse_feature, parse_matrix, parse_scores
from calibrant._io.dates import parse_times
from calibrant._io.inference.classes import is_correctness_name
from calibrant._io.inference.preview import TablePreview
from calibrant._io.labels import MISSING_CODE, YES_NO_CODES, NameEncoder, encode_column
from calibrant._io.readers import translate_read_errors
from calibrant._io.table import HEAD_ROWS, ROW_NUMBER, BatchIterator, InputTable
from calibrant._io.values import is_list_column, parse_numbers, strip_text
from calibrant._maps.input_spec import InputSpec
from calibrant._utils import limits
from calibrant._utils.arrays import Array, Index
from calibrant._utils.text import format_count, format_list

# With "monitor", rows without an outcome are kept and marked as pending.
type ReadPurpose = Literal["inference", "fit", "monitor"]
type ProgressCallback = Callable[[float], None]  # Receives the fraction of the input read so far.
type _DataByModel = dict[str, CalibrationData]  # Keyed by the name of each model's first prediction column.

_UNIT_NAMES = {"percent": "Percentages", "log-probs": "Log-probabilities", "odds": "Odds"}
_SERIAL_DATE_RANGE = 25_569, 73_050  # Spreadsheet serial dates from 1970 to 2099.


@contextmanager
def add_error_location(table: InputTable, row_numbers: pl.Series, prefix: str = "") -> Iterator[None]:
    """Restate an error at a row index as an error at a location in the file, with command-line hints.

    Args:
        row_numbers: The `ROW_NUMBER` column of the rows that the enclosed code processes.
        prefix: Text to put before the message of a `RowError`.
    """
    try:
        yield
    except RowError as error:
        location = table.format_location(row_numbers[error.row])
        raise ValueError(prefix + error.format_message(location, for_cli=True)) from None
    except AmbiguousInputError as error:
        reference = "" if error.row is None else f" See {table.format_location(row_numbers[error.row])}."
        raise AmbiguousInputError(f"{error}{reference}", error.interpretations) from None


class _ParsedBatch(NamedTuple):
    """Parsed rows that are not yet validated.

    Attributes:
        scores: Probabilities or logits, shape (n_rows, n_scores).
        y: Class codes, shape (n_rows, 1), or a value for each class, shape (n_rows, n_classes).
        frame: The other columns, named by role.
    """

    scores: Array
    y: Array
    frame: pl.DataFrame


@dataclass(frozen=True, eq=False)
class _RawColumns:
    """Columns that accompany the samples unparsed, because their format is inferred from all rows together."""

    frame: pl.DataFrame

    def take(self, index: Index) -> _RawColumns:
        return _RawColumns(self.frame[index])

    def concatenate(self, batches: Sequence[_RawColumns]) -> _RawColumns:
        return _RawColumns(pl.concat([columns.frame for columns in (self, *batches)], how="vertical_relaxed"))


def get_raw_columns(data: CalibrationData) -> pl.DataFrame:
    """Return the columns `ROW_NUMBER`, "time", "feature NAME", "id" and "has_outcome" that a `Dataset` attached."""
    return cast(_RawColumns, data.provenance.extra_columns).frame


def _describe_columns(spec: InputSpec, is_top_label: bool) -> str:
    """Return the note that tells the user which columns are read, and as what."""
    default = "Survival probabilities" if spec.survival else "Confidence" if is_top_label else "Probabilities"
    quantity = "Logits" if spec.logits else _UNIT_NAMES.get(spec.unit or "", default)
    margin = " with their margin removed" if spec.unit == "odds" and spec.task == "classes" else ""
    task = {
        "models": ", one model each",
        "classes": f", for the classes {format_list(spec.classes, 10)}",
        "multi-label": ", for independent labels",
        "top-label": f"; predicted class from {spec.pred!r}",
    }.get(spec.task or "", "")
    outcomes = format_list(spec.label, 10) + (f" {spec.event_if}" if spec.event_if else "")
    return f"{quantity} from {format_list(spec.prob, 10)}{margin}{task}; outcomes from {outcomes}."


def _encode_with_nulls(column: pl.Series, encode: Callable[[object], int]) -> pl.Series:
    return pl.Series(encode_column(column, encode)).replace(MISSING_CODE, None)


class Dataset:
    """The predictions and outcomes in a table. An instance accumulates state while it is read, so read it once.

    Attributes:
        table: The input.
        spec: The complete spec. Reading adds the decimal mark and the date formats once a value determines them.
        is_top_label: Whether the score is the confidence in a predicted class.
        notes: Messages for the user about how the table was read. The first describes the selected columns.
        group_encoder: Holds the names of the groups that have been read.
    """

    def __init__(self, preview: TablePreview, spec: InputSpec, purpose: ReadPurpose) -> None:
        self.table = preview.table
        self.spec = spec
        self.is_top_label = bool(spec.pred or (not spec.classes and is_correctness_name(spec.label[0])))
        self.notes = [_describe_columns(spec, self.is_top_label), *self.table.notes]
        self._preview = preview
        self._purpose = purpose
        self._missing_markers = ["", *map(to_casefolded, spec.missing)]
        self.group_encoder = NameEncoder(self._missing_markers)
        self._label_encoder = labels.build_label_encoder(spec)
        self._skips_missing_labels = spec.task == "multi-label" and spec.drop_missing

        self._n_missing = 0
        self._first_missing_location = ""
        self._missing_columns: dict[str, None] = {}  # An ordered set.

        # For each label, the expected number of outcomes that differ from the first row's; NaN once one has occurred.
        self._expected_unobserved = np.zeros(1)
        self._first_outcome: Array | None = None

    def create_unread_copy(self) -> Dataset:
        """Return a dataset for a second pass over the table, with the formats that this one has inferred."""
        return Dataset(self._preview, self.spec, self._purpose)

    @property
    def class_names(self) -> list[str]:
        """The name of each class. Without `spec.classes`, these are the labels that have been read."""
        if self.spec.classes:
            return list(self.spec.classes)
        return self._label_encoder.get_binary_names() if self._label_encoder.observed_codes else ["0", "1"]

    @cached_property
    def _top_label_encoder(self) -> Callable[[object], int]:
        """The common encoder of predicted and true classes, under which `POSITIVE` matches `1`, for example."""
        predicted, actual = (self._preview.get_labels(name) for name in (self.spec.pred, *self.spec.label))
        if predicted != actual and predicted | actual <= YES_NO_CODES.keys() and max(len(predicted), len(actual)) < 3:
            return labels.build_class_encoder(self.spec, ("0", "1"))
        return NameEncoder([*self._missing_markers, "nan", "na", "n/a"], to_label_key)

    def _parse_outcomes(self, batch: pl.DataFrame) -> Array:
        """Return `_ParsedBatch.y`, in which a missing value is NaN (floats) or `MISSING_CODE` (integers)."""
        spec = self.spec
        columns = [batch[name] for name in spec.label]
        if spec.event_if:
            measurements = [parse_numbers(column, spec)[0].to_numpy() for column in columns]
            return np.column_stack([labels.encode_events(array, spec.event_if) for array in measurements])
        if spec.outcome != "labels" or is_list_column(columns[0]):
            return parse_matrix(columns, spec, is_outcome=True)
        if len(columns) > 1:
            yes_no = replace(spec, positive=None)
            return np.column_stack([encode_column(column, labels.build_binary_encoder(yes_no)) for column in columns])
        return encode_column(columns[0], self._top_label_encoder if spec.pred else self._label_encoder)[:, None]

    def _encode_groups(self, batch: pl.DataFrame) -> pl.Series:
        """Return the code of each row's combination of values in `spec.by`, or null if one of them is missing."""
        columns = [batch[name] for name in self.spec.by]
        groups = columns[0]
        if len(columns) > 1:
            markers = self._missing_markers
            texts = [column.cast(pl.String).str.strip_chars().replace(markers, None) for column in columns]
            groups = pl.select(pl.concat_str(*texts, separator=", ")).to_series()
        codes = _encode_with_nulls(groups, self.group_encoder)
        n_groups = len(self.group_encoder.names)
        limits.check_limit(n_groups, limits.MAX_GROUPS, "groups", "Use a column with fewer distinct values.")
        return codes

    def _parse_auxiliary_columns(self, batch: pl.DataFrame) -> dict[str, pl.Series]:
        """Return the other required columns, keyed by their field in the spec, with null for a missing value."""
        spec = self.spec
        columns = {}
        for role in ("weight", "trials", "duration"):
            if name := getattr(spec, role):
                columns[role], _ = parse_numbers(batch[name], spec)
        if spec.pred:
            columns["pred"] = _encode_with_nulls(batch[spec.pred], self._top_label_encoder)
        if spec.time:
            times = batch[spec.time]
            columns["time"] = times if times.dtype.is_temporal() else strip_text(times, spec)
        if spec.id:
            columns["id"] = batch[spec.id] if batch[spec.id].dtype.is_numeric() else strip_text(batch[spec.id], spec)
        if spec.cluster:
            columns["cluster"] = labels.hash_clusters([batch[name] for name in spec.cluster], self._missing_markers)
        if spec.by:
            columns["by"] = self._encode_groups(batch)
        return columns

    def _parse_batch(self, batch: pl.DataFrame) -> _ParsedBatch:
        """Parse a batch, and return its rows without missing values."""
        spec = self.spec
        numeric_labels = spec.label if spec.event_if or spec.outcome == "counts" else ()
        numeric_names = [name for name in (spec.weight, spec.trials, spec.duration, *numeric_labels) if name]
        self.spec = values.infer_decimal(spec, map(batch.get_column, numeric_names))
        with add_error_location(self.table, batch[ROW_NUMBER]):
            scores = parse_scores(batch, self.spec)
            y = self._parse_outcomes(batch)
            auxiliary = self._parse_auxiliary_columns(batch)
        frame = batch.select(ROW_NUMBER, **auxiliary, **{f"feature {name}": batch[name] for name in spec.features})
        if len(spec.prob) == 1 and is_list_column(batch[spec.prob[0]]):
            frame = frame.with_columns(length=values.convert_to_lists(batch[spec.prob[0]]).list.len())

        is_missing = np.isnan(y) if y.dtype.kind == "f" else y == MISSING_CODE
        lacks_outcome = is_missing.all(axis=1) if self._skips_missing_labels else is_missing.any(axis=1)
        if self._purpose == "monitor":
            # A pending row gets class 0 as a placeholder, so that its other values can be validated.
            placeholder = (np.arange(y.shape[1]) == 0) & (y.shape[1] > 1)
            y = np.where(lacks_outcome[:, None], placeholder, y)
            frame = frame.with_columns(has_outcome=~lacks_outcome)
            if spec.trials:
                frame = frame.with_columns(trials=pl.when("has_outcome").then("trials").otherwise(1.0))
            lacks_outcome = np.zeros(len(y), bool)
        if self._skips_missing_labels:
            y = np.nan_to_num(y, nan=MISSING_CODE)
        return self._drop_missing(_ParsedBatch(scores, y, frame), lacks_outcome, auxiliary)

    def _drop_missing(self, parsed: _ParsedBatch, lacks_outcome: Array, roles: Iterable[str]) -> _ParsedBatch:
        """Remove and count the rows that lack a score, an outcome, or a value in one of the columns `roles`."""
        spec = self.spec
        scores, y, frame = parsed
        is_nan = np.isnan(scores)
        masks = dict(zip(spec.prob, is_nan.T if len(spec.prob) > 1 else [is_nan.any(axis=1)], strict=True))
        masks[spec.label[0]] = lacks_outcome
        for role in roles:
            if frame[role].has_nulls():
                # `by` and `cluster` can have several columns. The message adds the outer quotes.
                masks["' or '".join(np.atleast_1d(getattr(spec, role)))] = frame[role].is_null().to_numpy()
        masks = {name: mask for name, mask in masks.items() if mask.any()}
        if not masks:
            return parsed
        is_missing = np.logical_or.reduce(list(masks.values()))
        if not self._n_missing:
            self._first_missing_location = self.table.format_location(frame[ROW_NUMBER][int(is_missing.argmax())])
        self._n_missing += int(is_missing.sum())
        self._missing_columns |= dict.fromkeys(masks)
        return _ParsedBatch(scores[~is_missing], y[~is_missing], frame.filter(~is_missing))

    def _describe_missing(self) -> str:
        names = " or ".join(map(repr, self._missing_columns))
        count = format_count(self._n_missing, "row")
        return f"{count} with no value in {names} (first at {self._first_missing_location})"

    def _build_outcomes(self, y: Array, frame: pl.DataFrame) -> OutcomesLike:
        """Convert parsed outcomes to the type that the Python API takes."""
        spec = self.spec
        y = y[:, 0] if y.shape[1] == 1 else y
        if spec.pred:
            y = (y == frame["pred"].to_numpy()).astype(np.uint8)
        if spec.horizon is not None:
            by = np.array(self.group_encoder.names)[frame["by"].to_numpy()] if spec.by else None
            return Censored(frame["duration"].to_numpy(), y, spec.horizon, cause=1 if spec.cause else None, by=by)
        trials = frame["trials"].to_numpy() if spec.trials else None
        if spec.outcome != "labels":
            return SoftLabels(y) if spec.outcome == "shares" else Counts(y, trials)
        if trials is None:
            return y
        one_hot = y[:, None] == np.arange(len(self.class_names)) if y.ndim == 1 else y
        return Counts(one_hot * trials[:, None])

    def _validate_batch(self, parsed: _ParsedBatch) -> _DataByModel:
        """Return each model's data, or an empty dict if validation leaves no sample."""
        spec = self.spec
        scores, y, frame = parsed
        outcomes = self._build_outcomes(y, frame)
        options = RowOptions(logits=spec.logits, sample_weight=frame.get_column("weight", default=None))
        options["ignore_label"] = MISSING_CODE if self._skips_missing_labels else None
        purpose: Literal["fit", "inference"] = "fit" if self._purpose == "fit" else "inference"
        if spec.survival:
            with add_error_location(self.table, frame[ROW_NUMBER]):
                scores = -scores if spec.logits else 1 - check_scores(scores, logits=False, exclusive=False)
        models = {}
        for name, array in zip(spec.prob, scores.T if spec.task == "models" else [scores], strict=False):
            probs = PaddedArray(array, frame["length"].to_numpy()) if "length" in frame else np.ascontiguousarray(array)
            prefix = f"{name!r}: " if len(spec.prob) == 1 or spec.task == "models" else ""
            with add_error_location(self.table, frame[ROW_NUMBER], prefix):
                models[name] = validate_inputs(probs, outcomes, options, spec.task, is_batch=True, purpose=purpose)
        first = models[spec.prob[0]]
        if not first.n_samples:
            return {}
        self._update_expected_unobserved(y, first)

        # Validation can drop or repeat rows, in the same way for every model.
        frame = frame if first.provenance.input_indices is None else frame[first.provenance.input_indices]
        clusters, groups = (frame[role].to_numpy() if role in frame else None for role in ("cluster", "by"))
        raw_frame = frame.select(pl.selectors.matches(f"^(time|id|has_outcome|feature (?s:.*)|{ROW_NUMBER})$"))
        raw_columns = _RawColumns(raw_frame) if raw_frame.width > 1 else None
        classes = np.array(spec.classes or [0, 1])
        for name, data in models.items():
            sampling = replace(data.sampling, cluster_keys=clusters)
            provenance = replace(data.provenance, extra_columns=raw_columns)
            models[name] = replace(data, classes=classes, sampling=sampling, groups=groups, provenance=provenance)
        return models

    def _update_expected_unobserved(self, y: Array, data: CalibrationData) -> None:
        """While all outcomes are equal, accumulate the predicted probability of a different outcome."""
        if self._first_outcome is None:
            self._first_outcome = y[0]
        if self.spec.pred or np.isnan(self._expected_unobserved).all():
            return
        is_varied = (y != self._first_outcome).any(axis=0 if data.is_multi_label else None)
        if self.spec.outcome == "counts" or self.spec.duration:  # A constant count or status can imply both outcomes.
            sizes, event_counts = data.count_observed()
            is_varied |= 0 < event_counts.sum() < sizes.sum() if data.sampling.is_censored else np.ptp(data.labels) > 0
        other_probs = 1 - data.gather_at_labels(data.probs) if data.is_multiclass else np.abs(data.labels - data.probs)
        weights = np.ones(data.n_samples) if data.sampling.freq_weights is None else data.sampling.freq_weights
        self._expected_unobserved = self._expected_unobserved + np.where(is_varied, np.nan, weights @ other_probs)

    def _check_labels(self) -> None:
        """After all rows, raise `ValueError` if the outcomes are a constant placeholder or lack a named label."""
        spec = self.spec
        self._label_encoder.check_named_labels()
        observed = list(self._label_encoder.observed_codes)
        is_placeholder = (self._expected_unobserved > limits.MAX_EXPECTED_IF_ABSENT) | (observed == ["-1"])
        name = spec.label[is_placeholder.argmax() if len(spec.label) == len(is_placeholder) else 0]
        is_varied_measurement = spec.event_if and np.ptp(self._preview.get_finite_values(name)) > 0
        if is_placeholder.any() and spec.positive is None and not is_varied_measurement:
            value = repr(observed[0]) if observed else "the same outcome"
            can_override = not (spec.task == "classes" or spec.event_if or spec.cause)
            hint = " If those are the outcomes, pass --positive 1." if can_override else ""
            raise ValueError(f"{name!r} holds {value} in every row, so it looks like a placeholder.{hint}")

    def _iter_parsed_batches(self, batches: BatchIterator, progress: ProgressCallback) -> Iterator[_ParsedBatch]:
        for batch, fraction in batches:
            batch = self.table.drop_blank_lines(batch)
            if len(batch) and len((parsed := self._parse_batch(batch)).frame):
                yield parsed
            progress(fraction)

    def _iter_validated_batches(self, batches: BatchIterator, progress: ProgressCallback) -> Iterator[_DataByModel]:
        """Yield validated data. The error for missing values is raised last, so that it can state their number."""
        parsed_batches: Iterable[_ParsedBatch] = self._iter_parsed_batches(batches, progress)
        # Censoring weights are estimated from all rows, so censored data form a single batch.
        if self.spec.duration and (parsed_batches := list(parsed_batches)):
            self._label_encoder.check_named_labels()
            scores, outcomes, frames = zip(*parsed_batches, strict=True)
            frame = pl.concat(frames, how="vertical_relaxed")
            parsed_batches = [_ParsedBatch(np.concatenate(scores), np.concatenate(outcomes), frame)]
        for parsed in parsed_batches:
            if (self.spec.drop_missing or not self._n_missing) and (models := self._validate_batch(parsed)):
                yield models
        if self._n_missing and not self.spec.drop_missing:
            drop_rows = Interpretation("leave out rows with a missing value", {"drop_missing": True})
            message = f"Found {self._describe_missing()}. Fill them in, or leave them out."
            raise AmbiguousInputError(message, [drop_rows])

    def check_preview(self) -> None:
        """Read the head of the table, to raise any error that its rows cause."""
        for models in self._iter_validated_batches(iter([(self.table.head, 1.0)]), lambda fraction: None):
            data = self.add_features(next(iter(models.values())))
            if self.spec.time:
                self.parse_times(data)
        if len(self.table.head) < HEAD_ROWS and self._purpose != "monitor":
            self._check_labels()

    def read_batches(self, progress: ProgressCallback) -> Iterator[_DataByModel]:
        """Yield each model's data for every batch. After the last, check the labels and complete `notes`."""
        has_rows = False
        with translate_read_errors(self.table.name):
            for models in self._iter_validated_batches(self.table.iter_batches(self.spec.columns), progress):
                has_rows = True
                yield models
        if not has_rows:
            reason = f" after dropping {self._describe_missing()}" if self._n_missing else ""
            raise ValueError(f"No rows are left{reason}.")
        if self._purpose != "monitor":  # A monitor's batch, such as one day, can legitimately have no event.
            self._check_labels()
        self.notes += self._iter_final_notes()

    def _iter_final_notes(self) -> Iterator[str]:
        spec = self.spec
        has_named_classes = self._label_encoder.observed_codes or spec.classes
        if spec.duration:
            event = f"{spec.cause or self.class_names[1]} by {spec.horizon:g} in {spec.duration!r}"
            yield f"Each risk is of the event {event}. Every figure allows for censoring."
        elif spec.task != "multi-label" and len(self.class_names) == 2 and has_named_classes:
            yield f"Positive: {self.class_names[1]!r}. Each probability is of that class."
        if spec.survival:
            yield "The figures are for the risk, which is 1 minus the survival probability."
        if self._n_missing:
            yield f"Left out {self._describe_missing()}."

    def add_features(self, data: CalibrationData) -> CalibrationData:
        """Return `data` with the features in `spec.features`. Their types are inferred from all its samples."""
        if not self.spec.features:
            return data
        frame = get_raw_columns(data)
        features = []
        with add_error_location(self.table, frame[ROW_NUMBER]):
            for name in self.spec.features:
                feature, self.spec = parse_feature(frame[f"feature {name}"].alias(name), self.spec)
                features.append(feature)
        descriptions = []
        for feature_type in get_args(FeatureKind):
            if names := [feature.name for feature in features if feature.kind == feature_type]:
                descriptions.append(f"{format_list(names, 12)} ({feature_type})")
        self.notes.append(f"Features: {'; '.join(descriptions)}.")
        return attach_features(data, features)

    def parse_times(self, data: CalibrationData) -> Array:
        """Return the time of each sample, shape (n_samples,), as datetimes or numbers.

        If the column has "date" in its name, numbers in `_SERIAL_DATE_RANGE` are spreadsheet serial dates.
        """
        frame = get_raw_columns(data)
        name = str(self.spec.time)
        with add_error_location(self.table, frame[ROW_NUMBER]):
            times, self.spec = parse_times(frame["time"].alias(name), self.spec)
            if times.dtype.is_numeric() and "date" in name.lower() and times.is_between(*_SERIAL_DATE_RANGE).all():
                times, _ = parse_times(times, replace(self.spec, epoch="spreadsheet"))
        return times.to_numpy()
