"""The specification from which a network is built, for training and when a model is loaded."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

from torch import nn

from hybridml import networks
from hybridml.errors import InputError
from hybridml.networks.members import Copies, Members
from hybridml.networks.time_windows import TimeWindows

Architecture = Callable[..., nn.Module]


@cache
def get_built_in_networks() -> dict[str, Architecture]:
    """The classes of this package that declare a `tag`, by tag. A saved model loads no others.

    The tag is part of the saved format, so it stays the same when a class is renamed or moved.
    """
    modules = pkgutil.iter_modules(networks.__path__, prefix=f"{networks.__name__}.")
    return {
        vars(candidate)["tag"]: candidate
        for module in modules
        for candidate in vars(import_module(module.name)).values()
        if isinstance(candidate, type) and "tag" in vars(candidate)
    }


@dataclass(frozen=True)
class NetworkSpec:
    """An architecture's name and sizes."""

    name: str  # the tag of a built-in class, or the import path of a user's class
    arguments: dict[str, Any]
    members: int
    features: int

    def build(self, user_class: Architecture | None = None) -> Members:
        """A newly initialised network. `user_class` is used if `name` is not built in."""
        architecture = get_built_in_networks().get(self.name, user_class)
        if architecture is None:
            raise InputError(
                f"this model uses a custom network, and loading does not import code: "
                f"pass network={self.name}"
            )
        network: Members
        build: Callable[..., Any] = architecture
        arguments = {"features": self.features, **self.arguments}
        steps, lagged_count = arguments.pop("time_window", (0, 0))  # set for a soft sensor
        arguments["features"] -= (steps - 1) * lagged_count
        try:
            if isinstance(architecture, type) and issubclass(architecture, Members):
                network = build(members=self.members, **arguments)
            else:
                network = Copies(build(**arguments) for _ in range(self.members))
        except TypeError as error:
            raise InputError(f"model.network does not fit {self.name}: {error}") from error
        network = TimeWindows(network, steps, lagged_count) if steps else network
        network.blueprint = self
        return network
