"""The figures of equations with unknown terms: a learned term's curve, and a run over time."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hybridml.reporting.plots import (
    FORMULA_COLOUR,
    HYBRID_COLOUR,
    NEUTRAL_COLOUR,
    render_svg,
    to_floats,
)

INTERVAL_ENDS = "lower", "upper"


@render_svg()
def plot_learned_term(axes: Axes, curve: dict[str, Any]) -> None:
    x, members = to_floats(curve["x"]), to_floats(curve["members"])
    data = {key: to_floats(column) for key, column in curve["data"].items()}
    axes.axvspan(*curve["range"], color="#f1f4f7", lw=0)
    axes.scatter(data["x"], data["y"], 5, NEUTRAL_COLOUR, alpha=0.35, lw=0, label="training rows")
    axes.plot(x, to_floats(curve["mechanism"]), "--", color=FORMULA_COLOUR, label="without learn")
    axes.fill_between(x, members.min(0), members.max(0), color=HYBRID_COLOUR, alpha=0.25, lw=0)
    axes.plot(x, members.mean(0), color=HYBRID_COLOUR, label="learned")
    fixed = f" (at {curve['fixed']})" if curve["fixed"] else ""
    axes.set(xlabel=curve["argument"] + fixed, ylabel=curve["term"])
    if curve["logarithmic"]:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.legend(fontsize=7)


@render_svg(height=2.4)
def plot_trajectory(
    axes: Axes, run: dict[str, Any], panel: dict[str, Any], time_label: str
) -> None:
    times = run["times"]
    lines = {k: to_floats(panel[k]) for k in ("mechanism", "prediction", *INTERVAL_ENDS)}
    low, high = (np.where(np.isnan(lines[k]), lines["prediction"], lines[k]) for k in INTERVAL_ENDS)
    axes.fill_between(times, low, high, color=HYBRID_COLOUR, alpha=0.2, lw=0)
    axes.plot(times, lines["mechanism"], "--", color=FORMULA_COLOUR)
    axes.plot(times, lines["prediction"], color=HYBRID_COLOUR)
    sample_times, values = panel["measured"]
    axes.scatter(
        sample_times, values, 12 if len(values) < 60 else 2, NEUTRAL_COLOUR, lw=0, zorder=3
    )
    axes.set(xlabel=time_label, ylabel=panel["name"])
    axes.set_title(f"{run['name']} ({run['part']})" if run["name"] else run["part"], size=9, pad=2)
