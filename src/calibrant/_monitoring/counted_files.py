"""Deduplication of input files that have no id column.

A file is matched as a whole, never row by row, because equal rows may be distinct observations. A file that has been
counted is skipped, and one that may repeat only some counted rows is rejected. With times, a partial repeat is detected
by overlapping time ranges. Without times, it is detected by a sketch: a sample of outcomes that are too improbable to
recur by coincidence. A sketch can cause a file to be rejected, but never to be skipped.
"""

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from calibrant._data.columns import compute_cluster_keys
from calibrant._data.times import assign_time_steps
from calibrant._monitoring.batch import MonitorBatch, build_labeled_data
from calibrant._storage.schema import saved_as
from calibrant._summary.losses import compute_sample_losses
from calibrant._utils.arrays import Array, split_by_code
from calibrant._utils.seeds import hash_uint64

_MIN_DUPLICATE_LOG_LOSS = 14.0  # outcomes with a higher total log loss recur with a probability below 1e-6
_MIN_RUN_LOG_LOSS = 35.0  # higher, because a run is compared at every offset of a file
_N_SKETCH_ROWS = 128
_MAX_SKETCHES = 8
_MAX_INDEX_ENTRIES = 20_000  # beyond this, the oldest entries are dropped and the oldest time ranges merged
_MAX_DAYS_PER_FILE = 4000  # a file with more days gets a single entry
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


class OverlapError(ValueError):
    """A file may repeat some rows that have already been counted."""


class FileDigest(NamedTuple):
    """The rows of a file as hashes that do not depend on its format. All arrays have shape (n_rows,).

    Attributes:
        prediction_hashes: Hash of each row's scores, time and group.
        outcome_hashes: Hash of the same values and the outcome, or 0 if the row has no final label.
        log_losses: Log loss of each outcome, or 0 if the row has no final label.
        times: None if the file has no time column.
        identity_hash: The result of `hash_file_identity`.
    """

    prediction_hashes: Array
    outcome_hashes: Array
    log_losses: Array
    times: Array | None
    identity_hash: int


def hash_file_identity(path: str) -> int:
    """Return a hash of a regular file's path, size and modification time, or 0 for a pipe."""
    if not os.path.isfile(path):
        return 0
    stat = os.stat(path)
    identity = f"{os.path.realpath(path)} {stat.st_size} {stat.st_mtime_ns}"
    return int(compute_cluster_keys(np.array([identity], object))[0])


def _make_column_multipliers(n_columns: int) -> Array:
    return hash_uint64(np.arange(1, n_columns + 1, dtype=np.uint64))


def _hash_predictions(batch: MonitorBatch) -> Array:
    """Hash each prediction's time, group and scores. Scores are rounded to float32, which every format preserves."""
    predictions = batch.predictions
    bits = np.ascontiguousarray(predictions.scores, np.float32).reshape(batch.n_predictions, -1).view(np.uint32)
    hashes = bits @ (_make_column_multipliers(bits.shape[1]) | np.uint64(1))
    if predictions.times is not None:
        hashes = hash_uint64(hashes) + predictions.times.view(np.uint64)
    if predictions.groups is not None:
        hashes = hash_uint64(hashes) + compute_cluster_keys(np.array(batch.group_names, object))[predictions.groups]
    return hash_uint64(hashes + np.uint64(1))


def _hash_labels(batch: MonitorBatch, logits: bool) -> tuple[Array, Array]:
    """Return a hash of each prediction's labels and their log loss, each of shape (n_predictions,)."""
    data = build_labeled_data(batch.predictions, batch.outcomes, logits)
    indices, freq_weights = data.provenance.input_indices, data.sampling.freq_weights
    hashes = np.zeros(batch.n_predictions, np.uint64)
    log_losses = np.zeros(batch.n_predictions)
    if data.n_samples and indices is not None:
        labels = data.labels.astype(np.uint64)
        if data.is_multi_label:
            labels = labels @ _make_column_multipliers(data.n_classes)
        counts = np.asarray(1.0 if freq_weights is None else freq_weights)
        fixed_point_counts = np.asarray(1024 * counts, np.uint64)  # soft labels have fractional counts
        np.add.at(hashes, indices, hash_uint64(labels + np.uint64(1)) * fixed_point_counts)
        # A count of n events recurs with a probability of about 1 / sqrt(n), whatever the loss of a single event.
        log_losses[indices] = compute_sample_losses(data, "log_loss") + np.log(counts.clip(1)) / 2
    return hash_uint64(hashes), log_losses


def _hash_prefixes(hashes: Array) -> tuple[Array, Array]:
    """Return the polynomial hash of each prefix, shape (n_rows + 1,), and the powers of its base, shape (n_rows,)."""
    powers = np.cumprod(np.full(len(hashes), _HASH_BASE))
    return np.cumulative_sum(hashes * powers, include_initial=True), powers


