"""The LSTM and GRU baselines, with the equations of `nn.LSTM` and `nn.GRU`."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import create_zeros
from hybridml.networks.layers import LinearLayer
from hybridml.networks.members import Members


class LSTM(nn.Module):
    """c ← f⊙c + i⊙g and h ← o⊙tanh(c), with the gates i, f, o and the candidate g from [x, h]."""

    def __init__(self, members: int, features: int, width: int) -> None:
        super().__init__()
        self.width, bound = width, width**-0.5
        self.gates = LinearLayer(members, features + width, 3 * width, "sigmoid", bound=bound)
        self.candidate = LinearLayer(members, features + width, width, "tanh", bound=bound)

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → the last h, (members, width, rows)."""
        h = c = create_zeros(windows[:, 0], self.width)
        for x in windows.unbind(1):
            inputs = torch.cat([x, h], 1)
            input_gate, forget_gate, output_gate = self.gates(inputs).chunk(3, 1)
            c = (forget_gate * c).addcmul(input_gate, self.candidate(inputs))
            h = output_gate * c.tanh()
        return h


class GRU(nn.Module):
    """h ← (1 − z)⊙tanh(W·x + b + r⊙(U·h + c)) + z⊙h, with the gates r and z from [x, h]."""

    def __init__(self, members: int, features: int, width: int) -> None:
        super().__init__()
        self.width, bound = width, width**-0.5
        self.gates = LinearLayer(members, features + width, 2 * width, "sigmoid", bound=bound)
        self.from_input = LinearLayer(members, features, width, bound=bound)
        self.from_state = LinearLayer(members, width, width)

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → the last h, (members, width, rows)."""
        h = create_zeros(windows[:, 0], self.width)
        for x in windows.unbind(1):
            reset_gate, update_gate = self.gates(torch.cat([x, h], 1)).chunk(2, 1)
            candidate = self.from_input(x).addcmul(reset_gate, self.from_state(h)).tanh()
            h = candidate.lerp(h, update_gate)
        return h


class Recurrent(Members):
    """An LSTM or a GRU over the window, and a 20, 10, 1 head on its last state."""

    tag = "Recurrent"
    recordable = True

    def __init__(self, *, members: int, features: int, cell: str, width: int) -> None:
        super().__init__()
        if cell not in ("lstm", "gru"):
            raise TypeError(f"cell={cell} must be lstm or gru")
        self.cell = (LSTM if cell == "lstm" else GRU)(members, features, width)
        self.head = nn.Sequential(
            LinearLayer(members, width, 20),
            nn.SiLU(),
            LinearLayer(members, 20, 10),
            nn.SiLU(),
            LinearLayer(members, 10, 1),
        )

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → (members, rows)."""
        return self.head(self.cell(windows)).squeeze(1)
