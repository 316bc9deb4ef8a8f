"""Detects rows on which a fit of implicit equations has changed, or could change, its root."""

import numpy as np

from hybridml.estimation.equations.levenberg_marquardt import LevenbergMarquardt
from hybridml.physics.expressions.tree import Name

TOLERANCE = 1e-3  # between distinct roots, relative to the unknown's largest value


def describe_other_roots(fit: LevenbergMarquardt) -> list[str]:
    """A note for each unknown that reaches another root from a value that it has in this fit.

    Those values are its roots at the start values, its extreme roots, and its measurements.
    A root that is far from all of them, such as a negative one, is of no concern.
    """
    objective, cells = fit.objective, fit.objective.cells
    experiment, names = objective.experiment, objective.experiment.system.unknowns
    if not names:
        return []

    def solve(parameters: np.ndarray, guesses: np.ndarray | None = None) -> np.ndarray:
        return objective.program.solve(parameters, cells.runs, 1e-8, guesses=guesses).unknowns

    roots = solve(fit.parameters)
    solved = roots[np.isfinite(roots).all(1)]
    if not len(solved):
        return []
    extremes = solved[np.unique(np.r_[solved.argmin(0), solved.argmax(0)])]
    measured, terms = roots.copy(), experiment.system.terms
    for target, column in zip(experiment.targets, experiment.measured.T, strict=True):
        for index, name in enumerate(names):
            if isinstance(target, Name) and Name(name) in (target, terms.get(target.name)):
                measured[:, index] = column[cells.solved_rows]
    at_start = solve(np.r_[experiment.start_values, np.zeros(len(fit.weights))])
    has_other = np.zeros(roots.shape, bool)
    for guesses in (at_start, measured, *extremes):
        others = solve(fit.parameters, np.broadcast_to(guesses, roots.shape))
        has_other |= np.abs(others - roots) > TOLERANCE * np.abs(solved).max(0)
    return [
        f"On {count} of {len(roots)} rows, {name} has several solutions near the data, and the fit "
        f"may have moved between them. It uses the one that guess({name}) leads to; write that "
        f"line so that it selects the branch that each row was on."
        for name, count in zip(names, has_other.sum(0), strict=True)
        if count
    ]
