"""Compares a model with its baselines, over one target or several."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hybridml.data.splits import SplitPlan
from hybridml.evaluation.baselines import FREE_RUN, WITHOUT_FEEDBACK
from hybridml.evaluation.verdict import (
    ROUNDING_ERROR,
    Gain,
    Refit,
    Verdict,
    bootstrap_gain,
    estimate_gain,
)
from hybridml.physics.mechanisms.base import Mechanism


@dataclass(frozen=True)
class Comparison:
    """Each frame holds a target's `truth` and predictions, indexed by position in the table."""

    frames: list[pd.DataFrame]
    plan: SplitPlan
    unit: str | None
    mechanism: Mechanism

    def name_baseline(self, column: str) -> str:
        if column != "mechanism":
            return column
        return "a constant" if self.mechanism.is_absent else self.mechanism.baseline_name

    def compute_gain(self, column: str, baseline: str) -> Gain:
        """The drop in MAE. With several targets, it is a mean fraction of the baseline's MAE."""
        is_relative = len(self.frames) > 1
        return estimate_gain(*self._compute_row_gains(column, baseline), self.unit, is_relative)

    def bootstrap_gain(self, column: str, baseline: str) -> tuple[float, float] | None:
        """The 95% interval of the same figure, or None if there are too few clusters."""
        return bootstrap_gain(*self._compute_row_gains(column, baseline))

    def abstain(self, reason: str, has_correction: bool = False) -> Verdict:
        return Verdict(self.name_baseline("mechanism"), None, reason, has_correction)

    def judge_correction(self, refit: Refit | None, can_fall_back: bool) -> Verdict:
        return Verdict(
            self.name_baseline("mechanism"),
            self.compute_gain("hybrid", "mechanism"),
            can_fall_back=can_fall_back and not self.mechanism.is_absent,
            refit=refit,
            refit_gain=self.compute_gain("refit", "mechanism") if refit else None,
            gain_over_refit=self.compute_gain("hybrid", "refit") if refit else None,
        )

    def judge_feedback(self) -> Verdict:
        """Against the strongest simple baseline."""
        is_tracked = FREE_RUN in self.frames[0]
        skipped = ["truth", "hybrid", "refit", WITHOUT_FEEDBACK]
        skipped += ["mechanism"] * (self.mechanism.is_absent or is_tracked)
        gains = {c: self.compute_gain("hybrid", c) for c in self.frames[0] if c not in skipped}
        strongest = min(gains, key=lambda column: gains[column].mean)
        return Verdict(
            self.name_baseline(strongest),
            gains[strongest],
            feedback_gain=self.compute_gain("hybrid", FREE_RUN if is_tracked else WITHOUT_FEEDBACK),
            subject="The state filter" if is_tracked else "The soft sensor",
        )

    def _compute_row_gains(self, column: str, baseline: str) -> tuple[np.ndarray, np.ndarray]:
        """The drop in absolute error of each measurement, and its cluster."""
        gains, positions = [], []
        for frame in self.frames:
            frame = frame.dropna(subset=[column, baseline])
            truth = frame["truth"].to_numpy()
            floor = self.mechanism.error_floor * truth.std() if len(truth) else 0
            predictions = frame[[column, baseline]].to_numpy().T
            errors, baseline_errors = np.abs(predictions - truth).clip(floor)
            drops = baseline_errors - errors
            drops[np.abs(drops) <= ROUNDING_ERROR * np.abs(truth)] = 0
            is_relative = len(self.frames) > 1 and baseline_errors.any()
            gains.append(drops / baseline_errors.mean() if is_relative else drops)
            positions.append(frame.index.to_numpy())
        all_gains = np.concatenate(gains)
        return all_gains, self.plan.get_clusters(np.concatenate(positions), all_gains)
