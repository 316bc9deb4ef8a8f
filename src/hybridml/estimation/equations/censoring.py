"""The likelihood of a result that gives only a limit: Φ(−violation), as in Tobit regression.

A violation is how far a prediction lies on the wrong side of its limit, and is negative otherwise.
"""

import numpy as np
from scipy.special import erfcx

NEWTON_STEPS = 6


def compute_derivatives(violations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and second derivatives of −log Φ(−violation), for violations in noise units."""
    slopes = np.sqrt(2 / np.pi) / erfcx(violations / np.sqrt(2))
    curvatures = np.where(violations > 1e3, 1, slopes * (slopes - violations))
    return slopes, np.maximum(curvatures, 1e-300)


def estimate_variances(
    mean_squares: np.ndarray, counts: np.ndarray, violations: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """The noise variances of maximum likelihood, from the uncensored errors and the limits.

    `mean_squares` and `counts` are of the uncensored errors of each variance group, and `groups`
    holds that of each violation. The log likelihood is concave in 1 / σ, so Newton steps converge.
    """
    counts = np.maximum(counts, 1)

    def compute_means(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(groups, values, len(counts)) / counts)

    precisions = (mean_squares + compute_means(violations.clip(0) ** 2)) ** -0.5
    for _ in range(NEWTON_STEPS):
        slopes, curvatures = compute_derivatives(violations * precisions[groups])
        gradients = 1 / precisions - mean_squares * precisions - compute_means(violations * slopes)
        hessians = precisions**-2 + mean_squares + compute_means(violations**2 * curvatures)
        precisions = np.maximum(precisions + gradients / hessians, precisions / 4)
    return np.asarray(precisions**-2)
