"""Deduplication by id: how a batch of predictions or labels changes the records in a `RecordStore`."""

from dataclasses import dataclass, replace

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.columns import RowError
from calibrant._data.times import assign_time_steps
from calibrant._kernels.logistic import sigmoid
from calibrant._monitoring.batch import ArrivedOutcomes, PredictionArrays, StreamSchema
from calibrant._monitoring.store import (
    RecordStore,
    assign_outcomes,
    build_outcome_matrix,
    build_record_dtype,
    compute_digests,
    has_outcome,
)
from calibrant._statistics.sampling import SamplingDesign
from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import Array, to_two_columns
from calibrant._utils.limits import MAX_EXPECTED_IF_ABSENT

# An id's location is its record's row number, followed by a fingerprint that detects the id's reuse for another sample.
_FINGERPRINT_BITS = 16
_FINGERPRINT_MASK = (1 << _FINGERPRINT_BITS) - 1
_N_SCORE_LEVELS = 50


@saved_as(
    "id-counts",
    rows="n_records",
    pending="n_pending",
    early_labels="n_early_labels",
    withheld="n_withheld",
    overdue="n_overdue",
)
@dataclass(frozen=True)
class IdCounts:
    """The sizes of a store's tables, so that the status needs no query."""

    n_records: int = 0  # the next row number
    n_pending: int = 0
    n_early_labels: int = 0
    n_withheld: int = 0  # pending records with a mature label, in a step that lacks labels of some class
    n_overdue: int = 0  # labels since the last restart that arrived, or changed, after their time step was final


def _deduplicate_ids(keys: Array, is_labeled: Array) -> tuple[Array, Array]:
    """Select one entry per key: the last labeled one, or else the last.

    Returns:
        The indices of the selected entries in order of key, and for every entry the position of its key among those.
    """
    order = np.argsort(keys)
    is_last = np.append(np.diff(keys[order]) != 0, True)
    if not is_last.all():  # only duplicates need the slower stable sort
        order = np.lexsort([is_labeled, keys])
    inverse = np.empty(len(keys), np.intp)
    inverse[order] = np.cumsum(is_last) - is_last
    return order[is_last], inverse


