"""Reads the columns that a model needs out of a table, and says what is wrong with each row."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hybridml.data.messages import RowMessages
from hybridml.errors import InputError
from hybridml.parts import Part
from hybridml.tables.headers import (
    is_difference_name,
    make_missing_column_error,
    match_column,
    normalize_name,
    split_unit,
)
from hybridml.tables.table import Table
from hybridml.tables.units import compute_conversion, describe_ambiguity


class Inputs(Part, tag="inputs"):
    """The columns that a model reads, as the training table had them."""

    numeric: list[str]
    text: list[str]
    units: dict[str, str]
    missing_values: list[float | str]
    order: Sequence[str] = ()  # of all columns, as data.features and then the mechanism read them
    optional: Sequence[str] = ()  # numeric columns in which a blank cell is no error
    table_options: dict[str, Any] | None = None  # a `TableOptions`, for `predict`
    events: Sequence[str] = ()  # optional columns in which a blank is 0, so that text is refused

    @property
    def required_numeric(self) -> list[str]:
        return [column for column in self.numeric if column not in self.optional]

    @property
    def columns(self) -> list[str]:
        return self.numeric + self.text

    def read(self, table: Table) -> tuple[pd.DataFrame, RowMessages]:
        """The columns in the training table's names and units, and each row's errors."""
        columns, errors = self.read_columns(table)
        return pd.DataFrame(columns, copy=False).set_axis(table.cells.index), errors

    def read_columns(self, table: Table) -> tuple[dict[str, Any], RowMessages]:
        """As `read`, with a new array for each number column and a Series for each text column."""
        errors = RowMessages(len(table.cells))
        clean: dict[str, Any] = {}
        for column in self.numeric:
            header = self.find(column, table)
            values = table.read_numbers(header, self.missing_values)
            if column not in self.optional and (bad := np.isnan(values)).any():
                errors.add(bad, table.describe_invalid_cells(header, bad))
            elif column in self.events:
                bad = (
                    np.isnan(values)
                    & (table.read_labels(header, self.missing_values) != "").to_numpy()
                )
                if bad.any():
                    row = table.cells.index[bad][0]
                    complaint = table.describe_invalid_cells(header, bad)[0]
                    raise InputError(f"row {row}: {complaint}; leave the cell blank for no event")
            scale, offset = self.get_conversion(column, header, table)
            clean[column] = values if (scale, offset) == (1, 0) else values * scale + offset
        for column in self.text:
            header = self.find(column, table)
            labels = table.read_labels(header, self.missing_values)
            errors.add((labels == "").to_numpy(), f"'{header}' is empty")
            clean[column] = labels.reset_index(drop=True)
        return clean, errors

    def describe_conversions(self, table: Table) -> list[str]:
        """A sentence for each column that `read` converts from another unit, with the factor."""
        sentences = []
        for column in self.numeric:
            header = self.find(column, table)
            scale, offset = self.get_conversion(column, header, table)
            if (scale, offset) != (1, 0):
                sentences.append(
                    f"'{header}' is converted from {table.get_unit(header)} to "
                    f"{self.units[column]}: multiplied by {scale:.7g}"
                    + (f", then {offset:.7g} is added." if offset else ".")
                )
        return sentences

    def find(self, column: str, table: Table) -> str:
        """The header under which another table has one of these columns."""
        if table.cells.columns.is_unique and column in table.cells.columns:
            return column
        # Another input's own header is taken: a model that reads T and t must not use one twice.
        free = [
            header for header in table.headers if header == column or header not in self.columns
        ]
        header = match_column(column, free)
        if header is None:
            header = match_column(split_unit(column)[0], free)
            if header and not table.get_unit(header):
                raise InputError(
                    f"the model reads '{column}'; add that unit to the header '{header}'"
                )
        if header is None:
            raise make_missing_column_error(column, table.headers, "the model's inputs")
        return header

    def get_conversion(self, column: str, header: str, table: Table) -> tuple[float, float]:
        """The scale and offset that take a table's column to the training unit."""
        unit, trained = table.get_unit(header), self.units.get(column)
        # Brackets that the training header had too say nothing new: 'P (abs)' holds no unit.
        if unit is None or trained is None or unit in (trained, split_unit(column)[1]):
            return 1, 0
        if affine := compute_conversion(unit, trained, difference=is_difference_name(column)):
            return affine
        if normalize_name(unit) in (
            normalize_name(trained),
            normalize_name(split_unit(column)[1] or ""),
        ):
            return 1, 0  # the same header in another letter case
        raise InputError(
            f"'{header}' is in {unit}, which does not convert to the model's {trained}"
            + describe_ambiguity(unit, trained)
        )


def drop_duplicates(columns: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(columns))
