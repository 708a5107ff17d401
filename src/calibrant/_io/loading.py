"""Entry points of the commands: opening a `Dataset`, and reducing it to a summary or a sample in bounded memory.

A monitor can receive predictions and labels in separate files, at different times. Each file is then opened as a
dataset of its own, with placeholder columns for what it lacks.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import polars as pl

from calibrant._data import CalibrationData
from calibrant._data.columns import iter_class_name_candidates
from calibrant._data.notions import TOP_LABEL, Notion
from calibrant._io.ambiguity import AmbiguousInputError, resolve_interpretations
from calibrant._io.dataset import Dataset, ProgressCallback, ReadPurpose, get_raw_columns
from calibrant._io.inference import infer_spec, resolve_column_names
from calibrant._io.inference.columns import PredictionColumns, find_score_columns, has_label_candidate
from calibrant._io.inference.preview import TablePreview
from calibrant._io.readers import open_joined_table, open_table, translate_read_errors
from calibrant._io.table import ROW_NUMBER, BatchIterator, InputTable, ReadOptions, to_column_key, to_column_keys
from calibrant._maps.input_spec import InputSpec
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.sampling import RESERVOIR_OVERALLOCATION, hash_input_samples
from calibrant._summary.summary import DataSummary, SummaryConfig, select_grids
from calibrant._utils.arrays import BLOCK_SIZE, Array, Label
from calibrant._utils.seeds import hash_uint64, make_rng
from calibrant._utils.text import format_list

# Above either limit, only sufficient statistics and a random sample are held in memory.
MAX_ROWS = 2_000_000
MAX_VALUES = 50_000_000


def _build_dataset(table: InputTable, spec: InputSpec, purpose: ReadPurpose, allows_models: bool = False) -> Dataset:
    """Implement `open_dataset` for a table that is already open."""
    # Among the fields in which interpretations differ, only `missing` changes the preview.
    get_preview = cache(lambda missing: TablePreview(table, replace(spec, missing=missing)))

    def infer_dataset(partial_spec: InputSpec) -> Dataset:
        with translate_read_errors(table.name):
            preview = get_preview(partial_spec.missing)
            complete_spec = infer_spec(preview, partial_spec, checks_design=purpose != "monitor")
        if complete_spec.task == "models" and not allows_models:
            raise ValueError("This command takes one model. Name its column with --prob.")
        return Dataset(preview, complete_spec, purpose)

    try:
        return infer_dataset(spec)
    except AmbiguousInputError as error:
        raise resolve_interpretations(spec, error, lambda candidate: infer_dataset(candidate).check_preview()) from None


def open_dataset(
    paths: Sequence[str],
    label_path: str | None,
    spec: InputSpec,
    options: ReadOptions,
    purpose: ReadPurpose,
    allows_models: bool,
) -> Dataset:
    """Open `paths` as one table, and complete `spec` from its first rows.

    Args:
        label_path: A separate file of outcomes to join, if any.
        allows_models: Whether the prediction columns may belong to several models.

    Raises:
        AmbiguousInputError: `spec` has several completions. Those in the error were checked against the first rows.
    """
    options = replace(options, requested_columns=spec.columns)
    table = open_table(paths, options)
    if label_path is not None:
        table = open_joined_table(table, label_path, spec.on, options)
    return _build_dataset(table, spec, purpose, allows_models)


class _ConstantColumnsTable(InputTable):
    """A table with additional constant columns, which replace any columns of the same name."""

    def __init__(self, table: InputTable, constants: Mapping[str, object]) -> None:
        self.name, self.notes = table.name, table.notes
        self._table = table
        self._constants = constants
        replaced_keys = to_column_keys(constants)
        self.file_columns = [name for name in table.columns if to_column_key(name) not in replaced_keys]
        self.header = [*self.file_columns, *constants]

    def _add_constants(self, batch: pl.DataFrame) -> pl.DataFrame:
        return self._table.drop_blank_lines(batch).with_columns(
            pl.lit(value, pl.String if value is None else None).alias(name) for name, value in self._constants.items()
        )

    @cached_property
    def head(self) -> pl.DataFrame:
        return self._add_constants(self._table.head).select(*self.columns, ROW_NUMBER)

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        for batch, fraction in self._table.iter_batches([name for name in columns if name not in self._constants]):
            yield self._add_constants(batch), fraction

    def format_location(self, row_number: int) -> str:
        return self._table.format_location(row_number)


def _has_label_columns(table: InputTable, spec: InputSpec) -> bool:
    try:
        return bool(table.find_columns(spec.label, "--label"))
    except ValueError:
        return False


def open_predictions(
    paths: Sequence[str], spec: InputSpec, options: ReadOptions, has_label_file: bool
) -> tuple[Dataset, bool]:
    """Open a monitor's predictions, whose outcomes may arrive later.

    Args:
        has_label_file: Whether the outcomes are known to arrive separately, so that no label column is inferred.

    Returns:
        The dataset, and whether the files have outcome columns. If not, every row is pending.
    """
    table = open_table(paths, replace(options, requested_columns=spec.columns))
    if _has_label_columns(table, spec):
        return _build_dataset(table, spec, "monitor"), True
    unlabeled = resolve_column_names(table, replace(spec, label=(), trials=None))
    preview = TablePreview(table, unlabeled)
    unlabeled = replace(unlabeled, prob=unlabeled.prob or find_score_columns(preview, unlabeled))
    predictions = PredictionColumns(preview, unlabeled)
    if not (spec.label or has_label_file) and has_label_candidate(predictions):
        return _build_dataset(table, spec, "monitor"), True
    if spec.pred:
        raise ValueError(f"With --pred, labels cannot come later than their predictions, and {table.name} has none.")

    label_names = [name for value in spec.label for name in value.split(",")]
    n_label_columns = predictions.n_scores if spec.task == "multi-label" else 1
    if len(label_names) < n_label_columns:
        label_names = [f"late label {index}" for index in range(n_label_columns)]
    if predictions.n_scores > 1 and spec.task != "multi-label":
        class_names = next(iter_class_name_candidates(unlabeled.prob), ()) if len(unlabeled.prob) > 1 else ()
        unlabeled = replace(unlabeled, task="classes", classes=spec.classes or tuple(class_names))
    table = _ConstantColumnsTable(table, dict.fromkeys([*label_names, spec.trials] if spec.trials else label_names))
    return _build_dataset(table, replace(unlabeled, label=tuple(label_names), trials=spec.trials), "monitor"), False


def open_labels(path: str, spec: InputSpec, options: ReadOptions, n_classes: int) -> Dataset:
    """Open a file of ids and outcomes, for predictions that were read with `spec`. The scores are placeholders."""
    if spec.pred:
        raise ValueError("With --pred, labels cannot come later than their predictions. Send those rows again.")
    id_name = str(spec.on or spec.id)
    table = open_table([path], replace(options, requested_columns=[id_name, *spec.label], sheet=None, has_header=None))
    id_name = table.find_column(id_name, "--on")
    # The placeholder probabilities increase with the class index, so that they do not resemble ranked scores.
    probs = [rank / sum(range(n_classes + 1)) for rank in range(1, n_classes + 1)]
    constants: dict[str, object] = {spec.prob[0]: probs[0] if spec.task == "binary" else probs}
    if len(spec.prob) > 1:
        constants = dict(zip(spec.prob, probs, strict=True))
    extended_table = _ConstantColumnsTable(table, constants)
    extended_table.outcome_columns = [name for name in extended_table.file_columns if name != id_name]
    label_spec = replace(spec, id=id_name, time=None, by=(), weight=None, cluster=(), unit=None, logits=False)
    label_spec = replace(label_spec, label=spec.label if _has_label_columns(table, spec) else ())
    dataset = _build_dataset(extended_table, label_spec, "monitor")
    if dataset.spec.prob != spec.prob:
        raise ValueError(
            f"The labels in {table.name} make {dataset.spec.prob[-1]!r} the positive class, but the predictions were "
            f"read in the order {format_list(spec.prob)}. Start again with --classes and --positive."
        )
    return dataset


def _compute_max_rows(dataset: Dataset, n_scores: int) -> int:
    """Return the number of rows to hold in memory, if each has `n_scores` predictions."""
    return min(MAX_ROWS, MAX_VALUES // (n_scores + 2 * len(dataset.spec.features)))


def summarize_dataset(
    dataset: Dataset, get_notions: Callable[[CalibrationData], Iterable[Notion]], seed: int, progress: ProgressCallback
) -> dict[Label, DataSummary]:
    """Read `dataset` in one pass, and return the summary of each model.

    Args:
        get_notions: Given the first batch, returns the notions of calibration for which statistics are accumulated.
            Per-group statistics use the first notion.
    """
    summaries: dict[Label, DataSummary] = {}
    for models in dataset.read_batches(progress):
        for name, data in models.items():
            if name in summaries:
                summaries[name] = summaries[name].add_batch(data)
                continue
            max_rows = _compute_max_rows(dataset, data.n_classes * len(models))
            notions = list(get_notions(data))
            grids = select_grids(notions, data.n_classes)
            reservoir_size = int(max_rows / RESERVOIR_OVERALLOCATION)
            group_notion = notions[0] if notions else TOP_LABEL
            config = SummaryConfig(seed, max_rows, grids, reservoir_size=reservoir_size, group_notion=group_notion)
            summaries[name] = DataSummary.from_batch(data, config)
    return summaries


def _hash_file_rows(data: CalibrationData) -> tuple[Array, Array]:
    """Return a content hash of each file row in a batch, shape (n_rows,), and each sample's row, shape (n_samples,)."""
    features = pl.DataFrame()
    if data.provenance.extra_columns:
        features = get_raw_columns(data).select(pl.selectors.starts_with("feature "))
    return hash_input_samples(data, [features.hash_rows().to_numpy()] if features.width else [])


