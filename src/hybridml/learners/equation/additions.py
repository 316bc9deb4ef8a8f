"""Candidate extensions of a formula, each scored by one step of the linearised fit."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from hybridml.learners.equation.forms import (
    ClosedForm,
    Factor,
    FormulaVariable,
    Term,
    iterate_layout,
)

QUANTILES = (0.03, 0.15, 0.35, 0.5, 0.65, 0.85, 0.97)  # initial centres of steps and bumps
SLOPES = (0.8, 2.5, 7.0)  # of steps and bumps, per standard deviation
RATES = (-1.2, -0.4, 0.4, 1.2)  # of powers
FACTORS_PER_KIND = 4
MAX_FACTORS = 3  # a term with this many factors gets no further step or bump
INITIAL_SCALE = 1e-3  # a new parameter starts near 0 with the correct sign, and is then refitted

ScoredForm = tuple[float, ClosedForm]


class FactorLibrary:
    """Factors of one variable, with start values spread through the data z (variables, rows)."""

    def __init__(self, variables: Sequence[FormulaVariable], z: np.ndarray) -> None:
        self.z = z
        self.starts = [start for k in range(len(variables)) for start in self._generate_starts(k)]
        forms = [ClosedForm(variables, ((f,),), np.array([0, 1.0, *p])) for f, p in self.starts]
        values = np.array([form.evaluate(z)[0] for form in forms], np.float32)
        self.values = values.reshape(-1, z.shape[1]).clip(-1e4, 1e4)

    def select_best(self, gains: np.ndarray) -> list[int]:
        """The best start of each factor, for the few best factors of each kind."""
        by_kind: dict[str, dict[Factor, int]] = {}
        for k in np.argsort(-gains).tolist():
            factor = self.starts[k][0]
            if len(best_starts := by_kind.setdefault(factor.kind, {})) < FACTORS_PER_KIND:
                best_starts.setdefault(factor, k)
        return [k for best_starts in by_kind.values() for k in best_starts.values()]

    def _generate_starts(self, k: int) -> Iterator[tuple[Factor, list[float]]]:
        yield Factor("plain", (k,)), []
        if len(np.unique(self.z[k])) > 2:
            yield from ((Factor("power", (k,)), [rate]) for rate in RATES)
            for centre, slope in product(np.unique(np.quantile(self.z[k], QUANTILES)), SLOPES):
                yield Factor("bump", (k,)), [-slope * centre, slope]
                yield from ((Factor("step", (k,)), [-w * centre, w]) for w in (slope, -slope))


class ForwardSteps:
    """Iterates over extended formulas, each with its estimated reduction in squared error."""

    def __init__(
        self, form: ClosedForm, library: FactorLibrary, residuals: np.ndarray, weights: np.ndarray
    ) -> None:
        """`residuals` (rows,) are those of `form`. The loss is Σ (weights · residuals)²."""
        self.form, self.library, self.weights = form, library, weights
        _, self.jacobian, self.slopes = form.evaluate(library.z)
        basis, weighted = np.linalg.qr((self.jacobian * weights).T)[0], residuals * weights
        self.orthogonal_residuals = (weighted - basis @ (weighted @ basis)).astype(np.float32)
        self.basis = basis.astype(np.float32)

    def __iter__(self) -> Iterator[ScoredForm]:
        yield from self._propose_terms()
        slopes = iter(self.slopes)
        for index, (offset, factors) in enumerate(iterate_layout(self.form.terms)):
            yield from self._propose_factors(index, offset, factors[-1][1].stop)
            for position, (_, span) in enumerate(factors):
                yield from self._extend_factor(index, position, span.stop, next(slopes))

    def _propose_terms(self) -> Iterator[ScoredForm]:
        terms, end = self.form.terms, len(self.jacobian)
        gains, coefficients = self._score_columns(self.library.values, np.ones(len(self.weights)))
        for k in self.library.select_best(gains):
            factor, start = self.library.starts[k]
            if (factor,) not in terms or factor.kind != "plain":
                parameters = [INITIAL_SCALE * coefficients[k], *start]
                yield gains[k], self._insert_term(len(terms), (factor,), end, parameters)

    def _propose_factors(self, index: int, offset: int, end: int) -> Iterator[ScoredForm]:
        term, values = self.form.terms[index], self.jacobian[offset]
        gains, _ = self._score_columns(self.library.values, values)
        for k in self.library.select_best(gains):
            factor, start = self.library.starts[k]
            if factor.kind in ("step", "bump") and len(term) < MAX_FACTORS:
                # The score assumes that the old term remains, and so overestimates the gain.
                yield gains[k] / 2, self._insert_term(index, (*term, factor), end, start)
        if all(factor.kind != "power" for factor in term):
            for gain, k, weight in self._select_variables(self.form.parameters[offset] * values):
                yield gain, self._insert_term(index, (*term, Factor("power", (k,))), end, [weight])

    def _extend_factor(
        self, index: int, position: int, end: int, slope: np.ndarray
    ) -> Iterator[ScoredForm]:
        """Add an offset to a plain factor, or a variable to a power, step or bump."""
        term, variables = self.form.terms[index], self.form.variables
        factor = term[position]

        def replace_factor(extended: Factor, start: float) -> ClosedForm:
            return self._insert_term(
                index, (*term[:position], extended, *term[position + 1 :]), end, [start]
            )

        if factor.kind == "plain":
            variable, (gains, _) = (
                variables[factor.variables[0]],
                self._score_columns(np.ones((1, 1)), slope),
            )
            yield (
                gains[0],
                replace_factor(factor._replace(kind="line"), variable.centre / variable.spread),
            )
        elif factor.kind != "line":
            columns = {variables[k].column for k in factor.variables}
            for gain, k, weight in self._select_variables(slope):
                if variables[k].column not in columns:
                    yield (
                        gain,
                        replace_factor(factor._replace(variables=(*factor.variables, k)), weight),
                    )

    def _select_variables(self, slope: np.ndarray) -> list[tuple[float, int, float]]:
        """(gain, index, initial weight) of the two best variables to add to a factor's argument."""
        gains, coefficients = self._score_columns(self.library.z, slope)
        return [
            (gains[k], k, INITIAL_SCALE * np.sign(coefficients[k]))
            for k in np.argsort(-gains)[:2].tolist()
        ]

    def _score_columns(
        self, columns: np.ndarray, multiplier: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gain and coefficient of adding each column · `multiplier` to the linearised fit."""
        multiplier = multiplier * self.weights
        size = np.abs(multiplier).max() or 1
        columns = columns * (multiplier / size).astype(np.float32)
        squares = np.einsum("ij,ij->i", columns, columns)
        orthogonal_squares = squares * 1.0001 - np.square(columns @ self.basis).sum(1) + 1e-20
        coefficients = columns @ self.orthogonal_residuals / orthogonal_squares
        return coefficients * coefficients * orthogonal_squares, coefficients / size

    def _insert_term(
        self, index: int, term: Term, position: int, values: list[float]
    ) -> ClosedForm:
        """Set term `index` to `term`, and insert `values` at `position`."""
        form = self.form
        terms = (*form.terms[:index], term, *form.terms[index + 1 :])
        return ClosedForm(form.variables, terms, np.insert(form.parameters, position, values))
