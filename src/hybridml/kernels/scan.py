"""The recurrence h(i) = σ(drive(i) + h(i−1)·W), from h(0) = 0."""

import torch
from torch import Tensor

from hybridml.kernels.autograd import apply_operation
from hybridml.kernels.compiled import Kind
from hybridml.kernels.symbols import Symbol
from hybridml.kernels.torch_adapter import run_tanh_rnn

MAX_CUDNN_ROWS = 65_535  # cuDNN's maximum sequence length


def run_sigmoid_scan(drive: Tensor, weight: Tensor) -> Tensor:
    """Drive (members, width, rows) and W (members, width, width) → states, shaped as the drive."""
    if isinstance(drive, Symbol):
        if weight.shape[1:] != (drive.channels, drive.channels):  # kernels check no bounds
            raise ValueError(f"{drive.channels} channels do not fit a W of shape {weight.shape}")
        return drive.record(Kind.SCAN, weights=drive.tape.register_weights(weight))
    return apply_operation(run_sigmoid_scan, run_sigmoid_scan_portable, (), drive, weight)


def run_sigmoid_scan_portable(drive: Tensor, weight: Tensor) -> Tensor:
    """The recurrence as one standard tanh RNN, which cuDNN runs on a GPU.

    With u = 2h − 1: u(i) = tanh(drive(i)/2 + 1ᵀW/4 + u(i−1)·W/4), from u(0) = −1.
    The members share the call through a block-diagonal W.
    """
    members, width, _ = drive.shape
    # 0·NaN would reach the other blocks, so a diverged member is masked to 0, and then to NaN.
    is_finite = drive.isfinite().all((1, 2), keepdim=True) & weight.isfinite().all((1, 2), True)
    drive, weight = drive.where(is_finite, 0), weight.where(is_finite, 0)
    inputs = (drive / 2 + weight.sum(1)[:, :, None] / 4).flatten(0, 1).T[:, None]
    identity = torch.eye(members * width, dtype=drive.dtype, device=drive.device)
    weights = [identity, torch.block_diag(*(weight.mT / 4)).contiguous()]
    state, segments = drive.new_full((1, 1, members * width), -1), []
    for segment in inputs.contiguous().split(MAX_CUDNN_ROWS):
        u, state = run_tanh_rnn(segment, state, weights)
        segments.append(u[:, 0])
    states = (torch.cat(segments).T.unflatten(0, (members, width)) + 1) / 2
    return states.where(is_finite, torch.nan)
