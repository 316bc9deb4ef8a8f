"""Eliminates the parameters of run scope from a least-squares step, in time linear in the runs."""

from dataclasses import dataclass

import numpy as np

from hybridml.estimation.equations.objective import Misfit


@dataclass(frozen=True)
class ReducedMisfit:
    """The linearized problem in the shared parameters, with the shifts at their optimum.

    `jacobian.T @ jacobian` is the Schur complement. A step p of the shared parameters goes with
    the step `shift_step + coupling @ p` of the shifts.
    """

    residuals: np.ndarray
    jacobian: np.ndarray
    shift_step: np.ndarray  # (runs, run parameters)
    coupling: np.ndarray  # (runs, run parameters, parameters)
    log_determinant: float  # of the normal matrix of the free shifts


def eliminate_shifts(misfit: Misfit, run_indices: np.ndarray, is_free: np.ndarray) -> ReducedMisfit:
    """`run_indices` (cells,) ascends, and `is_free` is (runs, run parameters)."""
    solution = np.zeros((*is_free.shape, 1 + misfit.jacobian.shape[1]))
    if not is_free.any():
        return ReducedMisfit(
            misfit.residuals, misfit.jacobian, solution[..., 0], solution[..., 1:], 0.0
        )
    local, count = misfit.run_jacobian * is_free[run_indices], len(run_indices)
    shared = np.ascontiguousarray(np.c_[misfit.residuals, misfit.jacobian])
    weights = misfit.run_weights
    blocks = sum_by_run(local[:, :, None] * local[:, None], run_indices, len(is_free))
    products = sum_by_run(local[:, :, None] * shared[:count, None], run_indices, len(is_free))
    if weights is not None:
        prior_rows = shared[-is_free.size :].reshape(solution.shape)  # a view
        products += weights[:, None] * prior_rows
    inverses = invert_blocks(blocks, 0 if weights is None else weights**2)
    solution = -inverses @ products
    shared[:count] += np.einsum("ci,cip->cp", local, solution[run_indices])
    if weights is not None:
        prior_rows += weights[:, None] * solution
    log_determinant = -float(np.linalg.slogdet(inverses)[1].sum())
    return ReducedMisfit(
        shared[:, 0], shared[:, 1:], solution[..., 0], solution[..., 1:], log_determinant
    )


def sum_by_run(values: np.ndarray, run_indices: np.ndarray, run_count: int) -> np.ndarray:
    """(cells, ...) → (runs, ...), for ascending `run_indices`."""
    edges = np.flatnonzero(np.diff(run_indices, prepend=-1))
    sums = np.zeros((run_count, *values.shape[1:]))
    sums[run_indices[edges]] = np.add.reduceat(values, edges)
    return sums


def invert_blocks(blocks: np.ndarray, precisions: np.ndarray | float) -> np.ndarray:
    """The inverses of normal matrices (runs, n, n), with `precisions` (n,) on their diagonals."""
    blocks = blocks.copy()
    diagonal = np.einsum("rii->ri", blocks)  # a view
    diagonal += precisions
    diagonal += np.where(diagonal > 0, 1e-10 * diagonal, 1)  # makes each block regular
    return np.linalg.inv(blocks)
