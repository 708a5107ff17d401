"""A monitor's sequential test since its last restart: the e-process, its alarm and a bounded history of the data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from calibrant._data import CalibrationData
from calibrant._inference.result import Direction
from calibrant._kernels.logistic import logit
from calibrant._monitoring import correlation
from calibrant._monitoring.correlation import BatchLikelihoodRatios, StepMoments, Warmup
from calibrant._monitoring.evidence import MAX_CENTERED_LOGIT, Alternatives, EValueMixture
from calibrant._statistics.variance import ClusterSummary, inflate_for_df
from calibrant._storage.schema import saved_as
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import LogitGrid
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, split_by_code

MAX_MONITORED_CLASSES = 32  # with more classes, only the top-label confidence is tested
MAX_MONITORED_LABELS = 200
_MAX_GROUP_STREAMS = 5000
_MAX_WARMUP_BATCHES = 100
_MAX_HISTORY_WINDOWS = 48
_N_BINS = 256

_CONFIDENCE_WEIGHT = 0.4  # mixture weight of the top-label confidence, as opposed to the classes
_GROUPS_WEIGHT = 0.5  # mixture weight of the groups, as opposed to all samples together
_LATER_GROUPS_WEIGHT = 0.2  # fraction of the groups' weight that is reserved for those absent from the first step
_GROUP_THRESHOLD_FRACTION = 0.25  # an alarm lists the groups that reach this fraction of its threshold
_WEIGHT_WARMUP_SAMPLES = 3000  # enough to include, with probability 0.998, samples that were undersampled 1 in 500
_FORGETTING_FACTOR = 0.98  # per step, for `center_sums` and `cluster_squares`


class MonitorConfig(Protocol):
    """The parameters of `Monitor` that affect its updates."""

    tolerance: float
    false_alarms: float
    maturity: float
    logits: bool


@saved_as(
    "alarm", "direction", "groups", raised="raised_time", step="start_step", since="start_time", event="problem_index"
)
@dataclass(frozen=True)
class Alarm:
    """A rejection of the null hypothesis, described by the largest component of the mixture.

    Attributes:
        raised_time: Time at which the e-value first reached the threshold.
        start_step: Step index of the most likely change point.
        start_time: Time of that change point.
        direction: Direction of the miscalibration.
        problem_index: Index into `list_monitored_problems`.
        groups: Groups with evidence of miscalibration, strongest first.
    """

    raised_time: float
    start_step: int
    start_time: float
    direction: Direction
    problem_index: int
    groups: tuple[str, ...]


@saved_as("stretch", "first_step", "start", "end", rows="n_samples", sums="bin_stats")
@dataclass(frozen=True, eq=False)
class HistoryWindow:
    """The binned statistics of consecutive steps, whose times range from `start` to `end`."""

    first_step: int
    start: float
    end: float
    n_samples: int
    bin_stats: Array  # stacked `BinStatistics`, shape (5, n_problems, n_bins)

    def __add__(self, later: HistoryWindow) -> HistoryWindow:
        start, end = min(self.start, later.start), max(self.end, later.end)
        n_samples = self.n_samples + later.n_samples
        return HistoryWindow(self.first_step, start, end, n_samples, self.bin_stats + later.bin_stats)


def _compress_history(history: tuple[HistoryWindow, ...], alarm: Alarm | None) -> tuple[HistoryWindow, ...]:
    """If `history` is too long, merge the adjacent pair that is shortest for its age, except across `alarm`'s start."""
    if len(history) <= _MAX_HISTORY_WINDOWS:
        return history
    first_steps = np.array([window.first_step for window in history])
    starts, ends = first_steps[:-2], first_steps[2:]
    relative_lengths = (ends - starts) / (first_steps[-1] - ends + _MAX_HISTORY_WINDOWS / 4)
    if alarm:
        relative_lengths[(starts < alarm.start_step) & (alarm.start_step < ends)] = np.inf
    index = int(relative_lengths.argmin())
    return (*history[:index], history[index] + history[index + 1], *history[index + 2 :])


def list_monitored_problems(data: CalibrationData) -> list[CalibrationData]:
    """Return the binary problems to test: binary `data` itself, each label, or the top label and then each class."""
    if data.is_binary:
        return [data]
    if data.is_multiclass and data.n_classes > MAX_MONITORED_CLASSES:
        return [data.top_label]
    class_problems = [data.select_class(index) for index in range(data.n_classes)]
    return class_problems if data.is_multi_label else [data.top_label, *class_problems]


