"""Suggestions against scikit-learn's Gaussian process, and against known optimal designs."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, make_curved_table
from kinds import KINDS, generate_runs, get_fit
from scipy.integrate import quad
from scipy.spatial.distance import pdist
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from hybridml import InputError
from hybridml.decisions.acquisition import Outlook, compute_log_improvement
from hybridml.decisions.posterior import Evidence, Posterior, Sites
from hybridml.decisions.priors import fit_kernel
from hybridml.stats.matern import Kernel

RANGES = {"a": (1, 3), "b": (1, 3)}
MONOD = {"model": "none", "data.mechanism": "V * a / (K + a)", "data.constants": {"V": 1, "K": 2}}


def measure_peak(frame):
    """The equations of `get_peak_model` have their peak at (2.2, 2.6), and the truth at 2.3."""
    return frame.assign(y=10 - (frame["a"] - 2.3) ** 2 - (frame["b"] - 2.6) ** 2)


@cache
def get_peak_model():
    """Eight rows far from the peak."""
    frame = measure_peak(make_curved_table(8)[["a", "b"]] / 3 + 0.7)
    return fit_model(frame, {"data.mechanism": "10 - (a - 2.2) ** 2 - (b - 2.6) ** 2"}).model


def measure_rates(a, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.01, len(a))
    return pd.DataFrame({"a": a, "y": 2 * a / (1 + a) + noise})


def test_the_posterior_equals_scikit_learns():
    rng, lengths = np.random.default_rng(0), np.array([0.5, 2.0])
    x, new = rng.random((12, 2)), rng.random((1, 4, 2))
    y = np.sin(5 * x[:, 0]) + x[:, 1]
    kernel = 2 * kernels.Matern(lengths, nu=2.5) + kernels.DotProduct(0, "fixed")
    reference = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(x, y)
    evidence = Evidence.create(Kernel(0.01, 2, lengths), x[:9], np.c_[y, x][:9])
    evidence = evidence.extend(x[9:], np.c_[y, x][9:])
    sites = Sites(new, np.zeros((1, 4, 1)), np.ones((1, 4, 1)), new[:, :, None])
    means, covariances = Posterior([evidence]).predict(sites)
    mean, covariance = reference.predict(new[0], return_cov=True)
    np.testing.assert_allclose(means.ravel(), mean, atol=1e-8)
    np.testing.assert_allclose(covariances[0], covariance, atol=1e-8)


def test_the_kernel_finds_the_noise_and_the_irrelevant_input():
    rng = np.random.default_rng(0)
    x = rng.random((80, 2))
    errors = np.sin(8 * x[:, 0]) + rng.normal(0, 0.1, 80)
    kernel = fit_kernel(x, np.arange(2), np.ones((80, 1)), errors)
    assert kernel.noise == pytest.approx(0.01, rel=0.4)
    assert kernel.lengths[1] > 5 * kernel.lengths[0]


@pytest.mark.parametrize("mean", [-20.0, -1.0, 0.0, 3.0])
def test_the_expected_improvement_equals_its_integral(mean):
    expected = quad(lambda x: x * norm.pdf(x, mean, 2), 0, 30, epsabs=0)[0]
    outlook = Outlook(np.array([mean]), np.array([2.0]), np.empty((1, 0)))
    assert compute_log_improvement(outlook, 0)[0] == pytest.approx(np.log(expected), abs=1e-6)


def test_the_equations_guide_eight_rows_out_of_the_domain():
    model = get_peak_model()
    batch = model.suggest(4, maximize="y", vary=RANGES)
    assert measure_peak(batch)["y"].max() > 9.95 and not batch["in_domain"].any()
    assert pdist(batch[["a", "b"]], "chebyshev").min() > 0.04
    pd.testing.assert_frame_equal(batch, model.predict(batch[["a", "b"]]))


def test_a_pending_experiment_counts_as_chosen():
    model, pool = get_fit("gp").model, make_curved_table(50, seed=5)[["a", "b"]]
    pool.index = [f"sample {k}" for k in pool.index]
    batch = model.suggest(4, minimize="y", candidates=pool)
    rest = model.suggest(2, minimize="y", candidates=pool, pending=batch[:2])
    pd.testing.assert_frame_equal(rest, model.predict(pool.loc[batch.index[2:]]))


def test_duplicates_and_measured_rows_are_passed_over():
    measured = make_curved_table(60)
    pool = pd.concat(
        [measured, *[pd.DataFrame({"a": [1.0, 1.1], "b": 1.0})] * 2], ignore_index=True
    )
    batch = get_fit("gp").model.suggest(2, maximize="y", candidates=pool)
    assert sorted(batch["a"]) == [1.0, 1.1]


def test_an_untried_label_comes_first_even_if_no_prediction_reads_it():
    frame = make_curved_table(40).assign(solvent=["water", "ethanol"] * 20)
    noise = np.random.default_rng(0).normal(0, 0.1, 40)
    frame["y"] = 2 * frame["a"] + 5 + np.sin(2 * frame["a"]) + noise
    overrides = {"data.mechanism": "2 * a + 5 + learn(a)", "members": 2, "steps": 10}
    model = fit_model(frame, overrides).model
    assert model.pipeline.inputs.columns == ["a"]
    vary = {"a": (1, 3), "solvent": ["water", "ethanol", "toluene"]}
    batch = model.suggest(maximize="y", vary=vary)
    assert batch["solvent"].item() == "toluene" and batch["b"].item() in frame["b"].tolist()


def test_conditions_hold():
    conditions = ["y <= 11", "a + b == 4"]
    batch = get_fit("gp").model.suggest(3, maximize="y", vary=RANGES, subject_to=conditions)
    assert 10.9 < batch["upper"].max() <= 11
    np.testing.assert_allclose(batch["a"] + batch["b"], 4, rtol=1e-5)


def test_without_an_interval_a_condition_is_likely_to_hold():
    batch = get_peak_model().suggest(2, minimize="y", vary=RANGES, subject_to=["y >= 9"])
    assert batch["upper"].isna().all() and measure_peak(batch)["y"].between(8.9, 9.5).all()


def test_informative_runs_are_d_optimal_and_give_the_expected_errors():
    """On [0, m], Monod's law has its D-optimal points at m and at K m / (2 K + m)."""
    first = measure_rates(np.linspace(2, 5, 30))
    batch = fit_model(first, MONOD).model.suggest(4, vary={"a": (0, 10)})
    assert (np.minimum(abs(batch["a"] - 10), abs(batch["a"] - 10 / 12)) < 0.6).all()
    assert batch["a"].max() == 10 and batch["a"].min() < 1
    refit = fit_model(pd.concat([first, measure_rates(batch["a"].to_numpy(), 1)]), MONOD)
    for name, (now, expected) in batch.attrs["standard_errors"].items():
        assert expected == pytest.approx(refit.constants[name].standard_error, rel=0.15)
        assert expected < 0.8 * now


