"""Balances and `learn` combined with the other stages, through `train`, `predict` and a stream."""

import runpy

import numpy as np
import pandas as pd
import pytest
from equation_models import (
    DECAY,
    assert_all_paths_agree,
    evaluate_balances,
    evaluate_formula,
    make_decay_runs,
    solve_decay,
)

from hybridml import HybridRegressor, InputError
from hybridml.files import read_json
from hybridml.reporting.findings import gather_findings
from hybridml.reporting.metrics import compute_metrics

FAST_SEARCH = {"members": 3, "model.units": 4, "model.starts": 1}


def make_static_table(row_count, seed, function, noise=0.01):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(1, 3, (row_count, 3)), columns=["a", "b", "d"])
    return frame.assign(c=function(frame) + rng.normal(0, noise, row_count))


def make_recipe(times, start, **inputs):
    times = np.asarray(times, float)
    starts = np.where(np.arange(len(times)) == 0, start, np.nan)
    return pd.DataFrame({"run": "new", "t": times, "c": starts, **inputs})


@pytest.fixture(scope="module")
def decay_model():
    return evaluate_balances(make_decay_runs(8)).fit.model


@pytest.mark.parametrize("start_time", [0, 2])
def test_a_run_that_is_first_measured_late_starts_at_start_time(start_time, tmp_path):
    frame = make_decay_runs().query("t > 0").assign(t=lambda f: f["t"] + start_time)
    frame["c"] = solve_decay(frame["t"] - start_time, 5, frame["u"])
    text = f"{DECAY}; c(0) = 5"
    with pytest.raises(InputError, match=r"data\.start_time"):
        evaluate_balances(frame, text)
    fit = evaluate_balances(frame, text, **{"data.start_time": start_time}).fit
    assert fit.constants["k"].value == pytest.approx(0.3, rel=1e-4)
    recipe = pd.DataFrame({"run": "new", "t": np.array([-1, 3, 4, 8]) + start_time, "u": 0.5})
    outputs = assert_all_paths_agree(fit.model, recipe, tmp_path)
    expected = [np.nan, *solve_decay(np.array([3, 4, 8]), 5, 0.5)]
    np.testing.assert_allclose(outputs["prediction"], expected, 1e-4)


@pytest.mark.parametrize(
    ("column", "row", "value"),
    [("c", 20, -9999), ("c", 15, -9999), ("c", 20, 5000), ("c", 15, 5000), ("u", 20, -9999)],
)
def test_one_sentinel_or_typo_does_not_move_the_constants(column, row, value):
    frame = make_decay_runs(8)
    frame.loc[row, column] = value  # row 15 is the first of a run
    result = evaluate_balances(frame, split="none")
    assert result.fit.constants["k"].value == pytest.approx(0.3, rel=3e-3)
    assert compute_metrics(result)["validation"]["mae"] < 0.02


def test_a_constant_for_each_run_does_not_leak_into_the_folds():
    frame, count = make_decay_runs(12), 12
    numbers = frame["run"].str[1:].astype(int)
    rates = np.resize([0.1, 0.6], count)[numbers]
    starts = frame.groupby("run")["c"].transform("first")
    frame = frame.assign(c=solve_decay(frame["t"], starts, frame["u"], rates), number=numbers)
    frame["part"] = np.where(numbers < 8, "train", "test")
    rate = " + ".join(f"k{n} * (number == {n})" for n in range(count)).replace("(n", "where(n")
    text = f"dc/dt = u - c * ({rate.replace(')', ', 1, 0)')})"
    constants = {f"k{n}": 0.3 for n in range(count)}
    metrics = compute_metrics(evaluate_balances(frame, text, constants, **{"split.column": "part"}))
    assert metrics["hybrid"]["mae"] > 1
    assert metrics["validation"]["mae"] == pytest.approx(metrics["hybrid"]["mae"], rel=0.3)


