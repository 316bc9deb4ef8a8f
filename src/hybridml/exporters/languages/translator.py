"""Translates step functions, as `kernels.online` defines them, from Python to C99."""

import ast
import inspect
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hybridml.exporters.languages.definitions import parse_function

# The symbol and the precedence of each operator.
OPERATORS: dict[type, tuple[str, int]] = {
    **{ast.Or: ("||", 1), ast.And: ("&&", 1), ast.Eq: ("==", 2), ast.NotEq: ("!=", 2)},
    **{ast.Lt: ("<", 2), ast.LtE: ("<=", 2), ast.Gt: (">", 2), ast.GtE: (">=", 2)},
    **{ast.Add: ("+", 3), ast.Sub: ("-", 3), ast.Mult: ("*", 4), ast.Div: ("/", 4)},
    **{ast.FloorDiv: ("/", 4), ast.Mod: ("%", 4)},  # as in Python only for non-negative integers
}
UNARY, ATOMIC = 5, 6
SCALAR_TYPES = {float: "double", int: "int", bool: "int", None: "void"}
MATH_NAMES = {"abs": "fabs", "np.arcsinh": "asinh"}


class CExpression(NamedTuple):
    text: str
    type: Any  # that of a scalar or of an array's items in C, or a named tuple's class
    rank: int = 0  # of an array
    precedence: int = ATOMIC
    is_empty: bool = False
    size: int = 0  # of a local array

    def bracket(self, precedence: int) -> str:
        """The text as an operand of an operator of this precedence."""
        return self.text if self.precedence > precedence else f"({self.text})"

    def declare(self) -> str:
        if self.size:
            return f"{self.type} {self.text}[{self.size}]"
        return f"{self.type} {'*' * self.rank}{self.text}"


def get_c_type(annotation: Any) -> str:
    """That of a scalar, or of an array's items."""
    return SCALAR_TYPES.get(annotation) or annotation.__metadata__[0]


def format_literal(value: Any) -> str:
    """A number, or the initializer of an array. C has no empty arrays, so those get one item."""
    if np.ndim(value):
        return (
            "{" + ", ".join(map(format_literal, value if len(value) else [0 * value.sum(0)])) + "}"
        )
    if not isinstance(value, float):
        return str(int(value))
    return repr(float(value)).replace("inf", "INFINITY") if not math.isnan(value) else "NAN"


def wrap_initializer(text: str) -> str:
    return textwrap.fill(text, 100, subsequent_indent=" " * 8, break_on_hyphens=False)


