"""The state filter, against a textbook Kalman filter and against simulations with a known truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit_model

from hybridml.config.presets import make_settings
from hybridml.data.loading import load_table
from hybridml.errors import InputError
from hybridml.estimation.fit import create_dataset, fit

DECAY, PROCESS_SD, MEASUREMENT_SD = 0.1, 0.3, 0.2
COMMON = {"model": "none", "members": 3, "data.time": "t", "data.group": "run", "data.delay": 1}
PER_GROUP = {"k": {"start": 0.3, "low": 0, "per_group": True}}
REACTION = "dy/dt = -k * y\ndz/dt = k * y\nz(0) = 0\ny(+) = y + dose"
NUMBERS = ["prediction", "lower", "upper"]


def simulate_diffusions(run_count, seed):
    """dy = (a − 0.1 y) dt + 0.3 dW, sampled exactly."""
    rng, factor = np.random.default_rng(seed), np.exp(-DECAY)
    a, y = rng.uniform(1, 2, (30, run_count)), [rng.uniform(12, 18, run_count)]
    step_sd = PROCESS_SD * np.sqrt((1 - factor**2) / (2 * DECAY))
    for row in a[:-1]:
        y.append(factor * y[-1] + (1 - factor) * row / DECAY + rng.normal(0, step_sd, run_count))
    t, run = np.indices(a.shape)
    columns = {"run": run, "t": t * 1.0, "a": a, "y": y + rng.normal(0, MEASUREMENT_SD, a.shape)}
    return pd.DataFrame({name: x.T.ravel() for name, x in columns.items()})


def simulate_reactions(run_count, seed):
    """y decays into z at each run's own rate, and gets a dose at t = 4."""
    rng, t, runs = np.random.default_rng(seed), np.arange(11.0), []
    for number, rate in enumerate(rng.lognormal(np.log(0.2), 0.2, run_count)):
        y = 10 * np.exp(-rate * t) + 5 * (t > 4) * np.exp(-rate * (t - 4))
        columns = {"dose": 5.0 * (t == 4), "y": y * rng.normal(1, 0.01, len(t)), "true_y": y}
        columns |= {"true_z": 10 + 5 * (t > 4) - y, "true_k": rate}
        runs.append(pd.DataFrame({"run": f"{seed}-{number}", "t": t} | columns))
    return pd.concat(runs, ignore_index=True)


@pytest.fixture(scope="module")
def diffusion():
    mechanism = f"dy/dt = a - {DECAY} * y"
    return fit_model(simulate_diffusions(24, 0), COMMON | {"data.mechanism": mechanism}).model


@pytest.fixture(scope="module")
def reaction_fit():
    overrides = {"data.mechanism": REACTION, "data.constants": PER_GROUP}
    overrides |= {"data.units": {"t": "h"}, "data.delay": "2h"}
    return fit_model(simulate_reactions(20, 0), COMMON | overrides)


@pytest.fixture(scope="module")
def reaction(reaction_fit):
    return reaction_fit.model


def compute_rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def predict_by_textbook(run, is_known):
    """The mean and the variance of the last row's measurement, from the rows `is_known`."""
    mean, variance, factor = run["y"].iloc[0], MEASUREMENT_SD**2, np.exp(-DECAY)
    for row, (a, y) in enumerate(run[["a", "y"]].to_numpy()[:-1]):
        if row and is_known[row]:
            gain = variance / (variance + MEASUREMENT_SD**2)
            mean, variance = mean + gain * (y - mean), (1 - gain) * variance
        mean = factor * mean + (1 - factor) * a / DECAY
        variance = factor**2 * variance + PROCESS_SD**2 * (1 + factor**2) / 2
    return mean, variance + MEASUREMENT_SD**2