def _find_max_weights(binary_data: CalibrationData) -> list[float]:
    """Return the largest weight of a single observation, among the negative samples and among the positive ones."""
    if binary_data.sampling.weights is None:
        return [1.0, 1.0]
    weights = binary_data.sampling.scale_variance(binary_data.sampling.weights)
    return [float(weights.max(initial=0, where=binary_data.labels == label)) for label in (0, 1)]


def _sum_cluster_squares(binary_data: CalibrationData, logit_center: float) -> Array:
    """Return the sums from which the design effect of the clusters is estimated, shape (5,).

    They are the squared scores of a shift and of a slope summed over clusters, the same two summed over samples, and
    the number of clusters.
    """
    sampling = binary_data.sampling
    if not binary_data.n_samples or sampling.cluster_codes is None:
        return np.zeros(5)
    probs = binary_data.probs
    x = (logit(probs).clip(-30, 30) - logit_center).clip(-MAX_CENTERED_LOGIT, MAX_CENTERED_LOGIT)
    scores = np.stack([sampling.weights_or_ones, sampling.weights_or_ones * x]) * (binary_data.labels - probs)
    by_cluster = [np.square(np.bincount(sampling.cluster_codes, values)).sum() for values in scores]
    by_sample = sampling.scale_variance(np.square(scores)).sum(axis=1)
    return np.array([*by_cluster, *by_sample, sampling.cluster_codes.max() + 1])


def _estimate_cluster_effects(cluster_squares: Array) -> Array:
    """Return each stream's design effect from its running `_sum_cluster_squares`, shape (n_streams,)."""
    ratios = (cluster_squares[:, :2] / (cluster_squares[:, 2:4] + TINY)).max(axis=1, initial=1)
    cluster_counts = cluster_squares[:, 4].round().clip(1, 1000).astype(int)
    dfs = [ClusterSummary(np.ones(count), count).df for count in cluster_counts]
    return np.array([inflate_for_df(ratio, df) for ratio, df in zip(ratios, dfs, strict=True)])