def test_the_saved_models_constants_are_printed_and_stored_first(cli, tmp_path):
    rng = np.random.default_rng(0)
    T = rng.uniform(320, 380, 80)
    a = (T - 300) / 30 + rng.uniform(-0.6, 0.6, 80)  # correlated, which biases E without learn
    c = np.exp(-5000 * (1 / T - 1 / 350)) * a / (1 + a) * rng.normal(1, 0.005, 80)
    pd.DataFrame({"T": T, "a": a, "c": c}).to_csv("rates.csv", index=False)
    outcome = cli(
        *("train", "data=table", "data.path=rates.csv", "data.target=c", "out=run", "logger=none"),
        "data.mechanism=k * exp(-E * (1 / T - 1 / 350)) * a * exp(learn(a))",
        *("data.constants.k=1", "data.constants.E=4000", "members=3", "model.starts=1"),
    )
    metrics = read_json(tmp_path / "run" / "metrics.json")
    saved, rejected = (metrics[key]["E"]["value"] for key in ("constants", "mechanism_constants"))
    assert saved == pytest.approx(5000, rel=0.01) and rejected != pytest.approx(5000, rel=0.1)
    assert list(metrics).index("constants") < list(metrics).index("mechanism_constants")
    printed = outcome.out.split("E = ")[1].split()[0]
    assert float(printed.replace(",", "")) == pytest.approx(saved, rel=1e-3)


def test_a_stream_omits_a_rejected_term_and_gives_the_same_notes(tmp_path):
    frame = make_static_table(60, 0, lambda f: 2 * f["a"] * f["b"])
    result = evaluate_formula(frame, "U = k * exp(learn(a)); U * a * b", {"k": 1}, **FAST_SEARCH)
    assert not result.fit.model.corrects
    rows = pd.DataFrame({"a": [2, 9, 2, np.nan], "b": [2, 2, 9, 2]})
    outputs = assert_all_paths_agree(result.fit.model, rows, tmp_path)
    np.testing.assert_allclose(outputs["prediction"], 2 * rows["a"] * rows["b"], 1e-3)
    assert (outputs["correction"][:3] == 0).all()
    assert (outputs["note"] != "").tolist() == [False, True, True, True]


def make_lagged_table(row_count, seed):
    frame = make_static_table(row_count, seed, lambda f: 0).assign(t=np.arange(row_count))
    lagged = frame[["a", "b"]].shift(3).bfill()
    frame["c"] += frame["b"] * np.sqrt(lagged["a"]) + 0.3 * (lagged["b"] - 2)
    return frame


def test_learn_reads_the_lags_that_the_report_lists(tmp_path):
    options = {"data.time": "t", "data.lags": 5, **FAST_SEARCH}
    result = evaluate_formula(make_lagged_table(200, 0), "b * learn(a)", {}, **options)
    assert [entry["input"] for entry in gather_findings(result)["lags"]] == ["a"]
    new = make_lagged_table(20, 1)
    outputs = assert_all_paths_agree(result.fit.model, new, tmp_path)
    expected = new["b"] * np.sqrt(new["a"].shift(3))
    assert (outputs["prediction"] - expected)[6:].abs().mean() < 0.06


def test_learn_takes_a_declared_lag(tmp_path):
    text, options = "b * learn(lag(a, 3)) + k * (lag(b, 3) - 2)", {"data.time": "t", **FAST_SEARCH}
    fit = evaluate_formula(make_lagged_table(100, 0), text, {"k": 1}, **options).fit
    assert fit.constants["k"].value == pytest.approx(0.3, abs=0.01)
    new = make_lagged_table(20, 1)
    outputs = assert_all_paths_agree(fit.model, new, tmp_path)
    assert (outputs["prediction"] - new["c"])[3:].abs().mean() < 0.02


def test_an_input_out_of_range_flags_and_widens_the_rest_of_the_run(decay_model, tmp_path):
    usual = make_recipe(range(8), 5, u=0.5)
    recipe = usual.assign(u=np.where(usual["t"] == 2, 4, 0.5))
    outputs = assert_all_paths_agree(decay_model, recipe, tmp_path)
    assert outputs["in_domain"].tolist() == [True] * 2 + [False] * 6
    assert outputs["note"][2:].str.contains("'u' is outside its training range").all()
    widths = [x["upper"] - x["lower"] for x in (outputs, decay_model.predict(usual))]
    assert (widths[0] > 2 * widths[1])[3:].all()


