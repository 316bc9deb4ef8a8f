"""A mechanism that is one of the built-in correlations, with its arguments converted to SI."""

import inspect
from typing import Self

from torch import Tensor

from hybridml.errors import InputError
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.text import quote_name
from hybridml.physics.mechanisms.base import BindingRequest, Mechanism
from hybridml.physics.mechanisms.correlations import ARGUMENT_UNITS, CORRELATIONS
from hybridml.physics.mechanisms.formula import Formula
from hybridml.tables.units import compute_conversion


class Correlation(Mechanism, tag="built_in"):
    name: str
    parameters_given: list[str]
    arguments: list[Formula]  # one for each parameter, with its unit conversion written in

    precedence = 10
    accepts = "inputs"

    @classmethod
    def bind(cls, request: BindingRequest) -> Self | None:
        name, table, inputs = str(request.spec), request.table, request.inputs
        if name not in CORRELATIONS or name in table.headers:
            return None
        parameters = inspect.signature(CORRELATIONS[name]).parameters
        known = {*parameters, *(("Tb", "Tc") if "Tbr" in parameters else ())}
        if unknown := sorted(set(inputs) - known):
            listed = ", ".join(sorted(known))
            raise InputError(f"data.inputs: {name} takes {listed}, not {unknown[0]}")

        def is_available(argument: str) -> bool:
            return argument in inputs or table.has_column(argument)

        texts = {}
        for argument, parameter in parameters.items():
            from_temperatures = argument == "Tbr" and "Tbr" not in inputs and is_available("Tb")
            if from_temperatures and (is_available("Tc") or not is_available("Tbr")):
                texts[argument] = f"{_format_in_si('Tb', request)} / {_format_in_si('Tc', request)}"
            elif is_available(argument) or parameter.default is parameter.empty:
                texts[argument] = _format_in_si(argument, request)
        arguments = [Formula.from_table(table, text, "data.inputs") for text in texts.values()]
        return cls(name, list(texts), arguments)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for a in self.arguments for column in a.columns))

    def describe(self) -> str:
        return f"{self.name}({', '.join(self.columns)})"

    def forward(self, values: Values) -> Tensor:
        pairs = zip(self.parameters_given, self.arguments, strict=True)
        return CORRELATIONS[self.name](**{name: argument(values) for name, argument in pairs})


def _format_in_si(argument: str, request: BindingRequest) -> str:
    """A formula for the argument, converted from its column's unit."""
    name, table, inputs = request.spec, request.table, request.inputs
    if argument not in inputs and not table.has_column(argument):
        raise InputError(
            f"{name} needs {argument}: name a column so, or set data.inputs.{argument}=COLUMN"
        )
    header = table.find_header(inputs.get(argument, argument), f"data.inputs.{argument}")
    unit, required_unit = table.get_unit(header), ARGUMENT_UNITS.get(argument)
    if unit is None and required_unit:
        raise InputError(
            f"{name} needs the unit of '{header}': write it in the header, as in "
            f"'{header} ({required_unit})', or set data.units.{argument}={required_unit}"
        )
    affine = compute_conversion(unit or "-", required_unit or "-")
    if affine is None and argument in ("Kw", "SG"):
        affine = 1.0, 0.0  # the brackets of 'SG (60/60)' hold no unit
    if affine is None:
        raise InputError(
            f"{name} cannot convert '{header}' from {unit} to {required_unit or 'a pure number'}"
        )
    scale, offset = affine
    return (
        quote_name(header)
        if affine == (1, 0)
        else f"({quote_name(header)} * {scale!r} + {offset!r})"
    )