@dataclass(eq=False)
class IdTracker:
    """Applies one batch of predictions or labels to the store.

    Attributes:
        logits: Whether the scores are logits.
        counts: Kept up to date with `store`.
        n_duplicates: Number of entries that were ignored because their id had been counted or excluded.
        has_late_labels: Whether any label arrived separately from its prediction, or with a repeated prediction.
        has_revisions: Whether the outcome of a revisable record has changed.
    """

    store: RecordStore
    schema: StreamSchema
    logits: bool
    counts: IdCounts
    n_duplicates: int = 0
    has_late_labels: bool = False
    has_revisions: bool = False

    def add_predictions(self, keys: Array, predictions: PredictionArrays, outcomes: ArrivedOutcomes) -> Array:
        """Register new ids and update the outcomes of known ones. Return the new records, for `release_records`."""
        selected, inverse = _deduplicate_ids(keys, outcomes.has_outcome)
        self.n_duplicates += len(keys) - len(selected)
        fingerprints = self._compute_fingerprints(predictions)
        self._check_fingerprints(fingerprints, fingerprints[selected][inverse], np.arange(len(keys)))

        # Row numbers follow the input order, so that each chunk spans few time steps.
        row_numbers = self.counts.n_records + np.arange(len(keys))
        proposed_locations = (row_numbers << _FINGERPRINT_BITS | fingerprints)[selected]
        locations = self.store.add_locations(keys[selected], proposed_locations)
        is_known = locations != proposed_locations
        known_indices, known_locations = selected[is_known], locations[is_known]
        self._check_fingerprints(fingerprints[known_indices], known_locations & _FINGERPRINT_MASK, known_indices)
        outcome_matrix = build_outcome_matrix(outcomes, len(self.schema.classes))
        self._set_outcomes(known_locations, outcome_matrix[known_indices], is_confirmed=False)
        self.has_late_labels = bool(outcomes.has_outcome[known_indices].any())

        is_new = np.zeros(len(keys), bool)
        is_new[selected[~is_known]] = True
        records = np.zeros(np.count_nonzero(is_new), build_record_dtype(self.schema))
        records["row"], records["outcome"], records["weights"] = row_numbers[is_new], outcome_matrix[is_new], 1
        for name, array in vars(predictions).items():
            if array is not None:
                records[name] = array[is_new]
        n_early_labels = self.counts.n_early_labels
        if n_early_labels:
            indices, early_outcomes = self.store.remove_early_labels(keys[is_new], len(self.schema.classes))
            assign_outcomes(records, indices, early_outcomes, is_confirmed=True)
            n_early_labels -= len(indices)
        self.counts = replace(self.counts, n_records=self.counts.n_records + len(keys), n_early_labels=n_early_labels)
        return records

    def add_labels(self, keys: Array, outcomes: ArrivedOutcomes) -> None:
        """Update the outcomes of known ids, and store the others as early labels."""
        self.has_late_labels = True
        outcome_matrix = build_outcome_matrix(outcomes, len(self.schema.classes))[outcomes.has_outcome]
        keys = keys[outcomes.has_outcome]
        if not len(keys):
            return
        selected, _ = _deduplicate_ids(keys, np.ones(len(keys), bool))
        self.n_duplicates += len(keys) - len(selected)
        keys, outcome_matrix = keys[selected], outcome_matrix[selected]
        locations = self.store.find_locations(keys)
        is_known = locations >= 0
        self._set_outcomes(locations[is_known], outcome_matrix[is_known], is_confirmed=True)
        n_inserted = self.store.add_early_labels(keys[~is_known], outcome_matrix[~is_known])
        self.counts = replace(self.counts, n_early_labels=self.counts.n_early_labels + n_inserted)

    def release_records(self, new_records: Array, max_time: float, final_time: float) -> Array:
        """Return the new and pending records that are labeled and not after `max_time`. The others stay pending.

        Pending records up to `final_time` are also counted as overdue.
        """
        chunks = list(self.store.read_chunks(new_records.dtype, max_time))
        records = np.concatenate([*(chunk for _, chunk in chunks), new_records]) if chunks else new_records
        is_mature = has_outcome(records) & (records["times"] <= max_time)
        is_withheld = is_mature & self._find_incomplete_steps(records, is_mature)
        is_released = is_mature & ~is_withheld
        start = 0
        for last_row, chunk in chunks:
            mask = is_released[start : start + len(chunk)]
            if mask.any():
                self.store.write_chunk(last_row, chunk[~mask])
            start += len(chunk)
        self.store.add_pending(new_records[~is_released[start:]])
        n_pending = self.counts.n_pending + len(new_records) - int(is_released.sum())
        self.counts = replace(self.counts, n_pending=n_pending, n_withheld=int(is_withheld.sum()))
        released = records if is_released.all() else records[is_released]
        self.store.write_digests(released["row"], compute_digests(released["outcome"], released["is_confirmed"] > 0))
        self._count_overdue(is_released[:start] & (records["times"][:start] <= final_time))
        return released

    def _count_overdue(self, is_overdue: Array) -> None:
        self.counts = replace(self.counts, n_overdue=self.counts.n_overdue + int(is_overdue.sum()))

    def _compute_fingerprints(self, predictions: PredictionArrays) -> Array:
        """Return 4 times each prediction's time step or, without times, its quantized first score.

        `_check_fingerprints` tolerates a difference of 1, which covers a rounded score but not another time step.
        """
        if self.schema.time_type != "batches" and predictions.times is not None:
            return (np.floor(predictions.times) * 4 % (_FINGERPRINT_MASK + 1)).astype(np.int64)
        scores = predictions.scores.reshape(len(predictions.scores), -1)[:, 0]
        return ((sigmoid(scores) if self.logits else scores) * _N_SCORE_LEVELS).astype(np.int64)

    def _check_fingerprints(self, actual: Array, expected: Array, input_rows: Array) -> None:
        """Raise RowError for the first of `input_rows` whose id belongs to a different prediction."""
        differs = np.abs(actual - expected) > 1
        if differs.any():
            attribute = "score" if self.schema.time_type == "batches" else "time"
            hint = "An id must identify one prediction, not a customer or a device. Combine it with the time."
            raise RowError(f"A known id occurs with a different {attribute}", input_rows[differs].min(), hint)

    def _set_outcomes(self, locations: Array, outcomes: Array, *, is_confirmed: bool) -> None:
        """Update pending and revisable records. A counted record that does not change is a duplicate."""
        row_numbers, dtype = locations >> _FINGERPRINT_BITS, build_record_dtype(self.schema)
        n_counted = len(locations) - self.store.set_outcomes(dtype, row_numbers, outcomes, is_confirmed)
        if not n_counted:
            return
        records = self.store.read_revisable(dtype)
        _, indices, matches = np.intersect1d(records["row"], row_numbers, assume_unique=True, return_indices=True)
        previous = records[indices]
        assign_outcomes(records, indices, outcomes[matches], is_confirmed)
        n_changed = int((records["outcome"][indices] != previous["outcome"]).any(axis=1).sum())
        self.n_duplicates += n_counted - n_changed
        self.has_revisions |= n_changed > 0
        if (records[indices] != previous).any():
            self.store.clear_revisable()
            self.store.add_revisable(records)

        # A final record keeps only a digest, so a changed label is reported but cannot be recounted.
        previous_digests = self.store.read_digests(row_numbers)
        digests = compute_digests(np.nan_to_num(outcomes), is_confirmed)
        is_update = ~np.isnan(outcomes[:, 0]) & (previous_digests != 0 if is_confirmed else previous_digests > 0)
        is_update &= digests != previous_digests
        self.store.write_digests(row_numbers[is_update], digests[is_update])
        is_update[matches] = False
        self._count_overdue(is_update & (np.abs(digests) != np.abs(previous_digests)))

    def _find_incomplete_steps(self, records: Array, is_mature: Array) -> Array:
        """Return whether each record is in a time step whose mature labels implausibly lack some class.

        Labels often arrive one class at a time, and counting such a partial step would look like severe miscalibration.
        A step is incomplete only while it has enough unlabeled records to account for the missing labels.
        """
        is_unlabeled = ~has_outcome(records)
        if self.schema.is_multi_label or not (is_mature.any() and is_unlabeled.any()):
            return np.zeros(len(records), bool)
        steps = assign_time_steps(records["times"], len(records))
        n_steps = steps.max() + 1
        outcomes = records["outcome"][is_mature]
        data = CalibrationData(records["scores"][is_mature], outcomes[:, 0], SamplingDesign(len(outcomes)), self.logits)
        observed, expected = np.zeros((2, n_steps, outcomes.shape[1]))
        np.add.at(observed, steps[is_mature], outcomes)
        np.add.at(expected, steps[is_mature], to_two_columns(data.probs) * outcomes.sum(axis=1, keepdims=True))
        missing_counts = np.where(observed == 0, expected, 0).max(axis=1)
        unlabeled_counts = np.bincount(steps[is_unlabeled], minlength=n_steps)
        return ((missing_counts > MAX_EXPECTED_IF_ABSENT) & (unlabeled_counts > missing_counts / 2))[steps]
