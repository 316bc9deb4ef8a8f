"""The report's findings on a time series: errors against time, and the model's lags."""

from typing import Any

import numpy as np
import pandas as pd

from hybridml.estimation.holdout import Evaluation
from hybridml.estimation.result import FitResult
from hybridml.evaluation.baselines import WITHOUT_FEEDBACK
from hybridml.stats.sampling import subsample_evenly

MAX_PLOTTED_ROWS = 1_500
ROLLING_FRACTION = 0.05  # of the rows, over which a rolling mean is taken


def summarize_over_time(
    result: Evaluation, index: int, predictions: pd.DataFrame, is_test: bool
) -> dict[str, Any] | None:
    """One target's `predictions` in time order. Out-of-fold rows have no interval and no flag."""
    plan = result.dataset.plan
    if plan.times is None or not plan.is_by_time:
        return None
    frame = pd.DataFrame({"truth": predictions["truth"], "prediction": predictions["hybrid"]})
    frame[["lower", "upper", "flagged", "missed"]] = np.nan
    if is_test:
        outputs = result.targets[index].outputs
        frame[["prediction", "lower", "upper"]] = outputs[["prediction", "lower", "upper"]]
        is_missed = (frame["truth"] < frame["lower"]) | (frame["truth"] > frame["upper"])
        frame["missed"] = is_missed.astype(float).where(
            frame[["lower", "upper"]].notna().any(axis=1)
        )
        frame["flagged"] = 1.0 - outputs["in_domain"]
    frame["bias"] = frame["prediction"] - frame["truth"]
    frame["static_bias"] = predictions.get(WITHOUT_FEEDBACK, np.nan) - frame["truth"]
    # Groups with separate time origins cannot share an axis, so they are concatenated.
    has_one_axis = plan.arrivals is not None or plan.groups is None
    frame["time"] = plan.times[frame.index]
    frame["group"] = 0 if plan.groups is None else plan.groups[frame.index]
    frame = frame.sort_values(["time"] if has_one_axis else ["group", "time"], kind="stable")
    if not has_one_axis:
        frame["time"] = np.arange(len(frame))

    window_size = max(int(ROLLING_FRACTION * len(frame)), min(20, len(frame) // 3), 2)
    rolling = frame[["bias", "static_bias", "flagged", "missed"]].rolling(
        window_size, window_size // 2, center=True
    )
    plotted = frame[["time", "truth", "prediction", "lower", "upper"]].join(rolling.mean())
    plotted = plotted.iloc[subsample_evenly(np.arange(len(frame)), MAX_PLOTTED_ROWS)]
    return {
        "dated": plan.stamps.dated and has_one_axis,
        "span": window_size,
        # Under drift, even a model with R² below 0 can beat the training median.
        "has_positive_r2": (frame["bias"] ** 2).mean() < frame["truth"].var(ddof=0),
        "points": {name: x.to_numpy() for name, x in plotted.items() if x.notna().any()},
    }


def describe_lags(fit: FitResult) -> list[dict[str, str]]:
    """Each input's most useful window, and its others."""
    timeline, rows = fit.model.pipeline.timeline, []
    for column in dict.fromkeys(window.column for window in fit.lags):
        assert timeline is not None
        first, *others = (window for window in fit.lags if window.column == column)
        rows.append(
            {
                "input": column,
                "dead_time": timeline.describe_rows(first.lag) if first.lag else "none",
                "smoothing": timeline.describe_rows(first.width) if first.width > 1 else "none",
                "others": ", ".join(window.name for window in others),
            }
        )
    return rows
