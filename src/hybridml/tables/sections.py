"""Locates a table that follows a long preamble, or that other tables precede or follow."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.tables import numbers
from hybridml.tables.dates import DATE
from hybridml.tables.headers import normalize_name
from hybridml.tables.heading import STATUS, to_name_key
from hybridml.tables.statistics import as_text

PREAMBLE_ROWS = 2_000
HEADING_ROWS = 8  # a title, group names, the header, descriptions and units
SHORT_PREAMBLE_ROWS = 40
SCANNED_COLUMNS = 30
# The characters themselves: with \s or a \u escape, pandas would match row by row in Python.
SPACES, MINUS = " \t\r\n\u00a0\u2009\u202f", "\u2212"
# A number, a date, a time or a duration
VALUE = rf"[{SPACES}]*(?:['(]?[-+{MINUS}]?[.,]?\d[-+\d{SPACES}.,:/%')eEdD]*$|{DATE})"


def find_heading_start(grid: pd.DataFrame, expected: Sequence[str]) -> int:
    """The position from which to search for the header: 0, unless a long preamble precedes it."""
    top = grid.iloc[:PREAMBLE_ROWS, :SCANNED_COLUMNS]
    is_value, is_word = _classify_cells(top)
    value_counts, word_counts = is_value.sum(axis=1), is_word.sum(axis=1)
    if not value_counts.any():
        return 0
    expected_keys = set(map(to_name_key, expected))
    text_rows = np.flatnonzero(word_counts > value_counts)
    match_counts = [
        len(expected_keys & set(map(to_name_key, row))) for row in top.iloc[text_rows].values
    ]
    if max(match_counts, default=0):
        header = text_rows[np.argmax(match_counts)]
    else:  # the last row of words above the first rows with as many values as the last ones
        is_full = value_counts >= np.median(value_counts[value_counts > 0][-9:])
        start = (np.convolve(is_full, np.ones(3), "valid") == 3).argmax()
        header = start - 1
        if value_counts[header] or word_counts[header] < value_counts[start]:
            return 0
        if word_counts[0] >= (word_counts + value_counts)[start] > 2:
            return 0  # the first row is a complete header, and this one is a row of statuses
    earlier_values = np.flatnonzero(value_counts[: max(header, 0)])
    start = max(header - HEADING_ROWS, earlier_values[-1] + 1 if len(earlier_values) else 0)
    return int(start) if header > SHORT_PREAMBLE_ROWS else 0


class SectionReader:
    """Ends a table at the header of another one, or realigns the rows under a reordered header."""

    def __init__(self, names: list[str], body: pd.DataFrame, expected: Sequence[str]) -> None:
        """`names` has the header of each column of the sheet, and `body` the rows below it."""
        self.names = [normalize_name(name) for name in names]
        expected_keys = set(map(to_name_key, expected))
        self.required = {
            normalize_name(name) for name in names if to_name_key(name) in expected_keys
        }
        is_value, _ = _classify_cells(body.head(HEADING_ROWS))
        self.value_columns = np.flatnonzero(is_value.any(axis=0)).tolist()
        self.is_all_values = len(self.value_columns) >= np.count_nonzero(names)
        self.notes: list[str] = []

    def read(self, grids: Iterable[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """The chunks of the sheet, as far as they belong to this table."""
        sources: list[int] | None = None
        for grid in grids:
            parts, start = [], 0
            for first, header in self._find_headers(grid):
                names = [normalize_name(name) for name in as_text(grid.iloc[[header]]).iloc[0]]
                shared = (set(names) & set(self.names)) - {""}
                is_mostly_shared = 2 * len(shared) > len(set(self.names) - {""})
                parts.append(_reorder_columns(grid.iloc[start:first], sources))
                if not (is_mostly_shared and shared >= (self.required or set(self.names) - {""})):
                    self.notes.append(f"row {grid.index[header]} starts another table, not used")
                    yield pd.concat(parts)
                    return
                sources = [names.index(name) if name in shared else -1 for name in self.names]
                start = header + 1
            parts.append(_reorder_columns(grid.iloc[start:], sources))
            yield pd.concat(parts) if len(parts) > 1 else parts[0]

    def _find_headers(self, grid: pd.DataFrame) -> Iterator[tuple[int, int]]:
        """The positions of each header's first row, such as a title, and of the header itself."""
        rows = np.arange(len(grid) if self.value_columns else 0)
        for column in self.value_columns:
            if len(rows):
                rows = rows[~_classify_cells(grid.iloc[rows, [column]])[0][:, 0]]
        if not len(rows):
            return
        cells = as_text(grid.iloc[rows]).to_numpy()
        is_value, is_word = _classify_cells(grid.iloc[rows])
        is_title = (cells != "").sum(axis=1) <= 1
        is_candidate = (is_word.sum(axis=1) > 1) & ~is_value.any(axis=1)
        is_candidate &= is_word[:, self.value_columns].any(axis=1)
        for block in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows) > 1) + 1):
            for index in block[is_candidate[block]][:HEADING_ROWS]:
                first = index
                while first > block[0] and is_title[first - 1]:
                    first -= 1
                if self._is_header(grid, rows[index], cells[index], is_separated=first < index):
                    yield rows[first], rows[index]
                    break

    def _is_header(
        self, grid: pd.DataFrame, row: int, cells: np.ndarray, is_separated: bool
    ) -> bool:
        """Whether a row of words names columns, unlike a row whose sensors report statuses."""
        words = [word for word in cells if word]
        shared_count = len({normalize_name(word) for word in words} & set(self.names))
        if shared_count > 1 or (shared_count and is_separated):
            return True
        is_status = any(
            STATUS.match(word)
            or word.lower() in numbers.MISSING_WORDS
            or re.fullmatch(numbers.CENSORED, word)
            for word in words
        )
        following = _classify_cells(grid.iloc[row + 1 : row + HEADING_ROWS])[0]
        if is_status or len(set(words)) < len(words) or following.any(axis=1).sum() < 2:
            return False
        if not (is_separated or shared_count) and self.is_all_values:
            raise InputError(
                f"row {grid.index[row]} holds only words ({', '.join(words[:3])}); if it is the "
                f"header of another table, insert a blank row above it, and otherwise delete it"
            )
        return is_separated or bool(shared_count)


def _classify_cells(grid: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the cells that are values, and of the other filled cells."""
    cells = pd.concat([column for _, column in grid.astype("str").items()]).fillna("")
    shape = grid.shape[::-1]
    is_value = cells.str.contains(f"^(?:{VALUE})").to_numpy(bool).reshape(shape).T
    is_filled = (cells.str.strip() != "").to_numpy(bool).reshape(shape).T
    return is_value, is_filled & ~is_value


def _reorder_columns(grid: pd.DataFrame, sources: list[int] | None) -> pd.DataFrame:
    """Column i of the result is column `sources[i]` of `grid`, or blank for -1."""
    if sources is None:
        return grid
    columns = [grid.iloc[:, max(source, 0)] for source in sources]
    columns = [
        c if source >= 0 else c.mask(np.ones(len(c), bool), "")
        for c, source in zip(columns, sources, strict=True)
    ]
    return pd.concat(columns, axis=1).set_axis(grid.columns, axis=1)
