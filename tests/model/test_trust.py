"""Intervals, the domain, behaviour far from the data, and derivatives."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_model, make_curved_table, make_fast_overrides

from hybridml.errors import InputError
from hybridml.model.quantiles import compute_conformal_quantile

TREES = {"model": "trees", "model.trees": 100}


def make_heteroscedastic_table(rows, seed):
    frame = make_curved_table(rows, seed, noise=0)
    return frame.assign(
        y=frame["y"] + np.random.default_rng(seed + 99).normal(0, 0.1 * frame["a"] ** 3)
    )


def test_intervals_cover_in_every_region_and_widen_with_the_noise():
    model = fit_model(make_heteroscedastic_table(1500, 0), TREES).model
    result = model.predict(make_heteroscedastic_table(6000, 1))
    result["covered"] = result["y"].between(result["lower"], result["upper"])
    thirds = result.assign(width=result["upper"] - result["lower"]).groupby(pd.cut(result["a"], 3))
    assert 0.87 < result["covered"].mean() < 0.93
    assert thirds["covered"].mean().between(0.84, 0.96).all()
    assert thirds["width"].mean().iloc[2] > 3 * thirds["width"].mean().iloc[0]
    half = model.predict(make_heteroscedastic_table(6000, 1), level=0.5)
    assert half["y"].between(half["lower"], half["upper"]).mean() == pytest.approx(0.5, abs=0.05)


def test_the_quantile_is_the_finite_sample_one():
    assert compute_conformal_quantile(np.arange(1.0, 20), 0.9) == 18
    assert compute_conformal_quantile(np.arange(1.0, 10), 0.9) == 9
    assert np.isnan(compute_conformal_quantile(np.arange(1.0, 9), 0.9))


def test_too_few_rows_for_an_interval_adds_a_note():
    row = fit_model(make_curved_table(8)).model.predict(make_curved_table(8)).iloc[0]
    assert np.isnan(row["lower"]) and "too few training rows" in row["note"]


def test_the_domain_flags_a_range_and_an_empty_corner_but_not_new_rows_from_the_same_distribution():
    def make_diagonal_table(seed):
        frame = make_curved_table(300, seed)
        return frame.assign(b=frame["a"] + (frame["b"] - 2) / 5)

    model = fit_model(make_diagonal_table(0), TREES).model
    assert model.predict(make_diagonal_table(1))["in_domain"].mean() >= 0.95
    result = model.predict(pd.DataFrame({"a": [2, 3.3, 1.2], "b": [2, 3.1, 2.8]}))
    assert result["in_domain"].tolist() == [True, False, False]
    assert result["note"][1].startswith("'a' is outside its training range, 1.01")
    assert result["note"][2] == "'a' and 'b' no longer agree as they did in training"


def test_an_empty_middle_is_flagged():
    angle = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    ring = pd.DataFrame({"a": np.cos(angle), "b": np.sin(angle), "y": angle})
    row = fit_model(ring, TREES).model.predict(pd.DataFrame({"a": [0], "b": [0]})).iloc[0]
    assert not row["in_domain"] and "within each range" in row["note"]


@pytest.mark.parametrize("draw", ["uniform", "normal"])
def test_a_broken_correlation_among_many_inputs_is_flagged_named_and_widens_the_interval(draw):
    def make_correlated_table(rows, seed, offset=0.0):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 4, (rows, 10)) if draw == "uniform" else rng.normal(size=(rows, 10))
        frame = pd.DataFrame(x, columns=list("abcdefghij"))
        frame["b"] = frame["a"] + offset + rng.normal(0, 0.05, rows)
        return frame.assign(y=2 * frame["a"] + 5 + frame["b"] + rng.normal(0, 0.05, rows))

    model = fit_model(make_correlated_table(400, 0), TREES).model
    in_distribution, broken = (
        model.predict(make_correlated_table(1000, 1)),
        model.predict(make_correlated_table(500, 2, offset=0.7)),
    )
    assert in_distribution["in_domain"].mean() >= 0.95 and broken["in_domain"].mean() <= 0.01
    assert broken["note"].str.contains("'a' and 'b' no longer agree").mean() > 0.95
    assert broken["y"].between(broken["lower"], broken["upper"]).mean() > 0.7


def test_the_interval_covers_the_effect_of_a_drifted_sensor():
    def make_heater_table(seed):
        rng = np.random.default_rng(seed)
        inlet, rise = rng.uniform(20, 80, 300), rng.normal(5, 1, 300)
        y = 4 * rise + rng.normal(0, 0.1, 300)
        return pd.DataFrame({"inlet": inlet, "outlet": inlet + rise, "y": y})

    model = fit_model(make_heater_table(0), {"model": "linear", "data.mechanism": None}).model
    table = make_heater_table(1)
    normal, drifted = model.predict(table), model.predict(table.assign(outlet=table["outlet"] + 6))
    assert (normal["upper"] - normal["lower"]).median() < 0.5
    assert (drifted["prediction"] - drifted["y"]).median() > 10
    is_covered = drifted["y"].between(drifted["lower"], drifted["upper"])
    assert is_covered[drifted["outlet"] - drifted["inlet"] > 11].mean() > 0.9


def test_an_input_that_only_the_mechanism_reads_has_a_range_too():
    model = fit_model(make_curved_table(), {"data.features": ["b"]}).model
    result = model.predict(pd.DataFrame({"a": [2, 1000], "b": 2}))
    assert result["in_domain"].tolist() == [True, False]
    assert result["note"][1].startswith("'a' is outside its training range")


@pytest.mark.parametrize("correction", ["additive", "ratio"])
@pytest.mark.parametrize("residual", [lambda a: 3 + 0 * a, lambda a: a], ids=["offset", "slope"])
def test_outside_the_data_the_interval_covers_the_faded_correction(correction, residual):
    rng = np.random.default_rng(0)
    a = rng.uniform(0.1, 1, 150)
    frame = pd.DataFrame({"a": a, "y": 2 * a + residual(a) + rng.normal(0, 0.02, 150)})
    model = fit_model(frame, {"data.mechanism": "2 * a", "correction": correction}).model
    result = model.predict(pd.DataFrame({"a": np.linspace(1, 6, 60)}))
    assert (2 * result["a"] + residual(result["a"])).between(result["lower"], result["upper"]).all()
    assert (result["upper"] - result["lower"])[1:].is_monotonic_increasing


@pytest.mark.parametrize("name", ["mlp", "gp", "trees"])
def test_far_from_the_data_the_prediction_is_the_formula(name):
    far = pd.DataFrame({"a": [50, -1e9, 2], "b": [2, 2, 1e30]})
    result = fit_model(make_curved_table(), make_fast_overrides(name)).model.predict(far)
    np.testing.assert_allclose(result["prediction"], 2 * far["a"] + 5)


def test_with_no_mechanism_the_prediction_stays_bounded():
    model = fit_model(
        make_curved_table(), make_fast_overrides("mlp") | {"data.mechanism": None}
    ).model
    assert (
        model.predict(pd.DataFrame({"a": [1e9, -1e9], "b": 2}))["prediction"].between(3, 17).all()
    )


def make_table_near_zero(seed):
    """The target is never negative, and its noise exceeds its smallest values."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.uniform(0, 3, 200)})
    return frame.assign(y=(frame["a"] + rng.normal(0, 0.5, 200)).clip(0))


