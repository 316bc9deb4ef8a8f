"""The value of a tree on tensors, differentiable in every name."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce

import torch
from torch import Tensor

from hybridml.physics.expressions.tree import VARIADIC_FUNCTIONS, Learn, Name, Node, Number

Values = Mapping[str, Tensor]
LearnEvaluator = Callable[[int, list[Tensor]], Tensor]  # the index of a `learn`, and its arguments


def _make_scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


def _to_indicator(condition: Tensor, *operands: Tensor) -> Tensor:
    """1 or 0, but NaN where an operand is NaN: a missing value must not select a branch."""
    is_missing = reduce(operator.or_, (operand.isnan() for operand in operands))
    return condition.double().where(~is_missing, math.nan)


def _make_comparison(
    compare: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: _to_indicator(compare(a, b), a, b)


def _select_branch(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return torch.where(condition != 0, if_true, if_false).where(~condition.isnan(), math.nan)


# Some are composed of other operations, because ONNX lacks a float64 form.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "ln": torch.log,
    "log10": lambda x: x.log() / _make_scalar(math.log(10)),
    "log2": lambda x: x.log() / _make_scalar(math.log(2)),
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "sin": torch.sin,
    "cos": torch.cos,
    "tan": lambda x: x.sin() / x.cos(),
    "atan": torch.atan,
    "asin": torch.asin,
    "acos": torch.acos,
    "sinh": lambda x: (x / 2).tanh() * (x.exp() + (-x).exp() + 2) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "tanh": torch.tanh,
    "min": torch.minimum,
    "max": torch.maximum,
    "pow": torch.pow,
    "clip": lambda x, low, high: x.maximum(low).minimum(high),
    "where": _select_branch,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "neg": operator.neg,
    "<": _make_comparison(operator.lt),
    "<=": _make_comparison(operator.le),
    ">": _make_comparison(operator.gt),
    ">=": _make_comparison(operator.ge),
    "==": _make_comparison(operator.eq),
    "!=": _make_comparison(operator.ne),
    "and": _make_comparison(lambda a, b: (a != 0) & (b != 0)),
    "or": _make_comparison(lambda a, b: (a != 0) | (b != 0)),
    "not": lambda x: _to_indicator(x == 0, x),
}


def evaluate_node(node: Node, values: Values, unknowns: LearnEvaluator | None = None) -> Tensor:
    """Float64 tensors by name, of shapes that broadcast together → the node's value.

    Without `unknowns`, every `learn` is zero.
    """
    if isinstance(node, Number):
        return _make_scalar(node.value)
    if isinstance(node, Name):
        return _read_symbol(node.name, values)
    operands = [evaluate_node(argument, values, unknowns) for argument in node.arguments]
    if isinstance(node, Learn):
        return unknowns(node.index, operands) if unknowns else _make_scalar(0)
    operation = OPERATIONS[node.function]
    return (
        reduce(operation, operands) if node.function in VARIADIC_FUNCTIONS else operation(*operands)
    )


def _read_symbol(name: str, values: Values) -> Tensor:
    value = values[name]
    if value.requires_grad:
        # The inactive branch of `where` backpropagates 0·inf = NaN. Zero it here, row by
        # row, before the rows of a constant's gradient are summed.
        value = value.expand(torch.broadcast_shapes(*(other.shape for other in values.values())))
        value.register_hook(lambda grad: grad.where(~grad.isnan(), 0))
    return value
