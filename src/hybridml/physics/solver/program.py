"""Equations as an array of instructions, which one compiled interpreter runs.

No code is generated from a user's text, and the interpreter is compiled once for all equations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hybridml.physics.expressions.parsing import (
    format_event_name,
    format_rate_name,
    format_start_name,
)
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import Name, Node
from hybridml.physics.solver.compiler import Compiler
from hybridml.physics.solver.layout import (
    TIME_SCALE,
    TOLERANCE,
    Machine,
    SolverWorkspace,
    allocate_workspace,
)

MAX_STEPS = 100_000


@dataclass(frozen=True)
class Runs:
    """Rows in order of run and time. Run k has the rows from `edges[k]` up to `edges[k + 1]`."""

    times: np.ndarray  # (rows,)
    inputs: np.ndarray  # (rows, inputs), each held until the next row
    edges: np.ndarray  # (runs + 1,)

    @property
    def run_indices(self) -> np.ndarray:
        """(rows,): the run index of each row."""
        return np.repeat(np.arange(len(self.edges) - 1), np.diff(self.edges))


@dataclass(frozen=True)
class Solution:
    """The last two fields describe the implicit equations."""

    outputs: np.ndarray  # (rows, outputs), before each row's event; NaN after a failure
    jacobian: np.ndarray  # (selected cells, parameters)
    failures: np.ndarray  # (runs, 2): the time and the state at which each run stopped, or NaN
    failed_equations: np.ndarray  # (rows,): an index into `System.equations`, or −1
    unknowns: np.ndarray  # (rows, unknowns), in the order of `System.unknowns`; NaN if unsolved


class SpanArguments(NamedTuple):
    """The arguments of `simulate_runs` for one run of two rows, which compiled code fills in."""

    workspace: SolverWorkspace
    times: np.ndarray
    inputs: np.ndarray
    first_input: int
    clock: int
    edges: np.ndarray
    restarts: np.ndarray
    guesses: np.ndarray
    cells: np.ndarray
    max_steps: int
    outputs: np.ndarray
    jacobian: np.ndarray
    failures: np.ndarray
    roots: np.ndarray


class Program:
    """A system of equations, ready to be solved for any parameters.

    The parameters are the constants, then the weights of each `learn` in turn.

    Parameters
    ----------
    system : System
        Each `learn` in it is a bare network.
    outputs : sequence of Node
        The expressions to evaluate on each row.
    constants, inputs : sequence of str
        The system's symbols, in the order of the parameters and of the columns of `Runs.inputs`.
    units : sequence of int
        The number of hidden units of each `learn`.
    """

    def __init__(
        self,
        system: System,
        outputs: Sequence[Node],
        constants: Sequence[str],
        inputs: Sequence[str],
        units: Sequence[int] = (),
    ) -> None:
        states = system.states
        self.states, self.constants, self.outputs = len(states), len(constants), len(outputs)
        compiler = Compiler(system, [*constants, *inputs], units)
        rates = compiler.compile_section([Name(format_rate_name(s)) for s in states], is_rates=True)
        events = [format_event_name(s) if s in system.event_states else s for s in states]
        self._sections = (
            rates,
            compiler.compile_section([Name(format_start_name(state)) for state in states]),
            compiler.compile_section(list(map(Name, events)) if system.event_states else []),
            compiler.compile_section(outputs, system.unknowns),
        )
        self._registers = np.array(compiler.registers)
        self._switches = np.array(sorted(compiler.switches), np.uint32).reshape(-1, 3)
        self._weight_tape_size = compiler.weight_tape_size
        self._clock = states.index(system.clock) if system.clock in states else -1
        self._unknown_count = len(system.unknowns)

    def solve(
        self,
        parameters: np.ndarray,
        runs: Runs,
        tolerance: float,
        cells: np.ndarray | None = None,
        restarts: np.ndarray | None = None,
        max_steps: int = MAX_STEPS,
        by_inputs: bool = False,
        guesses: np.ndarray | None = None,
    ) -> Solution:
        """Integrate each run from its first row.

        On each row the restarts apply first, then the outputs are computed, then the events apply.

        Parameters
        ----------
        parameters : ndarray
        runs : Runs
        tolerance : float
            The error allowed in a step, relative to each state.
        cells : ndarray of bool, (rows, first outputs), optional
            The outputs to differentiate in the parameters.
        restarts : ndarray, (rows, states), optional
            Values that replace a state on reaching a row, the first included; NaN keeps the state.
        max_steps : int
            The maximum number of steps from one row to the next.
        by_inputs : bool
            Also differentiate in a shift of each input; these come between constants and weights.
        guesses : ndarray, (rows, unknowns), optional
            Values that replace the `guess` lines; NaN keeps the line's value.
        """
        # Imported here, so that loading a model does not import numba.
        from hybridml.physics.solver.integrator import simulate_runs

        row_count, n = len(runs.times), self.states
        width = n + len(parameters) + by_inputs * runs.inputs.shape[1]
        cells = np.zeros((row_count, 0), bool) if cells is None else cells
        workspace = self._create_workspace(parameters, width, tolerance)
        unknown_count = len(workspace.newton_matrix)
        outputs = np.full((row_count, self.outputs), np.nan)
        jacobian = np.zeros((cells.sum(), width - n))
        failures = np.full((len(runs.edges) - 1, 2), np.nan)
        roots = np.full((row_count, 1 + unknown_count), np.nan)
        roots[:, 0] = -1
        simulate_runs(
            workspace,
            np.array(runs.times, float),
            np.array(runs.inputs, float, order="C"),
            n + self.constants,
            self._clock,
            np.array(runs.edges, np.int64),
            np.zeros((0, n)) if restarts is None else np.array(restarts, float, order="C"),
            np.zeros((0, 0)) if guesses is None else _encode_guesses(guesses, unknown_count),
            np.array(cells, order="C"),
            max_steps,
            outputs,
            jacobian,
            failures,
            roots,
        )
        unknowns = roots[:, 1 : 1 + self._unknown_count]
        return Solution(outputs, jacobian, failures, roots[:, 0].astype(int), unknowns)

    def create_span_arguments(
        self, parameters: np.ndarray, input_count: int, tolerance: float
    ) -> SpanArguments:
        workspace = self._create_workspace(parameters, self.states + len(parameters), tolerance)
        return SpanArguments(
            workspace,
            np.zeros(2),
            np.zeros((2, input_count)),
            self.states + self.constants,
            self._clock,
            np.array([0, 2], np.int64),
            np.full((2, self.states), np.nan),
            np.zeros((0, 0)),
            np.zeros((2, 0), bool),
            MAX_STEPS,
            np.zeros((2, self.outputs)),
            np.zeros((0, len(parameters))),
            np.zeros((1, 2)),
            np.zeros((2, 1 + len(workspace.newton_matrix))),
        )

    def _create_workspace(
        self, parameters: np.ndarray, width: int, tolerance: float
    ) -> SolverWorkspace:
        registers = self._registers.copy()
        registers[self.states : self.states + self.constants] = parameters[: self.constants]
        weights = np.array(parameters[self.constants :], float)
        tape, weight_tape = np.zeros((len(registers), 4)), np.zeros(self._weight_tape_size)
        machine = Machine(registers, weights, tape, weight_tape)
        workspace = allocate_workspace(machine, self._sections, self._switches, width)
        workspace.scalars[TOLERANCE], workspace.scalars[TIME_SCALE] = tolerance, 1.0
        return workspace


def _encode_guesses(guesses: np.ndarray, unknown_count: int) -> np.ndarray:
    """(rows, unknown_count), in which +inf selects the `guess` line."""
    encoded = np.full((len(guesses), unknown_count), np.inf)
    encoded[:, : guesses.shape[1]] = np.where(np.isfinite(guesses), guesses, np.inf)
    return encoded
