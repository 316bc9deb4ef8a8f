"""The page that `optimize` writes beside its output."""

from hybridml.decisions.optimization import Optimization
from hybridml.reporting.optimum_plots import plot_optimum
from hybridml.reporting.pages import load_template

MAX_PLOTTED_CASES = 6


def render_optimum_page(result: Optimization, descriptions: list[list[str]]) -> str:
    """`descriptions` holds the lines of `describe_optimum` for each of `result.optima`."""
    goal = result.goal
    assert goal.objective is not None
    figures = [plot_optimum(goal, optimum) for optimum in result.optima[:MAX_PLOTTED_CASES]]
    return load_template("optimum.html").render(
        title=f"The {'highest' if goal.sign > 0 else 'lowest'} {goal.objective.text}",
        conditions=list(dict.fromkeys(margin.text for margin in goal.margins)),
        notes=result.notes + result.failures,
        cases=zip(descriptions, figures + [{}] * (len(descriptions) - len(figures)), strict=True),
    )