def _find_unique_rows(hashes: Array) -> Array:
    """Return the indices of the hashes that occur exactly once, in increasing order of hash."""
    _, indices, counts = np.unique(hashes, return_index=True, return_counts=True)
    return indices[counts == 1]


@saved_as("file-probe", "log_losses", runs="run_hashes", rows="row_hashes")
@dataclass(frozen=True, eq=False)
class FileSketch:
    """A sample of a file's rows, by which a later file that repeats some of them is recognized.

    Attributes:
        run_hashes: Length and polynomial hash of the first rows and of the last rows, shape (n_runs, 2). They detect
            rows that are repeated in the same order.
        row_hashes: Prediction hash and outcome hash of the rows with the highest log loss among those with a unique
            prediction, shape (n_rows, 2). They detect repeats in any order.
        log_losses: Log loss of those rows, shape (n_rows,).
    """

    run_hashes: Array
    row_hashes: Array
    log_losses: Array

    @classmethod
    def from_digest(cls, digest: FileDigest) -> FileSketch:
        prediction_hashes, outcome_hashes, log_losses, *_ = digest
        # Sorting a file makes equal rows adjacent, so only a row that differs from its predecessor is informative.
        information = np.where(outcome_hashes != np.roll(outcome_hashes, 1), log_losses, 0)
        runs = []
        if information.sum() > _MIN_RUN_LOG_LOSS:
            head_length = np.cumsum(information).searchsorted(_MIN_RUN_LOG_LOSS) + 1
            tail_length = np.cumsum(information[::-1]).searchsorted(_MIN_RUN_LOG_LOSS) + 1
            runs = [outcome_hashes[:head_length], outcome_hashes[-tail_length:]]
        run_hashes = np.array([[len(run), int(_hash_prefixes(run)[0][-1])] for run in runs], np.uint64).reshape(-1, 2)

        indices = _find_unique_rows(prediction_hashes)
        indices = indices[np.argsort(-log_losses[indices])[:_N_SKETCH_ROWS]]
        indices = indices[outcome_hashes[indices] != 0]
        row_hashes = np.column_stack([prediction_hashes[indices], outcome_hashes[indices]])
        return cls(run_hashes, row_hashes, log_losses[indices])


def _has_sketched_rows(digest: FileDigest, sketches: tuple[FileSketch, ...]) -> bool:
    """Return whether a file contains a run or enough individual rows of one of `sketches`."""
    prefix_hashes, powers = _hash_prefixes(digest.outcome_hashes)
    unique_rows = _find_unique_rows(digest.prediction_hashes)
    unique_hashes = digest.prediction_hashes[unique_rows]
    for sketch in sketches:
        for length, run_hash in sketch.run_hashes.tolist():
            # Rabin-Karp search: the hash of the window at offset i carries an extra factor of _HASH_BASE ** i.
            window_hashes = (prefix_hashes[length:] - prefix_hashes[:-length]) * _HASH_BASE
            if (window_hashes == powers[: len(window_hashes)] * np.uint64(run_hash)).any():
                return True
        if len(unique_rows):
            prediction_hashes, outcome_hashes = sketch.row_hashes.T
            indices = unique_hashes.searchsorted(prediction_hashes).clip(max=len(unique_rows) - 1)
            is_match = unique_hashes[indices] == prediction_hashes
            has_same_outcomes = (digest.outcome_hashes[unique_rows[indices]] == outcome_hashes)[is_match].all()
            if has_same_outcomes and sketch.log_losses[is_match].sum() > _MIN_DUPLICATE_LOG_LOSS:
                return True
    return False


def _build_entries(digest: FileDigest) -> Array:
    """Return a file's rows of `DeduplicationIndex.entries`. Days without a final label have none."""
    days = None if digest.times is None else assign_time_steps(digest.times, 2**31)
    if days is None or days.max() >= _MAX_DAYS_PER_FILE:
        days = np.zeros(len(digest.log_losses), np.intp)
    entries = []
    for indices in split_by_code(days).values():
        outcome_hashes = digest.outcome_hashes[indices]
        if outcome_hashes.any():
            checksums = int(digest.prediction_hashes[indices].sum()), int(outcome_hashes.sum())
            entries.append([len(indices), *checksums, digest.identity_hash, int((outcome_hashes == 0).sum())])
    return np.array(entries, np.uint64).reshape(-1, 5)


