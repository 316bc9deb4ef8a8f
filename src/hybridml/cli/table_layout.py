"""Infers, for `init`, the settings that reshape the files: pivot, measurements, time and group."""

from dataclasses import replace
from typing import Any

import numpy as np

from hybridml.config.input_paths import resolve_paths
from hybridml.config.unknowns import has_balances
from hybridml.data.loading import prepare_table
from hybridml.data.roles import Role, infer_column_roles
from hybridml.errors import InputError
from hybridml.tables.headers import split_words
from hybridml.tables.options import TableOptions
from hybridml.tables.pivoting import find_pivot_columns, pivot_tags
from hybridml.tables.stacking import FileSet
from hybridml.tables.table import Table
from hybridml.tables.times import read_time_column

TIME_WORDS = {"time", "elapsed", "hour", "hours", "minutes", "seconds"}


def infer_layout(
    files: FileSet, lab_files: FileSet | None, target: str | None, mechanism: str | None
) -> tuple[Table, str, dict[str, tuple[Any, str]]]:
    """The table as `train` will see it, its target, and each setting's value and comment."""
    expected = [target] if target else []
    log = files.read([] if lab_files else expected)
    lab = lab_files.read(expected) if lab_files else None
    roles = infer_column_roles(log)
    time = next(iter(_list_time_columns(log, roles)), None)
    options = TableOptions(time=time, has_balances=has_balances(mechanism))
    keys: dict[str, tuple[Any, str]] = {}
    if time:
        options = replace(options, group=_find_parallel_group(log, roles, time))
    has_target = bool(target and log.has_column(target))
    target_table = log
    if time and not has_target and (columns := find_pivot_columns(log, time)):
        options = replace(options, pivot_names=columns[0], pivot_values=columns[1])
        keys["data.pivot.names"] = columns[0], "the table has one row for each tag and time stamp"
        keys["data.pivot.values"] = columns[1], ""
        target_table = pivot_tags(log, replace(options, has_balances=True))  # which holds no value
        # The target is most likely the tag with the fewest records.
        counts = target_table.cells.count().sort_values(ascending=False, kind="stable")
        target_table = replace(target_table, cells=target_table.cells[counts.index])
    if lab_files and lab:
        target_table = lab = replace(lab, cells=lab.cells.drop(columns=lab.metadata), metadata=[])
        lab_times = _list_time_columns(lab, infer_column_roles(lab))
        if not time or not lab_times:
            raise InputError("measurements= requires a time column in both tables")
        sampled, *later = sorted(lab_times, key=lambda header: _compute_mean_time(lab, header))
        known_at = later[-1] if later else None
        options = replace(options, measurement_time=sampled, known_at=known_at)
        keys["data.measurements.path"] = resolve_paths(lab_files.path), ""
        keys["data.measurements.time"] = sampled, "looks like the time of sampling"
        if known_at:
            keys["data.measurements.known_at"] = known_at, "looks like the time of reporting"

    if target is None:
        measured = list_measured_columns(target_table, infer_column_roles(target_table))
        if not measured:
            raise InputError(f"{files.path} has no column of measurements; name one with target=")
        target = measured[-1]
    target = target_table.find_header(target, "target")
    if not keys and time and roles[time].kind != "time":
        return log, target, keys
    table = prepare_table(log, replace(options, targets=[target]), lab).table
    if keys or table.cells is not log.cells:
        keys["data.time"] = time, "is the time of the log's rows"
        if options.group:
            keys["data.group"] = options.group, "separates rows that have the same time"
    return table, target, keys


def list_measured_columns(table: Table, roles: dict[str, Role]) -> list[str]:
    return [
        header
        for header, role in roles.items()
        if role.kind == "number" or (role.kind == "sparse" and table.is_numeric(header))
    ]


def _list_time_columns(table: Table, roles: dict[str, Role]) -> list[str]:
    """The columns of dates, or else those whose name says that they hold elapsed time."""
    return [header for header, role in roles.items() if role.kind == "time"] or [
        header
        for header, role in roles.items()
        if role.kind != "repeated" and (split_words(header) & TIME_WORDS or header == "t")
    ]


def _compute_mean_time(table: Table, header: str) -> float:
    return float(np.nanmean(read_time_column(table, header).values))


def _find_parallel_group(table: Table, roles: dict[str, Role], time: str) -> str | None:
    """A group column whose groups share time stamps, so that a join must keep them apart."""
    for header in (header for header, role in roles.items() if role.kind == "group"):
        pairs = table.cells[[time, header]].drop_duplicates()
        if pairs[time].duplicated().mean() > 0.3:
            return header
    return None
