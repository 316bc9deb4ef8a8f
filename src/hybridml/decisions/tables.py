"""From a user's table to cases, and from the chosen settings back to a table."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from hybridml.data.messages import RowMessages
from hybridml.decisions.cases import GROUP, Cases, Columns, Observations
from hybridml.decisions.goal import Goal
from hybridml.decisions.simulator import Simulator
from hybridml.decisions.space import Variable, normalize_labels
from hybridml.errors import InputError
from hybridml.tables.headers import match_column
from hybridml.tables.table import Table

NOMINAL_START_DATE = pd.Timestamp("2000-01-01")


def read_cases(goal: Goal, table: Table, varied: Collection[str] = ()) -> tuple[Cases, np.ndarray]:
    """The cases, and the table position (rows,) of each of their rows.

    The table may lack the columns in `varied`, which are then blank.
    """
    simulator, row_count = goal.simulator, len(table.cells)
    inputs, timeline = simulator.known_inputs, simulator.timeline
    if not row_count:
        raise InputError("the table has no rows")
    absent = [
        column
        for column in inputs.columns
        if (column in varied or column not in simulator.inputs.columns)
        and find_header(simulator, column, table) is None
    ]
    numeric, text = ([c for c in x if c not in absent] for x in (inputs.numeric, inputs.text))
    frame = replace(inputs, numeric=numeric, text=text).read(table)[0]
    columns = {name: frame[name].to_numpy(float) for name in numeric}
    columns |= {name: normalize_labels(frame[name], simulator.levels[name]) for name in text}
    for column in absent:
        is_label = column in inputs.text
        blank = "" if is_label else np.nan
        value = blank if column in varied else _get_typical_value(simulator, column)
        columns[column] = np.full(row_count, value, object if is_label else float)
    if simulator.group:
        header = match_column(simulator.group, table.headers)
        labels = table.read_labels(header) if header else [""] * row_count
        columns[GROUP] = np.array(labels, object)
    labelled = {column for formula in goal.formulas for column, _ in formula.label_tests.values()}
    for name in goal.other_columns:
        header = table.find_header(name, "a formula")
        if name in labelled:
            columns[name] = table.read_labels(header, inputs.missing_values).to_numpy(object)
        else:
            columns[name] = table.read_numbers(header, inputs.missing_values)
    if timeline is None:
        return Cases(columns, np.zeros(row_count), np.arange(row_count + 1)), np.arange(row_count)

    errors = RowMessages(row_count)
    stamps = timeline.read_timestamps(table, inputs.missing_values, errors, 0, False)
    if errors.mask.any():
        raise InputError(f"row {table.cells.index[errors.mask][0]}: {errors.text[errors.mask][0]}")
    stamps.check_no_time_reset(table, np.full((row_count, 1), np.nan))
    positions = np.concatenate(stamps.sequences)
    edges = np.cumsum([0, *map(len, stamps.sequences)])
    columns = {name: values[positions] for name, values in columns.items()}
    return Cases(columns, stamps.monotonic_times[positions], edges), positions


def find_header(simulator: Simulator, column: str, table: Table) -> str | None:
    """The table's header for an input, or None if it has no such column."""
    # Headers match in any letter case, but a temperature T must not replace the time t.
    reserved = {simulator.timeline and simulator.timeline.time, *simulator.targets.values()}
    with suppress(InputError):
        header = simulator.known_inputs.find(column, table)
        return header if header == column or header not in reserved else None
    return None


def write_settings(
    simulator: Simulator, table: Table, variables: list[Variable], chosen: Columns
) -> Table:
    """The table with the variables' values from `chosen`, which has the same rows."""
    cells, inputs = table.cells.copy(), simulator.known_inputs
    for variable in variables:
        column = variable.column
        header, values = find_header(simulator, column, table), chosen[column]
        if header and column in inputs.numeric:
            scale, offset = inputs.get_conversion(column, header, table)
            values = (values - offset) / scale
        cells[header or column] = _restore_numbers(values) if values.dtype == object else values
    return replace(table, cells=cells)


def _restore_numbers(labels: np.ndarray) -> np.ndarray:
    """Labels that are all whole numbers become integers again, as a user's column holds them."""
    with suppress(ValueError, OverflowError):
        if (labels.astype(int).astype(str) == labels).all():
            return labels.astype(int)
    return labels


def get_observations(simulator: Simulator) -> Observations:
    if simulator.observations is None:
        raise InputError(
            "this model was saved without its training cases, which `suggest` needs, as does "
            "`optimize` without a table; train it again"
        )
    return simulator.observations


def _get_typical_value(simulator: Simulator, column: str) -> float | str:
    """The training median, as a value that occurs, or the most common label."""
    values = pd.Series(get_observations(simulator).cases.columns[column])
    if column in simulator.levels:
        return str(values.mode()[0])
    return float(values.quantile(0.5, "lower"))


def create_typical_table(simulator: Simulator, varied: Collection[str]) -> tuple[Table, list[str]]:
    """The case that stands in for a missing table, and a note on what was assumed."""
    timeline, columns = simulator.timeline, simulator.known_inputs.columns
    if timeline is None:
        held = {c: _get_typical_value(simulator, c) for c in columns if c not in varied}
        cells = pd.DataFrame({c: [held.get(c, np.nan)] for c in columns})
        texts = (f"{c} = {x if isinstance(x, str) else format(x, '.6g')}" for c, x in held.items())
        note = f"The inputs outside vary are typical of training: {', '.join(texts)}."
        return Table(cells), [note] if held else []

    cases = get_observations(simulator).cases
    durations = cases.times[cases.edges[1:] - 1] - cases.times[cases.edges[:-1]]
    case = cases.select([durations.argsort(kind="stable")[len(cases) // 2]])
    times: np.ndarray | pd.Index = case.times
    if timeline.dated:
        times = NOMINAL_START_DATE + pd.to_timedelta(case.times - case.times[0], unit="s")
    elif timeline.has_durations:
        times = pd.to_timedelta(case.times, unit="s")
    cells = pd.DataFrame({name: case.columns[name] for name in columns})
    if timeline.time:
        cells = cells.drop(columns=timeline.time, errors="ignore")
        cells.insert(0, timeline.time, times)
    return Table(cells), ["The times and the inputs outside vary are those of a training run."]
