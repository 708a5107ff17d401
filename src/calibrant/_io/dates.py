"""Parsing of dates and timestamps.

Each parser returns the parsed column together with an updated `InputSpec`, which records the date order and whether
the column has times of day. Given that spec, the value of a cell does not depend on the other rows.
"""

import datetime
import re
import warnings
from contextlib import suppress
from dataclasses import replace

import polars as pl

from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.table import to_column_key
from calibrant._io.values import infer_decimal, parse_numbers, raise_if_any, strip_text
from calibrant._maps.input_spec import DateOrder, Epoch, InputSpec

_MIN_ROWS_PER_VALUE = 4  # Above this ratio of rows to distinct values, only the distinct values are parsed.
_SENTINEL_DATE = datetime.datetime(1000, 1, 1)  # Supplies omitted fields. Its year reveals a date without one.
_TIME_OF_DAY_PATTERN = (
    r"(?:^|[ ,T_]+)(?<hour>[01]?\d|2[0-4]):(?<minute>[0-5]\d)(?::(?<second>[0-6]\d(?:[.,]\d+)?))? ?(?<am_pm>[AP]M)?"
    r" ?(?<utc>Z|UTC|GMT)? ?(?:(?<sign>[+-])(?<offset_hour>\d\d?):?(?<offset_minute>\d\d)?\b(?: \(.*\))?)?"
)
# The origin of each epoch in microseconds since 1970, and its unit in microseconds.
_EPOCHS: dict[Epoch, tuple[float, float]] = {
    "spreadsheet": (-25_569 * 86_400e6, 86_400e6),
    "unix": (0, 1e6),
    "unix-ms": (0, 1e3),
}


def _parse_date_string(text: str, order: str) -> datetime.datetime | None:
    """Parse a date or a quarter without a time of day. Return None if it is invalid in the date order `order`."""
    from dateutil.parser import parse

    if quarter := re.search(r"Q([1-4])", text):
        first_month = 3 * int(quarter[1]) - 2
        text = f"{text.replace(quarter[0], '').strip(' -')}-{first_month}"
    numbers = re.findall(r"\d+", text)
    if numbers and len(numbers[0]) >= 4:
        order = "ymd"
    elif len(numbers) != 3:
        order = "dmy"
    try:
        with warnings.catch_warnings(action="error"):  # dateutil only warns about an unknown time zone.
            date = parse(text, default=_SENTINEL_DATE, dayfirst=order == "dmy", yearfirst=order == "ymd")
    except ValueError, OverflowError, RuntimeWarning:
        return None
    # dateutil silently swaps the day and the month of a date that is invalid in the requested order.
    fields = {"d": date.day, "m": date.month, "y": date.year % 100}
    fits_order = len(numbers) != 3 or [int(number) % 100 for number in numbers] == [fields[key] for key in order]
    return date if fits_order and date.year != _SENTINEL_DATE.year and not date.tzinfo else None


def _parse_date_strings(dates: pl.Series, column: pl.Series, spec: InputSpec) -> tuple[pl.Series, DateOrder | None]:
    """Parse strings without a time of day.

    Args:
        dates: The date part of each value of `column`.
        column: The original values, for error messages.

    Returns:
        The dates as datetimes at midnight, and the date order if only one fits all of them.

    Raises:
        AmbiguousInputError: Several orders fit, and they give different dates.
    """
    distinct = dates.drop_nulls().unique()
    orders: list[DateOrder] = [spec.date_order] if spec.date_order else ["dmy", "mdy"]
    if not spec.date_order and distinct.str.contains(r"^\d\d-\d\d-\d\d$").any():  # ISO 8601 with a two-digit year
        orders.append("ymd")
    dtype = pl.Datetime("us")
    parsed = {order: pl.Series([_parse_date_string(text, order) for text in distinct], dtype=dtype) for order in orders}
    best = min(parsed.values(), key=pl.Series.null_count)
    is_invalid = dates.is_in(distinct.filter(best.is_null()).implode())
    expected = f"in the order {spec.date_order}" if spec.date_order else "spelled like the others"
    hint = "Write dates as 2026-04-03, or pass --date-order."
    raise_if_any(is_invalid, column, f"which is not a date {expected}", hint)
    valid_orders = [order for order in orders if not parsed[order].has_nulls()]
    conflicts = (text for order in valid_orders for text in distinct.filter(parsed[order] != best))
    if (text := next(conflicts, None)) is not None:
        interpretations = [
            Interpretation(f"it is {_parse_date_string(text, order):%Y-%m-%d}", {"date_order": order})
            for order in valid_orders
        ]
        message = f"{column.name!r} holds {text!r}, which can be different dates."
        raise AmbiguousInputError(message, interpretations, row=dates.index_of(text))
    midnights = dates.replace_strict(distinct, best, default=None, return_dtype=dtype)
    return midnights, valid_orders[0] if len(valid_orders) == 1 else None


