"""The commands `calibrant fit`, `calibrant apply` and `calibrant export`."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from calibrant._calibration.crossfit import (
    compute_loss_reduction,
    cross_predict,
    cross_predict_with_features,
    make_map_learner,
)
from calibrant._calibration.fitted import FittedCalibrator
from calibrant._calibration.methods import METHODS
from calibrant._cli.common import (
    build_read_options,
    check_output_path,
    create_console,
    list_input_paths,
    open_input,
    show_progress,
)
from calibrant._cli.flags import InputFlags, ScoreFlags
from calibrant._data.columns import POSITIVE_LABELS, match_names, to_label_key
from calibrant._data.features import Feature
from calibrant._data.scores import check_scores
from calibrant._export.onnx import FloatType
from calibrant._export.sql import DialectName, Quote, resolve_sql_dialect
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.columns import parse_feature, parse_scores
from calibrant._io.dataset import add_error_location
from calibrant._io.inference.columns import find_score_columns
from calibrant._io.inference.preview import TablePreview
from calibrant._io.loading import read_fit_data
from calibrant._io.readers import expand_paths, open_table, translate_read_errors
from calibrant._io.table import ROW_NUMBER, InputTable, to_column_key
from calibrant._io.values import find_score_decimal, update_score_decimal
from calibrant._kernels.logistic import logit, sigmoid, softmax
from calibrant._maps.formulas import MaskedClassesMap, TemperatureMap
from calibrant._maps.input_spec import InputSpec
from calibrant._reporting.sections import build_loss_reduction_section
from calibrant._reporting.terminal import print_sections
from calibrant._reporting.verdict import describe_loss_reduction
from calibrant._statistics.sampling import N_FOLDS
from calibrant._storage.document import read_document, wrap_decode_errors
from calibrant._streaming.frames import get_output_columns
from calibrant._utils import limits
from calibrant._utils.arrays import Array
from calibrant._utils.atomic import replace_atomically, write_text
from calibrant._utils.text import format_count, format_list, to_printable

_CONFIDENCE_LEVEL = 0.95
_DATE_FORMAT_FIELDS = "date_order", "epoch", "time_zone", "date_columns", "timestamp_columns"


def run_fit(
    files: list[str],
    flags: InputFlags,
    output: Path,
    method_name: str,
    notion: str,
    by: list[str],
    features: list[str],
    seed: int,
) -> None:
    """Fit a calibrator to `files`, save it to `output`, and print its cross-validated loss reduction."""
    method_name = limits.check_choice(method_name.lower(), "--method", METHODS)
    if method_name == "online":
        raise ValueError("An online calibrator is started and continued with `calibrant update`.")
    check_output_path(output, list_input_paths(files, flags))
    if by and not flags.duration:
        raise ValueError("In fit, --by requires --duration. For a calibrator that differs by group, pass --features.")

    dataset = open_input(files, flags, notion, purpose="fit", allows_models=False, by=by, features=features)
    with show_progress("Reading") as progress:
        data, n_total_observations = read_fit_data(dataset, seed, progress)
    data = dataset.add_features(data)
    spec = dataset.spec  # Parsing the features may have updated it.
    if spec.survival:  # The data hold risks, but the calibrator must take and return survival probabilities.
        data = replace(data, scores=-data.scores if data.logits else 1 - data.probs, labels=1 - data.labels)
    if (n_observations := data.sampling.n_observations) < n_total_observations:
        dataset.notes.append(f"Fitted on a random sample of {n_observations:,} rows.")

    params = METHODS[method_name].select_params({"seed": seed})
    method = METHODS[method_name].configure(params)
    calibrator = FittedCalibrator(logits=data.logits).fit_method(data, method, seed)
    calibrator.set_input_spec(spec)
    if spec.survival:
        calibrator.set_classes(["event", "survival"])
    elif not (spec.classes or spec.cause) and to_label_key(dataset.class_names[1]) not in POSITIVE_LABELS:
        calibrator.set_classes(dataset.class_names)

    if data.features:
        predictions = cross_predict_with_features(data, seed, method.fit)
        gain = compute_loss_reduction(predictions.data, predictions.conditional_probs, _CONFIDENCE_LEVEL)
    else:
        probs = cross_predict(data, make_map_learner(method.fit), N_FOLDS, seed)
        gain = compute_loss_reduction(data, probs, _CONFIDENCE_LEVEL)
    calibrator.write_file(output, method_name, {"logits": data.logits} | params)
    title = f"{method.class_name}, fitted to {n_observations:,} rows"
    section = build_loss_reduction_section(title, describe_loss_reduction(gain), gain)
    print_sections(create_console(), [section], [*dataset.notes, f"Wrote {output}."])


def set_class_names_from_spec(calibrator: FittedCalibrator, spec: InputSpec) -> None:
    """Name a binary calibrator's positive class after `spec.positive`, unless that is a generic label like "yes"."""
    if spec.positive and not spec.classes and to_label_key(spec.positive) not in POSITIVE_LABELS:
        calibrator.set_classes(["other", spec.positive])


