"""Converts the state of a built-in network that version 0.2 saved as one copy per member."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

COPY_KEY = re.compile(r"((?:network\.)?)copies\.(\d+)\.(.+)")
# A ReLU that was a module of an `nn.Sequential` is now part of the preceding layer.
RENAMED_INDEX = re.compile(r"(convolutions|feed_forward)\.3\.")


def stack_copies(state: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """`state` with the keys and shapes of `target`. A state in the current layout is unchanged."""
    if state.keys() == target.keys():
        return state
    copies: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        if not (match := COPY_KEY.fullmatch(key)):
            return state
        prefix, member, name = match.groups()
        name = RENAMED_INDEX.sub(r"\1.2.", name)
        copies[prefix + name][int(member)] = tensor.mT if name == "gtc.taps" else tensor
    stacked = {
        key: torch.stack([tensors[member] for member in range(len(tensors))])
        for key, tensors in copies.items()
    }
    for prefix in ("cell.", "network.cell."):
        if f"{prefix}weight_ih_l0" in stacked:
            names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
            layers = convert_cell(*(stacked.pop(f"{prefix}{name}_l0") for name in names))
            for name, (weight, bias) in layers.items():
                stacked |= {f"{prefix}{name}.weight": weight, f"{prefix}{name}.bias": bias}
    return {key: tensor.reshape(target[key].shape) for key, tensor in stacked.items()}


def get_saved_state(module: nn.Module) -> dict[str, Tensor]:
    """`module.state_dict()`, but with each converted network's tensors as they were loaded.

    A stream's state identifies its model by a hash of these tensors.
    """
    legacy_states = {
        f"{name}.".lstrip("."): state
        for name, child in module.named_modules()
        if (state := getattr(child, "legacy_state", None))
    }
    saved: dict[str, Tensor] = {}
    for key, tensor in module.state_dict().items():
        if prefixes := [prefix for prefix in legacy_states if key.startswith(prefix)]:
            saved |= {prefixes[0] + name: x for name, x in legacy_states[prefixes[0]].items()}
        else:
            saved[key] = tensor
    return saved


def convert_cell(
    weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> dict[str, tuple[Tensor, Tensor]]:
    """The weight and bias of each layer, from the stacked parameters of `nn.LSTM` or `nn.GRU`."""
    weight, bias = torch.cat([weight_ih, weight_hh], 2), bias_ih + bias_hh
    width = weight_hh.shape[2]
    # In both cells the third block of rows is the candidate, and the others are gates.
    is_gate = torch.arange(weight.shape[1]) // width != 2
    layers = {"gates": (weight[:, is_gate], bias[:, is_gate])}
    if weight.shape[1] == 4 * width:
        return layers | {"candidate": (weight[:, ~is_gate], bias[:, ~is_gate])}
    return layers | {
        "from_input": (weight_ih[:, ~is_gate], bias_ih[:, ~is_gate]),
        "from_state": (weight_hh[:, ~is_gate], bias_hh[:, ~is_gate]),
    }
