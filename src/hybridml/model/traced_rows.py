"""Runs all stages on one symbolic row, so that a stream and an export can evaluate its graph."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hybridml.data.inputs import drop_duplicates
from hybridml.data.validity import is_finite
from hybridml.graph.nodes import StepCall
from hybridml.graph.tracing import trace_call
from hybridml.kernels.online.step import Step
from hybridml.model.pipeline import Pipeline
from hybridml.model.stages.batch import Batch, IntervalOptions, NoteText, RowContext
from hybridml.physics.expressions.evaluation import Values

MECHANISM = "(mechanism)"


class TracedNote(NamedTuple):
    mask: Tensor
    text: NoteText
    details: Tensor | None = None


@dataclass
class TracedMessages:
    """Records what `RowMessages` would write."""

    mask: Tensor
    notes: tuple[TracedNote, ...] = ()

    def add(self, rows: Tensor, message: NoteText, details: Tensor | None = None) -> None:
        self.notes += (TracedNote(rows, message, details),)

    extend = replace = add

    def select_rows(self, rows: slice) -> Self:
        return copy(self)


class TracedRows(RowContext):
    """A stage's state is its name here."""

    is_traced = True
    has_labels: Any = None

    def to_mask(self, flags: Tensor) -> Any:
        return flags

    def run_step(self, step: Step, states: Sequence[Any], inputs: Tensor) -> Tensor:
        return trace_call(StepCall(states[0], step), inputs)

    def add_note(self, messages: Any, mask: Any, text: NoteText, details: Any) -> None:
        messages.add(mask, text, details)


def list_row_columns(pipeline: Pipeline) -> list[str]:
    """The numeric columns, the categories, and what only `data.where` reads."""
    names = pipeline.inputs.columns
    if row_filter := pipeline.row_filter:
        names = names + row_filter.condition.inputs.numeric + list(row_filter.condition.labels)
    return drop_duplicates(names)


def run_traced_row(
    pipeline: Pipeline,
    corrects: bool,
    interval: IntervalOptions,
    horizon: int,
    cells: Values,
    signals: Sequence[Tensor],
    run_physics: Callable[[Batch], None] | None = None,
) -> Batch:
    """The batch after all stages.

    `cells` holds `list_row_columns`, with categories as `trace_graph` encodes them, and `MECHANISM`
    if that is Python code. `signals` are the time, the report time and each target's measurement.
    `run_physics` replaces a physics stage that cannot be traced.
    """
    (time, known_at, *measured), inputs = signals, pipeline.inputs
    has_labels = is_complete = torch.ones_like(time, dtype=torch.bool)
    values, is_labelled = dict(cells), {}
    for categories in pipeline.features.categorical:
        code, unseen_code = values[categories.column], len(categories.levels)
        values[categories.column] = code.clamp(max=unseen_code)
        is_labelled[categories.column] = code <= unseen_code
        has_labels = has_labels & is_labelled[categories.column]
    condition = pipeline.row_filter.condition if pipeline.row_filter else None
    for name in {*inputs.numeric, *(condition.inputs.numeric if condition else [])}:
        values[name] = _mask_missing_values(values[name], inputs.missing_values)
    for name in inputs.required_numeric:
        is_complete = is_complete & ~values[name].isnan()

    is_valid = is_complete & has_labels
    targets = _mask_missing_values(torch.stack(measured, 1), inputs.missing_values)
    fields: list[Any] = [TracedMessages(~is_valid), is_valid, {}, targets, time, [], known_at]
    rows: Any = TracedRows(*fields, horizon=horizon)  # type: ignore[misc]
    rows.has_labels, rows.is_excluded = has_labels, torch.zeros_like(has_labels)
    rows.condition_results = condition(values) if condition else None
    batch = pipeline.create_batch(values, corrects, interval, rows)
    for name, (column, _) in pipeline.features.indicators.items():
        batch.values[name] = batch.values[name].where(is_labelled[column], torch.nan)
    for name, stage in pipeline.stages.items():
        if name == "physics" and MECHANISM in cells:
            pipeline.physics(batch, cells[MECHANISM])
            stage.annotate(batch)
        elif name == "physics" and run_physics:
            run_physics(batch)
        else:
            stage.run([name], batch)  # type: ignore[list-item]
    return batch


def _mask_missing_values(values: Tensor, missing_values: Sequence[float | str]) -> Tensor:
    is_given = is_finite(values)
    for sentinel in missing_values:
        is_given = is_given if isinstance(sentinel, str) else is_given & (values != sentinel)
    return values.where(is_given, torch.nan)
