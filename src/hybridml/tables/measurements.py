"""Joins lab samples, from a second table or from separate rows, to the rows of a log."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.tables.dates import check_zones, find_zones
from hybridml.tables.headers import match_column
from hybridml.tables.options import TableOptions
from hybridml.tables.table import Table
from hybridml.tables.times import TimeColumn, format_times, read_time_column

KNOWN_AT_COLUMN = "known_at"  # when a row's measurement was reported; blank if unknown
MAX_AGE_IN_STEPS = 1.5  # of the log row that a sample is joined to


def join_measurements(log: Table, lab: Table, options: TableOptions) -> tuple[Table, bool | None]:
    """The log with the lab table's targets, and whether the lab's dates are day first.

    A sample goes to the last log row at or before its time. For balances, a sample between two
    rows gets a new row instead.
    """
    targets = options.find_targets(lab)
    if not targets:
        lab.find_header(options.targets[0], "the table of measurements")
    log_groups, labels = options.read_groups(log)
    log_times = options.read_times(log, log_groups)
    lab_groups = options.read_groups(lab, labels)[0]
    lab_options = options.for_measurements(log_times.day_first)
    lab_times = lab_options.read_times(lab, lab_groups, "data.measurements.time")
    check_comparable(log_times, lab_times, "data.measurements.time")
    if log_times.kind == "date" and not log_times.is_local:
        zones = [
            find_zones(table.cells[table.find_header(str(time), "data.time")]) or {"UTC"}
            for table, time in ((log, options.time), (lab, lab_options.time))
        ]
        check_zones(zones[0] | zones[1], "data.time, with data.measurements.time,")
    if len(labels) > 1 and not options.has_group(lab):
        _check_groups_are_consecutive(log_times.values, log_groups, str(options.group))
        log_groups = np.minimum(log_groups, 0)
    elif not options.has_group(lab):
        lab_groups = np.zeros_like(lab_groups)

    is_sample = np.any([lab.read_labels(h, options.missing_values) != "" for h in targets], axis=0)
    rows, ages, step = _match_rows(log_times.values, log_groups, lab_times.values, lab_groups)
    is_matched = is_sample & (ages <= (np.inf if options.has_balances else MAX_AGE_IN_STEPS * step))
    if options.has_balances and not options.has_group(lab) and len(labels) > 1:
        is_matched &= ages <= MAX_AGE_IN_STEPS * step  # else it may lie between two runs
    notes = [*log.notes, *(f"measurements: {note}" for note in lab.notes)]
    notes.append(_describe_join(is_sample, is_matched, rows, lab, options))
    if options.has_balances:
        log, rows = _insert_rows(log, log_times, lab_times, rows, ages, is_matched, options)

    # The log keeps a target that the lab does not measure, such as an online signal.
    stale = replace(
        options, targets=[x for x in options.targets if options.find_target(lab, x)]
    ).find_targets(log)
    notes += [f"the log's '{header}' is replaced by the measurements" for header in stale]
    cells = log.cells.drop(columns=stale)
    for header in targets:
        cells[header] = _place_samples(lab, header, rows, is_matched, len(cells), options)
    metadata = log.metadata
    if options.known_at:
        header = lab.find_header(options.known_at, "data.measurements.known_at")
        reported = _read_report_times(lab, header, lab_times, options)
        latest = pd.Series(reported[is_matched]).groupby(rows[is_matched]).max()
        text = format_times(latest.to_numpy(), log_times)
        indices = np.full(len(cells), -1)
        indices[latest.index.to_numpy()] = np.arange(len(latest))
        cells[KNOWN_AT_COLUMN] = text.array.take(indices, allow_fill=True)
        metadata = [*metadata, KNOWN_AT_COLUMN]
    units = {h: unit for h, unit in log.units.items() if h not in stale}
    units |= {header: lab.units[header] for header in targets if header in lab.units}
    joined = replace(log, cells=cells, units=units, notes=notes, metadata=metadata)
    return joined, lab_times.day_first


def fold_lab_rows(table: Table, options: TableOptions) -> tuple[Table, np.ndarray]:
    """Move the results in rows without sensor values to the preceding sensor rows.

    Also returns a mask of the rows that were thereby removed.
    """
    targets = options.find_targets(table)
    is_lab_row = np.zeros(len(table.cells), bool)
    for header in targets:
        is_lab_row |= table.is_filled(header)
    if is_lab_row.all() or not is_lab_row.any():
        return table, np.zeros_like(is_lab_row)
    unmeasured = table.take(np.flatnonzero(~is_lab_row)[:: (~is_lab_row).sum() // 500 + 1])
    sensors = [h for h in options.list_inputs(unmeasured) if unmeasured.is_filled(h).mean() > 0.5]
    for header in sensors:
        is_lab_row[is_lab_row] = ~table.take(is_lab_row).is_filled(header)
    if not sensors or not is_lab_row.any():
        return table, np.zeros_like(is_lab_row)

    groups = options.read_groups(table)[0]
    times = options.read_times(table, groups).values
    rows, ages, step = _match_rows(np.where(is_lab_row, np.nan, times), groups, times, groups)
    # A row that is a whole step later is a regular row whose sensors failed.
    is_folded = is_lab_row & (ages < 0.999 * step)
    destinations = np.where(is_folded, rows, np.arange(len(rows)))
    cells = table.cells.copy(deep=False)
    for header in targets:
        cells[header] = _place_samples(table, header, destinations, None, len(cells), options)
    for header in table.cells.columns.drop_duplicates(keep=False).difference(targets):
        is_moved = is_folded & table.is_filled(header)
        is_moved[is_moved] = ~table.take(rows[is_moved]).is_filled(header)
        if is_moved.any():  # such as the sample's label or a second analyte
            sources = np.arange(len(cells))
            sources[rows[is_moved]] = np.flatnonzero(is_moved)
            cells[header] = cells[header].array.take(sources)
    notes = [*table.notes, _describe_join(is_lab_row, is_folded, rows, table, options)]
    return replace(table, cells=cells[~is_folded], notes=notes), is_folded


def _match_rows(
    log_times: np.ndarray, log_groups: np.ndarray, times: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each sample's last log row in its group, that row's age (NaN if none), and the log's step."""

    def sort_keys(times: np.ndarray, groups: np.ndarray, name: str) -> pd.DataFrame:
        keys = pd.DataFrame({"time": times, "group": groups, name: np.arange(len(times))})
        return keys[np.isfinite(times) & (groups >= 0)].sort_values("time", kind="stable")

    log = sort_keys(log_times, log_groups, "row")
    matches = pd.merge_asof(sort_keys(times, groups, "sample"), log, on="time", by="group").dropna()
    rows, ages = np.zeros(len(times), int), np.full(len(times), np.nan)
    samples = matches["sample"].to_numpy()
    rows[samples] = matches["row"].to_numpy(int)
    ages[samples] = times[samples] - log_times[rows[samples]]
    steps = log.groupby("group")["time"].diff() if log_groups.any() else log["time"].diff()
    steps = steps[steps > 0]
    return rows, ages, float(steps.quantile(0.9, interpolation="lower")) if len(steps) else 0.0


