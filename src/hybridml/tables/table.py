"""A table's raw cells, with methods that parse a column as numbers or labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.tables import numbers
from hybridml.tables.headers import (
    make_missing_column_error,
    match_column,
    normalize_whitespace,
    split_unit,
)

SAMPLE_ROWS = 2_000
MissingValues = Sequence[float | str]


@dataclass
class Table:
    """`cells` is indexed by the row numbers that the user sees in their spreadsheet."""

    cells: pd.DataFrame
    units: dict[str, str] = field(default_factory=dict)  # from a units row
    decimal: str | None = None  # the decimal mark from data.decimal
    delimiter: str = ","
    # The decimal marks detected in each column so far. The chunks of a file share it.
    marks: dict[str, set[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # messages on skipped, merged or joined rows
    metadata: list[str] = field(default_factory=list)  # added columns, which are never features
    options: dict[str, Any] = field(default_factory=dict)  # a `TableOptions`, for the saved model

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Table":
        return cls(frame.set_axis([normalize_whitespace(name) for name in frame.columns], axis=1))

    @property
    def headers(self) -> list[str]:
        return self.cells.columns.tolist()

    def find_header(self, name: str, role: str) -> str:
        """The header that `name` means. `role` starts the error if there is none."""
        header = match_column(name, self.headers)
        if header is None:
            raise make_missing_column_error(name, self.headers, role)
        return header

    def has_column(self, name: str) -> bool:
        return match_column(name, self.headers) is not None

    def take(self, rows: np.ndarray) -> "Table":
        """The rows that a mask or an array of positions selects."""
        return replace(self, cells=self.cells.iloc[rows])

    def is_filled(self, header: str) -> np.ndarray:
        """A mask of the cells that are neither blank nor a word such as NaN or n/a."""
        column = self.cells[header]
        if column.dtype.kind != "O":
            return column.notna().to_numpy()
        text = column.astype("str").fillna("").str.strip().str.lower()
        return ~text.isin(numbers.MISSING_WORDS).to_numpy()

    def get_unit(self, header: str) -> str | None:
        return self.units.get(header) or split_unit(header)[1]

    def get_units(self, headers: list[str]) -> dict[str, str]:
        return {header: unit for header in headers if (unit := self.get_unit(header))}

    def read_labels(self, header: str, missing: MissingValues = ()) -> pd.Series:
        """The column as trimmed text, with '' for a missing cell."""
        column = self.cells[header]
        text = column.astype("str").fillna("").str.strip().str.normalize("NFC")
        if column.dtype.kind in "fO" and not isinstance(column.dtype, pd.StringDtype):
            text = text.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)  # a workbook's 3 is 3.0
        words = [value if isinstance(value, str) else f"{value:.15g}" for value in missing]
        return text.mask(text.isin(words), "") if words else text

    def read_numbers(self, header: str, missing: MissingValues = ()) -> np.ndarray:
        """The column as float64, with NaN for a cell that is missing, infinite or not a number."""
        column = self.cells[header]
        if column.dtype.kind in "fiub":
            values = column.to_numpy(float, copy=True, na_value=np.nan)
        elif isinstance(column.dtype, pd.StringDtype):
            values = self._parse_numbers(header, column)
        else:  # a workbook's column: numbers, with text among them
            cells = column.astype(object)
            is_number = cells.map(lambda cell: isinstance(cell, int | float | np.number))
            values = self._parse_numbers(header, cells.mask(is_number).astype("str"))
            values[is_number.to_numpy(bool)] = cells[is_number].to_numpy(float)
        values[np.isinf(values)] = np.nan
        if missing:
            values[np.isin(values, pd.to_numeric(list(missing), errors="coerce"))] = np.nan
        return values

    def is_numeric(self, header: str, missing: MissingValues = ()) -> bool:
        """Whether most of the filled cells are numbers, so that the others are invalid values."""
        if self.cells[header].dtype.kind in "fiub":
            return True
        column = self.cells[header].dropna()
        text = column.iloc[:: len(column) // SAMPLE_ROWS + 1].astype("str")
        if numbers.parse_plain_numbers(text) is not None:
            return True
        labels = Table(text.to_frame()).read_labels(header, missing)
        labels = labels[~labels.str.lower().isin(numbers.MISSING_WORDS)]
        readable = numbers.is_number(self._strip_percent(header, labels))
        censored = labels.str.fullmatch(numbers.CENSORED).sum() if readable.any() else 0
        return bool(2 * (readable.sum() + censored) >= len(labels))

    def find_censored(self, header: str) -> np.ndarray:
        """A mask of the cells that give a limit instead of a value, such as <0.5 or n.d."""
        if self.cells[header].dtype.kind in "fiub":
            return np.zeros(len(self.cells), bool)
        return self.read_labels(header).str.fullmatch(numbers.CENSORED).to_numpy(bool)

    def is_percentage(self, header: str) -> bool:
        """Whether the column is labelled as percentages, so that a cell of 12% means 12."""
        return "%" in header + self.units.get(header, "")

    def describe_invalid_cells(self, header: str, mask: np.ndarray) -> list[str]:
        """An error message for each cell of a numeric column that `mask` selects."""
        raw_cells = self.cells[header][mask].astype("str").fillna("").str.strip()
        return [
            f"'{header}' holds '{cell[:40]}', not a usable number"
            if cell
            else f"'{header}' is empty"
            for cell in raw_cells
        ]

    def normalize_numbers(self, headers: list[str], as_text: bool) -> pd.DataFrame:
        """The cells, with these numeric columns normalized for other programs.

        As text, only decimal commas change. Otherwise the columns become float64.
        """
        cells = self.cells.copy(deep=False)
        for header in headers:
            if not as_text:
                cells[header] = self.read_numbers(header)
            elif self._infer_decimal_mark(header) == "," and isinstance(
                cells[header].dtype, pd.StringDtype
            ):
                values = pd.Series(self.read_numbers(header), cells.index)
                plain = values.astype("str").str.removesuffix(".0")
                cells[header] = plain.where(values.notna(), cells[header])
        return cells

    def _strip_percent(self, header: str, text: pd.Series) -> pd.Series:
        return text.str.rstrip(" \u00a0%") if self.is_percentage(header) else text

    def _parse_numbers(self, header: str, text: pd.Series) -> np.ndarray:
        text = self._strip_percent(header, text)
        if (
            self._infer_decimal_mark(header) == "."
            and (values := numbers.parse_plain_numbers(text)) is not None
        ):
            return values
        values_by_mark = numbers.parse_with_each_mark(text)
        point, comma = values_by_mark.values()
        ambiguous = np.isfinite(point) & np.isfinite(comma) & (point != comma)
        values = np.where(np.isnan(point), comma, point)
        if ambiguous.any():
            self.marks[header] = self._detect_marks(header) | numbers.detect_decimal_marks(text)
            mark = self._infer_decimal_mark(header)
            if mark is None:
                row = int(ambiguous.argmax())
                raise InputError(
                    f"row {text.index[row]}, column '{header}': '{text.iloc[row]}' could be "
                    f"{point[row]:.15g} or {comma[row]:.15g}; set data.decimal (decimal, when "
                    f"predicting) to point or comma"
                )
            values[ambiguous] = values_by_mark[mark][ambiguous]
        return values

    def _infer_decimal_mark(self, header: str) -> str | None:
        """The decimal mark for cells like 1,234: that of the column, or else of the file."""
        if self.decimal:
            return self.decimal
        detected = self._detect_marks(header)
        if (
            not detected
            and self.delimiter != ";"
            and not self._sample_text(header).str.contains(",").any()
        ):
            return "," if self.decimal_marks == {","} else "."
        detected = detected or self.decimal_marks
        return next(iter(detected)) if len(detected) == 1 else None

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that occur unambiguously in any column."""
        return set().union(*map(self._detect_marks, self.headers))

    def _detect_marks(self, header: str) -> set[str]:
        if header not in self.marks:
            self.marks[header] = numbers.detect_decimal_marks(
                self._strip_percent(header, self._sample_text(header))
            )
        return self.marks[header]

    def _sample_text(self, header: str) -> pd.Series:
        """The column's first text cells."""
        head = self.cells.iloc[:SAMPLE_ROWS, self.headers.index(header)]
        if isinstance(head.dtype, pd.StringDtype):
            return head.dropna()
        return pd.Series([cell for cell in head if isinstance(cell, str)], dtype="str")
