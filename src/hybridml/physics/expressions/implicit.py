"""Pairs each `guess(NAME) = ...` with a `0 = ...` line, and checks that they are solvable."""

from dataclasses import replace
from functools import partial

from hybridml.physics.expressions.parsing import Statement, make_formula_error, parse_statements
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import (
    Learn,
    Name,
    Node,
    Root,
    collect_learn_calls,
    find_dependencies,
    rewrite_tree,
)


def parse_equations(text: str) -> list[Statement]:
    """`parse_statements`, with each guess replaced by a `Root`.

    A `learn` in a `0 = ...` line becomes a term, named by its text, so that it can be reported.
    """
    statements = parse_statements(text)
    guesses = [s for s in statements if s.role == "guess"]
    equations = [s for s in statements if s.role == "equation"]
    if not guesses and not equations:
        return statements
    matches = _match_equations(text, statements, guesses, equations)
    learned_terms: dict[str, Statement] = {}

    def extract_learn(node: Node, line: int) -> Node:
        if not isinstance(node, Learn):
            return node
        name = to_text(node)
        name += f" {node.index + 1}" if name in learned_terms else ""
        learned_terms[name] = Statement(name, node, line)
        return Name(name)

    def link_statement(statement: Statement) -> Statement:
        value = statement.value
        if statement.role == "equation":
            value = rewrite_tree(value, partial(extract_learn, line=statement.line))
        elif statement.role == "guess":
            names = dict.fromkeys([matches[str(statement.name)], *(str(s.name) for s in equations)])
            value = Root("root", (value, *map(Name, names)))
        return replace(statement, value=value)

    linked = [link_statement(statement) for statement in statements]
    return [*learned_terms.values(), *linked]


def _match_equations(
    text: str, statements: list[Statement], guesses: list[Statement], equations: list[Statement]
) -> dict[str, str]:
    """Unknown → equation: a perfect matching, which every system of index 1 has."""
    terms = {str(s.name): s.value for s in statements if s.role == "term"}
    dependencies = {str(s.name): find_dependencies([s.value], terms) for s in equations}
    unknowns = [str(guess.name) for guess in guesses]
    for guess in guesses:
        if other := next((s for s in statements if s.name == guess.name and s is not guess), None):
            reason = f"'{guess.name}' has a guess, but is also defined on line {other.line}"
            raise make_formula_error(text, reason, guess.line)
        if collect_learn_calls([guess.value]):
            raise make_formula_error(
                text, f"guess({guess.name}) must not contain learn", guess.line
            )
    matches: dict[str, str] = {}

    def augment_matching(equation: str, visited: set[str]) -> bool:
        for unknown in unknowns:
            if unknown in dependencies[equation] and unknown not in visited:
                visited.add(unknown)
                if unknown not in matches or augment_matching(matches[unknown], visited):
                    matches[unknown] = equation
                    return True
        return False

    unmatched = [s for s in equations if not augment_matching(str(s.name), set())]
    counts = f"{len(guesses)} unknown(s) and {len(equations)} '0 = ...' equation(s)"
    if len(equations) <= len(guesses) and len(matches) < len(guesses):
        guess = next(guess for guess in guesses if guess.name not in matches)
        reason = f"no equation determines the unknown '{guess.name}': there are {counts}"
        raise make_formula_error(text, reason, guess.line)
    if unmatched:
        defined = {name for s in statements for name in (s.name, s.state)}
        names = ", ".join(n for n in dependencies[str(unmatched[0].name)] if n not in defined)
        reason = f"this equation has no unknown to determine: there are {counts}"
        hint = f"; add 'guess(NAME) = ...' for the unknown among {names}" if names else ""
        raise make_formula_error(text, reason + hint, unmatched[0].line)
    return matches
