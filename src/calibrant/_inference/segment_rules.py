"""Rules that select samples by their features, their descriptions, and the family of rules that the search scores.

A rule is a conjunction of conditions on binned features. `encode_feature` gives each value an integer code. Code 0 is
a missing value of an ordered feature, or an unknown level of a categorical one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.features import Feature
from calibrant._maps.features import FeatureBinning, encode_feature, format_date_edge
from calibrant._models.features.problem import fit_binning
from calibrant._utils.arrays import Array
from calibrant._utils.threads import BLOCK_SIZE, map_parallel, sum_blocks

# The cost of pairs is quadratic in the number of coarse ranges, so the features divide this budget between them.
_MAX_COARSE_RANGES = 80
_MAX_PAIRED_FEATURES = 200
_MAX_COARSE_LEVELS = 24
_COARSE_QUANTILES = [0.1, 0.3, 0.5, 0.7, 0.9], [0.25, 0.5, 0.75], [1 / 3, 2 / 3], [0.5]
_PAIR_NEGATIONS = (False, False), (False, True), (True, False), (True, True)


@dataclass(frozen=True)
class FeatureCondition:
    """The condition that a feature's code is in [min_code, max_code], or its negation."""

    feature_index: int
    min_code: int
    max_code: int
    is_negated: bool = False

    def compute_mask(self, codes: Array) -> Array:
        """Return which of this feature's `codes` satisfy the condition."""
        return ((codes >= self.min_code) & (codes <= self.max_code)) != self.is_negated


def _format_edge(binning: FeatureBinning, code: int) -> str:
    """Format the lower edge of the bin `code`."""
    edge = float(binning.edges[code - 2])
    if binning.kind == "date":
        return format_date_edge(edge)
    return f"{edge:,.15g}" if abs(edge) >= 10_000 else f"{edge:.15g}"


def _format_range(binning: FeatureBinning, min_code: int, max_code: int) -> str:
    if binning.kind == "flag":
        return "true" if min_code == 2 else "false" if max_code == 1 else "given"
    lower_prefix, upper_prefix = ("on or after", "before") if binning.kind == "date" else ("at least", "under")
    bounds = [f"{lower_prefix} {_format_edge(binning, min_code)}"] if min_code > 1 else []
    if max_code < binning.n_codes - 1:
        bounds.append(f"{upper_prefix} {_format_edge(binning, max_code + 1)}")
    return " but ".join(bounds) or "given"


def _format_codes(binning: FeatureBinning, code_mask: Array) -> str:
    """Describe the values that `code_mask`, a boolean array of shape (n_codes,), selects."""
    if binning.is_ordered:
        runs = np.flatnonzero(np.diff(code_mask[1:], prepend=False, append=False)).reshape(-1, 2)
        ranges = [_format_range(binning, start + 1, stop) for start, stop in runs.tolist()]
        return " or ".join([*ranges, "missing"] if code_mask[0] else ranges)
    # A mask that includes unknown levels is described by the levels that it excludes.
    names = [binning.levels[code - 1] or "missing" for code in np.flatnonzero(code_mask != code_mask[0])]
    if not code_mask[0]:
        return " or ".join(names)
    return f"not {names[0]}" if len(names) == 1 else f"neither {' nor '.join(names)}"


@dataclass(frozen=True, eq=False)
class SegmentRule:
    """A conjunction of conditions.

    Attributes:
        code_masks: For each feature index in the rule, the selected codes as a boolean array of shape (n_codes,).
    """

    code_masks: dict[int, Array]

    @classmethod
    def from_conditions(
        cls, conditions: Sequence[FeatureCondition], binnings: Sequence[FeatureBinning], code_counts: Sequence[Array]
    ) -> SegmentRule:
        """Intersect `conditions`, given each feature's binning and the number of samples with each code."""
        code_masks: dict[int, Array] = {}
        for condition in sorted(conditions, key=lambda condition: condition.feature_index):
            feature = condition.feature_index
            binning, is_observed = binnings[feature], code_counts[feature] > 0
            mask = code_masks.get(feature, True) & condition.compute_mask(np.arange(binning.n_codes))
            # If code 0 was never observed, only a description that excludes levels ("not A") implies it.
            mask[0] &= is_observed[0] or (not binning.is_ordered and np.count_nonzero(mask & is_observed) > 1)
            code_masks[feature] = mask
        return cls(code_masks)

    def replace_mask(self, feature: int, code_mask: Array) -> SegmentRule:
        return SegmentRule(self.code_masks | {feature: code_mask})

    def compute_mask(self, codes: Sequence[Array] | dict[int, Array]) -> Array:
        """Return which samples satisfy the rule. `codes[feature_index]` has shape (n_samples,)."""
        return np.logical_and.reduce([mask[codes[feature]] for feature, mask in self.code_masks.items()])

    def describe(self, binnings: Sequence[FeatureBinning]) -> str:
        """Return the rule as text, such as "country is BR and age is at least 50"."""
        terms = [(binnings[feature], mask) for feature, mask in self.code_masks.items()]
        return " and ".join(f"{binning.name} is {_format_codes(binning, mask)}" for binning, mask in terms)


