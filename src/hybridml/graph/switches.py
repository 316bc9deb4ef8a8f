"""Prepares the rates of differential equations for an integrator that locates discontinuities."""

from collections.abc import Collection, Mapping

from hybridml.graph.nodes import Graph, Node, sort_topologically


def clamp_roots(results: Mapping[str, Node], state_indices: Collection[int]) -> dict[str, Node]:
    """Clamp the base of each root at 0 if it depends on a state, which a step may overshoot."""
    graph, copies, dependent = Graph(), dict[Node, Node](), set[Node]()
    for node in sort_topologically(results.values()):
        arguments = [copies[argument] for argument in node.arguments]
        is_state = node.operation == "input" and node.value in state_indices
        if is_state or dependent.intersection(node.arguments):
            dependent.add(node)
        if node.operation in ("sqrt", "pow") and node.arguments[0] in dependent:
            power = graph.create_constant(0.5) if node.operation == "sqrt" else arguments[1]
            # A whole power of a negative base is defined, and is left as it is.
            is_defined = graph.apply("not", graph.apply("isnan", graph.apply("pow", -1, power)))
            clamped = graph.apply("max", arguments[0], 0)
            arguments[0] = graph.apply("where", is_defined, arguments[0], clamped)
        copies[node] = graph.create_node(node.operation, *arguments, value=node.value)
    return {name: copies[node] for name, node in results.items()}


def extract_switches(
    rates: Mapping[str, Node],
    first_mode_index: int,
    unknowns: Collection[Node] = (),
    residuals: Collection[Node] = (),
) -> tuple[dict[str, Node], list[Node], int]:
    """The rates with modes, the switching functions, and how many of those have a mode.

    A switching function changes sign where a rate or its slope jumps. Comparison k is replaced by
    the input `first_mode_index + k`, which is 1 where function k is positive, and else 0.
    The iterations that compute the algebraic `unknowns` have no switch, but their `residuals` may.
    """
    graph, copies = Graph(), dict[Node, Node]()
    jumps: list[Node] = []
    kinks: list[Node] = []
    roots = [*rates.values(), *residuals]
    explicit = set(sort_topologically(roots, set(unknowns)))
    for node in sort_topologically(roots):
        operation = node.operation if node in explicit else None
        if operation in ("lt", "le"):
            mode = graph.create_node("input", value=first_mode_index + len(jumps))
            is_strict, (left, right) = node.operation == "lt", node.arguments
            jumps.append(graph.apply("sub", *((right, left) if is_strict else (left, right))))
            copies[node] = graph.apply("lt", *((0.5, mode) if is_strict else (mode, 0.5)))
            continue
        if operation in ("max", "min"):
            kinks.append(graph.apply("sub", *node.arguments))
        elif operation == "abs":
            kinks.append(node.arguments[0])
        arguments = (copies[argument] for argument in node.arguments)
        copies[node] = graph.create_node(node.operation, *arguments, value=node.value)
    return {name: copies[node] for name, node in rates.items()}, jumps + kinks, len(jumps)
