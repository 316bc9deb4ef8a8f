"""Fits the constants and the `learn` terms of the equations, on all rows and in each fold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import torch

from hybridml.config.settings import Settings
from hybridml.data.splits import Folds
from hybridml.errors import InputError
from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.closed_terms import describe_closed_terms, fit_closed_terms
from hybridml.estimation.equations.directions import Directions
from hybridml.estimation.equations.estimates import (
    Estimate,
    add_group_values,
    estimate_constants,
    estimate_term_constants,
)
from hybridml.estimation.equations.experiment import Experiment
from hybridml.estimation.equations.group_prior import GroupEstimates, estimate_groups
from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.networks import make_unknowns, set_argument_ranges
from hybridml.estimation.equations.objective import Likelihood
from hybridml.estimation.equations.parameters import ParameterFit, fit_parameters
from hybridml.estimation.equations.ridge_path import RidgePathSearch, TermProblem
from hybridml.kernels import map_parallel
from hybridml.learners.equation.learner import EquationLearner
from hybridml.learners.task import Monitor
from hybridml.learners.terms import TermLearner, get_term_learner
from hybridml.model.stages.groups import GroupEffects
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.mechanisms.balances import Balances
from hybridml.stats.sampling import subsample_evenly

MAX_FORMULA_ROWS = 20_000  # for a fold's constants, and for the learned terms
EXTRA_REACH = 0.25  # in ranges; a term inside the equations extrapolates further than a correction


@dataclass(frozen=True)
class EquationParameters:
    constants: dict[str, float]  # fitted with every learn at zero
    terms: FittedTerms | None  # gated by the argument ranges of its training rows


@dataclass(frozen=True)
class EquationFit:
    final: EquationParameters
    folds: list[EquationParameters]  # empty without validation
    estimates: dict[str, Estimate]  # of final.constants
    term_estimates: dict[str, Estimate]  # of the constants beside the learned terms
    notes: list[str]  # about the constants
    term_notes: list[str]  # about the learned terms
    curves: list[dict[str, float | None]]
    constant_fit: ParameterFit
    # With `per_group` constants: of the final fit without `learn`, and then of each member.
    group_estimates: list[GroupEstimates] = field(default_factory=list)
    groups: GroupEffects | None = None

    def profile_constants(self) -> dict[str, Estimate]:
        """`estimates` with profile intervals, which a fit with `learn` leaves out to save time."""
        estimates = estimate_constants(self.constant_fit, profiles=True)[0]
        return add_group_values(estimates, self.groups, slice(1)) if self.groups else estimates


def fit_equations(
    experiment: Experiment,
    folds: Folds | None,
    settings: Settings,
    monitor: Monitor,
    directions: Mapping[str, int] = MappingProxyType({}),
) -> EquationFit:
    """`directions` maps an input column to 1 for a rising prediction, or −1 for a falling one."""
    learner = get_term_learner(settings.model, bool(experiment.system.learned))
    profiles = monitor.profiles and not experiment.system.learned
    result, fits = _fit_constants(experiment, folds, settings, learner.tolerance, profiles)
    if experiment.system.learned:
        result = _add_terms(result, fits, folds, learner, settings, monitor, directions)
    if experiment.groups is None:
        return result
    groups = replace(
        experiment.groups,
        effects=torch.from_numpy(np.stack([x.effects for x in result.group_estimates])),
        covariances=torch.from_numpy(np.stack([x.covariances for x in result.group_estimates])),
    )
    return replace(
        result,
        estimates=add_group_values(result.estimates, groups, slice(1)),
        term_estimates=add_group_values(result.term_estimates, groups, slice(1, None)),
        groups=groups,
    )


def _fit_constants(
    experiment: Experiment,
    folds: Folds | None,
    settings: Settings,
    tolerance: float,
    profiles: bool,
) -> tuple[EquationFit, list[ParameterFit]]:
    """The result with every `learn` at zero, and the fits on all rows and then in each fold."""
    mask, names = np.isfinite(experiment.measured), experiment.names
    if settings.correction == "ratio" and not experiment.system.states:
        mask &= experiment.measured > 0
    if mask.sum() <= len(names):
        raise InputError(f"{len(names)} constants cannot be fitted to {mask.sum()} measurements")
    objective = Likelihood(MeasuredCells(experiment, mask), experiment.compile([]), tolerance)

    def fit_fold(rows: np.ndarray) -> ParameterFit:
        if not mask[rows].any():
            raise InputError("a validation fold has no training measurement; set validation=none")
        return fit_parameters(_limit_rows(objective.select_rows(rows)), settings, thorough=False)

    fits = [fit_parameters(objective, settings)]
    _check_solution(fits[0].optimizer)
    fits += map_parallel(fit_fold, folds.trains if folds else [])
    final, *by_fold = (
        EquationParameters(dict(zip(names, fit.values.tolist(), strict=True)), None) for fit in fits
    )
    estimates, notes = estimate_constants(fits[0], profiles)
    groups = [estimate_groups(fits[0].optimizer)] if experiment.groups else []
    return EquationFit(final, by_fold, estimates, {}, notes, [], [], fits[0], groups), fits


def _add_terms(
    result: EquationFit,
    fits: list[ParameterFit],
    folds: Folds | None,
    learner: TermLearner,
    settings: Settings,
    monitor: Monitor,
    directions: Mapping[str, int],
) -> EquationFit:
    """`fits` are those of the constants on all rows, and then in each fold."""
    from hybridml.estimation.equations.module import TermModule
    from hybridml.learners.network.trainer import train

    experiment, policy = fits[0].optimizer.objective.experiment, settings.extrapolation
    scored_by = folds.scored_by if folds else np.full(len(experiment.measured), -1)
    problems, constraints = [], []
    for index, fit in enumerate(fits):
        fitted = fit.optimizer.objective
        # For balances, `Noise` weights the errors, since a state may approach zero.
        is_additive = experiment.system.states and settings.correction != "ratio"
        floors = np.inf if is_additive else fitted.floors
        objective = _limit_rows(
            replace(fitted, tolerance=learner.tolerance, floors=floors, is_robust=True)
        )
        constraints.append(constraint := Directions(directions, objective))
        if index == 0 and (violation := constraint.find_violation([], fit.values[None])):
            raise InputError(violation)
        unknowns = make_unknowns(objective, fit.values, learner.units)
        unknowns = constraint.constrain(unknowns, fit.values)
        program, penalty = experiment.compile(unknowns), constraint.make_penalty()
        objective = replace(objective, program=program, penalty=penalty)
        is_scored = (scored_by == index - 1) & (index > 0)
        shifts = fit.optimizer.shifts * fitted.free_starts
        problems.append(TermProblem(objective, unknowns, fit.values, shifts, is_scored))

    # Without validation, each member trains on all rows from different starts.
    members = problems[1:] or problems * settings.members
    search = RidgePathSearch(problems[0], members, learner.ridge, learner.starts, settings.seed)
    module = TermModule(search, learner.training.steps)
    train(cast(Any, module), settings.trainer, monitor)
    if not search.stages:
        raise InputError("the trainer's limits left no step in which to fit the learned terms")

    final_fits = search.get_final_fits()
    by_problem = [final_fits, *map(search.get_fold_fits, range(len(problems) - 1))]
    terms: list[FittedTerms] = []
    notes: list[str] = []
    for problem, constraint, optimizers in zip(problems, constraints, by_problem, strict=True):
        weights = np.stack([optimizer.parameters for optimizer in optimizers])
        objective = problem.objective
        if experiment.groups:  # the ranges and the closed forms are of the groups' own values
            effects = np.mean([fit.shifts * fit.objective.free_starts for fit in optimizers], 0)
            cells = objective.cells.with_effects(effects[:, experiment.is_effect])
            objective = replace(objective, cells=cells)
        unknowns = set_argument_ranges(objective.cells, problem.unknowns, weights, scored_by)
        reach = policy.reach + EXTRA_REACH
        # A state passes through values between its rows, so it may enter a hole in training too.
        depth = reach if experiment.system.states else policy.reach
        unknowns = [replace(u, reach=reach, hole_reach=depth, fade=policy.fade) for u in unknowns]
        weights = constraint.enforce(unknowns, weights, problem.constants)
        fitted_terms = FittedTerms(experiment.names, unknowns, torch.from_numpy(weights))
        if isinstance(learner, EquationLearner):
            fitted_terms, ratio = fit_closed_terms(fitted_terms, objective, constraint, learner)
            notes = notes or describe_closed_terms(fitted_terms, experiment.system, ratio)
        terms.append(fitted_terms)

    best = min(final_fits, key=lambda fit: fit.cost)
    estimates, term_notes = estimate_term_constants(
        best,
        problems[0].unknowns,
        np.stack([fit.parameters for fit in final_fits]),
        terms[0].members.numpy()[:, : len(experiment.names)].mean(0),
    )
    if len(search.ridges) > 1:
        term_notes.append(f"the best ridge out of fold is {search.ridge:.3g}")
    pairs = zip([result.final, *result.folds], terms, strict=True)
    final, *by_fold = (replace(parameters, terms=each) for parameters, each in pairs)
    term_notes = [note for note in term_notes if note not in result.notes]
    parts = result.estimates, estimates, result.notes, notes + term_notes, module.curves
    # Closed terms have one member, which takes the effects of the best fit.
    member_fits = final_fits if len(terms[0].members) == len(final_fits) else [best]
    groups = list(map(estimate_groups, member_fits)) if experiment.groups else []
    return EquationFit(final, by_fold, *parts, fits[0], result.group_estimates + groups)


def _limit_rows(objective: Likelihood) -> Likelihood:
    cells = objective.cells
    if objective.experiment.system.states or len(cells) <= MAX_FORMULA_ROWS:
        return objective
    return replace(
        objective,
        cells=cells.select(np.isin(cells.rows, subsample_evenly(cells.rows, MAX_FORMULA_ROWS))),
    )


def _check_solution(fit: LevenbergMarquardt) -> None:
    objective, is_solved = fit.objective, ~np.isnan(fit.errors)
    experiment = objective.experiment
    if isinstance(experiment.mechanism, Balances):
        if is_solved.mean() <= 0.5:
            solution = objective.program.solve(fit.parameters, experiment.runs, objective.tolerance)
            cause = "give no finite value"
            if np.isfinite(solution.failures).any():
                cause = f"diverge {experiment.mechanism.describe_failure(solution.failures)}"
            raise InputError(f"the equations {cause}; check them and the values of data.constants")
    elif experiment.parameters and is_solved.sum() <= len(experiment.parameters):
        raise InputError(
            "data.constants: the formula is undefined on nearly all rows; try other start values"
        )
    if experiment.parameters and not (fit.curvature.any() or experiment.system.learned):
        raise InputError(
            f"data.constants: no prediction changes with {', '.join(experiment.names)} near the "
            f"best values that the search reached; try other start values"
        )
