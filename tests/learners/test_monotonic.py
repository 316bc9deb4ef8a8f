"""Learners that rise or fall with an input by construction."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit_model, make_curved_table, make_fast_overrides

import hybridml
from hybridml.networks.monotonic_mlp import MonotonicMLP


def test_the_monotonic_mlp_keeps_its_directions_whatever_its_weights():
    torch.manual_seed(0)
    network = MonotonicMLP(
        members=20, features=3, directions=[1, 0, -1], width=4, depth=2, waves=2, frequency=1
    ).double()
    for parameter in network.parameters():
        parameter.data.normal_()
    x = (3 * torch.randn(20, 3, 200, dtype=torch.float64)).requires_grad_()
    rising, free, falling = torch.autograd.grad(network(x).sum(), x)[0].unbind(1)
    assert rising.min() > 0 > falling.max() and free.min() < 0 < free.max()


@pytest.mark.parametrize(
    "overrides",
    [
        make_fast_overrides("mlp", 150),
        make_fast_overrides("trees") | {"model.linear_base": True},
        make_fast_overrides("trees") | {"model.method": "extra", "model.pairs": True},
        make_fast_overrides("auto", 150),
    ],
    ids=["mlp", "boosted", "extra", "auto"],
)
def test_the_prediction_rises_where_the_data_dip(overrides):
    frame = make_curved_table().assign(c=np.cos(np.arange(120)))
    frame["y"] += 2 * np.sin(4 * frame["a"])
    model = fit_model(frame, overrides | {"rising": ["a"], "always_correct": True}).model
    for b in (1.2, 2.8):
        line = model.predict(pd.DataFrame({"a": np.linspace(0, 4, 400), "b": b, "c": 0}))
        assert line["prediction"].diff().min() >= -1e-6 and line["correction"].abs().max() > 0.5


def test_the_monotonic_mlp_is_saved_and_loaded(tmp_path):
    model = fit_model(make_curved_table(), make_fast_overrides("mlp") | {"falling": ["b"]}).model
    model.save(tmp_path)
    pd.testing.assert_frame_equal(
        hybridml.load(tmp_path).predict(make_curved_table()), model.predict(make_curved_table())
    )
