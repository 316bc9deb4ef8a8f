"""Prints a graph as statements. A language adds its templates, and how it stores a value."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import numpy as np

from hybridml.graph.nodes import FUNCTIONS, REDUCTIONS, Node, sort_topologically

ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "(-{})",
}
PRECEDENCE = {"add": 1, "sub": 1, "mul": 2, "div": 2}
BINDING = PRECEDENCE | {"neg": 2, "pow": 3}
COMPARISONS = {"lt": "({} < {})", "le": "({} <= {})", "eq": "({} == {})"}


def make_function_templates(form: str) -> dict[str, str]:
    """The templates of the one-argument functions, from a form such as 'Math.%s({})'."""
    return {name: form % name for name in FUNCTIONS}


class Printer:
    """A value is stored if it is used twice or its text grows long. Others are inlined.

    A boolean is stored as 1 or 0, so that every variable is a float64.
    """

    # Beside the operations: nan, input, item (of a vector in a loop) and element.
    templates: ClassVar[dict[str, str]]
    max_length: ClassVar[int] = 160
    first_index: ClassVar[int] = 0

    def __init__(self) -> None:
        self.tables: dict[Node, str] = {}
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self._expressions: dict[Node, str] = {}

    def format_body(self, results: Mapping[str, Node]) -> tuple[list[str], dict[str, str]]:
        """The statements of one function, and then the expression of each result as a number."""
        self.lines, self.names, self._expressions = [], {}, {}
        nodes = sort_topologically(results.values())
        uses = Counter([*results.values(), *(x for node in nodes for x in node.arguments)])
        for node in nodes:
            self._visit(node)
            if uses[node] > 1 and self.should_store(node):
                self._store(node)
        return self.lines, {name: self._as_number(node) for name, node in results.items()}

    def format_assignment(self, node: Node, text: str) -> Iterable[str]:
        """The statements that set the node's variable, item by item if it is a vector."""
        raise NotImplementedError

    def format_accumulation(self, node: Node, term: str, count: int) -> Iterable[str]:
        """The statements of a reduction over `count` terms, for each item of the node."""
        raise NotImplementedError

    def format_product(self, node: Node, matrix: str, vector: str) -> Iterable[str]:
        """The statements that set the node's variable to a matrix times a vector."""
        raise NotImplementedError

    def format_call(self, node: Node, inputs: str) -> Iterable[str]:
        """The statements that run a step function, and set the node's variable to its outputs."""
        raise NotImplementedError

    def should_store(self, node: Node) -> bool:
        return node.operation != "element"

    def is_too_long(self, node: Node, text: str) -> bool:
        return len(text) > self.max_length

    def format_operation(self, operation: str, *texts: object, size: int = 1) -> str:
        return self.templates[operation].format(*texts)

    def format_digits(self, value: float) -> str:
        return repr(float(value))

    def format_number(self, value: float) -> str:
        if math.isnan(value):
            return self.templates["nan"]
        return f"({self.format_digits(value)})" if value < 0 else self.format_digits(value)

    def register_table(self, node: Node) -> str:
        return self.tables.setdefault(node, f"t{len(self.tables) + 1}")

    def format_variable(self, node: Node) -> str:
        """The text that reads a stored node."""
        return (
            self.names[node] if node.size == 1 else self.format_operation("item", self.names[node])
        )

    def format_reduction(self, node: Node, term: str) -> tuple[str, str]:
        """A reduction's first value, and its next one."""
        operation, start = REDUCTIONS[node.operation]
        return self.format_number(start), self.format_operation(
            operation, self.format_variable(node), term
        )

    def _visit(self, node: Node) -> None:
        match node.operation:
            case "input":
                text = self.format_operation("input", node.value + self.first_index)
            case "number":
                text = self.format_number(node.value)
            case "table":
                text = self.format_operation("item", self.register_table(node))
            case "element":
                name = self._store(node.arguments[0])
                text = self.format_operation("element", name, node.value + self.first_index)
            case "product":
                vector = self._store(node.arguments[0])
                self._allocate_name(node)
                self.lines += self.format_product(node, self.register_table(node), vector)
                text = self.format_variable(node)
            case "call":
                self._allocate_name(node)
                self.lines += self.format_call(
                    node, ", ".join(map(self._as_number, node.arguments))
                )
                text = self.format_variable(node)
            case operation if operation in REDUCTIONS:
                (vector_node,) = node.arguments
                self._allocate_name(node)
                self.lines += self.format_accumulation(
                    node, self._expressions[vector_node], vector_node.size
                )
                text = self.format_variable(node)
            case _:
                text = self._format_pointwise(node)
        self._expressions[node] = text

    def _format_pointwise(self, node: Node) -> str:
        for argument in node.arguments:
            if argument.size < node.size:  # a loop must not recompute a scalar
                self._store(argument)
        longest_first = sorted(node.arguments, key=lambda x: -len(self._expressions[x]))
        for argument in longest_first:
            if self.is_too_long(node, self._format_node(node)):
                self._store(argument)
        return self._format_node(node)

    def _format_node(self, node: Node) -> str:
        def format_operands() -> Iterator[str]:
            for index, argument in enumerate(node.arguments):
                precedence = 9 if argument in self.names else PRECEDENCE.get(argument.operation, 9)
                # Brackets on the right keep the order of the sums, and so their rounding.
                needs_brackets = precedence < BINDING.get(node.operation, 0) + min(index, 1) * (
                    precedence < 9
                )
                yield (
                    f"({self._expressions[argument]})"
                    if needs_brackets
                    else self._expressions[argument]
                )

        return self.format_operation(node.operation, *format_operands(), size=node.size)

    def _allocate_name(self, node: Node) -> None:
        self.names[node] = f"v{len(self.names) + 1}"

    def _as_number(self, node: Node) -> str:
        if not node.is_boolean:
            return self._expressions[node]
        return self.format_operation(
            "where", self._expressions[node], *map(self.format_number, (1, 0)), size=node.size
        )

    def _store(self, node: Node) -> str:
        """Give the node a variable, unless it is a constant or an input. Returns its name."""
        if node.arguments and node not in self.names:
            self._allocate_name(node)
            self.lines += self.format_assignment(node, self._as_number(node))
            text = self.format_variable(node)
            self._expressions[node] = (
                self.format_operation("lt", self.format_number(0.5), text)
                if node.is_boolean
                else text
            )
        return self.names.get(node, "")

    def format_rows(self, values: np.ndarray, per_line: int = 4) -> list[str]:
        """A table's numbers in row order, a few to a line, without the commas between lines."""
        texts = list(map(self.format_digits, values.ravel().tolist()))
        return [", ".join(texts[i : i + per_line]) for i in range(0, len(texts), per_line)]
