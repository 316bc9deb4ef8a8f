"""The base class of mechanisms. A new kind of mechanism is one more file in this package."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hybridml.errors import InputError
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values
from hybridml.tables.table import Table


@dataclass(frozen=True)
class BindingRequest:
    """What the user wrote for a mechanism, and the table that it should read."""

    spec: str | Callable[..., Any] | None
    table: Table
    inputs: Mapping[str, str] = field(default_factory=dict)  # argument → column
    constants: Mapping[str, float] = field(default_factory=dict)  # name → start value
    feature_columns: list[str] = field(default_factory=list)


class Mechanism(Part, tag="no_mechanism"):
    """Maps float64 columns by name, each (rows,), to (rows,). This base is no mechanism: zero."""

    precedence: ClassVar[int] = 0  # kinds are offered a request in this order
    accepts: ClassVar[str | None] = None  # "inputs" or "constants", if it uses that key of `data`
    follows_inputs: ClassVar[bool] = True  # its value changes when an input does
    is_python: ClassVar[bool] = False  # it is the user's code, which no saved file can hold
    has_states: ClassVar[bool] = False  # its value depends on the earlier rows of the run
    baseline_name: ClassVar[str] = "the formula"  # in a verdict
    error_floor: ClassVar[float] = 0.0  # in spreads of the target; smaller errors count as equal

    @classmethod
    def bind(cls, request: BindingRequest) -> "Mechanism | None":
        """The mechanism over the table's columns, or None if the request is for another kind."""
        return Mechanism() if request.spec in (None, "none", "None") else None

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return []

    @property
    def required_columns(self) -> list[str]:
        """The columns that it reads on every row."""
        return self.columns

    @property
    def optional_columns(self) -> list[str]:
        """The columns that may be blank on most rows."""
        return []

    @property
    def start_columns(self) -> list[str]:
        """The optional columns that only the starts of states read."""
        return []

    @property
    def event_columns(self) -> list[str]:
        """The optional columns in which a blank is 0."""
        return []

    @property
    def row_columns(self) -> list[str]:
        """The columns whose values in one row determine its value in that row."""
        return self.columns

    @property
    def constant_values(self) -> dict[str, float]:
        return {}

    @property
    def is_absent(self) -> bool:
        return type(self) is Mechanism

    @property
    def has_learned_terms(self) -> bool:
        """Whether it has unknown terms inside, and so handles extrapolation itself."""
        return False

    def describe(self) -> str:
        return "none"

    def list_statements(self) -> list[str]:
        """The lines that a report shows."""
        return [self.describe()]

    def replace_constants(self, values: Mapping[str, float]) -> Self:
        """A copy with other values for some of `constant_values`."""
        changes: dict[str, Any] = {"constants": self.constant_values | dict(values)}
        return replace(self, **changes)

    def evaluate_rows(self, values: Values) -> Tensor | None:
        """Its value (rows,) on independent rows, or None if it gives none."""
        return None if self.is_absent else self(values)

    def evaluate_before_fit(self, values: Values) -> Tensor | None:
        """As `evaluate_rows`, but None if fitting constants may change the value."""
        return None if self.constant_values.keys() - {"pi"} else self.evaluate_rows(values)

    def attach_function(self, function: Callable[..., Any] | None) -> None:
        """Take the user's function, if any, after loading."""
        if function is not None:
            raise InputError(f"this model holds its mechanism ({self.describe()}); pass no other")

    def forward(self, values: Values) -> Tensor:
        return torch.zeros_like(next(iter(values.values())), dtype=torch.float64)


class TextMechanism(Mechanism):
    """Equations that the user typed, with their symbols bound to columns and constants."""

    text: str
    bindings: dict[str, str]  # symbol → column
    constants: dict[str, float]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.bindings.values()))

    @property
    def constant_values(self) -> dict[str, float]:
        return self.constants

    def list_statements(self) -> list[str]:
        """A semicolon within a quoted name is no separator."""
        lines = re.findall(r"(?:`[^`]*`|[^;\n])+", self.text)
        return [line.strip() for line in lines if line.strip()]
