"""Detects target leakage: columns that were computed from the target.

A column must match to within the rounding error of its cells, so a sensor that is merely
correlated with the target remains a feature.
"""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from hybridml.tables.headers import normalize_name, split_unit
from hybridml.tables.table import Table
from hybridml.tables.units import compute_conversion

MIN_ROWS, MAX_CHECKED_ROWS = 12, 200
MIN_MATCH_FRACTION = 0.9  # a pasted copy may be out of date on some rows
SCALE_FACTORS = np.array([sign * 10.0**k for sign in (1, -1) for k in (0, 2, -2, 3, -3, 6, -6)])
KELVIN = 273.15

Derivation = Callable[[np.ndarray, np.ndarray], np.ndarray]
COPY_REASON = "it is a copy of the target"
DIFFERENCE_REASON = "it is the target's difference from the mechanism"
RATIO_REASON = "it is the target's ratio to the mechanism"
# As functions of the target y and the mechanism m.
COPIES: list[Derivation] = [lambda y, m: y, lambda y, m: y + KELVIN, lambda y, m: y - KELVIN]
DIFFERENCES: list[Derivation] = [
    lambda y, m: y - m,
    lambda y, m: (y - m) / y,
    lambda y, m: (y - m) / m,
    lambda y, m: abs(y - m),
    lambda y, m: abs(y - m) / y,
    lambda y, m: abs(y - m) / m,
    lambda y, m: (y - m) ** 2,
]
RATIOS: list[Derivation] = [
    lambda y, m: y / m,
    lambda y, m: m / y,
    lambda y, m: np.log(y / m),
    lambda y, m: np.log10(y / m),
]


def find_leaks(
    table: Table,
    columns: Mapping[str, np.ndarray],
    target: str,
    truth: np.ndarray,
    mechanism: np.ndarray | None = None,
) -> dict[str, str]:
    """Map each of the numeric `columns` that is derived from the target to the reason.

    The arrays are over the same rows, and may hold NaN. The table supplies the units.
    """
    rows = np.flatnonzero(np.isfinite(truth))
    rows = rows[truth[rows].argsort()][:: len(rows) // MAX_CHECKED_ROWS + 1]
    y, m = truth[rows], np.zeros(len(rows)) if mechanism is None else mechanism[rows]
    derivations = [(COPY_REASON, derive) for derive in COPIES]
    if mechanism is not None:
        derivations += [(DIFFERENCE_REASON, d) for d in DIFFERENCES]
        derivations += [(RATIO_REASON, d) for d in RATIOS]
    leaks = {}
    with np.errstate(all="ignore"):
        derived = np.array([derive(y, m) for _, derive in derivations])
        error_bounds = sum(
            np.abs(np.array([derive(*perturbed) for _, derive in derivations]) - derived)
            for perturbed in ((y + _bound_rounding_error(y), m), (y, m + _bound_rounding_error(m)))
        )
        for header, column in columns.items():
            x = column[rows]
            finite = np.isfinite(x) & np.isfinite(m)
            if finite.sum() < MIN_ROWS:
                continue
            matches = _match_series(
                x[finite], derived[:, finite], np.asarray(error_bounds)[:, finite]
            )
            if matches.any():
                leaks[header] = derivations[matches.argmax()][0]
            elif _has_target_header(table, header, target) and _is_rank_equal(x[finite], y[finite]):
                leaks[header] = "it is the target on another scale"
    return leaks


def _bound_rounding_error(values: np.ndarray) -> np.ndarray:
    """Half a unit of each value's last digit, plus the float32 rounding error."""
    steps = 10.0 ** -np.arange(16)[:, None]
    is_multiple = np.abs(values / steps - np.round(values / steps)) < 1e-6
    return np.where(is_multiple, steps / 2, 0).max(0) + 1e-7 * np.abs(values)


def _match_series(x: np.ndarray, derived: np.ndarray, error_bounds: np.ndarray) -> np.ndarray:
    """Which of `derived` (series, rows) equal `x`, up to one of `SCALE_FACTORS`."""
    factors = SCALE_FACTORS[:, None, None]
    tolerance = _bound_rounding_error(x) + np.abs(factors) * error_bounds
    equal = (np.abs(x - factors * derived) <= tolerance).mean(-1) >= MIN_MATCH_FRACTION
    # Rounding that is as coarse as the spread would let unrelated columns match.
    spread = np.abs(x - np.median(x)).mean()
    return (
        (equal & (np.median(tolerance, axis=-1) < spread / 2)).any(0) if equal.any() else equal[0]
    )


def _is_rank_equal(x: np.ndarray, y: np.ndarray) -> bool:
    return bool(abs(pd.DataFrame({"x": x, "y": y}).corr("spearman").iloc[0, 1]) > 0.9995)


def _has_target_header(table: Table, header: str, target: str) -> bool:
    """Whether `header` contains the target's name, or has a different but convertible unit.

    Only the header distinguishes a rescaled copy from the single input of an exact law.
    """
    name, words = normalize_name(split_unit(target)[0]), re.findall(r"[^\W_]+", header.casefold())
    unit, target_unit = table.get_unit(header), table.get_unit(target)
    is_convertible = (
        unit and target_unit and unit != target_unit and compute_conversion(unit, target_unit)
    )
    return bool(
        name in words or (len(name) > 2 and name in normalize_name(header)) or is_convertible
    )
