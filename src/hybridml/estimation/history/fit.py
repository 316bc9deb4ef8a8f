"""Adds the lags that the search finds to a dataset, and builds the history stage."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hybridml.config.data import Data
from hybridml.config.settings import Model
from hybridml.data.dataset import Dataset
from hybridml.data.screening import detect_outliers, detect_sentinels
from hybridml.data.selection import select_columns
from hybridml.data.series import TimeSeries, check_reach
from hybridml.data.windows import LagWindow
from hybridml.estimation.history.search import compute_auto_max_lag, find_windows
from hybridml.estimation.history.time_windows import as_time_windows, get_window_length
from hybridml.estimation.physics import evaluate_at_start_values
from hybridml.model.pipeline import Pipeline
from hybridml.model.stages.history import History
from hybridml.physics.mechanisms.lags import add_learn_arguments, list_learn_columns
from hybridml.stats.sampling import subsample_evenly

SEARCH_FOLD_COUNT = 5
MAX_SHORT_FRACTION = 0.2  # rows with a short history are trained on only if they are this common
MIN_SHORT_FACTOR = 1.25
SAMPLE_ROW_COUNT = 1_000


@dataclass(frozen=True)
class HistoryFit:
    dataset: Dataset  # with a column for each window
    model: Model  # set to read windows in time, if it is a sequence network
    windows: list[LagWindow]  # those that the search found, the most useful first
    max_lag: int  # of the search, in rows
    notes: list[str]


def fit_history(dataset: Dataset, data: Data, model: Model, has_residual: bool) -> HistoryFit:
    """The residual learner reads the windows that are found, or without one, each `learn` does."""
    if (series := dataset.series) is None:
        return HistoryFit(dataset, model, [], 0, [])
    dataset = dataset.select_rows(series.find_indices(dataset.positions).argsort())
    if not data.keep_suspects:
        series = _mask_outliers(dataset, series)
    dataset, max_lag = replace(dataset, series=series), _get_max_lag(dataset, series, data.lags)
    columns = series.columns if has_residual else list_learn_columns(dataset.mechanism)
    columns = [column for column in columns if column in series.columns] if max_lag else []
    selected_windows = _search_windows(dataset, series, columns, max_lag, data) if columns else []

    windows, selection = dataset.windows, dataset.selection
    added = {window.name: window for window in selected_windows if window not in windows.values()}
    if columns and has_residual and selection.formulas and (length := get_window_length(model)):
        length = length if data.lags == "auto" else min(length, max_lag + 1)
        formulas, windows, model = as_time_windows(selection.formulas, windows, model, length)
        selection = replace(selection, formulas=formulas)
    else:
        windows |= added
        if added and not has_residual:
            mechanism = add_learn_arguments(dataset.mechanism, list(added.values()))
            dataset = replace(dataset, mechanism=mechanism)
        names = [name for name in added if has_residual or name in dataset.mechanism.row_columns]
        selection = selection.add_formulas(select_columns(names))
    series = replace(series, added_windows={n: w for n, w in windows.items() if w.reach})
    dataset, notes = _add_window_columns(
        replace(dataset, selection=selection, series=series), series
    )

    if not series.timeline.continuous:
        steps = series.steps[: series.find_indices(dataset.positions).max(initial=0) + 1]
        notes = series.timeline.describe_steps(steps[np.isfinite(steps)]) + notes
    return HistoryFit(
        dataset, model, selected_windows, max_lag if columns or data.delay else 0, notes
    )


def create_history(dataset: Dataset, feedback_windows: list[LagWindow]) -> History | None:
    if (series := dataset.series) is None:
        return None
    present = [LagWindow(column, 0) for column in series.columns]
    windows = list(dict.fromkeys([*present, *dataset.windows.values(), *feedback_windows]))
    names = {name: windows.index(window) for name, window in dataset.windows.items()}
    return History(series.timeline, series.columns, windows, names, MIN_SHORT_FACTOR)


def measure_short_history(pipeline: Pipeline, corrects: bool, dataset: Dataset) -> float:
    """The factor by which the MAE grows if each input's present value replaces its lags."""
    rows = dataset.select_rows(subsample_evenly(np.arange(len(dataset)), SAMPLE_ROW_COUNT))
    windows = dataset.windows
    present = {window.column: name for name, window in windows.items() if not window.reach}
    replaced = {n: rows.frame[present[w.column]] for n, w in windows.items() if w.column in present}
    values = pipeline.features.to_tensors(rows.frame.assign(**replaced))
    prediction = pipeline.evaluate_rows(values, corrects).prediction.numpy()
    training_mae = (pipeline.heads[0].validation or {}).get("mae")
    mae = float(np.nanmean(np.abs(prediction - rows.truth)))
    return max(mae / training_mae if training_mae else 0, MIN_SHORT_FACTOR)


