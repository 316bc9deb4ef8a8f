"""Finds the rows of statistics in a sheet, which must not be read as data."""

import re

import numpy as np
import pandas as pd

from hybridml.tables.numbers import is_number, parse_with_each_mark

FOOTER_SEARCH_ROWS = 20
STATISTIC = re.compile(
    r"(grand |overall |sub)?(totals?|sum|average|avg|mean|median|(std?|standard) ?(dev|err)\w*"
    r"|variance|minimum|maximum|summe|mittelwert|moyenne|promedio)( values?| of .*)?"
)
# These could be the name of a specimen, so one alone is insufficient evidence.
SHORT_STATISTIC = re.compile(r"min|max|r?sd|std|sem?|cv|cov|var|n|count|range|mode|σ|\d+%( ci)?")
SUBTOTAL = (
    r"(?i)\b(?:(?:sub)?totals?|sum|average|avg|mean|(?:zwischen)?summe|ergebnis|mittelwert"
    r"|moyenne|promedio)\b"
)
LABEL_COLUMN_COUNT = 3
MAX_VERIFIED_SUBTOTALS = 9


def as_text(grid: pd.DataFrame) -> pd.DataFrame:
    cells = pd.Series(grid.to_numpy(object).ravel()).astype("str").fillna("").str.strip()
    return pd.DataFrame(cells.to_numpy(object).reshape(grid.shape), grid.index, dtype=object)


def find_subtotals(rows: pd.DataFrame) -> pd.Index:
    """The rows such as 'Batch 7 Total' or 'Average' that close each block of rows.

    A category may have such a name too, so most of them must hold their block's sums or means.
    """
    has_label = np.zeros(len(rows), bool)
    for _, column in rows.iloc[:, :LABEL_COLUMN_COUNT].items():
        if column.dtype.kind == "O":
            has_label |= column.astype("str").str.contains(SUBTOTAL).to_numpy(bool)
    edges = np.r_[-1, np.flatnonzero(has_label)]
    blocks = [(edges[k] + 1, edges[k + 1]) for k in np.flatnonzero(np.diff(edges) > 2)]
    # A subtotal of a single row, or one that follows another subtotal, cannot be verified.
    verified = [
        _is_summary_row(rows.iloc[start : end + 1])
        for start, end in blocks[:MAX_VERIFIED_SUBTOTALS]
    ]
    return rows.index[has_label & (2 * sum(verified) > len(verified))]


def _is_summary_row(block: pd.DataFrame) -> bool:
    """Whether each number in the last row is the sum or the mean of those above it, as rounded."""
    text = pd.Series(as_text(block).to_numpy().ravel(), dtype="str").str.rstrip(" %")
    for mark, values in parse_with_each_mark(text).items():
        numbers = pd.DataFrame(values.reshape(block.shape))
        above, last = numbers[:-1], numbers.iloc[-1]
        decimals = text[-len(last) :].str.partition(mark)[2].str.count(r"\d").to_numpy()
        error = np.fmin((above.sum(min_count=1) - last).abs(), (above.mean() - last).abs())
        agrees = error <= 0.51 * 10.0**-decimals + 1e-9 * last.abs()
        # A batch's number beside the label agrees too, but so it would in any row of the batch.
        if agrees[last.notna()].all() and (agrees & (above.iloc[-1] != last)).any():
            return True
    return False


def find_footer(rows: pd.DataFrame) -> dict[int, str]:
    """The labels of closing rows such as 'Mean', by row."""
    tail = as_text(rows.iloc[1:].tail(FOOTER_SEARCH_ROWS))
    cells = tail.to_numpy()
    columns = (cells != "").argmax(axis=1) if cells.size else np.zeros(0, int)
    labels = cells[np.arange(len(cells)), columns].tolist()
    scores = np.zeros(len(labels))
    for i, label in enumerate(labels):
        word = re.sub(r"\(.*\)|[.:]|(?<!\d)%", "", label.lower().replace("_", " ")).strip()
        scores[i] = 1 if STATISTIC.fullmatch(word) else 0.5 * bool(SHORT_STATISTIC.fullmatch(word))
        if scores[i] and (rows.iloc[-1000:, columns[i]] == label).sum() > 1:
            scores[i] = 0  # a category
    for start in np.flatnonzero(scores):
        # The block may also hold comments, and statistics with unrecognized names.
        numeric = is_number(pd.Series(cells[start:].ravel(), dtype="str"))
        unknown = numeric.reshape(cells[start:].shape).any(axis=1) & (scores[start:] == 0)
        if scores[start:].sum() >= 1 + unknown.sum():
            return dict(zip(tail.index[start:], labels[start:], strict=True))
    return {}
