"""The base class that trains several independent networks, the members, as one module."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hybridml.errors import InputError
from hybridml.kernels.dense import ACTIVATIONS, Layer, apply_dense_layers, unpack_weights
from hybridml.kernels.dispatch import supports_kernels
from hybridml.kernels.torch_adapter import has_forward_hooks
from hybridml.networks.migration import stack_copies

MIN_DEVIATION = 1e-5  # below this, a layer's input is constant apart from rounding


class Members(nn.Module):
    """Maps (members, features, rows) to (members, rows). The members are independent.

    Every parameter has the member as its first axis, so each operation serves all members. A
    network over windows takes (members, w, features, rows).
    """

    # Whether `forward` uses only operations of kernels/symbols.py. It is not inherited.
    recordable: ClassVar[bool] = False
    blueprint: Any  # the specification that built this network, saved with the weights
    legacy_state: Mapping[str, Tensor] | None = None  # as loaded, if it had to be converted

    def can_be_recorded(self) -> bool:
        return bool(vars(type(self)).get("recordable"))

    def supports_compilation(self) -> bool:
        """Whether the kernels can replace `forward` without changing its behaviour."""
        return (
            self.can_be_recorded()
            and all(map(supports_kernels, self.parameters()))
            and not has_forward_hooks(self)
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        converted = stack_copies(state_dict, self.state_dict())
        self.legacy_state = None if converted is state_dict else state_dict
        return super().load_state_dict(converted, *args, **kwargs)

    def group_by_member(self, tensors: Iterable[Tensor]) -> list[Sequence[Tensor]]:
        """Regroup the parameters (or their gradients, or the state) into one list a member."""
        return list(zip(*(tensor.unbind() for tensor in tensors), strict=True))

    def compute_norms(self) -> Tensor:
        """The Euclidean norm of each member's parameters: (members,)."""
        groups = self.group_by_member(self.parameters())
        return torch.stack([torch.cat([p.flatten() for p in group]).norm() for group in groups])

    def get_member_state(self, member: int) -> Sequence[Tensor]:
        """Views of one member's weights; writing to them changes the network."""
        return self.group_by_member(self.state_dict().values())[member]

    def set_member_state(self, member: int, state: Sequence[Tensor]) -> None:
        for target, source in zip(self.get_member_state(member), state, strict=True):
            target.copy_(source)

    def initialize_member(self, member: int, x: Tensor, y: Tensor) -> None:
        """Optionally initialise `member` from its training data, x (rows, n) and y (rows,)."""


class Copies(Members):
    """Members made of separate copies of a user's ordinary module.

    A copy maps (rows, features), or windows (rows, w, features), to (rows,) or (rows, 1).
    """

    def __init__(self, copies: Iterable[nn.Module]) -> None:
        super().__init__()
        self.copies = nn.ModuleList(copies)

    def forward(self, x: Tensor) -> Tensor:
        """(members, features, rows) or (members, w, features, rows) → (members, rows)."""
        rows_first = x.movedim(-1, 1).contiguous()
        outputs = torch.stack([copy(rows_first[k]).flatten() for k, copy in enumerate(self.copies)])
        if outputs.shape[1] != x.shape[-1]:
            raise InputError(f"{type(self.copies[0]).__name__} must return one number for each row")
        return outputs

    def group_by_member(self, tensors: Iterable[Tensor]) -> list[Sequence[Tensor]]:
        flat = list(tensors)
        size = len(flat) // len(self.copies)
        return [flat[start : start + size] for start in range(0, len(flat), size)]


class Dense(nn.Module):
    """Dense layers for every member: (members, fan_in, rows) → (members, last size, rows).

    Each of `layers` is a size and an activation. Weights start Glorot-uniform, times `gain`.
    """

    def __init__(
        self, members: int, fan_in: int, *layers: tuple[int, str], gain: float = 1.0
    ) -> None:
        super().__init__()
        fans_in = [fan_in, *(size for size, _ in layers)]
        self.layers = tuple(Layer(n, *layer) for n, layer in zip(fans_in, layers, strict=False))
        packed = torch.zeros(members, sum((n + 1) * size for n, size, _ in self.layers))
        for weight, _ in unpack_weights(packed, self.layers):
            bound = gain * (6 / (weight.shape[1] + weight.shape[2])) ** 0.5
            weight.uniform_(-bound, bound)
        self.packed = nn.Parameter(packed)

    def forward(self, x: Tensor) -> Tensor:
        return apply_dense_layers(x, self.packed, self.layers)

    @torch.no_grad()
    def standardize_member(self, member: int, x: Tensor, spread: float) -> Tensor:
        """Give each layer's pre-activations on x (fan_in, rows) the standard deviation `spread`.

        Their means are standard normal, or 0 in a layer that narrows. Returns the output.
        """
        pairs = unpack_weights(self.packed[member : member + 1], self.layers)
        for layer, ((weight,), (bias,)) in zip(self.layers, pairs, strict=True):
            deviation = (weight @ x).var(1, correction=0).mean().sqrt()
            weight *= spread / deviation if deviation > MIN_DEVIATION else 1
            is_bottleneck = layer.fan_out < layer.fan_in
            offsets = 0 if is_bottleneck else torch.randn_like(bias)
            bias.copy_(offsets - weight @ x.mean(1, keepdim=True))
            x = ACTIVATIONS[layer.activation](weight @ x + bias)
        return x
