"""Finds the combinations of a `learn`'s arguments that are within their ranges but have no data."""

from dataclasses import replace

import numpy as np
import torch

from hybridml.estimation.domain import FOLD_COUNT, MAX_ROWS, find_empty_regions
from hybridml.model.unknowns.functions import Unknown
from hybridml.physics.expressions.evaluation import evaluate_node
from hybridml.physics.expressions.tree import Name
from hybridml.stats.sampling import subsample_evenly

# In ranges of depth per range of an argument. The rows of a run are not independent, and a state
# passes through values between them, so their density says little about where the data end.
MAX_DYNAMIC_SLOPE = 2.0
# A shallower hole is a gap between runs. Each face of a hole is a switch that slows the solver.
MIN_DYNAMIC_DEPTH, PROBE_COUNT = 0.3, 2_000


def set_holes(
    unknown: Unknown, values: np.ndarray, fold_labels: np.ndarray, has_states: bool
) -> Unknown:
    """`values` (members, rows, arguments) are the training arguments; `fold_labels` is (rows,)."""
    free = [index for index, argument in enumerate(unknown.arguments) if argument.fades]
    rows = subsample_evenly(np.flatnonzero(np.isfinite(values).all((0, 2))), MAX_ROWS)
    if len(free) < 2 or len(rows) < FOLD_COUNT:
        return unknown
    points, labels = torch.from_numpy(values[rows % len(values), rows]), fold_labels[rows]
    if not np.ptp(labels):
        labels = np.arange(len(rows)) * FOLD_COUNT // len(rows)
    scaled = np.column_stack(
        [evaluate_node(unknown.arguments[k].scale(Name("x")), {"x": points[:, k]}) for k in free]
    )
    spans, holes = np.ptp(scaled, axis=0).clip(0.1), []
    scaled, rng = scaled / spans, np.random.default_rng(0)
    probes = rng.uniform(scaled.min(0), scaled.max(0), (PROBE_COUNT, len(free)))
    for faces in find_empty_regions(scaled, labels):
        if has_states:
            faces /= (np.linalg.norm(faces[:, 1:], axis=1) / MAX_DYNAMIC_SLOPE).clip(1)[:, None]
            if (faces[:, 0] + probes @ faces[:, 1:].T).min(1).max() < MIN_DYNAMIC_DEPTH:
                continue
        hole = np.zeros((len(faces), 1 + len(unknown.arguments)))
        hole[:, 0], hole[:, np.add(free, 1)] = faces[:, 0], faces[:, 1:] / spans
        holes.append(hole.tolist())
    return replace(unknown, holes=holes)
