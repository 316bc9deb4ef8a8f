"""The rows that pass through the stages, and what each stage adds to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hybridml.data.features import Features
from hybridml.data.messages import RowMessages
from hybridml.kernels.online.step import Step
from hybridml.model.kalman.equations import FreeRun
from hybridml.physics.expressions.evaluation import Values

# A fixed text, or a function from the details (rows, ...) of some rows to a text for each.
NoteText = str | Callable[[np.ndarray], list[str]]


class IntervalOptions(NamedTuple):
    level: float
    side: str = "both"
    confidence: float | None = None
    group_offsets: str = "any"


class Range(NamedTuple):
    """Limits that broadcast against (rows,). None is no limit."""

    low: Tensor | None = None
    high: Tensor | None = None

    def clip(self, values: Tensor) -> Tensor:
        return values if self.low is None and self.high is None else values.clamp(*self)


class RangeCheck(NamedTuple):
    """An input of the physics, or the arguments of a `learn`, against the training data."""

    name: str
    description: str  # of a row that fails the check
    excess: Tensor  # (rows,): the distance beyond the range, in ranges; negative inside
    is_learned: bool  # it is an argument of a `learn`
    limits_domain: bool  # a row beyond it is flagged, and does not merely get a note


def describe_range(name: str, low: float, high: float) -> str:
    return f"'{name}' is outside its training range, {low:.6g} to {high:.6g}"


class LaggedInputs(NamedTuple):
    """The output of the history stage. Rows are the first axis."""

    windows: Tensor  # (rows, windows); NaN where a blank could not be filled
    row_numbers: Tensor  # within the group, in training steps; an isolated gap counts for one
    clock: Tensor  # as `row_numbers`, but a gap counts for its duration


@dataclass
class RowContext:
    """What a batch holds besides tensors. In `TracedRows`, its arrays are symbolic tensors."""

    is_traced: ClassVar[bool] = False

    messages: RowMessages
    is_valid: np.ndarray  # (rows,): the inputs are complete; false for padding
    labels: dict[str, np.ndarray]  # the cells of each categorical input
    measured: np.ndarray  # (rows, targets), NaN where blank
    times: np.ndarray
    segments: list[slice]  # the rows of each group, in time order; one for each state
    known_at: np.ndarray | None = None  # when each row's measurements were reported, NaN if unknown
    horizon: int = 0  # in training steps: how long a row waits for `Stream.measure`
    lagged: LaggedInputs = field(init=False)
    condition_results: np.ndarray = field(init=False)  # (rows,), if the model has `data.where`
    is_excluded: np.ndarray = field(init=False)  # (rows,): the row does not meet it

    def __post_init__(self) -> None:
        self.is_excluded = np.zeros(len(self.times), bool)

    @property
    def has_labels(self) -> np.ndarray:
        """(rows,): no categorical input is blank."""
        is_given = [labels != "" for labels in self.labels.values()]
        return np.asarray(np.all([np.ones(len(self.times), bool), *is_given], 0))

    def to_mask(self, flags: Tensor) -> np.ndarray:
        """Booleans in the form of `is_valid`."""
        return flags.numpy()

    def has_any(self, mask: np.ndarray | Tensor) -> bool:
        """False only if the work for the rows of `mask` can be skipped."""
        return self.is_traced or bool(mask.any())

    def run_step(self, step: Step, states: Sequence[Any], inputs: Tensor) -> Tensor:
        """(rows, inputs) → (rows, outputs), advancing each segment's state. Padding gives NaN."""
        values = inputs.detach().contiguous().numpy()
        outputs = np.empty((len(values), step.output_count))
        outputs[self.segments[-1].stop :] = np.nan
        pairs = zip(states, self.segments, strict=True)
        step.run_groups([(state, values[segment], outputs[segment]) for state, segment in pairs])
        return torch.from_numpy(outputs)

    def add_note(
        self, messages: RowMessages, mask: np.ndarray, text: NoteText, details: Any
    ) -> None:
        if mask.any():
            messages.add(mask, text if isinstance(text, str) else text(np.asarray(details)[mask]))


