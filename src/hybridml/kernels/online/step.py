"""A step function with its parameters, and the loop that runs it over a group's rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from hybridml.kernels import map_parallel
from hybridml.kernels.online.arrays import grow_full_rings


@cache
def import_compiled() -> ModuleType:
    """Importing it loads numba, which a static model does not need."""
    return import_module("hybridml.kernels.online.compiled")


@dataclass(frozen=True, eq=False)
class Step:
    """`function(parameters, state, inputs, outputs)` returns whether a ring buffer is full."""

    function: Callable[..., bool]
    parameters: Any  # a named tuple
    output_count: int
    # For a stage that cannot create its state, since the sizes follow from another stage.
    initial_state: Mapping[str, np.ndarray] = field(default_factory=dict)
    loop: Callable[..., int] | None = None  # in place of that of `compile_row_loop`
    # For a slow step, whose groups run in parallel: a copy with a workspace of its own.
    create_copy: Callable[[], "Step"] | None = None

    def bind_state(self, state: dict[str, np.ndarray]) -> Any:
        """The named tuple that `function` takes. It shares the arrays of `state`."""
        return self.function.__annotations__["state"](**state)

    def run_groups(self, groups: Sequence[tuple[Any, np.ndarray, np.ndarray]]) -> None:
        """`run_rows` with the arguments of each group."""
        if (create_copy := self.create_copy) and len(groups) > 1:
            map_parallel(lambda group: create_copy().run_rows(*group), groups)
        else:
            for group in groups:
                self.run_rows(*group)

    def run_rows(
        self, state: dict[str, np.ndarray], inputs: np.ndarray, outputs: np.ndarray
    ) -> None:
        """Fill `outputs` (rows, outputs) from `inputs` (rows, inputs). Both are contiguous."""
        if not state:
            state |= {key: array.copy() for key, array in self.initial_state.items()}
        loop = self.loop or import_compiled().compile_row_loop(self.function)
        while row_count := loop(self.parameters, self.bind_state(state), inputs, outputs):
            grow_full_rings(state)
            inputs, outputs = inputs[row_count:], outputs[row_count:]
