"""From files to the table that a model reads: stack, pivot, deduplicate and join lab samples."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridml.config.data import Data
from hybridml.config.spans import ROW_ORDER
from hybridml.config.unknowns import has_balances
from hybridml.data.datasets import DATASETS
from hybridml.errors import InputError
from hybridml.physics.expressions.system import System
from hybridml.tables.filled_values import recover_samples
from hybridml.tables.headers import split_unit
from hybridml.tables.measurements import fold_lab_rows, join_measurements
from hybridml.tables.options import TableOptions
from hybridml.tables.pivoting import pivot_tags
from hybridml.tables.reading import DECIMAL_MARKS
from hybridml.tables.stacking import FileSet
from hybridml.tables.table import Table


class PreparedTable(NamedTuple):
    """The table that the model reads, and how it maps back to the rows that `predict` returns."""

    table: Table
    original: Table  # before rows were removed or cells blanked
    positions: np.ndarray  # of each row of `original` in `table`; -1 for a folded lab row

    def restore_rows(self, outputs: pd.DataFrame) -> pd.DataFrame:
        """The model's `outputs` for `table`, whose last column is the note, for `original`."""
        if self.table.cells is self.original.cells:
            return outputs
        is_lab_row = self.positions < 0
        restored = outputs.iloc[self.positions].set_axis(self.original.cells.index)
        if is_lab_row.any():
            for header, column in restored.items():
                restored[header] = column.mask(is_lab_row, False if column.dtype == bool else None)
            restored.iloc[is_lab_row, -1] = "this lab result counts for the preceding sensor row"
        return restored


def create_table_options(data: Data) -> TableOptions:
    return TableOptions(
        targets=data.target or [],
        time=data.time,
        group=data.group,
        missing_values=data.missing_values,
        has_balances=has_balances(data.mechanism),
        pivot_names=data.pivot.names,
        pivot_values=data.pivot.values,
        measurement_time=data.measurements.time,
        known_at=data.measurements.known_at,
        event_symbols=_list_event_symbols(data),
    )


def _list_event_symbols(data: Data) -> list[str]:
    if has_balances(data.mechanism):
        with suppress(InputError):  # an error in the equations is reported when they are bound
            system = System.from_balances(str(data.mechanism), [], None)
            targets = (split_unit(target)[0] for target in data.target or [])
            return sorted(system.find_event_symbols(targets))
    return []


def prepare_training_table(table: Table, data: Data) -> Table:
    """A table in memory, prepared as `load_table` prepares a file. A prepared one is unchanged."""
    return table if table.options else prepare_table(table, create_table_options(data)).table


def load_table(data: Data) -> Table:
    """The training table. Its `options` are what `predict` needs to read new tables alike."""
    options = create_table_options(data)
    if data.name != "table":
        frame = DATASETS[data.name]()
        table = Table.from_frame(frame.set_axis(frame.index + 2))  # as rows under a header
        return replace(table, options=asdict(options))
    dialect = data.decimal, data.encoding, data.delimiter, data.header, data.missing_values
    log_files = FileSet(data.path or "", data.sheet, *dialect)
    lab_files = None
    if data.measurements.path:
        lab_files = FileSet(data.measurements.path, data.measurements.sheet, data.decimal)
    expected = [*([] if lab_files else options.targets), *(data.features or [])]
    table = log_files.read([*expected, *options.key_columns], data.group)
    if data.pivot.names and data.pivot.values:  # only `predict` also accepts the wide form
        table.find_header(data.pivot.names, "data.pivot.names")
        table.find_header(data.pivot.values, "data.pivot.values")
    lab = read_measurement_table(lab_files, options) if lab_files else None
    return prepare_table(table, options, lab).table


def read_prediction_tables(
    log_files: FileSet,
    lab_files: FileSet | None,
    options: TableOptions,
    expected: Sequence[str],
    *,
    in_chunks: bool,
) -> Iterable[PreparedTable]:
    """The prepared table, whole or, if `in_chunks` and no step needs all rows, in chunks.

    `expected` names some of the log's columns, which helps to find its sheet and its header.
    """
    expected = [*expected, *options.key_columns]
    lab = read_measurement_table(lab_files, options) if lab_files else None
    if in_chunks and lab is None and not options.pivot_names and not options.fill_methods:
        tables = log_files.read_chunks(expected, options.group)
    else:
        tables = [log_files.read(expected, options.group)]
    return (prepare_table(table, options, lab) for table in tables)


