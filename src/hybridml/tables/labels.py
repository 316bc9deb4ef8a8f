"""Labels that mean the same, although another program or format spells them differently."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from hybridml.tables.numbers import parse_with_each_mark

# The apostrophe with which a CSV keeps a spreadsheet from running text such as +ve.
ESCAPE = r"^'(\s*[=+\-@])"


def canonicalize_labels(labels: pd.Series) -> pd.Series:
    """One spelling for 2 and 2.0, for TRUE and true, and for +ve with and without its escape."""
    return (
        labels.str.replace(ESCAPE, r"\1", regex=True)
        .str.replace("\u00a0", " ")
        .str.replace(r"^(-?\d+)[.,]0{1,2}$", r"\1", regex=True)
        .str.replace("(?i)^true$", "True", regex=True)
        .str.replace("(?i)^false$", "False", regex=True)
    )


def find_label_indices(labels: pd.Series, levels: Sequence[str]) -> np.ndarray:
    """Each label's position in `levels`, or -1: by exact match, else by canonical value.

    Examples
    --------
    >>> find_label_indices(pd.Series(["2.0", "TRUE", "3"]), ["True", "2"]).tolist()
    [1, 0, -1]
    """
    positions = pd.Index(levels).get_indexer(pd.Index(labels))
    if (positions < 0).any():
        codes, unmatched = pd.factorize(labels[positions < 0], use_na_sentinel=False)
        level_keys = _to_comparison_keys(pd.Series(levels, dtype="str")).drop_duplicates(keep=False)
        matches = pd.Index(level_keys).get_indexer(
            pd.Index(_to_comparison_keys(pd.Series(unmatched, dtype="str")))
        )
        positions[positions < 0] = np.append(level_keys.index, -1)[matches][codes]
    return positions


def _to_comparison_keys(labels: pd.Series) -> pd.Series:
    point, comma = parse_with_each_mark(labels).values()
    values = np.where(np.isnan(point), comma, point)
    exact = np.abs(values) < 2**53  # a longer serial number does not fit a float
    return canonicalize_labels(labels).mask(exact, pd.Series(values).astype("str"))
