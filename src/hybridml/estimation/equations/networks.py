"""The scaling of each `learn`, derived from the fitted equations, and its initial weights."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from hybridml.estimation.equations.argument_holes import set_holes
from hybridml.estimation.equations.cells import MeasuredCells
from hybridml.estimation.equations.objective import Likelihood
from hybridml.model.unknowns.functions import Argument, Unknown
from hybridml.physics.expressions.tree import Call, find_dependencies, walk_tree

MAX_INACTIVE_OUTPUT = 1e-3  # of a hidden unit that counts as inactive
SMOOTHING = 0.03  # of the absolute value of a slope, in `compute_ridges`


def compute_arguments(
    cells: MeasuredCells,
    unknowns: Sequence[Unknown],
    parameters: np.ndarray,
    restarts: np.ndarray | None = None,
) -> list[np.ndarray]:
    """For each `learn`, its arguments (solved rows, arguments) along the runs of `cells`."""
    calls = cells.experiment.system.learned
    program = cells.experiment.compile(unknowns, [node for c in calls for node in c.arguments])
    values = program.solve(parameters, cells.runs, 1e-6, restarts=restarts).outputs
    return np.split(values, np.cumsum([len(learn.arguments) for learn in calls])[:-1], axis=1)


def make_unknowns(objective: Likelihood, constants: np.ndarray, units: int | None) -> list[Unknown]:
    """Arguments are mapped to [−1, 1], and an output of 1 moves the targets by their spread."""
    cells, system, unknowns = objective.cells, objective.experiment.system, []
    by_call = compute_arguments(cells, [], constants, cells.measured_states[cells.solved_rows])
    for learn, values in zip(system.learned, by_call, strict=True):
        # A state may fall to zero, and so is never taken as a logarithm.
        static = [
            set(find_dependencies([n], system.terms)).isdisjoint(system.states)
            for n in learn.arguments
        ]
        arguments = list(map(Argument.fit, values.T, static))
        unknowns.append(Unknown(arguments, 1.0, units or 4 + 4 * min(len(arguments), 5)))

    effects = np.sqrt(np.mean(compute_effects(unknowns, objective, constants) ** 2, 0))
    nodes = (node for term in system.terms.values() for node in walk_tree(term))
    exponents = {n.arguments[0] for n in nodes if isinstance(n, Call) and n.function == "exp"}
    for learn, unknown, effect in zip(system.learned, unknowns, effects.tolist(), strict=True):
        if learn not in exponents and 0 < effect < np.inf:
            unknown.size = 1 / effect
    return unknowns


def compute_effects(
    unknowns: list[Unknown], objective: Likelihood, constants: np.ndarray
) -> np.ndarray:
    """(cells, unknowns): the derivative of each error, in spreads, in each `learn` at zero."""
    cells, slices = objective.cells, get_weight_slices(unknowns)
    parameters = np.r_[constants, np.zeros(slices[-1].stop)]
    program = objective.experiment.compile(unknowns)
    solution = program.solve(parameters, cells.runs, objective.tolerance, cells.solved_mask)
    slopes = objective.compute_errors(solution.outputs[cells.solved_mask])[1]
    effects = solution.jacobian[:, [len(constants) + span.start for span in slices]]
    return effects * np.where(np.isfinite(slopes), slopes, 0)[:, None]


def get_weight_slices(unknowns: Sequence[Unknown]) -> list[slice]:
    """Each network's part of the weights: its bias, then (units, 2 + arguments)."""
    edges = accumulate((unknown.weights for unknown in unknowns), initial=0)
    return [slice(*pair) for pair in pairwise(edges)]


