"""The size of a model's errors, from which its intervals and one-sided limits follow."""

import math

import numpy as np
import torch
from torch import Tensor

from hybridml.data.splits import label_time_blocks
from hybridml.errors import InputError
from hybridml.model.quantiles import compute_upper_limit
from hybridml.parts import Part


def compute_ramp_basis(covariates: Tensor, knots: Tensor) -> Tensor:
    """A piecewise-linear basis: covariates (rows, c) and knots (c, k + 1) → (rows, c·k)."""
    slopes = 1 / knots.diff().clamp(min=1e-6)
    rises = (covariates.T[:, None] - knots[:, :-1, None]).mul_(slopes[:, :, None])
    return rises.clamp_(0, 1).flatten(0, 1).T


class Uncertainty(Part, tag="uncertainty"):
    """A row's expected error is typical_error · exp(a sum of piecewise-linear functions)."""

    ratio: bool  # errors are ln(truth / prediction), so the band stays positive
    centre: Tensor  # (2,): with `spread`, scales the two covariates that come from the prediction
    spread: Tensor
    knots: Tensor
    coefficients: Tensor
    typical_error: Tensor
    scores: Tensor  # out-of-fold errors, truth − prediction, each over its expected size
    signed: bool = True  # format 1 stored only the scores' absolute values
    groups: Tensor | None = None  # each score's group or set of replicates
    times: Tensor | None = None

    def __post_init__(self) -> None:
        self._bands: dict[tuple[float, str, float | None, str], tuple[float, float]] = {}

    def stack_covariates(
        self, coordinates: Tensor, mechanism: Tensor, prediction: Tensor
    ) -> Tensor:
        """(rows, n + 2): the row's coordinates, its prediction and the size of its correction."""
        sizes = torch.stack([prediction, (prediction - mechanism).abs()]).T
        return torch.cat([coordinates.T, ((sizes - self.centre) / self.spread).T]).T

    def forward(self, coordinates: Tensor, mechanism: Tensor, prediction: Tensor) -> Tensor:
        """Each row's expected error, (rows,)."""
        basis = compute_ramp_basis(
            self.stack_covariates(coordinates, mechanism, prediction), self.knots.double()
        )
        return (self.coefficients.double()[None] @ basis.T)[0].exp() * self.typical_error

    @property
    def independent_groups(self) -> np.ndarray | None:
        """Each score's group or time block, the independent units of a tolerance limit."""
        if self.groups is not None:
            return self.groups.numpy()
        return None if self.times is None else label_time_blocks(self.times.numpy())

    def compute_band_multiples(
        self, level: float, side: str, confidence: float | None, group_offsets: str = "any"
    ) -> tuple[float, float]:
        """How many expected errors the lower and the upper end lie from the prediction."""
        key = level, side, confidence, group_offsets
        if key not in self._bands:
            self._bands[key] = self._calibrate_band(*key)
        return self._bands[key]

    def _calibrate_band(
        self, level: float, side: str, confidence: float | None, group_offsets: str
    ) -> tuple[float, float]:
        if not self.signed and side != "both":
            raise InputError(
                "this model was saved without the signs of its errors, which a one-sided limit "
                "needs; train it again"
            )
        if not self.signed and confidence is not None:
            raise InputError(
                "this model was saved without the groups of its errors, which a limit with a "
                "confidence needs; train it again"
            )
        scores = self.scores.double().numpy()
        # Only a tolerance limit uses time blocks.
        groups = None if confidence is None and self.groups is None else self.independent_groups

        def compute_limit(values: np.ndarray) -> float:
            return compute_upper_limit(values, level, confidence, groups, group_offsets)

        if side == "both":
            return (compute_limit(np.abs(scores)),) * 2
        if side == "lower":
            return compute_limit(-scores), math.nan
        return math.nan, compute_limit(scores)
