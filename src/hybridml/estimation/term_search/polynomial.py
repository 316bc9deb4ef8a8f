"""A polynomial in place of one `learn`, which is cheap to fit and has a marginal likelihood."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations, count

import numpy as np

from hybridml.estimation.equations.blocks import eliminate_shifts
from hybridml.estimation.equations.experiment import Experiment
from hybridml.estimation.equations.objective import Likelihood
from hybridml.model.unknowns.functions import Argument, Unknown
from hybridml.physics.expressions.tree import Learn, Node, Number, make_call, rewrite_tree
from hybridml.physics.solver.program import Program

DEGREE = 4
PRIOR_SD = 0.4  # of each coefficient, for arguments in [−1, 1]
MAX_ARGUMENTS = 4
# The solver differentiates in a network's weights, and one without hidden units is only its bias.
COEFFICIENT = Unknown([Argument(0.0, 1.0, None, 0.0, 0.0)], PRIOR_SD, 0)

Monomial = tuple[int, ...]  # the indices of the arguments that it multiplies


def list_monomials(arguments: Sequence[int], interacting: Sequence[int]) -> list[Monomial]:
    """The constant, the powers of each of `arguments`, and their pairs with `interacting`."""
    powers = [(index,) * degree for index in arguments for degree in range(1, DEGREE + 1)]
    pairs = [pair for pair in combinations(sorted(arguments), 2) if set(pair) & set(interacting)]
    return [(), *powers, *pairs]


def compile_polynomial(
    experiment: Experiment, scalings: Mapping[int, Argument], monomials: Sequence[Monomial]
) -> Program:
    """Its parameters are the constants, then a coefficient for each monomial, in prior sd."""

    def substitute(node: Node) -> Node:
        if not isinstance(node, Learn):
            return node
        # tanh bounds the polynomial where a state leaves its range.
        scaled = {
            k: make_call("*", 2, make_call("tanh", make_call("/", x.scale(node.arguments[k]), 2)))
            for k, x in scalings.items()
        }
        coefficients: Iterator[Node] = (Learn(index, (Number(0.0),)) for index in count())
        products = [
            reduce(partial(make_call, "*"), (scaled[k] for k in monomial), coefficient)
            for monomial, coefficient in zip(monomials, coefficients, strict=False)
        ]
        return _sum_pairwise(products)

    terms = {name: rewrite_tree(term, substitute) for name, term in experiment.system.terms.items()}
    experiment = replace(experiment, system=replace(experiment.system, terms=terms))
    return experiment.compile([COEFFICIENT] * len(monomials))


def _sum_pairwise(nodes: Sequence[Node]) -> Node:
    """A tree of logarithmic depth."""
    if (half := len(nodes) // 2) == 0:
        return nodes[0]
    return make_call("+", _sum_pairwise(nodes[:half]), _sum_pairwise(nodes[half:]))


class FactorRegression:
    """The residuals on the sensitivities to each coefficient, around one set of parameters.

    The constants and the runs' starts are projected out, since they are refitted with the factor.
    """

    def __init__(
        self,
        objective: Likelihood,
        parameters: np.ndarray,
        shifts: np.ndarray,
        monomials: Sequence[Monomial],
    ) -> None:
        misfit = objective.evaluate(parameters, shifts)
        reduced = eliminate_shifts(misfit, objective.cells.run_indices, objective.free_starts)
        constant_count = len(parameters) - len(monomials)
        constants, design = np.split(reduced.jacobian, [constant_count], axis=1)
        self.sensitivity = design[:, 0].copy()  # to a constant factor
        response = design @ parameters[constant_count:] - reduced.residuals
        columns = np.c_[design, response]
        constants = constants / np.maximum(np.linalg.norm(constants, axis=0), 1e-300)
        columns -= constants @ np.linalg.lstsq(constants, columns, rcond=1e-8)[0]
        self.gram, self.monomials = columns.T @ columns, monomials
        self.cell_count = int(objective.cells.starts.is_counted.sum())
        self.cost, self.squares = misfit.cost, float(misfit.residuals @ misfit.residuals) + 1e-300

    def compute_deviance(self, arguments: Sequence[int] | None) -> float:
        """−2 log marginal likelihood with the monomials of `arguments`; None is no factor."""
        indices = [
            index
            for index, monomial in enumerate(self.monomials)
            if arguments is not None and set(monomial) <= set(arguments)
        ]
        eigenvalues, vectors = np.linalg.eigh(self.gram[np.ix_(indices, indices)])
        eigenvalues, projections = eigenvalues.clip(0), (self.gram[-1, indices] @ vectors) ** 2
        ratio = 1.0  # of the noise variance to that at the parameters
        for _ in range(4):
            squares = self.gram[-1, -1] - (projections / (eigenvalues + ratio)).sum()
            ratio = max(squares / self.squares, 1e-6)
        complexity = np.log1p(eigenvalues / ratio).sum()
        return float(self.cost + self.cell_count * np.log(ratio) + complexity)

    def select_arguments(self, penalties: Mapping[int, float]) -> tuple[list[int], float]:
        """At least one of the keys, by stepwise selection, and the penalized deviance."""

        def score(arguments: list[int]) -> float:
            return self.compute_deviance(arguments) + sum(penalties[k] for k in arguments)

        selected, lowest = list[int](), np.inf
        while True:
            smaller = [[k for k in selected if k != dropped] for dropped in selected]
            bases = [*smaller, selected] if len(selected) < MAX_ARGUMENTS else smaller
            larger = [sorted([*base, k]) for base in bases for k in penalties if k not in selected]
            scored = ((score(each), each) for each in [*smaller, *larger] if each)
            value, best = min(scored, default=(np.inf, selected))
            if not value < lowest:
                return selected, lowest
            selected, lowest = best, value
