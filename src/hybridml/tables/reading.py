"""Reads CSV, TSV, Excel and Parquet files as tables, whole or in chunks."""

import csv
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.tables.table import Table

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
CHUNK_ROWS = 65_536
DECIMAL_MARKS = {"point": ".", "comma": ",", None: None}


@dataclass(frozen=True)
class Source:
    """A file and its read options. An option that is None is detected from the file."""

    path: Path
    sheet: str | int | None = None
    decimal: str | None = None  # "point" or "comma"
    encoding: str | None = None
    delimiter: str | None = None  # one character, or its name
    header: int | Sequence[int] | None = None  # row numbers, as a spreadsheet shows them

    @property
    def header_rows(self) -> list[int]:
        return [self.header] if isinstance(self.header, int) else list(self.header or [])


def read_table(source: Source, expected: Sequence[str] = ()) -> Table:
    """The whole table. `expected` names some of its columns, which helps to find the header."""
    chunks, rows = [], 0
    for chunk in read_chunks(source, expected):
        chunks.append(chunk)
        rows += len(chunk.cells)
        if rows > limits.MAX_TRAINING_ROWS:
            raise InputError(f"{source.path} has more than {limits.MAX_TRAINING_ROWS:,} rows")
    return replace(chunks[-1], cells=pd.concat([chunk.cells for chunk in chunks]))


def read_chunks(source: Source, expected: Sequence[str] = ()) -> Iterator[Table]:
    """The table in one or more pieces of bounded size. A workbook comes as one."""
    path = source.path
    limits.check_file(path)
    suffix = path.suffix.lower()
    read = (
        _read_parquet
        if suffix in PARQUET
        else _read_workbook
        if suffix in WORKBOOKS
        else _read_text
    )
    marks: dict[str, set[str]] = {}
    try:
        for table in read(source, expected):
            yield replace(table, decimal=DECIMAL_MARKS[source.decimal], marks=marks)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in the expected encoding ({error}); "
            f"set data.encoding (encoding, when predicting), such as cp1252"
        ) from None
    except (
        ValueError,
        LookupError,
        OSError,
        csv.Error,
        zipfile.BadZipFile,
        pa.ArrowException,
    ) as e:
        raise InputError(f"{path} cannot be read as a table: {str(e).strip()}") from None


def _read_text(source: Source, expected: Sequence[str]) -> Iterator[Table]:
    from hybridml.tables.delimited import read_delimited

    return read_delimited(
        source.path,
        expected,
        source.header_rows,
        encoding=source.encoding,
        delimiter=source.delimiter,
        chunk_rows=CHUNK_ROWS,
    )


def _read_workbook(source: Source, expected: Sequence[str]) -> Iterator[Table]:
    from hybridml.tables.workbooks import read_workbook

    yield read_workbook(source.path, source.sheet, expected, source.header_rows)


def _read_parquet(source: Source, _expected: Sequence[str]) -> Iterator[Table]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(source.path, pre_buffer=False, buffer_size=2**20) as file:
        if file.metadata.num_columns > limits.MAX_COLUMNS:
            raise InputError(f"a table may have at most {limits.MAX_COLUMNS:,} columns")
        batches = file.iter_batches(CHUNK_ROWS) if file.metadata.num_rows else [file.read()]
        # pandas stores an evenly spaced index as a description, and an unnamed one under a code.
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        ranges = [index for index in indexes if isinstance(index, dict) and index["name"]]
        names = {} if "index" in file.schema_arrow.names else {"__index_level_0__": "index"}
        start = 0
        for batch in batches:
            frame = batch.to_pandas(ignore_metadata=True, types_mapper=_select_stable_dtype)
            rows = np.arange(start, start := start + len(frame))
            for index in ranges:
                if index["name"] not in frame:
                    frame.insert(0, index["name"], index["start"] + index["step"] * rows)
            yield Table.from_frame(frame.rename(columns=names).set_axis(rows + 1))


def _select_stable_dtype(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
    """The Arrow dtype where the pandas dtype would depend on the values, and vary by chunk."""
    type_tests = (pa.types.is_floating, pa.types.is_timestamp, pa.types.is_dictionary)
    is_text = arrow_type in (pa.string(), pa.large_string(), pa.null())
    return (
        None
        if is_text or any(test(arrow_type) for test in type_tests)
        else pd.ArrowDtype(arrow_type)
    )
