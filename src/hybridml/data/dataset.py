"""The rows and columns that a fit uses."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from hybridml.data.condition import Condition
from hybridml.data.inputs import Inputs
from hybridml.data.selection import Selection
from hybridml.data.series import TimeSeries
from hybridml.data.splits import Folds, SplitPlan
from hybridml.data.windows import LagWindow
from hybridml.physics.mechanisms.base import Mechanism


@dataclass(frozen=True)
class Dataset:
    """The valid rows that measure at least one target."""

    target_units: dict[str, str | None]  # by the header of each target
    measured: np.ndarray  # (rows, targets), NaN where blank
    # The inputs and the columns derived from them, indexed by position in the table.
    frame: pd.DataFrame
    inputs: Inputs  # the columns of the table that the model reads
    selection: Selection  # the features
    physics_selection: Selection  # the features of a model without a residual learner
    mechanism: Mechanism
    plan: SplitPlan
    series: TimeSeries | None = None  # set if a row's prediction depends on earlier rows
    indicators: dict[str, list[str]] = field(default_factory=dict)  # as in `Features`
    condition: Condition | None = None  # `data.where`, or the one that excludes detected stops
    notes: list[str] = field(default_factory=list)
    table_sigma: np.ndarray | None = None  # (table rows, targets): known standard deviations
    table_limits: np.ndarray | None = None  # of censored results, as `read_limits` gives them

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def targets(self) -> list[str]:
        return list(self.target_units)

    @property
    def target(self) -> str:
        """The header of the only target."""
        (header,) = self.target_units
        return header

    @property
    def truth(self) -> np.ndarray:
        """(rows,): the measurements of the only target."""
        (column,) = self.measured.T
        return np.asarray(column)

    @property
    def numeric_columns(self) -> list[str]:
        """The numeric columns of the frame, but for the indicators of categories."""
        return [name for name in self.frame if name not in (*self.inputs.text, *self.indicators)]

    @property
    def windows(self) -> dict[str, LagWindow]:
        """The window behind each column of the frame that the history stage supplies."""
        if self.series is None:
            return {}
        windows = {
            column: LagWindow(column, 0) for column in self.series.columns
        } | self.series.windows
        return {name: windows[name] for name in self.frame if name in windows}

    @property
    def runs(self) -> TimeSeries | None:
        """The series, if each of its groups is one run that is integrated from its start."""
        return self.series if self.plan.stamps.continuous else None

    @property
    def unused_columns(self) -> dict[str, str]:
        """Why each of the table's other columns is not read."""
        reasons = self.selection.unused.items()
        return {header: reason for header, reason in reasons if header not in self.inputs.columns}

    @property
    def positions(self) -> np.ndarray:
        return self.frame.index.to_numpy()

    @property
    def sigma(self) -> np.ndarray | None:
        return None if self.table_sigma is None else self.table_sigma[self.positions]

    @property
    def limits(self) -> np.ndarray | None:
        return None if self.table_limits is None else self.table_limits[self.positions]

    @property
    def has_result(self) -> np.ndarray:
        """(rows,): a mask of the rows with a measurement, or with a limit such as <0.5."""
        results = (
            self.measured if self.limits is None else np.c_[self.measured, self.limits[..., 0]]
        )
        return np.asarray(np.isfinite(results).any(1))

    @property
    def groups(self) -> np.ndarray | None:
        return None if self.plan.groups is None else self.plan.groups[self.positions]

    @property
    def group_labels(self) -> np.ndarray:
        return np.array(self.plan.stamps.labels, object)[self.groups]

    @property
    def times(self) -> np.ndarray | None:
        return None if self.plan.times is None else self.plan.times[self.positions]

    @property
    def clusters(self) -> np.ndarray:
        return self.plan.get_clusters(self.positions)

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """Equal for rows with identical inputs, whatever their position."""
        if not len(self.frame.columns):
            return np.zeros(len(self), int)
        return pd.util.hash_pandas_object(self.frame, index=False).to_numpy()

    def create_folds(self, count: int) -> Folds:
        return self.plan.create_folds(self.positions, count)

    def select_rows(self, rows: np.ndarray) -> Self:
        """`rows` is a boolean mask or an array of indices."""
        return replace(self, frame=self.frame.iloc[rows], measured=self.measured[rows])

    def select_target(self, index: int) -> Self:
        """The dataset of one target, with the rows that measure it."""
        name = self.targets[index]
        units, measured = {name: self.target_units[name]}, self.measured[:, [index]]
        sigma = None if self.table_sigma is None else self.table_sigma[:, [index]]
        single = replace(
            self, target_units=units, measured=measured, table_sigma=sigma, table_limits=None
        )
        return single.select_rows(np.isfinite(measured[:, 0]))

    def drop_features(self) -> Self:
        """The dataset without the columns that only a residual learner would read."""
        selection, series, inputs = self.physics_selection, self.series, self.inputs
        names = {*selection.numeric_columns, *selection.categorical, *self.mechanism.columns}
        unread = {*inputs.columns, *self.windows} - names
        names |= {window.column for name, window in self.windows.items() if name in names}
        numeric = [column for column in inputs.numeric if column in names]
        inputs = replace(inputs, numeric=numeric, text=selection.categorical)
        if series:
            declared = {name: x for name, x in series.declared_windows.items() if name in names}
            columns = inputs.required_numeric
            series = replace(series, columns=columns, declared_windows=declared, added_windows={})
        frame = self.frame.drop(columns=list(unread), errors="ignore")
        return replace(self, frame=frame, inputs=inputs, selection=selection, series=series)

    def split_rows(self, test: np.ndarray) -> tuple[Self, Self]:
        """The training rows and the test rows, for one of `plan.tests`."""
        plan = self.plan.exclude_rows(test)
        training = replace(self.select_rows(plan.available[self.positions]), plan=plan)
        return training, self.select_rows(test[self.positions])
