"""Gives a sequence network each row's preceding rows in time, instead of sorted neighbours."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from hybridml.kernels.steps import add_recurrent_term, apply_to_steps, pool_steps
from hybridml.networks.members import Members
from hybridml.networks.rpcate import RPCATE, Block


class TimeWindows(Members):
    """Unfolds a row's features into a window for another network.

    A row holds `steps` groups of `lagged_count` features, oldest first. Any further features, such
    as a category, are repeated at every step.
    """

    def __init__(self, network: Members, steps: int, lagged_count: int) -> None:
        super().__init__()
        self.network, self.steps, self.lagged_count = network, steps, lagged_count

    def forward(self, x: Tensor) -> Tensor:
        """(members, features, rows) → (members, rows)."""
        size = self.steps * self.lagged_count
        steps = [
            x[:, start : start + self.lagged_count] for start in range(0, size, self.lagged_count)
        ]
        if size < x.size(1):
            steps = [torch.cat([step, x[:, size:]], 1) for step in steps]
        if isinstance(self.network, RPCATE):
            return run_rpcate_on_windows(self.network, steps)
        return self.network(torch.stack(steps, 1))

    def can_be_recorded(self) -> bool:
        return self.network.can_be_recorded()

    def group_by_member(self, tensors: Iterable[Tensor]) -> list[Sequence[Tensor]]:
        return self.network.group_by_member(tensors)


def run_rpcate_on_windows(network: RPCATE, steps: list[Tensor]) -> Tensor:
    """RP-CATE's output for the last row of each window: w of (members, n, rows) → (members, rows).

    Each window is a separate, ordered sequence. The cyclic window of Eq. 5 then spans the whole
    sequence, so all its rows share one attention, and none of them is later than the predicted row.
    """
    y_ffm: list[Tensor] = []
    for block in network.blocks:
        psd = [y + step for y, step in zip(y_ffm, steps, strict=True)] if y_ffm else steps
        weighted = _apply_attention(cast(Block, block), psd)
        required = weighted[-1:] if block is network.blocks[-1] else weighted
        y_ffm = apply_to_steps(cast(Block, block).ffn3, required)
    return network.prediction(y_ffm[-1]).squeeze(1)


def _apply_attention(block: Block, psd: list[Tensor]) -> list[Tensor]:
    """One block, up to its feed-forward module."""
    y_rp = psd
    if block.rp is not None:
        states: list[Tensor] = []
        for drive in apply_to_steps(block.rp.U, psd):
            states.append(
                (add_recurrent_term(drive, states[-1], block.rp.W) if states else drive).sigmoid()
            )
        y_rp = apply_to_steps(block.rp.mlp, states)
    if block.attention is None:
        return y_rp
    attentions = block.attention.compute_attention(*pool_steps(y_rp))
    return [y * attentions for y in y_rp]
