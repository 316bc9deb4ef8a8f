"""The physics stage as an export solves it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, singledispatch
from typing import Any

import numpy as np
import pandas as pd
import torch

from hybridml.exporters.solver import free_run
from hybridml.exporters.solver.equations import trace_equations
from hybridml.exporters.streams import FAILED_MEMBER
from hybridml.kernels.online.step import Step
from hybridml.model.domain import RANGE_TOLERANCE
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.kalman.equations import Equations, FreeRun
from hybridml.model.kalman.layout import RUN_TIME
from hybridml.model.stages.batch import Batch
from hybridml.model.stages.dynamics import LONG_RUN, DynamicPhysics, average_members
from hybridml.physics.expressions.system import format_measurement_name


@dataclass(frozen=True)
class SolvedPhysics:
    trace_definitions: Callable[[], dict[str, Any]]  # as `trace_equations` does
    examples: pd.DataFrame  # training values of the numeric inputs, which no export holds
    duration: float  # of the longest training run
    start_time: float = 0.0
    start_columns: list[str] = field(default_factory=list)
    member_count: int = 0  # of the free run
    run: Callable[[Batch], None] | None = None  # None if the stage itself can be traced


def describe_physics(model: HybridModel) -> SolvedPhysics:
    columns = model.pipeline.inputs.numeric  # in format 2, further columns follow them
    examples = pd.DataFrame(model.examples[:, : len(columns)].numpy(), columns=columns)
    return _describe_stage(model.pipeline.physics, model, examples)


@singledispatch
def _describe_stage(stage: Any, model: HybridModel, examples: pd.DataFrame) -> SolvedPhysics:
    """A formula, which only the state filter solves."""
    assert model.pipeline.state_filter is not None
    equations, duration = (
        stage.get_row_equations(model.corrects),
        model.pipeline.state_filter.duration,
    )
    trace = partial(trace_equations, equations, [], np.empty(0), duration)
    return SolvedPhysics(trace, examples.dropna(), duration)


@_describe_stage.register
def _describe_balances(
    stage: DynamicPhysics, model: HybridModel, examples: pd.DataFrame
) -> SolvedPhysics:
    balances, has_terms = stage.mechanism, model.corrects and stage.terms is not None
    equations, duration = stage.get_run_equations(has_terms), stage.duration or 1.0
    states, inputs = np.hsplit(stage.examples.numpy(), [len(equations.state_indices)])
    # The model's own examples have the measurements in place of the start values.
    bound = dict(zip(balances.bindings.values(), inputs.T, strict=True))
    columns = {k: bound.get(k, np.resize(x.dropna(), len(inputs))) for k, x in examples.items()}
    examples = pd.DataFrame(columns, range(len(inputs)))
    checks = [check.excess for check in stage.argument_checks if has_terms]
    step = _create_step(stage, equations, len(checks))
    return SolvedPhysics(
        partial(trace_equations, equations, checks, np.abs(states).max(0), duration),
        examples,
        duration,
        stage.start_time or 0.0,
        balances.start_columns,
        len(step.parameters.constants),
        partial(_run_balances, stage, equations, step),
    )


def _create_step(stage: DynamicPhysics, equations: Equations, check_count: int) -> Step:
    balances, constants = stage.mechanism, equations.constants
    measured = {format_measurement_name(x) for x in [*stage.system.states, *balances.targets]}
    roles = dict.fromkeys(balances.event_columns, free_run.EVENT_INPUT)
    roles |= dict.fromkeys(balances.start_columns, free_run.START_INPUT)
    roles[balances.time] = free_run.CLOCK_INPUT
    codes = [roles.get(column, free_run.HELD_INPUT) for column in balances.bindings.values()]
    parameters = free_run.FreeRunParameters(
        np.array(
            [
                free_run.MEASURED_START_INPUT
                if code == free_run.START_INPUT and symbol in measured
                else code
                for symbol, code in zip(balances.bindings, codes, strict=True)
            ],
            np.int64,
        ),
        np.vstack([constants, [[*balances.constants.values()]]])
        if equations.unknowns
        else constants,
        np.array(equations.state_indices, np.int64),
        balances.has_explicit_start,
        stage.dated,
    )
    count = len(codes) + len(parameters.constants) * (len(equations.outputs) + check_count)
    state = free_run.create_free_run_state(parameters, stage.start_time)._asdict()
    return Step(free_run.advance_free_run, parameters, free_run.FIRST_FILLED_INPUT + count, state)


def _run_balances(stage: DynamicPhysics, equations: Equations, step: Step, batch: Batch) -> None:
    """`DynamicPhysics.run` on a symbolic row."""
    rows: Any = batch.rows
    balances, columns = stage.mechanism, list(stage.mechanism.bindings.values())
    cells = [rows.times if x == balances.time else batch.values[x] for x in columns]
    results = rows.run_step(step, ["physics"], torch.stack([rows.times, *cells], 1))
    scalars, inputs, solutions = results.tensor_split(
        [free_run.FIRST_FILLED_INPUT, free_run.FIRST_FILLED_INPUT + len(columns)], 1
    )
    *members, bare = solutions.reshape(len(step.parameters.constants), -1, 1)
    elapsed = scalars[:, free_run.ELAPSED_TIME]
    counts = stage.add_outputs(batch, [bare, *members], inputs, elapsed)
    rows.is_valid = rows.is_valid & (counts > 0)
    batch.add_note(rows, counts < len(members), FAILED_MEMBER)
    batch.add_note(rows, elapsed > (1 + RANGE_TOLERANCE) * stage.duration, LONG_RUN)
    stage.annotate(batch)
    if checks := batch.range_checks:  # a run that has left a range stays outside it
        state = {"peaks": np.zeros(len(checks))}
        excess = torch.stack([check.excess for check in checks], 1)
        peaks = rows.run_step(
            Step(free_run.advance_peaks, None, len(checks), state), ["ranges"], excess
        )
        batch.range_checks = [
            x._replace(excess=peak) for x, peak in zip(checks, peaks.T, strict=True)
        ]

    states = torch.stack(members or [bare])[:, torch.tensor(equations.state_indices)]
    mean, is_counted = average_members(states)
    is_first, targets = scalars[:, free_run.IS_FIRST_ROW] > 0, list(balances.targets.values())
    is_start = is_first[:, None] & torch.tensor([x in balances.start_columns for x in targets])
    # A start value is the row's measurement, also where the caller passes it only as an input.
    starts = torch.stack([batch.values.get(target, elapsed) for target in targets], 1)
    rows.measured = starts.where(is_start, rows.measured)
    states = states.where(is_counted, mean).permute(2, 0, 1)
    arrays = scalars[:, RUN_TIME], inputs, states, is_start, torch.zeros_like(is_first)
    batch.create_free_run = partial(FreeRun, equations, *arrays)
