"""What the physics stage hands to the state filter: its equations, and their free run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hybridml.model.unknowns.functions import compile_system
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.expressions.parsing import format_event_name
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import Name, make_call
from hybridml.physics.solver.program import Program

EVENT_SYMBOL = "(has events)"


class Equations:
    """A system whose constants are inputs, so that one program solves it for any values of them.

    `outputs` are the targets, then further terms and the states. Without `terms`, each `learn` is
    zero, and `constants` are those of the only member.
    """

    def __init__(
        self,
        system: System,
        outputs: Sequence[str],
        inputs: Sequence[str],
        constants: Mapping[str, float],
        terms: FittedTerms | None,
    ) -> None:
        self.system, self.outputs, self.inputs = system, outputs, inputs
        self.state_indices = [outputs.index(state) for state in system.states]
        members = terms.members.numpy() if terms else np.array([[*constants.values()]], float)
        self.constants, self.weights = (x.copy() for x in np.hsplit(members, [len(constants)]))
        self.constant_names, self.unknowns = list(constants), terms.unknowns if terms else []

    @cached_property
    def program(self) -> Program:
        """Its inputs are those of a point, after the time and before the states."""
        events = {
            name: make_call("where", Name(EVENT_SYMBOL), self.system.terms[name], Name(state))
            for state in self.system.event_states
            if (name := format_event_name(state))
        }
        system = replace(self.system, terms=self.system.terms | events)
        symbols = [EVENT_SYMBOL, *self.inputs, *self.constant_names]
        return compile_system(system, list(map(Name, self.outputs)), [], symbols, self.unknowns)


class FreeRun(NamedTuple):
    """Arrays, or in an export symbolic tensors. Rows without a prediction hold NaN."""

    equations: Equations
    times: Any  # (rows,), as the equations read them
    inputs: Any  # (rows, inputs), with their blanks filled
    states: Any  # (rows, members, states)
    is_start: Any  # (rows, targets): the run's start was computed from this measurement
    is_late: Any  # (rows,): the row is after the run's start
    # From a row's index, its run's earlier rows, if the start values came only after those rows.
    create_lead_in: Callable[[int], "FreeRun | None"] = lambda _: None
