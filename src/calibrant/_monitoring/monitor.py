"""The public `Monitor` class, and the engine through which it and the command line change its state."""

import datetime
import threading
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from calibrant._data import OutcomesLike, RowOptions
from calibrant._data.columns import check_alignment
from calibrant._data.outcomes import PredictionInput, get_outcome_columns
from calibrant._data.times import Time, TimesLike
from calibrant._inference.result import Direction
from calibrant._maps.input_spec import InputSpec
from calibrant._monitoring.batch import MonitorBatch, validate_arrived_outcomes, validate_ids, validate_monitor_batch
from calibrant._monitoring.eprocess import MonitorConfig
from calibrant._monitoring.state import IdLabels, MonitorState, StateUpdater
from calibrant._monitoring.status import MonitorStatus, build_status
from calibrant._monitoring.store import RecordStore, translate_sqlite_errors
from calibrant._storage import document
from calibrant._storage.schema import Fields, from_fields, to_fields
from calibrant._utils import limits
from calibrant._utils.arrays import ArrayLike, Label, to_host
from calibrant._utils.atomic import PathLike, write_text
from calibrant._utils.text import to_printable
from calibrant._utils.threads import set_serial_blas, set_thread_limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from calibrant._calibration.online import OnlineCalibrator


class RawScoresError(ValueError):
    """A monitor's scores may be the output of an earlier calibrator, and it has no raw scores."""


@dataclass(eq=False)
class MonitorEngine:
    """The mutable part of a `Monitor`, and its interface for the rest of the package. See `get_engine`.

    Attributes:
        state: Immutable, so that it can be read without the lock.
        store: None until a batch has ids.
        input_spec: How `calibrant monitor` reads its input files.
        raw_spec: How it reads their raw scores.
        lock: Held while any attribute changes.
    """

    state: MonitorState = field(default_factory=MonitorState)
    store: RecordStore | None = None
    input_spec: InputSpec | None = None
    raw_spec: InputSpec | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)

    @classmethod
    def from_content(cls, content: Fields) -> MonitorEngine:
        """Return the engine in a saved document, without its store."""
        return cls(
            state=cast(MonitorState, from_fields(content["state"])).restore_online_model(),
            input_spec=cast(InputSpec | None, from_fields(content["input"])),
            raw_spec=cast(InputSpec | None, from_fields(content.get("raw_input"))),
        )

    def to_content(self) -> Fields:
        """Return the entries of a saved document that `from_content` reads."""
        values = {"state": self.state, "input": self.input_spec, "raw_input": self.raw_spec}
        return {key: to_fields(value) for key, value in values.items()}

    @contextmanager
    def open_transaction(self, *, needs_store: bool = False) -> Iterator[None]:
        """Hold the lock, and roll back `state` and `store` if the block raises. Transactions may be nested."""
        store_name = (self.store and self.store.path) or "The temporary store"
        with self.lock, set_serial_blas(), translate_sqlite_errors(store_name):
            previous_state, previous_store = self.state, self.store
            if needs_store and self.store is None:
                self.store = RecordStore()
            try:
                with self.store.open_transaction() if self.store else nullcontext():
                    yield
            except BaseException:
                self.state, self.store = previous_state, previous_store
                raise

    def update(
        self, config: MonitorConfig, batches: Sequence[MonitorBatch], labels: IdLabels | None, now: TimesLike | None
    ) -> None:
        """Add validated `batches` and then `labels` in one transaction."""
        with self.open_transaction(needs_store=any(batch.id_hashes is not None for batch in batches)):
            self.state = StateUpdater(self.state, self.store, config, now).apply(batches, labels)


def get_engine(monitor: Monitor) -> MonitorEngine:
    """Return the engine of `monitor`. This is not a method, so that it stays out of the public API."""
    return monitor._engine


