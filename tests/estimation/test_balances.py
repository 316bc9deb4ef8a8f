"""Balances from table to saved model, on synthetic systems whose truth is known."""

import html
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from equation_models import DECAY, FAST_TERMS, evaluate_balances, make_decay_runs
from scipy.integrate import quad, solve_ivp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hybridml
from hybridml import HybridRegressor, InputError
from hybridml.cli import export, predict, train
from hybridml.data.balances.reactor import fed_batch_runs
from hybridml.estimation.equations.objective import Likelihood
from hybridml.files import read_json
from hybridml.reporting.metrics import compute_metrics
from hybridml.reporting.recommendation import build_recommendation

SCALED_DECAY = "dc/dt = -k * c * exp(learn(c)) + u"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("reactor") / "run"
    assert train.main(["data=reactor", f"out={out}"]) == 0
    return out


@pytest.fixture(scope="module")
def reactor(run_directory):
    return hybridml.load(run_directory)


def test_the_reactor_has_a_tenth_of_the_error_of_its_equations(run_directory, reactor):
    assert read_json(run_directory / "metrics.json")["verdict"]["better"]
    new = fed_batch_runs(10, noise=0, seed=1)
    outputs = reactor.predict(new)
    inside = outputs[outputs["X_in_domain"]]
    assert len(inside) > 0.7 * len(new)
    for target in "XS":
        errors = inside[[f"{target}_prediction", f"{target}_mechanism"]].sub(inside[target], axis=0)
        model_rmse, baseline_rmse = np.sqrt((errors**2).mean())
        assert model_rmse < baseline_rmse / 10
    volume = 1.5 + (new["feed"].shift() * new["t"].diff())[new["t"] > 0].groupby(new["batch"]).sum()
    np.testing.assert_allclose(outputs.groupby("batch")["V"].last(), volume, 1e-7)
    assert (outputs["mu"] > -1e-9).all()


def test_intervals_cover_new_runs_and_are_narrow(reactor):
    outputs = reactor.predict(fed_batch_runs(20, seed=2)).query("t > 0")
    for target in "XS":
        rows = outputs[outputs[target].notna() & outputs[f"{target}_in_domain"]]
        lower, upper = rows[f"{target}_lower"], rows[f"{target}_upper"]
        assert rows[target].between(lower, upper).mean() > 0.9
        # With 12 training runs, a 90% interval for a new run aims at 0.9 · 13/12 of the rows.
        constant_width = 2 * (rows[f"{target}_prediction"] - rows[target]).abs().quantile(0.975)
        assert (upper - lower).median() < 2 * constant_width


def test_a_prediction_depends_only_on_earlier_rows_of_its_run(reactor):
    new = fed_batch_runs(3, seed=3)
    expected = reactor.predict(new).drop(columns=new.columns)
    recipe = new.assign(X=new["X"].where(new["t"] == 0), S=new["S"].where(new["t"] == 0))
    alone = recipe.query("batch == 'B02' and t < 9").drop(columns="batch")
    for rows in (recipe, recipe.sample(frac=1, random_state=0), recipe[::-1], alone):
        pd.testing.assert_frame_equal(
            reactor.predict(rows)[expected.columns], expected.loc[rows.index], check_exact=True
        )


def test_notes_distinguish_inputs_of_the_equations_from_arguments_of_learn(reactor):
    run = fed_batch_runs(1, seed=4).assign(T=32.0, feed=0.005)
    richer = reactor.predict(run.assign(S_in=130.0))
    assert richer["X_in_domain"].all()
    assert richer["X_note"].str.startswith("the equations extrapolate: 'S_in'").all()
    usual, hot = (reactor.predict(run.assign(T=np.where(run.index == 5, T, 32))) for T in (32, 60))
    assert hot["X_in_domain"].tolist() == [True] * 5 + [False] * 16
    assert hot["X_note"][9].startswith("a learned term extrapolates; 'T' is outside its training")
    assert hot["X_note"][9].endswith(f"as of time {run['t'][5]:g} in this run")
    assert (hot["X_upper"] - hot["X_lower"])[9] > 2 * (usual["X_upper"] - usual["X_lower"])[9]


def test_derivatives_agree_with_finite_differences(reactor):
    run = fed_batch_runs(1, seed=5)
    slopes = reactor.derivatives(run)
    for name, h in {"feed": 1e-4, "T": 1e-2, "X": 1e-3}.items():
        up, down = (reactor.predict(run.assign(**{name: run[name] + x})) for x in (h, -h))
        expected = (up["S_prediction"] - down["S_prediction"]) / (2 * h)
        np.testing.assert_allclose(slopes[f"S_{name}"], expected, atol=2e-3 * expected.abs().max())


