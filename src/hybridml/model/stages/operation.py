"""The stages that check the plant's operation: `data.where`, and frozen inputs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from hybridml.data.condition import Condition
from hybridml.kernels.online import operation
from hybridml.kernels.online.step import Step
from hybridml.model.stages.base import Stage, State
from hybridml.model.stages.batch import Batch

HOLD_RESULT = Step(operation.advance_condition, None, 1)


class RowFilter(Stage, tag="row_filter"):
    """Invalidates the rows that do not meet `data.where`. Its state is the last row's result."""

    condition: Condition
    has_history: bool  # a row that reads a blank then takes the result of the previous row

    def create_state(self) -> State:
        return {"result": np.zeros(1)}

    def run(self, states: Sequence[State], batch: Batch) -> None:
        rows = batch.rows
        results = own_results = torch.as_tensor(rows.condition_results)
        if self.has_history:
            results = rows.run_step(HOLD_RESULT, states, own_results[:, None])[:, 0]
        rows.is_excluded = rows.to_mask(~(results.abs() > 0))
        is_blank = rows.to_mask(own_results.isnan())
        unmet_note, blank_note = self.condition.describe_rows(np.array([0, np.nan]))
        rows.messages.replace(rows.is_excluded & ~is_blank, unmet_note)
        rows.messages.replace(rows.is_excluded & is_blank, blank_note)
        rows.is_valid = rows.is_valid & ~rows.is_excluded


class FrozenInputs(Stage, tag="frozen_inputs"):
    """Flags the rows in which an input has been constant for longer than its limit.

    Its state is (columns, 3): each input's last value, that value's first time and its last time.
    """

    columns: list[str]
    limits: list[float]  # in the unit of the timeline
    notes: list[str]

    @cached_property
    def _step(self) -> Step:
        parameters = operation.FrozenParameters(np.array(self.limits, float))
        return Step(operation.advance_frozen_inputs, parameters, len(self.columns))

    def create_state(self) -> State:
        return {"readings": np.full((len(self.columns), 3), np.nan)}

    def run(self, states: Sequence[State], batch: Batch) -> None:
        rows = batch.rows
        values = torch.stack([batch.values[column] for column in self.columns])
        values = values.where(~torch.as_tensor(rows.is_excluded), torch.nan)
        inputs = torch.cat([torch.as_tensor(rows.times)[None], values]).T
        if rows.has_any(is_frozen := rows.run_step(self._step, states, inputs) > 0):
            for output in batch.outputs:
                output.in_domain = output.in_domain & ~is_frozen.any(1)
                for mask, note in zip(is_frozen.T, self.notes, strict=True):
                    batch.add_note(output, mask, note)
