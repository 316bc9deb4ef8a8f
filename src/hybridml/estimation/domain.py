"""Fits the domain to the training rows, as summaries from which no row can be recovered."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from hybridml.data.scaling import select_log_columns
from hybridml.estimation.holes import find_holes, select_pairs
from hybridml.model.domain import RANGE_TOLERANCE, Domain
from hybridml.stats.sampling import subsample_evenly

MAX_ROWS = 10_000
FOLD_COUNT = 5
# A centre is the mean of at least `MIN_CLUSTER_SIZE` distinct points of a grid over the ranges.
MAX_CENTRES, MIN_CLUSTER_SIZE, GRID_STEP = 64, 5, 1 / 128
MIN_RADIUS, RADIUS_MARGIN, RADIUS_QUANTILE = 0.1, 1.25, 0.97
MAX_LEVELS = 12  # an input with 3 to this many distinct values is interpolated between them
HOLE_QUANTILE = 0.997
# A combination of standardised inputs is a relation if its variance is under the first. The second
# keeps rounding from breaking an exact one.
RELATION_VARIANCE, MIN_VARIANCE = 0.25, 1e-4
RELATION_QUANTILE = 0.99


def fit_domain(
    inputs: Tensor,
    other_inputs: list[str],
    one_hot: slice,
    fold_labels: np.ndarray,
    is_time_series: bool,
) -> Domain:
    """Each threshold admits nearly all rows of a fold to a domain fitted on the other folds.

    `inputs` is (rows, n) in the user's units: the features, then the columns `other_inputs`.
    `one_hot` selects the columns that encode categories, and `fold_labels` is (rows,).
    """
    ranges = (select_log_columns(inputs), inputs.amin(0), inputs.amax(0))
    domain = Domain(*ranges, inputs.new_empty(0), 0, other_inputs, holds_rows=False)
    indices = subsample_evenly(np.arange(len(inputs)), MAX_ROWS)
    points = domain.to_coordinates(inputs[indices]).numpy()
    interleaved = np.arange(len(points)) % FOLD_COUNT
    labels = fold_labels[indices] if np.ptp(fold_labels[indices]) > 0 else interleaved

    _fit_holes(domain, points, labels)
    points[:, one_hot] = 0
    weights = np.array([_compute_axis_weight(column) for column in points.T])
    weights[one_hot] = 0
    domain.axis_weights = torch.from_numpy(weights)
    if len(centres := _compute_centres(points * weights)):
        domain.anchors = torch.from_numpy(centres)
        domain.radius = _fit_radius(points * weights, centres, labels)
    if _has_enough_distinct_rows(points):
        # Drift within the training rows must not widen the threshold for further drift.
        _fit_relations(domain, points, interleaved if is_time_series else labels)
    return domain


def find_empty_regions(points: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The holes of `points` (rows, n), in ranges, and the half-spaces beyond their relations.

    A region is (faces, 1 + n): the intercept and slopes of affine functions, whose minimum is the
    depth in it. `labels` (rows,) are the folds that calibrate the depth.
    """
    empty = torch.empty(0)
    domain, regions = Domain(None, empty, empty, empty, 0), []
    _fit_holes(domain, points, labels)
    if domain.hole_slopes is not None and domain.hole_intercepts is not None:
        faces = np.concatenate([domain.hole_intercepts[:, None], domain.hole_slopes], axis=1)
        regions += [hole[hole[:, 1:].any(1)] for hole in faces.transpose(2, 0, 1)]
    if _has_enough_distinct_rows(points):
        _fit_relations(domain, points, labels)
    if domain.relations is not None and domain.relation_means is not None:
        for axis, mean in zip(
            domain.relations.T.numpy(), domain.relation_means.tolist(), strict=True
        ):
            for sign in (1, -1):
                regions.append(np.r_[-1 - sign * mean, sign * axis][None] / np.linalg.norm(axis))
    return regions


def summarise_domain(domain: Domain) -> Domain:
    """An older domain, with cluster centres as its anchors, which changes only the flag.

    Relations among too few rows are dropped too, since they would determine those rows.
    """
    if not domain.holds_rows or not len(domain.anchors):
        return domain
    points = domain.anchors.double().numpy()
    centres = _compute_centres(points)
    summary = replace(domain, anchors=torch.from_numpy(centres).float(), holds_rows=False)
    if not _has_enough_distinct_rows(points):
        summary.relations = summary.relation_means = None
    if len(centres):
        cover = float(_compute_distances(points, centres).min(1).max())
        summary.radius = max(domain.radius, cover + RANGE_TOLERANCE)
    return summary


def _has_enough_distinct_rows(points: np.ndarray) -> bool:
    """Whether there are so many distinct rows that their ranges and relations determine none."""
    varying_count = int(np.count_nonzero(np.ptp(points, axis=0)))
    return len(np.unique(points, axis=0)) > max(MIN_CLUSTER_SIZE, varying_count)


