"""The tracer's only use of PyTorch's private interfaces. pyproject.toml bounds the version."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch._decomp import decomposition_table

# Receives an operator with its arguments and keyword arguments, and returns its result.
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


class Symbolic(Tensor):
    """A tensor without storage, each operation on which is passed to `handler`."""

    items: Tensor  # integers of the same shape and strides, for the handler's use
    handler: Handler

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, items: Tensor, dtype: torch.dtype, handler: Handler) -> Self:
        tensor: Any = Tensor._make_wrapper_subclass(cls, items.shape, items.stride(), dtype=dtype)
        tensor.items, tensor.handler = items, handler
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return find_symbolic([*args, *kwargs.values()])[0].handler(func, args, kwargs)


def find_symbolic(arguments: Any) -> list[Symbolic]:
    """The symbolic tensors in nested lists and tuples."""
    if isinstance(arguments, list | tuple):
        return [tensor for argument in arguments for tensor in find_symbolic(argument)]
    return [arguments] if isinstance(arguments, Symbolic) else []


def get_operator_name(operator: Any) -> str:
    return operator.overloadpacket.__name__


def find_decomposition(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's implementation of an ATen operator in terms of simpler ones."""
    return decomposition_table.get(operator) if operator.namespace == "aten" else None