def test_late_results_in_any_order_give_the_textbook_filter(diffusion):
    noises = {name: torch.zeros(2, 3).double() for name in ("initial_noise", "process_noise")}
    noises["initial_noise"][0, 0], noises["process_noise"][0, 0] = MEASUREMENT_SD**2, PROCESS_SD**2
    noises["measurement_noise"] = torch.tensor([[MEASUREMENT_SD**2], [0]], dtype=torch.float64)
    zero = torch.zeros(1).double()
    stage = replace(
        diffusion.pipeline.state_filter, **noises, growth=zero, fade_rates=zero, end_growth=[]
    )
    model = replace(diffusion, pipeline=replace(diffusion.pipeline, state_filter=stage))
    run = simulate_diffusions(1, 1)
    run["a"] = run["a"].clip(1.1, 1.9)
    run["known_at"] = run["t"] + np.random.default_rng(0).uniform(0.1, 7, len(run))
    outputs = model.predict(run)
    means, variances = np.transpose(
        [predict_by_textbook(run[: k + 1], run["known_at"] <= k) for k in range(len(run))]
    )
    np.testing.assert_allclose(outputs["prediction"], means, 1e-6)
    multiple = stage.get_multiples(0, model.interval)[1]
    np.testing.assert_allclose(outputs["upper"] - means, multiple * np.sqrt(variances), 1e-4)


def test_the_fitted_filter_is_nearly_the_optimal_one(diffusion):
    frame = simulate_diffusions(100, 2)
    ends = diffusion.predict(frame).groupby("run").tail(1)
    optimal = [predict_by_textbook(run, [True] * 30)[0] for _, run in frame.groupby("run")]
    assert compute_rmse(ends["prediction"] - optimal) < 0.2 * compute_rmse(ends["y"] - optimal)
    noise = diffusion.pipeline.state_filter.measurement_noise[:, 0].numpy() @ [1, 15**2]
    assert np.sqrt(noise) == pytest.approx(MEASUREMENT_SD, rel=0.2)


def test_the_band_grows_with_the_horizon_and_holds_at_both_ends(diffusion):
    frame = simulate_diffusions(300, 3)
    outputs = diffusion.predict(frame.assign(y=frame["y"].where(frame["t"] < 15)))
    is_covered = frame["y"].between(outputs["lower"], outputs["upper"]).groupby(frame["t"]).mean()
    # The end is calibrated on 24 runs, and errs on the wide side.
    assert 0.85 < is_covered[15] < 0.96 and 0.85 < is_covered[29] < 0.98
    widths = (outputs["upper"] - outputs["lower"]).groupby(frame["t"]).median()
    assert widths[15] < widths[18] < widths[29]


def test_the_band_holds_at_the_end_of_runs_that_spread_late():
    def simulate_runs(run_count, seed):
        frame = simulate_diffusions(run_count, seed)
        drifts = np.random.default_rng(seed).normal(0, 0.4, run_count)[frame["run"]]
        return frame.assign(y=frame["y"] + drifts * (frame["t"] - 22).clip(0))

    model = fit_model(
        simulate_runs(30, 0), COMMON | {"data.mechanism": f"dy/dt = a - {DECAY} * y"}
    ).model
    frame, coverages = simulate_runs(200, 1), []
    for growth in (model.pipeline.state_filter.end_growth, []):
        model.pipeline.state_filter.end_growth = growth
        outputs = model.predict(frame.assign(y=frame["y"].where(frame["t"] < 15)))
        coverages.append(
            frame["y"].between(outputs["lower"], outputs["upper"])[frame["t"] == 29].mean()
        )
    assert coverages[1] < 0.7 and 0.82 < coverages[0] < 0.98


def test_assays_update_the_constant_and_the_unmeasured_state(reaction_fit):
    frame, model = simulate_reactions(30, 1), reaction_fit.model
    frame["y"] = frame["y"].where(frame["t"] <= 5)
    ends, free = (x.predict(frame).query("t == 10") for x in (model, model.without_feedback()))
    for column, truth in (("prediction", "true_y"), ("z", "true_z")):
        assert compute_rmse(ends[column] - ends[truth]) < 0.2 * compute_rmse(
            free[column] - free[truth]
        )
    np.testing.assert_allclose(ends["k"], ends["true_k"], 0.06)
    assert reaction_fit.verdict.describe(True).startswith("The state filter beats its best simple")


