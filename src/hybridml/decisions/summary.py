"""What is reported of an optimum: its interval, its gain, and the objective around it."""

from typing import NamedTuple

import numpy as np

from hybridml.decisions.cases import Cases, concatenate_cases
from hybridml.decisions.goal import Goal
from hybridml.decisions.optimization import Optimization, Optimum
from hybridml.decisions.posterior import compute_principal_steps
from hybridml.decisions.surrogate import Surrogate

NORMAL_SCORE = 1.96  # of a two-sided 95% interval
SLICE_POINT_COUNT = 61


class ObjectiveValues(NamedTuple):
    """At each case's last row. Each array is (cases,), and NaN without a prediction."""

    values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    meets_conditions: np.ndarray
    in_domain: np.ndarray


class Summary(NamedTuple):
    """Each array is over the optima."""

    best: ObjectiveValues
    own: ObjectiveValues  # at the table's own settings
    gain_uncertainties: np.ndarray  # the half-width of a 95% interval; NaN if unknown


def evaluate_objective(goal: Goal, cases: Cases) -> ObjectiveValues:
    assert goal.objective is not None
    response, starts = goal.simulator.evaluate(cases, goal.term_names), cases.edges[:-1]
    values = goal.get_known_values(cases) | response.values
    ends = goal.objective.evaluate_range(values, response.lower, response.upper)
    results = np.where(response.is_valid, [goal.objective.evaluate(values), *ends], np.nan)
    flags = (
        (goal.compute_margins(cases, response) >= 0).all(1),
        response.in_domain | ~response.is_valid,
    )
    return ObjectiveValues(
        *results[:, cases.edges[1:] - 1], *(np.logical_and.reduceat(x, starts) for x in flags)
    )


def summarize(result: Optimization) -> Summary:
    goal = result.goal
    best = concatenate_cases([optimum.case for optimum in result.optima])
    own = concatenate_cases([optimum.space.case for optimum in result.optima])
    summary = Summary(
        evaluate_objective(goal, best), evaluate_objective(goal, own), np.full(len(best), np.nan)
    )
    if (
        goal.simulator.observations
        and np.isfinite(gains := summary.best.values - summary.own.values).any()
    ):
        summary.gain_uncertainties[:] = _compute_gain_uncertainties(goal, best, own, gains)
    return summary


def _compute_gain_uncertainties(
    goal: Goal, best: Cases, own: Cases, gains: np.ndarray
) -> np.ndarray:
    """The root mean square error of `gains` under the posterior, in which shared errors cancel."""
    assert goal.objective is not None
    cases = concatenate_cases([best, own])
    rows = (cases.edges[1:] - 1).reshape(2, -1).T
    linearization = goal.simulator.linearize(cases, goal.term_names)
    surrogate = Surrogate(goal, cases, linearization)
    sites = surrogate.create_sites(cases, linearization).take(rows)
    means, covariances = surrogate.posterior.predict(sites)
    steps = compute_principal_steps(covariances)
    steps = np.concatenate([np.zeros_like(steps[:1]), steps]).reshape(
        1 + len(steps), len(rows), -1, 2
    )
    values = {name: column[rows] for name, column in goal.get_known_values(cases).items()}
    values |= {name: means[..., k] + steps[:, :, k] for k, name in enumerate(goal.quantities)}
    objectives = np.broadcast_to(goal.objective.evaluate(values), (len(steps), *rows.shape))
    draws = objectives[..., 0] - objectives[..., 1]
    return np.asarray(
        NORMAL_SCORE * np.sqrt((draws[0] - gains) ** 2 + ((draws[1:] - draws[0]) ** 2).sum(0))
    )


def compute_slice(goal: Goal, optimum: Optimum, index: int) -> tuple[np.ndarray, ObjectiveValues]:
    """The values of the variable `index`, and the objective at each with the others optimal."""
    space, variable = optimum.space, optimum.space.variables[index]
    is_discrete = variable.is_discrete
    units = (
        variable.encode(variable.choices) if is_discrete else np.linspace(0, 1, SLICE_POINT_COUNT)
    )
    points = np.where(space.owners == index, units[:, None], optimum.point)
    return variable.decode(units), evaluate_objective(goal, space.decode(points))
