"""What every residual learner promises, besides tests/model/test_contract.py."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import MODELS, compute_mae, fit_model, make_curved_table, make_fast_overrides
from kinds import get_fit

from hybridml.exporters.formats import export

pytestmark = pytest.mark.parametrize("name", MODELS)
NUMBERS = ["prediction", "lower", "upper"]


def test_overfits_a_small_set(name):
    frame = make_curved_table(24, noise=0)
    if name == "linear":  # all that a straight line can learn
        frame["y"] = 3 * frame["a"] + 5 + frame["b"] / 2
    steps = 2500 if name.startswith(("ann", "dinn", "rpcate")) else 400
    repeats = (
        {}
        if name == "auto"
        else {"members": 1, "model.trees": 1000}
        if name == "trees"
        else {"members": 1}
    )
    model = fit_model(frame, make_fast_overrides(name, steps) | repeats).model
    residual = frame["y"] - (2 * frame["a"] + 5)
    assert compute_mae(model, frame) < 0.1 * residual.std()


def test_a_row_is_predicted_the_same_alone_shuffled_and_among_many(name):
    model, rows = get_fit(name).model, make_curved_table(5000, seed=1)
    together = model.predict(rows)[NUMBERS]
    shuffled = model.predict(rows.head(50).sample(frac=1, random_state=0))[NUMBERS]
    alone = pd.concat([model.predict(rows.loc[[i]])[NUMBERS] for i in (0, 2048, 4999)])
    assert together.notna().all(axis=None)
    for part in (shuffled, alone):
        np.testing.assert_allclose(part, together.loc[part.index], atol=2e-5, rtol=0)


def test_a_lone_row_rounds_as_it_does_in_a_batch(name):
    model, rows = get_fit(name).model, make_curved_table(20, seed=1)
    alone = [model.predict(rows.loc[[i]])["prediction"].item() for i in rows.index]
    np.testing.assert_allclose(alone, model.predict(rows)["prediction"], atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize(("rows", "features"), [(30, 1), (30, 50), (5, 2)])
def test_copes_with_odd_shapes(name, rows, features):
    rng = np.random.default_rng(0)
    frame = (
        pd.DataFrame(rng.normal(size=(rows, features))).add_prefix("x").rename(columns={"x0": "a"})
    )
    frame["y"] = np.sin(frame["a"])
    if features > 1:
        frame["x1"] = 7.0  # a constant column is harmless
    steps = 40 if name.startswith("rpcate") else 5  # its members start with very different errors
    fit = fit_model(frame, make_fast_overrides(name, steps) | {"w": 9, "members": 2})
    assert np.isfinite(fit.model.predict(frame)["prediction"]).all()
    # A member that broke down is dropped, which leaves its fold without predictions.
    assert np.isfinite(fit.targets[0].out_of_fold["hybrid"]).sum() == rows


def test_exports_to_onnx_for_any_row_count(name, tmp_path):
    export(get_fit(name).model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (0, 1, 3, 500):
        rows = make_curved_table(count, seed=3)
        *numbers, in_domain = session.run(None, {c: rows[c].to_numpy() for c in "ab"})
        expected = get_fit(name).model.predict(rows)
        np.testing.assert_allclose(np.transpose(numbers), expected[NUMBERS], atol=1e-4, rtol=0)
        assert in_domain.tolist() == expected["in_domain"].tolist()
