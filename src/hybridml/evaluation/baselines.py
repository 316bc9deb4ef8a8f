"""The baselines of a soft sensor: simple predictors from delayed measurements."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hybridml.model.feedback.records import schedule_measurements

GAINS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
LAST_VALUE = "the last known value"
WITHOUT_FEEDBACK = "the model without feedback"
FREE_RUN = "the free run"  # the same for a state filter, for which it is a baseline too
BIASED_FREE_RUN = "the free run with a running bias"


@dataclass(frozen=True)
class DelayedMeasurements:
    """Measured rows, group by group in time order, and the latest one that each may use."""

    measured: np.ndarray
    group: np.ndarray
    order: np.ndarray  # the rows of each group, in the order in which they become known
    latest: np.ndarray  # an index into `order`; −1 if the row's group has no known measurement

    @classmethod
    def from_rows(
        cls,
        measured: np.ndarray,
        group: np.ndarray,
        position: np.ndarray,
        delay: float,
        time: np.ndarray,
        known_at: np.ndarray,
    ) -> "DelayedMeasurements":
        """`position`, `time` and `known_at` are as in `FeedbackRows`."""
        order, latest = np.full((2, len(measured)), -1)
        for rows in np.split(np.arange(len(group)), np.flatnonzero(np.diff(group)) + 1):
            due = position[rows] + delay, known_at[rows]
            arrivals, known = schedule_measurements(*due, position[rows], time[rows])
            order[rows] = rows[arrivals]
            latest[rows] = np.where(known > 0, rows[known - 1], -1)
        return cls(measured, group, order, latest)

    def with_bias(self, base: np.ndarray, gain: float) -> np.ndarray:
        """`base` plus the exponential mean of its known errors."""
        errors = pd.Series((self.measured - base)[self.order]).groupby(self.group)
        bias = errors.ewm(alpha=gain, ignore_na=True).mean().fillna(0).to_numpy()
        return np.asarray(base + np.where(self.latest < 0, 0, bias[self.latest]))

    def choose_gain(self, base: np.ndarray, judged: np.ndarray) -> float:
        """The gain with the least MAE on the rows `judged`."""

        def compute_mae(gain: float) -> float:
            return float(np.abs(self.with_bias(base, gain) - self.measured)[judged].mean())

        return min(GAINS, key=compute_mae)

    def predict_baselines(
        self, formula: np.ndarray | None, constant: float, gain: float
    ) -> dict[str, np.ndarray]:
        """Each baseline's prediction, by the name under which a report shows it."""
        level = np.full(len(self.measured), constant)
        name = "a running mean" if formula is None else "the formula with a running bias"
        base = level if formula is None else formula
        return {LAST_VALUE: self.with_bias(level, 1), name: self.with_bias(base, gain)}

    def predict_run_baselines(
        self, free_run: np.ndarray, constant: float, gain: float
    ) -> dict[str, np.ndarray]:
        """Likewise, for a state filter."""
        return {
            FREE_RUN: free_run,
            LAST_VALUE: self.with_bias(np.full(len(free_run), constant), 1),
            BIASED_FREE_RUN: self.with_bias(free_run, gain),
        }


def describe_drift(
    truth: np.ndarray, prediction: np.ndarray, times: np.ndarray, groups: np.ndarray | None
) -> str | None:
    """A sentence for a model without feedback whose errors a running bias would largely remove."""
    groups = np.zeros(len(truth), int) if groups is None else groups
    order = np.lexsort([prediction, times, groups])
    truth, prediction = truth[order], prediction[order]
    times, delay = times[order], np.spacing(np.abs(times).max()) * 4
    late = DelayedMeasurements.from_rows(truth, groups[order], times, delay, times, times * np.nan)
    before, after = (
        np.abs(x - truth).mean() for x in (prediction, late.with_bias(prediction, 0.1))
    )
    if not after < 0.8 * before:
        return None
    return (
        f"the plant drifts: a running bias from the earlier rows would cut the test MAE from "
        f"{before:.3g} to {after:.3g}; if measurements keep coming, set data.delay to use them"
    )
