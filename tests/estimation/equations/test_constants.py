"""The constants of formulas, against closed forms and SciPy."""

import numpy as np
import pandas as pd
import pytest
import torch
from experiments import fit_formula
from scipy.optimize import curve_fit, lsq_linear

from hybridml.data.splits import Folds
from hybridml.errors import InputError
from hybridml.physics.mechanisms.formula import Formula

ARRHENIUS = "A * exp(-E / 8.314 / x)", {"A": 3e9, "E": 75e3}, (300, 400)
WEIR = "c * (x - h) ^ 1.5", {"c": 1.8, "h": 0.1}, (0.11, 0.6)
ANTOINE = "10 ^ (A - B / (x + C))", {"A": 8.07, "B": 1730, "C": 233}, (10, 100)
LINE = "a + b * x", {"a": 5.0, "b": -2.0}, (0, 2)


def make_table(text, truth, span, row_count=60, relative=0.001, additive=0.0):
    rng = np.random.default_rng(0)
    x = rng.uniform(*span, row_count)
    y = Formula(text, {"x": "x"}, truth)({"x": torch.tensor(x)}).numpy()
    y = y * rng.normal(1, relative, row_count) + rng.normal(0, additive, row_count)
    return pd.DataFrame({"x": x, "y": y})


def get_values(fit):
    return list(fit.final.constants.values())


def get_errors(fit):
    return [estimate.standard_error for estimate in fit.estimates.values()]


@pytest.mark.parametrize(
    ("text", "truth", "span", "start", "correction"),
    [
        (*ARRHENIUS, (1, 9e4), "additive"),
        (*ARRHENIUS, (1, 9e5), "additive"),
        (*ARRHENIUS, (1e20, 1), "additive"),
        (*ARRHENIUS, (-1, 0), "ratio"),
        (*WEIR, (1, 0.3), "additive"),
        (*WEIR, (1, 5), "additive"),  # no row is defined at the start
        (*WEIR, (1, 0.3), "ratio"),
        (*ANTOINE, (1, 1, 1), "additive"),
        ("a * x ^ n", {"a": 2e-12, "n": 2.5}, (1e4, 1e6), (1, 1), "additive"),
        ("a + b * log(x - c)", {"a": -3, "b": 2, "c": 4}, (5, 30), (0, 0, 10), "additive"),
    ],
)
def test_poor_starts_reach_the_true_constants(text, truth, span, start, correction):
    starts, frame = dict(zip(truth, start, strict=True)), make_table(text, truth, span)
    fit = fit_formula(text, starts, frame, correction=correction)
    assert fit.final.constants == pytest.approx(truth, rel=0.03)


def test_rows_that_stay_undefined_do_not_move_the_fit():
    frame = make_table("a * sqrt(x)", {"a": 2.0}, (1, 9), row_count=1000)
    frame.loc[:99, "x"] = -1
    fit, expected = (fit_formula("a * sqrt(x)", {"a": 1}, rows) for rows in (frame, frame[100:]))
    assert get_values(fit) + get_errors(fit) == pytest.approx(
        get_values(expected) + get_errors(expected)
    )


def test_of_equal_optima_the_nearest_to_the_start_is_returned():
    frame = make_table("a * a * x", {"a": 3.0}, (1, 9))
    assert get_values(fit_formula("a * a * x", {"a": -1}, frame)) == pytest.approx([-3], rel=1e-3)


def test_a_start_value_is_never_returned_as_a_fitted_value():
    with pytest.raises(InputError, match="no prediction changes with a"):
        fit_formula("x + 0 * a", {"a": 1}, make_table(*LINE))


def test_additive_noise_gives_least_squares_though_the_target_spans_decades():
    text, truth = "h * exp(-((x - m) / w) ^ 2)", {"h": 1.0, "m": 5.0, "w": 1.2}
    frame = make_table(text, truth, (0, 10), relative=0, additive=0.005).abs()

    def predict(x, h, m, w):
        return h * np.exp(-(((x - m) / w) ** 2))

    expected, covariance = curve_fit(predict, frame["x"], frame["y"], [1, 5, 1], xtol=1e-14)
    fit = fit_formula(text, {"h": 2, "m": 4, "w": 2}, frame)
    assert get_values(fit) == pytest.approx(expected, rel=1e-6)
    assert get_errors(fit) == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-4)


