"""Reads a workbook's table as the spreadsheet shows it."""

import re
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.tables.layout import find_table
from hybridml.tables.table import Table

STYLES = "xl/styles.xml"
# 9 and 10 are the built-in percentages.
RELEVANT_STYLE = re.compile(rb'numFmtId="(9|10)"|formatCode="([^"]*%|00+")')
LITERAL_TEXT = re.compile(r'"[^"]*"|\\.')


class _Percentage(float):
    """A fraction that the sheet shows as a percentage."""


def read_workbook(
    path: Path, sheet: str | int | None, expected: Sequence[str], header: Sequence[int]
) -> Table:
    """The table of the named sheet, or else of the one with the most of the `expected` columns."""
    styles = _read_styles(path)
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            names = workbook.sheet_names
            selected_names = [
                name for name in names if sheet is None or name.lower() == str(sheet).lower()
            ]
            has_merged_cells = path.suffix.lower() != ".ods"  # for which calamine has none
            grids = {
                name: _read_grid(
                    workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells),
                    has_merged_cells,
                )
                for name in selected_names
            }
    except CalamineError as error:
        raise InputError(f"this is not a readable workbook: {error}") from None
    if not grids:
        raise InputError(f"there is no sheet '{sheet}'; the workbook has {', '.join(names)}")

    tables, errors = {}, []
    for name, grid in grids.items():
        if len(grid) > (len(grids) > 1):
            try:
                tables[name] = next(find_table([grid], expected, header))
            except InputError as error:  # a sheet of side calculations need not be a table
                errors.append(error)
    if not tables:
        raise errors[0] if errors else InputError("the table is empty")
    name = _select_sheet(tables, expected)
    table = tables[name]
    if styles and path.suffix.lower() in (".xlsx", ".xlsm") and RELEVANT_STYLE.search(styles):
        table = next(find_table([_apply_formats(grids[name], path, name)], expected, header))
    _read_percentages(table, formats_known=styles is not None)
    return table


def list_sheets(path: Path) -> list[str]:
    limits.check_file(path)
    _read_styles(path)  # checks the size
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            return workbook.sheet_names
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None


def _read_styles(path: Path) -> bytes | None:
    """The cell formats of an .xlsx or .xlsm file, once its size is known to be safe."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise InputError("the workbook unzips to more than 1 GiB; save it as CSV")
        return archive.read(STYLES) if STYLES in archive.namelist() else None


def _read_grid(sheet: CalamineSheet, has_merged_cells: bool) -> pd.DataFrame:
    """The cells by row and column number, with errors as text and merged cells filled down."""
    if sheet.start is None:
        return pd.DataFrame()
    rows = [
        [cell.value if isinstance(cell, CellError) else cell for cell in row]
        for row in sheet.to_python(preserve_errors=True)
    ]
    cells, (top, left) = np.array(rows, object), sheet.start
    for (first, column), (last, _) in sheet.merged_cell_ranges if has_merged_cells else []:
        if 0 <= first - top < cells.shape[0] and 0 <= column - left < cells.shape[1]:
            cells[first - top : last - top + 1, column - left] = cells[first - top, column - left]
    row_numbers = np.arange(len(cells)) + top + 1
    column_numbers = np.arange(cells.shape[1]) + left + 1
    return pd.DataFrame(cells, row_numbers, column_numbers, dtype=object)


def _apply_formats(grid: pd.DataFrame, path: Path, sheet: str) -> pd.DataFrame:
    """The grid with leading zeros, and with percentages marked. calamine reads neither."""
    import openpyxl

    cells = grid.to_numpy(copy=True)
    area = map(int, (grid.index[0], grid.index[-1], grid.columns[0], grid.columns[-1]))
    with (
        warnings.catch_warnings(action="ignore"),  # of features that openpyxl would not save
        closing(openpyxl.load_workbook(path, read_only=True)) as book,
    ):
        for values, row in zip(cells, book[sheet].iter_rows(*area), strict=False):
            for i, (value, cell) in enumerate(zip(values, row, strict=False)):
                if type(value) in (int, float):
                    values[i] = _apply_number_format(value, cell.number_format or "")
    return pd.DataFrame(cells, grid.index, grid.columns, dtype=object)


def _apply_number_format(value: float, number_format: str) -> float | str:
    if "%" in LITERAL_TEXT.sub("", number_format):
        return _Percentage(value)
    if re.fullmatch("00+", number_format) and value % 1 == 0:
        return f"{value:0{len(number_format)}.0f}"
    return value


def _read_percentages(table: Table, formats_known: bool) -> None:
    """Under a header such as 'a (%)', a cell shown as 12% is 12, although it holds 0.12."""
    for position, header in enumerate(table.headers):
        if table.is_percentage(header):
            cells = table.cells.iloc[:, position]
            displayed = [
                float(f"{100 * c:.15g}") if isinstance(c, _Percentage) else c for c in cells
            ]
            table.cells.isetitem(position, np.array(displayed, object))
            if not formats_known and all(abs(c) <= 1 for c in cells if isinstance(c, float)):
                table.notes.append(
                    f"if '{header}' is formatted as percentages, 12% was read as 0.12; "
                    f"save the workbook as .xlsx to have it read as 12"
                )


def _select_sheet(tables: dict[str, Table], expected: Sequence[str]) -> str:
    """The sheet with the most of the expected columns. A tie raises InputError."""

    def score_table(table: Table) -> tuple[int, bool]:
        match_count = sum(table.has_column(name) for name in expected)
        return match_count, len(table.headers) > 1

    best = max(map(score_table, tables.values()))
    names = [name for name, table in tables.items() if score_table(table) == best]
    if len(names) > 1:
        raise InputError(
            f"the sheets {', '.join(names)} could each be meant; "
            f"choose one with data.sheet (sheet, for predict and init)"
        )
    return names[0]
