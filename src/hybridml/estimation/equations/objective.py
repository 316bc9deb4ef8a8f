"""The likelihood of the parameters, with its residuals and their Jacobian."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr

from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.censoring import compute_derivatives, estimate_variances
from hybridml.estimation.equations.experiment import Experiment, Parameter
from hybridml.estimation.equations.noise import Noise, transform
from hybridml.physics.solver.program import Program
from hybridml.stats.sampling import subsample_evenly

ROBUST_THRESHOLD = 3.0  # in spreads of a target; a larger error counts by its logarithm
UNSOLVED_COST = 10.0  # of a measurement at which the equations have no finite value
MIN_SAMPLED_RUNS = 12
MAX_SOLVER_STEPS = 2_000  # between two rows

# (program, parameters) → further errors (k,) of the first target, and their Jacobian
Penalty = Callable[[Program, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Misfit:
    """`cost` is −2 log likelihood up to a constant, with each unknown variance at its estimate.

    The rows are the cells, then the penalty's and the priors', in units of their noise. With a
    `GroupPrior`, they end with one for each run and run parameter.
    """

    cost: float
    residuals: np.ndarray  # (rows,)
    errors: np.ndarray  # (cells,): unweighted, in spreads of the target; NaN where unsolved
    jacobian: np.ndarray  # (rows, parameters)
    run_jacobian: np.ndarray  # (cells, run parameters), or no columns if all are fixed
    variances: np.ndarray  # (targets + 1,): of the noise, the last for cells with a known sigma
    run_weights: np.ndarray | None = None  # those of the `GroupPrior`


@dataclass(frozen=True)
class GroupPrior:
    """The variances that a fit of the groups' effects holds fixed."""

    weights: np.ndarray  # (run parameters,): the reciprocal of each spread; 0 for a start
    variances: np.ndarray  # (targets + 1,): the part of each noise variance that the effects absorb
    shrinkages: np.ndarray  # (run parameters,): the variance fraction that a group's data remove


