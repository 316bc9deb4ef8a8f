"""Deterministic subsamples of rows."""

import numpy as np


def subsample_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `rows`, evenly spaced, with both ends."""
    if len(rows) <= count:
        return rows
    return rows[np.linspace(0, len(rows) - 1, count).round().astype(int)]
