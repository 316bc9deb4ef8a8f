"""The periodic embedding that the two MLPs share."""

import math

import torch
from torch import Tensor

from hybridml.kernels.compiled import Kind
from hybridml.kernels.symbols import Symbol


def compute_periodic_embedding(x: Tensor, frequencies: Tensor, phases: Tensor) -> Tensor:
    """[x, sin(2π(f·x + φ))]: (members, n, rows) → (members, n · (waves + 1), rows).

    The frequencies f and the phases φ are (members, n, waves, 1).
    """
    if isinstance(x, Symbol):
        start = x.tape.register_weights(frequencies, phases)
        return torch.cat([x, x.record(Kind.WAVES, channels=phases[0].numel(), weights=start)], 1)
    waves = torch.sin(2 * math.pi * torch.addcmul(phases, frequencies, x[:, :, None]))
    return torch.cat([x, waves.flatten(1, 2)], 1)
