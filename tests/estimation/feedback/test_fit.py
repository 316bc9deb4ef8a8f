import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit_model
from plants import DELAY, NUMBERS, SENSOR, compute_errors, make_plant
from sklearn.linear_model import RidgeCV

from hybridml import HybridRegressor
from hybridml.config.presets import make_settings
from hybridml.estimation.holdout import evaluate
from hybridml.learners.task import Monitor
from hybridml.reporting.metrics import compute_metrics
from hybridml.tables.table import Table


def evaluate_sensor(frame, overrides=None):
    settings = make_settings(SENSOR | {"data.target": "y"} | (overrides or {}))
    return evaluate(Table(frame), settings, "y", Monitor())


def score_sensor(frame, overrides=None):
    return compute_metrics(evaluate_sensor(frame, overrides))


def test_a_formula_can_read_a_lag_and_a_moving_mean():
    frame = make_plant(200)
    frame["y"] = 3 * frame["a"].shift(2) + frame["b"].rolling(4).mean().shift(1)
    formula = {"data.mechanism": "k * lag(a, 2) + mean(lag(b, 1), 4)", "data.constants": {"k": 1}}
    result = fit_model(frame, SENSOR | formula | {"data.lags": 0, "data.delay": None})
    assert result.constants["k"].value == pytest.approx(3)
    outputs = result.model.predict(frame[["t", "a", "b"]])
    np.testing.assert_allclose(outputs["mechanism"][4:], frame["y"][4:], atol=1e-6)


def test_the_test_scores_are_those_of_predict_and_the_baselines_are_as_named():
    frame = make_plant()
    result = evaluate_sensor(frame, {"data.mechanism": "10 + b / 2"})
    metrics = compute_metrics(result)
    test, baselines = frame.index >= 400, metrics["rivals"]
    replayed = result.fit.model.predict(frame)[test]
    np.testing.assert_array_equal(result.outputs[NUMBERS], replayed[NUMBERS])
    assert metrics["hybrid"]["mae"] == pytest.approx(compute_errors(replayed).mean())

    last = frame["y"].diff(DELAY)[test].abs().mean()
    assert baselines["the last known value"]["test"]["mae"] == pytest.approx(last)
    residual = frame["y"] - 10 - frame["b"] / 2
    remainder = residual - residual.ewm(alpha=result.fit.targets[0].bias_gain).mean().shift(DELAY)
    biased = baselines["the formula with a running bias"]["test"]["mae"]
    assert biased == pytest.approx(remainder[test].abs().mean())
    assert metrics["verdict"]["better"]


def test_test_rows_and_the_rows_not_yet_known_decide_nothing():
    frame = make_plant()
    changed = frame.copy()
    changed.loc[400:, ["a", "b"]] *= 3
    changed.loc[400 - DELAY + 1 :, "y"] += 5
    first, second = (evaluate_sensor(f).fit.model.state_dict() for f in (frame, changed))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def test_no_gain_is_claimed_where_the_last_value_is_all_there_is():
    frame = make_plant(400).assign(y=np.random.default_rng(1).normal(size=400).cumsum())
    verdict = score_sensor(frame)["verdict"]
    assert (verdict["better"], verdict["rival"]) == (False, "the last known value")


def test_drift_without_feedback_is_reported():
    frame = make_plant(drift=0.3)
    assert "set data.delay" in str(score_sensor(frame, {"data.delay": None})["notes"])
    assert "set data.delay" not in str(
        score_sensor(make_plant(drift=0), {"data.delay": None})["notes"]
    )


def test_short_wide_tables_do_not_lose_to_a_ridge_with_the_best_running_bias():
    ratios = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(250, 5)) @ rng.normal(size=(5, 25)) + rng.normal(size=(250, 25))
        y = x[:, :6].mean(1) + rng.normal(0, 0.08, 250).cumsum() + rng.normal(0, 0.2, 250)
        frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
        wide = {"data.time": "row", "data.features": None, "data.lags": "auto"}
        mae = score_sensor(frame, wide | {"split.test_fraction": 0.3})["hybrid"]["mae"]
        remainder = frame["y"] - RidgeCV().fit(x[:175], y[:175]).predict(x)
        biases = (remainder.ewm(alpha=gain).mean().shift(DELAY) for gain in (0.05, 0.2, 0.5))
        ratios.append(mae / min((remainder - bias)[175:].abs().mean() for bias in biases))
    assert np.mean(ratios) < 1


def test_a_code_for_no_reading_spoils_no_later_row_and_blank_lab_cells_are_not_listed():
    frame = make_plant(900, lab_interval=3)
    frame.loc[300, "a"] = -9999
    result = evaluate_sensor(frame)
    assert result.left_out["row"].tolist() == [300]
    assert compute_metrics(result)["hybrid"]["mae"] < 0.15


def test_the_estimator_takes_blank_lab_values():
    frame = make_plant(600, lab_interval=3)
    options = {"data.time": "t", "data.lags": "auto", "data.delay": DELAY}
    estimator = HybridRegressor("linear", options=options).fit(frame[["t", "a", "b"]], frame["y"])
    assert (
        compute_errors(estimator.model_.predict(make_plant(300, seed=1, lab_interval=3)))[
            20:
        ].mean()
        < 0.15
    )
