"""Turns a group's rows into the solver's rows: when the run starts, and from which values."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from hybridml.physics.expressions.system import format_measurement_name
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.solver.program import Runs


@dataclass
class Run:
    """One group's rows from its start on. `inputs` follow the bindings of the balances."""

    times: np.ndarray  # (rows,)
    inputs: np.ndarray  # (rows, inputs)
    start_time: float
    ready_time: float  # the time from which all start values are known
    # The start values that were measured after the start: (row, input index, state or term).
    late_starts: list[tuple[int, int, str]] = field(default_factory=list)
    error: str = ""  # why the run cannot start


@dataclass(frozen=True)
class BatchRuns:
    """The runs of a batch's segments, joined for the solver."""

    runs: list[Run]
    joined: Runs
    solver_rows: np.ndarray  # (batch rows,): each row's index in `joined`, or −1 before the start
    is_ready: np.ndarray  # (batch rows,): the start values were known at the row's time

    def gather(self, values: np.ndarray) -> np.ndarray:
        """(solver rows, ...) → (batch rows, ...), with NaN for the rows that get no prediction."""
        gathered = np.full((len(self.is_ready), *values.shape[1:]), np.nan)
        gathered[self.is_ready] = values[self.solver_rows[self.is_ready]]
        return gathered


def start_run(
    balances: Balances, start_time: float | None, times: np.ndarray, inputs: np.ndarray
) -> Run:
    """The run of a group's first rows. Blank `inputs` (rows, inputs) are NaN.

    A start value is the mean of its column at the first time at which it is given. Unless the
    equations or `start_time` fix the start, the run starts at the first such time.
    """
    symbols, columns = list(balances.bindings), list(balances.bindings.values())
    measurements = {
        format_measurement_name(n): n for n in [*balances.system.states, *balances.targets]
    }
    held = [k for k, column in enumerate(columns) if column in balances.required_columns]
    initial = [k for k, column in enumerate(columns) if column in balances.start_columns]
    inputs = fill_inputs(balances, inputs)
    is_fixed = start_time is not None or balances.has_explicit_start
    if start_time is None:
        start_time = times[0 if is_fixed else np.isfinite(inputs[:, held]).all(1).argmax()]

    first_times = {}
    for k in initial:
        is_given = np.isfinite(inputs[:, k])
        if symbols[k] in measurements or (is_given & (times == start_time)).any():
            is_given &= times >= start_time
        if not is_given.any():
            return _create_failed_run(inputs, f"it has no value of '{columns[k]}'")
        first_times[k] = times[is_given][0]
        inputs[:, k] = inputs[times == first_times[k], k][is_given[times == first_times[k]]].mean()
    if first_times and not is_fixed:
        start_time = min(first_times.values())

    start_inputs = inputs[max(times.searchsorted(start_time, "right") - 1, 0)].copy()
    if blank := [columns[k] for k in held if np.isnan(start_inputs[k])]:
        return _create_failed_run(inputs, f"its first row has no '{blank[0]}'")
    times, inputs = times[times >= start_time], inputs[times >= start_time]
    inputs = np.where(np.isnan(inputs), start_inputs, inputs)
    if not len(times) or times[0] > start_time:
        start_inputs[np.isin(columns, balances.event_columns)] = 0
        times, inputs = np.r_[start_time, times], np.vstack([start_inputs, inputs])
    inputs[:, [k for k, column in enumerate(columns) if column == balances.time]] = times[:, None]
    late_starts = [
        (int(times.searchsorted(time)), k, measurements[symbols[k]])
        for k, time in first_times.items()
        if time > start_time and symbols[k] in measurements
    ]
    return Run(times, inputs, start_time, max([start_time, *first_times.values()]), late_starts)


def fill_inputs(balances: Balances, inputs: np.ndarray) -> np.ndarray:
    """A copy in which a blank input holds its last value, and a blank event is zero."""
    columns, inputs = list(balances.bindings.values()), inputs.copy()
    held, events = (
        [k for k, column in enumerate(columns) if column in names]
        for names in (balances.required_columns, balances.event_columns)
    )
    if np.isnan(inputs[:, held]).any():
        inputs[:, held] = pd.DataFrame(inputs[:, held]).ffill().to_numpy()
    if events:
        inputs[:, events] = np.nan_to_num(inputs[:, events])
    return inputs


def concatenate_runs(runs: list[Run]) -> Runs:
    edges = np.cumsum([0, *(len(run.times) for run in runs)])
    return Runs(np.concatenate([r.times for r in runs]), np.vstack([r.inputs for r in runs]), edges)


def _create_failed_run(inputs: np.ndarray, reason: str) -> Run:
    error = f"the run cannot start, because {reason}"
    return Run(np.empty(0), inputs[:0], np.nan, np.inf, error=error)
