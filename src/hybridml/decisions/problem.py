"""The optimisation of one case, and what limits it."""

from functools import cached_property, partial

import numpy as np

from hybridml.decisions.cases import Cases
from hybridml.decisions.goal import Goal
from hybridml.decisions.search import (
    Scores,
    concatenate_scores,
    descend,
    evolve,
    project_points,
    sample_points,
)
from hybridml.decisions.simulator import DOMAIN
from hybridml.decisions.space import Space
from hybridml.decisions.tables import write_settings
from hybridml.tables.table import Table

START_COUNT, START_DISTANCE = 3, 0.2  # of SLSQP; the distance is in extents
SAMPLE_ROW_COUNT, MIN_SAMPLE_COUNT = 512, 96  # of the first sample: its rows, and its cases
SMOOTH_GENERATIONS, STEPPED_GENERATIONS = 4, 24
DOMAIN_WEIGHT = 1e3  # the least infeasible point then misses a condition, and not the domain
BINDING_MARGIN = 2e-3  # in the spread of a margin over the space


class Problem:
    """One case's objective at its last row, and its limits at every row."""

    def __init__(self, goal: Goal, space: Space) -> None:
        self.goal, self.space = goal, space
        self.limit_names: list[str] = []  # the conditions, then the parts of the domain
        self.scales = np.empty(0)  # of each limit; both are set by the first call of `score`
        self._sample_count = max(SAMPLE_ROW_COUNT // space.row_count, MIN_SAMPLE_COUNT)
        self._rng, self._value_spread = np.random.default_rng(0), 1.0

    def score(self, space: Space, points: np.ndarray) -> Scores:
        goal, cases = self.goal, space.decode(points)
        assert goal.objective is not None
        response, last_rows = goal.simulator.evaluate(cases, goal.term_names), cases.edges[1:] - 1
        values = goal.objective.evaluate(goal.get_known_values(cases) | response.values)
        values = goal.sign * np.broadcast_to(values, cases.times.shape)[last_rows]
        varied = [variable.column for variable in space.variables]
        domain = goal.compute_domain_margins(cases, response, varied)
        margins = np.column_stack([goal.compute_margins(cases, response), *domain.values()])
        if not self.limit_names:
            goal.check_intervals(response)
            self.limit_names = [*(margin.text for margin in goal.margins), *domain]
            self.scales = np.ones(len(self.limit_names))
            for index, margin in enumerate(goal.margins):
                # SLSQP's safety margin must fit within an equality's tolerance.
                factor = 0.01 if margin in goal.equalities else 1
                self.scales[index] = factor * _compute_spread(margins[:, index])
        margins = (margins / self.scales).reshape(len(points), space.row_count, -1)
        weights = np.where(np.arange(len(self.scales)) < len(goal.margins), 1, DOMAIN_WEIGHT)
        violations = np.nan_to_num(-margins, nan=1).clip(0, 1e12).max(1) @ weights
        is_valid = response.is_valid[last_rows] & np.isfinite(values)
        values, violations = np.where(is_valid, [values, violations], [[-np.inf], [np.inf]])
        return Scores(points, values, violations, margins.reshape(len(points), -1))

    def solve_coarsely(self) -> Scores:
        """The best point in `space`, from a sample, mutations and SLSQP."""
        goal, space, simulator = self.goal, self.space, self.goal.simulator
        count, score = self._sample_count, partial(self.score, space)
        points = [space.encode(space.case), sample_points(space, count, 0)]
        if simulator.observations:  # the domain may be a small part of the space
            observed = space.encode(simulator.observations.cases)
            points.append(observed[:: len(observed) // count + 1])
        samples = score(project_points(goal, space, np.vstack(points)))
        cutoff = np.quantile(samples.violations, 0.25, method="lower")
        self._value_spread = _compute_spread(samples.values[samples.violations <= cutoff])
        best = self._evolve(space, samples)
        if not simulator.is_differentiable:
            return best
        radii = START_DISTANCE * space.extents[1]
        starts = concatenate_scores([best, samples]).select_distinct(START_COUNT, radii).points
        return concatenate_scores(self._descend(space, start) for start in starts).select_best()

    @cached_property
    def _solution(self) -> Scores:
        best, coarse, fine = self.solve_coarsely(), self.space, self.space.refine()
        if fine.max_knot_count > coarse.max_knot_count:
            starts = np.vstack([fine.encode(coarse.decode(best.points)), fine.encode(fine.case)])
            best = self.score(fine, starts).select_best()
            if self.goal.simulator.is_differentiable:
                best = self._descend(fine, best.points[0])
            else:
                best = self._evolve(fine, best)
        return best

    def solve(self, case: Cases) -> Scores:
        """The best point in the refined space. `case` may differ from its case in the variables."""
        space = self.space.refine()
        best, own_point = self._solution, space.encode(case)
        best = concatenate_scores([best, self.score(space, own_point)]).select_best()
        return self._simplify(best, own_point[0])

    def _evolve(self, space: Space, scores: Scores) -> Scores:
        is_smooth = self.goal.simulator.is_differentiable and not space.level_counts.any()
        shape = SMOOTH_GENERATIONS if is_smooth else STEPPED_GENERATIONS, self._sample_count // 4
        return evolve(partial(self.score, space), self.goal, space, scores, shape, self._rng)

    def _descend(self, space: Space, start: np.ndarray) -> Scores:
        # Each knot of a profile has a small slope, which would make the first steps too short.
        scale = self._value_spread / space.max_knot_count
        return descend(partial(self.score, space), space, start, scale)

    def _simplify(self, best: Scores, own_point: np.ndarray) -> Scores:
        """Give a value that has no effect a plain one: the table's own, or the previous row's."""
        space = self.space.refine()
        for index, variable in enumerate(space.variables):
            point, dimensions = best.points.copy(), np.flatnonzero(space.owners == index)
            is_profile = len(dimensions) > 1
            point[0, dimensions[-1]] = (
                point[0, dimensions[-2]] if is_profile else own_point[dimensions[0]]
            )
            if is_profile or variable.column not in self.goal.simulator.inputs.columns:
                best = concatenate_scores([self.score(space, point), best]).select_best()
        return best

    def _get_least_margins(self, best: Scores) -> np.ndarray:
        """(limits,): over the rows."""
        return np.asarray(best.margins.reshape(self.space.row_count, -1).min(0))

    def list_binding_limits(self, best: Scores) -> list[str]:
        space, margins = self.space.refine(), self._get_least_margins(best)
        limits = self._name_limits(np.flatnonzero(margins < BINDING_MARGIN))
        for index, variable in enumerate(space.variables):
            units = best.points[0, space.owners == index]
            if not variable.is_discrete:
                (low, high), name = variable.choices, variable.column
                limits += [f"{name} >= {low:g}"] * bool(units.min() < 1e-4)
                limits += [f"{name} <= {high:g}"] * bool(units.max() > 1 - 1e-4)
        return limits

    def _name_limits(self, indices: np.ndarray) -> list[str]:
        """The domain as a whole is left out if one of its parts is named."""
        names = list(dict.fromkeys(self.limit_names[index] for index in indices))
        has_part = any(name.startswith(f"{DOMAIN} (") for name in names)
        return [name for name in names if name != DOMAIN or not has_part]

    def describe_failure(self, best: Scores, rows: Table) -> str:
        """Why `best`, the least infeasible point, is infeasible. `rows` is the case's table."""
        goal, space = self.goal, self.space.refine()
        assert goal.objective is not None
        if np.isinf(best.violations[0]):
            columns = space.decode(best.points).columns
            table = write_settings(goal.simulator, rows, space.variables, columns)
            note = goal.simulator.predict(table).iloc[-1, -1]
            return f"'{goal.objective.text}' has no value at any setting" + f": {note}" * bool(note)
        margins, count = self._get_least_margins(best), len(goal.margins)
        missed = np.flatnonzero(~(margins >= 0))
        if missed[-1] >= count:
            limits = " and ".join(self._name_limits(missed[missed >= count]))
            return (
                f"every setting is outside {limits}; change vary or the other "
                f"inputs, or set extrapolate=true"
            )
        if (is_blank := np.isnan(margins[missed])).any():
            name = self.limit_names[missed[is_blank][0]]
            return (
                f"'{name}' has no value at the closest setting; a cell that it reads may be empty"
            )
        shortfalls = {self.limit_names[k]: -margins[k] * self.scales[k] for k in missed}
        others = [n for n in dict.fromkeys(self.limit_names[:count]) if n not in shortfalls]
        return (
            f"no setting{'' if goal.extrapolate else ' in the domain'} meets "
            + " and ".join(
                f"'{n}' (the closest misses it by {x:.3g})" for n, x in shortfalls.items()
            )
            + "".join(f" together with '{name}'" for name in others)
        )


def _compute_spread(values: np.ndarray) -> float:
    """A positive scale of the finite values, which a few extreme ones do not inflate."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 1.0
    return float(np.ptp(np.quantile(values, [0.1, 0.9])) or np.abs(values).max() or 1)
