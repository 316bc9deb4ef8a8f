"""Fits the constants with every `learn` at zero, and selects the noise model and the outliers."""

from dataclasses import dataclass, replace

import numpy as np

from hybridml.config.settings import Settings
from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.group_prior import compute_effect_deviances, fit_group_effects
from hybridml.estimation.equations.levenberg_marquardt import ROUGH_PRECISION, LevenbergMarquardt
from hybridml.estimation.equations.multistart import (
    MAX_STEPS,
    PRECISION,
    run_descent,
    search_constants,
)
from hybridml.estimation.equations.objective import Likelihood
from hybridml.estimation.equations.run_starts import (
    fit_noise,
    initialize_shifts,
    select_noisy_starts,
)
from hybridml.stats.noise import MIN_DEVIANCE_GAIN

# Relative errors replace least squares only for a clear gain in −2 log likelihood:
# MIN_DEVIANCE_GAIN plus GAIN_PER_CELL for each cell, or else DECISIVE_GAIN.
GAIN_PER_CELL, DECISIVE_GAIN = 0.75, 35.0
ROUNDING_ERROR = 1e-4  # relative; errors that are all below it are not measurement noise
RELATIVE_FLOOR = 0.03  # in spreads, for a target that is zero or changes sign
SUSPECT_SCORE, OUTLIER_SCORE = 6.0, 10.0  # in standard deviations of the other errors
MAX_OUTLIER_SHARE = 0.03
MIN_OUTLIER_ERROR = 0.1  # in spreads of the target
NOISE_MODEL_CELLS = 600  # a fold of balances selects its noise model on about this many
MIN_DEGREES_OF_FREEDOM = 5  # to test for outliers


@dataclass(frozen=True)
class ParameterFit:
    optimizer: LevenbergMarquardt  # at the optimum; its objective has the selected noise model
    is_confirmed: bool  # several starts reached the optimum
    outlier_count: int = 0

    @property
    def values(self) -> np.ndarray:
        return self.optimizer.parameters


def fit_parameters(
    objective: Likelihood, settings: Settings, thorough: bool = True
) -> ParameterFit:
    """Maximum likelihood on `objective.cells`, from the experiment's start values.

    `thorough=False` tries fewer starts and converges less tightly, which suffices for a fold.
    """
    fit = _fit_cells(objective, settings, thorough)
    is_suspect = _find_suspects(fit.optimizer)
    if settings.data.keep_suspects or not is_suspect.any():
        return fit
    # An outlier may have drawn the fit to itself, so the search is repeated without the suspects.
    cells = objective.cells
    trimmed = _fit_cells(replace(objective, cells=cells.select(~is_suspect)), settings, thorough)
    is_outlier = _confirm_outliers(trimmed.optimizer, cells, is_suspect)
    if not is_outlier.any():
        return fit
    if (is_outlier != is_suspect).any():
        trimmed = _fit_cells(
            replace(objective, cells=cells.select(~is_outlier)), settings, thorough
        )
    return replace(trimmed, outlier_count=int(is_outlier.sum()))


def _fit_cells(objective: Likelihood, settings: Settings, thorough: bool) -> ParameterFit:
    has_states = bool(objective.experiment.system.states)
    if not has_states:  # without a solver, the tolerance is only the smallest noise considered
        objective = replace(objective, tolerance=1e-8)
    if settings.correction == "ratio":
        objective = replace(objective, floors=_get_relative_floors(objective))
    cells = objective.cells
    if has_states and not thorough and not objective.experiment.groups:
        objective = objective.subsample(NOISE_MODEL_CELLS)
    best, is_confirmed = search_constants(objective, settings.seed, thorough)
    if not objective.experiment.is_effect.all():
        objective = replace(objective, noisy_starts=True)
        best.shifts = initialize_shifts(objective, best.parameters, best.shifts)
        best = _refit(best, objective)
    else:
        best = fit_group_effects(best, PRECISION)
    if settings.correction == "auto":
        best = _select_error_scale(best)
    mask = select_noisy_starts(best.objective, best.parameters, best.shifts, best.ridge)
    if not mask.all():
        best = _refit(best, replace(best.objective, noisy_starts=mask))

    final, precision = replace(best.objective, is_robust=False), PRECISION / 10
    if len(final.cells) < len(cells):
        final, precision = replace(final, cells=cells), ROUGH_PRECISION
        floors = np.where(np.isinf(final.floors), np.inf, _get_relative_floors(final))
        final = replace(final, floors=floors)
        if final.free_starts.any():
            best.shifts = initialize_shifts(final, best.parameters, best.shifts)
    if not has_states:
        final, precision = replace(final, tolerance=1e-16), 1e-15 if thorough else 1e-10
    elif thorough:
        final, precision = replace(final, tolerance=min(final.tolerance, 1e-8)), 1e-6
    best = fit_group_effects(best.restart(final), PRECISION / 100)
    best = run_descent(best, precision)
    if thorough and not has_states:  # a narrow curved valley takes hundreds of cheap steps
        best.run(5 * MAX_STEPS, precision)
    return ParameterFit(best, is_confirmed)


