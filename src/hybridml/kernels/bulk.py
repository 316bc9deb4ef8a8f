"""Predicts the rows of a large table with a recorded network, in compiled code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridml.kernels.dispatch import run_kernel
from hybridml.kernels.symbols import record_tape
from hybridml.kernels.tape import MAX_VECTOR_LANES

TILE_ROWS = 144  # a multiple of the three vectors of a matrix product's tile


class Lookup(NamedTuple):
    """Additional inputs for each row, interpolated between two adjacent entries of a table."""

    table: Tensor  # (entries, members, channels)
    left: Tensor  # (rows,): the index of the first entry; `BulkNetwork` also takes (members, rows)
    fraction: Tensor  # (rows,): the weight of the second entry

    def values(self) -> Tensor:
        """(members, channels, rows)."""
        lower = self.table.index_select(0, self.left)
        upper = self.table[1:].index_select(0, self.left)
        return lower.lerp(upper, self.fraction[:, None, None]).permute(1, 2, 0)


class BulkNetwork:
    """Runs a recordable `network(input)`, whose input is a row's features and then its `Lookup`.

    It copies the weights on construction. It is not thread-safe, since it has one workspace.
    """

    def __init__(self, network: Callable[[Any], Any], channels: int) -> None:
        tape = record_tape(network, channels)
        self.channels, self.operations = channels, tape.to_array()
        self.weights = torch.cat([weight.detach().flatten(1) for weight in tape.weights], 1).numpy()
        (workspace,) = tape.create_workspaces(1, TILE_ROWS)
        tile = np.zeros((TILE_ROWS, channels + -channels % MAX_VECTOR_LANES), np.float32)
        self.buffers = tile, workspace.values, workspace.scratch

    def __call__(self, x: Tensor, lookup: Lookup | None = None) -> Tensor:
        """Float32 features (rows, n) → (members, rows). May raise `CompilationError`."""
        members, rows = len(self.weights), len(x)
        lookup = lookup or Lookup(x.new_empty(2, members, 0), torch.zeros(rows).long(), x[:, 0])
        entry_count, *entry_shape = lookup.table.shape  # the kernel checks no bounds
        expected_shape = [members, self.channels - x.shape[1]]
        if entry_shape != expected_shape or lookup.left.max() + 1 >= entry_count:
            raise ValueError("the features and the table do not fit the network")
        features, table, left, fraction = (tensor.contiguous().numpy() for tensor in (x, *lookup))
        outputs = np.empty((members, rows), np.float32)
        for member, weights in enumerate(self.weights):
            inputs = features, table, left[member] if left.ndim == 2 else left, fraction
            arguments = self.operations, member, weights, *inputs, *self.buffers, outputs[member]
            run_kernel("prediction", "predict_rows", *arguments)
        return torch.from_numpy(outputs)
