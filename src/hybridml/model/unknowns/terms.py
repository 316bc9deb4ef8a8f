"""The members' constants and learned functions, and the terms that follow from them in torch."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

from hybridml.model.unknowns.functions import Unknown, apply_network, expand
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import LearnEvaluator, Values
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.terms import evaluate_terms
from hybridml.physics.expressions.tree import Node


class FittedTerms(Part, tag="fitted_terms"):
    names: list[str]  # of the constants
    unknowns: Sequence[Unknown]
    members: Tensor  # (members, parameters): the constants, then the weights of each unknown

    @property
    def constants(self) -> dict[str, Tensor]:
        """Each is (members, 1)."""
        return {name: self.members[:, k : k + 1] for k, name in enumerate(self.names)}

    def bind(
        self, system: System, values: Values
    ) -> tuple[dict[str, Node], Values, LearnEvaluator]:
        """The gated terms, `values` with the members' constants, and the members' networks."""
        edges = list(accumulate((u.weights for u in self.unknowns), initial=len(self.names)))

        def evaluate_network(index: int, arguments: list[Tensor]) -> Tensor:
            return apply_network(self.members[:, edges[index] : edges[index + 1]], arguments)

        terms = {name: expand(term, self.unknowns) for name, term in system.terms.items()}
        return terms, {**self.constants, **values}, evaluate_network

    def forward(self, system: System, values: Values, outputs: Sequence[str]) -> dict[str, Tensor]:
        """The states and inputs by symbol, each (rows,) → some terms, each (members, rows)."""
        terms, symbols, networks = self.bind(system, values)
        known = evaluate_terms(terms, symbols, outputs, networks)
        rows = next(column for column in values.values() if column.ndim)
        zeros = rows.new_zeros(len(self.members), rows.shape[-1])
        return {name: known[name] + zeros for name in outputs}
