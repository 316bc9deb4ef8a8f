"""Max and mean over cyclic sliding windows: row i's window is rows i to i + w − 1, wrapping."""

from functools import cache

import torch
from torch import Tensor

from hybridml.kernels.autograd import Implementation, apply_operation
from hybridml.kernels.compiled import Kind
from hybridml.kernels.symbols import Symbol


def unfold_cyclic_windows(x: Tensor, window: int) -> Tensor:
    """(..., rows) → (..., rows, window)."""
    rows = x.shape[-1]
    repeated = x.tile(2 + (window - 1) // rows)
    return repeated[..., : rows + window - 1].unfold(-1, window, 1)


def pool_cyclic_windows(x: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """(members, channels, rows) → each window's max and mean, both shaped like x."""
    if isinstance(x, Symbol):
        return x.record(Kind.MAX, setting=window), x.record(Kind.MEAN, setting=window)
    recordable = _concatenate_outputs(pool_cyclic_windows)
    portable = _concatenate_outputs(pool_cyclic_windows_portable)
    maximum, mean = apply_operation(recordable, portable, (window,), x).chunk(2, 1)
    return maximum, mean


def pool_cyclic_windows_portable(x: Tensor, window: int) -> tuple[Tensor, Tensor]:
    windows = unfold_cyclic_windows(x, window)
    return windows.max(-1).values, windows.mean(-1)


@cache
def _concatenate_outputs(pool: Implementation) -> Implementation:
    return lambda x, window: torch.cat(pool(x, window), 1)
