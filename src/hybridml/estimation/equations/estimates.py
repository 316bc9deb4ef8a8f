"""The constants' standard errors and intervals, and notes on what the data do not determine."""

from dataclasses import dataclass, field, replace

import numpy as np

from hybridml.estimation.equations.blocks import eliminate_shifts
from hybridml.estimation.equations.group_prior import allow_for_few_groups
from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.networks import get_weight_slices, reinitialize_inactive_units
from hybridml.estimation.equations.objective import Likelihood
from hybridml.estimation.equations.parameters import ParameterFit
from hybridml.estimation.equations.profiles import (
    NORMAL_SCORE,
    QUANTILE,
    compute_profile_intervals,
    compute_threshold,
)
from hybridml.estimation.equations.roots import describe_other_roots
from hybridml.model.stages.groups import GroupEffects
from hybridml.model.stages.physics import RESULT, Covariance
from hybridml.model.unknowns.functions import Unknown
from hybridml.physics.expressions.text import to_text

MAX_CORRELATION = 0.999  # of two estimates that the data can tell apart
MAX_RELATIVE_ERROR = 1e4  # beyond it, the constant is on a plateau and has no standard error
MIN_INDEPENDENT_SHARE = 1e-3  # of a parameter's effect, that no learned term can reproduce


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float | None  # None where the data do not determine the constant
    lower: float | None  # of the 95% interval; None where the data set no limit
    upper: float | None
    correlations: dict[str, float]  # with each constant that has a standard error
    group_sd: float | None = None  # between groups; of the logarithm if the lower bound is 0
    groups: dict[str, dict[str, float]] = field(default_factory=dict)  # value, lower and upper


def add_group_values(
    estimates: dict[str, Estimate], groups: GroupEffects, members: slice
) -> dict[str, Estimate]:
    """With the mean over `members` of each spread, and of each group's effect and its variance."""
    effects, estimates = groups.effects[members].mean(0), dict(estimates)
    deviations = groups.covariances[members].mean(0).diagonal(0, 1, 2).sqrt()
    scores = effects.new_tensor([0, -NORMAL_SCORE, NORMAL_SCORE])
    for index, name in enumerate(groups.names if estimates else []):
        ends = effects[:-1, [index]] + deviations[:-1, [index]] * scores
        values = groups.add_effect(name, ends.new_tensor(estimates[name].value), ends)
        rows = (dict(zip(("value", "lower", "upper"), x, strict=True)) for x in values.tolist())
        by_label = dict(zip(groups.labels, rows, strict=True))
        spread = float(deviations[-1, index])
        estimates[name] = replace(estimates[name], group_sd=spread, groups=by_label)
    return estimates


def compute_covariance(estimates: dict[str, Estimate]) -> Covariance:
    errors = {name: estimate.standard_error or 0.0 for name, estimate in estimates.items()}
    return {
        name: {other: r * errors[name] * errors[other] for other, r in x.correlations.items()}
        for name, x in estimates.items()
    }


def estimate_constants(fit: ParameterFit, profiles: bool) -> tuple[dict[str, Estimate], list[str]]:
    """The estimates by name, and notes on them. Without `profiles`, intervals are symmetric."""
    objective, values = fit.optimizer.objective, fit.values
    experiment, names = objective.experiment, np.array(objective.experiment.names)
    jacobian = _compute_jacobian(objective, values, fit.optimizer.shifts, len(values))
    is_bound = np.isclose(values, experiment.bounds, rtol=1e-9, atol=0).any(0)
    errors, correlations = _compute_standard_errors(objective, jacobian * ~is_bound, values)
    threshold = compute_threshold(fit.optimizer)
    factors, thresholds = allow_for_few_groups(objective, jacobian * ~is_bound, threshold, QUANTILE)
    errors *= factors
    is_correlated = (np.abs(correlations) > MAX_CORRELATION).sum(1) > 1
    is_vague = (np.isnan(errors) | is_correlated & (errors > np.abs(values) / 2)) & ~is_bound

    notes = [f"The constant {name} is at its bound." for name in names[is_bound]]
    if is_vague.sum() > 1:
        notes.append(
            f"The data cannot tell {_join_names(list(names[is_vague]))} apart, or do not depend on "
            f"them: other values fit about as well. Fix one that you know, or measure more."
        )
    elif is_vague.any():
        notes.append(f"The data do not determine the constant {names[is_vague][0]}.")
    if not fit.is_confirmed:
        notes.append(
            "No two starts reached the same optimum, so a better fit may exist; try other start "
            "values or narrower bounds in data.constants."
        )
    elif not fit.optimizer.converged:
        notes.append("The fit of the constants did not converge; try other start values.")
    notes += describe_other_roots(fit.optimizer)
    if fit.outlier_count:
        notes.append(
            f"The equations' fit ignores {fit.outlier_count} of the measurements as outliers; "
            f"data.keep_suspects=true includes them."
        )
    if len(values) and np.isfinite(objective.floors).any():
        notes.append("The constants are fitted to relative errors, not additive ones.")
    if len(values) and np.isfinite(objective.cells.sigma).all():
        chi_squared = np.square(np.delete(fit.optimizer.residuals, objective.cells.censored)).sum()
        if prior := objective.group_prior:  # each effect adds a term and a parameter
            chi_squared += np.square(fit.optimizer.shifts * prior.weights).sum()
        start_count = objective.free_starts[:, ~experiment.is_effect].sum()
        freedom = np.sum(objective.cells.sides == 0) - start_count - (~is_bound).sum()
        notes.append(f"χ² is {chi_squared:.4g}, with {freedom} degrees of freedom.")
    intervals = values[:, None] + np.outer(errors, [-NORMAL_SCORE, NORMAL_SCORE])
    if profiles:
        intervals = compute_profile_intervals(fit.optimizer, errors, thresholds)
    return _to_estimates(experiment.names, values, errors, intervals, correlations), notes


