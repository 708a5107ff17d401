"""The state of a monitor, apart from its record store, and the operations that produce the next state."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.times import TimesLike, TimeType, assign_time_steps, check_no_outlying_times, validate_scalar_time
from calibrant._inference.adapters import update_online_model
from calibrant._models.state_space.tracker import OnlineModel
from calibrant._monitoring import eprocess
from calibrant._monitoring.batch import (
    ArrivedOutcomes,
    MonitorBatch,
    PredictionArrays,
    StreamSchema,
    build_labeled_data,
)
from calibrant._monitoring.counted_files import DeduplicationIndex, skip_counted_files
from calibrant._monitoring.eprocess import EProcess, MonitorConfig
from calibrant._monitoring.id_tracker import IdCounts, IdTracker
from calibrant._monitoring.score_shift import ScoreWindows, bin_scores
from calibrant._monitoring.store import RecordStore, build_record_dtype, unpack_records
from calibrant._statistics.sampling import SamplingDesign
from calibrant._storage.schema import saved_as
from calibrant._summary.bins import BinStatistics
from calibrant._utils import limits
from calibrant._utils.arrays import Array, Index, split_by_code

_MAX_STEPS_PER_CALL = 500
_MAX_DAYS_AHEAD = 366
_MAX_REVISABLE_STEPS = 92  # after the maturity period, if no late labels arrive
# With numeric times above the first limit, a maturity below the second was probably meant in days and not in seconds.
_MIN_UNIX_SECONDS = 5e8
_MAX_MATURITY_DAYS = 3650

type IdLabels = tuple[Array, ArrivedOutcomes]  # id hashes and their outcomes


@saved_as("checkpoint", "expiry", watch="e_process", online="online_model")
@dataclass(frozen=True, eq=False)
class MonitorCheckpoint:
    """The test and the model from before the revisable samples, from which those samples can be counted again.

    Recounting makes the result of a run independent of how its predictions and labels are divided into calls.

    Attributes:
        expiry: The revisable samples become final when `MonitorState.clock` exceeds this. It is the clock's value when
            late labels last arrived or, until any do, a time far ahead.
    """

    expiry: float
    e_process: EProcess | None
    online_model: OnlineModel | None


@saved_as(
    "monitor-state",
    *("group_names", "last_time_without_id", "checkpoint"),
    watch="e_process",
    online="online_model",
    scores="score_windows",
    files="file_index",
    ids="id_counts",
    batches="n_batches",
    latest="latest_time",
    since="start_time",
    calibrator_use="calibrator_status",
    waiting="n_pending",
    repeated="n_duplicates",
    set_aside="n_excluded",
    feed="schema",
)
@dataclass(frozen=True, eq=False)
class MonitorState:
    """An immutable snapshot of a monitor.

    Attributes:
        online_model: The calibration model of the raw scores since the last restart.
        file_index: The files that the command line has counted without ids.
        id_counts: None until a batch has ids.
        group_names: The name of each group code in the stored records.
        n_batches: Number of batches without times. Each uses this count as its time.
        latest_time: The latest time so far, excluding dates in the future.
        start_time: Samples before this time are excluded, because they predate the last restart.
        last_time_without_id: The latest time of a sample that was counted before ids were used.
        calibrator_status: "none" at first, "offered" once a calibrator was requested during an alarm, and "deployed"
            after the following restart.
        n_pending: Samples in the last call that had no id and no final label.
        n_duplicates: Samples in the last call that had already been counted.
        n_excluded: Samples in the last call that were before `start_time`, or not after `last_time_without_id`.
    """

    schema: StreamSchema | None = None
    e_process: EProcess | None = None
    online_model: OnlineModel | None = None
    score_windows: ScoreWindows | None = None
    file_index: DeduplicationIndex = field(default_factory=DeduplicationIndex)
    id_counts: IdCounts | None = None
    group_names: tuple[str, ...] = ()
    n_batches: int = 0
    latest_time: float | None = None
    start_time: float | None = None
    last_time_without_id: float | None = None
    calibrator_status: str = "none"
    n_pending: int = 0
    n_duplicates: int = 0
    n_excluded: int = 0
    checkpoint: MonitorCheckpoint | None = None

    @property
    def clock(self) -> float:
        """The latest time or, without times, the number of batches."""
        return float(self.n_batches) if self.latest_time is None else self.latest_time

    @property
    def has_samples(self) -> bool:
        """Whether any sample is counted, stored or in a score window. If none is, the schema may change."""
        return bool(self.e_process or self.score_windows or (self.id_counts and self.id_counts.n_pending))

    def get_id_schema(self) -> StreamSchema:
        """Return the schema for validating labels that are sent by id."""
        if self.id_counts is None or self.schema is None:
            raise ValueError("Labels are matched by id, but this monitor has received no predictions with ids yet.")
        return self.schema

    def restart(self, store: RecordStore | None, since: TimesLike | None) -> MonitorState:
        """Return the state without evidence, and remove the records before `since`, by default all, from `store`."""
        start_time = None if self.latest_time is None else math.nextafter(self.latest_time, math.inf)
        if since is not None:
            start_time = validate_scalar_time(since, "since", self.schema.time_type if self.schema else None)
        id_counts, n_discarded = self.id_counts, 0
        if store and self.schema and id_counts:
            dtype = build_record_dtype(self.schema)
            n_discarded = store.discard_before(dtype, math.inf if start_time is None else start_time)
            store.clear_revisable()
            store.clear_digests()
            id_counts = replace(id_counts, n_pending=id_counts.n_pending - n_discarded, n_withheld=0, n_overdue=0)
        return MonitorState(
            self.schema,
            file_index=self.file_index if start_time is None else self.file_index.clip_intervals(start_time),
            id_counts=id_counts,
            group_names=self.group_names if id_counts and id_counts.n_pending else (),
            n_batches=self.n_batches,
            latest_time=self.latest_time,
            start_time=start_time,
            last_time_without_id=self.last_time_without_id,
            calibrator_status="none" if self.calibrator_status == "none" else "deployed",
            n_excluded=n_discarded,
        )

    def restore_online_model(self) -> MonitorState:
        """Fit the calibration model to the history, if the state was saved in a format that did not include one."""
        if self.online_model is not None or self.e_process is None:
            return self
        n_classes = self.e_process.n_problems - 1  # the first problem is the top-label confidence
        model = OnlineModel("one-vs-rest", (None,) * n_classes) if n_classes else OnlineModel("binary", (None,))
        for window in self.e_process.history:
            bin_stats = [BinStatistics(sums) for sums in window.bin_stats.swapaxes(0, 1)[-len(model.trackers) :]]
            model = model.add_statistics(bin_stats, (window.start + window.end) / 2)
        return replace(self, online_model=model)


def _split_into_steps(times: Array) -> Iterable[Index]:
    """Return the sample indices of each time step, in time order."""
    if not len(times):
        return []
    steps = assign_time_steps(times, _MAX_STEPS_PER_CALL)
    return split_by_code(steps).values() if steps.any() else [slice(None)]


@dataclass(eq=False)
class StateUpdater:
    """Applies the input of one call. The caller must hold a transaction on `store`.

    Attributes:
        state: The state so far. Each operation replaces it.
        store: Modified in place. It may be None only if no batch has ids.
        config: The monitor's parameters.
        now: The time at which the labels were read, or None for the latest time.
    """

    state: MonitorState
    store: RecordStore | None
    config: MonitorConfig
    now: TimesLike | None

    def apply(self, batches: Sequence[MonitorBatch], labels: IdLabels | None) -> MonitorState:
        """Add `batches` and then `labels`, and return the new state. With neither, stored samples may still mature."""
        self._advance_time(batches)
        for batch in batches:
            self._add_batch(batch)
        if labels is not None or not batches:
            self._add_labels(labels)
        return self.state

    def _set(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)

    @property
    def _schema(self) -> StreamSchema:
        assert self.state.schema is not None
        return self.state.schema

    def _advance_time(self, batches: Sequence[MonitorBatch]) -> None:
        """Update `latest_time`, and reset the counters that describe the last call."""
        schema = self.state.schema
        if batches and schema and not self.state.has_samples and batches[0].time_type != schema.time_type:
            self._set(latest_time=None, start_time=None, last_time_without_id=None)
        # A date in the future is a typo or a forecast's target date, and must not make any label mature.
        future_date = np.datetime64("today").astype(float) + 2
        latest_times = [] if self.state.latest_time is None else [self.state.latest_time]
        for batch in batches:
            if (times := batch.predictions.times) is not None:
                times = times[times < future_date] if batch.time_type == "dates" else times
                if self.config.maturity:
                    check_no_outlying_times(times, self.config.maturity, batch.time_type)
                if len(times):
                    latest_times.append(float(times.max()))
        self._set(latest_time=max(latest_times, default=None), n_pending=0, n_duplicates=0, n_excluded=0)

    def _resolve_now(self, time_type: TimeType) -> float | None:
        """Validate `now` and `maturity` for `time_type`, and return `now` or its default as a float."""
        maturity = self.config.maturity
        if time_type == "batches" and (maturity or self.now is not None):
            raise ValueError("maturity and now require the time of each sample.")
        now = self.state.latest_time if self.now is None else validate_scalar_time(self.now, "now", time_type)
        if time_type == "numbers" and 0 < maturity < _MAX_MATURITY_DAYS and now and now > _MIN_UNIX_SECONDS:
            raise ValueError(
                f"maturity={maturity:g} is in the unit of the numeric times, but {now:.0f} looks like Unix time. "
                "Give the times as dates (with --epoch unix on the command line), so that maturity is in days."
            )
        return now

    def _compute_maturity_cutoff(self, time_type: TimeType) -> float:
        """Return the latest time whose labels are mature."""
        now = self._resolve_now(time_type)
        if not self.config.maturity:
            return math.inf
        return -math.inf if now is None else now - self.config.maturity

    def _advance_to_now(self) -> None:
        now, latest_time = self._resolve_now(self._schema.time_type), self.state.latest_time
        if now is not None and (latest_time is None or now > latest_time):
            self._set(latest_time=now)

    def _is_plausible_time(self, time: float) -> bool:
        """Return whether `time` may be the present. A mistyped year would otherwise remain the latest step forever."""
        latest_time = self.state.latest_time
        return self._schema.time_type != "dates" or latest_time is None or time <= latest_time + _MAX_DAYS_AHEAD

    def _add_batch(self, batch: MonitorBatch) -> None:
        if batch.files and batch.id_hashes is None:
            batch = self._skip_counted_files(batch)
            if not batch.n_predictions:
                return
        self._update_schema(batch)
        predictions = self._assign_times_and_groups(batch)
        self._advance_to_now()
        start_time = self.state.start_time
        if start_time is None or batch.time_type == "batches":
            start_time = -math.inf
        if batch.id_hashes is None:
            self._add_without_ids(predictions, batch.outcomes, start_time)
        else:
            self._add_with_ids(batch.id_hashes, predictions, batch.outcomes, start_time)

    def _skip_counted_files(self, batch: MonitorBatch) -> MonitorBatch:
        """Record the batch's new files, and return it without the files that have already been counted."""
        times = batch.predictions.times
        cutoff = self._compute_maturity_cutoff(batch.time_type)
        is_ready = batch.outcomes.has_outcome if times is None else batch.outcomes.has_outcome & (times <= cutoff)
        file_index, remaining = skip_counted_files(self.state.file_index, batch, is_ready, self.config.logits)
        n_skipped = batch.n_predictions - remaining.n_predictions
        self._set(file_index=file_index, n_duplicates=self.state.n_duplicates + n_skipped)
        return remaining

    def _update_schema(self, batch: MonitorBatch) -> None:
        """Check `batch` against the schema, or take the schema from it if the monitor has no samples."""
        state, schema = self.state, StreamSchema.from_batch(batch)
        if state.schema and state.has_samples:
            state.schema.check_compatible(schema)
            schema = state.schema
        elif state.schema and state.id_counts and state.id_counts.n_early_labels:
            # The stored labels were encoded for the previous classes, so those cannot change.
            replace(schema, classes=state.schema.classes).check_compatible(schema)
            schema = replace(schema, classes=state.schema.classes, has_class_names=state.schema.has_class_names)
        if schema.is_multi_label:
            limits.check_limit(len(schema.classes), eprocess.MAX_MONITORED_LABELS, "labels in a monitor")
        if state.id_counts is not None and batch.id_hashes is None:
            raise ValueError("ids is required with every batch, because an earlier batch had ids.")
        if batch.id_hashes is not None and state.id_counts is None and state.e_process and batch.time_type == "batches":
            raise ValueError("This monitor has counted samples with neither ids nor times. To use ids, restart it.")
        self._set(schema=schema.add_class_names(batch.outcomes))

    def _assign_times_and_groups(self, batch: MonitorBatch) -> PredictionArrays:
        """Return the predictions with the batch number as default time, and with indices into `state.group_names`."""
        predictions = batch.predictions
        if predictions.times is None:
            self._set(n_batches=self.state.n_batches + 1)
            predictions = replace(predictions, times=np.full(len(predictions.scores), float(self.state.n_batches)))
        if predictions.groups is not None:
            self._set(group_names=tuple(dict.fromkeys([*self.state.group_names, *batch.group_names])))
            limits.check_limit(len(self.state.group_names), limits.MAX_GROUPS, "groups")
            indices = {name: index for index, name in enumerate(self.state.group_names)}
            codes = np.array([indices[name] for name in batch.group_names])
            predictions = replace(predictions, groups=codes[predictions.groups])
        return predictions

    def _add_without_ids(self, predictions: PredictionArrays, outcomes: ArrivedOutcomes, start_time: float) -> None:
        """Count the samples from `start_time` on that have a mature label. The others are not stored."""
        state, times, time_type = self.state, predictions.times, self._schema.time_type
        assert times is not None
        is_current = times >= start_time
        is_ready = is_current & outcomes.has_outcome & (times <= self._compute_maturity_cutoff(time_type))
        if is_ready.any() and time_type != "batches":
            previous_time = -math.inf if state.last_time_without_id is None else state.last_time_without_id
            self._set(last_time_without_id=float(times[is_ready].max(initial=previous_time)))
        self._set(n_pending=state.n_pending + int(np.count_nonzero(is_current & ~is_ready)))
        self._set(n_excluded=state.n_excluded + int(np.count_nonzero(~is_current)))
        self._add_scores(predictions.select(is_current))
        self._count_samples(predictions.select(is_ready), outcomes.select(is_ready))

    def _add_with_ids(
        self, id_hashes: Array, predictions: PredictionArrays, outcomes: ArrivedOutcomes, start_time: float
    ) -> None:
        """Store the new samples from `start_time` on, and count all stored samples that have a mature label."""
        if self.state.last_time_without_id is not None:
            start_time = max(start_time, math.nextafter(self.state.last_time_without_id, math.inf))
        tracker = self._create_tracker()
        records = tracker.add_predictions(id_hashes, predictions, outcomes)
        is_current = records["times"] >= start_time
        if not is_current.all():
            self._set(n_excluded=self.state.n_excluded + int(np.count_nonzero(~is_current)))
            records = records[is_current]
        self._add_scores(PredictionArrays(records["scores"].copy(), records["times"], records["weights"]))
        self._count_mature_records(tracker, records)

    def _add_labels(self, labels: IdLabels | None) -> None:
        schema = self.state.get_id_schema()
        if labels is not None:
            self._set(schema=schema.add_class_names(labels[1]))
        self._advance_to_now()
        tracker = self._create_tracker()
        if labels is not None:
            tracker.add_labels(*labels)
        self._count_mature_records(tracker, np.empty(0, build_record_dtype(schema)))

    def _create_tracker(self) -> IdTracker:
        """Finalize the revisable samples if their checkpoint has expired, and return a tracker for the store."""
        assert self.store is not None
        if self.state.checkpoint and self.state.clock > self.state.checkpoint.expiry:
            self.store.clear_revisable()
            self._set(checkpoint=None)
        return IdTracker(self.store, self._schema, self.config.logits, self.state.id_counts or IdCounts())

    def _add_scores(self, predictions: PredictionArrays) -> None:
        """Add new predictions, labeled or not, to the score windows."""
        scores, times, windows = predictions.scores, predictions.times, self.state.score_windows
        assert times is not None
        dummy_labels = np.zeros(scores.shape if self._schema.is_multi_label else len(scores), np.uint8)
        sampling = SamplingDesign(len(scores), predictions.weights)
        data = CalibrationData(scores, dummy_labels, sampling, self.config.logits)
        for indices in _split_into_steps(times):
            step = float(math.floor(times[indices].max()))
            if self._is_plausible_time(step):
                histograms = bin_scores(eprocess.list_monitored_problems(data.take(indices)))
                if BinStatistics(histograms).weight.any():
                    windows = windows.add_step(histograms, step) if windows else ScoreWindows(histograms, step)
        self._set(score_windows=windows)

    def _count_samples(self, predictions: PredictionArrays, outcomes: ArrivedOutcomes) -> None:
        """Add labeled samples to the e-process and to the calibration model, one time step at a time."""
        schema, e_process, model = self._schema, self.state.e_process, self.state.online_model
        data = raw_data = build_labeled_data(predictions, outcomes, self.config.logits)
        input_indices = data.provenance.input_indices
        assert predictions.times is not None and input_indices is not None
        if predictions.raw_scores is not None:
            raw_data = replace(data, scores=predictions.raw_scores[input_indices], logits=schema.has_raw_logits)
        if data.n_samples and data.is_multiclass and data.n_classes > eprocess.MAX_MONITORED_CLASSES:
            raw_data = raw_data.top_label

        times, has_times = predictions.times[input_indices], schema.time_type != "batches"
        for indices in _split_into_steps(times):
            step_data, step_times = data.take(indices), times[indices]
            e_process = e_process or EProcess.build_empty(step_data, schema.has_groups)
            e_process = e_process.add_step(step_data, step_times, self.state.group_names, has_times, self.config)
            if model is None or self._is_plausible_time(step_times.max()):
                step_raw_data = step_data if raw_data is data else raw_data.take(indices)
                model = update_online_model(model, step_raw_data, float(step_times.min() + step_times.max()) / 2)
        self._set(e_process=e_process, online_model=model)

    def _get_final_time(self) -> float:
        """Return the latest time of a final sample, up to which `maturity` promises that no label is missing."""
        e_process = (self.state.checkpoint or self.state).e_process
        if e_process is None or not self.config.maturity:
            return -math.inf
        return max((window.end for window in e_process.history), default=-math.inf)

    def _count_mature_records(self, tracker: IdTracker, new_records: Array) -> None:
        """Count the records that have become mature, and recount the revisable ones if that may change the result."""
        cutoff = self._compute_maturity_cutoff(self._schema.time_type)
        records = tracker.release_records(new_records, cutoff, self._get_final_time())
        state, is_multi_label = self.state, self._schema.is_multi_label
        checkpoint = state.checkpoint
        if len(records) and (checkpoint or self.config.maturity or tracker.counts.n_pending):
            tracker.store.add_revisable(records)
            expiry = state.clock + self.config.maturity + _MAX_REVISABLE_STEPS
            checkpoint = checkpoint or MonitorCheckpoint(expiry, state.e_process, state.online_model)
        if checkpoint and tracker.has_late_labels:
            checkpoint = replace(checkpoint, expiry=state.clock)
        n_duplicates = state.n_duplicates + tracker.n_duplicates
        self._set(id_counts=tracker.counts, n_duplicates=n_duplicates, checkpoint=checkpoint)
        self._count_samples(*unpack_records(records, is_multi_label))

        # A checkpoint that this call created covers only the records that were just counted.
        if (previous := state.checkpoint) is None:
            return
        # Labels that are sorted by outcome and sent in pages look miscalibrated until they are counted together.
        is_new_page = tracker.has_late_labels and len(records) > 0
        if tracker.has_revisions or (is_new_page and self._has_evidence_since(previous)):
            self._set(e_process=previous.e_process, online_model=previous.online_model)
            self._count_samples(*unpack_records(tracker.store.read_revisable(records.dtype), is_multi_label))

    def _has_evidence_since(self, checkpoint: MonitorCheckpoint) -> bool:
        """Return whether there is any evidence of miscalibration, unless `checkpoint` already had an alarm."""
        e_process = self.state.e_process
        if e_process is None or (checkpoint.e_process and checkpoint.e_process.alarm):
            return False
        is_suspect = e_process.alarm is not None or e_process.mixture.log_e_value > 0
        return is_suspect or e_process.is_inconclusive(self.config.false_alarms)
