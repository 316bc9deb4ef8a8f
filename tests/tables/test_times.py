"""Dates and clocks as exports write them."""

from datetime import time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from hybridml.errors import InputError
from hybridml.tables.dates import contains_dates
from hybridml.tables.reading import Source, read_table
from hybridml.tables.table import Table
from hybridml.tables.times import read_time_column, remove_clock_changes

MOMENTS = pd.Series(pd.date_range("2023-12-20", periods=90, freq="7h"))


@pytest.mark.parametrize(
    "form",
    [
        "%m/%d/%y %I:%M:%S %p",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%y %H:%M",
        "%d-%b-%y %H:%M:%S",
        "%d %b %Y %H:%M:%S.%f",
        "%b %d, %Y %I:%M%p",
        "%Y-%m-%d %I:%M:%S %p",
        "%Y.%m.%d %H:%M",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S",
        "%Y%m%dT%H%M%S",
        "%Y%m%d %H:%M:%S",
        "%d/%m/%Y %H:%M UTC",
    ],
)
def test_dates_are_read_to_the_second(form):
    cells = MOMENTS.dt.strftime(form).str.removesuffix(" 00:00")
    assert contains_dates(cells)
    seconds = read_time_column(Table(cells.to_frame("t")), "t").values
    np.testing.assert_array_equal(seconds, 1_703_030_400 + 7 * 3600 * np.arange(90))


def test_an_ambiguous_date_order_minimizes_the_largest_gap():
    cells = pd.DataFrame({"t": ["01/03/24", "02/03/24", "03/03/24"]})
    assert np.diff(read_time_column(Table(cells), "t").values).tolist() == [86_400] * 2


def test_a_two_digit_year_in_front_is_not_taken_for_the_day():
    with pytest.raises(InputError, match="start with the year"):
        read_time_column(Table(MOMENTS.dt.strftime("%y-%m-%d").to_frame("t")), "t")


def parse_cells(cells, **options):
    return read_time_column(Table(pd.DataFrame({"t": cells})), "t", **options)


def to_seconds(moments):
    return pd.DatetimeIndex(moments).as_unit("s").asi8.astype(float)


@pytest.mark.parametrize("suffix", ["{}. m.", "{}.m.", "{}.\u00a0m.", "{}.m"])
def test_dotted_am_and_pm(suffix):
    halves = MOMENTS.dt.strftime("%p").str[0].str.lower().map(suffix.format)
    column = parse_cells(MOMENTS.dt.strftime("%d/%m/%Y %I:%M:%S ") + halves)
    np.testing.assert_array_equal(column.values, to_seconds(MOMENTS))
    assert column[1:] == ("date", True, True)


@pytest.mark.parametrize(
    "zone", ["Europe/Berlin", "America/New_York", "America/Chicago", "Europe/London"]
)
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M %Z", "%m/%d/%Y %I:%M %p %Z", "%d.%m.%Y %H:%M%z"])
def test_time_zones_give_utc(zone, form):
    moments = pd.date_range("2025-10-20", periods=99, freq="5h", tz=zone)
    column = parse_cells(moments.strftime(form))
    np.testing.assert_array_equal(column.values, to_seconds(moments))
    assert not column.is_local


def test_an_ambiguous_zone_is_rejected_only_beside_another_zone():
    assert np.diff(parse_cells(["2025-01-01 10:00 CST", "2025-01-01 11:00 CST"]).values) == 3600
    with pytest.raises(InputError, match="CST is unknown or ambiguous"):
        parse_cells(["2025-01-01 10:00 CST", "2025-01-01 11:00 UTC"])


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%d%m%Y"])
@pytest.mark.parametrize("dtype", [str, int])
def test_compact_dates(form, dtype):
    moments = pd.date_range("2026-01-25", periods=12, freq="31h" if "%H" in form else "D")
    column = parse_cells(moments.strftime(form).astype(dtype))
    np.testing.assert_array_equal(column.values, to_seconds(moments))


@pytest.mark.parametrize("start", [0, 20_260_101, 1_767_225_600, 1_767_225_600_000])
def test_counters_and_unix_times_stay_numbers(start):
    assert parse_cells(start + 7 * np.arange(50)).kind == "number"


