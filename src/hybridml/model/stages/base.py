"""The base classes of stages."""

from collections.abc import Sequence
from dataclasses import field

import numpy as np

from hybridml.model.stages.batch import Batch
from hybridml.parts import Part

State = dict[str, np.ndarray]


class Stage(Part):
    """One step of the pipeline. It adds its results to the batch.

    A stage without state implements `forward` in plain torch, which the exports trace, and
    `annotate`. A stage with state overrides `run`.
    """

    def create_state(self) -> State:
        """The state of a group that has no rows yet."""
        return {}

    def run(self, states: Sequence[State], batch: Batch) -> None:
        """`states` follow the batch's segments, and are advanced in place past their rows."""
        self.forward(batch)
        if batch.context is not None:
            self.annotate(batch)

    def forward(self, batch: Batch) -> None:
        raise NotImplementedError

    def annotate(self, batch: Batch) -> None:
        """Add messages to the rows."""


class TargetStage(Stage):
    """A stage that works on the output of one target."""

    target_index: int = field(default=0, kw_only=True)