def _refit(optimizer: LevenbergMarquardt, objective: Likelihood) -> LevenbergMarquardt:
    return fit_group_effects(optimizer.restart(objective).run(MAX_STEPS // 2, PRECISION), PRECISION)


def _get_relative_floors(objective: Likelihood) -> np.ndarray:
    cells = objective.cells
    has_one_sign = np.abs(cells.sum_by_target(np.sign(cells.measured))) == cells.mask.sum(0)
    return np.where(has_one_sign, 0, RELATIVE_FLOOR * cells.compute_spreads(cells.measured))


def _select_error_scale(additive: LevenbergMarquardt) -> LevenbergMarquardt:
    """The fit with relative errors for each target whose likelihood clearly prefers them."""
    objective, cells = additive.objective, additive.objective.cells
    # Autocorrelated errors are those of the equations, and say nothing about the noise.
    persistence = fit_noise(objective, additive.parameters, additive.shifts).persistence
    is_candidate = (cells.sum_by_target(np.isfinite(cells.sigma)) == 0) & ~persistence.any()
    sizes = np.abs(additive.errors) * objective.transformed[2]
    is_candidate &= cells.sum_by_target(sizes > ROUNDING_ERROR * np.abs(cells.measured)) > 0
    if not is_candidate.any():
        return additive
    floors = np.where(is_candidate, _get_relative_floors(objective), np.inf)
    objective = replace(objective, floors=floors)
    fits = [_refit(additive, objective)]
    # The additive optimum may have the wrong sign.
    if not (objective.experiment.system.states or objective.group_prior):
        start = objective.experiment.start_values
        fits.append(LevenbergMarquardt(objective, start).run(MAX_STEPS // 2, PRECISION))
    relative = min(fits, key=lambda fit: fit.cost)
    gains = _compute_deviances(additive) - _compute_deviances(relative)
    threshold = np.minimum(MIN_DEVIANCE_GAIN + GAIN_PER_CELL * cells.mask.sum(0), DECISIVE_GAIN)
    loses_cells = cells.sum_by_target(np.isnan(relative.errors) > np.isnan(additive.errors)) > 0
    is_relative = is_candidate & (gains > threshold) & ~loses_cells
    if not is_relative.any():
        return additive
    return _refit(relative, replace(objective, floors=np.where(is_relative, floors, np.inf)))


def _compute_deviances(fit: LevenbergMarquardt) -> np.ndarray:
    """(targets,): −2 log likelihood in the measurements' units, with the transform's Jacobian."""
    cells, (_, slopes, spreads) = fit.objective.cells, fit.objective.transformed
    is_counted = cells.starts.is_counted & ~np.isnan(fit.errors)
    counts = cells.sum_by_target(is_counted)
    variances = cells.sum_by_target(np.nan_to_num(fit.errors) ** 2) / np.maximum(counts, 1)
    jacobian_terms = cells.sum_by_target(2 * np.log(np.abs(spreads / slopes)) * is_counted)
    variances += (3 * fit.objective.tolerance) ** 2
    return counts * np.log(variances) + jacobian_terms + compute_effect_deviances(fit, variances)


def _find_suspects(fit: LevenbergMarquardt) -> np.ndarray:
    """A mask of the few cells whose error, or whose value, dominates all the others of a target."""
    cells, values = fit.objective.cells, fit.objective.transformed[0]
    is_suspect = np.zeros(len(cells), bool)
    if cells.starts.is_counted.sum() <= len(fit.start) + MIN_DEGREES_OF_FREEDOM:
        return is_suspect
    for target in np.unique(cells.targets):
        indices = np.flatnonzero(cells.targets == target)
        if len(indices) <= MIN_DEGREES_OF_FREEDOM + 1:
            continue
        # A fit that passes through an extreme value has no large error there.
        offsets = values[indices] - np.median(values[indices])
        for deviations, score in (fit.residuals[indices], SUSPECT_SCORE), (offsets, OUTLIER_SCORE):
            order = np.argsort(np.abs(deviations))
            squares = deviations[order] ** 2
            ranks = np.arange(len(order) - 1 - int(MAX_OUTLIER_SHARE * len(order)), len(order))
            smaller = squares.cumsum()[ranks - 1]
            dominates = squares[ranks] > smaller * np.maximum(score**2 / ranks, 0.25)
            if dominates.any():
                is_suspect[indices[order[ranks[dominates][0] :]]] = True
    return is_suspect


def _confirm_outliers(
    trimmed: LevenbergMarquardt, cells: MeasuredCells, is_suspect: np.ndarray
) -> np.ndarray:
    """The suspects whose prediction error is large, allowing for the uncertainty of the fit."""
    objective = trimmed.objective
    floors = np.broadcast_to(objective.floors, cells.mask.shape[1])
    # A logarithm is undefined for a suspect that is zero or has the other sign.
    floors = np.where(floors == 0, 1e-3 * np.abs(objective.cells.measured).min() + 1e-150, floors)
    shifts = trimmed.shifts * objective.free_starts
    objective = replace(objective, cells=cells, floors=floors, noisy_starts=True)
    misfit = objective.evaluate(trimmed.parameters, shifts)
    residuals, jacobian = misfit.residuals[: len(cells)], misfit.jacobian[: len(cells)]
    counts = cells.sum_by_target(~is_suspect & cells.starts.is_counted)
    counts = np.maximum(counts * (1 - len(trimmed.start) / counts.sum()), 1)
    variances = (cells.sum_by_target(residuals**2 * ~is_suspect) / counts)[cells.targets] + 1e-30
    jacobian = jacobian / np.sqrt(variances)[:, None]
    jacobian /= np.maximum(np.abs(jacobian[~is_suspect]).max(0), 1e-100)
    covariance = np.linalg.pinv(jacobian[~is_suspect].T @ jacobian[~is_suspect], 1e-14)
    variances *= 1 + np.abs((jacobian @ covariance * jacobian).sum(1))
    is_large = residuals**2 > OUTLIER_SCORE**2 * variances
    return is_suspect & is_large & (np.abs(misfit.errors) > MIN_OUTLIER_ERROR)
