"""Detects sentinel values and outliers: finite numbers that cannot be measurements.

An outlier is separated from the other values by a gap, so a heavy tail is retained. So are outliers
of similar size that cluster in another column, since they indicate a rare regime.
"""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import betainc

from hybridml.data.dataset import Dataset
from hybridml.data.features import to_numeric_tensors
from hybridml.data.messages import RowMessages

NINES = [999, 999.9, 999.99, 9_999, 9_999.9, 9_999.99, 99_999, 999_999, 9_999_999]
SENTINEL_VALUES = [*NINES, *(-n for n in NINES), -99, -99.9, -99.99, -999.25]
SENTINEL_VALUES += [-32_768, -32_767, 32_767, 65_535, 1e30, -1e30]
GAP_FACTOR = 10  # between the distances from the median of an outlier and the next value
SENTINEL_GAP_FACTOR = 3
DECIMAL_ERROR_FACTOR = 5  # the minimum |truth / mechanism| for a misplaced decimal mark
TAIL_FRACTION = 0.02
MIN_ROWS = 20
MIN_REPEATS = 3
MIN_DISTINCT = 10  # a column with fewer values is a setting, all of whose levels recur
MAX_REGIME_RATIO = 3  # between consecutive outliers of one regime
SIGNIFICANCE_LEVEL = 0.05  # the probability that unrelated outliers are taken for a regime
MAX_RUN_LENGTH = 5
MIN_START_FRACTION = 0.25  # of the runs; an extreme first value in fewer of them is a typo


def find_outlier_rows(dataset: Dataset) -> RowMessages:
    """The rows of a single-target dataset with a code or an outlier in an input or the target."""
    outliers, columns = RowMessages(len(dataset)), _get_numeric_columns(dataset)
    labels = [pd.factorize(dataset.frame[name])[0] for name in dataset.inputs.text]
    # An extreme input of balances is usually a dose, and an extreme first value the start itself.
    screened, is_exempt = list(columns), np.zeros(len(dataset), bool)
    if dataset.runs:
        times = pd.Series(dataset.times)
        runs = np.zeros(len(dataset)) if dataset.groups is None else dataset.groups
        screened, labels = [dataset.target], [*labels, times.to_numpy(), runs]
        is_first = (times == times.groupby(runs).transform("min")).to_numpy()
        is_exempt = is_first & (
            detect_outliers(dataset.truth)[is_first].mean() >= MIN_START_FRACTION
        )

    def list_other_columns(name: str) -> list[np.ndarray]:
        return [values for other, values in columns.items() if other != name] + labels

    in_regime = np.zeros(len(dataset), bool)
    for name in screened:
        values = columns[name]
        is_sentinel = _add_sentinel_messages(outliers, name, values)
        if (extreme := detect_outliers(values) & ~is_sentinel & ~is_exempt).any():
            deviations = values - np.median(values)
            retained = _find_regime_rows(extreme, deviations, list_other_columns(name))
            in_regime, extreme = in_regime | retained, extreme & ~retained
            messages = [f"'{name}' is {x:g}, far from all other values" for x in values[extreme]]
            outliers.add(extreme, messages)

    # In a target that spans decades, a typo stands out only against the mechanism.
    mechanism, target, truth = dataset.mechanism, dataset.target, dataset.truth
    if (result := mechanism.evaluate_before_fit(to_numeric_tensors(dataset.frame))) is not None:
        base = result.numpy()
        typos = _is_beyond_gap(truth - base) & (np.abs(truth) > DECIMAL_ERROR_FACTOR * np.abs(base))
        typos &= ~outliers.mask & ~in_regime
        typos &= ~_find_regime_rows(typos, truth - base, list_other_columns(target))
        outliers.add(typos, [f"'{target}' is {x:g}, far from the mechanism" for x in truth[typos]])
    return outliers


def find_sentinel_rows(dataset: Dataset) -> RowMessages:
    """The rows of a single-target dataset with a code for no reading in an input or the target."""
    sentinels = RowMessages(len(dataset))
    for name, values in _get_numeric_columns(dataset).items():
        _add_sentinel_messages(sentinels, name, values)
    return sentinels


def detect_sentinels(values: np.ndarray) -> np.ndarray:
    """A mask of the common sentinels, and of a recurring negative one, outside the bulk's range."""
    is_sentinel = np.isin(values, SENTINEL_VALUES)
    others = values[~is_sentinel]
    is_sentinel[~is_sentinel] = _detect_recurring_extreme(others, -1) & (others < 0)
    if not is_sentinel.any() or (~is_sentinel).sum() < max(3, min(len(values) / 2, MIN_ROWS)):
        return np.zeros(len(values), bool)
    bulk = values[~is_sentinel][~_is_beyond_gap(values[~is_sentinel])]
    has_other_sign = (values < 0) & (bulk.min() >= 0)
    return is_sentinel & (_is_far_from(bulk, values, SENTINEL_GAP_FACTOR) | has_other_sign)


