"""Converts a table's columns to the feature matrix of a learner."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.config import limits
from hybridml.errors import InputError
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.mechanisms.formula import Formula
from hybridml.tables.labels import canonicalize_labels, find_label_indices


class Categories(Part, tag="categories"):
    """One-hot encoding of a text column. An unseen label gets the levels' training shares."""

    column: str
    levels: list[str]
    encoding: Tensor  # (levels + 1, levels); the last row is for an unseen label

    @classmethod
    def fit(cls, labels: pd.Series) -> Self:
        shares = canonicalize_labels(labels).value_counts(normalize=True).sort_index()
        if len(shares) > limits.MAX_CATEGORIES:
            raise InputError(
                f"the feature '{labels.name}' has {len(shares)} different labels, and the limit "
                f"is {limits.MAX_CATEGORIES}; is it an identifier?"
            )
        encoding = np.vstack([np.eye(len(shares)), shares.to_numpy()])
        return cls(str(labels.name), shares.index.tolist(), torch.from_numpy(encoding))

    def encode_labels(self, labels: pd.Series) -> Tensor:
        indices = find_label_indices(labels, self.levels)
        return torch.from_numpy(np.where(indices < 0, len(self.levels), indices))


class Features(Part, tag="features"):
    """Columns by name → (rows, n) float64: the numeric features, then the one-hot columns."""

    numeric_names: list[str]
    numeric: Sequence[Formula]
    categorical: Sequence[Categories]
    # The column and level of each indicator that the equations read, by the indicator's name.
    indicators: dict[str, list[str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        one_hot = [f"{c.column}={level}" for c in self.categorical for level in c.levels]
        return self.numeric_names + one_hot

    def to_tensors(self, inputs: pd.DataFrame) -> dict[str, Tensor]:
        """Clean inputs as tensors: float64 for a number, and the level's index for a label."""
        return self.encode_labels(inputs) | to_numeric_tensors(inputs)

    def encode_labels(self, inputs: pd.DataFrame | Mapping[str, pd.Series]) -> dict[str, Tensor]:
        return {c.column: c.encode_labels(inputs[c.column]) for c in self.categorical}

    def compute_indicators(self, values: Values) -> dict[str, Tensor]:
        """Each (rows,). A level that no training row has is always 0."""
        indicators = {}
        for name, (column, level) in self.indicators.items():
            categories = next(c for c in self.categorical if c.column == column)
            weights = torch.tensor([x == level for x in categories.levels], dtype=torch.float64)
            indicators[name] = (categories.encoding @ weights).index_select(0, values[column])
        return indicators

    def compute_numeric_features(self, values: Values) -> dict[str, Tensor]:
        """The numeric features, each (rows,)."""
        return {name: f(values) for name, f in zip(self.numeric_names, self.numeric, strict=True)}

    def forward(self, values: Values) -> Tensor:
        # Column-major layout, so that later operations vectorise over the rows.
        numeric = [formula(values)[None] for formula in self.numeric]
        one_hot = [c.encoding.index_select(0, values[c.column]).T for c in self.categorical]
        return torch.cat(numeric + one_hot).T


def to_numeric_tensors(inputs: pd.DataFrame) -> dict[str, Tensor]:
    return {
        str(name): torch.tensor(np.ascontiguousarray(column))
        for name, column in inputs.items()
        if column.dtype.kind == "f"
    }
