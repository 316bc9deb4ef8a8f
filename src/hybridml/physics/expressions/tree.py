"""The nodes of a parsed formula, and the functions that a node may name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

# The number of arguments of each function that a user can call. min and max also take more.
ARITY = {
    **dict.fromkeys(("exp", "log", "ln", "log10", "log2", "sqrt", "abs"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "atan", "asin", "acos", "sinh", "cosh", "tanh"), 1),
    **dict.fromkeys(("min", "max", "pow"), 2),
    **dict.fromkeys(("clip", "where"), 3),
}
# These take two or more arguments, and combine them from the left.
VARIADIC_FUNCTIONS = ("min", "max", "and", "or")


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Name:
    """A column, a constant or a term."""

    name: str


@dataclass(frozen=True)
class WindowSymbol(Name):
    """The mean of a column over `width` rows that end `lag` rows back. It is read like a column."""

    column: str
    lag: int
    width: int

    @classmethod
    def from_column(cls, column: str, lag: int, width: int) -> "WindowSymbol":
        name = f"lag({column}, {lag})" if lag or width == 1 else column
        return cls(name if width == 1 else f"mean({name}, {width})", column, lag, width)


@dataclass(frozen=True)
class Call:
    """A function of `ARITY`, or an operator: + - * / ** neg < <= > >= == != and or not."""

    function: str
    arguments: tuple["Node", ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """As `collect_names`. It is cached, since each evaluation of terms asks for them."""
        return tuple(dict.fromkeys(name for x in self.arguments for name in collect_names(x)))


@dataclass(frozen=True)
class Root(Call):
    """The term of an algebraic unknown: the value at which some equations' residuals are zero.

    The arguments are the guess, then the name of each equation, the unknown's matched one first.
    The equations read the unknown, so they follow it in evaluation order.
    """

    @property
    def guess(self) -> "Node":
        return self.arguments[0]

    @property
    def equation(self) -> str:
        return collect_names(self.arguments[1])[0]


@dataclass(frozen=True)
class Learn:
    """An unknown function. The calls in a text are indexed from 0, and are independent."""

    index: int
    arguments: tuple["Node", ...]


Node = Number | Name | Call | Learn


def walk_tree(node: Node) -> Iterator[Node]:
    """The node and its descendants, in pre-order."""
    yield node
    for argument in getattr(node, "arguments", ()):
        yield from walk_tree(argument)


def collect_names(node: Node) -> list[str]:
    """The names that a node reads, in order of first use."""
    if isinstance(node, Call):
        return list(node.names)
    return list(dict.fromkeys(part.name for part in walk_tree(node) if isinstance(part, Name)))


def collect_learn_calls(nodes: Iterable[Node]) -> list[Learn]:
    """The unknown functions in some trees, sorted by index."""
    calls = {
        part.index: part for node in nodes for part in walk_tree(node) if isinstance(part, Learn)
    }
    return [calls[index] for index in sorted(calls)]


def rewrite_tree(node: Node, transform: Callable[[Node], Node]) -> Node:
    """The tree with `transform` applied to every node, from the leaves up."""
    if isinstance(node, Call | Learn):
        node = replace(
            node, arguments=tuple(rewrite_tree(part, transform) for part in node.arguments)
        )
    return transform(node)


def find_dependencies(nodes: Iterable[Node], terms: Mapping[str, Node]) -> list[str]:
    """Every name that some trees read, directly or through `terms`."""
    names = dict.fromkeys(name for node in nodes for name in collect_names(node))
    remaining = dict(reversed(list(terms.items())))
    while name := next((name for name in remaining if name in names), None):
        names |= dict.fromkeys(collect_names(remaining.pop(name)))
    return list(names)


def make_call(function: str, *arguments: Node | float) -> Call:
    """A `Call` whose arguments may be plain numbers."""
    return Call(function, tuple(a if isinstance(a, Node) else Number(float(a)) for a in arguments))