class TargetOutput:
    """One target's results, which the stages fill in. Tensors are (rows,) unless noted."""

    # Set by the physics.
    mechanism: Tensor  # the equations without their learned terms; zero if there are none
    base: Tensor  # with their learned terms
    members: Tensor  # (members, rows); the residual stage replaces them
    messages: RowMessages
    is_new: np.ndarray  # the model has not seen the row's measurement
    # Set by the guard.
    unguarded: Tensor
    fade_weight: Tensor | None
    prediction: Tensor
    prediction_range: Range
    interval_range: Range
    coordinates: Tensor  # (rows, domain axes)
    in_domain: Tensor
    error_factor: Tensor  # at least 1; it grows where a correlation of the inputs is broken
    relation_error: Tensor | float = 0.0  # what such a break adds; logarithmic for a ratio
    extrapolation_factor: Tensor  # 0 in the domain; it grows with the distance from it
    is_valid: np.ndarray  # the row gets a prediction
    # Set by the feedback.
    half_widths: tuple[Tensor, Tensor] | None = None  # below and above; logarithmic for a ratio
    # Set by the interval.
    lower: Tensor
    upper: Tensor

    def __init__(self, mechanism: Tensor, base: Tensor, members: Tensor) -> None:
        self.mechanism, self.base, self.members = mechanism, base, members

    def restrict(self, values: Tensor) -> Tensor:
        """Apply the guard's fade and limits to predictions (..., rows)."""
        if self.fade_weight is not None:
            values = self.base + self.fade_weight * (values - self.base)
        return self.prediction_range.clip(values)


@dataclass
class Batch:
    """`values` holds float64 columns (rows,) by name, and for a category the index of its level."""

    values: dict[str, Tensor]
    encoder: Features
    corrects: bool = True  # apply the learned terms and the residual
    interval: IntervalOptions | None = None  # None skips the interval
    context: RowContext | None = None
    # Zeros that were added to some columns, by name, so that autograd can differentiate by them.
    shifts: dict[str, Tensor] = field(default_factory=dict)
    requires_slopes: bool = False  # balances then set `constant_slopes`
    # Set by the stages.
    constant_slopes: dict[str, Values] = field(default_factory=dict)  # by constant and output
    history_factor: Tensor | float = 1.0  # on the interval's width, where the history is short
    is_coarse: Tensor | None = None  # (rows,): too far apart for the lags, and so flagged
    has_mechanism: bool = True
    terms: dict[str, Tensor] = field(default_factory=dict)  # further output columns
    range_checks: list[RangeCheck] = field(default_factory=list)
    outputs: list[TargetOutput] = field(default_factory=list)
    run_times: np.ndarray = field(init=False)  # as the equations of balances read them
    create_free_run: Callable[[], FreeRun] = field(init=False)  # for the state filter

    @classmethod
    def from_inputs(
        cls,
        values: Values,
        encoder: Features,
        corrects: bool = True,
        interval: IntervalOptions | None = None,
        context: RowContext | None = None,
    ) -> Self:
        """Add the indicators of categories to the input columns. A blank label gives NaN."""
        indicators = encoder.compute_indicators(values)
        for name, (column, _) in encoder.indicators.items() if context and context.labels else []:
            indicators[name][context.labels[column] == ""] = np.nan  # type: ignore[union-attr]
        return cls({**values, **indicators}, encoder, corrects, interval, context)

    @property
    def rows(self) -> RowContext:
        assert self.context is not None, "a stage with state needs a context"
        return self.context

    def add_note(
        self, owner: RowContext | TargetOutput, mask: Tensor, text: NoteText, details: Any = None
    ) -> None:
        """Add a note to those rows of `mask` (rows,) that are valid for `owner`."""
        rows = self.rows
        rows.add_note(owner.messages, owner.is_valid & rows.to_mask(mask), text, details)

    @cached_property
    def features(self) -> Tensor:
        """(rows, features). Read it only after the physics, whose states may be among them."""
        return self.encoder(self.values)
