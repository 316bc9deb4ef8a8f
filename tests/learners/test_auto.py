"""`auto`: its blend, its choices and its time budget."""

import logging
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from fluids.friction import friction_factor
from helpers import (
    compute_mae,
    fit_model,
    get_out_of_fold,
    make_curved_table,
    make_dataset,
    make_fast_overrides,
)
from scipy.optimize import linprog
from scipy.stats import trim_mean
from sklearn.ensemble import ExtraTreesRegressor

import hybridml
from hybridml.errors import InputError
from hybridml.estimation.fit import fit
from hybridml.exporters.formats import export
from hybridml.learners.auto.weights import fit_blend_weights
from hybridml.learners.base import make_learner
from hybridml.learners.network.learner import NetworkLearner
from hybridml.learners.task import Monitor
from hybridml.model.trimmed_blend import compute_interquartile_mean


def test_on_many_rows_the_weights_approach_the_linear_programs_optimum():
    errors = np.random.default_rng(0).standard_t(3, (1500, 3)) * [1, 2, 9]
    rows, weights = len(errors), fit_blend_weights(errors.repeat(10, 0))
    constraints = np.block([[errors, -np.eye(rows)], [-errors, -np.eye(rows)]])
    cost, total = np.r_[0, 0, 0, np.ones(rows) / rows], [np.r_[1, 1, 1, np.zeros(rows)]]
    best = linprog(cost, constraints, np.zeros(2 * rows), total, [1]).fun
    assert weights.sum() == pytest.approx(1) and (weights >= 0).all()
    assert np.abs(errors @ weights).mean() < 1.01 * best


def test_on_few_rows_equally_good_candidates_share_the_weight_and_a_bad_one_gets_none():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(30, 1)) + rng.normal(size=(30, 4)) * [0.2, 0.2, 0.2, 1e6]
    assert fit_blend_weights(errors) == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.1)


def test_the_interquartile_mean_matches_scipy_with_rows_repeated_by_weight():
    predictions = np.random.default_rng(0).integers(0, 6, (4, 50)).astype(float)  # with ties
    counts = np.array([1, 2, 0, 5])
    actual = compute_interquartile_mean(
        torch.tensor(predictions), torch.tensor(counts / 8)[:, None]
    )
    np.testing.assert_allclose(actual, trim_mean(predictions.repeat(counts, 0), 0.25))


def test_auto_beats_extra_trees_on_a_power_law_that_the_formula_gets_wrong():
    def make_tube_table(rows, seed):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(np.exp(rng.uniform(0, 2, (rows, 3))), columns=["a", "b", "c"])
        law = frame["a"] ** 0.8 * frame["b"] ** 0.4 * (1 + frame["c"] / frame["b"]) ** 0.5
        return frame.assign(m=frame["a"] * frame["b"] ** 0.3, y=law * rng.lognormal(0, 0.02, rows))

    frame, test_rows, inputs = make_tube_table(100, 0), make_tube_table(500, 1), ["a", "b", "c"]
    extra_trees = ExtraTreesRegressor(random_state=0).fit(
        frame[inputs], np.log(frame["y"] / frame["m"])
    )
    baseline_mae = (
        (test_rows["m"] * np.exp(extra_trees.predict(test_rows[inputs])) - test_rows["y"])
        .abs()
        .mean()
    )
    model = fit_model(frame, {"model": "auto", "data.mechanism": "m", "members": 3}).model
    assert compute_mae(model, test_rows) < 0.6 * baseline_mae


@pytest.mark.parametrize("seed", range(2))
def test_on_pure_noise_the_blend_is_scored_and_the_formula_is_used(seed):
    frame = make_curved_table(100, seed)
    frame["y"] = 2 * frame["a"] + 5 + np.random.default_rng(seed).normal(size=100)
    result = fit_model(frame, make_fast_overrides("auto") | {"always_correct": False})
    assert result.gain.mean != 0 and not result.gain.clear
    assert not result.model.predict(frame)["correction"].any()


def test_a_saved_blend_with_fallback_weights_applies_them_where_correlations_break(tmp_path):
    frame = make_curved_table(60).assign(b=lambda f: f["a"] + f["b"] / 50)
    overrides = make_fast_overrides("auto")
    overrides["model.candidates"] |= {"small_mlp": None, "small_trees": None}
    result = fit_model(frame, overrides | {"extrapolation.fade": None})
    blend, drifted = result.model.pipeline.heads[0].residual.coupling, frame.assign(b=2.0, a=1.5)
    assert result.model.predict(drifted)["correction"].all()
    blend.fallback = torch.tensor([1.0, 0.0], dtype=torch.float64)  # the bare formula
    blend.domain = result.targets[0].task.domain
    result.model.save(tmp_path / "model")
    assert not hybridml.load(tmp_path / "model").predict(drifted)["correction"].any()


def test_auto_reports_the_candidates_that_timed_out():
    result = fit_model(make_curved_table(), make_fast_overrides("auto") | {"time_budget": 1e-6})
    assert "auto went without small_trees, small_mlp: time_budget ran out" in result.notes
    assert compute_mae(result.model, make_curved_table(seed=1)) < 0.05


