"""Invalid rows, outliers and features of a dataset."""

import numpy as np
import pandas as pd
import pytest
from helpers import add_default_overrides, compute_mae, fit_model, make_curved_table, make_dataset

from hybridml.config.presets import make_settings
from hybridml.data.definition import define_dataset
from hybridml.data.screening import detect_outliers
from hybridml.errors import InputError
from hybridml.tables.table import Table


def make_table_with_invalid_cells():
    frame = make_curved_table(8).astype(object)
    frame.loc[1, "a"], frame.loc[2, "b"], frame.loc[3, "b"], frame.loc[4, "a"] = (
        None,
        "n.d.",
        -1,
        -2,
    )
    return frame


def test_each_invalid_row_is_listed_with_its_cause():
    settings = make_settings(
        add_default_overrides({"data.mechanism": "sqrt(a)", "data.missing_values": [-1]})
    )
    dataset, errors = define_dataset(
        Table.from_frame(make_table_with_invalid_cells()), settings.data, settings.split, "y"
    )
    assert dataset.frame.index.tolist() == [0, 5, 6, 7]
    assert errors.text[1:5].tolist() == [
        "'a' is empty",
        "'b' holds 'n.d.', not a usable number",
        "'b' holds '-1', not a usable number",
        "the mechanism gives no finite value",
    ]


def test_prediction_keeps_every_row():
    model = fit_model(
        make_curved_table(),
        {"data.mechanism": "sqrt(a)", "data.missing_values": [-1], "bounds.low": 0},
    ).model
    result = model.predict(make_table_with_invalid_cells().set_axis(list("zzyxwvut")))
    expected = [False, True, True, True, True, False, False, False]
    assert result.index.tolist() == list("zzyxwvut")
    assert result["prediction"].isna().tolist() == (result["note"] != "").tolist() == expected
    assert model.predict(make_curved_table(0)).shape == (0, 10)


@pytest.mark.parametrize(("column", "outlier"), [("y", 9000), ("a", 2000), ("b", -9999)])
def test_one_outlier_barely_moves_the_score_or_the_domain(column, outlier):
    frame, overrides = make_curved_table(1000), {"model": "trees", "model.trees": 100}
    clean = fit_model(frame, overrides).model
    frame.loc[17, column] = outlier
    fit = fit_model(frame, overrides)
    assert fit.excluded.index.tolist() == [17] and f"'{column}' is {outlier}" in fit.excluded[17]
    assert compute_mae(fit.model, make_curved_table(500, seed=1)) < 1.15 * compute_mae(
        clean, make_curved_table(500, seed=1)
    )
    np.testing.assert_allclose(
        fit.model.pipeline.heads[0].guard.domain.high,
        clean.pipeline.heads[0].guard.domain.high,
        atol=0.01,
    )
    np.testing.assert_allclose(
        fit.model.pipeline.heads[0].guard.domain.low,
        clean.pipeline.heads[0].guard.domain.low,
        atol=0.01,
    )


def test_a_typo_in_a_target_that_spans_decades_is_detected_from_the_residual():
    frame = pd.DataFrame({"a": np.linspace(0, 12, 100)}).assign(y=lambda f: 1.01 * np.exp(f["a"]))
    frame.loc[50, "y"] *= 1000
    assert fit_model(frame, {"data.mechanism": "exp(a)"}).excluded.index.tolist() == [50]


def test_heavy_tails_and_rare_values_are_kept_but_many_sentinels_are_not():
    rng = np.random.default_rng(0)
    for values in (
        rng.lognormal(0, 2, 1000),
        rng.standard_t(2, 1000),
        np.r_[np.zeros(995), 1:6],
        np.arange(2000.0),
    ):
        assert not detect_outliers(values).any()
    assert (
        detect_outliers(np.r_[rng.normal(size=80), [-9999] * 20]).tolist()
        == [False] * 80 + [True] * 20
    )


def test_categories_and_formula_features():
    frame = make_curved_table(90).assign(kind=["steel", "NA", "glass"] * 30)
    frame["y"] += frame["kind"].map({"steel": 0, "NA": 3, "glass": -3})
    model = fit_model(frame, {"data.features": ["log10(a)", "b", "kind"]}).model
    assert compute_mae(model, frame) < 0.05
    unseen = model.predict(frame.head(1).assign(kind="wood")).iloc[0]
    assert np.isfinite(unseen["prediction"]) and not unseen["in_domain"]
    assert unseen["note"] == "'kind' has the unseen category 'wood'"


def test_readings_with_units_are_not_read_as_categories():
    frame = make_curved_table(40).assign(b=lambda f: f["b"].map("{:.1f} %".format))
    with pytest.raises(InputError, match="'b' mixes numbers and text"):
        make_dataset(frame, {"data.features": ["a", "b"]})


def test_default_features_leave_out_columns_with_other_roles():
    frame = make_curved_table(40).assign(
        id=range(40), name=[f"r{i}" for i in range(40)], m=1.0, split="train"
    )
    assert list(make_dataset(frame, {"data.mechanism": "m"})[0].selection.formulas) == ["a", "b"]


def test_a_new_table_in_other_units_is_converted_or_refused():
    frame = make_curved_table().rename(columns={"a": "a (°C)", "b": "b (bar)"})
    model = fit_model(frame).model
    other = pd.DataFrame({"A [K]": frame["a (°C)"] + 273.15, "b (kPa)": 100 * frame["b (bar)"]})
    np.testing.assert_allclose(
        model.predict(other)["prediction"], model.predict(frame)["prediction"], 1e-7
    )
    with pytest.raises(InputError, match="does not convert"):
        model.predict(other.rename(columns={"b (kPa)": "b (m)"}))


@pytest.mark.parametrize("header", ["y", "y (m)"])
def test_a_static_prediction_ignores_the_unit_of_the_target_column(header):
    frame = make_curved_table(40)
    model = fit_model(frame.rename(columns={"y": "y (kW)"}), {"model": "linear"}).model
    expected = model.predict(frame[["a", "b"]])["prediction"]
    assert model.predict(frame.rename(columns={"y": header}))["prediction"].equals(expected)
