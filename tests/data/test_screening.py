"""Sentinel values, outliers, and rare regimes that are neither."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_dataset

from hybridml.data.screening import detect_sentinels, find_outlier_rows, find_sentinel_rows


def make_constant_table(seed=0, inputs="abc"):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(0, 5, (300, len(inputs))), columns=list(inputs))
    return frame.assign(y=rng.normal(1, 0.05, 300))


def list_outlier_rows(frame, mechanism=None):
    dataset, _ = make_dataset(frame, {"data.mechanism": mechanism})
    return np.flatnonzero(find_outlier_rows(dataset).mask).tolist()


@pytest.mark.parametrize("mechanism", [None, "1 + 0 * a"])
@pytest.mark.parametrize("rows", [3, 5])
def test_a_rare_regime_is_not_an_outlier(mechanism, rows):
    frame = make_constant_table()
    frame.loc[frame["a"].nlargest(rows).index, "y"] += 49
    assert list_outlier_rows(frame, mechanism) == []


def test_a_regime_may_be_a_corner_or_a_rare_label():
    frame = make_constant_table(inputs="ab")
    frame.loc[frame[["a", "b"]].min(axis=1).nlargest(5).index, "y"] += 49
    assert list_outlier_rows(frame) == []
    frame = make_constant_table().assign(
        kind=["rare" if i % 75 == 0 else "usual" for i in range(300)]
    )
    frame.loc[frame["kind"] == "rare", "y"] += 49
    assert list_outlier_rows(frame) == []


def test_a_typo_beside_a_regime_is_still_a_typo():
    frame = make_constant_table()
    frame.loc[frame["a"].nlargest(4).index, "y"] += 49
    frame.loc[typo := (frame["a"] - 2).abs().idxmin(), "y"] = 50
    assert list_outlier_rows(frame) == [typo]


def test_typos_in_unrelated_rows_are_rarely_classified_as_a_regime():
    detected_count = 0
    for seed in range(20):
        frame = make_constant_table(seed)
        frame.loc[:3, "y"] *= 100
        detected_count += list_outlier_rows(frame) == [0, 1, 2, 3]
    assert detected_count >= 18


@pytest.mark.parametrize(("code", "rows"), [(-200, 8), (-200, 130), (-1, 40), (65_535, 30)])
def test_a_recurring_sentinel_is_excluded(code, rows):
    frame = make_constant_table()
    frame.loc[: rows - 1, "b"] = code
    frame.loc[299, "y"] = 500
    assert list_outlier_rows(frame) == [*range(rows), 299]
    dataset, _ = make_dataset(frame, {"data.mechanism": None})
    assert np.flatnonzero(find_sentinel_rows(dataset).mask).tolist() == list(range(rows))


def test_settings_and_clipped_readings_are_not_sentinels():
    rng = np.random.default_rng(0)
    for values in (
        rng.integers(-1, 2, 300),
        rng.integers(-1, 30, 300),
        rng.normal(0, 3, 300).clip(-4),
        np.r_[np.zeros(40), rng.uniform(90, 110, 260)],
        np.r_[999, rng.uniform(900, 1100, 299)],
    ):
        assert not detect_sentinels(values.astype(float)).any()
