"""The PyTorch adapter: its undocumented interfaces, for which pyproject.toml bounds its version."""

import warnings

import torch
from torch import Tensor, nn


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether `module` or a submodule has a forward hook or a forward pre-hook."""
    return any(child._forward_hooks or child._forward_pre_hooks for child in module.modules())


def run_tanh_rnn(inputs: Tensor, state: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The functional form of a one-layer `nn.RNN` without biases: (outputs, final state).

    `inputs` is (steps, batch, features), and `weights` is [weight_ih, weight_hh].
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # they are not one flat buffer
        return torch.rnn_tanh(inputs, state, weights, False, 1, 0.0, True, False, False)
