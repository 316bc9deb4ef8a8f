"""Fitted constants as text, with each value rounded to its uncertainty."""

import math
from typing import Any


def format_estimate(estimate: dict[str, Any]) -> list[str]:
    """The value, the standard error and the 95% interval of an entry of `constants`."""
    value, error, *limits = (estimate[k] for k in ("value", "standard_error", "lower", "upper"))
    distances = [abs(limit - value) / 2 for limit in limits if limit is not None]
    uncertainty = min(filter(None, [error, *distances]), default=None)

    def format_value(number: float) -> str:
        return round_to_uncertainty(number, uncertainty) if uncertainty else f"{number:.4g}"

    lower, upper = (None if limit is None else format_value(limit) for limit in limits)
    if lower and upper:
        interval = f"{lower} to {upper}"
    else:
        interval = f"above {lower}" if lower else f"below {upper}" if upper else ""
    return [format_value(value), round_to_uncertainty(error, error) if error else "", interval]


def describe_estimate(name: str, estimate: dict[str, Any]) -> str:
    value, error, interval = format_estimate(estimate)
    details = ["standard error"] * bool(error) + [f"95% interval {interval}"] * bool(interval)
    text = f"{name} = {value}" + f" ± {error}" * bool(error)
    text += f" ({'; '.join(details) or 'not identifiable'})"
    if (spread := format_spread(estimate)) is not None:
        text += f", with a spread of {spread} between groups"
    return text


def format_spread(estimate: dict[str, Any]) -> str | None:
    spread = estimate["group_sd"]
    return None if spread is None else round_to_uncertainty(spread, spread) if spread else "0"


def round_to_uncertainty(number: float, uncertainty: float) -> str:
    """`number`, to the second significant digit of `uncertainty`, and to 12 digits at most."""
    exponent = math.floor(math.log10(max(uncertainty, 1e-10 * abs(number)))) - 1
    rounded = round(number, -exponent) + 0.0  # adding zero removes the sign of −0.0
    magnitude = math.floor(math.log10(abs(rounded))) if rounded else exponent + 1
    if -5 < magnitude < 6:
        return f"{rounded:.{max(-exponent, 0)}f}"
    return f"{rounded:.{magnitude - exponent}e}" if rounded else "0"
