"""Builds a `Dataset` from a table and its settings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hybridml.config.data import Data, Split, format_missing_time_error
from hybridml.config.unknowns import has_balances
from hybridml.data.censoring import read_limits
from hybridml.data.condition import describe_exclusion, read_condition
from hybridml.data.dataset import Dataset
from hybridml.data.features import to_numeric_tensors
from hybridml.data.indicators import expand_categories
from hybridml.data.inputs import Inputs, drop_duplicates
from hybridml.data.leakage import find_leaks
from hybridml.data.messages import RowMessages
from hybridml.data.selection import Selection
from hybridml.data.series import TimeSeries, find_declared_windows
from hybridml.data.sigma import get_sigma_specs, read_sigma
from hybridml.data.splits import SplitPlan, plan_split
from hybridml.data.stops import propose_condition
from hybridml.data.timestamps import Timestamps, is_row_order
from hybridml.data.validity import add_invalid_rows, find_invalid_rows
from hybridml.data.windows import LagWindow
from hybridml.errors import InputError
from hybridml.physics.mechanisms.arguments import complete_formula
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.mechanisms.base import Mechanism
from hybridml.physics.mechanisms.binding import bind_mechanism
from hybridml.physics.mechanisms.formula import Formula
from hybridml.physics.mechanisms.targets import shares_targets
from hybridml.tables.table import Table
from hybridml.tables.units import compute_conversion


def define_dataset(
    table: Table,
    data: Data,
    split: Split,
    target: str,
    function: Callable[..., Any] | None = None,
    *,
    has_residual: bool = True,
    trust_columns: bool = False,
    unfiltered_plan: SplitPlan | None = None,
) -> tuple[Dataset, RowMessages]:
    """The dataset, and why each of the table's other rows is not in it.

    Parameters
    ----------
    table, data, split
    target : str
        One of `data.target`. Balances predict all of them, and so may a formula with constants.
    function : callable, optional
        A mechanism that replaces `data.mechanism`.
    has_residual : bool
        Whether a residual learner will need features besides the mechanism's inputs.
    trust_columns : bool
        Keep columns that look like identifiers among the default features.
    unfiltered_plan : SplitPlan, optional
        The plan from whose training rows `data.where` was derived, so that they stay training rows.
    """
    if table.cells.empty:
        raise InputError("the table has no rows of data")
    table, spec = apply_units(table, data), get_mechanism_spec(data, target)
    names = (data.target or []) if shares_targets(data, spec) else [target]
    targets = drop_duplicates(table.find_header(name, "data.target") for name in names)
    measured = np.stack([table.read_numbers(header, data.missing_values) for header in targets], 1)
    windows = find_declared_windows(table, [*(data.features or []), spec], targets)
    is_dynamic = has_balances(spec)
    time_readers = ["dX/dt"] * is_dynamic + list(windows)
    if time_readers and data.time is None:
        raise InputError(format_missing_time_error(time_readers[0]))

    unplanned = RowMessages(len(measured))
    limits, is_blank = read_limits(table, data, targets), np.isnan(measured).all(1)
    is_blank &= True if limits is None else np.isnan(limits).all((1, 2))
    unplanned.add(is_blank, table.describe_invalid_cells(targets[0], is_blank))
    stamps = Timestamps.from_table(
        table, data.time, data.group, data.missing_values, unplanned, continuous=is_dynamic
    )
    if data.delay and not is_row_order(table, data.time):
        stamps = stamps.read_report_delays(table, data.missing_values)
    stamps.check_no_time_reset(table, measured)
    has_history = bool(windows or data.lags or data.delay)
    condition, is_excluded = read_condition(table, data, stamps, has_history, unplanned)
    plan = plan_split(table, data, split, measured[:, 0], stamps, ~unplanned.mask, has_history)
    if unfiltered_plan and all((test & ~is_excluded).any() for test in unfiltered_plan.tests):
        tests = [test & ~is_excluded for test in unfiltered_plan.tests]
        plan = replace(unfiltered_plan, tests=tests, available=plan.available)
    series = None
    if has_history or time_readers:
        series = TimeSeries.from_plan(table, data, plan, windows, is_excluded)

    # Derived columns let a formula bind to a lag or to a category like to any other column.
    spec, indicators, derived = expand_categories(table, spec, data, plan)
    derived = derived.join(series.compute_columns(windows)) if series else derived
    extended, arguments = _set_columns(table, derived), dict[str, Formula]()
    if spec and not is_dynamic:
        spec, arguments = complete_formula(extended, data, spec, targets[0])

    def read_dataset(selection: Selection | None) -> tuple[Dataset, RowMessages]:
        mechanism = _bind_mechanism(extended, data, function or spec, targets, selection)
        fallback = Selection.from_mechanism(mechanism, arguments, indicators, free_columns)
        selection = selection.add_categories(fallback.categorical) if selection else fallback
        if not (selection.formulas or selection.categorical or is_dynamic):  # states are features
            raise InputError(_describe_missing_features(selection))
        columns = _list_columns(extended, data, targets, selection, mechanism)
        inputs = _replace_derived_columns(table, columns, windows, indicators)
        inputs_series = series and series.read_inputs(table, inputs)
        if inputs_series:
            inputs_series.frame[list(indicators)] = derived[list(indicators)]
        frame, errors = _read_frame(extended, columns, inputs_series)
        units = {header: table.get_unit(header) for header in targets}
        parts = (selection, fallback, mechanism, plan, inputs_series, indicators)
        return Dataset(
            units, measured, frame, inputs, *parts, table_sigma=sigma, table_limits=limits
        ), errors

    free_columns, sigma = _list_free_columns(table, data, split), read_sigma(table, data, targets)
    selection = None
    if has_residual:
        rows = ~is_blank & ~is_excluded
        selection = Selection.from_settings(extended, data, free_columns, rows, trust_columns)
    dataset, errors = read_dataset(selection)
    if selection and (leaks := _find_leaks(extended, dataset)):
        if data.features:
            header, reason = next(iter(leaks.items()))
            raise InputError(f"'{header}' cannot be a feature: {reason}, which new rows will lack")
        dataset, errors = read_dataset(selection.drop_features(leaks))

    if data.where is None and (proposal := propose_condition(table, dataset)):
        positional = table, data.model_copy(update={"where": proposal}), split, target, function
        return define_dataset(
            *positional,
            has_residual=has_residual,
            trust_columns=trust_columns,
            unfiltered_plan=plan,
        )
    if condition:
        note = describe_exclusion(condition, is_excluded, is_detected=unfiltered_plan is not None)
        dataset = replace(dataset, condition=condition, notes=[note])

    errors.add(unplanned.mask, unplanned.text[unplanned.mask].tolist())
    values, mechanism = to_numeric_tensors(dataset.frame), dataset.mechanism
    features = {name: formula(values) for name, formula in dataset.selection.formulas.items()}
    add_invalid_rows(errors, find_invalid_rows(features, mechanism.evaluate_before_fit(values)))
    if (valid_count := int((~errors.mask).sum())) < 2:
        first = errors.mask.argmax()
        example = f" (row {table.cells.index[first]}: {errors.text[first]})" * bool(
            errors.mask.any()
        )
        raise InputError(f"only {valid_count} of {len(measured)} rows can be used{example}")
    return dataset.select_rows(~errors.mask) if errors.mask.any() else dataset, errors


def apply_units(table: Table, data: Data) -> Table:
    """Add `data.units`, whose keys are columns or arguments of the mechanism."""
    units = dict(table.units)
    for name, unit in data.units.items():
        header = table.find_header(data.inputs.get(name, name), "data.units")
        stated = table.get_unit(header)
        if stated and compute_conversion(stated, unit) not in (None, (1, 0)):
            raise InputError(f"data.units says {unit} for '{header}', but the table says {stated}")
        units[header] = unit
    return replace(table, units=units)


def get_mechanism_spec(data: Data, target: str) -> str | None:
    if not isinstance(data.mechanism, dict):
        return data.mechanism
    if target not in data.mechanism:
        raise InputError(f"data.mechanism has no entry for the target '{target}'")
    return data.mechanism[target]


def _list_free_columns(table: Table, data: Data, split: Split) -> list[str]:
    """The headers that no other setting names."""
    specs = data.mechanism.values() if isinstance(data.mechanism, dict) else [data.mechanism]
    marker = split.column if split.kind != "extrapolate" else None
    names = [*(data.target or []), *specs, data.group, data.time, marker]
    names += [spec for spec in get_sigma_specs(data).values() if isinstance(spec, str)]
    reserved = {
        table.find_header(name, "data") for name in names if name and table.has_column(name)
    }
    return [header for header in drop_duplicates(table.headers) if header not in reserved]


def _set_columns(table: Table, columns: pd.DataFrame) -> Table:
    """`columns` is indexed by position in the table."""
    if not len(columns.columns):
        return table
    added = columns.reindex(range(len(table.cells))).set_axis(table.cells.index)
    others = table.cells.drop(columns=list(added), errors="ignore")
    return replace(table, cells=pd.concat([others, added], axis=1))


def _bind_mechanism(
    table: Table, data: Data, spec: Any, targets: list[str], selection: Selection | None
) -> Mechanism:
    if has_balances(spec):
        if data.inputs:
            raise InputError("data.inputs needs a built-in or a function as data.mechanism")
        time = table.find_header(str(data.time), "data.time")
        return Balances.from_table(table, spec, targets, time, data.start_values)
    return bind_mechanism(
        spec,
        table,
        inputs=data.inputs,
        constants=data.start_values,
        feature_columns=selection.numeric_columns if selection else [],
    )


def _describe_missing_features(selection: Selection) -> str:
    reasons = list(selection.unused.items())[:3]
    hint = "".join(f" ('{header}' is not used: {reason})" for header, reason in reasons)
    return f"the table has no column to use as a feature{hint}; set data.features"


def _list_columns(
    table: Table, data: Data, targets: list[str], selection: Selection, mechanism: Mechanism
) -> Inputs:
    """The columns that the features and the mechanism read, including derived ones."""
    if ignored := [
        n for n in data.categorical if table.find_header(n, "data") not in selection.categorical
    ]:
        raise InputError(
            f"data.categorical names '{ignored[0]}', which nothing reads; make it an argument of "
            f"learn, or choose a model that learns a residual, such as model=gp"
        )
    for target in targets:
        if target in selection.numeric_columns + selection.categorical:
            raise InputError(f"the target '{target}' cannot be a feature, or part of one")
        if target in mechanism.required_columns:
            raise InputError(f"the target '{target}' cannot be the mechanism, or one of its inputs")
    required = drop_duplicates(selection.numeric_columns + mechanism.required_columns)
    optional = [column for column in mechanism.optional_columns if column not in required]
    numeric = required + optional
    if ambiguous := set(numeric) & set(selection.categorical):
        raise InputError(f"'{ambiguous.pop()}' is used both as a category and as a number")
    order, missing_values = drop_duplicates([*selection.order, *numeric]), list(data.missing_values)
    parts = numeric, selection.categorical, table.get_units(numeric), missing_values, order
    return Inputs(*parts, optional, events=mechanism.event_columns)


def _replace_derived_columns(
    table: Table, columns: Inputs, windows: dict[str, LagWindow], indicators: dict[str, list[str]]
) -> Inputs:
    """The columns that the table itself must hold."""
    numeric = [name for name in columns.numeric if name not in windows and name not in indicators]
    numeric = drop_duplicates([*numeric, *(window.column for window in windows.values())])
    units = table.get_units(numeric)
    return replace(columns, numeric=numeric, units=units, table_options=table.options or None)


def _read_frame(
    table: Table, columns: Inputs, series: TimeSeries | None
) -> tuple[pd.DataFrame, RowMessages]:
    """The required columns of every row, indexed by position."""
    if series and series.timeline.continuous:  # a blank input of balances is held, and no error
        present = {column: LagWindow(column, 0) for column in series.columns}
        table = _set_columns(table, series.compute_columns(present))
    frame, errors = replace(columns, numeric=columns.required_numeric).read(table)
    return frame.reset_index(drop=True), errors


def _find_leaks(table: Table, dataset: Dataset) -> dict[str, str]:
    """The features' columns that were computed from a target, judged on the training rows."""
    mechanism, plan = dataset.mechanism, dataset.plan
    rows = dataset.split_rows(plan.tests[0])[0] if len(plan.tests) == 1 else dataset
    result = mechanism.evaluate_before_fit(to_numeric_tensors(rows.frame))
    base = None if result is None else result.numpy()
    # The user declared a formula's columns as inputs, even if one of them equals the error.
    declared = [] if mechanism.is_python else mechanism.columns
    names = [name for name in dataset.selection.numeric_columns if name not in declared]
    columns = {name: rows.frame[name].to_numpy() for name in names}
    leaks: dict[str, str] = {}
    for target, truth in zip(dataset.targets, rows.measured.T, strict=True):
        leaks |= find_leaks(table, columns, target, truth, base)
    return leaks