def test_an_experiment_of_balances_is_a_new_run():
    model = get_fit("balances").model
    batch = model.suggest(2, vary={"a": (1, 2)}, profile=["a"])
    assert batch.groupby("run")["y"].count().tolist() == [1, 1]
    pd.testing.assert_frame_equal(batch, model.predict(batch[["run", "t", "a", "y"]]))
    later = model.suggest(vary={"a": (1, 2)}, profile=["a"], pending=batch)
    assert not later["run"].isin(batch["run"]).any()


def test_the_slopes_of_balances_equal_the_closed_form():
    """y = s + (y(0) − s) exp(−k t) with s = a² / k, and the term is loss = k y."""
    overrides = {"data.mechanism": "loss = k * y\ndy/dt = a ** 2 - loss"}
    model = fit_model(generate_runs(0, 3), KINDS["balances"].overrides | overrides).model
    simulator = model.create_simulator()
    run = simulator.observations.cases.select([0])
    t, k = run.times, simulator.constants["k"] + 1e-20j
    steady = run.columns["a"] ** 2 / k
    y = steady + (run.columns["y"][0] - steady) * np.exp(-k * t)
    slopes = simulator.linearize(run, ["loss"]).slopes[..., 0]
    np.testing.assert_allclose(slopes, np.c_[y, k * y].imag * 1e20, rtol=1e-3, atol=1e-3)


def test_a_suggested_profile_is_near_the_optimum_on_a_limit():
    """dy/dt = a² − 0.3 y: y + a is at most 26.8, with a = 0 up to t = 6 and a ramp from there."""
    run = pd.DataFrame({"t": np.arange(9.0), "y": 15.0})
    arguments = {"vary": {"a": (0, 10)}, "profile": ["a"], "subject_to": ["y <= 18"]}
    batch = get_fit("balances").model.suggest(1, run, maximize="y + a", **arguments)
    assert batch["prediction"].max() < 18 and (batch["prediction"] + batch["a"]).iloc[-1] > 26


def test_a_constant_that_a_learned_term_can_replace_stays_undetermined():
    overrides = {"data.mechanism": "k * a * exp(learn(a, b))", "data.constants": {"k": 1}}
    model = fit_model(make_curved_table(12), overrides | {"model": "learn", "members": 2}).model
    assert np.isnan(model.suggest(vary=RANGES).attrs["standard_errors"]["k"]).all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"count": 0}, "at least 1"),
        ({"vary": None}, "either vary, or else candidates"),
        ({"candidates": make_curved_table(3)}, "either vary, or else candidates"),
        ({"vary": None, "candidates": make_curved_table(3), "count": 4}, "only 3 distinct"),
        ({"frame": make_curved_table(2)}, "should hold one row"),
        ({"pending": pd.DataFrame({"a": [1.0]})}, "pending: .*no column 'b'"),
        ({"pending": pd.DataFrame({"a": [1.0], "b": np.nan})}, "row 0 has no .*'b' is empty"),
        ({"seed": -1}, "seed=-1"),
        ({"maximize": "a"}, "reads no target"),
        ({"subject_to": ["a > 5"]}, "within 'a > 5'"),
        ({"subject_to": ["y > 500"]}, "expected to meet 'y > 500'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        get_peak_model().suggest(**{"maximize": "y", "vary": RANGES} | arguments)
