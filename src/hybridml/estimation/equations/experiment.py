"""The equations and the measurements that they are fitted to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from hybridml.config.constants import as_constant
from hybridml.config.settings import Settings
from hybridml.errors import InputError
from hybridml.model.stages.groups import GroupEffects
from hybridml.model.stages.physics import RESULT
from hybridml.model.unknowns.functions import Unknown, compile_system
from hybridml.physics.expressions.evaluation import Values, evaluate_node
from hybridml.physics.expressions.parsing import format_start_name
from hybridml.physics.expressions.system import System, format_measurement_name
from hybridml.physics.expressions.tree import Name, Node, Number, collect_names
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.mechanisms.formula import Formula
from hybridml.physics.solver.program import Program, Runs


@dataclass(frozen=True)
class Parameter:
    """A constant that all runs share. `Experiment.run_parameters` has those of run scope."""

    name: str
    start: float
    low: float = -np.inf
    high: float = np.inf
    prior_sd: float = np.inf  # of a normal prior whose mean is `start`


@dataclass(frozen=True)
class RunParameter:
    """A shift of one input, with one value for each run: a group's effect, or a start's error."""

    input_index: int
    target_index: int = -1  # the target whose first measurements the input holds; −1 for an effect


@dataclass(frozen=True)
class Experiment:
    """Equations and the runs that they are fitted to. A formula has one run, or one per group."""

    mechanism: Formula | Balances
    system: System
    targets: list[Node]
    parameters: list[Parameter]
    run_parameters: list[RunParameter]
    runs: Runs
    measured: np.ndarray  # (rows, targets), NaN where blank
    measured_states: np.ndarray  # (rows, states), NaN where the row does not measure a state
    sigma: np.ndarray | None  # (rows, targets): known standard deviations, NaN where unknown
    groups: GroupEffects | None = None  # with a label for each run, and no estimates
    sides: np.ndarray | None = None  # (rows, targets): ±1 if the value is above or below `measured`

    def __post_init__(self) -> None:
        if self.sigma is not None and (self.sigma[np.isfinite(self.measured)] <= 0).any():
            raise InputError(f"data.sigma must be positive, got {np.nanmin(self.sigma):g}")

    @classmethod
    def from_formula(
        cls,
        formula: Formula,
        values: Values,
        truth: np.ndarray,
        settings: Settings,
        sigma: np.ndarray | None = None,
        targets: Sequence[str] = (RESULT,),
    ) -> Self:
        """`values` are the columns by name; `truth` and `sigma` are (rows,) or (rows, targets)."""
        system, row_count = System.from_formula(formula.expression, RESULT), len(truth)
        for name in formula.constants.keys() - settings.data.constants.keys():
            system = system.with_term(name, Number(formula.constants[name]))
        columns = [np.asarray(values[column], float) for column in formula.bindings.values()]
        inputs = np.reshape(columns, (len(columns), row_count)).T
        return cls(
            formula,
            system,
            list(map(Name, targets)),
            _read_parameters(settings),
            [],
            Runs(np.zeros(row_count), inputs, np.array([0, row_count])),
            np.asarray(truth, float).reshape(row_count, -1),
            np.zeros((row_count, 0)),
            None if sigma is None else np.reshape(sigma, (row_count, -1)),
        )

    @classmethod
    def from_balances(
        cls,
        balances: Balances,
        runs: Runs,
        measured: np.ndarray,
        settings: Settings,
        sigma: np.ndarray | None = None,
    ) -> Self:
        """`runs.inputs` follow `balances.bindings`; `measured` and `sigma` are (rows, targets)."""
        system, by_name = balances.system, dict(zip(balances.targets, measured.T, strict=True))
        readings = {
            format_measurement_name(name): torch.tensor(column) for name, column in by_name.items()
        }
        check_measurement_counts(balances.targets.values(), measured)

        def get_state_measurements(state: str) -> np.ndarray:
            """Those of the state itself, or of a target that reads it and that it starts from."""
            start = system.terms[format_start_name(state)]
            observers = {
                format_measurement_name(name)
                for name in by_name
                if state in system.find_dependencies([name])
            }
            if (
                state not in by_name
                and collect_names(start)
                and set(collect_names(start)) <= observers
            ):
                return evaluate_node(start, readings).numpy()
            return by_name.get(state, np.full(len(measured), np.nan))

        def is_start(target: str) -> bool:
            """Whether the target's first measurements set a state that the target reads."""
            states = set(system.find_dependencies([target])) & set(system.states)
            return format_measurement_name(target) in system.find_dependencies(
                [format_start_name(state) for state in states]
            )

        symbols = list(balances.bindings)
        return cls(
            balances,
            system,
            list(map(Name, balances.targets)),
            _read_parameters(settings),
            [
                RunParameter(symbols.index(format_measurement_name(target)), index)
                for index, target in enumerate(balances.targets)
                if is_start(target)
            ],
            runs,
            measured,
            np.stack(list(map(get_state_measurements, system.states)), 1),
            sigma,
        )

    def with_groups(self, groups: GroupEffects, edges: np.ndarray) -> Self:
        """With a run for each group, between `edges`, whose effects are further inputs of zero."""
        inputs, first = self.runs.inputs, len(self.inputs)
        effects = [RunParameter(first + index) for index in range(len(groups.names))]
        return replace(
            self,
            system=groups.extend_system(self.system),
            run_parameters=self.run_parameters + effects,
            runs=Runs(self.runs.times, np.pad(inputs, [(0, 0), (0, len(effects))]), edges),
            groups=groups,
        )

    def with_limits(self, limits: np.ndarray) -> Self:
        """With censored results, as `read_limits` gives them, among the measurements."""
        values, sides = limits.transpose(2, 0, 1)
        measured = np.where(np.isnan(values), self.measured, values)
        return replace(self, measured=measured, sides=np.nan_to_num(sides))

    @property
    def is_effect(self) -> np.ndarray:
        """(run parameters,): a mask of the groups' effects."""
        return np.array([parameter.target_index < 0 for parameter in self.run_parameters], bool)

    @property
    def inputs(self) -> list[str]:
        """The symbols of the columns of `runs.inputs`."""
        return [*self.mechanism.bindings, *(self.groups.symbols if self.groups else [])]

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @property
    def start_values(self) -> np.ndarray:
        return np.array([parameter.start for parameter in self.parameters], float)

    @property
    def bounds(self) -> np.ndarray:
        """(2, constants): the lower bounds, then the upper ones."""
        return np.array([[p.low for p in self.parameters], [p.high for p in self.parameters]])

    @cached_property
    def batch_program(self) -> Program:
        """Without `learn`, and with the constants as the first inputs, to solve many draws."""
        return compile_system(self.system, self.targets, [], self.names + self.inputs, [])

    def compile(self, unknowns: Sequence[Unknown], outputs: Sequence[Node] = ()) -> Program:
        """With no `unknowns`, each `learn` is zero. The `outputs` default to the targets."""
        outputs = outputs or self.targets
        return compile_system(self.system, outputs, self.names, self.inputs, unknowns)


def check_measurement_counts(columns: Iterable[str], measured: np.ndarray) -> None:
    for column, count in zip(columns, np.isfinite(measured).sum(0), strict=True):
        if count < 2:
            raise InputError(f"data.target: '{column}' has {count} training measurements")


def _read_parameters(settings: Settings) -> list[Parameter]:
    constants = {name: as_constant(entry) for name, entry in settings.data.constants.items()}
    return [Parameter(n, c.start, *c.bounds, c.prior_sd or np.inf) for n, c in constants.items()]