@pytest.mark.parametrize("mechanism", ["1 * a", "a - 1", None])
@pytest.mark.parametrize("header", ["y", "y (kW)"])
def test_a_target_that_is_never_negative_gets_no_negative_limit(header, mechanism):
    frame, new = make_table_near_zero(0).rename(columns={"y": header}), make_table_near_zero(1)
    model = fit_model(frame, {"model": "linear", "data.mechanism": mechanism}).model
    intervals = model.predict(new)
    limits = model.predict(new, 0.95, side="lower", confidence=0.95)
    for result in (intervals, limits):
        assert result["lower"].min() == 0 and result["prediction"].min() >= 0
    assert new["y"].between(intervals["lower"], intervals["upper"]).mean() > 0.85


@pytest.mark.parametrize(("header", "offset"), [("y (°C)", 0), ("y (°F)", 0), ("y", -0.01)])
def test_a_temperature_or_a_signed_target_may_get_a_negative_limit(header, offset):
    frame = make_table_near_zero(0)
    frame[header] = frame.pop("y") + offset
    model = fit_model(frame, {"model": "linear", "data.mechanism": "1 * a"}).model
    assert model.predict(frame)["lower"].min() < -0.2


def test_the_users_bounds_and_cap_hold():
    bounded = fit_model(make_curved_table(), {"bounds.low": 9, "bounds.high": 10}).model.predict(
        make_curved_table()
    )
    assert (bounded["lower"].min(), bounded["upper"].max()) == (9, 10)
    capped = fit_model(make_curved_table(), {"bounds.max_correction": 0.2}).model.predict(
        make_curved_table()
    )
    assert capped["correction"].abs().max() == pytest.approx(0.2)


