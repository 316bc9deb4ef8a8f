"""Translates trees to instructions, and finds the switching functions of the rates."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import (
    VARIADIC_FUNCTIONS,
    Call,
    Learn,
    Name,
    Node,
    Number,
    Root,
    find_dependencies,
    make_call,
)
from hybridml.physics.solver.layout import CodeSection, Op, SwitchKind

BUILT_IN = {op.name.lower(): op for op in Op} | {"ln": Op.LOG, "pow": Op.POWER, "**": Op.POWER}
BUILT_IN |= {"+": Op.ADD, "-": Op.SUBTRACT, "*": Op.MULTIPLY, "/": Op.DIVIDE}
BUILT_IN |= {"<": Op.LESS, "==": Op.EQUAL}
# The other functions, in terms of the built-in operations.
DERIVED: dict[str, Callable[..., Node]] = {
    "neg": lambda a: make_call("*", -1, a),
    "log10": lambda a: make_call("/", make_call("log", a), np.log(10)),
    "log2": lambda a: make_call("/", make_call("log", a), np.log(2)),
    "tan": lambda a: make_call("/", make_call("sin", a), make_call("cos", a)),
    "acos": lambda a: make_call("-", np.pi / 2, make_call("asin", a)),
    "cosh": lambda a: make_call(
        "/", make_call("+", make_call("exp", a), make_call("exp", make_call("neg", a))), 2
    ),
    "clip": lambda a, low, high: make_call("min", make_call("max", a, low), high),
    "not": lambda a: make_call("==", a, 0),
    ">": lambda a, b: make_call("<", b, a),
    "<=": lambda a, b: make_call("not", make_call("<", b, a)),
    ">=": lambda a, b: make_call("not", make_call("<", a, b)),
    "!=": lambda a, b: make_call("not", make_call("==", a, b)),
    "and": lambda a, b: make_call("*", make_call("!=", a, 0), make_call("!=", b, 0)),
    "or": lambda a, b: make_call("max", make_call("!=", a, 0), make_call("!=", b, 0)),
}
BRANCHING = (Op.LESS, Op.MAX, Op.MIN, Op.ABS)
SATURATING = (Op.EXP, Op.TANH, Op.ATAN)


def count_network_weights(arguments: int, units: int) -> int:
    """A network's weights are its bias, then each unit's output weight, bias and input weights."""
    return 1 + units * (2 + arguments)


class Compiler:
    """Compiles the sections of one system, which share their registers.

    Attributes
    ----------
    registers : list of float
        The initial values. The states and then `symbols` come first.
    switches : list of (int, int, int)
        The rows of `SolverWorkspace.switches`.
    weight_tape_size : int
    """

    def __init__(self, system: System, symbols: Sequence[str], units: Sequence[int]) -> None:
        self._terms: Mapping[str, Node] = system.terms
        self._leaves = [*system.states, *symbols]
        self.registers = [0.0] * len(self._leaves)
        self.switches: list[tuple[int, int, int]] = []
        self.weight_tape_size = 0
        sizes = map(
            count_network_weights, (len(learn.arguments) for learn in system.learned), units
        )
        self._networks = list(zip(accumulate(sizes, initial=0), units, strict=False))
        self._no_mode = self._allocate_registers(math.nan)
        self._modes: dict[Node, int] = {}  # the mode register of each switch
        self._iterates: dict[str, int] = {}  # the iterate register of each unknown
        # The registers that vary continuously in time, and those that depend on an unknown.
        self._varying, self._implicit = set(range(len(system.states))), set[int]()
        self._code: list[tuple[int, ...]] = []
        self._cache: dict[Node | str, int] = {}
        self._finds_switches = False

    def compile_section(
        self, results: Sequence[Node], extra_names: Sequence[str] = (), is_rates: bool = False
    ) -> CodeSection:
        """`extra_names` are computed too. Compile the rates first: the others use their modes."""
        self._code, self._finds_switches = [], is_rates
        self._cache = {name: i for i, name in enumerate(self._leaves)}
        cache = self._cache
        required = set(find_dependencies([*results, *map(Name, extra_names)], self._terms))
        unknowns = {}
        for name, term in self._terms.items():
            if name in required and isinstance(term, Root):
                if name not in self._iterates:
                    self._iterates[name] = self._allocate_registers(*[math.inf] * 3)
                guess, unknowns[name] = self._compile_node(term.guess), term.equation
                cache[name] = self._emit(Op.UNKNOWN, guess, self._iterates[name])
                self._varying.add(cache[name])
                self._implicit.add(cache[name])
            elif name in required:
                cache[name] = self._compile_node(term)
        registers = [self._compile_node(node) for node in results]
        if is_rates:
            self._add_smooth_switches()
        rows = [(self._iterates[name], cache[name], cache[eq]) for name, eq in unknowns.items()]
        return CodeSection(
            np.array(self._code, np.uint32).reshape(-1, 6),
            np.array(registers, np.uint32),
            np.array(rows, np.uint32).reshape(-1, 3),
        )

    def _compile_node(self, node: Node) -> int:
        """The register of the node's value. Equal subtrees are computed once."""
        if isinstance(node, Name):
            return self._cache[node.name]
        if node in self._cache:
            return self._cache[node]
        if isinstance(node, Number):
            register = self._allocate_registers(node.value)
        elif isinstance(node, Learn):
            # A network reads the registers from its first operand up to its result.
            arguments = [self._compile_node(argument) for argument in node.arguments]
            copies = [self._emit(Op.COPY, argument) for argument in arguments]
            offset, units = self._networks[node.index]
            register = self._allocate_registers(0.0)
            self._code.append(
                (Op.NETWORK, register, copies[0], offset, units, self.weight_tape_size)
            )
            self.weight_tape_size += count_network_weights(len(copies), units)
            self._inherit_flags(register, copies)
        elif node.function in VARIADIC_FUNCTIONS and len(node.arguments) > 2:
            folded = reduce(lambda a, b: make_call(node.function, a, b), node.arguments)
            register = self._compile_node(folded)
        elif node.function in DERIVED:
            register = self._compile_node(DERIVED[node.function](*node.arguments))
        else:
            register = self._compile_operation(node)
        self._cache[node] = register
        return register

    def _compile_operation(self, node: Call) -> int:
        operation = BUILT_IN[node.function]
        operands = [self._compile_node(argument) for argument in node.arguments]
        a, b = operands[0], operands[-1]
        if operation in BRANCHING:
            if self._finds_switches and self._varying & {a, b}:
                difference = (a, b) if operation == Op.MAX else (b, a)
                function = a if operation == Op.ABS else self._emit(Op.SUBTRACT, *difference)
                kind = SwitchKind.JUMP if operation == Op.LESS else SwitchKind.KINK
                self._modes[node] = self._add_switch(kind, function)
            return self._emit(operation, a, b, self._modes.get(node, self._no_mode))
        is_root = _is_fractional_power(node) and a in self._varying - self._implicit
        if is_root and self._finds_switches:
            mode = self._modes[node] = self._allocate_registers(math.nan, 0.0, 0.0)
            self.switches.append((SwitchKind.ROOT, self._emit(Op.SUBTRACT, a, mode + 1), mode))
        if node not in self._modes:
            return self._emit(operation, *operands)
        # The base is `a` above the threshold, 0 down to the lowest valid value, and `a` below it.
        mode, zero = self._modes[node], self._compile_node(Number(0.0))
        threshold, lowest = mode + 1, mode + 2
        above = self._emit(Op.MAX, a, threshold, self._no_mode)
        below = self._emit(Op.WHERE, self._emit(Op.LESS, a, lowest, self._no_mode), a, zero)
        base = self._emit(Op.WHERE, self._emit(Op.LESS, threshold, a, mode), above, below)
        return self._emit(operation, base, *operands[1:])

    def _add_smooth_switches(self) -> None:
        """Add the functions whose zeros mark the centre or the edge of a narrow smooth pulse.

        These are the arguments of saturating functions, and the turning points of squares,
        products and sinusoids that are the input of a saturating function, a power, a division
        or a branch. A network's output varies slowly, so the search stops there.
        The denominators that can hide a saturation are added too.
        """
        amplified: set[int] = set()
        peaks, phases, poles, learned = set[int](), set[int](), set[int](), set[int]()
        for operation, result, *operands, _ in self._code:
            if operation == Op.NETWORK or learned.intersection(operands):
                learned.add(result)
        for operation, result, a, b, c, _ in reversed(self._code.copy()):
            if operation == Op.NETWORK or result not in self._varying:
                continue
            if operation in (Op.SIN, Op.COS):
                phases.add(a)
                if result in amplified:
                    peaks.add(self._emit(Op.SIN, self._emit(Op.ADD, a, a)))
            elif operation in SATURATING or (result in amplified and operation == Op.POWER):
                peaks.add(a)
            elif result in amplified and operation == Op.MULTIPLY and self._varying >= {a, b}:
                peaks |= {a, b}
            if operation == Op.DIVIDE and (b >= len(self._leaves) or result in amplified):
                poles.add(b)
            if result in amplified or operation in (*SATURATING, *BRANCHING, Op.POWER):
                amplified |= {a, b, c}
            elif operation == Op.DIVIDE:
                amplified.add(b)
        # The result of a branch is not smooth, and has a switch already.
        branches = {line[1] for line in self._code if line[0] in (*BRANCHING, Op.WHERE)}
        kinds = {SwitchKind.PEAK: peaks - learned, SwitchKind.PHASE: phases, SwitchKind.POLE: poles}
        for kind, functions in kinds.items():
            for function in sorted((functions & self._varying) - branches):
                self._add_switch(kind, function)

    def _add_switch(self, kind: SwitchKind, function: int) -> int:
        register = self._allocate_registers(math.nan)
        self.switches.append((kind, function, register))
        return register

    def _allocate_registers(self, *values: float) -> int:
        """Returns the first of the new registers."""
        self.registers += values
        return len(self.registers) - len(values)

    def _emit(self, operation: Op, *operands: int) -> int:
        register = self._allocate_registers(0.0)
        self._code.append((operation, register, *(*operands, self._no_mode, self._no_mode)[:3], 0))
        if operation not in (Op.LESS, Op.EQUAL):  # those are piecewise constant
            self._inherit_flags(register, operands)
        return register

    def _inherit_flags(self, register: int, operands: Sequence[int]) -> None:
        for registers in (self._varying, self._implicit):
            if registers.intersection(operands):
                registers.add(register)


def _is_fractional_power(node: Call) -> bool:
    if node.function not in ("**", "pow"):
        return node.function == "sqrt"
    exponent = node.arguments[1]
    return not (isinstance(exponent, Number) and exponent.value.is_integer())
