"""The figures of an optimum: the objective around it, and for balances the run over time."""

import numpy as np
from matplotlib.axes import Axes

from hybridml.decisions.goal import Goal
from hybridml.decisions.optimization import Optimum
from hybridml.decisions.summary import compute_slice, evaluate_objective
from hybridml.reporting.plots import FORMULA_COLOUR, HYBRID_COLOUR, NEUTRAL_COLOUR, render_svg

EXTENT_COLOUR = "#e9edf1"


def plot_optimum(goal: Goal, optimum: Optimum) -> dict[str, str]:
    """Each figure, by its description."""
    figures, case, variables = {}, optimum.case, optimum.space.variables
    for index, variable in enumerate(variables):
        plot = _plot_profile if variable.is_profile else _plot_slice
        figures[variable.column] = plot(goal, optimum, index)
    if len(case.times) > 1:
        response = goal.simulator.evaluate(case, goal.term_names)
        for name, values in response.values.items():
            band = response.lower.get(name, values), response.upper.get(name, values)
            lines = np.where(response.is_valid, [values, *band], np.nan)
            figures[f"{name} over time"] = _plot_trajectory(goal, optimum, name, lines)
    return figures


@render_svg()
def _plot_slice(axes: Axes, goal: Goal, optimum: Optimum, index: int) -> None:
    assert goal.objective is not None
    variable, (x, objective) = optimum.space.variables[index], compute_slice(goal, optimum, index)
    allowed = np.where(objective.meets_conditions & objective.in_domain, objective.values, np.nan)
    if variable.is_discrete:
        axes.vlines(x, objective.lower, objective.upper, color=HYBRID_COLOUR, alpha=0.3, lw=6)
    else:
        axes.fill_between(x, objective.lower, objective.upper, color=HYBRID_COLOUR, alpha=0.2, lw=0)
        axes.set_xscale("log" if variable.is_logarithmic else "linear")
    axes.plot(x, objective.values, "x" if variable.is_discrete else ":", color=NEUTRAL_COLOUR)
    axes.plot(x, allowed, "o" if variable.is_discrete else "-", color=HYBRID_COLOUR)
    setting = optimum.case.columns[variable.column][:1]
    value = evaluate_objective(goal, optimum.case).values
    axes.plot(setting, value, "*", color=FORMULA_COLOUR, markersize=12)
    if extent := _get_training_extent(goal, variable.column):
        axes.axvspan(*extent, color=EXTENT_COLOUR, lw=0, zorder=0)
    axes.set(xlabel=variable.column, ylabel=goal.objective.text)


@render_svg()
def _plot_profile(axes: Axes, goal: Goal, optimum: Optimum, index: int) -> None:
    column, own = optimum.space.variables[index].column, optimum.space.case
    times = _get_times(goal, optimum, axes)
    axes.step(times, optimum.case.columns[column], where="post", color=HYBRID_COLOUR)
    if extent := _get_training_extent(goal, column):
        axes.step(times, own.columns[column], "--", where="post", color=NEUTRAL_COLOUR)
        axes.axhspan(*extent, color=EXTENT_COLOUR, lw=0, zorder=0)
    axes.set_ylabel(column)


@render_svg()
def _plot_trajectory(
    axes: Axes, goal: Goal, optimum: Optimum, name: str, lines: np.ndarray
) -> None:
    """`lines` (3, rows) holds the values, and the two ends of their interval."""
    times = _get_times(goal, optimum, axes)
    axes.fill_between(times, lines[1], lines[2], color=HYBRID_COLOUR, alpha=0.2, lw=0)
    axes.plot(times, lines[0], color=HYBRID_COLOUR)
    axes.set_ylabel(name)


def _get_times(goal: Goal, optimum: Optimum, axes: Axes) -> np.ndarray:
    """The run's times, with which it labels `axes`."""
    timeline, times = goal.simulator.timeline, optimum.space.case.times
    assert timeline is not None
    axes.set_xlabel("seconds" if timeline.dated or timeline.has_durations else str(timeline.time))
    return times - times[0] * timeline.dated


def _get_training_extent(goal: Goal, column: str) -> tuple[float, float] | None:
    observations = goal.simulator.observations
    if observations is None or column in goal.simulator.levels:
        return None
    values = observations.cases.columns[column]
    return (np.nanmin(values), np.nanmax(values)) if np.isfinite(values).any() else None
