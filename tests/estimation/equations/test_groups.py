"""`per_group` constants, against the closed form of a one-way layout, nlme and known truths."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import BENCHMARKS, fit_model, needs_benchmarks, read_metrics
from scipy import stats

from hybridml import HybridRegressor, InputError, load

OFFSET = {
    "model": "none",
    "data.mechanism": "c + 2 * x",
    "data.constants": {"c": {"start": 1, "per_group": True}},
    "data.group": "run",
}
RATE = {"start": 1, "low": 0, "per_group": True}


def make_offsets(group_count=30, size=6, seed=0, spread=1.0):
    """The rows are shuffled, and `c` is each one's true offset."""
    rng = np.random.default_rng(seed)
    runs = np.repeat([f"{seed}-{number}" for number in range(group_count)], size)
    frame = pd.DataFrame({"run": runs, "x": rng.uniform(1, 3, len(runs))})
    frame["exact"] = rng.normal(10, spread, group_count).repeat(size) + 2 * frame["x"]
    frame["y"] = rng.normal(frame["exact"], 0.2)
    return frame.sample(frac=1, random_state=0)


def make_decays(run_count, compute_loss):
    """dy/dt = loss(a) − k y from 10, in closed form. The column `rate` is each run's k."""
    rng, t = np.random.default_rng(0), np.arange(10.0)
    rates = rng.lognormal(np.log(0.3), 0.2, run_count).repeat(len(t))
    frame = pd.DataFrame({"run": np.arange(run_count).repeat(len(t)), "t": np.tile(t, run_count)})
    frame["a"] = rng.uniform(1, 2, run_count).repeat(len(t))
    steady = compute_loss(frame["a"]) / rates
    exact = steady + (10 - steady) * np.exp(-rates * frame["t"])
    return frame.assign(y=rng.normal(exact, 0.02), rate=rates)


def get_group_values(estimate, labels):
    return np.array([estimate.groups[str(label)]["value"] for label in labels])


@pytest.fixture(scope="module")
def offset_fit():
    return fit_model(make_offsets(), OFFSET)


@pytest.mark.parametrize(("group_count", "size", "spread"), [(6, 6, 1.0), (25, 2, 0.3)])
def test_a_one_way_layout_gets_its_closed_form(group_count, size, spread):
    frame = make_offsets(group_count, size, spread=spread)
    estimate = fit_model(frame, OFFSET | {"validation": "none"}).constants["c"]
    grouped = (frame["y"] - 2 * frame["x"]).groupby(frame["run"])
    means, noise = grouped.mean(), grouped.var().mean()
    variance = means.var(ddof=0) - noise / size
    assert estimate.value == pytest.approx(means.mean())
    assert estimate.group_sd == pytest.approx(np.sqrt(variance), rel=2e-3)
    expected = means.mean() + (means - means.mean()) * variance / means.var(ddof=0)
    np.testing.assert_allclose(get_group_values(estimate, means.index), expected, atol=1e-3)
    interval = stats.t.interval(0.95, group_count - 1, means.mean(), means.sem())
    np.testing.assert_allclose([estimate.lower, estimate.upper], interval, atol=0.05 * means.sem())


def test_groups_that_do_not_differ_get_no_spread():
    frame = make_offsets()
    errors = frame["y"] - frame["exact"]
    frame["y"] = 10 + 2 * frame["x"] + errors - errors.groupby(frame["run"]).transform("mean")
    assert fit_model(frame, OFFSET | {"validation": "none"}).constants["c"].group_sd == 0


def test_a_known_group_gets_its_own_value_and_a_new_one_a_wider_interval(offset_fit, tmp_path):
    offset_fit.model.save(tmp_path)
    model, estimate = load(tmp_path), offset_fit.constants["c"]
    known = make_offsets().assign(y=lambda f: np.random.default_rng(1).normal(f["exact"], 0.2))
    known, new = model.predict(known), model.predict(make_offsets(400, 1, seed=1))
    own = get_group_values(estimate, known["run"])
    np.testing.assert_allclose(known["prediction"], own + 2 * known["x"])
    np.testing.assert_allclose(new["prediction"], estimate.value + 2 * new["x"])
    for rows in (known, new):
        assert 0.8 < rows["y"].between(rows["lower"], rows["upper"]).mean() < 0.99
    assert (known["upper"] - known["lower"]).max() < (new["upper"] - new["lower"]).min() / 2
    unlabelled = model.predict(new[["x"]])
    np.testing.assert_allclose(unlabelled[["lower", "upper"]], new[["lower", "upper"]])
    row = known[["run", "x"]].iloc[0].to_dict()
    assert model.stream().predict(row)["upper"] == pytest.approx(known["upper"].iloc[0])


