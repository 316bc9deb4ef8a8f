"""The formulas that `model=equation` chooses from: sums of products of a few bounded factors.

    g = c₀ + Σₖ cₖ · Πⱼ factorₖⱼ(b + w · z)

Each z is an input or its logarithm, standardised. No factor divides, so no formula has a pole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, get_args

import numpy as np

# plain: the variable itself.  line: z + b.  power: exp(w · z), a power law in logarithms.
# step: 1 + tanh(b + w · z).  bump: exp(−(b + w · z)²).
Kind = Literal["plain", "line", "power", "step", "bump"]
KINDS = get_args(Kind)


@dataclass(frozen=True)
class FormulaVariable:
    """(x − shift), or its logarithm, where x is one of the columns."""

    column: int
    name: str
    logarithm: bool
    shift: float
    centre: float
    spread: float
    direction: int = 0  # 1 if the formula must increase with it, −1 if decrease, else 0
    min_slope: float = 0.0  # of a term that is linear in z; other terms must follow `direction`

    def standardise(self, x: np.ndarray) -> np.ndarray:
        shifted = x[:, self.column] - self.shift
        return ((np.log(shifted) if self.logarithm else shifted) - self.centre) / self.spread

    @property
    def base(self) -> str:
        sign = "-" if self.shift > 0 else "+"
        return f"({self.name} {sign} {abs(self.shift):.12g})" if self.shift else self.name

    @property
    def text(self) -> str:
        if not self.logarithm:
            return self.base
        return f"log{self.base}" if self.shift else f"log({self.base})"


class Factor(NamedTuple):
    kind: Kind
    variables: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of parameters: b, if the kind has one, and then w."""
        count = len(self.variables)
        return {"plain": 0, "line": 1, "power": count}.get(self.kind, count + 1)


Term = tuple[Factor, ...]


def iterate_layout(terms: tuple[Term, ...]) -> Iterator[tuple[int, list[tuple[Factor, slice]]]]:
    """Yield each term's coefficient index, and its factors with their parameter slices."""
    position = 1
    for term in terms:
        start, position, factors = position, position + 1, []
        for factor in term:
            factors.append((factor, slice(position, position := position + factor.size)))
        yield start, factors


@lru_cache(maxsize=64)
def encode_factors(terms: tuple[Term, ...]) -> np.ndarray:
    """A row for each factor: its kind, the indices of its term's c, of its b (or −1) and of its
    first w, its variable count, and its variables.
    """
    rows = []
    for start, factors in iterate_layout(terms):
        for (kind, variables), span in factors:
            offset, count = -1 if kind in ("plain", "power") else span.start, len(variables)
            rows.append([KINDS.index(kind), start, offset, span.stop - count, count, *variables])
    table = np.zeros((len(rows), max(map(len, rows), default=0)), np.int64)
    for table_row, row in zip(table, rows, strict=True):
        table_row[: len(row)] = row
    return table


