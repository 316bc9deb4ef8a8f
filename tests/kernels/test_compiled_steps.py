"""Compiled training against autograd and torch's optimisers."""

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer

from hybridml.kernels import autograd
from hybridml.learners.network import compiled_steps
from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.learners.network.dinn import DinnModule
from hybridml.learners.network.module import ResidualModule
from hybridml.learners.network.trainer import suppress_lightning_output

# Adam amplifies the rounding error of a gradient that is zero in theory, such as a key's bias.
WITHOUT_ADAM = {"model.training.optimizer": "momentum"}
CASES = {
    "rpcate": {"model": "rpcate"},
    "odd sizes": {"model": "rpcate", "w": 4, "N": 3, "model.network.width": 7, "batch_rows": 21},
    "no window": {"model": "rpcate", "w": 1, "N": 1, "model.training.schedule": "constant"},
    "no attention": {"model": "rpcate_no_attention", "model.training.clip": 0.05},
    "no recurrence": {"model": "rpcate_no_rp", "model.training.l2": 0.01},
    "time windows": {"model": "rpcate", "model.network.time_window": [3, 2]},
    "windows alone": {"model": "rpcate_no_attention", "model.network.time_window": [7, 1]},
    "mlp": {"model": "mlp", "model.network.width": 10, "model.training.beta": 0.5},
    "ann": {"model": "ann", "model.training.weight_decay": 0.01},
    "rbfnn": {"model": "rbfnn", "model.network.centres": 11},
    "no momentum": {"model": "ann", "model.training.momentum": 0},
    "dinn": {"model": "dinn", "batch_rows": 21, "model.dinn.lam": 0.1},
    "lstm": {"model": "lstm", "w": 4},
    "lstm on lags": {"model": "lstm", "model.window": None, "model.network.time_window": [3, 2]},
    "gru": {"model": "gru", "w": 5, "model.network.width": 7},
    "transformer": {"model": "transformer", "w": 10, "N": 2, **WITHOUT_ADAM},
    "tcn": {
        "model": "tcn",
        "w": 9,
        "model.training.l2": 0.01,
        "model.training.clip": 0.5,
        **WITHOUT_ADAM,
    },
    "tcn of even length": {"model": "tcn", "w": 12, "model.network.channels": 7, **WITHOUT_ADAM},
    "tcn of one step": {"model": "tcn", "w": 1, "model.network.channels": 7},
    "rada": {"model": "rada", "w": 3, **WITHOUT_ADAM},
    "dgdl": {"model": "dgdl", "w": 3, **WITHOUT_ADAM},
    "tgcns": {"model": "tgcns", "w": 3},
}


def train_module(options, by_autograd=False, callbacks=None, prepare=lambda module: None):
    """A module after 12 steps, in rounds of 4."""
    x = np.random.default_rng(0).normal(size=(60, 7))
    x[:, 0] = x[:, 0].round(1)  # the sort feature has ties
    options = {"members": 3, "steps": 12, "lr": 0.01, **options}
    if options["model"].startswith("rpcate"):  # weights scaled on the data amplify rounding errors
        options["model.network.spread"] = None
    data = ResidualDataModule.from_arrays(x, np.sin(x).sum(1), options=options)
    data.rounds = 3
    torch.manual_seed(0)
    base_class = DinnModule if data.model.dinn else ResidualModule

    class CustomModule(base_class):
        def loss(self, batch):
            return super().loss(batch)

    module = (CustomModule if by_autograd else base_class)(data)
    prepare(module)
    disabled_options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    with suppress_lightning_output():
        trainer = Trainer(
            accelerator="cpu", limit_val_batches=0, callbacks=callbacks, **disabled_options
        )
        trainer.fit(module, data)
    return module


def get_training_state(module):
    (optimizer,) = module.trainer.optimizers
    (vector,) = optimizer.param_groups[0]["params"]
    actual = {"weights": vector.detach(), "gradient": vector.grad, **optimizer.state[vector]}
    return actual | {"lr": optimizer.param_groups[0]["lr"], **module.trainer.callback_metrics}


@pytest.mark.parametrize("case", CASES)
def test_compiled_steps_are_those_of_plain_torch(case, monkeypatch):
    compiled = train_module(CASES[case])
    monkeypatch.setattr(autograd, "supports_kernels", lambda _: False)
    plain = train_module(CASES[case], by_autograd=True)
    assert compiled.compiled and not plain.compiled
    assert compiled.global_step == plain.global_step == 12
    actual, expected = get_training_state(compiled), get_training_state(plain)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        size = float(torch.as_tensor(value).abs().max())
        torch.testing.assert_close(actual[name], value, rtol=0, atol=2e-4 * size, msg=name)


@pytest.mark.parametrize("case", ["lstm", "tcn", "mlp", "dinn", "rpcate"])
def test_the_result_does_not_depend_on_the_tile_size(case, monkeypatch):
    expected = get_training_state(train_module(CASES[case]))
    monkeypatch.setattr(compiled_steps, "MIN_TILE_ROWS", 9)
    monkeypatch.setattr(compiled_steps, "TILE_VALUES", 0)
    torch.testing.assert_close(
        get_training_state(train_module(CASES[case])), expected, rtol=1e-3, atol=1e-5
    )


def test_dropout_trains_by_autograd():
    assert not train_module(CASES["tcn"] | {"model.network.dropout": 0.1}).compiled


def test_the_result_is_the_same_on_any_number_of_cores(monkeypatch):
    results = []
    for cores in (1, 2, 3):
        monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
        module = train_module(CASES["rpcate"])
        assert len(module.compiled.workspaces) == cores
        results.append(get_training_state(module))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["rpcate", "mlp", "gru", "tcn", "dinn"])
def test_a_diverged_member_affects_no_other(case, monkeypatch):
    def set_nan_weights(module):
        for weight in module.network.get_member_state(0):
            weight.fill_(torch.nan)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # so that all members share one workspace
    expected, diverged = (
        train_module(CASES[case]).network,
        train_module(CASES[case], prepare=set_nan_weights).network,
    )
    assert all(weight.isnan().all() for weight in diverged.get_member_state(0))
    torch.testing.assert_close(
        diverged.get_member_state(1), expected.get_member_state(1), rtol=0, atol=0
    )


def test_a_callback_sees_a_gradient_in_each_round():
    class GradientRecorder(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            norms[trainer.global_step] = float(optimizer.param_groups[0]["params"][0].grad.norm())

    norms = {}
    assert train_module(CASES["rpcate"], callbacks=GradientRecorder()).compiled
    assert list(norms) == [0, 4, 8] and min(norms.values()) > 0


def test_a_hook_is_called_in_every_step_and_a_frozen_weight_is_unchanged():
    calls, before = [], []

    def add_hook(module):
        module.network.prediction.register_forward_hook(lambda *_: calls.append(1))

    def freeze(module):
        before.append(module.network.prediction.packed.requires_grad_(False).clone())

    train_module(CASES["rpcate"], prepare=add_hook)
    assert len(calls) == 12
    assert torch.equal(
        train_module(CASES["rpcate"], prepare=freeze).network.prediction.packed, *before
    )
