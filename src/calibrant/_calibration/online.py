"""The calibrator that tracks drift with a state-space model."""

import copy
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast, get_args

import numpy as np

from calibrant._calibration.base import BaseCalibrator, FitNotion
from calibrant._calibration.crossfit import fit_calibration_map
from calibrant._calibration.fitted import check_labels
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, validate_inputs
from calibrant._data.censored import check_uncensored
from calibrant._data.columns import check_alignment, get_column_names
from calibrant._data.features import FeaturesLike
from calibrant._data.times import (
    NO_TIMES,
    TimesLike,
    TimeType,
    assign_time_steps,
    check_no_outlying_times,
    validate_sample_times,
    validate_scalar_time,
)
from calibrant._inference.adapters import update_online_model
from calibrant._maps.formulas import MaskedClassesMap
from calibrant._maps.primitives import CalibrationMap
from calibrant._models.state_space.tracker import MAX_ONLINE_CLASSES, OnlineModel
from calibrant._storage.schema import Fields, from_fields, to_fields
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, split_by_code, to_host
from calibrant._utils.text import format_list
from calibrant._utils.threads import set_serial_blas, set_thread_limit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_STEPS_PER_CALL = 2000
# Numeric times with fewer samples per value are timestamps, which are merged into steps of about this size.
_MIN_SAMPLES_PER_TIME, _MERGED_STEP_SIZE = 4, 100
_MAX_OUTLIER_DAYS = 90
_ONLINE_ATTRIBUTES = "_model", "_time_type", "counted_files_"


