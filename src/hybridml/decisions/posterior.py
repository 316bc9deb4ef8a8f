"""The uncertainty of a model apart from the noise, whatever its residual learner is.

    target = physics + slopes · weights + size · (discrepancy + noise)

The weights are the errors of the constants and of the learned terms, and all targets share them.
Each target's discrepancy is a Gaussian process. Both are conditioned on the training cases.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hybridml.kernels import CHUNK_ROWS
from hybridml.stats.matern import Kernel


class Sites(NamedTuple):
    """Rows at which the posterior is evaluated. Each array starts with the axes (cases, rows)."""

    coordinates: np.ndarray  # (..., coordinates)
    base: np.ndarray  # (..., quantities): the prior mean
    sizes: np.ndarray  # (..., targets): the unit of the discrepancy and of the noise
    slopes: np.ndarray  # (..., quantities, weights), for standard normal weights

    def take(self, index: object) -> "Sites":
        return Sites(*(array[index] for array in self))  # type: ignore[call-overload]

    def split_rows(self) -> "Sites":
        """Each row as its own case."""
        count = self.base.shape[0] * self.base.shape[1]
        return Sites(*(array.reshape(count, 1, *array.shape[2:]) for array in self))


@dataclass(frozen=True)
class Evidence:
    """The measurements of one target, in units of their `Sites.sizes`."""

    kernel: Kernel
    coordinates: np.ndarray  # (rows, coordinates)
    whitening: np.ndarray  # (rows, rows): the inverse of the Cholesky factor of their covariance
    whitened: np.ndarray  # (rows, 1 + weights): that times the prior mean's errors and the slopes

    @classmethod
    def create(cls, kernel: Kernel, x: np.ndarray, columns: np.ndarray) -> Self:
        return cls(kernel, x[:0], np.empty((0, 0)), columns[:0]).extend(x, columns)

    def extend(self, x: np.ndarray, columns: np.ndarray, count: float = 1) -> Self:
        """With `count` measurements at each of `x`. `columns` become rows of `whitened`."""
        from scipy.linalg.lapack import dtrtri

        kernel, projections = self.kernel, self.project(x)
        remaining = (
            kernel(x, x) - projections @ projections.T + kernel.noise / count * np.eye(len(x))
        )
        corner = dtrtri(np.linalg.cholesky(remaining), lower=True)[0]
        whitening = np.pad(self.whitening, (0, len(x)))
        whitening[-len(x) :] = np.hstack([-corner @ (projections @ self.whitening), corner])
        whitened = np.vstack([self.whitened, corner @ (columns - projections @ self.whitened)])
        return type(self)(kernel, np.vstack([self.coordinates, x]), whitening, whitened)

    def project(self, x: np.ndarray) -> np.ndarray:
        """(points, rows): the whitened covariances of `x` (points, coordinates) with the rows."""
        from scipy.linalg.blas import dtrmm

        covariances = self.kernel(x, self.coordinates)
        if not covariances.size:
            return covariances
        return np.asarray(dtrmm(1, self.whitening.T, covariances.T, trans_a=1, overwrite_b=1).T)


@dataclass(frozen=True)
class Posterior:
    """Rasmussen and Williams (2006), section 2.7: explicit basis functions beside a GP."""

    evidence: list[Evidence]  # for each target

    @cached_property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights' mean, and a factor F of their covariance F Fᵀ."""
        columns = np.vstack([target.whitened for target in self.evidence])
        errors, slopes, identity = columns[:, 0], columns[:, 1:], np.eye(columns.shape[1] - 1)
        # QR keeps the precision that the normal equations of correlated constants would lose.
        factor = np.linalg.inv(np.linalg.qr(np.vstack([slopes, identity]), "r"))
        return factor @ ((slopes @ factor).T @ errors), factor

    def predict(self, sites: Sites) -> tuple[np.ndarray, np.ndarray]:
        """The means (cases, rows, quantities), and each case's covariance.

        That is (cases, quantities · rows, quantities · rows), one quantity after another.
        """
        step = max(CHUNK_ROWS // sites.base.shape[1], 1)
        chunks = (sites.take(slice(k, k + step)) for k in range(0, len(sites.base), step))
        means, covariances = zip(*map(self._predict_chunk, chunks), strict=True)
        return np.concatenate(means), np.concatenate(covariances)

    def _predict_chunk(self, sites: Sites) -> tuple[np.ndarray, np.ndarray]:
        (case_count, row_count, quantity_count), x = sites.base.shape, sites.coordinates
        means, slopes = sites.base.copy(), sites.slopes.copy()
        covariances = np.zeros((case_count, *[quantity_count * row_count] * 2))
        for index, target in enumerate(self.evidence):
            if not target.kernel.signal:
                continue
            flat, sizes = x.reshape(case_count * row_count, -1), sites.sizes[..., index, None]
            projections = target.project(flat).reshape(case_count, row_count, -1)
            explained = sizes * (projections @ target.whitened)
            means[..., index] += explained[..., 0]
            slopes[..., index, :] -= explained[..., 1:]
            block = slice(index * row_count, (index + 1) * row_count)
            remaining = target.kernel(x, x) - projections @ projections.mT
            covariances[:, block, block] = sizes * remaining * sizes.mT
        mean, factor = self.weights
        loadings = (slopes @ factor).swapaxes(1, 2).reshape(*covariances.shape[:2], len(mean))
        return means + slopes @ mean, covariances + loadings @ loadings.mT

    def compute_information(self, sites: Sites, counts: np.ndarray) -> np.ndarray:
        """(cases,): the entropy in nats that measuring every target of a case would remove.

        `counts` (cases,) is the number of measurements for which each of a case's rows stands.
        """
        noises = np.array([target.kernel.noise for target in self.evidence])
        deviations = (sites.sizes * np.sqrt(noises / counts[:, None, None])).mT
        deviations = deviations.reshape(len(counts), -1, 1)
        count = deviations.shape[1]
        ratios = self.predict(sites)[1][:, :count, :count] / deviations / deviations.mT
        return np.asarray(np.linalg.slogdet(np.eye(count) + ratios)[1] / 2)

    def condition(self, case: Sites, count: float) -> Self:
        """After `count` measurements on each row of one case, which confirm the present mean."""
        means, (x, base, sizes, slopes) = self.predict(case)[0][0], case.take(0)
        evidence = []
        for index, target in enumerate(self.evidence):
            errors = means[:, index] - base[:, index]
            columns = np.column_stack([errors, slopes[:, index]]) / sizes[:, [index]]
            evidence.append(target.extend(x, columns, count))
        return replace(self, evidence=evidence)


def compute_principal_steps(covariances: np.ndarray) -> np.ndarray:
    """(cases, n, n) → (axes, cases, n): one standard deviation along each principal axis."""
    variances, axes = np.linalg.eigh(covariances)
    return np.asarray(axes * np.sqrt(variances.clip(0))[:, None]).transpose(2, 0, 1)
