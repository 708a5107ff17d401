"""Conversion of a streamed `DataSummary` to and from the fields in docs/reference/saved-formats.md."""

from collections.abc import Mapping

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.class_weights import sum_weights_by_class
from calibrant._data.notions import resolve_notion
from calibrant._statistics.sampling import SamplingDesign
from calibrant._storage.schema import Fields
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import ClusterBuckets, GridStatistics, LogitGrid
from calibrant._summary.losses import LOSS_FUNCTIONS, ScoreName
from calibrant._summary.sampling import KeyedData, Reservoir, ReservoirSample
from calibrant._summary.summary import BatchSchema, DataSummary, NotionStatistics, StreamingStatistics, SummaryConfig
from calibrant._utils.arrays import Array

_SUM_KEYS = "weight", "events", "predicted", "squared_weight", "squared_events"  # as in `BinStatistics.stacked`
_GRID_ATTRIBUTES_BY_KEY = {
    "size": "n_bins",
    "knee": "softsign_scale",
    "largest_logit": "max_logit",
    "shards": "max_buckets",
    "shard_places": "n_bucket_bins",
}


def _serialize_sums(stats: BinStatistics) -> Fields:
    return dict(zip(_SUM_KEYS, stats.stacked, strict=True))


def _deserialize_sums(saved: Fields) -> BinStatistics:
    return BinStatistics.from_sums(*(saved[key] for key in _SUM_KEYS))


def _serialize_losses(losses: Mapping[ScoreName, Array]) -> Fields:
    # A log loss can be infinite, which an encoded array can represent but a JSON number cannot.
    return {score: np.array(total) for score, total in losses.items()}


def _deserialize_losses(saved: Fields) -> dict[ScoreName, Array]:
    return {score: saved[score] for score in LOSS_FUNCTIONS} if saved else {}


def _serialize_notion(stats: NotionStatistics) -> Fields:
    grid, buckets = stats.grid_stats.grid, stats.grid_stats.cluster_buckets
    return {
        "grid": {key: getattr(grid, attribute) for key, attribute in _GRID_ATTRIBUTES_BY_KEY.items()},
        "points": _serialize_sums(stats.grid_stats.stats),
        "shards": buckets and {"keys": buckets.cluster_keys, "sums": _serialize_sums(buckets.stats)},
        "bins": _serialize_sums(stats.bin_stats),
        "losses": _serialize_losses(stats.losses),
    }


def _deserialize_notion(saved: Fields, n_observations: int) -> NotionStatistics:
    grid = LogitGrid(**{attribute: saved["grid"][key] for key, attribute in _GRID_ATTRIBUTES_BY_KEY.items()})
    if buckets := saved["shards"]:
        buckets = ClusterBuckets(grid.max_buckets, buckets["keys"], _deserialize_sums(buckets["sums"]))
    grid_stats = GridStatistics(grid, n_observations, _deserialize_sums(saved["points"]), buckets)
    return NotionStatistics(grid_stats, _deserialize_sums(saved["bins"]), _deserialize_losses(saved["losses"]))


def _serialize_reservoir(reservoir: Reservoir) -> Fields:
    samples = reservoir.collect_samples()
    return {
        "keys": samples.keys,
        "content_keys": samples.content_keys,
        "scores": samples.data.scores,
        "labels": samples.data.labels.astype(np.int64),
        "weights": samples.data.sampling.weights,
        "copies": samples.data.sampling.freq_weights,
        "parts": samples.data.sampling.fold_keys,
        "clusters": samples.data.sampling.cluster_keys,
    }


def _deserialize_reservoir(saved: Fields, capacity: int, schema: BatchSchema) -> Reservoir:
    labels, freq_weights, fold_keys = saved["labels"], saved.get("copies"), saved.get("parts")
    sampling = SamplingDesign(len(labels), saved["weights"], freq_weights, fold_keys, cluster_keys=saved["clusters"])
    data = CalibrationData(saved["scores"], labels, sampling, schema.logits, classes=np.array(schema.class_names))
    return Reservoir(capacity, (KeyedData(saved["keys"], saved["content_keys"], data),))


def serialize_summary(summary: DataSummary) -> Fields:
    """Return the saved fields of an accumulator's `summary`, which has no buffered batches."""
    stats, reservoir, sample = summary.stream_stats, summary.reservoir, None
    assert stats is not None
    if reservoir and reservoir.by_content_key:
        sample = {
            "capacity": summary.config.reservoir_size,
            "at_random": _serialize_reservoir(reservoir.by_random_key),
            "by_content": _serialize_reservoir(reservoir.by_content_key),
        }
    return {
        "rows": summary.n_observations,
        "weight": stats.weight,
        "classes": summary.schema.class_names,
        "multi_label": summary.schema.is_multi_label,
        "clustered": summary.schema.is_clustered,
        "losses": _serialize_losses(stats.losses),
        "class_sums": stats.class_sums,
        "notions": {notion.name: _serialize_notion(notion_stats) for notion, notion_stats in stats.by_notion.items()},
        "sample": sample,
    }


def deserialize_summary(saved: Fields, logits: bool, n_bins: int, seed: int) -> DataSummary:
    """Restore a summary. It keeps the saved grids and reservoir size, even if the defaults have changed."""
    n_observations = saved["rows"]
    schema = BatchSchema(tuple(saved["classes"]), logits, saved["multi_label"], saved["clustered"])
    empty_summary = DataSummary(SummaryConfig(seed, 0), schema, n_observations)
    by_notion = {
        resolve_notion(name, empty_summary): _deserialize_notion(fields, n_observations)
        for name, fields in saved["notions"].items()
    }
    reservoir, capacity, class_sums = None, 0, saved.get("class_sums")
    if sample := saved["sample"]:
        capacity = sample["capacity"]
        by_random_key = _deserialize_reservoir(sample["at_random"], capacity, schema)
        reservoir = ReservoirSample(by_random_key, _deserialize_reservoir(sample["by_content"], capacity, schema))
        if class_sums is None:  # absent from older files
            data = reservoir.to_data()
            class_sums = sum_weights_by_class(data) * (n_observations / data.sampling.n_observations)
    grids = {notion: stats.grid_stats.grid for notion, stats in by_notion.items()}
    config = SummaryConfig(seed, 0, grids, n_bins, capacity, is_order_invariant=True)
    stream_stats = StreamingStatistics(saved["weight"], _deserialize_losses(saved["losses"]), by_notion, {}, class_sums)
    return DataSummary(config, schema, n_observations, (), stream_stats, reservoir)
