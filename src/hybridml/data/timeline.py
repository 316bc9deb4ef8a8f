"""The time axis that a model was trained on, and the reading of other tables along it."""

from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pandas as pd

from hybridml.config.spans import format_duration, parse_duration
from hybridml.data.inputs import Inputs
from hybridml.data.messages import RowMessages
from hybridml.data.roles import infer_column_roles
from hybridml.data.timestamps import Timestamps, create_row_numbers
from hybridml.errors import InputError
from hybridml.parts import Part
from hybridml.tables.table import MissingValues, Table

MAX_STEP_RATIO = 10  # a step of more than this many median steps is always a gap
MIN_GAP_RATIO = 3  # and one of up to this many is interpolated across
MIN_JITTER, MAX_JITTER = 0.02, 0.125  # in median steps; calendar months differ by up to 0.1
MAX_DURATION_RATIO = 1.5  # a table that outlasts the longest group by more may hold several


class Timeline(Part, tag="timeline"):
    """Times are in the column's unit, or in seconds for dates and durations."""

    time: str | None  # None if the row number is the time
    group: str | None
    dated: bool
    step: float  # the median time between consecutive rows
    gap: float  # a longer step interrupts the history
    continuous: bool = False  # as in `Timestamps`
    unit: str | None = None  # of a numeric time column
    day_first: bool | None = None  # of the training dates
    has_durations: bool = False  # the column holds cells such as 26:45:06
    jitter: float = 0.1  # a step within this fraction of `step` counts as exactly one
    max_duration: float | None = None  # of a group, if the groups follow each other on one clock

    @classmethod
    def fit(
        cls,
        table: Table,
        time: str | None,
        group: str | None,
        stamps: Timestamps,
        steps: np.ndarray,
    ) -> Self:
        """`time` and `group` are headers. `steps` are the times between a group's training rows."""
        assert stamps.column is not None
        steps, kind = steps[steps > 0], stamps.column.kind
        step, long_step = np.quantile(steps, [0.5, 0.95]).tolist() if len(steps) else (1.0, 1.0)
        gap = min(1.5 * long_step, MAX_STEP_RATIO * step)
        deviations = np.abs(steps[steps <= gap] / step - 1)
        jitter = float(np.quantile(deviations, 0.95)) if len(deviations) else 0.0
        jitter = MIN_JITTER + jitter * (jitter <= MAX_JITTER)
        gap = max(gap, (MIN_GAP_RATIO + jitter) * step) if time else gap
        unit = table.get_unit(time) if time and kind == "number" else None
        options = (stamps.continuous, unit, stamps.column.day_first, kind == "duration", jitter)
        spans = [stamps.monotonic_times[rows[[0, -1]]] for rows in stamps.sequences]
        starts, ends = np.sort(np.reshape(spans, (-1, 2)), axis=0).T
        is_sequential = time and len(starts) > 1 and (ends[:-1] <= starts[1:]).all()
        max_duration = float((ends - starts).max()) if is_sequential else None
        return cls(time, group, stamps.dated, step, gap, *options, max_duration)

    def read_timestamps(
        self,
        table: Table,
        missing_values: MissingValues,
        errors: RowMessages,
        first_row: int,
        has_feedback: bool,
    ) -> Timestamps:
        """The times in the training unit. `first_row` counts the rows of earlier chunks."""
        group = self.group if self.group and table.has_column(self.group) else None
        time = self.time or ""
        reader = Inputs([time], [], {time: self.unit} if self.unit else {}, [])
        header = reader.find(time, table) if time else None
        stamps = Timestamps.from_table(
            table, header, group, missing_values, errors, self.continuous, self.day_first
        )
        if header is None or stamps.column is None:
            stamps = replace(stamps, column=create_row_numbers(first_row, len(table.cells)))
        elif stamps.sequences:
            values, kind, expected = stamps.column.values, stamps.column.kind, self.kind
            if (kind, expected) == ("date", "number") and table.is_numeric(header, missing_values):
                values = table.read_numbers(header, missing_values)  # 20260129 was no date then
            elif kind != expected:
                raise InputError(f"'{header}' holds {kind}s, but had {expected}s in training")
            scale, offset = reader.get_conversion(time, header, table)
            column = stamps.column._replace(values=values * scale + offset, kind=expected)
            if has_feedback:
                stamps = stamps.read_report_delays(table, missing_values, scale)
            stamps = replace(stamps, column=column)
        if self.group and group is None:
            self._check_single_group(table, stamps)
        return stamps

    def _check_single_group(self, table: Table, stamps: Timestamps) -> None:
        """A table without the group column is one group, unless its cells suggest several."""
        steps = np.diff(stamps.monotonic_times[np.isfinite(stamps.monotonic_times)])
        labelled = [
            f"'{header}' has several labels"
            for header, role in infer_column_roles(table).items()
            if role.kind == "group" and table.read_labels(header).nunique() > 1
        ]
        evidence = labelled[0] if labelled else None
        if not evidence and not ((steps > 0).all() or (steps < 0).all()):
            evidence = f"'{self.time}' repeats or runs backwards"
        elif self.max_duration and abs(steps.sum()) > MAX_DURATION_RATIO * self.max_duration:
            evidence = evidence or "it spans far more time than any group in training"
        if evidence:
            raise InputError(
                f"the table lacks the column '{self.group}' (data.group), and may hold several "
                f"groups, since {evidence}; add that column, or pass groups= in Python"
            )

    @property
    def kind(self) -> Literal["number", "duration", "date"]:
        return "date" if self.dated else "duration" if self.has_durations else "number"

    def format_times(self, times: np.ndarray) -> np.ndarray | pd.Index:
        """The cells of a table that has these times."""
        if self.kind == "number":
            return times
        return pd.to_datetime(times, unit="s") if self.dated else pd.to_timedelta(times, unit="s")

    def count_rows(self, span: int | str) -> int:
        """A number of rows or a duration from the settings, as a number of rows."""
        return span if isinstance(span, int) else max(round(parse_duration(span) / self.step), 1)

    def describe_rows(self, row_count: float) -> str:
        """A number of rows, with its duration if the times are dates."""
        text = f"{row_count:g} row{'s' * (row_count != 1)}"
        duration = format_duration(row_count * self.step)
        return f"{text} ({duration})" if self.dated and row_count else text

    def describe_step(self) -> str:
        if self.dated or self.has_durations:
            return format_duration(self.step)
        return f"{self.step:.4g} {self.unit or f'in {self.time!r}'}"

    def describe_steps(self, steps: np.ndarray) -> list[str]:
        """Notes on gaps, repeated times and irregular sampling."""
        notes = []
        if gap_count := int((steps > self.gap).sum()):
            notes.append(f"history restarts after {gap_count:,} gap{'s' * (gap_count > 1)} in time")
        if repeat_count := int((steps == 0).sum()):
            notes.append(
                f"a time stamp is repeated {repeat_count:,} time{'s' * (repeat_count > 1)}, as "
                f"when the clocks go back; such rows keep the order of the file"
            )
        regular = steps[(steps > 0) & (steps <= self.gap)]
        if (np.abs(regular / self.step - 1) > 0.25).sum() > 0.05 * len(steps) and self.time:
            notes.append(
                f"the time stamps are irregular, so a lag of one row means {self.describe_step()}"
            )
        return notes
