"""A `learn(...)` that was turned into a formula."""

from collections.abc import Sequence

from hybridml.model.unknowns.functions import Argument, Unknown
from hybridml.physics.expressions.formula import Expression
from hybridml.physics.expressions.tree import Learn, Name, Node, make_call, rewrite_tree


def get_argument_symbol(position: int) -> str:
    return f"x{position + 1}"


class ClosedTerm(Unknown, tag="closed_term"):
    """Each argument is smoothly clamped to [low, high], and the result is gated."""

    text: str = "0"  # over the arguments' symbols
    bends: Sequence[float] = ()  # the width over which each argument is clamped

    def substitute(self, arguments: list[Node]) -> Node:
        """The formula, with `arguments` substituted for its symbols."""
        symbols: dict[Node, Node] = {
            Name(get_argument_symbol(k)): node for k, node in enumerate(arguments)
        }
        return rewrite_tree(Expression(self.text).result, lambda node: symbols.get(node, node))

    def expand(self, learn: Learn) -> Node:
        nodes = map(Argument.clamp, self.arguments, learn.arguments, self.bends)
        return make_call("*", self.substitute(list(nodes)), self.build_gate(learn))
