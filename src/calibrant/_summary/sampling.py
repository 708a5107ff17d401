"""Sampling and sorting by hash keys, which make results independent of the order of the input.

`ReservoirSample` is a mergeable bottom-k sample: it keeps the samples with the smallest pseudo-random keys.
`sort_by_hash` and `find_class_order` put samples and classes in a canonical order that depends only on their values,
so that a randomized fit is invariant to permutations.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.aggregated import split_counts_by_fold
from calibrant._data.columns import to_casefolded
from calibrant._data.features import Feature
from calibrant._utils.arrays import Array, Index, Tensor, as_dtype, gather_blocks, get_namespace, to_device_of, to_host
from calibrant._utils.seeds import hash_uint64, make_rng

RESERVOIR_OVERALLOCATION = 1.5  # a reservoir is compacted when its size exceeds this multiple of its capacity
_MAX_RESERVOIR_BATCHES = 200
_MAX_DUPLICATES = 3  # with more copies of one sample, sampling by content key is not close enough to uniform
_FREQ_WEIGHT_RESOLUTION = 2**20 + 1  # odd, so that multiplying a hash by it loses no bits


def _compute_content_keys(data: CalibrationData, seed: int) -> Array:
    """Return a uint64 hash of each multiclass sample's scores and label, computed on the device of the scores."""
    xp = get_namespace(data.scores)
    odd_factors = to_device_of(make_rng(seed, "sample").integers(2**62, size=data.n_classes) * 2 + 1, data.scores)

    def hash_block(block: slice) -> Tensor:
        bits = as_dtype(data.scores[block], "float32").view(xp.int32)
        return (as_dtype(bits, "int64") * odd_factors).sum(axis=1)

    score_keys = hash_uint64(gather_blocks(hash_block, data.scores).view(np.uint64))
    return hash_uint64(score_keys + data.labels.astype(np.uint64))


def _find_smallest_keys(keys: Array, count: int) -> Index:
    """Return the sorted indices of the `count` smallest `keys`."""
    return slice(None) if len(keys) <= count else np.sort(np.argpartition(keys, count)[:count])


@dataclass(frozen=True, eq=False)
class KeyedData:
    """Samples with two uint64 keys each.

    Attributes:
        keys: The keys by which the reservoir selects, shape (n_samples,).
        content_keys: Hashes of the scores and labels, shape (n_samples,).
    """

    keys: Array
    content_keys: Array
    data: CalibrationData

    def take(self, index: Index) -> KeyedData:
        """Return the samples at `index`, on the host."""
        data = self.data.take(index)
        return KeyedData(self.keys[index], self.content_keys[index], replace(data, scores=to_host(data.scores)))

    def sort_by_content(self) -> KeyedData:
        sampling = self.data.sampling
        tie_breakers = [column for column in (sampling.cluster_keys, sampling.weights) if column is not None]
        return self.take(np.lexsort([*tie_breakers, self.content_keys]))

    @property
    def has_many_duplicates(self) -> bool:
        """Whether a sample occurs more than `_MAX_DUPLICATES` times. This requires `sort_by_content` first."""
        return bool(np.any(self.content_keys[_MAX_DUPLICATES:] == self.content_keys[:-_MAX_DUPLICATES]))


@dataclass(frozen=True, eq=False)
class Reservoir:
    """The `capacity` samples with the smallest keys so far.

    Attributes:
        batches: A superset of those samples, which is compacted only occasionally.
        max_key: Samples with a larger key can no longer be among the smallest.
    """

    capacity: int
    batches: tuple[KeyedData, ...] = ()
    max_key: int = 2**64 - 1

    def add_batch(self, batch: KeyedData) -> Reservoir:
        candidates = np.flatnonzero(batch.keys <= np.uint64(self.max_key))
        candidates = candidates[_find_smallest_keys(batch.keys[candidates], self.capacity)]
        return self + Reservoir(self.capacity, (batch.take(candidates),)) if len(candidates) else self

    def __add__(self, other: Reservoir) -> Reservoir:
        merged = replace(self, batches=self.batches + other.batches)
        n_samples = sum(batch.data.n_samples for batch in merged.batches)
        if len(merged.batches) <= _MAX_RESERVOIR_BATCHES and n_samples <= RESERVOIR_OVERALLOCATION * self.capacity:
            return merged
        selected = merged.collect_samples()
        max_key = int(selected.keys.max()) if selected.data.n_samples == self.capacity else self.max_key
        return Reservoir(self.capacity, (selected,), max_key)

    def collect_samples(self) -> KeyedData:
        """Return at most `capacity` samples with the smallest keys, as one batch."""
        keys = np.concatenate([batch.keys for batch in self.batches])
        content_keys = np.concatenate([batch.content_keys for batch in self.batches])
        data = CalibrationData.concatenate([batch.data for batch in self.batches])
        return KeyedData(keys, content_keys, data).take(_find_smallest_keys(keys, self.capacity))


