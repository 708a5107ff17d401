"""All statistics that a report shows for one model, computed from its `DataSummary`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from statistics import fmean

import numpy as np

from calibrant._calibration.crossfit import (
    Gain,
    compute_loss_reduction,
    cross_predict_with_features,
    estimate_default_loss_reduction,
)
from calibrant._data import CalibrationData
from calibrant._data.features import Feature
from calibrant._data.notions import CLASS_WISE, MULTI_LABEL, POSITIVE_CLASS, TOP_LABEL, Notion, resolve_notion
from calibrant._decision.curves import DEFAULT_THRESHOLDS, compute_net_benefit
from calibrant._diagnostics.drift import Timeline, build_timeline
from calibrant._diagnostics.grades import Grade, build_grades, count_by_grade
from calibrant._diagnostics.groups import Group, Part, compare_groups, evaluate_subgroup, reject_holm
from calibrant._diagnostics.reliability import (
    CurveColumns,
    Reliabilities,
    Reliability,
    compute_adaptive_bins,
    compute_bin_frequencies,
    compute_smooth_curve,
)
from calibrant._diagnostics.segments import Segment, Segments, search_segments
from calibrant._inference.adapters import map_binary_posteriors
from calibrant._inference.conditional import FeatureError
from calibrant._inference.error import InferenceConfig, estimate_l1_error, estimate_summary_errors
from calibrant._inference.intervals import compute_mean_prediction
from calibrant._inference.result import CalibrationError
from calibrant._metrics.binned import compute_binned_ece, compute_binned_mce, compute_smooth_ece
from calibrant._metrics.calibration import estimate_feature_errors, prepare_fit_data
from calibrant._metrics.clinical import (
    ClinicalPanel,
    build_clinical_panel,
    estimate_agreement,
    estimate_posterior_errors,
)
from calibrant._metrics.discrimination import Performance, count_observed_events, estimate_performance_metrics
from calibrant._metrics.proper import Decomposition, aggregate_decompositions, decompose_isotonic
from calibrant._metrics.significance import get_max_grades
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._summary.bins import BinStatistics
from calibrant._summary.losses import LOSS_FUNCTIONS
from calibrant._summary.summary import DataSummary
from calibrant._summary.trials import build_subgroup_selector, count_trials, pool_trials
from calibrant._utils import limits
from calibrant._utils.arrays import Array, Label, split_by_code
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import set_serial_blas

MIN_MCE_BIN_SIZE = 30  # The residual of a smaller bin is mostly sampling noise.
_MAX_ASSESSED_CLASSES = 1000
_MAX_FITTED_CLASSES = 32  # Number of candidates for the list of worst classes.
_MAX_LISTED_CLASSES = 10
_MAX_PLOTTED_CLASSES = 5
_MAX_FLAGGED_CLASS_PLOTS = 3
_MAX_REGRESSION_GROUPS = 100
_N_ADAPTIVE_BINS = 6
_N_NULL_ECE_RESAMPLES = 1000
_THRESHOLD_UPPER_LIMITS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1


@dataclass(frozen=True, eq=False)
class ReportConfig:
    """The options and auxiliary columns of a report. Each column is aligned with `DataSummary.sample`.

    Attributes:
        notion: Notion of the primary calibration error.
        level: Confidence level.
        group_names: Name of each group code, in display order.
        times: Time of each sample.
        features: Features to search for segments.
        is_confidence_input: Whether binary input is already a top-label confidence with a correctness label.
        grades: The grade names, and the grade code of each sample.
    """

    notion: Notion
    level: float
    group_names: Mapping[int, Label] = field(default_factory=dict)
    times: Array | None = None
    features: tuple[Feature, ...] = ()
    is_confidence_input: bool = False
    grades: tuple[list[Label], Array] | None = None


@dataclass(frozen=True, eq=False)
class ClassError(Part):
    """The one-vs-rest calibration of one class.

    Attributes:
        miscalibrated: Whether the test of perfect calibration rejects, after Holm's correction for all classes.
    """

    miscalibrated: bool


@dataclass(frozen=True, eq=False)
class FeatureFindings:
    """The results of a report that use the features.

    Attributes:
        segments: The result of `find_segments`.
        error: The primary calibration error, conditional on the features.
        recalibration: Out-of-fold loss reduction of a `Calibrator` that uses the features.
    """

    segments: Segments
    error: FeatureError
    recalibration: Gain


@dataclass(frozen=True, eq=False)
class Assessment:
    """A report's results for one model. A result that does not apply to the input is None.

    For multiclass input, the curve, the binned metrics, the groups and the timeline use the top-label notion. For
    multi-label input, the binned metrics are means over the labels, and the other three pool all labels.

    Attributes:
        error: The primary calibration error.
        top_label: The top-label error, if the curve is top-label and the primary error is not.
        curve: The smooth reliability curve.
        bins: The binned reliability curve.
        metrics: ECE, MCE, smooth ECE, the proper scores, and the expected ECE of a calibrated model.
        decomposition: Decomposition of the Brier score.
        recalibration: Out-of-fold loss reduction of `Calibrator`, if there are enough samples to fit it.
        clinical: The result of `clinical_panel`, for binary predictions.
        net_benefit: The columns of `net_benefit`, for binary predictions.
        worst_classes: Up to 10 classes, in decreasing order of calibration error.
        groups: The calibration of each group.
        timeline: Calibration over time.
        features: The results that use the features.
        performance: AUROC, Brier score and skill.
        bands: The reliability curve in a few adaptive bins.
        curve_rows: Number of observations that the curve is estimated from.
        class_curves: Each class's curve or, with more than 5 classes, those of the worst miscalibrated ones.
        grades: The caller's grades, or the distinct predictions if they are few and their mean is below 0.5.
        censored: Whether the outcomes are censored.
        weighted: Whether sample weights were given.
        sampled: Whether the input was streamed, so that some results use a subsample.
        groups_are_grades: Whether each group is one of `grades`. Such groups do not affect the status.
    """

    error: CalibrationError
    top_label: CalibrationError | None
    curve: Reliability
    bins: CurveColumns
    metrics: dict[str, float]
    decomposition: Decomposition
    recalibration: Gain | None
    clinical: ClinicalPanel | None
    net_benefit: dict[str, Array] | None
    worst_classes: list[ClassError] | None
    groups: list[Group] | None
    timeline: Timeline | None
    features: FeatureFindings | None
    performance: Performance
    bands: CurveColumns
    curve_rows: int
    class_curves: Reliabilities
    grades: list[Grade] | None
    censored: bool
    weighted: bool
    sampled: bool
    groups_are_grades: bool = False

    @property
    def error_is_in_classes(self) -> bool:
        """Whether there is a significant multiclass error, of which the top-label error explains less than half."""
        if not self.error.significant or self.top_label is None:
            return self.error.significant and self.error.notion == MULTI_LABEL.name
        # Probability that leaves the top class goes to another, so it counts twice in a sum over classes.
        explained_error = 2 * self.top_label.estimate
        if self.error.notion == CLASS_WISE.name:
            explained_error /= self.error.n_classes
        return not self.top_label.significant or explained_error < self.error.estimate / 2

    @property
    def faulty_groups(self) -> list[Part]:
        """The miscalibrated groups or, if none, those that differ: groups that differ cannot all be calibrated."""
        groups = get_status_groups(self)
        return [group for group in groups if group.miscalibrated] or [group for group in groups if group.differs]

    @property
    def flagged_grades(self) -> list[Grade]:
        """The grades whose prediction is significantly too low, by p-value. They use a fifth of the error rate."""
        if not self.grades:
            return []
        max_pvalue = (1 - self.error.confidence_level) / 5 / len(self.grades)
        return sorted((grade for grade in self.grades if grade.pvalue <= max_pvalue), key=lambda grade: grade.pvalue)

    @property
    def faulty_segments(self) -> list[Segment]:
        """The segments that the search over the features found."""
        return self.features.segments.segments if self.features else []

    @property
    def faulty_stretches(self) -> list[Part]:
        """If calibration changed over time, the miscalibrated stretches, or else the one with the smallest p-value."""
        if self.timeline is None or len(self.timeline.stretches) == 1:
            return []
        regimes: list[Part] = list(self.timeline.stretches)
        is_rejected = reject_holm([regime.error.pvalue for regime in regimes], 1 - self.error.confidence_level)
        return list(compress(regimes, is_rejected)) or [min(regimes, key=lambda regime: regime.error.pvalue)]


def get_status_groups(assessment: Assessment) -> list[Group]:
    """Return the groups that can affect the overall status."""
    return [] if assessment.groups_are_grades else assessment.groups or []


def get_binary_notion(notion: Notion) -> Notion:
    """Return the binary notion of the curve, bins and groups in a report whose primary notion is `notion`."""
    return POSITIVE_CLASS if notion in (POSITIVE_CLASS, MULTI_LABEL) else TOP_LABEL


def _compute_binned_metrics(bins: BinStatistics, design_effect: float, seed: int) -> dict[str, float]:
    """Return ECE and MCE, and the mean and 95th percentile of ECE under perfect calibration."""
    bins = bins.drop_empty_bins()
    probs = bins.mean_prediction
    n_trials = np.ceil(bins.effective_n / design_effect - 1e-9).astype(np.int64).clip(1)
    null_events = make_rng(seed, "bootstrap").binomial(n_trials, probs, (_N_NULL_ECE_RESAMPLES, len(probs)))
    null_eces = np.abs(null_events / n_trials - probs) @ bins.weight_fraction
    large_bins = bins.take(np.flatnonzero(bins.effective_n >= MIN_MCE_BIN_SIZE))
    metrics = {"mce_of_full_bins": compute_binned_mce(large_bins)} if large_bins.shape[0] else {}
    return metrics | {
        "ece": compute_binned_ece(bins),
        "mce": compute_binned_mce(bins),
        "ece_if_calibrated": float(null_eces.mean()),
        "ece_if_calibrated_high": float(np.quantile(null_eces, 0.95)),
    }


def _compute_scores(summary: DataSummary, notion: Notion) -> dict[str, float]:
    return {score: summary.compute_mean_loss(score, notion) for score in LOSS_FUNCTIONS}


def _select_summary(summary: DataSummary, notion: Notion) -> DataSummary:
    """Return `summary` if it has sufficient statistics for `notion`, and otherwise a summary of its subsample."""
    return summary if summary.has_notion(notion) else DataSummary.from_data(summary.sample, summary.seed)


def _estimate_summary_error(summary: DataSummary, notion: Notion, level: float) -> CalibrationError:
    (error,) = estimate_summary_errors(_select_summary(summary, notion), ["l1"], notion, level)
    return replace(error, n=summary.n_observations)


def _compute_kuiper_statistic(posterior: BinaryPosterior) -> float:
    """Return the range of the cumulative residuals, a fast proxy for the calibration error."""
    stats = posterior.bins.stats
    return float(np.ptp(np.append(0, np.cumsum(stats.events - stats.predicted))) / stats.weight.sum())


def _evaluate_classes(summary: DataSummary, level: float) -> tuple[list[ClassError], Reliabilities]:
    """Return the classes with the largest one-vs-rest errors, and the class curves to plot."""
    notion = MULTI_LABEL if summary.is_multi_label else CLASS_WISE
    n_classes, names = summary.n_classes, list(summary.schema.class_names)
    summary = _select_summary(summary, notion)
    columns = list(range(n_classes))
    if n_classes > _MAX_FITTED_CLASSES:
        statistics = map_binary_posteriors(summary, notion, _compute_kuiper_statistic)
        columns = np.argsort(statistics)[-_MAX_FITTED_CLASSES:].tolist()
    config = InferenceConfig(POSITIVE_CLASS, level, summary.n_observations, n_tests=n_classes)
    results = map_binary_posteriors(summary, notion, partial(evaluate_subgroup, None, config=config), columns)
    # Classes that were not fitted still count in the correction, with a p-value of 1.
    is_rejected = reject_holm([result.pvalue for result in results] + [1.0] * (n_classes - len(results)), 1 - level)
    class_errors = [
        ClassError(**vars(replace(result, name=names[column])), miscalibrated=is_miscalibrated)
        for column, result, is_miscalibrated in zip(columns, results, is_rejected, strict=False)
    ]
    worst_classes = sorted(class_errors, key=lambda result: -result.error.estimate)[:_MAX_LISTED_CLASSES]

    plotted_names = names
    if n_classes > _MAX_PLOTTED_CLASSES:
        plotted_names = [result.name for result in worst_classes if result.miscalibrated][:_MAX_FLAGGED_CLASS_PLOTS]
    if not plotted_names:
        return worst_classes, Reliabilities()
    compute_curve = partial(compute_smooth_curve, notion=notion, level=level)
    curves = map_binary_posteriors(summary, notion, compute_curve, [names.index(name) for name in plotted_names])
    return worst_classes, Reliabilities(zip(plotted_names, curves, strict=True))


def _find_grade_names(binary_data: CalibrationData, group_names: Mapping[int, Label]) -> list[Label] | None:
    """Return the group names in order of prediction, if groups and distinct predictions correspond one to one."""
    if binary_data.groups is None or len(np.unique(binary_data.probs)) != len(group_names):
        return None
    group_codes = np.unique(np.column_stack([binary_data.probs, binary_data.groups]), axis=0)[:, 1]
    if not len(group_codes) == len(np.unique(group_codes)) == len(group_names):
        return None
    return [str(group_names[int(code)]) for code in group_codes]


def _evaluate_grades(
    posterior: BinaryPosterior, binary_data: CalibrationData, config: ReportConfig
) -> tuple[list[Grade] | None, bool]:
    """Return the fields `grades` and `groups_are_grades` of an `Assessment`."""
    n_levels = len(posterior.fine_bins.grid_indices)
    is_graded = compute_mean_prediction(posterior) < 0.5 and 1 < n_levels <= get_max_grades(posterior.n_observations)
    group_names = _find_grade_names(binary_data, config.group_names) if is_graded else None
    if config.grades is not None:
        names, codes = config.grades
        stats, trials = count_trials(binary_data, codes, len(names))
        counts = count_by_grade(binary_data, codes)
    elif is_graded and len(levels := np.unique(binary_data.probs)) == n_levels:
        names = group_names or list(range(1, n_levels + 1))
        stats = posterior.fine_bins.stats
        trials = pool_trials(stats, np.arange(n_levels))
        counts = np.stack([stats.weight, stats.events])
        if binary_data.sampling.weights is not None:
            # Only the subsample has unweighted counts, so they are scaled to the size of the input.
            scale = posterior.n_observations / binary_data.sampling.n_observations
            counts = count_by_grade(binary_data, levels.searchsorted(binary_data.probs)) * scale
    else:
        return None, False
    return build_grades(stats, trials, counts, names, posterior.design_effect, config.level), group_names is not None


def _add_group_agreements(groups: list[Group], binary_data: CalibrationData, config: ReportConfig) -> list[Group]:
    """Return `groups` with `events` and `agreement` set for those that have samples in `binary_data`."""
    if len(groups) > _MAX_REGRESSION_GROUPS or binary_data.groups is None:
        return groups
    select_subgroup = build_subgroup_selector(binary_data)
    indices = {config.group_names[code]: members for code, members in split_by_code(binary_data.groups).items()}

    def add_agreement(group: Group) -> Group:
        data = select_subgroup(indices[group.name])
        return replace(group, events=count_observed_events(data), agreement=estimate_agreement(data, config.level))

    return [add_agreement(group) if group.name in indices else group for group in groups]


def _select_benefit_thresholds(binary_data: CalibrationData) -> Array:
    """Return decision thresholds from 0 to a round value that exceeds 99.5% of the predictions."""
    max_prob = np.quantile(binary_data.probs[:: 1 + binary_data.n_samples // 100_000], 0.995)
    return DEFAULT_THRESHOLDS * next(limit for limit in _THRESHOLD_UPPER_LIMITS if limit >= max_prob)


def _compute_mean_label_metrics(summary: DataSummary) -> dict[str, float]:
    """Return the mean of each binned metric over the labels, as `ece` and `mce` do."""
    source = _select_summary(summary, MULTI_LABEL)
    design_effects = source.map_grid_statistics(MULTI_LABEL, lambda grid_stats: grid_stats.design_effect)
    label_metrics = [
        _compute_binned_metrics(bins, design_effect, summary.seed)
        for bins, design_effect in zip(source.get_bin_statistics(MULTI_LABEL), design_effects, strict=True)
    ]
    names = [name for name in label_metrics[0] if all(name in metrics for metrics in label_metrics)]
    means = {name: fmean(metrics[name] for metrics in label_metrics) for name in names}
    return means | {"smooth_ece": MULTI_LABEL.average_problems(summary.sample, compute_smooth_ece)}


def _build_multi_label_assessment(summary: DataSummary, config: ReportConfig, alpha: float) -> Assessment:
    """Assess all labels pooled into one binary problem, then replace the results that are defined per label."""
    data, pooled_data = summary.sample, summary.sample.pooled_binary
    times = None if config.times is None else config.times[pooled_data.provenance.input_indices]
    pooled_summary = DataSummary.from_data(pooled_data, summary.seed, POSITIVE_CLASS)
    pooled_assessment = build_assessment(pooled_summary, replace(config, notion=POSITIVE_CLASS, times=times), alpha)
    worst_classes, class_curves = _evaluate_classes(summary, config.level)
    return replace(
        pooled_assessment,
        error=_estimate_summary_error(summary, MULTI_LABEL, config.level),
        metrics=_compute_mean_label_metrics(summary) | _compute_scores(summary, MULTI_LABEL),
        decomposition=aggregate_decompositions(data, MULTI_LABEL, decompose_isotonic),
        recalibration=estimate_default_loss_reduction(data, config.level, summary.seed),
        clinical=None,
        net_benefit=None,
        worst_classes=worst_classes,
        class_curves=class_curves,
        performance=estimate_performance_metrics(data, config.level),
        grades=None,
    )


def _evaluate_features(
    summary: DataSummary, config: ReportConfig, error: CalibrationError, alpha: float
) -> FeatureFindings:
    data, notion, seed = replace(summary.sample, features=config.features), config.notion, summary.seed
    predictions = cross_predict_with_features(prepare_fit_data(data, notion), seed)
    (feature_error,) = estimate_feature_errors(data, predictions, [replace(error, notion=notion.name)], ["l1"], seed)
    segments = search_segments(data, notion.name, config.level, alpha, seed)
    loss_reduction = compute_loss_reduction(predictions.data, predictions.conditional_probs, config.level)
    return FeatureFindings(segments, feature_error, loss_reduction)


@set_serial_blas()
def build_assessment(summary: DataSummary, config: ReportConfig, alpha: float) -> Assessment:
    """Compute a report's results for one model. Groups, time and segments are each tested at error rate `alpha`."""
    exceeds_limit = summary.n_classes > limits.MAX_MODELED_CLASSES  # Too many classes to model the full vector.
    if exceeds_limit and config.notion.is_full_vector:
        config = replace(config, notion=TOP_LABEL)
    if summary.is_multi_label:
        return _build_multi_label_assessment(summary, config, alpha)
    data, level, seed = summary.sample, config.level, summary.seed
    binary_notion, full_notion = get_binary_notion(config.notion), resolve_notion("full", summary, fits_model=False)
    curve_notion = TOP_LABEL if config.is_confidence_input else binary_notion
    binary_data = binary_notion.reduce(data)
    (posterior,) = map_binary_posteriors(summary, binary_notion, lambda posterior: posterior)
    (bins,) = summary.get_bin_statistics(binary_notion)

    subgroup_config = InferenceConfig(curve_notion, level, summary.n_observations)
    binary_error = estimate_l1_error(posterior, replace(subgroup_config, n_classes=summary.n_classes))
    error = binary_error if config.notion == binary_notion else _estimate_summary_error(summary, config.notion, level)
    metrics = _compute_binned_metrics(bins, posterior.design_effect, seed)
    metrics |= {"smooth_ece": compute_smooth_ece(binary_data)} | _compute_scores(summary, full_notion)
    worst_classes, class_curves = None, Reliabilities()
    if not summary.is_binary and (summary.n_classes <= _MAX_ASSESSED_CLASSES or config.notion == CLASS_WISE):
        worst_classes, class_curves = _evaluate_classes(summary, level)
    performance = estimate_performance_metrics(data, level)
    groups = compare_groups(summary, config.group_names, subgroup_config, alpha) if config.group_names else None
    timeline = None if config.times is None else build_timeline(binary_data, config.times, subgroup_config, alpha, seed)

    clinical, net_benefit, grades, groups_are_grades = None, None, None, False
    if curve_notion == POSITIVE_CLASS:
        curve_errors = estimate_posterior_errors(posterior, binary_error)
        clinical = build_clinical_panel(binary_data, performance, curve_errors, level)
        net_benefit = compute_net_benefit(binary_data, _select_benefit_thresholds(binary_data))
        grades, groups_are_grades = _evaluate_grades(posterior, binary_data, config)
        if groups:
            groups = _add_group_agreements(groups, binary_data, config)
    return Assessment(
        error=error,
        top_label=None if error is binary_error else binary_error,
        curve=compute_smooth_curve(posterior, curve_notion, level),
        bins=compute_bin_frequencies(bins, pool_trials(bins, np.arange(bins.shape[0])), posterior.design_effect, level),
        metrics=metrics,
        decomposition=aggregate_decompositions(data, TOP_LABEL if exceeds_limit else full_notion, decompose_isotonic),
        recalibration=estimate_default_loss_reduction(data, level, seed),
        clinical=clinical,
        net_benefit=net_benefit,
        worst_classes=worst_classes,
        groups=groups,
        timeline=timeline,
        features=_evaluate_features(summary, config, error, alpha) if config.features else None,
        performance=performance,
        bands=compute_adaptive_bins(posterior, _N_ADAPTIVE_BINS, level),
        curve_rows=posterior.n_observations,
        class_curves=class_curves,
        grades=grades,
        groups_are_grades=groups_are_grades,
        censored=data.sampling.is_censored,
        weighted=data.sampling.is_weighted,
        sampled=data.sampling.n_observations < summary.n_observations,
    )
