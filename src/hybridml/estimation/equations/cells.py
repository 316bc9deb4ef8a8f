"""The measurements that one fit uses, as flat arrays. Nothing here reads any other measurement."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hybridml.estimation.equations.experiment import Experiment
from hybridml.physics.solver.program import Runs


class MeasuredCells:
    """The cells of `mask` (rows, targets), in order of row and then of target."""

    def __init__(self, experiment: Experiment, mask: np.ndarray) -> None:
        self.experiment, self.mask = experiment, mask
        self.rows, self.targets = np.nonzero(mask)
        self.measured = experiment.measured[mask]
        sigma = experiment.sigma
        self.sigma = np.full(len(self.rows), np.nan) if sigma is None else sigma[mask]
        self.sides = (
            np.zeros(len(self.rows)) if experiment.sides is None else experiment.sides[mask]
        )
        self.censored = np.flatnonzero(self.sides)  # the cells whose measurement is a limit

        runs, is_used = experiment.runs, np.any(mask, axis=1)
        numbers, used_count = runs.run_indices, np.cumsum(is_used)
        self.run_indices = numbers[self.rows]
        # A run is solved from its first row up to its last cell.
        precedes_cell = used_count[runs.edges[1:] - 1][numbers] > used_count - is_used
        self.solved_rows = solved = precedes_cell if experiment.system.states else is_used
        self.solved_mask, self.solved_run_indices = mask[solved], numbers[solved]
        edges = np.r_[0, np.cumsum(np.unique(numbers[solved], return_counts=True)[1])]
        self.runs = Runs(runs.times[solved], runs.inputs[solved], edges)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, is_selected: np.ndarray) -> "MeasuredCells":
        """The subset for a mask (cells,)."""
        mask = np.zeros_like(self.mask)
        mask[self.mask] = is_selected
        return MeasuredCells(self.experiment, mask)

    def with_effects(self, effects: np.ndarray) -> "MeasuredCells":
        """The same cells, with the groups' `effects` (groups, names) among the runs' inputs."""
        runs, inputs = self.experiment.runs, self.experiment.runs.inputs.copy()
        inputs[:, -effects.shape[1] :] = effects[runs.run_indices]
        return MeasuredCells(replace(self.experiment, runs=replace(runs, inputs=inputs)), self.mask)

    def sum_by_target(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.targets, values, self.mask.shape[1])

    def compute_spreads(self, values: np.ndarray) -> np.ndarray:
        """(targets,): the standard deviation of `values`, or their size where they are constant."""
        counts = np.maximum(np.sum(self.mask, axis=0), 1)
        means = self.sum_by_target(values) / counts
        spreads = np.sqrt(self.sum_by_target((values - means[self.targets]) ** 2) / counts)
        return np.where(spreads > 1e-9 * abs(means), spreads, np.where(means != 0, abs(means), 1))

    @cached_property
    def measured_states(self) -> np.ndarray:
        """(rows, states), NaN on each row where a measurement is not among the cells."""
        is_complete = np.all(self.mask == np.isfinite(self.experiment.measured), axis=1)
        return np.where(is_complete[:, None], self.experiment.measured_states, np.nan)

    @cached_property
    def previous(self) -> np.ndarray:
        """For each cell, that of its target's preceding measurement in the run, or itself."""
        indices = np.where(self.mask, self.mask.cumsum().reshape(self.mask.shape) - 1, -1)
        indices[np.isin(indices, self.censored)] = -1
        previous, experiment = np.arange(len(self)), self.experiment
        for target, measured in enumerate(
            experiment.measured.T if experiment.system.states else []
        ):
            rows = np.flatnonzero(np.isfinite(measured))
            before, now = indices[rows[:-1], target], indices[rows[1:], target]
            linked = (np.diff(experiment.runs.run_indices[rows]) == 0) & (before >= 0) & (now >= 0)
            previous[now[linked]] = before[linked]
        return previous

    @cached_property
    def starts(self) -> "StartCells":
        runs, parameters = self.experiment.runs, self.experiment.run_parameters
        first_cells = np.full((len(runs.edges) - 1, len(parameters)), -1)
        is_exact_candidate = np.zeros(first_cells.shape, bool)
        is_at_start = runs.times[self.rows] == runs.times[runs.edges[self.run_indices]]
        for index, parameter in enumerate(parameters):
            cells = np.flatnonzero((self.targets == parameter.target_index) & (self.sides == 0))
            numbers, firsts = np.unique(self.run_indices[cells], return_index=True)
            first_cells[numbers, index] = first = cells[firsts]
            start = runs.inputs[runs.edges[numbers], parameter.input_index]
            is_equal = np.isclose(self.measured[first], start, rtol=1e-12, atol=0)
            is_exact_candidate[numbers, index] = is_at_start[first] & is_equal
        is_counted = ~np.isin(np.arange(len(self)), first_cells) & (self.sides == 0)
        return StartCells(first_cells, is_exact_candidate, is_counted)


@dataclass(frozen=True)
class StartCells:
    """The first measurement of each run, for each of the experiment's `run_parameters`."""

    indices: np.ndarray  # (runs, run parameters): the cell, or −1 if the run has none
    may_be_exact: np.ndarray  # likewise: it is at the start time, and its replicates agree
    is_counted: np.ndarray  # (cells,): false for a limit, and where a start uses the cell's freedom