@dataclass(frozen=True, eq=False)
class ReservoirSample:
    """A uniform random subsample of a stream.

    Attributes:
        by_random_key: Uniform even if samples have duplicates, but dependent on the order of the batches.
        by_content_key: Invariant to the order and size of the batches, but it selects all duplicates of a sample or
            none. It is None if the batches have a fixed order, as in a file.
    """

    by_random_key: Reservoir
    by_content_key: Reservoir | None

    @classmethod
    def create_empty(cls, capacity: int, is_order_invariant: bool) -> ReservoirSample:
        return cls(Reservoir(capacity), Reservoir(capacity) if is_order_invariant else None)

    def add_batch(self, data: CalibrationData, offset: int, seed: int) -> ReservoirSample:
        """Return the subsample after adding `data`. `offset` is the number of observations in earlier batches."""
        if self.by_content_key is None:
            keys = make_rng(seed, "sample", offset).bit_generator.random_raw(data.n_samples)
            return ReservoirSample(self.by_random_key.add_batch(KeyedData(keys, keys, data)), None)
        content_keys = _compute_content_keys(data, seed)
        keys = make_rng(seed, "sample", offset, int(content_keys.sum())).bit_generator.random_raw(data.n_samples)
        return ReservoirSample(
            self.by_random_key.add_batch(KeyedData(keys, content_keys, data)),
            self.by_content_key.add_batch(KeyedData(content_keys, content_keys, data)),
        )

    def __add__(self, other: ReservoirSample) -> ReservoirSample:
        by_content_key = self.by_content_key and other.by_content_key and self.by_content_key + other.by_content_key
        return ReservoirSample(self.by_random_key + other.by_random_key, by_content_key)

    def to_data(self) -> CalibrationData:
        """Return the order-invariant subsample if there is one and duplicates are rare, or else the random one."""
        selected = self.by_random_key.collect_samples()
        if self.by_content_key is not None:
            selected, invariant = selected.sort_by_content(), self.by_content_key.collect_samples().sort_by_content()
            if not (selected.has_many_duplicates or invariant.has_many_duplicates):
                selected = invariant
        data = selected.data
        if data.n_samples >= self.by_random_key.capacity:
            data = data.take_subsample(slice(None))
        sampling = data.sampling
        if sampling.weights is not None and sampling.freq_weights is None and np.ptp(sampling.weights) == 0:
            return replace(data, sampling=replace(sampling, weights=None))
        return data


def is_mostly_positive(event_rate: float, mean_prediction: float) -> bool:
    """Return whether the positive class is the majority. `mean_prediction` breaks a tie."""
    return (round(event_rate - 0.5, 12) or mean_prediction - 0.5) > 0


def find_class_order(data: CalibrationData) -> Array:
    """Return the class indices of multiclass `data`, sorted by label count and then by total score."""
    total_scores = to_host(data.scores).sum(axis=0, dtype=float)
    return np.lexsort([total_scores, np.bincount(data.labels, minlength=data.n_classes)])


def reorder_classes(data: CalibrationData, order: Array) -> CalibrationData:
    """Return data whose class `i` is class `order[i]` of `data`."""
    scores, labels = to_host(data.scores).take(order, axis=1), np.argsort(order)[data.labels]
    return replace(data, scores=scores, labels=labels, classes=None)


def _sort_levels(feature: Feature) -> Feature:
    """Recode a text feature so that its levels are in alphabetical order, not in order of appearance."""
    if feature.kind != "text":
        return feature
    levels = feature.levels
    order = sorted(range(len(levels)), key=lambda index: (to_casefolded(levels[index]), levels[index]))
    return replace(feature, values=np.argsort(order)[feature.values], levels=[levels[index] for index in order])


def _to_hash_input(values: Array) -> Array:
    """Convert `values` to uint64. Floats give their float32 bits, which ignore rounding errors in float64."""
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    with np.errstate(over="ignore"):
        canonical = np.where(np.isnan(values), np.inf, values) + 0.0  # NaN and 0 each have several bit patterns
        return canonical.astype(np.float32).view(np.uint32).astype(np.uint64)


