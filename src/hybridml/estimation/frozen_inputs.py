"""Sets, for each measured input, how long it may stay constant before it counts as frozen."""

import numpy as np

from hybridml.data.dataset import Dataset
from hybridml.model.stages.operation import FrozenInputs

LIMIT_FACTOR = 4  # on the longest constant period in training
MIN_LIMIT_STEPS = 12
MIN_DISTINCT_VALUES = 10
MIN_CHANGE_FRACTION = 0.5  # of the steps; a set point changes on fewer
MIN_ROUNDED_CHANGE_FRACTION = 0.1  # for a reading that typically moves by its resolution


def fit_frozen_inputs(dataset: Dataset) -> FrozenInputs | None:
    """None without history, and for balances, whose users simulate constant inputs."""
    if (series := dataset.series) is None or series.timeline.continuous:
        return None
    timeline, stage = series.timeline, FrozenInputs([], [], [])
    is_training = series.times <= series.times[series.find_indices(dataset.positions)].max()
    steps = np.where(series.steps > timeline.gap, timeline.step, series.steps)[is_training]
    for column, values in zip(series.columns, series.values[is_training].T, strict=True):
        is_read = np.isfinite(values)
        if not _is_measured(values[is_read]):
            continue
        periods = (np.diff(values[is_read], prepend=np.nan) != 0).cumsum()
        longest = np.bincount(periods, steps[is_read]).max()
        limit = float(max(LIMIT_FACTOR * longest, MIN_LIMIT_STEPS * timeline.step))
        duration = timeline.describe_rows(round(limit / timeline.step))
        stage.columns.append(column)
        stage.limits.append(limit)
        stage.notes.append(f"'{column}' is frozen: constant for more than {duration}")
    return stage if stage.columns else None


def _is_measured(values: np.ndarray) -> bool:
    """Whether the values (rows,) vary as a sensor's do, and not in steps as a set point's do."""
    levels, changes = np.unique(values), np.abs(np.diff(values))
    if len(levels) < MIN_DISTINCT_VALUES:
        return False
    is_rounded = np.median(changes[changes > 0]) < 1.5 * np.diff(levels).min()
    minimum = MIN_ROUNDED_CHANGE_FRACTION if is_rounded else MIN_CHANGE_FRACTION
    return bool((changes > 0).mean() >= minimum)
