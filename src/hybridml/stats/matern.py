"""The Matérn kernel of order smoothness/2, and the marginal likelihood of its Gaussian process."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def compute_matern_kernel(a: Tensor, b: Tensor, smoothness: int) -> Tensor:
    """The correlations (a, b) between rows in units of length scales. Exports can trace it."""
    r = _compute_distances(a, b, smoothness)
    return _apply_polynomial(torch.exp(-r), r, smoothness)


def _compute_distances(a: Tensor, b: Tensor, smoothness: int) -> Tensor:
    squared = torch.addmm(b.square().sum(1), a, -2 * b.T) + a.square().sum(1, keepdim=True)
    # The floor exceeds the rounding error, and keeps the derivative of sqrt finite.
    return (smoothness * squared).clamp(min=1e-12).sqrt()


def _apply_polynomial(decay: Tensor, r: Tensor, smoothness: int) -> Tensor:
    """The kernel at `r` = √smoothness · distance, from `decay` = exp(−r)."""
    if smoothness == 1:
        return decay
    return torch.addcmul(decay, decay, r if smoothness == 3 else torch.addcmul(r, r, r / 3))


class Kernel(NamedTuple):
    """signal · Matérn, and independent noise."""

    noise: float  # a variance
    signal: float
    lengths: np.ndarray  # (coordinates,)
    smoothness: int = 5

    def __call__(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Coordinates (..., m, coordinates) and (..., n, coordinates) → (..., m, n)."""
        scales = math.sqrt(self.smoothness) / self.lengths
        r = torch.cdist(torch.from_numpy(a * scales), torch.from_numpy(b * scales))
        return self.signal * _apply_polynomial(torch.exp(-r), r, self.smoothness).numpy()

    def compute_negative_log_likelihood(
        self, x: Tensor, y: Tensor, effects: Tensor
    ) -> tuple[float, np.ndarray]:
        """−ln N(y; 0, kernel + noise + `effects`), for `x` (rows, coordinates).

        The gradient is in the logarithms of the noise, the signal, a factor on the covariance
        `effects` (rows, rows), and each length. Raises LinAlgError if rounding makes the sum
        indefinite.
        """
        x, smoothness = x / torch.from_numpy(self.lengths), self.smoothness
        r = _compute_distances(x, x, smoothness)
        decay = r.neg().exp_().mul_(self.signal)
        gram = _apply_polynomial(decay, r, smoothness)
        covariance = gram + effects
        covariance.diagonal().add_(self.noise)
        factor = torch.linalg.cholesky(covariance)
        inverse = torch.cholesky_inverse(factor).T  # symmetric; this makes it row-major
        weights = inverse @ y
        loss = float(y @ weights) / 2 + float(factor.diagonal().log().sum())
        by_entry = inverse.addr_(weights, weights, beta=0.5, alpha=-0.5)  # ∂loss/∂covariance
        # ∂gram/∂ln length = slopes · (that coordinate's difference)²
        if smoothness == 1:
            slopes = decay / r
        else:
            slopes = _apply_polynomial(decay, r, smoothness - 2) * (smoothness / (smoothness - 2))
        slopes.mul_(by_entry).fill_diagonal_(0)
        by_length = 2 * (x * (x * slopes.sum(1, keepdim=True) - slopes @ x)).sum(0)
        by_noise = self.noise * float(by_entry.trace())
        by_factor = [float(by_entry.ravel() @ part.ravel()) for part in (gram, effects)]
        gradient = np.array([by_noise, *by_factor, *by_length.numpy()])
        return loss + len(y) * math.log(2 * math.pi) / 2, gradient
