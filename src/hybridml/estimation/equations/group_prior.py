"""Estimates the spreads of the `per_group` constants, by the method of Lindstrom and Bates (1990).

Penalized least squares for the constants and the effects alternates with maximum likelihood for
the variances of the model that is linearized in the effects. Each takes time linear in the groups.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from hybridml.estimation.equations.blocks import eliminate_shifts, invert_blocks, sum_by_run
from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.objective import GroupPrior, Likelihood

MAX_ALTERNATIONS, MAX_ITERATIONS, MAX_STEPS = 12, 60, 20
TOLERANCE = 0.01  # on the relative change of a variance
MIN_SPREAD = 1e-4  # in units of the error with which one group determines its effect
MAX_LOG_SPREAD = 3.0
MAX_LEVERAGE = 0.9


@dataclass(frozen=True)
class GroupEstimates:
    """One fit's entries of `GroupEffects`, and the leverage of each measurement on its own fit."""

    effects: np.ndarray  # (groups + 1, names)
    covariances: np.ndarray  # (groups + 1, names, names)
    leverages: np.ndarray  # (rows, targets)


def fit_group_effects(fit: LevenbergMarquardt, precision: float) -> LevenbergMarquardt:
    """Alternate until the spreads settle. Without `per_group` constants this returns `fit`."""
    for _ in range(MAX_ALTERNATIONS if fit.objective.experiment.groups else 0):
        previous, values = fit.objective.group_prior, fit.parameters
        objective = update_group_prior(fit.objective, values, fit.shifts)
        fit = fit.restart(objective).run(MAX_STEPS, precision)
        prior = objective.group_prior
        assert prior is not None
        if previous and np.allclose(prior.shrinkages, previous.shrinkages, TOLERANCE / 2, 1e-4):
            break
    return fit


def update_group_prior(
    objective: Likelihood, parameters: np.ndarray, shifts: np.ndarray
) -> Likelihood:
    """The objective with the variances that maximize the linearized marginal likelihood."""
    experiment, cells = objective.experiment, objective.cells
    if experiment.groups is None:
        return objective
    shifts, is_effect = shifts * objective.free_starts, experiment.is_effect
    if objective.group_prior is None:
        zeros = np.zeros(len(is_effect))
        prior = GroupPrior(zeros, np.zeros(cells.mask.shape[1] + 1), zeros)
        objective = replace(objective, group_prior=prior)
    misfit, is_free = objective.evaluate(parameters, shifts), objective.free_starts
    runs, groups = cells.run_indices, objective.variance_groups[0]
    design = misfit.run_jacobian * is_free[runs]
    response = (design * shifts[runs]).sum(1) - misfit.residuals[: len(cells)]
    products = design[:, :, None] * np.c_[design, response][:, None]
    is_solved = ~np.isnan(misfit.errors) & (cells.sides == 0)

    def sum_by_variance(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values * is_solved, cells.mask.shape[1] + 1)

    counts = sum_by_variance(np.ones(len(cells)))
    is_estimated = (counts > 0) & (objective.is_robust | (np.arange(len(counts)) < len(counts) - 1))
    information = (design**2).sum(0) / len(np.unique(runs)) + 1e-100
    highest = np.full(len(is_effect), np.inf)
    highest[is_effect] = np.where(experiment.groups.is_logarithmic, MAX_LOG_SPREAD**2, np.inf)
    # Zero is a fixed point of the iteration, so it starts well above that.
    variances = np.minimum(10 / information + (shifts**2).mean(0), highest)
    scales = np.ones(len(counts))  # of each noise variance, relative to that of `misfit`
    for _ in range(MAX_ITERATIONS):
        blocks = sum_by_run(products / scales[groups, None, None], runs, len(shifts))
        covariances = invert_blocks(blocks[..., :-1], is_effect / variances)
        effects = (covariances @ blocks[..., -1:])[..., 0]
        leverages = (covariances[runs] * products[..., :-1]).sum((1, 2)) / scales[groups]
        squares = sum_by_variance((response - (design * effects[runs]).sum(1)) ** 2)
        # MacKay's update divides each sum of squares by its effective degrees of freedom.
        freedom = np.maximum(counts - sum_by_variance(leverages), 0.01 * counts + 1e-9)
        informed = (1 - np.einsum("rii->ri", covariances) / variances).clip(0).sum(0)
        previous = np.r_[scales, variances]
        scales = np.where(is_estimated, np.maximum(squares / freedom, 1e-8), 1)
        estimates = (effects**2).sum(0) / (informed + 1e-300)
        variances = np.minimum(np.maximum(estimates, MIN_SPREAD**2 / information), highest)
        if np.allclose(np.r_[scales, variances], previous, TOLERANCE / 10, 0):
            break

    start_counts = counts - sum_by_variance(cells.starts.is_counted)
    effect_freedom = np.maximum(counts - freedom - start_counts, 0)
    noise = misfit.variances * scales * effect_freedom / np.maximum(counts - start_counts, 1)
    shrinkages = is_effect * informed / len(np.unique(runs))
    prior = GroupPrior(is_effect / np.sqrt(variances), noise, shrinkages)
    return replace(objective, group_prior=prior)


