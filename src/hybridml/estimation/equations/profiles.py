"""95% intervals of the constants, by profile likelihood."""

from copy import copy
from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.estimation.equations.run_starts import fit_noise
from hybridml.kernels import map_parallel

QUANTILE = 0.975
NORMAL_SCORE = float(ndtri(QUANTILE))
MAX_STEPS = 15  # for the other constants, at each value of the profiled one
TOLERANCE = 0.005  # relative, on the square root of the threshold
SOLVER_TOLERANCES = 1e-5, 1e-6, 1e-7
STEP_MULTIPLES = np.r_[
    1, 1.2, 3.0 ** np.arange(1, 7)
]  # of the half-width that the standard error gives
# A constant that multiplies, such as a pre-exponential factor, has a limit decades below it.
VALUE_FRACTIONS = np.array([0.3, 0.03, 1e-3, 1e-6])


def compute_profile_intervals(
    best: LevenbergMarquardt, errors: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """(constants, 2), with NaN where the data set no limit within the bounds.

    `errors` (constants,) are the standard errors, or NaN. They only guide the search.
    """
    best = _loosen_solver(best, TOLERANCE * thresholds.min(initial=np.inf))
    ends = [(index, sign) for index in range(len(errors)) for sign in (-1, 1)]
    limits = map_parallel(lambda end: _find_limit(best, errors, *end, thresholds[end[0]]), ends)
    return np.reshape(limits, (len(errors), 2))


def compute_threshold(best: LevenbergMarquardt) -> float:
    """The rise of −2 log likelihood at a limit. It gives a linear model's t interval exactly."""
    objective, cells = best.objective, best.objective.cells
    is_estimated = cells.starts.is_counted & np.isnan(cells.sigma) & ~np.isnan(best.errors)
    # Errors with an autocorrelation ρ carry the information of (1 − ρ) / (1 + ρ) as many.
    persistence = fit_noise(objective, best.parameters, best.shifts).persistence.max()
    inflation, count = (1 + persistence) / (1 - persistence), is_estimated.sum()
    if not count:
        return float(inflation * NORMAL_SCORE**2)
    freedom = max(count - len(best.start), 1)
    score = stdtrit(max(freedom / inflation, min(freedom, 2)), QUANTILE)
    return float(count * np.log1p(inflation * score**2 / freedom))


def _loosen_solver(best: LevenbergMarquardt, max_change: float) -> LevenbergMarquardt:
    """`best` at the loosest tolerance that changes its cost by under `max_change`, or itself."""
    for tolerance in SOLVER_TOLERANCES:
        loose = copy(best).set_objective(replace(best.objective, tolerance=tolerance))
        if abs(loose.cost - best.cost) < max_change:
            return loose
    return best


def _find_limit(
    best: LevenbergMarquardt, errors: np.ndarray, index: int, sign: int, threshold: float
) -> float:
    """The value of one constant, on one side of the optimum, at which the profile reaches it."""
    from scipy.optimize import brentq  # slow to import

    low, high = best.bounds[:, : len(errors)]
    inside = best
    excesses = {best.parameters[index]: -1.0}

    def compute_excess(value: float) -> float:
        """√(rise / threshold) − 1, which is nearly linear in `value`; 0 within the tolerance."""
        nonlocal inside
        if value not in excesses:
            # A logarithmic constant cannot change sign, and one that starts at zero is linear.
            is_near_zero = (np.abs(best.parameters) < 3 * errors) & (low < 0) & (high > 0)
            start = np.where(is_near_zero, 0, inside.parameters)
            start[index] = value
            fit = LevenbergMarquardt(best.objective, start, shifts=inside.shifts)
            fit.bounds[:, index] = value
            for _ in range(MAX_STEPS):  # far from the limit, only the side of `value` matters
                distance = abs(fit.cost - best.cost - threshold)
                fit.step(max(TOLERANCE * threshold, distance / 2 / MAX_STEPS) / fit.cell_count)
            excess = np.sqrt(np.clip((fit.cost - best.cost) / threshold, 0, 100)) - 1
            excesses[value] = excess if abs(excess) > TOLERANCE else 0.0
            inside = fit if excess < 0 else inside
        return excesses[value]

    for value in _list_trial_values(best, np.sqrt(threshold) * errors[index], index, sign):
        previous = inside.parameters[index]
        if compute_excess(value) >= 0:
            precision = TOLERANCE * min(abs(value - previous), abs(previous) or np.inf)
            return float(brentq(compute_excess, previous, value, xtol=precision / 10, disp=False))
    return np.nan


def _list_trial_values(
    best: LevenbergMarquardt, half_width: float, index: int, sign: int
) -> np.ndarray:
    """Values of a constant within its bounds, in order of distance from the optimum."""
    value, start = best.parameters[index], best.objective.experiment.start_values[index]
    step = half_width if half_width > 0 else max(abs(value), abs(start)) or 1
    values = value + sign * step * STEP_MULTIPLES
    if sign * value < 0:
        values = np.r_[values, value * VALUE_FRACTIONS]
    values = np.unique(values.clip(*best.bounds[:, index]))[::sign]
    return np.asarray(values[values != value])
