"""The interval stage: calibrated bounds, which widen outside the domain."""

import math

from torch import Tensor

from hybridml.data.validity import is_finite
from hybridml.model.quantiles import compute_conformal_quantile
from hybridml.model.stages.base import TargetStage
from hybridml.model.stages.batch import Batch, IntervalOptions, TargetOutput
from hybridml.model.stages.groups import GROUP_INDEX
from hybridml.model.uncertainty import Uncertainty

MAX_LOG_WIDTH = 30.0  # keeps the ends of a ratio's interval finite and positive
NO_INTERVAL = "too few training rows for an interval at this level"


class Interval(TargetStage, tag="interval"):
    """half-width = calibrated · error factor + relation error
        + (mechanism's error + |correction|) · extrapolation

    Under `ratio` all of these are logarithms.
    """

    ratio: bool
    uncertainty: Uncertainty | None  # None without validation
    mechanism_uncertainty: Uncertainty | None = None  # of the prediction without its correction
    mechanism_errors: Tensor | None = None  # evenly spaced quantiles
    known_group_uncertainty: Uncertainty | None = None  # with a group's own `per_group` constants

    def __post_init__(self) -> None:
        self._error_quantiles: dict[float, float] = {}

    def get_uncertainty(self, corrects: bool) -> Uncertainty | None:
        return self.uncertainty if corrects else self.mechanism_uncertainty or self.uncertainty

    def get_multiples(self, options: IntervalOptions | None, corrects: bool) -> tuple[float, float]:
        """The half-widths below and above, in expected errors. NaN leaves an end empty."""
        uncertainty = self.get_uncertainty(corrects)
        return (
            uncertainty.compute_band_multiples(*options)
            if uncertainty and options
            else (math.nan, math.nan)
        )

    def forward(self, batch: Batch) -> None:
        output, options = batch.outputs[self.target_index], batch.interval
        uncertainty, prediction = self.get_uncertainty(batch.corrects), output.prediction
        output.lower = output.upper = prediction + math.nan
        if uncertainty is None or options is None:
            return
        mechanism = output.mechanism.where(is_finite(output.mechanism), prediction)
        # Feedback corrects a drifted sensor itself.
        relation_error = output.relation_error if output.half_widths is None else 0.0
        if (half_widths := output.half_widths) is None:
            below, above = uncertainty.compute_band_multiples(*options)
            if math.isnan(below) and math.isnan(above):
                return
            scale = uncertainty(output.coordinates, mechanism, prediction) * batch.history_factor
            half_widths = below * scale, above * scale
            if (known := self.known_group_uncertainty) and GROUP_INDEX in batch.values:
                scale = known(output.coordinates, mechanism, prediction) * batch.history_factor
                scale = scale.where(batch.values[GROUP_INDEX] >= 0, math.nan)  # fmin skips NaN
                below, above = known.compute_band_multiples(*options)
                half_widths = half_widths[0].fmin(below * scale), half_widths[1].fmin(above * scale)
        errors = self._compute_extrapolation_errors(batch, output, mechanism, options)
        lower_step, upper_step = (
            width * output.error_factor
            + relation_error
            + error * output.extrapolation_factor * batch.history_factor
            for width, error in zip(half_widths, errors, strict=True)
        )
        output.lower = output.interval_range.clip(self._shift(prediction, -lower_step))
        output.upper = output.interval_range.clip(self._shift(prediction, upper_step))

    def annotate(self, batch: Batch) -> None:
        multiples = self.get_multiples(batch.interval, batch.corrects)
        if self.uncertainty and batch.interval and all(map(math.isnan, multiples)):
            output = batch.outputs[self.target_index]
            output.messages.add(output.is_valid, NO_INTERVAL)

    def _compute_extrapolation_errors(
        self, batch: Batch, output: TargetOutput, mechanism: Tensor, options: IntervalOptions
    ) -> list[Tensor | float]:
        """The error to allow for below and above, where the correction cannot be trusted."""
        correction: Tensor | float = 0.0
        if batch.has_mechanism and self.ratio:
            correction = (output.unguarded / mechanism).log().abs().where(mechanism > 0, 0)
        elif batch.has_mechanism:
            correction = (output.unguarded - mechanism).abs()
        if self.mechanism_errors is not None:
            return [self._get_error_quantile(options.level) + correction] * 2
        if self.mechanism_uncertainty is None:  # format 1 stored neither
            return [0.0, 0.0]
        scale = self.mechanism_uncertainty(output.coordinates, mechanism, mechanism)
        return [
            abs(x) * scale + correction
            for x in self.mechanism_uncertainty.compute_band_multiples(*options)
        ]

    def _get_error_quantile(self, level: float) -> float:
        if level not in self._error_quantiles:
            assert self.mechanism_errors is not None
            sizes = self.mechanism_errors.abs().numpy()
            self._error_quantiles[level] = compute_conformal_quantile(
                sizes, min(level, 1 - 1 / len(sizes))
            )
        return self._error_quantiles[level]

    def _shift(self, prediction: Tensor, step: Tensor) -> Tensor:
        if self.ratio:
            return prediction * step.clamp(-MAX_LOG_WIDTH, MAX_LOG_WIDTH).exp()
        return prediction + step
