"""A measurement is used from the time in `known_at`, and never earlier."""

import numpy as np
import pandas as pd
import pytest
import torch
from plants import DELAY, NUMBERS, SENSOR, add_dates, fit_sensor, make_plant

from hybridml import InputError
from hybridml.config.presets import make_settings
from hybridml.estimation.holdout import evaluate
from hybridml.learners.task import Monitor
from hybridml.tables.table import Table

STEP = pd.Timedelta("10min")


def make_reported_plant(row_count, seed):
    """Results take 1 to 30 rows, and so come out of turn. Every fifth has no report time."""
    frame = add_dates(make_plant(row_count, seed, lab_interval=2))
    delays = np.random.default_rng(seed).integers(1, 31, row_count)
    known_at = (frame["t"] + delays * STEP).where(frame["y"].notna() & (frame.index % 10 > 0))
    return frame.assign(known_at=known_at)


def get_due_times(frame):
    return frame["known_at"].fillna(frame["t"] + DELAY * STEP)


@pytest.fixture(scope="module")
def model():
    return fit_sensor(make_reported_plant(400, 0))


def test_a_result_changes_the_predictions_from_its_report_time_on(model):
    new = make_reported_plant(120, 1)
    expected = model.predict(new)[NUMBERS]
    for row in range(40, 80, 2):
        actual = model.predict(new.assign(y=new["y"] + 0.05 * (new.index == row)))[NUMBERS]
        is_changed = ((actual - expected).abs() > 0).any(axis=1)
        assert new["t"][is_changed].iloc[0] == get_due_times(new)[row]


def test_no_row_uses_its_own_result(model):
    new = add_dates(make_plant(50, seed=1)).assign(known_at=lambda frame: frame["t"])
    changed = new.assign(y=new["y"] + 0.05 * (new.index == 30))
    change = (model.predict(changed)["prediction"] - model.predict(new)["prediction"]).abs()
    assert change.index[change > 0][0] == 31


@pytest.mark.parametrize("calls_measure", [False, True])
def test_a_stream_equals_predict(model, calls_measure, tmp_path):
    new, stream, streamed = make_reported_plant(80, 1), model.stream(), []
    for number, row in enumerate(new.to_dict("records")):
        if number == 40:
            stream.save(tmp_path / "state")
            stream = model.stream(tmp_path / "state")
        streamed.append(
            stream.predict(row | {"y": np.nan, "known_at": None} if calls_measure else row)
        )
        if calls_measure and np.isfinite(row["y"]):
            stream.measure(row["y"], row["t"], known_at=row["known_at"])
    expected = model.predict(new)[NUMBERS]
    pd.testing.assert_frame_equal(pd.DataFrame(streamed)[NUMBERS], expected, rtol=1e-7)


def test_unreported_results_change_neither_the_fit_nor_the_test_predictions():
    frame, settings = make_reported_plant(400, 0), make_settings(SENSOR | {"data.target": "y"})
    first = evaluate(Table(frame), settings, "y", Monitor())
    start = first.outputs.index[0]
    changed = frame.assign(y=frame["y"] + 0.3 * (get_due_times(frame) > frame["t"][start]))
    second = evaluate(Table(changed), settings, "y", Monitor())
    states = [result.fit.model.state_dict() for result in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
    rows = [x.targets[0].predictions.drop(columns="truth").loc[start] for x in (first, second)]
    assert rows[0].notna().all()
    pd.testing.assert_series_equal(*rows, check_exact=True)


def test_report_times_of_another_kind_are_refused(model):
    with pytest.raises(InputError, match="'known_at' holds numbers"):
        model.predict(add_dates(make_plant(20)).assign(known_at=3.5))
