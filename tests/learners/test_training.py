"""Members as folds, failed members, the verdict, scaling and precision."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import compute_mae, fit_model, get_out_of_fold, make_curved_table, make_fast_overrides
from scipy import stats

from hybridml.errors import InputError
from hybridml.evaluation.verdict import estimate_paired_gain
from hybridml.learners.network import module
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.module import ResidualModule

RPCATE = {"model": "rpcate", "steps": 300, "members": 3}


def create_data_module(options):
    frame = make_curved_table()
    return ResidualDataModule.from_arrays(
        frame[["a", "b"]], frame["y"], 2 * frame["a"] + 5, options=options
    )


def test_a_member_never_trains_on_its_validation_fold():
    data = create_data_module(RPCATE)
    y = data.scaled.y.float().numpy()
    fold_of = {
        value: fold for fold in range(3) for value in y[data.task.get_scored_rows(fold)].tolist()
    }
    batches = data.iterate_batches()
    for _ in range(10):
        batch = next(batches)
        assert (batch.x[:, data.task.sort_feature].diff() >= 0).all()
        for member, y in enumerate(batch.y):
            assert {fold_of[value] for value in y.tolist()} == {0, 1, 2} - {member}


def test_out_of_fold_predictions_equal_those_of_the_saved_members():
    fit = fit_model(make_curved_table(), RPCATE | {"steps": 20})
    task, coupling = fit.targets[0].task, fit.targets[0].head.residual.coupling
    members = coupling(task.features, task.mechanism, {})
    expected = torch.tensor(get_out_of_fold(fit))
    actual = members[task.folds.scored_by, np.arange(120)]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)  # the network is float32


def test_there_are_no_more_folds_than_groups():
    fit = fit_model(
        make_curved_table().assign(g=np.arange(120) % 2), RPCATE | {"steps": 2, "data.group": "g"}
    )
    assert fit.targets[0].task.members == 2


@pytest.mark.parametrize("model", ["rpcate", "gru"])
def test_clipping_is_per_member(model):
    overrides = make_fast_overrides(model, 1) | {"model.training.clip": 1.0}
    trained = ResidualModule(create_data_module(overrides))
    network = trained.network
    flat = [torch.zeros_like(parameter) for parameter in network.parameters()]
    gradients = network.group_by_member(flat)
    for member_gradients, size in zip(gradients, (torch.nan, 1e-4, 5), strict=True):
        for gradient in member_gradients:
            gradient.fill_(size)
    trained.clip(flat)
    assert (gradients[1][0] == 1e-4).all()
    assert torch.nn.utils.get_total_norm(gradients[2]) == pytest.approx(1, rel=1e-4)


def corrupt_initial_weights(monkeypatch, value, attempts):
    """Start member 2 of the first few attempts with all weights set to `value`."""
    build, sizes = module.build_network, []

    def build_corrupt_network(data):
        network, member = build(data), min(1, len(data.pools) - 1)
        sizes.append(len(data.pools))
        if len(sizes) <= attempts:
            state = [torch.full_like(t, value) for t in network.get_member_state(member)]
            network.set_member_state(member, state)
            network.prediction.packed.data[member] = 0
        return network

    monkeypatch.setattr(module, "build_network", build_corrupt_network)
    return sizes


@pytest.mark.parametrize("value", [torch.nan, 50.0], ids=["diverged", "saturated"])
@pytest.mark.parametrize(
    ("attempts", "note"), [(1, "retrained member 2"), (9, "left member 2 out")]
)
def test_a_failed_member_is_retrained_or_left_out(monkeypatch, value, attempts, note):
    trained = corrupt_initial_weights(monkeypatch, value, attempts)
    fit = fit_model(make_curved_table(), RPCATE)
    assert fit.notes[-1].startswith(note)
    assert trained[0] == 3 and set(trained[1:]) == {1}  # the other members train only once
    assert compute_mae(fit.model, make_curved_table(seed=1)) < 0.1
    unscored = np.flatnonzero(np.isnan(get_out_of_fold(fit)))
    assert unscored.tolist() == (
        fit.targets[0].task.get_scored_rows(1).tolist() if "out" in note else []
    )


def test_all_members_diverging_is_an_error():
    with pytest.raises(InputError, match="lower lr"):
        fit_model(make_curved_table(), {"model": "ann", "steps": 50, "lr": 1e6})


@pytest.mark.parametrize(("rows", "seed"), [(12, 0), (12, 1), (12, 2), (100, 0), (100, 1)])
def test_noise_does_not_beat_the_formula(rows, seed):
    frame = make_curved_table(rows, seed)
    frame["y"] = 2 * frame["a"] + 5 + np.random.default_rng(seed).normal(size=rows)
    assert not fit_model(frame, RPCATE | {"members": 5}).gain.clear


def test_the_gains_interval_is_the_paired_t_interval():
    prediction, baseline = np.abs(np.random.default_rng(0).normal(size=(2, 25)))
    gain = estimate_paired_gain(prediction, baseline, np.zeros(25), np.arange(25))
    expected = stats.ttest_rel(baseline, prediction).confidence_interval()
    assert (gain.mean - gain.uncertainty, gain.mean + gain.uncertainty) == pytest.approx(expected)
    repeated = estimate_paired_gain(
        prediction.repeat(9), baseline.repeat(9), np.zeros(225), np.arange(25).repeat(9)
    )
    assert repeated.uncertainty == pytest.approx(gain.uncertainty)


def test_differences_below_float32_are_learned():
    step = np.random.default_rng(0).uniform(0, 1e-3, 80)
    frame = pd.DataFrame({"a": 101325 + step, "y": 101325 + 3 * step})
    assert compute_mae(fit_model(frame, RPCATE | {"data.mechanism": "1 * a"}).model, frame) < 3e-5


def test_an_exact_formula_gets_no_correction():
    frame = make_curved_table(40).assign(y=lambda f: 2 * f["a"] + 5)
    fit = fit_model(frame, RPCATE | {"steps": 20})
    assert compute_mae(fit.model, frame) == 0 and not fit.gain.clear


def test_a_ratio_stays_positive_and_spans_decades():
    a = np.linspace(0, 12, 80)
    frame = pd.DataFrame({"a": a, "y": np.exp(-a) * (1.5 + np.sin(a))})
    model = fit_model(frame, {"data.mechanism": "exp(-a)", "correction": "ratio"}).model
    np.testing.assert_allclose(model.predict(frame)["prediction"], frame["y"], rtol=0.02)
    assert (model.predict(pd.DataFrame({"a": np.linspace(-20, 40, 99)}))["lower"] > 0).all()


def test_fitting_preserves_the_callers_random_state():
    before = torch.get_rng_state()
    fit_model(make_curved_table(), RPCATE | {"steps": 2})
    assert torch.equal(torch.get_rng_state(), before)


def test_after_validation_in_time_the_saved_networks_have_seen_the_latest_rows():
    frame = make_curved_table(150).sort_values("b").assign(t=np.arange(150))
    frame["y"] += 3 * (frame["b"] - 2.6).clip(0)  # only the last fold's rows show this
    overrides = {"model": "mlp", "steps": 300, "members": 3, "data.time": "t"}
    fit = fit_model(frame, overrides | {"data.features": ["a", "b"], "always_correct": True})
    task = fit.targets[0].task
    assert task.forward and np.isnan(get_out_of_fold(fit)).tolist() == (~task.scored).tolist()
    assert compute_mae(fit.model, frame.tail(15)) < 0.1


@pytest.mark.parametrize(("keys", "order_count"), [([2, 0, 3, 1], 1), ([1, 0, 3, 1], 2)])
def test_a_step_on_all_rows_still_shuffles_ties(keys, order_count):
    options = {"validation": "none", "members": 1, "model.training.min_share": 1}
    data = ResidualDataModule.from_arrays(np.c_[keys], np.arange(4.0), options=options)
    draws = data.iterate_draws()
    orders = {tuple(data.sort_rows(next(draws))[0]) for _ in range(30)}
    assert len(orders) == order_count
    assert all(np.take(keys, order).tolist() == sorted(keys) for order in orders)