def _load_calibrator(path: Path) -> FittedCalibrator:
    kind, content = read_document(path)
    if kind != "calibrator":
        raise ValueError(f"{path} holds a saved {kind}, not a calibrator.")
    with wrap_decode_errors(path):
        return FittedCalibrator.restore(content)


def run_export(
    calibrator_path: Path,
    target: str,
    output: Path | None,
    prob: list[str] | None,
    dialect: DialectName | None,
    quote: Quote | None,
    dtype: FloatType | None,
    after: Path | None,
) -> None:
    """Export a saved calibrator to `target`, "onnx" or "sql". Without `output`, SQL goes to standard output."""
    calibrator = _load_calibrator(calibrator_path)
    if output is not None:
        check_output_path(output, [calibrator_path, after] if after else [calibrator_path])
    inapplicable_flags = (dialect, quote, prob) if target == "onnx" else (dtype, after)
    if any(inapplicable_flags):
        raise ValueError("--prob, --dialect and --quote are for SQL, and --dtype and --after for ONNX.")
    if target == "onnx":
        if output is None:
            raise ValueError("An ONNX model needs a file. Name it with -o.")
        calibrator.to_onnx(output, dtype=dtype, after=after)
    else:
        if not (columns := prob or calibrator.columns_):
            raise ValueError("Name the column of predictions with --prob.")
        names, sql_dialect = get_output_columns(calibrator), resolve_sql_dialect(dialect, quote)
        expressions = calibrator.build_sql_expressions(columns, sql_dialect)[-len(names) :]
        if len(names) > 1:
            aliases = map(sql_dialect.quote_identifier, names)
            expressions = [f"{sql} AS {alias}" for sql, alias in zip(expressions, aliases, strict=True)]
        if output is None:
            print(",\n".join(expressions))
            return
        write_text(output, ",\n".join(expressions) + "\n")
    print(to_printable(f"Wrote {output}."))


def _find_calibrator_columns(preview: TablePreview, calibrator: FittedCalibrator, spec: InputSpec) -> tuple[str, ...]:
    """Return the prediction columns, in the order of the calibrator's classes."""
    table, fit_columns, classes = preview.table, calibrator.columns_ or [], calibrator.score_classes_
    if fit_columns and not spec.prob:
        if set(map(to_column_key, fit_columns)) <= set(map(to_column_key, table.columns)):
            return tuple(table.find_column(name, "--prob") for name in fit_columns)
        if calibrator.n_features_in_ == 1:
            raise ValueError(
                f"{table.name} has no column {fit_columns[0]!r}, which the calibrator was fitted on. "
                "Name its predictions with --prob."
            )
    task_spec = replace(spec, task="multi-label" if calibrator.multi_label_ else None)
    columns = table.find_columns(spec.prob, "--prob") or find_score_columns(preview, task_spec)
    matches_by_name = len(columns) == 1 or match_names(columns, fit_columns) or match_names(columns, classes)
    classes_are_indices = list(map(str, classes)) == list(map(str, range(len(columns))))
    if matches_by_name or (spec.prob and len(fit_columns) < 2 and classes_are_indices):
        return tuple(columns[index] for index in calibrator.resolve_columns(columns))
    raise ValueError(
        f"The columns {format_list(columns)} do not match the calibrator's classes {format_list(classes)}. "
        "Name each after its class."
    )


