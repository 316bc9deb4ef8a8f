"""Searches a `Space` for the best feasible point: globally by sampling, and locally by SLSQP."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from hybridml.decisions.goal import Goal
from hybridml.decisions.space import Space

PARENT_COUNT = 6
FIRST_RADIUS, LAST_RADIUS = 0.25, 0.005  # of a mutation, in extents
DIFFERENCE_STEP = 2e-4  # in extents; large enough for a float32 network
SAFETY_MARGIN = 1e-6  # SLSQP ends on either side of a limit, by less than this
MAX_ITERATIONS = 200
STALL_COUNT, MIN_PROGRESS = 15, 1e-5  # SLSQP can cycle at a corner of the domain
PENALTY = 10.0  # of the largest violation, in the measure of that progress
PROJECTION_STEPS = 12
BOUND_TOLERANCE = 1e-8  # a coordinate this close to an end of its range is at that end


class Scores(NamedTuple):
    """Points (points, dimensions), ranked by a low violation first, and then by a high value."""

    points: np.ndarray
    values: np.ndarray
    violations: np.ndarray  # 0 for a feasible point
    margins: np.ndarray  # (points, limits), scaled; all are non-negative for a feasible point

    def take(self, indices: np.ndarray | slice) -> "Scores":
        return Scores(*(array[indices] for array in self))

    def sort(self) -> "Scores":
        return self.take(np.lexsort([-self.values, self.violations]))

    def select_best(self) -> "Scores":
        return self.sort().take(slice(1))

    def select_distinct(self, count: int, radii: np.ndarray) -> "Scores":
        """Up to `count` of the best points, of which any two differ by more than one of `radii`."""
        remaining, selected = self.sort(), list[Scores]()
        while len(selected) < count and len(remaining.points):
            selected.append(remaining.take(slice(1)))
            is_distinct = (np.abs(remaining.points - remaining.points[0]) > radii).any(1)
            remaining = remaining.take(is_distinct)
        return concatenate_scores(selected)


Scorer = Callable[[np.ndarray], Scores]


def concatenate_scores(parts: Iterable[Scores]) -> Scores:
    return Scores(*map(np.concatenate, zip(*parts, strict=True)))


def sample_points(space: Space, count: int, seed: int) -> np.ndarray:
    """A scrambled Sobol sequence, (count, dimensions). In every fourth point a profile is flat."""
    engine = torch.quasirandom.SobolEngine(len(space.owners), scramble=True, seed=seed)
    points = engine.draw(count, dtype=torch.float64).numpy()
    points[::4] = points[::4, space.owners.searchsorted(space.owners)]
    low, widths = space.extents
    return space.snap(low + widths * points)


def project_points(goal: Goal, space: Space, points: np.ndarray) -> np.ndarray:
    """Move the points onto the goal's equalities by Gauss-Newton steps, as no sample meets one."""

    def compute_margins(points: np.ndarray) -> np.ndarray:
        values = goal.get_known_values(space.decode(points))
        margins = [margin.evaluate(values).reshape(len(points), -1) for margin in goal.equalities]
        return np.nan_to_num(np.hstack(margins))

    is_free = np.tile(space.level_counts == 0, (len(points), 1))
    for _ in range(PROJECTION_STEPS if goal.equalities else 0):
        margins = compute_margins(points)
        if (margins >= 0).all():
            break
        steps = 1e-7 * np.eye(points.shape[1])
        slopes = np.stack([compute_margins((points - step).clip(0)) for step in steps], 2)
        slopes = (margins[..., None] - slopes) / 1e-7 * is_free[:, None] * (margins < 0)[..., None]
        moved = points - 1.0000001 * (np.linalg.pinv(slopes, 1e-6) @ margins[..., None])[..., 0]
        is_free &= (moved >= 0) & (moved <= 1)
        points = moved.clip(0, 1)
    return points


