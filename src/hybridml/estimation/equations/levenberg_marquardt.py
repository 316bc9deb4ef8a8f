"""Levenberg-Marquardt with bounds and a ridge, one step at a time."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np
from scipy.linalg.lapack import dposv

from hybridml.estimation.equations.blocks import eliminate_shifts
from hybridml.estimation.equations.objective import Likelihood, Misfit

MAX_LOG_STEP = 1.5  # in the logarithm of a constant, so that none collapses on its first step
MAX_SECANT_GAIN = 0.02  # per cell
MAX_TRIALS = 12
SEGMENT_LENGTHS = (2, 10)  # in measurements, for the stages of multiple shooting
ROUGH_PRECISION = 1e-3

# weights → the ridge on each. If it depends on them, the steps are iteratively reweighted.
WeightRidge = Callable[[np.ndarray], np.ndarray]


class LevenbergMarquardt:
    """Minimizes misfit + Σ ridge · u², over the weights u and the constants' offsets u.

    A constant is start · exp(u), which straightens valleys such as that of an Arrhenius law.
    Constants that start at zero, and all under `linear=True`, are start + size · u with no ridge.

    Parameters
    ----------
    objective : Likelihood
    start : ndarray, (parameters,)
    linear : bool
    signs : ndarray, (weights,), optional
        The sign that each weight must keep, or 0.
    shifts : ndarray, (runs, run parameters), optional
    """

    damping: float
    slow_steps: int
    secant: np.ndarray
    weight_ridge: float | WeightRidge = 0.0

    def __init__(
        self,
        objective: Likelihood,
        start: np.ndarray,
        linear: bool = False,
        signs: np.ndarray | None = None,
        shifts: np.ndarray | None = None,
    ) -> None:
        self.is_constant = np.arange(len(start)) < len(objective.experiment.parameters)
        self.start, self.offsets = start * self.is_constant, start * ~self.is_constant
        self.is_logarithmic = self.is_constant & (start != 0) & (not linear)
        signs = np.zeros((~self.is_constant).sum()) if signs is None else signs
        weight_bounds = np.where([signs > 0, signs < 0], 0, [[-np.inf], [np.inf]])
        self.bounds = np.c_[objective.experiment.bounds, weight_bounds]
        self.sizes, self.ridge = np.ones(len(start)), np.zeros(len(start))
        self.shifts = np.zeros(objective.free_starts.shape) if shifts is None else shifts
        self.set_objective(objective)
        # A linear constant gets the size at which it changes the residuals by one noise unit.
        is_linear = self.is_constant & ~self.is_logarithmic
        effects = np.sqrt(self.curvature.diagonal()[is_linear] / self.cell_count)
        self.sizes[is_linear] = 1 / np.where((effects > 1e-150) & (effects < np.inf), effects, 1)

    @property
    def parameters(self) -> np.ndarray:
        return self._to_parameters(self.offsets)

    @property
    def weights(self) -> np.ndarray:
        return self.offsets[~self.is_constant]

    @property
    def cell_count(self) -> int:
        return len(self.objective.cells)

    @property
    def cost(self) -> float:
        return self.misfit + float(self.ridge @ self.offsets**2)

    @property
    def converged(self) -> bool:
        return self.slow_steps >= 2

    def set_objective(self, objective: Likelihood) -> Self:
        self.objective = objective
        self._linearize(objective.evaluate(self.parameters, self.shifts))
        return self._reset_damping()

    def set_regularization(self, constant_ridge: float, weight_ridge: float | WeightRidge) -> Self:
        self.ridge = constant_ridge * self.is_logarithmic
        self.weight_ridge = weight_ridge
        self._update_ridge()
        return self._reset_damping()

    def with_weights(self, weights: np.ndarray) -> Self:
        """A copy with other weights, which needs `set_objective` before its next step."""
        other = copy(self)
        other.offsets = np.r_[self.offsets[self.is_constant], weights]
        other._update_ridge()
        return other

    def restart(self, objective: Likelihood, linear: bool = False) -> Self:
        """A new optimizer of the constants, from their present values."""
        return type(self)(objective, self.parameters, linear, shifts=self.shifts)

    def run(self, max_steps: int, precision: float) -> Self:
        for _ in range(max_steps):
            if self.converged:
                break
            self.step(precision)
        return self

    def run_multiple_shooting(self, max_steps: int) -> Self:
        """Fit ever longer segments that start from measurements, then restore the objective.

        Over a long run, a poor start drifts out of phase or diverges, and its gradient is useless.
        """
        objective, states = self.objective, self.objective.cells.measured_states
        for length in SEGMENT_LENGTHS if np.isfinite(states).any() else ():
            restarts = np.where(np.isfinite(states).cumsum(0) % length == 0, states, np.nan)
            self.set_objective(replace(objective, restarts=restarts))
            self.run(max_steps, ROUGH_PRECISION)
        return self.set_objective(objective)

    def step(self, precision: float) -> None:
        """Two consecutive steps that gain less than `precision` per cell end the descent."""
        if not self.converged:
            with np.errstate(all="ignore"):
                self._step(precision * self.cell_count)

    @np.errstate(all="ignore")
    def compute_newton_step(self) -> tuple[np.ndarray, float]:
        """The parameters after a linear step with no ridge on the constants, and its gain."""
        gradient, curvature = self._get_normal_equations(self.ridge * ~self.is_constant)
        scales = 1 / np.sqrt(curvature.diagonal() + 1e-300)
        step = scales * _solve_damped(curvature * np.outer(scales, scales), gradient * scales, 1e-6)
        chain = np.where(self.is_logarithmic, self.parameters, self.sizes)
        return np.clip(self.parameters + chain * step, *self.bounds), float(-step @ gradient)

    def try_sign_change(self, max_steps: int, precision: float) -> Self:
        """A copy in which constants have crossed zero, if it is clearly better; or itself."""
        (values, gain), margin = self.compute_newton_step(), 4 + 0.1 * self.cell_count
        crosses = self.is_logarithmic & (values * self.start < 0)
        if not (crosses.any() and gain > margin):
            return self
        other = self.with_weights(values[~self.is_constant])
        other.start, other.offsets = np.where(crosses, values, self.start), other.offsets * ~crosses
        other.set_objective(self.objective).run(max_steps, precision)
        return other if other.cost < self.cost - margin else self

    def _step(self, min_gain: float) -> None:
        gradient, curvature = self._get_normal_equations(self.ridge)
        earlier, curvature = (gradient, curvature), curvature + self.secant * self.uses_secant
        low, high = self._to_offsets(self.bounds)
        is_free = ~(
            (self.offsets <= low) & (gradient > 0) | (self.offsets >= high) & (gradient < 0)
        )
        gradient, curvature = gradient * is_free, curvature * np.outer(is_free, is_free)
        parameters, growth, shift_gain = self.parameters, 2.0, self.shift_gain
        for trial in range(MAX_TRIALS):
            step, share = self._compute_step(curvature, gradient), 0.25**trial
            expected = share * (2 - share) * shift_gain
            expected -= float(step @ (2 * gradient + curvature @ step))
            offsets = np.clip(self.offsets + step, low, high)
            step, candidate = offsets - self.offsets, self._to_parameters(offsets)
            shifts = (
                self.shifts + share * self.shift_step + self.coupling @ (candidate - parameters)
            )
            misfit = self.objective.evaluate(candidate, shifts)
            gain = self.cost - misfit.cost - float(self.ridge @ offsets**2)
            if gain > 0 and expected > 0:
                self.offsets, self.shifts = offsets, shifts
                self._linearize(misfit)
                if callable(self.weight_ridge):
                    self._update_ridge()
                self._update_secant(step, *earlier, gain - share * (2 - share) * shift_gain)
                # A small gain does not indicate convergence if the damping limited the step.
                is_damped = gain > 0.9 * expected and self.damping * step @ step > 0.2 * expected
                self.slow_steps = self.slow_steps + 1 if gain < min_gain and not is_damped else 0
                self.damping *= max(0.1, 1 - (2 * min(gain / expected, 1) - 1) ** 3)
                return
            if not expected > 0.1 * min_gain:
                break
            self.damping, growth = self.damping * growth, growth * 2
        self.slow_steps = 2

    def _update_secant(
        self, step: np.ndarray, gradient: np.ndarray, curvature: np.ndarray, gain: float
    ) -> None:
        """Estimate the curvature that Gauss-Newton omits, by a symmetric rank-one update.

        Large residuals otherwise need a damping that slows every direction. As in NL2SOL, it is
        used while it predicts the gain better. `gradient` and `curvature` are from before the step.
        """
        if gain > MAX_SECANT_GAIN * self.cell_count or not self.is_constant.all():
            self.secant, self.uses_secant = np.zeros_like(self.secant), False
            return
        shortfall = -step @ (2 * gradient + curvature @ step) - gain
        self.uses_secant = abs(shortfall - step @ self.secant @ step) < abs(shortfall) / 2
        new_gradient, new_curvature = self._get_normal_equations(self.ridge)
        error = new_gradient - gradient - (new_curvature + self.secant) @ step
        if abs(error @ step) > 1e-3 * np.linalg.norm(error) * np.linalg.norm(step):
            self.secant = self.secant + np.outer(error, error) / (error @ step)

    def _update_ridge(self) -> None:
        ridge, self.ridge = self.weight_ridge, self.ridge.astype(float)  # copies share the array
        self.ridge[~self.is_constant] = ridge(self.weights) if callable(ridge) else ridge

    def _reset_damping(self) -> Self:
        self.slow_steps, self.damping = 0, 0.01 * self.cell_count
        self.secant, self.uses_secant = np.zeros((len(self.start),) * 2), False
        return self

    @np.errstate(all="ignore")
    def _linearize(self, misfit: Misfit) -> None:
        """Store the normal equations, which are far smaller than the Jacobian."""
        objective = self.objective
        reduced = eliminate_shifts(misfit, objective.cells.run_indices, objective.free_starts)
        self.misfit, self.errors = misfit.cost, misfit.errors
        self.residuals, jacobian = misfit.residuals[: self.cell_count], reduced.jacobian
        self.gradient, self.curvature = reduced.residuals @ jacobian, jacobian.T @ jacobian
        self.shift_step, self.coupling = reduced.shift_step, reduced.coupling
        self.shift_gain = float(np.square(misfit.residuals - reduced.residuals).sum())

    def _get_normal_equations(self, ridge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Half the gradient and half the Gauss-Newton Hessian of the cost, in the offsets."""
        chain = np.where(self.is_logarithmic, self.parameters, self.sizes)
        curvature = self.curvature * np.outer(chain, chain) + np.diag(ridge)
        return chain * self.gradient + ridge * self.offsets, curvature

    def _compute_step(self, curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        while self.damping < 1e100 and np.isfinite(curvature).all():
            step = _solve_damped(curvature, gradient, self.damping)
            if np.abs(step * self.is_logarithmic).max(initial=0) <= MAX_LOG_STEP:
                return step
            self.damping = max(self.damping * 3, 1e-12)
        return np.zeros(len(gradient))

    def _to_parameters(self, offsets: np.ndarray) -> np.ndarray:
        scaled = self.start * np.exp(offsets * self.is_logarithmic)
        values = np.where(self.is_logarithmic, scaled, self.start + self.sizes * offsets)
        return np.minimum(np.maximum(values, self.bounds[0]), self.bounds[1])

    def _to_offsets(self, bounds: np.ndarray) -> np.ndarray:
        logarithms = np.log(np.maximum(bounds / self.start, 0))
        return np.sort(
            np.where(self.is_logarithmic, logarithms, (bounds - self.start) / self.sizes), 0
        )


def _solve_damped(curvature: np.ndarray, gradient: np.ndarray, damping: float) -> np.ndarray:
    """The step, or NaN if rounding leaves the damped matrix indefinite."""
    if not len(gradient):
        return gradient
    _, step, status = dposv(curvature + damping * np.eye(len(gradient)), -gradient)
    return step * np.nan if status else step
