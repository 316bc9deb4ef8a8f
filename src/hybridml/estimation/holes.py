"""Finds holes: rectangles in two inputs that are empty, though each side alone holds many rows.

A hole's size is its expected row count if the two inputs were independent. So a gap between the
levels of a designed experiment is no hole, and inputs that are unrelated to it do not hide one.
"""

import numpy as np

from hybridml.model.domain import MAX_COORDINATE

BIN_COUNT, SCREENING_BIN_COUNT, SCREENING_ROW_COUNT = 40, 6, 2_000
MAX_PAIRS, MAX_HOLES = 12, 16
MIN_LOG_ODDS = 5  # against an empty rectangle of this size among independent inputs
# Past a face, the strip in which `STRIP_ROW_COUNT` rows are missing counts as `STRIP_DISTANCE`
# ranges, so the correction fades sooner where the data are dense. Its width is at least the last.
STRIP_ROW_COUNT, STRIP_DISTANCE, MIN_STRIP_WIDTH = 10, 0.3, 0.02


def select_pairs(points: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of axes with the most expected rows in the empty cells of a coarse grid."""
    points = points[:: -(-len(points) // SCREENING_ROW_COUNT)]
    axis_count, size = points.shape[1], SCREENING_BIN_COUNT
    bins = np.column_stack([_bin_column(column, size)[0] for column in points.T])
    indicators = np.eye(size, dtype=np.float32)[bins].reshape(len(points), -1)
    expected = np.outer(indicators.sum(0), indicators.mean(0))
    missing = expected * (indicators.T @ indicators == 0)
    first, second = np.triu_indices(axis_count, 1)
    scores = missing.reshape(axis_count, size, axis_count, size).sum((1, 3))[first, second]
    return [(first[i], second[i]) for i in np.argsort(-scores, kind="stable")[:MAX_PAIRS]]


def find_holes(points: np.ndarray, pairs: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates (rows, n) → the face slopes (4, n, holes) and intercepts (4, holes)."""
    row_count, axis_count = points.shape
    min_size = MIN_LOG_ODDS + np.log(row_count * axis_count**2 / 4)
    grids = {axis: _bin_column(points[:, axis], BIN_COUNT) for axis in np.unique(pairs)}
    candidates = [
        (size, pair, bounds)
        for pair in pairs
        for size, bounds in _find_empty_rectangles(grids[pair[0]][0], grids[pair[1]][0], min_size)
    ]
    holes = sorted(candidates, key=lambda candidate: -candidate[0])[:MAX_HOLES]
    slopes = np.zeros((4, axis_count, len(holes)))
    intercepts = np.full((4, len(holes)), MAX_COORDINATE)
    for hole, (_, pair, bounds) in enumerate(holes):
        cdfs = [np.r_[0, np.bincount(grids[axis][0]).cumsum()] / row_count for axis in pair]
        for face, index in enumerate(bounds):
            side, sign = face // 2, (1, -1)[face % 2]
            edges, cdf = grids[pair[side]][1], cdfs[side]
            if 0 < index < len(edges) - 1:  # a face at the end of the range stays open
                other_share = np.ptp(cdfs[1 - side][bounds.reshape(2, 2)[1 - side]])
                strip_share = STRIP_ROW_COUNT / (row_count * other_share)
                width = abs(np.interp(cdf[index] + sign * strip_share, cdf, edges) - edges[index])
                slope = sign * STRIP_DISTANCE / np.clip(width, MIN_STRIP_WIDTH, STRIP_DISTANCE)
                slopes[face, pair[side], hole] = slope
                intercepts[face, hole] = -slope * edges[index]
    return slopes, intercepts


def _bin_column(column: np.ndarray, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's quantile bin, and the bins' edges. An inner edge lies between two values."""
    values, counts = np.unique(column, return_counts=True)
    labels = (counts.cumsum() - counts / 2) * bin_count // len(column)
    cuts = ((values[:-1] + values[1:]) / 2)[np.diff(labels) > 0]
    return cuts.searchsorted(column), np.r_[values[0], cuts, values[-1]]


def _find_empty_rectangles(
    x_bins: np.ndarray, y_bins: np.ndarray, min_size: float
) -> list[tuple[float, np.ndarray]]:
    """A greedy cover of the empty cells: each added size, and edge indices (x0, x1, y0, y1)."""
    counts = np.zeros((x_bins.max() + 1, y_bins.max() + 1))
    np.add.at(counts, (x_bins, y_bins), 1)
    uncovered = np.outer(counts.sum(1), counts.sum(0)) / len(x_bins)
    cumulative = np.pad(counts.cumsum(0), ((1, 0), (0, 0)))
    starts, stops = np.triu_indices(len(cumulative), 1)
    is_empty = np.pad(cumulative[starts] == cumulative[stops], ((0, 0), (1, 1)))
    spans, run_ends = np.nonzero(np.diff(is_empty))  # the start and stop of each run, in turn
    x0, x1, y0, y1 = starts[spans[::2]], stops[spans[::2]], run_ends[::2], run_ends[1::2]

    def compute_sizes() -> np.ndarray:
        total = np.pad(uncovered.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        return total[x1, y1] - total[x0, y1] - total[x1, y0] + total[x0, y0]

    rectangles: list[tuple[float, np.ndarray]] = []
    sizes = full_sizes = compute_sizes()
    while len(rectangles) < MAX_HOLES and sizes.max(initial=0) >= min_size:
        i = (sizes + 1e-6 * full_sizes).argmax()  # a tie goes to the larger rectangle
        rectangles.append((sizes[i], np.array([x0[i], x1[i], y0[i], y1[i]])))
        uncovered[x0[i] : x1[i], y0[i] : y1[i]] = 0
        sizes = compute_sizes()
    return rectangles
