"""Detects plant stops: long periods in which a measured input is far below its operating level."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridml.data.dataset import Dataset
from hybridml.data.screening import detect_sentinels
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import Name
from hybridml.tables.table import Table

THRESHOLD_RATIOS = (0.5, 0.2)  # to the operating level; the first one that separates is used
TRANSITION_WIDTH = 0.3  # relative to the threshold, on each side of it
MAX_TRANSITION_RATIO = 0.3  # of the rows near the threshold to the rows below it
MIN_STOP_ROWS = 12
MIN_OPERATING_VALUES = 20  # distinct ones; a switch or a set point has fewer
MIN_LONG_FRACTION = 0.8  # of the rows below the threshold that belong to long periods
MAX_STOPPED_FRACTION = 0.45
# Within these limits, one input suffices as evidence; otherwise half of the others must follow it.
MAX_ZERO_RATIO, MAX_RARE_STOPS, MAX_RARE_FRACTION = 0.03, 3, 0.3
MIN_BATCH_COUNT = 3


class Stops(NamedTuple):
    column: str
    threshold: float
    mask: np.ndarray  # (rows,)
    transition_ratio: float


def propose_condition(table: Table, dataset: Dataset) -> str | None:
    """A `data.where` that excludes the stops in the training rows, or None if there are none."""
    plan = dataset.plan
    if plan.times is None or dataset.runs:  # balances model a zero flow themselves
        return None
    available = plan.training_rows
    # Rows without a measurement count too, up to each group's last training row.
    sequences = [
        rows[: np.flatnonzero(available[rows])[-1] + 1]
        for rows in plan.stamps.sequences
        if available[rows].any()
    ]
    if not sequences:
        return None
    rows, missing_values = np.concatenate(sequences), dataset.inputs.missing_values
    groups = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    columns = {
        x: table.read_numbers(x, missing_values)[rows] for x in dataset.inputs.required_numeric
    }
    frame, tests = pd.DataFrame(columns), []
    while candidates := list(filter(None, (detect_stops(frame, x, groups) for x in frame))):
        # A flow falls at once, while the temperatures that follow it take hours.
        column, threshold, mask, _ = min(candidates, key=lambda stops: stops.transition_ratio)
        tests.append(f"{to_text(Name(column))} > {threshold:g}")
        frame, groups = frame[~mask], groups[~mask]
    return " and ".join(tests) or None


def detect_stops(frame: pd.DataFrame, column: str, groups: np.ndarray) -> Stops | None:
    """The stops that `column` shows. The rows are sorted by `groups` (rows,), then by time."""
    values = frame[column].ffill().bfill().to_numpy(copy=True)
    if not len(values) or not (level := np.median(values)) > 0:
        return None
    for ratio in THRESHOLD_RATIOS:
        threshold = float(f"{ratio * level:.2g}")
        is_low = values <= threshold
        if is_low.sum() < MIN_STOP_ROWS or is_low.mean() > MAX_STOPPED_FRACTION:
            continue
        transition_count = (np.abs(values / threshold - 1) < TRANSITION_WIDTH).sum()
        if (transition_ratio := transition_count / is_low.sum()) > MAX_TRANSITION_RATIO:
            continue
        # A flow has no large negative values; a signed quantity or a sentinel code has.
        if (
            np.quantile(values[is_low], 0.05) < -0.1 * level
            or detect_sentinels(values)[is_low].all()
        ):
            return None
        if _is_stop_pattern(frame, column, is_low, groups):
            return Stops(column, threshold, is_low, float(transition_ratio))
    return None


def _is_stop_pattern(
    frame: pd.DataFrame, column: str, is_low: np.ndarray, groups: np.ndarray
) -> bool:
    """False for a switch, a step test, a phase of each batch, and short dropouts."""
    is_start = (is_low != np.roll(is_low, 1)) | (np.diff(groups, prepend=-1) != 0)
    lengths = np.unique(is_start.cumsum()[is_low], return_counts=True)[1]
    lengths = lengths[lengths >= MIN_STOP_ROWS]
    operating, group_count = frame[~is_low], len(np.unique(groups))
    if (
        lengths.sum() < MIN_LONG_FRACTION * is_low.sum()
        or operating[column].nunique() < MIN_OPERATING_VALUES
        or (group_count >= MIN_BATCH_COUNT and 2 * len(np.unique(groups[is_low])) > group_count)
    ):
        return False
    medians = frame[is_low].median()
    is_zero = medians[column] < MAX_ZERO_RATIO * operating[column].median()
    is_rare = len(lengths) <= MAX_RARE_STOPS and is_low.mean() <= MAX_RARE_FRACTION
    if is_zero and is_rare:
        return True
    # A stop displaces the whole plant, and an input that is switched on and off does not.
    others, medians = operating.drop(columns=column), medians.drop(column)
    is_displaced = (medians < others.quantile(0.01)) | (medians > others.quantile(0.99))
    return bool(is_displaced.sum() >= max(1 if is_rare else 2, len(is_displaced) / 2))