def _compute_axis_weight(column: np.ndarray) -> float:
    """1, or for an input with few levels, the factor that brings its median gap within radius."""
    levels = np.unique(column)
    if not 2 < len(levels) <= MAX_LEVELS:
        return 1.0
    return min(1.0, 2 * MIN_RADIUS / float(np.median(np.diff(levels))))


def _compute_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return torch.cdist(torch.from_numpy(points), torch.from_numpy(centres)).numpy()


def _compute_centres(points: np.ndarray) -> np.ndarray:
    """Cluster means (centres, n), seeded by farthest-point sampling; none for too few rows."""
    cells = np.unique((points / GRID_STEP).round(), axis=0) * GRID_STEP
    if len(cells) < 2 * MIN_CLUSTER_SIZE:
        return cells[:0]
    norms, nearest = np.square(cells).sum(1), np.full(len(cells), np.inf)
    columns = []
    for _ in range(min(MAX_CENTRES, len(cells) // 2)):
        seed = nearest.argmax()
        columns.append(norms + norms[seed] - 2 * (cells @ cells[seed]))
        nearest = np.minimum(nearest, columns[-1])
    squares = np.column_stack(columns)
    labels = squares.argmin(1)
    squares[:, np.bincount(labels, minlength=len(columns)) == 0] = np.inf
    while True:  # dissolve the smallest cluster until all are large enough
        clusters, sizes = np.unique(labels, return_counts=True)
        if sizes.min() >= MIN_CLUSTER_SIZE:
            return np.array([cells[labels == cluster].mean(0) for cluster in clusters])
        smallest = clusters[sizes.argmin()]
        squares[:, smallest] = np.inf
        labels[labels == smallest] = squares[labels == smallest].argmin(1)


def _fit_radius(points: np.ndarray, centres: np.ndarray, labels: np.ndarray) -> float:
    """The distance from the centres that covers all training rows and most held-out rows."""
    distances = _compute_distances(points, centres).min(1)
    radius = max(distances.max(), MIN_RADIUS)
    for label in np.unique(labels):
        if len(fold_centres := _compute_centres(points[labels != label])):
            held_out = labels == label
            distances[held_out] = _compute_distances(points[held_out], fold_centres).min(1)
    held_out_radius = RADIUS_MARGIN * np.quantile(distances, RADIUS_QUANTILE) - RANGE_TOLERANCE
    return float(max(radius, held_out_radius))


def _fit_holes(domain: Domain, points: np.ndarray, labels: np.ndarray) -> None:
    """Set the holes, each shrunk by the depth to which held-out rows enter the other folds'."""
    pairs = select_pairs(points)
    slopes, intercepts = find_holes(points, pairs)
    if not intercepts.size:
        return
    depths = np.zeros(len(points))
    for label in np.unique(labels):
        fold_slopes, fold_intercepts = find_holes(points[labels != label], pairs)
        faces = points[labels == label] @ fold_slopes + fold_intercepts[:, None]
        depths[labels == label] = faces.min(0).max(1, initial=0)
    domain.hole_slopes = torch.from_numpy(slopes)
    domain.hole_intercepts = torch.from_numpy(intercepts - np.quantile(depths, HOLE_QUANTILE))


def _fit_relations(domain: Domain, points: np.ndarray, labels: np.ndarray) -> None:
    """Set the relations, scaled so that held-out rows have a Mahalanobis distance under 1."""
    relations = _compute_minor_axes(points)
    if not relations.size:
        return
    distances = np.zeros(len(points))
    for label in np.unique(labels):
        held_out, training = points[labels == label], points[labels != label]
        deviations = (held_out - training.mean(0)) @ _compute_minor_axes(training)
        distances[labels == label] = np.linalg.norm(deviations, axis=1)
    # A tail quantile of few rows is uncertain, so it gets a margin.
    threshold = np.quantile(distances, RELATION_QUANTILE) * (1 + 30 / len(points))
    relations /= max(threshold, np.sqrt(chdtri(relations.shape[1], 1e-3)))
    domain.relations = torch.from_numpy(relations)
    domain.relation_means = torch.from_numpy(points.mean(0) @ relations)


def _compute_minor_axes(points: np.ndarray) -> np.ndarray:
    """The minor principal axes (n, k), scaled so that the rows have unit variance along each.

    The ranges bound the major axes: a row that is far along one breaks no correlation.
    """
    varying = np.ptp(points, axis=0) > 0
    if varying.sum() < 2:
        return np.zeros((points.shape[1], 0))
    variances, axes = np.linalg.eigh(np.corrcoef(points[:, varying].T))
    minor = variances < RELATION_VARIANCE
    relations = np.zeros((points.shape[1], minor.sum()))
    relations[varying] = axes[:, minor] / points[:, varying].std(0)[:, None]
    return relations / np.sqrt(variances[minor].clip(MIN_VARIANCE))