@pytest.mark.parametrize("overrides", [{}, {"bounds.low": 0}])
def test_a_quantity_that_is_never_negative_has_no_negative_limit(overrides):
    frame = make_decay_runs(8, noise=0.1).assign(t=lambda f: 3 * f["t"], u=0.0)
    starts, rng = frame.groupby("run")["c"].transform("first"), np.random.default_rng(0)
    frame["c"] = np.abs(solve_decay(frame["t"], starts, 0) + rng.normal(0, 0.1, len(frame)))
    model = evaluate_balances(frame, "dc/dt = -k * c", **overrides).fit.model
    outputs = model.predict(make_recipe([0, 1, 25, 28], 5))
    assert outputs["lower"][1] > 3 and (outputs["lower"][2:] == 0).all()
    assert (outputs["upper"] > outputs["prediction"] + 0.05).all()


def test_bounds_limit_the_predictions_and_intervals_of_balances(tmp_path):
    model = evaluate_balances(make_decay_runs(), **{"bounds.low": 2, "bounds.high": 9}).fit.model
    outputs = assert_all_paths_agree(model, make_recipe(range(10), 6, u=0.3), tmp_path)
    expected = solve_decay(np.arange(10), 6, 0.3).clip(2)
    np.testing.assert_allclose(outputs["prediction"], expected, 2e-3)
    assert outputs["lower"].min() == 2


def test_runs_are_not_merged_without_their_group_column(decay_model):
    frame = make_decay_runs(3)
    with pytest.raises(InputError, match="lacks the column 'run'"):
        decay_model.predict(frame.drop(columns="run"))


@pytest.mark.parametrize("as_array", [False, True])
def test_runs_are_not_merged_after_a_fit_with_groups(as_array):
    frame = make_decay_runs(4)
    X, groups = frame.drop(columns="run"), frame["run"].to_numpy() if as_array else frame["run"]
    options = {"data.time": "t", "data.constants": {"k": 1}}
    estimator = HybridRegressor(mechanism=DECAY, options=options).fit(X, frame["c"], groups=groups)
    np.testing.assert_allclose(estimator.predict(X, groups=groups), frame["c"], atol=0.05)
    np.testing.assert_allclose(estimator.predict(X[15:30]), frame["c"][15:30], atol=0.05)
    for table in (X, X.sort_values("t")):
        with pytest.raises(InputError, match="groups="):
            estimator.predict(table)


def test_runs_that_follow_each_other_on_one_clock_are_not_merged():
    frame = make_decay_runs(4)
    groups = frame.pop("run").str[1:].astype(int).to_numpy()
    frame["t"] += 10 * groups
    options = {"data.time": "t", "data.constants": {"k": 1}}
    estimator = HybridRegressor(mechanism=DECAY, options=options).fit(frame, frame["c"], groups)
    np.testing.assert_allclose(estimator.predict(frame[15:30]), frame["c"][15:30], atol=0.05)
    with pytest.raises(InputError, match=r"far more time than any group.*groups="):
        estimator.predict(frame[:30])


def test_a_residual_learner_adds_what_learn_cannot_read(tmp_path):
    def compute_truth(frame):
        return frame["b"] * np.sqrt(frame["a"]) + 0.3 * np.sin(3 * frame["d"])

    table = make_static_table(120, 0, compute_truth)
    model = evaluate_formula(table, "b * learn(a)", {}, model="gp", members=3).fit.model
    new = make_static_table(20, 1, compute_truth, noise=0)
    outputs = assert_all_paths_agree(model, new, tmp_path)
    assert (outputs["prediction"] - new["c"]).abs().mean() < 0.03


