import copy

import numpy as np
import pandas as pd
import pytest
from plants import DELAY, NUMBERS, add_dates, fit_sensor, make_plant

from hybridml import InputError


@pytest.fixture(scope="module")
def model():
    return fit_sensor(make_plant())


def assert_same_outputs(streamed, expected):
    actual = pd.DataFrame(streamed, expected.index)
    pd.testing.assert_frame_equal(actual, expected[actual.columns], rtol=1e-7, check_dtype=False)
    assert list(actual) == list(expected)[-7:]


@pytest.mark.parametrize(
    "overrides", [{"data.delay": "40min"}, {"data.delay": None, "model": "mlp", "steps": 5}]
)
def test_a_stream_equals_predict_across_a_restart(overrides, tmp_path):
    def make_lines(rows, seeds):
        parts = [make_plant(rows, seed, lab_interval=2).assign(line=seed % 2) for seed in seeds]
        frame = add_dates(pd.concat(parts, ignore_index=True)).sort_values("t")
        return frame.assign(grade=np.where(frame["a"] > 0, "high", "low"))

    features = {"data.group": "line", "data.features": ["a", "b", "grade"], "members": 2}
    model, new = (
        fit_sensor(make_lines(200, (0, 1)), features | overrides),
        make_lines(60, (2, 3)).drop([40, 41]),
    )
    new.loc[[20, 21], "a"], new.loc[70:78, "b"], new.loc[30, "b"] = np.nan, np.nan, 40
    new.loc[50, "grade"], new.loc[55, "grade"] = "unseen", None
    stream, streamed = model.stream(), []
    for number, row in enumerate(new.to_dict("records")):
        if number % 25 == 0:
            stream.save(tmp_path / "state")
            stream = model.stream(tmp_path / "state")
        streamed.append(stream.predict(row))
    assert_same_outputs(streamed, model.predict(new))


@pytest.mark.parametrize("lateness", [1, DELAY])
def test_results_passed_to_measure_wait_for_the_delay(model, lateness, tmp_path):
    new, stream, streamed = make_plant(60, seed=1), model.stream(), []
    for t, row in enumerate(new.drop(columns="y").to_dict("records")):
        if t == 30:
            stream.save(tmp_path / "state")
            stream = model.stream(tmp_path / "state")
        if t >= lateness:
            stream.measure(new["y"][t - lateness], time=t - lateness)
        streamed.append(stream.predict(row))
    assert_same_outputs(streamed, model.predict(new))


def test_a_result_that_is_overdue_is_used_when_it_comes(model):
    rows = make_plant(40, seed=1).drop(columns="y").to_dict("records")
    stream = model.stream()
    for row in rows[:-1]:
        stream.predict(row)
    reference = copy.deepcopy(stream).predict(rows[-1])["prediction"]
    assert reference == pytest.approx(model.predict(pd.DataFrame(rows))["prediction"].iloc[-1])
    stream.measure(rows[20]["truth"] + 1, time=20.4)
    assert stream.predict(rows[-1])["prediction"] > reference + 0.1


def test_a_refused_call_leaves_the_stream_as_it_was(model, tmp_path):
    new, stream = make_plant(12, seed=1), model.stream()
    *rows, last = new.to_dict("records")
    for row in rows:
        stream.predict(row)
    for call, cause in [
        (lambda: stream.predict(rows[3]), "older than the last"),
        (lambda: stream.predict({"t": 11, "a": 1.0}), "'b'"),
        (lambda: stream.predict(last | {"t": "noon"}), "should be a number"),
        (lambda: stream.measure(9.0, time=50), "no recent row"),
        (lambda: stream.measure(9.0, time=10), "already has"),
        (lambda: stream.measure(np.nan, time=10), "finite number"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
    output = stream.predict(last)
    np.testing.assert_allclose([output[x] for x in NUMBERS], model.predict(new)[NUMBERS].iloc[-1])

    stream.save(tmp_path / "state")
    with pytest.raises(InputError, match="another model"):
        fit_sensor(make_plant(seed=2)).stream(tmp_path / "state")
    (tmp_path / "state").write_text("not a state")
    with pytest.raises(InputError, match="no saved stream"):
        model.stream(tmp_path / "state")


def test_finished_groups_are_dropped_and_a_parallel_line_is_retained(monkeypatch, tmp_path):
    monkeypatch.setattr("hybridml.model.stream.MAX_LATE_ROWS", 20)
    frame = make_plant(400).assign(batch=lambda f: f["t"] // 100)
    model = fit_sensor(frame, {"data.group": "batch", "members": 2})
    batches = make_plant(300, seed=1).assign(batch=lambda f: f["t"] // 5)
    new = pd.concat([batches, make_plant(300, seed=2).assign(batch=-1)], ignore_index=True)
    new, stream, streamed, sizes = new.sort_values("t", kind="stable"), model.stream(), [], []
    for number, row in enumerate(new.to_dict("records"), 1):
        streamed.append(stream.predict(row))
        if number % 200 == 0:
            stream.save(tmp_path / "state")
            stream = model.stream(tmp_path / "state")
            sizes.append((tmp_path / "state").stat().st_size)
    assert max(sizes) < 1.02 * sizes[0]
    assert_same_outputs(streamed, model.predict(new))
