"""A mechanism, or a feature, that is typed as a formula."""

import math
import re
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from hybridml.errors import InputError
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.text import format_terms, quote_name, to_text
from hybridml.physics.expressions.tree import Node, find_dependencies
from hybridml.physics.mechanisms.base import BindingRequest, Mechanism, TextMechanism
from hybridml.physics.mechanisms.correlations import CORRELATIONS
from hybridml.tables.headers import make_missing_column_error
from hybridml.tables.table import Table

PLAIN_NAME = re.compile(r"[^\W\d][\w .]*(?:\s[(\[].*[)\]])?")


class Formula(TextMechanism, tag="formula"):
    precedence = 100  # any text that no other kind takes is a formula
    accepts = "constants"

    def __post_init__(self) -> None:
        self.expression = Expression(self.text)

    @classmethod
    def bind(cls, request: BindingRequest) -> Self:
        text, role = str(request.spec), "data.mechanism"
        if text.isidentifier():
            error = make_missing_column_error(text, request.table.headers, role)
            raise InputError(f"{error}; the built-ins are {', '.join(CORRELATIONS)}")
        return cls.from_table(request.table, text, role, request.constants)

    @classmethod
    def from_table(
        cls, table: Table, text: str, role: str, constants: Mapping[str, float] | None = None
    ) -> Self:
        """A column's name, or arithmetic over columns. `role` is the key that errors name."""
        if table.has_column(text):
            header = table.find_header(text, role)
            return cls(quote_name(header), {header: header}, {})
        try:
            symbols = Expression(text).symbols
        except InputError:
            if PLAIN_NAME.fullmatch(text):
                raise make_missing_column_error(text, table.headers, role) from None
            raise
        if role != "data.mechanism" and Expression(text).learned:
            raise InputError(f"{role}: learn(...) belongs in data.mechanism")
        fixed = dict(constants or {})
        for name in fixed:
            if name not in symbols or name in table.headers:
                reason = "is also a column" if name in symbols else "is not in the formula"
                raise InputError(f"data.constants: '{name}' {reason}")
        if "pi" in symbols and "pi" not in table.headers:
            fixed.setdefault("pi", math.pi)
        return cls(text, {s: table.find_header(s, role) for s in symbols if s not in fixed}, fixed)

    @property
    def has_learned_terms(self) -> bool:
        return bool(self.expression.learned)

    def describe(self) -> str:
        return " ".join(self.text.split())

    def extract_part(self, node: Node) -> "Formula":
        """The formula of `node`, which may read this one's terms and symbols."""
        names = find_dependencies([node], self.expression.terms)
        lines = format_terms({n: term for n, term in self.expression.terms.items() if n in names})
        return Formula(
            "; ".join([*lines, to_text(node)]),
            {name: column for name, column in self.bindings.items() if name in names},
            {name: value for name, value in self.constants.items() if name in names},
        )

    def bind_symbols(self, values: Values) -> dict[str, Tensor]:
        """The value of each name in the text. Override a constant to differentiate by it."""
        symbols = {name: torch.tensor(c, dtype=torch.float64) for name, c in self.constants.items()}
        return symbols | {symbol: values[column] for symbol, column in self.bindings.items()}

    def forward(self, values: Values) -> Tensor:
        result = self.expression(self.bind_symbols(values))
        return result if result.ndim else result + Mechanism.forward(self, values)
