"""The posterior of a calibration map over time.

A `CoefficientTracker` follows the coefficients of one map. It retains its recent steps, so that late labels can be
inserted at the time of their predictions. An `OnlineModel` holds the trackers of one stream of predictions.

A forecast is applied at a *strength*, a factor on its coefficients. The strengths are averaged by how well each has
predicted the next step's labels, which guards against dynamics that the filters do not model.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import Any, Literal, cast

import numpy as np

from calibrant._kernels.logistic import normalize_log_weights
from calibrant._maps.formulas import OneVsAllMap, PerLabelMap
from calibrant._maps.primitives import CalibrationMap
from calibrant._models.state_space import likelihoods
from calibrant._models.state_space.filters import FilterBank, FilterForecast, FilterState
from calibrant._models.state_space.likelihoods import BinaryStepLikelihood, StepLikelihood
from calibrant._storage.schema import saved_as
from calibrant._summary.bins import BinStatistics
from calibrant._utils.arrays import TINY, Array

MAX_ONLINE_CLASSES = 1000
# Limits on the retained steps and on the total size of their information matrices. Labels that are older than all
# retained steps are merged into the oldest.
_MAX_RETAINED_STEPS, _MAX_STEP_VALUES = 64, 1 << 20
_MAX_HISTORY = 1000  # batches
_MERGE_DISTANCE = 0.25  # batches within this fraction of the time unit belong to the same step
_MAX_ELAPSED_STEPS = 1e4  # a longer gap without data adds no more variance
_STRENGTHS, _STRENGTH_LOG_PRIOR = np.array([0.0, 0.5, 1.0]), np.array([0.0, -2.0, -2.0])
_CHANGE_POINT_EVIDENCE = 30.0  # log Bayes factor for a strength of 1 at a known change point

# "one-vs-rest" is for multiclass data of which only each class's binned statistics are available.
type TrackerLayout = Literal["binary", "softmax", "per-label", "one-vs-rest"]


@saved_as(
    "tracker-step",
    *("time", "information", "information_mean", "is_change_point"),
    unit="time_unit",
    gains="log_likelihood_ratios",
    data="retained_data",
)
@dataclass(frozen=True, eq=False)
class TrackerStep:
    """The labels of one time step.

    Attributes:
        time: When the predictions were made.
        time_unit: The typical time between steps when this one was added.
        information: Information matrix of the likelihood, from `fit_step_laplace`.
        information_mean: The corresponding information vector.
        log_likelihood_ratios: Log likelihood of the forecast at each strength, minus that at strength 0.
        retained_data: From `get_retained_data`, so that the batches of one step can be approximated jointly.
        is_change_point: Whether the map is known to have changed at this step.
    """

    time: float
    time_unit: float
    information: Array
    information_mean: Array
    log_likelihood_ratios: Array
    retained_data: Array | None
    is_change_point: bool = False


@saved_as("tracker-state", "time", "filters", gains="log_likelihood_ratios")
@dataclass(frozen=True, eq=False)
class TrackerState:
    """The posterior after a step.

    Attributes:
        time: The time of that step, or None for the prior.
        filters: The state of the Kalman filters.
        log_likelihood_ratios: Discounted sum of the steps' `log_likelihood_ratios`, shape (n_strengths,).
    """

    time: float | None
    filters: FilterState
    log_likelihood_ratios: Array

    @property
    def strength_weights(self) -> Array:
        """The posterior probability of each strength."""
        return normalize_log_weights(self.log_likelihood_ratios + _STRENGTH_LOG_PRIOR)

    def count_steps_until(self, time: float, time_unit: float) -> float:
        """Return the non-negative number of time units from this state to `time`; 0 for the prior."""
        return 0.0 if self.time is None else min(max(time - self.time, 0) / time_unit, _MAX_ELAPSED_STEPS)

    def predict(self, bank: FilterBank, n_steps: float) -> FilterForecast:
        """Return the forecast `n_steps` ahead. The last result is cached, because the next batch often needs it."""
        cached = self.__dict__.get("_forecast")
        if cached is None or cached[0] != n_steps:
            cached = self.__dict__["_forecast"] = n_steps, bank.predict(self.filters, n_steps)
        return cast(FilterForecast, cached[1])

    def advance(self, bank: FilterBank, step: TrackerStep) -> TrackerState:
        """Return the posterior after `step`."""
        n_steps = self.count_steps_until(step.time, step.time_unit)
        if step.is_change_point:
            forecast = bank.predict(self.filters, n_steps, is_change_point=True)
            log_ratios = _CHANGE_POINT_EVIDENCE * _STRENGTHS
        else:
            forecast = self.predict(bank, n_steps)
            log_ratios = bank.evidence_discount * self.log_likelihood_ratios + step.log_likelihood_ratios
        return TrackerState(step.time, bank.update(forecast, step.information, step.information_mean), log_ratios)


def _compute_log_bayes_factor(information: Array, information_mean: Array, variance: Array) -> float:
    """Return the log Bayes factor for coefficients from N(0, `variance`), against coefficients of 0."""
    precision = information + np.diag(1 / variance)
    log_determinant = np.linalg.slogdet(precision)[1] + np.log(variance).sum()
    return float(information_mean @ np.linalg.solve(precision, information_mean) - log_determinant) / 2


@saved_as("tracker", "bank", "checkpoint", "steps", "class_weights", "history", "logit_center")
@dataclass(frozen=True, eq=False)
class CoefficientTracker:
    """The immutable posterior of one map's coefficients.

    Attributes:
        bank: The dynamics of the filters.
        checkpoint: The state before `steps`.
        steps: The retained steps, in order of time.
        class_weights: The latest weight of one observation of each class; 0 until the class is observed.
        history: Shape (n_batches, 6). The columns are a batch's time, total weight, effective sample size, and the
            weighted sums of its outcomes, of its predictions and of their forecast calibrated values.
        logit_center: The log-odds at which the basis of a binary map is centered.
    """

    bank: FilterBank
    checkpoint: TrackerState
    steps: tuple[TrackerStep, ...]
    class_weights: Array
    history: Array
    logit_center: float = 0.0

    @classmethod
    def build_prior(cls, n_coefficients: int, logit_center: float = 0.0) -> CoefficientTracker:
        """Return a tracker without steps."""
        bank = FilterBank.build_default()
        checkpoint = TrackerState(None, bank.build_prior(n_coefficients), np.zeros(len(_STRENGTHS)))
        return cls(bank, checkpoint, (), np.zeros(1), np.empty((0, 6)), logit_center)

    @cached_property
    def _states(self) -> list[TrackerState]:
        """A cache that grows on demand. Element i is the state after the first i `steps`."""
        return [self.checkpoint]

    def _get_state(self, n_steps: int) -> TrackerState:
        """Return the state after the first `n_steps` retained steps."""
        for index in range(len(self._states) - 1, n_steps):
            # Unlike append, slice assignment stays correct if another thread computes the same state.
            self._states[index + 1 : index + 2] = [self._states[index].advance(self.bank, self.steps[index])]
        return self._states[n_steps]

    def _replace_steps(self, steps: tuple[TrackerStep, ...], first_changed: int, **changes: Any) -> CoefficientTracker:
        """Return a tracker with new `steps` and other field `changes`, reusing the states before `first_changed`.

        The oldest steps beyond the retention limits are absorbed into the checkpoint.
        """
        max_steps = min(max(_MAX_STEP_VALUES // steps[0].information.size, 2), _MAX_RETAINED_STEPS)
        n_dropped = min(max(len(steps) - max_steps, 0), first_changed)
        self._get_state(first_changed)
        tracker = replace(self, checkpoint=self._states[n_dropped], steps=steps[n_dropped:], **changes)
        tracker._states[:] = self._states[n_dropped : first_changed + 1]
        return tracker

    @property
    def latest_time(self) -> float:
        return self.steps[-1].time

    @cached_property
    def time_unit(self) -> float | None:
        """The median time between the retained steps, or None if there are fewer than two."""
        intervals = [later.time - earlier.time for earlier, later in pairwise(self.steps)]
        return median(intervals) if intervals else None

    def predict(self, time: float | None) -> tuple[Array, Array]:
        """Return the mean and the variance of the coefficients at `time`, by default one step after the latest.

        The coefficients are multiplied by the posterior mean strength, so they are near 0 if forecasts have not helped.
        """
        state = self._get_state(len(self.steps))
        n_steps = 1.0 if time is None or self.time_unit is None else state.count_steps_until(time, self.time_unit)
        forecast = state.predict(self.bank, n_steps)
        strength = state.strength_weights @ _STRENGTHS
        return strength * forecast.mean, strength**2 * forecast.variance

    def _find_step(self, time: float) -> tuple[int, bool]:
        """Return the index in `steps` for a batch at `time`, and whether it is merged into the step at that index."""
        times = [step.time for step in self.steps]
        index = bisect_left(times, time)
        if index == 0 and self.checkpoint.time is not None:
            return 0, True
        neighbors = range(max(index - 1, 0), min(index + 1, len(times)))
        nearest = min(neighbors, key=lambda neighbor: abs(times[neighbor] - time), default=None)
        if nearest is not None and abs(times[nearest] - time) <= _MERGE_DISTANCE * (self.time_unit or 0):
            return nearest, True
        return index, False

    def _compute_scale(self, likelihood: StepLikelihood, design_effect: float) -> tuple[float, Array]:
        """Return the factor that equates the information to the variance of the score, and new `class_weights`."""
        totals, squared_totals, variances = likelihood.sum_by_class()
        class_weights = np.where(totals > 1e-9 * totals.sum(), squared_totals / (totals + TINY), self.class_weights)
        imputed_weights = np.where(class_weights > 0, class_weights, class_weights.max())
        variances = variances + TINY
        return float(variances.sum() / (variances @ imputed_weights)) / design_effect, class_weights

    def add_step(self, likelihood: StepLikelihood, time: float, design_effect: float) -> CoefficientTracker:
        """Return the posterior with one more batch, whose predictions were made at `time`."""
        index, is_merged = self._find_step(time)
        time_unit = self.time_unit or (abs(time - self.latest_time) if self.steps else 0) or 1.0
        state = self._get_state(index)
        *_, mean, variance = state.predict(self.bank, state.count_steps_until(time, time_unit))

        # Score the forecast on the new labels.
        scale, class_weights = self._compute_scale(likelihood, design_effect)
        log_likelihoods, prediction_sums = likelihood.score_forecasts(mean, variance, _STRENGTHS)
        log_ratios = scale * (log_likelihoods - log_likelihoods[0])
        weight, outcome_sum = likelihood.sum_outcomes()
        forecast_sum = state.strength_weights @ prediction_sums
        record = [time, weight, scale * weight, outcome_sum, prediction_sums[0], forecast_sum]
        history = np.concatenate([self.history[1 - _MAX_HISTORY :], [record]])

        # Approximate the likelihood of the step, including any earlier batches of it.
        later_steps, earlier, is_change_point = self.steps[index:], None, False
        step_time, step_unit = time, time_unit
        if is_merged:
            existing, later_steps = later_steps[0], later_steps[1:]
            step_time, step_unit, is_change_point = existing.time, existing.time_unit, existing.is_change_point
            log_ratios = existing.log_likelihood_ratios + log_ratios
            if existing.retained_data is None:
                earlier = existing.information, existing.information_mean
            else:
                likelihood = likelihood.merge_data(existing.retained_data)
                scale, class_weights = self._compute_scale(likelihood, design_effect)
        approximation = likelihoods.fit_step_laplace(likelihood, scale, mean, variance, earlier)
        retained_data = None if earlier else likelihood.get_retained_data()

        if state.time is None:  # the first step has no forecast to score, so its own evidence is used instead
            log_ratios = _compute_log_bayes_factor(*approximation, variance) * _STRENGTHS * (2 - _STRENGTHS)
            if self.time_unit is None:
                later_steps = tuple(replace(later, time_unit=time_unit) for later in later_steps)
        step = TrackerStep(step_time, step_unit, *approximation, log_ratios, retained_data, is_change_point)
        steps = *self.steps[:index], step, *later_steps
        return self._replace_steps(steps, index, class_weights=class_weights, history=history)

    def mark_change_point(self, time: float) -> CoefficientTracker:
        """Return the posterior given a permanent change of the map at the first retained step at or after `time`."""
        index = min(bisect_left([step.time for step in self.steps], time), len(self.steps) - 1)
        marked = replace(self.steps[index], is_change_point=True)
        return self._replace_steps((*self.steps[:index], marked, *self.steps[index + 1 :]), index)


@saved_as("online-model", "layout", "trackers")
@dataclass(frozen=True, eq=False)
class OnlineModel:
    """The immutable posterior of the calibration map of one stream of predictions.

    Attributes:
        layout: The form of the map.
        trackers: One tracker for the "binary" and "softmax" layouts, and otherwise one for each label or class. A
            tracker is None until it has labels.
    """

    layout: TrackerLayout
    trackers: tuple[CoefficientTracker | None, ...]

    @property
    def latest_time(self) -> float:
        return max(tracker.latest_time for tracker in self.trackers if tracker)

    def add_statistics(
        self, stats: Sequence[BinStatistics], time: float, design_effects: Sequence[float] = ()
    ) -> OnlineModel:
        """Return the model with one more batch, for any layout but "softmax".

        Args:
            stats: Binned statistics of each tracker's binary problem.
            time: When the predictions were made.
            design_effects: The design effect of each problem; 1 by default.
        """
        trackers = []
        design_effects = design_effects or [1.0] * len(stats)
        for tracker, bin_stats, design_effect in zip(self.trackers, stats, design_effects, strict=True):
            if bin_stats.weight.any():
                likelihood = BinaryStepLikelihood.from_statistics(bin_stats, tracker.logit_center if tracker else None)
                tracker = tracker or CoefficientTracker.build_prior(likelihood.n_coefficients, likelihood.logit_center)
                tracker = tracker.add_step(likelihood, time, design_effect)
            trackers.append(tracker)
        return replace(self, trackers=tuple(trackers))

    def add_multiclass_step(self, likelihood: StepLikelihood, time: float, design_effect: float) -> OnlineModel:
        """Return the model with one more batch, for the "softmax" layout."""
        tracker = self.trackers[0] or CoefficientTracker.build_prior(likelihood.n_coefficients)
        return replace(self, trackers=(tracker.add_step(likelihood, time, design_effect),))

    def mark_change_point(self, time: float) -> OnlineModel:
        """Return the model given a permanent change of every tracker's map at `time`."""
        return replace(self, trackers=tuple(tracker and tracker.mark_change_point(time) for tracker in self.trackers))

    def build_map(self, time: float | None, logits: bool) -> CalibrationMap:
        """Return the calibration map for new predictions.

        Args:
            time: When the predictions are made; None for one step after the latest labels.
            logits: Whether the map takes logits instead of probabilities.
        """
        if self.layout == "softmax" and (tracker := self.trackers[0]):
            return likelihoods.build_softmax_map(*tracker.predict(time), logits)
        takes_logits = logits and self.layout != "one-vs-rest"
        zeros = np.zeros(BinaryStepLikelihood.n_coefficients)
        maps = tuple(
            likelihoods.build_binary_map(*tracker.predict(time), tracker.logit_center, takes_logits)
            if tracker
            else likelihoods.build_binary_map(zeros, zeros, 0.0, takes_logits)
            for tracker in self.trackers
        )
        if self.layout == "binary":
            return maps[0]
        return PerLabelMap(maps) if self.layout == "per-label" else OneVsAllMap(logits, maps)
