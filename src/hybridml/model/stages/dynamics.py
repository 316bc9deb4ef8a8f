"""The physics stage for balances, which integrates each group's rows from its start."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridml.kernels import map_parallel
from hybridml.model.domain import RANGE_TOLERANCE
from hybridml.model.kalman.equations import Equations, FreeRun
from hybridml.model.stages.base import State
from hybridml.model.stages.batch import Batch, TargetOutput
from hybridml.model.stages.physics import Physics
from hybridml.model.stages.run_failures import add_failure_messages, set_failure_causes
from hybridml.model.stages.runs import BatchRuns, Run, concatenate_runs, fill_inputs, start_run
from hybridml.model.unknowns.functions import compile_system
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.parsing import format_rate_name
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.tree import Name
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.solver.program import Program, Runs, Solution

TOLERANCE = 1e-8
ELAPSED = "(elapsed time)"
LONG_RUN = "the run is longer than any in training"


def name_state_column(state: str) -> str:
    """The name under which a simulated state is a feature. Its plain name is its measurement."""
    return f"{state} (simulated)"


def average_members(members: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (...) of the finite members (members, ...), and the mask of those that count.

    The mean is NaN unless more than half of the members are finite.
    """
    is_finite = members.isfinite()
    is_counted = is_finite & (2 * is_finite.sum(0) > len(members))
    return members.where(is_counted, 0).sum(0) / is_counted.sum(0), is_counted


