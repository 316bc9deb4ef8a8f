"""The stages of a model, in the order in which every prediction, stream and export runs them.

row filter → history → physics → heads → frozen inputs, where each target's head is
residual → guard → feedback → interval
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple, Self

from torch import Tensor

from hybridml.data.features import Features
from hybridml.data.inputs import Inputs
from hybridml.data.timeline import Timeline
from hybridml.model.chunks import apply_in_chunks
from hybridml.model.sample import Sample
from hybridml.model.stages.base import Stage, State, TargetStage
from hybridml.model.stages.batch import Batch, IntervalOptions, RowContext
from hybridml.model.stages.feedback import Feedback
from hybridml.model.stages.guard import Guard
from hybridml.model.stages.history import History
from hybridml.model.stages.interval import Interval
from hybridml.model.stages.operation import FrozenInputs, RowFilter
from hybridml.model.stages.physics import Physics
from hybridml.model.stages.residual import ResidualCorrection
from hybridml.model.stages.state_filter import StateFilter
from hybridml.parts import Part
from hybridml.physics.expressions.evaluation import Values

GroupState = dict[str, State]  # by the name of the stage


class RowResults(NamedTuple):
    """The results of one target. Rows are the last axis."""

    mechanism: Tensor
    prediction: Tensor
    lower: Tensor
    upper: Tensor
    members: Tensor  # (members, rows)


class Head(Part, tag="head"):
    """The stages of one target, and what training recorded about it."""

    target: str  # the column's header
    name: str  # the prefix of its output columns, if there are several targets
    unit: str | None
    residual: ResidualCorrection | None
    guard: Guard
    feedback: Feedback | None
    interval: Interval
    sample: Sample | None = None
    validation: dict[str, float] | None = None  # the out-of-fold MAE and bias


class Pipeline(Part, tag="pipeline"):
    inputs: Inputs
    features: Features
    history: History | None  # None if a prediction depends on its own row only
    physics: Physics
    heads: Sequence[Head]
    row_filter: RowFilter | None = None
    frozen_inputs: FrozenInputs | None = None
    state_filter: StateFilter | None = None  # the feedback of all heads together

    @property
    def timeline(self) -> Timeline | None:
        return self.history.timeline if self.history else None

    @property
    def stages(self) -> dict[str, Stage]:
        """The stages that are present, by the names under which a stream saves their states."""
        stages: dict[str, Stage | None] = {"row filter": self.row_filter}
        stages |= {"history": self.history, "physics": self.physics}
        for index, head in enumerate(self.heads):
            for name in ("residual", "guard", "feedback"):
                stages[f"{name} {index}"] = getattr(head, name)
        stages["state filter"] = self.state_filter
        stages |= {f"interval {index}": head.interval for index, head in enumerate(self.heads)}
        stages["frozen inputs"] = self.frozen_inputs
        return {name: stage for name, stage in stages.items() if stage is not None}

    @property
    def term_names(self) -> list[str]:
        """The output columns besides those of the heads."""
        return [
            *self.physics.term_names,
            *(self.state_filter.reported if self.state_filter else []),
        ]

    @cached_property
    def has_feedback(self) -> bool:
        return self.state_filter is not None or any(head.feedback for head in self.heads)

    def select_target(self, index: int) -> Self:
        """For algebraic physics, the pipeline of one target alone."""
        return self._keep_head(index, self.physics.select_target(index))

    def list_row_pipelines(self) -> list[Self]:
        """A pipeline for each target that `evaluate_rows` can predict."""
        return list(starmap(self._keep_head, enumerate(self.physics.list_row_stages())))

    def _keep_head(self, index: int, physics: Physics) -> Self:
        if len(self.heads) == 1:
            return self
        head = self.heads[index]
        stages = {n: x for n, x in head.named_children() if isinstance(x, TargetStage)}
        changes: dict[str, Any] = {name: replace(x, target_index=0) for name, x in stages.items()}
        return replace(self, physics=physics, heads=[replace(head, **changes)])

    def create_state(self) -> GroupState:
        return {name: stage.create_state() for name, stage in self.stages.items()}

    def create_batch(
        self,
        values: Values,
        corrects: bool = True,
        interval: IntervalOptions | None = None,
        context: RowContext | None = None,
    ) -> Batch:
        """`values` are the input columns as `Features.to_tensors` gives them."""
        return Batch.from_inputs(values, self.features, corrects, interval, context)

    def forward(self, batch: Batch) -> None:
        """Run the stages after the physics, but for the feedback. This is plain torch."""
        for head in self.heads:
            for stage in (head.residual, head.guard, head.interval):
                if stage is not None:
                    stage(batch)

    def evaluate_rows(
        self, values: Values, corrects: bool = True, interval: IntervalOptions | None = None
    ) -> RowResults:
        """For one of `list_row_pipelines`, without feedback. `values` includes lagged columns."""

        def evaluate_chunk(*columns: Tensor) -> list[Tensor]:
            batch = self.create_batch(dict(zip(values, columns, strict=True)), corrects, interval)
            self.physics(batch)
            self(batch)
            (output,) = batch.outputs
            members = output.restrict(output.members)
            return [output.mechanism, output.prediction, output.lower, output.upper, members]

        return RowResults(*apply_in_chunks(evaluate_chunk, list(values.values())))
