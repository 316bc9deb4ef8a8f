"""The compiled interpreter: values in a forward pass, derivatives in a reverse pass."""

import math
from typing import cast

import numpy as np

from hybridml.physics.solver.jit import inner
from hybridml.physics.solver.layout import Machine, Op

ADJOINT = 3  # column of `Machine.tape`
# A literal True or False would make numba compile the callee once for each.
TRUE, FALSE = cast(bool, np.bool_(True)), cast(bool, np.bool_(False))


@inner
def execute_code(code: np.ndarray, machine: Machine, taped: bool) -> None:
    """Run the instructions, and if `taped`, record their partial derivatives."""
    registers, weights = machine.registers, machine.weights
    tape, weight_tape = machine.tape, machine.weight_tape
    for line in range(len(code)):
        op, result, first = code[line, 0], code[line, 1], code[line, 2]
        if op == Op.NETWORK.value:
            count, index = np.int64(result) - np.int64(first), np.int64(code[line, 3])
            shift = np.int64(code[line, 5]) - index
            value, weight_tape[shift + index] = weights[index], 1.0
            for j in range(count):
                tape[first + j, 1] = 0.0  # a COPY has one operand, so this slot is unused
            index += 1
            for _ in range(code[line, 4]):
                activation = weights[index + 1]
                for j in range(count):
                    activation += weights[index + 2 + j] * registers[first + j]
                root = math.sqrt(1 + activation * activation)
                ramp = (activation + root - 1) / 2
                value += weights[index] * ramp
                if taped:
                    slope = weights[index] * (1 + activation / root) / 2
                    weight_tape[shift + index], weight_tape[shift + index + 1] = ramp, slope
                    for j in range(count):
                        weight_tape[shift + index + 2 + j] = slope * registers[first + j]
                        tape[first + j, 1] += slope * weights[index + 2 + j]
                index += 2 + count
            registers[result] = value
            continue
        a, b = registers[first], registers[code[line, 3]]
        da = db = dc = 0.0
        if op == Op.MULTIPLY.value:
            value, da, db = a * b, b, a
        elif op == Op.ADD.value:
            value, da, db = a + b, 1.0, 1.0
        elif op == Op.SUBTRACT.value:
            value, da, db = a - b, 1.0, -1.0
        elif op == Op.DIVIDE.value:
            value, da = a / b, 1 / b
            db = -value * da
        elif op == Op.COPY.value:
            value, da = a, 1.0
        elif op == Op.MAX.value or op == Op.MIN.value:
            mode = registers[code[line, 4]]
            if math.isnan(mode):
                mode = 1.0 if (a >= b if op == Op.MAX.value else a <= b) else 0.0
            if math.isnan(a) or (mode == 1 and not math.isnan(b)):
                value, da = a, 1.0
            else:
                value, db = b, 1.0
        elif op == Op.EXP.value:
            value = da = math.exp(a)
        elif op == Op.SQRT.value:
            value = math.sqrt(a)
            da = 0.5 / value
        elif op == Op.POWER.value:
            value = a * a if b == 2 else a**b
            if taped:
                da, db = b * a ** (b - 1), value * math.log(a) if a > 0 else 0.0
        elif op == Op.LOG.value:
            value, da = math.log(a), 1 / a
        elif op == Op.ABS.value:
            mode = registers[code[line, 4]]
            da = math.copysign(1.0, a) if math.isnan(mode) else 2 * mode - 1
            value = da * a
        elif op == Op.SIN.value:
            value, da = math.sin(a), math.cos(a)
        elif op == Op.COS.value:
            value, da = math.cos(a), -math.sin(a)
        elif op == Op.ATAN.value:
            value, da = math.atan(a), 1 / (1 + a * a)
        elif op == Op.ASIN.value:
            value, da = math.asin(a), 1 / math.sqrt(1 - a * a)
        elif op == Op.TANH.value:
            value = math.tanh(a)
            da = 1 - value * value
        elif op == Op.SINH.value:
            value, da = math.sinh(a), math.cosh(a)
        elif op == Op.UNKNOWN.value:
            value = a if b == math.inf else b  # the guess, until Newton's method sets the iterate
        elif math.isnan(a) or (op != Op.WHERE.value and math.isnan(b)):
            value = math.nan  # a missing value must not select a branch
        elif op == Op.LESS.value:
            mode = registers[code[line, 4]]
            value = (1.0 if a < b else 0.0) if math.isnan(mode) else mode
        elif op == Op.EQUAL.value:
            value = 1.0 if a == b else 0.0
        elif a != 0:
            value, db = b, 1.0
        else:
            value, dc = registers[code[line, 4]], 1.0
        registers[result] = value
        if taped:
            tape[result, 0], tape[result, 1], tape[result, 2] = da, db, dc


@inner
def backpropagate(
    code: np.ndarray, machine: Machine, result: int, seed: float, gradient: np.ndarray
) -> float:
    """After a taped pass, add `seed` times the gradient of register `result` to `gradient`.

    With an empty `gradient`, only the adjoints on the tape are computed.
    Returns Σ |adjoint · value| over the instructions, which bounds the result's rounding error.
    """
    registers, weights = machine.registers, machine.weights
    tape, weight_tape = machine.tape, machine.weight_tape
    leaf_count, magnitude = len(gradient) - len(weights), 0.0
    for register in range(len(tape)):
        tape[register, ADJOINT] = 0.0
    tape[result, ADJOINT] = seed
    for line in range(len(code) - 1, -1, -1):
        op, register, first = code[line, 0], code[line, 1], code[line, 2]
        adjoint = tape[register, ADJOINT]
        if adjoint == 0 or not math.isfinite(adjoint):  # an inactive branch, or the root of zero
            continue
        size = abs(adjoint * registers[register])
        magnitude += size if size < math.inf else 0.0
        if op == Op.NETWORK.value:
            count = np.int64(register) - np.int64(first)
            for j in range(count):
                tape[first + j, ADJOINT] = adjoint * tape[first + j, 1]
            if len(gradient):
                target, source = np.uint64(leaf_count + code[line, 3]), np.uint64(code[line, 5])
                for k in range(np.uint64(1 + code[line, 4] * (2 + count))):
                    gradient[target + k] += adjoint * weight_tape[source + k]
            continue
        for operand in range(1 if op == Op.COPY.value else 3):
            contribution = adjoint * tape[register, operand]
            if contribution != 0 and math.isfinite(contribution):
                tape[code[line, 2 + operand], ADJOINT] += contribution
    for leaf in range(leaf_count):
        gradient[leaf] += tape[leaf, ADJOINT]
    return magnitude