@pytest.mark.parametrize("slow", ["gp", "trees", "mlp"])
def test_a_candidate_that_has_started_stops_at_the_deadline(monkeypatch, slow):
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))  # each call advances by 1 s
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    overrides = make_fast_overrides("auto") | {"time_budget": 30}
    overrides["model.candidates"] |= dict.fromkeys(["small_gp", "small_trees", "small_mlp"])
    overrides["model.candidates"] |= {"line": {"model": "linear"}, "slow": {"model": slow}}
    task = fit_model(make_curved_table(), {"model": "linear"}).targets[0].task
    learner = make_learner(make_dataset(make_curved_table(), overrides)[1].model)
    start = next(ticks)
    assert "auto went without slow: time_budget ran out" in learner.fit(task, Monitor()).notes
    assert next(ticks) - start <= 34


def test_an_interrupted_auto_resumes_from_its_finished_candidates(monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    fit_arguments, monitor = (
        make_dataset(make_curved_table(), make_fast_overrides("auto")),
        Monitor(checkpoints=Path("checkpoints")),
    )
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(NetworkLearner, "fit", interrupt)
        fit(*fit_arguments, monitor)
    with caplog.at_level(logging.INFO, "hybridml"):
        resumed = fit(*fit_arguments, monitor)
    assert caplog.messages[:2] == [
        f"auto: small_{name} was kept from the last attempt" for name in ("gp", "trees")
    ]
    assert caplog.messages[2].startswith("auto: small_mlp took")
    pd.testing.assert_frame_equal(
        resumed.model.predict(make_curved_table(seed=1)),
        fit(*fit_arguments).model.predict(make_curved_table(seed=1)),
    )


def test_smooth_rejects_a_non_smooth_model():
    with pytest.raises(InputError, match="cannot meet smooth=true"):
        fit_model(make_curved_table(), {"model": "trees", "smooth": True})


def test_newton_solves_pressure_drops_through_a_smooth_auto():
    """Find the flow that gives a pressure drop, which is proportional to f·Re²."""
    rng = np.random.default_rng(0)
    pipes = pd.DataFrame(
        {"Re": 10 ** rng.uniform(3.7, 6, 200), "rel_roughness": rng.uniform(1e-4, 0.02, 200)}
    )
    dip = 1 - 0.15 * np.exp(-(np.log10(pipes["Re"] / 2e4) ** 2) * 4) + rng.normal(0, 0.01, 200)
    pipes["y"] = [friction_factor(*row) for row in pipes.to_numpy()] * dip
    model = fit_model(
        pipes, make_fast_overrides("auto", 300) | {"data.mechanism": "colebrook", "smooth": True}
    ).model
    assert model.predict(pipes)["correction"].abs().max() > 1e-3

    target_drop = pipes["y"] * pipes["Re"] ** 2
    guess = pipes.assign(Re=2 * pipes["Re"])
    for _ in range(12):
        f, Re = model.predict(guess)["prediction"], guess["Re"]
        imbalance = f * Re**2 - target_drop
        guess["Re"] -= imbalance / (model.derivatives(guess)["Re"] * Re**2 + 2 * f * Re)
    assert (imbalance.abs() < 1e-6 * target_drop).all()


def test_a_blend_with_pairs_is_saved_and_exported(tmp_path):
    frame = make_curved_table(60).assign(b=lambda f: f["a"] + f["b"] / 20)
    overrides = make_fast_overrides("auto")
    overrides["model.candidates"] |= {
        "small_mlp": None,
        "small_trees": {"model": "trees", "model.trees": 9, "model.pairs": True},
    }
    model = fit_model(frame, overrides).model
    model.save(tmp_path / "model")
    export(hybridml.load(tmp_path / "model"), tmp_path / "model.onnx")
    rows = frame.assign(b=frame["b"] + np.linspace(0, 0.3, 60))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    actual = session.run(["prediction"], {name: rows[name].to_numpy() for name in "ab"})[0]
    np.testing.assert_allclose(
        actual, model.predict(rows)["prediction"], atol=1e-6, equal_nan=False
    )


@pytest.mark.parametrize("smooth", [False, True])
def test_with_forward_folds_auto_scores_the_rows_that_its_candidates_score(smooth):
    frame = make_curved_table().assign(t=np.arange(120))
    overrides = make_fast_overrides("auto") | {
        "data.time": "t",
        "data.features": ["a", "b"],
        "smooth": smooth,
    }
    result = fit_model(frame, overrides)
    assert np.isfinite(get_out_of_fold(result)).tolist() == result.targets[0].task.scored.tolist()
    assert not result.targets[0].task.scored.all() and result.gain.clear


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"model": "gp", "from_rows": "many"}, "model.candidates.mine.from_rows=many"),
        ({"model": "auto"}, "model.candidates.mine: a candidate cannot be auto"),
    ],
)
def test_an_invalid_candidate_is_rejected_by_name(entry, cause):
    with pytest.raises(InputError, match=cause):
        fit_model(make_curved_table(), {"model": "auto", "model.candidates.mine": entry})
