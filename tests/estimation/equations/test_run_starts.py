"""The constants of balances whose runs start from measurements."""

import numpy as np
import pandas as pd
import pytest
from experiments import fit_runs
from scipy.optimize import curve_fit

from hybridml.data.splits import Folds

DECAY, LOGISTIC = "dy/dt = -k * y", "dy/dt = mu * y * (1 - y / 10)"


def make_decays(times, run_count=6, noise=0.1, seed=0, rate=0.3):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"run": np.arange(run_count).repeat(len(times))})
    frame["t"] = np.tile(times, run_count)
    exact = rng.uniform(4, 9, run_count)[frame["run"]] * np.exp(-rate * frame["t"])
    return frame.assign(y=exact + rng.normal(0, noise, len(frame))), exact


def make_growth(seed):
    rng, t = np.random.default_rng(seed), np.tile(np.arange(0.0, 21, 2), 6)
    start = rng.uniform(0.15, 0.5, 6).repeat(11)
    y = 10 / (1 + (10 / start - 1) * np.exp(-0.4 * t)) + rng.normal(0, 0.1, 66)
    return pd.DataFrame({"run": np.arange(6).repeat(11), "t": t, "y": y})


@pytest.mark.parametrize(
    ("times", "blank_start"),
    [([0, 1, 2, 3, 5, 8], False), ([0, 0, 0, 2, 2, 5, 5], False), ([0, 1, 2, 3, 5], True)],
)
def test_noisy_starts_match_a_fit_with_one_parameter_for_each_run(times, blank_start):
    frame, _ = make_decays(times, run_count=12)
    frame.loc[(frame["t"] == 0) & blank_start, "y"] = np.nan
    rows = frame.dropna()

    def predict(t, k, *starts):
        return np.array(starts)[rows["run"]] * np.exp(-k * t)

    values, covariance = curve_fit(predict, rows["t"], rows["y"], [0.3] + [6] * 12)
    estimate = fit_runs(DECAY, {"k": 1}, frame).estimates["k"]
    assert estimate.value == pytest.approx(values[0], rel=1e-5)
    assert estimate.standard_error == pytest.approx(covariance[0, 0] ** 0.5, rel=1e-3)


def test_exact_starts_are_not_estimated():
    frame, exact = make_decays(np.arange(0, 6, 0.25), run_count=12)
    frame["y"] = frame["y"].where(frame["t"] > 0, exact)
    rows = frame.assign(start=frame.groupby("run")["y"].transform("first")).query("t > 0")
    values, covariance = curve_fit(
        lambda t, k: rows["start"] * np.exp(-k * t), rows["t"], rows["y"]
    )
    estimate = fit_runs(DECAY, {"k": 1}, frame).estimates["k"]
    assert estimate.value == pytest.approx(values[0], rel=1e-5)
    assert estimate.standard_error == pytest.approx(covariance[0, 0] ** 0.5, rel=1e-3)


def test_the_intervals_of_logistic_growth_hold_the_truth():
    estimates = [fit_runs(LOGISTIC, {"mu": 1}, make_growth(s)).estimates["mu"] for s in range(10)]
    assert sum(abs(e.value - 0.4) < 1.96 * e.standard_error for e in estimates) >= 8
    assert max(e.standard_error for e in estimates) < 0.01


@pytest.mark.parametrize("scale", [3600, 86400e2, 1e9, 1e-6])
def test_the_unit_of_time_does_not_change_the_fit(scale):
    frame, _ = make_decays([0, 1, 2, 3, 5, 8])
    expected = fit_runs(DECAY, {"k": 0.3}, frame).estimates["k"]
    estimate = fit_runs(DECAY, {"k": 0.3}, frame.assign(t=frame["t"] * scale)).estimates["k"]
    assert estimate.value * scale == pytest.approx(expected.value, rel=1e-4)
    assert estimate.standard_error * scale == pytest.approx(expected.standard_error, rel=1e-3)


@pytest.mark.parametrize(("row", "value"), [(15, -9999), (15, 9), (22, 500)])
def test_one_outlier_does_not_move_the_rate(row, value):
    frame, _ = make_decays(np.arange(11.0), run_count=10, noise=0.05)
    frame.loc[row, "y"] = value
    estimate = fit_runs(DECAY, {"k": 1}, frame).estimates["k"]
    assert estimate.value == pytest.approx(0.3, abs=0.003)
    assert estimate.standard_error < 0.002


@pytest.mark.parametrize("term", ["", " + learn(y)"])
def test_a_fold_does_not_depend_on_its_scored_rows(term):
    frame, _ = make_decays([0, 1, 2, 3, 5, 8])
    frame["u"] = 1.0 * (frame["run"] == 0)
    folds = Folds.from_labels(frame["run"].to_numpy() % 2)
    changed = frame.assign(y=frame["y"].where(frame["run"] % 2 == 1, 50 * frame["y"] + frame["t"]))
    options = {"model.ridge": 1, "model.units": 2} if term else {}
    first, second = (
        fit_runs(f"{DECAY} + g * u{term}", {"k": 1, "g": 7}, table, folds, **options).folds[0]
        for table in (frame, changed)
    )
    assert first.constants == second.constants
    assert first.constants["g"] == 7  # only the scored run 0 depends on it
    if term:
        assert first.terms.members.equal(second.terms.members)
        (one,), (other,) = first.terms.unknowns, second.terms.unknowns
        assert (one.size, one.arguments[0].high) == (other.size, other.arguments[0].high)
