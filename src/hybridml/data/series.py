"""All rows of a table in time order, including those without a measurement."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd

from hybridml.config import limits
from hybridml.config.data import Data
from hybridml.data.inputs import Inputs
from hybridml.data.splits import SplitPlan
from hybridml.data.timeline import Timeline
from hybridml.data.timestamps import is_row_order
from hybridml.data.windows import LagWindow, Readings
from hybridml.errors import InputError
from hybridml.physics.expressions import tree
from hybridml.physics.expressions.parsing import parse_statements
from hybridml.tables.table import Table

MAX_REACH = 20_000  # rows


@dataclass(frozen=True)
class TimeSeries:
    """Arrays are sorted by group, and by time within a group."""

    timeline: Timeline
    positions: np.ndarray  # of each row in the table
    groups: np.ndarray  # numbered in the order in which the groups start
    times: np.ndarray
    steps: np.ndarray  # since the group's previous row; inf for its first row
    declared_windows: dict[str, LagWindow]  # those in the user's formulas, by name
    frame: pd.DataFrame  # the input columns as read, with their blanks
    columns: list[str]  # those of the frame that have a history
    added_windows: dict[str, LagWindow] = field(default_factory=dict)  # by the fit
    is_excluded: np.ndarray | None = None  # (rows,): the row does not meet `data.where`

    @property
    def windows(self) -> dict[str, LagWindow]:
        return self.declared_windows | self.added_windows

    @classmethod
    def from_plan(
        cls,
        table: Table,
        data: Data,
        plan: SplitPlan,
        declared_windows: dict[str, LagWindow],
        is_excluded: np.ndarray,
    ) -> Self:
        """The series of the columns that the declared windows read.

        `is_excluded` (table rows,) marks the rows that fail `data.where`.
        """
        stamps, table_times = plan.stamps, plan.stamps.monotonic_times
        sequences = sorted(stamps.sequences, key=lambda rows: table_times[rows[0]])
        positions = np.concatenate([np.arange(0), *sequences])
        groups = np.repeat(np.arange(len(sequences)), [len(rows) for rows in sequences])
        times = table_times[positions]
        steps = np.where(np.diff(groups, prepend=-1) > 0, np.inf, np.diff(times, prepend=0))

        is_training = times <= table_times[plan.training_rows].max(initial=-np.inf)
        is_counted = is_row_order(table, data.time)
        time = None if is_counted else table.find_header(str(data.time), "data.time")
        group = data.group and table.find_header(data.group, "data.group")
        timeline = Timeline.fit(table, time, group, stamps, steps[is_training & np.isfinite(steps)])
        series = cls(
            timeline, positions, groups, times, steps, declared_windows, pd.DataFrame(), []
        )
        columns = list(dict.fromkeys(window.column for window in declared_windows.values()))
        series = series.read_inputs(table, Inputs(columns, [], {}, list(data.missing_values)))
        if timeline.continuous or not is_excluded.any():  # a solver integrates through such rows
            return series
        return replace(series, is_excluded=is_excluded[positions])

    def read_inputs(self, table: Table, inputs: Inputs) -> Self:
        frame = inputs.read(table)[0].reset_index(drop=True).reindex(self.positions)
        if self.is_excluded is not None:
            frame.loc[self.is_excluded, inputs.numeric] = np.nan
        return replace(self, frame=frame, columns=inputs.required_numeric)

    @property
    def values(self) -> np.ndarray:
        """(rows, columns), with NaN for a blank."""
        return self.frame[self.columns].to_numpy(float)

    def fill_blanks(self) -> Readings:
        return Readings.from_raw(
            self.timeline, self.columns, self.values, self.times, self.groups, self.is_excluded
        )

    def compute_columns(self, windows: dict[str, LagWindow]) -> pd.DataFrame:
        """A column for each window, indexed by position in the table."""
        rows = np.arange(len(self.positions))
        values = self.fill_blanks().compute_windows(list(windows.values()), rows)
        return pd.DataFrame(values, self.positions, list(windows))

    def find_indices(self, positions: np.ndarray) -> np.ndarray:
        """The indices in the series of these rows of the table."""
        return pd.Index(self.positions).get_indexer(pd.Index(positions))

    def find_rows_up_to(self, positions: np.ndarray) -> np.ndarray:
        """A mask of each group's rows, up to its last one among the table `positions`."""
        is_listed = pd.Series(np.isin(self.positions, positions))
        return np.asarray(is_listed[::-1].groupby(self.groups[::-1]).cummax()[::-1])

    def get_delay_axis(self, delay: int | str) -> np.ndarray:
        """Each row's coordinate in the unit of `delay`: training steps or a time."""
        return self.fill_blanks().row_numbers if isinstance(delay, int) else self.times


def find_declared_windows(
    table: Table, texts: Iterable[str | None], targets: list[str]
) -> dict[str, LagWindow]:
    """The lags and moving means in these formulas, by the name under which they are read."""
    nodes: list[tree.Node] = []
    for text in texts:
        if text and not table.has_column(text):
            with suppress(InputError):  # text that is no formula is reported when it is bound
                nodes += [
                    node for line in parse_statements(text) for node in tree.walk_tree(line.value)
                ]
    windows = {}
    for node in nodes:
        if isinstance(node, tree.WindowSymbol):
            window = LagWindow(table.find_header(node.column, node.name), node.lag, node.width)
            if window.column in targets:
                raise InputError(
                    f"{node.name} reads the target; set data.delay to use past measurements"
                )
            check_reach(window.reach, node.name)
            windows[node.name] = window
    limits.check_feature_count(len(windows))
    return windows


def check_reach(row_count: int, name: str) -> None:
    if row_count > MAX_REACH:
        raise InputError(f"{name} reaches back {row_count:,} rows, and the limit is {MAX_REACH:,}")
