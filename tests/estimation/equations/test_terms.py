"""Constants and constraints beside `learn`."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from experiments import fit_formula
from scipy.optimize import approx_fprime

from hybridml import HybridRegressor, InputError
from hybridml.data.splits import Folds
from hybridml.estimation.equations.networks import SMOOTHING, compute_ridges
from hybridml.model.unknowns.functions import Argument, Unknown

FOLDS = Folds.from_labels(np.arange(120) % 3)


def make_table(truth, noise=0.002, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0.5, 4, 120), rng.uniform(1, 2, 120)
    return pd.DataFrame({"a": a, "b": b, "y": truth(a, b) + rng.normal(0, noise, 120)})


@pytest.mark.parametrize("start", [1, 0.01])
def test_a_constant_beside_learn_can_change_its_sign(start):
    frame = make_table(lambda a, b: -0.5 * b + 4 + np.sin(a))
    estimate = fit_formula("k * b + learn(a)", {"k": start}, frame, FOLDS).term_estimates["k"]
    assert estimate.value == pytest.approx(-0.5, abs=0.003)
    assert estimate.standard_error == pytest.approx(0.002 / frame["b"].std() / 120**0.5, rel=0.4)


def test_a_constant_that_the_term_absorbs_has_no_standard_error():
    frame = make_table(lambda a, b: 30 * np.exp(-3 / b) * a / (1 + a))
    fit = fit_formula("k * exp(-E / b) * exp(learn(a))", {"k": 10, "E": 2}, frame, FOLDS)
    assert fit.term_estimates["k"].standard_error is None
    energy = fit.term_estimates["E"]
    assert abs(energy.value - 3) < 4 * energy.standard_error < 0.01
    assert not any("cannot tell" in note for note in fit.term_notes)


@pytest.mark.parametrize(("result", "is_confounded"), [("U * V * b", True), ("U + V * b", False)])
def test_terms_that_cannot_be_told_apart_are_named(result, is_confounded):
    text = f"U = exp(learn(a)); V = exp(learn(a)); {result}"
    fit = fit_formula(text, {}, make_table(lambda a, b: b * np.sqrt(a)), members=2)
    assert any("apart (U and V)" in note for note in fit.term_notes) == is_confounded


@pytest.mark.parametrize(
    ("truth", "max_error"),
    [
        (lambda a, b: b * a / (1 + 0.4 * a), 0.003),
        (lambda a, b: b * np.tanh(2 * a), 0.006),  # a plateau
        (lambda a, b: b * (a + 0.5 * np.sin(3 * a)), 0.15),  # the data violate the constraint
    ],
)
def test_the_prediction_rises_though_the_learned_term_falls(truth, max_error):
    frame, new = make_table(truth), make_table(truth, noise=0, seed=1)
    options = {"rising": "a", "members": 2, "model.starts": 1}
    estimator = HybridRegressor(mechanism="a * b * exp(learn(a))", options=options)
    estimator.fit(frame[["a", "b"]], frame["y"])
    assert np.abs(estimator.predict(new[["a", "b"]]) - new["y"]).mean() < max_error
    line = pd.DataFrame({"a": np.linspace(0.01, 30, 3000), "b": 1.5})
    assert np.diff(estimator.predict(line)).min() >= 0


def test_model_none_refuses_learn():
    with pytest.raises(InputError, match="model=none cannot fit learn"):
        fit_formula("b + learn(a)", {}, make_table(np.add), model="none")


def test_the_ridges_give_the_gradient_of_the_exclusive_lasso():
    unknowns = [Unknown([Argument(0, 1, None, -1, 1)] * 3, 1.0, 2)]
    weights = np.random.default_rng(0).normal(size=unknowns[0].weights)

    def compute_penalty(weights):
        slopes = np.hypot(weights[1:].reshape(2, 5)[:, 2:], SMOOTHING)
        products = sum(slopes[:, i] @ slopes[:, j] for i, j in permutations(range(3), 2))
        return 0.3 * (weights @ weights + 2 * products)

    gradient = 2 * compute_ridges(weights, unknowns, 0.3, 2) * weights
    assert gradient == pytest.approx(approx_fprime(weights, compute_penalty), abs=1e-5)


@pytest.mark.parametrize(
    ("values", "is_logarithmic"),
    [(np.linspace(0.001, 1, 50), False), (np.geomspace(0.001, 1, 50), True)],
)
def test_an_argument_takes_the_scale_on_which_it_is_evenly_spread(values, is_logarithmic):
    argument = Argument.fit(values, may_be_logarithmic=True)
    assert (argument.floor is not None) == is_logarithmic