def detect_outliers(values: np.ndarray) -> np.ndarray:
    """A mask of the sentinels, and of the values beyond a gap."""
    is_outlier = detect_sentinels(values)
    readings = values[~is_outlier]
    if len(readings) < MIN_ROWS:
        return is_outlier
    beyond = _is_beyond_gap(readings)
    if (is_saturated := _detect_recurring_extreme(readings, 1)).any() and is_saturated.mean() < 0.5:
        beyond |= is_saturated & _is_far_from(readings[~is_saturated], readings, GAP_FACTOR)
    bulk = readings[~beyond]
    if bulk.min() > 0 and bulk.max() > 1000 * bulk.min():  # a decade is then an ordinary step
        beyond &= (readings < 0) | (readings > 10 * GAP_FACTOR * bulk.max())
    is_outlier[~is_outlier] = beyond
    return is_outlier


def _find_regime_rows(
    is_outlier: np.ndarray, deviations: np.ndarray, others: list[np.ndarray]
) -> np.ndarray:
    """A mask of the outliers that have similar `deviations`, and cluster in one of `others`."""
    in_regime = np.zeros(len(is_outlier), bool)
    for side in (deviations > 0, deviations < 0):
        rows = np.flatnonzero(is_outlier & side)
        rows = rows[np.abs(deviations[rows]).argsort()]
        sizes = np.abs(deviations[rows])
        edges = np.flatnonzero(sizes[1:] > MAX_REGIME_RATIO * sizes[:-1]) + 1
        for similar_rows in np.split(rows, edges):
            for column in others if len(similar_rows) > 1 else []:
                significance = SIGNIFICANCE_LEVEL / len(others)
                in_regime[_find_clustered_rows(similar_rows, column, significance)] = True
    return in_regime


def _find_clustered_rows(rows: np.ndarray, column: np.ndarray, significance: float) -> np.ndarray:
    """Those of `rows` that lie closer together in a column than rows drawn at random would.

    Among m random rows, the fraction of the column that k successive ones span is Beta(k-1, m-k+2).
    """
    rows, ordered = rows[column[rows].argsort()], np.sort(column)
    lengths = range(2, min(len(rows), MAX_RUN_LENGTH) + 1)
    clustered = []
    for k in lengths:
        runs = sliding_window_view(rows, k)
        first = ordered.searchsorted(column[runs[:, 0]])
        last = ordered.searchsorted(column[runs[:, -1]], "right") - 1
        p_values = betainc(k - 1, len(rows) - k + 2, (last - first) / len(column))
        clustered.append(runs[p_values * len(runs) * len(lengths) < significance].ravel())
    return np.concatenate(clustered)


def _add_sentinel_messages(messages: RowMessages, name: str, values: np.ndarray) -> np.ndarray:
    """Returns the mask of the sentinels."""
    mask, reason = detect_sentinels(values), "which looks like a code for no reading"
    messages.add(mask, [f"'{name}' is {x:g}, {reason}" for x in values[mask]])
    return mask


def _get_numeric_columns(dataset: Dataset) -> dict[str, np.ndarray]:
    columns = {name: dataset.frame[name].to_numpy() for name in dataset.numeric_columns}
    return columns | {dataset.target: dataset.truth}


def _detect_recurring_extreme(values: np.ndarray, side: int) -> np.ndarray:
    """Where the lowest (-1) or highest (1) value is, if it is whole, recurs and stands apart."""
    levels, counts = np.unique(-side * values, return_counts=True)
    if (
        len(levels) > MIN_DISTINCT
        and levels[0] % 1 == 0
        and counts[0] >= max(MIN_REPEATS, 2 * np.median(counts))
        and levels[1] - levels[0] > SENTINEL_GAP_FACTOR * np.median(np.diff(levels))
    ):
        return values == -side * levels[0]
    return np.zeros(len(values), bool)


def _is_far_from(bulk: np.ndarray, values: np.ndarray, factor: float) -> np.ndarray:
    median = np.median(bulk)
    return np.abs(values - median) > factor * np.abs(bulk - median).max()


def _is_beyond_gap(values: np.ndarray) -> np.ndarray:
    distances = np.abs(values - np.median(values))
    tail = np.sort(distances)[-2 - int(TAIL_FRACTION * len(values)) :]
    # Leaving zero is no gap: in a column of mostly zeros, the rare values are the data.
    jumps = np.flatnonzero((tail[1:] > GAP_FACTOR * tail[:-1]) & (tail[:-1] > 0))
    return distances > (tail[jumps[0]] if len(jumps) and len(values) >= MIN_ROWS else np.inf)
