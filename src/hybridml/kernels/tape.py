"""A tape: one member's forward pass as a list of operations that the kernels interpret.

All values are channel ranges of one array (channels, rows). kernels/symbols.py records a tape.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hybridml.kernels.compiled import Kind

MAX_VECTOR_LANES = 16  # of float32
# In these operations a row depends on other rows.
SEQUENTIAL_KINDS = (Kind.SCAN, Kind.MAX, Kind.MEAN)
WEIGHTED_KINDS = {Kind.DENSE, Kind.SCAN, Kind.CARRY, Kind.SHIFT, Kind.LAYER_NORM}
WEIGHTED_KINDS |= {Kind.WAVES, Kind.GAUSSIANS}


class Operation(NamedTuple):
    """out = kind(a, b), where a, b and out are channel ranges."""

    kind: int
    a: int = 0
    a_end: int = 0
    b: int = 0
    b_end: int = 0
    out: int = 0
    out_end: int = 0
    setting: int = 0  # an `Activation`, a window length or a fan-in
    weights: int = 0  # the offset of its parameters in one member's weights
    weight_count: int = 0  # of a WEIGHT_NORM
    has_bias: int = 1
    accumulates: int = 0  # it adds to out
    scale_a: float = 1.0
    scale_b: float = 1.0
    # `Tape.skip_input_gradient` sets the next two.
    is_constant: int = 0  # out depends on no weight, so the backward pass skips it
    constant_count: int = 0  # the number of leading channels of a that depend on no weight
    # `Tape.to_array` sets the remaining fields.
    clears_a: int = 0  # it is the last reader of a, so the backward pass initialises a's gradient
    clears_b: int = 0
    grad_a: int = 0  # the first channel of each gradient in `Workspace.grads`
    grad_b: int = 0
    grad_out: int = 0


class Workspace(NamedTuple):
    values: np.ndarray  # (channels, padded rows), with the input first and the output last
    grads: np.ndarray
    scratch: np.ndarray
    state: np.ndarray  # (4, weights): the weights, their gradient and the optimiser's moments


@dataclass
class Tape:
    """The operations of one member, whose `weights` are concatenated in the order of first use."""

    boundaries: list[int] = field(default_factory=lambda: [0])  # of the buffers, in channels
    operations: list[Operation] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    weight_count: int = 0
    _offsets: dict[int, int] = field(default_factory=dict)

    @property
    def channel_count(self) -> int:
        return self.boundaries[-1]

    @property
    def has_independent_rows(self) -> bool:
        return all(operation.kind not in SEQUENTIAL_KINDS for operation in self.operations)

    def allocate_buffer(self, channel_count: int) -> int:
        """Add a buffer of zeros, and return its first channel."""
        self.boundaries.append(self.channel_count + channel_count)
        return self.boundaries[-2]

    def merge_buffers(self, start: int, end: int) -> None:
        """Put the channels from `start` to `end` in one buffer, so their gradients are adjacent."""
        boundaries = self.boundaries
        del boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, end)]

    def register_weights(self, *weights: Tensor) -> int:
        """The offset, in one member's weights, of these adjacent tensors (members, ...)."""
        start = end = self._offsets.get(id(weights[0]), self.weight_count)
        for weight in weights:
            size = math.prod(weight.shape[1:])
            if id(weight) not in self._offsets:
                self._offsets[id(weight)] = self.weight_count
                self.weights.append(weight)
                self.weight_count += size
            if self._offsets[id(weight)] != end:
                raise ValueError("the weights of one operation must be first used together")
            end += size
        return start

    def skip_input_gradient(self) -> None:
        """Mark the gradients that only the input's gradient depends on as not to be computed."""
        is_variable = bytearray(self.channel_count)  # whether a channel depends on a weight
        for index, op in enumerate(self.operations):
            a, b = is_variable[op.a : op.a_end], is_variable[op.b : op.b_end]
            if op.kind in WEIGHTED_KINDS or any(a + b):
                is_variable[op.out : op.out_end] = b"\1" * (op.out_end - op.out)
                self.operations[index] = op._replace(constant_count=len(a) - len(a.lstrip(b"\0")))
            elif op.kind != Kind.WEIGHT_NORM:
                self.operations[index] = op._replace(is_constant=1)

    def to_array(self) -> np.ndarray:
        """The operations that the last buffer depends on, as a structured array.

        Each gradient buffer is reused after its last read, to reduce cache misses.
        """
        result = self._find_buffer(self.channel_count - 1)
        grad_starts, reversed_operations = {result: result.start}, []
        free_starts: dict[int, list[int]] = defaultdict(list)  # by channel count

        def locate_gradient(start: int, end: int) -> tuple[int, bool]:
            """The first gradient channel of a range, and whether its reader must clear it."""
            if start == end:
                return 0, False
            buffer = self._find_buffer(start)
            is_last_read, is_whole = buffer not in grad_starts, end - start == len(buffer)
            if is_last_read:
                free = free_starts[len(buffer)] if buffer.start else []  # the input's stays first
                first = grad_starts[buffer] = free.pop() if free else buffer.start
                if not is_whole:
                    clear = Operation(Kind.CLEAR, a_end=len(buffer), clears_a=1, grad_a=first)
                    reversed_operations.append(clear)
            return grad_starts[buffer] + start - buffer.start, is_last_read and is_whole

        is_required = bytearray(result.start) + b"\1" * len(result)  # by channel
        for op in reversed(self.operations):
            output = self._find_buffer(op.out)
            if op.kind == Kind.WEIGHT_NORM:
                reversed_operations.append(op)
            elif 1 in is_required[op.out : op.out_end]:
                for start, end in (op.a, op.a_end), (op.b, op.b_end):
                    is_required[start:end] = b"\1" * (end - start)
                grad_a, clears_a = locate_gradient(op.a, op.a_end)
                grad_b, clears_b = locate_gradient(op.b, op.b_end)
                grad_out, _ = locate_gradient(op.out, op.out_end)
                reversed_operations.append(
                    Operation._make((*op[:-5], clears_a, clears_b, grad_a, grad_b, grad_out))
                )
                if op.out == output.start and not op.accumulates and output != result:
                    free_starts[len(output)].append(grad_starts[output])
        dtype = [
            (name, np.float32 if kind is float else np.int64)
            for name, kind in Operation.__annotations__.items()
        ]
        return np.array([tuple(op) for op in reversed(reversed_operations)], dtype)

    def create_workspaces(self, count: int, row_count: int) -> list[Workspace]:
        """`count` workspaces, each for one member's passes over at most `row_count` rows."""
        # An odd number of vectors prevents the channels from mapping to the same cache sets.
        stride = ((row_count // MAX_VECTOR_LANES + 2) | 1) * MAX_VECTOR_LANES
        scratch_size = 4 * stride  # for the correlation loss
        for op in self.operations:
            if op.kind == Kind.SCAN:
                width = op.a_end - op.a + MAX_VECTOR_LANES
                scratch_size = max(scratch_size, width * (width + 2 * stride))
            elif op.kind in (Kind.MAX, Kind.MEAN):
                length = stride + 2 * op.setting + 3 * MAX_VECTOR_LANES
                scratch_size = max(scratch_size, length * (op.setting.bit_length() + 3))
            elif op.kind == Kind.LAYER_NORM:
                scratch_size = max(scratch_size, 2 * (op.a_end - op.a) * MAX_VECTOR_LANES)
        value_shape = self.channel_count, stride
        shapes = value_shape, value_shape, (scratch_size,), (4, self.weight_count)
        arrays = (_create_aligned_zeros(count, shape) for shape in shapes)
        return [Workspace(*member_arrays) for member_arrays in zip(*arrays, strict=True)]

    def _find_buffer(self, channel: int) -> range:
        index = bisect_right(self.boundaries, channel)
        return range(self.boundaries[index - 1], self.boundaries[index])


def _create_aligned_zeros(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Zeros (count, *shape), in which each of the `count` arrays is aligned to a vector."""
    size = math.prod(shape)
    stride = size + -size % MAX_VECTOR_LANES
    storage = np.zeros(count * stride + MAX_VECTOR_LANES, np.float32)
    start = -storage.ctypes.data // storage.itemsize % MAX_VECTOR_LANES
    aligned = storage[start : start + count * stride].reshape(count, stride)
    return aligned[:, :size].reshape(count, *shape)
