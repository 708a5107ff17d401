"""`InputSpec`, which describes how to read a table, and the conversion of score units to probabilities.

Command-line flags set some fields of a spec, and inference sets the others. A fitted calibrator or a monitor stores
its spec, so that later files and exports are read in the same way.
"""

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import Array

ScoreUnit = Literal["percent", "log-probs", "odds"]  # each is also a command-line flag
InputTask = Literal["binary", "models", "classes", "top-label", "multi-label"]
DateOrder = Literal["dmy", "mdy", "ymd"]
Epoch = Literal["spreadsheet", "unix", "unix-ms"]
DecimalMark = Literal[".", ","]

# The valid scores in each unit, with a tolerance for rounding errors.
UNIT_RANGES: dict[ScoreUnit, tuple[float, float]] = {
    "percent": (-0.01, 100.01),
    "log-probs": (-np.inf, 1e-4),
    "odds": (1, np.inf),
}


def as_probabilities(columns: list[Array], unit: ScoreUnit | None, exclusive: bool) -> list[Array]:
    """Convert score `columns` from `unit` to probabilities, with operations that can be traced for export.

    Args:
        exclusive: Whether the columns are mutually exclusive classes. If so, probabilities from decimal odds or
            log-probabilities are normalized to sum to 1, which removes a bookmaker's margin.
    """
    if unit is None:
        return columns
    if unit == "percent":
        return [column / 100 for column in columns]
    probs = [1 / column if unit == "odds" else np.exp(column) for column in columns]
    total = sum(probs[1:], probs[0]) if exclusive and len(probs) > 1 else 1
    return [column / total for column in probs]


@saved_as(
    "input-spec",
    *("prob", "label", "pred", "by", "time", "weight", "cluster", "trials", "duration", "features", "on", "id"),
    *("task", "classes", "unit", "logits", "survival", "outcome", "positive", "event_if"),
    *("cause", "censored", "has_competing_events", "horizon", "no_censoring", "independent", "drop_missing"),
    *("missing", "decimal", "score_decimal", "date_order", "epoch", "time_zone", "encoding"),
    *("date_columns", "timestamp_columns"),
)
@dataclass(frozen=True)
class InputSpec:
    """The roles of a table's columns and the formats of their values.

    A field that is None or empty is unspecified. Fields that are not listed here have the meaning of the
    command-line flag with the same name.

    Attributes:
        task: How the `prob` columns relate: one binary score, several models, classes, and so on.
        unit: The unit of scores that are neither probabilities nor logits.
        outcome: Whether the `label` columns contain hard labels, soft labels ("shares") or counts.
        has_competing_events: Whether a status that is neither `cause` nor `censored` is a competing event. If not,
            it is an error.
        score_decimal: The decimal mark that was detected in the scores. Scores are parsed with either mark.
        date_columns: The columns whose first values had no time of day. They are read in local time.
        timestamp_columns: The columns whose first values had a time of day. A date in them means local midnight.
    """

    # Columns
    prob: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    pred: str | None = None
    by: tuple[str, ...] = ()
    time: str | None = None
    weight: str | None = None
    cluster: tuple[str, ...] = ()
    trials: str | None = None
    duration: str | None = None
    features: tuple[str, ...] = ()
    on: str | None = None
    id: str | None = None
    # Predictions
    task: InputTask | None = None
    classes: tuple[str, ...] = ()
    unit: ScoreUnit | None = None
    logits: bool = False
    survival: bool | None = None
    # Outcomes
    outcome: Literal["labels", "shares", "counts"] = "labels"
    positive: str | None = None
    event_if: str | None = None
    cause: str | None = None
    censored: tuple[str, ...] = ()
    has_competing_events: bool = False
    horizon: float | None = None
    no_censoring: bool = False
    independent: bool = False
    drop_missing: bool = False
    # Values
    missing: tuple[str, ...] = ()
    decimal: DecimalMark | None = None
    score_decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    epoch: Epoch | None = None
    time_zone: str | None = None
    encoding: str | None = None
    date_columns: tuple[str, ...] = ()
    timestamp_columns: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The distinct names of the columns that have a role."""
        optional_names = self.pred, self.time, self.weight, self.trials, self.duration, self.id
        names = *self.prob, *self.label, *self.by, *self.cluster, *self.features, *optional_names
        return list(dict.fromkeys(name for name in names if name is not None))

    @property
    def missing_numbers(self) -> tuple[float, ...]:
        """The entries of `missing` that are finite numbers."""
        numbers = []
        for marker in self.missing:
            with suppress(ValueError):
                numbers.append(float(marker.replace(",", ".")))
        return tuple(number for number in numbers if np.isfinite(number))

    def get_specified_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
