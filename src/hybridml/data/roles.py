"""Infers each column's role from its cells and, where those are inconclusive, from its name."""

from collections import Counter
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from hybridml.config import limits
from hybridml.tables.dates import contains_dates, format_compact_dates
from hybridml.tables.headers import normalize_name, split_unit, split_words
from hybridml.tables.measurements import KNOWN_AT_COLUMN
from hybridml.tables.table import MissingValues, Table
from hybridml.tables.units import score_unit_likeness

GROUP_WORDS = {"batch", "run", "lot", "mix", "experiment", "campaign", "group", "source", "series"}
DATE_WORDS = {"date", "datetime", "timestamp", "year"}
DURATION_WORDS = {"time", "age", "hour", "hours", "day", "days", "cycle", "cycles"}
IDENTIFIER_WORDS = {"id", "index", "serial", "unnamed", "tag"}
COUNTER_WORDS = {"no", "nr", "num", "number", "row", "record", "sample", "column"}
COUNT_UNITS = {"", "-", "1", "no", "no.", "nr", "rn", "rec", "count", "index", "id"}
SPLIT_LABELS = {"train", "test"}
SAMPLE_ROWS = 20_000
MAX_NUMBERED_LABELS = 8
MIN_COUNTED_ROWS = 10
# An empty feature cell excludes its row, and a sparse text column usually holds comments.
MAX_EMPTY_SHARE_OF_NUMBERS = 0.5
MAX_EMPTY_SHARE_OF_TEXT = 0.2

Kind = Literal[
    "number", "category", "identifier", "group", "time", "split", "empty", "sparse", "repeated"
]


class Role(NamedTuple):
    """What a column is, and the evidence as a clause, such as "it is empty"."""

    kind: Kind
    reason: str

    @property
    def is_feature(self) -> bool:
        return self.kind in ("number", "category")


NUMBER = Role("number", "it holds numbers")
COUNTER = Role("identifier", "it looks like an identifier, since it counts the rows")
GROUP = Role("group", "it looks like the label of a batch or an experiment")
TIME = Role("time", "it holds dates")


def infer_column_roles(
    table: Table, missing: MissingValues = (), rows: np.ndarray | None = None
) -> dict[str, Role]:
    """Each column's role, by header.

    Parameters
    ----------
    table : Table
    missing : sequence of float or str
        The codes that stand for no reading.
    rows : ndarray of bool, optional
        The rows in which a feature needs a value: those with a target. By default, all.
    """
    head = table.take(np.arange(min(len(table.cells), 20)))
    unique_headers = table.cells.columns.drop_duplicates(keep=False)
    has_dates = any(
        not head.is_numeric(h) and contains_dates(head.read_labels(h)) for h in unique_headers
    )
    roles = {
        header: _infer_role(table, header, missing, rows, has_dates)
        if count == 1
        else Role("repeated", f"it is the name of {count} columns; rename those that you need")
        for header, count in Counter(table.headers).items()
    }
    for header in table.metadata:
        roles[header] = TIME if header == KNOWN_AT_COLUMN else GROUP
    if sum(role.is_feature for role in roles.values()) < 2:
        # If it is the only possible feature, a column in steps of 1 is the varied input.
        roles |= {
            h: NUMBER for h, role in roles.items() if role == COUNTER and not _is_identifier_name(h)
        }
    return roles


def describe_mixed_values(table: Table, header: str) -> str | None:
    """An error message if a text column holds values such as '12 %' instead of labels."""
    labels = table.read_labels(header).drop_duplicates()
    readings = labels[labels.str.fullmatch(r"[<>~$€]?\s*[+-]?\d[\d.,]*\s*\D{0,8}")]
    if len(readings) <= MAX_NUMBERED_LABELS:
        return None
    return (
        f"'{header}' mixes numbers and text, as in '{readings.iloc[0]}' (row "
        f"{readings.index[0]}): move a unit to the header, list a code for no reading in "
        f"data.missing_values, or list the column in data.categorical"
    )


