"""The input and output of the learners, and the discretization of features into the integer codes that they take.

The discretization does not depend on the labels.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from calibrant._data.features import Feature
from calibrant._maps.features import FeatureBinning
from calibrant._utils import limits
from calibrant._utils.arrays import Array

_MAX_MODEL_BINS = 254  # with the code for missing values, the number of bins that LightGBM stores in one byte
_MAX_RULE_BINS = 100
_MAX_BINNING_SAMPLES = 100_000
_MIN_LEVEL_COUNT = 3  # rarer levels are pooled with unseen ones, so a column of unique ids has no levels
_MIN_SPAN_FOR_DAY_EDGES = 30  # days
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True, eq=False)
class CorrectionProblem:
    """A binary problem whose log-odds are to be corrected by the features.

    Attributes:
        binnings: The discretization of each feature.
        codes: The discretized features, shape (n_features, n_samples).
        score_index: Index of the feature that is this problem's predicted probability.
        offset: Log-odds from the calibrator that uses no features, shape (n_samples,).
        y: Binary outcomes, shape (n_samples,).
        weights: Sample weights that sum to the effective sample size, shape (n_samples,).
        folds: Fold index of each sample, shape (n_samples,).
        validation_folds: The folds that are held out in turn.
        seed: Seed of the learners.
    """

    binnings: tuple[FeatureBinning, ...]
    codes: Array
    score_index: int
    offset: Array
    y: Array
    weights: Array
    folds: Array
    validation_folds: list[int]
    seed: int


@dataclass(frozen=True, eq=False)
class LearnerResult[T]:
    """One learner's fit to a `CorrectionProblem`.

    Attributes:
        model: The fitted correction.
        oof_corrections: Out-of-fold corrections to the log-odds, shape (n_samples,); 0 outside the validation folds.
        log_bayes_factor: Log Bayes factor against no correction, if the learner provides one.
    """

    model: T
    oof_corrections: Array
    log_bayes_factor: float = -np.inf


def _compute_midpoint_edges(values: Array, max_bins: int) -> Array:
    """Return quantile edges halfway between adjacent distinct `values`, so that rounding never changes a code."""
    distinct = np.unique(values)
    lower = np.arange(len(distinct) - 1)
    if len(distinct) > max_bins:
        quantiles = np.sort(values)[np.arange(1, max_bins) * len(values) // max_bins]
        lower = np.unique(np.searchsorted(distinct, quantiles).clip(max=len(distinct) - 2))
    return np.unique(distinct[lower] / 2 + distinct[lower + 1] / 2)


def _find_shortest_decimal(low: float, high: float) -> float:
    """Return a number in (`low`, `high`] with few significant digits."""
    if low < 0 <= high:
        return 0.0
    min_decimals = -math.floor(math.log10(max(abs(low), abs(high)))) - 1
    for decimals in range(min_decimals, min_decimals + 18):
        for value in (high, low / 2 + high / 2):
            if low < (rounded := round(float(value), decimals)) <= high:
                return rounded
    return float(high)


def _compute_rounded_edges(values: Array, max_bins: int) -> Array:
    """Return edges with few digits that split `values` nearly as `_compute_midpoint_edges` does."""
    sorted_values = np.sort(values)
    ranks = np.searchsorted(sorted_values, _compute_midpoint_edges(values, max_bins))
    rank_tolerance = len(values) // (2 * max_bins) if len(np.unique(values)) > max_bins else 0
    lows = sorted_values.take(ranks - 1 - rank_tolerance, mode="clip")
    highs = sorted_values.take(ranks + rank_tolerance, mode="clip")
    return np.unique([_find_shortest_decimal(low, high) for low, high in zip(lows, highs, strict=True) if low < high])


def _fit_text_binning(feature: Feature, freq_weights: Array | None) -> FeatureBinning:
    """Return a binning with a code for each of the most frequent levels."""
    counts = np.bincount(feature.values, freq_weights, len(feature.levels))
    frequent = np.flatnonzero(counts >= _MIN_LEVEL_COUNT - 1e-9).tolist()
    frequent.sort(key=lambda index: (-counts[index], feature.levels[index]))
    levels = tuple(feature.levels[index] for index in frequent[: limits.MAX_GROUPS])
    codes = {level: code for code, level in enumerate(levels, 1)}

    # Spreadsheets and pandas drop leading zeros, so "1234" is an alias of "01234" unless it is a level itself.
    unpadded = {level.lstrip("0") or "0": level for level in levels if level.isdecimal()}
    new_aliases = sorted(unpadded.keys() - set(feature.levels)) if unpadded else []
    level_by_alias = {**{alias: unpadded[alias] for alias in new_aliases}, **feature.aliases}
    aliases = tuple((alias, codes[level]) for alias, level in level_by_alias.items() if level in codes)
    return FeatureBinning(feature.name, "text", np.empty(0), levels, aliases=aliases)


def fit_binning(feature: Feature, freq_weights: Array | None, for_rules: bool = False) -> FeatureBinning:
    """Return the discretization of `feature` into integer codes.

    Args:
        feature: The feature's values.
        freq_weights: Number of observations that each sample represents, shape (n_samples,), or None for 1.
        for_rules: Whether the edges are for segment rules, which people read, so that they are fewer and rounded.
    """
    if feature.kind == "text":
        return _fit_text_binning(feature, freq_weights)
    subsample = feature.values[:: 1 + len(feature.values) // _MAX_BINNING_SAMPLES]
    values = subsample[np.isfinite(subsample)]
    max_bins = _MAX_RULE_BINS if for_rules else _MAX_MODEL_BINS
    if feature.kind == "flag" or not len(values):
        edges = np.array([0.5])
    elif feature.kind == "number":
        edges = _compute_rounded_edges(values, max_bins) if for_rules else _compute_midpoint_edges(values, max_bins)
    else:  # Dates are in days. Their edges are at midnight, unless they have times of day and a short span.
        is_daily = np.ptp(values) >= _MIN_SPAN_FOR_DAY_EDGES or not (values % 1).any()
        ticks_per_day = 1 if is_daily else _SECONDS_PER_DAY
        edges = np.unique(np.ceil(_compute_midpoint_edges(values, max_bins) * ticks_per_day)) / ticks_per_day
    binning = FeatureBinning(feature.name, feature.kind, edges)
    if for_rules or not np.isfinite(feature.values).all():
        return binning
    # A model that was trained without missing values imputes the median for them.
    return replace(binning, missing_code=int(np.searchsorted(edges, np.median(subsample), "right")) + 1)
