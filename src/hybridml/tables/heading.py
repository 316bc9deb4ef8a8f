"""Reads the rows above a table's data: a title, the header, descriptions and units."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.tables import numbers
from hybridml.tables.dates import DATE
from hybridml.tables.headers import normalize_name, normalize_whitespace, split_unit
from hybridml.tables.labels import ESCAPE
from hybridml.tables.units import score_unit_likeness

COMMENT_MARK = re.compile(r"^#+\s+(?!of\b)|^#+(?=[^\W\d])")
# A logger's aggregation keywords, and a historian's status messages for a missing value.
PROCESSING = {"avg", "average", "smp", "sample", "min", "max", "tot", "std", "wvc", "tmx", "tmn"}
STATUS = re.compile(
    r"(?i)#|\[-\d|(err|bad\b|i/o|no (data|sample|result)|(scan )?off(line)?$|inf$)"
    r"|.*(timeout|shut|fail(ed)?$|(over|under|of) ?range)"
)
MIN_UNIT_SHARE = 1 / 3  # plant-specific units are not recognized


class Heading(NamedTuple):
    """The parsed rows above the data. Rows are numbered as a spreadsheet shows them."""

    names: list[str]  # one for each column of the sheet; '' where there is none
    units: list[str]  # likewise
    last_row: int
    header_row: int
    skipped_rows: list[int]  # those under the header that are neither units nor data


def read_heading(top: pd.DataFrame, expected: Sequence[str], header: Sequence[int]) -> Heading:
    """The heading among a sheet's first rows, which are trimmed text without the blank rows.

    `expected` holds column names that the caller knows of, and `header` the user's row numbers.
    """
    sheet = _TopRows(top)
    if empty_rows := [row for row in header if row not in top.index]:
        raise InputError(
            f"data.header (header, for predict and init): row {empty_rows[0]} is empty"
        )
    rows = sorted(top.index.get_indexer(pd.Index(header)).tolist()) or sheet.find_header_rows(
        expected
    )
    if len(rows) > 1 and sheet.compute_unit_share(rows[-1], rows[-2]) > 0.5:
        rows.pop()
    names = sheet.join_names(rows)

    last = rows[-1]
    while sheet.is_caption(last + 1, rows[-1]):
        last += 1
    shares = {row: sheet.compute_unit_share(row, rows[-1]) for row in range(rows[-1] + 1, last + 1)}
    best = max(shares, key=shares.__getitem__, default=None)
    units = [""] * len(names)
    if best is not None and shares[best] >= MIN_UNIT_SHARE:
        del shares[best]
        for i, cell in enumerate(sheet.cells[best]):
            unit = re.sub(r"^[(\[](.*)[)\]]$", r"\1", cell).strip()
            if unit not in ("-", names[i]) and (sheet.numeric[i] or not sheet.used[i]):
                units[i] = unit
    skipped = top.index[list(shares)].tolist()
    return Heading(names, units, int(top.index[last]), int(top.index[rows[-1]]), skipped)


def to_name_key(name: object) -> str:
    """A column's name without its unit, letter case and spaces; a workbook's 1.0 is 1."""
    return normalize_name(split_unit(normalize_whitespace(name))[0]).removesuffix(".0")


class _TopRows:
    """A sheet's first rows. Rows are positions here, and the lower half is taken to be data."""

    def __init__(self, top: pd.DataFrame) -> None:
        self.cells = top.to_numpy()
        flat = pd.Series(self.cells.ravel(), dtype="str")
        self.is_number = numbers.is_number(flat.str.rstrip(" %")).reshape(top.shape)
        filled = self.cells != ""
        self.is_word = filled & ~self.is_number
        half = len(top) // 2
        self.used = np.asarray(filled[half:].any(axis=0))
        self.numeric = np.asarray(self.is_number[half:].any(axis=0))

    def find_header_rows(self, expected: Sequence[str]) -> list[int]:
        """The first row with the most expected names and words, and any that completes it."""
        expected_keys = set(map(to_name_key, expected))
        numbered_row = self._find_numbered_header(expected_keys)
        if not self.is_word.any() and numbered_row is None:
            raise InputError("the table has no header row: put the column names above the numbers")

        def score_row(row: int) -> tuple[int, bool, int]:
            is_numbered = row == numbered_row
            words = self.cells[row][self.cells[row] != "" if is_numbered else self.is_word[row]]
            match_count = len(expected_keys & set(map(to_name_key, words)))
            return match_count, is_numbered, len(words) - self.is_number[row].sum()

        best = max(range(len(self.cells)), key=score_row)
        for row in range(best - 3):  # of two tables with the expected names, the first one counts
            has_data = self.is_number[row + 2 : row + 4].any(axis=1).all()
            has_data &= not self.is_number[row].any() and self.is_number[best - 4 : best].any()
            if 0 < score_row(best)[0] == score_row(row)[0] and score_row(row)[2] > 1 and has_data:
                return [row]
        if not score_row(best)[0] and self.is_word[best][~self.used].any():
            # Words beside the data are a title's, if a later row has just one word a column.
            aligned_rows = np.flatnonzero((self.is_word == self.used).all(axis=1))
            for row in aligned_rows[aligned_rows > best][:1].tolist():
                if self.is_caption(row, best) and self.compute_unit_share(row, best) <= 0.5:
                    best = row
        if not self._has_unique_names([best]):
            for upper in (best, best - 1):
                if (
                    upper >= 0
                    and self._is_group_header(upper)
                    and self._has_unique_names([upper, upper + 1])
                ):
                    return [upper, upper + 1]
        return [best]

    def _find_numbered_header(self, expected_keys: set[str]) -> int | None:
        """The first row with several numbers, if they are column names such as 1, 2, 3 or 400."""
        row = int((self.is_number.sum(axis=1) > 1).argmax())
        cells = self.cells[row]
        values = pd.to_numeric(cells[self.is_number[row]], errors="coerce")
        if len(values) < 2 or not (np.diff(values) > 0).all():
            return None
        is_counting = values[0] in (0, 1) and (np.diff(values) == 1).all()
        is_expected = not expected_keys.isdisjoint(map(to_name_key, cells[self.is_number[row]]))
        words = cells[self.is_word[row] & self.numeric]
        has_label = any(
            not STATUS.match(w) and w.lower() not in numbers.MISSING_WORDS for w in words
        )
        is_header = (is_counting and (has_label or (row == 0 and len(values) > 2))) or (
            is_expected and (is_counting or has_label or row == 0)
        )
        return row if is_header else None

    def join_names(self, rows: list[int]) -> list[str]:
        """Each column's words from the top down. An upper name spans the blanks after it."""
        words = self.cells[rows].copy()
        words[:, 0] = [COMMENT_MARK.sub("", word) for word in words[:, 0]]
        for level in reversed(range(len(rows) - 1)):
            spanned = pd.Series(words[level]).replace("", None).ffill().fillna("").to_numpy()
            words[level] = np.where(words[level + 1] != "", spanned, words[level])
        return [
            re.sub(ESCAPE, r"\1", normalize_whitespace(" ".join(dict.fromkeys(column_words))))
            for column_words in words.T
        ]

    def is_caption(self, row: int, header: int) -> bool:
        """Whether a row describes the columns, unlike a first row of data whose sensors failed."""
        if row >= len(self.cells) - 1 or not self.numeric.any():
            return False
        cells, words = self.cells[row], self._list_words(row, header)
        if (self.is_number[row] & (cells != "1")).any() or any(re.match(DATE, c) for c in cells):
            return False
        if not words:
            return set(cells) <= {"", "-"} or self._is_labelled_units(row)
        above_units = (
            self._list_words(row + 1, header) and self.compute_unit_share(row + 1, header) > 0.5
        )
        if above_units or _is_processing(words) or self.compute_unit_share(row, header) > 0.5:
            return True
        if any(map(STATUS.match, words)):
            return False
        # One word repeated in every column is a status, unless it is a unit such as mg/dscm.
        return len(set(words)) > 1 or ("/" in words[0] and not words[0].isupper())

    def compute_unit_share(self, row: int, header: int) -> float:
        """The share of units among a row's words in the numeric columns."""
        words = self._list_words(row, header)
        if not words or self._is_labelled_units(row):
            return 1
        return 0 if _is_processing(words) else sum(map(score_unit_likeness, words)) / len(words)

    def _is_labelled_units(self, row: int) -> bool:
        return normalize_name(self.cells[row][0]).strip(":") in ("unit", "units", "uom", "engunits")

    def _list_words(self, row: int, header: int) -> list[str]:
        is_description = self.is_word[row] & self.numeric & (self.cells[row] != self.cells[header])
        words = [
            w for w in self.cells[row][is_description] if w.lower() not in numbers.MISSING_WORDS
        ]
        return [word for word in words if not re.fullmatch(numbers.CENSORED, word)]

    def _has_unique_names(self, rows: list[int]) -> bool:
        names = np.array(self.join_names(rows))[self.used].tolist()
        return all(names[1:]) and len(set(names)) == len(names)

    def _is_group_header(self, row: int) -> bool:
        """Whether a row names groups of the columns that the next row tells apart."""
        upper = self.cells[row][self.used]
        if not self.is_caption(row + 1, row) or self.compute_unit_share(row + 1, row) > 0.5:
            return False
        is_title = len(set(upper) - {""}) == 1 and upper[0] != ""
        return not is_title and bool(((upper[1:] == "") | (upper[1:] == upper[:-1])).any())


def _is_processing(words: list[str]) -> bool:
    return set(words) != {"min"} and {word.lower() for word in words} <= PROCESSING
