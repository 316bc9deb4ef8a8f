"""Stepwise search for the best closed form of each length, by least absolute error.

From the best formula of one length, every small addition and removal is scored on the linearised
fit. The most promising are refitted by Levenberg-Marquardt, and compete for their own lengths.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from hybridml.learners.equation.additions import FactorLibrary, ForwardSteps
from hybridml.learners.equation.forms import ClosedForm, Factor, FormulaVariable

MAX_REFITS = 4  # per length for additions, and in total for removals
PASS_COUNT = 2  # of forward selection followed by backward elimination
EXTRA_LENGTH = 3  # the search exceeds `max_length` by this much, and then prunes
MAX_LINEAR_INPUTS = 30
ERROR_TOLERANCE = 1e-6  # relative to the targets' spread; smaller errors count as 0
MAX_ITERATIONS = 12
RIDGE = 0.5  # on each scaled parameter, in mean errors of one row


class SymbolicSearch:
    """Fits targets (rows,) with row weights (rows,), from columns x (rows, n)."""

    def __init__(
        self,
        variables: Sequence[FormulaVariable],
        x: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        self.variables, self.targets, self.weights = variables, targets, weights / weights.mean()
        self.z = np.array([variable.standardise(x) for variable in variables]).reshape(-1, len(x))
        self.library = FactorLibrary(variables, self.z)
        self.constrained = any(variable.direction for variable in variables)

    def find_best_forms(
        self, max_length: int, seeds: Iterable[ClosedForm] = ()
    ) -> list[ClosedForm]:
        """For each length from 1, the best formula of at most that length, `seeds` included."""
        median = np.quantile(self.targets, 0.5, weights=self.weights, method="inverted_cdf")
        constant = ClosedForm(self.variables, (), np.array([median]))
        best, length_limit = (
            {1: (self.compute_error(constant), constant)},
            max_length + EXTRA_LENGTH,
        )
        visited: set[tuple[bool, float]] = set()

        def update_best(forms: Iterable[ClosedForm]) -> None:
            for form in forms:
                if (error := self.compute_error(form)) < 0.999 * best.get(form.length, [np.inf])[0]:
                    best[form.length] = error, form

        def expand_length(length: int, is_forward: bool) -> None:
            error, form = best.get(length, (0.0, constant))
            if error > ERROR_TOLERANCE / 1000 and (is_forward, error) not in visited:
                visited.add((is_forward, error))
                update_best(
                    self._extend_form(error, form, length_limit)
                    if is_forward
                    else self._prune_form(error, form)
                )

        for pass_index in range(PASS_COUNT):
            for length in range(1, length_limit):
                expand_length(length, is_forward=True)
            if pass_index == 0 and best[1][0] > ERROR_TOLERANCE / 1000:
                update_best(self._generate_linear_form(constant, best[1][0]))
                update_best(
                    self.refine_form(seed, self.compute_error(seed) + 1e-12) for seed in seeds
                )
            for length in range(max(best), 2, -1):
                expand_length(length, is_forward=False)
        return [
            min((best[n] for n in best if n <= length), key=lambda pair: pair[0])[1]
            for length in range(1, max_length + 1)
        ]

    def _generate_linear_form(self, constant: ClosedForm, error: float) -> Iterator[ClosedForm]:
        """A form linear in all inputs, since stepwise selection misses effects that cancel."""
        variable_indices = {
            variable.column: k for k, variable in enumerate(self.variables)
        }  # prefers the logarithm
        terms = tuple((Factor("plain", (k,)),) for k in variable_indices.values())
        signs = [1e-3 * self.variables[k].direction for k in variable_indices.values()]
        if 0 < len(terms) <= MAX_LINEAR_INPUTS:
            linear_form = ClosedForm(self.variables, terms, np.r_[constant.parameters, signs])
            yield self.refine_form(linear_form, error)

    def _prune_form(self, error: float, form: ClosedForm) -> Iterator[ClosedForm]:
        """Refit `form` without each of its least salient parameters (optimal brain surgeon)."""
        values, jacobian, _ = form.evaluate(self.z)
        row_losses = np.hypot(self.weights * (self.targets - values), error)
        curvature = (jacobian * self.weights**2 / row_losses) @ jacobian.T
        inverse = np.linalg.pinv(curvature + RIDGE * error * np.eye(len(curvature)), hermitian=True)
        losses = form.parameters**2 / inverse.diagonal().clip(1e-300)
        reduced_forms = (form.remove_parameter(k) for k in np.argsort(losses).tolist())
        for child in islice(filter(None, reduced_forms), MAX_REFITS):
            if self._is_feasible(child):
                yield self.refine_form(child, error)

    def compute_error(self, form: ClosedForm) -> float:
        return float(np.abs(self.weights * (self.targets - form.evaluate(self.z)[0])).mean())

    def refine_form(self, form: ClosedForm, error: float) -> ClosedForm:
        """Levenberg-Marquardt on the pseudo-Huber loss, whose scale is the current MAE `error`."""
        ridge = np.full(len(form.parameters), RIDGE * error)
        ridge[0] = 0

        def evaluate_loss(trial: ClosedForm) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
            values, jacobian, _ = trial.evaluate(self.z)
            residuals = self.weights * (self.targets - values)
            row_losses = np.sqrt(residuals * residuals + error * error)  # `hypot` is slow
            return (
                row_losses.sum() + ridge @ trial.parameters**2 / 2,
                residuals,
                row_losses,
                jacobian,
            )

        (loss, residuals, row_losses, jacobian), damping = evaluate_loss(form), 1e-4
        for _ in range(MAX_ITERATIONS):
            weighted = jacobian * (self.weights / row_losses)
            curvature = (weighted * self.weights) @ jacobian.T + np.diag(ridge)
            negative_gradient = weighted @ residuals - ridge * form.parameters
            while damping < 1e4:
                damped = curvature + np.diag(damping * curvature.diagonal() + 1e-12)
                trial = replace(
                    form, parameters=form.parameters + np.linalg.solve(damped, negative_gradient)
                )
                if self._is_feasible(trial) and (trial_state := evaluate_loss(trial))[0] < loss:
                    break
                damping *= 8
            else:
                break
            gain, form, damping = loss - trial_state[0], trial, damping / 6
            loss, residuals, row_losses, jacobian = trial_state
            if gain < 2e-4 * loss:
                break
        return form

    def _is_feasible(self, form: ClosedForm) -> bool:
        return not self.constrained or form.satisfies_directions()

    def _extend_form(self, error: float, form: ClosedForm, max_length: int) -> Iterator[ClosedForm]:
        """Refit the best-scored extensions of each length."""
        terms_by_length: dict[int, set[object]] = {}
        residuals = self.targets - form.evaluate(self.z)[0]
        weights = self.weights / np.sqrt(np.hypot(self.weights * residuals, error))
        forward_steps = ForwardSteps(form, self.library, residuals, weights)
        for _, child in sorted(forward_steps, key=lambda pair: -pair[0]):
            tried_terms = terms_by_length.setdefault(child.length, set())
            is_new = len(tried_terms) < MAX_REFITS and child.terms not in tried_terms
            if is_new and child.length <= max_length and self._is_feasible(child):
                tried_terms.add(child.terms)
                yield self.refine_form(child, error)