def _normalize_time_zone(times: pl.Series, spec: InputSpec, *, has_time_of_day: bool) -> tuple[pl.Series, InputSpec]:
    """Convert a timestamp column to naive UTC, or a date column to naive local time.

    Workbooks and pandas omit the time of day at midnight, so one file may not reveal the column's type. The type is
    therefore recorded in the spec when the column is first parsed. An ambiguous local time, in the hour that repeats
    at the end of daylight saving time, is taken as the earlier instant.

    Args:
        times: Dates or datetimes. Naive values are in `spec.time_zone`, or in UTC if that is None.
        has_time_of_day: Whether any value of the column was written with a time of day.
    """
    key = to_column_key(times.name)
    if key not in spec.date_columns + spec.timestamp_columns:
        if has_time_of_day:
            spec = replace(spec, timestamp_columns=(*spec.timestamp_columns, key))
        else:
            spec = replace(spec, date_columns=(*spec.date_columns, key))
    if not getattr(times.dtype, "time_zone", None):
        if not spec.time_zone or key in spec.date_columns:
            return times, spec
        naive = times if times.dtype == pl.Datetime else times.cast(pl.Datetime("us"))
        times = naive.dt.replace_time_zone(spec.time_zone, ambiguous="earliest", non_existent="null")
        raise_if_any(times.is_null() & naive.is_not_null(), naive, f"which {spec.time_zone} skips", "Correct it.")
    target_zone = spec.time_zone if spec.time_zone and key in spec.date_columns else "UTC"
    return times.dt.convert_time_zone(target_zone).dt.replace_time_zone(None), spec


def _compute_time_of_day(fields: pl.DataFrame) -> pl.Series:
    """Return the duration since midnight minus the UTC offset, given the groups of `_TIME_OF_DAY_PATTERN`."""
    hour, minute, second, offset_hour, offset_minute = (
        fields[name].str.replace(",", ".").cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "offset_hour", "offset_minute")
    )
    hour = (hour % 12 + 12 * (fields["am_pm"] == "PM").cast(pl.Int8)).fill_null(hour)  # Null without AM or PM.
    offset_sign = 1 - 2 * (fields["sign"] == "-").fill_null(False).cast(pl.Int8)
    minutes = 60 * hour + minute - (60 * offset_hour + offset_minute) * offset_sign
    return ((60 * minutes + second) * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))


