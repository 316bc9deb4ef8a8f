"""Recovers the lab samples from a column that a historian held or linearly interpolated."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hybridml.errors import InputError
from hybridml.tables.clock_changes import remove_clock_changes
from hybridml.tables.options import TableOptions
from hybridml.tables.table import Table

MIN_SAMPLE_COUNT = 6  # fewer are too little evidence, unless training showed the fill method
MIN_FILLED_SHARE = 0.45  # of the rows: equal to the previous one, or collinear with both neighbors
DETECTION_ROWS = 50_000
FLOAT32_RESOLUTION = 2.0**-22

Samples = tuple[np.ndarray, np.ndarray]  # indices and values


def recover_samples(table: Table, options: TableOptions) -> tuple[Table, dict[str, str]]:
    """The table with filled target cells blanked, and each such target's fill method."""
    methods = {}
    for target in options.targets:
        header = options.find_target(table, target)
        if header is None or table.is_filled(header).sum() <= len(table.cells) / 2:
            continue
        values = table.read_numbers(header, options.missing_values)
        rows, times, is_start = _sort_rows(table, options, np.isfinite(values))
        if len(rows) < 3:
            continue

        def read_inputs(table: Table = table, rows: np.ndarray = rows) -> list[np.ndarray]:
            head = table.take(rows[:DETECTION_ROWS])
            return [head.read_numbers(h, options.missing_values) for h in options.list_inputs(head)]

        series, expected_method = (times, values[rows], is_start), options.fill_methods.get(target)
        for method, find_samples in FINDERS.items():
            samples = find_samples(*series, None if method == expected_method else read_inputs)
            if samples is not None:
                cells = table.cells.copy(deep=False)
                column = np.full(len(cells), np.nan)
                column[rows[samples[0]]] = samples[1]
                cells[header], methods[target] = column, method
                note = (
                    f"'{header}' is {method} between samples, so only the {len(samples[0]):,} "
                    f"samples are used, not its {len(rows):,} values"
                )
                table = replace(table, cells=cells, notes=[*table.notes, note])
                break
    return table, methods


