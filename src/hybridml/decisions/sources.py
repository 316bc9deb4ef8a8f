"""Where `suggest` looks for its next experiment: among candidates, or in the ranges of `vary`."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from hybridml.decisions.cases import Cases
from hybridml.decisions.goal import Goal
from hybridml.decisions.problem import Problem
from hybridml.decisions.search import (
    FIRST_RADIUS,
    Scores,
    concatenate_scores,
    evolve,
    mutate_points,
    project_points,
    sample_points,
)
from hybridml.decisions.selection import Options, Selector
from hybridml.decisions.space import Space
from hybridml.decisions.tables import get_observations
from hybridml.errors import InputError

SAMPLE_ROW_COUNT, MIN_SAMPLE_COUNT = 1024, 128  # of the sample: its rows, and its cases
GENERATION_COUNT = 4
MAX_SAMPLED_DIMENSIONS = 4  # with more, mutations alone end far from an optimum on a limit
MIN_DISTANCE = 0.02  # in ranges: two experiments differ by more in at least one input
# Each further experiment keeps this much more distance from all others, up to a fraction of the
# spacing of a regular grid. Otherwise a posterior that is wrongly sure would get only replicates.
SPACING_STEP, MAX_GRID_FRACTION = 0.05, 0.35
CROWDING_PENALTY = 0.25  # of a tier

OptionScorer = Callable[[Options], tuple[np.ndarray, np.ndarray]]


class PoolSource:
    """The user's candidates. A point's only coordinate is the index of its case."""

    def __init__(self, goal: Goal, cases: Cases) -> None:
        self.cases, self.selector = cases, Selector(goal, cases)

    def find_incumbent(self) -> float:
        return float(self.find_best(self.selector.score_means).values[0])

    def find_best(self, score_options: OptionScorer) -> Scores:
        indices = np.arange(len(self.cases))[:, None]
        values, tiers = score_options(self.selector.reference_options)
        return Scores(indices, values, tiers, indices[:, :0]).select_best()

    def get_case(self, best: Scores) -> Cases:
        return self.cases.select(best.points[0])

    def add_experiments(self, cases: Cases) -> None:
        self.selector.add_experiments(cases)


class SpaceSource:
    """A fixed sample of the space, whose best points are refined for each choice."""

    def __init__(self, goal: Goal, space: Space, seed: int) -> None:
        count = max(SAMPLE_ROW_COUNT // space.row_count, MIN_SAMPLE_COUNT)
        self.goal, self.space, self.rng = goal, space, np.random.default_rng(seed)
        self.shape = GENERATION_COUNT, max(count // 8, 32)
        observed = space.encode(get_observations(goal.simulator).cases)
        self.observed, self.taken = observed[:: 4 * len(observed) // count + 1], observed[:0]
        points = np.vstack([sample_points(space, count, seed), self.observed])
        points, varied = project_points(goal, space, points), [v.column for v in space.variables]
        self.selector = Selector(goal, space.decode(points), varied)
        self.samples = [(points, self.selector.reference_options)]

    def find_incumbent(self) -> float:
        """The best posterior mean. The sample gains points around it, for the later searches."""
        goal, space = self.goal, self.space
        if len(space.owners) > MAX_SAMPLED_DIMENSIONS:
            with suppress(InputError):  # a condition needs an interval, which few rows do not give
                self._add_sample(Problem(goal, space).solve_coarsely().points)
        best = self.find_best(self.selector.score_means)
        radii = np.geomspace(MIN_DISTANCE, FIRST_RADIUS, 2 * self.shape[1])[:, None]
        parents = best.points.repeat(len(radii), 0)
        children = mutate_points(goal, space, parents, radii * space.extents[1], self.rng)
        self._add_sample(np.vstack([best.points, children]))
        return float(best.values[0])

    def _add_sample(self, points: np.ndarray) -> None:
        self.samples.append((points, self.selector.create_options(self.space.decode(points))))

    def find_best(self, score_options: OptionScorer) -> Scores:
        from scipy.spatial.distance import cdist

        others = np.vstack([self.observed, self.taken])
        grid_spacing = len(others) ** (-1 / others.shape[1])
        spacing = min(SPACING_STEP * len(self.taken), MAX_GRID_FRACTION * grid_spacing)

        def score(points: np.ndarray, options: Options | None = None) -> Scores:
            options = options or self.selector.create_options(self.space.decode(points))
            values, tiers = score_options(options)
            distances = cdist(points, others, "chebyshev")
            if self.goal.objective:
                tiers = tiers + CROWDING_PENALTY * (distances < spacing).any(1)
            is_taken = (distances[:, len(self.observed) :] <= MIN_DISTANCE).any(1)
            return Scores(points, values, np.where(is_taken, np.inf, tiers), points[:, :0])

        samples = concatenate_scores(score(*sample) for sample in self.samples)
        return evolve(score, self.goal, self.space, samples, self.shape, self.rng)

    def get_case(self, best: Scores) -> Cases:
        return self.space.decode(best.points)

    def add_experiments(self, cases: Cases) -> None:
        self.selector.add_experiments(cases)
        self.taken = np.vstack([self.taken, self.space.encode(cases)])
