"""Symbolic tensors, which record a module's `forward` on a tape, so that it is defined only once.

They implement the subset of the tensor API that the built-in networks use. Unless a method says
otherwise, its `dim` is the channel axis. The kernels check no bounds, so shapes are checked here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hybridml.kernels.compiled import Activation, Kind
from hybridml.kernels.tape import Operation, Tape


def record_tape(function: Callable[..., Any], channel_count: int, *arguments: Any) -> Tape:
    """The tape of `function(x, *arguments)`, whose result must be the last value computed."""
    tape = Tape()
    result = function(Symbol.allocate(tape, channel_count), *arguments)
    if not isinstance(result, Symbol) or result.start != tape.boundaries[-2]:
        raise ValueError("a recorded function must return the last 3-D value that it computes")
    return tape


class SymbolicValue(ABC):
    """The operations that `Symbol` and `SymbolSequence` share."""

    tape: Tape
    channels: int

    @abstractmethod
    def record(self, kind: Kind, other: Any = None, *, channels: int = 0, **fields: Any) -> Any:
        """Record kind(self, other) into a new buffer, by default as wide as the wider operand."""

    @abstractmethod
    def narrow(self, _dim: int, start: int, length: int) -> Any: ...

    @abstractmethod
    def add_parameter(self, parameter: Tensor) -> Any: ...

    def split(self, sizes: list[int], dim: int) -> list[Any]:
        bounds = pairwise(accumulate(sizes, initial=0))
        return [self.narrow(dim, start, end - start) for start, end in bounds]

    def chunk(self, count: int, dim: int) -> list[Any]:
        return self.split([self.channels // count] * count, dim)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Tensor):
            return self.add_parameter(other)
        return self.record(Kind.SUM, other)

    def __sub__(self, other: Any) -> Any:
        return self.record(Kind.SUM, other, scale_b=-1)

    def __mul__(self, other: Any) -> Any:
        return self.record(Kind.PRODUCT, other)

    def lerp(self, end: Any, weight: Any) -> Any:
        if isinstance(weight, SymbolicValue):
            return self.addcmul(weight, end - self)
        return self.record(Kind.SUM, end, scale_a=1 - weight, scale_b=weight)

    def addcmul(self, first: Any, second: Any) -> Any:
        return self + first * second

    def activate(self, activation: Activation, negative_slope: float = 0.0) -> Any:
        return self.record(Kind.ACTIVATION, setting=activation, scale_a=negative_slope)

    def sigmoid(self) -> Any:
        return self.activate(Activation.SIGMOID)

    def tanh(self) -> Any:
        return self.activate(Activation.TANH)

    def relu(self) -> Any:
        return self.activate(Activation.RELU)

    def softmax(self, _dim: int) -> Any:
        return self.record(Kind.SOFTMAX)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, arguments: Sequence[Any], keywords: Any = None
    ) -> Any:
        first = arguments[0]
        match function:
            case functional.silu:
                return first.activate(Activation.SILU)
            case functional.elu if keywords["alpha"] == 1:
                return first.activate(Activation.ELU)
            case functional.leaky_relu:
                return first.activate(Activation.LEAKY_RELU, keywords["negative_slope"])
            case functional.dropout if keywords["p"] == 0:
                return first
            case torch.maximum:
                return first.record(Kind.MAXIMUM, arguments[1])
            case torch.cat:
                return type(first[0]).concatenate(first)
            case torch.stack if arguments[1] == 1:
                return SymbolSequence(list(first))
        return NotImplemented


@dataclass(eq=False)
class Symbol(SymbolicValue):
    """A tensor (members, channels, rows): a channel range within one buffer of the tape."""

    tape: Tape
    start: int
    channels: int

    @classmethod
    def allocate(cls, tape: Tape, channels: int) -> "Symbol":
        return cls(tape, tape.allocate_buffer(channels), channels)

    @classmethod
    def concatenate(cls, symbols: Sequence["Symbol"]) -> "Symbol":
        """Symbols that are adjacent on the tape are not copied."""
        first, sizes = symbols[0], [symbol.channels for symbol in symbols]
        if all(a.start + a.channels == b.start for a, b in pairwise(symbols)):
            first.tape.merge_buffers(first.start, first.start + sum(sizes))
            return cls(first.tape, first.start, sum(sizes))
        result = cls.allocate(first.tape, sum(sizes))
        for target, symbol in zip(result.split(sizes, 1), symbols, strict=True):
            target.assign(Kind.SUM, symbol)
        return result

    def assign(self, kind: Kind, a: "Symbol", b: "Symbol | None" = None, **fields: Any) -> "Symbol":
        """Record self = kind(a, b). The channels of a buffer must be assigned first to last."""
        operands = a, b or Symbol(self.tape, 0, 0), self
        widths = {operand.channels for operand in operands} - {0}
        if b and len(widths - {1} if kind in (Kind.SUM, Kind.PRODUCT) else widths) > 1:
            raise ValueError(f"{kind.name} cannot combine operands of {sorted(widths)} channels")
        bounds = [end for x in operands for end in (x.start, x.start + x.channels)]
        self.tape.operations.append(Operation(kind, *bounds, **fields))
        return self

    def record(self, kind: Kind, other: Any = None, *, channels: int = 0, **fields: Any) -> Any:
        channels = channels or max(self.channels, (other or self).channels)
        return Symbol.allocate(self.tape, channels).assign(kind, self, other, **fields)

    def narrow(self, _dim: int, start: int, length: int) -> "Symbol":
        if start + length > self.channels:
            raise ValueError(f"{self.channels} channels have no range {start}:{start + length}")
        return Symbol(self.tape, self.start + start, length)

    def add_parameter(self, parameter: Tensor) -> Any:
        return SymbolSequence([self]).add_parameter(parameter).steps[0]

    def addcmul(self, first: Any, second: Any) -> Any:
        return self.record(Kind.SUM).assign(Kind.PRODUCT, first, second, accumulates=1)

    def __getitem__(self, index: tuple[slice, slice]) -> "Symbol":
        channels = range(self.channels)[index[1]]
        return self.narrow(1, channels.start, len(channels))

    def size(self, _dim: int) -> int:
        return self.channels

    def squeeze(self, _dim: int) -> "Symbol":
        return self

    def unflatten(self, dim: int, sizes: tuple[int, int]) -> "SymbolSequence":
        return SymbolSequence(self.chunk(sizes[0], dim))


class SymbolSequence(SymbolicValue):
    """A tensor (members, steps, channels, rows). Each operation is recorded once per step.

    A step that the result does not depend on is removed by `Tape.to_array`.
    """

    def __init__(self, steps: list[Symbol]) -> None:
        self.steps, self.tape, self.channels = steps, steps[0].tape, steps[0].channels

    @classmethod
    def concatenate(cls, sequences: Sequence["SymbolSequence"]) -> "SymbolSequence":
        groups = zip(*(sequence.steps for sequence in sequences), strict=True)
        return cls([Symbol.concatenate(group) for group in groups])

    def record(self, kind: Kind, other: Any = None, *, channels: int = 0, **fields: Any) -> Any:
        operands = other.steps if other else [None]
        pairs = zip(self.steps, operands * (len(self.steps) // len(operands)), strict=True)
        return SymbolSequence([a.record(kind, b, channels=channels, **fields) for a, b in pairs])

    def record_per_step(self, kind: Kind, parameter: Tensor, **fields: Any) -> "SymbolSequence":
        """Record an operation in which step t uses parameter[:, t]."""
        offset, size = self.tape.register_weights(parameter), parameter[0].numel() // self.size(1)
        return SymbolSequence(
            [x.record(kind, weights=offset + t * size, **fields) for t, x in enumerate(self.steps)]
        )

    def narrow(self, dim: int, start: int, length: int) -> "SymbolSequence":
        return SymbolSequence([step.narrow(dim, start, length) for step in self.steps])

    def add_parameter(self, parameter: Tensor) -> "SymbolSequence":
        if parameter[0].numel() != len(self.steps) * self.channels:
            shape = len(self.steps), self.channels
            raise ValueError(f"a parameter of shape {parameter.shape} does not fit {shape}")
        return self.record_per_step(Kind.SHIFT, parameter)

    def __getitem__(self, index: tuple[slice, int | slice]) -> Any:
        """Index the step axis."""
        steps = self.steps[index[1]]
        return steps if isinstance(steps, Symbol) else SymbolSequence(steps)

    def size(self, dim: int) -> int:
        return len(self.steps) if dim == 1 else self.channels

    def unbind(self, _step_dim: int) -> list[Symbol]:
        return self.steps

    def flatten(self, _step_dim: int, _dim: int) -> Symbol:
        return Symbol.concatenate(self.steps)

    def transpose(self, _step_dim: int, dim: int) -> "SymbolSequence":
        columns = self.chunk(self.channels, dim)
        return SymbolSequence([Symbol.concatenate(column.steps) for column in columns])
