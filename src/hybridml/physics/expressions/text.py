"""Formats trees in the formula language."""

import keyword
import math
from collections.abc import Mapping

from hybridml.physics.expressions.parsing import Statement, format_rate_name
from hybridml.physics.expressions.tree import Learn, Name, Node, Number, Root, WindowSymbol

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
PRECEDENCE = {"or": 1, "and": 2, "not": 3, **dict.fromkeys(COMPARISONS, 4)}
PRECEDENCE |= {"+": 5, "-": 5, "*": 6, "/": 6, "neg": 7, "**": 8}


def quote_name(column: str) -> str:
    """The formula that reads one column, whatever its name."""
    return "`" + column.replace("`", "``") + "`"


def format_statement(statement: Statement) -> str:
    """A line that parses to the same statement."""
    name, state, value = statement.name, statement.state, to_text(statement.value)
    if name is None:
        return value
    if state is None:
        left = to_text(Name(name))
    elif name == format_rate_name(state):
        left = format_rate_name(to_text(Name(state)))
    else:
        left = to_text(Name(state)) + name.removeprefix(state)
    sides = {"term": left, "guess": f"guess({left})", "equation": "0"}
    return f"{sides[statement.role]} = {value}"


def format_terms(terms: Mapping[str, Node]) -> list[str]:
    """One statement for each term, which together parse to the same terms."""
    equations = {term.equation for term in terms.values() if isinstance(term, Root)}
    return [
        f"guess({to_text(Name(name))}) = {to_text(term.guess)}"
        if isinstance(term, Root)
        else f"{0 if name in equations else to_text(Name(name))} = {to_text(term)}"
        for name, term in terms.items()
    ]


def to_text(node: Node, parent_precedence: int = 0) -> str:
    """Text that parses to the same tree, in parentheses unless it binds above the parent."""
    if isinstance(node, Number):
        return "1e999" if math.isinf(node.value) else repr(node.value).removesuffix(".0")
    if isinstance(node, WindowSymbol):
        return WindowSymbol.from_column(to_text(Name(node.column)), node.lag, node.width).name
    if isinstance(node, Name):
        plain = node.name.isascii() and node.name.isidentifier()
        return node.name if plain and not keyword.iskeyword(node.name) else quote_name(node.name)
    function = "learn" if isinstance(node, Learn) else node.function
    if function not in PRECEDENCE:
        return f"{function}({', '.join(map(to_text, node.arguments))})"
    level = PRECEDENCE[function]
    parts = [to_text(argument, level) for argument in node.arguments]
    if function in ("+", "-", "*", "/"):
        parts[0] = to_text(node.arguments[0], level - 1)
    text = {"neg": "-", "not": "not "}.get(function, "") + f" {function} ".join(parts)
    return text if level > parent_precedence else f"({text})"
