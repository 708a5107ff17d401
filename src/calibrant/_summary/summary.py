"""`DataSummary`, the common input of the estimators for both in-memory and streamed data."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.class_weights import (
    MAX_WEIGHT_RATIO,
    adjust_for_class_weights,
    has_class_dependent_weights,
    sum_weights_by_class,
)
from calibrant._data.notions import TOP_LABEL, Notion
from calibrant._data.validation import SINGLE_CLUSTER_MESSAGE
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.bins import DEFAULT_N_BINS, BinStatistics, compute_bin_statistics
from calibrant._summary.grid import GridStatistics, LogitGrid
from calibrant._summary.losses import LOSS_FUNCTIONS, ScoreName, compute_mean_loss, compute_total_loss
from calibrant._summary.sampling import ReservoirSample
from calibrant._summary.trials import build_subgroup_selector
from calibrant._utils.arrays import TINY, Array, Index, Label, get_block_size, split_by_code
from calibrant._utils.threads import make_blocks, map_parallel

_STREAM_BLOCK_SIZE = 1 << 23  # scores per block, which bounds the temporary arrays of a large batch


@dataclass(frozen=True)
class SummaryConfig:
    """What a `DataSummary` stores.

    Attributes:
        max_buffered_samples: Up to this count, all samples are stored. The next fields apply beyond it.
        grids: The notions to aggregate, each with its grid.
        n_bins: Number of equal-width bins, for the binned metrics.
        reservoir_size: Size of the random subsample; 0 for none.
        is_order_invariant: Whether the subsample must be independent of the order of the batches.
        group_notion: The binary problem on which groups are compared.
    """

    seed: int
    max_buffered_samples: int
    grids: Mapping[Notion, LogitGrid] = field(default_factory=dict)
    n_bins: int = DEFAULT_N_BINS
    reservoir_size: int = 0
    is_order_invariant: bool = False
    group_notion: Notion = TOP_LABEL


def select_grid(notion: Notion, n_classes: int) -> LogitGrid:
    return LogitGrid.build_per_class(n_classes) if notion.is_per_class else LogitGrid()


def select_grids(notions: Iterable[Notion], n_classes: int) -> dict[Notion, LogitGrid]:
    """Return a grid for each of the `notions` that reduces to binary problems."""
    return {notion: select_grid(notion, n_classes) for notion in notions if not notion.is_full_vector}


def aggregate_by_fold(data: CalibrationData, grid: LogitGrid, seed: int, n_folds: int = N_FOLDS) -> GridStatistics:
    """Aggregate in-memory binary `data`, with the folds of `SamplingDesign.assign_folds` as strata."""
    return GridStatistics.from_data(data, grid, data.sampling.assign_folds(n_folds, seed), n_folds)


def _add_by_key[K, V](left: Mapping[K, V], right: Mapping[K, V], add: Callable[[V, V], V] = operator.add) -> dict[K, V]:
    return {**left, **{key: add(left[key], value) if key in left else value for key, value in right.items()}}


def _compute_total_losses(data: CalibrationData) -> dict[ScoreName, Array]:
    return {score: compute_total_loss(data, score) for score in LOSS_FUNCTIONS}


@dataclass(frozen=True, eq=False)
class NotionStatistics:
    """The statistics of one notion's binary problems. For a per-class notion, the first axis is the class.

    Attributes:
        grid_stats: The input of the binary model.
        bin_stats: The statistics of the equal-width bins.
        losses: The weighted sum of each loss.
    """

    grid_stats: GridStatistics
    bin_stats: BinStatistics
    losses: Mapping[ScoreName, Array]

    @classmethod
    def from_data(cls, data: CalibrationData, grid: LogitGrid, n_bins: int) -> NotionStatistics:
        bin_stats = compute_bin_statistics(data, n_bins)
        return cls(GridStatistics.from_batch(data, grid), bin_stats, _compute_total_losses(data))

    def __add__(self, other: NotionStatistics) -> NotionStatistics:
        losses = _add_by_key(self.losses, other.losses)
        return NotionStatistics(self.grid_stats + other.grid_stats, self.bin_stats + other.bin_stats, losses)


@dataclass(frozen=True, eq=False)
class StreamingStatistics:
    """Additive statistics over all samples of a stream.

    Attributes:
        weight: The total weight.
        losses: The weighted sum of each loss of the full probability vectors; empty unless the data are multiclass.
        by_group: The statistics of `SummaryConfig.group_notion`, by group code.
        class_sums: The result of `sum_weights_by_class`; None unless the data are multiclass, or if a saved file
            lacks it.
    """

    weight: float
    losses: Mapping[ScoreName, Array]
    by_notion: Mapping[Notion, NotionStatistics]
    by_group: Mapping[int, GridStatistics]
    class_sums: Array | None

    @classmethod
    def from_data(cls, data: CalibrationData, config: SummaryConfig) -> StreamingStatistics:
        by_group = {}
        if data.groups is not None:
            binary_data = config.group_notion.reduce(data)
            for code, indices in split_by_code(data.groups).items():
                by_group[code] = GridStatistics.from_batch(binary_data.take(indices), LogitGrid.build_per_group())
        by_notion = {
            notion: NotionStatistics.from_data(notion.reduce(data), grid, config.n_bins)
            for notion, grid in config.grids.items()
        }
        losses = _compute_total_losses(data) if data.is_multiclass else {}
        class_sums = sum_weights_by_class(data) if data.is_multiclass else None
        return cls(data.sampling.total_weight, losses, by_notion, by_group, class_sums)

    def __add__(self, other: StreamingStatistics) -> StreamingStatistics:
        return StreamingStatistics(
            self.weight + other.weight,
            _add_by_key(self.losses, other.losses),
            _add_by_key(self.by_notion, other.by_notion),
            _add_by_key(self.by_group, other.by_group),
            None if self.class_sums is None or other.class_sums is None else self.class_sums + other.class_sums,
        )

    @cached_property
    def min_weight(self) -> float | None:
        """The weight whose variance `adjust_for_class_weights` would give each sample; None for no adjustment."""
        has_class_weights = self.class_sums is None or has_class_dependent_weights(self.class_sums)
        if not (self.losses and self.by_notion and has_class_weights):
            return None
        stats = next(iter(self.by_notion.values())).bin_stats
        return None if stats.is_unweighted else float(stats.squared_weight.sum() / stats.weight.sum())

    @cached_property
    def _label_weights(self) -> Array:
        """The ratio sum(w^2) / sum(w) of the negatives and of the positives over all groups, shape (2,)."""
        group_totals = (group.stats.sum(axis=0).sum(axis=0) for group in self.by_group.values())
        weights, squared_weights = reduce(operator.add, group_totals).split_by_label()
        return squared_weights / np.maximum(weights, TINY)

    def get_group_statistics(self, code: int) -> GridStatistics:
        """Return a group's statistics. If it has no sample of an undersampled label, it gets that label's variance."""
        group = self.by_group[code]
        group_weights, _ = group.stats.sum(axis=0).sum(axis=0).split_by_label()
        max_weight = self._label_weights.max()
        is_undersampled = max_weight > MAX_WEIGHT_RATIO * self._label_weights.min()
        if is_undersampled and not group_weights[self._label_weights.argmax()]:
            return group.apply_min_weight(max_weight)
        return group


@dataclass(frozen=True)
class BatchSchema:
    """The properties that all batches of a summary have in common."""

    class_names: tuple[Label, ...]
    logits: bool
    is_multi_label: bool
    is_clustered: bool

    @classmethod
    def from_data(cls, data: CalibrationData) -> BatchSchema:
        return cls(tuple(data.class_names), data.logits, data.is_multi_label, data.sampling.cluster_keys is not None)

    def check_compatible(self, other: BatchSchema) -> None:
        """Raise ValueError if a later batch with the schema `other` cannot be added."""
        if other.class_names != self.class_names:
            raise ValueError(
                f"These rows have {len(other.class_names)} classes {list(other.class_names[:8])}, "
                f"but earlier ones had {len(self.class_names)} {list(self.class_names[:8])}. "
                "Every batch needs the same columns in the same order."
            )
        if other.is_clustered != self.is_clustered:
            raise ValueError("Only some of the batches have clusters. Pass clusters for every batch or none.")


@dataclass(frozen=True, eq=False)
class DataSummary:
    """An immutable, mergeable summary of predictions and labels.

    It buffers all samples up to `config.max_buffered_samples`. Beyond that, it stores `stream_stats` and `reservoir`
    instead. The methods return the same results in both states, except that `sample` becomes a subsample.

    Attributes:
        serial_design_effect: The design effect of serial correlation at the size of `sample`.
    """

    config: SummaryConfig
    schema: BatchSchema
    n_observations: int
    buffered_batches: tuple[CalibrationData, ...] = ()
    stream_stats: StreamingStatistics | None = None
    reservoir: ReservoirSample | None = None
    serial_design_effect: float = 1.0

    @classmethod
    def from_data(cls, data: CalibrationData, seed: int, group_notion: Notion = TOP_LABEL) -> DataSummary:
        """Wrap in-memory `data`. Its statistics are computed on demand."""
        return cls.from_batch(data, SummaryConfig(seed, data.n_samples, group_notion=group_notion))

    @classmethod
    def from_batch(cls, data: CalibrationData, config: SummaryConfig) -> DataSummary:
        """Summarize the first batch of a stream."""
        return cls(config, BatchSchema.from_data(data), 0).add_batch(data)

    def add_batch(self, data: CalibrationData) -> DataSummary:
        """Return a new summary that includes `data`."""
        self.schema.check_compatible(BatchSchema.from_data(data))
        batches = (*self.buffered_batches, data)
        if self.stream_stats or sum(batch.n_samples for batch in batches) > self.config.max_buffered_samples:
            return self._flush_buffer()._accumulate_batch(data)
        n_observations = self.n_observations + data.sampling.n_observations
        return replace(self, n_observations=n_observations, buffered_batches=batches)

    def _flush_buffer(self) -> DataSummary:
        summary = replace(self, n_observations=0, buffered_batches=()) if self.buffered_batches else self
        for batch in self.buffered_batches:
            summary = summary._accumulate_batch(batch)
        return summary

    def _accumulate_batch(self, data: CalibrationData) -> DataSummary:
        config, reservoir = self.config, self.reservoir
        blocks = make_blocks(data.n_samples, get_block_size(data.scores, _STREAM_BLOCK_SIZE))
        stats = reduce(operator.add, (StreamingStatistics.from_data(data.take(block), config) for block in blocks))
        if self.stream_stats:
            stats = self.stream_stats + stats
        if config.reservoir_size:
            reservoir = reservoir or ReservoirSample.create_empty(config.reservoir_size, config.is_order_invariant)
            reservoir = reservoir.add_batch(data, self.n_observations, config.seed)
        n_observations = self.n_observations + data.sampling.n_observations
        return replace(self, n_observations=n_observations, stream_stats=stats, reservoir=reservoir)

    def __add__(self, other: DataSummary) -> DataSummary:
        self.schema.check_compatible(other.schema)
        if self.config != other.config:
            raise ValueError("Cannot merge: the accumulators are from releases of Calibrant that use different grids.")
        left, right = self._flush_buffer(), other._flush_buffer()
        assert left.stream_stats and right.stream_stats
        return replace(
            left,
            n_observations=left.n_observations + right.n_observations,
            stream_stats=left.stream_stats + right.stream_stats,
            reservoir=left.reservoir and right.reservoir and left.reservoir + right.reservoir,
        )

    @property
    def n_classes(self) -> int:
        return len(self.schema.class_names)

    @property
    def is_multi_label(self) -> bool:
        return self.schema.is_multi_label

    @property
    def is_binary(self) -> bool:
        return self.n_classes == 2 and not self.is_multi_label

    @property
    def seed(self) -> int:
        return self.config.seed

    def has_notion(self, notion: Notion) -> bool:
        """Return whether the stored samples or statistics suffice to fit a model for `notion`."""
        if self.stream_stats is None:
            return True
        return self.reservoir is not None if notion.is_full_vector else notion in self.config.grids

    @cached_property
    def sample(self) -> CalibrationData:
        """All samples if they are buffered, and otherwise a uniform subsample."""
        data = self.reservoir.to_data() if self.reservoir else CalibrationData.concatenate(self.buffered_batches)
        data = adjust_for_class_weights(data)
        cluster_keys = data.sampling.cluster_keys
        if cluster_keys is not None and cluster_keys.min() == cluster_keys.max():
            raise ValueError(SINGLE_CLUSTER_MESSAGE)
        if self.serial_design_effect == 1:
            return data
        return replace(data, sampling=replace(data.sampling, serial_design_effect=self.serial_design_effect))

    def _adjust_variance(self, stats: GridStatistics) -> GridStatistics:
        """Adjust `stats` for class-dependent weights in a stream, and for serial correlation."""
        if self.stream_stats and self.stream_stats.min_weight:
            stats = stats.apply_min_weight(self.stream_stats.min_weight)
        if self.serial_design_effect == 1:
            return stats
        # The excess over 1 is proportional to the number of observations in the same time span.
        excess = (self.serial_design_effect - 1) * stats.n_observations / self.sample.sampling.n_observations
        return replace(stats, serial_design_effect=1 + excess)

    def _get_notion_statistics(self, notion: Notion) -> NotionStatistics | None:
        """Return the streamed statistics of `notion`, or None if the samples are buffered."""
        stats = self.stream_stats.by_notion[notion] if self.stream_stats else None
        if stats and not (weights := stats.bin_stats.weight.sum(axis=-1)).all():
            raise ValueError(f"Every row of label {self.schema.class_names[weights.argmin()]!r} so far is ignored.")
        return stats

    def map_grid_statistics[T](
        self, notion: Notion, function: Callable[[GridStatistics], T], columns: Sequence[int] | None = None
    ) -> list[T]:
        """Apply `function` to the statistics of each binary problem of `notion`, which have folds as strata.

        Args:
            columns: For a per-class notion, the indices of the classes to include. The default is all classes.
        """
        if notion_stats := self._get_notion_statistics(notion):
            stats = self._adjust_variance(notion_stats.grid_stats)
            cluster_keys = stats.cluster_buckets.cluster_keys if stats.cluster_buckets else None
            if cluster_keys is not None and len(cluster_keys) == 1:
                raise ValueError(SINGLE_CLUSTER_MESSAGE)
            problems = map(stats.select_class, columns or range(self.n_classes)) if notion.is_per_class else [stats]
            return map_parallel(lambda problem: function(problem.split_by_fold(self.seed)), problems)
        data, grid = self.sample, select_grid(notion, self.n_classes)
        folds = data.sampling.assign_folds(N_FOLDS, self.seed)

        def process_problem(binary_data: CalibrationData) -> T:
            if data.label_mask is not None:  # each label has different samples, and so needs different folds
                return function(aggregate_by_fold(binary_data, grid, self.seed))
            return function(GridStatistics.from_data(binary_data, grid, folds, N_FOLDS))

        return notion.map_problems(data, process_problem, columns)

    def get_bin_statistics(self, notion: Notion) -> list[BinStatistics]:
        """Return the statistics of the equal-width bins, for each binary problem of `notion`."""
        if (notion_stats := self._get_notion_statistics(notion)) is None:
            return notion.map_problems(self.sample, lambda problem: compute_bin_statistics(problem, self.config.n_bins))
        min_weight = self.stream_stats and self.stream_stats.min_weight
        stats = notion_stats.bin_stats.apply_min_weight(min_weight) if min_weight else notion_stats.bin_stats
        return [stats[index] for index in range(self.n_classes)] if notion.is_per_class else [stats]

    def compute_mean_loss(self, score: ScoreName, notion: Notion) -> float:
        """Return the weighted mean loss of all samples, averaged over the problems of `notion`."""
        if self.stream_stats and notion.is_full_vector:
            return float(self.stream_stats.losses[score] / self.stream_stats.weight)
        if (stats := self._get_notion_statistics(notion)) is None:
            return compute_mean_loss(self.sample, score, notion)
        return float(np.mean(stats.losses[score] / stats.bin_stats.weight.sum(axis=-1)))

    @cached_property
    def _group_indices(self) -> dict[int, Array]:
        return {} if self.sample.groups is None else split_by_code(self.sample.groups)

    @cached_property
    def _subgroup_selector(self) -> Callable[[Index], CalibrationData]:
        return build_subgroup_selector(self.config.group_notion.reduce(self.sample))

    @property
    def group_codes(self) -> set[int]:
        """The codes of the non-empty groups."""
        return set(self.stream_stats.by_group if self.stream_stats else self._group_indices)

    def get_group_statistics(self, code: int) -> GridStatistics:
        """Return the statistics of one group, with folds as strata."""
        if self.stream_stats:
            return self._adjust_variance(self.stream_stats.get_group_statistics(code)).split_by_fold(self.seed)
        binary_data = self._subgroup_selector(self._group_indices[code])
        return self._adjust_variance(aggregate_by_fold(binary_data, LogitGrid.build_per_group(), self.seed))
