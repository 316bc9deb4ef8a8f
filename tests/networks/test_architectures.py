"""The defining properties of each baseline, against PyTorch's modules where it has them."""

import numpy as np
import pytest
import torch
from helpers import fit_model, make_curved_table, make_dataset
from torch import nn

from hybridml.learners.base import make_learner
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.dinn import DinnModule, compute_correlations
from hybridml.model.predictors import build_windows
from hybridml.networks.dgdl import DGDL
from hybridml.networks.rada import RADA
from hybridml.networks.rbfnn import RBFNN
from hybridml.networks.recurrent import Recurrent
from hybridml.networks.tcn import TCN
from hybridml.networks.tgcns import TGCNS
from hybridml.networks.time_windows import TimeWindows
from hybridml.networks.transformer import EncoderLayer, Transformer


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_a_window_is_the_rows_below_and_then_the_row_itself():
    sequence = torch.tensor([[[10.0, 20, 30, 40]]])
    windows = build_windows(torch.tensor([[[35.0, 15]]]), torch.tensor([[3, 1]]), sequence, 3)
    assert windows[0, :, 0].T.tolist() == [[20, 30, 35], [10, 10, 15]]


def test_training_rows_and_new_rows_get_their_windows_by_one_rule():
    frame, overrides = (
        make_curved_table(40).round(1),
        {"model": "lstm", "steps": 5, "w": 4, "members": 1},
    )
    fit = fit_model(frame, overrides)
    data = ResidualDataModule(
        fit.targets[0].task, make_learner(make_dataset(frame, overrides)[1].model)
    )
    (rows,), predictor = (
        data.select_context_rows(40),
        fit.model.pipeline.heads[0].residual.coupling.predictor,
    )
    in_training = predictor.network(data.get_batch(rows[None]).x)
    torch.testing.assert_close(predictor(data.scaled.x[rows]), in_training)


def to_rows_first(x, member):
    """One member's (steps, channels, rows) → (rows, steps, channels), as PyTorch's layers take."""
    return x[member].movedim(-1, 0)


def stack_state(copies, prefix=""):
    """The state dict in which version 0.2 saved these modules, one for each member."""
    return {f"{prefix}copies.{key}": x for key, x in nn.ModuleList(copies).state_dict().items()}