def test_significance_matches_the_closed_form_sensitivities():
    frame = make_decay_runs(12)
    shares = evaluate_balances(frame).fit.model.significance(frame, draws=100)
    first_rows, decay = frame.groupby("run").first(), np.exp(-0.3 * frame["t"])
    responses = np.array(
        [first_rows["u"].std() * (1 - decay).mean() / 0.3, first_rows["c"].std() * decay.mean()]
    )
    np.testing.assert_allclose(shares[["u", "c"]], 100 * responses / responses.sum(), atol=3)


def test_the_exported_rates_give_the_prediction_in_another_solver(run_directory, reactor, tmp_path):
    for _ in range(2):  # the second export replaces the first
        assert export.main([f"run={run_directory}", f"output={tmp_path / 'm.onnx'}"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    count = len(reactor.pipeline.physics.terms.members)
    inputs = {"feed": 0.01, "T": 30.0, "S_in": 100.0}

    def compute_rates(_, states):
        feeds = dict(zip("XSV", states.reshape(3, count), strict=True))
        feeds |= {name: np.full(count, value) for name, value in inputs.items()}
        outputs = session.run([f"d{state}/dt by member" for state in "XSV"], feeds)
        return np.concatenate([each.diagonal() for each in outputs])

    end = solve_ivp(
        compute_rates, (0, 8), np.repeat([0.5, 10, 1.5], count), rtol=1e-9, atol=1e-9
    ).y[:, -1]
    recipe = pd.DataFrame({"t": [0, 8], "X": [0.5, None], "S": [10, None], **inputs})
    assert reactor.predict(recipe)["X_prediction"][1] == pytest.approx(end[:count].mean(), rel=1e-6)


def test_the_commands_predict_report_and_log(run_directory, reactor, tmp_path):
    new = fed_batch_runs(2, seed=6)
    new.to_csv(tmp_path / "new.csv", index=False)
    files = f"input={tmp_path / 'new.csv'}", f"output={tmp_path / 'out.csv'}"
    for _ in range(2):  # a daily job may replace its own output
        assert predict.main([f"run={run_directory}", *files]) == 0
    written = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(written["S_prediction"], reactor.predict(new)["S_prediction"])

    page = (run_directory / "report.html").read_text()
    assert all(f'alt="{x}"' in page for x in ("mu against S", "mu against T", "X in the run B01"))
    tags = EventAccumulator(str(run_directory / "tensorboard")).Reload().Tags()["scalars"]
    assert {"loss/train", "validation/mae", "test/rmse"} <= set(tags)


def test_unidentifiable_constants_are_named():
    result = evaluate_balances(
        make_decay_runs(), "dc/dt = -a * b * c + g * u", dict.fromkeys("abg", 2)
    )
    assert "cannot tell a and b apart" in compute_metrics(result)["notes"][0]
    assert [e.standard_error is None for e in result.fit.constants.values()] == [True, True, False]


def test_a_wrong_sign_and_a_start_at_zero_are_corrected():
    constants = evaluate_balances(
        make_decay_runs(), "dc/dt = k * c + g * u", {"k": 0.1, "g": 0}
    ).fit.constants
    assert [e.value for e in constants.values()] == pytest.approx([-0.3, 1], rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_no_gain_is_claimed_where_the_equations_are_right(seed):
    result = evaluate_balances(make_decay_runs(8, seed=seed), "dc/dt = -k * c + u + learn(c)")
    assert compute_metrics(result)["verdict"]["better"] is False
    assert (result.outputs["correction"] == 0).all()


def test_a_long_oscillation_is_fitted_from_a_start_out_of_phase():
    t = np.arange(0, 150, 0.25)
    noise = np.random.default_rng(0).normal(0, 0.02, (2, len(t))) * (t > 0)
    frame = pd.DataFrame({"t": t, "c": np.cos(2 * t) + noise[0], "v": noise[1] - 2 * np.sin(2 * t)})
    settings = {"data.group": None, "data.target": ["c", "v"]}
    result = evaluate_balances(frame, "dc/dt = v; dv/dt = -k * c", {"k": 0.5}, **settings)
    assert result.fit.constants["k"].value == pytest.approx(4, rel=1e-3)
    assert compute_metrics(result)["split"] == "time"


def test_each_target_is_weighted_by_the_inverse_of_its_noise():
    frame = make_decay_runs(noise=1e-3)
    frame["rough"] = 1e3 * (1.2 * frame["c"] + np.random.default_rng(0).normal(0, 1, len(frame)))
    frame.loc[frame.index % 3 == 1, "c"] = np.nan
    result = evaluate_balances(
        frame, f"{DECAY}; rough = 1000 * c", **{"data.target": ["rough", "c"]}
    )
    assert result.fit.constants["k"].value == pytest.approx(0.3, rel=1e-3)


def test_dates_are_seconds_and_time_advances_between_rows():
    t = np.array([0, 1, 5, 6, 20, 21, 30, 45, 50, 60.0])
    frame = pd.DataFrame({"t": pd.Timestamp("2024-03-01") + pd.to_timedelta(t, "s"), "c": 1 + t**2})
    result = evaluate_balances(
        frame, "dc/dt = k * t; c(0) = c0", {"k": 1, "c0": 3}, **{"data.group": None}
    )
    assert [e.value for e in result.fit.constants.values()] == pytest.approx([2, 1], rel=1e-5)


def test_test_runs_do_not_affect_the_fit():
    frame = make_decay_runs().assign(part=lambda f: np.where(f["run"] < "r4", "train", "test"))
    changed = frame.assign(c=frame["c"].where((frame["part"] == "train") | (frame["t"] == 0), 99))
    text, split = "dc/dt = u - k * c^2 * exp(learn(c))", {"split.column": "part"}
    one, other = (evaluate_balances(table, text, **split) for table in (frame, changed))
    pd.testing.assert_frame_equal(one.outputs, other.outputs, check_exact=True)
    assert compute_metrics(one)["hybrid"]["rmse"] < 0.2 * compute_metrics(one)["mechanism"]["rmse"]


def test_a_run_that_diverges_or_cannot_start_does_not_affect_other_runs():
    X, y = make_decay_runs().drop(columns="c"), make_decay_runs()["c"]
    options = {"data.time": "t", "data.group": "run", "data.constants": {"k": 1}}
    text = f"{DECAY} + where(u > 5, c^2, 0)"
    estimator = HybridRegressor(mechanism=text, options=options).fit(X, y)
    new = make_decay_runs(3)
    new.loc[new["run"] == "r0", "u"], new.loc[15:29, "c"] = 9, np.nan
    outputs = estimator.model_.predict(new)
    pole = float(re.search(r"diverge at t = ([\d.]+), where the state 'c'", outputs["note"][14])[1])
    assert pole == pytest.approx(quad(lambda c: 1 / (c**2 - 0.3 * c + 9), y[0], np.inf)[0], 1e-3)
    is_predicted = (new["run"] == "r2") | ((new["run"] == "r0") & (new["t"] < pole))
    assert outputs["prediction"].notna().equals(is_predicted)
    assert "cannot start, because it has no value of 'c'" in outputs["note"][20]
    np.testing.assert_array_equal(outputs["prediction"][30:], estimator.predict(new[30:]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dc/dt = -k * c + h\ndh/dt = u", "line 2 .*'h' has no start"),
        ("r = k * c\ndc/dt = flow - r", "line 2 .*'flow' is neither"),
        ("dc/dt = -k * c * T", "line 1 .*'T' is neither"),
        ("dc/dt = a\na = k * b\nb = 2 * a", "line [23] .*circular: [ab] needs [ab] needs"),
        ("dx/dt = -k * x\nx(0) = 1", "no equation gives 'c'"),
        ("dc/dt = -k * c\nh(0) = 1", "line 2 .*'h' has a start, but no line 'dh/dt"),
        ("dc/dt = -k * c\ndc/dt = u", "line 2 .*already defined on line 1"),
        ("dc/dt = -k * c\nc = 3", "line 2 .*'c' is a state"),
        ("dc/dt = -k * c\nr = learn(c)", "line 2 .*no target depends"),
        ("dc/dt = -k * c\nr = (1 +\n", "line 2 "),
        ("dc/dt = -k * lag(c, 1)", r"lag\(c, 1\) reads the target"),
        ("dc/dt = u", "'k' is not in the equations"),
        ("dc/dt = k * log(-c)", "t = 0, where the state 'c'"),
    ],
)
def test_bad_equations_get_the_line_and_the_name(text, message):
    with pytest.raises(InputError, match=message):
        evaluate_balances(make_decay_runs(3), text)


def test_time_must_not_run_backwards():
    frame = make_decay_runs(3)
    frame.loc[20, "t"] = 0.001
    with pytest.raises(InputError, match="backwards in row 20 of the run 'r1'"):
        evaluate_balances(frame)
    with pytest.raises(InputError, match=r"apart with data\.group"):
        evaluate_balances(make_decay_runs(3), **{"data.group": None})


def test_a_unit_in_a_header_is_no_part_of_a_states_name():
    frame = make_decay_runs(3).rename(columns={"c": "c (mol/L)", "t": "t (min)"})
    result = evaluate_balances(frame)
    assert compute_metrics(result)["unit"] == "mol/L"
    seconds = frame.assign(**{"t (s)": 60 * frame["t (min)"]}).drop(columns="t (min)")
    outputs = result.fit.model.predict(seconds)["prediction"]
    np.testing.assert_allclose(outputs, frame["c (mol/L)"], atol=0.05)


def test_the_fit_is_the_same_on_any_number_of_cores(monkeypatch):
    outputs = []
    for cores in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", cores)
        outputs.append(evaluate_balances(make_decay_runs(), SCALED_DECAY, **FAST_TERMS).outputs)
    pd.testing.assert_frame_equal(*outputs, check_exact=True)


def test_a_search_on_a_subsample_reaches_the_same_error(monkeypatch):
    frame, samples, sample = make_decay_runs(run_count=120, noise=0.02), [], Likelihood.subsample
    frame["c"] += frame.groupby("run")["t"].transform(lambda t: 0.05 * np.sin(t * t.iloc[1]))

    def record_sample(objective, cells):
        samples.append((objective, sample(objective, cells)))
        return samples[-1][1]

    monkeypatch.setattr(Likelihood, "subsample", record_sample)
    sampled = compute_metrics(evaluate_balances(frame, SCALED_DECAY, **FAST_TERMS))["validation"][
        "mae"
    ]
    full, part = samples[-1]
    assert 3 * len(part.cells) <= len(full.cells)
    monkeypatch.setattr(Likelihood, "subsample", lambda objective, _cells: objective)
    assert sampled == pytest.approx(
        compute_metrics(evaluate_balances(frame, SCALED_DECAY, **FAST_TERMS))["validation"]["mae"],
        0.01,
    )


def test_the_recommendation_follows_the_verdict_and_then_the_test_runs(run_directory):
    def recommend_with(better=True, learns=True, kind="test", intervals=True, gains=None):
        """`gains` replaces the test rows' relative drop in MAE for X and S."""
        metrics = read_json(run_directory / "metrics.json") | {"learns": learns}
        comparison = read_json(run_directory / "findings.json")["comparison"] | {"kind": kind}
        metrics["verdict"]["better"] = better
        for target in metrics["targets"].values():
            target["intervals"] = target["intervals"] | {"borne_out": True} if intervals else None
        for target, gain in zip(comparison["targets"], gains or [], strict=False):
            target["mae"] = {"hybrid": 2 * (1 - gain), "baseline": 2}
        return build_recommendation(metrics, comparison)

    stored = read_json(run_directory / "findings.json")["comparison"]
    advice = build_recommendation(read_json(run_directory / "metrics.json"), stored).advice
    assert html.escape(advice, quote=False) in (run_directory / "report.html").read_text()
    assert recommend_with().is_confirmed and recommend_with().advice.startswith(
        "Use this model, for"
    )
    assert "in S is 1, against 2" in recommend_with(gains=[0.5, 0.5]).reasons[1]
    assert recommend_with(better=None).advice.startswith("Do not rely")
    assert recommend_with(better=False).advice.startswith("Use the fitted equations alone")
    assert recommend_with(better=None, learns=False, gains=[0, 0]).is_confirmed
    assert recommend_with(kind="out-of-fold").advice.startswith("Test this model on new rows")
    assert "with a margin" in recommend_with(intervals=False).advice
    for gains in ([0.9, -0.5], [5e-5, 5e-5]):
        recommendation = recommend_with(gains=gains)
        assert not recommendation.is_confirmed and "do not confirm" in recommendation.reasons[-1]


def test_the_verdict_on_one_target_has_its_unit():
    result = evaluate_balances(
        make_decay_runs(), SCALED_DECAY, **FAST_TERMS, **{"data.units.c": "g/L"}
    )
    assert " g/L (95%)" in compute_metrics(result)["verdict"]["text"]


def test_a_single_training_run_is_validated_when_another_run_is_the_test():
    metrics = compute_metrics(evaluate_balances(make_decay_runs(2)))
    assert metrics["runs"] == {"train": 1, "test": 1}
    assert metrics["validation"]["mae"] < 0.05 and metrics["intervals"] is not None
