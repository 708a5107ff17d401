"""The `calibrant monitor` command."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from filelock import FileLock

from calibrant._cli.batches import check_compatible_specs, group_paths, merge_specs, parse_time_flag, read_batch
from calibrant._cli.common import build_read_options, check_output_path, list_input_paths
from calibrant._cli.fit import set_class_names_from_spec
from calibrant._cli.flags import InputFlags
from calibrant._data.columns import match_names, to_casefolded
from calibrant._data.scores import check_scores, count_classes
from calibrant._io.columns import parse_scores
from calibrant._io.dataset import Dataset, add_error_location
from calibrant._io.loading import open_dataset, open_labels, open_predictions
from calibrant._io.readers import EmptyTableError, translate_read_errors
from calibrant._io.table import ROW_NUMBER, InputTable, to_column_key
from calibrant._loading import load
from calibrant._maps.input_spec import InputSpec
from calibrant._monitoring.batch import MonitorBatch
from calibrant._monitoring.counted_files import DeduplicationIndex, OverlapError
from calibrant._monitoring.monitor import Monitor, MonitorEngine, RawScoresError, get_engine
from calibrant._monitoring.state import IdLabels
from calibrant._storage.document import is_database
from calibrant._storage.schema import to_fields
from calibrant._utils import limits
from calibrant._utils.arrays import Array
from calibrant._utils.atomic import remove_abandoned_files, replace_atomically
from calibrant._utils.text import format_list, to_printable

_RESTART_HINT = "To change it, pass --restart or start another state file."
_OUTCOME_SPEC_FIELDS = "classes", "positive", "event_if", "outcome", "trials"


@dataclass(frozen=True)
class MonitorArguments:
    """The command's arguments, which `app.monitor` documents.

    Attributes:
        spec_fields: Keyword arguments of `InputFlags.build_spec`.
        monitor_options: Keyword arguments of `Monitor`, with None for a flag that was not passed.
    """

    state_path: Path
    files: list[str]
    flags: InputFlags
    spec_fields: Mapping[str, Any]
    monitor_options: Mapping[str, float | None]
    raw_columns: list[str]
    now: str | None
    restart: bool
    since: str | None
    stack: bool


def _read_raw_scores(table: InputTable, raw_spec: InputSpec, row_numbers: pl.Series) -> Array:
    """Read and validate the score columns of `raw_spec` in the rows with `row_numbers`."""
    is_exclusive = raw_spec.task != "multi-label"
    chunks = []
    with translate_read_errors(table.name):
        for frame, _ in table.iter_batches(raw_spec.prob):
            rows = frame.filter(frame[ROW_NUMBER].is_in(row_numbers.implode()))
            if len(rows):
                with add_error_location(table, rows[ROW_NUMBER], "--raw: "):
                    scores = parse_scores(rows, raw_spec)
                    scores = scores[:, 0] if scores.shape[1] == 1 else scores
                    chunks.append(check_scores(scores, logits=raw_spec.logits, exclusive=is_exclusive))
    return np.concatenate(chunks)


class _InputReader:
    """Reads the files of one run consistently with those of earlier runs. It does not modify the engine.

    Attributes:
        spec: The monitor's input spec, updated with each file that is read.
        raw_spec: The same for the raw scores.
        batches: The predictions read so far.
        last_location: The table and the row numbers of the last batch, for error messages.
        notes: How the columns were interpreted, for the user.
    """

    def __init__(self, args: MonitorArguments, engine: MonitorEngine) -> None:
        self.spec, self.raw_spec = engine.input_spec, engine.raw_spec
        self.batches: list[MonitorBatch] = []
        self.last_location: tuple[InputTable, pl.Series] | None = None
        self.notes: list[str] = []
        self._args, self._state = args, engine.state
        self._flags = args.flags.resolve_label_file()
        self._flag_spec = self._flags.build_spec(**args.spec_fields)
        self._group_names = {to_casefolded(name): name for name in engine.state.group_names}

    @property
    def _has_samples(self) -> bool:
        return bool(self._state.has_samples or self.batches)

    @property
    def _has_late_labels(self) -> bool:
        """Whether --labels is matched by id with all stored predictions, rather than joined with this run's files."""
        spec = self._merge_specs()
        return bool(self._flags.labels and spec.id and not (spec.pred and self._args.files))

    def _merge_specs(self) -> InputSpec:
        spec = merge_specs(self.spec, self._flag_spec, resets_unit=not self._has_samples)
        return replace(spec, id=spec.id or spec.on)

    def _check_compatible(self, stored: InputSpec, spec: InputSpec) -> None:
        check_compatible_specs(self._args.state_path, stored, spec, _RESTART_HINT)

    def _find_raw_spec(self, dataset: Dataset) -> InputSpec | None:
        """Return the spec of the raw scores. After --fit, they default to the columns that were monitored before."""
        table, previous = dataset.table, self.raw_spec or self.spec
        names = table.find_columns(self._args.raw_columns, "--raw")
        if previous and not names:
            is_recalibrated = self._state.calibrator_status != "none" and previous.prob != dataset.spec.prob
            if self.raw_spec or is_recalibrated:
                names = [table.find_column(name, "The raw scores (name others with --raw)") for name in previous.prob]
        if not names:
            return None
        if previous and set(map(to_column_key, names)) == set(map(to_column_key, previous.prob)):
            return replace(previous, prob=tuple(table.find_column(name, "--raw") for name in previous.prob))
        order = match_names(names, dataset.spec.classes) or range(len(names))
        return replace(dataset.spec, prob=tuple(names[index] for index in order))

    def _read_table(self, paths: list[str]) -> None:
        spec = self._merge_specs()
        options = build_read_options(self._flags, self.spec)
        if spec.id and (self._has_late_labels or not self._flags.labels):
            dataset, has_labels = open_predictions(paths, spec, options, self._has_late_labels)
        else:
            dataset, has_labels = open_dataset(paths, self._flags.labels, spec, options, "monitor", False), True
        raw_spec = self._find_raw_spec(dataset)
        batch, row_numbers = read_batch(dataset, paths)
        if has_labels:
            spec, self.notes = dataset.spec, dataset.notes
        else:
            spec = replace(dataset.spec, label=spec.label, classes=spec.classes)
            self.notes = [f"Predictions from {format_list(spec.prob, 10)}, without outcomes."]
        if self.spec and self._has_samples:
            self._check_compatible(self.spec, spec)
            if self.raw_spec and raw_spec:
                self._check_compatible(self.raw_spec, replace(self.raw_spec, prob=raw_spec.prob))

        if raw_spec:
            raw_scores = _read_raw_scores(dataset.table, raw_spec, row_numbers)
            if raw_scores.shape != batch.predictions.scores.shape:
                raise ValueError(f"--raw must have the classes of --prob; got {format_list(raw_spec.prob)}.")
            predictions = replace(batch.predictions, raw_scores=raw_scores)
            batch = replace(batch, predictions=predictions, has_raw_logits=raw_spec.logits)
            self.notes.append(f"Raw scores from {format_list(raw_spec.prob, 10)}.")
        # Group names are case-insensitive, and keep the case of their first occurrence.
        group_names = [self._group_names.setdefault(to_casefolded(name), name) for name in batch.group_names]
        self.batches.append(replace(batch, group_names=group_names))
        self.spec, self.raw_spec = spec, raw_spec
        self.last_location = dataset.table, row_numbers

    def read_predictions(self) -> None:
        """Fill `batches`. Without ids each file is its own batch, so that the other files do not affect its hashes."""
        for paths in group_paths(self._args.files, is_one_table=bool(self._flags.labels or self._merge_specs().id)):
            self._read_table(paths)

    def read_labels(self) -> IdLabels | None:
        """Return the labels in --labels that are matched by id, or None if there are none."""
        if not self._has_late_labels:
            if self._flags.labels and not self._args.files:
                raise ValueError("--labels without predictions requires an id column. Name it with --on.")
            return None
        if self.spec is None or not (self.batches or self._state.id_counts):
            path = self._args.state_path
            raise ValueError(f"{path} has no predictions with ids yet. Name their files too, with --id.")
        if self.batches:
            n_classes = count_classes(self.batches[0].predictions.scores)
        else:
            n_classes = len(self._state.get_id_schema().classes)
        spec = replace(self._merge_specs(), prob=self.spec.prob, task=self.spec.task)
        try:
            dataset = open_labels(str(self._flags.labels), spec, build_read_options(self._flags, self.spec), n_classes)
            batch, _ = read_batch(dataset)
        except EmptyTableError:  # no label has arrived yet
            return None

        updated = replace(self.spec, on=spec.on, **{name: getattr(dataset.spec, name) for name in _OUTCOME_SPEC_FIELDS})
        if self.spec.label and self._state.e_process:
            self._check_compatible(self.spec, updated)
        self.spec = replace(updated, label=self.spec.label or dataset.spec.label)
        source_note = f"Outcomes from {format_list(dataset.spec.label, 10)} in {dataset.table.name}."
        self.notes += [source_note, *dataset.notes[1:]]
        assert batch.id_hashes is not None
        return batch.id_hashes, batch.outcomes


