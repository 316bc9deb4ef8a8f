"""Turns each fitted `learn(...)` into a formula, so that a learned rate becomes a rate law."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from hybridml.data.scaling import compute_centre_and_spread
from hybridml.errors import InputError
from hybridml.estimation.equations.directions import Directions
from hybridml.estimation.equations.objective import Likelihood
from hybridml.learners.equation.forms import FormulaVariable, join_terms
from hybridml.learners.equation.learner import EquationLearner
from hybridml.learners.equation.search import SymbolicSearch
from hybridml.learners.equation.variables import generate_variables
from hybridml.model.stages.physics import RESULT
from hybridml.model.unknowns.closed import ClosedTerm, get_argument_symbol
from hybridml.model.unknowns.functions import Unknown
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import Learn, Name, Node, rewrite_tree
from hybridml.physics.solver.program import Program
from hybridml.stats.sampling import subsample_evenly

MAX_ERROR_RATIO = 1.1  # to the networks' error on the training rows
DIGITS = 6


def fit_closed_terms(
    fitted: FittedTerms, objective: Likelihood, directions: Directions, learner: EquationLearner
) -> tuple[FittedTerms, float]:
    """The shortest formulas that fit as well as the best member, and their error ratio to it."""
    experiment, cells = objective.experiment, objective.cells
    calls, unknowns = experiment.system.learned, list(fitted.unknowns)

    def compute_error(program: Program, parameters: np.ndarray) -> float:
        outputs = program.solve(parameters, cells.runs, objective.tolerance).outputs
        errors = objective.compute_errors(outputs[cells.solved_mask])[0]
        return float(np.nan_to_num(np.abs(errors), nan=10).mean())

    members, program = fitted.members.numpy(), experiment.compile(unknowns)
    errors = [compute_error(program, member) for member in members]
    best = members[np.argmin(errors)]
    # A closed term has one unused weight, a network's bias.
    parameters = np.r_[best[: len(fitted.names)], np.zeros(len(calls))]

    formulas, max_numbers = [], max(learner.max_numbers // len(calls), 1)
    for learn, unknown in zip(calls, unknowns, strict=True):
        program = experiment.compile(unknowns, [learn, *learn.arguments])
        samples = program.solve(best, cells.runs, objective.tolerance).outputs
        samples = samples[
            subsample_evenly(np.flatnonzero(np.isfinite(samples).all(1)), learner.max_rows)
        ]
        formulas.append(list(_search_formulas(unknown, samples, max_numbers)))
    candidates = [
        (compute_error(experiment.compile(terms), parameters), terms)
        for terms in zip(*formulas, strict=True)
        if directions.find_violation(terms, parameters[None]) is None
    ]
    if not candidates:
        raise InputError("no closed form meets rising or falling; use model=learn")
    limit = MAX_ERROR_RATIO * max(min(errors), min(error for error, _ in candidates))
    error, terms = next(candidate for candidate in candidates if candidate[0] <= limit)
    closed = FittedTerms(fitted.names, list(terms), torch.from_numpy(parameters[None]))
    return closed, error / (min(errors) or 1)


def describe_closed_terms(closed: FittedTerms, system: System, error_ratio: float) -> list[str]:
    def substitute(node: Node) -> Node:
        if not isinstance(node, Learn):
            return node
        return cast(ClosedTerm, closed.unknowns[node.index]).substitute(list(node.arguments))

    lines = ["The learned terms in closed form, with the constants that they go with:"]
    lines += [f"{to_text(Name(n))} = {float(x):.10g}" for n, x in closed.constants.items()]
    for name in system.learned_terms:
        text = to_text(rewrite_tree(system.terms[name], substitute))
        lines.append(f"{'prediction' if name == RESULT else name} = {text}")
    return [
        "\n  ".join(lines),
        f"the closed form has {error_ratio:.2f} times the training error of the networks",
    ]


def _search_formulas(
    unknown: Unknown, samples: np.ndarray, max_numbers: int
) -> Iterator[ClosedTerm]:
    """One for each length, from the term's value and then its arguments, (rows, 1 + arguments)."""
    variables: list[FormulaVariable] = []
    for k, argument in enumerate(unknown.arguments):
        values = samples[:, k + 1]
        lowest = min(argument.low, values.min()) - argument.clamp_width / 2
        variables += generate_variables(
            k, get_argument_symbol(k), values, lowest, argument.direction
        )
    bends = [argument.clamp_width for argument in unknown.arguments]
    scale = compute_centre_and_spread(samples[:, 0])[1]
    search = SymbolicSearch(variables, samples[:, 1:], samples[:, 0] / scale, np.ones(len(samples)))
    for form in search.find_best_forms(max_numbers):
        text = join_terms(form.format_terms(scale, DIGITS))
        gate = unknown.reach, unknown.fade
        term = ClosedTerm(list(unknown.arguments), 1.0, 0, *gate, text, bends)
        yield replace(term, holes=unknown.holes, hole_reach=unknown.hole_reach)
