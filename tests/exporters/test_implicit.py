"""Exports of implicit equations, of several targets and of `per_group` constants."""

import runpy

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model
from kinds import get_fit

from hybridml import InputError
from hybridml.exporters.formats import export

TANK = "0 = 1 - y - k * a * y ^ 2; 0 = k * a * y ^ 2 - 2 * z; guess(y) = 1; guess(z) = 0.1"


def compute_outlet(a):
    return (np.sqrt(1 + 2 * a) - 1) / a  # for k = 0.5


@pytest.fixture(scope="module")
def tank_model():
    a, noise = np.linspace(1, 5, 20), np.random.default_rng(0).normal(0, 1e-5, (2, 20))
    frame = pd.DataFrame({"a": a, "y": compute_outlet(a) + noise[0]})
    frame["z"] = (1 - compute_outlet(a)) / 2 + noise[1]
    data = {"data.mechanism": TANK, "data.target": ["y", "z"], "data.constants": {"k": 1}}
    return fit_model(frame, data | {"model": "none", "members": 2}).model


@pytest.mark.parametrize("suffix", [".xlsx", ".fmu"])
def test_unrolled_newton_steps_agree_with_predict(tank_model, suffix, tmp_path):
    summary = export(tank_model, tmp_path / f"tank{suffix}", target="z")
    assert "differs from predict" in summary and "Newton steps" in summary


def test_several_targets_need_a_choice(tank_model, tmp_path):
    with pytest.raises(InputError, match="one of y, z"):
        export(tank_model, tmp_path / "tank.py")


def test_ipopt_solves_the_constraints_for_an_input(tank_model, tmp_path):
    casadi = pytest.importorskip("casadi")
    export(tank_model, tmp_path / "tank.py", target="z")
    module, x = runpy.run_path(str(tmp_path / "tank.py")), casadi.SX.sym("x", 3)
    assert module["UNKNOWNS"] == ["y", "z"]
    z, residuals = module["constraints"]({"y": x[0], "z": x[1]}, a=x[2], math=casadi)
    problem = {"x": x, "f": (z - 0.25) ** 2, "g": casadi.vertcat(*residuals)}
    start = [*module["solve"](a=2).values(), 2]
    result = casadi.nlpsol("solver", "ipopt", problem)(x0=start, lbg=0, ubg=0)
    np.testing.assert_allclose(result["x"].full().ravel(), [0.5, 0.25, 4], rtol=1e-3)


def test_the_constraints_of_a_learned_term_hold_at_the_prediction(tmp_path):
    pyo, model = pytest.importorskip("pyomo.environ"), get_fit("implicit").model
    export(model, tmp_path / "model.py")
    module, inputs = runpy.run_path(str(tmp_path / "model.py")), {"a": 2.0, "b": 1.5}
    block = pyo.ConcreteModel()
    block.z = pyo.Var(module["UNKNOWNS"], initialize=module["solve"](**inputs))
    prediction, residuals = module["constraints"](block.z, math=pyo, **inputs)
    expected = model.predict(pd.DataFrame([inputs]))["prediction"].iloc[0]
    assert pyo.value(prediction) == pytest.approx(expected) and len(residuals) == len(block.z) > 1
    np.testing.assert_allclose([pyo.value(x) for x in residuals], 0, atol=1e-9)
    block.z.set_values(dict.fromkeys(block.z, 5.0))
    assert min(abs(pyo.value(x)) for x in residuals) > 1


def test_an_export_says_that_it_holds_the_common_values(tmp_path):
    assert "common value of k" in export(get_fit("per_group").model, tmp_path / "model.py")
