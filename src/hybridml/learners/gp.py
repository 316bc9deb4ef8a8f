"""A Gaussian process on the residual, with a Matérn kernel and a length scale for each input."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import minimize
from torch import Tensor

from hybridml.config.section import Count
from hybridml.kernels import iterate_row_chunks
from hybridml.learners.base import ScaledLearner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.capabilities import Capabilities
from hybridml.model.predictors import GaussianProcess
from hybridml.stats.matern import Kernel, compute_matern_kernel

MIN_NOISE_VARIANCE = 1e-6  # keeps the covariance invertible with near-duplicate rows
MIN_SIGNAL_VARIANCE = 1e-4
MIN_LENGTH_SCALE = 1e-3
PRIOR_STD = 3  # of each hyperparameter's logarithm
MAX_GROUPS = 300
REWEIGHTING_STEPS = 2
HUBER_DELTA = 1.5  # in median errors


class GpData(NamedTuple):
    """Scaled rows. `groups` is −1 for a row that shares no offset with others."""

    x: Tensor  # (rows, n)
    y: Tensor
    groups: Tensor

    def get_membership(self, chunk: slice = slice(None)) -> Tensor:
        """(groups, rows of the chunk): 1 where the row is in the group."""
        return (self.groups[self.groups >= 0].unique()[:, None] == self.groups[chunk]).double()


class GpSolution(NamedTuple):
    weights: Tensor  # (centres,)
    offsets: Tensor  # (rows,): the offset of each row's group
    errors: Tensor  # (rows,)


class GpLearner(ScaledLearner):
    """The posterior mean of a Gaussian process. conf/model/gp.yaml describes the fields."""

    smoothness: Literal[1, 3, 5]
    max_rows: Annotated[int, Field(ge=2)]
    tuning_rows: Annotated[int, Field(ge=2)]
    iterations: Count
    group_effects: bool
    robust: bool

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(smooth=self.smoothness > 1, printable=True)

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        """Tune hyperparameters per fold, and start the final fit from the best of them."""
        data = self.scale(task)
        rng = np.random.default_rng(task.seed)
        pools = [
            task.get_training_rows(k) for k in range(0 if task.folds is None else task.members)
        ]

        groups = encode_groups(task.clusters if self.group_effects else np.arange(len(data.y)))

        def sample_rows(pool: np.ndarray, max_count: int | None = None) -> GpData:
            rows = rng.permutation(pool)[:max_count]
            return GpData(data.x[rows], data.y[rows], groups[rows])

        def tune_on_rows(pool: np.ndarray, initial_points: Sequence[np.ndarray] = ()) -> np.ndarray:
            return self.tune_hyperparameters(
                sample_rows(pool, self.tuning_rows), initial_points, monitor
            )

        def fit_on_rows(pool: np.ndarray, log_params: np.ndarray) -> GaussianProcess:
            return self.compute_posterior(sample_rows(pool), log_params, monitor)

        fold_parameters = [tune_on_rows(pool) for pool in pools]
        out_of_fold = data.predict_out_of_fold(
            lambda fold: fit_on_rows(pools[fold], fold_parameters[fold])
        )
        all_rows = np.arange(len(data.y))
        return LearnerResult(
            data.create_corrector(fit_on_rows(all_rows, tune_on_rows(all_rows, fold_parameters))),
            out_of_fold,
        )

    def tune_hyperparameters(
        self, rows: GpData, initial_points: Sequence[np.ndarray], monitor: Monitor
    ) -> np.ndarray:
        """Maximise the marginal likelihood, under a weak log-normal prior around the start."""
        rows, input_count = rows._replace(y=rows.y - rows.y.mean()), rows.x.shape[1]
        start = np.log([0.1, 1, 0.03, *[input_count**0.5] * input_count])
        membership = rows.get_membership()
        same_group = membership.T @ membership

        def compute_loss(log_params: np.ndarray) -> tuple[float, np.ndarray]:
            monitor.check_time()
            noise, signal, group_variance, *lengths = values = decode_hyperparameters(log_params)
            kernel = Kernel(noise, signal, np.array(lengths), self.smoothness)
            try:
                loss, gradient = kernel.compute_negative_log_likelihood(
                    rows.x, rows.y, group_variance * same_group
                )
            except torch.linalg.LinAlgError:  # make the line search backtrack
                return 1e3, np.zeros_like(log_params)
            gradient *= np.exp(log_params) / values
            shift = (log_params - start) / PRIOR_STD
            gradient += shift / PRIOR_STD
            return (loss + shift @ shift / 2) / len(rows.y), gradient / len(rows.y)

        return minimize(
            compute_loss,
            min(initial_points, key=lambda point: compute_loss(point)[0], default=start),
            method="L-BFGS-B",
            jac=True,
            bounds=[(value - 12, value + 7) for value in start],
            options={"maxfun": self.iterations, "ftol": 1e-4},
        ).x

    def compute_posterior(
        self, rows: GpData, log_params: np.ndarray, monitor: Monitor
    ) -> GaussianProcess:
        """The posterior mean for a new group. Past `max_rows`, it has half that many centres."""
        values = torch.from_numpy(decode_hyperparameters(log_params))
        (noise, signal, group_variance), lengths = values[:3], values[3:].clone()
        mean, is_exact = rows.y.mean(), len(rows.y) <= self.max_rows
        rows = GpData(rows.x / lengths, rows.y - mean, rows.groups)
        centres = rows.x if is_exact else rows.x[: self.max_rows // 2]
        gram = compute_matern_kernel(centres, centres, self.smoothness)
        base_noise = (noise / signal).clamp(min=1e-9)
        noises = base_noise.expand(len(rows.y))
        for _ in range(1 + REWEIGHTING_STEPS * self.robust):
            monitor.check_time()
            if is_exact:
                solution = _solve_exact(gram, rows, noises, group_variance / signal)
            else:
                basis = partial(compute_matern_kernel, centres, smoothness=self.smoothness)
                solution = _solve_sparse(
                    gram, basis, rows, noises, group_variance / signal, monitor
                )
            # Huber weights: scale a row's noise variance with its absolute error.
            absolute_errors = solution.errors.abs()
            noises = base_noise * (
                absolute_errors / (HUBER_DELTA * absolute_errors.median() + 1e-12)
            ).clamp(min=1)
        if rows.groups.max() >= 0:
            # Use the median, since one outlying group would bias the shared mean.
            mean = mean + (solution.offsets + solution.errors).median()
        return GaussianProcess(self.smoothness, lengths, centres.clone(), solution.weights, mean)


def encode_groups(labels: np.ndarray) -> Tensor:
    """Indices from 0 for the `MAX_GROUPS` largest groups with several rows, and otherwise −1."""
    _, inverse, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    return torch.from_numpy(np.where((sizes > 1) & (ranks < MAX_GROUPS), ranks, -1)[inverse])


def decode_hyperparameters(log_params: np.ndarray) -> np.ndarray:
    """The variances of the noise, the signal and a group's offset, and then the length scales."""
    floors = [MIN_NOISE_VARIANCE, MIN_SIGNAL_VARIANCE, 0, *[MIN_LENGTH_SCALE] * len(log_params[3:])]
    return np.asarray(np.exp(log_params) + floors)