def test_without_measurements_the_prediction_is_the_free_run(reaction):
    frame = simulate_reactions(2, 1)
    outputs = reaction.predict(frame.assign(y=frame["y"].where(frame["t"] == 0)))
    np.testing.assert_allclose(outputs["prediction"], outputs["mechanism"], 1e-6)


@pytest.mark.parametrize(("known_at", "first_row"), [(np.nan, 5), (3, 4), (6.5, 7)])
def test_a_measurement_changes_no_row_before_it_is_known(reaction, known_at, first_row):
    frame = simulate_reactions(1, 1).assign(
        known_at=lambda x: np.where(x["t"] == 3, known_at, np.nan)
    )
    changed = frame.assign(y=frame["y"] * np.where(frame["t"] == 3, 1.02, 1))
    is_changed = (reaction.predict(changed)[NUMBERS] != reaction.predict(frame)[NUMBERS]).any(
        axis=1
    )
    assert is_changed.tolist() == [row >= first_row for row in range(11)]


def test_a_start_that_is_sampled_late_is_not_used_before_it_is_known(reaction):
    frame = simulate_reactions(1, 1)
    frame.loc[0, "y"] = np.nan
    outputs = reaction.predict(frame)
    assert outputs["prediction"].notna().tolist() == [row >= 3 for row in range(11)]
    assert "not known yet" in outputs["note"][2]


@pytest.mark.parametrize("values", [[30.0], [-9999.0, -9999.0]])
def test_wild_measurements_are_set_aside(reaction, values):
    frame, rows = simulate_reactions(1, 1), list(range(5, 5 + len(values)))
    blank = frame.copy()
    frame.loc[rows, "y"], blank.loc[rows, "y"] = values, np.nan
    outputs = reaction.predict(frame)
    pd.testing.assert_frame_equal(outputs[NUMBERS], reaction.predict(blank)[NUMBERS])
    assert outputs.index[outputs["note"].str.contains("set aside")].tolist() == [
        x + 2 for x in rows
    ]


def test_a_lasting_jump_is_followed(diffusion):
    frame = simulate_diffusions(1, 1)
    frame["y"] += 8 * (frame["t"] >= 10) * np.exp(-DECAY * (frame["t"] - 10))
    outputs = diffusion.predict(frame)
    assert (outputs["prediction"] - frame["y"]).abs()[13:].max() < 1.5


def test_an_update_makes_no_state_negative(reaction):
    frame = simulate_reactions(1, 1).assign(dose=0, y=lambda x: 10 + x["t"] ** 2)
    assert (reaction.predict(frame)["z"] >= 0).all()


def test_a_coarse_plan_gets_the_forecast_of_a_dense_one(reaction):
    frame = simulate_reactions(1, 1).assign(y=lambda x: x["y"].where(x["t"] <= 4))
    coarse = reaction.predict(frame[(frame["t"] <= 4) | (frame["t"] == 10)])
    np.testing.assert_allclose(coarse[NUMBERS][-1:], reaction.predict(frame)[NUMBERS][-1:], 1e-6)


