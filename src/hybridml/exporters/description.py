"""What the format writers receive in place of a model: inputs, states, graphs and test data."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, nn

from hybridml import __version__
from hybridml.data.timeline import Timeline
from hybridml.errors import InputError
from hybridml.graph.nodes import Node
from hybridml.kernels.online.step import Step
from hybridml.tables.captions import append_unit

RESULTS = ("prediction", "lower", "upper", "in_domain")
RELATIVE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Input:
    """A category has `levels`. Its value in a graph is its label's index, or NaN if it is blank."""

    name: str
    unit: str | None = None
    limits: tuple[float, float] | None = None  # the training range
    default: float = 0.0  # a synthetic value, never that of a training row
    levels: Sequence[str] = ()
    # Each spelling that `predict` accepts → its level's index, or NaN for a missing value.
    codes: Mapping[str, float] = field(default_factory=dict)
    is_parameter: bool = False  # read only for the initial states
    column: str | None = None  # that it is read from, if it is a parameter or a test for one label
    is_optional: bool = False  # a row may lack its column
    unseen_code: float = -1

    @property
    def label(self) -> str:
        return append_unit(self.name, self.unit)

    def describe(self, encoded: bool) -> str:
        if self.levels:
            items = (f"{i} for {x!r}" if encoded else repr(x) for i, x in enumerate(self.levels))
            return f"{self.name}, a category: {', '.join(items)}"
        if self.is_parameter:
            return f"{self.label if encoded else self.column}, read on a run's first row"
        if self.column:
            return f"{self.name}: 1 if so, and else 0" if encoded else f"{self.column}, a label"
        if self.limits is None:
            return self.label
        return "{}, trained from {:.6g} to {:.6g}".format(self.label, *self.limits)


@dataclass(frozen=True)
class Reference:
    """The rows on which an export is verified. They are never written to it."""

    inputs: pd.DataFrame  # a column for each input
    outputs: pd.DataFrame  # the expected values, for all or some of those rows
    tolerances: Mapping[str, float]  # absolute, for each output that is compared

    def compare_outputs(self, actual: pd.DataFrame) -> float:
        """The first output's largest error on the rows of `actual`. Raises if any is too large."""
        actual, expected = actual.align(self.outputs, "inner", axis=0)
        for name, tolerance in self.tolerances.items():
            # A code is compared only as zero or not, since `predict` has text in its place.
            x, y = (
                z[name].to_numpy(expected[name].dtype).astype(float) for z in (actual, expected)
            )
            if not np.allclose(x, y, RELATIVE_TOLERANCE, tolerance, equal_nan=True):
                raise InputError(
                    f"the exported {name} differs from predict's, so no file was written"
                )
        name = next(iter(self.tolerances))
        return float((actual[name] - expected[name]).abs().fillna(0).to_numpy().max(initial=0))


class MeasurementCall(NamedTuple):
    """The step function that queues a measurement in the state of `stage`."""

    stage: str
    function: Callable[..., int]
    constants: tuple[float, ...]  # its last arguments

    def format_call(self, names: Mapping[str, str]) -> str:
        """`names` holds the text of those other arguments that are not passed by their own name."""
        others = list(self.function.__annotations__)[: -1 - len(self.constants)]
        arguments = [*(names.get(name, name) for name in others), *map(repr, self.constants)]
        return f"{self.function.__name__}({', '.join(arguments)})"


@dataclass(frozen=True)
class Sensor:
    """What a model with state has besides its graph, whose calls advance `states`.

    The graph reads the time, the report time and each target's measurement, and then the inputs.
    """

    steps: Mapping[str, Step]  # by `StepCall.identifier`
    states: Mapping[str, dict[str, np.ndarray]]  # of a group without rows
    capacities: Mapping[str, int]  # of the ring buffers, where they cannot grow
    targets: Mapping[str, str]  # the column of each, with the prefix of its outputs
    timeline: Timeline
    notes: Mapping[int, str]  # by their codes
    model_hash: str
    operation_count: int  # an upper estimate for a row
    further_work: str = ""  # continues the sentence on that
    measurement: MeasurementCall | None = None
    # Functions, graphs, tables and numbers that replace those of these names in the step functions.
    definitions: Mapping[str, Any] = field(default_factory=dict)
    # For each target the index of the input that is its start value, or −1. Empty if none has one.
    start_inputs: Sequence[int] = ()
    span: tuple[float, float] | None = None  # the start time and the duration of a typical run
    # For each reference row its time, and with `measurement` for each target the value, sample time
    # and report time of a measurement that is added before the row; NaN if there is none.
    events: np.ndarray = field(default_factory=lambda: np.empty((0, 1)))

    @property
    def functions(self) -> list[Callable[..., Any]]:
        calls = filter(None, [*self.steps.values(), self.measurement])
        return [call.function for call in calls]

    @property
    def waiting_capacity(self) -> int:
        """The number of rows for which C waits for a start value that comes as a measurement."""
        return self.capacities["tracked"] if self.start_inputs and self.measurement else 0

    def list_measurements(self, row: int) -> list[tuple[int, list[float]]]:
        """The targets that are measured before a reference row, each with its three numbers."""
        samples = enumerate(self.events[row, 1:].reshape(-1, 3).tolist())
        return [(target, sample) for target, sample in samples if np.isfinite(sample[0])]

    def describe_cost(self, input_count: int) -> list[str]:
        size = 8 + self.waiting_capacity * 8 * (2 + len(self.targets) + input_count)
        size += 8 * bool(self.waiting_capacity)
        for key, array in (item for state in self.states.values() for item in state.items()):
            slot_count = self.capacities.get(key.partition("_")[0], len(array) or 1)
            size += 8 if key.endswith("_ring") else 8 * slot_count * (array[:1].size or 1)
        return [
            f"A group's state takes {size:,} bytes.",
            f"A step takes at most about {self.operation_count:,} arithmetic operations"
            f"{self.further_work}.",
        ]


