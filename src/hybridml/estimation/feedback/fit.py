"""Fits one target's feedback stage to its out-of-fold predictions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from hybridml.config.spans import parse_duration
from hybridml.data.dataset import Dataset
from hybridml.data.timeline import Timeline
from hybridml.data.windows import LagWindow
from hybridml.estimation.feedback.filter import fit_filter
from hybridml.estimation.head import summarize_errors
from hybridml.estimation.history.search import list_distributed_lags
from hybridml.estimation.result import TargetFit
from hybridml.evaluation.baselines import WITHOUT_FEEDBACK, DelayedMeasurements
from hybridml.model.feedback.records import FeedbackRows, validate_report_times
from hybridml.model.stages.feedback import Feedback, compute_row_keys
from hybridml.model.stages.history import History
from hybridml.stats.sampling import subsample_evenly
from hybridml.tables.units import compute_conversion

MAX_REPLAYED_ROWS = 12_000  # the latest measurements, which choose and calibrate the filter
MAX_TRAINING_KEYS = 50_000  # the latest measurements, which a replay tells from new ones
MAX_PRESENT_INPUTS, MAX_LAGGED_INPUTS, MAX_SPANNED_ROWS = 40, 10, 12
MIN_ROWS_FOR_SPANS = 300  # fewer measurements cannot determine a distributed lag


class FeedbackInputs(NamedTuple):
    windows: list[LagWindow]
    present_count: int  # the first so many windows precede the distributed lags


def select_feedback_windows(
    dataset: Dataset, lags: list[LagWindow], max_lag: int, delay: int | str | None
) -> FeedbackInputs:
    """The inputs most correlated with a target, the model's lags, and a distributed lag."""
    if not delay or (series := dataset.series) is None:
        return FeedbackInputs([], 0)
    order = series.find_indices(dataset.positions).argsort()
    rows = dataset.select_rows(subsample_evenly(order, MAX_REPLAYED_ROWS))
    values = series.fill_blanks().values[series.find_indices(rows.positions)]
    frame = pd.DataFrame(values, columns=series.columns)
    with np.errstate(all="ignore"):
        correlations = [frame.corrwith(pd.Series(truth)).abs() for truth in rows.measured.T]
    strength = pd.concat(correlations, axis=1).max(axis=1).fillna(0)
    strength[list({window.column for window in lags})] += 1
    ranked = strength.sort_values(ascending=False, kind="stable").index.tolist()
    present = [LagWindow(column, 0) for column in ranked[:MAX_PRESENT_INPUTS]]
    present = list(dict.fromkeys([*present, *series.declared_windows.values(), *lags]))
    span = min(max_lag, MAX_SPANNED_ROWS) if len(rows) >= MIN_ROWS_FOR_SPANS else 0
    spans = list_distributed_lags(ranked[:MAX_LAGGED_INPUTS], span)
    return FeedbackInputs(list(dict.fromkeys(present + spans)), len(present))


def fit_feedback(
    fit: TargetFit, history: History, inputs: FeedbackInputs, corrects: bool, delay: int | str
) -> str:
    """Give the head its feedback, and add the baselines to `fit.out_of_fold`. Returns a note."""
    head, task, series = fit.head, fit.task, fit.dataset.series
    assert head.interval.uncertainty is not None and series is not None
    readings, indices = series.fill_blanks(), series.find_indices(fit.dataset.positions)
    order = indices.argsort()
    latest = order[-MAX_TRAINING_KEYS:]
    keys = compute_row_keys(torch.from_numpy(readings.values[indices[latest]])).numpy()
    keys = np.sort(keys + fit.dataset.truth[latest])
    order = order[np.isfinite(readings.values[indices[order]]).all(1)][-MAX_REPLAYED_ROWS:]
    dataset, indices = fit.dataset.select_rows(order), indices[order]
    frame, mechanism = fit.out_of_fold.reindex(dataset.positions), fit.mechanism[order]
    static = frame["hybrid" if corrects else "mechanism"].to_numpy()
    rows = FeedbackRows(
        series.get_delay_axis(delay)[indices],
        readings.clock[indices],
        readings.compute_windows(inputs.windows, indices),
        *(mechanism, head.guard.clip(static, mechanism), dataset.truth),
        *(series.times[indices], _get_report_times(dataset)),
    )
    edges = np.flatnonzero(np.diff(series.groups[indices])) + 1
    groups = [FeedbackRows(*part) for part in zip(*(np.split(x, edges) for x in rows), strict=True)]
    options = {"ratio": task.ratio, "has_mechanism": task.has_mechanism}
    result = fit_filter(
        groups, inputs.present_count, get_delay(delay, series.timeline), seed=task.seed, **options
    )

    has_score = np.isfinite(result.scores)
    scores, times = (torch.from_numpy(x[has_score]) for x in (result.scores, series.times[indices]))
    head.feedback = Feedback(
        result.feedback,
        [history.windows.index(window) for window in inputs.windows],
        len(history.columns),
        isinstance(delay, str),
        task.ratio,
        replace(head.interval.uncertainty, scores=scores, groups=None, times=times),
        torch.from_numpy(keys),
        target_index=head.guard.target_index,
    )

    delayed, is_scored = create_delayed_measurements(dataset, delay), np.isfinite(static)
    formula = mechanism if task.has_mechanism else None
    constant = float(np.median(fit.dataset.truth))
    fit.bias_gain = delayed.choose_gain(mechanism + constant * (formula is None), is_scored)
    columns = delayed.predict_baselines(formula, constant, fit.bias_gain)
    columns |= {
        WITHOUT_FEEDBACK: rows.static,
        "hybrid": head.guard.clip(result.prediction, mechanism),
    }
    fit.out_of_fold = frame.assign(**columns)[is_scored]
    head.validation = summarize_errors(columns["hybrid"] - dataset.truth)
    shares = sorted(result.shares.items(), key=lambda item: -item[1])
    return "the feedback blends " + ", ".join(f"{x:.0%} {name}" for name, x in shares if x >= 0.005)


def create_delayed_measurements(dataset: Dataset, delay: int | str) -> DelayedMeasurements:
    """The dataset's rows must be in the order of its series."""
    series = dataset.series
    assert series is not None
    indices = series.find_indices(dataset.positions)
    axis, known_at = series.get_delay_axis(delay)[indices], _get_report_times(dataset)
    if dataset.target in dataset.inputs.optional:  # a start value is known from the start
        known_at[np.diff(series.groups[indices], prepend=-1) != 0] = -np.inf
    return DelayedMeasurements.from_rows(
        dataset.truth,
        series.groups[indices],
        axis,
        get_delay(delay, series.timeline),
        series.times[indices],
        known_at,
    )


def _get_report_times(dataset: Dataset) -> np.ndarray:
    stamps = dataset.plan.stamps
    return validate_report_times(stamps.known_at, stamps.monotonic_times)[dataset.positions]


def get_delay(delay: int | str, timeline: Timeline) -> float:
    """In rows, or in the unit of the times."""
    if isinstance(delay, int):
        return delay
    conversion = timeline.unit and compute_conversion("s", timeline.unit)
    # Slightly less, since a decimal time plus the delay may round to just after a row.
    return parse_duration(delay) * (conversion[0] * (1 - 1e-9) if conversion else 1)
