"""Lagged values and moving means of the inputs."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from hybridml.data.timeline import Timeline
from hybridml.kernels.online import history
from hybridml.kernels.online.step import Step, import_compiled
from hybridml.physics.expressions import tree


class LagWindow(NamedTuple):
    """The mean of a column at `width` consecutive training steps, the latest `lag` steps back."""

    column: str
    lag: int
    width: int = 1

    @property
    def reach(self) -> int:
        return self.lag + self.width - 1

    @property
    def name(self) -> str:
        """The window as a formula."""
        return tree.WindowSymbol.from_column(*self).name


def create_history_step(
    timeline: Timeline,
    columns: list[str],
    windows: list[LagWindow],
    lagged: list[LagWindow] | None = None,
    usual_ticks: float = np.inf,
) -> Step:
    """The variance of interpolating over more than `usual_ticks` is a mean over `lagged`."""
    indices, counted = {column: index for index, column in enumerate(columns)}, set(lagged or [])
    encoded = [(indices[column], lag, width) for column, lag, width in windows]
    parameters = history.HistoryParameters(
        step=float(timeline.step),
        gap=float(timeline.gap),
        jitter=float(timeline.jitter),
        has_time=timeline.time is not None,
        holds_values=timeline.continuous,
        column_count=len(columns),
        reach=int(max((window.reach for window in windows), default=0)),
        usual_ticks=float(usual_ticks),
        windows=np.array(encoded, np.int64).reshape(-1, 3),
        variance_weights=np.array(
            [(x in counted) / x.width / (len(counted) or 1) for x in windows]
        ),
    )
    return Step(history.advance_history, parameters, history.FIRST_WINDOW + len(windows))


@dataclass(frozen=True)
class Readings:
    """Numeric inputs in time order, with blanks filled forward as the history stage fills them."""

    timeline: Timeline
    columns: list[str]
    values: np.ndarray  # (rows, columns)
    starts: np.ndarray  # (rows,): the first row of each row's uninterrupted segment
    clock: np.ndarray  # (rows,), in training steps
    row_numbers: np.ndarray  # likewise, but an isolated gap counts for one step

    @classmethod
    def from_raw(
        cls,
        timeline: Timeline,
        columns: list[str],
        values: np.ndarray,
        times: np.ndarray,
        groups: np.ndarray,
        is_excluded: np.ndarray | None = None,
    ) -> Self:
        """The rows are sorted by `groups`. A row that `is_excluded` ends the history."""
        step = create_history_step(timeline, columns, [LagWindow(name, 0) for name in columns])
        inputs = np.empty((len(times), history.FIRST_COLUMN + len(columns)))
        inputs[:, history.ROW_TIME], inputs[:, history.FIRST_COLUMN :] = times, values
        inputs[:, history.IS_EXCLUDED] = 0 if is_excluded is None else is_excluded
        outputs = np.empty((len(times), step.output_count))
        state = history.create_history_state(len(columns))._asdict()
        for start, end in pairwise([0, *np.flatnonzero(np.diff(groups)) + 1, len(times)]):
            state["counters"][history.LATEST_TIME] = -np.inf
            step.run_rows(state, inputs[start:end], outputs[start:end])
        restarts = np.where(outputs[:, history.IS_RESTART] > 0, np.arange(len(times)), 0)
        return cls(
            timeline,
            columns,
            outputs[:, history.FIRST_WINDOW :].copy(),
            np.maximum.accumulate(restarts),
            *outputs[:, [history.CLOCK, history.ROW_NUMBER]].T.copy(),
        )

    def compute_windows(self, windows: list[LagWindow], rows: np.ndarray) -> np.ndarray:
        """(rows, windows)."""
        return self.interpolate_windows(windows, rows)[0]

    def interpolate_windows(
        self, windows: list[LagWindow], rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The windows, and the variance (rows,) that interpolating between rows adds to them."""
        parameters = create_history_step(
            self.timeline, self.columns, windows, windows, 0
        ).parameters
        state = history.create_history_state(len(self.columns))._replace(
            buffer_clock=self.clock, buffer_values=np.ascontiguousarray(self.values)
        )
        means, variances = np.empty((len(rows), len(windows))), np.empty(len(rows))
        import_compiled().compute_table_windows(
            parameters, state, self.starts, np.array(rows, np.int64), means, variances
        )
        return means, variances

    def find_short_rows(self, reach: int, rows: np.ndarray) -> np.ndarray:
        """The mask of the `rows` that have under `reach` steps of history."""
        return np.asarray(self.clock[rows] - self.clock[self.starts[rows]] < reach)
