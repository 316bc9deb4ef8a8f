"""Decompositions of torch's operations into those of a graph."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


def select_rows(table: Tensor, index: Tensor) -> Tensor:
    """table[index] for a constant table (k, m), as a choice between each column's values."""
    columns = []
    for column in table.T:
        mode_value = column.mode().values
        selected = torch.zeros_like(index, dtype=table.dtype) + mode_value
        for level in (column != mode_value).nonzero()[:, 0].tolist():
            selected = torch.where(index == level, column[level], selected)
        columns.append(selected)
    return torch.stack(columns, 1)


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _mean(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    total = x.sum(*args, **kwargs)
    return total / (x.numel() // total.numel())


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    soft = (beta * x).clamp_max(threshold).exp().log1p() / beta
    return torch.where(beta * x > threshold, x, soft)


def _affine(base: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return base + a @ b if beta == alpha == 1 else beta * base + alpha * (a @ b)


# Excel treats an overflow as an error, so sigmoid and softplus avoid one.
COMPOSED: dict[str, Callable[..., Tensor]] = {
    "gt": lambda a, b: torch.lt(torch.as_tensor(b, dtype=_get_dtype(b)), a),
    "ge": lambda a, b: torch.le(torch.as_tensor(b, dtype=_get_dtype(b)), a),
    "ne": lambda a, b: ~(a == b),
    "rsub": lambda a, b, alpha=1: torch.as_tensor(b, dtype=_get_dtype(b)) - alpha * a,
    "reciprocal": lambda x: torch.ones((), dtype=x.dtype) / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "clamp": _clamp,
    "relu": lambda x: x.clamp_min(0),
    "sigmoid": lambda x: 0.5 + 0.5 * (x / 2).tanh(),
    "silu": lambda x: x * x.sigmoid(),
    "softplus": _softplus,
    "log1p": lambda x: (1 + x).log(),
    "expm1": lambda x: x.exp() - 1,
    "asinh": lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(),
    "sinh": lambda x: (x.exp() - (-x).exp()) / 2,
    "sign": lambda x: (x > 0).double() - (x < 0).double(),
    "addcmul": lambda base, a, b, value=1: base + value * a * b,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addmm": _affine,
    "baddbmm": _affine,
    "mv": lambda matrix, vector: (matrix @ vector[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(),
    "mean": _mean,
    "all": lambda x, dim=0: _fold(torch.logical_and, x, dim),
    "any": lambda x, dim=0: _fold(torch.logical_or, x, dim),
    "prod": lambda x, dim=0: _fold(torch.mul, x, dim),
    "cumsum": lambda x, dim, **_: torch.stack(list(accumulate(x.unbind(dim))), dim),
}


def _get_dtype(operand: Any) -> torch.dtype:
    return operand.dtype if isinstance(operand, Tensor) else torch.float64


def _fold(operation: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    return reduce(operation, x.unbind(dim))
