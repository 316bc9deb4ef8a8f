"""`data.where`: the condition under which a row counts as normal operation."""

import re
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.config.data import Data
from hybridml.config.unknowns import NAME
from hybridml.data.inputs import Inputs, drop_duplicates
from hybridml.data.messages import RowMessages
from hybridml.data.timestamps import Timestamps
from hybridml.errors import InputError
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.text import quote_name
from hybridml.physics.mechanisms.formula import Formula
from hybridml.tables.labels import find_label_indices
from hybridml.tables.table import MissingValues, Table

KEY = "data.where"
ALL_ROWS = "all"  # as `data.where`, it turns the detection of stops off
# A quoted name matches too, so that the quotation marks inside it are skipped.
LABEL_TEST = re.compile(rf"""({NAME})(?:\s*([=!]=)\s*("[^"]*"|'[^']*'))?""")


class Condition(Part, tag="condition"):
    """A formula that is non-zero on the rows that meet it."""

    text: str
    formula: Formula  # reads an indicator in place of each comparison with a label
    inputs: Inputs
    labels: dict[str, list[str]]  # the column and the label of each indicator, by its name

    @classmethod
    def from_table(cls, table: Table, text: str, missing_values: MissingValues) -> Self:
        labels: dict[str, list[str]] = {}

        def replace_label_test(match: re.Match[str]) -> str:
            name, operator, label = match.groups()
            if not operator:
                return name
            header = table.find_header(Expression(name).symbols[0], KEY)
            labels[indicator := f"{header}={label}"] = [header, label[1:-1].strip()]
            return f"({quote_name(indicator)} {operator} 1)"

        source = (
            quote_name(text) if table.has_column(text) else LABEL_TEST.sub(replace_label_test, text)
        )
        expression = Expression(source)
        if expression.learned or expression.windows or not expression.symbols:
            raise InputError(
                f"{KEY}={text} must be a condition on a row's columns, such as 'feed > 50', "
                f"without learn, lag or mean; or '{ALL_ROWS}'"
            )
        bindings = {x: x if x in labels else table.find_header(x, KEY) for x in expression.symbols}
        numeric = drop_duplicates(header for header in bindings.values() if header not in labels)
        for header in numeric:
            if not table.is_numeric(header, missing_values):
                raise InputError(
                    f"{KEY}: '{header}' holds text; compare it with a label in quotation marks, "
                    f'as in state == "running"'
                )
        text_columns = drop_duplicates(header for header, _ in labels.values())
        inputs = Inputs(numeric, text_columns, table.get_units(numeric), list(missing_values))
        return cls(text, Formula(source, bindings, {}), inputs, labels)

    def forward(self, values: Values) -> Tensor:
        """(rows,): non-zero where the condition is met, and NaN where it reads a blank."""
        return self.formula.forward(values)

    def evaluate_table(self, table: Table) -> np.ndarray:
        """As `forward`, on the table's cells in the training units."""
        try:
            frame = self.inputs.read(table)[0]
        except InputError as error:
            raise InputError(f"{KEY} is {self.text}: {error}") from None
        values = {name: frame[name].to_numpy() for name in self.inputs.numeric}
        for name, (header, label) in self.labels.items():
            values[name] = compare_labels(frame[header], label)
        return self.forward({name: torch.tensor(x) for name, x in values.items()}).numpy()

    def describe_rows(self, results: np.ndarray) -> np.ndarray:
        """The note for each excluded row, from its result of `forward`."""
        notes = [f"{KEY} is not met: {self.text}", f"{KEY} reads a blank: {self.text}"]
        return np.array(notes, object)[np.isnan(results).astype(int)]

    def match_notes(self, notes: pd.Series) -> np.ndarray:
        """The mask of the notes that say that the row does not meet the condition."""
        return notes.str.contains(self.describe_rows(np.zeros(1))[0], regex=False).to_numpy(bool)


def compare_labels(cells: pd.Series, label: str) -> np.ndarray:
    """(rows,): 1 where the cell is `label`, 0 where it is another label, and NaN where blank."""
    return np.where(cells == "", np.nan, find_label_indices(cells, [label]) == 0)


def read_condition(
    table: Table, data: Data, stamps: Timestamps, has_history: bool, errors: RowMessages
) -> tuple[Condition | None, np.ndarray]:
    """`data.where`, and the mask of the rows that it excludes, which are added to `errors`."""
    if data.where is None or (data.where == ALL_ROWS and not table.has_column(ALL_ROWS)):
        return None, np.zeros(len(table.cells), bool)
    condition = Condition.from_table(table, data.where, data.missing_values)
    targets = {table.find_header(name, "data.target") for name in data.target or []}
    if read_targets := sorted(targets & {*condition.inputs.columns}):
        raise InputError(f"{KEY} reads the target '{read_targets[0]}', which new rows will lack")
    results = condition.evaluate_table(table)
    filled = results.copy()
    for rows in stamps.sequences if has_history or stamps.continuous else []:
        if np.isnan(results[rows]).any():  # a blank takes the result of the previous row
            filled[rows] = pd.Series(results[rows]).ffill().fillna(0)
    is_excluded = (filled == 0) | np.isnan(filled)
    if is_excluded.all():
        raise InputError(f"no row meets {KEY}: {condition.text}")
    errors.add(is_excluded, condition.describe_rows(results[is_excluded]).tolist())
    return condition, is_excluded


def describe_exclusion(condition: Condition, is_excluded: np.ndarray, is_detected: bool) -> str:
    count = f"{is_excluded.sum():,} of {len(is_excluded):,} rows"
    if not is_detected:
        return f"{KEY} excludes {count}, which do not meet {condition.text}"
    return (
        f"the training rows include stops, so {KEY} is taken to be '{condition.text}', which "
        f"excludes {count}; set it to another condition, or to {ALL_ROWS} to use every row"
    )