def _compute_max_samples(data: CalibrationData) -> int:
    """Return an upper bound on `data.n_samples` that does not depend on how counts were split among folds."""
    freq_weights, row_indices = data.sampling.freq_weights, data.provenance.input_indices
    if freq_weights is None or row_indices is None:
        return data.n_samples
    # The count of one class in one row is split into at most `N_FOLDS` consecutive samples.
    starts = np.flatnonzero(np.diff(row_indices * data.n_classes + data.labels, prepend=-1))
    return int(np.minimum(np.ceil(np.add.reduceat(freq_weights, starts)), N_FOLDS).sum())


def _sample_hashes(sorted_hashes: Array, fraction: float, seed: int) -> tuple[Array, Array]:
    """Select each row with probability `fraction`, as a function of its hash and its rank among equal hashes.

    Returns:
        The distinct selected hashes in ascending order, and the number of rows selected with each.
    """
    salt = np.uint64(make_rng(seed, "sample").bit_generator.random_raw())
    selected = []
    for start in range(0, len(sorted_hashes), BLOCK_SIZE):
        block = np.asarray(sorted_hashes[start : start + BLOCK_SIZE])
        indices = np.arange(len(block))
        run_starts = np.maximum.accumulate(np.where(np.diff(block, prepend=block[0]) != 0, indices, 0))
        ranks = indices - run_starts
        ranks[run_starts == 0] += start - sorted_hashes.searchsorted(block[0])  # The run may begin in an earlier block.
        uniform_keys = hash_uint64(hash_uint64(block + salt) + ranks.astype(np.uint64))
        selected.append(block[uniform_keys < fraction * 2**64])
    return np.unique(np.concatenate(selected), return_counts=True)