def test_a_stream_with_late_samples_equals_the_joined_tables_across_restarts(reaction, cli):
    log = simulate_reactions(1, 1)[["run", "t", "dose"]]
    lab = pd.DataFrame({"t": [0, 1, 2.5, 4.5, 6], "y": [10, 8.3, 6.1, 8.8, 6.6]})
    lab["known_at"] = [0, 5.5, 3, np.nan, 6.2]
    stream, outputs = reaction.stream(), []
    for row in log.to_dict("records"):
        for time, value, known_at in lab[
            (lab["t"] > row["t"] - 1.5) & (lab["t"] <= row["t"] - 0.5)
        ].to_numpy():
            stream.measure(value, time, "1-0", known_at=known_at)
        stream.save("state")
        stream = reaction.stream("state")
        outputs.append(stream.predict(row))
    with pytest.raises(InputError, match="already has a measurement"):
        stream.measure(1.0, 2.5, "1-0")
    with pytest.raises(InputError, match="no recent row"):
        stream.measure(1.0, 12, "1-0")

    inputs = reaction.pipeline.inputs
    inputs = replace(inputs, table_options={**inputs.table_options, "known_at": "known_at"})
    replace(reaction, pipeline=replace(reaction.pipeline, inputs=inputs)).save("model")
    log.to_csv("log.csv", index=False)
    lab.to_csv("lab.csv", index=False)
    cli("predict", "run=model", "input=log.csv", "measurements=lab.csv", "output=out.csv")
    expected, columns = pd.read_csv("out.csv").query("t % 1 == 0"), [*NUMBERS, "z", "k"]
    np.testing.assert_allclose(pd.DataFrame(outputs)[columns][1:], expected[columns][1:], 1e-3)


def test_predict_says_that_a_free_run_uses_no_measurements(reaction, cli):
    simulate_reactions(1, 1).to_csv("runs.csv", index=False)
    for name, model in {"free": reaction.without_feedback(), "tracked": reaction}.items():
        model.save(name)
        outcome = cli("predict", f"run={name}", "input=runs.csv", f"output={name}.csv")
        assert "On 10 rows" in outcome.out and ("were not used" in outcome.out) == (name == "free")


def test_an_online_signal_in_the_log_informs_the_filter_between_assays():
    frame = simulate_reactions(16, 0)
    frame["gas"] = (
        frame["true_k"] * frame["true_y"] * np.random.default_rng(0).normal(1, 0.01, len(frame))
    )
    frame[["run", "t", "dose", "gas"]].to_csv("log.csv", index=False)
    frame.query("t % 10 == 0")[["run", "t", "y"]].to_csv("lab.csv", index=False)
    overrides = {"data.path": "log.csv", "data.measurements.path": "lab.csv"}
    overrides |= {"data.target": ["y", "gas"], "data.constants": PER_GROUP}
    settings = make_settings(COMMON | overrides | {"data.mechanism": f"{REACTION}\ngas = k * y"})
    model = fit(create_dataset(load_table(settings.data), settings, "y")[0], settings).model
    frame["run"] = "new " + frame["run"]
    ends = model.predict(frame.assign(y=frame["y"].where(frame["t"] == 0))).query("t == 10")
    errors = ends[["y_prediction", "y_mechanism"]].sub(ends["true_y"], axis=0).apply(compute_rmse)
    assert errors["y_prediction"] < 0.2 * errors["y_mechanism"]


def test_a_formula_learns_the_constant_of_a_new_group():
    def simulate_lines(seed):
        frame = simulate_reactions(15, seed).assign(a=lambda x: 2 + np.sin(x["t"]))
        noise = np.random.default_rng(seed).normal(0, 0.005, len(frame))
        return frame.assign(y=1 + frame["true_k"] * frame["a"] + noise)

    overrides = {"data.mechanism": "1 + k * a", "data.constants": PER_GROUP}
    model, frame = fit_model(simulate_lines(0), COMMON | overrides).model, simulate_lines(1)
    outputs, stream = model.predict(frame), model.stream()
    later = outputs.query("t >= 4")
    np.testing.assert_allclose(later["k"], later["true_k"], 0.04)
    assert compute_rmse(later["prediction"] - later["y"]) < 0.0075
    streamed = pd.DataFrame(stream.predict(row) for row in frame[:15].to_dict("records"))
    np.testing.assert_allclose(streamed[NUMBERS], outputs[NUMBERS][:15], 1e-9)
