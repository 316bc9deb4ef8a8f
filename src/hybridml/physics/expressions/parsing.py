"""Text to trees. Python's parser reads the arithmetic, and nothing is ever executed."""

import ast
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from hybridml.config import limits
from hybridml.config.unknowns import (
    DECLARATION,
    DEFINED,
    EQUATION,
    GUESS,
    NAME,
    RATE,
    has_implicit_equations,
    has_unknowns,
)
from hybridml.errors import InputError
from hybridml.physics.expressions.tree import (
    ARITY,
    VARIADIC_FUNCTIONS,
    Call,
    Learn,
    Name,
    Node,
    Number,
    WindowSymbol,
    walk_tree,
)

OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.USub: "neg"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.And: "and", ast.Or: "or", ast.Not: "not"},
}
WINDOW_FUNCTIONS = ("lag", "mean", "moving_mean")
# Characters in a formula pasted from a spreadsheet or a paper.
CHARACTER_REPLACEMENTS = str.maketrans(
    {"^": "**", "\u2212": "-", "\u00d7": "*", "\u00b7": "*", "\u00a0": " "}
)
TOKEN = re.compile(
    rf"(?P<rate>{RATE})"
    rf"|(?P<start>{NAME}) *\( *0 *\){DEFINED}"
    rf"|(?P<event>{NAME}) *\( *\+ *\){DEFINED}"
    rf"|{GUESS}|(?P<equation>{EQUATION})"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"
    r"|`(?P<quoted>(?:[^`]|``)+)`"
    r"|(?P<word>[^\W\d]\w*)(?P<call>\s*\()?"
    r"|(?P<other>.)",
    re.DOTALL,
)
Role = Literal["term", "guess", "equation"]


@dataclass(frozen=True)
class Statement:
    """`name = value`, or a bare value, whose name is None.

    `dX/dt = value`, `X(0) = value` and `X(+) = value` are named by their left sides, and have the
    state X. `guess(z) = value` is named "z", and `0 = value` as in "equation 1 (line 3)".
    """

    name: str | None
    value: Node
    line: int
    state: str | None = None
    role: Role = "term"


def format_rate_name(state: str) -> str:
    return f"d{state}/dt"


def format_start_name(state: str) -> str:
    return f"{state}(0)"


def format_event_name(state: str) -> str:
    return f"{state}(+)"


def parse_statements(text: str) -> list[Statement]:
    """The statements of a formula, in the order written. Only the last may lack a name."""
    if len(text) > limits.MAX_FORMULA_LENGTH:
        raise InputError(f"a formula may have at most {limits.MAX_FORMULA_LENGTH} characters")
    return _Parser(text).parse_statements()


def make_formula_error(text: str, reason: str, line: int | None = None) -> InputError:
    """An error that quotes `line` of a system of equations, or else the whole formula."""
    lines = text.strip().split("\n")
    if line and line <= len(lines) and (has_unknowns(text) or has_implicit_equations(text)):
        return InputError(f"data.mechanism, line {line} ({lines[line - 1].strip()[:80]}): {reason}")
    excerpt = " ".join(text.split())
    return InputError(f"cannot read the formula '{excerpt[:120]}': {reason}")


def _unquote_name(name: str) -> str:
    return name[1:-1].replace("``", "`") if name.startswith("`") else name


