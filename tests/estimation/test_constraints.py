"""Rising and falling inputs, checked on dense lines through and beyond the data."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_mae, fit_model, make_curved_table, make_fast_overrides

from hybridml.errors import InputError


def make_monotonic_table(rows, seed):
    """Rises with a, though less steeply than 2a + 5, falls with b, and oscillates with c."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(1, 3, (rows, 3)), columns=["a", "b", "c"])
    truth = 8 + frame["a"] + np.tanh(4 * frame["a"] - 8) / 2 - frame["b"] ** 2 / 4
    return frame.assign(y=truth + np.sin(3 * frame["c"]) / 2 + rng.normal(0, 0.1, rows))


def compute_prediction_steps(model, column, rows):
    """The changes of the prediction (lines, points − 1), from far below the data to far above."""
    grid = np.linspace(0.01, 9, 400)
    lines = rows.loc[rows.index.repeat(len(grid))].assign(**{column: np.tile(grid, len(rows))})
    return np.diff(model.predict(lines)["prediction"].to_numpy().reshape(len(rows), -1))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("trees", {}),
        ("trees", {"model.method": "extra", "correction": "ratio"}),
        ("trees", {"data.features": ["a / b", "b", "c"], "data.mechanism": None}),
        ("mlp", {"smooth": True}),
        ("auto", {"correction": "ratio"}),
    ],
)
def test_the_whole_prediction_is_monotonic_everywhere(name, overrides):
    constraints = {"rising": ["a"], "falling": ["b"]}
    fit = fit_model(
        make_monotonic_table(200, 0), make_fast_overrides(name, 400) | constraints | overrides
    )
    rows = make_monotonic_table(30, 1).assign(c=np.linspace(0, 5, 30))
    assert compute_prediction_steps(fit.model, "a", rows).min() > -1e-5
    assert compute_prediction_steps(fit.model, "b", rows).max() < 1e-5
    new = make_monotonic_table(300, 2)
    assert compute_mae(fit.model, new) < 0.5 * (new["y"] - new["y"].median()).abs().mean()
    assert any("with the constraints" in note for note in fit.notes)
    assert not any("contradict" in note for note in fit.notes)


def test_a_formula_that_runs_the_other_way_is_named_and_the_constraint_still_holds():
    overrides = {"rising": "a", "data.mechanism": "9 + abs(a - 2)", "always_correct": False}
    fit = fit_model(make_monotonic_table(150, 0), make_fast_overrides("trees") | overrides)
    assert "the formula itself falls with 'a' between 1.02 and 2;" in "".join(fit.notes)
    assert compute_prediction_steps(fit.model, "a", make_monotonic_table(10, 1)).min() > -1e-5


def test_data_that_contradict_a_constraint_are_reported():
    fit = fit_model(make_monotonic_table(200, 0), make_fast_overrides("trees") | {"rising": "b"})
    assert fit.notes[-1].startswith("the data clearly contradict rising: the target falls by")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model": "gp", "rising": "a"}, "model=gp cannot meet"),
        ({"rising": "z"}, "'z' is not one of the numeric inputs"),
        ({"rising": "a", "falling": "A"}, "both rising and falling"),
        ({"rising": "a", "data.features": ["sin(3 * a)"]}, "does not move one way"),
        ({"rising": ["a", "b"], "data.features": ["a / b"]}, "does not move one way"),
    ],
)
def test_unsupported_constraints_raise_input_error(overrides, cause):
    with pytest.raises(InputError, match=cause):
        fit_model(make_curved_table(30), {"model": "trees"} | overrides)
