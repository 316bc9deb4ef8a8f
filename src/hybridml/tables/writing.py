"""Writes tables so that a spreadsheet shows users' text as text, and never runs it."""

import codecs
import csv
import io
import shutil
from collections.abc import Iterable
from datetime import datetime
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hybridml.errors import InputError
from hybridml.files import replace_atomically

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
EXCEL_ROWS = 1_048_575
FORMULA_START = r"^(?:[\t\r]|\s*[=+\-@])"
SIGNED_NUMBER = r"^\s*[+-]?[\d.,' ]*(?:[eE][+-]?\d+)?\s*$"  # a signed number, or a lone dash


def write_table(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    """Write CSV, TSV, xlsx or Parquet, by the extension. The file appears whole or not at all."""
    suffix = path.suffix.lower()
    if suffix not in (*TEXT_SUFFIXES, ".xlsx", ".parquet", ".pq"):
        raise InputError(f"cannot write {path}: end the name in .csv, .tsv, .xlsx or .parquet")
    with replace_atomically(path) as temporary_path:
        if suffix == ".xlsx":
            _write_workbook(pd.concat(chunks), temporary_path)
        elif suffix in (".parquet", ".pq"):
            _write_parquet(chunks, temporary_path)
        else:
            _write_text(chunks, temporary_path, "\t" if suffix == ".tsv" else ",")


def escape_formulas(text: pa.Array) -> pa.Array:
    """Put an apostrophe before text that starts like a formula, unless it is just a number."""
    needs_escape = pc.match_substring_regex(text, FORMULA_START)
    if not pc.any(needs_escape).as_py():
        return text
    needs_escape = pc.and_not(needs_escape, pc.match_substring_regex(text, SIGNED_NUMBER))
    return pc.if_else(needs_escape, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def _format_csv_fields(column: pd.Series, delimiter: str) -> pa.Array:
    """A column as CSV fields, quoted only where they must be."""
    if column.dtype.kind in "fiu":
        return pa.array(column).cast(pa.string()).fill_null("")
    cells = column.astype("str")
    if column.dtype == object:
        cells = cells.mask(
            column.map(lambda cell: isinstance(cell, float)), cells.str.removesuffix(".0")
        )
    text = escape_formulas(pa.array(cells).cast(pa.string()).fill_null(""))
    needs_quotes = pc.match_substring_regex(text, f'["\r\n{delimiter}]')
    if not pc.any(needs_quotes).as_py():
        return text
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)


def _write_text(chunks: Iterable[pd.DataFrame], path: Path, delimiter: str) -> None:
    remaining = iter(chunks)
    first = next(remaining)
    headers = escape_formulas(pa.array(map(str, first.columns), pa.string())).to_pylist()
    is_ascii = "".join(headers).isascii()
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerow(headers)
        for chunk in chain([first], remaining):
            fields = [_format_csv_fields(column, delimiter) for _, column in chunk.items()]
            lines = pc.binary_join_element_wise(*fields, delimiter).to_pylist()
            file.write(text := "\n".join([*lines, ""]))
            is_ascii &= text.isascii()
    if not is_ascii:  # Excel then needs the byte-order mark, which other programs dislike
        with (
            replace_atomically(path) as marked,
            marked.open("wb") as copy,
            path.open("rb") as plain,
        ):
            copy.write(codecs.BOM_UTF8)
            shutil.copyfileobj(plain, copy)


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) > EXCEL_ROWS:
        raise InputError(f"a sheet holds at most {EXCEL_ROWS:,} rows; write .csv or .parquet")
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "MO" and not isinstance(column.dtype, pd.StringDtype):
            # A sheet has no time zones, and text preserves the offset.
            cells = [c.isoformat(" ") if getattr(c, "tzinfo", None) else c for c in column]
            frame.isetitem(position, np.array(pd.Series(cells, dtype=object)))
    # In memory, since XlsxWriter would wrap the OSError of a full disk.
    options = {"strings_to_formulas": False, "strings_to_urls": False, "in_memory": True}
    book = io.BytesIO()
    frame.to_excel(book, index=False, engine="xlsxwriter", engine_kwargs={"options": options})
    path.write_bytes(book.getbuffer())


def _write_parquet(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow.parquet as pq

    tables = map(_as_arrow, chunks)
    first = next(tables)
    schema = pa.schema([(field.name, _widen_type(field.type)) for field in first.schema])
    with pq.ParquetWriter(path, schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(schema))


def _as_arrow(frame: pd.DataFrame) -> pa.Table:
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"Parquet cannot hold two columns named '{name}'; write .csv or .xlsx")
    arrays = {}
    for name, column in frame.items():
        if column.dtype == object:  # as a workbook gives it, with '' for an empty cell
            column = column.mask(column.map(lambda cell: isinstance(cell, str) and not cell))
            kind = pd.api.types.infer_dtype(column)
            if kind == "date" and any(isinstance(cell, datetime) for cell in column):
                column = pd.to_datetime(column)  # midnight comes as a date
            elif kind in ("mixed", "mixed-integer"):
                column = column.astype("str")
        arrays[str(name)] = pa.array(column, from_pandas=True)
    return pa.table(arrays)


def _widen_type(kind: pa.DataType) -> pa.DataType:
    """A type that also holds the values of later chunks."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _widen_type(kind.value_type))
    return pa.large_string() if pa.types.is_null(kind) else kind
