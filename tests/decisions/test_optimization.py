"""Optima against closed forms and against a grid of `predict`."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, make_curved_table
from kinds import KINDS, generate_runs, get_fit

from hybridml import InputError
from hybridml.decisions.goal import Request
from hybridml.decisions.optimization import optimize
from hybridml.decisions.summary import summarize
from hybridml.tables.table import Table

RANGES = {"a": (1, 3), "b": (1, 3)}
BLANK_LIMIT = pd.DataFrame({"solvent": ["water"], "limit": np.nan})
OFFSETS = {"water": 0.0, "ethanol": 1.0, "toluene": 0.5}


@cache
def get_bowl_model():
    """y = 10 − (a − b)² − (b − 2)², with little noise."""
    frame = make_curved_table(40)
    noise = np.random.default_rng(0).normal(0, 1e-3, len(frame))
    frame["y"] = 10 - (frame["a"] - frame["b"]) ** 2 - (frame["b"] - 2) ** 2 + noise
    mechanism = "gap = a - b; top - gap ** 2 - (b - 2) ** 2"
    overrides = {"model": "none", "data.mechanism": mechanism, "data.constants": {"top": 1}}
    return fit_model(frame, overrides).model


@cache
def get_solvent_model():
    frame = make_curved_table(45).assign(solvent=[*OFFSETS] * 15)
    frame["y"] = frame["solvent"].map(OFFSETS) - (frame["a"] - 2) ** 2
    return fit_model(frame.drop(columns="b"), {"data.mechanism": None, "members": 3}).model


def test_each_row_gets_its_own_optimum_and_keeps_its_other_cells():
    cases = pd.DataFrame({"b": [1.5, 2.5], "price": [1.0, -1.0]}, index=["x", "x"])
    best = get_bowl_model().optimize(cases, maximize="y - price * a / 2", vary={"a": (1, 3)})
    np.testing.assert_allclose(best["a"], [1.25, 2.75], atol=1e-3)
    pd.testing.assert_frame_equal(best, get_bowl_model().predict(cases.assign(a=best["a"].array)))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("gap >= 0.5", [2.5, 2]),
        ("a + b == 3", [1.4, 1.6]),
        ("1 <= b <= 1.5", [1.5, 1.5]),
        ("b < 1.2 or b > 2.4", [2.4, 2.4]),
    ],
)
def test_a_condition_on_inputs_or_terms_binds(condition, expected):
    best = get_bowl_model().optimize(maximize="y", vary=RANGES, subject_to=[condition])
    np.testing.assert_allclose(best[["a", "b"]].iloc[0], expected, atol=2e-3)


@pytest.mark.parametrize("side", ["both", "upper"])
def test_a_condition_on_a_target_holds_at_the_unfavourable_end(side):
    model = get_fit("gp").model.with_options(side=side)
    arguments = {"vary": {"a": (1, 3)}, "subject_to": "y >= 10", "minimize": "a"}
    best = model.optimize(pd.DataFrame({"b": [2.0]}), **arguments)[["a", "b"]]
    lower = model.predict(best, side="lower" if side == "upper" else side)["lower"].item()
    assert 10 <= lower < 10.001


@pytest.mark.parametrize("name", ["gp", "trees"])
def test_no_grid_point_in_the_domain_is_better(name):
    model, axis = get_fit(name).model, np.linspace(0, 5, 60)
    grid = model.predict(pd.DataFrame({"a": axis.repeat(60), "b": np.tile(axis, 60)}))
    grid = grid[grid["in_domain"] & (grid["upper"] <= 11)]
    arguments = {"maximize": "y - b", "vary": {"a": (0, 5), "b": (0, 5)}, "subject_to": ["y <= 11"]}
    best = model.optimize(**arguments).iloc[0]
    assert best["in_domain"] and best["upper"] <= 11
    assert best["prediction"] - best["b"] >= (grid["prediction"] - grid["b"]).max() - 1e-3


def test_only_extrapolate_leaves_the_domain():
    model, arguments = get_fit("constants").model, {"maximize": "y", "vary": {"a": (0, 50)}}
    inside, outside = (model.optimize(**arguments, extrapolate=x).iloc[0] for x in (False, True))
    assert inside["in_domain"] and 3 < inside["a"] < 3.11
    assert not outside["in_domain"] and outside["a"] == 50


@pytest.mark.parametrize(
    ("objective", "expected"), [("y", "ethanol"), ('y - 2 * (solvent == "ethanol")', "toluene")]
)
def test_labels_are_chosen_with_ranges(objective, expected):
    vary = {"a": (1, 3), "solvent": [*OFFSETS]}
    best = get_solvent_model().optimize(maximize=objective, vary=vary).iloc[0]
    assert best["solvent"] == expected and best["a"] == pytest.approx(2, abs=0.05)


def test_units_are_converted_and_data_where_is_a_condition():
    frame = make_curved_table(40).rename(columns={"a": "T (°C)"})
    overrides = {"model": "linear", "data.mechanism": None, "data.where": "b > 1.5", "members": 3}
    best = fit_model(frame, overrides).model.optimize(
        pd.DataFrame({"T (K)": [275.0]}),
        minimize="y",
        vary={"T": (0, 3), "b": (0, 3)},
        subject_to=["T - b == 0.25"],
        extrapolate=True,
    )
    np.testing.assert_allclose(best[["T (K)", "b"]].iloc[0], [273.15 + 1.75, 1.5], atol=1e-3)
    assert best["prediction"].notna().all()


def test_an_input_that_the_table_lacks_does_not_replace_its_time():
    overrides = KINDS["balances"].overrides | {"data.mechanism": "dy/dt = T ** 2 - k * y"}
    model = fit_model(generate_runs(0, 3).rename(columns={"a": "T"}), overrides).model
    best = model.optimize(
        pd.DataFrame({"t": [0, 1], "y": 16}), maximize="y", vary={"T": (1, 2)}, extrapolate=True
    )
    assert best["t"].tolist() == [0, 1] and best["T"].tolist() == [2, 2]


def test_a_profile_follows_its_limit():
    """dy/dt = a² − 0.3 y: the least final y is at the limit, which holds on every row."""
    run = pd.DataFrame({"t": np.arange(6.0), "y": [16.0, *[np.nan] * 5]})
    best = get_fit("balances").model.optimize(
        run, minimize="y", vary={"a": (1, 2)}, profile=["a"], subject_to=["y >= 8"]
    )
    assert (best["lower"] >= 8).all() and best["lower"].iloc[-1] < 8.01
    assert best["a"].iloc[-1] == best["a"].iloc[-2]


@pytest.mark.parametrize(("row_count", "high"), [(9, 2.5), (9, 500), (120, 2.5)])
def test_a_profile_reaches_the_edge_of_the_domain_within_a_wider_range(row_count, high):
    """The most y − 5 a at the end needs a at its upper limit, and then at its lower one."""
    run = pd.DataFrame({"t": np.linspace(0, 8, row_count), "a": 1.5, "y": 16.0})
    model, arguments = get_fit("balances").model, {"vary": {"a": (0, high)}, "profile": ["a"]}
    best = model.optimize(run, maximize="y - 5 * a", **arguments)
    np.testing.assert_allclose(best["a"].iloc[:-3], 2.05, atol=1e-3)
    assert best["a"].iloc[-1] == pytest.approx(0.95, abs=1e-3) and best["in_domain"].all()


def test_cases_that_differ_in_the_varied_inputs_alone_share_their_optimum():
    cases = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [1.5, 2.5, 1.5]})
    best = get_bowl_model().optimize(cases, maximize="y", vary={"a": (1, 3)})
    np.testing.assert_allclose(best["a"], cases["b"], atol=1e-3)
    assert best["a"][0] == best["a"][2]


def test_a_start_value_is_chosen_for_the_first_row():
    run = pd.DataFrame({"t": [0.0, 2.0], "a": 1.5})
    best = get_fit("balances").model.optimize(run, minimize="(y - 12) ** 2", vary={"y": (14, 18)})
    steady = 1.5**2 / 0.3
    assert best["y"].iloc[0] == pytest.approx(steady + (12 - steady) * np.exp(0.6), abs=0.05)
    assert np.isnan(best["y"].iloc[1])


def test_a_model_with_lags_is_at_its_steady_state():
    cases = pd.DataFrame({"b": [1.5, 2.5]})
    best = get_fit("lags").model.optimize(cases, minimize="(y - 9) ** 2", vary={"a": (1, 3)})
    np.testing.assert_allclose(5 + 2 * best["a"] + np.sin(2 * best["b"]), 9, atol=0.05)


def test_the_gain_is_within_its_uncertainty_of_the_truth():
    cases = make_curved_table(5, seed=3, noise=0)
    request = Request("y", None, {"a": (1, 3)}, (), (), False)
    result = optimize(get_fit("gp").model.create_simulator(), request, Table.from_frame(cases))
    best, own, uncertainties = summarize(result)
    a = result.table.cells["a"]
    truth = 2 * a + 5 + np.sin(2 * a) + 0.5 * cases["b"] - cases["y"]
    assert (abs(best.values - own.values - truth) < uncertainties).all()
    assert uncertainties.max() < 0.3


def test_an_infeasible_case_is_left_out_with_a_warning():
    cases = pd.DataFrame({"b": [2.0, 2.9, np.nan, 9.0]})
    with pytest.warns(UserWarning) as caught:
        best = get_bowl_model().optimize(
            cases, maximize="a", vary={"a": (1, 3)}, subject_to="y > 9.5"
        )
    assert best.index.tolist() == [0]
    causes = ["row 1: no setting in the domain meets 'y > 9.5'", "'b' is empty", "range of 'b'"]
    assert all(cause in str(w.message) for cause, w in zip(causes, caught, strict=True))


def test_a_model_saved_without_observations_is_still_optimised():
    model = replace(get_bowl_model(), observations=None)
    best = model.optimize(pd.DataFrame({"b": [2.0]}), maximize="y", vary={"a": (1, 3)})
    assert best["a"].item() == pytest.approx(2, abs=1e-3)
    with pytest.raises(InputError, match="train it again"):
        model.suggest(vary=RANGES)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"maximize": None}, "give an objective"),
        ({"minimize": "y"}, "not both"),
        ({"maximize": "yy"}, "'yy' is no input, target or named term"),
        ({"maximize": "3"}, "should read an input"),
        ({"maximize": "y +"}, "cannot read the formula"),
        ({"maximize": "lag(a, 1)"}, "belong in data.mechanism"),
        ({"maximize": "solvent"}, "holds labels"),
        ({"vary": {}}, "vary must name"),
        ({"vary": {"y": (0, 1)}}, "'y' is not among the model's inputs"),
        ({"vary": {"a": (3, 1)}}, "low end"),
        ({"vary": {"a": (1, np.inf)}}, "finite"),
        ({"vary": {"a": 2}}, "should be a range"),
        ({"vary": {"a": ("low", "high")}}, "range of numbers"),
        ({"vary": {"solvent": ["water", "watr"]}}, "label 'watr'"),
        ({"profile": ["a"]}, "only balances"),
        ({"subject_to": ['solvent != "watr"']}, "no label 'watr'"),
        ({"subject_to": ["solvent != water"]}, "label in quotation marks"),
        ({"frame": BLANK_LIMIT, "subject_to": ["y < limit"]}, "'y < limit' has no value"),
        ({"subject_to": ["y"]}, "should be a condition"),
        ({"subject_to": ["y == 1"]}, "cannot meet an equality"),
        ({"subject_to": ["y > 50"]}, "meets 'y > 50'"),
        ({"frame": pd.DataFrame({"a": [1.0]})}, "no column 'solvent'"),
        ({"frame": pd.DataFrame({"solvent": []})}, "no rows"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        get_solvent_model().optimize(**{"maximize": "y", "vary": {"a": (1, 3)}} | arguments)


def test_a_condition_needs_an_interval():
    model = get_bowl_model().with_options(level=0.999)
    with pytest.raises(InputError, match="lower the level"):
        model.optimize(maximize="a", vary=RANGES, subject_to=["y > 9"])
