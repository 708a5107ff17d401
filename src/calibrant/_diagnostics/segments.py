"""Search for feature segments whose calibration differs from that of the remaining samples."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Unpack

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.features import FeaturesLike, align_features
from calibrant._data.notions import POSITIVE_CLASS, TOP_LABEL, NotionName, resolve_notion
from calibrant._inference.adapters import fit_posterior
from calibrant._inference.binary_test import DEFAULT_MIN_PVALUE
from calibrant._inference.conditional import list_search_targets
from calibrant._inference.error import InferenceConfig, estimate_l1_error, estimate_summary_errors
from calibrant._inference.intervals import is_significant
from calibrant._inference.result import CalibrationError, format_percentage_points
from calibrant._inference.segment_rules import RuleFamily, SegmentRule
from calibrant._inference.segment_search import RuleSearch
from calibrant._maps.features import FeatureBinning, encode_feature
from calibrant._maps.primitives import apply_map
from calibrant._plotting.diagnostics import plot_segments
from calibrant._statistics.sampling import N_FOLDS
from calibrant._statistics.variance import estimate_max_design_effect
from calibrant._summary.summary import DataSummary
from calibrant._summary.trials import count_trials
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, to_host
from calibrant._utils.text import get_repr_fields, to_printable
from calibrant._utils.threads import set_serial_blas

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.axes import Axes

_MAX_SEGMENTS = 5
_MIN_REMAINING_SAMPLES = 20
_MIN_SEGMENT_Z = 2  # Minimum distance of a segment's event rate from its mean prediction, in standard errors.


@dataclass(frozen=True, eq=False)
class Segment:
    """The samples that satisfy a rule on the features, and whose calibration differs from that of the others.

    Attributes:
        description: The rule in words.
        label: For multiclass input, the class whose probability is miscalibrated, or None for the top-label confidence.
        n: Number of observations, including any that also belong to another segment.
        stated: Mean predicted probability.
        observed: Observed event rate. Selection bias makes it slightly overstate the miscalibration.
        low: Lower bound for the true event rate. The interval holds simultaneously for all rules searched.
        high: Upper bound for the true event rate.
        pvalue: The p-value for no further segment beyond those found earlier, corrected for the search.
        error: Calibration error within the segment, without a correction for the search.
    """

    description: str
    label: Label | None
    n: int
    stated: float
    observed: float
    low: float
    high: float
    pvalue: float
    error: CalibrationError = field(repr=False)
    _subject: str = field(repr=False)
    _rule: SegmentRule = field(repr=False)
    _binnings: tuple[FeatureBinning, ...] = field(repr=False)

    def contains(self, X: FeaturesLike) -> Array:
        """Return a boolean mask of the rows of `X` in the segment. `X` needs only the features that the rule uses."""
        indices = list(self._rule.code_masks)
        features = zip(indices, align_features(X, self._binnings, indices=indices), strict=True)
        codes = {index: encode_feature(feature, self._binnings[index]) for index, feature in features}
        return self._rule.compute_mask(codes)

    @property
    def name(self) -> str:
        """The description, followed for multiclass input by the probability that it concerns."""
        return f"{self.description} ({self._subject})" if self._subject else self.description

    def to_dict(self) -> dict[str, Label | None]:
        """Return the public fields other than `error`."""
        return get_repr_fields(self)

    def __str__(self) -> str:
        scale = min(self.stated, self.high) or self.high
        rates = self.stated, self.observed, self.low, self.high
        predicted, observed, low, high = (format_percentage_points(rate, scale) for rate in rates)
        return to_printable(
            f"Where {self.name}, it states {predicted}% and {observed}% is seen ({low} to {high}), in {self.n:,} rows."
        )


@dataclass(frozen=True, eq=False)
class Segments:
    """The result of `find_segments`.

    Attributes:
        pvalue: The p-value for a calibration curve that does not depend on the features.
        segments: The segments, in decreasing order of excess log loss per sample.
        shared: Calibration error of the samples in no segment. A calibrator without features can correct it.
    """

    pvalue: float
    segments: list[Segment]
    shared: CalibrationError

    def to_frame(self) -> "pl.DataFrame":
        """Return a Polars table with one row per segment."""
        import polars as pl

        float_columns = dict.fromkeys(("stated", "observed", "low", "high", "pvalue"), pl.Float64)
        rows = [
            segment.to_dict() | {"label": None if segment.label is None else str(segment.label)}
            for segment in self.segments
        ]
        return pl.DataFrame(rows, {"description": pl.String, "label": pl.String, "n": pl.Int64} | float_columns)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each segment's predicted and observed rate on `ax` or in a new figure, and return the axes."""
        names, sizes = [segment.name for segment in self.segments], [segment.n for segment in self.segments]
        rates = np.array([(segment.stated, segment.observed, segment.low, segment.high) for segment in self.segments])
        return plot_segments(names, sizes, rates, ax)

    def on_the_rest(self) -> str:
        """Describe the calibration of the samples in no segment."""
        if self.segments:
            return f"In the other rows: {self.shared}"
        if self.shared.significant:
            return f"No segment stands out: the error is shared by all rows. {self.shared}"
        return f"No segment stands out. {self.shared}"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.segments), self.on_the_rest()])


