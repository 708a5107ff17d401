"""Binned sufficient statistics of a binary problem.

Probability bins are half-open, [low, high), except that the last one includes 1. Binned statistics of different
batches can be added. `aggregate_by_score` and `compute_isotonic_blocks` sort the samples, so they need all of them
in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Literal, get_args

import numpy as np

from calibrant._data import CalibrationData
from calibrant._kernels.regression import fit_isotonic_blocks
from calibrant._utils import limits
from calibrant._utils.arrays import (
    TINY,
    Array,
    Tensor,
    as_dtype,
    bincount,
    count_columns,
    get_block_size,
    get_namespace,
    round_to_bits,
    to_device_of,
    to_host,
)
from calibrant._utils.threads import BLOCK_SIZE, sum_blocks

# Maps a slice of the samples to their probabilities and int64 bin indices. The caller may overwrite the indices.
type BinIndexer = Callable[[slice], tuple[Tensor, Tensor]]
type _Subscript = int | slice | Array | EllipsisType | None
BinStrategy = Literal["uniform", "quantile"]

DEFAULT_N_BINS = 15  # the convention in most publications
_MAX_LINEAR_SEARCH_EDGES = 40  # up to this count, a linear scan is several times faster than a binary search


@dataclass(frozen=True, eq=False)
class BinStatistics:
    """Five sums per bin, over samples with weight w, binary label y and predicted probability f.

    Attributes:
        stacked: The sums of w, w y, w f, w^2 and w^2 y, shape (5, ..., n_bins). They share one array so that
            indexing and addition are single operations. `shape`, indexing and `axis` ignore the first axis.
    """

    stacked: Array

    @classmethod
    def from_sums(
        cls, weight: Array, events: Array, predicted: Array, squared_weight: Array, squared_events: Array
    ) -> BinStatistics:
        return cls(np.stack([weight, events, predicted, squared_weight, squared_events]))

    @property
    def weight(self) -> Array:
        """The sum of w."""
        return self.stacked[0]

    @property
    def events(self) -> Array:
        """The sum of w y."""
        return self.stacked[1]

    @property
    def predicted(self) -> Array:
        """The sum of w f."""
        return self.stacked[2]

    @property
    def squared_weight(self) -> Array:
        """The sum of w^2."""
        return self.stacked[3]

    @property
    def squared_events(self) -> Array:
        """The sum of w^2 y."""
        return self.stacked[4]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stacked.shape[1:]

    @property
    def is_unweighted(self) -> bool:
        return np.array_equal(self.weight, self.squared_weight)

    @property
    def event_rate(self) -> Array:
        """The weighted mean of y; 0 for an empty bin."""
        return np.minimum(self.events / np.maximum(self.weight, TINY), 1)

    @property
    def mean_prediction(self) -> Array:
        """The weighted mean of f; 0 for an empty bin."""
        return np.minimum(self.predicted / np.maximum(self.weight, TINY), 1)

    @property
    def effective_n(self) -> Array:
        """Kish's effective sample size."""
        return self.weight * (self.weight / np.maximum(self.squared_weight, TINY))

    @property
    def weight_fraction(self) -> Array:
        """Each bin's fraction of the total weight."""
        return self.weight / self.weight.sum()

    def split_by_label(self) -> tuple[Array, Array]:
        """Return the sums of w and of w^2 over the negatives and the positives, each of shape (2, *shape)."""
        weights = np.stack([self.weight - self.events, self.events])
        squared_weights = np.stack([self.squared_weight - self.squared_events, self.squared_events])
        return weights.clip(0), squared_weights.clip(0)

    def swap_labels(self) -> BinStatistics:
        """Return the statistics of the labels 1 - y and the predictions 1 - f."""
        weights, squared_weights = self.split_by_label()
        predicted = (self.weight - self.predicted).clip(0)
        return BinStatistics.from_sums(self.weight, weights[0], predicted, self.squared_weight, squared_weights[0])

    def apply_min_weight(self, min_weight: float) -> BinStatistics:
        """Return a copy in which each label's sum of w^2 is at least `min_weight` times its sum of w."""
        weights, squares = self.split_by_label()
        squares = np.maximum(squares, min_weight * weights)
        return BinStatistics.from_sums(self.weight, self.events, self.predicted, squares.sum(axis=0), squares[1])

    def sum_squared_residuals(self, expected: Array) -> Array:
        """Return the sum of w^2 (y - expected)^2 in each bin."""
        return self.squared_events * (1 - 2 * expected) + self.squared_weight * expected * expected

    def __add__(self, other: BinStatistics) -> BinStatistics:
        return BinStatistics(self.stacked + other.stacked)

    def __getitem__(self, index: _Subscript | tuple[_Subscript, ...]) -> BinStatistics:
        subscripts = index if isinstance(index, tuple) else (index,)
        return BinStatistics(self.stacked[:, *subscripts])

    def sum(self, axis: int) -> BinStatistics:
        return BinStatistics(self.stacked.sum(axis=axis + 1 if axis >= 0 else axis))

    def take(self, bin_indices: Array) -> BinStatistics:
        return BinStatistics(self.stacked.take(bin_indices, axis=-1))

    def merge_bins(self, starts: Array) -> BinStatistics:
        """Add up the consecutive bins from each index in `starts` to the next."""
        return BinStatistics(np.add.reduceat(self.stacked, starts, axis=-1))

    def drop_empty_bins(self) -> BinStatistics:
        """Flatten all axes, and return the bins with a positive weight."""
        return BinStatistics(self.stacked.reshape(5, -1)).take(np.flatnonzero(self.weight))