@saved_as("file-ledger", "entries", "intervals", probes="sketches")
@dataclass(frozen=True, eq=False)
class DeduplicationIndex:
    """An immutable record of the files that have been counted.

    Attributes:
        entries: One row for each day of a file, or for each file without times, shape (n_entries, 5). The columns are
            the row count, the sum of the prediction hashes, the sum of the outcome hashes, the file's identity hash,
            and the number of rows without a final label.
        intervals: The first and the last time of each file's counted rows, shape (n_files, 2).
        sketches: Sketches of the latest files without times.
    """

    entries: Array = field(default_factory=lambda: np.empty((0, 5), np.uint64))
    intervals: Array = field(default_factory=lambda: np.empty((0, 2)))
    sketches: tuple[FileSketch, ...] = ()

    def is_counted(self, digest: FileDigest, name: str, allows_overlap: bool) -> bool:
        """Return whether the entire file `name` has been counted.

        Raises:
            OverlapError: Part of it may have been counted. `allows_overlap` disables this for files with times.
        """
        entries = _build_entries(digest)
        if not len(entries):
            return False
        if digest.times is None:
            return self._is_untimed_file_counted(digest, name)
        counted_entries = set(map(tuple, self.entries[:, :3].tolist()))
        if all(tuple(entry) in counted_entries for entry in entries[:, :3].tolist()):
            return True
        times = np.unique(digest.times[digest.outcome_hashes != 0])
        starts, ends = self.intervals.T
        if not allows_overlap and (times.searchsorted(starts) < times.searchsorted(ends, "right")).any():
            raise OverlapError(f"{name} overlaps in time with rows that have been counted")
        return False

    def _is_untimed_file_counted(self, digest: FileDigest, name: str) -> bool:
        """Compare each entry with the file's prefix of equal length. Without times, they may match by coincidence."""
        row_counts, prediction_sums, outcome_sums, identity_hashes, pending_counts = self.entries.T
        n_rows = len(digest.log_losses)
        last_rows = np.minimum(row_counts, n_rows).astype(np.intp) - 1
        predictions_match = (row_counts <= n_rows) & (np.cumsum(digest.prediction_hashes)[last_rows] == prediction_sums)
        outcomes_match = predictions_match & (np.cumsum(digest.outcome_hashes)[last_rows] == outcome_sums)
        is_improbable = np.cumsum(digest.log_losses)[last_rows] > _MIN_DUPLICATE_LOG_LOSS
        is_same_file = (identity_hashes == digest.identity_hash) & (identity_hashes != 0)
        if (outcomes_match & (row_counts == n_rows) & (is_improbable | is_same_file)).any():
            return True
        if outcomes_match.any() or (predictions_match & (pending_counts > 0)).any():
            raise OverlapError(f"{name} starts with the same rows as a file that has been counted")
        if _has_sketched_rows(digest, self.sketches):
            raise OverlapError(f"{name} repeats some rows of a file that has been counted")
        return False

    def clip_intervals(self, start_time: float) -> DeduplicationIndex:
        """Allow overlaps before `start_time`. A restarted monitor excludes those rows, so they cannot count twice."""
        return replace(self, intervals=self.intervals[self.intervals[:, 1] >= start_time].clip(start_time))

    def add_file(self, digest: FileDigest) -> DeduplicationIndex:
        intervals, sketches = self.intervals, self.sketches
        if digest.times is None:
            sketches = (*sketches, FileSketch.from_digest(digest))[-_MAX_SKETCHES:]
        elif len(times := digest.times[digest.outcome_hashes != 0]):
            intervals = np.vstack([intervals, [times.min(), times.max()]])
        if len(intervals) > _MAX_INDEX_ENTRIES:
            intervals = np.vstack([[intervals[:2].min(), intervals[:2].max()], intervals[2:]])
        entries = np.vstack([self.entries, _build_entries(digest)])[-_MAX_INDEX_ENTRIES:]
        return DeduplicationIndex(entries, intervals, sketches)


def skip_counted_files(
    index: DeduplicationIndex, batch: MonitorBatch, is_ready: Array, logits: bool, allows_overlap: bool = False
) -> tuple[DeduplicationIndex, MonitorBatch]:
    """Remove the rows of already counted files from a batch.

    Args:
        index: The files counted so far.
        batch: A batch with `files`.
        is_ready: Whether each prediction has a final label, shape (n_predictions,).
        logits: Whether the scores are logits.
        allows_overlap: Whether a new file's times may overlap those of counted files.

    Returns:
        The index with the new files added, and the predictions and outcomes of those files.
    """
    prediction_hashes = _hash_predictions(batch)
    label_hashes, log_losses = _hash_labels(batch, logits)
    outcome_hashes = np.where(is_ready, hash_uint64(prediction_hashes + label_hashes), np.uint64(0))
    log_losses = np.where(is_ready, log_losses, 0)

    earlier_intervals = index.intervals
    is_new = np.ones(batch.n_predictions, bool)
    for name, identity_hash, rows in batch.files:
        times = None if batch.predictions.times is None else batch.predictions.times[rows]
        digest = FileDigest(prediction_hashes[rows], outcome_hashes[rows], log_losses[rows], times, identity_hash)
        # The files of one batch are partitions of a directory, so their times may overlap each other.
        if replace(index, intervals=earlier_intervals).is_counted(digest, name, allows_overlap):
            is_new[rows] = False
        else:
            index = index.add_file(digest)
    predictions, outcomes = batch.predictions.take(is_new), batch.outcomes.select(is_new)
    return index, replace(batch, predictions=predictions, outcomes=outcomes, files=())
