"""Fits a `Posterior` to a model's training cases, and maps other cases to its `Sites`."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridml.data.scaling import needs_log_transform
from hybridml.decisions.cases import Cases, Columns
from hybridml.decisions.goal import Goal
from hybridml.decisions.posterior import Evidence, Posterior, Sites
from hybridml.decisions.priors import fit_kernel
from hybridml.decisions.simulator import LinearResponse
from hybridml.decisions.tables import get_observations
from hybridml.errors import InputError
from hybridml.stats.matern import Kernel
from hybridml.stats.noise import MIN_DEVIANCE_GAIN, fit_noise_floor

MAX_EVIDENCE_ROWS = 1_000
CONSTANT_PRIOR = 30.0  # in `constant_scales`, which is nearly flat
# The prior spread of a label's own effect. The larger one has each label tried once early, which
# is affordable only if there are few.
LABEL_SPREAD, UNTRIED_LABEL_SPREAD, MAX_SCREENED_LABELS = 0.8, 5.0, 30
MAX_COORDINATE = 1e3  # in ranges


class ErrorScale(NamedTuple):
    """The errors of a target's physics are offset + spread · hypot(physics, floor) · N(0, 1)."""

    floor: float  # infinite for additive errors
    offset: float = 0.0
    spread: float = 1.0

    def get_shape(self, base: np.ndarray) -> np.ndarray:
        return np.hypot(base / self.floor, 1)


