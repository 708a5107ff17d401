"""The feature-dependent correction that is applied after a calibration map.

Each feature, and the score itself, is encoded as a small integer code. An additive model and a forest of regression
trees on those codes give the change in log-odds. Evaluating the forest does not require the library that trained it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from calibrant._data.features import Feature, FeatureKind
from calibrant._maps.formulas import ScoreScale
from calibrant._maps.primitives import (
    CalibrationMap,
    apply_map,
    clip_to_range,
    get_column,
    lookup,
    normalize_rows,
    primitive,
    sigmoid,
)
from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import TINY, Array, Tensor, to_host
from calibrant._utils.threads import BLOCK_SIZE, make_blocks, map_blocks, set_serial_blas

MAX_LEAVES = 32  # per tree, so that a set of leaves fits in a uint32 bit mask
_MAX_LOGIT_OFFSET = 36


@saved_as("binning", "name", "kind", "edges", "levels", "aliases", "missing_values", missing_as="missing_code")
@dataclass(frozen=True, eq=False)
class FeatureBinning:
    """The integer encoding of a feature.

    Code 0 is for missing values and unknown text levels. The bins or levels have the codes 1, 2, ... in order.

    Attributes:
        edges: The boundaries between the bins of an ordered feature. A value equal to an edge is in the upper bin.
        levels: The levels of a text feature.
        missing_code: The code of a missing ordered value. It is the median's code if the training data had none.
        aliases: Alternative spellings of the levels, each with its code.
        missing_values: Sentinel numbers that mark a missing value.
    """

    name: str
    kind: FeatureKind
    edges: Array
    levels: tuple[str, ...] = ()
    missing_code: int = 0
    aliases: tuple[tuple[str, int], ...] = ()
    missing_values: tuple[float, ...] = ()

    @property
    def level_codes(self) -> dict[str, int]:
        """The code of each level and alias."""
        return dict(self.aliases) | {level: code for code, level in enumerate(self.levels, 1)}

    @property
    def is_ordered(self) -> bool:
        return self.kind != "text"

    @property
    def n_codes(self) -> int:
        return len(self.edges) + 2 if self.is_ordered else len(self.levels) + 1


def format_date_edge(days: float) -> str:
    """Format `days` since 1970 as "YYYY-MM-DD hh:mm:ss", or as only the date at midnight."""
    return str(np.datetime64(round(days * 86_400), "s")).replace("T", " ").removesuffix(" 00:00:00")


@primitive
def encode_feature(column: Any, binning: FeatureBinning) -> Array:
    """Return the uint16 codes of `column`, which is a `Feature` or a numeric array of shape (n_samples,)."""
    if not binning.is_ordered:
        level_codes = binning.level_codes
        return np.array([level_codes.get(level, 0) for level in column.levels], np.uint16)[column.values]
    values = column.values if isinstance(column, Feature) else column
    bin_indices = np.searchsorted(binning.edges, values, "right").astype(np.uint16)
    is_present = np.isfinite(values) & ~np.isin(values, binning.missing_values)
    return np.where(is_present, bin_indices + 1, np.uint16(binning.missing_code))


@saved_as(
    "forest",
    "thresholds",
    ordered="is_ordered",
    widths="n_codes",
    sizes="n_leaves",
    features="split_features",
    left_sizes="n_left_leaves",
    leaves="leaf_values",
)
@dataclass(frozen=True, eq=False)
class Forest:
    """A sum of regression trees on feature codes.

    A sample goes left if code <= threshold for an ordered feature, or if code != threshold for a text feature. The
    arrays list the trees consecutively, each with its splits in preorder and its leaves from left to right.

    Attributes:
        is_ordered: For each feature, whether it is ordered.
        n_codes: The number of codes of each feature.
        n_leaves: The number of leaves of each tree, shape (n_trees,).
        split_features: The feature index of each split, shape (n_splits,).
        thresholds: The threshold code of each split, shape (n_splits,).
        n_left_leaves: The number of leaves in each split's left subtree, shape (n_splits,).
        leaf_values: The output of each leaf, shape (n_splits + n_trees,).
    """

    is_ordered: tuple[bool, ...]
    n_codes: tuple[int, ...]
    n_leaves: Array
    split_features: Array
    thresholds: Array
    n_left_leaves: Array
    leaf_values: Array

    @property
    def leaf_offsets(self) -> Array:
        """The index in `leaf_values` of each tree's first leaf."""
        return np.cumsum(self.n_leaves) - self.n_leaves

    def scale(self, factor: float) -> Forest:
        return replace(self, leaf_values=self.leaf_values * factor)

    @staticmethod
    def concatenate(forests: Sequence[Forest]) -> Forest:
        """Return the sum of `forests`, which must have the same features."""
        names = "n_leaves", "split_features", "thresholds", "n_left_leaves", "leaf_values"
        arrays = [np.concatenate([getattr(forest, name) for forest in forests]) for name in names]
        return Forest(forests[0].is_ordered, forests[0].n_codes, *arrays)

    def reduce_trees[T](self, on_leaf: Callable[[float], T], on_split: Callable[[int, int, T, T], T]) -> Iterator[T]:
        """Fold each tree from the leaves to the root, and yield the result at each root.

        Args:
            on_leaf: Takes the value of a leaf.
            on_split: Takes the feature index, the threshold, and the results of the left and the right subtree.
        """
        splits = zip(self.split_features.tolist(), self.thresholds.tolist(), self.n_left_leaves.tolist(), strict=True)
        leaves = iter(self.leaf_values.tolist())

        def reduce_subtree(n_leaves: int) -> T:
            if n_leaves == 1:
                return on_leaf(next(leaves))
            feature, threshold, n_left = next(splits)
            return on_split(feature, threshold, reduce_subtree(n_left), reduce_subtree(n_leaves - n_left))

        return map(reduce_subtree, self.n_leaves.tolist())

    def _find_leftmost_leaves(self) -> Array:
        """Return, for each split, the index within its tree of the leftmost leaf below it."""
        leftmost_leaves, left_sizes = [], iter(self.n_left_leaves.tolist())
        for tree_size in self.n_leaves.tolist():
            stack = [(0, tree_size)]
            while stack:
                first_leaf, n_leaves = stack.pop()
                if n_leaves > 1:
                    n_left = next(left_sizes)
                    leftmost_leaves.append(first_leaf)
                    stack += [(first_leaf + n_left, n_leaves - n_left), (first_leaf, n_left)]
        return np.array(leftmost_leaves, np.int64)

    @cached_property
    def leaf_masks(self) -> dict[int, Array]:
        """For each feature that has splits, uint32 bit masks of shape (n_codes + 1, n_trees).

        A leaf's bit is 0 if the leaf is in the left subtree of a split on this feature at which the code goes right.
        """
        split_trees = np.arange(len(self.n_leaves)).repeat(self.n_leaves - 1)
        split_masks = ~(((1 << self.n_left_leaves) - 1) << self._find_leftmost_leaves()).astype(np.uint32)
        tables = {}
        for feature in np.unique(self.split_features).tolist():
            selected, is_ordered = self.split_features == feature, self.is_ordered[feature]
            # Only the threshold goes right for text. For an ordered feature, so does each code above the threshold.
            first_right_codes = self.thresholds[selected] + int(is_ordered)
            table = np.full((self.n_codes[feature] + 1, len(self.n_leaves)), 2**MAX_LEAVES - 1, np.uint32)
            np.bitwise_and.at(table, (first_right_codes, split_trees[selected]), split_masks[selected])
            tables[feature] = np.bitwise_and.accumulate(table) if is_ordered else table
        return tables


