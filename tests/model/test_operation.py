"""`data.where`, detected stops, frozen inputs, and the advice on faulty data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import BENCHMARKS, needs_benchmarks
from scipy.signal import lfilter

from hybridml import HybridRegressor, load
from hybridml.config.presets import make_settings
from hybridml.errors import InputError
from hybridml.estimation.fit import create_dataset
from hybridml.exporters.formats import export
from hybridml.tables.table import Table

SENSOR_OPTIONS = {"data.time": "time", "data.lags": "auto", "data.delay": "1h"}
FEATURES = ["feed", "temperature", "set_point"]
STOP = slice(400, 599)  # by label, so 200 rows


def make_log(row_count=1_500, seed=0):
    """Ten-minute rows in which y follows the feed by 3 rows, and is sampled on every third row."""
    rng = np.random.default_rng(seed)
    noise = lfilter([0.6], [1, -0.8], rng.normal(size=(2, row_count)))
    feed, temperature = 100 + 5 * noise[0], 80 + noise[1]
    set_point = rng.uniform(4, 6, row_count // 20).repeat(20)
    y = 0.1 * np.roll(feed, 3) + 0.3 * temperature + set_point + rng.normal(0, 0.05, row_count)
    frame = pd.DataFrame(dict(zip(FEATURES, (feed, temperature, set_point), strict=True)))
    frame.insert(0, "time", pd.date_range("2025-06-01", periods=row_count, freq="10min"))
    return frame.assign(y=np.where(frame.index % 3, np.nan, y))


def add_stop(log, rows=STOP, feed=0.0):
    """The lab still samples, and its results have no relation to the inputs."""
    log = log.copy()
    log.loc[rows, "feed"] = feed + np.random.default_rng(1).normal(0, 0.2, len(log.loc[rows]))
    log.loc[rows, "y"] = log.loc[rows, "y"] * 0 + 20
    return log


def fit_log(log, options=None, features=FEATURES):
    estimator = HybridRegressor(
        "linear", features=features, options=SENSOR_OPTIONS | (options or {})
    )
    return estimator.fit(log.drop(columns="y"), log["y"])


def define_log(log, options=None, target="y"):
    overrides = {"data.target": target, "data.time": "time", "model": "linear"} | (options or {})
    return create_dataset(Table.from_frame(log), make_settings(overrides), target)[0]


def assert_interfaces_agree(model, log):
    """Returns the outputs, which chunks and a stream that is saved and resumed must reproduce."""
    expected = model.compute_outputs(Table.from_frame(log))
    session, stream, rows = model.create_session(), model.stream(), []
    chunks = [log[start : start + 17] for start in range(0, len(log), 17)]
    chunked = pd.concat(session.predict(Table.from_frame(chunk)).outputs for chunk in chunks)
    for chunk in chunks:
        rows += [stream.predict(row) for row in chunk.to_dict("records")]
        stream.save("state.safetensors")
        stream = model.stream("state.safetensors")
    pd.testing.assert_frame_equal(chunked, expected)
    pd.testing.assert_frame_equal(pd.DataFrame(rows, log.index), expected)
    return expected


@pytest.fixture(scope="module")
def sensor():
    """Trained on a log with a stop, and without `data.where`."""
    return fit_log(add_stop(make_log()))


def test_a_stop_is_excluded_by_default(sensor):
    notes = " ".join(sensor.notes_)
    assert "data.where is taken to be 'feed > 49'" in notes and "200 of 1,500 rows" in notes
    assert [x.name for x in sensor.model_.pipeline.history.windows if x.name in notes][-1:] == [
        "lag(feed, 3)"
    ]
    log = make_log(900, seed=2)
    result = sensor.model_.predict(add_stop(log))
    assert result.loc[STOP, "prediction"].isna().all() and not result.loc[STOP, "in_domain"].any()
    assert set(result.loc[STOP, "note"]) == {"data.where is not met: feed > 49"}
    assert (result["prediction"] - log["y"])[620:].abs().mean() < 0.06
    assert np.isnan(sensor.predict(add_stop(log).drop(columns="y"))).sum() == 200


def test_excluded_rows_influence_nothing():
    log = make_log(600).assign(state=lambda f: np.where(f.index // 50 == 4, "idle", "running"))
    log.loc[420, "state"] = "idle"
    corrupt = log.copy()
    corrupt.loc[log["state"] == "idle", [*FEATURES, "y"]] *= 1.3
    options = {"data.where": 'state == "running" and feed > 0'}
    results = [
        fit_log(x, options).model_.predict(x)[["prediction", "upper"]] for x in (log, corrupt)
    ]
    pd.testing.assert_frame_equal(*results)
    assert results[0]["prediction"].isna().tolist() == (log["state"] == "idle").tolist()


@pytest.mark.parametrize("stop_length", [1, 30])
def test_a_stop_ends_the_history_in_every_interface(sensor, stop_length):
    end = 50 + stop_length
    log = add_stop(make_log(120, seed=3), slice(50, end - 1))
    log.loc[[20, 100], "feed"] = np.nan
    sensor.save("model")
    result = assert_interfaces_agree(load("model"), log)
    assert result["prediction"].isna().sum() == stop_length
    assert (
        "last reading is used" in result["note"][20] and "history is short" in result["note"][end]
    )
    static = sensor.model_.without_feedback()
    pd.testing.assert_frame_equal(static.predict(log)[end:], static.predict(log[end:]))


def test_a_blank_takes_the_previous_result_in_a_log():
    log = make_log(300).assign(state=None)
    log.loc[[2, 100, 130], "state"] = "on", "off", "on"
    result = assert_interfaces_agree(
        fit_log(log, {"data.where": "state != 'off'"}).model_, log[:140]
    )
    assert result.index[result["prediction"].isna()].tolist() == [0, 1, *range(100, 130)]


def test_a_static_model_equals_that_of_the_filtered_table():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 3, (90, 2)), columns=["a", "T (°C)"])
    frame["y"] = np.where(frame["T (°C)"] > 1.5, frame["a"] ** 2, -5)
    is_met = frame["T (°C)"] > 1.5
    estimator = HybridRegressor("linear", features=["a"], options={"data.where": "T > 1.5"})
    model = estimator.fit(frame[["a", "T (°C)"]], frame["y"]).model_
    filtered = HybridRegressor("linear").fit(frame[["a"]][is_met], frame["y"][is_met])
    expected = np.where(is_met, filtered.predict(frame[["a"]]), np.nan)
    np.testing.assert_allclose(assert_interfaces_agree(model, frame)["prediction"], expected)

    result = model.predict(pd.DataFrame({"a": 2, "T (K)": [274, 275, np.nan]}))
    assert result["note"].tolist() == [
        *("data.where is not met: T > 1.5", "", "data.where reads a blank: T > 1.5")
    ]
    with pytest.raises(InputError, match=r"data\.where is T > 1\.5"):
        model.predict(frame[["a"]])
    assert "use it only where T > 1.5" in export(model, Path("partial.py"))


def test_an_export_checks_a_condition_on_its_inputs():
    X = pd.DataFrame({"a": np.linspace(1, 3, 60)})
    model = HybridRegressor("linear", options={"data.where": "a > 1.5"}).fit(X, X["a"] ** 2).model_
    assert "data.where" not in export(model, Path("complete.py"))
    exec(Path("complete.py").read_text(), namespace := {"__name__": "complete"})
    predictions = [namespace["predict"](a=a) for a in (1.4, 1.6)]
    assert np.isnan(predictions).tolist() == [True, False]


def test_balances_are_integrated_through_excluded_rows():
    times = np.tile(np.arange(12.0), 4)
    frame = pd.DataFrame({"run": np.repeat([*"abcd"], 12), "t": times, "ok": 1 * (times % 4 != 3)})
    frame["c"] = (truth := np.repeat([1, 2, 3, 4], 12) * np.exp(-0.2 * times)) + 1 - frame["ok"]
    options = {"data.time": "t", "data.constants": {"k": 0.5}, "data.where": "ok == 1"}
    estimator = HybridRegressor("none", "dc/dt = -k * c", options=options)
    result = estimator.fit(frame, frame["c"], frame["run"]).model_.predict(frame)
    np.testing.assert_allclose(result["prediction"], np.where(frame["ok"], truth, np.nan), 1e-4)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("y > 1", "reads the target"),
        ("feed > 1000", "no row meets"),
        ("lag(feed, 1) > 5", "without learn, lag or mean"),
        ("fed > 1", "data.where.*fed"),
        ("state == 1", "holds text"),
    ],
)
def test_an_invalid_condition_is_refused(condition, message):
    with pytest.raises(InputError, match=message):
        define_log(make_log(60).assign(state="on"), {"data.where": condition})


@pytest.mark.parametrize("feed", [0, 25])
@pytest.mark.parametrize("rows", [slice(0, 99), STOP, slice(1_100, 1_300)])
def test_stops_are_detected(rows, feed):
    log = add_stop(make_log(), rows, feed)
    if feed:  # a recirculation differs from a low feed only by the other inputs
        assert define_log(log).condition is None
        log.loc[rows, "temperature"] -= 20
    dataset = define_log(log)
    assert dataset.positions.tolist() == log.drop(log.loc[rows].index).dropna().index.tolist()
    assert define_log(log, {"data.where": "all"}).condition is None


def test_weekly_stops_are_detected_if_the_other_inputs_follow():
    log = make_log().assign(pressure=lambda f: f["temperature"] / 10)
    log = add_stop(log, is_stopped := log.index % 140 >= 100)
    assert define_log(log).condition is None  # an input that is switched on and off
    log.loc[is_stopped, ["temperature", "pressure"]] *= 0.8
    assert define_log(log).condition.text == "feed > 49"


def test_switches_steps_batches_codes_and_test_rows_are_no_stops():
    log = make_log()
    levels = np.repeat([50, 0, 100, 70, 50, 80], 250)
    assert define_log(log.assign(feed=levels)).condition is None
    assert define_log(log.assign(feed=1 * (levels > 0))).condition is None
    assert define_log(add_stop(log, slice(1_250, 1_400))).condition is None
    assert define_log(log.assign(feed=log["feed"].mask(levels == 0, -9999))).condition is None
    batches = add_stop(log, log.index % 375 < 100).assign(batch=log.index // 375)
    assert define_log(batches, {"data.group": "batch"}).condition is None


@needs_benchmarks
def test_the_benchmark_logs_have_no_stops():
    for task in json.loads((BENCHMARKS / "sensors.json").read_text()).values():
        options = {"data.time": task["time"], "data.features": task["features"]}
        log = pd.read_csv(BENCHMARKS / task["file"])
        assert define_log(log, options, task["target"]).condition is None


def test_a_frozen_input_is_flagged_by_name_in_every_interface(sensor):
    log = make_log(200, seed=4).assign(set_point=5.0)
    log.loc[50:149, "temperature"] = 80.0
    log.loc[90, "temperature"] = np.nan
    result = assert_interfaces_agree(sensor.model_, log)
    is_frozen = result["note"].str.contains("frozen")
    assert result.index[is_frozen].tolist() == list(range(63, 150))  # after 12 steps
    assert not result["in_domain"][is_frozen].any() and result["prediction"].notna().all()
    assert result["note"][is_frozen].str.contains("'temperature' is frozen").all()


def test_the_frozen_limit_is_a_duration_for_each_input(sensor):
    log = make_log(100, seed=5)
    dense = log.set_index("time").resample("30s").ffill().reset_index()  # 20 equal rows a value
    assert not sensor.model_.predict(dense)["note"].str.contains("frozen").any()
    rounded = make_log().round({"temperature": 0}).assign(temperature=lambda f: f["feed"] // 3)
    limits = fit_log(rounded).model_.pipeline.frozen_inputs
    longest = rounded.groupby(rounded["temperature"].diff().ne(0).cumsum()).size().max()
    assert (limits.columns, limits.limits) == (FEATURES[:2], [12 * 600, 4 * longest * 600])


@pytest.fixture(scope="module")
def sensor_without_condition():
    return fit_log(make_log())


@pytest.mark.parametrize(
    ("column", "value", "fault"),
    [
        ("temperature", 80.0, "'temperature' is frozen on 387 rows"),
        ("temperature", -9999, "'temperature' holds a code for no reading"),
        ("temperature", -200, "'temperature' holds a code for no reading"),
        ("feed", np.linspace(0, 1, 400), "'feed' is near zero, as in a stop"),
        ("feed", np.where(np.arange(400) % 6, np.nan, 100), "an input is blank"),
        ("y", np.where(np.arange(400) % 6, np.nan, -9999), "'y' holds a code for no reading"),
        ("temperature", 90 + np.sin(np.arange(400)), None),
    ],
)
def test_retraining_is_not_advised_for_a_fault(cli, sensor_without_condition, column, value, fault):
    log = make_log(700, seed=6)
    log.loc[200:599, column] = value
    log.to_csv("log.csv", index=False)
    sensor_without_condition.save("model")
    output = cli("predict", "run=model", "input=log.csv", "output=out.csv").out
    assert ("Retrain" in output, "Faults" in output) == (fault is None, fault is not None)
    assert (fault or "") in output


def test_retraining_is_not_advised_for_a_coarse_table(cli, sensor_without_condition):
    make_log(3_000, seed=7)[::12].to_csv("log.csv", index=False)
    sensor_without_condition.save("model")
    output = cli("predict", "run=model", "input=log.csv", "output=out.csv").out
    assert "the table is too coarse" in output and "Retrain" not in output


@pytest.mark.parametrize("method", ["interpolate", "ffill"])
def test_python_and_the_command_reduce_a_filled_target_alike(cli, method):
    log = make_log(600).round(dict.fromkeys([*FEATURES, "y"], 6))
    log["y"] = getattr(log["y"].where(log.index % 12 == 0), method)()
    log.to_csv("log.csv", index=False)
    settings = [f"{key}={value}" for key, value in SENSOR_OPTIONS.items()]
    settings += ["data=table", "data.path=log.csv", "data.target=y", "split=none", "model=linear"]
    assert cli("train", *settings, "out=run", "logger=none").code == 0
    assert cli("predict", "run=run", "input=log.csv", "output=out.csv").code == 0
    log = pd.read_csv("log.csv")
    estimator = fit_log(log)
    assert any("so only the 49 samples are used" in note for note in estimator.notes_)
    assert len(define_log(log)) == 49
    expected = pd.read_csv("out.csv")["prediction"]
    np.testing.assert_allclose(estimator.model_.predict(log)["prediction"], expected, 1e-9)
