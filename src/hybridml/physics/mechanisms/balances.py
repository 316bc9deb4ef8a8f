"""A system of balances, with its names bound to a table's columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from hybridml.errors import InputError
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.expressions.implicit import parse_equations
from hybridml.physics.expressions.parsing import (
    format_event_name,
    format_rate_name,
    format_start_name,
    make_formula_error,
)
from hybridml.physics.expressions.system import System, format_measurement_name
from hybridml.physics.expressions.tree import Number, collect_names
from hybridml.physics.mechanisms.base import BindingRequest, TextMechanism
from hybridml.tables.headers import make_missing_column_error, match_column, split_unit
from hybridml.tables.table import Table


class Balances(TextMechanism, tag="balances"):
    """Its value on a row depends on the run so far, so it is solved and never called."""

    targets: dict[str, str]  # state or term → column
    time: str  # the column
    clock: str | None  # the symbol for time, if the equations read it

    has_states = True
    baseline_name = "the fitted equations"
    error_floor = 1e-4  # the solver's tolerance limits the fit of the constants

    def __post_init__(self) -> None:
        self.system = System.from_balances(self.text, self.targets, self.clock)
        if "pi" in set(self.system.symbols) - {*self.bindings, *self.constants}:
            self.system = self.system.with_term("pi", Number(math.pi))

    @classmethod
    def bind(cls, request: BindingRequest) -> None:
        """Balances need targets and a time column, which `from_table` takes."""

    @classmethod
    def from_table(
        cls,
        table: Table,
        text: str,
        targets: Sequence[str],
        time: str,
        constants: Mapping[str, float],
    ) -> Self:
        """`targets` and `time` are headers of the table."""
        statements = parse_equations(text)
        defined = {str(s.state or s.name): s.line for s in reversed(statements)}

        def find_column(name: str) -> str | None:
            # A temperature T must not match the time t.
            if name in (time, split_unit(time)[0]):
                return time
            return match_column(name, [header for header in table.headers if header != time])

        target_columns = dict(
            _match_target(target, list(defined), find_column) for target in targets
        )
        read = dict.fromkeys(name for s in statements for name in collect_names(s.value))
        free = [name for name in read if name not in defined and name not in constants]
        clock = next((n for n in free if (find_column(n) or (n == "t" and time)) == time), None)
        system = System.from_balances(text, target_columns, clock)
        for name in constants:
            if name in defined or name not in read or name in table.headers:
                reason = "is also a column" if name in read else "is not in the equations"
                reason = f"is also defined on line {defined[name]}" if name in defined else reason
                raise InputError(f"data.constants: '{name}' {reason}")

        for name, (window_column, _, _) in system.windows.items():
            if find_column(window_column) in targets:
                reason = f"'{name}' would read the measurements of a target"
                raise make_formula_error(text, reason, system.lines[name])
        measured = {
            format_measurement_name(name): name for name in [*system.states, *target_columns]
        }
        bindings = {}
        for symbol in system.symbols:
            name = measured.get(symbol, symbol)
            header = time if name == clock else target_columns.get(name) or find_column(name)
            if name in constants or (name == "pi" and header is None):
                continue
            if header is None and symbol in measured:
                reason = f"the state '{name}' has no start; write '{format_start_name(name)} = ...'"
                raise make_formula_error(text, f"{reason}, or add a column '{name}'", defined[name])
            if header is None:
                raise make_unknown_name_error(text, name, system.lines[name], table)
            if header in targets and symbol not in measured:
                reason = f"'{name}' would read the measurements of the target '{header}'"
                raise make_formula_error(text, reason, system.lines[name])
            bindings[symbol] = header
        balances = cls(text, bindings, dict(constants), target_columns, time, clock)
        balances._check_learned_terms_are_used()
        return balances

    @property
    def inputs(self) -> list[str]:
        """The columns that are read on every row. The others are read on a run's first alone."""
        read = self.system.find_dependencies(self.system.declared_terms)
        return list(dict.fromkeys(c for symbol, c in self.bindings.items() if symbol in read))

    @cached_property
    def event_columns(self) -> list[str]:
        """The columns that only `X(+)` lines read, directly or through terms. A blank is 0."""
        symbols = self.system.find_event_symbols(self.targets)
        excluded = {self.time, *(c for symbol, c in self.bindings.items() if symbol not in symbols)}
        return [column for column in self.columns if column not in excluded]

    @cached_property
    def required_columns(self) -> list[str]:
        return [c for c in self.inputs if c != self.time and c not in self.event_columns]

    @cached_property
    def optional_columns(self) -> list[str]:
        return [c for c in self.columns if c != self.time and c not in self.required_columns]

    @cached_property
    def start_columns(self) -> list[str]:
        """The columns that only the starts of the states read."""
        return [column for column in self.optional_columns if column not in self.event_columns]

    @cached_property
    def has_explicit_start(self) -> bool:
        """Whether some state starts from the equations, and not from a measurement."""
        system = self.system
        measurements = {format_measurement_name(name) for name in [*system.states, *self.targets]}
        return any(
            measurements.isdisjoint(system.find_dependencies([format_start_name(s)]))
            for s in system.states
        )

    @property
    def row_columns(self) -> list[str]:
        return []

    @property
    def has_learned_terms(self) -> bool:
        return bool(self.system.learned)

    @property
    def unmeasured_states(self) -> list[str]:
        return [s for s in self.system.states if s not in self.targets and s != self.clock]

    def describe(self) -> str:
        return "; ".join(" ".join(line.split()) for line in self.text.strip().splitlines())

    def evaluate_rows(self, values: Values) -> None:
        """A row's value depends on the earlier rows of its run."""

    def describe_failure(self, failures: np.ndarray) -> str:
        """The earliest of `Solution.failures` (runs, 2), of which at least one is not NaN."""
        time, state = failures[np.nanargmin(failures[:, 0])]
        return (
            f"at {self.time} = {time:.6g}, where the state '{self.system.states[int(state)]}' "
            f"is undefined or grows without bound"
        )

    def _check_learned_terms_are_used(self) -> None:
        """A `learn` that no target depends on could not be fitted."""
        system, relevant = self.system, set(self.targets)
        for _ in range(len(system.states) + 1):
            states = relevant & set(system.states)
            lines = [
                f(state)
                for state in states
                for f in (format_rate_name, format_start_name, format_event_name)
            ]
            relevant |= set(system.find_dependencies([*relevant, *lines]))
        for name in system.learned_terms:
            if not relevant & {name, format_start_name(name)}:
                line = next(s.line for s in parse_equations(self.text) if s.name == name)
                raise make_formula_error(
                    self.text, f"no target depends on the learn in '{name}'", line
                )


def make_unknown_name_error(text: str, name: str, line: int, table: Table) -> InputError:
    hint = str(make_missing_column_error(name, table.headers, "")).lstrip(": ")
    return make_formula_error(
        text, f"'{name}' is neither a term nor in data.constants, and {hint}", line
    )


def _match_target(
    target: str, names: list[str], find_column: Callable[[str], str | None]
) -> tuple[str, str]:
    """The state or term that predicts a target, and the target."""
    matches = [name for name in names if find_column(name) == target]
    if not matches:
        name = split_unit(target)[0]
        raise InputError(
            f"data.target: no equation gives '{target}'; "
            f"write '{format_rate_name(name)} = ...' or '{name} = ...' in data.mechanism"
        )
    return max(matches, key=lambda name: name in (target, split_unit(target)[0])), target
