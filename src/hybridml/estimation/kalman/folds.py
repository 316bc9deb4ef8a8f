"""The training runs as the filter's rows, each with the physics of the fold that scores it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybridml.estimation.physics import PhysicsFit
from hybridml.estimation.result import TargetFit
from hybridml.kernels.online.step import Step
from hybridml.model.feedback.records import validate_report_times
from hybridml.model.kalman import layout
from hybridml.model.kalman.equations import Equations
from hybridml.model.stages.dynamics import ELAPSED
from hybridml.model.stages.state_filter import StateFilter, pack_rows

SOLVER_TOLERANCE = 1e-7  # noise levels and bands are statistics, which need only a few digits


class Fold(NamedTuple):
    equations: Equations
    runs: list[np.ndarray]  # the rows of the filter's step
    positions: list[np.ndarray]  # of those rows in the table
    elapsed: list[np.ndarray]  # their times since the start of balances; 0 for a formula

    def create_step(self, stage: StateFilter) -> Step:
        return stage.create_step(self.equations, tolerance=SOLVER_TOLERANCE)


def create_folds(
    physics: PhysicsFit,
    targets: list[TargetFit],
    corrects: bool,
    delay: int | str,
) -> list[Fold]:
    """A fold's runs hold only the measurements that it scores."""
    problem, series, stamps = physics.problem, physics.dataset.series, physics.dataset.plan.stamps
    assert series is not None
    positions, folds = problem.positions, []
    indices = series.find_indices(positions)
    order = indices.argsort()
    edges = np.flatnonzero(np.diff(series.groups[indices[order]])) + 1
    is_training = np.isin(positions, physics.dataset.positions)
    known_at = validate_report_times(stamps.known_at, stamps.monotonic_times)[positions]
    times, delay_axis = series.times[indices], series.get_delay_axis(delay)[indices]
    for fold_stage, is_scored in physics.fold_stages:
        batch = problem.run(fold_stage if corrects else replace(fold_stage, terms=None))
        free_run = batch.create_free_run()
        if not free_run.equations.state_indices:  # a formula's batch has no times
            free_run = free_run._replace(times=times)
        measured, offsets = np.zeros((2, len(positions), len(targets)))
        for index, (fit, output) in enumerate(zip(targets, batch.outputs, strict=True)):
            frame = fit.out_of_fold.reindex(physics.dataset.positions[is_scored]).reindex(positions)
            measured[:, index] = frame["truth"]
            if corrects and fit.head.residual:
                offsets[:, index] = (frame["hybrid"] - output.base.numpy()).fillna(0)
        rows = pack_rows(free_run, times, delay_axis, known_at, measured, offsets).numpy()
        has_time, is_measured = np.isfinite(free_run.times), np.isfinite(measured).sum(1) > 0
        runs = [_cut_run(x[has_time[x]], is_measured, is_training) for x in np.split(order, edges)]
        if runs := [run for run in runs if len(run)]:
            arrays = rows, positions, np.asarray(batch.values.get(ELAPSED, 0 * times))
            folds.append(Fold(free_run.equations, *([x[run] for run in runs] for x in arrays)))
    return folds


def get_samples(rows: np.ndarray, target_count: int) -> np.ndarray:
    """A view (rows, targets, sample size) of the rows of the filter's step."""
    end = layout.FIRST_SAMPLE + target_count * layout.SAMPLE_SIZE
    return rows[:, layout.FIRST_SAMPLE : end].reshape(len(rows), target_count, -1)


def _cut_run(indices: np.ndarray, is_measured: np.ndarray, is_training: np.ndarray) -> np.ndarray:
    """`indices` up to the last measurement. A later block of a run starts from the free run."""
    measured = np.flatnonzero(is_measured[indices])
    if not len(measured):
        return measured
    start = np.flatnonzero(is_training[indices[: measured[0]]]).max(initial=-1) + 1
    return indices[start : measured[-1] + 1]