def _hash_samples(data: CalibrationData, class_ranks: Array, columns: Sequence[Array | None]) -> Array:
    """Return a hash of each sample's scores, label, cluster and `columns`. `class_ranks` identifies the classes."""
    scores, ranks = to_host(data.scores), class_ranks.astype(np.uint64)
    if data.is_binary:
        keys = hash_uint64(_to_hash_input(scores)) + _to_hash_input(data.labels)
    else:
        factors = hash_uint64(ranks + np.uint64(1)) | np.uint64(1)
        label_keys = _to_hash_input(data.labels) @ factors if data.is_multi_label else ranks[data.labels]
        keys = hash_uint64(gather_blocks(lambda block: _to_hash_input(scores[block]) @ factors, scores)) + label_keys
    for column in (*columns, data.sampling.cluster_keys):
        if column is not None:
            keys = hash_uint64(keys) + _to_hash_input(column)
    return hash_uint64(keys)


def _get_observation_weights(data: CalibrationData) -> Array:
    """Return each sample's weight per observation, that is, without its frequency weight."""
    weights, freq_weights = data.sampling.weights_or_ones, data.sampling.freq_weights
    return weights if freq_weights is None else (weights / freq_weights).astype(np.float32)


def _sum_keys_by_input(data: CalibrationData, keys: Array) -> tuple[Array, Array]:
    """Combine the `keys` of the samples that one input row, such as a count or a soft label, was expanded into.

    Returns:
        One key per input row, and each sample's index into those keys.
    """
    if data.provenance.input_indices is None:
        return keys * np.uint64(_FREQ_WEIGHT_RESOLUTION), np.arange(data.n_samples)
    is_first = np.diff(data.provenance.input_indices, prepend=-1) != 0
    multipliers = np.round(_FREQ_WEIGHT_RESOLUTION * data.sampling.freq_weights_or_ones).astype(np.uint64)
    return np.add.reduceat(keys * multipliers, np.flatnonzero(is_first)), np.cumsum(is_first) - 1


def hash_input_samples(data: CalibrationData, columns: Sequence[Array]) -> tuple[Array, Array]:
    """Hash each input row, independently of its batch and of the order of the classes.

    Args:
        data: One batch. Its classes are identified by name.
        columns: Additional values to hash, each of shape (n_samples,).

    Returns:
        One key per input row, and each sample's index into those keys.
    """
    ranks = np.argsort(np.argsort([to_casefolded(name) for name in data.class_names]))
    if data.is_binary and ranks[0]:
        scores = to_host(data.scores).astype(float)
        data = replace(data, scores=-scores if data.logits else 1 - scores, labels=1 - data.labels)
    weights = _get_observation_weights(data) if data.sampling.is_weighted else None
    return _sum_keys_by_input(data, _hash_samples(data, ranks, [*columns, weights]))


def _sort_counts(data: CalibrationData, keys: Array) -> CalibrationData:
    """Merge the samples of count data that have equal `keys`, sort them by key, and split them into new folds."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    total_counts = np.bincount(inverse, data.sampling.freq_weights).astype(np.int64)
    indices, fold_keys, counts = split_counts_by_fold(total_counts)
    data = data.take(first_indices[indices])
    weights = data.sampling.weights_or_ones / data.sampling.freq_weights_or_ones * counts
    return replace(data, sampling=replace(data.sampling, weights=weights, freq_weights=counts, fold_keys=fold_keys))


def sort_by_hash(data: CalibrationData) -> CalibrationData:
    """Sort the samples by a hash of their values that is invariant to the order of the classes."""
    data = replace(data, features=tuple(map(_sort_levels, data.features)))
    sampling, columns = data.sampling, [feature.values for feature in data.features]
    if sampling.weights is not None:
        weight_ranks = np.unique(_get_observation_weights(data), return_inverse=True)[1]  # invariant to the scale
        if weight_ranks.any():
            columns.append(weight_ranks)
    class_ranks = np.argsort(find_class_order(data)) if data.is_multiclass else np.arange(2)
    keys, fold_keys = _hash_samples(data, class_ranks, columns), sampling.fold_keys
    if sampling.freq_weights is None or fold_keys is None or sampling.is_censored:
        return data.take(np.argsort(keys, kind="stable"))
    if not (sampling.freq_weights % 1).any():
        return _sort_counts(data, keys)
    if data.provenance.input_indices is not None:  # the samples of one soft label must have the same fold
        input_keys, input_indices = _sum_keys_by_input(data, keys)
        fold_keys = np.argsort(np.argsort(input_keys, kind="stable"))[input_indices]
        data = replace(data, sampling=replace(sampling, fold_keys=fold_keys))
    return data.take(np.lexsort([fold_keys, keys]))
