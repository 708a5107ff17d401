"""Migrations of saved content from each format version to the next.

Format 1 used Python class and attribute names as keys, and did not store hyperparameters. The constants here are the
values of the release that wrote it, so they must never change.

In format 2, a calibrator stored only the unit of its input, and a monitor detected duplicate rows by their values.
"""

import numpy as np

from calibrant._storage.schema import Fields
from calibrant._utils.arrays import Array

_FORMAT1_METHODS = {
    "Calibrator": "calibrant",
    "TemperatureScaling": "temperature",
    "PlattScaling": "platt",
    "QuadraticScaling": "quadratic",
    "BetaCalibration": "beta",
    "IsotonicCalibration": "isotonic",
    "HistogramBinning": "histogram",
    "VectorScaling": "vector",
    "MatrixScaling": "matrix",
    "StructuredVectorScaling": "svs",
    "StructuredMatrixScaling": "sms",
    "PriorShift": "prior-shift",
}
_FORMAT1_TAGS = {
    "Scale": "scale",
    "Polynomial": "polynomial",
    "Curve": "logit-curve",
    "BrokenLine": "broken-line",
    "Histogram": "histogram",
    "Tempered": "tempered",
    "LogLinear": "log-linear",
    "OneVsRest": "one-vs-rest",
    "Shrunk": "rescaled",
    "FeatureMap": "features",
    "View": "view",
    "Posterior": "vector-model",
}
_FORMAT1_FEATURE_PARAMS = {
    "temperature_weight": 0.6,
    "linear_weight": 1.5,
    "root_weight": 2.0,
    "fourth_power_weight": 1.5,
    "top_class_weight": 0.4,
    "likely_weight": 0.4,
    "confidence_pivot": 0.8,
    "likely_knee": 5.0,
    "centred_slopes": False,
    "slope_unit": 4.0,
}
_FORMAT1_GRID_PARAMS = {"knee": 4.0, "largest_logit": 1e5, "shard_places": 32}
_BUCKETS_BY_GRID_SIZE = {4096: 1024, 1024: 128}
_BIN_STATISTIC_KEYS = ("weight", "events", "predicted", "squared_weight", "squared_events")


def _migrate_map(value: object) -> object:
    """Recursively convert the {"type", "fields"} objects of a format 1 calibration map to tagged dicts."""
    if isinstance(value, list):
        return [_migrate_map(item) for item in value]
    if not isinstance(value, dict):
        return value
    class_name, fields = value["type"], value["fields"]
    if class_name == "Posterior":  # Format 2 inlines the fields of the nested VectorMap.
        fields = fields | fields["model"]["fields"]
        fields["features"] = fields.pop("feature_map")
        del fields["model"]
    elif class_name == "FeatureMap":
        fields = fields | _FORMAT1_FEATURE_PARAMS
        fields["surprise_weight"] = fields.pop("log_scale")
    return {"tag": _FORMAT1_TAGS[class_name]} | {key: _migrate_map(item) for key, item in fields.items()}


def _migrate_losses(losses: Array) -> Fields:
    return {"brier": losses[0], "log_loss": losses[1]}


def _migrate_notion(notion: str, summary: Fields) -> Fields:
    """Convert one notion's binned statistics.

    In format 1 they have shape (5, n_classes, n_bins) and no fold axis. n_classes is 1 for a single binary problem.
    """
    grid, bins = summary["grid"], summary["bins"]
    is_per_class = notion in ("class-wise", "multi-label")
    n_bins = grid.shape[2]
    return {
        "grid": {"size": n_bins, "shards": _BUCKETS_BY_GRID_SIZE[n_bins]} | _FORMAT1_GRID_PARAMS,
        "points": dict(zip(_BIN_STATISTIC_KEYS, grid[:, :, None] if is_per_class else grid, strict=True)),
        "shards": None,
        "bins": dict(zip(_BIN_STATISTIC_KEYS, bins if is_per_class else bins[:, 0], strict=True)),
        "losses": _migrate_losses(summary["losses"]),
    }


def _migrate_reservoir(reservoir: Fields) -> Fields:
    """Concatenate the batches of a reservoir sample, each of which is a list of five columns."""
    columns = map(np.concatenate, zip(*reservoir["parts"], strict=True))
    return dict(zip(("keys", "content_keys", "scores", "labels", "weights"), columns, strict=True)) | {"clusters": None}


def _migrate_summary(state: Fields) -> Fields:
    """Convert the state of a non-empty format 1 accumulator."""
    sample, is_multi_label = None, "multi-label" in state["summaries"]
    if state["sample"]:
        by_content, by_position = (state["sample"]["fields"][key]["fields"] for key in ("by_content", "by_position"))
        sample = {
            "capacity": by_content["capacity"],
            "at_random": _migrate_reservoir(by_position),
            "by_content": _migrate_reservoir(by_content),
        }
    return {
        "rows": state["n"],
        "weight": state["weight"],
        "classes": state["names"],
        "multi_label": is_multi_label,
        "clustered": False,
        "losses": _migrate_losses(state["losses"]) if state["k"] > 2 and not is_multi_label else {},
        "notions": {name: _migrate_notion(name, summary["fields"]) for name, summary in state["summaries"].items()},
        "sample": sample,
    }


def _migrate_to_format2(kind: str, content: Fields) -> tuple[str, Fields]:
    if kind == "Accumulator":
        summary = _migrate_summary(content["state"]) if content["state"]["n"] else None
        return "accumulator", {"options": content["options"], "summary": summary}
    # Format 1 saved a user-defined subclass under its class name, without recording its base class.
    method, subclass = (_FORMAT1_METHODS[kind], None) if kind in _FORMAT1_METHODS else (None, kind)
    return "calibrator", content | {"method": method, "subclass": subclass, "map": _migrate_map(content["map"])}


def _migrate_monitor_state(state: Fields) -> Fields:
    """Retain the hashes of complete days and batches, and derive the counted time range from the test's history."""
    hashes, test_state, schema = state["ledger"], state["watch"], state["feed"]
    entries = np.zeros((len(hashes["sizes"]), 5), np.uint64)
    entries[:, 0], entries[:, 1], entries[:, 2] = hashes["sizes"], hashes["totals"], hashes["outcomes"]
    entries[:, 4] = len(hashes["waiting"])
    # A restart clears the history, but the samples that were counted before it must not be counted again.
    start = min(window["start"] for window in test_state["history"]) if test_state else -np.inf
    end = max(window["end"] for window in test_state["history"]) if test_state else state["latest"]
    if not len(entries) or (schema and schema["clock"] == "batches"):
        end = None
    intervals = np.reshape([] if end is None else [start, end], (-1, 2))
    return {key: value for key, value in state.items() if key not in ("ledger", "recent")} | {
        "files": {"tag": "file-ledger", "entries": entries, "intervals": intervals},
        "last_time_without_id": end,
        "group_names": test_state["groups"] if test_state else [],
    }


def _migrate_to_format3(kind: str, content: Fields) -> tuple[str, Fields]:
    if kind == "accumulator":
        return kind, content
    migrated = {key: value for key, value in content.items() if key != "unit"}
    if kind == "monitor":
        migrated["state"] = _migrate_monitor_state(content["state"])
    return kind, migrated | {"input": {"tag": "input-spec", "unit": content["unit"]} if content.get("unit") else None}


# By source version. Each migration takes and returns the kind and the content of a document.
MIGRATIONS = {1: _migrate_to_format2, 2: _migrate_to_format3}
