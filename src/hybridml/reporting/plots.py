"""The report's figures. Each is an SVG in a data URI, which cannot run scripts or load files."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, cast

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

FORMULA_COLOUR, HYBRID_COLOUR, NEUTRAL_COLOUR = "#d9822b", "#1f6fb2", "#555555"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a column's name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "hybridml",
    "font.size": 9,
    "axes.formatter.limits": (-4, 5),  # longer tick labels would run into the axis label
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MAX_LABELLED_GROUPS = 20
NO_METADATA = dict.fromkeys(["Date", "Creator"])
_MATPLOTLIB_LOCK = threading.Lock()
Arguments = ParamSpec("Arguments")


def render_svg(
    width: float = 3.8, height: float = 2.8, left: float = 0.85
) -> Callable[[Callable[Concatenate[Axes, Arguments], None]], Callable[Arguments, str]]:
    """Decorate a function that draws on axes to return an SVG data URI. Sizes are in inches."""

    def decorate(draw: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, str]:
        @wraps(draw)
        def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
            with _MATPLOTLIB_LOCK, matplotlib.rc_context(STYLE), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
                axes = _create_axes(width, height, left)
                draw(axes, *args, **kwargs)
                svg = io.BytesIO()
                FigureCanvasSVG(cast(Figure, axes.figure)).print_svg(svg, metadata=NO_METADATA)
            return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

        return render

    return decorate


def _create_axes(width: float, height: float, left: float) -> Axes:
    figure = Figure((width, height), dpi=72)
    axes = figure.add_axes((left / width, 0.5 / height, 1 - (left + 0.2) / width, 1 - 0.7 / height))
    # Fixed label positions avoid measuring every tick label.
    axes.xaxis.set_label_coords(0.5, -0.27 / (height - 0.7))
    axes.yaxis.set_label_coords((0.17 - left) / (width - left - 0.2), 0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4))
    return axes


def to_floats(values: Any) -> np.ndarray:
    return np.array(values, dtype=float)


def _set_log_scale(axes: Axes, axis_name: str) -> None:
    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    low, high = axis.get_data_interval()
    axis.set_major_locator(LogLocator(subs=(1, 3) if high < 100 * low else (1,), numticks=5))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def _plot_formula_and_hybrid(axes: Axes, x: Any, formula: Any, hybrid: Any) -> None:
    for name, y, colour in (
        ("formula", formula, FORMULA_COLOUR),
        ("hybrid", hybrid, HYBRID_COLOUR),
    ):
        if y is not None:
            axes.plot(to_floats(x), to_floats(y), ".", color=colour, alpha=0.65, mew=0, label=name)


@render_svg(5.2, 4.0)
def plot_parity(
    axes: Axes, points: dict[str, list[float]], target: str, unit_suffix: str, has_formula: bool
) -> None:
    truth = to_floats(points["truth"])
    axes.plot([truth.min(), truth.max()], [truth.min(), truth.max()], color=NEUTRAL_COLOUR, lw=0.7)
    _plot_formula_and_hybrid(
        axes, truth, points["baseline"] if has_formula else None, points["prediction"]
    )
    if 0 < 50 * truth.min() < truth.max() and np.nanmin(to_floats(points["prediction"])) > 0:
        _set_log_scale(axes, "x")
        _set_log_scale(axes, "y")
    axes.set(xlabel=f"true {target}", ylabel=f"predicted{unit_suffix}")
    axes.legend(loc="upper left", markerscale=2)


@render_svg()
def plot_errors(
    axes: Axes,
    points: dict[str, Any],
    name: str,
    x: list[float],
    log_scale: bool,
    unit_suffix: str,
    has_formula: bool,
) -> None:
    axes.axhline(0, color=NEUTRAL_COLOUR, lw=0.7)
    formula = to_floats(points["baseline"]) - to_floats(points["truth"]) if has_formula else None
    _plot_formula_and_hybrid(axes, x, formula, points["error"])
    if log_scale:
        _set_log_scale(axes, "x")
    axes.set(xlabel=name, ylabel=f"predicted − true{unit_suffix}")


@render_svg()
def plot_effect(
    axes: Axes, columns: dict[str, Any], name: str, log_scale: bool, label: str
) -> None:
    x, mean_effect = to_floats(columns["x"]), to_floats(columns["effect"])
    lower, upper = (
        mean_effect + np.nan_to_num(to_floats(columns[end])) for end in ("lower", "upper")
    )
    axes.fill_between(x, lower, upper, color=HYBRID_COLOUR, alpha=0.2, lw=0)
    axes.plot(x, mean_effect, color=HYBRID_COLOUR)
    if log_scale:
        _set_log_scale(axes, "x")
    axes.set(xlabel=name, ylabel=label)


@render_svg(5.2, 2.8)
def plot_error_by_length(axes: Axes, curve: dict[str, Any], label: str) -> None:
    errors, selected_index = to_floats(curve["errors"]), curve["kept"]
    parameter_counts = 1 + np.arange(len(errors))
    axes.plot(parameter_counts, errors, ".-", color=HYBRID_COLOUR)
    axes.plot(
        parameter_counts[selected_index],
        errors[selected_index],
        "o",
        ms=11,
        mfc="none",
        color=FORMULA_COLOUR,
    )
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set(xlabel="fitted numbers, at most", ylabel=label)
    axes.set_ylim(0, min(np.nanmax(errors), 2 * np.nanmax(errors[:2])) * 1.1 or None)


@render_svg(5.2, 2.8, left=1.6)
def plot_significance(axes: Axes, shares: dict[str, float]) -> None:
    names = list(shares)[:12][::-1]
    axes.barh(range(len(names)), to_floats([shares[name] for name in names]), color=HYBRID_COLOUR)
    axes.set_yticks(range(len(names)), [name[:24] for name in names])
    axes.set(xlabel="share of the response, %")


@render_svg(5.2, 2.4, left=1.4)
def plot_attention(
    axes: Axes, weights: list[list[float]], features: list[str], caption: str
) -> None:
    image = axes.imshow(to_floats(weights), aspect="auto", cmap="Blues", interpolation="none")
    if len(weights) <= 16:
        axes.set_yticks(range(len(weights)), [name[:20] for name in features[: len(weights)]])
    axes.set(xlabel=caption)
    axes.figure.colorbar(image, ax=axes, ticks=MaxNLocator(4))


@render_svg()
def plot_training_curve(axes: Axes, curves: list[dict[str, float]], key: str, label: str) -> None:
    points = [point for point in curves if key in point]
    axes.plot(
        [point["step"] for point in points], [point[key] for point in points], color=HYBRID_COLOUR
    )
    axes.set(xlabel="step", ylabel=label)
    axes.set_ylim(bottom=0)


@render_svg(6.4, 3.4, left=1.5)
def plot_heat_map(axes: Axes, grid: pd.DataFrame) -> None:
    values = grid.to_numpy(float)
    axes.imshow(values, aspect="auto", cmap="Blues_r", interpolation="none")
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            colour = (
                "white" if value < 0.6 * np.nanmin(values) + 0.4 * np.nanmax(values) else "black"
            )
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", color=colour)
    axes.set_xticks(range(grid.shape[1]), map(str, grid.columns))
    axes.set_yticks(range(grid.shape[0]), map(str, grid.index))
    axes.set(xlabel=grid.columns.name, ylabel=grid.index.name)


@render_svg()
def plot_group_values(axes: Axes, name: str, estimate: dict[str, Any]) -> None:
    """In ascending order of the value. Only a few groups have room for their labels."""
    groups = pd.DataFrame(estimate["groups"]).T.sort_values("value")
    ranks = np.arange(1, len(groups) + 1)
    axes.axhline(estimate["value"], color=NEUTRAL_COLOUR, lw=0.7)
    axes.vlines(ranks, groups["lower"], groups["upper"], color=HYBRID_COLOUR, alpha=0.5)
    axes.plot(ranks, groups["value"], ".", color=HYBRID_COLOUR)
    axes.set(ylabel=name)
    if len(groups) <= MAX_LABELLED_GROUPS:
        axes.set_xticks(ranks, [label[-6:] for label in groups.index], rotation=90)
    else:
        axes.set(xlabel="groups, by rank")
