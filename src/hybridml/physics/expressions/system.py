"""Equations as one set of named terms, with the rates and starts of their states among them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.implicit import parse_equations
from hybridml.physics.expressions.ordering import find_first_lines, sort_statements
from hybridml.physics.expressions.parsing import (
    Statement,
    format_event_name,
    format_rate_name,
    format_start_name,
    make_formula_error,
)
from hybridml.physics.expressions.tree import (
    Learn,
    Name,
    Node,
    Number,
    Root,
    WindowSymbol,
    collect_learn_calls,
    collect_names,
    find_dependencies,
    rewrite_tree,
    walk_tree,
)


def format_measurement_name(name: str) -> str:
    """The symbol for the column of a state or a target, which only a start may read."""
    return f"{name} (measured)"


@dataclass(frozen=True)
class System:
    """Parsed equations. A plain formula is a system with no states.

    Attributes
    ----------
    states : list of str
        Each state X has the terms "dX/dt" and "X(0)", and "X(+)" if it has an event.
    terms : dict of str to Node
        In evaluation order. A start reads no state, and no term that does.
    written : list of str
        The terms that the text itself defines, in its order.
    lines : dict of str to int
        The line on which each name is first read.
    clock : str or None
        The state that stands for time.
    """

    states: list[str]
    terms: dict[str, Node]
    declared_terms: list[str]
    lines: dict[str, int]
    clock: str | None = None

    @property
    def unknowns(self) -> list[str]:
        """The algebraic unknowns. The term of each is a `Root`."""
        return [
            n for n, t in self.terms.items() if isinstance(t, Root) and n in self.declared_terms
        ]

    @property
    def equations(self) -> list[str]:
        """For each of `unknowns`, the term of the matched residual, as "equation 1 (line 3)"."""
        roots = (self.terms[name] for name in self.unknowns)
        return [root.equation for root in roots if isinstance(root, Root)]

    @property
    def event_states(self) -> list[str]:
        return [state for state in self.states if format_event_name(state) in self.terms]

    @property
    def windows(self) -> dict[str, tuple[str, int, int]]:
        """The column, lag and width of each symbol that stands for a `lag` or a moving `mean`."""
        nodes = (node for term in self.terms.values() for node in walk_tree(term))
        return {n.name: (n.column, n.lag, n.width) for n in nodes if isinstance(n, WindowSymbol)}

    @property
    def symbols(self) -> list[str]:
        """The names that no equation defines: constants and columns."""
        names = (name for node in self.terms.values() for name in collect_names(node))
        return [n for n in dict.fromkeys(names) if n not in self.terms and n not in self.states]

    @property
    def learned(self) -> list[Learn]:
        return collect_learn_calls(self.terms[name] for name in self.declared_terms)

    @property
    def learned_terms(self) -> list[str]:
        """The terms with a `learn` written in them."""
        return [name for name in self.declared_terms if collect_learn_calls([self.terms[name]])]

    def find_enclosing_term(self, learn: Learn) -> str:
        """The term in which a `learn` is written."""
        return next(
            name for name in self.declared_terms if learn in collect_learn_calls([self.terms[name]])
        )

    def find_dependencies(self, names: Collection[str]) -> list[str]:
        """The names, and their algebraic dependencies."""
        return find_dependencies(map(Name, names), self.terms)

    def find_event_symbols(self, targets: Iterable[str]) -> set[str]:
        """The symbols that only `X(+)` lines read, directly or through terms."""
        events = self.find_dependencies([format_event_name(state) for state in self.event_states])
        lines = [f(state) for state in self.states for f in (format_rate_name, format_start_name)]
        return set(self.symbols) & set(events) - set(self.find_dependencies([*targets, *lines]))

    def with_term(self, name: str, value: Node) -> "System":
        """The system with the symbol `name` defined as `value`, which must read no term."""
        return replace(self, terms={name: value} | self.terms)

    @classmethod
    def from_formula(cls, expression: Expression, result: str) -> "System":
        """The formula, with its value as the term `result`."""
        terms = expression.terms | {result: expression.result}
        return cls([], terms, list(terms), expression.lines)

    @classmethod
    def from_balances(cls, text: str, targets: Collection[str], clock: str | None) -> "System":
        """`clock` is the symbol for time, which becomes a state with rate 1."""
        statements = parse_equations(text)
        states = [s.state for s in statements if s.state and s.name == format_rate_name(s.state)]
        _check_statements(text, statements, states)
        starts = {
            s.state: s for s in statements if s.state and s.name == format_start_name(s.state)
        }
        others = [s for s in statements if s not in starts.values()]
        written = [str(s.name) for s in others]
        lines = find_first_lines(statements)
        if clock is not None:
            states.append(clock)
            others.append(Statement(format_rate_name(clock), Number(1.0), lines[clock], clock))
        others = sort_statements(text, others)
        defined = {*states, *(s.name for s in others)}
        is_implicit = any(s.role == "guess" for s in statements)

        def rename_for_start(node: Node, state: str | None) -> Node:
            if not isinstance(node, Name) or node.name not in defined:
                return node
            # An implicit equation must read the model's value of a term, even of a target.
            is_measured = node.name in targets and (state or node.name in states or not is_implicit)
            is_column = is_measured or node.name == state
            return Name(
                format_measurement_name(node.name) if is_column else format_start_name(node.name)
            )

        # Each term gets a copy for the first row, so that a start can be written with terms.
        copies = [replace(s, name=format_start_name(str(s.name)), state=None) for s in others]
        copies += [s for s in statements if s in starts.values()]
        copies += [
            Statement(format_start_name(s.state), Name(s.state), s.line, s.state)
            for s in others
            if s.state and s.state not in starts and s.name == format_rate_name(s.state)
        ]
        copies = [
            replace(s, value=rewrite_tree(s.value, partial(rename_for_start, state=s.state)))
            for s in copies
        ]
        start_terms = {str(s.name): s.value for s in sort_statements(text, copies)}
        used = find_dependencies([Name(format_start_name(state)) for state in states], start_terms)
        terms = {str(s.name): s.value for s in others} | {
            n: t for n, t in start_terms.items() if n in used
        }
        lines |= find_first_lines([copy for copy in copies if copy.state])
        return cls(states, terms, written, lines, clock)


def _check_statements(text: str, statements: list[Statement], states: list[str]) -> None:
    defined = {*states, *(statement.name for statement in statements)}
    for statement in statements:
        name, state = statement.name, statement.state
        windows = (node for node in walk_tree(statement.value) if isinstance(node, WindowSymbol))
        if window := next((node for node in windows if node.column in defined), None):
            reason = f"lag and mean take a column, but '{window.column}' is a state or a term"
        elif name in states:
            rate, start = format_rate_name(name), format_start_name(name)
            reason = f"'{name}' is a state, so write {rate} or {start}"
        elif state and state not in states:
            kind = "a start" if name == format_start_name(state) else "an event"
            reason = f"'{state}' has {kind}, but no line '{format_rate_name(state)} = ...'"
        elif state and name == format_start_name(state) and collect_learn_calls([statement.value]):
            reason = f"move the learn in {name} to a separate term, and start from that term"
        else:
            continue
        raise make_formula_error(text, reason, statement.line)
