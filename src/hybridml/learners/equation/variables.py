"""The variables of a formula: each input, and its logarithm if that is defined in the domain."""

import math
from collections.abc import Iterator

import numpy as np

from hybridml.data.scaling import compute_centre_and_spread, needs_log_transform
from hybridml.learners.equation.forms import FormulaVariable
from hybridml.physics.expressions.text import to_text
from hybridml.physics.expressions.tree import Name

MAX_UNSHIFTED_CENTRE = 30  # in standard deviations; beyond it, exp(input) could overflow


def generate_variables(
    column: int, name: str, values: np.ndarray, lower_bound: float, direction: int = 0
) -> Iterator[FormulaVariable]:
    """`lower_bound` is the least value at which the formula must be defined."""
    centre, spread = compute_centre_and_spread(values)
    distinct_count, text = len(np.unique(values)), to_text(Name(name))
    if distinct_count > 1:
        shift = 0.0
        if abs(centre) > MAX_UNSHIFTED_CENTRE * spread:
            shift = round(centre, -math.floor(math.log10(spread)))
        yield FormulaVariable(column, text, False, shift, centre - shift, spread, direction)
    if distinct_count <= 2 or abs(centre) > MAX_UNSHIFTED_CENTRE * spread:
        return
    # An input that reaches zero can still span decades, as a roughness does.
    shift = 0.0 if lower_bound > 0 else -_round_up(-1.02 * lower_bound + 1e-6 * spread)
    if not shift or (values.min() >= 0 and needs_log_transform(values - shift / 10)):
        moments = compute_centre_and_spread(np.log(values - shift))
        yield FormulaVariable(column, text, True, shift, *moments, direction)


def _round_up(value: float) -> float:
    """Round `value` up to two significant digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