def _place_samples(
    table: Table,
    header: str,
    rows: np.ndarray,
    mask: np.ndarray | None,
    row_count: int,
    options: TableOptions,
) -> np.ndarray:
    """A column with the mean of the samples in each of `rows`; text such as <0.5 stays text."""
    mask = table.is_filled(header) & (True if mask is None else mask)
    values = table.read_numbers(header, options.missing_values)[mask]
    means = pd.Series(values).groupby(rows[mask]).mean()
    column = np.full(row_count, np.nan)
    column[means.index.to_numpy()] = means.to_numpy()
    text = table.take(mask).read_labels(header, options.missing_values).to_numpy(object)
    if (is_text := np.isnan(column[rows[mask]]) & (text != "")).any():
        column = column.astype(object)
        column[rows[mask][is_text]] = text[is_text]
    return column


def _insert_rows(
    log: Table,
    log_times: TimeColumn,
    lab_times: TimeColumn,
    rows: np.ndarray,
    ages: np.ndarray,
    is_matched: np.ndarray,
    options: TableOptions,
) -> tuple[Table, np.ndarray]:
    """The log with a new row for each sample that has none, and each sample's position in it."""
    is_first = ~pd.Series(np.where(is_matched & (ages == 0), rows, -1)).duplicated().to_numpy()
    is_new = is_matched & ~((ages == 0) & is_first)
    row_count = len(log.cells)
    sources = np.r_[np.arange(row_count), rows[is_new]]
    order = np.lexsort((np.r_[np.zeros(row_count), ages[is_new]], sources))
    # A new row repeats the previous row's inputs, which balances hold until the next row anyway.
    cells = log.cells.iloc[sources[order]]
    times = np.r_[log_times.values, lab_times.values[is_new]][order]
    if is_new.any():
        events = filter(None, (match_column(name, log.headers) for name in options.event_symbols))
        for header in {*events, *options.find_targets(log)}:  # these are not held
            cells[header] = cells[header].mask(order >= row_count)
        cells[log.find_header(str(options.time), "data.time")] = format_times(
            times, log_times
        ).array
    numbers = np.r_[log.cells.index, log.cells.index.max() + 1 + np.arange(is_new.sum())]
    positions = order.argsort()
    new_rows = np.where(is_new, row_count + is_new.cumsum() - 1, rows)
    return replace(log, cells=cells.set_axis(numbers[order])), positions[new_rows]


