"""Traces a model with the unknowns of its implicit equations as variables, for a solver."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor

from hybridml.exporters.description import EquationConstraints
from hybridml.graph.tracing import trace_graph
from hybridml.physics.expressions.evaluation import LearnEvaluator, Values
from hybridml.physics.expressions.terms import evaluate_terms, replace_root_solver, solve_roots
from hybridml.physics.expressions.tree import Node, Root


def trace_constraints(
    compute_outputs: Callable[[list[Tensor]], Mapping[str, Tensor]], levels: Sequence[int]
) -> EquationConstraints:
    """The arguments are those of `trace_graph`. Each solve and member has its own unknowns."""
    solutions: dict[str, Tensor] = {}
    shapes: list[tuple[int, ...]] = []  # of each unknown of each solve, without the rows

    def record_roots(
        terms: Mapping[str, Node], values: Values, learned: LearnEvaluator | None
    ) -> dict[str, Tensor]:
        roots = solve_roots(terms, values, learned).unknowns
        for name, root in roots.items():
            shapes.append(root.shape[:-1])
            for column in root.unbind() if root.ndim > 1 else [root]:
                solutions[f"{name} #{len(solutions)}" if name in solutions else name] = column
        return roots

    def compute_solutions(columns: list[Tensor]) -> dict[str, Tensor]:
        with replace_root_solver(record_roots):
            compute_outputs(columns)
        return solutions

    def compute_residuals(columns: list[Tensor]) -> dict[str, Tensor]:
        variables, remaining_shapes = iter(columns[len(levels) :]), iter(shapes)
        residuals: list[Tensor] = []

        def take_variables(
            terms: Mapping[str, Node], values: Values, learned: LearnEvaluator | None
        ) -> dict[str, Tensor]:
            equations = {n: term.equation for n, term in terms.items() if isinstance(term, Root)}
            roots = {
                name: torch.stack([*islice(variables, *shape)]) if shape else next(variables)
                for name, shape in zip(equations, remaining_shapes, strict=False)
            }
            known = evaluate_terms(terms, {**values, **roots}, equations.values(), learned)
            for name, equation in equations.items():
                residual = known[equation].expand_as(roots[name])
                residuals.extend(residual.unbind() if residual.ndim > 1 else [residual])
            return roots

        with replace_root_solver(take_variables):
            prediction = compute_outputs(columns[: len(levels)])["prediction"]
        return {"prediction": prediction} | {f"{k}": x for k, x in enumerate(residuals)}

    unknowns = trace_graph(compute_solutions, levels)
    return EquationConstraints(
        unknowns, trace_graph(compute_residuals, [*levels, *[0] * len(unknowns)])
    )
