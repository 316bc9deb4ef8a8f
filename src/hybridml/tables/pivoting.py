"""Turns a log in tag/time/value form into a table with one column for each tag."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.tables.headers import normalize_name, normalize_whitespace
from hybridml.tables.options import TableOptions
from hybridml.tables.table import Table

QUALITY_HEADERS = {"quality", "status", "qualitycode", "opcquality", "dataquality", "flag"}
TAG_WORDS = ("tag", "variable", "parameter", "signal", "sensor", "channel", "point", "analyte")
UNIT_HEADERS = {"unit", "units", "uom", "engunits", "engunit"}
BAD_QUALITY = r"(?i)bad|fail|err|invalid|uncertain|questionable|suspect|not good|false"
OPC_GOOD = 192
MAX_SCAN_SPREAD = 0.1  # of the sampling interval: closer stamps belong to one scan
MAX_HOLD_INTERVALS = 1.5  # for a tag that is sampled at a regular interval
MAX_CONFLICT_SHARE = 0.2


def pivot_tags(table: Table, options: TableOptions) -> Table:
    """One row for each time stamp and group, in time order within each group.

    An input is held until its next record, unless the model has balances; a target never is.
    """
    name_header = table.find_header(str(options.pivot_names), "data.pivot.names")
    value_header = table.find_header(str(options.pivot_values), "data.pivot.values")
    time_header = table.find_header(str(options.time), "data.time")
    groups = options.read_groups(table)[0]
    times = options.read_times(table, groups)
    names = table.read_labels(name_header)
    tags, distinct_names = pd.factorize(names.mask(names == ""))
    headers = [normalize_whitespace(name) for name in distinct_names]
    if len(headers) > limits.MAX_COLUMNS:
        raise InputError(f"data.pivot.names: '{name_header}' has over {limits.MAX_COLUMNS:,} tags")
    notes = list(table.notes)
    excluded = {name_header, value_header, time_header}
    excluded |= (
        {table.find_header(str(options.group), "data.group")} if options.has_group(table) else set()
    )
    attributes = [h for h in table.cells.columns.drop_duplicates(keep=False) if h not in excluded]

    values = table.read_numbers(value_header, options.missing_values)
    is_bad = np.zeros(len(values), bool)
    for header in attributes:
        if normalize_name(header) in QUALITY_HEADERS:
            is_bad |= _find_bad_records(table, header)
    if is_bad.any():
        notes.append(f"{is_bad.sum():,} records of bad quality are read as blank")
    text = table.take(np.isnan(values)).read_labels(value_header, options.missing_values)
    records = pd.DataFrame({"group": groups, "time": times.values, "tag": tags, "value": values})
    records["text"] = pd.Series(text.array, np.flatnonzero(np.isnan(values))).replace("", None)
    records.loc[is_bad, ["value", "text"]] = np.nan
    is_valid = np.isfinite(times.values) & (tags >= 0) & (groups >= 0)
    if not is_valid.any():
        raise InputError(f"data.pivot: no row has both a '{name_header}' and a '{time_header}'")
    if not is_valid.all():
        notes.append(f"{(~is_valid).sum():,} records lack a tag, time or group, and are not used")
    records = records[is_valid].drop_duplicates().sort_values(["group", "time"], kind="stable")

    target_headers = options.find_targets(Table(pd.DataFrame(columns=headers)))
    is_target = np.isin(headers, target_headers)
    records["row"] = _assign_rows(records, is_target, options.has_balances)
    is_conflict = records.duplicated(["row", "tag"])
    if is_conflict[~is_target[records["tag"]]].mean() > MAX_CONFLICT_SHARE:
        raise InputError(
            f"data.pivot: row {table.cells.index[is_conflict.idxmax()]} repeats a tag and a time "
            f"with another value, as many rows do; set data.group to the column that differs"
        )
    if is_conflict.any():
        notes.append(f"{is_conflict.sum():,} records repeat a tag and a time, and are averaged")

    last_records = records.index.to_series().groupby(records["row"]).last().to_numpy()
    row_keys = records.loc[last_records, ["group", "time"]].reset_index(drop=True)
    has_input = np.zeros(len(row_keys), bool)
    has_input[records["row"][~is_target[records["tag"]]]] = True
    columns = {}
    for tag, tag_records in records.groupby("tag"):
        is_held = not (options.has_balances or is_target[int(str(tag))])
        columns[headers[int(str(tag))]] = _build_column(tag_records, row_keys, has_input & is_held)

    units = {h: unit for h, unit in table.units.items() if h != value_header}
    shared = [h for h in table.headers if h in excluded - {name_header, value_header}]
    for header in attributes:
        labels = table.read_labels(header).iloc[records.index].set_axis(records.index)
        if normalize_name(header) in UNIT_HEADERS:
            units |= _read_units(labels, records["tag"], headers)
        elif normalize_name(header) not in QUALITY_HEADERS and (
            header in table.metadata or _is_row_attribute(labels, records)
        ):
            shared.append(header)
    if clashes := set(shared) & set(columns):
        raise InputError(f"data.pivot: '{clashes.pop()}' is both a tag and a column")
    cells = table.cells[shared].iloc[last_records]
    cells = pd.concat([cells, pd.DataFrame(columns, cells.index)], axis=1)
    return replace(table, cells=cells, units=units, notes=notes, marks={})


def find_pivot_columns(table: Table, time_header: str) -> tuple[str, str] | None:
    """The columns of names and of values, if the table looks like tag/time/value form."""
    others = [h for h in table.cells.columns.drop_duplicates(keep=False) if h != time_header]
    others = [h for h in others if normalize_name(h) not in QUALITY_HEADERS | UNIT_HEADERS]
    numeric = [h for h in others if table.is_numeric(h) and table.is_filled(h).any()]
    if len(numeric) != 1:
        numeric = [
            h
            for h in numeric
            if normalize_name(h).strip("_") in ("value", "val", "result", "reading")
        ]
    if len(numeric) != 1:
        return None
    for header in others:
        names = table.read_labels(header)
        is_tag_header = any(word in normalize_name(header) for word in TAG_WORDS)
        if header in (*numeric, *table.metadata) or not 2 <= names.nunique() <= len(names) / 3:
            continue
        keys = pd.DataFrame({"name": names, "time": table.cells[time_header]})
        has_shared_stamps = keys["time"].duplicated().mean() > 0.3 > keys.duplicated().mean()
        if is_tag_header or (has_shared_stamps and normalize_name(numeric[0]).startswith("val")):
            return header, numeric[0]
    return None


def _find_bad_records(table: Table, header: str) -> np.ndarray:
    if table.is_numeric(header):
        codes = table.read_numbers(header)
        return (codes < OPC_GOOD) & (codes == OPC_GOOD).any()
    return table.read_labels(header).str.match(BAD_QUALITY).to_numpy(bool)


def _assign_rows(records: pd.DataFrame, is_target: np.ndarray, has_balances: bool) -> np.ndarray:
    """Each record's row of the wide table. `records` are sorted by group and time."""
    if has_balances:  # replicate samples keep separate rows
        replicate = records.groupby(["group", "time", "tag"]).cumcount()
        return records.groupby(["group", "time", replicate]).ngroup().to_numpy()
    steps = records.groupby("group")["time"].diff().fillna(np.inf).to_numpy()
    inputs = records[~is_target[records["tag"]]].drop_duplicates(["group", "time", "tag"])
    intervals = inputs.groupby(["group", "tag"])["time"].diff().groupby(inputs["tag"]).median()
    scans = (steps > np.nan_to_num(MAX_SCAN_SPREAD * intervals.min())).cumsum() - 1
    spread = records["time"].groupby(scans).agg(["min", "max"]).diff(axis=1)["max"]
    return scans if (spread < intervals.min() / 2).all() else (steps > 0).cumsum() - 1


