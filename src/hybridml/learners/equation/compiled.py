"""A `ClosedForm`'s value and derivatives, which a search computes some 30,000 times."""

import math

import numpy as np

from hybridml.kernels.jit import jit

PLAIN, LINE, POWER, STEP, BUMP = range(5)  # in the order of `Kind`
MAX_EXPONENT = 50


@jit
def evaluate_form(
    factors: np.ndarray, fixed_offsets: np.ndarray, p: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`ClosedForm.evaluate`, for the parameters p and a table from `encode_factors`."""
    count, row_count = len(factors), z.shape[1]
    values, slopes = np.empty((count, row_count)), np.ones((count, row_count))
    jacobian, total = np.ones((len(p), row_count)), np.full(row_count, p[0])
    for k in range(count):
        kind, coefficient, offset, first_weight, variable_count = factors[k, :5]
        variables, value, slope = factors[k, 5 : 5 + variable_count], values[k], slopes[k]
        value.fill(fixed_offsets[k] if offset < 0 else p[offset])
        for j, variable in enumerate(variables):
            weight = p[first_weight + j] if kind >= POWER else 1.0
            for i in range(row_count):
                value[i] += weight * z[variable, i]
        for i in range(row_count if kind >= POWER else 0):
            value[i], slope[i] = _apply_function(kind, value[i])
        for i in range(row_count):
            jacobian[coefficient, i] *= value[i]
            slope[i] *= p[coefficient]

    for k in range(count):
        kind, coefficient, offset, first_weight, variable_count = factors[k, :5]
        for other in range(count):
            for i in range(row_count if other != k and factors[other, 1] == coefficient else 0):
                slopes[k, i] *= values[other, i]
        for i in range(row_count if offset >= 0 else 0):
            jacobian[offset, i] = slopes[k, i]
        for j in range(variable_count if kind >= POWER else 0):
            for i in range(row_count):
                jacobian[first_weight + j, i] = slopes[k, i] * z[factors[k, 5 + j], i]
        for i in range(row_count if k == 0 or factors[k - 1, 1] != coefficient else 0):
            total[i] += p[coefficient] * jacobian[coefficient, i]
    return total, jacobian, slopes


@jit
def _apply_function(kind: int, argument: float) -> tuple[float, float]:
    """A nonlinear factor's value and derivative at `argument` = b + w · z."""
    if kind == POWER:
        power = math.exp(min(max(argument, -MAX_EXPONENT), MAX_EXPONENT))
        return power, power
    if kind == STEP:
        step = 2 / (1 + math.exp(-2 * argument))  # 1 + tanh, in a third of its time
        return step, step * (2 - step)
    bump = math.exp(-argument * argument)
    return bump, -2 * argument * bump
