"""Explains why the solver gave a row of balances no value, or left a member out."""

import numpy as np

from hybridml.model.stages.batch import RowContext
from hybridml.model.stages.runs import BatchRuns
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.solver.program import Runs, Solution


def set_failure_causes(solution: Solution, runs: Runs, earlier: list[np.ndarray]) -> None:
    """Give each row after a run's failure its first cause, which may lie in an earlier chunk.

    `earlier` holds each run's time, state and equation of failure, (1, 3), or (0, 3) if it is new.
    """
    for number in np.flatnonzero(~np.isnan(solution.failures[:, 0])):
        rows = slice(*runs.edges[number : number + 2])
        equations = solution.failed_equations[rows]
        if len(earlier[number]) and not np.isnan(earlier[number][0, 0]):
            solution.failures[number], equations[:] = earlier[number][0, :2], earlier[number][0, 2]
        else:  # an equation may have failed on the last row that the solver reached
            time = solution.failures[number, 0]
            start = max(np.count_nonzero(runs.times[rows] <= time + 1e-12 * abs(time)) - 1, 0)
            equations[start:] = np.maximum.accumulate(equations[start:])


def add_failure_messages(
    balances: Balances,
    rows: RowContext,
    runs: BatchRuns,
    members: list[Solution],
    counts: np.ndarray,
) -> None:
    """`counts` (rows,) is the number of members in each row's prediction."""
    failures = np.array([member.failures for member in members])
    equations = np.array([member.failed_equations for member in members])
    for number, (run, segment) in enumerate(zip(runs.runs, rows.segments, strict=True)):
        if (counts[segment] == len(members)).all():
            continue
        in_run = np.zeros(len(counts), bool)
        in_run[segment] = rows.is_valid[segment]
        early = run.error or "the row precedes the run's start, or its first measurement"
        rows.messages.add(in_run & ~runs.is_ready, early)
        in_run &= runs.is_ready
        in_run &= counts < len(members)
        causes = [
            _describe_failure(balances, failures[:, number], equations[:, row])
            for row in runs.solver_rows[in_run]
        ]
        prefixes = np.where(counts[in_run] > 0, "a member is left out, since ", "")
        rows.messages.add(in_run, [a + b for a, b in zip(prefixes.tolist(), causes, strict=True)])


def _describe_failure(balances: Balances, failures: np.ndarray, equations: np.ndarray) -> str:
    """`failures` (members, 2) are those of a run, and `equations` (members,) of a row."""
    has_stopped = not np.isnan(failures[:, 0]).all()
    if equations.max() >= 0:
        time = f" at {balances.time} = {np.nanmin(failures[:, 0]):.6g}" if has_stopped else ""
        return f"{balances.system.equations[equations.max()]} has no solution near the guess{time}"
    if has_stopped:
        return f"the equations diverge {balances.describe_failure(failures)}"
    return "the equations give no finite value"
