"""The curve of each learned term against each of its arguments."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridml.model.stages.physics import RESULT, Physics
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import Name, Node, rewrite_tree
from hybridml.stats.sampling import subsample_evenly

SWEPT_SYMBOL = "(swept)"
CURVE_POINT_COUNT, MAX_DATA_POINTS = 81, 200
MARGIN = 0.15  # ranges past the data


def list_learned_curves(physics: Physics, columns: Values, target: str) -> list[dict[str, Any]]:
    """`columns` are those of the training rows. The list is empty without a `learn`.

    A `learn` alone can absorb part of a constant, so the curve is of the term that contains it.
    One argument is swept, and all other values are those of the median training row.
    """
    if (terms := physics.terms) is None:
        return []
    system, values = physics.system, physics.bind_symbols(columns)
    constants = {name: values.pop(name) for name in terms.names}
    row_count = max(len(column) for column in values.values() if column.ndim)
    rows = subsample_evenly(np.arange(row_count), MAX_DATA_POINTS)
    values = {name: column[rows] if column.ndim else column for name, column in values.items()}
    zero_terms = FittedTerms([], [], torch.zeros(1, 0, dtype=torch.float64))
    curves = []
    for learn, unknown in zip(system.learned, terms.unknowns, strict=True):
        term = system.find_enclosing_term(learn)
        arguments = {to_text(n): n for n in learn.arguments}
        keys = {f"({name})": node for name, node in arguments.items()}
        extended = replace(system, terms=system.terms | keys)
        row_values = {n: x.mean(0) for n, x in terms(extended, values, [term, *keys]).items()}
        points = torch.stack([row_values[key] for key in keys])
        median_index = int(((points.argsort().argsort() - len(rows) / 2) ** 2).sum(0).argmin())
        for (name, node), x in zip(arguments.items(), points, strict=True):
            argument = unknown.arguments[learn.arguments.index(node)]
            grid = _create_grid(argument.low, argument.high, bool(argument.floor))
            fixed = {
                n: c[median_index].expand(len(grid)) if c.ndim else c for n, c in values.items()
            }
            swept_terms = {
                n: rewrite_tree(t, partial(_substitute_argument, node))
                for n, t in system.terms.items()
            }
            sweep, fixed[SWEPT_SYMBOL] = replace(system, terms=swept_terms), grid
            median_values = zip(arguments, points[:, median_index].tolist(), strict=True)
            curves.append(
                {
                    "term": term.replace(RESULT, target),
                    "argument": name,
                    "fixed": ", ".join(
                        f"{n} = {value:.4g}" for n, value in median_values if n != name
                    ),
                    "logarithmic": bool(argument.floor),
                    "range": [argument.low, argument.high],
                    "x": grid.numpy(),
                    "members": terms(sweep, fixed, [term])[term].numpy(),
                    "mechanism": zero_terms(sweep, {**fixed, **constants}, [term])[term][0].numpy(),
                    "data": {"x": x.numpy(), "y": row_values[term].numpy()},
                }
            )
    return curves


def _substitute_argument(argument: Node, node: Node) -> Node:
    return Name(SWEPT_SYMBOL) if node == argument else node


def _create_grid(low: float, high: float, logarithmic: bool) -> Tensor:
    """A grid from `low` to `high`, extended by `MARGIN` on both sides but not below zero."""
    fractions = torch.linspace(-MARGIN, 1 + MARGIN, CURVE_POINT_COUNT, dtype=torch.float64)
    if logarithmic and low > 0:
        return low * (high / low) ** fractions
    grid = low + (high - low) * fractions
    return grid.clamp(min=min(low, 0)) if low > -1e-3 * high else grid
