"""Finds the table in a sheet: its heading, and the rows that hold data."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.tables.heading import read_heading
from hybridml.tables.numbers import is_number
from hybridml.tables.sections import SectionReader, find_heading_start
from hybridml.tables.statistics import FOOTER_SEARCH_ROWS, as_text, find_footer, find_subtotals
from hybridml.tables.table import Table

HEADER_SEARCH_ROWS = 100
DELIMITER_HINT = "set data.delimiter (delimiter, for predict and init)"


def find_table(
    grids: Iterable[pd.DataFrame],
    expected: Sequence[str] = (),
    header: Sequence[int] = (),
    fields: Sequence[int] = (),
    delimiter: str = ",",
) -> Iterator[Table]:
    """The chunks of a raw sheet as chunks of named rows of data.

    Parameters
    ----------
    grids : iterable of DataFrame
        The sheet's cells, indexed by row number.
    expected : sequence of str
        Column names that the caller knows of, used to locate the header.
    header : sequence of int
        The rows of the header, if the user gave them.
    fields : sequence of int
        For a text file, the number of fields in each of the first rows.
    delimiter : str
        For a text file, what separates the fields.
    """
    chunks = iter(grids)
    first = next(chunks)
    first = first if header else first.iloc[find_heading_start(first, expected) :]
    top = as_text(first.head(max(header, default=0) + HEADER_SEARCH_ROWS))
    top = top[(top != "").any(axis=1)]
    if top.empty:
        raise InputError("the table is empty")
    heading = read_heading(top, expected, header)
    body = first.loc[heading.last_row + 1 :]
    sections = SectionReader(heading.names, body, expected)
    chunks = sections.read(chain([body], chunks))
    body = next(chunks)
    if sections.notes and len(body):  # the rows of the next table may have been taken for data
        heading = read_heading(top.loc[: body.index[-1]], expected, header)
        body = pd.concat([first.loc[: body.index[0] - 1], body]).loc[heading.last_row + 1 :]
    notes = [f"row {row} describes the columns, and is not used" for row in heading.skipped_rows]

    # A column with neither a name nor a value is padding.
    names = heading.names
    column_indices = [
        i for i, name in enumerate(names) if name or not _is_blank(body.iloc[:, i]).all()
    ]
    if len(column_indices) > limits.MAX_COLUMNS:
        raise InputError(f"a table may have at most {limits.MAX_COLUMNS:,} columns")
    headers = [names[i] or f"column {i + 1}" for i in column_indices]
    units = {
        h: heading.units[i]
        for h, i in zip(headers, column_indices, strict=True)
        if heading.units[i]
    }
    header_cells = top.loc[heading.header_row].to_numpy()[column_indices].tolist()
    if is_number(
        pd.Series(header_cells, dtype="str")
    ).all():  # a row of data may equal such a header
        header_cells = [""] * len(header_cells)
    named_width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    width = max(fields[heading.header_row - 1], named_width) if fields else first.shape[1]

    def select_data_rows(grid: pd.DataFrame) -> pd.DataFrame:
        for position in range(width, grid.shape[1]):
            if len(overlong_rows := grid.index[~_is_blank(grid.iloc[:, position])]):
                raise InputError(
                    f"row {overlong_rows[0]} has more cells than the header, so they cannot be "
                    f"matched to columns; quote a cell that holds the delimiter, or "
                    f"{DELIMITER_HINT}"
                )
        named = grid.iloc[:, column_indices].set_axis(headers, axis=1)
        named = named[~_find_filler_rows(named, header_cells)]
        if delimiter == " ":
            _check_complete(named)
        return named

    def as_table(rows: pd.DataFrame) -> Table:
        if len(subtotal_rows := find_subtotals(rows)):
            rows = rows.drop(subtotal_rows)
            notes.append(
                f"the subtotals are not used ({len(subtotal_rows)}, from row {subtotal_rows[0]} on)"
            )
        return Table(rows, units, delimiter=delimiter, notes=notes + sections.notes)

    if units and delimiter == " ":
        _check_complete(top.loc[heading.header_row : heading.last_row, column_indices])
    rows = select_data_rows(body)
    for chunk in map(select_data_rows, chunks):
        if len(chunk) < FOOTER_SEARCH_ROWS:  # a footer must not straddle two chunks
            rows = pd.concat([rows, chunk])
        else:
            yield as_table(rows)
            rows = chunk
    if footer_labels := find_footer(rows):
        listed = ", ".join(label for label in footer_labels.values() if label)
        notes.append(f"the statistics from row {min(footer_labels)} on are not used ({listed})")
    yield as_table(rows.iloc[: len(rows) - len(footer_labels)])


def _is_blank(column: pd.Series) -> pd.Series:
    return column.astype("str").fillna("").str.strip() == ""


def _check_complete(rows: pd.DataFrame) -> None:
    """Raise for a short row: between spaces, an empty cell shifts the rest left."""
    if len(incomplete_rows := rows.index[rows.iloc[:, -1] == ""]):
        raise InputError(
            f"row {incomplete_rows[0]} has fewer cells than the header, and with spaces as the "
            f"delimiter they cannot be matched to columns; write NaN in an empty cell, and quote "
            f"a name that holds a space"
        )


def _find_filler_rows(rows: pd.DataFrame, header: list[str]) -> np.ndarray:
    """Blank rows, and repeats of the header where files were pasted together."""
    candidates = np.arange(len(rows))
    for position, name in enumerate(header):
        cells = rows.iloc[candidates, position].astype("str").fillna("").str.strip()
        candidates = candidates[cells.isin(["", "\x1a", name]).to_numpy()]
        if not len(candidates):
            break
    return np.isin(np.arange(len(rows)), candidates)