def _open_monitor(args: MonitorArguments) -> Monitor:
    """Open the saved monitor, or create one. A later run may repeat its options, but not change them."""
    path = args.state_path
    options: dict[str, Any] = {name: value for name, value in args.monitor_options.items() if value is not None}
    if not path.exists():
        if not args.files:
            raise ValueError(f"There is no {path} yet. Name the files to start it with.")
        return Monitor(**options)
    monitor = Monitor.open_database(path, in_place=True) if is_database(path) else load(path, kind=Monitor)
    for name, value in options.items():
        if getattr(monitor, name) != value:
            stored = f"{name.replace('_', '-')} {getattr(monitor, name)}"
            raise ValueError(f"{path} was started with {stored}, not {value}. To change it, start another state file.")
    return monitor


def _update_monitor(monitor: Monitor, args: MonitorArguments) -> list[str]:
    """Restart the monitor if requested, and add the input files. Return the notes on how they were read."""
    if args.restart:
        monitor.restart(since=parse_time_flag(args.since))
    engine = get_engine(monitor)
    reader = _InputReader(args, engine)
    reader.read_predictions()
    labels = reader.read_labels()
    if reader.batches and reader.spec:
        if engine.state.has_samples and monitor.logits != reader.spec.logits:
            raise ValueError(f"{args.state_path} was started with logits {monitor.logits}. {_RESTART_HINT}")
        monitor.logits = reader.spec.logits
        monitor.notion = "multi-label" if reader.spec.task == "multi-label" else "full"
    engine.input_spec, engine.raw_spec = reader.spec, reader.raw_spec

    now = parse_time_flag(args.now)
    try:
        if reader.last_location:
            with add_error_location(*reader.last_location):
                engine.update(monitor, reader.batches, labels, now)
        elif labels or (now is not None and engine.state.id_counts):  # --now alone can make stored labels mature
            engine.update(monitor, [], labels, now)
    except OverlapError as error:
        raise ValueError(
            f"{error}. To count each row once, name a unique id column with --id. Without one, send only new rows, "
            "with --time, and pass files that share their times as one directory."
        ) from None
    return reader.notes