@pytest.mark.parametrize(("high", "correction"), [(6, "auto"), (300, "auto"), (1.1, "ratio")])
def test_relative_noise_gives_the_regression_of_the_logarithms(high, correction):
    frame = make_table("a * x ^ n", {"a": 3.0, "n": 2.0}, (1, high), relative=0.05)
    slope, intercept = np.polyfit(np.log(frame["x"]), np.log(frame["y"]), 1)
    fit = fit_formula("a * x ^ n", {"a": 1, "n": 1}, frame, correction=correction)
    assert get_values(fit) == pytest.approx([np.exp(intercept), slope], rel=1e-6)


@pytest.mark.parametrize(("row", "value"), [(3, -9999), (3, 0), (10, 25), (59, 1e7)])
def test_an_outlier_gives_the_fit_without_its_row(row, value):
    text = "a * exp(k * x)"
    frame = make_table(text, {"a": 2.0, "k": 0.5}, (0, 3), relative=0, additive=0.05)
    frame = frame.sort_values("x", ignore_index=True)
    expected = curve_fit(lambda x, a, k: a * np.exp(k * x), *frame.drop(row).to_numpy().T)[0]
    frame.loc[row, "y"] = value
    fit = fit_formula(text, {"a": 1, "k": 1}, frame)
    assert get_values(fit) == pytest.approx(expected, rel=1e-5)
    assert any("ignores 1 of the measurements" in note for note in fit.notes)


def test_bounds_give_bounded_least_squares():
    frame = make_table(*LINE, additive=0.1)
    design = np.c_[np.ones(60), frame["x"]]
    expected = lsq_linear(design, frame["y"], ([-np.inf, -1.5], [np.inf, 3])).x
    constants = {"a": 1, "b": {"start": 1, "low": -1.5, "high": 3}}
    fit = fit_formula(LINE[0], constants, frame, correction="additive")
    assert get_values(fit) == pytest.approx(expected, rel=1e-6)
    assert "The constant b is at its bound." in fit.notes


def test_a_prior_and_a_known_sigma_give_the_gaussian_posterior():
    frame, sigma = make_table(*LINE, additive=0.1), np.linspace(0.05, 0.3, 60)
    design = np.c_[np.ones(60), frame["x"]] / sigma[:, None]
    covariance = np.linalg.inv(design.T @ design + np.diag([0, 1 / 0.03**2]))
    expected = covariance @ (design.T @ (frame["y"] / sigma) + [0, -1.9 / 0.03**2])
    fit = fit_formula(LINE[0], {"a": 1, "b": {"start": -1.9, "prior_sd": 0.03}}, frame, sigma=sigma)
    assert get_values(fit) == pytest.approx(expected, rel=1e-7)
    assert get_errors(fit) == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-7)


def test_the_search_covers_bounds_that_span_decades():
    text, truth = "a * exp(-k * x) + b * exp(-m * x)", {"a": 3.0, "k": 2e3, "b": 1.0, "m": 1e2}
    rate = {"start": 1e-9, "low": 1e-10, "high": 1e10}
    constants = {"a": 1, "k": rate | {"start": 1e9, "low": 1e3}, "b": 1, "m": rate}
    fit = fit_formula(text, constants, make_table(text, truth, (0, 0.005)))
    assert fit.final.constants == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"start": 2, "high": 1}, r"constants\.a: start=2 is outside its bounds"),
        ({"start": 1, "low": 1, "high": 1}, "low=1 is not below high=1"),
        ({"low": 0}, r"constants\.a needs a start"),
        ({"start": 1, "prior_sd": 0}, r"constants\.a\.prior_sd=0"),
        ({"start": 1, "lo": 0}, r"no setting 'data\.constants\.a\.lo'"),
        ("one", r"constants\.a=one"),
    ],
)
def test_a_bad_entry_is_named(entry, message):
    with pytest.raises(InputError, match=message):
        fit_formula("a * x", {"a": entry}, make_table(*LINE))


def test_a_fold_is_fitted_to_its_training_rows():
    frame, folds = make_table(*LINE, additive=0.1), Folds.from_labels(np.arange(60) % 3)
    fit = fit_formula(LINE[0], {"b": 1, "a": 1}, frame, folds)
    for rows, fold in zip(folds.trains, fit.folds, strict=True):
        expected = np.polyfit(frame["x"][rows], frame["y"][rows], 1)
        assert list(fold.constants.values()) == pytest.approx(expected, rel=1e-6)


def test_the_constant_of_an_implicit_equation_is_fitted():
    frame = make_table("(sqrt(1 + 4 * k * x) - 1) / (2 * k)", {"k": 0.7}, (1, 9))
    fit = fit_formula("0 = x - y - k * y^2; guess(y) = x", {"k": 5}, frame)
    assert get_values(fit) == pytest.approx([0.7], rel=0.002)
