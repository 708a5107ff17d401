"""Reading files as batches, for the commands that run repeatedly on new data: `monitor` and `update`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from calibrant._cli.common import show_progress
from calibrant._data import CalibrationData
from calibrant._data.columns import to_label_key
from calibrant._data.outcomes import LabeledSamples
from calibrant._data.times import NO_TIMES, convert_times, validate_times
from calibrant._io.dataset import Dataset, add_error_location, get_raw_columns
from calibrant._io.readers import FILE_ROW_STRIDE, expand_paths
from calibrant._io.table import ROW_NUMBER, to_column_key
from calibrant._maps.input_spec import InputSpec
from calibrant._monitoring.batch import ArrivedOutcomes, MonitorBatch, PredictionArrays, SourceFile, hash_ids
from calibrant._monitoring.counted_files import hash_file_identity
from calibrant._utils.arrays import split_by_code

# The fields of a spec that determine which quantity is read. The others only describe a file's format, and may change.
_SEMANTIC_SPEC_FIELDS = (
    *("prob", "unit", "logits", "label", "pred", "positive", "event_if"),
    *("outcome", "trials", "weight", "by", "cluster", "time"),
)


def parse_time_flag(text: str | None) -> str | float | None:
    """Convert `text` to a float if it is a decimal number. A date is returned unchanged."""
    return float(text) if text and text.removeprefix("-").replace(".", "", 1).isdecimal() else text


def merge_specs(stored: InputSpec | None, flag_spec: InputSpec, resets_unit: bool) -> InputSpec:
    """Override the fields of `stored` that `flag_spec` specifies, and clear the fields that depended on them.

    Args:
        stored: The spec of earlier runs, if any.
        flag_spec: The spec of this run's flags.
        resets_unit: Whether --prob without a unit flag means probabilities, rather than the stored unit.
    """
    if flag_spec.duration or flag_spec.survival:
        raise ValueError("This command cannot allow for censoring, so it takes neither --duration nor --survival.")
    if stored is None:
        return flag_spec
    if flag_spec.prob or flag_spec.classes:
        task = stored.task if stored.task == "multi-label" else None
        stored = replace(stored, prob=(), task=task, classes=(), label=stored.label if len(stored.label) == 1 else ())
    if flag_spec.decimal:
        stored = replace(stored, score_decimal=None)
    if flag_spec.unit or flag_spec.logits or (flag_spec.prob and resets_unit):
        stored = replace(stored, unit=None, logits=False)
    merged = replace(stored, **flag_spec.get_specified_fields())
    return replace(merged, missing=tuple(dict.fromkeys(stored.missing + flag_spec.missing)))


def check_compatible_specs(path: Path, stored: InputSpec, spec: InputSpec, hint: str) -> None:
    """Raise ValueError, ending in `hint`, if `spec` reads a different quantity than the spec `stored` at `path`."""
    for name in _SEMANTIC_SPEC_FIELDS:
        old, new = getattr(stored, name), getattr(spec, name)
        is_first_label = name == "label" and not old
        is_same_class = name == "positive" and to_label_key(old or 1) == to_label_key(new or 1)
        if to_column_key(str(old)) != to_column_key(str(new)) and not (is_first_label or is_same_class):
            raise ValueError(f"{path} was started with {name.replace('_', '-')} {old!r}, not {new!r}. {hint}")


def group_paths(paths: Sequence[str], is_one_table: bool) -> list[list[str]]:
    """Return the paths of each table to read. A directory is one table, since its paths may hold partition keys."""
    if paths and (is_one_table or any(Path(path).is_dir() for path in paths)):
        return [list(paths)]
    return [[path] for path in expand_paths(paths)]


def _list_source_files(paths: Sequence[str], row_numbers: pl.Series) -> list[SourceFile]:
    files = expand_paths(paths)
    rows_by_file = split_by_code(row_numbers.to_numpy() // FILE_ROW_STRIDE)
    return [SourceFile(files[index], hash_file_identity(files[index]), rows) for index, rows in rows_by_file.items()]


def read_batch(dataset: Dataset, paths: Sequence[str] = ()) -> tuple[MonitorBatch, pl.Series]:
    """Read all rows of a dataset that was opened with the purpose "monitor".

    Args:
        dataset: The open dataset.
        paths: The paths that it was opened from, if the batch should list its `files`.

    Returns:
        A batch with one prediction per row, and the number of each of those rows in the table.
    """
    with show_progress("Reading") as progress:
        chunks = (chunk for models in dataset.read_batches(progress) for chunk in models.values())
        data = CalibrationData.concatenate(list(chunks))
    frame, spec, sampling = get_raw_columns(data), dataset.spec, data.sampling
    # A row with counts or soft labels is read as consecutive samples, one for each label.
    is_first = np.diff(frame[ROW_NUMBER].to_numpy(), prepend=-1) != 0
    rows = frame.filter(is_first)

    times, time_type = convert_times(validate_times(dataset.parse_times(data))[is_first]) if spec.time else NO_TIMES
    weights = sampling.weights if spec.weight else None
    if weights is not None and sampling.freq_weights is not None:
        weights = weights / sampling.freq_weights
    predictions = PredictionArrays(data.scores, None, weights, sampling.cluster_keys, data.groups).take(is_first)
    predictions = replace(predictions, times=times)

    has_outcome = frame["has_outcome"].to_numpy()
    labeled = data.take(np.flatnonzero(has_outcome))
    indices = (np.cumsum(is_first) - 1)[has_outcome]
    observed = LabeledSamples(
        labeled.labels, indices, labeled.sampling.freq_weights, classes=data.classes, label_mask=labeled.label_mask
    )
    outcomes = ArrivedOutcomes(observed, has_outcome[is_first])
    with add_error_location(dataset.table, rows[ROW_NUMBER]):
        id_hashes = hash_ids(rows["id"]) if spec.id else None
    files = _list_source_files(paths, rows[ROW_NUMBER]) if paths else []
    batch = MonitorBatch(predictions, outcomes, time_type, data.is_multi_label, dataset.group_encoder.names)
    return replace(batch, id_hashes=id_hashes, files=files), rows[ROW_NUMBER]