def calibrate_interpolation(pipeline: Pipeline, corrects: bool, dataset: Dataset) -> None:
    """Measure how the error grows when lags are interpolated, by removing a third of the rows."""
    history, series = pipeline.history, dataset.series
    windows = {name: window for name, window in dataset.windows.items() if window.reach}
    mae = (pipeline.heads[0].validation or {}).get("mae")
    if not (history and series and series.timeline.time and windows and mae):
        return
    readings = series.fill_blanks()
    clock, indices = readings.clock, series.find_indices(dataset.positions)
    ticks = np.where(readings.starts[indices] < indices, clock[indices] - clock[indices - 1], 1)
    history.usual_ticks = max(float(np.quantile(ticks, 0.99)), 1.0)
    retained = np.random.default_rng(0).integers(1, 3, len(clock)).cumsum() - 1
    retained = np.union1d(retained[retained < len(clock)], readings.starts)
    starts = retained.searchsorted(readings.starts[retained])
    thinned = replace(
        readings, values=readings.values[retained], starts=starts, clock=clock[retained]
    )
    sample = subsample_evenly(np.flatnonzero(np.isin(indices, retained)), SAMPLE_ROW_COUNT)
    values, variance = thinned.interpolate_windows(
        list(windows.values()), retained.searchsorted(indices[sample])
    )
    if variance.any():
        frame = dataset.frame.iloc[sample]
        exact, interpolated = (
            pipeline.evaluate_rows(pipeline.features.to_tensors(rows), corrects).prediction.numpy()
            for rows in (frame, frame.assign(**dict(zip(windows, values.T, strict=True))))
        )
        squared_error = np.nansum((interpolated - exact) ** 2) / variance.sum()
        history.interpolation_cost = float(squared_error / (np.pi / 2 * mae**2))  # normal errors


def describe_search(dataset: Dataset, windows: list[LagWindow], max_lag: int) -> list[str]:
    if not max_lag or dataset.series is None:
        return []
    search = f"the lag search, up to {dataset.series.timeline.describe_rows(max_lag)},"
    if not windows:
        return [f"{search} found no input whose past clearly adds to its present value"]
    return [f"{search} found {', '.join(window.name for window in windows)}"]


def _mask_outliers(dataset: Dataset, series: TimeSeries) -> TimeSeries:
    """Blank the inputs' codes and typos, which would reach every row that looks back at them."""
    is_training = series.times <= series.times[series.find_indices(dataset.positions)].max()
    # An extreme input of balances is usually a dose, so only codes are blanked there.
    detect = detect_sentinels if series.timeline.continuous else detect_outliers
    frame = series.frame.copy()
    for column in dataset.inputs.numeric:
        values = frame[column].to_numpy(copy=True)
        rows = np.flatnonzero(is_training & np.isfinite(values))
        values[rows[detect(values[rows])]] = np.nan
        frame[column] = values
    return replace(series, frame=frame)


def _get_max_lag(dataset: Dataset, series: TimeSeries, lags: int | str) -> int:
    if not series.columns:
        return 0
    if lags != "auto":
        check_reach(row_count := series.timeline.count_rows(lags), f"data.lags={lags}")
        return row_count
    indices = series.find_indices(dataset.positions)
    segments = np.cumsum(series.steps > series.timeline.gap)
    training = segments[series.times <= series.times[indices].max()]
    return compute_auto_max_lag(
        len(training), int(np.median(np.bincount(training)[segments[indices]]))
    )


def _search_windows(
    dataset: Dataset, series: TimeSeries, columns: list[str], max_lag: int, data: Data
) -> list[LagWindow]:
    """The windows that explain any target beyond a straight line in the mechanism."""
    readings = series.fill_blanks()
    selected = [series.columns.index(column) for column in columns]
    values = np.ascontiguousarray(readings.values[:, selected])
    readings = replace(readings, columns=columns, values=values)
    is_complete = np.isfinite(readings.values[series.find_indices(dataset.positions)]).all(1)
    dataset, windows = dataset.select_rows(is_complete), []
    for index, base in enumerate(evaluate_at_start_values(dataset, data).T):
        rows = dataset.select_target(index)
        is_ordinary = ~detect_outliers(rows.truth)
        base = base[np.isfinite(dataset.measured[:, index])][is_ordinary]
        rows = rows.select_rows(is_ordinary)
        # A `learn` starts at zero, which may hide the other inputs of the equations from `base`.
        others = rows.frame[[name for name in rows.numeric_columns if name not in columns]]
        design = np.column_stack([np.ones(len(rows)), base, others])
        design = np.nan_to_num(design, posinf=0, neginf=0)
        residual = rows.truth - design @ np.linalg.lstsq(design, rows.truth)[0]
        folds = rows.create_folds(SEARCH_FOLD_COUNT)
        pairs = [
            (np.flatnonzero(training), np.flatnonzero(folds.scored_by == fold))
            for fold, training in enumerate(folds.trains)
        ]
        indices = series.find_indices(rows.positions)
        windows += find_windows(readings, indices, residual, pairs, max_lag)
    return list(dict.fromkeys(windows))


def _add_window_columns(dataset: Dataset, series: TimeSeries) -> tuple[Dataset, list[str]]:
    """The dataset with its lagged columns, without the rows whose history is short."""
    readings, indices = series.fill_blanks(), series.find_indices(dataset.positions)
    is_held = series.timeline.continuous
    windows = (dataset.windows if is_held else {}) | series.windows
    values = readings.compute_windows(list(windows.values()), indices)
    frame = dataset.frame.drop(columns=list(windows), errors="ignore")
    frame = pd.concat([frame, pd.DataFrame(values, frame.index, list(windows))], axis=1)

    reach = max((window.reach for window in windows.values()), default=0)
    is_short = readings.find_short_rows(reach, indices)
    is_short &= is_short.mean() < MAX_SHORT_FRACTION and not is_held  # a run needs its first rows
    count = int(is_short.sum())
    notes = [f"left out of training for a short history: {count:,} of the rows"] if count else []
    return replace(dataset, frame=frame).select_rows(~is_short & np.isfinite(values).all(1)), notes