def _list_code_ranges(binning: FeatureBinning, code_counts: Array) -> Array:
    """Return the inclusive code ranges of a feature's conditions, up to negation, shape (n_ranges, 2)."""
    observed = np.flatnonzero(code_counts)
    if len(observed) < 2:
        return np.zeros((0, 2), int)
    known_codes = observed[observed > 0].tolist()
    if binning.is_ordered:
        thresholds = known_codes[1:]
        ranges = [(threshold, binning.n_codes - 1) for threshold in thresholds]
        if code_counts[0]:  # a negated range includes missing values, so add the lower ranges that exclude them
            ranges += [(0, 0), *((1, threshold - 1) for threshold in thresholds)]
    else:  # of two levels, one is the negation of the other
        ranges = [(code, code) for code in (known_codes[:1] if len(observed) == 2 else known_codes)]
    return np.array(ranges, int).reshape(-1, 2)


def _select_coarse_ranges(binning: FeatureBinning, code_counts: Array, ranges: Array, max_thresholds: int) -> Array:
    """Return the `ranges` that enter pairs: the most frequent levels, or thresholds at quantiles and missingness."""
    if not binning.is_ordered:
        return ranges[: min(2 * max_thresholds, _MAX_COARSE_LEVELS)]
    missing_range, upper_ranges = ranges[ranges[:, 0] == 0], ranges[ranges[:, 0] > 1]
    if not len(upper_ranges):
        return missing_range
    fractions_below = np.cumsum(code_counts[1:])[upper_ranges[:, 0] - 2] / code_counts[1:].sum()
    quantile_levels = next(levels for levels in _COARSE_QUANTILES if len(levels) <= max_thresholds)
    nearest = np.abs(fractions_below[:, None] - quantile_levels).argmin(axis=0)
    return np.vstack([upper_ranges[np.unique(nearest)], missing_range])