def _infer_role(
    table: Table, header: str, missing: MissingValues, rows: np.ndarray | None, has_dates: bool
) -> Role:
    numeric = table.is_numeric(header, missing)
    column = replace(table, cells=table.cells[[header]], decimal=table.decimal or ".", marks={})
    step = len(table.cells) // SAMPLE_ROWS + 1
    sample = replace(column, cells=column.cells.iloc[::step])
    if numeric:
        values = column.read_numbers(header, missing)
        empty, max_empty_share = np.isnan(values), MAX_EMPTY_SHARE_OF_NUMBERS
    else:
        empty = (column.read_labels(header, missing) == "").to_numpy()
        max_empty_share = MAX_EMPTY_SHARE_OF_TEXT
    if empty.all():
        return Role("empty", "it is empty")
    if numeric:
        role = _infer_numeric_role(sample, header, values[~empty], has_dates)
    else:
        labels = sample.read_labels(header, missing)
        role = _infer_text_role(column, header, labels[labels != ""])
    empty = empty if rows is None else empty[rows]
    if role.kind not in ("split", "time") and empty.sum() > max_empty_share * len(empty):
        return Role("sparse", f"it has no value in {empty.sum():,} of {len(empty):,} rows")
    return role


def _infer_text_role(table: Table, header: str, labels: pd.Series) -> Role:
    if set(labels.str.lower()) <= SPLIT_LABELS:
        return Role("split", "it marks the training and test rows")
    if contains_dates(labels):
        return TIME
    if labels.str.fullmatch(r"(?i)\d\d?(:\d\d|[:.]\d\d[:.]\d\d)(\.\d+)?\s*([ap]m)?").mean() > 0.5:
        return Role("identifier", "it holds times of day")
    count = labels.nunique()
    repeats = count <= len(labels) / 2
    if repeats and split_words(header) & (GROUP_WORDS | {"id"}):
        return GROUP
    if message := describe_mixed_values(table, header):
        return Role("identifier", message.replace(f"'{header}'", "it", 1))
    if not repeats:
        return Role("identifier", "it looks like an identifier, since few of its labels repeat")
    if count > limits.MAX_CATEGORIES:
        return Role("identifier", f"it has more than {limits.MAX_CATEGORIES} different labels")
    return Role("category", f"it holds {count} labels")


def _infer_numeric_role(sample: Table, header: str, values: np.ndarray, has_dates: bool) -> Role:
    words = split_words(split_unit(header)[0])
    if words & DATE_WORDS and words <= DATE_WORDS | {"time", "utc"} and values.min() > 1800:
        return TIME
    if not sample.get_unit(header) and format_compact_dates(values) is not None:
        return TIME
    if (values % 1).any() or values.min() < 0:
        return NUMBER
    has_identifier_name = _is_identifier_name(header)
    if has_identifier_name and len(np.unique(values)) <= len(values) / 2:
        # A name alone is not enough: 'ID' may be an inner diameter.
        return GROUP if words & (GROUP_WORDS | {"id"}) and words != {"id"} else NUMBER
    # Under an identifier's name, a reordered or subsampled counter is accepted too.
    steps = np.diff(np.sort(values) if has_identifier_name else values)
    if has_identifier_name and len(steps) > 1 and (steps > 0).all() and np.median(steps) == 1:
        return COUNTER
    if not words & DURATION_WORDS and _is_row_counter(values, has_dates):
        unit = sample.get_unit(header)
        if not unit or normalize_name(unit) in COUNT_UNITS or score_unit_likeness(unit) == 0:
            return COUNTER
    if has_identifier_name and (words - COUNTER_WORDS or (np.diff(values) > 0).all()):
        return Role("identifier", "it looks like an identifier, by its name and whole numbers")
    if sample.read_labels(header).str.fullmatch(r"0\d+").any():
        return Role("identifier", "it looks like an identifier, since it has leading zeros")
    return NUMBER


def _is_row_counter(values: np.ndarray, has_dates: bool) -> bool:
    """Whether whole numbers count the rows, even if these were reversed, thinned or shuffled.

    A varied setting can rise in larger steps too, so those count only in a log with dates.
    """
    if len(values) < MIN_COUNTED_ROWS:
        return False
    steps = np.diff(values)
    steps = steps * np.sign(np.median(steps))
    if (steps == 1).mean() > 0.9:
        return True
    is_monotonic = (steps > 0).mean() > 0.98  # a logger's counter restarts now and then
    if is_monotonic and (has_dates or np.median(steps) == 1):
        return True
    return len(values) >= 3 * MIN_COUNTED_ROWS and (np.diff(np.sort(values)) == 1).mean() > 0.95


def _is_identifier_name(header: str) -> bool:
    words = {word for word in split_words(header) if not word.isdigit()}
    return words <= GROUP_WORDS | COUNTER_WORDS | IDENTIFIER_WORDS or (
        "id" in words and header.lower().endswith("id")
    )
