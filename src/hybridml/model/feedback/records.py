"""The rows that feedback is trained on, and the schedule by which measurements become known."""

from typing import NamedTuple

import numpy as np


class FeedbackRows(NamedTuple):
    """One group's rows in time order, in the user's units."""

    position: np.ndarray  # in the delay's unit: training steps, or seconds
    clock: np.ndarray  # in training steps
    inputs: np.ndarray  # (rows, windows)
    mechanism: np.ndarray
    static: np.ndarray
    measured: np.ndarray  # NaN where there is none
    time: np.ndarray
    known_at: np.ndarray  # when the measurement was reported; NaN where the delay applies


def validate_report_times(known_at: np.ndarray, time: np.ndarray) -> np.ndarray:
    """No row may use its own measurement. A report time before the row's time counts as blank."""
    return np.where(known_at >= time, np.maximum(known_at, np.nextafter(time, np.inf)), np.nan)


def schedule_measurements(
    due_positions: np.ndarray, known_at: np.ndarray, positions: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The order in which measurements become known, and how many of them each row may use.

    `due_positions` and `known_at` follow the measurements; the former applies where the latter is
    NaN. `positions` and `times` follow one group's rows.
    """
    first_rows = np.where(
        np.isnan(known_at), positions.searchsorted(due_positions), times.searchsorted(known_at)
    )
    order = first_rows.argsort(kind="stable")
    return order, first_rows[order].searchsorted(np.arange(len(times)), side="right")
