"""Reads a time column as numbers that sort in time order: numbers, durations or dates."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.tables.clock_changes import DAY, remove_clock_changes
from hybridml.tables.dates import format_compact_dates, parse_dates, parse_uniform_dates
from hybridml.tables.table import MissingValues, Table

__all__ = ["TimeColumn", "format_times", "read_time_column", "remove_clock_changes"]

# [-][days ]h:mm[:ss[.f]], with days as pandas ("1 days "), Python ("1 day, ") or .NET ("1.") has it
CLOCK_DURATION = (
    r"^(?P<sign>[-+]?)(?:(?P<days>\d{1,4})(?:\s*d(?:ays?)?,?\s*|[.:]|\s+)(?=\+?\d+:\d\d:\d\d))?"
    r"(?P<plus>\+?)(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d))?"
    r"(?:[.,](?P<fraction>\d+))?$"
)
UNIT_DURATION = r"(?i)P[\dT][\dTDHMS.]+|(?:[\d.]+\s*(?:d|days?|h|hours?|min|s|sec|ms)\s*)+"
# A spreadsheet stores 26:45 in a cell that is formatted as a time of day as 1900-01-01 02:45.
SPREADSHEET_DURATION = r"(?:1899-12-31|1900-0[12]-\d\d)(?: .*)?"
SAMPLE_SIZE = 200


class TimeColumn(NamedTuple):
    """A parsed time column."""

    values: np.ndarray  # seconds for dates (since 1970) and durations; NaN for a cell with no time
    kind: Literal["number", "duration", "date"]
    day_first: bool | None  # the order of day and month in the cells, else the caller's argument
    is_local: bool  # dates without a UTC offset or a time zone


def read_time_column(
    table: Table,
    header: str,
    missing: MissingValues = (),
    day_first: bool | None = None,
    groups: np.ndarray | None = None,
) -> TimeColumn:
    """Parse the column `header`.

    Parameters
    ----------
    day_first : bool, optional
        The order of day and month, used only if the cells fit both orders.
    groups : ndarray, optional
        Each row's group, so that a new run's 00:00 is not taken for a time of day after midnight.
    """
    column = table.cells[header]
    if isinstance(column.dtype, pd.DatetimeTZDtype) or _is_numpy_datetime(column):
        elapsed = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")
        seconds = elapsed.dt.total_seconds().to_numpy(float)
        return TimeColumn(seconds, "date", day_first, column.dt.tz is None)
    if column.dtype.kind == "m":
        seconds = column.dt.total_seconds().to_numpy(float, na_value=np.nan)
        return TimeColumn(seconds, "duration", day_first, False)
    if table.is_numeric(header, missing):
        values = table.read_numbers(header, missing)
        text = format_compact_dates(values)
        if text is None:
            return TimeColumn(values, "number", day_first, False)
    elif parsed := parse_uniform_dates(column, day_first):
        return TimeColumn(parsed[0], "date", parsed[1], True)
    else:
        text = table.read_labels(header, missing)
        sample = _sample_cells(text)
        if np.isfinite(_parse_durations(sample)).mean() > 0.5:
            seconds = _parse_durations(text)
            _reject_times_of_day(seconds, groups, header)
            return TimeColumn(seconds, "duration", day_first, False)
    seconds, day_first, is_local = parse_dates(text, header, day_first)
    return TimeColumn(seconds, "date", day_first, is_local)


def format_times(values: np.ndarray, like: TimeColumn) -> pd.Series:
    """Cells that `read_time_column` parses back to `values`, of the same kind as `like`."""
    if like.kind == "number":
        return pd.Series(values)
    durations = pd.Series(pd.to_timedelta(values, unit="s")).dt.round("us")
    if like.kind == "duration":
        return durations.astype("str")
    return (durations + pd.Timestamp(0, tz=None if like.is_local else "UTC")).astype("str")


def _is_numpy_datetime(column: pd.Series) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind == "M"


def _sample_cells(text: pd.Series) -> pd.Series:
    filled = text[text != ""]
    return filled.iloc[:: len(filled) // SAMPLE_SIZE + 1]


def _parse_durations(text: pd.Series) -> np.ndarray:
    """Seconds, or NaN for a cell that is no duration. 12:30 is h:mm, and 12:30.5 is m:ss.f."""
    parts = text.str.extract(re.compile(CLOCK_DURATION))
    days, hours, minutes, seconds = (
        pd.to_numeric(parts[name]).to_numpy(float)
        for name in ("days", "hours", "minutes", "seconds")
    )
    fraction = pd.to_numeric("0." + parts["fraction"]).to_numpy(float)
    clock = np.where(np.isnan(seconds) & np.isfinite(fraction), 1, 60) * (60 * hours + minutes)
    clock += np.nan_to_num(seconds) + np.nan_to_num(fraction)
    sign = np.where(parts["sign"] == "-", -1, 1)
    # In "-1 days +23:00:00" and "-1 day, 23:00:00" the sign belongs to the days alone.
    clock_sign = np.where(text.str.contains("day"), 1, sign)
    result = sign * np.nan_to_num(days) * DAY + clock_sign * clock
    if (with_units := text.str.fullmatch(UNIT_DURATION).to_numpy(bool)).any():
        result[with_units] = pd.to_timedelta(text[with_units], errors="coerce").dt.total_seconds()
    if (serial := text.str.fullmatch(SPREADSHEET_DURATION).to_numpy(bool)).any():
        moments = pd.to_datetime(text[serial], format="ISO8601", errors="coerce")
        result[serial] = (moments - pd.Timestamp("1899-12-31")).dt.total_seconds()
    return result


def _reject_times_of_day(seconds: np.ndarray, groups: np.ndarray | None, header: str) -> None:
    """Raise if the values wrap around at 24:00, since sorting them would interleave the days."""
    steps = pd.Series(seconds).groupby(np.zeros(len(seconds)) if groups is None else groups).diff()
    backward_steps, forward_steps = steps[steps < 0], steps[steps > 0]
    if np.nanmax(seconds) > DAY or not 0 < len(backward_steps) <= len(forward_steps):
        return
    if (backward_steps + DAY <= 1.5 * forward_steps.quantile(0.9)).mean() > 0.5:
        raise InputError(
            f"data.time: '{header}' holds times of day that pass midnight; "
            f"put the date and the time in one column"
        )
