"""The terminal text of `optimize` and `suggest`."""

import numpy as np

from hybridml.decisions.optimization import Optimization
from hybridml.decisions.suggestion import Suggestion
from hybridml.decisions.summary import Summary


def describe_optimum(result: Optimization, summary: Summary, index: int, level: float) -> list[str]:
    """The settings of one of `result.optima`, and then a sentence each on its value and limits."""
    optimum = result.optima[index]
    objective = result.goal.objective
    (best, own, uncertainties) = summary
    assert objective is not None
    settings = []
    for variable in optimum.space.variables:
        values = optimum.case.columns[variable.column]
        if values.dtype == object:
            text = ", then ".join(values[np.append(True, values[1:] != values[:-1])])
        else:
            low, high = (f"{x:.5g}" for x in (np.nanmin(values), np.nanmax(values)))
            text = low if low == high else f"a profile between {low} and {high}"
        settings.append(f"{variable.column} = {text}")

    value, lower, upper = best.values[index], best.lower[index], best.upper[index]
    interval = f" ({level:.0%} interval: {lower:.5g} to {upper:.5g})" * bool(lower < upper)
    lines = [f"{optimum.name}: {', '.join(settings)}", f"{objective.text} = {value:.5g}{interval}."]
    if np.isfinite(reference := own.values[index]):
        uncertainty = uncertainties[index]
        lines.append(
            f"The gain over the table's own settings, which give {reference:.5g}"
            + " and break a condition" * (not own.meets_conditions[index])
            + f", is {result.goal.sign * (value - reference):.4g}"
            + (f" ± {uncertainty:.2g} (95%)." if np.isfinite(uncertainty) else ".")
        )
    limits = "; ".join(optimum.binding_limits)
    lines.append(f"Binding limits: {limits}." if limits else "No limit binds.")
    return lines + ["This optimum is outside the domain."] * (not best.in_domain[index])


def describe_standard_errors(result: Suggestion) -> list[str]:
    def format_error(error: float) -> str:
        return f"{error:.3g}" if np.isfinite(error) else "undetermined"

    lines = [
        f"  {name}: {format_error(now)} -> {format_error(expected)}"
        for name, (now, expected) in result.standard_errors.items()
    ]
    return ["Standard errors now, and as expected after the experiments:", *lines] if lines else []