@pytest.mark.parametrize(("cell", "cell_class"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
@pytest.mark.parametrize("on_lags", [False, True])
def test_a_recurrent_network_equals_torchs_with_its_saved_weights(cell, cell_class, on_lags):
    def create_reference():
        head = [nn.Linear(6, 20), nn.SiLU(), nn.Linear(20, 10), nn.SiLU(), nn.Linear(10, 1)]
        cell = cell_class(3, 6, batch_first=True)
        return nn.ModuleDict({"cell": cell, "head": nn.Sequential(*head)})

    references, windows = [create_reference(), create_reference()], 3 * torch.randn(2, 5, 3, 7)
    network = Recurrent(members=2, features=3, cell=cell, width=6)
    outer = TimeWindows(network, 5, 3) if on_lags else network
    outer.load_state_dict(stack_state(references, "network." * on_lags))
    for member, reference in enumerate(references):
        states = reference.cell(to_rows_first(windows, member))[0][:, -1]
        torch.testing.assert_close(network.cell(windows)[member].T, states)
        torch.testing.assert_close(network(windows)[member], reference.head(states)[:, 0])


@pytest.mark.parametrize("w", [5, 12])
def test_the_encoder_layer_equals_torchs(w):
    layer, h = EncoderLayer(2, 8, heads=2), torch.randn(2, w, 8, 3)
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    weights = {name: weight[1].squeeze(-1) for name, weight in layer.state_dict().items()}
    names = {
        "self_attn.in_proj_": ["query", "key_value"],
        "self_attn.out_proj.": ["merge"],
        "norm1.": ["norm"],
        "norm2.": ["feed_forward.0"],
        "linear1.": ["feed_forward.1"],
        "linear2.": ["feed_forward.2"],
    }
    reference = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, norm_first=True)
    reference.load_state_dict(
        {
            prefix + kind: torch.cat([weights[f"{source}.{kind}"] for source in sources])
            for prefix, sources in names.items()
            for kind in ("weight", "bias")
        }
    )
    expected = reference(to_rows_first(h, 1))
    for query_count in (w, 1):
        actual = to_rows_first(layer(h, query_count), 1)
        torch.testing.assert_close(actual, expected[:, -query_count:])


def test_the_transformer_attends_to_earlier_rows():
    windows = torch.randn(1, 5, 3, 2, requires_grad=True)
    Transformer(members=1, features=3, w=5, N=1, width=8, heads=2)(windows).sum().backward()
    assert (windows.grad.abs().sum(2) > 0).all()


@pytest.mark.parametrize("w", [9, 24, 25])
def test_the_tcn_equals_dilated_causal_convolutions(w):
    tcn = TCN(members=1, features=2, levels=3, channels=5, kernel=3, dropout=0)
    windows = torch.randn(1, w, 2, 4)
    h = to_rows_first(windows, 0).mT
    for index, level in enumerate(tcn.levels):
        hidden = h
        for layer in level.convolutions[::2]:
            weight = layer.length[0] * nn.functional.normalize(layer.direction[0])
            weight, bias = weight.unflatten(1, (3, -1)).mT, layer.bias.data.normal_().flatten()
            padded = nn.functional.pad(hidden, (2 * 2**index, 0))
            hidden = nn.functional.conv1d(padded, weight, bias, dilation=2**index).relu()
        h = (hidden + (h if index else level.shortcut.weight @ h + level.shortcut.bias)).relu()
    torch.testing.assert_close(tcn(windows), tcn.head(h[None, :, :, -1].mT)[:, 0])


def test_the_rbfnn_fits_from_its_initialization_alone():
    x = torch.rand(200, 2) * 4 - 2
    y, network = x[:, 0].sin() + x[:, 1], RBFNN(members=2, features=2, centres=30)
    network.initialize_member(1, x, y)
    assert (network(x.T.expand(2, -1, -1))[1] - y).abs().mean() < 0.1 * y.std()


def test_tgcns_learns_one_graph_for_all_rows():
    network = TGCNS(members=1, features=4, w=3, channels=6, layers=2)
    windows = torch.randn(1, 3, 4, 5)
    adjacency = network.compute_adjacency(network.gtc(windows))
    torch.testing.assert_close(adjacency.sum(2), torch.ones(1, 4, 1))
    network(windows).sum().backward()
    assert network.sources.grad.abs().sum() > 0


def test_dgdl_infers_a_graph_for_each_row():
    network = DGDL(members=1, features=4, w=3, channels=6, hops=2, beta=0.5)
    adjacency = network.compute_adjacency(network.gtc(torch.randn(1, 3, 4, 2)))
    torch.testing.assert_close(adjacency.sum(2), torch.ones(1, 4, 2))
    assert adjacency.diff().abs().max() > 1e-3


def test_radas_gate_prevents_over_smoothing():
    network = RADA(members=1, features=5, w=3, channels=8, layers=8)
    windows = torch.randn(1, 3, 5, 20)
    gated_spread = network.embed_nodes(windows).std(1).mean()
    for layer in network.layers:
        layer.gate.bias.data.fill_(50)  # the gate passes only the message
    assert gated_spread > 20 * network.embed_nodes(windows).std(1).mean()


def test_correlations_and_their_gradient():
    x, z = torch.randn(1, 3, 40).double(), torch.randn(1, 40).double().requires_grad_()
    r = compute_correlations(x, z)[0]
    np.testing.assert_allclose(r.detach(), np.corrcoef(x[0], z.detach())[-1, :3])
    centred_x, centred_z = x[0, 1] - x[0, 1].mean(), z[0] - z.mean()
    expected = r[1] * (centred_x / (centred_x @ centred_z) - centred_z / (centred_z @ centred_z))
    torch.testing.assert_close(torch.autograd.grad(r[1], z)[0][0], expected)


def test_dinns_loss_is_the_posters_eq_1():
    options = {"model": "dinn", "members": 1, "model.dinn.lam": 0.25}
    frame = make_curved_table(30)
    data = ResidualDataModule.from_arrays(frame[["a", "b"]], frame["y"], options=options)
    module, batch = DinnModule(data).requires_grad_(False), next(data.iterate_batches())
    X, D, Z = batch.x[0].numpy(), batch.y[0].numpy(), module.network(batch.x)[0].numpy()
    gaps = np.corrcoef(X, D)[-1, :-1] - np.corrcoef(X, Z)[-1, :-1]
    expected = 0.25 / 1.25 * ((D - Z) ** 2).sum() / 30 + 1 / 1.25 * (gaps**2).sum() / 30
    assert float(module.loss(batch)) == pytest.approx(expected, rel=1e-4)


def test_dinn_stops_once_the_correlations_are_met():
    def compute_error(goal):
        fit = fit_model(
            make_curved_table(),
            {"model": "dinn", "steps": 1500, "members": 2, "model.dinn.goal": goal},
        )
        return fit.targets[0].out_of_fold.eval("hybrid - truth").abs().mean()

    assert compute_error(goal=0.5) > 2 * compute_error(goal=0)
