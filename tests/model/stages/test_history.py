"""A lag, a moving mean and a delay are durations, whatever the table's sampling rate."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model
from plants import NUMBERS, SENSOR, compute_errors, fit_sensor, make_plant
from scipy.ndimage import gaussian_filter1d

OUTPUTS = [*NUMBERS, "in_domain", "note"]


def make_minute_log(seed, minute_count=6_000):
    """y = 10 + a 40 minutes ago + b / 2, with smooth inputs and a lab sample every hour."""
    rng = np.random.default_rng(seed)
    a, b = 9 * gaussian_filter1d(rng.normal(size=(2, minute_count + 40)), 25, mode="wrap")
    truth = 10 + a[:-40] + b[40:] / 2 + rng.normal(0, 0.05, minute_count)
    times = pd.date_range("2024-01-01", periods=minute_count, freq="min")
    measured = np.where(times.minute == 0, truth, np.nan)
    return pd.DataFrame({"t": times, "a": a[40:], "b": b[40:], "y": measured, "truth": truth})


def sample_irregularly(log):
    rows = np.random.default_rng(0).integers(2, 19, len(log)).cumsum()
    return log[log.index.isin(rows) | log["y"].notna()]


@pytest.fixture(scope="module")
def model():
    return fit_sensor(make_minute_log(0, 18_000)[::10])


@pytest.mark.parametrize("minutes", [1, 5, 15, 20, "irregular"])
def test_the_error_is_the_same_at_another_sampling_rate(model, minutes):
    log = make_minute_log(1)
    rows = sample_irregularly(log) if minutes == "irregular" else log[::minutes]
    expected, actual = (model.predict(frame).loc[300:] for frame in (log[::10], rows))
    assert compute_errors(actual).mean(skipna=False) < 1.3 * compute_errors(expected).mean() < 0.07
    assert not actual["note"].str.contains("apart|short").any()


def test_training_on_irregular_rows_finds_the_lag_as_a_duration():
    model = fit_sensor(sample_irregularly(make_minute_log(0, 18_000)), {"data.delay": None})
    assert compute_errors(model.predict(make_minute_log(1)[::5])).loc[300:].mean() < 0.06


def test_windows_are_interpolated_at_the_training_steps():
    formula = {"data.mechanism": "lag(a, 2) + mean(lag(b, 1), 3)", "data.lags": 0}
    model = fit_model(make_plant(100), SENSOR | formula | {"data.delay": None}).model
    new = make_plant(200, seed=1).assign(t=np.random.default_rng(0).uniform(0.1, 2, 200).cumsum())
    new["t"] = (4 * new["t"]).round() / 4 + new.index / 4  # no step is within the jitter of 1
    a, b = ([np.interp(new["t"] - k, new["t"], new[x]) for k in range(4)] for x in "ab")
    np.testing.assert_allclose(model.predict(new)["mechanism"], a[2] + np.mean(b[1:], 0))


def test_a_delay_in_rows_is_a_duration(model):
    new = make_minute_log(1)[:1_000:5]
    changed = new.assign(y=new["y"] + 0.1 * (new.index == 600))
    change = (model.predict(changed)["prediction"] - model.predict(new)["prediction"]).abs()
    assert change.index[change > 0][0] == 640


def test_overlapping_exports_count_once(model):
    new = make_minute_log(1)[:3_000:10]
    new.loc[1_200:1_230, "b"] = np.nan
    overlapping = pd.concat([new[:200], new[100:], new[150:160]])
    expected = model.predict(new).loc[overlapping.index, OUTPUTS]
    pd.testing.assert_frame_equal(model.predict(overlapping)[OUTPUTS], expected, rtol=1e-9)


def test_duplicate_rows_count_once_in_training():
    frame, formula = (
        make_plant(200),
        {"data.mechanism": "10 + lag(a, 3) + b / 2", "data.delay": None},
    )
    result = fit_model(pd.concat([frame, frame[50:150]], ignore_index=True), SENSOR | formula)
    assert result.targets[0].out_of_fold.eval("abs(mechanism - truth)").max() < 2
    assert result.lags == []


def test_rows_that_are_too_far_apart_are_flagged(model):
    outputs = model.predict(make_minute_log(1)[::60])[1:]
    assert not outputs["in_domain"].any()
    assert outputs["note"].str.contains("too far apart .* every 10 min").all()


def test_inputs_that_cannot_be_interpolated_are_flagged_and_widen_the_interval():
    model, new = (
        fit_sensor(make_plant(drift=0), {"data.delay": None}),
        make_plant(300, seed=1, drift=0),
    )
    reference, outputs = model.predict(new)[10:], model.predict(new[::2])[10:]
    assert not outputs["in_domain"].any()
    assert outputs["truth"].between(outputs["lower"], outputs["upper"]).mean() > 0.8
    assert not reference["note"].str.contains("apart").any()


def test_a_stream_equals_predict_on_mixed_rates_and_its_state_is_bounded(model, tmp_path):
    log = make_minute_log(1)
    parts = [log[:300:5], sample_irregularly(log[300:900]), log[900:1_200:60], log[1_200:1_500:15]]
    new = pd.concat(parts)
    new.loc[100:140, "a"], new.loc[1_260:1_275, "b"] = np.nan, np.nan
    new = pd.concat([new, new[::3]]).sort_index()
    stream, streamed = model.stream(), []
    for number, row in enumerate(new.to_dict("records")):
        if number % 40 == 0:
            stream.save(tmp_path / "state")
            stream = model.stream(tmp_path / "state")
        streamed.append(stream.predict(row))
    expected = model.predict(new)[OUTPUTS]
    actual = pd.DataFrame(streamed, new.index)[OUTPUTS]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-7, check_dtype=False)

    sizes = []
    for _ in range(2):
        stream.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
        for _ in range(50):
            stream.predict(row)
    assert sizes[0] == sizes[1]


def test_ambiguous_dates_follow_the_training_order():
    def write_dates(frame, start, form):
        times = pd.Timestamp(start) + frame["t"] * pd.Timedelta("1D")
        return frame.assign(t=times.dt.strftime(form))

    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        model = fit_sensor(write_dates(make_plant(200), "2024-01-01", form), {"data.delay": "4d"})
        new = make_plant(12, seed=1)
        expected = model.predict(write_dates(new, "2025-02-01", "%Y-%m-%d"))[NUMBERS]
        new, stream = write_dates(new, "2025-02-01", form), model.stream()
        pd.testing.assert_frame_equal(model.predict(new)[NUMBERS], expected)
        streamed = pd.DataFrame(map(stream.predict, new.to_dict("records")))
        pd.testing.assert_frame_equal(streamed[NUMBERS], expected, rtol=1e-7)
        # In the other order these two would be consecutive days, with one history.
        monthly = write_dates(make_plant(2).assign(t=[0, 28]), "2025-02-01", form)
        assert model.predict(monthly)["note"].str.contains("apart").tolist() == [False, True]
