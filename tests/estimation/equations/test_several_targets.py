"""A formula whose targets share constants, and the note on equations with several roots."""

import numpy as np
import pandas as pd
import pytest
from experiments import fit_formula
from helpers import fit_model, read_metrics
from scipy.optimize import least_squares

from hybridml import HybridRegressor, InputError, load

SERIES = """
0 = 1 - A - k1 * tau * A
0 = k1 * tau * A - B - k2 * tau * B
guess(A) = 0.5
guess(B) = 0.5
"""
STARTS = {"k1": 1, "k2": 1}


def compute_outlet(tau, k1, k2):
    return np.c_[1 / (1 + k1 * tau), k1 * tau / (1 + k1 * tau) / (1 + k2 * tau)]


@pytest.fixture(scope="module")
def tanks():
    tau = np.linspace(0.5, 5, 30)
    outlet = np.random.default_rng(0).normal(compute_outlet(tau, 0.8, 0.3), 0.005)
    outlet[::5, 0] = np.nan
    return pd.DataFrame(outlet, columns=["A", "B"]).assign(tau=tau)


def test_targets_share_their_constants(tanks):
    options = {"data.constants": STARTS, "data.sigma": 0.005}
    estimator = HybridRegressor("none", SERIES, options=options)
    estimator.fit(tanks[["tau"]], tanks[["B", "A"]])
    expected = least_squares(
        lambda k: np.nan_to_num(compute_outlet(tanks["tau"], *k) - tanks[["A", "B"]]).ravel(),
        [1, 1],
    ).x
    assert [x.value for x in estimator.constants_.values()] == pytest.approx(expected, 1e-5)
    outlet = compute_outlet(tanks["tau"], *expected)
    np.testing.assert_allclose(estimator.predict(tanks[["tau"]]), outlet[:, ::-1], rtol=1e-5)
    assert estimator.model_.significance(tanks).to_dict() == pytest.approx(
        {"B_tau": 100, "A_tau": 100}
    )
    with pytest.raises(InputError, match="apply to one target"):
        estimator.set_params(options=options | {"rising": ["tau"]}).fit(
            tanks[["tau"]], tanks[["A", "B"]]
        )


def test_one_job_fits_a_learned_term_to_all_targets(tanks, cli, tmp_path):
    tanks.to_csv(tmp_path / "tanks.csv", index=False)
    text = "A = exp(learn(tau)) / (1 + k * tau); B = (1 - A) / (1 + 0.25 * tau)"
    data = [f"data.path={tmp_path / 'tanks.csv'}", "data.target=[A,B]", f"data.mechanism='{text}'"]
    options = ["data.constants={k: 1}", "members=2", f"out={tmp_path / 'run'}"]
    outcome = cli("train", "data=table", *data, *options)
    assert outcome.code == 0, outcome
    assert list(read_metrics(tmp_path / "run")["targets"]) == ["A", "B"]
    rows = load(tmp_path / "run").predict(tanks, always_correct=True)
    expected = (1 - rows["A_prediction"]) / (1 + 0.25 * rows["tau"])
    np.testing.assert_allclose(rows["B_prediction"], expected)


@pytest.mark.parametrize(
    ("guess", "lowest", "has_note"), [("where(x > 0, 2, -2)", -1, True), ("2", 0, False)]
)
def test_a_note_says_when_rows_could_change_their_root(guess, lowest, has_note):
    """y³ − y = x has three roots for |x| < 0.38."""
    y = np.r_[-1.3:-1.02:10j, 1.02:1.3:10j]
    frame = pd.DataFrame({"x": y**3 - y, "y": y + 0.001 * np.sin(99 * y)}).query(f"x > {lowest}")
    fit = fit_formula(f"0 = y ^ 3 - k * y - x\nguess(y) = {guess}", {"k": 0.9}, frame)
    assert fit.final.constants["k"] == pytest.approx(1, abs=0.01)
    assert any("y has several solutions" in note for note in fit.notes) == has_note


def test_targets_may_share_a_formula_with_a_lag():
    x = np.random.default_rng(0).uniform(1, 3, 30)
    y = 2 * x + 0.5 * np.r_[x[0], x[:-1]]
    options = {"data.constants": {"a": 1, "b": 1}, "data.time": "row"}
    estimator = HybridRegressor("none", "y = a * x + b * lag(x, 1); z = 2 * y", options=options)
    estimator.fit(pd.DataFrame({"x": x}), pd.DataFrame({"y": y, "z": 2 * y}))
    assert [c.value for c in estimator.constants_.values()] == pytest.approx([2, 0.5])


def test_with_a_lag_search_a_target_is_predicted_by_its_own_term():
    x = np.random.default_rng(0).uniform(1, 3, 30)
    data = {"data.target": ["y", "z"], "data.mechanism": "y = a * x; z = 2 * y + 1"}
    data |= {"data.constants": {"a": 1}, "data.time": "row", "data.lags": 2, "model": "none"}
    result = fit_model(pd.DataFrame({"x": x, "y": 2 * x, "z": 4 * x + 1}), data)
    assert result.constants["a"].value == pytest.approx(2)