@pytest.mark.parametrize("text", [DECAY, "dc/dt = -k * c * exp(learn(c)) + u"])
def test_a_residual_learner_corrects_balances(text, tmp_path):
    def make_biased_runs(run_count, seed):
        frame = make_decay_runs(run_count, seed=seed)
        frame["d"] = np.random.default_rng(seed).uniform(-1, 1, len(frame)) * (frame["t"] > 0)
        return frame.assign(c=frame["c"] + 0.3 * np.sin(2 * frame["d"]))

    result = evaluate_balances(make_biased_runs(16, 0), text, model="gp", members=3, split="none")
    new = make_biased_runs(2, 1)
    outputs = assert_all_paths_agree(result.fit.model, new, tmp_path)
    assert (outputs["prediction"] - new["c"]).abs().mean() < 0.05
    assert (outputs["mechanism"] - new["c"]).abs().mean() > 0.15
    metrics = compute_metrics(result)
    assert metrics["validation"]["mae"] < 0.5 * metrics["mechanism_validation"]["mae"]


def test_learn_in_balances_reads_a_category(tmp_path):
    frame = make_decay_runs(12)
    frame["strain"] = np.where(frame["run"].str[1:].astype(int) % 2, "fast", "slow")
    starts, rates = frame.groupby("run")["c"].transform("first"), {"fast": 0.6, "slow": 0.2}
    frame["c"] += solve_decay(frame["t"], starts, frame["u"], frame["strain"].map(rates))
    frame["c"] -= solve_decay(frame["t"], starts, frame["u"])
    text = "dc/dt = u - k * c * exp(learn(strain))"
    model = evaluate_balances(frame, text, **FAST_SEARCH).fit.model
    recipes = [make_recipe(range(5), 6, u=0.5, strain=x, run=x) for x in (*rates, "unseen")]
    outputs = assert_all_paths_agree(model, pd.concat(recipes, ignore_index=True), tmp_path)
    expected = np.concatenate([solve_decay(np.arange(5), 6, 0.5, k) for k in rates.values()])
    np.testing.assert_allclose(outputs["prediction"][:10], expected, 0.01)
    assert outputs["in_domain"].tolist() == [True] * 10 + [False] * 5
    assert outputs["note"][10:].str.contains("unseen category").all()


def test_balances_read_a_lagged_input(tmp_path):
    def make_delayed_run(seed):
        u, c = np.random.default_rng(seed).uniform(0, 1, 15), [5.0]
        for row in range(14):
            c.append(solve_decay(1, c[-1], u[max(row - 2, 0)]))
        return pd.DataFrame({"run": f"r{seed}", "t": np.arange(15.0), "u": u, "c": c})

    frame = pd.concat(map(make_delayed_run, range(5)), ignore_index=True)
    fit = evaluate_balances(frame, "dc/dt = lag(u, 2) - k * c").fit
    assert fit.constants["k"].value == pytest.approx(0.3, rel=1e-4)
    outputs = assert_all_paths_agree(fit.model, new := make_delayed_run(9), tmp_path)
    np.testing.assert_allclose(outputs["prediction"], new["c"], 1e-4)


def test_a_ratio_gives_balances_a_relative_interval(tmp_path):
    frame = make_decay_runs(12).assign(t=lambda f: 2 * f["t"])
    noise = np.exp(np.random.default_rng(0).normal(0, 0.03, len(frame)) * (frame["t"] > 0))
    frame["c"] = solve_decay(frame["t"], frame.groupby("run")["c"].transform("first"), 0) * noise
    fit = evaluate_balances(frame, "dc/dt = -k * c", correction="ratio").fit
    assert fit.constants["k"].value == pytest.approx(0.3, rel=0.005)
    outputs = assert_all_paths_agree(fit.model, make_recipe([0, 2, 9, 16], 6), tmp_path)
    half_widths = np.log(outputs["upper"] / outputs["lower"])[1:] / 2
    assert half_widths.between(0.03, 0.1).all()


REACTOR = "0 = a - c - b * k * c^2\nguess(c) = a"


def solve_reactor(frame, k=0.7):
    return (np.sqrt(1 + 4 * k * frame["a"] * frame["b"]) - 1) / (2 * k * frame["b"])