def _predict_marginal_probs(binary_data: CalibrationData, train_mask: Array, seed: int) -> Array:
    """Fit a calibration curve without features to the samples in `train_mask`, and apply it to all samples."""
    train_data = replace(binary_data, features=())
    if not train_mask.all():
        train_data = train_data.take(np.flatnonzero(train_mask))
    calibration_map = fit_posterior(train_data, seed).to_map(binary_data.logits, keep_order=False)
    return apply_map(calibration_map, binary_data.scores)


def _compute_bernoulli_kl(rate: float, probability: float) -> float:
    """Return the excess log loss per sample of predicting `probability` when the event rate is `rate`."""
    pairs = (rate, probability), (1 - rate, 1 - probability)
    return sum(actual * math.log(actual / max(expected, 1e-12)) for actual, expected in pairs if actual > 0)


def _count_searched_rules(family: RuleFamily, rule: SegmentRule) -> float:
    """Return the Bonferroni factor for `rule`. Each merged category was selected among all those of its feature."""
    masks = [mask for index, mask in rule.code_masks.items() if not family.binnings[index].is_ordered]
    n_choices = [float(len(mask)) ** (mask.sum() - 1).clip(0, 4) for mask in masks if not mask[0]]
    return min(len(family) * math.prod(n_choices), 1e12)


def _build_segment(
    search: RuleSearch, rule: SegmentRule, mask: Array, pvalue: float, level: float, label: Label | None, subject: str
) -> tuple[Segment, float]:
    """Return the segment of the samples in `mask`, and the deviance (a squared z-score) of its event rate."""
    data = replace(search.data, features=()).take(np.flatnonzero(mask))
    n_observations, binnings = data.sampling.n_observations, search.family.binnings
    _, trials = count_trials(data, np.zeros(data.n_samples, int), 1)
    design_effect = estimate_max_design_effect(data.sampling, data.labels, [data.labels - data.probs])
    low, high = trials.compute_interval(design_effect, 1 - (1 - level) / _count_searched_rules(search.family, rule))
    rates = data.sampling.mean(data.probs), data.sampling.mean(data.labels), float(low[0]), float(high[0])
    config = InferenceConfig(POSITIVE_CLASS, level, n_observations)
    error = estimate_l1_error(fit_posterior(data, search.seed, N_FOLDS), config)
    segment = Segment(rule.describe(binnings), label, n_observations, *rates, pvalue, error, subject, rule, binnings)
    deviance = 2 * trials.n_trials[0] / design_effect * _compute_bernoulli_kl(trials.event_rate[0], trials.probs[0])
    return segment, deviance


def _estimate_remaining_error(
    data: CalibrationData, mask: Array, notion: NotionName, level: float, seed: int
) -> CalibrationError:
    """Estimate the error of the samples in `mask`, or of all samples if `mask` is empty or is within one cluster."""
    data = replace(data, features=())
    clusters = data.sampling.cluster_keys
    if mask.any() and (clusters is None or np.ptp(clusters[mask])):
        data = data.take(np.flatnonzero(mask))
    resolved_notion = resolve_notion(notion, data, fits_model=False)
    if resolved_notion.is_full_vector and data.n_classes > limits.MAX_MODELED_CLASSES:
        resolved_notion = TOP_LABEL
    return estimate_summary_errors(DataSummary.from_data(data, seed), ["l1"], resolved_notion, level)[0]


