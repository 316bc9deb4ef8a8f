"""What an experiment is worth for an objective, from the posterior of the predicted values."""

from typing import NamedTuple

import numpy as np

from hybridml.decisions.cases import Columns
from hybridml.decisions.formulas import BoundFormula
from hybridml.decisions.goal import Goal
from hybridml.decisions.posterior import Posterior, Sites, compute_principal_steps


class Outlook(NamedTuple):
    """The posterior of a goal. The cases are the first axis."""

    means: np.ndarray  # of the signed objective, at the last row
    deviations: np.ndarray
    margin_scores: np.ndarray  # (cases, margins): the least mean of a row, in standard deviations


def compute_outlook(goal: Goal, posterior: Posterior, sites: Sites, known: Columns) -> Outlook:
    """`known` holds the other values that the formulas read, each (cases, rows)."""
    case_count, row_count = sites.base.shape[:2]
    means, covariances = posterior.predict(sites.split_rows())
    steps = compute_principal_steps(covariances)
    points = means[:, 0] + np.concatenate([np.zeros_like(steps[:1]), steps, -steps])
    points = points.reshape(len(points), case_count, row_count, -1)
    values = known | dict(zip(goal.quantities, np.moveaxis(points, -1, 0), strict=True))

    @np.errstate(all="ignore")
    def compute_moments(formula: BoundFormula) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation (cases, rows), to second order along each axis."""
        results = np.broadcast_to(formula.evaluate(values), points.shape[:-1])
        forward, backward = np.split(np.nan_to_num(results[1:] - results[0], posinf=0, neginf=0), 2)
        slopes, curvatures = (forward - backward) / 2, (forward + backward) / 2
        deviations = np.sqrt((slopes**2 + 2 * curvatures**2).sum(0))
        return results[0] + curvatures.sum(0), deviations + 1e-12 * np.abs(results[0]) + 1e-100

    scores = np.full((case_count, len(goal.margins)), np.inf)
    for index, margin in enumerate(goal.margins):
        if goal.reads_prediction(margin):
            scores[:, index] = np.nan_to_num(np.divide(*compute_moments(margin)), nan=-1e6).min(1)
    if goal.objective is None:
        return Outlook(np.zeros(case_count), np.zeros(case_count), scores.clip(-1e6))
    means, deviations = compute_moments(goal.objective)
    return Outlook(goal.sign * means[:, -1], deviations[:, -1], scores.clip(-1e6))


def compute_log_feasibility(outlook: Outlook) -> np.ndarray:
    """The logarithm of the probability that all conditions on predicted values hold."""
    from scipy.special import log_ndtr

    return np.asarray(log_ndtr(outlook.margin_scores).sum(1))


def compute_log_improvement(outlook: Outlook, incumbent: float) -> np.ndarray:
    """ln E[max(objective − incumbent, 0)], which ranks even where the expectation underflows."""
    from scipy.special import erfcx

    gains = outlook.means - incumbent
    z = (np.abs(gains) / outlook.deviations).clip(max=1e4)
    # E[max(N(−z, 1), 0)] = φ(z) (1 − z √(π/2) erfcx(z/√2)), and a positive gain adds to that.
    tail = (
        np.log1p(-z * np.sqrt(np.pi / 2) * erfcx(z / np.sqrt(2))) - (z**2 + np.log(2 * np.pi)) / 2
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.logaddexp(np.log(outlook.deviations) + tail, np.log(gains.clip(0))))
