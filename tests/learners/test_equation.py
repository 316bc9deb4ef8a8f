import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import compute_mae, fit_model, make_curved_table
from scipy.integrate import solve_ivp

import hybridml
from hybridml import HybridRegressor
from hybridml.exporters.formats import export
from hybridml.learners.equation.forms import ClosedForm, Factor, join_terms
from hybridml.learners.equation.variables import generate_variables
from hybridml.physics.expressions.formula import Expression

FAST_OVERRIDES = {"model": "equation", "members": 3, "model.max_numbers": 8}
NUMBER_PATTERN = r"(?<![\w.])\d+\.?\d*(?:e[+-]?\d+)?"


def extract_formula(notes):
    (block,) = (note for note in notes if "\n" in note)
    return "\n".join(line.strip() for line in block.splitlines()[1:])


def evaluate_formula(text, frame):
    values = {name: torch.tensor(column.to_numpy(float)) for name, column in frame.items()}
    return Expression(text)(values).numpy()


def make_heat_transfer_table(rows, seed=0):
    """The formula has the Dittus-Boelter exponents, and the truth has others."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        10 ** rng.uniform([4, 0, 0], [5, 1, 1], (rows, 3)), columns=["Re", "Pr", "L"]
    )
    truth = 0.04 * frame["Re"] ** 0.7 * frame["Pr"] ** 0.3
    return frame.assign(y=truth * rng.lognormal(0, 0.005, rows))


def test_a_power_law_is_found_and_the_printed_formula_is_the_model():
    mechanism = {"data.mechanism": "p = Pr^0.4; 0.023 * Re^0.8 * p", "model.max_numbers": 15}
    fit, rows = (
        fit_model(make_heat_transfer_table(150), FAST_OVERRIDES | mechanism),
        make_heat_transfer_table(300, seed=1),
    )
    text, outputs = extract_formula(fit.notes), fit.model.predict(rows)
    assert (outputs["prediction"] / rows["y"] - 1).abs().mean() < 0.006
    assert len(re.findall(NUMBER_PATTERN, text)) <= 3 + 5 and "L" not in text
    in_domain = outputs["in_domain"]
    np.testing.assert_allclose(
        evaluate_formula(text, rows)[in_domain], outputs["prediction"][in_domain], rtol=1e-12
    )


def test_the_correction_reads_a_named_term_of_the_formula(tmp_path):
    frame = make_curved_table(60).eval("y = a / (a + b) + 3 * log(a + b)")
    overrides = {"data.mechanism": "total = a + b; a / total", "model.max_numbers": 3}
    fit = fit_model(frame, FAST_OVERRIDES | overrides | {"correction": "additive"})
    fit.model.save(tmp_path / "model")
    export(model := hybridml.load(tmp_path / "model"), tmp_path / "model.py")  # checks the file
    text = extract_formula(fit.notes)
    assert "3 * log(total)" in text
    np.testing.assert_allclose(model.predict(frame)["prediction"], frame["y"], rtol=1e-6)
    np.testing.assert_allclose(evaluate_formula(text, frame), frame["y"], rtol=1e-6)


def test_the_formula_is_finite_throughout_the_domain_and_the_model_beyond_it():
    rng = np.random.default_rng(0)
    frame = make_curved_table(150).assign(b=np.r_[0, 10 ** rng.uniform(-3, 0, 149)])
    frame["y"] = 2 * frame["a"] + 5 + 1 / (frame["b"] + 0.05)
    fit = fit_model(frame, FAST_OVERRIDES)
    assert compute_mae(fit.model, frame) < 0.02 * frame["y"].std()
    line = pd.DataFrame({"a": 2.0, "b": np.linspace(-0.05, 1.05, 2001) * frame["b"].max()})
    assert np.isfinite(evaluate_formula(extract_formula(fit.notes), line)).all()
    assert np.isfinite(fit.model.predict(1e4 * (line - 0.5))["prediction"]).all()


def test_a_column_mechanism_and_a_derived_feature_are_printed_as_they_were_typed():
    frame = make_curved_table(60).assign(
        design=lambda f: 2 * f["a"], y=lambda f: 2 * f["a"] + f["a"] / f["b"]
    )
    fit = fit_model(
        frame, FAST_OVERRIDES | {"data.mechanism": "design", "data.features": ["a / b"]}
    )
    assert re.fullmatch(
        r"g1 = 1 \* \(a / b\)\nprediction = design . \S+ \+ g1", extract_formula(fit.notes)
    )


def test_a_column_is_written_without_its_unit():
    frame = make_curved_table(60).assign(y=lambda f: 2 * f["a"] + 5 + 3 * f["b"])
    assert "g1 = 3 * b\n" in extract_formula(
        fit_model(frame.rename(columns={"b": "b (kg/h)"}), FAST_OVERRIDES).notes
    )


def test_pure_noise_gets_no_correction():
    frame = make_curved_table(100).assign(
        y=lambda f: 2 * f["a"] + 5 + np.random.default_rng(1).normal(size=100)
    )
    assert not fit_model(frame, FAST_OVERRIDES).model.corrects


def test_monotonicity_constraints_hold_even_against_the_data():
    frame = make_curved_table(150).assign(
        y=lambda f: 2 * f["a"] + 5 + 2 * np.sin(3 * f["a"]) - f["b"] ** 2
    )
    model = fit_model(
        frame, FAST_OVERRIDES | {"rising": ["a"], "falling": ["b"], "always_correct": True}
    ).model
    a, b = np.meshgrid(np.linspace(-2, 6, 161), np.linspace(-2, 6, 161))
    grid = model.predict(pd.DataFrame({"a": a.ravel(), "b": b.ravel()}))["prediction"].to_numpy()
    assert np.diff(grid.reshape(a.shape), axis=1).min() > -1e-9
    assert np.diff(grid.reshape(a.shape), axis=0).max() < 1e-9
    assert compute_mae(model, frame) < 1.2


def test_a_forms_text_and_jacobian_agree_with_its_values():
    rng = np.random.default_rng(0)
    x = np.c_[rng.uniform(1, 9, 50), rng.normal(1000, 2, 50), rng.exponential(size=50) ** 3]
    lower_bounds = [0.5, 990, -0.01]
    variables = [
        v for k in range(3) for v in generate_variables(k, "pqr"[k], x[:, k], lower_bounds[k])
    ]
    assert [v.text for v in variables] == ["p", "log(p)", "(q - 1000)", "r", "log(r + 0.011)"]
    terms = (
        (Factor("plain", (1,)), Factor("power", (0, 4, 2))),
        (Factor("line", (2,)), Factor("step", (1, 3)), Factor("bump", (0,))),
    )
    form = ClosedForm(variables, terms, rng.normal(0, 0.5, 12))
    z = np.array([variable.standardise(x) for variable in variables])
    values, jacobian, _ = form.evaluate(z)
    text = join_terms(form.format_terms(1.0, 17))
    np.testing.assert_allclose(
        evaluate_formula(text, pd.DataFrame(x, columns=[*"pqr"])), values, rtol=1e-9
    )
    perturbed_forms = [
        replace(form, parameters=form.parameters + step) for step in 1e-7 * np.eye(12)
    ]
    differences = [(other.evaluate(z)[0] - values) / 1e-7 for other in perturbed_forms]
    np.testing.assert_allclose(differences, jacobian, rtol=1e-4, atol=1e-5)
    assert (
        form.remove_parameter(3).terms[0][1].variables == (0, 2)
        and form.remove_parameter(1).terms == terms[1:]
    )


def test_a_learned_term_becomes_a_formula_that_is_saved_and_reported(cli):
    frame = make_heat_transfer_table(100).drop(columns="L")
    frame.to_csv("tubes.csv", index=False)
    mechanism = "data.mechanism='h = 0.023 * exp(learn(Re)); h * Re^0.8 * Pr^0.3'"
    table = ["data=table", "data.path=tubes.csv", "data.target=y", mechanism]
    outcome = cli("train", *table, "model=equation", "members=2", "out=run")
    (law,) = re.findall(r"^  (h = .*)", outcome.out, re.M)
    assert "learn" not in law and len(re.findall(NUMBER_PATTERN, law)) <= 5
    np.testing.assert_allclose(evaluate_formula(law, frame), 0.04 * frame["Re"] ** -0.1, rtol=0.005)
    outputs = hybridml.load("run").predict(frame[frame["Re"].between(2e4, 8e4)])
    np.testing.assert_allclose(outputs["h"], evaluate_formula(law, outputs[["Re"]]), rtol=1e-12)
    assert law in Path("run/report.html").read_text(encoding="utf-8")


def test_a_learned_rate_becomes_a_rate_law():
    def simulate_batch(start):
        t = np.linspace(0, 4, 12)
        c = solve_ivp(lambda _, c: -0.5 * c**1.5, (0, 4), [start], t_eval=t, rtol=1e-9).y[0]
        noise = np.random.default_rng(0).normal(0, 0.002, 12) * (t > 0)
        return pd.DataFrame({"run": str(start), "t": t, "c": c + noise})

    runs = pd.concat(map(simulate_batch, [1.0, 1.5, 2.0, 3.0, 4.0, 5.0]))
    options = {"data.time": "t", "data.group": "run", "data.constants": {"k": 1}, "members": 2}
    estimator = HybridRegressor(
        "equation", "r = k * c * exp(learn(c)); dc/dt = -r", options=options
    )
    model = estimator.fit(runs.drop(columns="c"), runs["c"]).model_
    new = model.predict(simulate_batch(2.5))
    np.testing.assert_allclose(new["r"], 0.5 * new["prediction"] ** 1.5, rtol=0.02)
    assert new["prediction"].to_numpy() == pytest.approx(new["c"], abs=0.01)
    assert "learn" not in model.pipeline.physics.terms.unknowns[0].text
