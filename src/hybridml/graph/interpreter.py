"""Evaluates a graph on one row at a time, in compiled code that is the same for every graph."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, cast

import numpy as np

from hybridml.graph.nodes import POINTWISE, REDUCTIONS, Node, StepCall, sort_topologically
from hybridml.kernels.jit import inner, jit_entry_point

Op = cast(Any, IntEnum)("Op", [name.upper() for name in (*POINTWISE, "copy", "product")])
# An instruction is its `Op`, an item count, and the address and stride of its result and of three
# operands. A stride of 0 broadcasts an operand, and makes the result an accumulator.
INSTRUCTION_SIZE = 10


class Segment(NamedTuple):
    """The instructions that set the inputs of `call`, or without one, the program's results."""

    code: np.ndarray  # (instructions, INSTRUCTION_SIZE)
    inputs: slice  # of the registers
    call: StepCall | None = None
    outputs: slice = slice(0)


class GraphProgram:
    """`registers` starts with the graph's inputs, and holds its constants."""

    def __init__(self, results: Sequence[Node], input_count: int) -> None:
        self._values: list[float] = [0.0] * input_count
        self._addresses: dict[Node, int] = {}
        self._code: list[list[int]] = []
        self.segments: list[Segment] = []
        for node in sort_topologically(results):
            self._addresses[node] = self._compile_node(node)
        self.segments.append(self._end_segment(results))
        self.registers = np.array(self._values)

    def _compile_node(self, node: Node) -> int:
        """Returns the address of its value."""
        operands = [(self._addresses[x], int(x.size > 1)) for x in node.arguments]
        match node.operation:
            case "input":
                return int(node.value)
            case "number" | "table":
                return self._allocate(node.value)
            case "element":
                return int(operands[0][0] + node.value)
        address = self._allocate(np.zeros(node.size))
        if node.operation == "call":
            outputs = slice(address, address + node.value.step.output_count)
            segment = self._end_segment(node.arguments)
            self.segments.append(segment._replace(call=node.value, outputs=outputs))
        elif node.operation == "product":
            matrix = self._allocate(node.value), node.value.shape[1]
            self._emit("product", node.size, (address, 1), matrix, *operands)
        elif node.operation in REDUCTIONS:
            operation, start = REDUCTIONS[node.operation]
            self._emit("copy", 1, (address, 0), (self._allocate(start), 0))
            self._emit(operation, node.arguments[0].size, (address, 0), (address, 0), *operands)
        else:
            self._emit(node.operation, node.size, (address, 1), *operands)
        return address

    def _allocate(self, values: np.ndarray | float) -> int:
        address = len(self._values)
        self._values += np.ravel(values).tolist()
        return address

    def _emit(self, operation: str, count: int, *operands: tuple[int, int]) -> None:
        numbers = [Op[operation.upper()], count, *(x for operand in operands for x in operand)]
        self._code.append(numbers + [0] * (INSTRUCTION_SIZE - len(numbers)))

    def _end_segment(self, nodes: Sequence[Node]) -> Segment:
        """Gather the scalars `nodes` in consecutive registers."""
        start = self._allocate(np.zeros(len(nodes)))
        for address, node in enumerate(nodes, start):
            self._emit("copy", 1, (address, 0), (self._addresses[node], 0))
        code, self._code = np.array(self._code, np.uint32), []
        return Segment(code, slice(start, start + len(nodes)))


@jit_entry_point
def execute_code(code: np.ndarray, registers: np.ndarray) -> None:
    for line in code:
        op, count, target, first, second = line[0], line[1], line[2], line[4], line[6]
        for i in range(count):
            a, b = registers[first + i * line[5]], registers[second + i * line[7]]
            if op == Op.MUL.value:
                value = a * b
            elif op == Op.ADD.value:
                value = a + b
            elif op == Op.PRODUCT.value:
                value = 0.0
                for j in range(line[5]):
                    value += registers[first + i * line[5] + j] * registers[second + j]
            elif op == Op.WHERE.value:
                value = b if a != 0 else registers[line[8] + i * line[9]]
            else:
                value = _apply_operation(op, a, b)
            registers[target + i * line[3]] = value


@inner
def _apply_operation(op: int, a: float, b: float) -> float:
    if op == Op.COPY.value:
        value = a
    elif op == Op.SUB.value:
        value = a - b
    elif op == Op.DIV.value:
        value = a / b
    elif op == Op.NEG.value:
        value = -a
    elif op == Op.MAX.value:
        value = a if a > b or np.isnan(a) else b
    elif op == Op.MIN.value:
        value = a if a < b or np.isnan(a) else b
    elif op == Op.LT.value:
        value = a < b
    elif op == Op.LE.value:
        value = a <= b
    elif op == Op.EQ.value:
        value = a == b
    elif op == Op.AND.value:
        value = a != 0 and b != 0
    elif op == Op.OR.value:
        value = a != 0 or b != 0
    elif op == Op.NOT.value:
        value = a == 0
    elif op == Op.ISNAN.value:
        value = np.isnan(a)
    elif op == Op.POW.value:
        value = a**b
    elif op == Op.ABS.value:
        value = abs(a)
    elif op == Op.EXP.value:
        value = np.exp(a)
    elif op == Op.LOG.value:
        value = np.log(a)
    elif op == Op.SQRT.value:
        value = np.sqrt(a)
    elif op == Op.TANH.value:
        value = np.tanh(a)
    elif op == Op.SIN.value:
        value = np.sin(a)
    elif op == Op.COS.value:
        value = np.cos(a)
    elif op == Op.ATAN.value:
        value = np.arctan(a)
    else:
        value = np.arcsin(a) if op == Op.ASIN.value else np.arccos(a)
    return value
