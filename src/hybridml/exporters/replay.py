"""Makes up a stretch of rows with gaps, blanks and late results, to verify an exported sensor."""

import re

import numpy as np
import pandas as pd

from hybridml.data.condition import Condition
from hybridml.data.timeline import Timeline
from hybridml.model.hybrid_model import HybridModel
from hybridml.tables.table import Table

ROW_COUNT, ROWS_PER_EXAMPLE, CANDIDATE_COUNT = 240, 12, 500
RUN_ROW_COUNT = 24  # fewer, since each row of a run solves the equations many times
GROUP = "(replay)"
FIRST_DATE = 1.7e9  # in seconds since 1970


def create_replay_table(model: HybridModel) -> pd.DataFrame:
    """Inputs that move between the model's examples, with blanks and an excursion."""
    rng, pipeline, examples = np.random.default_rng(0), model.pipeline, model.examples.numpy()
    knots = examples[rng.integers(len(examples), size=ROW_COUNT // ROWS_PER_EXAMPLE + 1)]
    indices, remainders = np.divmod(np.arange(ROW_COUNT), ROWS_PER_EXAMPLE)
    numbers = (
        knots[indices] + np.diff(knots, axis=0)[indices] * remainders[:, None] / ROWS_PER_EXAMPLE
    )
    numbers[150:153] += np.ptp(examples, axis=0)
    rows = pd.DataFrame(numbers, columns=pipeline.inputs.numeric)
    for item in pipeline.features.categorical:
        rows[item.column] = rng.choice(item.levels, len(knots))[indices].tolist()
        rows.loc[[160, 170], item.column] = "(unseen)", ""
    if pipeline.row_filter:
        rows = _add_condition_columns(rows, pipeline.row_filter.condition)
    rows.loc[[60, 61, *range(180, 188)], pipeline.inputs.required_numeric[:1]] = np.nan
    timeline = pipeline.timeline
    assert timeline is not None
    labels = {
        timeline.time: timeline.format_times(create_replay_times(timeline)),
        timeline.group: GROUP,
    }
    if timeline.group in rows:  # as a category too, it would start other groups
        labels[timeline.group] = rows[timeline.group][0]
    return rows.assign(**{name: cells for name, cells in labels.items() if name})


def _add_condition_columns(rows: pd.DataFrame, condition: Condition) -> pd.DataFrame:
    """Fill the columns that only `condition` reads, so that it holds on all but a few rows."""
    rng = np.random.default_rng(0)
    limits = np.array([0, *re.findall(r"\d+\.?\d*(?:e-?\d+)?", condition.text)], float)
    limits = np.concatenate([limits, -limits])
    cells = {
        name: np.concatenate([limits, 1.1 * limits, limits + 1])
        for name in condition.inputs.numeric
    }
    for name in condition.inputs.text:
        cells[name] = np.array(
            ["(other)", *(x for key, x in condition.labels.values() if key == name)]
        )
    names = [name for name in cells if name not in rows]
    candidates = rows.iloc[rng.integers(len(rows), size=CANDIDATE_COUNT)].reset_index(drop=True)
    candidates = candidates.assign(
        **{name: rng.choice(cells[name], len(candidates)) for name in names}
    )
    is_met = np.abs(condition.evaluate_table(Table(candidates))) > 0
    selected = np.where(rows.index // 4 == 50, is_met.argmin(), is_met.argmax())
    return rows.assign(**{name: candidates[name].to_numpy()[selected] for name in names})


def create_replay_times(timeline: Timeline) -> np.ndarray:
    """Regular steps, then shorter and longer ones, a gap, and two gaps in a row."""
    if timeline.time is None:
        return np.arange(ROW_COUNT, dtype=float)
    ticks = np.ones(ROW_COUNT)
    ticks[80:100] = np.random.default_rng(0).choice([0.5, 1, 1.5, 2], 20)
    ticks[[120, 130, 131]] = np.ceil(timeline.gap / timeline.step) + 1
    return FIRST_DATE * timeline.dated + timeline.step * ticks.cumsum()


def create_run_times(timeline: Timeline, start: float, step: float) -> np.ndarray:
    """Irregular times from `start`, with a gap that a state filter divides into substeps."""
    if timeline.time is None:
        return np.arange(RUN_ROW_COUNT, dtype=float)
    step = 2.0 ** np.floor(np.log2(step))  # sums are then exact, also as dates
    spans = step * np.random.default_rng(0).choice([0.5, 1, 1.5], RUN_ROW_COUNT)
    spans[[0, 11]] = 0, 2 * step + 2.0 ** np.ceil(np.log2(2 * timeline.step))
    return FIRST_DATE * timeline.dated + start + spans.cumsum()


def schedule_results(times: np.ndarray, measured: np.ndarray, has_time: bool) -> np.ndarray:
    """One target's columns of `Sensor.events`.

    Every second row is measured, and with `has_time` most of them are reported late.
    """
    rng, events = np.random.default_rng(0), np.full((len(times), 3), np.nan)
    limit = min(6, len(times) // 8)
    for row in range(2, len(times) - 2 * limit, 2):
        lateness = 2 * rng.integers(limit) * has_time
        known_at = times[row + 1 + lateness] if lateness else np.nan
        events[row + 1 + lateness] = measured[row], times[row], known_at
    return events
