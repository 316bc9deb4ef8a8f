"""Converts the state of a stream's group from formats 2 to 4."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from hybridml.kernels.online import history, records
from hybridml.kernels.online.arrays import LENGTH
from hybridml.model.feedback.filter import pad_covariance
from hybridml.model.kalman import layout
from hybridml.model.pipeline import GroupState, Pipeline
from hybridml.model.stages.base import State
from hybridml.model.stages.feedback import Feedback
from hybridml.model.stages.history import History
from hybridml.model.stages.state_filter import StateFilter

# The former arrays, in the order of a record's items.
RECORD_KEYS = [
    *("times", "position", "clock", "keys", "known_at", "measured", "is_new"),
    *("prediction", "size", "factor", "regressors", "candidates"),
]


def upgrade_group_state(pipeline: Pipeline, state: GroupState, version: int) -> None:
    if pipeline.state_filter and state["state filter"]:
        state["state filter"] = _upgrade_state_filter(pipeline.state_filter, state["state filter"])
    if version == 4:
        return
    if pipeline.history:
        state["history"] = _upgrade_history(pipeline.history, state["history"])
    for index, head in enumerate(pipeline.heads):
        if head.feedback:
            name, recent = f"feedback {index}", state.pop(f"recent {index}")
            state[name] = _upgrade_feedback(head.feedback, state[name], recent)


def _upgrade_state_filter(stage: StateFilter, saved: State) -> State:
    """Format 4 had an array for each item of a row, and an infinite report time for a start."""
    known_at, estimates = saved["known_at"], saved["estimate"]
    status = np.where(np.isinf(known_at), layout.START_VALUE, saved["is_applied"] * layout.DUE)
    samples = np.stack([saved["measured"], saved["offsets"], known_at, status], 2)
    scalars = [saved[key] for key in ("time", "has_events", "table_time", "position")]
    arrays = [*scalars, 0 * saved["time"], samples, saved["inputs"], saved["free_states"]]
    rows = np.hstack([array.reshape(len(estimates), -1) for array in arrays])
    n, members, targets = stage.limits.shape[1], saved["free_states"].shape[1], known_at.shape[1]
    sizes: Any = SimpleNamespace(
        size=n,
        member_count=members,
        input_count=saved["inputs"].shape[1],
        output_count=(estimates.shape[1] - n * n - targets * (n + 2)) // members - n,
        row_size=rows.shape[1],
        estimate_size=estimates.shape[1],
        step_floors=stage.step_floors,
    )
    state = layout.create_filter_state(sizes, len(rows) + 1)
    state.tracked_rows[:-1], state.tracked_estimates[:-1] = rows, estimates
    state.tracked_ring[LENGTH] = len(rows)
    state.progress[layout.STALE_COUNT] = (saved["has_estimate"].cumprod() == 0).sum()
    if "late_start" in saved:
        due_position, report_time = saved["late_start"]
        state.progress[layout.LATE_START_TIME :] = -np.inf, due_position - stage.delay, report_time
    return state._asdict()


def _upgrade_history(stage: History, saved: State) -> State:
    """Replays the saved rows, in which infinity marked those outside `data.where`."""
    state, is_excluded = stage.create_state(), np.isinf(saved["values"]).any(1)
    inputs = np.ascontiguousarray(np.column_stack([saved["times"], is_excluded, saved["values"]]))
    stage.step.run_rows(state, inputs, np.empty((len(inputs), stage.step.output_count)))
    state["buffer_clock"] += saved["counters"][1] - state["counters"][history.CLOCK]
    state["counters"][[history.ROW_NUMBER, history.CLOCK]] = saved["counters"]
    return state


def _upgrade_feedback(stage: Feedback, saved: State, recent: State) -> State:
    state, indices = stage.create_state(), range(len(stage.filter.regressions))
    state["screen"] = saved["recent"]
    state |= {key: saved[key] for key in ("forecast_errors", "past", "errors")}
    state["weights"] = np.concatenate([saved[f"weights {k}"] for k in indices])
    state["covariances"] = np.concatenate(
        [pad_covariance(saved[f"covariance {k}"]) for k in indices]
    )
    state["noise"] = np.array([saved[f"noise {k}"] for k in indices])
    state["latest"][:] = *saved["latest"][:2], *saved["log_factor"], True
    pending = {key.removeprefix("waiting/"): x for key, x in saved.items() if "waiting/" in key}
    for name, arrays in (("pending", pending), ("recent", recent)):
        count = len(arrays["clock"])
        items = np.column_stack([arrays.get(key, np.full(count, np.nan)) for key in RECORD_KEYS])
        items[np.isnan(items[:, records.RECORD_TIME]), records.RECORD_TIME] = -np.inf
        state[f"{name}_records"] = np.vstack([items, state[f"{name}_records"]])
        state[f"{name}_ring"][LENGTH] = count
    return state
