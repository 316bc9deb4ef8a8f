"""Converts a network in training into a row-wise predictor."""

import copy

import numpy as np
import torch

from hybridml.learners.network.datamodule import ResidualDataModule
from hybridml.model.predictors import ContextNetwork, Predictor, RowNetwork, WindowNetwork
from hybridml.networks.members import Members
from hybridml.networks.rpcate import RPCATE


def freeze_network(network: Members, data: ResidualDataModule) -> Predictor:
    """A predictor with a CPU copy of `network`, and the training rows that it needs as context."""
    network = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    for weight in network.parameters():
        weight.data = weight.data.clone()  # no longer a view of the optimiser's vector
    return create_predictor(network, data)


@torch.no_grad()
def create_predictor(network: Members, data: ResidualDataModule, final: bool = True) -> Predictor:
    """Like `freeze_network` without the copy, for a network on the CPU in eval mode.

    Unless `final`, each member stores only the rows of one step, so that all share a forward pass.
    """
    members, sort_feature = len(data.pools), data.task.sort_feature
    if isinstance(network, RPCATE):
        return _create_context_network(
            network, data, data.model.training.batch_rows if final else data.length
        )
    if data.model.window is None:
        return RowNetwork(network, members)
    stacked = np.stack(data.select_context_rows(data.length))
    sequence = data.scaled.x[stacked].float().mT.contiguous()
    return WindowNetwork(network, sort_feature, data.model.window, data.keys[stacked], sequence)


def _create_context_network(
    network: RPCATE, data: ResidualDataModule, max_rows: int
) -> ContextNetwork:
    """Run each member's sequence once, and keep the context of each distinct sort value."""
    keys, members = data.keys.numpy(), len(data.pools)
    sequences = data.select_context_rows(max_rows)
    # One grid for all members holds each one's piecewise-linear context exactly.
    knots = np.unique(keys[np.concatenate(sequences)])
    knots = knots if len(knots) > 1 else np.append(knots, knots[0] + 1)
    contexts = {}
    for length in set(map(len, sequences)):  # members with equally long sequences share a pass
        psd = data.x[np.stack([np.resize(rows, length) for rows in sequences])]
        with torch.inference_mode():
            blocks = network.compute_contexts(torch.from_numpy(psd.mT.copy()))
        fields = [field for block in blocks for field in block]
        for member, values in enumerate(torch.cat(fields, 1).double().numpy()):
            if len(sequences[member]) == length:
                contexts[member] = _interpolate_at_knots(knots, keys[sequences[member]], values.T)
    table = torch.from_numpy(np.stack([contexts[k] for k in range(members)], 1)).float()
    sizes = [field.shape[1] for field in fields]
    return ContextNetwork(network, data.task.sort_feature, torch.from_numpy(knots), table, sizes)


def _interpolate_at_knots(knots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values (rows, channels) at ascending keys, averaged over ties and interpolated linearly."""
    distinct, starts, ties = np.unique(keys, return_index=True, return_counts=True)
    means = np.add.reduceat(values, starts) / ties[:, None]
    position = np.interp(knots, distinct, np.arange(len(distinct)))
    below, above = means[np.floor(position).astype(int)], means[np.ceil(position).astype(int)]
    return below + (position % 1)[:, None] * (above - below)