@pytest.mark.parametrize("model", ["none", "linear"])
def test_out_of_fold_scores_do_not_use_the_own_value(model):
    overrides = {"model": model, "data.features": ["x"], "always_correct": True}
    frame = fit_model(make_offsets(), OFFSET | overrides).targets[0].out_of_fold
    for column in ("hybrid", "mechanism"):
        assert (frame[column] - frame["truth"]).std() > 0.7


def test_a_group_value_keeps_to_the_bounds():
    constants = {"c": {"start": 9, "high": 10.5, "per_group": True}}
    overrides = {"data.constants": constants, "validation": "none"}
    estimate = fit_model(make_offsets(8), OFFSET | overrides).constants["c"]
    assert max(group["upper"] for group in estimate.groups.values()) == 10.5


def test_balances_get_log_normal_rates_beside_measured_starts():
    frame = make_decays(15, lambda a: a)
    options = {"data.constants": {"k": RATE}, "data.time": "t"}
    estimator = HybridRegressor("none", "dy/dt = a - k * y", members=2, options=options)
    estimate = estimator.fit(frame[["t", "a"]], frame["y"], frame["run"]).constants_["k"]
    np.testing.assert_allclose(get_group_values(estimate, frame["run"]), frame["rate"], rtol=0.02)
    assert estimate.group_sd == pytest.approx(np.log(frame["rate"]).std(), rel=0.03)
    predicted = estimator.predict(frame[["t", "a", "y"]], frame["run"])
    assert (predicted - frame["y"]).std() < 0.03


def test_an_unmeasured_start_differs_by_run():
    rng, t = np.random.default_rng(0), np.tile(np.arange(1.0, 6), 8)
    frame = pd.DataFrame({"run": np.arange(8).repeat(5), "t": t})
    starts = rng.lognormal(np.log(0.5), 0.3, 8)
    frame["y"] = rng.normal(starts.repeat(5) * np.exp(0.4 * t), 0.01)
    data = {"data.mechanism": "dy/dt = k * y; y(0) = y0", "data.constants": {"k": 1, "y0": RATE}}
    overrides = {"data.time": "t", "data.start_time": 0, "validation": "none"}
    estimate = fit_model(frame, OFFSET | data | overrides).constants["y0"]
    np.testing.assert_allclose(get_group_values(estimate, range(8)), starts, rtol=0.02)


def test_a_learned_term_is_fitted_beside_the_group_values():
    rng, frame = np.random.default_rng(0), make_offsets(12, 10, spread=0.3)
    frame["y"] = rng.normal(frame["exact"] + np.sin(3 * frame["x"]), 0.03)
    overrides = {"model": "learn", "members": 3, "data.mechanism": "c + 2 * x + learn(x)"}
    result = fit_model(frame, OFFSET | overrides)
    errors = result.model.predict(frame)["prediction"] - frame["exact"] - np.sin(3 * frame["x"])
    assert errors.std() < 0.025
    spread = (frame["exact"] - 2 * frame["x"]).std()
    assert result.constants["c"].group_sd == pytest.approx(spread, rel=0.05)


def test_the_report_shows_each_group(cli, tmp_path):
    make_offsets(8).to_csv(tmp_path / "rows.csv", index=False)
    data = [f"data.path={tmp_path / 'rows.csv'}", "data.target=y", "data.group=run"]
    constants = ["data.mechanism=c+2*x", "data.constants={c: {start: 1, per_group: true}}"]
    cli(
        "train",
        "data=table",
        "model=none",
        "split=random",
        *data,
        *constants,
        f"out={tmp_path / 'run'}",
    )
    metrics = read_metrics(tmp_path / "run")
    assert metrics["constants"]["c"]["group_sd"] > 0.3 and metrics["hybrid"]["mae"] < 0.3
    assert 'alt="c by group"' in (tmp_path / "run" / "report.html").read_text("utf-8")


@needs_benchmarks
def test_theophylline_agrees_with_nlme():
    problem = json.loads((BENCHMARKS / "reference/groups.json").read_text())["theophylline"]
    frame = pd.read_csv(BENCHMARKS / "reference" / problem["file"]).rename(columns={"conc": "y"})
    constants = {name: {"start": x, "per_group": True} for name, x in problem["constants"].items()}
    data = {"data.mechanism": problem["mechanism"], "data.constants": constants}
    result = fit_model(frame, OFFSET | data | {"data.group": "Subject", "validation": "none"})
    for name, estimate in result.constants.items():
        expected = [problem["published"][key][name] for key in ("fixed", "random_sd")]
        assert [estimate.value, estimate.group_sd] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"data.group": None}, "per_group needs data.group"), ({}, "at least 2 groups")],
)
def test_per_group_needs_groups(overrides, cause):
    with pytest.raises(InputError, match=cause):
        fit_model(make_offsets(1), OFFSET | {"split": "none"} | overrides)
