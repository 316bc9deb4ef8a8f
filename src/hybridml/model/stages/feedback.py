"""The feedback stage: corrects the prediction with the measurements that have become known."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hybridml.data.timeline import Timeline
from hybridml.kernels.online import feedback, records
from hybridml.kernels.online.arrays import grow_full_rings
from hybridml.kernels.online.step import Step, import_compiled
from hybridml.model.feedback.filter import FeedbackFilter
from hybridml.model.stages.base import State, TargetStage
from hybridml.model.stages.batch import Batch, IntervalOptions
from hybridml.model.uncertainty import Uncertainty

STALE_AGES = 5  # typical ages, past which a note says that the latest measurement is old
NO_MEASUREMENT = "no measurement is known yet"
OLD_MEASUREMENT = "the latest measurement is old"
OUTLIER = "the latest measurement looks wrong and is set aside"


class Feedback(TargetStage, tag="feedback_stage"):
    """Its state is the filter's, and the rows whose measurements are not yet due."""

    filter: FeedbackFilter
    windows: list[int]  # its inputs, as indices among the history's windows
    column_count: int  # the history's first windows, which identify a row
    by_time: bool  # the delay is a duration, and not a number of rows
    ratio: bool
    uncertainty: Uncertainty  # only its scores are used; the filter gives their scale
    training_keys: Tensor  # ascending: `compute_row_keys` plus the measurement

    def __post_init__(self) -> None:
        self._steps: dict[tuple[IntervalOptions | None, int], Step] = {}
        self._indices = torch.tensor(self.windows, dtype=torch.long).numpy()

    def create_state(self) -> State:
        return self.filter.create_state()

    def count_delay_steps(self, timeline: Timeline) -> int:
        return math.ceil(self.filter.delay / (timeline.step if self.by_time else 1))

    def get_step(self, options: IntervalOptions | None = None, horizon: int = 0) -> Step:
        if (options, horizon) not in self._steps:
            band, keys = self._compute_band(options), self.training_keys.numpy()
            self._steps[options, horizon] = self.filter.create_step(band, keys, horizon)
        return self._steps[options, horizon]

    def run(self, states: Sequence[State], batch: Batch) -> None:
        rows, output = batch.rows, batch.outputs[self.target_index]
        (windows, row_numbers, clock), times = rows.lagged, torch.as_tensor(rows.times)
        known_at = times + math.nan if rows.known_at is None else torch.as_tensor(rows.known_at)
        measured = torch.as_tensor(rows.measured)[:, self.target_index]
        targets = torch.stack([measured, output.mechanism, output.prediction], 1)
        key = compute_row_keys(windows[:, : self.column_count])
        inputs = [
            torch.stack([times, times if self.by_time else row_numbers, clock, key, known_at], 1),
            targets.where(torch.as_tensor(output.is_valid)[:, None], torch.nan),
            windows.index_select(1, torch.from_numpy(self._indices)),
        ]
        step = self.get_step(batch.interval, rows.horizon)
        results = rows.run_step(step, states, torch.cat(inputs, 1)).T
        output.is_new = rows.to_mask(results[records.IS_NEW] > 0)

        scale = results[records.ERROR_SIZE] * results[records.WIDTH_FACTOR] * batch.history_factor
        prediction, lower, upper = (
            self.filter.restore_target(results[records.CENTRE] + multiple * scale)
            for multiple in (0, *step.parameters.band[:2].tolist())
        )
        output.prediction = prediction = output.prediction_range.clip(prediction)
        below, above = prediction - lower, upper - prediction
        if self.ratio:
            below, above = (prediction / lower.clamp(min=1e-300)).log(), (upper / prediction).log()
        output.half_widths = below.clamp(min=0), above.clamp(min=0)

        age = results[feedback.MEASUREMENT_AGE]
        has_measurement, is_stale = age < math.inf, age > STALE_AGES * self.filter.usual_age
        batch.add_note(output, ~has_measurement, NO_MEASUREMENT)
        batch.add_note(output, has_measurement & is_stale, OLD_MEASUREMENT)
        batch.add_note(output, results[feedback.FOLLOWS_OUTLIER] > 0, OUTLIER)

    def add_measurement(
        self, state: State, value: float, time: float, known_at: float, timeline: Timeline
    ) -> int:
        """Queue a late measurement of a recent row. Returns a status, as in `records`."""
        step, spans = self.get_step(), map(float, (timeline.step, timeline.gap))
        arguments = step.parameters, step.bind_state(state), value, time, known_at, *spans
        status: int = import_compiled().add_measurement(*arguments)
        grow_full_rings(state)
        return status

    def _compute_band(self, options: IntervalOptions | None) -> list[float]:
        """The lowest and highest score in the interval, and the fraction that should miss it."""
        below, above = (
            self.uncertainty.compute_band_multiples(*options) if options else (np.nan, np.nan)
        )
        scores, miss_rate = self.uncertainty.scores.numpy(), 0.0
        if options and not np.isnan([below, above]).all():
            # A tolerance limit is wider than its level, and must not be narrowed to it.
            observed = float(((scores < -below) | (scores > above)).mean())
            miss_rate = 1 - options.level if options.confidence is None else observed
        return [-below, above, miss_rate]


def compute_row_keys(values: Tensor) -> Tensor:
    """(rows, inputs) → a number for each row, by which a training row is recognised."""
    return (values * torch.arange(2, values.shape[1] + 2, dtype=torch.float64).sqrt()).sum(1)