@dataclass(frozen=True)
class Likelihood:
    """The misfit on some cells of the measurements."""

    cells: MeasuredCells
    program: Program
    tolerance: float
    floors: np.ndarray | float = np.inf  # (targets,), for `noise.transform`
    noisy_starts: np.ndarray | bool = False  # (run parameters,): estimate it in every run
    noise: Noise | None = None  # by default, independent and of one size within a target
    restarts: np.ndarray | None = None  # (rows, states), for multiple shooting
    penalty: Penalty | None = None
    group_prior: GroupPrior | None = None  # without it, the groups' effects are fixed at zero
    pools_variance: bool = False  # one variance for all targets
    is_robust: bool = True  # for a search: large errors and a large χ² count by their logarithm

    @property
    def experiment(self) -> Experiment:
        return self.cells.experiment

    def select_rows(self, rows: np.ndarray) -> "Likelihood":
        return replace(self, cells=self.cells.select(rows[self.cells.rows]))

    def subsample(self, cell_count: int) -> "Likelihood":
        """On about `cell_count` cells, of whole runs; or itself, if that would save little."""
        cells = self.cells
        units = (
            cells.run_indices if self.experiment.system.states or self.group_prior else cells.rows
        )
        numbers = np.unique(units)
        count = max(MIN_SAMPLED_RUNS, len(numbers) * cell_count // max(len(cells), 1))
        if 3 * count > len(numbers):
            return self
        mask = np.isin(units, subsample_evenly(numbers, count))
        return replace(self, cells=cells.select(mask), noise=None)

    @cached_property
    def free_starts(self) -> np.ndarray:
        """(runs, run parameters): a mask of the shifts that are estimated."""
        starts = self.cells.starts
        is_free = (starts.indices >= 0) & (self.noisy_starts | ~starts.may_be_exact)
        if self.group_prior:
            is_free[np.ix_(np.unique(self.cells.run_indices), self.experiment.is_effect)] = True
        return is_free

    @cached_property
    def cell_floors(self) -> np.ndarray:
        return np.broadcast_to(self.floors, self.cells.mask.shape[1])[self.cells.targets]

    @cached_property
    def transformed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each (cells,): the transformed measurement, its derivative, and its target's spread."""
        with np.errstate(all="ignore"):
            values, slopes = transform(self.cells.measured, self.cell_floors)
        return values, slopes, self.cells.compute_spreads(values)[self.cells.targets]

    def predict(self, parameters: np.ndarray) -> np.ndarray:
        """(rows, targets), from the measured starts and the common values of the constants."""
        return self.program.solve(parameters, self.experiment.runs, self.tolerance).outputs

    def compute_errors(self, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The errors (..., cells) in spreads, NaN where undefined, and their derivatives.

        A prediction on the right side of a limit has no error.
        """
        errors, slopes = self._compute_differences(predicted)
        return self._clip_at_limits(errors), slopes

    def _clip_at_limits(self, errors: np.ndarray) -> np.ndarray:
        return np.where(errors * self._sides > 0, 0, errors)

    @cached_property
    def _sides(self) -> np.ndarray:
        """Those of the cells, on the transformed scale."""
        return np.asarray(self.cells.sides * np.sign(self.transformed[1]))

    def _compute_differences(self, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        measured, _, spreads = self.transformed
        if len(censored := self.cells.censored):  # a logarithm needs the sign of the limit
            limits, predicted = self.cells.measured[censored], predicted.copy()
            values = predicted[..., censored]
            is_zero = (self.cell_floors[censored] == 0) & (values * limits < 1e-100 * limits**2)
            predicted[..., censored] = np.where(is_zero, 1e-100 * limits, values)
        with np.errstate(all="ignore"):
            values, slopes = transform(predicted, self.cell_floors)
            errors = (values - measured) / spreads
            has_wrong_sign = (self.cell_floors == 0) & (predicted * self.cells.measured < 0)
            return np.where(np.isinf(errors) | has_wrong_sign, np.nan, errors), slopes / spreads

    @np.errstate(all="ignore")
    def evaluate(
        self, parameters: np.ndarray, shifts: np.ndarray | None = None, differentiate: bool = True
    ) -> Misfit:
        """`shifts` (runs, run parameters) are added to the measured starts, or are the effects."""
        predicted, jacobian = self._solve(parameters, shifts, differentiate)
        errors, slopes = self._compute_differences(predicted)
        is_solved = ~np.isnan(errors)
        residuals = np.where(is_solved, errors, 0)
        if self.is_robust:
            residuals, excess = compress_errors(residuals)
            slopes = slopes / excess
        jacobian *= slopes[:, None]
        jacobian[~(is_solved & np.isfinite(jacobian.sum(1)))] = 0
        if self.noise is not None:
            residuals = self.noise.whiten(residuals[:, None])[:, 0]
            jacobian = self.noise.whiten(jacobian)

        extra = self.penalty(self.program, parameters) if self.penalty else None
        cost, weights, variances = self.compute_cost(
            residuals, is_solved, float(extra[0] @ extra[0]) if extra else 0.0
        )
        jacobian *= weights[:, None]
        residuals, width = residuals * weights, len(parameters) * differentiate
        if len(censored := self.cells.censored):  # rows with the cost's gradient and curvature
            signs, errors = -self._sides[censored], self._clip_at_limits(errors)
            slopes, curvatures = compute_derivatives(signs * residuals[censored])
            residuals[censored] = signs * is_solved[censored] * slopes / np.sqrt(curvatures)
            jacobian[censored] *= np.sqrt(curvatures)[:, None]
        jacobian, run_jacobian = jacobian[:, :width], jacobian[:, width:]
        if extra:
            residuals = np.r_[residuals, extra[0] * weights.max()]
            jacobian = np.r_[jacobian, extra[1][:, :width] * weights.max()]
        for index, parameter in self._priors:
            deviation = (parameters[index] - parameter.start) / parameter.prior_sd
            cost, residuals = cost + deviation**2, np.r_[residuals, deviation]
            jacobian = np.r_[jacobian, np.eye(1, width, index) / parameter.prior_sd]
        run_weights = self.group_prior.weights if self.group_prior else None
        if run_weights is not None:
            deviations = (
                self.free_starts * run_weights * (0 if shifts is None else shifts)
            ).ravel()
            cost, residuals = cost + deviations @ deviations, np.r_[residuals, deviations]
            jacobian = np.pad(jacobian, [(0, len(deviations)), (0, 0)])
        cost = float(cost) if cost < np.inf else np.inf
        return Misfit(cost, residuals, errors, jacobian, run_jacobian, variances, run_weights)

    def compute_cost(
        self, residuals: np.ndarray, is_solved: np.ndarray, penalty: float = 0.0
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """−2 log likelihood of the residuals (cells,), 1 / each one's noise, and the variances."""
        groups, sizes, log_variances = self.variance_groups
        known = self.cells.mask.shape[1]  # the group of the cells with a known sigma
        counts = np.bincount(groups, is_solved & self.cells.starts.is_counted, known + 1)
        squares = np.bincount(groups, (residuals / sizes) ** 2 * (self.cells.sides == 0), known + 1)
        squares[groups[0]] += penalty / sizes[0] ** 2
        solver_variance = (3 * self.tolerance) ** 2
        variances: np.ndarray = squares / np.maximum(counts, 1) + solver_variance
        variances += self.group_prior.variances if self.group_prior else 0
        costs, unsolved_cost = counts * np.log(variances), UNSOLVED_COST
        if len(censored := self.cells.censored):
            violations = -(self._sides * residuals / sizes)[censored]
            mean_squares = variances
            variances = estimate_variances(mean_squares, counts, violations, groups[censored])
            costs = counts * (np.log(variances) + mean_squares / variances - 1)
        if not self.is_robust and squares[known]:
            costs[known], variances[known], unsolved_cost = squares[known], 1, 1e6
        cost = costs.sum() + log_variances @ is_solved + unsolved_cost * (~is_solved).sum()
        if len(censored):
            cost -= 2 * log_ndtr(-violations / np.sqrt(variances)[groups[censored]]).sum()
        return float(cost), is_solved / (np.sqrt(variances)[groups] * sizes), variances

    @cached_property
    def variance_groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each (cells,): the group that shares a variance, the relative noise, and 2 log of it."""
        cells, (_, slopes, spreads) = self.cells, self.transformed
        is_known = np.isfinite(cells.sigma) & (not self.pools_variance)
        groups = np.where(is_known, cells.mask.shape[1], cells.targets * (not self.pools_variance))
        sizes = np.where(is_known, np.abs(cells.sigma * slopes) / spreads, 1)
        return groups, sizes, 2 * np.log(sizes)

    @cached_property
    def _priors(self) -> list[tuple[int, Parameter]]:
        return [(k, p) for k, p in enumerate(self.experiment.parameters) if p.prior_sd < np.inf]

    def _solve(
        self, parameters: np.ndarray, shifts: np.ndarray | None, differentiate: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictions (cells,), and their Jacobian in the parameters and then the shifts."""
        cells, runs, is_shifted = self.cells, self.cells.runs, bool(self.free_starts.any())
        columns = [parameter.input_index for parameter in self.experiment.run_parameters]
        if is_shifted and shifts is not None:
            runs = replace(runs, inputs=runs.inputs.copy())
            runs.inputs[:, columns] += (shifts * self.free_starts)[cells.solved_run_indices]
        solution = self.program.solve(
            parameters,
            runs,
            self.tolerance,
            cells.solved_mask if differentiate else None,
            None if self.restarts is None else self.restarts[cells.solved_rows],
            MAX_SOLVER_STEPS,
            by_inputs=is_shifted and differentiate,
        )
        jacobian = solution.jacobian if differentiate else np.zeros((len(cells), 0))
        if is_shifted and differentiate:
            first = len(self.experiment.parameters)
            constants, inputs, weights = np.split(
                jacobian, [first, first + runs.inputs.shape[1]], 1
            )
            jacobian = np.c_[constants, weights, inputs[:, columns]]
        return solution.outputs[cells.solved_mask], jacobian


def compress_errors(errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The errors, logarithmic beyond ROBUST_THRESHOLD, and the reciprocal of their derivative."""
    excess = np.maximum(np.abs(errors) / ROBUST_THRESHOLD, 1)
    return errors * (1 + np.log(excess)) / excess, excess
