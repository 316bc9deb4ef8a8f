"""Results such as <0.5, against the Tobit likelihood maximized by SciPy."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, read_metrics
from scipy import optimize, stats

from hybridml import HybridRegressor

LINE = {"model": "none", "data.mechanism": "a + b * x", "data.constants": {"a": 1, "b": 1}}


def censor_values(values, low=-np.inf, high=np.inf):
    return [f"<{low}" if x < low else f"> {high}" if x > high else repr(float(x)) for x in values]


def compute_deviance(predicted, sigma, values, low=-np.inf, high=np.inf):
    normal = stats.norm(predicted, sigma)
    terms = np.where(values > high, normal.logsf(high), normal.logpdf(values))
    return -2 * np.where(values < low, normal.logcdf(low), terms).sum()


def minimize(function, start):
    return optimize.minimize(function, start, method="Nelder-Mead", tol=1e-8)


@pytest.fixture(scope="module")
def line():
    x = np.linspace(0, 3, 40)
    values = np.random.default_rng(0).normal(2 * x - 1, 0.5)
    return pd.DataFrame({"x": x, "y": censor_values(values, 1.0, 4.0)}), values


def test_a_line_reaches_the_tobit_optimum(line):
    frame, values = line
    options = {"data.constants": LINE["data.constants"], "correction": "additive"}
    estimator = HybridRegressor("none", "a + b * x", options=options).fit(frame[["x"]], frame["y"])
    expected = minimize(
        lambda p: compute_deviance(p[0] + p[1] * frame["x"], p[2], values, 1, 4), [0, 1, 1]
    )
    assert [x.value for x in estimator.constants_.values()] == pytest.approx(expected.x[:2], 1e-4)


def test_a_lag_search_keeps_the_limits_in_the_likelihood():
    rng = np.random.default_rng(0)
    x, u = rng.uniform(0, 3, (2, 100))
    values = rng.normal(2 * x - 1 + 0.6 * (np.roll(u, 2) - 1.5), 0.2)
    frame = pd.DataFrame({"x": x, "u": u, "y": censor_values(values, 1.0)})
    lags = {"model": "linear", "data.time": "row", "data.lags": 3, "correction": "additive"}
    result = fit_model(frame, LINE | lags)
    assert result.lags[0].name == "lag(u, 2)"
    rows = slice(max(window.reach for window in result.lags), None)  # those with a whole history
    expected = minimize(
        lambda p: compute_deviance(p[0] + p[1] * x[rows], p[2], values[rows], 1), [0, 1, 1]
    )
    assert [c.value for c in result.constants.values()] == pytest.approx(expected.x[:2], 1e-3)


def test_with_a_known_sigma_the_interval_follows_the_tobit_profile(line):
    frame, values = line
    estimate = fit_model(frame, LINE | {"data.sigma": 0.5}).constants["b"]

    def compute_profile(slope):
        return minimize(
            lambda a: compute_deviance(a + slope * frame["x"], 0.5, values, 1, 4), 0
        ).fun

    rises = [
        compute_profile(x) - compute_profile(estimate.value)
        for x in (estimate.lower, estimate.upper)
    ]
    assert rises == pytest.approx([stats.chi2.ppf(0.95, 1)] * 2, rel=0.02)


def test_balances_use_the_limits_with_relative_errors():
    t = np.tile(np.arange(1.0, 11), 3)
    logarithms = np.random.default_rng(0).normal(np.log(8) - 0.4 * t, 0.3)
    frame = pd.DataFrame({"t": t, "y": censor_values(np.exp(logarithms), 1.0)}).sort_values("t")
    data = {"data.mechanism": "dy/dt = -k * y\ny(0) = 8", "data.time": "t", "data.start_time": 0}
    overrides = LINE | data | {"data.constants": {"k": 1}, "correction": "ratio", "members": 2}
    expected = minimize(
        lambda p: compute_deviance(np.log(8) - p[0] * t, p[1], logarithms, 0), [0.5, 0.5]
    )
    assert fit_model(frame, overrides).constants["k"].value == pytest.approx(expected.x[0], 1e-3)


def test_the_command_scores_only_measured_rows_and_fits_no_test_limit(line, cli, tmp_path):
    frame = line[0].assign(part=["train", "train", "train", "test"] * 10)
    altered = frame["y"].mask((frame["part"] == "test") & (frame["y"] == "<1.0"), "<-50")
    frame.assign(y=altered).to_csv(tmp_path / "rows.csv", index=False)
    data = [f"data.path={tmp_path / 'rows.csv'}", "data.target=y", "data.mechanism=a+b*x"]
    data += ["data.constants={a: 1, b: 1}", "split=column", "split.column=part"]
    cli("train", "data=table", "model=none", *data, f"out={tmp_path / 'run'}")
    metrics = read_metrics(tmp_path / "run")
    expected = fit_model(frame[frame["part"] == "train"], LINE).constants["b"].value
    assert metrics["constants"]["b"]["value"] == pytest.approx(expected)
    assert metrics["rows"]["test"] == frame["y"][3::4].str[0].str.isdigit().sum()
    assert "as censored" in metrics["verdict"]["text"]
