"""Operations on a window's steps: a list of tensors (members, channels, rows), oldest first."""

from collections.abc import Callable

import torch
from torch import Tensor

from hybridml.kernels.compiled import Kind
from hybridml.kernels.symbols import Symbol


def apply_to_steps(layers: Callable[[Tensor], Tensor], steps: list[Tensor]) -> list[Tensor]:
    """Apply the row-wise `layers` to every step. Tensors are concatenated for one call."""
    if isinstance(steps[0], Symbol):
        return [layers(step) for step in steps]
    return list(layers(torch.cat(steps, 2)).unflatten(2, (len(steps), -1)).unbind(2))


def add_recurrent_term(drive: Tensor, state: Tensor, weight: Tensor) -> Tensor:
    """drive + state·W for each row, with W (members, width, width)."""
    if isinstance(drive, Symbol):
        return drive.record(Kind.CARRY, state, weights=drive.tape.register_weights(weight))
    return drive.baddbmm(weight.mT, state)


def pool_steps(steps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The max and the mean over the steps."""
    if not isinstance(steps[0], Symbol):
        stacked = torch.stack(steps, 2)
        return stacked.amax(2), stacked.mean(2)
    maximum = mean = steps[0]
    for count, step in enumerate(steps[1:], start=2):
        maximum, mean = torch.maximum(maximum, step), mean.lerp(step, 1 / count)
    return maximum, mean
