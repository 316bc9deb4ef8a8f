"""The state filter stage: updates a run's states and constants with its known measurements."""

import math
from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybridml.data.timeline import Timeline
from hybridml.data.validity import is_finite
from hybridml.kernels.online.arrays import LENGTH, grow_full_rings
from hybridml.kernels.online.records import NO_RECENT_ROW
from hybridml.kernels.online.step import Step
from hybridml.model.kalman import layout
from hybridml.model.kalman.buffer import advance_filter
from hybridml.model.kalman.equations import Equations, FreeRun
from hybridml.model.kalman.layout import FilterParameters, FilterState
from hybridml.model.stages.base import Stage, State
from hybridml.model.stages.batch import Batch, IntervalOptions, TargetOutput
from hybridml.model.stages.dynamics import ELAPSED
from hybridml.model.stages.feedback import OUTLIER
from hybridml.model.uncertainty import Uncertainty

TOLERANCE = 1e-10  # below the free run's, since forward differences amplify the solver's error
START_NOT_KNOWN = "the measurement that the run starts from is not known yet"
LOST_SAMPLE = "a measurement was dropped, because the buffer was full before it was due"


class FilterOutputs(NamedTuple):
    """The step's outputs. Rows are the first axis."""

    flags: Tensor
    variances: Tensor  # these three have a column for each target
    ages: Tensor
    outlier_signs: Tensor
    outputs: Tensor  # of the equations; the targets lack the residual learner's corrections
    constants: Tensor


