"""Some training rows, stored with a model so that an export can distil it."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values
from hybridml.stats.sampling import subsample_evenly

SAMPLE_ROWS = 2_000


class Sample(Part, tag="sample"):
    """The rows are the last axis of each tensor but `directions`."""

    columns: list[str]
    labelled: list[str]  # the columns that hold the number of a category's level
    cells: Tensor  # (columns, rows)
    mechanism: Tensor
    truth: Tensor
    clusters: Tensor
    out_of_fold: Tensor | None
    scored_by: Tensor | None
    trains: Tensor | None  # (folds, rows)
    directions: Tensor | None = None  # (features,), under rising or falling: 1, −1 or 0

    @classmethod
    def from_values(
        cls, values: Values, directions: Tensor | None = None, **fields: Tensor | np.ndarray | None
    ) -> Self:
        """Evenly spaced rows of the columns by name, and of the other fields."""
        cells = torch.stack([column.double() for column in values.values()])
        rows = subsample_evenly(np.arange(cells.shape[1]), SAMPLE_ROWS)
        sampled = {
            name: None if field is None else torch.as_tensor(field)[..., rows]
            for name, field in {"cells": cells, **fields}.items()
        }
        labelled = [name for name, column in values.items() if not column.is_floating_point()]
        return cls(list(values), labelled, directions=directions, **sampled)  # type: ignore[arg-type]

    @property
    def values(self) -> dict[str, Tensor]:
        pairs = zip(self.columns, self.cells, strict=True)
        return {name: x.long() if name in self.labelled else x for name, x in pairs}