def estimate_term_constants(
    best: LevenbergMarquardt, unknowns: list[Unknown], members: np.ndarray, values: np.ndarray
) -> tuple[dict[str, Estimate], list[str]]:
    """The estimates for the constants' `values` beside the learned terms, and notes on the terms.

    Only the part of a constant's effect that no change of the weights reproduces is evidence.
    The variance among the `members` (members, parameters) is added.
    """
    objective, count = best.objective, len(values)
    weights = reinitialize_inactive_units(best.weights, unknowns, np.random.default_rng(0))
    jacobian = _compute_jacobian(
        objective, np.r_[best.parameters[:count], weights], best.shifts, count
    )
    constants, by_weight = jacobian[:, :count], jacobian[:, count:]
    independent = _project_out(constants, by_weight)
    errors, correlations = _compute_standard_errors(objective, independent, values)
    # A constant that the terms reproduce only approximately has a small, meaningless remainder.
    is_absorbed = np.linalg.norm(independent, axis=0) < 0.03 * np.linalg.norm(constants, axis=0)
    factors, thresholds = allow_for_few_groups(objective, independent, NORMAL_SCORE**2, QUANTILE)
    errors = np.hypot(errors * factors, members[:, :count].std(0))
    errors[is_absorbed & (errors > np.abs(values))] = np.nan

    system, notes, confounded = objective.experiment.system, [], []
    for learn, span in zip(system.learned, get_weight_slices(unknowns), strict=True):
        bias = by_weight[:, [span.start]]
        if bias.any() and not _project_out(bias, np.delete(by_weight, span, 1)).any():
            confounded.append(
                to_text(learn) if (n := system.find_enclosing_term(learn)) == RESULT else n
            )
    if confounded:
        notes.append(
            f"The data cannot tell the learned terms apart ({_join_names(confounded)}): a part of "
            f"one can move into another. Only their combined effect is determined."
        )
    notes += describe_other_roots(best)
    intervals = values[:, None] + np.outer(errors * np.sqrt(thresholds) / factors, [-1, 1])
    return _to_estimates(objective.experiment.names, values, errors, intervals, correlations), notes


def _compute_jacobian(
    objective: Likelihood, parameters: np.ndarray, shifts: np.ndarray, constant_count: int
) -> np.ndarray:
    """With the shifts eliminated, and the estimated noise corrected for the fitted constants."""
    misfit, cells = objective.evaluate(parameters, shifts), objective.cells
    jacobian = eliminate_shifts(misfit, cells.run_indices, objective.free_starts).jacobian
    count = np.sum(cells.starts.is_counted & ~np.isnan(misfit.errors))
    factor = np.sqrt(max(count - constant_count, 1) / max(count, 1))
    jacobian[: len(cells)] *= np.where(np.isnan(cells.sigma), factor, 1)[:, None]
    return jacobian


def _project_out(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The part of each column outside the span of `basis`, or zero if that is negligible."""
    basis = basis / np.maximum(np.linalg.norm(basis, axis=0), 1e-300)
    remainder = columns - basis @ np.linalg.lstsq(basis, columns, rcond=1e-7)[0]
    lengths = np.linalg.norm(columns, axis=0)
    return remainder * (np.linalg.norm(remainder, axis=0) > MIN_INDEPENDENT_SHARE * lengths)


@np.errstate(all="ignore")
def _compute_standard_errors(
    objective: Likelihood, jacobian: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """√diag((JᵀJ)⁻¹) with NaN in a singular direction, and the matrix of correlations."""
    experiment, lengths = objective.experiment, np.linalg.norm(jacobian, axis=0)
    lengths[lengths == 0] = 1
    _, singular, directions = np.linalg.svd(jacobian / lengths, full_matrices=False)
    # The threshold must exceed the Jacobian's relative error.
    is_regular = singular > (1e-5 if experiment.system.states else 1e-7) * singular.max(initial=0)
    factors = directions[is_regular] / singular[is_regular, None]
    deviations = np.linalg.norm(factors, axis=0)
    errors, scale = deviations / lengths, np.maximum(abs(values), abs(experiment.start_values))
    is_singular = (np.abs(directions[~is_regular]) > 1e-3).any(0)
    errors[is_singular | ((errors > MAX_RELATIVE_ERROR * scale) & (scale > 0))] = np.nan
    return errors, factors.T @ factors / np.outer(deviations, deviations)


def _to_estimates(
    names: list[str],
    values: np.ndarray,
    errors: np.ndarray,
    intervals: np.ndarray,
    correlations: np.ndarray,
) -> dict[str, Estimate]:
    estimates, is_known = {}, np.isfinite(errors)
    for index, name in enumerate(names):
        error, lower, upper = (
            float(x) if np.isfinite(x) else None for x in (errors[index], *intervals[index])
        )
        others = np.flatnonzero(is_known & is_known[index])
        by_name = {names[other]: float(correlations[index, other]) for other in others}
        estimates[name] = Estimate(float(values[index]), error, lower, upper, by_name)
    return estimates


def _join_names(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