def _select_rows(data: CalibrationData, hashes: Array, quotas: Array) -> CalibrationData:
    """Return up to `quotas[i]` rows with the hash `hashes[i]` from a batch, and decrement `quotas` in place."""
    row_hashes, row_indices = _hash_file_rows(data)
    order = np.argsort(row_hashes)
    sorted_hashes = row_hashes[order]
    hash_indices = hashes.searchsorted(sorted_hashes).clip(max=len(hashes) - 1)
    matches = np.flatnonzero(hashes[hash_indices] == sorted_hashes)
    hash_indices = hash_indices[matches]
    ranks = np.arange(len(hash_indices)) - hash_indices.searchsorted(hash_indices)
    is_within_quota = ranks < quotas[hash_indices]
    np.subtract.at(quotas, hash_indices[is_within_quota], 1)
    is_selected = np.zeros(len(row_hashes), bool)
    is_selected[order[matches[is_within_quota]]] = True
    mask = is_selected[row_indices]
    return data.take(np.flatnonzero(mask)).replace_input_indices(row_indices[mask])


def _concatenate_row_indices(batches: Sequence[CalibrationData]) -> Array:
    """Return the input row of each sample, with an offset for each batch that keeps the batches' rows distinct."""
    arrays, offset = [], np.intp(0)
    for data in batches:
        indices = np.arange(data.n_samples) if data.provenance.input_indices is None else data.provenance.input_indices
        arrays.append(indices + offset)
        offset += indices.max(initial=0) + 1
    return np.concatenate(arrays)


def read_fit_data(dataset: Dataset, seed: int, progress: ProgressCallback) -> tuple[CalibrationData, int]:
    """Read the data on which to fit a calibrator: all rows, or a random sample that does not depend on their order.

    A file that exceeds the memory limits is read twice. The first pass writes an 8-byte hash of each row to a
    temporary file, and the second pass collects the rows whose hashes were sampled.

    Returns:
        The data, and the number of observations in the entire file.
    """

    def iter_batches(source: Dataset) -> Iterator[CalibrationData]:
        return (data for models in source.read_batches(progress) for data in models.values())

    batches: list[CalibrationData] = []
    n_samples = n_observations = 0
    with tempfile.TemporaryFile() as hash_file:
        for data in iter_batches(dataset):
            batches.append(data)
            n_samples += _compute_max_samples(data)
            n_observations += data.sampling.n_observations
            max_rows = _compute_max_rows(dataset, data.n_classes)
            while n_samples > max_rows and batches:
                hash_file.write(_hash_file_rows(batches.pop())[0].tobytes())
        if not batches:
            hash_file.flush()
            row_hashes = np.memmap(hash_file, np.uint64, "r+")
            row_hashes.sort()
            hashes, quotas = _sample_hashes(row_hashes, max_rows / RESERVOIR_OVERALLOCATION / n_samples, seed)
            batches = [_select_rows(data, hashes, quotas) for data in iter_batches(dataset.create_unread_copy())]
    sample = DataSummary.from_data(CalibrationData.concatenate(batches), seed).sample
    return sample.replace_input_indices(_concatenate_row_indices(batches)), n_observations
