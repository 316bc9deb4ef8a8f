"""Per-row messages: why a row is invalid, excluded or flagged."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
import pandas as pd


class RowMessages:
    """`text` (rows,) holds each row's messages joined by '; ', and `mask` marks those with any."""

    def __init__(self, row_count: int) -> None:
        self.text = np.full(row_count, "", dtype=object)
        self.mask = np.zeros(row_count, bool)

    def add(self, rows: np.ndarray, message: str | Sequence[str]) -> None:
        """Append one message to all rows of a boolean mask, or one message to each of them."""
        if rows.any():
            self.text[rows & self.mask] += "; "
            self.text[rows] += message if isinstance(message, str) else np.array(message, object)
            self.mask |= rows

    def extend(self, rows: np.ndarray, suffix: str) -> None:
        """Continue the last message of each row of a boolean mask."""
        self.text[rows] += suffix

    def replace(self, rows: np.ndarray, message: str) -> None:
        self.text[rows] = message
        self.mask |= rows

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """A copy with the selected rows."""
        selected = copy(self)
        selected.text, selected.mask = self.text[rows].copy(), self.mask[rows].copy()
        return selected

    def as_series(self, index: pd.Index) -> pd.Series:
        nonempty = pd.array(["", *self.text[self.mask]], dtype="str")
        return pd.Series(nonempty.take(self.mask.cumsum() * self.mask), index)
