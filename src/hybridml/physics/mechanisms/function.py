"""A mechanism that is the user's Python function of NumPy arrays."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.config.user_code import FUNCTION_NAME, import_object
from hybridml.errors import InputError
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.mechanisms.base import BindingRequest, Mechanism

RELATIVE_STEP = 1e-6


class Function(Mechanism, tag="function"):
    """Only the function's name is saved, and `attach` supplies the code."""

    name: str
    bindings: dict[str, str]  # parameter → column
    takes_frame: bool  # one DataFrame of those columns, instead of keyword arguments

    precedence = 30
    accepts = "inputs"
    is_python = True

    @classmethod
    def bind(cls, request: BindingRequest) -> Self | None:
        spec, table, inputs = request.spec, request.table, request.inputs
        if callable(spec):
            name = f"{spec.__module__}:{getattr(spec, '__qualname__', type(spec).__name__)}"
        elif spec and FUNCTION_NAME.fullmatch(spec):
            name = spec
        else:
            return None
        function = spec if callable(spec) else import_object(name)
        parameters = inspect.signature(function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if unknown := sorted(set(inputs) - set(named)):
            raise InputError(f"data.inputs: {name} has no argument {unknown[0]}")
        used = [key for key, p in named.items() if p.default is p.empty or key in inputs]
        takes_frame = len(used) == 1 and used[0] not in inputs and not table.has_column(used[0])
        if takes_frame:
            bindings = {column: column for column in request.feature_columns}
        else:
            role = f"the arguments of {name}"
            bindings = {key: table.find_header(inputs.get(key, key), role) for key in used}
        if not bindings:
            raise InputError(f"{name} reads no column: name its arguments after columns")
        mechanism = cls(name, bindings, takes_frame)
        mechanism.attach_function(function)
        return mechanism

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(self.bindings.values()))

    def describe(self) -> str:
        return self.name

    def attach_function(self, function: Callable[..., Any] | None) -> None:
        if function is None:
            raise InputError(
                f"this model uses your own function, and loading never imports code by itself: "
                f"pass mechanism={self.name}"
            )
        self.function = function

    def forward(self, values: Values) -> Tensor:
        result = self._call_function(values)
        # Autograd cannot differentiate the function, so attach central differences.
        for name in self.columns:
            if values[name].requires_grad:
                x = values[name].detach()
                step = RELATIVE_STEP * x.abs().where(x != 0, 1)
                up, down = (self._call_function({**values, name: x + h}) for h in (step, -step))
                result = result + (up - down) / (2 * step) * (values[name] - x)
        return result

    def _call_function(self, values: Values) -> Tensor:
        arrays = {name: values[c].detach().numpy() for name, c in self.bindings.items()}
        # Skip the rows with a missing value, which get no prediction.
        is_complete = np.isfinite(np.stack(list(arrays.values()))).all(0)
        arrays = {name: array[is_complete] for name, array in arrays.items()}
        result = np.full(len(is_complete), np.nan)
        try:
            with np.errstate(all="ignore"):
                if is_complete.any():
                    call = self.function
                    output = call(pd.DataFrame(arrays)) if self.takes_frame else call(**arrays)
                    result[is_complete] = np.asarray(output, dtype=float).reshape(is_complete.sum())
        except Exception as error:
            raise InputError(
                f"the mechanism {self.name} must map arrays to one number a row, "
                f"but failed with {type(error).__name__}: {error}"
            ) from error
        return torch.from_numpy(result)
