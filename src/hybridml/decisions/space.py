"""The inputs to choose, as points of a unit cube."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hybridml.config.section import as_list
from hybridml.decisions.cases import Cases
from hybridml.decisions.goal import Request
from hybridml.decisions.simulator import Simulator
from hybridml.errors import InputError
from hybridml.tables.headers import match_column
from hybridml.tables.labels import canonicalize_labels, find_label_indices
from hybridml.tables.table import Table

MIN_LOG_RATIO = 100  # a positive range that spans this factor is searched in its logarithm
COARSE_KNOT_COUNT, FINE_KNOT_COUNT = 5, 51
EXTENT_MARGIN = 0.1  # in training ranges; it covers the domain's tolerance


@dataclass(frozen=True)
class Variable:
    column: str
    choices: np.ndarray  # the two ends of a range, or the labels or numbers to choose from
    is_discrete: bool
    is_profile: bool = False
    is_start: bool = False  # a run has it on its first row alone
    extent: tuple[float, float] = (0.0, 1.0)  # the coordinates in which the search is concentrated

    @property
    def is_logarithmic(self) -> bool:
        return not self.is_discrete and 0 < MIN_LOG_RATIO * self.choices[0] <= self.choices[1]

    def decode(self, units: np.ndarray) -> np.ndarray:
        """Coordinates in [0, 1] → values."""
        if self.is_discrete:
            return self.choices[(units * len(self.choices)).astype(int).clip(max=len(self) - 1)]
        low, high = self.choices
        values = low * (high / low) ** units if self.is_logarithmic else low + (high - low) * units
        return np.where(units < 1, values.clip(low, high), high)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The coordinates of the nearest allowed values. A blank gets an arbitrary one."""
        if self.is_discrete:
            return (pd.Index(self.choices).get_indexer(pd.Index(values)).clip(0) + 0.5) / len(self)
        ends, values = self.choices, np.nan_to_num(values).clip(*self.choices)
        ends, values = (np.log(ends), np.log(values)) if self.is_logarithmic else (ends, values)
        return np.asarray((values - ends[0]) / (ends[1] - ends[0]))

    def focus_on(self, values: np.ndarray) -> "Variable":
        """With the extent of the training `values`, which may be a small part of a range."""
        values = values[:0] if self.is_discrete else values[np.isfinite(values)]
        if not len(values) or not (width := np.ptp(units := self.encode(values))):
            return self
        low, high = units.min() - EXTENT_MARGIN * width, units.max() + EXTENT_MARGIN * width
        return replace(self, extent=(max(low, 0), min(high, 1)))

    def __len__(self) -> int:
        return len(self.choices)


@dataclass(frozen=True)
class Space:
    """The variants of one case. A profile is linear between `knot_count` evenly spaced rows."""

    variables: list[Variable]
    case: Cases
    knot_count: int = COARSE_KNOT_COUNT

    def __post_init__(self) -> None:
        if self.row_count == 1 and (names := [v.column for v in self.variables if v.is_profile]):
            raise InputError(f"profile={names[0]}: only balances with several rows have profiles")

    @property
    def row_count(self) -> int:
        return len(self.case.times)

    @cached_property
    def owners(self) -> np.ndarray:
        """(dimensions,): the index of each coordinate's variable."""
        counts = [
            min(self.knot_count, self.row_count) if v.is_profile else 1 for v in self.variables
        ]
        return np.arange(len(counts)).repeat(counts)

    @property
    def max_knot_count(self) -> int:
        """The most coordinates that one variable has."""
        return int(np.bincount(self.owners).max())

    @cached_property
    def level_counts(self) -> np.ndarray:
        """(dimensions,): the number of choices, or 0 for a range."""
        return np.array([len(v) * v.is_discrete for v in self.variables])[self.owners]

    @cached_property
    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """The low end and the width of each coordinate's `Variable.extent`, each (dimensions,)."""
        low, high = np.array([v.extent for v in self.variables])[self.owners].T
        return low, high - low

    def refine(self) -> "Space":
        """The space in which a profile is free on every row, unless the run is a long one."""
        return replace(self, knot_count=FINE_KNOT_COUNT)

    def snap(self, points: np.ndarray) -> np.ndarray:
        """Points (points, dimensions), clipped to the cube and with one coordinate for a choice."""
        points, counts = points.clip(0, 1), self.level_counts.clip(1)
        centres = (np.minimum(np.floor(points * counts), counts - 1) + 0.5) / counts
        return np.where(self.level_counts > 0, centres, points)

    def decode(self, points: np.ndarray) -> Cases:
        cases = self.case.select(np.zeros(len(points), int))
        for index, variable in enumerate(self.variables):
            knots = points[:, self.owners == index]
            values = variable.decode(_interpolate(knots, self.row_count))
            if variable.is_start:
                values[:, 1:] = np.nan
            cases.columns[variable.column] = values.ravel()
        return cases

    def encode(self, cases: Cases) -> np.ndarray:
        """The points (cases, dimensions) nearest to the cases' own settings."""
        columns = []
        for index, variable in enumerate(self.variables):
            rows = cases.sample_rows(int((self.owners == index).sum()))
            rows = rows if variable.is_profile else cases.edges[:-1, None]
            columns.append(variable.encode(cases.columns[variable.column])[rows])
        return np.hstack(columns)