@saved_as(
    "watch",
    *("history", "alarm", "step_moments", "warmup"),
    bets="alternatives",
    knee="grid_scale",
    groups="group_names",
    evidence="mixture",
    steps="n_steps",
    grouped_count="n_group_problems",
    places="n_bins",
    pivots="center_sums",
    heaviest="max_weights",
    squares="cluster_squares",
)
@dataclass(frozen=True, eq=False)
class EProcess:
    """An immutable sequential test of calibration.

    Its first `n_problems` streams are the binary problems on all samples. Each group then adds one stream for each of
    the first `n_group_problems` problems.

    Attributes:
        alternatives: The alternative hypotheses.
        mixture: The evidence so far.
        center_sums: Running sums of information * logit and of information, shape (n_problems, 2). Their ratio is the
            logit center, around which slopes are defined.
        max_weights: Largest weight of a negative and of a positive sample so far, shape (n_problems, 2).
        cluster_squares: Running sums of `_sum_cluster_squares`, shape (n_streams, 5).
        n_bins: Size of the logit grid.
        grid_scale: Softsign scale of the logit grid.
        history: Statistics of all steps, in windows that grow with their age.
        warmup: None once the warm-up has ended.
    """

    alternatives: Alternatives
    mixture: EValueMixture
    center_sums: Array
    max_weights: Array
    cluster_squares: Array
    n_group_problems: int = 1
    n_bins: int = _N_BINS
    grid_scale: float = LogitGrid.softsign_scale
    group_names: tuple[str, ...] = ()
    history: tuple[HistoryWindow, ...] = ()
    n_steps: int = 0
    alarm: Alarm | None = None
    step_moments: StepMoments = field(default_factory=StepMoments)
    warmup: Warmup | None = None

    @classmethod
    def build_empty(cls, data: CalibrationData, has_groups: bool) -> EProcess:
        """Return a test without evidence, for input with the classes of `data`."""
        n_problems = len(list_monitored_problems(data.take(slice(1))))
        weights = np.ones(n_problems)
        if data.is_multiclass:
            weights[0] = _CONFIDENCE_WEIGHT
            weights[1:] = (1 - _CONFIDENCE_WEIGHT) / max(n_problems - 1, 1)
        weights *= (1 - _GROUPS_WEIGHT if has_groups else 1) / weights.sum()
        alternatives = Alternatives.build_default()
        mixture = EValueMixture.from_weights(weights, len(alternatives.effect_sizes))
        zeros = np.zeros((n_problems, 2))
        n_group_problems = n_problems if data.is_multi_label else 1
        return cls(alternatives, mixture, zeros, zeros, np.zeros((n_problems, 5)), n_group_problems)

    @property
    def n_problems(self) -> int:
        return len(self.center_sums)

    @property
    def n_samples(self) -> int:
        return sum(window.n_samples for window in self.history)

    @property
    def _grid(self) -> LogitGrid:
        return LogitGrid(self.n_bins, self.grid_scale)

    @property
    def _bin_logits(self) -> Array:
        return self._grid.invert_softsign(self._grid.compute_centers(np.arange(self.n_bins)))

    @property
    def _logit_centers(self) -> Array:
        return self.center_sums[:, 0] / (self.center_sums[:, 1] + TINY)

    @property
    def _weight_bounds(self) -> Array:
        """`max_weights`, with the overall maximum for a label that has not occurred yet."""
        return np.where(self.max_weights > 0, self.max_weights, self.max_weights.max())

    def is_inconclusive(self, false_alarms: float) -> bool:
        """Return whether only the warm-up's discount for correlation prevents an alarm."""
        if self.alarm or self.warmup is None:
            return False
        no_correlation = np.zeros((len(self.cluster_squares), 2))
        mixture = self.warmup.compute_mixture(no_correlation, self.alternatives.mixture_weights)
        return mixture.log_e_value >= -math.log(false_alarms)

    def sum_history_since(self, time: float, problem_index: int) -> BinStatistics:
        """Return one problem's totals over the windows that start at or after `time`, or else over the last window."""
        windows = [window for window in self.history if window.start >= time] or self.history[-1:]
        return BinStatistics(np.sum([window.bin_stats[:, problem_index] for window in windows], axis=0)).sum(axis=0)

    def add_step(
        self, data: CalibrationData, times: Array, group_names: Sequence[str], has_times: bool, config: MonitorConfig
    ) -> EProcess:
        """Return the test after one more step.

        Args:
            data: The labeled samples of the step.
            times: Their times, shape (n_samples,).
            group_names: The name of each code in `data.groups`.
            has_times: False if `times` are batch numbers.
            config: The tolerance and the false alarm probability.
        """
        updated, data = self._register_groups(data, group_names)
        start, end = float(times.min()), float(times.max())
        problems = list_monitored_problems(data)
        stacked_stats = np.concatenate([updated._compute_bin_stats(problem).stacked for problem in problems], axis=1)
        bin_stats = BinStatistics(stacked_stats)
        updated = updated._update_running_sums(problems, bin_stats)
        log_ratios, moments, is_active = updated._evaluate_streams(problems, bin_stats, config.tolerance)

        if data.sampling.cluster_keys is not None:
            effects = _estimate_cluster_effects(updated.cluster_squares)[:, None]
            log_ratios /= effects
            moments[..., [correlation.VARIANCE_INDEX, correlation.OBSERVED_VARIANCE_INDEX]] *= effects[..., None]
            stacked_stats[3:] *= effects[: self.n_problems]  # the squared weights, which set the plot's error bars
        if data.sampling.is_weighted and not updated._has_weight_bounds(data.sampling.n_observations):
            log_ratios[:] = 0
            is_active[:] = 0

        step_moments, correlations, sizes = self.step_moments.add_batch(math.floor(start), moments, has_times)
        ratios = BatchLikelihoodRatios(self.n_steps, start, log_ratios, is_active, sizes)
        updated = updated._update_mixture(ratios, step_moments, correlations)

        is_rejected = updated.mixture.log_e_value >= -math.log(config.false_alarms)
        alarm = updated._build_alarm(end, config.false_alarms) if is_rejected else self.alarm
        window = HistoryWindow(self.n_steps, start, end, data.sampling.n_observations, stacked_stats)
        history = _compress_history((*self.history, window), alarm)
        updated = replace(updated, history=history, alarm=alarm, n_steps=self.n_steps + 1)
        return updated._refine_alarm_start(config.tolerance) if is_rejected else updated

    def _register_groups(self, data: CalibrationData, names: Sequence[str]) -> tuple[EProcess, CalibrationData]:
        """Return the test with streams for any new groups, and `data` with its groups as indices into `group_names`."""
        if data.groups is None:
            return self, data
        present_names = [names[code] for code in np.unique(data.groups).tolist()]
        all_names = tuple(dict.fromkeys([*self.group_names, *present_names]))
        indices = {name: index for index, name in enumerate(all_names)}
        data = replace(data, groups=np.array([indices.get(name, 0) for name in names])[data.groups])
        n_new_groups = len(all_names) - len(self.group_names)
        if not n_new_groups:
            return self, data

        limits.check_limit(len(all_names) * self.n_group_problems, _MAX_GROUP_STREAMS, "pairs of a group and a label")
        # New groups get only a fraction of the unassigned mixture weight, so that any number can be added later.
        unassigned_weight = _GROUPS_WEIGHT - np.exp(self.mixture.log_stream_weights[self.n_problems :]).sum()
        fraction = n_new_groups / (len(all_names) + 1) if self.group_names else 1 - _LATER_GROUPS_WEIGHT
        n_new_streams = n_new_groups * self.n_group_problems
        mixture = self.mixture.add_streams(np.full(n_new_streams, unassigned_weight * fraction / n_new_streams))
        cluster_squares = np.vstack([self.cluster_squares, np.zeros((n_new_streams, 5))])
        return replace(self, group_names=all_names, mixture=mixture, cluster_squares=cluster_squares), data

    def _compute_bin_stats(self, binary_data: CalibrationData, groups: Array | None = None) -> BinStatistics:
        """Return statistics of shape (n_groups, n_bins), or (1, n_bins) without `groups`."""
        n_groups = 1 if groups is None else len(self.group_names)
        if not binary_data.n_samples:
            return BinStatistics(np.zeros((5, n_groups, self.n_bins)))
        return self._grid.aggregate(binary_data, groups, n_groups)

    def _iter_group_streams(self) -> Iterator[tuple[int, slice]]:
        """Yield the index of each problem that is tested by group, and the slice of its streams."""
        for index in range(self.n_group_problems if self.group_names else 0):
            yield index, slice(self.n_problems + index, None, self.n_group_problems)

    def _update_running_sums(self, problems: list[CalibrationData], bin_stats: BinStatistics) -> EProcess:
        """Add a step to `center_sums`, `max_weights` and `cluster_squares`. A step may be a single cluster."""
        information = bin_stats.predicted * (1 - bin_stats.mean_prediction)
        step_sums = np.column_stack([information @ self._bin_logits, information.sum(axis=1)])
        center_sums = _FORGETTING_FACTOR * self.center_sums + step_sums
        max_weights = np.maximum(self.max_weights, [_find_max_weights(problem) for problem in problems])
        squares = _FORGETTING_FACTOR * self.cluster_squares
        updated = replace(self, center_sums=center_sums, max_weights=max_weights, cluster_squares=squares)
        if problems[0].sampling.cluster_keys is None:
            return updated

        centers = updated._logit_centers
        for index, problem in enumerate(problems):
            squares[index] += _sum_cluster_squares(problem, centers[index])
        for index, streams in self._iter_group_streams():
            problem = problems[index]
            if problem.n_samples and problem.groups is not None:
                for group, members in split_by_code(problem.groups).items():
                    squares[streams][group] += _sum_cluster_squares(problem.take(members), centers[index])
        return updated

    def _evaluate_streams(
        self, problems: list[CalibrationData], bin_stats: BinStatistics, tolerance: float
    ) -> tuple[Array, Array, Array]:
        """Evaluate one step in every stream, assuming independent samples.

        Args:
            problems: The step's binary problems.
            bin_stats: Their statistics over all groups, shape (n_problems, n_bins).
            tolerance: Half-width of the null hypothesis, in logits.

        Returns:
            The log likelihood ratios, shape (n_streams, n_alternatives); the score moments, shape
            (n_streams, 2, N_MOMENTS); and 1.0 for each stream that has samples, shape (n_streams,).
        """
        blocks = [(index, slice(index, index + 1), bin_stats[index, None]) for index in range(self.n_problems)]
        for index, streams in self._iter_group_streams():
            blocks.append((index, streams, self._compute_bin_stats(problems[index], problems[index].groups)))

        centered_logits = self._bin_logits - self._logit_centers[:, None]
        bounds = self._weight_bounds
        log_ratios = np.zeros_like(self.mixture.log_components)
        moments = np.zeros((len(log_ratios), 2, correlation.N_MOMENTS))
        is_active = np.zeros(len(log_ratios))
        for index, streams, stats in blocks:
            logits = centered_logits[index]
            log_ratios[streams] = self.alternatives.compute_log_ratios(stats, logits, tolerance, bounds[index])
            moments[streams] = correlation.compute_score_moments(stats, logits, bounds[index])
            is_active[streams] = stats.weight.any(axis=1)
        return log_ratios, moments, is_active

    def _has_weight_bounds(self, n_new_samples: int) -> bool:
        """Return whether `max_weights` can be taken to bound future weights. No evidence accumulates until it can.

        Undersampled observations are rare, and their absence from the first steps would look like miscalibration.
        """
        has_started = self.mixture.n_active_steps.any()
        has_both_labels_and_distinct_weights = self.max_weights.all() and np.ptp(self.max_weights) > 0
        has_enough_samples = n_new_samples + self.n_samples >= _WEIGHT_WARMUP_SAMPLES
        return bool(has_started or has_both_labels_and_distinct_weights or has_enough_samples)

    def _update_mixture(self, ratios: BatchLikelihoodRatios, moments: StepMoments, correlations: Array) -> EProcess:
        """Return the test with a batch's `ratios` in its mixture, and with `moments`, which include that batch."""
        weights = self.alternatives.mixture_weights
        warmup = self.warmup if len(self.step_moments.steps) else Warmup(self.mixture)
        if warmup and len(moments.steps) <= correlation.WARMUP_STEPS and len(warmup.batch_ratios) < _MAX_WARMUP_BATCHES:
            warmup = warmup.add_batch(ratios, self.mixture.log_stream_weights)
            mixture = warmup.compute_mixture(correlations, weights)
        else:
            warmup = None
            mixture = ratios.update_mixture(self.mixture, correlations, weights)
        return replace(self, mixture=mixture, warmup=warmup, step_moments=moments)

    def _build_alarm(self, time: float, false_alarms: float) -> Alarm:
        """Describe the largest component of the mixture, after a step that ends at `time`."""
        log_totals = self.mixture.log_stream_totals
        stream = int(log_totals.argmax())
        alternative = int(self.mixture.log_components[stream].argmax())
        problem_index = stream if stream < self.n_problems else (stream - self.n_problems) % self.n_group_problems

        group_totals = log_totals[self.n_problems :].reshape(-1, self.n_group_problems).max(axis=1)
        threshold = min(math.log(_GROUP_THRESHOLD_FRACTION / false_alarms), log_totals[stream])
        groups = [self.group_names[index] for index in np.argsort(-group_totals) if group_totals[index] >= threshold]

        start_step, start_time = self.mixture.change_points[stream, alternative].tolist()
        raised_time = self.alarm.raised_time if self.alarm else max([time, *(window.end for window in self.history)])
        start_time = min(start_time, raised_time)
        direction = self.alternatives.get_direction(alternative)
        return Alarm(raised_time, int(start_step), start_time, direction, problem_index, tuple(groups))

    def _refine_alarm_start(self, tolerance: float) -> EProcess:
        """If labels arrived out of order, estimate the alarm's change point again from the history sorted by time."""
        start_times = np.array([window.start for window in self.history])
        stream = int(self.mixture.log_stream_totals.argmax())
        # The history has no statistics for the streams of groups.
        if self.alarm is None or stream >= self.n_problems or (np.diff(start_times) >= 0).all():
            return self
        stats = BinStatistics(np.stack([window.bin_stats[:, stream] for window in self.history], axis=1))
        logits = self._bin_logits - self._logit_centers[stream]
        log_ratios = self.alternatives.compute_log_ratios(stats, logits, tolerance, self._weight_bounds[stream])
        newest_first = np.argsort(-start_times)
        log_ratios_since = np.cumsum(log_ratios[newest_first, self.mixture.log_components[stream].argmax()])
        start_time = float(start_times[newest_first[log_ratios_since.argmax()]])
        return replace(self, alarm=replace(self.alarm, start_time=min(start_time, self.alarm.raised_time)))
