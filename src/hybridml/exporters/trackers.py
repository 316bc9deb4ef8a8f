"""Builds the export description of a model whose equations are solved from row to row.

Those are balances, and any equations with a state filter.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from hybridml.errors import InputError
from hybridml.exporters import deployed, replay, streams
from hybridml.exporters.description import RESULTS, ExportModel, Input, MeasurementCall, Sensor
from hybridml.exporters.onnx.balances import build_tensor_model as build_tensor_model
from hybridml.exporters.solver.equations import count_step_operations
from hybridml.exporters.solver.integrator import MAX_ATTEMPTS
from hybridml.exporters.solver.physics import SolvedPhysics, describe_physics
from hybridml.graph.nodes import UnprintableError
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.kalman.buffer import add_sample
from hybridml.model.kalman.transition import MAX_SUBSTEPS
from hybridml.model.session import name_output
from hybridml.model.stream import compute_horizon
from hybridml.tables.table import Table

HOLDS_ALL_TARGETS = True


def build_export_model(model: HybridModel, exact: bool = False) -> ExportModel:
    """Holds no training row unless `exact`."""
    try:
        return _describe_model(model, exact)
    except UnprintableError:
        raise InputError(
            "with balances or a state filter, a residual learner exports only if it has a form as "
            "formulas; train with model=gp, linear or none"
        ) from None


def predict_examples(model: HybridModel) -> None:
    """Evaluate the model on rows like the training data, to calibrate its Newton steps."""
    model.compute_outputs(Table(_create_run(model, describe_physics(model))[0]))


def _describe_model(model: HybridModel, exact: bool) -> ExportModel:
    physics = describe_physics(model)
    table, times = _create_run(model, physics)
    model, notices = deployed.prepare_model(model, exact, Table(table))
    pipeline, inputs = model.pipeline, _describe_inputs(model, physics)
    # The physics gives each range check its peak so far.
    heads = [replace(x, guard=replace(x.guard, persistent=False)) for x in pipeline.heads]
    traced = replace(model, pipeline=replace(pipeline, heads=heads))
    columns = [item.column if item.is_parameter else item.name for item in inputs]
    results = streams.trace_row(traced, inputs, list(map(str, columns)), physics.run)
    sensor = _add_solver(model, physics, streams.describe_sensor(traced, results))
    starts = [columns.index(x.target) if x.target in physics.start_columns else -1 for x in heads]

    reference, events = streams.replay_rows(model, table, times)
    if reference.outputs[next(iter(results))].isna().all():
        raise InputError("the equations have no finite solution to verify an export against")
    terms = reference.outputs[pipeline.term_names]
    tolerances = {**reference.tolerances, **(1e-4 * terms.abs().max().fillna(0)).to_dict()}
    rows = table[[item.column or item.name for item in inputs]]
    units, aliases = dict(pipeline.inputs.units), dict[str, str]()
    for index, head in enumerate(heads):
        names = {name_output(heads, index, x): x for x in (*RESULTS, "mechanism", "note_code")}
        units |= {
            name: head.unit
            for name, x in names.items()
            if x not in ("in_domain", "note_code") and head.unit
        }
        if sensor.timeline.continuous:
            aliases |= {k: f"{head.name}_{x}" for k, x in names.items()}
            aliases[name_output(heads, index, "prediction")] = head.target
    remarks = [
        f"Equations: {pipeline.physics.mechanism.describe()}",
        *deployed.describe_interval(model),
    ]
    title = "A tracker of" if pipeline.state_filter else "Balances for"
    return ExportModel(
        f"{title} {', '.join(sensor.targets)}",
        inputs,
        results,
        [*remarks, *streams.list_remarks(model, sensor)],
        replace(reference, inputs=rows, tolerances=tolerances),
        pd.DataFrame(),
        units,
        aliases,
        notices=notices,
        sensor=replace(sensor, events=events, start_inputs=starts if max(starts) >= 0 else []),
    )


def _describe_inputs(model: HybridModel, physics: SolvedPhysics) -> list[Input]:
    pipeline, inputs = model.pipeline, []
    for column, values in physics.examples.items():
        default = float(f"{(values.min() + values.max()) / 2:.3g}")
        item = Input(column, pipeline.inputs.units.get(column), default=default)
        if column in physics.start_columns:
            item = replace(item, name=f"{column}_start", is_parameter=True, column=column)
        elif column in pipeline.inputs.optional:  # it is the size of an event
            item = replace(item, default=0.0)
        elif limits := pipeline.physics.ranges.get(column):
            item = replace(item, limits=(limits[0], limits[1]))
        inputs.append(replace(item, is_optional=column in pipeline.inputs.optional))
    for categories in pipeline.features.categorical:
        codes = deployed.encode_spellings(model, categories.levels)
        inputs.append(Input(categories.column, default=0, levels=categories.levels, codes=codes))
    return [*inputs, *streams.describe_condition_inputs(model)]


def _add_solver(model: HybridModel, physics: SolvedPhysics, sensor: Sensor) -> Sensor:
    """Add the definitions of the equations, and any state filter's buffer and call."""
    stage, definitions = model.pipeline.state_filter, physics.trace_definitions()
    work = ""
    if physics.member_count:
        count = physics.member_count
        work = f", and {count} solution{'s' * (count > 1)} of the equations from the previous row"
    if stage:
        parameters = sensor.steps["state_filter"].parameters
        row_count = (
            2 * (stage.count_delay_steps(sensor.timeline) + stage.duration / stage.step) + 16
        )
        row_count = int(min(row_count, compute_horizon(model.pipeline) + 2))
        solve_count, n = parameters.member_count + len(parameters.step_floors), parameters.size
        work += (
            f". The filter takes {2 * solve_count} solutions and {3 * n**3 + 12 * n**2:,} "
            f"operations for each training step since the previous row, up to {MAX_SUBSTEPS}. If "
            "measurements become due, it repeats that for each row since the oldest of them, of "
            f"which it holds at most {row_count}"
        )
        sensor = replace(
            sensor,
            capacities={**sensor.capacities, "tracked": row_count},
            measurement=MeasurementCall("state_filter", add_sample, stage.sample_arguments),
        )
    if definitions["STATE_COUNT"]:
        work += (
            f". A solution takes at most {MAX_ATTEMPTS:,} solver steps of about "
            f"{count_step_operations(definitions):,} operations"
        )
    return replace(
        sensor,
        further_work=work,
        definitions=definitions,
        span=(physics.start_time, physics.duration),
    )


def _create_run(model: HybridModel, physics: SolvedPhysics) -> tuple[pd.DataFrame, np.ndarray]:
    """Made-up rows of one run, with a gap, blanks and an excursion, and their times."""
    timeline, examples = model.pipeline.timeline, physics.examples
    assert timeline is not None
    numbers = torch.from_numpy(examples[model.pipeline.inputs.numeric].to_numpy(float).copy())
    table = replay.create_replay_table(replace(model, examples=numbers))
    table = table[:: len(table) // replay.RUN_ROW_COUNT].reset_index(drop=True)
    for column in physics.start_columns:
        table[column] = np.where(table.index == 0, examples[column].iloc[0], np.nan)
    step = physics.duration / (replay.RUN_ROW_COUNT + 4)
    step = min(step, 2 * timeline.step) if model.pipeline.state_filter else step
    times = replay.create_run_times(timeline, physics.start_time, step)
    return table.assign(
        **{timeline.time: timeline.format_times(times)} if timeline.time else {}
    ), times
