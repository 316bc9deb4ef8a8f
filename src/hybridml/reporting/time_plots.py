"""The report's figures against time: a soft sensor's errors, and a state filter's forecasts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from hybridml.evaluation.baselines import BIASED_FREE_RUN, FREE_RUN, LAST_VALUE
from hybridml.reporting.plots import (
    FORMULA_COLOUR,
    HYBRID_COLOUR,
    NEUTRAL_COLOUR,
    render_svg,
    to_floats,
)

WIDTH = 9.0
FORECAST_COLOURS = "#8fb8de", "#4f93cc", "#12436d"


@render_svg(WIDTH, 3.2)
def plot_trend(axes: Axes, over_time: dict[str, Any], target: str) -> None:
    time, points = _prepare_time_axis(axes, over_time)
    if "lower" in points or "upper" in points:
        lower, upper = (points.get(end, points["prediction"]) for end in ("lower", "upper"))
        axes.fill_between(
            time, lower, upper, color=HYBRID_COLOUR, alpha=0.2, linewidth=0, label="interval"
        )
    axes.plot(time, points["prediction"], color=HYBRID_COLOUR, linewidth=0.8, label="predicted")
    axes.plot(time, points["truth"], ".", color=NEUTRAL_COLOUR, markersize=2.5, label="measured")
    axes.set_ylabel(target)
    axes.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 0.96))


@render_svg(WIDTH, 2.0)
def plot_bias(axes: Axes, over_time: dict[str, Any], unit_suffix: str) -> None:
    time, points = _prepare_time_axis(axes, over_time)
    axes.axhline(0, color=NEUTRAL_COLOUR, linewidth=0.6)
    _plot_series(
        axes,
        time,
        points,
        static_bias=("without feedback", FORMULA_COLOUR),
        bias=("hybrid", HYBRID_COLOUR),
    )
    axes.set_ylabel(f"predicted − true{unit_suffix}")


@render_svg(WIDTH, 2.0)
def plot_flagged_fractions(axes: Axes, over_time: dict[str, Any]) -> None:
    time, points = _prepare_time_axis(axes, over_time)
    flagged = ("outside the domain", FORMULA_COLOUR)
    missed = ("outside the interval", HYBRID_COLOUR)
    _plot_series(axes, time, points, flagged=flagged, missed=missed)
    axes.set_ylabel("share of rows")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


@render_svg()
def plot_horizon_errors(axes: Axes, errors: dict[str, Any], target: str) -> None:
    styles = {
        "hybrid": ("o-", HYBRID_COLOUR),
        FREE_RUN: ("--", FORMULA_COLOUR),
        BIASED_FREE_RUN: (":", FORMULA_COLOUR),
        LAST_VALUE: (":", NEUTRAL_COLOUR),
    }
    for name, (style, colour) in styles.items():
        label = "the state filter" if name == "hybrid" else name
        axes.plot(
            errors["horizon"], to_floats(errors[name]), style, color=colour, ms=3, label=label
        )
    top = 1.6 * np.nanmax(to_floats([errors["hybrid"], errors[FREE_RUN]]))
    axes.set(xlabel="time since the latest sample", ylabel=f"MAE of {target}", ylim=(0, top or 1))
    axes.legend(fontsize=7)


@render_svg()
def plot_forecasts(axes: Axes, run: dict[str, Any], panel: dict[str, Any], time_label: str) -> None:
    for forecast, colour in zip(panel["forecasts"], FORECAST_COLOURS, strict=False):
        times, prediction = forecast["times"], to_floats(forecast["prediction"])
        low, high = to_floats(forecast["lower"]), to_floats(forecast["upper"])
        band = np.fmin(low, prediction), np.fmax(high, prediction)
        axes.fill_between(times, *band, color=colour, alpha=0.2, lw=0)
        axes.plot(times, prediction, "o-", color=colour, markevery=[0], ms=5, fillstyle="none")
    axes.plot(*panel["measured"], ".", color=NEUTRAL_COLOUR, ms=3)
    axes.set(xlabel=time_label, ylabel=panel["name"])
    axes.set_title(f"{run['name']} ({run['part']})" if run["name"] else run["part"], size=9, pad=2)


def _prepare_time_axis(
    axes: Axes, over_time: dict[str, Any]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    points = {name: np.array(values, float) for name, values in over_time["points"].items()}
    if not over_time["dated"]:
        return points["time"], points
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=9))
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return (1_000 * points["time"]).astype("datetime64[ms]"), points


def _plot_series(
    axes: Axes, time: np.ndarray, points: dict[str, np.ndarray], **styles: tuple[str, str]
) -> None:
    for name, (label, colour) in styles.items():
        if name in points:
            axes.plot(time, points[name], color=colour, label=label)
    if styles.keys() & points.keys():
        axes.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 0.93))