class StateFilter(Stage, tag="state_filter"):
    """An extended Kalman filter on the physics, for all targets at once.

    Its state is the run's latest rows, each with its estimate, so that a late measurement is
    applied at its sampling time. The tensors without a comment are those of `FilterParameters`.
    """

    delay: float  # in training steps, or if `by_time`, in the unit of the times
    by_time: bool
    step: float  # the usual time between rows
    duration: float  # of the longest training run
    relaxation_time: float  # of a disturbance towards its level
    is_logarithmic: Tensor
    step_floors: Tensor
    initial_noise: Tensor
    process_noise: Tensor
    measurement_noise: Tensor
    limits: Tensor
    valid_ranges: Tensor
    outlier_limits: Tensor
    usual_ages: Tensor  # (targets,): of the latest known measurement, when the next is sampled
    growth: Tensor  # (targets,): the exponent of the age in the size of an error
    fade_rates: Tensor  # (targets,): per unit of time, at which a forecast reverts to the free run
    uncertainties: Sequence[Uncertainty]  # only their scores are used; the filter gives their scale
    ratio: bool
    reported: dict[str, int]  # the constants that get an output column, with their indices
    # For each target, the logarithm of the factor on a forecast's error at the end of a run.
    end_growth: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._delay_unit = float(1 if self.by_time else self.step)
        # Equal weights for the few runs of a typical table would widen the band past its level.
        self._pooled = [replace(each, groups=None) for each in self.uncertainties]

    @property
    def sample_arguments(self) -> tuple[int, float, float]:
        """The last arguments of `add_sample`."""
        return len(self.growth), float(self.step), self._delay_unit

    def create_step(
        self, equations: Equations, horizon: int = 0, tolerance: float = TOLERANCE
    ) -> Step:
        """It owns the solver's workspace, so one thread at a time may run it."""
        from hybridml.model.kalman import compiled  # it loads numba

        arrays = [getattr(self, name).numpy() for name in FilterParameters._fields[:8]]
        n, targets, states = self.limits.shape[1], len(self.growth), len(equations.state_indices)
        members, inputs, outputs = map(
            len, (equations.weights, equations.inputs, equations.outputs)
        )
        first_input = layout.FIRST_SAMPLE + targets * layout.SAMPLE_SIZE
        fields: list[Any] = [
            *(np.ascontiguousarray(array, float) for array in arrays),
            equations.constants,
            np.array(equations.state_indices, np.int64),
            *map(float, (self.relaxation_time, self.step, self.delay, horizon * self.step)),
            *(n, members, states, targets, inputs, outputs),
            *accumulate([first_input, inputs, members * states]),
            *accumulate([members * n, n * n, members * outputs, targets * n, targets, targets]),
            compiled.create_solver(equations, tolerance),
        ]
        parameters = FilterParameters(*fields)
        count = layout.FIRST_VARIANCE + 3 * targets + outputs + len(self.is_logarithmic)
        initial_state = layout.create_filter_state(parameters)._asdict()
        copy = partial(self.create_step, equations, horizon, tolerance)
        return Step(advance_filter, parameters, count, initial_state, compiled.run_rows, copy)

    def count_delay_steps(self, timeline: Timeline) -> int:
        return math.ceil(self.delay * self._delay_unit / timeline.step)

    def get_multiples(self, index: int, options: IntervalOptions | None) -> tuple[float, float]:
        """The half-widths of a target's band below and above, in units of its error scale."""
        if options is None:
            return np.nan, np.nan
        uncertainties = self._pooled if options.confidence is None else self.uncertainties
        return uncertainties[index].compute_band_multiples(*options)

    def run(self, states: Sequence[State], batch: Batch) -> None:
        context, free_run = batch.rows, batch.create_free_run()
        step = self.create_step(free_run.equations, context.horizon)
        rows = self._read_rows(batch, free_run)
        for state, segment in zip(states, context.segments, strict=False):
            if not (state and state["tracked_ring"][LENGTH]):
                self._run_lead_in(step, state, free_run, rows[segment], segment.start)
        results = self.split_outputs(context.run_step(step, states, rows))
        self._write_outputs(batch, results, free_run.equations.outputs)

    def split_outputs(self, outputs: Tensor) -> FilterOutputs:
        sizes = [layout.FIRST_VARIANCE, *[len(self.growth)] * 3, len(self.is_logarithmic)]
        sizes.insert(-1, outputs.shape[1] - sum(sizes))
        return FilterOutputs(*outputs.split(sizes, 1))

    def add_measurement(
        self, state: State, index: int, value: float, time: float, known_at: float
    ) -> int:
        """Queue a measurement of the target `index`. Returns a status, as a `Feedback` does."""
        from hybridml.model.kalman import compiled

        if not state:
            return NO_RECENT_ROW
        arguments = index, value, time, known_at, *self.sample_arguments
        status: int = compiled.add_sample(FilterState(**state), arguments)
        grow_full_rings(state)
        return status

    def _read_rows(self, batch: Batch, free_run: FreeRun) -> Tensor:
        context, outputs = batch.rows, batch.outputs
        times = torch.as_tensor(context.times)
        positions = times if self.by_time else context.lagged.row_numbers
        known_at = (
            times + math.nan if context.known_at is None else torch.as_tensor(context.known_at)
        )
        is_valid = torch.stack([torch.as_tensor(output.is_valid) for output in outputs], 1)
        measured = torch.as_tensor(context.measured).where(is_valid, torch.nan)
        offsets = torch.stack([_get_offset(output) for output in outputs], 1)
        return pack_rows(free_run, times, positions, known_at, measured, offsets)

    def _run_lead_in(
        self, step: Step, state: State, free_run: FreeRun, rows: Tensor, offset: int
    ) -> None:
        """Track a run's rows before `rows`, if its start values came only after them."""
        for index in np.flatnonzero(rows[:, layout.RUN_TIME].isfinite())[:1].tolist():
            if lead_in := free_run.create_lead_in(offset + index):
                following = rows[index].numpy()
                elapsed = lead_in.times - following[layout.RUN_TIME]
                times = following[layout.TABLE_TIME] + elapsed
                positions = following[layout.ROW_POSITION] + elapsed / self._delay_unit
                blanks = np.full(lead_in.is_start.shape, np.nan)
                arrays = times, positions, blanks[:, 0], blanks, np.zeros_like(blanks)
                inputs = pack_rows(lead_in, *arrays).numpy()
                step.run_rows(state, inputs, np.empty((len(inputs), step.output_count)))

    def _write_outputs(self, batch: Batch, results: FilterOutputs, names: Sequence[str]) -> None:
        """Where the filter gives no value, the free run's prediction stays."""
        scales = compute_error_scales(results.variances, results.ages, self.usual_ages, self.growth)
        if any(self.end_growth):
            progress = batch.values[ELAPSED][:, None] / self.duration
            rates = torch.tensor(self.end_growth, dtype=torch.float64)
            scales = scales * (rates * weigh_run_end(results.ages, self.usual_ages, progress)).exp()
        terms = dict(zip(names, results.outputs.T, strict=True))
        batch.terms = {name: _overlay(terms[name], x) for name, x in batch.terms.items()}
        batch.terms |= {name: results.constants[:, k] for name, k in self.reported.items()}
        is_early = results.flags[:, layout.IS_BEFORE_START] > 0
        for index, output in enumerate(batch.outputs):
            batch.add_note(output, is_early, START_NOT_KNOWN)
            output.is_valid = output.is_valid & ~batch.rows.to_mask(is_early)
            ages, values = results.ages[:, index], results.outputs[:, index] + _get_offset(output)
            output.prediction = prediction = fade_to_free_run(
                output.prediction_range.clip(_overlay(values, output.prediction)),
                output.prediction,
                ages,
                self.usual_ages[index],
                self.fade_rates[index],
            )
            below, above = (x * scales[:, index] for x in self.get_multiples(index, batch.interval))
            if self.ratio:
                size = prediction.clamp(min=1e-300)
                below, above = -(1 - below / size).clamp(min=1e-300).log(), (above / size).log1p()
            output.half_widths = below, above
            # The error of an extrapolation builds up only since the latest measurement.
            share = (ages / self.duration).clamp(max=1)
            output.extrapolation_factor = output.extrapolation_factor * share
            batch.add_note(output, results.outlier_signs[:, index].abs() == 1, OUTLIER)
            batch.add_note(output, results.flags[:, layout.HAS_LOST_SAMPLE] > 0, LOST_SAMPLE)