def aggregate_by_bin(
    data: CalibrationData, indexer: BinIndexer, n_bins: int, strata: Array | None = None, n_strata: int = 1
) -> BinStatistics:
    """Compute the statistics of each stratum and bin, on the device of the scores.

    Args:
        data: Binary or multi-label data.
        indexer: Assigns the samples to bins.
        strata: Stratum index of each sample, shape (n_samples,). A stratum is a fold, a group, a period or a
            cluster bucket.

    Returns:
        Statistics of shape (n_strata, n_bins), or (n_labels, n_strata, n_bins) for multi-label data.
    """
    shape = (n_strata, n_bins) if data.is_binary else (data.n_classes, n_strata, n_bins)
    flat_size = count_columns(data.scores) * n_strata * n_bins
    column_shape = (-1, 1) if data.is_multi_label else (-1,)
    is_unweighted = data.sampling.weights is None and data.label_mask is None
    if not is_unweighted:
        weights = data.sampling.weights_or_ones
        squared_weights = weights * data.sampling.scale_variance(weights)

    def broadcast_weights(values: Array, block: slice, probs: Tensor) -> Tensor:
        values = to_device_of(values[block], probs).reshape(column_shape) + 0 * probs
        return values if data.label_mask is None else values * to_device_of(data.label_mask[block], probs)

    def sum_block(block: slice) -> Array:
        probs, index = indexer(block)
        if data.is_multi_label:
            index += to_device_of(np.arange(data.n_classes) * (n_strata * n_bins), index)
        if strata is not None:
            index += to_device_of(strata[block].astype(np.int64) * n_bins, index).reshape(column_shape)
        y = to_device_of(data.get_indicators(block), probs)
        if is_unweighted:
            return np.stack([bincount(index, term, flat_size) for term in (None, y, probs)])
        w, squares = broadcast_weights(weights, block, probs), broadcast_weights(squared_weights, block, probs)
        return np.stack([bincount(index, term, flat_size) for term in (w, w * y, w * probs, squares, squares * y)])

    sums = sum_blocks(sum_block, data.n_samples, get_block_size(data.scores, max(BLOCK_SIZE, 2 * flat_size)))
    if is_unweighted:  # w^2 = w
        sums = sums[[0, 1, 2, 0, 1]]
    return BinStatistics(sums.reshape(5, *shape))


def sum_residuals_by_bin(binary_data: CalibrationData, indexer: BinIndexer, n_bins: int) -> Array:
    """Return the sum of w (y - f) in each bin, divided by the total weight, shape (n_bins,).

    This takes a third of the time of `aggregate_by_bin`.
    """
    weights = binary_data.sampling.weights

    def sum_block(block: slice) -> Array:
        probs, index = indexer(block)
        errors = probs - to_device_of(binary_data.get_indicators(block), probs)
        return bincount(index, errors if weights is None else errors * to_device_of(weights[block], probs), n_bins)

    block_size = get_block_size(binary_data.scores, 2 * max(BLOCK_SIZE, n_bins))
    return sum_blocks(sum_block, binary_data.n_samples, block_size) / -binary_data.sampling.total_weight


