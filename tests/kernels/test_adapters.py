"""The undocumented interfaces of PyTorch, Lightning, numba and LightGBM that the adapters use."""

import runpy
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from torch import nn

from hybridml.kernels.torch_adapter import has_forward_hooks, run_tanh_rnn
from hybridml.learners.lightgbm_adapter import get_canonical_names
from hybridml.learners.network.lightning_adapter import advance_global_step

KERNEL_SOURCE = """
from hybridml.kernels.jit import jit_entry_point

@jit_entry_point
def double_first(values):
    return 2 * values[0]
"""
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "text": lambda content: b"not a pickle",
    "zeroed block": lambda content: content[:200] + bytes(64) + content[264:],
}


@pytest.fixture
def call_new_kernel(monkeypatch):
    """Defines and calls a kernel as a new process would, and returns its count of cache hits."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    source = Path("kernel.py").resolve()
    source.write_text(KERNEL_SOURCE)

    def call_kernel():
        kernel = runpy.run_path(str(source), run_name=__name__)["double_first"]
        assert kernel(np.array([21.0])) == 42
        return kernel.stats.cache_hits.total()

    return call_kernel


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_numba_cache_is_recompiled_and_replaced(call_new_kernel, suffix, corruption):
    assert call_new_kernel() == 0
    (path,) = Path("__pycache__").glob(f"*.{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert [call_new_kernel(), call_new_kernel()] == [0, 1]


def test_a_numba_cache_that_cannot_be_read_or_written_is_ignored(call_new_kernel):
    call_new_kernel()
    (path,) = Path("__pycache__").glob("*.nbi")
    path.unlink()
    path.mkdir()
    assert call_new_kernel() == 0


@pytest.mark.parametrize("method", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_of_a_submodule_are_detected(method):
    network = nn.Sequential(nn.Linear(1, 1))
    with getattr(network[0], method)(lambda *_: None):
        assert has_forward_hooks(network)
    assert not has_forward_hooks(network)


def test_the_functional_rnn_equals_the_module():
    rnn, inputs, state = nn.RNN(2, 3, bias=False), torch.randn(5, 1, 2), torch.randn(1, 1, 3)
    actual = run_tanh_rnn(inputs, state, list(rnn.parameters()))
    torch.testing.assert_close(actual, rnn(inputs, state))


def test_the_global_step_advances():
    trainer = Trainer(accelerator="cpu", logger=False)
    module = LightningModule()
    module.automatic_optimization = False
    trainer.strategy.connect(module)
    advance_global_step(trainer, 7)
    assert trainer.global_step == 7


def test_lightgbm_aliases_map_to_canonical_names():
    names = get_canonical_names()
    assert (names["eta"], names["num_leaves"]) == ("learning_rate", "num_leaves")
