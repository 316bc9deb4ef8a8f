"""Accumulated local effects (Apley and Zhu 2020): an input's effect, without extrapolation."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hybridml.physics.expressions.evaluation import Values


@torch.no_grad()
def compute_local_effects(
    function: Callable[[Values], Tensor], values: Values, column: str, bins: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles of the column, and the function's mean change from the first of them to each.

    Each row is moved only to the two edges of its bin, so correlated inputs stay plausible.
    """
    x = values[column].numpy()
    edges = np.unique(np.quantile(x, np.linspace(0, 1, bins + 1), method="nearest"))
    indices = edges.searchsorted(x).clip(1, max(len(edges) - 1, 1)) % len(edges)
    low, high = (
        function({**values, column: torch.tensor(edges[i])}) for i in (indices - 1, indices)
    )
    effect_sums = np.bincount(indices, (high - low).nan_to_num(0).numpy(), len(edges))
    return edges, (effect_sums / np.bincount(indices, minlength=len(edges)).clip(1)).cumsum()
