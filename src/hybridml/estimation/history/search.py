"""Finds each input's dead time and smoothing.

Windows are added to a linear model by forward selection. Each fold selects on its training rows,
and the folds' scored rows determine the number of windows, so no window is validated on the rows
that selected it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.signal import lfilter

from hybridml.data.windows import LagWindow, Readings
from hybridml.evaluation.verdict import estimate_paired_gain

MAX_AUTO_LAG = 120  # rows
WIDTHS = (1, 2, 3, 5, 8, 12, 20, 32, 50)
MAX_SEARCHED_ROWS = 4_000
MAX_SEARCHED_VALUES = 20_000_000  # rows times candidates
MAX_LAG_COUNT = 240  # a longer reach is searched in coarser steps
MAX_WINDOW_COUNT = 24
MAE_TOLERANCE = 0.01  # fewer windows are preferred up to this fraction above the minimum MAE
DRIFT_GAIN = 0.02
CLUSTER_COUNT = 20
MAX_Z_SCORE = 6.0  # clipping keeps an outlier from determining the selection


def compute_auto_max_lag(row_count: int, segment_length: int) -> int:
    """The reach of `data.lags=auto`, for `row_count` rows in segments of `segment_length`."""
    return max(min(row_count // 10, segment_length // 3, MAX_AUTO_LAG), 1)


def list_candidate_windows(columns: Sequence[str], max_lag: int) -> list[LagWindow]:
    stride = -(-max_lag // MAX_LAG_COUNT)
    shapes = [
        (lag, width)
        for width in sorted({1, *(width * stride for width in WIDTHS)})
        for lag in range(0, max_lag + 2 - width, max(stride, width // 3))
        if (lag, width) != (0, 1)
    ]
    return [LagWindow(column, lag, width) for column in columns for lag, width in shapes]


def list_distributed_lags(columns: Sequence[str], max_lag: int) -> list[LagWindow]:
    """Windows that tile the recent past, each wider than the last: a distributed lag."""
    shapes, lag = [], 1
    while lag <= max_lag:
        shapes.append((lag, min(max(1, lag // 2), max_lag + 1 - lag)))
        lag += shapes[-1][1]
    return [LagWindow(column, lag, width) for column in columns for lag, width in shapes]


def find_windows(
    readings: Readings,
    rows: np.ndarray,
    residual: np.ndarray,
    folds: Sequence[tuple[np.ndarray, np.ndarray]],
    max_lag: int,
) -> list[LagWindow]:
    """The windows that clearly explain more of the residual than the present values alone.

    `rows` are the measured rows of `readings`, in time order. `residual` follows them, and each
    fold lists its training and its scored rows by their indices in `rows`.
    """
    candidates = list_candidate_windows(readings.columns, max_lag)
    count = min(MAX_SEARCHED_ROWS, max(MAX_SEARCHED_VALUES // max(2 * len(candidates), 1), 300))
    sample = _sample_blocks(len(rows), count)
    present = _standardize_columns(readings.values[rows[sample]])
    lagged = _standardize_columns(readings.compute_windows(candidates, rows[sample]))
    # A square lets a window be found whose effect has no overall slope.
    fixed = _remove_drift(
        np.hstack([present, present**2][: 1 + (len(sample) > 30 * len(present.T))])
    )
    optional = _remove_drift(np.hstack([lagged, lagged**2]))
    target = _remove_drift(_standardize_columns(residual[sample, None]))[:, 0]

    step_count = min(MAX_WINDOW_COUNT, len(sample) // 20, len(candidates))
    paths, truth = [], []
    for training, scored in folds:
        is_training, is_scored = np.isin(sample, training), np.isin(sample, scored)
        if is_training.sum() > 2 and is_scored.any():
            path = _run_forward_selection(fixed, optional, target, is_training, step_count)
            paths.append(np.array([prediction[is_scored] for _, prediction in path]))
            truth.append(target[is_scored])
    size = _select_window_count(np.hstack(paths), np.concatenate(truth)) if paths else 0
    path = _run_forward_selection(fixed, optional, target, np.ones(len(sample), bool), size)
    return list(dict.fromkeys(candidates[k % len(candidates)] for k, _ in path if k >= 0))


def _sample_blocks(row_count: int, count: int) -> np.ndarray:
    """About `count` row indices, in ten evenly spaced contiguous blocks."""
    if row_count <= count:
        return np.arange(row_count)
    length = count // 10
    starts = np.linspace(0, row_count - length, 10).astype(int)
    return (starts[:, None] + np.arange(length)).ravel()


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    spread = columns.std(0)
    varies = spread > 1e-12 * np.abs(columns).max(0)
    standard = (columns - columns.mean(0)) / np.where(varies, spread, np.inf)
    return standard.clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float32)


def _remove_drift(columns: np.ndarray) -> np.ndarray:
    """Subtract each column's running mean, since any slow window would correlate with the drift."""
    high_pass = np.array([[1, -1], [1, DRIFT_GAIN - 1]], np.float32)
    filtered: np.ndarray = lfilter(*high_pass, columns - columns[:20].mean(0), axis=0)
    return filtered


def _run_forward_selection(
    fixed: np.ndarray,
    optional: np.ndarray,
    target: np.ndarray,
    is_training: np.ndarray,
    step_count: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """Orthogonal least squares on the rows of `is_training`, with a light ridge.

    Yields −1 and the prediction for all rows from the fixed columns, and then each optional
    column that is added, with the prediction so far.
    """
    pool = optional[is_training]
    design = fixed.astype(float)
    squared_norms = np.einsum("ij,ij->j", pool, pool).astype(float)
    basis = np.linalg.qr(design[is_training])[0].astype(np.float32)
    unexplained = squared_norms - np.square(basis.T @ pool).sum(0)
    selected = -1
    for _ in range(step_count + 1):
        x = design[is_training]
        prediction = design @ np.linalg.solve(
            x.T @ x + 0.1 * np.eye(len(x.T)), x.T @ target[is_training]
        )
        yield selected, prediction
        remainder = target[is_training] - basis @ (basis.T @ target[is_training])
        selected = int(
            np.argmax((remainder @ pool) ** 2 / (unexplained.clip(0) + 1e-3 * squared_norms + 1e-9))
        )
        design = np.column_stack([design, optional[:, selected]])
        direction = pool[:, selected] - basis @ (basis.T @ pool[:, selected])
        direction /= max(float(np.linalg.norm(direction)), 1e-3)
        unexplained -= (direction @ pool) ** 2
        basis = np.column_stack([basis, direction])


def _select_window_count(predictions: np.ndarray, truth: np.ndarray) -> int:
    """The number of windows to retain, from the out-of-fold `predictions` (sizes, rows)."""
    errors = np.abs(predictions - truth).mean(1)
    clusters = np.arange(len(truth)) * CLUSTER_COUNT // len(truth)
    is_clear = [estimate_paired_gain(p, predictions[0], truth, clusters).clear for p in predictions]
    if not any(is_clear):
        return 0
    best = int(np.where(is_clear, errors, np.inf).argmin())
    # The smallest count within a standard error of the best, or within the tolerance.
    for size in np.flatnonzero(is_clear[:best]):
        loss = estimate_paired_gain(predictions[best], predictions[size], truth, clusters)
        if loss.mean <= max((loss.uncertainty or 0) / 2, MAE_TOLERANCE * errors[best]):
            return int(size)
    return best