@pytest.mark.parametrize("overrides", [{"model": "none"}, {"model": "gp"}])
def test_a_formula_solves_an_implicit_equation_and_names_it_on_failure(overrides, tmp_path):
    table = make_static_table(60, 0, solve_reactor, noise=1e-3).drop(columns="d")
    fit = evaluate_formula(table, REACTOR, {"k": 5}, **overrides).fit
    assert fit.constants["k"].value == pytest.approx(0.7, rel=2e-3)
    rows = pd.DataFrame({"a": [2, -5, 1.5], "b": 2.0})  # the discriminant of the second is negative
    outputs = assert_all_paths_agree(fit.model, rows, tmp_path)
    np.testing.assert_allclose(outputs["prediction"][[0, 2]], solve_reactor(rows.loc[[0, 2]]), 2e-3)
    assert outputs["prediction"].isna().tolist() == [False, True, False]
    assert outputs["note"].tolist() == [
        "",
        "equation 1 (line 1) has no solution near the guess",
        "",
    ]


def test_learn_in_an_implicit_equation_is_limited_by_the_solved_argument(tmp_path):
    table = make_static_table(60, 0, solve_reactor, noise=1e-3).drop(columns="d")
    text = "0 = a - c - b * k * c * exp(learn(c))\nguess(c) = a"
    model = evaluate_formula(table, text, {"k": 1e-3}, **FAST_SEARCH).fit.model
    rows = pd.DataFrame({"a": [2, 5, 3, 30], "b": [2, 6, 6, 1]})
    outputs = assert_all_paths_agree(model, rows, tmp_path)
    np.testing.assert_allclose(outputs["prediction"][:3], solve_reactor(rows[:3]), 0.01)
    assert outputs["in_domain"].tolist() == [True, True, True, False]
    assert outputs["note"].str.contains("a learned term").tolist() == [False, False, False, True]


def test_an_implicit_equation_beside_a_state_fails_only_its_run(tmp_path):
    text = "dc/dt = r - k * c\n0 = r^2 - u\nguess(r) = 1"
    fit = evaluate_balances(make_decay_runs().assign(u=lambda f: f["u"] ** 2), text).fit
    assert fit.constants["k"].value == pytest.approx(0.3, rel=3e-3)
    recipes = make_recipe(range(6), 5, u=[0.25] * 3 + [-1, 0.25, 0.25]), make_recipe(range(6), 5)
    rows = pd.concat([recipes[0], recipes[1].assign(u=0.25, run="other")], ignore_index=True)
    outputs = assert_all_paths_agree(fit.model, rows, tmp_path)
    expected = solve_decay(rows["t"], 5, 0.5).mask(rows.index.isin([4, 5]))
    np.testing.assert_allclose(outputs["prediction"].drop(3), expected.drop(3), 3e-3)
    assert outputs["note"][4:6].str.contains(r"equation 1 \(line 2\) has no solution").all()


def test_a_diverged_run_keeps_its_note_in_later_chunks(tmp_path):
    model = evaluate_balances(make_decay_runs(), f"{DECAY} + where(u > 5, c^2, 0)").fit.model
    outputs = assert_all_paths_agree(model, make_recipe(range(10), 5, u=9), tmp_path)
    assert outputs["note"][1:].str.contains(r"diverge at t = 0\.1").all()


DOSING = """
dc/dt = -k * c
dV/dt = 0
V(0) = 2
V(+) = V + added - sampled
c(+) = (c * V + 20 * added) / (V + added)
"""


def make_dosed_run(seed):
    """Two rows share the time 4, and the first row has a dose."""
    rng, t = np.random.default_rng(seed), np.array([0, 1, 2, 3, 4, 4, 5, 6, 8, 9.0])
    added = np.where(np.isin(np.arange(10), [0, 3, 4, 5]), rng.uniform(0.1, 0.3, 10), np.nan)
    sampled = np.where(np.arange(10) % 3 == 1, 0.1, np.nan)
    states = [(5.0, 2.0)]
    for dose, sample, step in zip(*np.nan_to_num([added, sampled]), np.diff(t), strict=False):
        c, V = states[-1]
        states.append(((c * V + 20 * dose) / (V + dose) * np.exp(-0.3 * step), V + dose - sample))
    c, volume = np.array(states).T
    columns = {"t": t, "added": added, "sampled": sampled, "c": c, "volume": volume}
    return pd.DataFrame({"run": f"r{seed}", **columns})


