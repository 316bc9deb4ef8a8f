"""Runs a row-wise computation in chunks, so that memory is bounded and rounding is repeatable."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hybridml.kernels import iterate_row_chunks

ROW_BLOCK = 32


@torch.no_grad()
def apply_in_chunks(
    function: Callable[..., Sequence[Tensor]], columns: Sequence[Tensor]
) -> list[Tensor]:
    """The results (..., rows) of `function(*columns)`, for columns of shape (rows, ...)."""
    row_count, results = len(columns[0]), None
    for rows in iterate_row_chunks(max(row_count, 1)):
        with torch.inference_mode():
            chunk_results = function(*(_pad_to_block(column[rows]) for column in columns))
        # Allocate once: small results between large temporaries would fragment the heap.
        results = results or [part.new_empty(*part.shape[:-1], row_count) for part in chunk_results]
        for result, part in zip(results, chunk_results, strict=True):
            result[..., rows] = part[..., : row_count - rows.start]
    return results or []


def _pad_to_block(column: Tensor) -> Tensor:
    """Pad to a multiple of `ROW_BLOCK` rows, as float32 rounding differs in partial blocks."""
    if not len(column):
        return column.new_zeros(ROW_BLOCK, *column.shape[1:])
    padding = -len(column) % ROW_BLOCK
    return (
        torch.cat([column, column[-1:].expand(padding, *column.shape[1:])]) if padding else column
    )