def read_measurement_table(files: FileSet, options: TableOptions) -> Table:
    if options.time in (None, ROW_ORDER):
        raise InputError("measurements= needs a model that `train` fitted with a data.time column")
    keys = [options.measurement_time or options.time, options.known_at]
    lab = replace(files, missing_values=options.missing_values, decimal=None).read(
        [*options.targets, *filter(None, keys)]
    )
    if len(lab.decimal_marks) != 1:  # the log's setting applies only if the cells leave it open
        lab = replace(lab, decimal=DECIMAL_MARKS[files.decimal])
    # The lab's file names say nothing about the log's groups.
    return replace(lab, cells=lab.cells.drop(columns=lab.metadata), metadata=[])


def prepare_table(table: Table, options: TableOptions, lab: Table | None = None) -> PreparedTable:
    """Apply each step that `options` and the cells call for; `lab` is a table of measurements."""
    if _is_long_form(table, options):
        table = pivot_tags(table, options)
    options = replace(options, day_first=_infer_day_first(table, options))
    if lab is not None:
        lab_options = options.for_measurements(options.day_first)
        if _is_long_form(lab, options):
            lab = pivot_tags(lab, replace(lab_options, has_balances=True))  # which holds no value
        lab = _drop_duplicates(lab, lab_options)[0]
        lab, methods = _recover_samples(lab, lab_options)
        table, lab_day_first = join_measurements(table, lab, options)
        options = replace(options, measurement_day_first=lab_day_first)
    original = table
    table, positions = _drop_duplicates(table, options)
    if lab is None:
        if options.has_time(table) and not options.has_balances:
            table, is_folded = fold_lab_rows(table, options)
            positions = np.where(is_folded, -1, (~is_folded).cumsum() - 1)[positions]
        table, methods = _recover_samples(table, options)
    saved_options = asdict(replace(options, fill_methods=methods))
    table = replace(table, options=saved_options)
    return PreparedTable(table, original, positions)


def _is_long_form(table: Table, options: TableOptions) -> bool:
    return all(
        name and table.has_column(name) for name in (options.pivot_names, options.pivot_values)
    )


def _infer_day_first(table: Table, options: TableOptions) -> bool | None:
    """From a sample of the time column; whoever needs all of its values reports its errors."""
    if options.has_time(table):
        with suppress(InputError):
            sample = table.take(np.arange(0, len(table.cells), len(table.cells) // 500 + 1))
            return options.read_times(sample, np.arange(len(sample.cells))).day_first
    return options.day_first


def _recover_samples(table: Table, options: TableOptions) -> tuple[Table, dict[str, str]]:
    if not options.has_balances and (options.has_time(table) or options.time == ROW_ORDER):
        with suppress(InputError):  # an unreadable column is reported where it is needed
            return recover_samples(table, options)
    return table, {}


def _drop_duplicates(table: Table, options: TableOptions) -> tuple[Table, np.ndarray]:
    """The table without rows that overlapping exports repeat, and each row's position in it."""
    sources = np.arange(len(table.cells))
    if not options.has_time(table):
        return table, sources
    stamps = table.cells[table.find_header(str(options.time), "data.time")]
    is_text = isinstance(stamps.dtype, pd.StringDtype)  # sorted text needs no hashing
    if (is_text and (stamps.array[1:] > stamps.array[:-1]).all()) or stamps.is_unique:
        return table, sources
    rows = np.flatnonzero(stamps.duplicated(keep=False))
    ignored = [header for header in table.metadata if header != options.group]
    cells = table.cells.iloc[rows].drop(columns=ignored).astype("str")
    codes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
    sources[rows] = pd.Series(rows).groupby(codes).transform("first").to_numpy()
    if options.has_balances:  # equal replicates of one sampling time stand next to each other
        blocks = (stamps != stamps.shift()).to_numpy(bool, na_value=True).cumsum()
        sources = np.where(blocks[sources] == blocks, np.arange(len(sources)), sources)
    elif targets := options.find_targets(table):
        # A later export can add the lab result that was still pending in an earlier one.
        codes = pd.util.hash_pandas_object(cells.drop(columns=targets), index=False).to_numpy()
        is_pending = ~np.any([table.take(rows).is_filled(header) for header in targets], axis=0)
        complete = pd.Series(sources[rows]).mask(is_pending).groupby(codes).transform("first")
        is_superseded = is_pending & complete.notna().to_numpy()
        sources[rows[is_superseded]] = complete[is_superseded].to_numpy(int)
    is_unique = sources == np.arange(len(sources))
    if is_unique.all():
        return table, sources
    notes = [*table.notes, f"{(~is_unique).sum():,} rows repeat another row, and count once"]
    return replace(table.take(is_unique), notes=notes), (is_unique.cumsum() - 1)[sources]
