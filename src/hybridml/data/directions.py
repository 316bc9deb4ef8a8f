"""Checks a function's monotonicity and continuity in one input, along lines through the data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybridml.data.scaling import needs_log_transform
from hybridml.physics.expressions.evaluation import Values

LINE_COUNT, POINT_COUNT = 64, 200
RELATIVE_TOLERANCE = 1e-12

Function = Callable[[Values], Tensor]


@dataclass(frozen=True)
class InputSweep:
    """Some training rows, each repeated with one column swept over a grid."""

    grid: Tensor  # (points,) ascending
    values: Values  # each (lines · points,)

    @classmethod
    def from_values(cls, values: Values, column: str, extension: float = 0.0) -> "InputSweep":
        """The grid covers the column's range, and `extension` ranges more on each side."""
        x = values[column]
        logged = needs_log_transform(x.numpy())
        low, high = (float(end.log() if logged else end) for end in x.aminmax())
        margin = extension * (high - low)
        grid = torch.linspace(low - margin, high + margin, POINT_COUNT, dtype=torch.float64)
        grid = grid.exp() if logged else grid[grid > 0] if low > 0 else grid
        rows = np.unique(np.linspace(0, len(x) - 1, LINE_COUNT).astype(int))
        repeated = {name: v[rows].repeat_interleave(len(grid)) for name, v in values.items()}
        return cls(grid, repeated | {column: grid.repeat(len(rows))})

    def compute_differences(self, function: Function) -> Tensor:
        """The function's change from each grid point to the next, (lines, points − 1)."""
        outputs = function(self.values).reshape(-1, len(self.grid))
        steps = outputs.diff()
        return steps.where(steps.abs() > RELATIVE_TOLERANCE * outputs[:, 1:].abs(), 0)

    def find_direction(self, function: Function) -> int | None:
        """1 if the function never falls, −1 if it never rises, 0 if it is flat, and else None."""
        steps = self.compute_differences(function)
        rises, falls = bool((steps > 0).any()), bool((steps < 0).any())
        return None if rises and falls else rises - falls

    def find_violation(self, function: Function, direction: int) -> tuple[float, float] | None:
        """The interval of the grid in which `function` violates `direction`, or None."""
        (violations,) = (
            (direction * self.compute_differences(function) < 0).any(0).nonzero(as_tuple=True)
        )
        return (
            (float(self.grid[violations[0]]), float(self.grid[violations[-1] + 1]))
            if len(violations)
            else None
        )


def find_discontinuity(function: Function, values: Values, column: str) -> float | None:
    """A value of the column at which the function is discontinuous, or None."""
    lines = InputSweep.from_values(values, column)
    step_sizes = lines.compute_differences(function).abs()
    # A discontinuity is a step much larger than its neighbours, which persists on a finer grid.
    excess = step_sizes[:, 1:-1] - torch.maximum(step_sizes[:, :-2], step_sizes[:, 2:])
    line, step = divmod(int(excess.argmax()), excess.shape[1])
    row = {name: v[line * len(lines.grid)].expand(POINT_COUNT) for name, v in lines.values.items()}
    low, high = lines.grid[step + 1 : step + 3].tolist()
    for _ in range(3):
        grid = torch.linspace(low, high, POINT_COUNT, dtype=torch.float64)
        differences = function(row | {column: grid}).diff().abs().nan_to_num(0)
        low, high = grid[differences.argmax() : differences.argmax() + 2].tolist()
    return low if differences.max() > step_sizes[line, step + 1] / 10 > 0 else None
