"""Scores of targets that are measured on some rows only, and one score for several targets."""

import numpy as np
import torch

from hybridml.evaluation.metrics import METRIC_NAMES, Scores, compute_scores


def score_arrays(
    prediction: np.ndarray, truth: np.ndarray, mechanism: np.ndarray | None = None
) -> Scores:
    """Over the rows that have both a prediction and a measurement."""
    is_finite = np.isfinite(prediction) & np.isfinite(truth)
    if not is_finite.any():
        return dict.fromkeys(METRIC_NAMES)
    comparable = mechanism is not None and np.isfinite(mechanism[is_finite]).all()
    base = torch.tensor(mechanism[is_finite]) if mechanism is not None and comparable else None
    return compute_scores(torch.tensor(prediction[is_finite]), torch.tensor(truth[is_finite]), base)


def combine_scores(targets: list[Scores]) -> Scores:
    """The geometric mean of the errors, which weights the targets equally whatever their units."""
    if len(targets) == 1:
        return targets[0]
    result: Scores = dict.fromkeys(METRIC_NAMES)
    for name in ("mae", "rmse"):
        if errors := [error for scores in targets if (error := scores[name]) is not None]:
            result[name] = float(np.prod(np.power(errors, 1 / len(errors))))
    return result