def _write_calibrator(monitor: Monitor, args: MonitorArguments, path: Path) -> None:
    try:
        calibrator = monitor.calibrator(stack=args.stack)
    except RawScoresError:
        raise ValueError(
            f"{args.state_path} wrote a calibrator before its restart, so its scores may no longer be raw. Name the "
            "raw scores with --raw after each restart. To calibrate the scores as given, pass --stack."
        ) from None
    engine = get_engine(monitor)
    spec, state = engine.raw_spec or engine.input_spec, engine.state
    # With many classes the calibrator takes the top-label confidence, which the spec does not describe.
    if spec and len(calibrator.classes_) == max(len(spec.classes), 2):
        calibrator.set_input_spec(replace(spec, id=None, on=None, by=()))
        set_class_names_from_spec(calibrator, spec)
    # Mark the monitored period as counted, so that `calibrant update` continues after it.
    if state.e_process and state.schema and state.schema.time_type != "batches":
        end_time = max(window.end for window in state.e_process.history)
        calibrator.counted_files_ = to_fields(DeduplicationIndex(intervals=np.array([[-np.inf, end_time]])))
    calibrator.save(path)


def _write_plot(monitor: Monitor, path: Path) -> None:
    """Save the plots that have data. If neither has, no file is written."""
    from matplotlib.figure import Figure

    plot_functions = [monitor.plot] if monitor.n else []
    if get_engine(monitor).state.score_windows:
        plot_functions.append(monitor.plot_scores)
    if not plot_functions:
        return
    figure = Figure((6.8, 1 + 2.3 * len(plot_functions)), layout="constrained")
    axes = figure.subplots(len(plot_functions), sharex=True, squeeze=False)[:, 0]
    for plot, ax in zip(plot_functions, axes, strict=True):
        plot(ax)
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=130)


def _check_arguments(args: MonitorArguments, plot_path: Path | None, fit_path: Path | None) -> None:
    input_paths = list_input_paths(args.files, args.flags)
    output_paths = [path for path in (args.state_path, plot_path, fit_path) if path]
    if len({path.resolve() for path in output_paths}) < len(output_paths):
        raise ValueError("STATE, --plot and --fit must be different files.")
    for path in output_paths:
        check_output_path(path, input_paths)
    if fit_path and args.restart:
        raise ValueError("--restart clears the rows that --fit needs. Run with --fit first.")
    if args.since and not args.restart:
        raise ValueError("--since requires --restart.")
    if plot_path:
        limits.check_choice(plot_path.suffix.lower(), "The plot's extension", (".png", ".svg", ".pdf"))


def run_monitor(args: MonitorArguments, as_json: bool, plot_path: Path | None, fit_path: Path | None) -> int:
    """Update the saved monitor, print its status and return the exit status. Invalid input changes no file."""
    _check_arguments(args, plot_path, fit_path)
    with FileLock(f"{args.state_path}.lock"):
        remove_abandoned_files(args.state_path)
        monitor = _open_monitor(args)
        engine = get_engine(monitor)
        initial_state, has_database = engine.state, engine.store is not None
        with engine.open_transaction():
            notes = _update_monitor(monitor, args)
            if fit_path and monitor.alarm:
                _write_calibrator(monitor, args, fit_path)
            if plot_path:
                _write_plot(monitor, plot_path)
            # A database that is modified in place must commit its records and its document together.
            if has_database and engine.state is not initial_state:
                monitor.save(args.state_path)
        # Any other state is written after the transaction, because SQLite cannot copy a database during one.
        if not has_database and engine.state is not initial_state:
            monitor.save(args.state_path)

    if as_json:
        print(json.dumps(monitor.to_dict(), indent=2))
    else:
        if monitor.alarm:
            advice = "Add --fit calibrator.json for a calibrator."
            advice = f"Wrote {fit_path}, a calibrator of the raw scores." if fit_path else advice
            notes = [f"{advice} After a fix, pass --restart.", *notes]
        print("\n".join(map(to_printable, [monitor.status, *notes])))
    return int(monitor.alarm)