def test_day_first_decides_only_ambiguous_cells():
    cells = ["01/01/2026", "01/02/2026", "01/03/2026"]
    assert np.diff(parse_cells(cells, day_first=True).values).tolist() == [31 * 86400, 28 * 86400]
    assert np.diff(parse_cells(cells, day_first=False).values).tolist() == [86400, 86400]
    assert parse_cells(["01/13/2026"], day_first=True).day_first is False
    assert parse_cells(["2026-01-02"], day_first=True).day_first is True
    assert parse_cells(["01/01/2026"]).day_first is None


def test_monthly_dates_over_two_years_are_not_read_as_days_of_january():
    moments = pd.date_range("2024-01-01", periods=20, freq="MS")
    column = parse_cells(moments.strftime("%d/%m/%Y"))
    np.testing.assert_array_equal(column.values, to_seconds(moments))


@pytest.mark.parametrize("date", ["2026-01-31", "31.01.2026"])
def test_24_00_is_the_next_midnight(date):
    values = parse_cells([f"{date} 00:24:00", f"{date} 23:00:00", f"{date} 24:00:00"]).values
    assert (values - to_seconds(["2026-01-31"])).tolist() == [1440, 82800, 86400]


def test_durations_as_text():
    expected = {
        "26:45:06": 96306,
        "24:00": 86400,
        "-0:10:00": -600,
        "1.02:45:06.5": 96306.5,
        "1 days 02:45:06": 96306,
        "-1 days +23:00:00": -3600,
        "12:30.5": 750.5,
        "PT1H30M": 5400,
        "1h 30min": 5400,
        "": np.nan,
    }
    column = parse_cells(list(expected))
    np.testing.assert_array_equal(column.values, list(expected.values()))
    assert column.kind == "duration"


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "h:mm:ss", None])
def test_durations_in_excel_and_parquet(number_format):
    expected = [0, 3600, 86400, 96306, 200_000]
    path = Path("t.xlsx" if number_format else "t.parquet")
    if number_format:
        book = openpyxl.Workbook()
        book.active.append(["t", "y"])
        for row, seconds in enumerate(expected, 2):
            book.active.append([seconds / 86400, 1.5])
            book.active.cell(row, 1).number_format = number_format
        book.save(path)
    else:
        pd.DataFrame({"t": [timedelta(seconds=s) for s in expected]}).to_parquet(path)
    column = read_time_column(read_table(Source(path)), "t")
    assert (column.values.round().tolist(), column.kind) == (expected, "duration")


def test_times_of_day_that_pass_midnight_are_rejected():
    cells = [time(hour % 24) for hour in range(48)]
    with pytest.raises(InputError, match="pass midnight"):
        parse_cells(cells)
    assert parse_cells(cells, groups=np.arange(48) // 24).values[25] == 3600


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "America/New_York"])
@pytest.mark.parametrize("interval", ["10min", "30min", "1h", "2h", "4h"])
@pytest.mark.parametrize("start", ["2025-03-01 00:00", "2025-10-20 01:07"])
def test_clock_changes_are_removed(zone, interval, start):
    moments = pd.date_range(start, pd.Timestamp(start) + timedelta(35), freq=interval, tz=zone)
    local, expected = to_seconds(moments.tz_localize(None)), to_seconds(moments)
    expected += local[0] - expected[0]
    np.testing.assert_array_equal(remove_clock_changes(local), expected)
    np.testing.assert_array_equal(remove_clock_changes(local[::-1]), expected[::-1])
    np.testing.assert_array_equal(remove_clock_changes(local.repeat(2)), expected.repeat(2))
    np.testing.assert_array_equal(remove_clock_changes(expected), expected)


def test_a_gap_on_another_night_is_no_clock_change():
    moments = pd.date_range("2025-03-22", periods=300, freq="10min")
    local = to_seconds(moments[moments.hour != 2])
    np.testing.assert_array_equal(remove_clock_changes(local), local)


def test_a_sorted_repeated_hour_is_rejected():
    moments = pd.date_range("2025-10-26", periods=40, freq="10min", tz="Europe/Berlin")
    with pytest.raises(InputError, match="occurs twice"):
        remove_clock_changes(np.sort(to_seconds(moments.tz_localize(None))))
