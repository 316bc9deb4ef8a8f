"""Feedback: corrects a static prediction with the measurements that have become known.

Several recursive regressions run side by side, from a filtered bias to a regression on lagged
inputs and past measurements. Each is weighted by a negative power of its recent error.
The target is standardized, and may first be compressed as asinh(target / knee). That is a
logarithm well above the knee, and is still defined at zero.
This module holds what training determines, and `kernels/online/feedback.py` the arithmetic.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hybridml.kernels.online.feedback import FIRST_CANDIDATE_OUTPUT, advance_feedback
from hybridml.kernels.online.records import FIRST_REGRESSOR, FeedbackParameters, FeedbackState
from hybridml.kernels.online.regression import DEFERRED_COUNT
from hybridml.kernels.online.screening import PAST_REGRESSOR_COUNT
from hybridml.kernels.online.step import Step
from hybridml.parts import Part

INITIAL_CAPACITY = 4  # of the ring buffers
KEY_TOLERANCE = 1e-14  # relative to the largest key; a sum's rounding depends on its order


class Regression(Part, tag="regression"):
    """One recursive regression of the residual, and its state at the end of training."""

    label: str
    on_static: bool  # it corrects the static prediction, and not the mechanism
    columns: Tensor
    prior: Tensor
    drift: Tensor
    forgetting: float
    weights: Tensor
    covariance: Tensor
    noise: Tensor


class RegressorLayout(NamedTuple):
    """The column indices of each kind of regressor. The intercept is column 0."""

    offsets: range
    inputs: range
    curves: range  # fixed random tanh units of the inputs, as nonlinear regressors
    past_values: range  # measurements minus the mechanism
    past_residuals: range  # measurements minus the static prediction

    @classmethod
    def from_counts(cls, input_count: int, unit_count: int) -> "RegressorLayout":
        ends = np.cumsum(
            [1, 2, input_count, unit_count, PAST_REGRESSOR_COUNT, PAST_REGRESSOR_COUNT]
        ).tolist()
        return cls(*map(range, ends, ends[1:]))


class FeedbackFilter(Part, tag="feedback"):
    """The regressions and their scales. The first regression is the static prediction itself."""

    delay: float  # in the unit of `FeedbackRows.position`
    spacing: float  # the typical number of training steps between measurements
    usual_age: float  # in training steps; the latest measurement is seldom older
    knee: float | None
    has_mechanism: bool
    target_scale: Tensor  # centre, spread, and the lowest and highest standardised prediction
    input_scale: Tensor  # (4, inputs): likewise, with the limits in the user's units
    curves: Tensor  # (present inputs + 1, tanh units): their weights, and then their biases
    regressions: Sequence[Regression]
    forecast_errors: Tensor
    errors: Tensor  # (4, regressions): running errors for the blend and the width, and counts
    static_error: float
    width_rate: float  # the step of the adaptive conformal update

    def __post_init__(self) -> None:
        self._layout = RegressorLayout.from_counts(self.input_scale.shape[1], self.curves.shape[1])
        self._first_candidate = FIRST_REGRESSOR + self._layout.past_residuals.stop
        self._record_size = self._first_candidate + len(self.regressions)
        self._sizes = [len(regression.columns) for regression in self.regressions]

    def create_step(self, band: Sequence[float], training_keys: np.ndarray, horizon: int) -> Step:
        """The arguments are as in `FeedbackParameters`."""
        columns, curves = self._concatenate("columns"), self.curves.numpy()
        parameters = FeedbackParameters(
            delay=float(self.delay),
            spacing=float(self.spacing),
            usual_age=float(self.usual_age),
            knee=float(self.knee or 0),
            has_mechanism=bool(self.has_mechanism),
            static_error=float(self.static_error),
            width_rate=float(self.width_rate),
            horizon=horizon,
            band=np.array(band, float),
            target_scale=self.target_scale.numpy().copy(),
            input_scale=self.input_scale.numpy().copy(),
            input_count=len(self._layout.inputs),
            curves=curves[: None if np.isin(columns, self._layout.curves).any() else 0].copy(),
            unit_count=len(self._layout.curves),
            first_candidate=self._first_candidate,
            record_size=self._record_size,
            training_keys=training_keys.copy(),
            key_tolerance=KEY_TOLERANCE * float(np.nanmax(np.abs(training_keys), initial=0)),
            on_static=np.array([regression.on_static for regression in self.regressions], np.int64),
            forgetting=np.array([regression.forgetting for regression in self.regressions], float),
            starts=np.cumsum([0, *self._sizes]),
            columns=columns + FIRST_REGRESSOR,
            prior=self._concatenate("prior"),
            drift=self._concatenate("drift"),
        )
        return Step(advance_feedback, parameters, FIRST_CANDIDATE_OUTPUT + 2 * len(self._sizes))

    def create_state(self) -> dict[str, np.ndarray]:
        """The state of a group that has no rows yet. It has the trained weights, but no bias."""
        weights, covariances = [], []
        for regression in self.regressions:
            weights.append(regression.weights.numpy().copy())
            covariances.append(pad_covariance(regression.covariance.numpy()))
            covariances[-1][0] += float(regression.prior[0])
            weights[-1][0] *= len(weights[-1]) > 1
        return FeedbackState(
            latest=np.array([-np.inf, 0, 0, 0]),
            screen=np.array([np.nan, np.nan, np.nan, 0, np.nan]),
            forecast_errors=self.forecast_errors.numpy().copy(),
            past=np.full((2, PAST_REGRESSOR_COUNT), np.nan),
            errors=self.errors.numpy().copy(),
            weights=np.concatenate(weights),
            covariances=np.concatenate(covariances),
            noise=self._concatenate("noise").reshape(-1, 2),
            scratch=np.zeros((2, self._record_size)),
            pending_ring=np.zeros(2, np.int64),
            pending_records=np.zeros((INITIAL_CAPACITY, self._record_size)),
            recent_ring=np.zeros(2, np.int64),
            recent_records=np.zeros((INITIAL_CAPACITY, self._record_size)),
        )._asdict()

    def with_initial_state(self, state: dict[str, np.ndarray]) -> Self:
        """A copy whose initial weights and errors are those of `state`."""
        tensors = {name: torch.from_numpy(array) for name, array in state.items()}
        sizes, regressions = self._sizes, []
        blocks = tensors["covariances"].split([(size + DEFERRED_COUNT) * size for size in sizes])
        arrays = zip(self.regressions, tensors["weights"].split(sizes), blocks, strict=True)
        for (regression, weights, block), noise in zip(arrays, tensors["noise"], strict=True):
            covariance, vectors = block.view(-1, len(weights)).split([len(weights), DEFERRED_COUNT])
            covariance = covariance - vectors.T @ vectors
            fields = {"weights": weights.clone(), "noise": noise.clone()}
            fields["covariance"] = (covariance + covariance.T) / 2
            regressions.append(replace(regression, **fields))
        errors = {name: tensors[name] for name in ("forecast_errors", "errors")}
        return replace(self, regressions=regressions, **errors)  # type: ignore[arg-type]

    def restore_target(self, values: Tensor) -> Tensor:
        """Standardized values in the user's units."""
        values = values * self.target_scale[1] + self.target_scale[0]
        return values if self.knee is None else values.sinh() * self.knee

    def _concatenate(self, field: str) -> np.ndarray:
        return np.concatenate([getattr(x, field).numpy().ravel() for x in self.regressions])


def pad_covariance(matrix: np.ndarray) -> np.ndarray:
    """A covariance in the form of the state, without any deferred update."""
    return np.append(matrix, np.zeros(DEFERRED_COUNT * len(matrix)))