@dataclass(frozen=True)
class ClosedForm:
    variables: Sequence[FormulaVariable]
    terms: tuple[Term, ...]
    parameters: np.ndarray  # c₀, then each term's c and its factors' parameters

    @cached_property
    def length(self) -> int:
        """The count of numeric literals in the formula's text."""
        used = [k for term in self.terms for factor in term for k in factor.variables]
        return len(self.parameters) + sum(bool(self.variables[k].shift) for k in used)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Columns (rows, n) → (rows,)."""
        return self.evaluate(np.array([variable.standardise(x) for variable in self.variables]))[0]

    def evaluate(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At z (variables, rows): the value, its Jacobian (parameters, rows), and its derivative
        with respect to each factor's argument (factors, rows).
        """
        from hybridml.learners.equation.compiled import evaluate_form  # it loads numba

        offsets = [self._get_fixed_offset(factor) for term in self.terms for factor in term]
        arrays = (np.ascontiguousarray(x, float) for x in (offsets, self.parameters, z))
        values, jacobian, slopes = evaluate_form(encode_factors(self.terms), *arrays)
        return values, jacobian, slopes

    def _get_fixed_offset(self, factor: Factor) -> float:
        """The b of a factor for which it is no parameter."""
        variable = self.variables[factor.variables[0]]
        return variable.centre / variable.spread if factor.kind == "plain" else 0.0

    def _get_affine(self, factor: Factor, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """A factor's b and w."""
        if factor.kind == "plain":
            return self._get_fixed_offset(factor), np.ones(1)
        if factor.kind == "line":
            return parameters[0], np.ones(1)
        return (0.0, parameters) if factor.kind == "power" else (parameters[0], parameters[1:])

    def remove_parameter(self, position: int) -> "ClosedForm | None":
        """Remove the term of a coefficient, or the variable of a weight. None for an offset."""
        for index, (start, factors) in enumerate(iterate_layout(self.terms)):
            term_slice, term = slice(start, factors[-1][1].stop), self.terms[index]
            if position == start:
                return self._replace_term(index, (), term_slice)
            for k, (factor, span) in enumerate(factors):
                weights = range(span.start, span.stop)[-len(factor.variables) :]
                if position not in weights or factor.kind == "line":
                    continue
                remaining = tuple(np.delete(factor.variables, weights.index(position)).tolist())
                if remaining:
                    reduced = (*term[:k], factor._replace(variables=remaining), *term[k + 1 :])
                    return self._replace_term(index, reduced, slice(position, position + 1))
                other_factors = (*term[:k], *term[k + 1 :])
                return self._replace_term(
                    index, other_factors, span if other_factors else term_slice
                )
        return None

    def _replace_term(self, index: int, term: Term, removed_slice: slice) -> "ClosedForm":
        terms = tuple(filter(None, (*self.terms[:index], term, *self.terms[index + 1 :])))
        return ClosedForm(self.variables, terms, np.delete(self.parameters, removed_slice))

    def satisfies_directions(self) -> bool:
        """Whether the parameters' signs guarantee each variable's `direction` everywhere."""
        for start, factors in iterate_layout(self.terms):
            c, is_signed = (
                self.parameters[start],
                [f.kind in ("plain", "line") for f, _ in factors],
            )
            for k, (factor, span) in enumerate(factors):
                weights = self._get_affine(factor, self.parameters[span])[1]
                for index, weight in zip(factor.variables, weights, strict=True):
                    variable = self.variables[index]
                    min_slope = variable.min_slope if is_signed == [True] else 0
                    indefinite = factor.kind == "bump" or any(is_signed[:k] + is_signed[k + 1 :])
                    if variable.direction and (
                        indefinite or c * weight * variable.direction < min_slope
                    ):
                        return False
        return True

    def format_terms(self, scale: float, digits: int) -> list[str]:
        """The constant and each term of `scale` times the formula, in the inputs' units."""
        texts = [f"{scale * self.parameters[0]:.{digits}g}"]
        for start, factors in iterate_layout(self.terms):
            coefficient, parts = scale * self.parameters[start], []
            for factor, span in factors:
                multiplier, text = self._format_factor(factor, self.parameters[span], digits)
                coefficient *= multiplier
                parts.append(text)
            texts.append(" * ".join([f"{coefficient:.{digits}g}", *parts]))
        return texts

    def _format_factor(
        self, factor: Factor, parameters: np.ndarray, digits: int
    ) -> tuple[float, str]:
        """The factor as (multiplier, text), in the inputs' units."""
        variables = [self.variables[k] for k in factor.variables]
        offset, weights = self._get_affine(factor, parameters)
        weights = weights / [variable.spread for variable in variables]
        offset -= weights @ [variable.centre for variable in variables]
        pairs = list(zip(weights, variables, strict=True))
        if factor.kind == "plain":
            return weights[0], variables[0].text
        if factor.kind == "line":
            shifted = join_terms([variables[0].text, f"{offset / weights[0]:.{digits}g}"])
            return weights[0], f"({shifted})"
        if factor.kind == "power":
            powers = [f"{x.base}^{w:.{digits}g}" for w, x in pairs if x.logarithm]
            rates = [f"{w:.{digits}g} * {x.text}" for w, x in pairs if not x.logarithm]
            return np.exp(offset), " * ".join(powers + [f"exp({join_terms(rates)})"] * bool(rates))
        inner = join_terms(
            [*(f"{w:.{digits}g} * {x.text}" for w, x in pairs), f"{offset:.{digits}g}"]
        )
        return 1.0, f"(1 + tanh({inner}))" if factor.kind == "step" else f"exp(-({inner})^2)"


def join_terms(terms: Sequence[str]) -> str:
    """Join `terms` with + and -, according to each one's leading sign."""
    is_signed = (f" - {term[1:]}" if term.startswith("-") else f" + {term}" for term in terms[1:])
    return "".join([*terms[:1], *is_signed])
