"""What the exports of all models with state share: one row's graph, its notes, and its check."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.exporters import deployed, replay
from hybridml.exporters.description import RESULTS, Input, Reference, Sensor
from hybridml.graph.nodes import Node, sort_topologically
from hybridml.graph.tracing import trace_graph
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.session import name_output
from hybridml.model.stages import dynamics, feedback, history, state_filter
from hybridml.model.stages.batch import Batch
from hybridml.model.stages.interval import NO_INTERVAL
from hybridml.model.stream import compute_horizon
from hybridml.model.traced_rows import list_row_columns, run_traced_row
from hybridml.tables.measurements import KNOWN_AT_COLUMN
from hybridml.tables.table import Table

NO_PREDICTION, OUTSIDE_DATA = 1, 2
FAILED_MEMBER = "a member is left out, since its equations have no solution"
NOTES = {
    NO_PREDICTION: "the row has no prediction",
    OUTSIDE_DATA: "the inputs are outside the training data",
    4: "data.where is not met",
    8: "an input is blank, so its last reading is used",
    16: history.SHORT_HISTORY,
    32: "the rows are too far apart for the model's lags",
    64: "an input is frozen",
    128: feedback.NO_MEASUREMENT,
    256: feedback.OLD_MEASUREMENT,
    512: feedback.OUTLIER,
    1024: NO_INTERVAL,
    2048: dynamics.LONG_RUN,
    4096: FAILED_MEMBER,
    8192: state_filter.LOST_SAMPLE,
}
MAX_RATE_RATIO = 4  # the history's buffer in C holds rows that come this much faster than usual


def trace_row(
    model: HybridModel,
    inputs: Sequence[Input],
    names: Sequence[str],
    run_physics: Callable[[Batch], None] | None = None,
) -> dict[str, Node]:
    """The results of each target and then the terms. `names` are the columns of `inputs`."""
    pipeline, codes = model.pipeline, _map_note_codes(model)
    signal_count = 2 + len(pipeline.heads)

    def compute_results(arguments: list[Tensor]) -> dict[str, Tensor]:
        cells = dict(zip(names, arguments[signal_count:], strict=True))
        options = model.corrects, model.interval, compute_horizon(pipeline)
        batch = run_traced_row(pipeline, *options, cells, arguments[:signal_count], run_physics)
        outputs: list[Any] = batch.outputs
        results = {
            name_output(pipeline.heads, index, name): values
            for index, output in enumerate(outputs)
            for name, values in _read_output(output, codes).items()
        }
        terms = {k: x.where(outputs[0].is_valid, torch.nan) for k, x in batch.terms.items()}
        return results | {name: term for name, term in terms.items() if name not in results}

    return trace_graph(compute_results, [0] * signal_count + [len(x.levels) for x in inputs])


def _read_output(output: Any, codes: dict[Any, int]) -> dict[str, Tensor]:
    masks = {NO_PREDICTION: ~output.is_valid}
    for mask, text, _ in output.messages.notes:
        code = codes.get(text, OUTSIDE_DATA)
        mask = mask & output.is_valid if code == OUTSIDE_DATA else mask
        masks[code] = mask | masks.get(code, False)
    results = {
        name: getattr(output, name).where(output.is_valid, torch.nan) for name in RESULTS[:3]
    }
    return results | {
        "in_domain": output.in_domain & output.is_valid,
        "mechanism": output.mechanism.where(output.is_valid, torch.nan),
        "note_code": torch.stack([code * mask.double() for code, mask in masks.items()]).sum(0),
    }


def _map_note_codes(model: HybridModel) -> dict[Any, int]:
    """The code of each note of `predict` that has its own."""
    pipeline, codes = model.pipeline, {text: code for code, text in NOTES.items()}
    assert pipeline.history is not None
    codes |= {history.FILLED_INPUT: 8, pipeline.history.sparse_note: 32}
    if pipeline.row_filter:
        codes |= dict.fromkeys(
            pipeline.row_filter.condition.describe_rows(np.array([0, np.nan])), 4
        )
    return codes | dict.fromkeys(pipeline.frozen_inputs.notes if pipeline.frozen_inputs else [], 64)


def describe_condition_inputs(model: HybridModel) -> Iterator[Input]:
    """Those that only `data.where` reads."""
    pipeline = model.pipeline
    for name in list_row_columns(pipeline)[len(pipeline.inputs.columns) :]:
        assert pipeline.row_filter is not None
        condition = pipeline.row_filter.condition
        if name in condition.labels:
            column, label = condition.labels[name]
            codes = {k: x + 1 for k, x in deployed.encode_spellings(model, [label]).items()}
            yield Input(name, default=1, codes=codes, column=column, unseen_code=0)
        else:
            yield Input(name, condition.inputs.units.get(name))


def describe_sensor(model: HybridModel, results: dict[str, Node]) -> Sensor:
    """Without its feedback, for which the caller adds the capacities, the work and the call."""
    pipeline, nodes = model.pipeline, sort_topologically(results.values())
    assert pipeline.timeline is not None
    calls = [node.value for node in nodes if node.operation == "call"]
    steps = {call.identifier: call.step for call in calls}
    lags, mechanism = steps["history"].parameters, pipeline.physics.mechanism
    capacities = {"buffer": MAX_RATE_RATIO * (lags.reach + 2)}
    # A window's value may need a bisection of the buffer.
    cost = lags.windows[:, 2].sum() * (8 + np.log2(capacities["buffer"]))
    cost += sum(
        2 * x.value.size if x.operation == "product" else x.size for x in nodes if x.arguments
    )
    tensors = sorted(tensor.numpy().tobytes() for tensor in pipeline.state_dict().values())
    description = [model.interval, model.corrects, mechanism.describe()]
    description.append(mechanism.constant_values)
    return Sensor(
        steps,
        {
            x.identifier: dict(x.step.initial_state) or pipeline.stages[x.name].create_state()
            for x in calls
        },
        capacities,
        {x.target: name_output(pipeline.heads, k, "") for k, x in enumerate(pipeline.heads)},
        pipeline.timeline,
        NOTES,
        hashlib.sha256(b"".join([repr(description).encode(), *tensors])).hexdigest(),
        int(cost),
    )


def list_remarks(model: HybridModel, sensor: Sensor) -> Iterator[str]:
    timeline = sensor.timeline
    units = {"date": "seconds since 1970", "duration": "seconds"}
    unit = units.get(timeline.kind, timeline.unit or f"the unit of the column '{timeline.time}'")
    if timeline.time is None:
        yield "The time is the row's number."
    else:
        yield f"Times are in {unit}. The training rows were {timeline.describe_step()} apart."
    if row_filter := model.pipeline.row_filter:
        yield f"A row gets a prediction only where {row_filter.condition.text}."
    yield "note_code is the sum of the codes that apply to a row:"
    yield from (f"  {code}: {text}" for code, text in NOTES.items())


def replay_rows(
    model: HybridModel, table: pd.DataFrame, times: np.ndarray
) -> tuple[Reference, np.ndarray]:
    """The outputs of `predict` for made-up rows with made-up measurements, and `Sensor.events`."""
    heads, timeline, rows = model.pipeline.heads, model.pipeline.timeline, table.copy()
    assert timeline is not None
    outputs, rng = model.compute_outputs(Table(table)), np.random.default_rng(0)
    events, tolerances = [times[:, None]], dict[str, float]()
    for index, head in enumerate(heads):
        prefix = name_output(heads, index, "")
        predictions = outputs[f"{prefix}prediction"].to_numpy()
        scale = (head.validation or {}).get("mae") or np.nanstd(predictions)
        tolerances |= {prefix + name: deployed.TOLERANCE * scale for name in RESULTS[:3]}
        tolerances |= {f"{prefix}in_domain": 0, f"{prefix}note_code": 0}
        if model.pipeline.has_feedback:
            noise = rng.normal(1, 1, len(rows))
            noise[len(rows) // 6 * 2] += 1e3  # an outlier
            results = replay.schedule_results(
                times, predictions + scale * noise, bool(timeline.time)
            )
            events.append(results)
            lab = pd.DataFrame(results[:, [0, 2]], results[:, 1]).dropna(subset=0).reindex(times)
            starts = rows.get(head.target, np.nan)
            table = table.assign(**{head.target: np.where(lab[0].isna(), starts, lab[0])})
            if timeline.time:
                table[KNOWN_AT_COLUMN] = timeline.format_times(lab[1].to_numpy())
    if model.pipeline.has_feedback:
        outputs = model.compute_outputs(Table(table))
    for prefix in (name_output(heads, index, "") for index in range(len(heads))):
        outputs[f"{prefix}note_code"] = outputs[f"{prefix}note"] != ""
    return Reference(rows, outputs, tolerances), np.hstack(events)