class Translator:
    """`structs` holds each named tuple's type in C, and an instance that gives its shapes."""

    def __init__(
        self, definitions: Mapping[str, Any], structs: Mapping[type, tuple[str, Any]]
    ) -> None:
        self.definitions, self.structs = definitions, structs
        self.variables: dict[str, CExpression] = {}

    def format_definitions(self) -> str:
        constants, functions = [], []
        for name, value in self.definitions.items():
            if inspect.isfunction(value):
                functions.append(self._format_function(value))
            elif isinstance(value, dict):  # a graph, which the caller prints
                constants.append(f"static void {name}(const double *inputs, double *outputs);")
            elif isinstance(value, np.ndarray):
                table = f"static const double {name}[] = {format_literal(value)};"
                constants.append(wrap_initializer(table))
            elif isinstance(value, int):
                constants.append(f"enum {{ {name} = {value} }};")
            else:
                constants.append(f"static const double {name} = {format_literal(value)};")
        return "\n\n".join(["\n".join(constants), *functions])

    def _format_function(self, function: Callable[..., Any]) -> str:
        tree, annotations = parse_function(function), dict(function.__annotations__)
        result_type, arguments, self.variables = get_c_type(annotations.pop("return")), [], {}
        for name, annotation in annotations.items():
            if annotation in self.structs:
                self.variables[name] = CExpression(name, annotation)
                arguments.append(f"{self.structs[annotation][0]} *{name}")
            else:  # None is passed as a null pointer
                is_pointer = annotation not in (float, int, bool)
                self.variables[name] = CExpression(name, get_c_type(annotation), int(is_pointer))
                arguments.append(self.variables[name].declare())
        body = list(self._format_block(tree.body[bool(function.__doc__) :]))
        lines = [f"{x.declare()};" for name, x in self.variables.items() if name not in annotations]
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        lines += [f"(void){name};" for name in annotations if name not in used]
        comment = f"/* {function.__doc__.splitlines()[0]} */\n" if function.__doc__ else ""
        signature = wrap_initializer(f"static {result_type} {tree.name}({', '.join(arguments)})")
        return "\n".join([comment + signature, "{", *(f"    {x}" for x in lines), *body, "}"])

    def _format_block(self, statements: list[ast.stmt]) -> Iterator[str]:
        return (f"    {line}" for node in statements for line in self._format_statement(node))

    def _format_statement(self, node: ast.stmt) -> Iterator[str]:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for index, (target, value) in enumerate(zip(targets, values, strict=True)):
                    overwritten = set(map(ast.unparse, targets[:index]))
                    assert overwritten.isdisjoint(map(ast.unparse, ast.walk(value))), overwritten
                    yield self._format_assignment(target, self._translate(value))
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "zeros"), [size])):
                count = eval(ast.unparse(size), {}, self.definitions)  # a product of constants
                self.variables[name] = CExpression(name, "double", 1, size=max(count, 1))
                yield f"memset({name}, 0, sizeof {name});"
            case ast.Assign([target], value):
                yield self._format_assignment(target, self._translate(value))
            case ast.AugAssign(target, operator, value):
                symbol = f"{OPERATORS[type(operator)][0]}="
                yield self._format_assignment(target, self._translate(value), symbol)
            case ast.If(test, body, otherwise):
                yield from (f"if ({self._translate(test).text}) {{", *self._format_block(body))
                if len(otherwise) == 1 and isinstance(otherwise[0], ast.If):
                    first, *others = self._format_statement(otherwise[0])
                    yield from (f"}} else {first}", *others)
                else:
                    yield from ["} else {"] * bool(otherwise)
                    yield from (*self._format_block(otherwise), "}")
            case ast.While(test, body):
                yield from (
                    f"while ({self._translate(test).text}) {{",
                    *self._format_block(body),
                    "}",
                )
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [_] | [_, _] as limits), body):
                start, end = ["0", *(self._translate(limit).text for limit in limits)][-2:]
                self.variables[name] = CExpression(name, "int")
                yield f"for ({name} = {start}; {name} < {end}; {name}++) {{"
                yield from (*self._format_block(body), "}")
            case ast.Return(value):
                yield f"return {self._translate(value).text};" if value else "return;"
            case ast.Break():
                yield "break;"
            case ast.Expr(value):
                yield f"{self._translate(value).text};"
            case _:
                raise NotImplementedError(ast.unparse(node))

    def _format_assignment(self, target: ast.expr, value: CExpression, symbol: str = "=") -> str:
        if isinstance(target, ast.Name):  # its first value gives a variable its type
            self.variables.setdefault(target.id, CExpression(target.id, value.type, value.rank))
        variable = self._translate(target)
        assert "double" in variable.type or "int" in value.type, f"{variable.text} is an integer"
        return f"{variable.text} {symbol} {value.text};"

    def _translate(self, node: ast.expr) -> CExpression:
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                if isinstance(value := self.definitions[name], np.ndarray):
                    return CExpression(name, "const double", 1)
                return CExpression(name, get_c_type(type(value)))
            case ast.Constant(value):
                return CExpression(format_literal(value), get_c_type(type(value)))
            case ast.Attribute(ast.Name("np"), name):
                return CExpression(format_literal(getattr(np, name)), "double")
            case ast.Attribute(ast.Name(name), field):
                kind = self.variables[name].type
                value, c_type = getattr(self.structs[kind][1], field), kind.__annotations__[field]
                text, is_empty = f"{name}->{field}", np.shape(value)[:1] == (0,)
                return CExpression(text, get_c_type(c_type), np.ndim(value), is_empty=is_empty)
            case ast.Subscript(array, ast.Slice(ast.expr() as start, None, None)):
                view = self._translate(array)
                return CExpression(
                    f"&{view.text}[{self._translate(start).text}]", view.type, 1, UNARY
                )
            case ast.Subscript(array, index):
                view, indices = self._translate(array), getattr(index, "elts", [index])
                text = view.text + "".join(f"[{self._translate(x).text}]" for x in indices)
                rank = view.rank - len(indices)
                return CExpression(text, view.type if rank else view.type.split()[-1], rank)
            case ast.UnaryOp(ast.Not() | ast.USub() as operator, operand):
                inner = self._translate(operand)
                symbol, c_type = (
                    ("!", "int") if isinstance(operator, ast.Not) else ("-", inner.type)
                )
                return CExpression(symbol + inner.bracket(UNARY), c_type, precedence=UNARY)
            case ast.BinOp(left, ast.Pow(), right):
                return self._translate_call("pow", [left, right])
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return _combine(type(operator), self._translate(left), self._translate(right))
            case ast.BoolOp(operator, values):
                symbol, precedence = OPERATORS[type(operator)]
                operands = (self._translate(value).bracket(precedence) for value in values)
                return CExpression(f" {symbol} ".join(operands), "int", precedence=precedence)
            case ast.IfExp(test, body, otherwise):
                return _select(*map(self._translate, (test, body, otherwise)))
            case ast.Call(function, arguments, []):
                return self._translate_call(ast.unparse(function), arguments)
        raise NotImplementedError(ast.unparse(node))

    def _translate_call(self, name: str, nodes: list[ast.expr]) -> CExpression:
        first, *others = arguments = list(map(self._translate, nodes))
        texts = ", ".join(argument.text for argument in arguments)
        match name:
            case "len":
                count = f"(int)(sizeof {texts} / sizeof {texts}[0])"
                return CExpression("0" if first.is_empty else count, "int", precedence=UNARY)
            case "min" | "max":
                test = _combine(ast.Lt if name == "min" else ast.Gt, others[0], first)
                return _select(test, others[0], first)
            case "int" | "float" | "bool":
                c_type = "double" if name == "float" else "int"
                cast = CExpression(f"({c_type}){first.bracket(UNARY)}", c_type, precedence=UNARY)
                return first if first.type == c_type else cast
            case "np.isnan":  # it may return any non-zero value
                return CExpression(f"isnan({texts}) != 0", "int", precedence=2)
        if name in self.definitions:
            annotations = getattr(self.definitions[name], "__annotations__", {})
            result_type = get_c_type(annotations.get("return"))
            return CExpression(f"{name}({texts})", result_type)
        return CExpression(f"{MATH_NAMES.get(name, name.removeprefix('np.'))}({texts})", "double")


def _combine(operator: type, left: CExpression, right: CExpression) -> CExpression:
    symbol, precedence = OPERATORS[operator]
    if operator is ast.Div and left.type == right.type == "int":
        left = CExpression(f"(double){left.bracket(UNARY)}", "double", precedence=UNARY)
    is_arithmetic = precedence > 2
    c_type = "double" if is_arithmetic and "double" in (left.type, right.type) else "int"
    text = f"{left.bracket(precedence - is_arithmetic)} {symbol} {right.bracket(precedence)}"
    return CExpression(text, c_type, precedence=precedence)


def _select(test: CExpression, first: CExpression, second: CExpression) -> CExpression:
    c_type = "double" if "double" in (first.type, second.type) else "int"
    text = f"{test.bracket(0)} ? {first.bracket(0)} : {second.bracket(0)}"
    return CExpression(text, c_type, precedence=0)
