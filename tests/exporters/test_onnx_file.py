"""The inputs and outputs of the ONNX graph. The contract suite exports every model."""

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from helpers import ROOT, fit_model, make_curved_table

from hybridml.data.datasets import load_fluids
from hybridml.errors import InputError
from hybridml.exporters import deployed
from hybridml.exporters.formats import export
from hybridml.physics.expressions.tree import ARITY


def export_and_load(model):
    summary = export(model, path := ROOT.cwd() / "model.onnx")
    assert "as the centres of a Gaussian process" in summary and "onnxruntime 1.19" in summary
    assert "onnxruntime 1.19" in onnx.load(path).doc_string
    assert str(ROOT).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    names = [item.name for item in session.get_inputs()]
    return names, lambda rows: session.run(None, {name: rows[name].to_numpy() for name in names})


def test_every_function_a_category_odd_names_and_a_bad_row():
    terms = [f"{name}(a / 4)" for name, count in ARITY.items() if count == 1]
    formula = (
        f"s = {' + '.join(terms)}; 9 + where(a > 2 and a != 2.5, clip(s, 0, 9), min(s, a)) ** 2"
    )
    frame = (
        make_curved_table(60).rename(columns={"b": "add"}).assign(**{"ω (kind)": ["x", "y"] * 30})
    )
    overrides = {
        "data.mechanism": formula,
        "correction": "ratio",
        "bounds.low": 0,
        "data.missing_values": [-1],
    }
    model = fit_model(frame, overrides).model
    names, run = export_and_load(model)
    rows = frame.head(5).assign(
        **{"ω (kind)": ["x", "new", "y", "y", ""], "add": [2, 2, np.nan, -1, 2]}
    )
    prediction, *_, in_domain = run(rows)
    assert names == ["a", "add", "ω (kind)"]
    np.testing.assert_allclose(prediction, model.predict(rows)["prediction"], rtol=1e-6)
    assert in_domain.tolist() == model.predict(rows)["in_domain"].tolist()


def test_a_built_in_converts_units_inside_the_graph():
    data = load_fluids()
    frame = pd.DataFrame(
        {"Tb (°C)": data["Tb"] - 273.15, "Tc (K)": data["Tc"], "Pc (bar)": data["Pc"] / 1e5}
    )
    model = fit_model(frame.assign(y=data["omega"]), {"data.mechanism": "lee_kesler"}).model
    np.testing.assert_allclose(
        export_and_load(model)[1](frame)[0], model.predict(frame)["prediction"], atol=1e-5
    )


def test_a_python_mechanism_becomes_an_input():
    frame = make_curved_table(40)
    model = fit_model(frame, {"validation": "none"}, function=lambda a: 2 * a + 5).model
    names, run = export_and_load(model)
    prediction, lower, *_ = run(frame.assign(mechanism=2 * frame["a"] + 5))
    assert names == ["a", "b", "mechanism"] and np.isnan(lower).all()
    np.testing.assert_allclose(prediction, model.predict(frame)["prediction"], atol=1e-6)


def test_a_file_that_disagrees_with_predict_is_not_written(monkeypatch, tmp_path):
    original, other = deployed.Deployed, fit_model(make_curved_table(40, seed=5, noise=0.5)).model
    other.predict(make_curved_table(1))  # caches the quantiles before tracing, as `export` does
    monkeypatch.setattr(deployed, "Deployed", lambda _model: original(other))
    with pytest.raises(InputError, match="differs from predict"):
        export(fit_model(make_curved_table(40)).model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