def _sort_rows(
    table: Table, options: TableOptions, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The masked rows by group and time, their increasing times, and a mask of group starts."""
    groups = options.read_groups(table)[0]
    column = options.read_times(table, groups)
    times = column.values
    if column.is_local and not groups.any():
        with suppress(InputError):
            times = remove_clock_changes(times)
    rows = np.flatnonzero(mask & np.isfinite(times) & (groups >= 0))
    rows = rows[np.lexsort((times[rows], groups[rows]))]
    is_start = np.diff(groups[rows], prepend=-1) != 0
    steps = np.where(is_start, 1, np.diff(times[rows], prepend=0))
    # Many equal stamps are replicates or dates without a clock, not a historian's grid.
    is_used = (steps > 0) & ((steps > 0).sum() > 0.9 * len(steps))
    return rows[is_used], steps[is_used].cumsum(), is_start[is_used]


def _find_held_samples(
    _times: np.ndarray,
    values: np.ndarray,
    is_start: np.ndarray,
    read_inputs: Callable[[], list[np.ndarray]] | None,
) -> Samples | None:
    """The first row of each held value. Without `read_inputs`, the column is expected to be held.

    A group's first value is omitted, since it was sampled at an unknown earlier time.
    """
    jumps = np.where(is_start, 0, np.diff(values, prepend=0))
    indices = np.flatnonzero(jumps)
    if (jumps[~is_start] == 0).sum() <= MIN_FILLED_SHARE * (~is_start).sum():
        return None
    if read_inputs is not None:
        lengths, sizes = np.diff(indices), np.abs(jumps[indices])
        if len(indices) < MIN_SAMPLE_COUNT or (lengths > 1).mean() < 0.9:
            return None
        # A quantized or deadband-compressed signal moves by one fixed step, at irregular times.
        has_varied_jumps = np.median(sizes) > 1.9 * np.quantile(sizes, 0.15)
        period = np.bincount(lengths).argmax()
        reversal_share = (np.diff(np.sign(jumps[indices])) != 0).mean()
        is_scheduled = period > 2 and (lengths % period == 0).mean() > 0.9 and reversal_share > 0.3
        if not (has_varied_jumps or is_scheduled) or _inputs_follow(read_inputs(), indices, 1):
            return None
    return indices, values[indices]


def _find_interpolated_samples(
    times: np.ndarray,
    values: np.ndarray,
    is_start: np.ndarray,
    read_inputs: Callable[[], list[np.ndarray]] | None,
) -> Samples | None:
    """The knots of a piecewise-linear column. `read_inputs` is as for `_find_held_samples`."""
    tolerance = 1.01 * _estimate_resolution(values)
    if (_compute_kinks(times, values) <= tolerance).mean() < MIN_FILLED_SHARE:
        return None
    if read_inputs is not None:
        head = times[:DETECTION_ROWS], values[:DETECTION_ROWS], is_start[:DETECTION_ROWS]
        knots = _find_knots(*head, tolerance)
        indices, _, valid_share = _merge_knots(*head, knots, tolerance)
        if len(indices) < MIN_SAMPLE_COUNT or valid_share < 0.9:
            return None
        # A smooth curve needs half as many knots at 4 times the tolerance; a polyline as many.
        coarse_indices = _merge_knots(*head, _find_knots(*head, 4 * tolerance), 4 * tolerance)[0]
        if len(coarse_indices) < 0.75 * len(indices) or _inputs_follow(read_inputs(), knots, 2):
            return None
    knots = _find_knots(times, values, is_start, tolerance)
    return _merge_knots(times, values, is_start, knots, tolerance)[:2]


FINDERS = {"held": _find_held_samples, "interpolated": _find_interpolated_samples}


def _inputs_follow(inputs: list[np.ndarray], indices: np.ndarray, order: int) -> bool:
    """Whether all inputs step (`order` 1) or bend (2) at `indices` only, as in an experiment."""
    shares = []
    for values in inputs:
        energy = np.nan_to_num(np.diff(values, order) ** 2)
        if energy.any() and not (np.diff(values) > 0).all():  # a counter says nothing
            shares.append(energy[np.isin(np.arange(len(energy)) + 1, indices)].sum() / energy.sum())
    return bool(shares) and min(shares) > 0.8


def _estimate_resolution(values: np.ndarray) -> float:
    """The rounding step of the largest values, which covers fixed significant digits too."""
    magnitudes = np.abs(values[:: len(values) // 2_000 + 1])
    largest = magnitudes.max() or 1.0
    exponent = np.floor(np.log10(largest))
    top_decade = magnitudes[magnitudes >= 10**exponent]
    sample = top_decade if len(np.unique(top_decade)) >= 5 else magnitudes
    for step in 10 ** (exponent - np.arange(7)):
        if np.abs(sample / step - np.round(sample / step)).max() < 1e-6:
            return float(step)
    return float(max(FLOAT32_RESOLUTION * largest, 10 ** (exponent - 7)))


def _compute_kinks(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The distance of each inner value from the line through its two neighbors."""
    weights = (times[1:-1] - times[:-2]) / (times[2:] - times[:-2])
    return np.abs(values[1:-1] - values[:-2] - weights * (values[2:] - values[:-2]))


def _find_knots(
    times: np.ndarray, values: np.ndarray, is_start: np.ndarray, tolerance: float
) -> np.ndarray:
    """The vertices of a polyline within `tolerance` of the values (Ramer-Douglas-Peucker)."""

    def find_farthest(start: int, end: int) -> tuple[int, float]:
        span = slice(start, end + 1)
        chord = np.interp(times[span], times[[start, end]], values[[start, end]])
        distances = np.abs(values[span] - chord)
        return start + int(distances.argmax()), distances.max()

    is_fixed = is_start | np.r_[is_start[1:], True]
    is_fixed[1:-1] |= _compute_kinks(times, values) > tolerance
    is_knot = is_fixed.copy()
    segments = [
        pair for pair in pairwise(np.flatnonzero(is_knot).tolist()) if pair[1] - pair[0] > 2
    ]
    while segments:
        start, end = segments.pop()
        index, distance = find_farthest(start, end)
        if distance > tolerance:
            is_knot[index] = True
            segments += [(start, index), (index, end)]
    # Rounding can put a split beside the vertex, or in the middle of a straight segment.
    knots = [0]
    for index, following in pairwise([*np.flatnonzero(is_knot)[1:], len(values) - 1]):
        if is_fixed[index] or find_farthest(knots[-1], following)[1] > 2.5 * tolerance:
            knots.append(index)
    return np.array(knots)


def _merge_knots(
    times: np.ndarray, values: np.ndarray, is_start: np.ndarray, knots: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The samples' indices and values, and the share of inner knots that a sample explains.

    A sample between two rows makes both of them knots, and lies where the adjacent segments meet.
    A group's first and last rows are no samples.
    """
    is_boundary = (is_start | np.r_[is_start[1:], True])[knots]
    slopes = np.diff(values[knots]) / np.diff(times[knots])
    inner = np.flatnonzero(~is_boundary)
    indices, samples, explained_count = [], [], 0
    for cluster in np.split(inner, np.flatnonzero(np.diff(knots[inner]) > 1) + 1):
        if len(cluster) not in (1, 2):
            continue
        first, last = knots[cluster[0]], knots[cluster[-1]]
        before, after = slopes[cluster[0] - 1], slopes[cluster[-1]]
        duration = times[last] - times[first]
        gap, bend = values[last] - after * duration - values[first], before - after
        offset = np.clip(gap / bend, 0, duration) if bend else 0.0
        if abs(gap - bend * offset) <= 2.5 * tolerance:
            indices.append(last if offset > 0.99 * duration else first)
            samples.append(values[first] + before * offset)
            explained_count += len(cluster)
    return np.array(indices, int), np.array(samples), explained_count / max(len(inner), 1)
