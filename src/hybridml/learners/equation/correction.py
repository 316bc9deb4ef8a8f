"""Closed forms for the correction of a task, as a sum or as a factor."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hybridml.data.scaling import Scaler, compute_centre_and_spread, needs_log_transform
from hybridml.learners.equation.forms import ClosedForm, FormulaVariable, join_terms
from hybridml.learners.equation.search import SymbolicSearch
from hybridml.learners.equation.variables import generate_variables
from hybridml.learners.task import Task
from hybridml.model.coupling import append_mechanism
from hybridml.model.domain import RANGE_TOLERANCE
from hybridml.model.equation import Equation

MECHANISM_MARGIN = 0.5  # in ranges; within the domain, a mechanism can exceed its training range
CLAMP_MARGIN = 0.01  # in ranges: the width of a smooth model's clamp transition
MIN_MECHANISM_SLOPE = 0.02  # the least d prediction / d mechanism under constraints


class CorrectionProblem:
    """The task as a weighted fit of one column, truth − mechanism or ln(truth / mechanism)."""

    def __init__(self, task: Task, ratio: bool, symbols: list[str]) -> None:
        self.task, self.ratio, self.symbols = task, ratio, symbols
        self.x = append_mechanism(task.features, task.mechanism).numpy()
        truth, base = task.truth.numpy(), self.x[:, -1] + (ratio and not task.has_mechanism)
        self.weights, residuals = np.ones(len(truth)), truth - base
        if ratio:
            is_positive = (truth > 0) & (base > 0)
            residuals = np.log(np.divide(truth, base, out=self.weights.copy(), where=is_positive))
            # The geometric mean of the weights for relative error and for absolute error.
            magnitude = base if task.has_mechanism else truth
            self.weights = is_positive * (1.0 if task.ratio else np.sqrt(np.abs(magnitude)))
        self.scale = compute_centre_and_spread(residuals)[1]
        self.targets = residuals / self.scale
        self.low, self.high = self._compute_limits(self.x, RANGE_TOLERANCE)
        self.variables = list(self._generate_variables())

    def find_best_forms(
        self, rows: np.ndarray, max_length: int, seeds: Iterable[ClosedForm] = ()
    ) -> list[ClosedForm]:
        weights = self.weights[rows] if self.weights[rows].any() else np.ones(len(rows))
        search = SymbolicSearch(self.variables, self.x[rows], self.targets[rows], weights)
        return search.find_best_forms(max_length, seeds)

    def build_equation(self, form: ClosedForm, pool: np.ndarray, digits: int = 17) -> Equation:
        """`form` as a coupling, with its inputs clamped to the range of the rows `pool`."""
        low, high = self._compute_limits(self.x[pool], max(self.task.reach, RANGE_TOLERANCE))
        origins, logged = np.zeros(len(low)), np.zeros(len(low), bool)
        for variable in self.variables:
            if variable.logarithm:
                k = variable.column
                origins[k], logged[k] = variable.shift, True
                low[k] = max(low[k], variable.shift + (self.low[k] - variable.shift) / 2)
        extremes = torch.from_numpy(np.array([low, high]) - origins)
        limits = Scaler.fit(extremes, CLAMP_MARGIN, torch.from_numpy(logged), self.task.smooth)
        text = join_terms(form.format_terms(self.scale, digits))
        has_mechanism = self.task.has_mechanism
        return Equation(
            text, self.symbols, self.ratio, has_mechanism, torch.tensor(origins), limits
        )

    def predict(self, equation: Equation, rows: np.ndarray) -> Tensor:
        return equation(self.task.features[rows], self.task.mechanism[rows], {})[0]

    def _compute_limits(self, x: np.ndarray, margin: float) -> np.ndarray:
        """(2, n + 1): each column's minimum and maximum, extended by `margin` ranges."""
        logged = np.array([needs_log_transform(column) for column in self.x.T])
        margins = np.full(len(logged), margin)
        if self.task.physics.follows_inputs:
            logged[-1], margins[-1] = self.x[:, -1].min() > 0, max(margin, MECHANISM_MARGIN)
        extremes = np.array([x.min(0), x.max(0)])
        extremes[:, logged] = np.log(extremes[:, logged])
        extremes += np.outer([-1, 1], margins * (extremes[1] - extremes[0]))
        extremes[:, logged] = np.exp(extremes[:, logged])
        return extremes

    def _generate_variables(self) -> Iterator[FormulaVariable]:
        directions = self.task.directions
        signs = [0] * len(self.symbols) if directions is None else [*directions.tolist(), 1]
        for k, (name, values) in enumerate(zip(self.symbols, self.x.T, strict=True)):
            for variable in generate_variables(k, name, values, self.low[k], signs[k]):
                # A term may cancel the mechanism's slope, but must not reverse it.
                cancels_mechanism = k == len(signs) - 1 and variable.logarithm == self.ratio
                if cancels_mechanism and not (self.ratio and variable.shift):
                    min_slope = (MIN_MECHANISM_SLOPE - 1) * variable.spread / self.scale
                    variable = replace(variable, min_slope=min_slope)
                yield variable