def _solve_exact(gram: Tensor, rows: GpData, noises: Tensor, group_variance: Tensor) -> GpSolution:
    membership = rows.get_membership()
    covariance = gram.addmm(group_variance * membership.T, membership)
    covariance.diagonal().add_(noises)
    weights = torch.linalg.solve(covariance, rows.y)  # tolerates rounding, unlike Cholesky
    return GpSolution(
        weights, group_variance * (membership @ weights) @ membership, noises * weights
    )


def _solve_sparse(
    gram: Tensor,
    basis: Callable[[Tensor], Tensor],
    rows: GpData,
    noises: Tensor,
    group_variance: Tensor,
    monitor: Monitor,
) -> GpSolution:
    """The subset-of-regressors solution, accumulated in chunks so that cost is linear in rows."""

    def iterate_design_chunks() -> Iterator[tuple[slice, Tensor]]:
        for chunk in iterate_row_chunks(len(rows.y)):
            monitor.check_time()
            yield chunk, torch.cat([basis(rows.x[chunk]), rows.get_membership(chunk)])

    centre_count, group_count = len(gram), len(rows.get_membership(slice(0)))
    normal_matrix = torch.block_diag(
        gram, torch.eye(group_count, dtype=gram.dtype) / group_variance
    )
    rhs = torch.zeros_like(normal_matrix[0])
    for chunk, design in iterate_design_chunks():
        weighted = design / noises[chunk]
        normal_matrix.addmm_(weighted, design.T)
        rhs.addmv_(weighted, rows.y[chunk])
    normal_matrix.diagonal().add_(1e-12 * normal_matrix.diagonal().max())
    solution = torch.linalg.solve(normal_matrix, rhs)
    parts = [
        (solution @ design, solution[centre_count:] @ design[centre_count:])
        for _, design in iterate_design_chunks()
    ]
    fitted, offsets = map(torch.cat, zip(*parts, strict=True))
    return GpSolution(solution[:centre_count], offsets, rows.y - fitted)
