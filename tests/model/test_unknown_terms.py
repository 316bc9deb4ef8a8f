"""Unknown terms inside a formula, on an exchanger whose true coefficient is known."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import hybridml
from hybridml import HybridRegressor, InputError
from hybridml.cli import export, train
from hybridml.files import read_json

EXCHANGER = """
U = U0 * exp(learn(flow))
hot = 4.18 * flow
ntu = U * area / hot
ratio = hot / 30
decay = exp(-ntu * (1 - ratio))
duty = (1 - decay) / (1 - ratio * decay) * hot * approach
"""


def compute_coefficient(flow):
    return 1 / (1 / (1.5 * flow**0.8) + 0.3)


def make_exchanger_table(row_count=160, seed=0, noise=0.01, U=compute_coefficient, **fixed):
    rng = np.random.default_rng(seed)
    spans = {"flow": (0.5, 4), "area": (2, 5), "approach": (30, 70)}
    frame = pd.DataFrame({k: rng.uniform(*span, row_count) for k, span in spans.items()}).assign(
        **fixed
    )
    hot = 4.18 * frame["flow"]
    decay = np.exp(-U(frame["flow"]) * frame["area"] / hot * (1 - hot / 30))
    duty = (1 - decay) / (1 - hot / 30 * decay) * hot * frame["approach"]
    return frame.assign(duty=duty * rng.normal(1, noise, row_count))


def fit_estimator(frame, mechanism=EXCHANGER, constants=None, options=(), **arguments):
    options = {"data.constants": {"U0": 1} if constants is None else constants, **dict(options)}
    estimator = HybridRegressor(mechanism=mechanism, options=options, **arguments)
    return estimator.fit(frame.drop(columns="duty"), frame["duty"])


@pytest.fixture(scope="module")
def model():
    return fit_estimator(make_exchanger_table()).model_


def test_the_learned_term_matches_the_truth_and_extrapolates_to_twice_the_area(model):
    new = make_exchanger_table(200, seed=1, noise=0, area=10.0).query("0.6 < flow < 3.9")
    outputs = model.predict(new)
    assert (outputs["U"] / compute_coefficient(new["flow"]) - 1).abs().max() < 0.02
    assert (outputs["prediction"] / new["duty"] - 1).abs().mean() < 0.005
    assert outputs["in_domain"].all()
    assert outputs["note"].str.startswith("the equations extrapolate: 'area'").all()


def test_far_from_its_data_the_learned_term_is_zero(model):
    outputs = model.predict(make_exchanger_table(3, flow=30.0))
    assert outputs["prediction"].to_numpy() == pytest.approx(outputs["mechanism"], rel=1e-12)
    assert not outputs["in_domain"].any()
    assert outputs["note"].str.startswith("a learned term extrapolates; 'flow' is outside").all()


def test_derivatives_agree_with_finite_differences(model):
    rows = make_exchanger_table(4, seed=2).assign(flow=[1, 2, 3.5, 4.8])
    for name, slopes in model.derivatives(rows).items():
        up, down = (model.predict(rows.assign(**{name: rows[name] + h})) for h in (1e-6, -1e-6))
        np.testing.assert_allclose(slopes, (up["prediction"] - down["prediction"]) / 2e-6, 1e-5)


def test_no_gain_is_claimed_where_the_formula_is_right():
    estimator = fit_estimator(make_exchanger_table(U=lambda flow: 1.7))
    assert not estimator.gain_.clear
    outputs = estimator.model_.predict(make_exchanger_table(5))
    assert outputs["U"].to_numpy() == pytest.approx(estimator.constants_["U0"].value)
    assert (outputs["correction"] == 0).all()


def test_several_unknowns_at_any_scale_need_no_scaling():
    def make_table(seed):
        rng = np.random.default_rng(seed)
        Re, x, w = 10 ** rng.uniform(3, 7, 150), rng.uniform(1, 2, 150), rng.uniform(1, 3, 150)
        duty = 1e-9 * (w * np.log10(Re) ** 2 + 9 * np.sin(4 * x))
        return pd.DataFrame({"half": Re / 2, "x": 1e-6 * x, "w": w, "duty": duty})

    text = "a = learn(Re); Re = 2 * half; w * a + learn(x)"
    estimator, new = fit_estimator(make_table(0), text, {}), make_table(1)
    error = estimator.predict(new.drop(columns="duty")) - new["duty"]
    assert error.abs().mean() < 0.002 * new["duty"].std()


def test_a_constraint_holds_everywhere_though_the_data_violate_it():
    frame = make_exchanger_table(100).assign(
        duty=lambda f: f["area"] * (f["flow"] + np.sin(3 * f["flow"]))
    )
    text, line = "area / (U0 * exp(learn(flow)))", make_exchanger_table(400, area=3.0)
    line["flow"] = np.linspace(-20, 30, 400)
    free, rising = (
        fit_estimator(frame, text, options=options).model_.predict(line)["prediction"]
        for options in ({}, {"rising": "flow"})
    )
    assert free[line["flow"].between(0.5, 4)].diff().min() < -0.1
    assert rising.diff().min() >= 0
    assert rising.iloc[-1] - rising.iloc[0] > 5


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("U = U0 * learn(flow)\nU * aera", {}, r"line 2 .*'aera'.*area"),
        ("a = U0 * b\nb = a + learn(flow)\nb", {}, r"line \d.*circular"),
        ("U0 * flow + learn(2)", {}, "read no column"),
        (EXCHANGER, {"options": {"falling": "area"}}, "runs against rising or falling in area"),
        ("U0 + (area - 3) * learn(flow)", {"options": {"rising": "flow"}}, "one way on all rows"),
        ("U0 * flow", {"model": "learn"}, "needs learn"),
        ("U0 * flow", {"features": ["learn(flow)"]}, "belongs in data.mechanism"),
    ],
)
def test_invalid_equations_raise_an_input_error(text, arguments, message):
    with pytest.raises(InputError, match=message):
        fit_estimator(make_exchanger_table(30), text, **arguments)


def test_the_commands_train_report_and_export(tmp_path):
    table, out = make_exchanger_table(80), tmp_path / "run"
    table.to_csv(tmp_path / "t.csv", index=False)
    data = [f"data.path={tmp_path / 't.csv'}", "data.target=duty", f"data.mechanism={EXCHANGER}"]
    assert train.main(["data=table", *data, "data.constants.U0=1", f"out={out}"]) == 0
    (curve,) = read_json(out / "findings.json")["learned"]
    x, mean = np.array(curve["x"]), np.mean(curve["members"], 0)
    np.testing.assert_allclose(
        mean[(x > 1) & (x < 3.5)], compute_coefficient(x[(x > 1) & (x < 3.5)]), 0.03
    )
    assert 'alt="U against flow"' in (out / "report.html").read_text()

    assert export.main([f"run={out}", f"output={tmp_path / 'm.onnx'}"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    feeds = {node.name: table[node.name].to_numpy() for node in session.get_inputs()}
    expected = hybridml.load(out).predict(table)["prediction"]
    np.testing.assert_allclose(session.run(["prediction"], feeds)[0], expected, 1e-6)


def test_a_constant_may_act_only_beside_a_learned_term():
    frame = make_exchanger_table(60).assign(duty=lambda f: f["area"] * np.sin(f["flow"]))
    outputs = fit_estimator(frame, "U0 * area * learn(flow)").predict(frame.drop(columns="duty"))
    np.testing.assert_allclose(outputs, frame["duty"], atol=0.01)


def test_the_term_named_after_the_target_is_the_result():
    frame = make_exchanger_table(40)
    outputs = fit_estimator(frame, EXCHANGER + "cooling = duty / hot").predict(
        frame.drop(columns="duty")
    )
    np.testing.assert_allclose(outputs, frame["duty"], rtol=0.05)
