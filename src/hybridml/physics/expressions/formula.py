"""Arithmetic over named columns. The text is parsed and interpreted, never executed."""

from torch import Tensor

from hybridml.physics.expressions.evaluation import Values, evaluate_node
from hybridml.physics.expressions.implicit import parse_equations
from hybridml.physics.expressions.ordering import find_first_lines, sort_statements
from hybridml.physics.expressions.parsing import Statement, make_formula_error
from hybridml.physics.expressions.terms import evaluate_terms
from hybridml.physics.expressions.tree import (
    Name,
    Node,
    WindowSymbol,
    collect_learn_calls,
    collect_names,
    walk_tree,
)


class Expression:
    """A parsed formula: any number of `name = expression` terms, then the result.

    Parameters
    ----------
    text : str
        The formula, with its statements separated by `;` or new lines.

    Attributes
    ----------
    terms : dict of str to Node
        The tree of each named term. A term reads only symbols and the terms before it,
        but for the equations that a `Root` names.
    result : Node
        The tree of the last statement.
    symbols : list of str
        The names that the formula reads, in order of first use.
    learned : list of Learn
        The calls of `learn`. Calling the formula takes each of them as zero.
    windows : dict of str to (str, int, int)
        The column, lag and width of each symbol that stands for a `lag` or a moving `mean`.

    Examples
    --------
    >>> Expression("r = water / cement; 96 / 7 ** r").symbols
    ['water', 'cement']
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.terms: dict[str, Node] = {}
        self.symbols: list[str] = []
        statements = _append_result(text, parse_equations(text))
        self.windows = _collect_windows(text, statements)
        self.learned = collect_learn_calls(statement.value for statement in statements)
        self.lines = find_first_lines(statements)
        if state_statement := next((s for s in statements if s.state), None):
            reason = f"{state_statement.name} belongs to balances, which need a line 'dX/dt = ...'"
            raise make_formula_error(text, f"{reason} in data.mechanism", state_statement.line)
        if self.learned or any(s.role != "term" for s in statements):
            statements = [*sort_statements(text, statements[:-1]), statements[-1]]
        equations = [s.name for s in statements if s.role == "equation"]
        for statement in statements:
            known = {*self.terms, *self.symbols, *equations}
            self.symbols += [name for name in collect_names(statement.value) if name not in known]
            if statement.name is None or statement is statements[-1]:
                self.result = statement.value
            elif statement.name in self.terms or statement.name in self.symbols:
                raise make_formula_error(
                    text, f"the term '{statement.name}' reuses a name", statement.line
                )
            else:
                self.terms[statement.name] = statement.value

    def __call__(self, values: Values) -> Tensor:
        """Float64 tensors by symbol, each (rows,) or a scalar → the result."""
        known = evaluate_terms(self.terms, values, self.terms) if self.terms else values
        return evaluate_node(self.result, known)


def _append_result(text: str, statements: list[Statement]) -> list[Statement]:
    """With implicit equations, the last line is a term that they may read, so append its name.

    If the last line is an equation or a guess, the result is the only unknown.
    """
    last, unknowns = statements[-1], [str(s.name) for s in statements if s.role == "guess"]
    if last.name is None or not unknowns:
        return statements
    if last.role != "term" and len(unknowns) > 1:
        reason = f"end the formula with its result, such as one of {', '.join(unknowns)}"
        raise make_formula_error(text, reason, last.line)
    result = last.name if last.role == "term" else unknowns[0]
    return [*statements, Statement(None, Name(result), last.line)]


def _collect_windows(text: str, statements: list[Statement]) -> dict[str, tuple[str, int, int]]:
    windows = [n for s in statements for n in walk_tree(s.value) if isinstance(n, WindowSymbol)]
    for window in windows:
        if any(statement.name == window.column for statement in statements[:-1]):
            raise make_formula_error(
                text, f"lag and mean take a column, but '{window.column}' is a term"
            )
    return {window.name: (window.column, window.lag, window.width) for window in windows}
