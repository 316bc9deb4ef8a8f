"""Evaluates named terms on tensors, solving their implicit equations.

The solve is plain torch. While an exporter traces it, it takes a fixed number of Newton steps
and reads no row's value. On concrete tensors it stops once every row has converged.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hybridml.physics.expressions.evaluation import LearnEvaluator, Values, evaluate_node
from hybridml.physics.expressions.linearization import Linearization, linearize_terms
from hybridml.physics.expressions.newton_settings import (
    BACKTRACK_FACTOR,
    CROSSING_RATIO,
    RESIDUAL_TOLERANCE,
    SHRINK_LIMITS,
)
from hybridml.physics.expressions.tree import Name, Node, Root, collect_names, find_dependencies

MAX_NEWTON_STEPS = 60  # rejected steps included
SPARE_NEWTON_STEPS = 8  # enough for an unknown to change its sign
# The step limit, and a record of the steps at which rows have converged.
_STEP_BUDGET: ContextVar[tuple[int, list[int]]] = ContextVar("newton_step_budget")
RootSolver = Callable[[Mapping[str, Node], Values, LearnEvaluator | None], dict[str, Tensor]]
_ROOT_SOLVER: ContextVar[RootSolver | None] = ContextVar("root_solver", default=None)
Vector = list[Tensor]  # one tensor for each unknown or equation


class RootSolution(NamedTuple):
    unknowns: dict[str, Tensor]  # NaN where Newton's method has not converged
    residual_errors: dict[str, Tensor]  # by equation, in tolerances: solved where all are <= 1


@contextmanager
def calibrate_newton_steps(predict: Callable[[], object]) -> Iterator[int]:
    """Inside, limit each solve to a few steps more than those of `predict()` needed.

    This keeps a trace small. It yields the limit; a row that needs more steps is NaN.
    """
    step_counts: list[int] = []
    token = _STEP_BUDGET.set((MAX_NEWTON_STEPS, step_counts))
    try:
        predict()
        limit = min(max(step_counts, default=math.inf) + SPARE_NEWTON_STEPS, MAX_NEWTON_STEPS)
        _STEP_BUDGET.set((int(limit), []))
        yield int(limit)
    finally:
        _STEP_BUDGET.reset(token)


@contextmanager
def replace_root_solver(solver: RootSolver) -> Iterator[None]:
    """Inside, `evaluate_terms` takes the unknowns from `solver`, in place of `solve_roots`."""
    token = _ROOT_SOLVER.set(solver)
    try:
        yield
    finally:
        _ROOT_SOLVER.reset(token)


def evaluate_terms(
    terms: Mapping[str, Node],
    values: Values,
    names: Collection[str],
    learned: LearnEvaluator | None = None,
) -> dict[str, Tensor]:
    """`values`, with the terms in `names` and their dependencies added.

    `terms` are in evaluation order, and `values` override them. Without `learned`, each `learn` is
    zero. First derivatives through an unknown are exact, by the implicit function theorem.
    """
    terms, known = _select_terms(terms, values, names), dict(values)
    if any(isinstance(term, Root) for term in terms.values()):
        solver, arguments = _ROOT_SOLVER.get(), (terms, values, learned)
        known |= solver(*arguments) if solver else solve_roots(*arguments).unknowns
    for name, term in terms.items():
        if name not in known:
            known[name] = evaluate_node(term, known, learned)
    return known


def describe_unsolved_rows(
    terms: Mapping[str, Node], values: Values, learned: LearnEvaluator | None = None
) -> dict[str, Tensor]:
    """For each equation, a note and the mask of the unsolved rows where its error is the largest.

    The masks have the broadcast shape of `values` and of the results of `learned`.
    """
    roots = [name for name, term in terms.items() if isinstance(term, Root)]
    if not roots:
        return {}
    errors = solve_roots(_select_terms(terms, values, roots), values, learned).residual_errors
    stacked = torch.stack(torch.broadcast_tensors(*errors.values())).nan_to_num(math.inf)
    largest, index = stacked.max(0)
    return {
        f"{name} has no solution near the guess": (largest > 1) & (index == k)
        for k, name in enumerate(errors)
    }


def _select_terms(
    terms: Mapping[str, Node], values: Values, names: Collection[str]
) -> dict[str, Node]:
    remaining = {name: term for name, term in terms.items() if name not in values}
    required = set(find_dependencies(map(Name, names), remaining))
    return {name: term for name, term in remaining.items() if name in required}


def solve_roots(
    terms: Mapping[str, Node], values: Values, learned: LearnEvaluator | None = None
) -> RootSolution:
    """Solve for every `Root` in `terms` by the method of `newton_settings`."""
    roots = {name: term for name, term in terms.items() if isinstance(term, Root)}
    equations = [root.equation for root in roots.values()]
    required = find_dependencies(map(Name, equations), terms)
    # The terms that depend on an unknown are recomputed in each step, and the others only once.
    known, dependent = dict(values), dict[str, Node]()
    for name, term in terms.items():
        if name in required:
            known[name] = evaluate_node(
                term.guess if isinstance(term, Root) else term, known, learned
            )
            if name not in roots and any(n in roots or n in dependent for n in collect_names(term)):
                dependent[name] = term

    def linearize(point: Vector, with_magnitude: bool = False) -> list[Linearization]:
        variables = dict(zip(roots, point, strict=True))
        results = linearize_terms(dependent, detached, variables, learned, with_magnitude)
        return [results[name] for name in equations]

    detached = {name: value.detach() for name, value in known.items()}
    guess = [detached[name] for name in roots]
    point = _iterate_newton(guess, linearize)

    # One more step, on residuals that carry gradients, gives the implicit function theorem.
    residuals = linearize(point, with_magnitude=True)
    final = known | dict(zip(roots, point, strict=True))
    for name, term in dependent.items():
        final[name] = evaluate_node(term, final, learned)
    errors = {}
    for name, residual in zip(equations, residuals, strict=True):
        floor = 100 * _weigh_tangents(residual, guess) + 1e-290  # for a root at zero
        scale = floor if residual.magnitude is None else floor + residual.magnitude
        errors[name] = residual.value.abs() / (RESIDUAL_TOLERANCE * scale)
    is_solved = reduce(torch.logical_and, (error <= 1 for error in errors.values()))
    jacobian = [[entry.detach() for entry in row] for row in _get_jacobian(residuals)]
    steps = _solve_linear(jacobian, [-final[name] for name in equations])
    unknowns = {}
    for name, x, step in zip(roots, point, steps, strict=True):
        refined = x + step.where(_is_finite(step), 0.0)
        unknowns[name] = refined.where(refined * x >= 0, 0.0).where(is_solved, math.nan)
    return RootSolution(unknowns, errors)


def _iterate_newton(guess: Vector, linearize: Callable[[Vector], list[Linearization]]) -> Vector:
    """The last accepted point. Each step evaluates one trial point, and keeps or rejects it."""
    one = torch.ones((), dtype=torch.float64)
    point, trial, step, scale = guess, guess, [0 * one] * len(guess), [one] * len(guess)
    merit, damping, is_forced = one, one, one > 0
    is_converged = one < 0
    step_limit, step_counts = _STEP_BUDGET.get((MAX_NEWTON_STEPS, []))
    for step_count in range(1, step_limit + 1):
        residuals = linearize(trial)
        is_finite = reduce(torch.logical_and, (_is_finite(r.value) for r in residuals))
        if step_count == 1:
            is_undefined = ~is_finite  # such as a row with a blank input
        accept = (
            is_finite & ~is_converged & (is_forced | (_compute_merit(residuals, scale) < merit))
        )
        new_scale = [r.value.abs() + _weigh_tangents(r, trial) + 1e-290 for r in residuals]
        new_merit = _compute_merit(residuals, new_scale)
        newton_step = _solve_linear(_get_jacobian(residuals), [-r.value for r in residuals])
        new_step, flags = zip(*map(_limit_step, newton_step, trial, guess), strict=True)
        new_forced = reduce(torch.logical_or, flags)
        point, step, scale = (
            [torch.where(accept, a, b) for a, b in zip(new, old, strict=True)]
            for new, old in ((trial, point), (new_step, step), (new_scale, scale))
        )
        merit = torch.where(accept, new_merit, merit)
        is_forced = (accept & new_forced) | (~accept & is_forced)
        damping = torch.where(accept, one, BACKTRACK_FACTOR * damping)
        trial = [x + damping * dx for x, dx in zip(point, step, strict=True)]
        converges = accept & (new_merit <= RESIDUAL_TOLERANCE**2)
        is_converged = is_converged | converges
        if type(converges) is Tensor and not torch.compiler.is_compiling():
            step_counts += [step_count] * bool(converges.any())
            if (is_converged | is_undefined).all():
                break
    return [x.detach() for x in point]


def _limit_step(step: Tensor, point: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
    """The step to try, and whether to accept it even if the residual grows."""
    ratio = point / guess.where(guess != 0, 1.0)
    crosses_zero = (point * guess > 0) & (point * (point + step) <= 0)
    shrinks, is_singular = crosses_zero & (ratio > CROSSING_RATIO), ~_is_finite(step)
    step = torch.where(crosses_zero & (step.abs() > guess.abs()), -guess, step)
    step = torch.where(shrinks, point * (ratio.clamp(*SHRINK_LIMITS) - 1), step)
    step = torch.where(is_singular, (0.01 * point).where(point != 0, 1.0), step)
    return step, shrinks | is_singular


def _compute_merit(residuals: list[Linearization], scale: Vector) -> Tensor:
    return reduce(torch.add, ((r.value / s) ** 2 for r, s in zip(residuals, scale, strict=True)))


def _weigh_tangents(residual: Linearization, sizes: Vector) -> Tensor:
    """Σ |∂residual/∂unknown| · |size|."""
    products = ((tangent * sizes[j]).abs() for j, tangent in residual.tangents.items())
    return reduce(torch.add, products, torch.zeros((), dtype=torch.float64))


def _get_jacobian(residuals: list[Linearization]) -> list[Vector]:
    zero = torch.zeros((), dtype=torch.float64)
    return [[r.tangents.get(j, zero) for j in range(len(residuals))] for r in residuals]


def _is_finite(value: Tensor) -> Tensor:
    return value.abs() < 1e300  # every export format can write this bound


def _solve_linear(matrix: Sequence[Vector], right_side: Vector) -> Vector:
    """Gaussian elimination with partial pivoting, by `where`. NaN where `matrix` is singular."""
    rows = [[*row, value] for row, value in zip(matrix, right_side, strict=True)]
    size, pivots = len(rows), []
    for i in range(size):
        for j in range(i + 1, size):
            swap = rows[j][i].abs() > rows[i][i].abs()
            pairs = list(zip(rows[i][i:], rows[j][i:], strict=True))
            rows[i][i:] = [torch.where(swap, b, a) for a, b in pairs]
            rows[j][i:] = [torch.where(swap, a, b) for a, b in pairs]
        pivots.append(rows[i][i].where(rows[i][i] != 0, 1.0))  # a division by 0 fails in Excel
        for j in range(i + 1, size):
            factor = rows[j][i] / pivots[i]
            rows[j][i + 1 :] = [rows[j][k] - factor * rows[i][k] for k in range(i + 1, size + 1)]
    solution: dict[int, Tensor] = {}
    for i in reversed(range(size)):
        remainder = rows[i][size]
        for k, value in solution.items():
            remainder = remainder - rows[i][k] * value
        solution[i] = remainder / pivots[i]
    is_regular = reduce(torch.logical_and, (rows[i][i] != 0 for i in range(size)))
    return [solution[i].where(is_regular, math.nan) for i in range(size)]
