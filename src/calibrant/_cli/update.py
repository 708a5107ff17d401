"""The `calibrant update` command."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from filelock import FileLock

from calibrant._calibration.online import OnlineCalibrator
from calibrant._cli.batches import check_compatible_specs, group_paths, merge_specs, parse_time_flag, read_batch
from calibrant._cli.common import build_read_options, check_output_path, list_input_paths
from calibrant._cli.fit import set_class_names_from_spec
from calibrant._cli.flags import InputFlags
from calibrant._io.loading import open_dataset
from calibrant._loading import load
from calibrant._maps.input_spec import InputSpec
from calibrant._monitoring.batch import MonitorBatch, build_labeled_data
from calibrant._monitoring.counted_files import DeduplicationIndex, OverlapError, skip_counted_files
from calibrant._storage.schema import from_fields, to_fields
from calibrant._utils.text import format_count, to_printable


def _is_fitted(calibrator: OnlineCalibrator) -> bool:
    return hasattr(calibrator, "map_")


def _fit_batch(calibrator: OnlineCalibrator, batch: MonitorBatch, spec: InputSpec) -> int:
    """Update `calibrator` with the labeled samples of `batch`, and return their number."""
    data = build_labeled_data(batch.predictions, batch.outcomes, spec.logits)
    if not data.n_samples:
        return 0
    was_fitted = _is_fitted(calibrator)
    keeps_class_names = was_fitted and data.is_binary and not spec.classes
    classes = np.array(calibrator.score_classes_) if keeps_class_names else batch.outcomes.observed.classes
    times = None if batch.predictions.times is None else batch.predictions.times[data.provenance.input_indices]
    calibrator.set_params(logits=spec.logits, notion="multi-label" if data.is_multi_label else "full")
    calibrator.partial_fit_data(replace(data, classes=classes), times, batch.time_type).set_input_spec(spec)
    if not was_fitted:
        set_class_names_from_spec(calibrator, spec)
    return data.sampling.n_observations


def _fit_files(
    calibrator: OnlineCalibrator, path: Path, files: list[str], flags: InputFlags, flag_spec: InputSpec, is_late: bool
) -> list[str]:
    """Update the `calibrator` from `path` with those of `files` that are new to it. Return the lines to print."""
    file_index = cast(DeduplicationIndex, from_fields(calibrator.counted_files_) or DeduplicationIndex())
    notes = []
    n_fitted = n_skipped = n_unlabeled = 0
    for paths in group_paths(files, is_one_table=bool(flags.labels)):
        stored_spec = calibrator.input_spec_
        spec = merge_specs(stored_spec, flag_spec, resets_unit=False)
        dataset = open_dataset(paths, flags.labels, spec, build_read_options(flags, stored_spec), "monitor", False)
        batch, row_numbers = read_batch(dataset, paths)
        spec, notes = dataset.spec, dataset.notes
        if stored_spec:
            check_compatible_specs(path, stored_spec, spec, "To change it, start another calibrator.")
        elif _is_fitted(calibrator) and calibrator.logits != spec.logits:
            raise ValueError(f"{path} was started with logits {calibrator.logits}, not {spec.logits}.")
        file_index, batch = skip_counted_files(file_index, batch, batch.outcomes.has_outcome, spec.logits, is_late)
        n_skipped += len(row_numbers) - batch.n_predictions
        n_unlabeled += int(np.count_nonzero(~batch.outcomes.has_outcome))
        n_fitted += _fit_batch(calibrator, batch, spec)
    calibrator.counted_files_ = to_fields(file_index)

    summary = f"Learned from {format_count(n_fitted, 'row')}."
    if n_skipped:
        summary += f" Skipped {format_count(n_skipped, 'row')} of files that it had before."
    if n_unlabeled:
        summary += f" Left out {format_count(n_unlabeled, 'row')} without a label."
    return [summary, *notes]


def run_update(
    path: Path, files: list[str], flags: InputFlags, time: str | None, notion: str, is_late: bool, now: str | None
) -> None:
    """Update or create the online calibrator at `path`. `app.update` documents the arguments."""
    check_output_path(path, list_input_paths(files, flags))
    flags = flags.resolve_label_file()
    with FileLock(f"{path}.lock"):
        calibrator = load(path, kind=OnlineCalibrator) if path.exists() else OnlineCalibrator()
        try:
            lines = _fit_files(calibrator, path, files, flags, flags.build_spec(notion, time=time), is_late)
        except OverlapError as error:
            hint = "Send each row once, with --time. If all rows are new and their labels arrived late, pass --late."
            raise ValueError(f"{error}. {hint}") from None
        if not _is_fitted(calibrator):
            raise ValueError(f"There is no {path} yet, and no row with a label to start it with.")
        if (forecast_time := parse_time_flag(now)) is not None:
            calibrator = calibrator.forecast(forecast_time)
        calibrator.save(path)
    print("\n".join(map(to_printable, [*lines, f"Wrote {path}."])))
