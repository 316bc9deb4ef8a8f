"""One row's arithmetic as a graph of a few operations, which every language prints.

A node is a number, a boolean, or a vector of either. Vectors keep a wide layer or a sum over
training rows down to one loop in the printed code.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hybridml.kernels.online.step import Step

LARGEST, SMALLEST = 1e307, 1e-300  # the magnitudes that every language can parse
MULTIPLIED_POWERS = range(2, 9)  # Fortran forbids a real power of a negative number

PREDICATES: dict[str, Callable[..., Any]] = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "isnan": np.isnan,
}
FUNCTIONS = ("exp", "log", "sqrt", "abs", "sin", "cos", "atan", "asin", "acos", "tanh")
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in FUNCTIONS},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    "div": operator.truediv,
    "max": np.maximum,
    "min": np.minimum,
    "where": np.where,
    **PREDICATES,
}
# The operation that each reduction repeats, and the value that it starts from.
REDUCTIONS = {"sum": ("add", 0.0), "minimum": ("min", LARGEST), "maximum": ("max", -LARGEST)}


class UnprintableError(Exception):
    """The model does something that has no form as a formula, or is too large for a format."""


@dataclass(frozen=True, eq=False)
class StepCall:
    """One row of a step function. Evaluating it advances the state of the stage `name`."""

    name: str
    step: Step

    @property
    def identifier(self) -> str:
        """The name in source code, for a model with one target."""
        return self.name.removesuffix(" 0").replace(" ", "_")


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """An operation of `POINTWISE` or `REDUCTIONS`, or one of these.

    input    the input at index `value`
    number   the constant `value`
    table    the constant vector `value`
    element  the item of a vector at index `value`
    product  the matrix `value` (size, n) times a vector of n
    call     the outputs of the `StepCall` in `value`, whose inputs are the arguments
    """

    operation: str
    arguments: tuple["Node", ...] = ()
    value: Any = None
    size: int = 1

    @property
    def is_constant(self) -> bool:
        return self.operation in ("number", "table")

    @property
    def is_boolean(self) -> bool:
        return self.operation in PREDICATES

    def is_number(self, number: float) -> bool:
        return self.operation == "number" and self.value == number


class Graph:
    """Creates nodes, with constant folding and common subexpression elimination."""

    def __init__(self) -> None:
        self._cache: dict[tuple[Any, ...], Node] = {}

    def create_node(
        self, operation: str, *arguments: Node, value: Any = None, size: int = 1
    ) -> Node:
        key = (operation, arguments, size, None if value is None else np.asarray(value).tobytes())
        return self._cache.setdefault(key, Node(operation, arguments, value, size))

    def create_constant(self, values: Any) -> Node:
        """A number, or a table if the values differ."""
        if np.ndim(values) and (values != values[0]).any():
            return self.create_node("table", value=_clip_magnitudes(values), size=len(values))
        number = float(values[0] if np.ndim(values) else values)
        number = math.copysign(LARGEST, number) if math.isinf(number) else number
        return self.create_node("number", value=0.0 if abs(number) < SMALLEST else number)

    def create_product(self, matrix: np.ndarray, vector: Node) -> Node:
        return self.create_node("product", vector, value=_clip_magnitudes(matrix), size=len(matrix))

    def create_element(self, vector: Node, index: int) -> Node:
        if vector.size == 1:
            return vector
        if vector.is_boolean:  # stored vectors hold numbers
            numbers = self.apply("where", vector, 1, 0)
            return self.apply("lt", 0, self.create_element(numbers, index))
        return self.create_node("element", vector, value=index)

    def fold(self, operation: str, nodes: Iterable[Node]) -> Node:
        return reduce(lambda a, b: self.apply(operation, a, b), nodes)

    def apply(self, operation: str, *operands: Node | float) -> Node:
        """A pointwise operation. A scalar is broadcast over a vector."""
        nodes = [x if isinstance(x, Node) else self.create_constant(x) for x in operands]
        if all(node.is_constant for node in nodes):
            with np.errstate(all="ignore"):
                return self.create_constant(
                    POINTWISE[operation](*(np.asarray(x.value) for x in nodes))
                )
        simplified = self._simplify(operation, *nodes)
        return simplified or self.create_node(
            operation, *nodes, size=max(node.size for node in nodes)
        )

    def _simplify(self, operation: str, first: Node, *others: Node) -> Node | None:
        last = others[-1] if others else first
        match operation:
            case "add" | "or" if first.is_number(0):
                return last
            case "mul" | "and" if first.is_number(1):
                return last
            case "add" | "sub" | "or" if last.is_number(0):
                return first
            case "mul" | "div" | "pow" | "and" if last.is_number(1):
                return first
            case "and" | "or" if first.operation == "number" or last.operation == "number":
                return first if first.operation == "number" else last
            case "and" | "or" | "max" | "min" if first is last:
                return first
            case "not" if first.operation == "not":
                return first.arguments[0]
            case "where" if first.operation == "number":
                return others[0] if first.value else last
            case "where" if others[0] is last:
                return last
            case "pow" if last.operation == "number" and last.value in MULTIPLIED_POWERS:
                return self.fold("mul", [first] * int(last.value))
        return None


def _clip_magnitudes(values: np.ndarray) -> np.ndarray:
    return np.where(
        np.abs(values) < SMALLEST, 0.0, np.asarray(values, float).clip(-LARGEST, LARGEST)
    )


def sort_topologically(results: Iterable[Node], excluded: Collection[Node] = ()) -> list[Node]:
    """The nodes that `results` depend on, each after its arguments, up to `excluded` ones."""
    visited: dict[Node, None] = dict.fromkeys(excluded)
    stack = [node for node in results if node not in visited][::-1]
    while stack:
        if pending := [node for node in stack[-1].arguments if node not in visited]:
            stack += pending[::-1]
        else:
            visited[stack.pop()] = None
    return [node for node in visited if node not in excluded]