@dataclass(frozen=True)
class EquationConstraints:
    """Implicit equations for a solver. `results` read the model's inputs and then the unknowns."""

    unknowns: dict[str, Node]  # their solutions, from the inputs
    results: dict[str, Node]  # the prediction, and then a residual for each unknown


@dataclass(frozen=True)
class ExportModel:
    """A model as graphs, for the formats that are printed as formulas.

    `results` are the `RESULTS`, the mechanism and the learned terms. With a `sensor`, each target
    has those first five and a note code, and the terms follow.
    """

    title: str
    inputs: list[Input]
    results: dict[str, Node]
    remarks: list[str]
    reference: Reference
    examples: pd.DataFrame  # synthetic rows to show: the inputs, and then the `RESULTS`
    result_units: Mapping[str, str | None] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # the results' names in an FMU
    prefix: str | None = None  # of the exported symbols; None selects each format's default
    notices: Sequence[str] = ()  # how it differs from the saved model
    sensor: Sensor | None = None
    trace_constraints: Callable[[], EquationConstraints] | None = (
        None  # if there are implicit equations
    )

    @property
    def input_names(self) -> list[str]:
        return [item.name for item in self.inputs]

    def get_sensor(self) -> Sensor:
        assert self.sensor is not None
        return self.sensor

    def encode_inputs(self, rows: pd.DataFrame) -> np.ndarray:
        """(rows, inputs), with each label as its index, −1 if it is unseen and NaN if blank."""
        encoded = np.empty((len(rows), len(self.inputs)))
        for index, item in enumerate(self.inputs):
            column = rows.iloc[:, index]
            encoded[:, index] = (
                [item.codes.get(x, item.unseen_code) for x in column] if item.codes else column
            )
        return encoded

    def format_header(self, first_index: int, encoded: bool = True) -> Iterator[str]:
        """The lines of the opening comment. With `encoded`, a category is passed as a number."""
        yield f"{self.title}, written by hybridml {__version__}."
        yield from ("", *self.remarks, *self.notices, "", "Inputs, in this order:")
        for index, item in enumerate(self.inputs, first_index):
            yield f"  {index}: {item.describe(encoded)}"
        if len(self.examples):
            yield from ("", f"Check values, as inputs -> {', '.join(RESULTS)}:")
            cells, results = np.hsplit(self.examples.to_numpy(object), [len(self.inputs)])
            cells = self.encode_inputs(self.examples) if encoded else cells
            for inputs, outputs in zip(cells.tolist(), results.astype(float), strict=True):
                yield f"  {', '.join(map(repr, inputs))} -> " + ", ".join(
                    f"{value:.10g}" for value in outputs
                )


@dataclass(frozen=True)
class TensorModel:
    """A model as a torch module from a list of columns, each (rows,), to a tuple of outputs.

    A category's column holds its level's index, `len(levels)` if unseen, and one more if blank.
    """

    module: nn.Module
    inputs: list[Input]
    example_columns: list[Tensor]
    output_names: list[str]  # the first correspond to the keys of `reference.tolerances`
    metadata: dict[str, str]
    remarks: list[str]
    reference: Reference


def format_comment(lines: Iterable[str], marker: str, width: int) -> str:
    """Text as comment lines. No character of a user's name can end a line or hide one."""
    wrapped = (
        part
        for line in lines
        for part in textwrap.wrap(
            escape_unprintable(line),
            width - len(marker),
            subsequent_indent="    " * line.startswith(" "),
            break_on_hyphens=False,
        )
        or [""]
    )
    return "\n".join((marker + part).rstrip() for part in wrapped)


def escape_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
