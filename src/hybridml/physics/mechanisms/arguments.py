"""The features and the result of a formula with `learn` in it."""

from collections.abc import Mapping

from hybridml.config.data import Data
from hybridml.config.unknowns import has_implicit_equations, has_unknowns
from hybridml.errors import InputError
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.parsing import parse_statements
from hybridml.physics.expressions.text import quote_name, to_text
from hybridml.physics.expressions.tree import Name, Node
from hybridml.physics.mechanisms.balances import make_unknown_name_error
from hybridml.physics.mechanisms.formula import Formula
from hybridml.physics.mechanisms.targets import find_target_terms, match_target_terms
from hybridml.tables.headers import split_unit
from hybridml.tables.table import Table


def format_feature_name(argument: Node, formula: Formula) -> str:
    if isinstance(argument, Name):
        return formula.bindings.get(argument.name, argument.name)
    return to_text(argument)


def complete_formula(
    table: Table, data: Data, text: str, target: str
) -> tuple[str, dict[str, Formula]]:
    """The text with its result as the last line, and the arguments of any `learn` in it."""
    if terms := find_target_terms(data):
        text = f"{text.rstrip()}\n{quote_name(terms[0])}"
    elif match_target_terms(data) or has_unknowns(text) or has_implicit_equations(text):
        text = append_target_result(text, target)
    return text, _bind_learn_arguments(table, text, data.start_values) if has_unknowns(text) else {}


def _bind_learn_arguments(
    table: Table, text: str, starts: Mapping[str, float]
) -> dict[str, Formula]:
    """Each argument that varies from row to row, by its name, as a separate formula."""
    expression = Expression(text)
    for name in expression.symbols:
        if name not in starts and name != "pi" and not table.has_column(name):
            raise make_unknown_name_error(text, name, expression.lines[name], table)
    return extract_learn_arguments(Formula.from_table(table, text, "data.mechanism", starts))


def extract_learn_arguments(formula: Formula) -> dict[str, Formula]:
    """`_bind_learn_arguments` for a formula whose symbols are bound."""
    arguments = [x for learn in formula.expression.learned for x in learn.arguments]
    parts = {format_feature_name(x, formula): formula.extract_part(x) for x in arguments}
    features = {name: part for name, part in parts.items() if part.bindings}
    if not features:
        raise InputError("data.mechanism: the arguments of learn read no column")
    return features


def append_target_result(text: str, target: str) -> str:
    """The formula with the term that is named after the target as its result, if it has one."""
    *statements, last = parse_statements(text)
    names = [s.name for s in statements] + [last.name] * (last.role == "guess")
    term = next((name for name in names if name in (target, split_unit(target)[0])), None)
    return text if term is None else f"{text.rstrip()}\n{quote_name(term)}"