@dataclass(frozen=True, eq=False)
class RuleFamily:
    """All rules with one condition, and all rules with two coarse conditions.

    Rules are indexed in this order: every range, every negated range, then every pair of coarse ranges once for each
    entry of `_PAIR_NEGATIONS`.

    Attributes:
        binnings: The binning of each feature.
        codes: Encoded features, shape (n_features, n_samples).
        code_counts: For each feature, the number of samples with each code.
        code_ranges: For each feature, its inclusive code ranges, shape (n_ranges, 2).
        coarse_ranges: Feature index, minimum code and maximum code, shape (n_coarse_ranges, 3).
    """

    binnings: tuple[FeatureBinning, ...]
    codes: Array
    code_counts: list[Array]
    code_ranges: list[Array]
    coarse_ranges: Array

    @classmethod
    def from_data(cls, data: CalibrationData) -> RuleFamily:
        """Build the family from `data.features`. It is independent of the labels."""

        def bin_feature(feature: Feature) -> tuple[FeatureBinning, Array, Array]:
            binning = fit_binning(feature, data.sampling.freq_weights, for_rules=True)
            codes = encode_feature(feature, binning)
            return binning, codes, np.bincount(codes, minlength=binning.n_codes)

        binnings, codes, counts = zip(*map_parallel(bin_feature, data.features), strict=True)
        ranges = list(map(_list_code_ranges, binnings, counts, strict=True))
        paired_features = [index for index in range(len(ranges)) if len(ranges[index])][:_MAX_PAIRED_FEATURES]
        max_thresholds = max(1, _MAX_COARSE_RANGES // max(len(paired_features), 1))
        coarse_ranges = [
            (index, *code_range)
            for index in paired_features
            for code_range in _select_coarse_ranges(binnings[index], counts[index], ranges[index], max_thresholds)
        ]
        return cls(binnings, np.stack(codes), list(counts), ranges, np.array(coarse_ranges, np.uint16).reshape(-1, 3))

    @cached_property
    def _pair_indices(self) -> tuple[Array, Array]:
        """The two indices into `coarse_ranges` of each pair. Two levels of one categorical feature form no pair."""
        first, second = np.triu_indices(len(self.coarse_ranges), 1)
        features, is_ordered = self.coarse_ranges[:, 0], np.array([binning.is_ordered for binning in self.binnings])
        is_valid = (features[first] != features[second]) | is_ordered[features[first]]
        return first[is_valid], second[is_valid]

    @cached_property
    def log_prior(self) -> Array:
        """The log prior of each rule, shape (n_rules,). It is uniform over features, and within each feature."""
        range_counts = np.array([len(ranges) for ranges in self.code_ranges])
        single_weights = np.tile((1 / np.maximum(range_counts, 1)).repeat(range_counts), 2)
        features, (first, second) = self.coarse_ranges[:, 0], self._pair_indices
        coarse_weights = 1 / np.bincount(features)[features]
        pair_weights = np.tile(coarse_weights[first] * coarse_weights[second], len(_PAIR_NEGATIONS))
        single_fraction = 0.5 if len(pair_weights) else 1
        single_prior = single_fraction * single_weights / single_weights.sum()
        return np.log(np.append(single_prior, (1 - single_fraction) * pair_weights / pair_weights.sum()))

    def __len__(self) -> int:
        return len(self.log_prior)

    @cached_property
    def single_conditions(self) -> list[FeatureCondition]:
        """The conditions of the rules that have only one, in the order of those rules."""
        return [
            FeatureCondition(feature, min_code, max_code, is_negated)
            for is_negated in (False, True)
            for feature, ranges in enumerate(self.code_ranges)
            for min_code, max_code in ranges.tolist()
        ]

    def get_conditions(self, rule_index: int) -> list[FeatureCondition]:
        if rule_index < len(self.single_conditions):
            return [self.single_conditions[rule_index]]
        negation_index, pair_index = divmod(rule_index - len(self.single_conditions), len(self._pair_indices[0]))
        conditions = []
        for indices, is_negated in zip(self._pair_indices, _PAIR_NEGATIONS[negation_index], strict=True):
            feature, min_code, max_code = self.coarse_ranges[indices[pair_index]].tolist()
            conditions.append(FeatureCondition(feature, min_code, max_code, is_negated))
        return conditions

    def sum_by_condition(self, codes: Array, values: Array) -> Array:
        """Sum `values` over the samples that satisfy each of `single_conditions`.

        Args:
            codes: Encoded features of any samples, shape (n_features, n_samples).
            values: Shape (n_vectors, n_samples).

        Returns:
            Shape (n_vectors, n_conditions).
        """
        n_vectors = len(values)

        def sum_by_range(feature: int) -> Array:
            n_codes, (min_codes, max_codes) = self.binnings[feature].n_codes, self.code_ranges[feature].T
            flat_indices = (codes[feature] + n_codes * np.arange(n_vectors)[:, None]).ravel()
            code_sums = np.bincount(flat_indices, values.ravel(), n_codes * n_vectors).reshape(-1, n_codes)
            cumulative = np.cumulative_sum(code_sums, axis=1, dtype=float, include_initial=True)
            return cumulative[:, max_codes + 1] - cumulative[:, min_codes]

        range_sums = np.hstack(map_parallel(sum_by_range, range(len(self.code_ranges))))
        return np.hstack([range_sums, values.sum(axis=1, keepdims=True) - range_sums])

    def sum_by_rule(self, codes: Array, values: Array) -> Array:
        """Return the sums of `sum_by_condition` for all rules, shape (n_vectors, n_rules)."""
        features, min_codes, max_codes = self.coarse_ranges.T[:, :, None]
        (n_vectors, n_samples), n_ranges = values.shape, len(features)

        def compute_gram_matrices(block: slice) -> Array:
            # The codes are unsigned, so one below the minimum wraps around, and one comparison tests both bounds.
            indicators = (codes[features[:, 0], block] - min_codes <= max_codes - min_codes).astype(np.float32)
            weighted = indicators * values[:, None, block].astype(np.float32)
            return (weighted.reshape(-1, indicators.shape[1]) @ indicators.T).astype(float)

        block_size = max(256, 4 * BLOCK_SIZE // (n_vectors * max(n_ranges, 1)))
        gram = sum_blocks(compute_gram_matrices, n_samples, block_size).reshape(n_vectors, n_ranges, n_ranges)
        i, j = self._pair_indices
        both, first, second = gram[:, i, j], gram[:, i, i], gram[:, j, j]
        neither = values.sum(axis=1, keepdims=True) - first - second + both
        return np.hstack([self.sum_by_condition(codes, values), both, first - both, second - both, neither])