def split_weights(
    weights: np.ndarray, unknowns: Sequence[Unknown]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Views of each network's bias (1,) and units (units, 2 + arguments)."""
    parts = zip((weights[span] for span in get_weight_slices(unknowns)), unknowns, strict=True)
    return [(part[:1], part[1:].reshape(unknown.units, -1)) for part, unknown in parts]


def compute_ridges(
    weights: np.ndarray, unknowns: Sequence[Unknown], ridge: float, interaction_factor: float
) -> np.ndarray:
    """The ridge on each weight that has the gradient of this penalty, at `weights`:

        ridge · (Σ weight² + interaction_factor · Σ_units Σ_(i ≠ j) |slope_i| · |slope_j|)

    The second sum, an exclusive lasso, favours units that read one argument. Most laws are nearly
    sums or products of such effects, which carry over to new combinations of the arguments.
    """
    ridges = np.full(len(weights), float(ridge))
    parts = zip(split_weights(weights, unknowns), split_weights(ridges, unknowns), strict=True)
    for (_, units), (_, unit_ridges) in parts:
        slopes = np.hypot(units[:, 2:], SMOOTHING)
        unit_ridges[:, 2:] *= 1 + interaction_factor * (slopes.sum(1, keepdims=True) / slopes - 1)
    return ridges


def get_weight_signs(unknowns: list[Unknown]) -> np.ndarray:
    """The sign that each weight must keep for the arguments' directions, or 0."""
    return np.concatenate([np.r_[0, _get_unit_signs(unknown).ravel()] for unknown in unknowns])


def _get_unit_signs(unknown: Unknown) -> np.ndarray:
    """(units, 2 + arguments). The signs alternate, so the sum can be convex or concave."""
    directions = [argument.direction for argument in unknown.arguments]
    return np.outer((-1) ** np.arange(unknown.units), [any(directions), 0, *directions])


def set_argument_ranges(
    cells: MeasuredCells, unknowns: list[Unknown], members: np.ndarray, fold_labels: np.ndarray
) -> list[Unknown]:
    """The unknowns, with the ranges and holes of the members' arguments on `cells`.

    `fold_labels` holds the fold that scores each of the experiment's rows.
    """
    by_call = zip(*(compute_arguments(cells, unknowns, member) for member in members), strict=True)
    labels, has_states = fold_labels[cells.solved_rows], bool(cells.experiment.system.states)
    fitted = []
    for unknown, values in zip(unknowns, map(np.stack, by_call), strict=True):
        arguments = list(map(Argument.with_range, unknown.arguments, np.concatenate(values).T))
        fitted.append(set_holes(replace(unknown, arguments=arguments), values, labels, has_states))
    return fitted


def draw_weights(unknowns: list[Unknown], rng: np.random.Generator) -> np.ndarray:
    """Networks whose output is zero, with the units' knots spread over the data."""
    parts = []
    for unknown in unknowns:
        shape = unknown.units, len(unknown.arguments)
        slopes = rng.normal(size=shape)
        slopes *= (
            rng.uniform(0.5, 2.5, (unknown.units, 1)) / np.linalg.norm(slopes, axis=1)[:, None]
        )
        signs = _get_unit_signs(unknown)[:, 2:]
        slopes = np.where(signs, signs * np.abs(slopes), slopes)
        knots = rng.permuted(np.linspace(-1, 1, unknown.units)[:, None] + np.zeros(shape), axis=0)
        units = np.c_[np.zeros(unknown.units), -(slopes * knots).sum(1), slopes]
        parts += [np.zeros(1), units.ravel()]
    return np.concatenate(parts)


def reinitialize_inactive_units(
    weights: np.ndarray, unknowns: list[Unknown], rng: np.random.Generator
) -> np.ndarray:
    """The ridge shrinks unused units to zero, where their gradient vanishes."""
    weights, drawn = weights.copy(), split_weights(draw_weights(unknowns, rng), unknowns)
    for (_, units), (_, new_units) in zip(split_weights(weights, unknowns), drawn, strict=True):
        is_inactive = np.abs(units[:, 0]) * np.abs(units[:, 1:]).max(1) < MAX_INACTIVE_OUTPUT
        units[is_inactive] = new_units[is_inactive]
    return weights


def rescale_weights(weights: np.ndarray, old: list[Unknown], new: list[Unknown]) -> np.ndarray:
    """The weights that give the same functions under the scaling of `new`."""
    weights = weights.copy()
    for (bias, units), source, target in zip(split_weights(weights, old), old, new, strict=True):
        bias *= source.size / target.size
        units[:, 0] *= source.size / target.size
        for column, (a, b) in enumerate(zip(source.arguments, target.arguments, strict=True), 2):
            if bool(a.floor) == bool(b.floor):  # a logarithm has no affine equivalent
                units[:, 1] += units[:, column] * (b.centre - a.centre) / a.half_range
                units[:, column] *= b.half_range / a.half_range
    return weights