def mutate_points(
    goal: Goal, space: Space, parents: np.ndarray, radii: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A child of each parent, with normal steps of `radii` in some ranges, or one new choice."""
    draws = rng.random(parents.shape)
    is_mutated = draws <= np.maximum(draws.min(1), rng.random(len(parents)))[:, None]
    mutants = np.where(
        space.level_counts > 0,
        np.where(draws == draws.min(1)[:, None], rng.random(parents.shape), parents),
        parents + radii * rng.normal(size=parents.shape),
    )
    return project_points(goal, space, space.snap(np.where(is_mutated, mutants, parents)))


def evolve(
    score: Scorer,
    goal: Goal,
    space: Space,
    scores: Scores,
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> Scores:
    """Mutate the best points by shrinking steps, in `shape` = (generations, children).

    It needs no derivative. The result is the best point of `scores` and of all children.
    """
    generation_count, child_count = shape
    for radius in np.geomspace(FIRST_RADIUS, LAST_RADIUS, generation_count):
        radii = radius * space.extents[1]
        scores = scores.select_distinct(PARENT_COUNT, radii / 2)
        ranks = (rng.random(child_count) ** 2 * len(scores.points)).astype(int)
        children = mutate_points(goal, space, scores.points[ranks], radii, rng)
        scores = concatenate_scores([scores, score(children)])
    return scores.select_best()


def descend(score: Scorer, space: Space, start: np.ndarray, value_scale: float) -> Scores:
    """The best point that SLSQP visits from `start`. It changes only the ranges' coordinates.

    One batch gives the value, the margins and their forward differences.
    """
    from scipy.optimize import minimize

    free, visited, merits = np.flatnonzero(space.level_counts == 0), [], []
    widths = space.extents[1][free]

    @lru_cache(1)
    def linearize(coordinates: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The loss and the margins (1 + limits,), and their Jacobian, at a point in extents."""
        points, units = np.tile(start, (1 + len(free), 1)), widths * coordinates
        points[:, free] = np.where(abs(units - 0.5) > 0.5 - BOUND_TOLERANCE, units > 0.5, units)
        steps = np.where(units > 0.5, -DIFFERENCE_STEP, DIFFERENCE_STEP)
        points[1 + np.arange(len(free)), free] += widths * steps
        scores = score(points)
        visited.append(scores.take(slice(1)))
        results = np.column_stack([-scores.values / value_scale, scores.margins])
        with np.errstate(invalid="ignore"):
            jacobian = np.nan_to_num((results[1:] - results[0]).T / steps, posinf=0, neginf=0)
        values = np.nan_to_num(results[0], nan=-1, posinf=1e6, neginf=-1)
        merits.append(values[0] - PENALTY * values[1:].min(initial=0))
        if min(merits[:-STALL_COUNT], default=np.inf) < min(merits) + MIN_PROGRESS:
            raise StopIteration
        values[1:] -= SAFETY_MARGIN * jacobian[1:].any(1)
        return values, jacobian

    initial = linearize(tuple(start[free] / widths))[0]
    if len(free) and np.isfinite(visited[0].values[0]):
        constraint = {
            "type": "ineq",
            "fun": lambda x: linearize(tuple(x))[0][1:],
            "jac": lambda x: linearize(tuple(x))[1][1:],
        }
        with suppress(StopIteration):
            minimize(
                lambda x: linearize(tuple(x))[0][0] - initial[0],
                start[free] / widths,
                method="SLSQP",
                jac=lambda x: linearize(tuple(x))[1][0].copy(),
                bounds=[(0, 1 / width) for width in widths],
                constraints=[constraint] if len(initial) > 1 else [],
                options={"maxiter": MAX_ITERATIONS, "ftol": 1e-7},
            )
    best, closest = concatenate_scores(visited).select_best(), visited[np.argmin(merits)]
    if not closest.violations[0] > best.violations[0]:
        return best
    # SLSQP approaches a curved limit from outside, so look for a feasible point just before it.
    fractions = np.geomspace(1e-4, 0.5, 12)[:, None]
    points = closest.points + fractions * (best.points - closest.points)
    return concatenate_scores([best, score(points)]).select_best()
