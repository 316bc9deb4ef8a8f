"""Reads each row's time and group, and sorts the rows by them, in training and prediction alike."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from hybridml.config.spans import ROW_ORDER
from hybridml.data.messages import RowMessages
from hybridml.errors import InputError
from hybridml.tables.clock_changes import DAY, HOUR, remove_clock_changes
from hybridml.tables.labels import canonicalize_labels
from hybridml.tables.measurements import KNOWN_AT_COLUMN, check_comparable
from hybridml.tables.table import MissingValues, Table
from hybridml.tables.times import TimeColumn, read_time_column

# Rows are taken to be shuffled if the fraction of backward steps lies strictly between these.
SHUFFLED_FRACTIONS = 0.3, 0.7


@dataclass(frozen=True)
class Timestamps:
    """The time and the group of every row of a table."""

    column: TimeColumn | None  # None without `data.time`
    groups: np.ndarray | None  # (rows,): indices into `labels`, or −1 where the cell is blank
    labels: list[str]
    continuous: bool = False  # a solver integrates over the times, so differences must be exact
    report_delays: np.ndarray | None = None  # (rows,): until the measurement is known; NaN if blank
    group_column: str | None = None

    @classmethod
    def from_table(
        cls,
        table: Table,
        time: str | None,
        group: str | None,
        missing_values: MissingValues,
        errors: RowMessages,
        continuous: bool = False,
        day_first: bool | None = None,
    ) -> Self:
        """`time` and `group` are as in the settings. `errors` receives the rows that lack one."""
        column, groups, labels, group_column = None, None, [], None
        if group is not None:
            header = group_column = table.find_header(group, "data.group")
            cells = table.read_labels(header, missing_values)
            errors.add((cells == "").to_numpy(), f"'{header}' is empty")
            groups, names = pd.factorize(canonicalize_labels(cells).mask(cells == ""), sort=True)
            labels = names.tolist()
        if is_row_order(table, time):
            column = create_row_numbers(0, len(table.cells))
        elif time is not None:
            header = table.find_header(time, "data.time")
            column = read_time_column(table, header, missing_values, day_first, groups)
            errors.add(np.isnan(column.values), f"'{header}' holds no time")
        return cls(column, groups, labels, continuous, group_column=group_column)

    def read_report_delays(
        self, table: Table, missing_values: MissingValues, scale: float = 1
    ) -> Self:
        """Add the column `known_at`, if the table has it. `scale` converts to the training unit."""
        column, header = self.column, KNOWN_AT_COLUMN
        if column is None or header not in table.cells or not table.is_filled(header).any():
            return self
        reported = read_time_column(table, header, missing_values, column.day_first)
        check_comparable(column, reported, f"the column '{header}'")
        return replace(self, report_delays=(reported.values - column.values) * scale)

    @cached_property
    def known_at(self) -> np.ndarray:
        """(rows,): when each measurement was reported, as in `monotonic_times`; NaN if unknown."""
        delays = np.nan if self.report_delays is None else self.report_delays
        return self.monotonic_times + delays

    @property
    def times(self) -> np.ndarray | None:
        """(rows,), NaN where blank. Dates and durations are in seconds."""
        return None if self.column is None else self.column.values

    @property
    def dated(self) -> bool:
        return self.column is not None and self.column.kind == "date"

    @property
    def in_seconds(self) -> bool:
        return self.column is not None and self.column.kind != "number"

    @cached_property
    def _group_rows(self) -> list[np.ndarray]:
        """The rows of each group that have a time, in file order."""
        assert self.times is not None
        groups = np.zeros(len(self.times), int) if self.groups is None else self.groups
        rows = np.flatnonzero(np.isfinite(self.times) & (groups >= 0))
        rows = rows[groups[rows].argsort(kind="stable")]
        return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []

    @cached_property
    def monotonic_times(self) -> np.ndarray:
        """`times`, adjusted so that an hour that the clocks repeat does not run backwards."""
        assert self.column is not None
        times = self.column.values.copy()
        for rows in self._group_rows if self.dated else []:
            if not self.continuous:
                times[rows] = _pause_during_repeated_hour(times[rows])
            elif self.column.is_local:
                times[rows] = remove_clock_changes(times[rows])
        return times

    @cached_property
    def sequences(self) -> list[np.ndarray]:
        """The rows of each group in time order. Ties keep the file order."""
        times = self.monotonic_times
        return [rows[times[rows].argsort(kind="stable")] for rows in self._group_rows]

    def get_label(self, row: int) -> str:
        return "" if self.groups is None else self.labels[self.groups[row]]

    def check_no_time_reset(self, table: Table, measured: np.ndarray) -> None:
        """Refuse a group whose time restarts, since sorting would merge two runs into one.

        Groups may be ascending, descending or shuffled, or consist of blocks that each measure
        other targets. `measured` is (rows, targets), NaN where blank.
        """
        if not self.continuous:  # only a solver would integrate across the merged rows
            return
        steps = [np.diff(self.monotonic_times[rows]) for rows in self._group_rows]
        signs = np.sign(np.concatenate([np.empty(0), *steps]))
        backward_fraction = (signs < 0).sum() / max(np.count_nonzero(signs), 1)
        is_mixed = SHUFFLED_FRACTIONS[0] < backward_fraction < SHUFFLED_FRACTIONS[1]
        if is_mixed and not all(map(_is_periodic, steps)):
            return
        for rows, step in zip(self._group_rows, steps, strict=True):
            resets = np.flatnonzero(step > 0 if backward_fraction > 0.5 else step < 0) + 1
            if not len(resets) or (step <= 0).all() or (step >= 0).all():
                continue
            blocks = np.array([np.isfinite(x).any(0) for x in np.split(measured[rows], resets)])
            if not blocks.any(1).all() or blocks.sum(0).max() > 1:
                run = f" of the run '{label}'" if (label := self.get_label(rows[0])) else ""
                raise InputError(
                    f"time runs backwards in row {table.cells.index[rows[resets[0]]]}{run}; sort "
                    f"the rows by time, or tell the runs apart with data.group"
                )


def is_row_order(table: Table, time: str | None) -> bool:
    return time == ROW_ORDER and not table.has_column(ROW_ORDER)


def create_row_numbers(start: int, count: int) -> TimeColumn:
    return TimeColumn(np.arange(start, start + count, dtype=float), "number", None, False)


def is_in_repeated_hour(time: np.ndarray | float, latest: np.ndarray | float) -> np.ndarray:
    """Whether `time` precedes `latest` because the clocks went back, between 1:00 and 4:00 on a
    Sunday. Both are seconds since 1970-01-01, which was a Thursday.
    """
    into_sunday = (np.asarray(time) - 3 * DAY) % (7 * DAY)
    return np.asarray((latest - time < HOUR) & (into_sunday >= HOUR) & (into_sunday < 4 * HOUR))


def _is_periodic(steps: np.ndarray) -> bool:
    """Whether the steps repeat, as those of several short runs do and those of a shuffle do not."""
    return any(np.array_equal(steps[k:], steps[:-k]) for k in (2, 3) if len(steps) > k)


def _pause_during_repeated_hour(times: np.ndarray) -> np.ndarray:
    """Sorting would interleave the two passes through that hour."""
    latest = np.maximum.accumulate(times)
    behind = times < latest
    return latest if is_in_repeated_hour(times[behind], latest[behind]).all() else times