def _parse_datetime_strings(column: pl.Series, spec: InputSpec) -> tuple[pl.Series, InputSpec]:
    """Parse the times of day with a vectorized regular expression, and only the distinct dates with dateutil."""
    text = column.str.to_uppercase()
    # Convert the basic format of ISO 8601 (T103000) to the extended format (T10:30:00).
    text = text.str.replace(r"(\dT\d\d)(\d\d)", "$1:$2").str.replace(r"(T\d\d:\d\d)(\d\d)", "$1:$2")
    dates, date_order = _parse_date_strings(text.str.replace(_TIME_OF_DAY_PATTERN, " ").str.strip_chars(), column, spec)
    fields = text.str.extract_groups(_TIME_OF_DAY_PATTERN).struct.unnest()
    times = (dates + _compute_time_of_day(fields)).alias(column.name)
    has_time = fields["hour"].is_not_null()
    has_zone = fields["utc"].is_not_null() | fields["sign"].is_not_null()
    if not spec.time_zone and has_zone.any():
        reason = "without the time zone that other rows have"
        raise_if_any(has_time & ~has_zone, column, reason, "Name it with --time-zone.")
    local_times, spec = _normalize_time_zone(times.set(has_zone, None), spec, has_time_of_day=has_time.any())
    zoned_times, _ = _normalize_time_zone(times.dt.replace_time_zone("UTC"), spec, has_time_of_day=True)
    return local_times.fill_null(zoned_times), replace(spec, date_order=date_order)


def _convert_numbers_to_times(numbers: pl.Series, column: pl.Series, spec: InputSpec) -> tuple[pl.Series, InputSpec]:
    """Convert the `numbers` in `column` from YYYYMMDD or from `spec.epoch`. Otherwise, return them unchanged."""
    if numbers.is_between(1900_01_01, 2100_12_31).all():
        dates = numbers.cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False)
        if dates.null_count() == numbers.null_count():
            return _normalize_time_zone(dates, spec, has_time_of_day=False)
    if not spec.epoch:
        return numbers, spec
    origin, unit = _EPOCHS[spec.epoch]
    times = ((numbers * unit + origin) / 1e3).round().cast(pl.Int64, strict=False).cast(pl.Datetime("ms"))
    is_valid = times.is_between(datetime.datetime(1900, 3, 1), datetime.datetime(2200, 1, 1)).fill_null(False)
    raise_if_any(~is_valid & numbers.is_not_null(), column, f"which is no date with --epoch {spec.epoch}", "Change it.")
    if spec.epoch == "spreadsheet":  # Serial dates are in local time, whereas Unix times are in UTC.
        return _normalize_time_zone(times, spec, has_time_of_day=(numbers % 1 != 0).any())
    return times, spec


def parse_times(column: pl.Series, spec: InputSpec) -> tuple[pl.Series, InputSpec]:
    """Parse a time column to naive dates or datetimes, or to floats if it holds numbers such as years or steps.

    Returns:
        The parsed column, and `spec` with the formats that were inferred from it.
    """
    if column.dtype in (pl.Date, pl.Datetime):
        return _normalize_time_zone(column, spec, has_time_of_day=column.dtype != pl.Date)
    if column.dtype.is_temporal():
        return column, spec
    is_complete_text = column.dtype == pl.String and not column.has_nulls()
    if is_complete_text and 0 < column.n_unique() * _MIN_ROWS_PER_VALUE < len(column):
        distinct = column.unique()
        with suppress(ValueError):  # The code below raises the error again, with the correct row index.
            times, updated_spec = parse_times(distinct, spec)
            return times.gather(column.cast(pl.Enum(distinct)).to_physical()), updated_spec
    text = strip_text(column, spec)
    numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        return _parse_datetime_strings(text, spec)
    if text.str.contains(",", literal=True).any():
        spec = infer_decimal(spec, [text])
        numbers, _ = parse_numbers(text, spec)
    return _convert_numbers_to_times(numbers, column, spec)


def parse_dates(column: pl.Series, spec: InputSpec) -> tuple[pl.Series, InputSpec]:
    """Like `parse_times`, but raise `AmbiguousInputError` with a plausible epoch if the result is numeric."""
    times, spec = parse_times(column, spec)
    if times.dtype.is_temporal():
        return times, spec
    numbers = times.drop_nulls().to_numpy()
    magnitude = abs(numbers).max()
    epoch = "spreadsheet" if magnitude < 1e6 else "unix" if magnitude < 1e10 else "unix-ms"
    message = f"{column.name!r} must hold dates, and holds numbers such as {numbers[0]:.15g}."
    raise AmbiguousInputError(message, [Interpretation(f"they count from the {epoch} epoch", {"epoch": epoch})])