def pack_rows(free_run: FreeRun, *columns: Any) -> Tensor:
    """The rows of the step. `columns` are arrays or tensors.

    They are the table's times, the positions and the report times, each (rows,), and then the
    measurements and the residual learner's corrections, each (rows, targets).
    """
    times, inputs, states, is_start, is_late = map(torch.as_tensor, free_run[1:6])
    table_times, positions, known_at, measured, offsets = map(torch.as_tensor, columns)
    status = (is_start & is_finite(measured)).double() * layout.START_VALUE
    samples = torch.stack([measured, offsets, known_at[:, None].expand_as(status), status], 2)
    scalars = [times, torch.ones_like(times), table_times, positions, is_late.double()]
    return torch.cat([torch.stack(scalars, 1), samples.flatten(1), inputs, states.flatten(1)], 1)


def fade_to_free_run(
    predictions: Any, free_run: Any, ages: Any, usual_ages: Any, fade_rates: Any
) -> Any:
    """A forecast reverts to the free run as far as the training runs called for that."""
    return free_run + (predictions - free_run) / (1 + fade_rates * (ages - usual_ages).clip(0))


def compute_error_scales(variances: Any, ages: Any, usual_ages: Any, growth: Any) -> Any:
    """The expected size of each target's error, `ages` after its latest measurement."""
    return variances**0.5 * (ages / usual_ages).clip(1) ** growth


def weigh_run_end(ages: Any, usual_ages: Any, progress: Any) -> Any:
    """0 for the next measurement and at a run's start, and 1 for a long forecast of its end."""
    return progress.clip(0, 1) * (1 - 1 / (ages / usual_ages).clip(1))


def _get_offset(output: TargetOutput) -> Tensor:
    """The residual learner's correction."""
    weight = 1 if output.fade_weight is None else output.fade_weight
    return weight * (output.unguarded - output.base)


def _overlay(values: Tensor, fallback: Tensor) -> Tensor:
    return values.where(is_finite(values), fallback)
