"""Independent cases as arrays, and those of training that a model keeps."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from hybridml.data.inputs import Inputs
from hybridml.parts import Part

Columns = dict[str, np.ndarray]
GROUP = "(group)"  # the column of group labels, for `per_group` constants; blank is a new group


@dataclass(frozen=True)
class Cases:
    """A case is one row, or for balances one run. Case k has rows `edges[k]` to `edges[k + 1]`."""

    columns: Columns  # each (rows,): floats in the training units, or labels as objects
    times: np.ndarray  # (rows,)
    edges: np.ndarray  # (cases + 1,)

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def row_counts(self) -> np.ndarray:
        return np.diff(self.edges)

    def get_rows(self, indices: np.ndarray | list[int]) -> np.ndarray:
        """The rows of these cases, one case after another."""
        counts = self.row_counts[indices]
        return np.arange(counts.sum()) + (self.edges[1:][indices] - counts.cumsum()).repeat(counts)

    def select(self, indices: np.ndarray | list[int]) -> Self:
        """An index may repeat."""
        rows, edges = self.get_rows(indices), np.append(0, self.row_counts[indices].cumsum())
        return type(self)({n: x[rows] for n, x in self.columns.items()}, self.times[rows], edges)

    def sample_rows(self, count: int) -> np.ndarray:
        """(cases, count): evenly spaced rows, ending with each case's last. They may repeat."""
        offsets = np.outer(self.row_counts - 1, np.linspace(1, 0, count)[::-1])
        return self.edges[:-1, None] + offsets.round().astype(int)

    def compute_hashes(self, names: Iterable[str]) -> np.ndarray:
        """(cases,): equal for cases with the same times, and the same values in these columns."""
        hashes = pd.util.hash_array(self.times)
        for name in names:
            hashes = pd.util.hash_array(hashes + pd.util.hash_array(self.columns[name]))
        return np.asarray(np.add.reduceat(hashes, self.edges[:-1]))


def concatenate_cases(parts: list[Cases]) -> Cases:
    columns = {name: np.concatenate([x.columns[name] for x in parts]) for name in parts[0].columns}
    edges = np.cumsum(np.concatenate([[0], *(x.row_counts for x in parts)]))
    return Cases(columns, np.concatenate([x.times for x in parts]), edges)


class Observations(Part, tag="observations"):
    """Training cases with their measurements, from which the model's own uncertainty follows."""

    inputs: Inputs  # including those that only a discarded residual learner read
    numeric_names: list[str]  # the numeric inputs and their lags
    numbers: Tensor  # (numeric names, rows)
    labels: dict[str, list[str]]  # the cells of each categorical input, and `GROUP`
    times: Tensor  # (rows,)
    edges: Tensor  # as in `Cases`
    measured: Tensor  # (rows, targets), NaN where blank
    sigma: Tensor | None  # as `measured`: the known standard deviations

    @cached_property
    def cases(self) -> Cases:
        columns = dict(zip(self.numeric_names, self.numbers.numpy(), strict=True))
        columns |= {name: np.array(cells, object) for name, cells in self.labels.items()}
        return Cases(columns, self.times.numpy(), self.edges.numpy())
