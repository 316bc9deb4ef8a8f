"""Makes a formula with `learn` rise or fall with some columns, as `rising` and `falling` require.

If only `learn` reads a column, the signs of the weights make the term monotonic everywhere. If the
formula also reads it, the term may run either way: a penalty keeps the prediction monotonic within
the data, and beyond them the term is constant in that argument.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hybridml.data.directions import InputSweep
from hybridml.errors import InputError
from hybridml.estimation.equations.networks import compute_effects, split_weights
from hybridml.estimation.equations.noise import transform
from hybridml.estimation.equations.objective import Likelihood, Penalty
from hybridml.model.domain import RANGE_TOLERANCE
from hybridml.model.unknowns.functions import Unknown, expand
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import find_dependencies
from hybridml.physics.solver.program import Program, Runs

PENALTY_WEIGHT = 30.0  # of a reversal, relative to an error of the same size
MIN_INCREMENT = 3e-4  # between grid points, in spreads of the target
LINE_STRIDE, POINT_STRIDE = 4, 6  # the penalty's subset of the points that are checked
MIN_SLOPE_SHARE = 5e-4
# Each shrinks 1.4 times as much as the last.
SHRINK_FACTORS = 1 - np.r_[0, np.geomspace(1e-3, 1, 21)]


class Directions:
    """The constraints of `directions` (column → 1 or −1), on lines through the objective's rows."""

    def __init__(self, directions: Mapping[str, int], objective: Likelihood) -> None:
        self.objective, self.experiment = objective, objective.experiment
        if directions and self.experiment.system.states:
            raise InputError("balances cannot take rising or falling; write it into the equations")
        self.bindings = self.experiment.mechanism.bindings
        self.signs = {c: sign for c, sign in directions.items() if c in self.bindings.values()}
        inputs = torch.tensor(objective.cells.runs.inputs).T
        # Any further inputs are the groups' effects, which are zero in a program that gets none.
        values = dict(zip(self.bindings.values(), inputs, strict=False))
        self.lines = {c: InputSweep.from_values(values, c, 2 * RANGE_TOLERANCE) for c in self.signs}
        self.inner_lines = {column: InputSweep.from_values(values, column) for column in self.signs}
        terms = {name: expand(term, []) for name, term in self.experiment.system.terms.items()}
        symbols = find_dependencies(self.experiment.targets, terms)
        self.penalized = self.signs.keys() & {self.bindings.get(symbol) for symbol in symbols}

    def constrain(self, unknowns: list[Unknown], constants: np.ndarray) -> list[Unknown]:
        """The unknowns, with a direction or a clamp on each argument that reads such a column."""
        if not self.signs:
            return unknowns
        system, constrained = self.experiment.system, []
        effects = compute_effects(unknowns, self.objective, constants).T
        for learn, unknown, effect in zip(system.learned, unknowns, effects, strict=True):
            arguments = list(unknown.arguments)
            for index, node in enumerate(learn.arguments):
                response = partial(self._predict, self.experiment.compile([], [node]), [constants])
                for column, lines in self.lines.items():
                    if (slope := lines.find_direction(response)) == 0:
                        continue
                    if column in self.penalized:
                        arguments[index] = replace(arguments[index], clamped=True)
                        continue
                    sign = (slope or 0) * self.signs[column] * (1 if (effect > 0).any() else -1)
                    is_mixed = (effect > 0).any() == (effect < 0).any()
                    if is_mixed or not sign or arguments[index].direction == -sign:
                        raise InputError(
                            f"{to_text(learn)} does not move the prediction one way on all rows, "
                            f"so it cannot be made to meet rising or falling in {column}"
                        )
                    arguments[index] = replace(arguments[index], direction=sign)
            constrained.append(replace(unknown, arguments=arguments))
        return constrained

    def make_penalty(self) -> Penalty | None:
        """The errors by which the prediction falls short of MIN_INCREMENT between grid points."""
        if not self.penalized:
            return None
        grids, signs = [], []
        for column in sorted(self.penalized):
            lines = self.lines[column]
            points = np.unique(np.r_[: len(lines.grid) : POINT_STRIDE, len(lines.grid) - 1])
            grid = self._stack(lines.values).reshape(-1, len(lines.grid), len(self.bindings))
            grids.append(grid[::LINE_STRIDE, points].reshape(-1, len(self.bindings)))
            # The sign of the step to the next point; 0 at the end of a line.
            line = np.r_[np.full(len(points) - 1, self.signs[column]), 0]
            signs.append(np.tile(line, len(grids[-1]) // len(points)))
        runs, step_signs = _as_runs(np.concatenate(grids)), np.concatenate(signs)[:-1]
        floor, spread = self.objective.cell_floors[:1], self.objective.transformed[2][0]

        def compute_penalty(
            program: Program, parameters: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            solution = program.solve(parameters, runs, 1, np.ones((len(runs.times), 1), bool))
            values, slopes = transform(solution.outputs[:, 0], floor)
            factors = step_signs * np.sign(slopes[1:]) / spread
            shortfalls = factors * np.diff(values) - MIN_INCREMENT
            jacobian = factors[:, None] * np.diff(solution.jacobian * slopes[:, None], axis=0)
            is_active = (
                (shortfalls < 0) & np.isfinite(shortfalls + jacobian.sum(1)) & jacobian.any(1)
            )
            return PENALTY_WEIGHT * shortfalls[is_active], PENALTY_WEIGHT * jacobian[is_active]

        return compute_penalty

    def find_violation(self, unknowns: Sequence[Unknown], members: np.ndarray) -> str | None:
        """A message on where the members' mean prediction runs against a direction, if it does.

        It must keep MIN_SLOPE_SHARE of the formula's slope, as a margin between the grid points.
        """
        if not self.signs:
            return None
        program, formula = self.experiment.compile(unknowns), self.experiment.compile([])
        constants = members[0, : len(self.experiment.parameters)]

        def predict(values: Values) -> Tensor:
            prediction = self._predict(program, members, values)
            if not self.penalized:
                return prediction
            return prediction - MIN_SLOPE_SHARE * self._predict(formula, [constants], values)

        for column, lines in self.inner_lines.items():
            if span := lines.find_violation(predict, self.signs[column]):
                return (
                    f"the formula runs against rising or falling in {column} between "
                    f"{span[0]:.4g} and {span[1]:.4g}; change it, or remove the constraint"
                )
        return None

    def enforce(
        self, unknowns: list[Unknown], members: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        """The members, shrunk toward the formula with `constants` until no violation remains."""
        for factor in SHRINK_FACTORS:
            shrunk, count = members.copy(), len(constants)
            shrunk[:, :count] += (1 - factor) * (constants - members[:, :count])
            for member in shrunk:
                for bias, units in split_weights(member[count:], unknowns):
                    bias *= factor
                    units[:, 0] *= factor
            if self.find_violation(unknowns, shrunk) is None:
                break
        return shrunk

    def _stack(self, values: Values) -> np.ndarray:
        return np.stack([values[column] for column in self.bindings.values()], 1)

    def _predict(self, program: Program, members: Iterable[np.ndarray], values: Values) -> Tensor:
        runs = _as_runs(self._stack(values))
        return torch.tensor(np.mean([program.solve(m, runs, 1).outputs[:, 0] for m in members], 0))


def _as_runs(inputs: np.ndarray) -> Runs:
    return Runs(np.zeros(len(inputs)), inputs, np.array([0, len(inputs)]))