def _check_stored_unit(preview: TablePreview, calibrator: FittedCalibrator, columns: tuple[str, ...]) -> None:
    """Raise if the scores look like probabilities, where the calibrator expects percentages or logits."""
    values = np.concatenate([*map(preview.get_finite_values, columns)])
    has_fitted_names = set(map(to_column_key, columns)) == set(map(to_column_key, calibrator.columns_ or ()))
    is_ambiguous = calibrator.unit_ == "percent" or (calibrator.logits and not has_fitted_names)
    if is_ambiguous and len(values) and values.min() >= 0 and 0 < values.max() <= 1:
        flag = "logits" if calibrator.logits else "percent"
        interpretations = [Interpretation("they are probabilities", {"probabilities": True})]
        if len(columns) == 1 or not calibrator.logits:
            interpretations.append(Interpretation("they are as in the fit", {flag: True}))
        raise AmbiguousInputError(
            f"The calibrator was fitted with --{flag}, but the values in {format_list(columns)} all lie from 0 to 1.",
            interpretations,
        )


def _build_apply_spec(
    table: InputTable, calibrator: FittedCalibrator, flags: InputSpec, are_probabilities: bool
) -> InputSpec:
    """Return the input specification of `flags`, completed from `table` and from the one that `calibrator` stores."""
    stored, has_unit_flag = calibrator.input_spec_ or InputSpec(), bool(flags.unit or flags.logits)
    if are_probabilities and has_unit_flag:
        raise ValueError(f"--probabilities and --{flags.unit or 'logits'} are mutually exclusive.")
    uses_stored_unit = not (has_unit_flag or are_probabilities)
    date_formats = {name: getattr(flags, name) or getattr(stored, name) for name in _DATE_FORMAT_FIELDS}
    spec = replace(flags, missing=(*stored.missing, *flags.missing), **date_formats)
    if uses_stored_unit:
        spec = replace(spec, unit=stored.unit, logits=calibrator.logits)
    spec = replace(spec, prob=_find_calibrator_columns(TablePreview(table, spec), calibrator, spec))
    if uses_stored_unit:
        _check_stored_unit(TablePreview(table, replace(spec, unit=None)), calibrator, spec.prob)
    if not flags.decimal:
        spec = replace(spec, decimal=stored.decimal, score_decimal=stored.score_decimal)
    spec = update_score_decimal(spec, (table.head[name] for name in spec.prob))
    # These maps preserve zeros, so a list of scores that is shorter than the stored classes can be padded.
    classes = stored.classes if isinstance(calibrator.map_, MaskedClassesMap | TemperatureMap) else ()
    features = tuple(table.find_column(name, "The calibrator's features") for name in calibrator.features_)
    spec = replace(spec, task="multi-label" if calibrator.multi_label_ else "classes")
    return replace(spec, classes=classes, features=features)


