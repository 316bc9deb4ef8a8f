import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MODELS, fit_model, make_fast_overrides
from plants import (
    DELAY,
    NUMBERS,
    SENSOR,
    add_dates,
    compute_coverage,
    compute_errors,
    fit_sensor,
    make_plant,
)

from hybridml import InputError, load
from hybridml.model.session import OutOfOrderError
from hybridml.tables.table import Table


@pytest.fixture(scope="module")
def model():
    return fit_sensor(make_plant())


@pytest.mark.parametrize("name", [*MODELS, "learn"])
def test_no_model_reads_a_later_input_or_a_pending_measurement(name, tmp_path):
    settings = make_fast_overrides(name, steps=2) | {
        "members": 2,
        "data.lags": 3,
        "correction": "additive",
    }
    if name == "learn":
        settings |= {"data.mechanism": "10 + lag(a, 3) + learn(b)", "data.features": None}
    fit_sensor(make_plant(70), settings).save(tmp_path)
    model, new, rng = load(tmp_path), make_plant(60, seed=1), np.random.default_rng(0)
    expected = model.predict(new)[NUMBERS]
    assert expected.notna().all(axis=None)
    for row in rng.integers(15, 55, 2):
        changed = new.copy()
        changed.loc[row + 1 :, ["a", "b"]] = rng.normal(0, 3, (59 - row, 2))
        changed.loc[row - DELAY + 1 :, "y"] += 0.3
        actual = model.predict(changed)[NUMBERS]
        np.testing.assert_array_equal(actual.loc[:row], expected.loc[:row])

        changed.loc[row - DELAY, "y"] += 0.1  # this one is known, and so must count
        assert abs(model.predict(changed)["prediction"][row] - expected["prediction"][row]) > 0


@pytest.mark.parametrize(("name", "steps"), [("rpcate", 800), ("gru", 200)])
def test_a_sequence_model_reads_its_window_in_time(name, steps):
    settings = {"model": name, "w": 4, "steps": steps, "validation": "none", "members": 1, "N": 1}
    model = fit_sensor(make_plant(400, drift=0), settings | {"data.delay": None, "batch_rows": 128})
    # Without `a` of three rows ago, no model can get below 0.8.
    assert compute_errors(model.predict(make_plant(200, seed=1, drift=0)))[3:].mean() < 0.4


def test_feedback_follows_drift_and_its_intervals_follow_the_noise(model):
    new = make_plant(3_000, seed=1, drift=0.15, noise=0.15)
    outputs = model.predict(new)
    assert (
        compute_errors(outputs).mean()
        < 0.35
        < 1
        < compute_errors(model.without_feedback().predict(new)).mean()
    )
    assert compute_coverage(outputs) == pytest.approx(0.9, abs=0.02)
    assert compute_coverage(model.predict(new, level=0.7)) == pytest.approx(0.7, abs=0.02)
    lower = model.predict(new, side="lower")
    assert lower["upper"].isna().all()
    assert (lower["truth"] > lower["lower"]).mean() == pytest.approx(0.9, abs=0.02)


def test_one_lab_value_in_a_hundred_rows_is_enough():
    frame = make_plant(16_000, lab_interval=100, drift=0.01)
    outputs = fit_sensor(frame[:10_000], {"data.delay": 30}).predict(frame)[10_000:]
    walk = frame["truth"] - frame["a"].shift(3) - frame["b"] / 2
    oracle_mae = (walk - walk.where(frame["y"].notna()).ffill().shift(30))[10_000:].abs().mean()
    assert (
        compute_errors(outputs).mean() < 1.2 * oracle_mae
    )  # the true equation, with its last known error
    assert compute_coverage(outputs) > 0.8


@pytest.mark.parametrize("outlier", [0.0, 14.0, 1e6])
def test_one_outlier_barely_changes_the_predictions(model, outlier):
    new = make_plant(400, seed=1)
    reference = model.predict(new)
    new.loc[200, "y"] = outlier
    outputs = model.predict(new)
    assert (outputs["prediction"] - reference["prediction"]).abs().max() < 0.25
    assert "set aside" in outputs["note"][200 + DELAY]


def test_the_interval_widens_as_the_last_measurement_ages(model):
    new = make_plant(400, seed=1)
    new.loc[200:, "y"] = np.nan
    outputs = model.predict(new)
    widths = (outputs["upper"] - outputs["lower"])[outputs["in_domain"]].loc[215:]
    assert widths.is_monotonic_increasing
    assert widths.iloc[-1] > 1.3 * widths.iloc[0]
    assert "is old" in outputs["note"].iloc[-1]
    assert "no measurement" in model.predict(new.drop(columns="y"))["note"].iloc[-1]