def compute_bin_edges(binary_data: CalibrationData, n_bins: int, strategy: BinStrategy) -> Array:
    """Return the lower edge of each bin.

    Uniform edges are i / n_bins, rounded to the precision of the input. Quantile edges never separate tied scores,
    so there can be fewer than `n_bins` of them.
    """
    n_bins = limits.check_integer(n_bins, "bins", 1, limits.MAX_BINS)
    if limits.check_choice(strategy, "strategy", get_args(BinStrategy)) == "uniform":
        return _compute_uniform_edges(n_bins, binary_data.precision_bits)
    probs, weights = binary_data.probs, binary_data.sampling.weights
    if weights is None:
        return np.unique(np.sort(probs)[np.arange(n_bins) * len(probs) // n_bins])
    order = np.argsort(probs)
    cumulative_weights = np.cumsum(weights[order])
    # The margin absorbs the rounding error of the cumulative sum, so that equal weights give the unweighted edges.
    weights_below = np.arange(n_bins) / n_bins * cumulative_weights[-1] * (1 + 1e-11)
    return np.unique(probs[order[np.searchsorted(cumulative_weights, weights_below, "right")]])


def _compute_uniform_edges(n_bins: int, precision_bits: int) -> Array:
    return round_to_bits(np.arange(n_bins) / n_bins, precision_bits)


def make_bin_indexer(binary_data: CalibrationData, edges: Array) -> BinIndexer:
    """Return the indexer for the bins with the lower `edges`."""
    precision_bits = binary_data.precision_bits
    is_precision_sufficient = 2.0 ** (3 - precision_bits) * len(edges) < 1
    if is_precision_sufficient and np.array_equal(edges, _compute_uniform_edges(len(edges), precision_bits)):
        return _make_uniform_indexer(binary_data, edges)
    return _make_search_indexer(binary_data, edges)


def _make_uniform_indexer(binary_data: CalibrationData, edges: Array) -> BinIndexer:
    """Return an indexer that multiplies instead of searching.

    The factor slightly exceeds the bin count, so the floor of the product is the correct index or one too high.
    """
    lower_edges = to_device_of(np.append(edges, 2.0), binary_data.scores)
    factor = len(edges) * (1 + 2.0 ** (2 - binary_data.precision_bits))

    def assign_bins(block: slice) -> tuple[Tensor, Tensor]:
        probs = as_dtype(binary_data.get_probs(block), "float64")
        scaled = probs * factor
        integer_part = get_namespace(probs).floor(scaled)
        index = as_dtype(integer_part, "int64")
        scaled -= integer_part
        if scaled.min() <= 2 * (factor - len(edges)):  # only a value next to an edge can have too high an index
            index -= as_dtype(probs < lower_edges.take(index), "uint8")
        return probs, index

    return assign_bins


def _make_search_indexer(binary_data: CalibrationData, edges: Array) -> BinIndexer:
    def assign_bins(block: slice) -> tuple[Tensor, Tensor]:
        probs = as_dtype(binary_data.get_probs(block), "float64")
        host_probs = to_host(probs)
        if len(edges) > _MAX_LINEAR_SEARCH_EDGES:
            return probs, to_device_of(np.searchsorted(edges[1:], host_probs, "right"), probs)
        index = np.zeros(host_probs.shape, np.uint8)
        for edge in edges[1:]:
            index += host_probs >= edge
        return probs, to_device_of(index.astype(np.int64), probs)

    return assign_bins


def aggregate_by_edges(data: CalibrationData, edges: Array) -> BinStatistics:
    """Return the statistics of the bins with the lower `edges`, shape (n_bins,) or (n_labels, n_bins)."""
    return aggregate_by_bin(data, make_bin_indexer(data, edges), len(edges))[..., 0, :]


def compute_bin_statistics(data: CalibrationData, n_bins: int, strategy: BinStrategy = "uniform") -> BinStatistics:
    """Return the statistics of at most `n_bins` bins, whose edges `strategy` determines."""
    return aggregate_by_edges(data, compute_bin_edges(data, n_bins, strategy))


def aggregate_by_score(binary_data: CalibrationData) -> tuple[Array, Array, Array]:
    """Return the distinct scores in increasing order, and the sums of w and of w y at each score."""
    scores, weights = to_host(binary_data.scores).astype(float, copy=False), binary_data.sampling.weights
    if weights is None and not binary_data.logits:
        # Non-negative floats sort like their bit patterns. Shifting out the sign bit frees the lowest bit for the
        # label, so an in-place sort replaces the slower argsort.
        packed = scores.view(np.uint64) << np.uint64(1)
        packed |= binary_data.get_indicators().astype(np.uint8)
        packed.sort()
        events = (packed & np.uint64(1)).view(np.int64).astype(float)
        packed >>= np.uint64(1)
        scores = packed.view(float)
    else:
        order = np.argsort(scores)
        scores, events = scores[order], binary_data.get_indicators()[order].astype(float)
        if weights is not None:
            weights = weights[order]
            events *= weights
    is_first = np.append(True, scores[1:] != scores[:-1])
    if is_first.all():
        return scores, np.ones(len(scores)) if weights is None else weights, events
    ranks = np.cumsum(is_first) - 1
    return scores[is_first], np.bincount(ranks, weights).astype(float), np.bincount(ranks, events)


@dataclass(frozen=True, eq=False)
class IsotonicBlocks:
    """The constant blocks of an isotonic regression, in increasing order. Each array has shape (n_blocks,)."""

    min_score: Array
    max_score: Array
    event_rate: Array
    weight: Array


def compute_isotonic_blocks(binary_data: CalibrationData) -> IsotonicBlocks:
    """Fit the isotonic regression of the labels on the scores. It depends only on the ranks of the scores."""
    scores, weights, events = aggregate_by_score(binary_data)
    starts, event_rates, block_weights = fit_isotonic_blocks(events, weights)
    ends = np.append(starts[1:] - 1, -1)
    return IsotonicBlocks(scores[starts], scores[ends], event_rates.clip(0, 1), block_weights)
