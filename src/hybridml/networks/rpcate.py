"""RP-CATE: the Recurrent Perceptron-based Channel Attention Transformer Encoder.

Equation numbers are the paper's. Tensors are (members, channels, rows), and n is the number of
features. The PSD module (Eq. 1) is the sort, which `ResidualDataModule` does beforehand.

Each module runs in two ways. Without a context, the rows are a sorted sequence, as in the paper.
With one, the rows are independent, and each context holds the terms from a row's neighbours.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hybridml.kernels.pool import pool_cyclic_windows, unfold_cyclic_windows
from hybridml.kernels.scan import run_sigmoid_scan
from hybridml.networks.members import Dense, Members

# The norm of the initial prediction weights. The last sigmoids then need not saturate to reach an
# outlying residual.
PREDICTION_NORM = 10.0


class Context(NamedTuple):
    """The terms of one block that depend on the other rows."""

    recurrent_term: Tensor  # h(i−1)·W: (members, width, rows)
    others_max: Tensor  # over the window's other w − 1 rows: (members, n, rows)
    others_mean: Tensor


class Trace(NamedTuple):
    """One block's values. An ablated module leaves None."""

    h: Tensor | None
    y_rp: Tensor
    attentions: Tensor | None
    y_ffm: Tensor


class RecurrentPerceptron(nn.Module):
    """h(i) = σ(PSD(i)·U + h(i−1)·W + b), then a sigmoid MLP back to n channels (Eqs. 2 to 4)."""

    def __init__(self, members: int, n: int, width: int, gain: float) -> None:
        super().__init__()
        self.U = Dense(members, n, (width, "identity"), gain=gain)
        self.W = nn.Parameter(torch.empty(members, width, width).uniform_(-1, 1) / width**0.5)
        self.mlp = Dense(members, width, (width, "sigmoid"), (n, "sigmoid"), gain=gain)

    def forward(self, psd: Tensor, context: Context | None) -> tuple[Tensor, Tensor]:
        drive = self.U(psd)
        h = (
            run_sigmoid_scan(drive, self.W)
            if context is None
            else (drive + context.recurrent_term).sigmoid()
        )
        return h, self.mlp(h)

    def compute_recurrent_term(self, h: Tensor) -> Tensor:
        return nn.functional.pad(self.W.mT @ h[:, :, :-1], (1, 0))


def create_pseudo_image(y_rp: Tensor, w: int) -> Tensor:
    """The PID of Eq. 5, for a square w = k²: (members, n, rows) → (members, rows, k, k, n).

    Global pooling ignores the arrangement, so `ChannelAttention` pools the window directly.
    """
    k = math.isqrt(w)
    return unfold_cyclic_windows(y_rp, w).unflatten(-1, (k, k)).movedim(1, -1)


class ChannelAttention(nn.Module):
    """softmax(σ(FFN¹(max) + FFN²(mean))) over each row's cyclic window (Eqs. 5 to 11)."""

    def __init__(self, members: int, n: int, width: int, w: int) -> None:
        super().__init__()
        self.w = w
        self.ffn1 = Dense(members, n, (width, "relu"), (n, "identity"))
        self.ffn2 = Dense(members, n, (width, "relu"), (n, "identity"))

    def forward(self, y_rp: Tensor, context: Context | None) -> Tensor:
        if context is None or self.w == 1:
            h_max, h_avg = (y_rp, y_rp) if self.w == 1 else pool_cyclic_windows(y_rp, self.w)
        else:
            h_max = torch.maximum(y_rp, context.others_max)
            h_avg = context.others_mean.lerp(y_rp, 1 / self.w)
        return self.compute_attention(h_max, h_avg)

    def compute_attention(self, h_max: Tensor, h_avg: Tensor) -> Tensor:
        return (self.ffn1(h_max) + self.ffn2(h_avg)).sigmoid().softmax(1)

    def pool_neighbours(self, y_rp: Tensor) -> tuple[Tensor, Tensor]:
        return pool_cyclic_windows(y_rp.roll(-1, -1), max(self.w - 1, 1))