@primitive
def sum_trees(first_codes: Array, remaining_codes: list[Array], forest: Forest) -> Array:
    """Evaluate `forest` with the QuickScorer algorithm, and return shape (n_samples,).

    A sample ends in the leftmost leaf whose bit is set in the `leaf_masks` of all features.

    Args:
        first_codes: The codes of feature 0. They are separate because `primitive` inspects the first argument.
        remaining_codes: The codes of the other features, each of shape (n_samples,).
    """
    codes, total, offsets = [first_codes, *remaining_codes], np.zeros(len(first_codes)), forest.leaf_offsets
    if not len(offsets):
        return total
    for block in make_blocks(len(total), BLOCK_SIZE // len(offsets)):
        masks = np.full((block.stop - block.start, len(offsets)), 2**MAX_LEAVES - 1, np.uint32)
        for feature, table in forest.leaf_masks.items():
            masks &= table.take(codes[feature][block], axis=0)
        trailing_zeros = np.bitwise_count(~masks & (masks - 1))
        total[block] = forest.leaf_values.take(offsets + trailing_zeros).sum(axis=1)
    return total


def compute_logit_offset(probs: Array) -> Array:
    """Return the clipped log-odds of `probs`, to which a correction is added."""
    return clip_to_range(ScoreScale(logits=False).to_log_odds(probs), -_MAX_LOGIT_OFFSET, _MAX_LOGIT_OFFSET)


def _sum_pairwise(terms: list[Array]) -> Any:
    """Add `terms` in a balanced tree, since a sequential sum would nest too deeply in an exported expression."""
    return sum(terms) if len(terms) <= 8 else _sum_pairwise(terms[::2]) + _sum_pairwise(terms[1::2])


def _sum_lookups(codes: Sequence[Array], tables: Sequence[Array]) -> Any:
    return _sum_pairwise([lookup(column, table) for column, table in zip(codes, tables, strict=True) if table.any()])


@saved_as("additive", "shifts", "slopes", "score_values", score="score_index")
@dataclass(frozen=True, eq=False)
class AdditiveEffects:
    """A change in log-odds that is additive in the features and linear in a function of the score.

    Attributes:
        shifts: For each feature, the intercept of each code.
        slopes: For each feature, each code's slope on `score_values`.
        score_index: The index of the feature that encodes the score.
        score_values: The numeric value of each of that feature's codes.
    """

    shifts: tuple[Array, ...]
    slopes: tuple[Array, ...]
    score_index: int
    score_values: Array

    def scale(self, factor: float) -> AdditiveEffects:
        shifts, slopes = (tuple(factor * table for table in tables) for tables in (self.shifts, self.slopes))
        return replace(self, shifts=shifts, slopes=slopes)

    def __call__(self, codes: Sequence[Array]) -> Array:
        score_values = lookup(codes[self.score_index], self.score_values)
        return _sum_lookups(codes, self.shifts) + _sum_lookups(codes, self.slopes) * score_values


@saved_as("correction", "additive", "forest")
@dataclass(frozen=True, eq=False)
class LogitCorrection:
    """Corrects the probabilities of one binary problem by adding two models to their log-odds."""

    additive: AdditiveEffects
    forest: Forest

    def __call__(self, probs: Array, codes: list[Array]) -> Array:
        return sigmoid(compute_logit_offset(probs) + self.additive(codes) + sum_trees(codes[0], codes[1:], self.forest))


def complement_scores(scores: Array, logits: bool) -> Array:
    """Return the negative class's scores. The margin keeps 1 - 0.9 from falling below a bin edge of 0.1."""
    return -scores if logits else np.minimum((1 + 1e-15) - scores, 1)


def get_score_columns(scores: Array, logits: bool, n_classes: int, is_top_label: bool) -> list[Array]:
    """Return the features derived from `scores`: the binary score, the confidence, or each class's probability."""
    if n_classes == 2:
        return [scores]
    probs = ScoreScale(logits).to_probs(scores, is_binary=False)
    return [np.max(probs, axis=1)] if is_top_label else [get_column(probs, index) for index in range(n_classes)]


def compute_argmax_weights(scores: Array) -> Array:
    """Return one-hot rows for the predicted classes, shape (n_samples, n_classes). Tied classes get equal weights."""
    return normalize_rows((scores >= np.max(scores, axis=1, keepdims=True)) * 1.0)


@saved_as(
    "feature-map",
    *("logits", "binnings", "score_binnings", "corrections", "score_order", "is_mirrored"),
    k="n_classes",
    top_label="is_top_label",
)
@dataclass(frozen=True, eq=False)
class FeatureCorrectionMap:
    """Corrects calibrated probabilities with features.

    Attributes:
        is_top_label: Whether a multiclass map corrects only the probability of the predicted class.
        binnings: The encoding of each input feature.
        score_binnings: The encoding of each column from `get_score_columns`.
        corrections: One correction if the map is binary or top-label, or else one per class. None is the identity.
        score_order: The class index of each of `score_binnings`; empty if they are in class order.
        is_mirrored: Whether a binary map's correction applies to the negative class.
    """

    logits: bool
    n_classes: int
    is_top_label: bool
    binnings: tuple[FeatureBinning, ...]
    score_binnings: tuple[FeatureBinning, ...]
    corrections: tuple[LogitCorrection | None, ...]
    score_order: tuple[int, ...] = ()
    is_mirrored: bool = False

    @property
    def feature_kinds(self) -> dict[str, FeatureKind]:
        return {binning.name: binning.kind for binning in self.binnings}

    def __call__(self, probs: Array, scores: Array, features: Sequence[Any]) -> Array:
        """Correct `probs`, the base map's output for `scores`. `features` has one column for each of `binnings`."""
        if not any(self.corrections):
            return probs
        if self.is_mirrored:
            return 1 - replace(self, is_mirrored=False)(1 - probs, complement_scores(scores, self.logits), features)
        score_columns = get_score_columns(scores, self.logits, self.n_classes, self.is_top_label)
        columns = [*features, *(score_columns[index] for index in self.score_order or range(len(score_columns)))]
        codes = list(map(encode_feature, columns, self.binnings + self.score_binnings, strict=True))

        def apply_correction(index: int, binary_probs: Array) -> Array:
            correction = self.corrections[index]
            return binary_probs if correction is None else correction(binary_probs, codes)

        if self.n_classes == 2:
            return apply_correction(0, probs)
        if not self.is_top_label:
            corrected = [apply_correction(index, get_column(probs, index)) + TINY for index in range(self.n_classes)]
            return normalize_rows(np.stack(corrected, axis=1))
        # Correct the confidence, and distribute the remaining mass over the other classes in proportion to `probs`.
        top_weights = compute_argmax_weights(scores)
        confidence = np.expand_dims(apply_correction(0, np.sum(probs * top_weights, axis=1)), 1)
        is_top = (top_weights > 0) * 1.0
        remaining_probs = probs * (1 - is_top) + TINY
        remaining_mass = np.maximum(1 - confidence * np.sum(is_top, axis=1, keepdims=True), 0)
        factors = remaining_mass / np.sum(remaining_probs, axis=1, keepdims=True)
        return normalize_rows(confidence * is_top + remaining_probs * factors)


def apply_with_features(
    base_map: CalibrationMap, feature_map: FeatureCorrectionMap, scores: Tensor, features: Sequence[Feature]
) -> Array:
    """Apply `base_map` and then `feature_map` to validated `scores`, in blocks."""
    scores, probs = to_host(scores), apply_map(base_map, scores)

    def apply_to_block(block: slice) -> Array:
        block_features = [_drop_unused_levels(feature.take(block)) for feature in features]
        return feature_map(probs[block], scores[block].astype(float), block_features)

    with set_serial_blas():
        return np.concatenate(map_blocks(apply_to_block, len(scores), BLOCK_SIZE // 8))


def _drop_unused_levels(feature: Feature) -> Feature:
    """Drop the levels that do not occur, so that a block does not encode all levels of a high-cardinality feature."""
    if len(feature.levels) <= len(feature.values):
        return feature
    used_codes, new_codes = np.unique(feature.values, return_inverse=True)
    return Feature(feature.name, feature.kind, new_codes, [feature.levels[code] for code in used_codes.tolist()])
