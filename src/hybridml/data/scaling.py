"""Robust float64 scalers for the features and the residual, which are saved with the model."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from hybridml.parts import Part

WINSOR_FRACTION = 0.01


def compute_centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation of `values`, winsorised by 1% at each end."""
    sorted_values = np.sort(values)
    trim_count = max(int(WINSOR_FRACTION * len(values)), int(len(values) >= 10))
    winsorised = sorted_values.clip(sorted_values[trim_count], sorted_values[-1 - trim_count])
    for column in (winsorised, sorted_values):
        if column[0] < column[-1]:
            return float(column.mean()), float(column.std())
    return float(sorted_values[0]), 1.0


def needs_log_transform(values: np.ndarray) -> bool:
    """Whether `values` are positive, span a factor of 20 and are skewed to the right."""
    low, high = values.min(), values.max()
    return bool(low > 0 and high > 20 * low and np.median(values) - low < (high - low) / 5)


def apply_log_transform(x: Tensor, logged: Tensor | None) -> Tensor:
    """x (rows, n), with the columns in the mask `logged` replaced by their logarithm."""
    return x if logged is None else torch.where(logged, x.maximum(x.new_tensor(1e-300)).log(), x)


def select_log_columns(x: Tensor) -> Tensor | None:
    logged = torch.tensor([needs_log_transform(column) for column in x.numpy().T])
    return logged if logged.any() else None


class Scaler(Part, tag="scaler"):
    """Standardises (rows, n). Values are clamped `reach` ranges past the training rows."""

    logged: Tensor | None
    centre: Tensor
    spread: Tensor
    low: Tensor
    high: Tensor
    reach: float
    smooth: bool = False  # make the clamp continuously differentiable

    @classmethod
    def fit(
        cls, x: Tensor, reach: float, logged: Tensor | None = None, smooth: bool = False
    ) -> Self:
        """`logged` masks the columns whose logarithm is taken."""
        x = apply_log_transform(x, logged)
        moments = np.array([compute_centre_and_spread(column) for column in x.numpy().T])
        centre, spread = torch.from_numpy(moments.T.copy())
        return cls(logged, centre, spread, x.amin(0), x.amax(0), reach, smooth)

    def forward(self, x: Tensor) -> Tensor:
        return self._clamp(apply_log_transform(x, self.logged)).sub_(self.centre).div_(self.spread)

    def inverse(self, scaled: Tensor) -> Tensor:
        return self._clamp(scaled * self.spread + self.centre)

    def _clamp(self, x: Tensor) -> Tensor:
        margin = self.reach * (self.high - self.low)
        if not self.smooth:
            return x.clamp(self.low - margin, self.high + margin)
        # The slope decreases linearly from 1 to 0, and reaches the same limit as the hard clamp.
        inside = x.clamp(self.low, self.high)
        transition_width = 2 * margin + 1e-3 * self.spread
        excess = (x - inside).clamp(-transition_width, transition_width)
        return inside + excess - excess * excess.abs() / (2 * transition_width)


class Residual(Part, tag="residual"):
    """What a learner fits: truth − mechanism, or ln(truth / mechanism), scaled."""

    ratio: bool
    has_mechanism: bool  # without one, the ratio is the logarithm of the truth itself
    scaler: Scaler

    @classmethod
    def fit(
        cls,
        truth: Tensor,
        mechanism: Tensor,
        *,
        ratio: bool,
        has_mechanism: bool,
        reach: float,
        smooth: bool = False,
    ) -> tuple[Self, Tensor]:
        """The transform, and the rows' scaled residuals."""
        base = mechanism if has_mechanism or not ratio else 1
        residuals = ((truth / base).log() if ratio else truth - base)[:, None]
        scaler = Scaler.fit(residuals, reach, smooth=smooth)
        return cls(ratio, has_mechanism, scaler), scaler(residuals)[:, 0]

    def forward(self, scaled: Tensor, mechanism: Tensor) -> Tensor:
        """Scaled residuals (..., rows) → float64 predictions in the user's units."""
        residual = self.scaler.inverse(scaled.double())
        if not self.ratio:
            return mechanism + residual
        return mechanism * residual.exp() if self.has_mechanism else residual.exp()
