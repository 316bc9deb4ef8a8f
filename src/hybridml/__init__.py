"""A mechanistic model, plus a network that learns its error."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybridml.errors import InputError
    from hybridml.estimation.estimator import HybridRegressor
    from hybridml.model.hybrid_model import HybridModel, load

__version__ = "0.3.0.dev0"
__all__ = ["HybridModel", "HybridRegressor", "InputError", "load"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "HybridModel": "model.hybrid_model",
    "HybridRegressor": "estimation.estimator",
    "InputError": "errors",
    "load": "model.hybrid_model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hybridml' has no attribute '{name}'")
    return getattr(import_module(f"hybridml.{_HOMES[name]}"), name)
