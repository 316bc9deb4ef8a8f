"""Finds the functions and constants that step functions depend on."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hybridml.graph.nodes import Node


def parse_function(function: Callable[..., Any]) -> ast.FunctionDef:
    (tree,) = ast.parse(inspect.getsource(function)).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


def collect_definitions(
    functions: Iterable[Callable[..., Any]], replacements: Mapping[str, Any]
) -> dict[str, Any]:
    """These functions and the functions and numbers that they read, each before its first use.

    `replacements` take the place of those with the same names, and may be tables or graphs too.
    An exported file has one namespace, so two modules must not give one name to different values.
    """
    definitions: dict[str, Any] = {}

    def add_definition(name: str, value: Any) -> None:
        if name not in definitions and inspect.isfunction(value):
            nodes = (node for line in parse_function(value).body for node in ast.walk(line))
            for used in dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)):
                item = replacements.get(used, value.__globals__.get(used))
                if (
                    used in replacements
                    or inspect.isfunction(item)
                    or isinstance(item, int | float)
                ):
                    add_definition(used, item)
        known = definitions.setdefault(name, value)
        assert known is value or known == value, f"{name} has two definitions"

    for function in functions:
        add_definition(function.__name__, function)
    return definitions


def select_graphs(definitions: Mapping[str, Any]) -> dict[str, dict[str, Node]]:
    """Each becomes a function of an array of inputs, which fills an array of outputs."""
    return {name: value for name, value in definitions.items() if isinstance(value, dict)}


def get_fields(values: Any) -> dict[str, Any]:
    """Those of a named tuple that a file holds: its numbers and arrays."""
    return {k: x for k, x in values._asdict().items() if not isinstance(x, tuple)}
