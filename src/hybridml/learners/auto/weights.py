"""The weights with which `auto` blends its candidates."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, minimize
from scipy.special import huber

from hybridml.stats.sampling import subsample_evenly

MAX_BLEND_ROWS = 20_000
PRIOR_ROWS = 300  # the strength of the penalty towards equal weights, in rows
HUBER_DELTA = 0.3  # relative to the best MAE; smooths the loss to reduce the weights' variance
MIN_WEIGHT = 0.02  # smaller weights are set to 0, to save prediction time and file size


def fit_blend_weights(errors: np.ndarray) -> np.ndarray:
    """Non-negative weights (k,) with sum 1 that minimise the MAE of errors (rows, k) · weights.

    On few rows the optimum overfits. An L2 penalty, which decays as 1 / rows, therefore spreads the
    weights over the candidates whose individual MAE is near the best.
    """
    errors = errors[subsample_evenly(np.arange(len(errors)), MAX_BLEND_ROWS)]
    maes = np.abs(errors).mean(0)
    if maes.min() == 0:
        return np.eye(len(maes))[maes.argmin()]
    maes = np.minimum(maes / maes.min(), 100)
    penalties = maes**4 * PRIOR_ROWS / len(errors) / 2
    errors = errors / np.abs(errors).mean(0).min()
    # The penalties span decades, so each weight is rescaled to condition the problem.
    scales = (1 + penalties) ** -0.5

    def compute_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scales * point
        blend_errors = errors @ weights
        loss = huber(HUBER_DELTA, blend_errors).mean() / HUBER_DELTA + penalties @ weights**2
        slopes = (blend_errors / HUBER_DELTA).clip(-1, 1)
        gradient = slopes @ errors / len(errors) + 2 * penalties * weights
        return loss, scales * gradient

    start = scales / (scales @ scales)
    sum_constraint = LinearConstraint(scales, 1, 1)
    result = minimize(
        compute_loss, start, jac=True, method="SLSQP", bounds=Bounds(0), constraints=sum_constraint
    )
    weights = scales * result.x
    weights[weights < min(MIN_WEIGHT, weights.max())] = 0
    return weights / weights.sum()
