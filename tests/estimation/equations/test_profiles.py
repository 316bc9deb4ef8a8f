"""The constants' intervals and correlations, and `data.sigma`, against closed forms and SciPy."""

import numpy as np
import pandas as pd
import pytest
from experiments import fit_formula, fit_runs
from helpers import fit_model
from scipy import optimize, stats

from hybridml import InputError, load

LINE = {"model": "none", "data.mechanism": "b * x + a", "data.constants": {"a": 1, "b": 1}}


def make_line(row_count=8, intercept=0.05):
    rng, x = np.random.default_rng(0), np.linspace(1, 3, row_count)
    sigma = rng.uniform(0.05, 0.5, row_count)
    return pd.DataFrame({"x": x, "y": intercept + 2 * x + rng.normal(0, sigma), "sd": sigma})


def get_interval(estimate):
    return [estimate.lower, estimate.upper]


@pytest.mark.parametrize("intercept", [0.05, 50])
def test_a_line_gets_its_t_intervals(intercept):
    frame = make_line(intercept=intercept)
    estimates = fit_formula("b * x + a", {"a": 1, "b": 1}, frame).estimates
    values, covariance = np.polyfit(frame["x"], frame["y"], 1, cov=True)
    errors = np.sqrt(covariance.diagonal())
    for name, value, error in zip("ba", values, errors, strict=True):
        expected = stats.t.interval(0.95, len(frame) - 2, value, error)
        np.testing.assert_allclose(get_interval(estimates[name]), expected, atol=0.03 * error)
    assert estimates["a"].correlations["b"] == pytest.approx(covariance[0, 1] / errors.prod())


def test_a_pre_exponential_factor_gets_an_asymmetric_interval():
    rng, x = np.random.default_rng(0), np.linspace(320, 340, 8)
    y = 1e8 * np.exp(-6000 / x) + rng.normal(0, 0.1, 8)
    frame = pd.DataFrame({"x": x, "y": y})
    estimate = fit_formula("A * exp(-E / x)", {"A": 1e7, "E": 5e3}, frame).estimates["A"]

    def compute_least_squares(factor):
        def compute_residuals(energy):
            return factor * np.exp(-energy / x) - y

        return optimize.least_squares(compute_residuals, 330 * np.log(factor)).cost

    # The F test for one restriction holds with equality at both limits.
    ratios = [compute_least_squares(value) for value in get_interval(estimate)]
    statistics = (np.array(ratios) / compute_least_squares(estimate.value) - 1) * 6
    np.testing.assert_allclose(statistics, stats.f.ppf(0.95, 1, 6), rtol=0.03)
    assert estimate.upper - estimate.value > 3 * (estimate.value - estimate.lower)


def test_a_constant_that_the_data_do_not_limit_gets_no_interval():
    estimates = fit_formula("a * b * x + c", {"a": 1, "b": 1, "c": 1}, make_line()).estimates
    assert estimates["a"].upper is None and estimates["b"].upper is None
    assert estimates["c"].lower < estimates["c"].value < estimates["c"].upper


def test_persistent_errors_widen_the_interval():
    t, noise = np.linspace(0, 10, 60), np.random.default_rng(0).normal(0, 0.01, 60)
    frame = pd.DataFrame({"run": 0, "t": t, "y": 5 * np.exp(-0.3 * t) + noise + 0.1 * np.sin(t)})
    estimate = fit_runs("dy/dt = -k * y\ny(0) = 5", {"k": 1}, frame).estimates["k"]
    assert estimate.lower < 0.3 < estimate.upper
    assert estimate.upper - estimate.lower > 10 * estimate.standard_error


def test_known_errors_give_weighted_least_squares():
    frame = make_line(12)
    result = fit_model(frame, LINE | {"data.sigma": "sd"})
    weights = 1 / frame["sd"]
    values, covariance = np.polyfit(frame["x"], frame["y"], 1, w=weights, cov="unscaled")
    for name, value, error in zip("ba", values, np.sqrt(covariance.diagonal()), strict=True):
        estimate = result.constants[name]
        assert (estimate.value, estimate.standard_error) == pytest.approx((value, error), rel=1e-6)
        expected = stats.norm.interval(0.95, value, error)
        np.testing.assert_allclose(get_interval(estimate), expected, atol=0.02 * error)
    chi_squared = (((np.polyval(values, frame["x"]) - frame["y"]) * weights) ** 2).sum()
    assert f"χ² is {chi_squared:.4g}, with 10 degrees of freedom." in result.notes


def test_the_saved_model_keeps_the_covariance(tmp_path):
    frame = make_line(12)
    constants = {"b": 1, "a": 1, "c": {"start": -1, "high": -1}}
    overrides = {"data.mechanism": "b * x + a + c * x ^ 2", "data.constants": constants}
    fit_model(frame, LINE | overrides).model.save(tmp_path)
    names, covariance = load(tmp_path).pipeline.physics.get_covariance(corrects=True)
    # With c at its bound, the rest is a line, with 9 degrees of freedom in place of 10.
    expected = np.polyfit(frame["x"], frame["y"] + frame["x"] ** 2, 1, cov=True)[1] * 10 / 9
    assert names == ["b", "a", "c"] and np.isnan(covariance[2]).all()
    np.testing.assert_allclose(covariance[:2, :2], expected, rtol=1e-5)


def test_the_sigma_column_is_no_feature_and_is_converted_to_the_unit_of_the_target():
    frame, overrides = make_line(30), {"model": "gp", "data.units": {"y": "g"}}
    expected = fit_model(frame, LINE | overrides | {"data.sigma": "sd"})
    frame["sd (mg)"] = 1000 * frame.pop("sd")
    actual = fit_model(frame, LINE | overrides | {"data.sigma": {"y": "sd"}})
    assert actual.model.pipeline.inputs.columns == ["x"]
    error = expected.constants["b"].standard_error
    assert actual.constants["b"].standard_error == pytest.approx(error)


def test_balances_take_one_sigma_for_all_rows():
    t = np.linspace(0, 10, 11)
    frame = pd.DataFrame({"t": t, "y": 2 * t + np.random.default_rng(0).normal(0, 0.1, 11)})
    data = {"data.mechanism": "dy/dt = k\ny(0) = 0", "data.constants": {"k": 1}, "data.time": "t"}
    estimate = fit_model(frame, data | {"model": "none", "data.sigma": 0.5}).constants["k"]
    assert estimate.standard_error == pytest.approx(0.5 / np.linalg.norm(t), rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"data.sigma": "zero"}, "'zero' needs a positive number in row"),
        ({"data.sigma": {"x": 1}}, "not in data.target"),
        ({"data.sigma": -1}, "data.sigma"),
        ({"data.sigma": 1, "data.constants": {}}, "data.constants, which is empty"),
    ],
)
def test_a_bad_sigma_is_refused(overrides, cause):
    with pytest.raises(InputError, match=cause):
        fit_model(make_line().assign(zero=0), LINE | overrides)