@set_serial_blas()
def search_segments(data: CalibrationData, notion: NotionName, level: float, alpha: float, seed: int) -> Segments:
    """Find segments greedily. Each round removes the samples of the best rule and refits the calibration curve.

    Args:
        level: Confidence level of the intervals.
        alpha: Probability of reporting a segment if there is none.
    """
    data = replace(data, scores=to_host(data.scores))
    family, targets = RuleFamily.from_data(data), list_search_targets(data, notion)
    min_pvalue = min(DEFAULT_MIN_PVALUE, alpha / 4 / len(targets))
    is_active = np.ones(data.n_samples, bool)  # Not matched by any rule so far, whether reported or not.
    is_reported = np.zeros(data.n_samples, bool)
    segments: list[Segment] = []
    pvalues: list[float] = []
    for _ in range(_MAX_SEGMENTS):
        searches = [
            RuleSearch(family, target.data, _predict_marginal_probs(target.data, is_active, seed), seed, is_active)
            for target in targets
        ]
        search, target = max(zip(searches, targets, strict=True), key=lambda pair: pair[0].log_bayes_factor)
        # Bonferroni correction for the targets. A round is reached only if all earlier ones reject.
        pvalue = min(1.0, len(targets) * search.compute_pvalue(min_pvalue))
        pvalues.append(max([pvalue, *pvalues]))
        if not is_significant(pvalues[-1], 1 - alpha):
            break
        rule = SegmentRule.from_conditions(search.find_best_conditions(), family.binnings, family.code_counts)
        rule = search.merge_levels(rule)
        mask = rule.compute_mask(list(family.codes))
        segment, deviance = _build_segment(search, rule, mask, pvalues[-1], level, target.label, target.subject)
        # A rule is not reported if its samples are calibrated, or if earlier rules matched most of them.
        if deviance > _MIN_SEGMENT_Z**2 and is_active[mask].mean() >= 0.5:
            segments.append(segment)
            is_reported |= mask
        is_active = is_active & ~mask
        if is_active.sum() < _MIN_REMAINING_SAMPLES:
            break
    segments.sort(key=lambda segment: -_compute_bernoulli_kl(segment.observed, segment.stated))
    return Segments(pvalues[0], segments, _estimate_remaining_error(data, ~is_reported, notion, level, seed))


@add_row_options
def find_segments(
    probs: ArrayLike,
    y: OutcomesLike,
    X: FeaturesLike,
    *,
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Segments:
    """Find up to five simple rules on the features whose samples are calibrated differently from the others.

    The test statistic is the Bayes factor for a shift in log-odds, averaged over all rules of one or two conditions.
    Its null distribution comes from resampling the labels from the overall calibration curve, so miscalibration that
    is common to all samples yields no segment.

    Args:
        probs: Predictions, shape (n_samples,) or (n_samples, n_classes).
        y: Observed outcomes, shape (n_samples,).
        X: Features as a data frame, array or dict of columns. Numbers, text, dates and missing values are allowed.
        notion: For multiclass input, "top-label" searches only the confidence and "class-wise" only the classes'
            probabilities. "full" searches both.
        confidence_level: Coverage of the intervals, and 1 minus the probability of a false discovery.
        seed: Seed for the resampling and the posterior draws.

    Returns:
        The segments, the overall p-value and the calibration error of the remaining samples.

    Examples:
        >>> import numpy as np, calibrant as cb
        >>> rng = np.random.default_rng(0)
        >>> X = {"country": rng.choice(["BR", "DE", "US"], 9000), "age": rng.integers(18, 80, 9000)}
        >>> true_probs = np.where((X["country"] == "BR") & (X["age"] >= 50), 0.6, 0.2)
        >>> cb.find_segments(np.full(9000, 0.2), rng.random(9000) < true_probs, X).segments[0].description
        'country is BR and age is at least 50'
    """
    level = limits.check_confidence_level(confidence_level)
    if X is None:
        raise ValueError("find_segments needs the features X; got None.")
    return search_segments(validate_inputs(probs, y, options, notion, features=X), notion, level, 1 - level, seed)