def _build_column(
    tag_records: pd.DataFrame, row_keys: pd.DataFrame, may_hold: np.ndarray
) -> np.ndarray:
    """One tag's value in each row. The mask `may_hold` selects the rows that are forward-filled."""
    by_row = tag_records.groupby("row").agg({"value": "mean", "text": "last"})
    values = by_row["value"].to_numpy()
    if by_row["text"].notna().any():
        values = by_row["value"].astype(object).fillna(by_row["text"]).to_numpy()
    rows = by_row.index.to_numpy()
    groups, times = row_keys["group"].to_numpy(), row_keys["time"].to_numpy()
    latest = np.searchsorted(rows, np.arange(len(times)), side="right") - 1
    intervals = np.diff(times[rows])[np.diff(groups[rows]) == 0]
    max_age = np.inf  # a tag that is recorded on change keeps its value
    if len(intervals) > 3 and (np.abs(intervals / np.median(intervals) - 1) < 0.25).mean() > 0.7:
        max_age = MAX_HOLD_INTERVALS * np.median(intervals)
    is_current = (latest >= 0) & (groups[rows[latest]] == groups)
    is_current &= may_hold & (times - times[rows[latest]] <= max_age)
    is_current[rows] = True
    return np.where(is_current, values[latest], np.nan)


def _read_units(labels: pd.Series, tags: pd.Series, headers: list[str]) -> dict[str, str]:
    units: dict[str, str] = {}
    pairs = pd.DataFrame({"tag": tags, "unit": labels})[labels != ""].drop_duplicates()
    for tag, unit in zip(pairs["tag"], pairs["unit"], strict=True):
        if normalize_name(units.setdefault(headers[tag], unit)) != normalize_name(unit):
            raise InputError(
                f"data.pivot: '{headers[tag]}' is recorded in both {units[headers[tag]]} and {unit}"
            )
    return units


def _is_row_attribute(labels: pd.Series, records: pd.DataFrame) -> bool:
    """Whether a column, such as a batch label, describes the time stamp and not the record."""
    is_constant_by_row, is_constant_by_tag = (
        labels.groupby(records[key]).nunique().max() == 1 for key in ("row", "tag")
    )
    return bool(is_constant_by_row and not is_constant_by_tag and labels.duplicated().any())