def _check_number(value: object, name: str, low: float, high: float, example: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, such as {example}; got {value!r}.")
    return float(value)


class Monitor(document.PublicPickleMixin):
    """A sequential test that raises an alarm when a deployed model becomes miscalibrated.

    The probability of ever raising a false alarm is at most `false_alarms`, however often the monitor is checked. This
    holds for every model whose true log-odds, given all earlier samples, stay within `tolerance` of the predicted ones.

    The test statistic is an e-process: a mixture of likelihood ratios over many alternatives and start times. The alarm
    is raised when it reaches `1 / false_alarms` (Ville, 1939). The correlation between the samples of a time step is
    estimated and corrected for.

    Args:
        tolerance: The error in log-odds that should not raise an alarm. 0.1 allows a small risk to be off by 10%, or a
            probability of 0.5 by 2.5 percentage points. 0 tests for exact calibration.
        false_alarms: The maximum probability of a false alarm before the next `restart`.
        maturity: The delay after a sample's `time` until its label is final, in days or in the unit of a numeric time.
        logits: Whether the scores are logits.
        class_axis: The axis of the classes in the scores, if not 1.
        classes: The label of each score column.
        ignore_label: A label whose samples are ignored.
        notion: "multi-label" for independent labels.
        n_jobs: The number of threads; all cores by default.

    Examples:
        >>> import calibrant as cb
        >>> monitor = cb.Monitor()
        >>> for day, events in enumerate([98, 104, 95, 160, 171]):
        ...     monitor = monitor.update([0.1], cb.Counts([events], [1000]), time=day)
        >>> monitor.alarm, monitor.since, monitor.direction
        (True, 3, 'too low')
    """

    def __init__(
        self,
        *,
        tolerance: float = 0.1,
        false_alarms: float = 0.05,
        maturity: float | datetime.timedelta = 0,
        logits: bool = False,
        class_axis: int | None = None,
        classes: ArrayLike | None = None,
        ignore_label: Label | None = None,
        notion: Literal["full", "multi-label"] = "full",
        n_jobs: int | None = None,
    ) -> None:
        if isinstance(maturity, datetime.timedelta):
            maturity = maturity / datetime.timedelta(days=1)
        self.tolerance = _check_number(tolerance, "tolerance", 0, 5, 0.1)
        self.false_alarms = _check_number(false_alarms, "false_alarms", 1e-9, 0.5, 0.05)
        self.maturity = _check_number(maturity, "maturity", 0, 1e18, 30)
        self.logits = bool(logits)
        self.class_axis = class_axis
        self.ignore_label = ignore_label
        self.n_jobs = n_jobs
        self.classes = None if classes is None else to_host(classes).tolist()
        self.notion = limits.check_choice(notion, "A monitor's notion", ("full", "multi-label"))
        self._engine = MonitorEngine()

    def update(
        self,
        probs: ArrayLike,
        y: OutcomesLike | None = None,
        *,
        time: TimesLike | None = None,
        ids: ArrayLike | None = None,
        by: ArrayLike | Label | None = None,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | Label | None = None,
        raw_probs: ArrayLike | None = None,
        now: TimesLike | None = None,
    ) -> Self:
        """Add a batch of predictions, with any labels that are known.

        With `ids`, a sample is stored until its label is final, and counts once however often it is sent. Without
        `ids`, every sample that has a final label counts, and the others are discarded.

        Args:
            probs: Predicted probabilities or logits, shape (n_samples,) or (n_samples, n_classes).
            y: The outcomes, with None or NaN for each that has not arrived, or None if none has.
            time: The date or number at which each prediction was made, or one value for all. By default, each batch is
                one time step.
            ids: An integer or string that identifies each prediction.
            by: The group of each sample, or one group for all.
            sample_weight: The weight of each sample, on the same scale in all batches.
            clusters: The cluster of each sample, or one cluster for all. Samples of this batch that share a cluster
                are treated as dependent.
            raw_probs: The model's raw scores, if `probs` are a calibrator's output. `calibrator` is fitted to these.
            now: When the labels were read, for comparison with `maturity`. By default, the latest time so far.

        Returns:
            This monitor.

        Raises:
            ValueError: The batch is invalid or inconsistent with earlier ones. The monitor is then unchanged.
        """
        if isinstance(probs, Sized) and not len(probs):
            return self
        options = RowOptions(logits=self.logits, ignore_label=self.ignore_label, class_axis=self.class_axis)
        options |= RowOptions(classes=self.classes, sample_weight=sample_weight)
        state = self._engine.state
        with set_thread_limit(self.n_jobs):
            batch = validate_monitor_batch(
                probs,
                y,
                options,
                is_multi_label=self.notion == "multi-label",
                column_order=state.schema.columns if state.schema and state.has_samples else None,
                time=time,
                by=by,
                clusters=clusters,
                ids=ids,
                raw_probs=raw_probs,
            )
            self._engine.update(self, [batch], None, now)
        return self

    def update_labels(self, ids: ArrayLike, y: OutcomesLike, *, now: TimesLike | None = None) -> Self:
        """Add labels for predictions that `update` receives with the same `ids`, in any order and any number of times.

        A later label replaces an earlier one until the sample is final: it has been counted, labels have arrived since,
        and the time has then advanced. These labels override those that `update` receives, even later ones. A label
        with an unknown id is stored until its prediction arrives.

        Args:
            ids: The id of each label's prediction, shape (n_samples,).
            y: The outcomes.
            now: When the labels were read, for comparison with `maturity`. By default, the latest time so far.

        Returns:
            This monitor.
        """
        schema = self._engine.state.get_id_schema()
        id_hashes = validate_ids(ids)
        n_samples = len(id_hashes)
        outcome_columns = [cast(Sized, column) for column in get_outcome_columns(y) if column is not None]
        check_alignment(ids, *outcome_columns)
        for column in outcome_columns:
            if len(column) != n_samples:
                raise ValueError(f"Lengths differ: ids has {n_samples:,} values and y has {len(column):,}.")
        shape = (n_samples, *schema.score_shape)
        classes = None if self.classes is None else np.array(self.classes)
        names = None if schema.columns is None else list(schema.columns)
        target = PredictionInput(
            shape, len(schema.classes), schema.is_multi_label, classes, names, self.ignore_label, scores=np.empty(0)
        )
        with set_thread_limit(self.n_jobs):
            outcomes = validate_arrived_outcomes(y if n_samples else None, target)
            self._engine.update(self, [], (id_hashes, outcomes), now)
        return self

    def restart(self, *, since: TimesLike | None = None) -> Self:
        """Clear the alarm and all evidence, typically after the model has been fixed.

        Args:
            since: When the fix took effect. Earlier samples no longer count. By default, just after the latest time.

        Returns:
            This monitor.
        """
        with self._engine.open_transaction():
            self._engine.state = self._engine.state.restart(self._engine.store, since)
        return self

    @property
    def status(self) -> MonitorStatus:
        """The alarm, the evidence and the sample counts."""
        return build_status(self._engine.state, self)

    @property
    def n(self) -> int:
        """The number of labeled samples counted since the last restart."""
        e_process = self._engine.state.e_process
        return e_process.n_samples if e_process else 0

    @property
    def waiting(self) -> int:
        """The number of samples whose label is missing or not yet mature. Without ids, only those of the last call."""
        return self.status.waiting

    @property
    def alarm(self) -> bool:
        """Whether an alarm has been raised. It stays on until `restart`."""
        e_process = self._engine.state.e_process
        return bool(e_process and e_process.alarm)

    @property
    def since(self) -> Time | None:
        """The estimated start of the miscalibration, as a time or a batch number from 1. None without an alarm."""
        return self.status.since

    @property
    def direction(self) -> Direction | None:
        """With an alarm, "too low", "too high", "over-confident", "under-confident" or "mixed". Otherwise None."""
        return self.status.direction

    @property
    def groups(self) -> list[str]:
        """With an alarm, the groups that have evidence of miscalibration, strongest first."""
        return self.status.groups

    def to_dict(self) -> dict[str, Any]:
        """Return `status` as JSON values."""
        return self.status.to_dict()

    def __str__(self) -> str:
        return to_printable(self.status)

    def __repr__(self) -> str:
        return f"<Monitor of {self.n:,} rows, {'alarm' if self.alarm else 'quiet'}>"

    def calibrator(self, *, stack: bool = False) -> "OnlineCalibrator":
        """Return an `OnlineCalibrator` for the raw scores of all groups, as of the latest time.

        It replaces any calibrator from an earlier call, and assumes that the change behind an alarm is permanent. Its
        columns are in the monitor's class order. With more than 32 classes, its input is the top-label confidence.

        Args:
            stack: Return a calibrator even if the monitored scores may be the output of an earlier one and `update`
                received no `raw_probs`. The result must then be applied after the earlier calibrator.

        Raises:
            ValueError: No sample has been counted, or the raw scores are unknown and `stack` is false.
        """
        from calibrant._calibration.online import OnlineCalibrator

        with self._engine.lock:
            state = self._engine.state
            schema, model = state.schema, state.online_model
            if state.e_process is None or schema is None or model is None:
                raise ValueError("The monitor has counted no rows yet.")
            if state.calibrator_status == "deployed" and not (schema.has_raw_scores or stack):
                raise RawScoresError(
                    "This monitor returned a calibrator before its restart, so its scores may no longer be raw. Pass "
                    "raw_probs to update after each restart. To calibrate the scores as given, pass stack=True."
                )
            if alarm := state.e_process.alarm:
                model = model.mark_change_point(np.floor(alarm.start_time))
                if state.calibrator_status == "none":
                    self._engine.state = replace(state, calibrator_status="offered")

        is_confidence = model.layout == "binary" and len(schema.classes) > 2
        logits = not is_confidence and (schema.has_raw_logits if schema.has_raw_scores else self.logits)
        needs_forecast = state.latest_time is not None and state.latest_time >= model.latest_time + 1
        time = state.latest_time if needs_forecast else None
        calibrator = OnlineCalibrator(logits=logits, notion="multi-label" if schema.is_multi_label else "full")
        with set_serial_blas():
            calibrator.set_map(model.build_map(time, logits), [0, 1] if is_confidence else schema.classes)
            # The classes stay unsorted, so that the calibrator's output can be passed to `update`.
            calibrator.set_classes(calibrator.score_classes_, should_sort=False)
            return calibrator.set_model(model, schema.time_type, time)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot observed minus predicted log-odds over time, with the tolerance and any alarm, and return the axes.

        Until a label has been counted, this is the same as `plot_scores`.

        Args:
            ax: The Matplotlib axes to draw on. By default, a new figure is created.
        """
        from calibrant._monitoring.plot import plot_shift_history

        state = self._engine.state
        if state.e_process is None or state.schema is None:
            return self.plot_scores(ax)
        return plot_shift_history(state.e_process, state.schema, self.tolerance, ax)

    def plot_scores(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the population stability index of the scores against the earliest ones, and return the axes.

        Args:
            ax: The Matplotlib axes to draw on. By default, a new figure is created.
        """
        from calibrant._monitoring.plot import plot_psi_history

        state = self._engine.state
        if state.score_windows is None or state.schema is None:
            raise ValueError("The monitor has received no rows yet.")
        return plot_psi_history(state.score_windows.get_psi_history(), state.schema.time_type, ax)

    def save(self, path: PathLike) -> None:
        """Write the monitor to `path` atomically, as JSON or, with ids, as SQLite. `calibrant.load` opens both."""
        with self._engine.lock, translate_sqlite_errors(path):
            text = document.encode_document("monitor", self._build_content())
            if self._engine.store:
                self._engine.store.save(path, text)
            else:
                write_text(path, text)

    @classmethod
    def restore(cls, content: Fields) -> Self:
        """Create a monitor from the content of a saved document. To open a file, use `calibrant.load`."""
        monitor = cls(**content["options"])
        monitor._engine = MonitorEngine.from_content(content)
        return monitor

    @classmethod
    def open_database(cls, path: PathLike, *, in_place: bool = False) -> Self:
        """Open a monitor that was saved with ids. `calibrant.load` calls this for SQLite files.

        Args:
            path: The database file.
            in_place: Modify that file instead of a temporary copy. Each update and the following `save` must then be
                in one transaction, or a crash would leave the file inconsistent.
        """
        with translate_sqlite_errors(path):
            store = RecordStore(path) if in_place else RecordStore.copy_file(path)
            _, content = document.decode_document(store.read_document(), path)
        with document.wrap_decode_errors(path):
            monitor = cls.restore(content)
        monitor._engine.store = store
        return monitor

    def _build_content(self) -> Fields:
        options = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"options": options, **self._engine.to_content()}

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name != "_engine"}
        with self._engine.lock:
            attributes["_document"] = document.wrap_content("monitor", self._build_content())
            attributes["_database"] = self._engine.store.serialize() if self._engine.store else None
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(vars(Monitor()) | attributes)
        if wrapped_content := vars(self).pop("_document", None):
            self._engine = MonitorEngine.from_content(document.unwrap_content(wrapped_content))
        if database := vars(self).pop("_database", None):
            self._engine.store = RecordStore.deserialize(database)
