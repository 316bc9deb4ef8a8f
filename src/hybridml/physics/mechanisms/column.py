"""A mechanism whose values were computed elsewhere, and are stored in a column."""

from typing import Self

from torch import Tensor

from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.mechanisms.base import BindingRequest, Mechanism


class Column(Mechanism, tag="column"):
    column: str

    precedence = 20
    follows_inputs = False

    @classmethod
    def bind(cls, request: BindingRequest) -> Self | None:
        spec, table = request.spec, request.table
        is_column = isinstance(spec, str) and table.has_column(spec)
        return cls(table.find_header(str(spec), "data.mechanism")) if is_column else None

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def describe(self) -> str:
        return f"column {self.column}"

    def forward(self, values: Values) -> Tensor:
        return values[self.column]
