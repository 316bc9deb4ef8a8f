"""Sorts statements, which may be written in any order, into evaluation order."""

from graphlib import CycleError, TopologicalSorter

from hybridml.physics.expressions.parsing import Statement, make_formula_error
from hybridml.physics.expressions.tree import Root, collect_names


def sort_statements(text: str, statements: list[Statement]) -> list[Statement]:
    """The named statements, each after its dependencies."""
    named: dict[str, Statement] = {}
    for statement in statements:
        if statement.name is None:
            raise make_formula_error(
                text, "write each equation as 'name = expression'", statement.line
            )
        if statement.name in named:
            reason = f"'{statement.name}' is already defined on line {named[statement.name].line}"
            raise make_formula_error(text, reason, statement.line)
        named[statement.name] = statement
    values = {n: s.value.guess if isinstance(s.value, Root) else s.value for n, s in named.items()}
    dependencies = {
        name: [n for n in collect_names(value) if n in named] for name, value in values.items()
    }
    try:
        return [named[name] for name in TopologicalSorter(dependencies).static_order()]
    except CycleError as error:
        cycle = error.args[1][::-1]
        reason = f"the definition of '{cycle[0]}' is circular: {' needs '.join(cycle)}"
        raise make_formula_error(text, reason, named[cycle[0]].line) from None


def find_first_lines(statements: list[Statement]) -> dict[str, int]:
    """The line on which each name is first read."""
    return {name: s.line for s in reversed(statements) for name in collect_names(s.value)}