def _split_into_steps(times: Array, time_type: TimeType) -> list[Array]:
    """Return the sample indices of each time step, in chronological order. A step is a day or a distinct number."""
    if times.min() == times.max():
        return [np.arange(len(times))]
    max_steps = _MAX_STEPS_PER_CALL
    if time_type != "dates":
        distinct_times, times = np.unique(times, return_inverse=True)
        if len(times) < _MIN_SAMPLES_PER_TIME * len(distinct_times):
            max_steps = min(max(len(times) // _MERGED_STEP_SIZE, _MIN_SAMPLES_PER_TIME), max_steps)
    return list(split_by_code(assign_time_steps(times, max_steps)).values())


class OnlineCalibrator(BaseCalibrator):
    """A calibrator that tracks drift. It estimates the rate of change, so there is no window or learning rate to tune.

    Always pass the model's raw scores, not the calibrator's own output. The further a prediction is in time from the
    latest labels, the less of a recent change is applied. See `BaseCalibrator` for the other parameters.

    Args:
        notion: "multi-label" for independent labels, which are calibrated separately.

    Examples:
        >>> import calibrant as cb
        >>> calibrator = cb.OnlineCalibrator()
        >>> for day, events in enumerate([100, 100, 100, 200, 200, 200]):
        ...     calibrator = calibrator.partial_fit([0.1], cb.Counts([events], [1000]), time=day)
        >>> calibrator.predict_proba([0.1], time=6).round(1)
        array([[0.8, 0.2]])
    """

    method = "online"

    _model: OnlineModel | None = None
    _time_type: TimeType = "batches"
    counted_files_: object = None  # The serialized index of the files that `calibrant update` has read.

    def __init__(
        self,
        *,
        logits: bool = False,
        classes: ArrayLike | None = None,
        notion: FitNotion = "full",
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(logits=logits, classes=classes, n_jobs=n_jobs)
        self.notion = notion

    def fit_data(self, data: CalibrationData, X: ArrayLike | None = None) -> Self:
        """Restart with `data` as the first time step. With features, the result is a static map."""
        if data.features:
            super().fit_data(data, X)
        else:
            check_labels(data, self._get_method())
        self._model, self._time_type, self.counted_files_ = None, "batches", None
        return self if data.features else self.partial_fit_data(data, None, "batches", X)

    def partial_fit(
        self,
        X: ArrayLike,
        y: OutcomesLike,
        sample_weight: ArrayLike | None = None,
        *,
        time: TimesLike | None = None,
        classes: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        ignore_label: Label | None = None,
        class_axis: int | None = None,
    ) -> Self:
        """Update the calibrator with new samples. Pass each sample only once. A call that raises changes nothing.

        Args:
            X: The model's raw scores. This and the parameters that are not listed here are as in `fit`.
            time: When each prediction was made (not when its label arrived), as dates or numbers, or one value for the
                whole batch. Batches may arrive in any order. By default, each call is the next time step.

        Returns:
            This calibrator.
        """
        check_uncensored(y, "OnlineCalibrator", "Give it outcomes once they are known.")
        if self.feature_map_ is not None:
            raise ValueError("partial_fit cannot continue a fit with features. Use one calibrator for each group.")
        notion = limits.check_choice(self.notion, "notion", get_args(FitNotion))
        check_alignment(X, time)
        scores, is_first_batch = X, self._model is None
        classes = self.classes if classes is None else classes
        if not is_first_batch:
            class_axis = self.class_axis_ if class_axis is None else class_axis
            if (columns := get_column_names(X)) is not None and len(columns) == self.n_features_in_:
                scores = to_host(X)[:, self.resolve_columns(columns)]
            if classes is None and not self.multi_label_:
                classes = np.array(self.score_classes_)
        options = RowOptions(logits=self.logits, classes=classes, class_axis=class_axis)
        options |= RowOptions(sample_weight=sample_weight, clusters=clusters, ignore_label=ignore_label)
        with set_thread_limit(self.n_jobs):
            data = validate_inputs(scores, y, options, notion, purpose="fit", is_batch=True)
            if not data.n_samples:
                return self
            times, time_type = NO_TIMES if time is None else validate_sample_times(time, data.provenance.sample_shape)
            if times is not None and data.provenance.input_indices is not None:
                times = times[data.provenance.input_indices]
            self.partial_fit_data(data, times, time_type, X)
        if is_first_batch:
            self._set_class_axis(X, class_axis)
        return self

    def _check_same_stream(self, data: CalibrationData, time_type: TimeType) -> None:
        """Raise `ValueError` if the classes or the type of time differ from those of earlier batches."""
        has_other_names = not data.is_multi_label and data.class_names != self.score_classes_
        if has_other_names or data.n_classes != len(self.score_classes_) or data.is_multi_label != self.multi_label_:
            raise ValueError(
                f"These rows have the classes {format_list(data.class_names, 8)}, "
                f"but earlier ones had {format_list(self.score_classes_, 8)}."
            )
        if time_type != self._time_type:
            names = {"batches": "no time", "numbers": "numbers as time", "dates": "dates as time"}
            raise ValueError(f"These rows have {names[time_type]}, but earlier ones had {names[self._time_type]}.")

    def partial_fit_data(
        self, data: CalibrationData, times: Array | None, time_type: TimeType, X: ArrayLike | None = None
    ) -> Self:
        """Run `partial_fit` on validated data. `times` has shape (n_samples,), or is None for the next time step."""
        limits.check_limit(data.n_classes, MAX_ONLINE_CLASSES, "classes")
        if (model := self._model) is not None:
            self._check_same_stream(data, time_type)
        if times is None:
            times = np.full(data.n_samples, model.latest_time + 1 if model else 1.0)
        elif time_type == "dates":
            check_no_outlying_times(times, _MAX_OUTLIER_DAYS, time_type)
        steps = _split_into_steps(times, time_type)
        with set_serial_blas():
            for indices in steps:
                midpoint = float(times[indices].min() + times[indices].max()) / 2
                model = update_online_model(model, data if len(steps) == 1 else data.take(indices), midpoint)
        assert model is not None
        if self._model is None:  # The first batch fixes the classes, and whether padded classes are masked.
            base_map = model.build_map(None, self.logits)
            fitted_map = base_map if data.is_multi_label else fit_calibration_map(data, lambda _: base_map)
            self.set_map(fitted_map, data.class_names, X)
        return self.set_model(model, time_type, None)

    def _build_map(self, model: OnlineModel, time: float | None) -> CalibrationMap:
        """Return the map of `model` at `time`, with the class mask of the current map if that has one."""
        base_map, current_map = model.build_map(time, self.logits), getattr(self, "map_", None)
        return replace(current_map, base_map=base_map) if isinstance(current_map, MaskedClassesMap) else base_map

    def set_model(self, model: OnlineModel, time_type: TimeType, time: float | None) -> Self:
        """Continue from `model`, and use its map for predictions at `time`; by default at the next time step."""
        self._model, self._time_type, self.map_ = model, time_type, self._build_map(model, time)
        return self

    def _get_model(self) -> OnlineModel:
        self._get_fitted_map()
        if self._model is None:
            raise ValueError("This OnlineCalibrator was fitted as a fixed map, so it has no time. Use partial_fit.")
        return self._model

    def forecast(self, time: TimesLike) -> Self:
        """Return a copy whose `predict_proba`, `save` and exports use the map for `time`, a date or a number."""
        model = self._get_model()
        return copy.copy(self).set_model(model, self._time_type, validate_scalar_time(time, "time", self._time_type))

    def predict_proba(
        self,
        X: ArrayLike,
        *,
        time: TimesLike | None = None,
        class_axis: int | None = None,
        features: FeaturesLike | None = None,
    ) -> Array:
        """Return calibrated probabilities in the order of `classes_`, as `BaseCalibrator.predict_proba` does.

        Args:
            time: When the predictions are made, per sample or as one value; by default one step after the latest
                labels. A time before those labels gets the current map.
        """
        if time is None:
            return super().predict_proba(X, class_axis=class_axis, features=features)
        model = self._get_model()
        # A shallow copy, because `copy.copy` would serialize the model.
        view = object.__new__(type(self))
        view.__dict__.update(vars(self))

        def predict_at(scores: Any, step_time: float) -> Array:
            view.map_ = self._build_map(model, step_time)
            return view.predict_proba(scores, class_axis=class_axis, features=features)

        if np.ndim(time) == 0:  # type: ignore[arg-type]
            return predict_at(X, validate_scalar_time(time, "time", self._time_type))
        check_alignment(X, time)
        # Validate all scores in one call, so that an error reports the sample's index in `X`.
        probs = self.predict_proba(X, class_axis=class_axis, features=features)
        validate_scalar_time(to_host(time).flat[0], "time", self._time_type)
        times, _ = validate_sample_times(time, (len(probs),))
        times = np.maximum(np.floor(times) if self._time_type == "dates" else times, math.floor(model.latest_time))
        scores = to_host(X)
        if (columns := get_column_names(X)) is not None:
            scores = scores[:, self.resolve_columns(columns)]
        _, time_ranks = np.unique(times, return_inverse=True)
        for indices in split_by_code(assign_time_steps(time_ranks, _MAX_STEPS_PER_CALL)).values():
            probs[indices] = predict_at(scores[indices], times[indices].max())
        return probs

    def plot(self, ax: "Axes | None" = None, *, label: Label | None = None) -> "Axes":
        """Plot the observed rate, the mean raw score and the mean calibrated forecast over time.

        Args:
            ax: The Matplotlib axes to draw on; by default new ones.
            label: For multi-label input, the label to plot; by default the first.

        Returns:
            The axes.
        """
        from calibrant._plotting.time_series import plot_history

        model, classes = self._get_model(), self.score_classes_
        if label is not None and (not self.multi_label_ or label not in classes):
            raise ValueError(f"label must be one of the labels of multi-label input; got {label!r}.")
        index = 0 if label is None else classes.index(label)
        name = classes[-1 if model.layout == "binary" else index]
        if (tracker := model.trackers[index]) is None:
            raise ValueError(f"The label {name!r} has no outcomes yet.")
        y_label = "Accuracy" if model.layout == "softmax" else f"Rate of class {name}"
        return plot_history(tracker.history, self._time_type, y_label, ax)

    def _build_content(self, method: str | None, options: Fields, subclass: str | None) -> Fields:
        online = {"model": to_fields(self._model), "time_type": self._time_type, "files": self.counted_files_}
        return super()._build_content(method, options, subclass) | {"online": online}

    def _load_content(self, content: Fields) -> None:
        super()._load_content(content)
        if online := content.get("online"):
            self._model = cast(OnlineModel | None, from_fields(online["model"]))
            self._time_type, self.counted_files_ = online["time_type"], online["files"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _ONLINE_ATTRIBUTES}