@pytest.mark.parametrize("formula", [None, "10 + b / 2"])
def test_the_interval_widens_on_a_row_outside_the_domain(formula):
    def make_excursion(seed, b_at_row_200):
        frame = make_plant(400, seed)
        frame.loc[200, ["y", "truth"]] += (b_at_row_200 - frame.loc[200, "b"]) / 2
        frame.loc[200, "b"] = b_at_row_200
        return frame

    model = fit_sensor(make_excursion(0, 0.0), {"data.mechanism": formula})
    reference, outputs = (model.predict(make_excursion(1, b)).loc[200] for b in (0.0, 12.0))
    assert (reference["in_domain"], outputs["in_domain"]) == (True, False)
    assert outputs["upper"] - outputs["lower"] > 10 * (reference["upper"] - reference["lower"])
    assert outputs["lower"] < outputs["truth"] < outputs["upper"]


def test_a_brief_blank_is_filled_and_a_long_one_is_not(model):
    new = make_plant(100, seed=1)
    blank = new.assign(b=new["b"].mask(new["t"].between(30, 31) | new["t"].between(60, 69)))
    outputs, filled = model.predict(blank), model.predict(blank.assign(b=blank["b"].ffill()))
    np.testing.assert_array_equal(outputs[NUMBERS][:65], filled[NUMBERS][:65])
    assert outputs["note"][31] == "'b' is empty, so its last reading is used"
    assert outputs.index[outputs["prediction"].isna()].tolist() == [65, 66, 67, 68, 69]
    assert "history is short" in outputs["note"][70]


def test_history_does_not_cross_a_gap_and_is_wider_while_it_is_short(model):
    model, new = model.without_feedback(), make_plant(100, seed=1).drop(range(50, 53))
    outputs = model.predict(new)
    np.testing.assert_array_equal(outputs[NUMBERS][50:], model.predict(new[50:])[NUMBERS])
    widths = outputs["upper"] - outputs["lower"]
    assert "history is short" in outputs["note"][53]
    assert widths[53] > 2 * widths[70:].median()


def test_other_groups_and_the_order_of_the_file_do_not_matter():
    lines = pd.concat([make_plant(200, seed).assign(line=f"L{seed}") for seed in range(2)])
    model = fit_sensor(add_dates(lines), {"data.group": "line", "data.delay": "40min"})
    new = pd.concat(
        [make_plant(80, seed).assign(line=f"L{seed}") for seed in (0, 5)], ignore_index=True
    )
    new = add_dates(new).sample(frac=1, random_state=0)
    alone = model.predict(new[new["line"] == "L5"].sort_index())
    pd.testing.assert_frame_equal(model.predict(new).loc[alone.index], alone, rtol=1e-9)


def test_chunks_give_the_outputs_of_the_whole_table_and_nothing_changes_the_model(model):
    new = make_plant(300, seed=1, lab_interval=2)
    new.loc[98:101, "a"] = np.nan
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    whole, session = model.compute_outputs(Table(new)), model.create_session()
    chunks = [
        session.predict(Table(new[a:b])).outputs
        for a, b in [(0, 1), (1, 100), (100, 100), (100, 300)]
    ]
    pd.testing.assert_frame_equal(pd.concat(chunks), whole, rtol=1e-9)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(OutOfOrderError):
        session.predict(Table(new[:5]))


def test_a_row_without_a_time_is_named_and_skipped(model):
    new = make_plant(30, seed=1).astype({"t": float})
    outputs = model.predict(pd.concat([new[:9], new[:1].assign(t=np.nan), new[9:]]))
    assert outputs["note"].iloc[9] == "'t' holds no time"
    np.testing.assert_array_equal(outputs[NUMBERS].dropna(), model.predict(new)[NUMBERS])


def test_replaying_the_training_rows_does_not_narrow_the_intervals():
    frame = make_plant(360, drift=0, noise=0.3)
    model = fit_sensor(frame[:300], {"model": "trees", "model.method": "extra", "model.trees": 20})
    assert compute_coverage(model.predict(frame)[300:]) > 0.8


def test_feedback_keeps_the_bounds_and_a_ratio_stays_positive():
    frame = make_plant().assign(y=lambda f: np.exp(2 * (f["y"] - 10)))
    outputs = fit_sensor(frame, {"correction": "ratio", "bounds.high": 20}).predict(frame)
    assert 0 < outputs["lower"].min() < outputs["upper"].max() == 20


def test_slopes_are_given_for_each_lag(model):
    slopes = model.without_feedback().derivatives(make_plant(50, seed=1)).mean()
    assert slopes.to_dict() == pytest.approx({"a": 0, "b": 0.5, "lag(a, 3)": 1}, abs=0.1)
    with pytest.raises(InputError, match="without_feedback"):
        model.derivatives(make_plant(50))


def test_the_verdict_gives_its_gains_in_the_targets_unit():
    verdict = fit_model(make_plant(), SENSOR | {"data.units.y": "ppm"}).verdict
    assert verdict.summarize(corrects=True)["text"].count(" ppm (95%)") == 2