@dataclass(eq=False)
class _BatchCalibrator:
    """Calibrates a table batch by batch, and counts the rows with and without scores."""

    calibrator: FittedCalibrator
    table: InputTable
    spec: InputSpec
    output_names: list[str]
    n_calibrated: int = 0
    n_missing: int = 0
    first_missing_row: int = 0

    def _convert_scores(self, scores: Array) -> Array:
        """Return logits if the calibrator was fitted to logits, and otherwise probabilities."""
        if (logits := self.spec.logits) == self.calibrator.logits:
            return scores
        exclusive = not self.calibrator.multi_label_
        scores = check_scores(scores[:, 0] if scores.shape[1] == 1 else scores, logits=logits, exclusive=exclusive)
        if scores.ndim == 1 or not exclusive:
            return sigmoid(scores) if logits else logit(scores)
        with np.errstate(divide="ignore"):
            return softmax(scores) if logits else np.log(scores)

    def _parse_features(self, batch: pl.DataFrame) -> dict[str, Feature] | None:
        """Parse the feature columns, and update `spec` with any formats that this batch determines."""
        if (feature_map := self.calibrator.feature_map_) is None:
            return None
        features = {}
        for name, binning in zip(self.spec.features, feature_map.binnings, strict=True):
            features[binning.name], self.spec = parse_feature(batch[name], self.spec, binning)
        return features

    def compute_columns(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Return the columns `output_names` for `batch`, with nulls in the rows that lack a score."""
        with add_error_location(self.table, batch[ROW_NUMBER]):
            scores = parse_scores(batch, self.spec)
        has_scores = np.asarray(~np.isnan(scores).any(axis=1))
        missing_rows = batch[ROW_NUMBER].filter(~self.table.find_blank_lines(batch) & pl.Series(~has_scores))
        if len(missing_rows) and not self.n_missing:
            self.first_missing_row = missing_rows[0]
        self.n_calibrated += int(has_scores.sum())
        self.n_missing += len(missing_rows)
        probs = np.full((len(batch), len(self.output_names)), np.nan)
        if has_scores.any():
            with add_error_location(self.table, batch[ROW_NUMBER].filter(has_scores)):
                features = self._parse_features(batch.filter(has_scores))
                scores = self._convert_scores(scores[has_scores])
                calibrated = self.calibrator.calibrate_scores(scores, features=features)
                probs[has_scores] = calibrated[:, -len(self.output_names) :]
        return pl.DataFrame(probs, schema=self.output_names, orient="row").fill_nan(None)


def _write_calibrated_file(job: _BatchCalibrator, output: Path, keep_missing: bool) -> None:
    """Atomically write a copy of the table with the calibrated columns appended."""
    table, spec = job.table, job.spec
    is_delimited = output.suffix.lower() in (".csv", ".tsv", ".txt")
    has_decimal_comma = is_delimited and find_score_decimal(table.head[name] for name in spec.prob) == ","
    with (
        show_progress("Calibrating") as progress,
        replace_atomically(output) as temporary_path,
        translate_read_errors(table.name),
    ):

        def compute_columns(batch: pl.DataFrame, fraction: float) -> pl.DataFrame:
            progress(fraction)
            frame = job.compute_columns(batch)
            if has_decimal_comma:
                return frame.select(pl.all().cast(pl.String).str.replace(".", ",", literal=True))
            return frame

        table.write_copy(temporary_path, spec.columns, compute_columns)
        if job.n_missing and not keep_missing:
            raise AmbiguousInputError(
                f"Found {format_count(job.n_missing, 'row')} with no value in {format_list(spec.prob)} "
                f"(first at {table.format_location(job.first_missing_row)}). Fill them in, or keep them.",
                [Interpretation("leave their result empty", {"keep_missing": True})],
            )


def run_apply(
    model_path: Path, file: str, flags: ScoreFlags, output: Path, name: str, are_probabilities: bool, keep_missing: bool
) -> None:
    """Copy `file` to `output`, adding calibrated probabilities in columns whose names start with `name`."""
    calibrator, flag_spec = _load_calibrator(model_path), flags.build_spec()
    check_output_path(output, [*expand_paths([file]), model_path])
    if output.resolve().is_relative_to(Path(file).resolve()):
        raise ValueError(f"{output} would be read with the rest of {file} next time. Write it outside that directory.")
    options = build_read_options(flags, calibrator.input_spec_)
    options = replace(options, requested_columns=flags.prob or calibrator.columns_ or (), has_outcomes=False)
    table = open_table([file], options)
    spec = _build_apply_spec(table, calibrator, flag_spec, are_probabilities)
    output_names = get_output_columns(calibrator, name)
    if existing := [column for column in output_names if to_column_key(column) in map(to_column_key, table.columns)]:
        raise ValueError(f"{table.name} already has a column {existing[0]!r}. Choose another with --name.")
    job = _BatchCalibrator(calibrator, table, spec, output_names)
    try:
        _write_calibrated_file(job, output, keep_missing)
    except ValueError:
        table.check_last_row()  # If a final row of totals caused the error, report that instead.
        raise
    missing_note = f", leaving {job.n_missing:,} empty" if job.n_missing else ""
    class_note = f", the probability of {calibrator.score_classes_[1]!r}" if len(output_names) == 1 else ""
    summary = f"Calibrated {format_list(spec.prob, 10)} in {job.n_calibrated:,} rows{missing_note}."
    print(to_printable(f"{summary} Wrote {output} with {format_list(output_names, 10)}{class_note}."))