class Block(nn.Module):
    """Recurrent perceptron, channel attention (Eq. 12) and the feed-forward module (Eq. 13)."""

    def __init__(
        self, members: int, n: int, width: int, w: int | None, recurrent: bool, gain: float
    ) -> None:
        super().__init__()
        self.rp = RecurrentPerceptron(members, n, width, gain) if recurrent else None
        self.attention = ChannelAttention(members, n, width, w) if w else None
        hidden = (width, "sigmoid")
        self.ffn3 = Dense(members, n, hidden, hidden, (n, "sigmoid"), gain=gain)

    def forward(self, psd: Tensor, context: Context | None) -> Trace:
        h, y_rp = self.rp(psd, context) if self.rp else (None, psd)
        attentions = self.attention(y_rp, context) if self.attention else None
        weighted = y_rp if attentions is None else y_rp * attentions
        return Trace(h, y_rp, attentions, self.ffn3(weighted))

    def standardize_member(self, member: int, psd: Tensor, spread: float) -> Tensor:
        """`Dense.standardize_member` for the block, with W = 0 and uniform attention."""
        y_rp = psd
        if self.rp:
            h = self.rp.U.standardize_member(member, psd, spread).sigmoid()
            y_rp = self.rp.mlp.standardize_member(member, h, spread)
        weighted = y_rp / len(y_rp) if self.attention else y_rp
        return self.ffn3.standardize_member(member, weighted, spread)

    def extract_context(self, trace: Trace) -> Context:
        empty = trace.y_rp[:, :0]
        recurrent_term = (
            self.rp.compute_recurrent_term(trace.h) if self.rp and trace.h is not None else empty
        )
        pooled = self.attention.pool_neighbours(trace.y_rp) if self.attention else (empty, empty)
        return Context(recurrent_term, *pooled)


class RPCATE(Members):
    """N blocks and the linear prediction module (Algorithm 1, Eq. 14).

    `recurrent=False` and `w=None` are the ablations: the module becomes the identity.
    `spread` selects the initialisation from the data; without it, `gain` scales Glorot's.
    """

    tag = "RPCATE"
    recordable = True
    smooth = False  # the context is piecewise linear in the sort feature

    def __init__(
        self,
        *,
        members: int,
        features: int,
        w: int | None,
        N: int,
        width: int,
        recurrent: bool = True,
        gain: float = 1.0,
        spread: float | None = None,
    ) -> None:
        super().__init__()
        self.spread = spread
        if width <= features:  # Eqs. 10 and 13 require hidden layers wider than n
            width = 16 * (features // 16 + 1)  # a multiple of the vector length
        self.blocks = nn.ModuleList(
            Block(members, features, width, w, recurrent, gain) for _ in range(N)
        )
        # Eq. 14 has one bias a row, which is undefined for a new row. Here it is a scalar.
        self.prediction = Dense(members, features, (1, "identity"))

    def forward(self, psd: Tensor, contexts: list[Context] | None = None) -> Tensor:
        """(members, n, rows) → (members, rows)."""
        *_, last = self.iterate_traces(psd, contexts)
        return self.prediction(last.y_ffm).squeeze(1)

    @torch.no_grad()
    def initialize_member(self, member: int, x: Tensor, y: Tensor) -> None:
        """Make every layer pass on the signal, which a block's six sigmoids otherwise attenuate."""
        if self.spread is None:
            return
        y_ffm = torch.zeros_like(x.T)
        for block in self.blocks:
            y_ffm = Block.standardize_member(block, member, y_ffm + x.T, self.spread)  # type: ignore[arg-type]
        weight = self.prediction.packed[member, :-1]
        weight.copy_(weight.sign() * PREDICTION_NORM / len(weight) ** 0.5)
        self.prediction.packed[member, -1] = -weight @ y_ffm.mean(1)

    def iterate_traces(self, psd: Tensor, contexts: list[Context] | None = None) -> Iterator[Trace]:
        trace = None
        for index, block in enumerate(self.blocks):
            # This follows the paper's text. Algorithm 1 omits the previous output.
            block_input = psd if trace is None else trace.y_ffm + psd
            trace = block(block_input, contexts[index] if contexts else None)
            yield trace

    def compute_contexts(self, psd: Tensor) -> list[Context]:
        """Each block's context for every row of a sorted sequence."""
        pairs = zip(self.blocks, self.iterate_traces(psd), strict=True)
        return [Block.extract_context(block, trace) for block, trace in pairs]  # type: ignore[arg-type]
