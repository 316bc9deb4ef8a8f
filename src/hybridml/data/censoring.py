"""Reads results that give only a limit, such as <0.5, for the fit of the constants."""

from dataclasses import replace

import numpy as np

from hybridml.config.data import Data
from hybridml.tables.table import Table

SIDES = {"<": -1, "≤": -1, ">": 1, "≥": 1}


def read_limits(table: Table, data: Data, targets: list[str]) -> np.ndarray | None:
    """(table rows, targets, 2): each limit or NaN, and the side of it on which the value lies.

    None if there is no limit, or no likelihood that it could enter.
    """
    limits = np.full((len(table.cells), len(targets), 2), np.nan)
    for index, header in enumerate(targets if data.constants else []):
        if table.find_censored(header).any():
            labels = table.read_labels(header, data.missing_values)
            sides = labels.str[:1].map(SIDES).to_numpy(float)
            # The whole column is parsed, since its other cells decide the decimal mark.
            numbers = labels.str.replace(rf"^[{''.join(SIDES)}]=?\s*", "", regex=True)
            values = replace(table, cells=numbers.to_frame(header)).read_numbers(header)
            is_limit = np.isfinite(values + sides)
            limits[is_limit, index] = np.c_[values, sides][is_limit]
    return limits if np.isfinite(limits).any() else None