def compute_effect_deviances(fit: LevenbergMarquardt, variances: np.ndarray) -> np.ndarray:
    """(targets,): what integrating over the effects adds to −2 log likelihood, in equal shares.

    `variances` (targets,) are the mean squared errors, at the estimated effects.
    """
    cells, prior = fit.objective.cells, fit.objective.group_prior
    if prior is None:
        return np.zeros(len(variances))
    covariances = estimate_groups(fit).covariances
    is_spread = covariances[-1].diagonal() > 0
    log_determinants = np.linalg.slogdet(covariances[:, is_spread][:, :, is_spread])[1]
    counts = cells.sum_by_target(cells.starts.is_counted)
    noise_terms = counts * np.log1p(prior.variances[:-1] / variances)
    return np.asarray(noise_terms + (log_determinants[-1] - log_determinants).sum() / len(counts))


def estimate_groups(fit: LevenbergMarquardt) -> GroupEstimates:
    objective, cells, prior = fit.objective, fit.objective.cells, fit.objective.group_prior
    assert prior is not None
    is_effect, is_free, runs = cells.experiment.is_effect, objective.free_starts, cells.run_indices
    misfit = objective.evaluate(fit.parameters, fit.shifts)
    design = misfit.run_jacobian * is_free[runs]
    products = design[:, :, None] * design[:, None]
    covariances = invert_blocks(sum_by_run(products, runs, len(is_free) + 1), prior.weights**2)
    shared = eliminate_shifts(misfit, runs, is_free).jacobian
    shared = np.r_[shared, np.diag(np.sqrt(fit.ridge * ~fit.is_constant))]
    own = (covariances[runs] * products).sum((1, 2))
    own += (shared * _compute_influences(shared))[: len(cells)].sum(1)
    leverages = np.zeros(cells.mask.shape)
    leverages[cells.mask] = own.clip(0, MAX_LEVERAGE) * cells.starts.is_counted
    effects = np.pad(fit.shifts * is_free, [(0, 1), (0, 0)])
    is_spread = (prior.shrinkages > MIN_SPREAD)[is_effect]  # or else the estimate is zero
    covariances = covariances[:, is_effect][:, :, is_effect] * np.outer(is_spread, is_spread)
    return GroupEstimates(effects[:, is_effect] * is_spread, covariances, leverages)


def allow_for_few_groups(
    objective: Likelihood, jacobian: np.ndarray, threshold: float, quantile: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each (constants,): the factor on the standard error, and the profile's threshold.

    The share of a constant's variance that lies between groups has the groups' degrees of freedom,
    and maximum likelihood underestimates it. `jacobian` is that of `eliminate_shifts`.
    """
    prior, shape, count = objective.group_prior, objective.free_starts.shape, jacobian.shape[1]
    if prior is None:
        return np.ones(count), np.full(count, threshold)
    influences, group_count = _compute_influences(jacobian), len(set(objective.cells.run_indices))
    rows, between = (x[-shape[0] * shape[1] :].reshape(*shape, -1) for x in (jacobian, influences))
    shares = (between**2).sum(0) / ((influences**2).sum(0) + 1e-300)  # (run parameters, constants)
    used = (rows * between).sum((0, 2)) / (prior.shrinkages + 1e-9)
    freedom = np.maximum(group_count - used, 1)
    inflation, within = group_count / freedom, 1 - shares.sum(0)
    thresholds = within * threshold + inflation * stdtrit(freedom, quantile) ** 2 @ shares
    return np.sqrt(within + inflation @ shares), thresholds


def _compute_influences(jacobian: np.ndarray) -> np.ndarray:
    """(rows, parameters): the derivative of each estimate in each residual, up to its sign."""
    lengths = np.maximum(np.linalg.norm(jacobian, axis=0), 1e-100)
    return np.asarray(np.linalg.pinv(jacobian / lengths, 1e-7).T / lengths)
