"""Validation and conversion of prediction times. Internally a time is a float; a date is days since 1970 in UTC."""

import datetime
import math
from typing import Literal, cast

import numpy as np

from calibrant._data.columns import RowError, raise_if_any, validate_column
from calibrant._data.features import DAY, EPOCH
from calibrant._utils.arrays import Array, ArrayLike

type Time = float | datetime.date
type TimesLike = ArrayLike | Time | str | np.datetime64
type TimeType = Literal["batches", "numbers", "dates"]  # With "batches" there are no times, and each call is one step.

NO_TIMES: tuple[None, TimeType] = None, "batches"


def _parse_object_times(values: Array) -> Array:
    """Convert Python objects or text to a native dtype. Text must be ISO 8601, since other formats are ambiguous."""
    import polars as pl

    series = pl.Series(values.tolist(), strict=False)
    if series.dtype == pl.String:
        is_iso = series.str.contains(r"^\d{4}-\d\d-\d\d").fill_null(True)
        if not is_iso.all():
            row = int(is_iso.arg_min() or 0)
            hint = "Pass dates, numbers, or text such as 2026-04-03."
            raise RowError(f"time holds the text {series[row]!r}", row, hint)
        series = series.str.to_datetime(strict=False)
    return series.to_numpy()


def validate_times(values: Array) -> Array:
    """Return `values` as numbers or datetime64, using int64 or day resolution if that is lossless."""
    if values.dtype.kind in "OUST":
        values = _parse_object_times(values)
    if values.dtype.kind not in "iufM":
        raise ValueError(f"time must hold dates or numbers, not {values.dtype}.")
    raise_if_any(np.isnan(values), "Missing time", "Drop or fill those rows.")
    if values.dtype.kind == "M":
        days = values.astype("datetime64[D]")
        return days if np.array_equal(days, values) else values.astype("datetime64[us]")
    return values.astype(np.int64) if np.all(values == np.floor(values)) and np.abs(values).max() < 2**62 else values


def convert_times(times: Array) -> tuple[Array, TimeType]:
    """Convert the result of `validate_times` to floats, and return them with the time type."""
    if times.dtype.kind == "M":
        return (times - EPOCH) / DAY, "dates"
    raise_if_any(np.isinf(times), "Infinite time", "Correct that row.")
    return times.astype(float), "numbers"


def validate_sample_times(time: TimesLike, sample_shape: tuple[int, ...]) -> tuple[Array, TimeType]:
    """Return one float per prediction and the time type. A scalar `time` applies to all predictions."""
    if type(time) in (int, float) and math.isfinite(number := cast(float, time)):  # Fast path for frequent updates.
        return np.full(math.prod(sample_shape), float(number)), "numbers"
    if np.ndim(time) == 0:  # type: ignore[arg-type]
        times, time_type = convert_times(validate_times(np.array([time])))
        return times.repeat(math.prod(sample_shape)), time_type
    return convert_times(validate_times(validate_column(time, "time", sample_shape)))  # type: ignore[arg-type]


def validate_scalar_time(value: TimesLike, name: str, time_type: TimeType | None) -> float:
    """Return the parameter `name` as a float. Its type must match `time_type`, unless that is None."""
    if np.ndim(value):  # type: ignore[arg-type]
        raise ValueError(f"{name} must be one date or number; got shape {np.shape(value)}.")  # type: ignore[arg-type]
    if time_type == "batches":
        raise ValueError(f"{name} needs the time of each row, but the rows were passed without time; got {value!r}.")
    times, actual_type = validate_sample_times(value, (1,))
    if time_type not in (None, actual_type):
        raise ValueError(f"{name} must be a date if time holds dates, and a number otherwise; got {value!r}.")
    return float(times[0])


def restore_time(time: float, time_type: TimeType) -> Time:
    """Convert an internal time to a date, an int or a float for display."""
    if time_type == "dates":
        return datetime.date(1970, 1, 1) + datetime.timedelta(math.floor(time))
    return int(time) if time.is_integer() else time


def check_no_outlying_times(times: Array, min_gap: float, time_type: TimeType) -> None:
    """Raise ValueError if a gap in the last 1% of `times` exceeds both `min_gap` and the range of the earlier times."""
    if (n_tail := len(times) // 100) and np.ptp(times) > min_gap:
        tail = np.sort(np.partition(times, -n_tail - 1)[-n_tail - 1 :])
        if (is_outlying := np.diff(tail) > np.maximum(tail[:-1] - times.min(), min_gap)).any():
            previous, outlier = (restore_time(float(time), time_type) for time in tail[is_outlying.argmax() :][:2])
            raise ValueError(
                f"time={outlier} is far after the other times, which end at {previous}, and would be taken as the "
                "present. Correct it or, if it is right, pass those rows in a separate batch."
            )


def assign_time_steps(times: Array, max_steps: int) -> Array:
    """Return the rank of each time's day or integer part, merging adjacent ranks evenly into at most `max_steps`."""
    if np.floor(times.min()) == np.floor(times.max()):
        return np.zeros(len(times), np.intp)
    distinct, ranks = np.unique(np.floor(times), return_inverse=True)
    return ranks if len(distinct) <= max_steps else ranks * max_steps // len(distinct)