@pytest.mark.parametrize("name", ["rpcate", "gp", "mlp", "rbfnn"])
@pytest.mark.parametrize("function", [None, lambda a: 2 * a + 5], ids=["formula", "function"])
def test_derivatives_match_differences(name, function):
    model, rows = (
        fit_model(make_curved_table(), make_fast_overrides(name), function).model,
        make_curved_table(20, seed=1),
    )
    derivatives = model.derivatives(rows)
    for column in "ab":
        up, down = (model.predict(rows.assign(**{column: rows[column] + h})) for h in (1e-3, -1e-3))
        differences = (up["prediction"] - down["prediction"]) / 2e-3
        assert (derivatives[column] - differences).abs().quantile(0.75) < 5e-3
    np.testing.assert_allclose(
        derivatives - model.derivatives(rows, of="correction"), [[2, 0]] * 20, atol=1e-6
    )


@pytest.mark.parametrize("name", ["trees", "lstm"])
def test_a_model_with_no_derivative_raises_input_error(name):
    with pytest.raises(InputError, match="no derivative"):
        fit_model(make_curved_table(), make_fast_overrides(name, 2)).model.derivatives(
            make_curved_table()
        )


def test_a_column_mechanism_is_never_taken_to_follow_its_inputs():
    frame = make_curved_table().assign(m=lambda f: 2 * f["a"] + 5)
    model = fit_model(frame, {"data.mechanism": "m", "model.reads_mechanism": False}).model
    for method in (model.derivatives, model.significance):
        with pytest.raises(InputError, match="cannot follow"):
            method(frame)
    assert model.derivatives(frame, of="correction")["b"].median() == pytest.approx(0.5, abs=0.03)


def test_significance_of_a_linear_law_is_in_proportion_to_its_slopes():
    frame = make_curved_table(200).assign(
        y=lambda f: 3 * f["a"] + f["b"], idle=np.cos(np.arange(200))
    )
    shares = fit_model(frame, {"data.mechanism": None}).model.significance(frame)
    assert shares.tolist() == pytest.approx([75, 25, 0], abs=2)


def test_a_smooth_model_has_no_corner_at_the_edge_of_the_data():
    model = fit_model(make_curved_table(), {"smooth": True}).model
    # This line leaves the range of a, then that of b, and b then becomes the further out.
    t = np.linspace(0, 1, 4000)
    slopes = model.derivatives(pd.DataFrame({"a": 2.8 + t, "b": 2.2 + 2.5 * t}))
    assert slopes.diff().abs().max().max() < 0.01 < 1 < np.ptp(slopes["a"])


def test_smooth_reports_a_discontinuity_of_the_formula():
    rng = np.random.default_rng(0)
    pipes = pd.DataFrame(
        {"Re": 10 ** rng.uniform(2.5, 5, 60), "rel_roughness": rng.uniform(0, 0.01, 60)}
    )
    pipes["y"] = 0.3 * pipes["Re"] ** -0.25
    notes = fit_model(pipes, {"data.mechanism": "colebrook", "smooth": True}).notes
    assert [note for note in notes if "jumps" in note] == [
        "the formula itself jumps at 'Re' = 2040, so the prediction is not smooth there"
    ]
    steep = fit_model(
        make_curved_table(), {"data.mechanism": "9 + tanh(300 * (a - 2))", "smooth": True}
    )
    assert not steep.notes
