"""The priors of a discrepancy's kernel, in units of that discrepancy's spread, and their mode."""

import numpy as np
import torch

from hybridml.stats.matern import Kernel
from hybridml.stats.sampling import subsample_evenly

TUNING_ROW_COUNT = 200
# The log-normal priors. Few rows cannot determine a length for each input without them.
NOISE_PRIOR, SIGNAL_PRIOR = (np.log(0.02), 2.0), (1.0, 1.0)  # of the variances: mean and spread
# In ranges. Distances grow with √dimensions, and a column's labels count as up to this many.
LENGTH_PER_ROOT_DIMENSION, LENGTH_SPREAD, MAX_LABEL_DIMENSIONS = 0.4, 0.75, 12
MAX_BASIS_SIZE = 30.0  # a larger prior is as good as flat, and would only cost precision


def fit_kernel(x: np.ndarray, owners: np.ndarray, basis: np.ndarray, errors: np.ndarray) -> Kernel:
    """The mode of the hyperparameters' posterior.

    `x` is (rows, coordinates), and coordinates with the same entry in `owners` share a length.
    The `errors` (rows,) also include `basis` (rows, directions) times standard normal weights.
    """
    from scipy.optimize import minimize

    rows = subsample_evenly(np.arange(len(x)), TUNING_ROW_COUNT)
    directions, sizes, _ = np.linalg.svd(basis[rows], full_matrices=False)
    directions = directions * sizes.clip(max=MAX_BASIS_SIZE * np.sqrt(len(rows)))
    tensors = list(map(torch.from_numpy, (x[rows], errors[rows], directions @ directions.T)))
    dimensions = np.bincount(owners).clip(max=MAX_LABEL_DIMENSIONS)
    length = LENGTH_PER_ROOT_DIMENSION * np.sqrt(max(dimensions.sum(), 1))
    length_priors = [(np.log(length), LENGTH_SPREAD)] * len(dimensions)
    centres, spreads = np.transpose([NOISE_PRIOR, SIGNAL_PRIOR, *length_priors])

    def create_kernel(logarithms: np.ndarray) -> Kernel:
        values = np.exp(logarithms)
        return Kernel(values[0], values[1], values[2:][owners])

    def compute_loss(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = create_kernel(logarithms).compute_negative_log_likelihood(*tensors)
        gradient = np.append(gradient[:2], np.bincount(owners, gradient[3:]))
        shifts = (logarithms - centres) / spreads
        return loss + shifts @ shifts / 2, gradient + shifts / spreads

    bounds = np.column_stack([centres - 5 * spreads, centres + 5 * spreads])
    options = {"maxfun": 60, "ftol": 1e-5}
    result = minimize(compute_loss, centres, jac=True, bounds=bounds, options=options)
    return create_kernel(result.x)