class DynamicPhysics(Physics, tag="dynamic_physics"):
    """Its state is a group's rows until the start values are known, and then its last row.

    The bare equations and each member are solved separately.
    """

    mechanism: Balances
    duration: float  # of the longest training run
    examples: Tensor  # (rows, states + inputs): points of the training runs, to check an export at
    start_time: float | None = None  # at which `X(0)` holds; None is each run's first row
    dated: bool = False  # times then count from each run's first row

    def __post_init__(self) -> None:
        balances, system = self.mechanism, self.mechanism.system
        hidden = {*balances.targets, *map(format_rate_name, system.states)}
        self._reported = [
            n for n in system.learned_terms if n not in hidden
        ] + balances.unmeasured_states
        self._names = list(dict.fromkeys([*balances.targets, *system.states, *self._reported]))
        self._programs: dict[bool, Program] = {}

    @property
    def system(self) -> System:
        return self.mechanism.system

    def bind_symbols(self, values: Values) -> dict[str, Tensor]:
        """A column that only a start or an event reads is zero."""
        balances, zeros = self.mechanism, torch.zeros_like(values[ELAPSED])
        symbols = {n: torch.tensor(x, dtype=torch.float64) for n, x in balances.constants.items()}
        symbols |= {name: values.get(column, zeros) for name, column in balances.bindings.items()}
        return symbols | {name: values[name_state_column(name)] for name in self.system.states}

    @property
    def term_names(self) -> list[str]:
        return self._reported

    @property
    def added_columns(self) -> list[str]:
        states = [name for name in self.mechanism.system.states if name != self.mechanism.clock]
        return [ELAPSED, *map(name_state_column, states)]

    def name_target(self, index: int) -> str:
        return list(self.mechanism.targets)[index]

    def describe_unused_measurements(self, target: str) -> list[str]:
        return [
            f"The measurements of '{target}' after a run's start were not used, so this scores "
            f"the free run; train with data.delay to update the states with them."
        ]

    def store_examples(self, batch: Batch, rows: np.ndarray) -> None:
        runs = self.build_runs([self.create_state() for _ in batch.rows.segments], batch)
        states = [batch.values[name_state_column(name)] for name in self.mechanism.system.states]
        examples = np.column_stack([*states, runs.gather(runs.joined.inputs)])[rows]
        self.examples = torch.from_numpy(examples[np.isfinite(examples).all(1)])

    def create_state(self) -> State:
        """`states` is (1 + members, states) at the retained row; `clock` is origin and start.

        `failures` (1 + members, 3) holds the time, state and equation at which each has stopped.
        """
        return {
            "times": np.empty(0),
            "inputs": np.empty((0, len(self.mechanism.bindings))),
            "states": np.empty(0),
            "clock": np.full(2, np.nan),
            "failures": np.empty((0, 3)),
        }

    def run(self, states: Sequence[State], batch: Batch) -> None:
        balances, runs = self.mechanism, self.build_runs(states, batch)
        has_terms = batch.corrects and self.terms is not None
        parameters = [np.array([*balances.constants.values()])]
        parameters += list(self.terms.members.numpy()) if self.terms and has_terms else []

        def solve(index: int) -> Solution:
            resumed = [state["states"][index] if len(state["states"]) else None for state in states]
            program = self._compile(with_terms=index > 0)
            own_runs = self._append_effects(runs, batch, index)
            with_jacobian = bool(batch.shifts) or batch.requires_slopes
            solution = self._solve(program, parameters[index], own_runs, resumed, with_jacobian)
            earlier = [state["failures"][index : index + 1] for state in states]
            set_failure_causes(solution, runs.joined, earlier)
            return solution

        solutions = map_parallel(solve, range(len(parameters)))
        self._advance(states, runs, solutions)
        columns = [self._to_tensor(solution, runs, batch) for solution in solutions]
        for k, name in enumerate(balances.constants if batch.requires_slopes else []):
            members = [self._get_slopes(x, runs, k) for x in solutions[1:] or solutions]
            slopes = torch.stack(members).mean(0)
            batch.constant_slopes[name] = dict(zip(self._names, slopes, strict=True))
        starts = np.repeat([run.start_time for run in runs.runs], np.diff(runs.joined.edges))
        batch.run_times = runs.gather(runs.joined.times)
        elapsed = torch.from_numpy(batch.run_times - runs.gather(starts))
        inputs = torch.from_numpy(runs.gather(runs.joined.inputs))
        counts = self.add_outputs(batch, columns, inputs, elapsed).numpy()
        rows = batch.rows
        add_failure_messages(balances, rows, runs, solutions[1:] or solutions, counts)
        rows.is_valid &= counts > 0
        is_longer = elapsed.numpy() > (1 + RANGE_TOLERANCE) * self.duration
        rows.messages.add(rows.is_valid & is_longer, LONG_RUN)
        batch.create_free_run = partial(
            self._create_free_run, runs, solutions[1:] or solutions, has_terms
        )
        self.annotate(batch)
        for output, column in zip(batch.outputs, balances.targets.values(), strict=True):
            if column in balances.start_columns:  # the start is a copy of its measurement
                output.is_new = batch.values[ELAPSED].numpy() > 0

    def add_outputs(
        self, batch: Batch, columns: Sequence[Tensor], inputs: Tensor, elapsed: Tensor
    ) -> Tensor:
        """Returns the number of members in each row's prediction. This is plain torch.

        `columns` are (outputs, rows), for the bare equations and then any members. `inputs`
        (rows, inputs) have their blanks filled, and `elapsed` is the time since the run's start.
        """
        balances, has_terms = self.mechanism, len(columns) > 1
        members = torch.stack([*columns[has_terms:]])  # (members, outputs, rows)
        mean, is_counted = average_members(members)
        members = members.where(is_counted, mean)
        batch.outputs = [
            TargetOutput(columns[0][k], mean[k], members[:, k])
            for k in range(len(balances.targets))
        ]
        by_name = dict(zip(self._names, mean, strict=False))
        batch.terms = {name: by_name[name] for name in self._reported}
        batch.values |= {name_state_column(name): by_name[name] for name in balances.system.states}
        batch.values[ELAPSED] = elapsed
        if has_terms:
            batch.range_checks += self.check_arguments(mean[len(self._names) :].detach())
        by_column = dict(zip(balances.bindings.values(), inputs.T, strict=True))
        # Learned terms are limited by their own arguments, and leave other inputs to the equations.
        batch.range_checks += self.check_inputs(by_column.__getitem__, limits_domain=not has_terms)
        return is_counted[:, : len(balances.targets)].all(1).sum(0)

    def get_run_equations(self, has_terms: bool) -> Equations:
        return self.get_equations(self._names, list(self.mechanism.bindings), has_terms)

    def add_start_value(self, state: State, index: int, value: float, time: float) -> bool:
        balances = self.mechanism
        column = list(balances.targets.values())[index]
        rows = state["times"] == time - state["clock"][0]
        if len(state["states"]) or column not in balances.start_columns or not rows.any():
            return False
        values = state["inputs"][:, list(balances.bindings.values()).index(column)]
        if is_missing := bool(np.isnan(values).all()):
            values[rows.argmax()] = value
        return is_missing

    def build_runs(self, states: Sequence[State], batch: Batch) -> BatchRuns:
        """Append each segment's rows to those that its state retains."""
        balances, rows = self.mechanism, batch.rows
        inputs = np.zeros((len(rows.times), len(balances.bindings)))
        for k, column in enumerate(balances.bindings.values()):
            if column != balances.time:
                inputs[:, k] = batch.values[column].detach().numpy()
        runs, row_count = [], 0
        solver_rows, is_ready = np.full(len(inputs), -1), np.zeros(len(inputs), bool)
        for state, segment in zip(states, rows.segments, strict=True):
            if np.isnan(state["clock"][0]):
                state["clock"][0] = rows.times[segment.start] if self.dated else 0
            times = rows.times[segment] - state["clock"][0]
            state["times"] = np.concatenate([state["times"], times])
            state["inputs"] = np.vstack([state["inputs"], inputs[segment]])
            runs.append(run := self._prepare_run(state))
            row_count += len(run.times)
            indices = np.arange(row_count - len(times), row_count)
            solver_rows[segment] = np.where(times >= run.start_time, indices, -1)
            is_ready[segment] = times >= run.ready_time
        return BatchRuns(runs, concatenate_runs(runs), solver_rows, is_ready)

    def _append_effects(self, runs: BatchRuns, batch: Batch, member_index: int) -> BatchRuns:
        """The runs with their groups' effects as further inputs; member 0 is the bare equations."""
        if self.groups is None:
            return runs
        first_rows = np.array([segment.start for segment in batch.rows.segments])
        indices = self.groups.get_indices(batch.values, first_rows)
        extended = [
            replace(run, inputs=np.c_[run.inputs, np.tile(effects, (len(run.times), 1))])
            for run, effects in zip(
                runs.runs, self.groups.effects.numpy()[member_index, indices], strict=True
            )
        ]
        return replace(runs, runs=extended, joined=concatenate_runs(extended))

    def _create_free_run(
        self, runs: BatchRuns, members: list[Solution], has_terms: bool
    ) -> FreeRun:
        balances, joined = self.mechanism, runs.joined
        equations = self.get_run_equations(has_terms)
        outputs = torch.from_numpy(
            np.array([x.outputs[:, equations.state_indices] for x in members])
        )
        mean, is_counted = average_members(outputs)
        states = outputs.where(is_counted, mean).transpose(0, 1).numpy()
        spans = [[run.start_time, run.ready_time] for run in runs.runs]
        start_times, ready_times = np.repeat(spans, np.diff(joined.edges), 0).T
        is_start = np.isin(list(balances.targets.values()), balances.start_columns)
        is_start = is_start & (joined.times <= ready_times)[:, None]
        is_late = joined.times > start_times
        arrays: tuple[Any, ...] = joined.times, joined.inputs, states, is_start, is_late

        def create_lead_in(row: int) -> FreeRun | None:
            end = runs.solver_rows[row]
            rows = slice(joined.edges[joined.run_indices[end]], end)
            is_needed = end > rows.start and is_start[rows].any() and not is_start[end].any()
            return FreeRun(equations, *(x[rows] for x in arrays)) if is_needed else None

        times, inputs, states = map(runs.gather, arrays[:3])
        masks = [runs.gather(x) == 1 for x in arrays[3:]]
        return FreeRun(equations, times, inputs, states, masks[0], masks[1], create_lead_in)

    def _prepare_run(self, state: State) -> Run:
        balances, times = self.mechanism, state["times"]
        if not len(state["states"]):
            return start_run(balances, self.start_time, times, state["inputs"])
        inputs = fill_inputs(balances, state["inputs"])
        is_initial = np.isin(list(balances.bindings.values()), balances.start_columns)
        inputs[:, is_initial] = inputs[0, is_initial]
        return Run(times, inputs, state["clock"][1], -np.inf)

    def _compile(self, with_terms: bool) -> Program:
        if with_terms not in self._programs:
            balances, system = self.mechanism, self.mechanism.system
            checks = [check.excess for check in self.argument_checks if with_terms]
            outputs = [*map(Name, self._names), *checks]
            unknowns = self.terms.unknowns if self.terms and with_terms else []
            inputs = list(balances.bindings)
            if self.groups:  # a solve whose runs lack these inputs uses the common values
                system, inputs = self.groups.extend_system(system), inputs + self.groups.symbols
            symbols = list(balances.constants), inputs
            self._programs[with_terms] = compile_system(system, outputs, *symbols, unknowns)
        return self._programs[with_terms]

    def _solve(
        self,
        program: Program,
        parameters: np.ndarray,
        runs: BatchRuns,
        resumed: list[np.ndarray | None],
        with_jacobian: bool,
    ) -> Solution:
        """`resumed` holds each run's states at its first row, or None if it starts there."""
        joined = replace(runs.joined, inputs=runs.joined.inputs.copy())
        restarts = np.full((len(joined.times), len(self.mechanism.system.states)), np.nan)
        for run, first, values in zip(runs.runs, joined.edges, resumed, strict=False):
            if values is not None:  # NaN would restart the run, so infinity marks a failure
                restarts[first] = np.where(np.isnan(values), np.inf, values)
            elif run.late_starts:
                inputs = self._match_late_starts(program, parameters, run)
                joined.inputs[first : first + len(inputs)] = inputs
        cells = np.ones((len(joined.times), len(self._names)), bool) if with_jacobian else None
        return program.solve(
            parameters, joined, TOLERANCE, cells, restarts, by_inputs=with_jacobian
        )

    def _match_late_starts(self, program: Program, parameters: np.ndarray, run: Run) -> np.ndarray:
        """The run's inputs, with start values from which it meets its first measurements."""
        from scipy.optimize import least_squares  # slow to import, and seldom needed

        rows, columns, names = map(list, zip(*run.late_starts, strict=True))
        outputs, end = [self._names.index(name) for name in names], max(rows) + 1
        inputs, measured = run.inputs.copy(), run.inputs[0, columns]
        scale = np.where(measured == 0, 1, np.abs(measured))

        def compute_residuals(values: np.ndarray) -> np.ndarray:
            inputs[:, columns] = values * scale
            head = Runs(run.times[:end], inputs[:end], np.array([0, end]))
            solved = program.solve(parameters, head, TOLERANCE).outputs[rows, outputs]
            return np.asarray(np.nan_to_num((solved - measured) / scale, nan=1e3))

        compute_residuals(least_squares(compute_residuals, measured / scale, diff_step=1e-5).x)
        return inputs

    def _advance(self, states: Sequence[State], runs: BatchRuns, solutions: list[Solution]) -> None:
        """Retain only the last row of each run whose start no later row can change."""
        indices = [self._names.index(name) for name in self.mechanism.system.states]
        for number, (state, run) in enumerate(zip(states, runs.runs, strict=True)):
            end = runs.joined.edges[number + 1]
            if len(run.times) and run.times[-1] > run.ready_time:
                state["times"], state["inputs"] = run.times[-1:].copy(), run.inputs[-1:].copy()
                state["states"] = np.array([s.outputs[end - 1, indices] for s in solutions])
                failures = [[*s.failures[number], s.failed_equations[end - 1]] for s in solutions]
                state["clock"][1], state["failures"] = run.start_time, np.array(failures)

    def _to_tensor(self, solution: Solution, runs: BatchRuns, batch: Batch) -> Tensor:
        """(outputs, batch rows). Its gradient in a shift is that of shifting the whole run."""
        values = torch.from_numpy(runs.gather(solution.outputs).T.copy())
        balances, count = self.mechanism, len(self._names)
        for k, column in enumerate(balances.bindings.values(), len(balances.constants)):
            if column in batch.shifts and column != balances.time:
                values[:count] += self._get_slopes(solution, runs, k) * batch.shifts[column]
        return values

    def _get_slopes(self, solution: Solution, runs: BatchRuns, index: int) -> Tensor:
        """(outputs, batch rows), in one of the constants and then the inputs. A blank gives 0."""
        slopes = runs.gather(solution.jacobian[:, index].reshape(-1, len(self._names)))
        return torch.from_numpy(np.nan_to_num(slopes)).T
