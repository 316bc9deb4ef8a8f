"""The report's findings on each run of balances: its measurements and its simulation."""

from dataclasses import replace
from typing import Any

import numpy as np

from hybridml.estimation.holdout import Evaluation, select_outputs
from hybridml.stats.sampling import subsample_evenly

MAX_RUNS, MAX_ROWS = 24, 300
MAX_FORECAST_RUNS, FORECAST_ORIGINS = 3, (0.25, 0.5, 0.75)  # the origins are fractions of a run


def list_trajectories(result: Evaluation) -> dict[str, Any] | None:
    """Test runs come first. Training runs are simulated by the final model."""
    model, dataset, series = result.fit.model, result.dataset, result.dataset.runs
    if series is None:
        return None
    outputs = model.compute_outputs(result.table).reset_index(drop=True)
    outputs.loc[result.outputs.index] = result.outputs
    outputs, indices = outputs.loc[series.positions], series.find_indices(dataset.positions)
    measured = np.full((len(outputs), len(dataset.targets)), np.nan)
    measured[indices] = dataset.measured
    is_test, groups = np.isin(dataset.positions, result.outputs.index), series.groups[indices]
    test_fractions = {group: is_test[groups == group].mean() for group in np.unique(groups)}

    runs: list[dict[str, Any]] = []
    for group in sorted(test_fractions, key=lambda group: -test_fractions[group])[:MAX_RUNS]:
        rows = np.flatnonzero(series.groups == group)
        times = series.times - series.times[rows[0]] * series.timeline.dated
        plotted, panels = subsample_evenly(rows, MAX_ROWS), []
        for index, target in enumerate(dataset.targets):
            lines = select_outputs(model, outputs, index).iloc[plotted]
            points = subsample_evenly(rows[np.isfinite(measured[rows, index])], MAX_ROWS)
            panel = lines[["mechanism", "prediction", "lower", "upper"]].to_dict("list")
            panels.append(
                panel | {"name": target, "measured": [times[points], measured[points, index]]}
            )
        if model.pipeline.state_filter and len(runs) < MAX_FORECAST_RUNS:
            forecasts = _list_forecasts(result, series.positions[rows], times[rows])
            panels = [x | {"forecasts": lines} for x, lines in zip(panels, forecasts, strict=True)]
        part = {0: "training", 1: "test"}.get(test_fractions[group], "partly test")
        label = dataset.plan.stamps.get_label(series.positions[rows[0]])
        runs.append({"name": label, "part": part, "times": times[plotted], "panels": panels})
    return {"runs": runs, "count": len(test_fractions), "time": series.timeline.time}


def _list_forecasts(
    result: Evaluation, rows: np.ndarray, times: np.ndarray
) -> list[list[dict[str, Any]]]:
    """For each target, the forecasts of one run from the samples up to each origin.

    `rows` are the run's positions in the table, in the order of its `times`.
    """
    model, table = result.fit.model, result.table.take(rows)
    forecasts: list[list[dict[str, Any]]] = [[] for _ in result.targets]
    for origin in times[0] + np.multiply(FORECAST_ORIGINS, np.ptp(times)):
        cells = table.cells.copy()
        for target in result.dataset.targets:
            cells[target] = cells[target].mask(times > origin)
        outputs = model.compute_outputs(replace(table, cells=cells))
        plotted = subsample_evenly(np.flatnonzero(times >= origin), MAX_ROWS)
        for index, lines in enumerate(forecasts):
            columns = select_outputs(model, outputs, index)[["prediction", "lower", "upper"]]
            lines.append(columns.iloc[plotted].to_dict("list") | {"times": times[plotted]})
    return forecasts


def list_horizon_errors(result: Evaluation) -> dict[str, Any]:
    """For each target of a state filter, the out-of-fold MAE against the forecast's horizon."""
    details = {fit.head.target: fit.details for fit in result.fit.targets}
    return {name: entry["horizons"] for name, entry in details.items() if "horizons" in entry}
