"""Restores elapsed time in local time stamps that cross a daylight saving transition."""

from functools import cache

import numpy as np
import pandas as pd

from hybridml.errors import InputError

HOUR, DAY = 3_600, 86_400
# One zone for each common daylight saving rule.
ZONES = (
    "Europe/Berlin",
    "Europe/London",
    "Europe/Helsinki",
    "America/New_York",
    "Australia/Sydney",
    "Pacific/Auckland",
)
NEIGHBOR_COUNT = 4  # steps on each side of a transition, which give the sampling interval


def remove_clock_changes(seconds: np.ndarray) -> np.ndarray:
    """One run's local stamps, in file order, with the later ones shifted to elapsed time.

    The time zone is unknown, so stamps change only if they show a transition on a night that has
    one: they step back within the repeated hour, or one step differs by an hour from the sampling
    interval. NaN stays NaN.
    """
    result = np.array(seconds, float)
    rows = np.flatnonzero(np.isfinite(result))
    if len(rows) < 3:
        return result
    steps = np.diff(result[rows])
    if (steps < 0).sum() > (steps > 0).sum():  # newest first
        rows = rows[::-1]
    stamps = result[rows]
    first, last = stamps.min(), stamps.max()
    years = np.array([first, last]).astype("datetime64[s]").astype("datetime64[Y]").astype(int)
    corrected_days = set()
    for year in range(max(years[0], 0) + 1970, min(years[1], 130) + 1971):
        for start, direction in _list_transitions(year):
            if first < start + HOUR and start <= last and start // DAY not in corrected_days:
                shifted = _find_shifted_stamps(stamps, start, direction)
                if shifted is not None:
                    result[rows[shifted]] -= direction * HOUR
                    corrected_days.add(start // DAY)
    return result


@cache
def _list_transitions(year: int) -> list[tuple[int, int]]:
    """(local start in seconds, +1 if skipped or -1 if repeated) of each such hour in `ZONES`."""
    sundays = pd.date_range(f"{year}-01-01", f"{year}-12-31", freq="W-SUN", unit="s")
    hours = pd.DatetimeIndex(np.add.outer(sundays.to_numpy(), HOUR * np.arange(1, 4)).ravel())
    starts = hours.to_numpy().astype(int)
    transitions = []
    for zone in ZONES:
        skipped = hours.tz_localize(zone, ambiguous=True, nonexistent="NaT").isna()
        repeated = hours.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()
        transitions += [(int(start), 1) for start in starts[skipped]]
        transitions += [(int(start), -1) for start in starts[repeated]]
    return list(dict.fromkeys(transitions))


def _find_shifted_stamps(stamps: np.ndarray, start: int, direction: int) -> np.ndarray | None:
    """A mask of the stamps after the transition at `start`, or None if the stamps show none."""
    inside, after = (stamps >= start) & (stamps < start + HOUR), stamps >= start + HOUR
    if direction < 0 and (second_pass := _find_second_pass(stamps, inside, start)).any():
        return after | second_pass
    if direction > 0 and inside.any():
        return None
    distinct = np.unique(stamps)
    steps = np.diff(distinct)
    # A single stamp within the repeated hour can belong to either pass.
    for index in {int(np.searchsorted(distinct, edge)) - 1 for edge in (start, start + HOUR)}:
        neighbors = np.r_[
            steps[max(index - NEIGHBOR_COUNT, 0) : max(index, 0)],
            steps[index + 1 : index + 1 + NEIGHBOR_COUNT],
        ]
        if not 0 <= index < len(steps) or len(neighbors) < 2:
            continue
        interval, elapsed = np.median(neighbors), steps[index] - direction * HOUR
        is_regular = np.abs(np.r_[neighbors, elapsed] - interval).max() < HOUR / 6
        is_dense = direction > 0 and elapsed <= 2 * neighbors.max() <= HOUR
        if is_regular or is_dense:
            return stamps > distinct[index]
    return None


def _find_second_pass(stamps: np.ndarray, inside: np.ndarray, start: int) -> np.ndarray:
    """A mask of the stamps that were written during the second pass through the repeated hour."""
    steps = np.diff(stamps, prepend=-np.inf)
    is_entry = inside & ~np.r_[False, inside[:-1]]
    backward = inside & ~is_entry & (steps < 0)
    is_sorted = ((steps < 0) & ~backward).mean() < 0.2
    # The number of backward steps since the file last entered the hour
    passes = pd.Series(backward).groupby(is_entry.cumsum()).cumsum().to_numpy() * inside
    if is_sorted and passes.max() == 1:
        return passes == 1
    distinct, counts = np.unique(stamps, return_counts=True)
    within = (distinct >= start) & (distinct < start + HOUR)
    nearby = ~within & (np.abs(distinct - start) <= 3 * HOUR)
    is_doubled = within.any() and nearby.any() and counts[within].min() >= 2 * counts[nearby].max()
    if is_doubled and is_sorted and within.sum() == 1:
        is_hourly = np.abs(distinct[nearby] - distinct[within]).min().round(-2) == HOUR
        return inside & is_hourly & (inside.cumsum() > inside.sum() / 2)
    if is_doubled or (is_sorted and passes.any()):
        raise InputError(
            f"the clocks went back, so the hour from {pd.Timestamp(start, unit='s')} occurs twice, "
            f"and the row order does not separate the two; export the times in UTC or with offsets"
        )
    return np.zeros(len(stamps), bool)
