"""Forward-mode derivatives of trees on tensors, in plain torch operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from hybridml.physics.expressions.evaluation import (
    OPERATIONS,
    LearnEvaluator,
    Values,
    evaluate_node,
)
from hybridml.physics.expressions.tree import (
    VARIADIC_FUNCTIONS,
    Learn,
    Name,
    Node,
    Number,
    make_call,
)

NETWORK_STEP = 3e-8  # of the forward difference in a network's arguments, which span [−1, 1]
# The partial derivative in each operand, from the result y and the operands.
# Comparisons and logical operators are absent: their derivatives are zero.
PARTIALS: dict[str, tuple[Callable[..., Tensor | float], ...]] = {
    "+": (lambda *_: 1.0, lambda *_: 1.0),
    "-": (lambda *_: 1.0, lambda *_: -1.0),
    "*": (lambda y, a, b: b, lambda y, a, b: a),
    "/": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "**": (lambda y, a, b: b * a ** (b - 1), lambda y, a, b: y * a.where(a > 0, 1.0).log()),
    "neg": (lambda *_: -1.0,),
    "exp": (lambda y, a: y,),
    "log": (lambda y, a: 1 / a,),
    "log10": (lambda y, a: 1 / (a * math.log(10)),),
    "log2": (lambda y, a: 1 / (a * math.log(2)),),
    "sqrt": (lambda y, a: 0.5 / y,),
    "abs": (lambda y, a: 2 * (a >= 0).double() - 1,),
    "sin": (lambda y, a: a.cos(),),
    "cos": (lambda y, a: -a.sin(),),
    "tan": (lambda y, a: 1 + y * y,),
    "atan": (lambda y, a: 1 / (1 + a * a),),
    "asin": (lambda y, a: 1 / (1 - a * a).sqrt(),),
    "acos": (lambda y, a: -1 / (1 - a * a).sqrt(),),
    "sinh": (lambda y, a: OPERATIONS["cosh"](a),),
    "cosh": (lambda y, a: OPERATIONS["sinh"](a),),
    "tanh": (lambda y, a: 1 - y * y,),
    "min": (lambda y, a, b: (a <= b).double(), lambda y, a, b: (a > b).double()),
    "max": (lambda y, a, b: (a >= b).double(), lambda y, a, b: (a < b).double()),
    "where": (
        lambda *_: 0.0,
        lambda y, c, *_: (c != 0).double(),
        lambda y, c, *_: (c == 0).double(),
    ),
}
PARTIALS |= {"ln": PARTIALS["log"], "pow": PARTIALS["**"]}
# An infinite or undefined derivative is dropped after these, as in the compiled interpreter.
GUARDED = ("sqrt", "**", "pow", "min", "max", "where")


class Linearization(NamedTuple):
    value: Tensor
    tangents: dict[int, Tensor]  # the derivatives by variable index; absent ones are zero
    # Σ |∂value/∂node · node| over the nodes, which bounds the rounding error; None for a constant.
    magnitude: Tensor | None


def linearize_terms(
    terms: Mapping[str, Node],
    constants: Values,
    variables: Values,
    learned: LearnEvaluator | None,
    with_magnitude: bool,
) -> dict[str, Linearization]:
    """Each of `terms`, which are in evaluation order, with its derivatives in `variables`."""
    one = torch.ones((), dtype=torch.float64)
    named = {
        name: Linearization(value, {index: one}, value.abs() if with_magnitude else None)
        for index, (name, value) in enumerate(variables.items())
    }
    cache: dict[Node, Linearization] = {}

    def linearize(node: Node) -> Linearization:
        if isinstance(node, Name) and node.name in named:
            return named[node.name]
        if isinstance(node, Name | Number) or (isinstance(node, Learn) and learned is None):
            return Linearization(evaluate_node(node, constants), {}, None)
        if node not in cache:
            if isinstance(node, Learn):
                assert learned is not None
                cache[node] = _linearize_network(
                    node.index, [*map(linearize, node.arguments)], learned
                )
            elif node.function == "clip":
                value, low, high = node.arguments
                cache[node] = linearize(make_call("min", make_call("max", value, low), high))
            elif node.function in VARIADIC_FUNCTIONS and len(node.arguments) > 2:
                function = node.function
                cache[node] = linearize(
                    reduce(lambda a, b: make_call(function, a, b), node.arguments)
                )
            else:
                cache[node] = _linearize_call(node.function, [*map(linearize, node.arguments)])
        return cache[node]

    for name, term in terms.items():
        named[name] = linearize(term)
    return named


def _linearize_call(function: str, operands: list[Linearization]) -> Linearization:
    arguments = [operand.value for operand in operands]
    value = OPERATIONS[function](*arguments)
    pairs = zip(PARTIALS.get(function, ()), operands, strict=False)
    links = [
        (partial(value, *arguments), operand) for partial, operand in pairs if operand.tangents
    ]
    return _apply_chain_rule(value, links, is_guarded=function in GUARDED)


def _linearize_network(
    index: int, operands: list[Linearization], learned: LearnEvaluator
) -> Linearization:
    arguments = [operand.value for operand in operands]
    value, links = learned(index, arguments), []
    for k, operand in enumerate(operands):
        if operand.tangents:
            shifted = [*arguments[:k], arguments[k] + NETWORK_STEP, *arguments[k + 1 :]]
            links.append(((learned(index, shifted) - value) / NETWORK_STEP, operand))
    return _apply_chain_rule(value, links, is_guarded=False)


def _apply_chain_rule(
    value: Tensor, links: Sequence[tuple[Tensor | float, Linearization]], is_guarded: bool
) -> Linearization:
    def multiply(partial: Tensor | float, tangent: Tensor) -> Tensor:
        product = partial * tangent
        return product.where(product.abs() < 1e300, 0.0) if is_guarded else product

    tangents: dict[int, Tensor] = {}
    sizes = [multiply(p, x.magnitude).abs() for p, x in links if x.magnitude is not None]
    magnitude = reduce(torch.add, sizes, value.abs()) if sizes else None
    for partial, operand in links:
        for index, tangent in operand.tangents.items():
            term = multiply(partial, tangent)
            tangents[index] = tangents[index] + term if index in tangents else term
    return Linearization(value, tangents, magnitude)
