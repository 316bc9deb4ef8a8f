"""Turns what a user wrote for a mechanism into a module over the table's columns."""

from collections.abc import Callable
from typing import Any

from hybridml.errors import InputError
from hybridml.parts import import_parts
from hybridml.physics.mechanisms.base import BindingRequest, Mechanism
from hybridml.tables.table import Table


def bind_mechanism(
    spec: str | Callable[..., Any] | None, table: Table, **context: Any
) -> Mechanism:
    """The mechanism of the first kind that recognises `spec`. See `BindingRequest` for keywords."""
    request = BindingRequest(spec, table, **context)
    kinds = [
        kind for kind in import_parts("hybridml.physics.mechanisms") if issubclass(kind, Mechanism)
    ]
    offers = (kind.bind(request) for kind in sorted(kinds, key=lambda kind: kind.precedence))
    mechanism = next(offer for offer in offers if offer is not None)
    if request.constants and mechanism.accepts != "constants":
        raise InputError("data.constants needs a formula as data.mechanism")
    if request.inputs and mechanism.accepts != "inputs":
        raise InputError("data.inputs needs a built-in or a function as data.mechanism")
    return mechanism
