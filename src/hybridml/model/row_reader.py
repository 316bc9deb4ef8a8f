"""Reads the single rows of a stream, without the cost of a table where the cells are numbers."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.data.condition import compare_labels
from hybridml.data.messages import RowMessages
from hybridml.errors import InputError
from hybridml.model.chunks import ROW_BLOCK
from hybridml.model.pipeline import Pipeline
from hybridml.model.session import read_measurements
from hybridml.model.stages.batch import RowContext
from hybridml.model.stages.groups import GROUP_INDEX
from hybridml.model.traced_rows import list_row_columns
from hybridml.tables.labels import canonicalize_labels
from hybridml.tables.measurements import KNOWN_AT_COLUMN
from hybridml.tables.table import Table
from hybridml.tables.times import read_time_column

NUMBER_TYPES = (float, int, np.floating, np.integer)


class RowReader:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._inputs, self._timeline = pipeline, pipeline.inputs, pipeline.timeline
        self.targets = [head.target for head in pipeline.heads]
        self._codes: dict[tuple[str, Any], int] = {}  # by column and label
        # Plain attributes, since a module's look-ups are slow for a single row.
        self._condition = pipeline.row_filter.condition if pipeline.row_filter else None
        self._has_feedback = pipeline.has_feedback
        self._missing_values = {*self._inputs.missing_values}
        self._names = [*self.targets, *list_row_columns(pipeline)]
        self._label_tests = self._condition.labels if self._condition else {}
        label_names = {*self._inputs.text, *self._label_tests}
        self._label_columns = [item for item in enumerate(self._names) if item[1] in label_names]
        self._optional = {*self._inputs.optional, *self.targets}

    def read_plain_cells(self, row: Mapping[str, Any], time: float) -> list[float] | None:
        """The time, the report time, the measurements and `list_row_columns`.

        None unless every input is a finite number or a label that an earlier row had.
        """
        cells: list[Any] = [*map(row.get, self._names)]
        for index, name in self._label_columns:
            if name not in self._label_tests:
                cells[index] = self._codes.get((name, cells[index]))
            elif (test := self._label_tests[name])[0] in row:
                cells[index] = _compare_cell(row[test[0]], test[1], tuple(self._missing_values))
        for index, cell in enumerate(cells):
            if not isinstance(cell, NUMBER_TYPES) or not math.isfinite(cell):
                is_blank = cell is None or (isinstance(cell, NUMBER_TYPES) and math.isnan(cell))
                if not is_blank or self._names[index] not in self._optional:
                    return None
                cells[index] = math.nan
        if not self._missing_values.isdisjoint(cells):
            return None
        return [time, self._read_known_at(row), *cells]

    def read_row(self, row: Mapping[str, Any], time: float) -> tuple[dict[str, Tensor], RowContext]:
        """The row's columns and context, padded to `ROW_BLOCK` rows as a table's are."""
        inputs, messages, condition = self._inputs, RowMessages(ROW_BLOCK), self._condition
        if plain := self.read_plain_cells(row, time):
            by_name = dict(zip(self._names, plain[2:], strict=True))
            cells = [by_name[name] for name in (*inputs.numeric, *self.targets)]
            labels, codes = ({name: x[name] for name in inputs.text} for x in (row, by_name))
        else:
            cells, labels, codes = self._read_as_table(row, messages)

        numbers = np.array(cells, float)[:, None].repeat(ROW_BLOCK, 1)
        values = dict(zip(inputs.numeric, torch.from_numpy(numbers).unbind(), strict=False))
        is_valid = np.zeros(ROW_BLOCK, bool)
        is_valid[0] = not messages.mask[0]
        repeated = {name: np.full(ROW_BLOCK, label, object) for name, label in labels.items()}
        measured, times = numbers[len(inputs.numeric) :].T, np.full(ROW_BLOCK, float(time))
        context = RowContext(messages, is_valid, repeated, measured, times, [slice(0, 1)])
        if self._has_feedback:
            context.known_at = np.full(ROW_BLOCK, self._read_known_at(row))
        if condition and plain:
            result = condition(
                {n: torch.tensor(x, dtype=torch.float64) for n, x in by_name.items()}
            )
            context.condition_results = np.full(ROW_BLOCK, float(result))
        elif condition:
            table = Table.from_frame(pd.DataFrame([dict(row)]))
            context.condition_results = condition.evaluate_table(table).repeat(ROW_BLOCK)
        if (groups := self._pipeline.physics.groups) and groups.column in row:
            if (key := (GROUP_INDEX, _normalize_label(row[groups.column]))) not in self._codes:
                indices = groups.encode_labels(pd.Series(key[1:], dtype="str"))
                self._codes[key] = int(indices[GROUP_INDEX])
            codes[GROUP_INDEX] = self._codes[key]
        values |= {name: torch.full([ROW_BLOCK], code) for name, code in codes.items()}
        return values, context

    def _read_known_at(self, row: Mapping[str, Any]) -> float:
        return self.read_report_time(row.get(KNOWN_AT_COLUMN)) if self._has_feedback else math.nan

    def _read_as_table(
        self, row: Mapping[str, Any], messages: RowMessages
    ) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
        """The numbers, labels and level indices of a row with text, blanks or other units."""
        inputs, table = self._inputs, Table.from_frame(pd.DataFrame([dict(row)]))
        blanks = {name: math.nan for name in inputs.optional if not table.has_column(name)}
        frame, errors = inputs.read(Table(table.cells.assign(**blanks)))
        messages.text[0], messages.mask[0] = errors.text[0], errors.mask[0]
        labels, codes = {name: frame[name].iloc[0] for name in inputs.text}, {}
        for categories in self._pipeline.features.categorical:
            column = categories.column
            codes[column] = int(categories.encode_labels(frame[column]))
            if labels[column] in categories.levels:
                self._codes[column, labels[column]] = codes[column]
        measured = [read_measurements(inputs, head, table)[0] for head in self._pipeline.heads]
        return [*frame[inputs.numeric].to_numpy(float)[0], *measured], labels, codes

    def read_group(self, cell: Any) -> str:
        """The group's label as a table's is spelled, or '' if the model has no groups."""
        if self._timeline is None or self._timeline.group is None:
            return ""
        if not (label := _normalize_label(cell)):
            raise InputError(f"the group, '{self._timeline.group}', is missing")
        return label

    def read_time(self, cell: Any) -> float:
        """A number as it is, and a date or a duration in seconds."""
        timeline, time, expected = self._timeline, math.nan, "a number"
        assert timeline is not None
        try:
            if timeline.dated:
                expected = "a datetime, or text such as 2024-05-01 08:30"
                time = _parse_date(cell, timeline.day_first)
            elif timeline.has_durations and not isinstance(cell, NUMBER_TYPES):
                expected = "seconds, a timedelta, or text such as 26:45:06"
                time = pd.Timedelta(cell).total_seconds()
            else:
                time = float(cell)
        except (TypeError, ValueError, InputError):  # `suppress` would take a microsecond
            pass
        if not math.isfinite(time):
            raise InputError(f"'{timeline.time or 'time'}' should be {expected}, not {cell!r}")
        return time

    def read_report_time(self, cell: Any) -> float:
        """As `read_time`, but NaN if the cell is blank or the model has no time column."""
        if cell is None or pd.isna(cell) or cell in ("", *self._missing_values):
            return math.nan
        has_time = self._timeline is not None and self._timeline.time is not None
        return self.read_time(cell) if has_time else math.nan


def _parse_date(cell: Any, day_first: bool | None) -> float:
    """Seconds since 1970, or NaN. `day_first` is the order of day and month in training."""
    with suppress(ValueError):
        moment = cell if isinstance(cell, datetime) else datetime.fromisoformat(str(cell))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    table = Table(pd.DataFrame({"time": [cell]}))
    orders = (True, False) if day_first is None else (day_first,)
    first, *others = (read_time_column(table, "time", (), order) for order in orders)
    is_ambiguous = any(other.values[0] != first.values[0] for other in others)
    return float(first.values[0]) if first.kind == "date" and not is_ambiguous else math.nan


@lru_cache(maxsize=4096, typed=True)
def _normalize_label(cell: Any) -> str:
    return str(
        canonicalize_labels(Table(pd.DataFrame({"group": [cell]})).read_labels("group")).iloc[0]
    )


@lru_cache(maxsize=4096, typed=True)
def _compare_cell(cell: Any, label: str, missing_values: tuple[float | str, ...]) -> float:
    cells = Table(pd.DataFrame({"cell": [cell]})).read_labels("cell", missing_values)
    return float(compare_labels(cells, label)[0])
