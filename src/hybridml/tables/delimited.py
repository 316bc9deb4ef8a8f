"""Reads text whose columns are separated by a character or by spaces."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import chardet
import clevercsv
import pandas as pd
import pyarrow as pa

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.tables.layout import DELIMITER_HINT, HEADER_SEARCH_ROWS, find_table
from hybridml.tables.numbers import is_number
from hybridml.tables.sections import PREAMBLE_ROWS
from hybridml.tables.table import Table

SAMPLE_BYTES = 2**22
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
STRAY_QUOTE = 'row {} has a quote (") that is not closed in its own cell; remove it'


class _NulFilteringReader(io.TextIOWrapper):
    """Removes the NUL padding that a power failure leaves, and invalidates a truncated cell."""

    def read(self, size: int | None = -1) -> str:
        text = super().read(size)
        if "\0" not in text:
            return text
        return re.sub("\0+", "\ufffd\n", re.sub('(?m)^\0+|\0+(?=[,;|"\t\n])', "", text))


def read_delimited(
    path: Path,
    expected: Sequence[str],
    header: Sequence[int],
    *,
    encoding: str | None,
    delimiter: str | None,
    chunk_rows: int,
) -> Iterator[Table]:
    """The table in chunks. An `encoding` or a `delimiter` of None is detected from the file."""
    with (
        path.open("rb") as file,
        _NulFilteringReader(file, encoding or _detect_encoding(path)) as text,
    ):
        line_count = max(header, default=0) + PREAMBLE_ROWS + HEADER_SEARCH_ROWS
        top = "".join(text.readline(2**20).replace("\0", "") for _ in range(line_count))
        if not top.strip():
            raise InputError("the table is empty")
        delimiter = DELIMITERS.get(delimiter, delimiter) if delimiter else _detect_delimiter(top)
        if len(delimiter) > 1:
            raise InputError(f"{DELIMITER_HINT} to one character, tab or space, not '{delimiter}'")
        is_space_delimited = delimiter == " "
        if is_space_delimited:
            top = "\n".join(" ".join(line.split()) for line in top.split("\n"))
        rows = csv.reader(io.StringIO(top), delimiter=delimiter, skipinitialspace=True)
        fields = [len(row) for row in rows]
        if max(fields) > 10 * limits.MAX_COLUMNS:
            raise InputError(f"a table may have at most {limits.MAX_COLUMNS:,} columns")
        text.seek(0)
        reader = pd.read_csv(
            text,
            sep=r"\s+" if is_space_delimited else delimiter,
            names=range(max(fields) + 1),
            dtype=pd.ArrowDtype(pa.large_string()),  # unlike "str", it creates no Python objects
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=chunk_rows,
        )
        grids: Iterator[pd.DataFrame] = (
            _check_quotes(grid.astype("str").set_axis(grid.index + 1), delimiter) for grid in reader
        )
        grids = map(_rejoin_header_cells, grids) if is_space_delimited else grids
        try:
            yield from find_table(grids, expected, header, fields, delimiter)
        except pd.errors.ParserError as error:
            if unclosed_quote := re.search(r"EOF inside string starting at row (\d+)", str(error)):
                raise InputError(STRAY_QUOTE.format(int(unclosed_quote[1]) + 1)) from None
            raise


def _detect_encoding(path: Path) -> str:
    """Detected in the first block with non-ASCII bytes, since the encodings agree on ASCII."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(SAMPLE_BYTES), b"")
        sample = next(blocks, b"")
        if sample.isascii():
            sample = next((block for block in blocks if not block.isascii()), sample)
    sample = re.sub(b"\0{4,}", b"", sample)  # padding; UTF-16 has shorter runs
    detected = chardet.detect(sample, max_bytes=len(sample) or 1, include_encodings=ENCODINGS)
    if detected["encoding"] is None:
        raise InputError(
            "this is not a text table, since it holds NUL or other binary bytes; "
            "a workbook or Parquet file needs its extension"
        )
    return detected["encoding"]


def _detect_delimiter(top: str) -> str:
    lines = [line for line in top.splitlines() if line.strip()]
    lines = lines[:HEADER_SEARCH_ROWS] + lines[HEADER_SEARCH_ROWS:][-HEADER_SEARCH_ROWS:]
    # CleverCSV prefers the dialect whose cells it recognises, and it does not know 1 234,5.
    sample = "\n".join(lines)[: 2**16]
    sample = re.sub(r"(?<=\d)[ '\u00a0\u202f\u2009](?=\d{3})|(?<=[,;]) +", "", sample)
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    data = lines[len(lines) // 2 :]
    if dialect and dialect.delimiter and any(dialect.delimiter in line for line in data):
        return str(dialect.delimiter)
    for delimiter in "\t;":  # CleverCSV may have been misled by a long preamble
        if all(delimiter in line for line in lines[-3:]):
            return delimiter
    return " " if all(len(line.split()) > 1 and "," not in line for line in data) else ","


def _check_quotes(grid: pd.DataFrame, delimiter: str) -> pd.DataFrame:
    """Raise if two stray quotes merged several rows into one cell, detected by its numbers."""
    for _, column in grid.items():
        multiline_cells = column[column.str.contains("\n", regex=False)]
        for row, cell in multiline_cells.items():
            pieces = re.split(f"[\n{re.escape(delimiter)}]", cell)
            row_cells = grid.loc[[row]].iloc[0]
            if cell.count(delimiter) >= (row_cells != "").sum() - 1:
                embedded_count = is_number(pd.Series(pieces, dtype="str")).sum()
                if embedded_count >= max(1, is_number(row_cells).sum() - 1):
                    raise InputError(STRAY_QUOTE.format(row))
    return grid


def _rejoin_header_cells(grid: pd.DataFrame) -> pd.DataFrame:
    """Where spaces separate the cells, a leading '#' is no cell, and 'T (K)' is one."""
    if grid.empty or grid.index[0] > 1:
        return grid
    top = grid.head(HEADER_SEARCH_ROWS).to_numpy(object)
    for row in top:
        joined = "\0".join(row).removeprefix("#\0")
        if not joined.startswith(("(", "[")):
            joined = re.sub("\0(?=[(\\[][^\\d])", " ", joined)
        cells = joined.split("\0")
        row[:] = cells + [""] * (len(row) - len(cells))
    rejoined = pd.DataFrame(top, grid.index[: len(top)], grid.columns, dtype="str")
    return pd.concat([rejoined, grid.iloc[len(top) :]])
