import numpy as np
import pandas as pd

from hybridml.data.timeline import Timeline
from hybridml.data.windows import LagWindow, Readings
from hybridml.kernels.online.history import MAX_FILLED_TICKS


def make_readings(values, gaps=(0,)):
    times = np.where(np.isin(np.arange(len(values)), gaps), 10.0, 1.0).cumsum()
    timeline = Timeline("t", None, False, step=1.0, gap=3.0)
    return Readings.from_raw(timeline, ["x"], np.asarray(values, float)[:, None], times, 0 * times)


def test_windows_agree_with_pandas():
    x = pd.Series(np.random.default_rng(0).normal(size=50))
    actual = make_readings(x).compute_windows(
        [LagWindow("x", 3), LagWindow("x", 2, 5)], np.arange(6, 50)
    )
    np.testing.assert_allclose(actual.T, [x.shift(3)[6:], x.rolling(5).mean().shift(2)[6:]])


def test_history_restarts_after_a_gap():
    readings, rows = make_readings([1, 2, 3, 10, 20, 30], gaps=(0, 3)), np.arange(6)
    assert readings.compute_windows([LagWindow("x", 2)], rows)[:, 0].tolist() == [1] * 3 + [10] * 3
    assert readings.find_short_rows(2, rows).tolist() == [True, True, False] * 2


def test_only_a_brief_blank_is_filled_and_never_across_a_gap():
    limit = MAX_FILLED_TICKS
    readings = make_readings([1, *[np.nan] * (limit + 1), 2, np.nan], gaps=(0, limit + 3))
    np.testing.assert_array_equal(readings.values[:, 0], [*[1] * (limit + 1), np.nan, 2, np.nan])
    assert readings.starts[-2] == limit + 2
