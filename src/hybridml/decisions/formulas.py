"""The objective and the conditions: formulas of inputs, targets and named terms."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch

from hybridml.data.condition import LABEL_TEST
from hybridml.decisions.cases import Columns
from hybridml.errors import InputError
from hybridml.physics.expressions.evaluation import evaluate_node
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.terms import evaluate_terms
from hybridml.physics.expressions.text import quote_name
from hybridml.physics.expressions.tree import Call, Name, Node, collect_names, make_call
from hybridml.tables.headers import match_column

EQUALITY_TOLERANCE = 1e-6  # relative
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "and", "or", "not")


@dataclass(frozen=True)
class BoundFormula:
    text: str
    terms: dict[str, Node]
    result: Node
    bindings: dict[str, str]  # symbol → the name of its values
    label_tests: dict[str, tuple[str, str]]  # symbol → the column and the label that it indicates

    @classmethod
    def parse(cls, text: str, names: Mapping[str, str], key: str) -> Self:
        """`names` maps what a formula may read to the name of its values. `key` is the setting."""
        label_tests: dict[str, tuple[str, str]] = {}

        def resolve_name(symbol: str) -> str:
            if (name := match_column(symbol, names)) is None:
                raise InputError(
                    f"'{symbol}' is no input, target or named term; choose from {', '.join(names)}"
                    + ", or put a label in quotation marks" * bool(re.search("[=!]=", text))
                )
            return names[name]

        def replace_label_test(match: re.Match[str]) -> str:
            name, operator, label = match.groups()
            if not operator:
                return name
            column = resolve_name(Expression(name).symbols[0])
            label_tests[symbol := f"{column}={label}"] = column, label[1:-1].strip()
            return f"({quote_name(symbol)} {'>' if operator == '==' else '<'} 0.5)"

        try:
            if not isinstance(text, str):
                raise InputError("should be a formula as text")
            is_name = match_column(text, names) is not None
            expression = Expression(
                quote_name(text) if is_name else LABEL_TEST.sub(replace_label_test, text)
            )
            if expression.learned or expression.windows:
                raise InputError("learn, lag and mean belong in data.mechanism")
            symbols = [symbol for symbol in expression.symbols if symbol not in label_tests]
            is_pi_free = "pi" in symbols and "pi" not in names
            bindings = {s: resolve_name(s) for s in symbols if not (s == "pi" and is_pi_free)}
        except InputError as error:
            raise InputError(f"{key}={text}: {error}") from None
        terms = {"pi": make_call("*", math.pi, 1)} if is_pi_free else {}
        return cls(text, terms | expression.terms, expression.result, bindings, label_tests)

    @property
    def names(self) -> set[str]:
        """The values that it reads."""
        return {*self.bindings.values(), *(column for column, _ in self.label_tests.values())}

    def evaluate(self, values: Columns) -> np.ndarray:
        """`values` are arrays that broadcast together."""
        arrays = {symbol: values[name] for symbol, name in self.bindings.items()}
        arrays |= {s: values[column] == label for s, (column, label) in self.label_tests.items()}
        tensors = {s: torch.from_numpy(np.array(array, float)) for s, array in arrays.items()}
        return evaluate_node(self.result, evaluate_terms(self.terms, tensors, self.terms)).numpy()

    def evaluate_range(self, values: Columns, lower: Columns, upper: Columns) -> np.ndarray:
        """(2, rows): the least and the greatest value, at the predictions and the interval ends."""
        ends = [[(name, lower[name]), (name, upper[name])] for name in lower if name in self.names]
        corners = [values, *(values | dict(corner) for corner in product(*ends) if corner)]
        results = [self.evaluate(corner) for corner in corners]
        return np.stack([np.min(results, 0), np.max(results, 0)])


def build_margins(condition: Node) -> list[Node]:
    """Trees that are all non-negative where the condition holds, and continuous if it allows."""
    match condition:
        case Call("and", operands):
            return [margin for operand in operands for margin in build_margins(operand)]
        case Call("or", operands):
            return [make_call("max", *(make_call("min", *build_margins(x)) for x in operands))]
        case Call("<" | "<=", (small, large)) | Call(">" | ">=", (large, small)):
            difference = make_call("-", large, small)
            is_strict = condition.function in ("<", ">")
            return [make_call("-", difference, 1e-300) if is_strict else difference]
        case Call("==", (a, b)):
            operands = (a, b, *map(Name, collect_names(condition)))
            size = make_call("max", *(make_call("abs", x) for x in operands))
            slack = make_call("*", size, EQUALITY_TOLERANCE)
            return [make_call("+", make_call("-", x, y), slack) for x, y in ((a, b), (b, a))]
    return [make_call("where", condition, 1, -1)]


def is_comparison(node: Node) -> bool:
    return isinstance(node, Call) and node.function in COMPARISONS


def has_equality(condition: Node) -> bool:
    """Whether the condition requires two values to be equal."""
    match condition:
        case Call("and", operands):
            return any(map(has_equality, operands))
    return isinstance(condition, Call) and condition.function == "=="