def test_each_event_is_applied_once_and_a_blank_is_zero(tmp_path):
    fit = evaluate_balances(pd.concat(map(make_dosed_run, range(6)), ignore_index=True), DOSING).fit
    assert fit.constants["k"].value == pytest.approx(0.3, rel=1e-4)
    new = pd.concat(map(make_dosed_run, [2, 3]), ignore_index=True).sort_values("t", kind="stable")
    outputs = assert_all_paths_agree(fit.model, new, tmp_path)
    np.testing.assert_allclose(outputs["prediction"], new["c"], 1e-4)
    np.testing.assert_allclose(outputs["V"], new["volume"], 1e-9)
    assert (outputs["note"] == "").all()


def test_an_event_column_with_text_or_none_at_all_is_an_error():
    model = evaluate_balances(pd.concat(map(make_dosed_run, range(6))), DOSING).fit.model
    new = make_dosed_run(2)
    with pytest.raises(InputError, match="added"):
        model.predict(new.drop(columns="added"))
    with pytest.raises(InputError, match="row 3: 'added' holds 'o,2'"):
        model.predict(new.assign(added=new["added"].astype(object).mask(new["t"] == 3, "o,2")))


def make_corner_table(row_count, seed, shape):
    """The factor beside the formula grows towards a = b = 3, where there are no rows."""
    frame = make_static_table(row_count, seed, lambda f: f["d"] * (1 + f["a"] * f["b"] / 5))
    return frame.query({"corner": "a < 1.8 or b < 1.8", "band": "abs(a + b - 4) < 0.3"}[shape])


@pytest.mark.parametrize("shape", ["corner", "band"])
def test_a_learned_term_fades_in_an_empty_region_of_its_arguments(shape, cli, tmp_path):
    text = "k * d * exp(learn(a, b))"
    table = make_corner_table(300, 0, shape)
    model = evaluate_formula(table, text, {"k": 1}, **FAST_SEARCH).fit.model
    new = model.predict(make_corner_table(400, 1, shape))
    assert (new["prediction"] - new["c"]).abs().mean() < 0.02 and new["in_domain"].mean() > 0.95
    rows = pd.DataFrame({"a": [1.1, 2.9], "b": [2.8, 2.9], "d": 2.0})
    outputs = assert_all_paths_agree(model, rows, tmp_path)
    assert outputs["in_domain"].tolist() == [True, False]
    assert abs(outputs["correction"][1]) < 0.2  # unfaded, it would be 2
    assert "the arguments of learn(a, b) are far from" in outputs["note"][1]

    assert cli("export", "run=model", "output=exported.py").code == 0
    exported = runpy.run_path("exported.py")["answer"](**rows.iloc[1])
    assert exported["prediction"] == pytest.approx(outputs["prediction"][1], rel=1e-9)
    assert not exported["in_domain"]


def test_a_learned_rate_fades_and_flags_a_run_in_an_empty_region(tmp_path):
    def make_run(seed):
        """The rows have a < 1.8 or b < 1.8."""
        inputs = make_corner_table(40, seed, "corner")[["a", "b"]][:15].reset_index(drop=True)
        steps = 0.1 * (1 + inputs["a"] * inputs["b"] / 5).shift(fill_value=0)
        return inputs.assign(run=f"r{seed}", t=np.arange(15) / 10, c=5 + steps.cumsum())

    frame = pd.concat(map(make_run, range(20)), ignore_index=True)
    fit = evaluate_balances(frame, "dc/dt = k * exp(learn(a, b))", **FAST_SEARCH).fit
    recipe = make_recipe(np.arange(4) / 10, 5, a=[1.1, 2.9, 1.1, 1.1], b=2.9)
    outputs = assert_all_paths_agree(fit.model, recipe, tmp_path)
    assert outputs["in_domain"].tolist() == [True, False, False, False]
    assert "learn(a, b) are far from" in outputs["note"][3]
    rates, bare_rate = 10 * outputs["prediction"].diff(), fit.mechanism_constants["k"].value
    assert rates[1] == pytest.approx(1 + 1.1 * 2.9 / 5, rel=0.01)
    assert rates[2] < bare_rate + 0.3  # the truth, and the unfaded term, exceed it by 1