def _interpolate(knots: np.ndarray, row_count: int) -> np.ndarray:
    """(points, knots) → (points, rows)."""
    positions = np.linspace(0, knots.shape[1] - 1, row_count)
    left = positions.astype(int)
    steps = knots[:, np.minimum(left + 1, knots.shape[1] - 1)] - knots[:, left]
    return np.asarray(knots[:, left] + (positions - left) * steps)


def normalize_labels(labels: pd.Series, levels: list[str]) -> np.ndarray:
    """Each label as training spelled it, or in its canonical form if it is new."""
    indices = find_label_indices(labels, levels)
    known = np.array([*levels, ""], object)[indices]
    if (indices < 0).any():
        known[indices < 0] = canonicalize_labels(labels[indices < 0]).to_numpy(object)
    return known


def parse_variables(simulator: Simulator, request: Request) -> list[Variable]:
    if not isinstance(vary := request.vary, Mapping) or not vary:
        raise InputError("vary must name at least one input with its range, as in vary.T=[60,110]")
    variables: dict[str, Variable] = {}
    for name, choices in vary.items():
        column = _find_input(simulator, name, f"vary.{name}")
        if column in variables:
            raise InputError(f"vary names the input '{column}' twice")
        try:
            variables[column] = _parse_variable(simulator, column, choices)
        except InputError as error:
            raise InputError(f"vary.{name}={choices}: {error}") from None
    for name in as_list(request.profile or []):
        column = _find_input(simulator, name, f"profile={name}")
        if column not in variables:
            raise InputError(f"profile={name}: give its range too, as in vary.{name}=[0,1]")
        if variables[column].is_start:
            raise InputError(f"profile={name}: the equations read it at the start of a run alone")
        variables[column] = replace(variables[column], is_profile=True)
    if request.extrapolate or simulator.observations is None:
        return list(variables.values())
    return [v.focus_on(simulator.observations.cases.columns[c]) for c, v in variables.items()]


def _find_input(simulator: Simulator, name: str, key: str) -> str:
    time = simulator.timeline.time if simulator.timeline else None
    columns = [column for column in simulator.known_inputs.columns if column != time]
    if name == time or (column := match_column(name, columns)) is None:
        raise InputError(
            f"{key}: '{name}' is not among the model's inputs that can vary: {', '.join(columns)}"
        )
    return column


def _parse_variable(simulator: Simulator, column: str, choices: Any) -> Variable:
    """Two numbers are a range, unless they are a set. Any other count is a list of choices."""
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str | Mapping)
    if not is_list or not len(items := list(choices)):
        raise InputError("should be a range such as [60,110], or a list of labels")
    if isinstance(choices, set | frozenset):
        items = sorted(items, key=str)
    if column in simulator.levels:
        labels = Table(pd.DataFrame({column: items})).read_labels(column)
        return Variable(column, pd.unique(normalize_labels(labels, simulator.levels[column])), True)
    try:
        numbers = np.array([float(item) for item in items])
    except (TypeError, ValueError):
        raise InputError(f"'{column}' is numeric, so this should be a range of numbers") from None
    if not all(map(math.isfinite, numbers)):
        raise InputError("each number must be finite")
    is_range = len(numbers) == 2 and not isinstance(choices, set | frozenset)
    if is_range and numbers[0] > numbers[1]:
        raise InputError("the low end of the range must come first")
    numbers, is_start = np.unique(numbers), column in simulator.start_columns
    return Variable(column, numbers, not is_range or len(numbers) == 1, is_start=is_start)
