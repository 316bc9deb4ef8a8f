"""The global search for the constants: local descents from many starts, until several agree."""

from dataclasses import replace

import numpy as np

from hybridml.estimation.equations.levenberg_marquardt import ROUGH_PRECISION, LevenbergMarquardt
from hybridml.estimation.equations.objective import (
    MAX_SOLVER_STEPS,
    UNSOLVED_COST,
    Likelihood,
    compress_errors,
)
from hybridml.physics.solver.program import Runs

SEARCH_CELLS = 400  # the starts are compared on about this many cells
MAX_STEPS, PRECISION = 100, 1e-4
MIN_EFFECT = 1e-2  # in noise units; a constant whose doubling changes less is on a plateau
PLATEAU_MARGIN = 0.3  # in −2 log likelihood; descents stop at different points of a plateau
NEAR_ZERO = 1e-7  # relative to a start value
MIN_LINEAR_GAIN = 2.0  # in −2 log likelihood
GUIDE_FLOOR = 0.01  # in spreads of a target of balances


def search_constants(
    objective: Likelihood, seed: int, thorough: bool
) -> tuple[LevenbergMarquardt, bool]:
    """The best descent, and whether another start confirmed it. Ties go to the nearest values.

    With `thorough=False`, fewer starts must agree and fewer are tried.
    """
    experiment, rng = objective.experiment, np.random.default_rng(seed)
    start, has_states = experiment.start_values, bool(experiment.system.states)
    if not len(start):
        return LevenbergMarquardt(objective, start).run(MAX_STEPS, PRECISION), True
    sample = objective.subsample(SEARCH_CELLS)
    guide, margin = _make_guide(sample), 0.1 + 0.002 * len(sample.cells)

    first = LevenbergMarquardt(sample, start)
    if has_states:
        other = run_descent(LevenbergMarquardt(sample, start).run_multiple_shooting(MAX_STEPS // 5))
    else:
        other = LevenbergMarquardt(sample, start, linear=True)
        other.damping *= 1e4  # short first steps stay in the basin of the start values
        other.run(3 * MAX_STEPS, PRECISION)
    results = [run_descent(first), other]
    # Descents from the same start, or from a perturbed optimum, are not independent evidence.
    costs = [min(result.cost for result in results)]
    if not thorough and np.isfinite(sample.cells.measured_states).any():
        costs = [result.cost for result in results]  # multiple shooting suffices as a second start

    is_bounded = np.isfinite(experiment.bounds).all(0)  # the draws then cover any plateau
    bounded_count = int(is_bounded.sum()) * thorough
    min_starts = (3 if has_states else 5) + 3 * bounded_count if thorough else 2
    max_starts = 12 + 2 * len(start) + 16 * bounded_count if thorough else 6 + len(start)
    for number in range(max_starts):
        best = min(results, key=lambda result: result.cost)
        is_flat = _find_flat_constants(best)
        gap = margin + PLATEAU_MARGIN * is_flat.any()
        optimum_count = 1 + (np.diff(np.sort(costs)) > gap).sum()
        hit_count = np.sum(np.array(costs) <= best.cost + gap)
        is_settled = len(costs) >= 2 * optimum_count and not (is_flat & ~is_bounded).any()
        if len(costs) >= min_starts and hit_count >= (2 + thorough) * (1 if is_settled else 2):
            break
        is_perturbed = number % 2 == 1 and (is_flat.any() or number > min_starts)
        draws = _draw_starts(
            objective, rng, 12 if has_states else min(12 * len(start), 96) * (1 + thorough)
        )
        if is_perturbed or (is_flat.all() and number == 0):
            draws, is_perturbed = _perturb(objective, rng, best.parameters, is_flat, draws), True
        ranking = guide if number % 4 in (0, 3) and len(guide.cells) else sample
        draw = draws[_score_draws(ranking, draws).argmin()]
        if ranking is guide:
            draw = LevenbergMarquardt(guide, draw).run(MAX_STEPS // 3, ROUGH_PRECISION).parameters
        results.append(run_descent(LevenbergMarquardt(sample, draw)))
        costs += [results[-1].cost] * (not is_perturbed)

    if sample is not objective:
        best = _select_best(results, margin)
        finalists = [best] if best in results[:2] or not thorough else [results[0], best]
        results = [run_descent(result.restart(objective)) for result in finalists]
    else:
        hit_count = np.sum([r.cost <= min(r.cost for r in results) + margin for r in results])
    return _reset_unused_constants(_select_best(results, margin)), bool(hit_count > 1)


@np.errstate(all="ignore")
def _score_draws(objective: Likelihood, draws: np.ndarray) -> np.ndarray:
    """(draws,): the robust cost, with one variance for each target, from one call of the solver."""
    cells, experiment, count = objective.cells, objective.experiment, len(draws)
    runs, row_count = cells.runs, len(cells.runs.times)
    inputs = np.c_[draws.repeat(row_count, 0), np.tile(runs.inputs, (count, 1))]
    edges = np.r_[0, np.cumsum(np.tile(np.diff(runs.edges), count))]
    stacked = Runs(np.tile(runs.times, count), inputs, edges)
    outputs = experiment.batch_program.solve(
        np.empty(0), stacked, objective.tolerance, max_steps=MAX_SOLVER_STEPS
    ).outputs
    errors = objective.compute_errors(outputs.reshape(count, -1)[:, cells.solved_mask.ravel()])[0]
    groups, sizes, _ = objective.variance_groups
    squares, is_solved = (compress_errors(errors)[0] / sizes) ** 2, ~np.isnan(errors)
    membership = groups[:, None] == np.unique(groups)
    counts = is_solved.astype(float) @ membership
    variances = np.nan_to_num(squares) @ membership / np.maximum(counts, 1) + 1e-300
    priors = (draws - experiment.start_values) / [p.prior_sd for p in experiment.parameters]
    costs = (counts * np.log(variances)).sum(1) + (priors**2).sum(1)
    return np.asarray(costs + UNSOLVED_COST * (~is_solved).sum(1))


def _make_guide(objective: Likelihood) -> Likelihood:
    """Relative errors, which have a gradient even where a prediction is decades too small."""
    cells = objective.cells
    if objective.experiment.system.states:
        floors = GUIDE_FLOOR * cells.compute_spreads(cells.measured)
        return replace(objective, floors=floors, pools_variance=True)
    return replace(
        objective, cells=cells.select(cells.measured != 0), floors=0, pools_variance=True
    )


def run_descent(optimizer: LevenbergMarquardt, precision: float = PRECISION) -> LevenbergMarquardt:
    """In the logarithms first, then in the values, where a constant can change its sign."""
    objective = optimizer.run(MAX_STEPS, precision).objective
    if objective.experiment.system.states:
        # Balances are often singular beyond zero and then slow to solve, so one step tests it.
        values, gain = optimizer.compute_newton_step()
        if not gain > MIN_LINEAR_GAIN or not (
            objective.evaluate(values, optimizer.shifts, differentiate=False).cost < optimizer.cost
        ):
            return optimizer
    return optimizer.restart(objective, linear=True).run(MAX_STEPS, precision)


def _find_flat_constants(optimizer: LevenbergMarquardt) -> np.ndarray:
    """A mask of those on a plateau, except those whose plateau reaches down to zero."""
    objective, values = optimizer.objective, optimizer.parameters
    start = objective.experiment.start_values
    with np.errstate(all="ignore"):
        is_flat = np.abs(values) * np.sqrt(optimizer.curvature.diagonal()) < MIN_EFFECT
    is_small = is_flat & (np.abs(values) <= 0.1 * np.abs(start)) & ~is_flat.all()
    if is_small.any():
        limits = NEAR_ZERO * np.abs(start)
        shrunk = np.where(is_small, np.clip(values, -limits, limits), values)
        cost = objective.evaluate(shrunk, optimizer.shifts, differentiate=False).cost
        is_small &= abs(cost - optimizer.misfit) < MIN_LINEAR_GAIN
    return np.asarray(is_flat & ~is_small)


def _draw_starts(objective: Likelihood, rng: np.random.Generator, count: int) -> np.ndarray:
    """(count, constants): between two bounds, or else up to six decades from the start value."""
    start, (low, high) = objective.experiment.start_values, objective.experiment.bounds
    shape = count, len(start)
    decades = rng.uniform(-1, 1, shape) * rng.choice([0, 0.5, 2, 6], shape)
    draws = np.where(start == 0, 1, start) * 10**decades * rng.choice([1, -1], shape, p=[0.9, 0.1])
    shares = rng.random(shape)
    with np.errstate(all="ignore"):
        spans_decades = (high / low > 100) | ((high / low > 0) & (high / low < 0.01))
        spread = np.where(spans_decades, low * (high / low) ** shares, low + (high - low) * shares)
        # With a bound at zero, the scale is unknown, so half of the draws stay near the start.
        is_spread = np.isfinite(high - low) & (spans_decades | (rng.random(shape) < 0.5))
        reflected = np.where(draws < low, 2 * low - draws, np.minimum(draws, 2 * high - draws))
    is_outside = (reflected < low) | (reflected > high)
    return np.where(is_spread | is_outside, spread, reflected)


def _perturb(
    objective: Likelihood,
    rng: np.random.Generator,
    values: np.ndarray,
    is_flat: np.ndarray,
    draws: np.ndarray,
) -> np.ndarray:
    """`values` with some of them redrawn, or with those on a plateau scaled by one factor.

    A common factor of up to ten decades corrects rates whose start values assume other units.
    """
    start, bounds = objective.experiment.start_values, objective.experiment.bounds
    is_redrawn = rng.random(len(values)) < max(0.3, 1 / len(values))
    if not is_flat.any() or np.isfinite(bounds[:, is_flat]).all():
        return np.where(is_redrawn, draws, values)
    factors = 10 ** (np.arange(-10, 10, 20 / len(draws)) + rng.random())
    scaled = start * factors[:, None]
    return np.clip(np.where(is_flat | is_redrawn, scaled, values), *bounds)


def _select_best(results: list[LevenbergMarquardt], margin: float) -> LevenbergMarquardt:
    start = results[0].objective.experiment.start_values
    scale, lowest = 0.01 * np.where(start == 0, 1, np.abs(start)), min(r.cost for r in results)
    return min(
        (result for result in results if result.cost <= lowest + margin),
        key=lambda r: np.square(np.arcsinh(r.parameters / scale) - np.arcsinh(start / scale)).sum(),
    )


def _reset_unused_constants(best: LevenbergMarquardt) -> LevenbergMarquardt:
    """A constant that no cell depends on returns to its start value."""
    objective = best.objective
    values = np.where(
        best.curvature.diagonal() == 0, objective.experiment.start_values, best.parameters
    )
    if (values == best.parameters).all():
        return best
    other = LevenbergMarquardt(objective, values, linear=True, shifts=best.shifts)
    return other if other.cost <= best.cost else best
