"""Fits a model's uncertainty to its out-of-fold errors."""

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from torch import Tensor

from hybridml.data.scaling import compute_centre_and_spread
from hybridml.learners.task import Task
from hybridml.model.uncertainty import Uncertainty, compute_ramp_basis
from hybridml.stats.sampling import subsample_evenly

SAMPLE_ROWS = 10_000
QUANTILE_COUNT = 500
SEGMENT_COUNT = 6
SPARSE_ROWS = 30  # a region with fewer rows gets no more weight for that
PENALTIES = (1e4, 30, 10, 3)  # ridge strengths for the error's size, before division by the rows


def compute_signed_errors(truth: Tensor, prediction: Tensor, ratio: bool) -> Tensor:
    return (truth / prediction).log() if ratio else truth - prediction


def compute_error_quantiles(out_of_fold: pd.DataFrame, ratio: bool) -> Tensor:
    """Evenly spaced quantiles of the mechanism's errors, or without a mechanism, a constant's."""
    truth, mechanism = torch.tensor(out_of_fold[["truth", "mechanism"]].to_numpy()).T
    errors = compute_signed_errors(truth, mechanism, ratio).nan_to_num(0, 0, 0).sort().values
    return errors[subsample_evenly(np.arange(len(errors)), QUANTILE_COUNT)]


def fit_relation_slopes(task: Task) -> Tensor | None:
    """The least-squares slopes (k,) of the residual along the domain's relations, if it has any."""
    domain = task.domain
    if domain is None or domain.relations is None:
        return None
    coordinates = domain.to_coordinates(domain.stack_inputs(task.features, task.values))
    residual = compute_signed_errors(task.truth, task.compute_baseline(), task.ratio)
    deviations = domain.compute_relation_deviations(coordinates)
    return torch.linalg.pinv(deviations) @ (residual - residual.mean())


def predict_leave_one_out(
    task: Task, hybrid: np.ndarray, mechanism: np.ndarray, physics: pd.DataFrame
) -> pd.DataFrame:
    """Each training error over 1 − leverage, as in a linear model, added to its measurement."""
    truth, factors = task.truth.numpy(), 1 / (1 - physics["leverage"].to_numpy())
    return pd.DataFrame(
        {
            name: truth * np.abs(x / truth) ** factors
            if task.ratio
            else truth + (x - truth) * factors
            for name, x in {"hybrid": hybrid, "mechanism": mechanism}.items()
        }
    )


def fit_uncertainty(
    task: Task, mechanism: Tensor, out_of_fold: Tensor, level: float, times: np.ndarray | None
) -> Uncertainty:
    """Model the errors' size, and score each error against a model that never saw it."""
    domain = task.domain
    assert task.folds is not None and domain is not None
    is_scored = compute_signed_errors(task.truth, out_of_fold, task.ratio).isfinite()
    rows = subsample_evenly(np.flatnonzero(is_scored), SAMPLE_ROWS)
    prediction, mechanism = out_of_fold[rows], mechanism[rows]
    errors = compute_signed_errors(task.truth[rows], prediction, task.ratio)
    typical = errors.abs().mean() if errors.any() else torch.ones((), dtype=torch.float64)
    moments = [
        compute_centre_and_spread(x.numpy()) for x in (prediction, (prediction - mechanism).abs())
    ]
    centre, spread = torch.tensor(moments, dtype=torch.float64).T
    empty = torch.empty(0)
    uncertainty = Uncertainty(task.ratio, centre, spread, empty, empty, typical, empty)
    if times is not None:
        uncertainty.times = torch.from_numpy(times[rows])
    elif len(np.unique(task.clusters[rows])) < len(rows):
        uncertainty.groups = torch.from_numpy(task.clusters[rows]).int()

    values = {name: column[rows] for name, column in task.values.items()}
    coordinates = domain.to_coordinates(domain.stack_inputs(task.features[rows], values))
    covariates = uncertainty.stack_covariates(coordinates, mechanism, prediction)
    # Knots halfway between equal counts and equal widths suit both dense and sparse regions.
    fractions = torch.linspace(0, 1, SEGMENT_COUNT + 1, dtype=torch.float64)
    even = covariates.amin(0)[:, None].lerp(covariates.amax(0)[:, None], fractions)
    uncertainty.knots = 0.75 * covariates.quantile(fractions, dim=0).T + 0.25 * even
    basis = compute_ramp_basis(covariates, uncertainty.knots).numpy()
    sizes = (errors.abs() / typical).numpy()

    folds = task.folds.scored_by[rows]
    weights = _compute_sparsity_weights(covariates.numpy())
    trials = {p: _predict_sizes_out_of_fold(basis, sizes, weights, folds, p) for p in PENALTIES}
    penalty = min(trials, key=lambda p: _compute_winkler_score(sizes, trials[p], level))
    coefficients, intercept = _fit_size_model(basis, sizes, weights, penalty)
    uncertainty.coefficients = torch.from_numpy(coefficients)
    uncertainty.typical_error = typical * float(np.exp(intercept))
    uncertainty.scores = (errors / typical / torch.from_numpy(trials[penalty])).float()
    return uncertainty


def _compute_sparsity_weights(covariates: np.ndarray) -> np.ndarray:
    """Weights (rows,) that are larger in a sparse third of any range, to offset the ridge."""
    thirds = (pd.cut(column, 3, labels=False) for column in covariates.T)
    return np.min([np.bincount(third)[third] for third in thirds], 0).clip(SPARSE_ROWS) ** -0.5


def _fit_size_model(
    basis: np.ndarray, sizes: np.ndarray, weights: np.ndarray, penalty: float
) -> tuple[np.ndarray, float]:
    """The coefficients and the intercept of a gamma regression with a log link and a ridge.

    It equals scikit-learn's `GammaRegressor`, whose checks cost more than a small fit.
    """
    sizes, weights, ridge = sizes + 0.01, weights / weights.sum(), penalty / len(sizes)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = parameters[:-1]
        logarithms = basis @ coefficients + parameters[-1]
        ratios = sizes * np.exp(-logarithms)
        slopes = weights * (1 - ratios)
        loss = weights @ (logarithms + ratios) + ridge * coefficients @ coefficients / 2
        return loss, np.append(slopes @ basis + ridge * coefficients, slopes.sum())

    # An unconverged fit only makes the widths less adaptive; their level is conformal.
    options = {"maxiter": 50, "maxls": 50, "gtol": 1e-3, "ftol": 1e-14}
    start = np.append(np.zeros(basis.shape[1]), np.log(weights @ sizes))
    parameters = minimize(compute_loss, start, method="L-BFGS-B", jac=True, options=options).x
    return parameters[:-1], float(parameters[-1])


def _predict_sizes_out_of_fold(
    basis: np.ndarray, sizes: np.ndarray, weights: np.ndarray, folds: np.ndarray, penalty: float
) -> np.ndarray:
    expected = np.ones(len(sizes))
    for fold in np.unique(folds):
        if not (scored := folds == fold).all():
            training = basis[~scored], sizes[~scored], weights[~scored]
            coefficients, intercept = _fit_size_model(*training, penalty)
            expected[scored] = np.exp(basis[scored] @ coefficients + intercept)
    return expected


def _compute_winkler_score(sizes: np.ndarray, expected: np.ndarray, level: float) -> float:
    """Winkler's score: the width, plus a penalty for each miss."""
    half_width = np.quantile(sizes / expected, level) * expected
    return float((half_width + (sizes - half_width).clip(0) / (1 - level)).mean())