def _get_state_name(rate: re.Match[str]) -> str:
    return _unquote_name(rate["state"] or rate["bracketed"])


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        self.declared = {_get_state_name(rate) for rate in DECLARATION.finditer(text)}
        self.states: dict[str, str] = {}  # of each rate, start and event
        self.roles: dict[str, Role] = {}  # of the placeholders of guesses and equations
        self.learn_count = 0
        self.line = 1

    def parse_statements(self) -> list[Statement]:
        source = TOKEN.sub(self._rewrite_token, self.text.strip().removeprefix("="))
        try:
            body = ast.parse(re.sub(r"(?m)^[ \t]+", "", source)).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self.line = getattr(error, "lineno", None) or 1
            reason = getattr(error, "msg", "it is nested too deeply")
            if reason.startswith("cannot assign"):
                reason = "the left side of '=' must be a name, or 0 in an implicit equation"
            raise self._make_error(reason) from None
        if not body:
            raise self._make_error("it is empty")
        return [
            self._convert_statement(statement, last=statement is body[-1]) for statement in body
        ]

    def _make_error(self, reason: str) -> InputError:
        return make_formula_error(self.text, reason, self.line)

    def _rewrite_token(self, token: re.Match[str]) -> str:
        """Replace each name by a placeholder, so that `yield` or `T (°C)` can be a column."""
        word = token["word"]
        self.line += token[0].count("\n")
        if token["rate"] and _get_state_name(token) not in self.declared:  # a plain division
            numerator, _, denominator = token[0].rpartition("/")
            return "/".join(
                TOKEN.sub(self._rewrite_token, part) for part in (numerator, denominator)
            )
        if token["rate"] or token["start"]:
            state = _get_state_name(token) if token["rate"] else _unquote_name(token["start"])
            word = format_rate_name(state) if token["rate"] else format_start_name(state)
            self.states[word] = state
        if token["event"]:
            word = format_event_name(_unquote_name(token["event"]))
            self.states[word] = _unquote_name(token["event"])
        if token["guess"]:
            word, self.roles[f"_{len(self.names)}"] = _unquote_name(token["guess"]), "guess"
        if token["equation"]:
            number = 1 + list(self.roles.values()).count("equation")
            word = f"equation {number} (line {self.line})"
            self.roles[f"_{len(self.names)}"] = "equation"
        if token["other"] == "#":
            raise self._make_error("'#' is not arithmetic")
        if token["other"]:
            return token["other"].translate(CHARACTER_REPLACEMENTS)
        if token["number"] or word in ("and", "or", "not"):
            return token[0]
        if token["call"]:
            if word.lower() not in (*ARITY, *WINDOW_FUNCTIONS, "learn"):
                raise self._make_error(
                    f"'{word}' is not one of {', '.join(ARITY)}; "
                    f"write a column such as T (K) in backticks"
                )
            return f" {word.lower()}("
        self.names.append(word or token["quoted"].replace("``", "`"))
        return f" _{len(self.names) - 1} "

    def _get_name(self, placeholder: str) -> str:
        return self.names[int(placeholder[1:])]

    def _convert_statement(self, statement: ast.stmt, last: bool) -> Statement:
        self.line = statement.lineno
        match statement:
            case ast.Expr(value) if last:
                return Statement(None, self._convert_node(value, 0), self.line)
            case ast.Assign([ast.Name(placeholder)], value):
                name, role = self._get_name(placeholder), self.roles.get(placeholder, "term")
                return Statement(
                    name, self._convert_node(value, 0), self.line, self.states.get(name), role
                )
        raise self._make_error(
            "write 'name = expression' terms and then the result, separated by ';'"
        )

    def _convert_node(self, node: ast.expr, depth: int) -> Node:
        if depth > limits.MAX_FORMULA_DEPTH:
            raise self._make_error(f"it is nested more than {limits.MAX_FORMULA_DEPTH} deep")

        def convert_children(*arguments: ast.expr) -> tuple[Node, ...]:
            return tuple(self._convert_node(argument, depth + 1) for argument in arguments)

        match node:
            case ast.Constant(int() | float() as number):
                return Number(float(str(number)))  # via str, a huge integer is inf
            case ast.Name(placeholder):
                return Name(self._get_name(placeholder))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return Call(OPERATORS[type(op)], convert_children(left, right))
            case ast.UnaryOp(ast.UAdd(), operand):
                return convert_children(operand)[0]
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return Call(OPERATORS[type(op)], convert_children(operand))
            case ast.BoolOp(op, operands):
                return Call(OPERATORS[type(op)], convert_children(*operands))
            case ast.Compare(left, ops, rights):
                return self._convert_comparison(
                    [OPERATORS[type(op)] for op in ops], convert_children(left, *rights)
                )
            case ast.Call(ast.Name(name), arguments, []) if name in ARITY:
                count = ARITY[name]
                if len(arguments) != count and not (
                    name in VARIADIC_FUNCTIONS and len(arguments) > count
                ):
                    raise self._make_error(
                        f"{name} takes {count} argument(s), not {len(arguments)}"
                    )
                return Call(name, convert_children(*arguments))
            case ast.Call(ast.Name(name), arguments, []) if name in WINDOW_FUNCTIONS:
                return self._convert_window(name, convert_children(*arguments))
            case ast.Call(ast.Name("learn"), arguments, []):
                if not arguments:
                    raise self._make_error("learn needs an argument, as in learn(flow)")
                index, self.learn_count = self.learn_count, self.learn_count + 1
                return Learn(index, convert_children(*arguments))
        raise self._make_error(
            "only numbers, names, + - * / **, comparisons and functions are allowed"
        )

    def _convert_window(self, function: str, arguments: tuple[Node, ...]) -> WindowSymbol:
        min_rows = 0 if function == "lag" else 1
        match arguments:
            case (Name() as source, Number(rows)) if rows.is_integer() and rows >= min_rows:
                inner = (
                    source
                    if isinstance(source, WindowSymbol)
                    else WindowSymbol.from_column(source.name, 0, 1)
                )
                if function == "lag":
                    return WindowSymbol.from_column(
                        inner.column, inner.lag + int(rows), inner.width
                    )
                if inner.width == 1:
                    return WindowSymbol.from_column(inner.column, inner.lag, int(rows))
        raise self._make_error(
            f"{function} takes a column and a whole number of rows, as in {function}(flow, 3)"
        )

    def _convert_comparison(self, comparisons: list[str], operands: tuple[Node, ...]) -> Node:
        """a < b < c means a < b and b < c."""
        links = tuple(map(Call, comparisons, pairwise(operands)))
        if len(links) == 1:
            return links[0]
        chain = Call("and", links)
        # A chain reads its middle operands twice, so chains within chains double at each level.
        if sum(1 for _ in walk_tree(chain)) > 2 * limits.MAX_FORMULA_LENGTH:
            raise self._make_error("it is nested too deeply")
        return chain
