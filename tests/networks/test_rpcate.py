import copy

import literal_rpcate
import numpy as np
import pytest
import torch
from helpers import fit_model, make_curved_table, make_dataset

from hybridml.learners.base import make_learner
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.module import ResidualModule
from hybridml.networks.rpcate import RPCATE, create_pseudo_image

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
IMPLEMENTATIONS = [
    pytest.param("cpu", torch.float32, id="compiled"),
    pytest.param("cpu", torch.float64, id="rnn form"),
    pytest.param("cuda", torch.float32, id="cudnn", marks=requires_gpu),
]


@pytest.mark.parametrize(("device", "dtype"), IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("rows", "w", "N", "recurrent"),
    [
        (40, 9, 1, True),
        (30, 25, 3, True),
        (6, 25, 2, True),
        (20, 1, 2, True),
        (20, None, 2, True),
        (20, 4, 2, False),
    ],
)
def test_values_and_gradients_match_the_papers_equations(device, dtype, rows, w, N, recurrent):
    torch.manual_seed(0)
    network = RPCATE(members=2, features=3, w=w, N=N, width=16, recurrent=recurrent, gain=3)
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # so that no bias is zero
    x, direction = torch.randn(2, 3, rows), torch.randn(2, rows)

    reference = copy.deepcopy(network).double()
    expected = torch.stack([literal_rpcate.rpcate(reference, k, x[k].T.double()) for k in range(2)])
    (expected * direction).sum().backward()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = network.to(device, dtype)(x.to(device, dtype))
        (actual * direction.to(device)).sum().backward()

    tolerance = 1e-12 if dtype == torch.float64 else 2e-5
    tolerances = {
        "atol": tolerance,
        "rtol": 10 * tolerance,
        "check_dtype": False,
        "check_device": False,
    }
    torch.testing.assert_close(actual, expected, **tolerances)
    for parameter, reference_parameter in zip(
        network.parameters(), reference.parameters(), strict=True
    ):
        torch.testing.assert_close(parameter.grad, reference_parameter.grad, **tolerances)


def test_pseudo_image_is_eq_5():
    y = torch.randn(1, 3, 11)
    assert torch.equal(create_pseudo_image(y, 9)[0], literal_rpcate.pseudo_image_data(y[0].T, 9))


def test_loss_is_eq_15_for_each_member():
    options = {"model": "rpcate", "model.training.loss": "mse", "model.training.l2": 0.3}
    frame = make_curved_table(30)
    data = ResidualDataModule.from_arrays(frame[["a", "b"]], frame["y"], options=options)
    module, batch = ResidualModule(data), next(data.iterate_batches())
    network = module.network
    expected = 0
    for k in range(5):
        error = batch.y[k] - literal_rpcate.rpcate(network, k, batch.x[k].T)
        theta = torch.cat([parameter[k].flatten() for parameter in network.parameters()])
        expected += error.square().mean() + 0.3 * theta.square().sum().sqrt()
    torch.testing.assert_close(module.loss(batch), expected)


@pytest.mark.parametrize("w", [1, 9, 49])
def test_predicting_a_training_row_is_the_papers_forward_pass(w):
    fit = fit_model(
        make_curved_table(40), {"model": "rpcate", "steps": 30, "w": w, "data.sort_by": "b"}
    )
    corrector = fit.model.pipeline.heads[0].residual.coupling
    x = corrector.scale_inputs(fit.targets[0].task.features, fit.targets[0].task.mechanism)[
        fit.targets[0].task.get_training_rows(2)
    ]
    x = x[x[:, 1].argsort()]
    expected = literal_rpcate.rpcate(corrector.predictor.network, 2, x.float())
    torch.testing.assert_close(corrector.predictor(x)[2], expected, atol=1e-5, rtol=1e-4)


def test_three_sort_values_score_as_well_through_the_lookup_as_in_training():
    frame = make_curved_table(150).assign(level=np.arange(150) % 3)
    frame["y"] += frame["level"]
    overrides = {"model": "rpcate", "steps": 800, "data.sort_by": "level"}
    fit = fit_model(frame, overrides)
    data = ResidualDataModule(
        fit.targets[0].task, make_learner(make_dataset(frame, overrides)[1].model)
    )
    predictor = fit.model.pipeline.heads[0].residual.coupling.predictor
    batches = data.iterate_batches()
    in_training = np.mean(
        [(predictor.network(b.x) - b.y).abs().mean() for b in map(next, [batches] * 20)]
    )
    looked_up = (predictor(data.scaled.x) - data.scaled.y).abs()
    assert (
        np.mean([looked_up[k, pool].mean() for k, pool in enumerate(data.pools)])
        < 1.05 * in_training
    )
    assert in_training < 0.1


def test_a_large_table_keeps_steps_and_context_bounded():
    overrides = {"model": "rpcate", "steps": 2, "batch_rows": 64}
    fit = fit_model(make_curved_table(3000), overrides)
    data = ResidualDataModule(
        fit.targets[0].task, make_learner(make_dataset(make_curved_table(), overrides)[1].model)
    )
    assert next(data.iterate_batches()).y.shape[1] <= 64
    assert len(fit.model.pipeline.heads[0].residual.coupling.predictor.knots) <= 5 * 64


@pytest.mark.parametrize("features", [1, 4, 30])
def test_initialization_from_the_data_passes_the_signal_through_all_blocks(features):
    x = torch.randn(100, features, generator=torch.Generator().manual_seed(0))
    deviations = {}
    for spread in (None, 0.5):
        torch.manual_seed(0)
        network = RPCATE(members=3, features=features, w=9, N=2, width=16, gain=2, spread=spread)
        for member in range(3):
            network.initialize_member(member, x, x[:, 0])
        deviations[spread] = network(x.T.expand(3, -1, -1)).std(1)
    assert deviations[None].max() < 0.1 < deviations[0.5].min()


def test_initialization_from_constant_features_keeps_the_weights_small():
    network = RPCATE(members=1, features=3, w=9, N=2, width=16, spread=0.5)
    network.initialize_member(0, torch.full((7, 3), 0.3), torch.zeros(7))
    assert all(weight.abs().max() < 10 for weight in network.parameters())
