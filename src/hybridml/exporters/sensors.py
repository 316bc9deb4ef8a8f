"""Builds the export description of a soft sensor: a model with lags or feedback."""

from dataclasses import replace

import numpy as np
import pandas as pd

from hybridml.errors import InputError
from hybridml.exporters import deployed, replay, streams
from hybridml.exporters.anonymization import synthesize_rows
from hybridml.exporters.description import ExportModel, Input, MeasurementCall, Sensor, TensorModel
from hybridml.kernels.online.records import add_measurement
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.traced_rows import MECHANISM
from hybridml.tables.captions import append_unit
from hybridml.tables.table import Table

HOLDS_ALL_TARGETS = False


def build_export_model(model: HybridModel, exact: bool = False) -> ExportModel:
    """Holds no training row unless `exact`. Raises UnprintableError if there is no graph."""
    model, notices = deployed.prepare_model(_drop_lagged_examples(model), exact)
    inputs, mechanism_input = _describe_inputs(model)
    names = [MECHANISM if item.name == mechanism_input else item.name for item in inputs]
    results = streams.trace_row(model, inputs, names)
    sensor = _add_feedback(model, streams.describe_sensor(model, results))
    table, times = replay.create_replay_table(model), replay.create_replay_times(sensor.timeline)
    reference, events = streams.replay_rows(model, table, times)
    if mechanism_input:
        table[mechanism_input] = reference.outputs["mechanism"]
    return ExportModel(
        f"A soft sensor of {append_unit(model.target, model.pipeline.heads[0].unit)}",
        inputs,
        results,
        [*deployed.list_remarks(model, mechanism_input), *streams.list_remarks(model, sensor)],
        replace(reference, inputs=table[[item.column or item.name for item in inputs]]),
        pd.DataFrame(),
        sensor=replace(sensor, events=events),
        notices=notices,
    )


def build_tensor_model(model: HybridModel) -> TensorModel:
    raise InputError("an .onnx file holds no history; export a soft sensor as .py, .c or .fmu")


def predict_examples(model: HybridModel) -> None:
    """Evaluate the model on rows like the training data, to calibrate its Newton steps."""
    model.compute_outputs(Table(replay.create_replay_table(_drop_lagged_examples(model))))


def _drop_lagged_examples(model: HybridModel) -> HybridModel:
    """In format 2, the lagged columns follow the inputs."""
    return replace(model, examples=model.examples[:, : len(model.pipeline.inputs.numeric)])


def _describe_inputs(model: HybridModel) -> tuple[list[Input], str | None]:
    """The model's inputs and then those of `data.where`, and the name of a mechanism among them."""
    module, pipeline = deployed.Deployed(model), model.pipeline
    probes = pd.DataFrame(model.examples.numpy(), columns=pipeline.inputs.numeric)
    examples = pd.DataFrame(synthesize_rows(probes.to_numpy()), columns=pipeline.inputs.numeric)
    examples = examples.reindex(columns=module.columns, fill_value=0)
    inputs = deployed.describe_inputs(model, module, probes, examples)
    return [*inputs, *streams.describe_condition_inputs(model)], module.mechanism_input


def _add_feedback(model: HybridModel, sensor: Sensor) -> Sensor:
    if not (stage := model.pipeline.heads[0].feedback):
        return sensor
    parameters, timeline = sensor.steps["feedback"].parameters, sensor.timeline
    pending_count = 2 * stage.count_delay_steps(timeline) + 32
    row_cost = 2 * (parameters.curves.size + len(parameters.columns)) + 8 * parameters.record_size
    measurement_cost = 13 * np.square(np.diff(parameters.starts) + 4).sum()
    return replace(
        sensor,
        capacities={
            **sensor.capacities,
            "pending": pending_count,
            "recent": parameters.horizon + 2,
        },
        operation_count=sensor.operation_count + row_cost,
        further_work=f", and {measurement_cost:,} more for each measurement that becomes due, of "
        f"which at most {pending_count:,} can wait",
        measurement=MeasurementCall(
            "feedback", add_measurement, (float(timeline.step), float(timeline.gap))
        ),
    )
