"""Decides whether the runs' first measurements are exact, or as noisy as the later ones."""

from dataclasses import replace

import numpy as np

from hybridml.estimation.equations.blocks import eliminate_shifts
from hybridml.estimation.equations.noise import Noise
from hybridml.estimation.equations.objective import UNSOLVED_COST, Likelihood

# In −2 log marginal likelihood. A noisy start that counts as exact can halve the intervals.
MIN_EXACT_GAIN = 6.0


def fit_noise(objective: Likelihood, parameters: np.ndarray, shifts: np.ndarray) -> Noise:
    """The noise of the errors that remain once the free shifts are at their linearized optimum."""
    objective, cells = replace(objective, noise=None), objective.cells
    misfit = objective.evaluate(parameters, shifts, differentiate=bool(objective.free_starts.any()))
    reduced = eliminate_shifts(misfit, cells.run_indices, objective.free_starts)
    measured, _, spreads = objective.transformed
    is_solved = ~np.isnan(misfit.errors)
    weights = objective.compute_cost(np.nan_to_num(misfit.errors), is_solved)[1]
    changes = (reduced.residuals - misfit.residuals)[: len(cells)]
    errors = misfit.errors + changes / np.where(is_solved, weights, 1)
    errors[cells.censored] = np.nan
    # A known sigma or a transform already sets the relative size of the errors.
    is_additive = np.isinf(objective.cell_floors) & np.isnan(cells.sigma)
    values = np.where(is_additive, errors + measured / spreads, 1)
    return Noise.fit(errors, values, cells.targets, cells.previous)


def fit_noise_model(
    objective: Likelihood, parameters: np.ndarray, shifts: np.ndarray, ridge: np.ndarray
) -> Likelihood:
    """The objective with the free starts and the noise that the errors at `parameters` indicate."""
    mask = select_noisy_starts(objective, parameters, shifts, ridge)
    objective = replace(objective, noisy_starts=mask)
    return replace(objective, noise=fit_noise(objective, parameters, shifts))


def initialize_shifts(
    objective: Likelihood, parameters: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Each run keeps its shifts, unless it fits far better from a typical start.

    A noisy start may lie where the run diverges, as a negative one does in logistic growth.
    """
    cells, experiment = objective.cells, objective.experiment
    columns = [parameter.input_index for parameter in experiment.run_parameters]
    starts = experiment.runs.inputs[experiment.runs.edges[:-1]][:, columns]
    typical = np.median(np.abs(starts[np.unique(cells.run_indices)]), 0) - starts
    costs = []
    for candidate in (shifts, typical):
        errors = objective.evaluate(parameters, candidate, differentiate=False).errors
        costs.append(np.bincount(cells.run_indices, np.fmin(errors**2, UNSOLVED_COST), len(starts)))
    return np.where((costs[1] < costs[0] / 4)[:, None], typical, shifts)


def select_noisy_starts(
    objective: Likelihood,
    parameters: np.ndarray,
    shifts: np.ndarray,
    ridge: np.ndarray,
) -> np.ndarray:
    """A mask (run parameters,), by the marginal likelihood of the linearized equations.

    The starts also count as exact if any target's errors are autocorrelated even with free starts:
    the equations are then incomplete, and a free start would absorb their error.
    """
    cells, shifts = objective.cells, shifts * objective.free_starts
    targets = [parameter.target_index for parameter in objective.experiment.run_parameters]
    is_start = ~objective.experiment.is_effect
    if not is_start.any():
        return ~is_start
    objective = replace(objective, noisy_starts=True, noise=None)
    noise = fit_noise(objective, parameters, shifts)
    is_noisy = np.full(len(targets), not noise.persistence.any())
    if not is_noisy.any():
        return is_noisy
    has_terms = len(parameters) > len(objective.experiment.parameters)
    objective = replace(objective, noise=noise if has_terms else None)
    misfit, count = objective.evaluate(parameters, shifts), len(cells)
    # The sensitivity of a first measurement to its start is the reciprocal of its noise.
    precisions = misfit.run_jacobian[cells.starts.indices, np.arange(len(targets))] ** 2

    def compute_deviance(mask: np.ndarray) -> float:
        is_free = replace(objective, noisy_starts=mask).free_starts
        residuals = misfit.residuals.copy()
        residuals[:count] -= (misfit.run_jacobian * (shifts * ~is_free)[cells.run_indices]).sum(1)
        reduced = eliminate_shifts(replace(misfit, residuals=residuals), cells.run_indices, is_free)
        design = np.r_[reduced.jacobian, np.diag(np.sqrt(ridge))]
        design /= np.maximum(np.linalg.norm(design, axis=0), 1e-300)
        errors = np.r_[reduced.residuals, np.zeros(len(ridge))]
        errors -= design @ np.linalg.lstsq(design.T @ design, design.T @ errors, rcond=1e-10)[0]
        counts = cells.sum_by_target(cells.starts.is_counted)
        squares = cells.sum_by_target(errors[:count] ** 2) + 1e-3 * counts + 1e-300
        is_known = cells.sum_by_target(np.isnan(cells.sigma)) == 0
        deviance = np.where(is_known, squares, counts * np.log(squares)).sum()
        if objective.group_prior:
            deviance += np.square(errors[count : len(residuals)]).sum()
        prior = np.log(precisions[is_free & cells.starts.may_be_exact & (precisions > 0)]).sum()
        return float(deviance + reduced.log_determinant - prior)

    # What is left of an imperfect learned term also favours free starts, by about a unit per run.
    run_count = len(np.unique(cells.run_indices))
    margin = -2.0 * run_count if has_terms else MIN_EXACT_GAIN
    deviance = compute_deviance(is_noisy)
    for index in np.flatnonzero(is_noisy & is_start):
        candidate = is_noisy & (np.arange(len(targets)) != index)
        if (exact_deviance := compute_deviance(candidate)) < deviance - margin:
            is_noisy, deviance = candidate, exact_deviance
    return is_noisy