class Surrogate:
    """`reference` holds cases like those to be asked about, which set the coordinates' ranges.

    `linearization` is theirs. Without `has_discrepancy` the equations are taken to be exact, but
    for their constants.
    """

    def __init__(
        self,
        goal: Goal,
        reference: Cases,
        linearization: LinearResponse,
        has_discrepancy: bool = True,
    ) -> None:
        self.goal, self.has_discrepancy = goal, has_discrepancy
        simulator, observations = goal.simulator, get_observations(goal.simulator)
        cases, measured = observations.cases, observations.measured.numpy()
        training = simulator.linearize(cases, goal.term_names)
        covariates = [_collect_covariates(x, len(measured.T)) for x in (training, linearization)]
        self._axes = {
            name: axis
            for name in covariates[0]
            if (axis := _fit_axis(np.concatenate([x[name] for x in covariates])))
        }
        self._levels = {
            column: pd.unique(np.concatenate([cases.columns[column], reference.columns[column]]))
            for column in simulator.levels
        }
        self._label_spreads = [
            np.where(
                pd.Index(levels).isin(cases.columns[column]) | (len(levels) > MAX_SCREENED_LABELS),
                LABEL_SPREAD,
                UNTRIED_LABEL_SPREAD,
            )
            for column, levels in self._levels.items()
        ]
        widths = [1] * len(self._axes) + [len(levels) for levels in self._levels.values()]
        owners = np.arange(len(widths)).repeat(widths)

        base = training.base[:, : len(measured.T)]
        is_usable = np.isfinite(measured - base) & training.is_new
        sigma = measured * np.nan if observations.sigma is None else observations.sigma.numpy()
        self._scales = []
        for index, (target, mask) in enumerate(zip(goal.quantities, is_usable.T, strict=False)):
            if not mask.any():
                raise InputError(f"the model keeps no usable measurement of '{target}'")
            arrays = (x[mask, index] for x in (base, measured, sigma))
            self._scales.append(self._fit_scale(index, *arrays))
        sites, evidence = self.create_sites(cases, training), []
        for index, mask in enumerate(is_usable.T):
            rows = np.flatnonzero(mask)
            rows = rows[:: -(-len(rows) // MAX_EVIDENCE_ROWS)]
            x, prior_mean, sizes, slopes = sites.take(rows)
            errors = measured[rows, index] - prior_mean[:, index]
            columns = np.column_stack([errors, slopes[:, index]]) / sizes[:, [index]]
            kernel = Kernel(1.0, 0.0, np.ones(len(owners)))
            if has_discrepancy:
                kernel = fit_kernel(x, owners, columns[:, 1:], columns[:, 0])
            evidence.append(Evidence.create(kernel, x, columns))
        self.posterior = Posterior(evidence)

    def _fit_scale(
        self, index: int, base: np.ndarray, measured: np.ndarray, sigma: np.ndarray
    ) -> ErrorScale:
        """Known standard deviations, or else the errors, tell how errors grow with the physics."""
        simulator, errors = self.goal.simulator, measured - base
        magnitude = float(measured.std() or np.abs(measured).max() or 1)
        is_known = bool(np.isfinite(sigma).all())
        floor, _, gain = fit_noise_floor(sigma if is_known else errors, base / magnitude)
        is_relative = gain > (0 if is_known else MIN_DEVIANCE_GAIN)
        scale = ErrorScale(floor * magnitude if is_relative else np.inf)
        if simulator.is_ratio[index]:
            scale = ErrorScale(1e-3 * float(np.abs(measured).min() or magnitude))
        shape = scale.get_shape(base)
        offset = float((errors / shape).mean()) * self.has_discrepancy
        freedom = max(len(base) - max(len(simulator.constants), self.has_discrepancy), 1)
        spread = np.sqrt(np.square(errors / shape - offset).sum() / freedom)
        return ErrorScale(scale.floor, offset, max(spread, 1e-6 * magnitude / shape.mean()))

    def create_sites(self, cases: Cases, linearization: LinearResponse) -> Sites:
        """With one leading axis, of the rows. A row that the physics cannot solve gets zeros."""
        simulator, target_count = self.goal.simulator, len(self._scales)
        covariates = _collect_covariates(linearization, target_count)
        coordinates = {name: axis.scale(covariates[name]) for name, axis in self._axes.items()}
        one_hot = [cases.columns[c][:, None] == levels for c, levels in self._levels.items()]
        label_effects = list(map(np.multiply, one_hot, self._label_spreads))
        base, slopes = (
            np.nan_to_num(x, posinf=0, neginf=0) for x in (linearization.base, linearization.slopes)
        )
        slopes[..., : len(simulator.constants)] *= CONSTANT_PRIOR * simulator.constant_scales
        sizes, blocks = np.empty((len(base), target_count)), [slopes]
        for index, scale in enumerate(self._scales):
            shape = scale.get_shape(base[:, index])
            base[:, index] += scale.offset * shape
            sizes[:, index] = scale.spread * shape
            if self.has_discrepancy:  # it may shift the physics, scale it, and shift it by label
                physics = coordinates.get(f"(physics {index})", np.zeros(len(base)))
                trends = np.column_stack([np.ones(len(base)), 3 * physics, *label_effects])
                blocks.append(np.zeros((*base.shape, trends.shape[1])))
                blocks[-1][:, index] = sizes[:, [index]] * trends
        columns = [*coordinates.values(), *(x / np.sqrt(2) for x in one_hot)]
        x = np.column_stack([np.empty((len(base), 0)), *columns])
        return Sites(x, base, sizes, np.concatenate(blocks, 2))


class Axis(NamedTuple):
    """Maps a covariate's range to −0.5 to 0.5."""

    low: float
    high: float
    is_logarithmic: bool

    def scale(self, values: np.ndarray) -> np.ndarray:
        ends = np.array([self.low, self.high])
        if self.is_logarithmic:
            ends, values = np.log(ends), np.log(values.clip(1e-300))
        scaled = np.nan_to_num((values - ends.mean()) / np.ptp(ends))
        return np.asarray(scaled.clip(-MAX_COORDINATE, MAX_COORDINATE))


def _fit_axis(values: np.ndarray) -> Axis | None:
    """None for a constant."""
    values = values[np.isfinite(values)]
    if not len(values) or not np.ptp(values):
        return None
    return Axis(values.min(), values.max(), needs_log_transform(values))


def _collect_covariates(linearization: LinearResponse, target_count: int) -> Columns:
    physics = {f"(physics {k})": linearization.base[:, k] for k in range(target_count)}
    return linearization.covariates | physics
