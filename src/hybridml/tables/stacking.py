"""Reads several files or sheets as one table, stacked by column name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from hybridml.config import limits
from hybridml.config.input_paths import PathPatterns, expand_paths, is_pattern
from hybridml.errors import InputError
from hybridml.tables.headers import is_difference_name, normalize_name, split_unit
from hybridml.tables.reading import WORKBOOKS, Source, read_chunks, read_table
from hybridml.tables.table import MissingValues, Table
from hybridml.tables.units import compute_conversion, describe_ambiguity

FILE_COLUMN, SHEET_COLUMN = "file", "sheet"


@dataclass(frozen=True)
class FileSet:
    """A `Source` whose `path` and `sheet` may also be lists or glob patterns."""

    path: PathPatterns
    sheet: str | Sequence[str] | None = None
    decimal: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: int | Sequence[int] | None = None
    missing_values: MissingValues = ()

    @property
    def has_sheet_pattern(self) -> bool:
        """Excel forbids *, ? and [ in a sheet's name."""
        if isinstance(self.sheet, str):
            return bool(set(self.sheet) & set("*?["))
        return self.sheet is not None

    def read(self, expected: Sequence[str] = (), group: str | None = None) -> Table:
        """The stacked table. `expected` names some of its columns.

        A pattern adds the column `file` or `sheet`, and so does a `group` of that name.
        """
        sources = list(self._list_sources())
        file_paths = [source.path.absolute() for source in sources]
        root = os.path.commonpath([path.parent for path in file_paths])
        tables, skipped, row_count = {}, [], 0
        for source, path in zip(sources, file_paths, strict=True):
            file_name = path.relative_to(root).as_posix()
            name = f"{file_name}, sheet {source.sheet}" if self.has_sheet_pattern else file_name
            table = self._read_source(source, expected)
            if table is None:
                skipped.append(f"{name} has no table with the expected columns, and is not used")
                continue
            labels = {}
            if is_pattern(self.path) or group == FILE_COLUMN:
                labels[FILE_COLUMN] = file_name
            if self.has_sheet_pattern or group == SHEET_COLUMN:
                labels[SHEET_COLUMN] = str(source.sheet or file_name)
            labels = {
                header: label for header, label in labels.items() if not table.has_column(header)
            }
            tables[name] = replace(table, cells=table.cells.assign(**labels), metadata=[*labels])
            if (row_count := row_count + len(table.cells)) > limits.MAX_TRAINING_ROWS:
                raise InputError(f"{self.path} has more than {limits.MAX_TRAINING_ROWS:,} rows")
        if not tables:
            raise InputError(skipped[0])
        stacked = stack_tables(tables, self.missing_values)
        return replace(stacked, notes=stacked.notes + skipped)

    def read_chunks(self, expected: Sequence[str], group: str | None) -> Iterable[Table]:
        """A single file in chunks of bounded size; several files or sheets as one chunk."""
        if is_pattern(self.path) or self.has_sheet_pattern or group in (FILE_COLUMN, SHEET_COLUMN):
            return [self.read(expected, group)]
        return read_chunks(next(self._list_sources()), expected)

    def _list_sources(self) -> Iterator[Source]:
        for path in expand_paths(self.path):
            for sheet in self._match_sheets(path):
                yield Source(path, sheet, self.decimal, self.encoding, self.delimiter, self.header)

    def _match_sheets(self, path: Path) -> Sequence[str | None]:
        if self.sheet is None or path.suffix.lower() not in WORKBOOKS:
            return [None]
        patterns = [self.sheet] if isinstance(self.sheet, str) else self.sheet
        if not self.has_sheet_pattern:
            return patterns
        from hybridml.tables.workbooks import list_sheets

        names, sheets = list_sheets(path), []
        for pattern in patterns:
            # A pattern with no match is passed on, so that the reader reports the missing sheet.
            sheets += [n for n in names if fnmatchcase(n.lower(), pattern.lower())] or [pattern]
        return list(dict.fromkeys(sheets))

    def _read_source(self, source: Source, expected: Sequence[str]) -> Table | None:
        """None for a sheet of notes or charts that a glob matched."""
        is_optional = isinstance(self.sheet, str) and self.sheet not in (source.sheet, None)
        is_optional &= source.sheet is not None
        try:
            table = read_table(source, expected)
        except InputError as error:
            if is_optional and "the table is empty" in str(error):
                return None
            raise
        is_relevant = any(map(table.has_column, expected)) if expected else len(table.headers) > 1
        return table if is_relevant or not is_optional else None


def stack_tables(tables: dict[str, Table], missing: MissingValues = ()) -> Table:
    """Concatenate tables, keyed by a name for messages, in the first one's spelling and units."""
    first, *others = tables.values()
    if not others:
        return first
    stride = 10 ** len(str(max(t.cells.index.to_numpy().max(initial=1) for t in tables.values())))
    is_one_dialect = len({(t.delimiter, *sorted(t.decimal_marks)) for t in tables.values()}) == 1
    units: dict[str, str | None] = {}
    frames, notes = {}, []
    for number, (name, table) in enumerate(tables.items(), 1):
        if not table.cells.columns.is_unique:
            repeated = table.cells.columns[table.cells.columns.duplicated()][0]
            raise InputError(f"{name} has two columns named '{repeated}', so it cannot be stacked")
        numeric = [] if is_one_dialect else [h for h in table.headers if table.is_numeric(h)]
        cells = table.normalize_numbers(numeric, as_text=True)
        cells = _align_columns(table, cells, units, name, missing)
        frames[name] = cells.set_axis(cells.index + number * stride)
        notes += [f"{name}: {note}" for note in table.notes]
    for header in units:
        if lacking := [name for name, frame in frames.items() if header not in frame]:
            notes.append(f"'{header}' is missing from {len(lacking)} of the tables ({lacking[0]})")
    notes.append(
        f"{len(tables)} tables are stacked; row {2 * stride + 2} means row 2 of the second one "
        f"({list(tables)[1]})"
    )
    return replace(
        first,
        cells=pd.concat(frames.values()),
        units={h: unit for h, unit in units.items() if unit and unit != split_unit(h)[1]},
        decimal=first.decimal if is_one_dialect else None,
        delimiter=first.delimiter if is_one_dialect else ",",
        marks={},
        notes=notes,
    )


def _align_columns(
    table: Table,
    cells: pd.DataFrame,
    units: dict[str, str | None],
    name: str,
    missing: MissingValues,
) -> pd.DataFrame:
    """`cells` under the headers and in the units of `units`, to which new headers are added."""
    unmatched = [header for header in units if header not in table.headers]
    columns: dict[str, pd.Series | np.ndarray] = {}
    for header in table.headers:
        base_name, unit = normalize_name(split_unit(header)[0]), table.get_unit(header)
        matches = [
            h
            for h in unmatched
            if normalize_name(split_unit(h)[0]) == base_name and h not in columns
        ]
        stacked_header = matches[0] if len(matches) == 1 and header not in units else header
        stacked_unit = units[stacked_header] = units.get(stacked_header) or unit
        columns[stacked_header] = cells[header]
        if unit and stacked_unit and unit != stacked_unit:
            affine = compute_conversion(unit, stacked_unit, is_difference_name(header))
            if affine is None and normalize_name(unit) != normalize_name(stacked_unit):
                raise InputError(
                    f"{name}: '{header}' is in {unit}, which does not convert to the "
                    f"{stacked_unit} of an earlier table{describe_ambiguity(unit, stacked_unit)}"
                )
            if affine and affine != (1, 0):
                values = table.read_numbers(header, missing)  # a converted -9999 would pass as data
                columns[stacked_header] = values * affine[0] + affine[1]
    return pd.DataFrame(columns, cells.index)
