from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from hybridml.data.timeline import Timeline
from hybridml.data.windows import LagWindow, Readings
from hybridml.estimation.history.search import find_windows


def search_windows(frame, y, every=1):
    timeline, times = Timeline(None, None, False, step=1.0, gap=1.5), np.arange(len(frame))
    readings = Readings.from_raw(timeline, list(frame), frame.to_numpy(), times, 0 * times)
    rows = np.arange(30, len(frame), every)
    cuts = np.linspace(len(rows) / 4, len(rows), 5).astype(int)
    folds = [(np.arange(start), np.arange(start, end)) for start, end in pairwise(cuts)]
    return find_windows(readings, rows, np.asarray(y)[rows], folds, max_lag=25)


def make_noise(rows, columns, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, columns))
    return pd.DataFrame(values).add_prefix("x")


@pytest.mark.parametrize("every", [1, 10])
def test_dead_time_and_smoothing_are_found_under_drift(every):
    x = make_noise(3_000, 5)
    drift = 0.02 * x.pop("x4").cumsum() + 0.1 * x.pop("x3")
    y = x["x0"].shift(13) + 2 * x["x1"].rolling(5).mean().shift(4) + x["x2"] + drift
    assert set(search_windows(x, y, every)) == {LagWindow("x0", 13), LagWindow("x1", 4, 5)}


def test_a_lag_is_found_where_the_effect_has_no_slope():
    x = make_noise(1_000, 3)
    assert search_windows(x, x["x1"].shift(7) ** 2 + 0.3 * x.pop("x2")) == [LagWindow("x1", 7)]


@pytest.mark.parametrize("seed", range(4))
def test_a_short_wide_table_without_dead_time_gets_no_lags(seed):
    x = make_noise(250, 26, seed)
    assert search_windows(x, x["x0"] + x.pop("x25")) == []