def _read_report_times(
    lab: Table, header: str, sampled: TimeColumn, options: TableOptions
) -> np.ndarray:
    if not lab.is_filled(header).any():
        return np.full(len(lab.cells), np.nan)
    reported = read_time_column(lab, header, options.missing_values, sampled.day_first)
    check_comparable(sampled, reported, "data.measurements.known_at")
    is_early = reported.values < sampled.values
    if is_early.sum() > max(1, 0.1 * len(is_early)):  # fewer are typos, and count as unknown
        raise InputError(
            f"data.measurements.known_at: in row {lab.cells.index[is_early.argmax()]}, '{header}' "
            f"is earlier than the sampling time"
        )
    return np.where(is_early, np.nan, reported.values)


def check_comparable(reference: TimeColumn, other: TimeColumn, key: str) -> None:
    if np.isnan(other.values).all():
        return
    if reference.kind != other.kind:
        raise InputError(f"{key} holds {other.kind}s, but data.time holds {reference.kind}s")
    if reference.is_local != other.is_local:
        raise InputError(
            f"only one of {key} and data.time states a time zone, so they cannot be compared; "
            f"write both with UTC offsets, or both in local time"
        )


def _check_groups_are_consecutive(times: np.ndarray, groups: np.ndarray, group: str) -> None:
    spans = pd.Series(times)[groups >= 0].groupby(groups[groups >= 0]).agg(["min", "max"])
    spans = spans.sort_values("min")
    if (spans["min"] < spans["max"].shift()).any():
        raise InputError(
            f"the table of measurements needs the column '{group}', because the log's groups "
            f"overlap in time"
        )


def _describe_join(
    is_sample: np.ndarray,
    is_matched: np.ndarray,
    rows: np.ndarray,
    lab: Table,
    options: TableOptions,
) -> str:
    text = f"{is_matched.sum():,} of {is_sample.sum():,} lab samples are joined to the log"
    shared_count = pd.Series(rows[is_matched]).duplicated(keep=False).sum()
    if shared_count and not options.has_balances:
        text += f"; {shared_count:,} share a row and are averaged"
    if len(unmatched := lab.cells.index[is_sample & ~is_matched]):
        listed = ", ".join(map(str, unmatched[:5])) + ", ..." * (len(unmatched) > 5)
        text += f"; no log row shortly precedes the others (row {listed})"
    return text
