"""The physics stage, and its form for equations without states."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from functools import cached_property, partial, reduce
from itertools import starmap
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hybridml.data.validity import is_finite
from hybridml.model.kalman.equations import Equations, FreeRun
from hybridml.model.stages.base import Stage, State
from hybridml.model.stages.batch import Batch, RangeCheck, TargetOutput, describe_range
from hybridml.model.stages.groups import GroupEffects
from hybridml.model.stages.history import History, SteadyState
from hybridml.model.unknowns.terms import FittedTerms
from hybridml.physics.expressions.evaluation import Values, evaluate_node
from hybridml.physics.expressions.system import System
from hybridml.physics.expressions.terms import describe_unsolved_rows, evaluate_terms
from hybridml.physics.expressions.text import quote_name, to_text
from hybridml.physics.expressions.tree import Name, Node, make_call
from hybridml.physics.mechanisms.base import Mechanism, TextMechanism
from hybridml.physics.mechanisms.formula import Formula

RESULT, WEIGHT = "(result)", "(weight)"
Covariance = dict[str, dict[str, float]]


class ArgumentCheck(NamedTuple):
    """A `RangeCheck` of a `learn`, before it is evaluated."""

    name: str
    description: str
    excess: Node
    limits_domain: bool


class Physics(Stage):
    """Evaluates the user's equations, and creates the batch's output for each target."""

    mechanism: Mechanism  # with the constants that fit best without any `learn`
    terms: FittedTerms | None  # None if the equations have no `learn`
    ranges: dict[str, list[float]]  # in training, of the inputs that no `Domain` covers
    # By constant and constant, for those with a standard error: alone, and beside the `terms`.
    covariance: Covariance = field(default_factory=dict, kw_only=True)
    term_covariance: Covariance = field(default_factory=dict, kw_only=True)
    # A plain default would stay on the class, and hide the submodule.
    groups: GroupEffects | None = field(default_factory=lambda: None, kw_only=True)

    def get_covariance(self, corrects: bool) -> tuple[list[str], np.ndarray]:
        """The fitted constants, and their covariance matrix with NaN for an undetermined one."""
        rows = self.term_covariance if corrects and self.terms else self.covariance
        entries = [row.get(name, np.nan) for row in rows.values() for name in rows]
        return list(rows), np.reshape(entries, (len(rows), len(rows)))

    @property
    def system(self) -> System:
        """The parsed equations, if the mechanism is a text."""
        raise NotImplementedError

    def bind_symbols(self, values: Values) -> dict[str, Tensor]:
        """The constants, inputs and states of `system`, from a batch's columns after this stage."""
        raise NotImplementedError

    @property
    def term_names(self) -> list[str]:
        """The named terms and states that get an output column."""
        raise NotImplementedError

    @property
    def declared_names(self) -> list[str]:
        """The named terms and states, which an objective or a condition may read."""
        system = self.system
        hidden = {RESULT, *system.equations, system.clock}
        return [name for name in [*system.declared_terms, *system.states] if name not in hidden]

    @property
    def is_traceable(self) -> bool:
        """Whether the graph of one traced row is the arithmetic of `run`."""
        return False

    @property
    def added_columns(self) -> list[str]:
        """The columns that it adds to a batch. A residual learner reads them as features."""
        return []

    def name_target(self, index: int) -> str | None:
        """The target's name in the equations, if they give several."""
        return None

    def get_equations(self, outputs: list[str], inputs: list[str], has_terms: bool) -> Equations:
        """The equations as the state filter solves them, compiled on first use."""
        if has_terms not in self._equations:
            constants, terms = self.mechanism.constant_values, self.terms if has_terms else None
            self._equations[has_terms] = Equations(self.system, outputs, inputs, constants, terms)
        return self._equations[has_terms]

    @cached_property
    def _equations(self) -> dict[bool, Equations]:
        return {}

    def add_start_value(self, state: State, index: int, value: float, time: float) -> bool:
        """Take a measurement of the target `index`, if a run cannot start without it."""
        return False

    def select_target(self, index: int) -> Self:
        """The formula of one target alone. Balances always give all of theirs."""
        return self

    def list_row_stages(self) -> list[Self]:
        """For each target that independent rows determine, the stage that gives it alone."""
        return []

    def create_case_history(self, history: History) -> History | SteadyState:
        """The history stage for the cases of `optimize` and `suggest`."""
        return history

    def describe_unused_measurements(self, target: str) -> list[str]:
        """What a score of `target` must mention if the pipeline has no feedback."""
        return []

    def store_examples(self, batch: Batch, rows: np.ndarray) -> None:
        """Keep what an export is checked on, from a batch of the training rows."""

    def annotate(self, batch: Batch) -> None:
        for output in batch.outputs:
            output.messages = batch.rows.messages.select_rows(slice(None))
            output.is_new = np.ones(len(batch.rows.times), bool)

    @cached_property
    def argument_checks(self) -> list[ArgumentCheck]:
        """One for each argument of each `learn`, and one for the holes of each that has any."""
        assert isinstance(self.mechanism, TextMechanism)
        columns, checks = self.mechanism.bindings, []
        unknowns = self.terms.unknowns if self.terms else []
        # The guard's domain covers the arguments of a formula, unless they are solved for.
        is_solved = bool(self.system.states or self.system.unknowns)
        for unknown, learn in zip(unknowns, self.system.learned, strict=False):
            nodes = learn.arguments
            names = [
                columns.get(n.name, n.name) if isinstance(n, Name) else to_text(n) for n in nodes
            ]
            for name, x, node in zip(
                names, unknown.arguments, unknown.build_excess(learn), strict=True
            ):
                checks.append((name, describe_range(name, x.low, x.high), node, is_solved))
            if unknown.holes:
                name = f"learn({', '.join(names)})"
                text = f"the arguments of {name} are far from any combination in training"
                checks.append((name, text, unknown.build_hole_depth(learn), True))
        return list(starmap(ArgumentCheck, checks))

    def check_arguments(self, excess: Iterable[Tensor]) -> list[RangeCheck]:
        """`excess` holds the value (rows,) of each of `argument_checks`."""
        return [
            RangeCheck(check.name, check.description, values, True, check.limits_domain)
            for check, values in zip(self.argument_checks, excess, strict=True)
        ]

    def check_inputs(
        self, get_column: Callable[[str], Tensor], limits_domain: bool
    ) -> list[RangeCheck]:
        checks = []
        for name, (low, high) in self.ranges.items():
            values, span = get_column(name), high - low or abs(low) / 100 or 1
            excess = torch.maximum(low - values, values - high) / span
            checks.append(
                RangeCheck(name, describe_range(name, low, high), excess, False, limits_domain)
            )
        return checks


class AlgebraicPhysics(Physics, tag="algebraic_physics"):
    """f(x), or with learned terms f(x, g(x)). Each `learn` fades outside its training data."""

    targets: Sequence[str] = ()  # the terms that predict several targets; by default, the result

    @cached_property
    def system(self) -> System:
        return System.from_formula(self.formula.expression, RESULT)

    def bind_symbols(self, values: Values) -> dict[str, Tensor]:
        symbols = self.formula.bind_symbols(values)
        return self.groups.bind_constants(symbols, values, 0) if self.groups else symbols

    def name_target(self, index: int) -> str | None:
        return self.targets[index] if self.targets else None

    def select_target(self, index: int) -> Self:
        if not self.targets:
            return self
        terms = self.formula.text.rpartition("\n")[0]  # the last line names the first target
        formula = replace(self.formula, text=f"{terms}\n{quote_name(self.targets[index])}")
        return replace(self, mechanism=formula, targets=())

    def list_row_stages(self) -> list[Self]:
        return [self.select_target(index) for index in range(len(self.results))]

    def create_case_history(self, history: History) -> SteadyState:
        """A case is a single row, at which the inputs have settled."""
        return SteadyState({name: history.windows[k].column for name, k in history.names.items()})

    @property
    def declared_names(self) -> list[str]:
        return super().declared_names if isinstance(self.mechanism, Formula) else []

    @property
    def is_traceable(self) -> bool:
        return not (self.mechanism.is_python or self._is_implicit or self.groups)

    @property
    def _is_implicit(self) -> bool:
        return isinstance(self.mechanism, Formula) and bool(self.system.unknowns)

    @property
    def results(self) -> Sequence[str]:
        """The term of `system` that predicts each target."""
        return self.targets or [RESULT]

    @property
    def formula(self) -> Formula:
        assert isinstance(self.mechanism, Formula)
        return self.mechanism

    @property
    def term_names(self) -> list[str]:
        names = self.system.learned_terms if self.terms else []
        return [name for name in names if name not in (RESULT, *self.targets)]

    def forward(self, batch: Batch, mechanism: Tensor | None = None) -> None:
        """An export passes `mechanism` (rows,) in place of a Python function's value."""
        batch.has_mechanism = not self.mechanism.is_absent
        if not (self.terms or self.groups or self.targets):
            mechanism = self.mechanism(batch.values) if mechanism is None else mechanism
            batch.outputs = [TargetOutput(mechanism, mechanism, mechanism[None])]
            return
        bare = evaluate_terms(self.system.terms, self.bind_symbols(batch.values), self.system.terms)
        zeros = Mechanism.forward(self.mechanism, batch.values)
        columns = (bare[name] if bare[name].ndim else bare[name] + zeros for name in self.results)
        batch.outputs = [TargetOutput(column, column, column[None]) for column in columns]
        if self.terms is None:
            return
        names, checks = self.term_names, self._check_terms
        if not batch.corrects:
            bare |= {name: evaluate_node(node, bare) for name, node in checks.items()}
            results = {name: bare[name].expand(len(zeros)) for name in [*names, *checks]}
        else:
            members = self._evaluate_members(batch.values, bare)
            for name, output in zip(self.results, batch.outputs, strict=True):
                output.members = members.pop(name)
                output.base = output.mechanism + (output.members - output.mechanism).mean(0)
            results = {name: values.mean(0) for name, values in members.items()}
        batch.terms = {name: results[name] for name in names}
        batch.range_checks += self.check_arguments(results[name] for name in checks)

    def annotate(self, batch: Batch) -> None:
        if self._is_implicit and not batch.rows.is_traced:
            self._add_unsolved_rows(batch)
        super().annotate(batch)
        batch.range_checks += self.check_inputs(batch.values.__getitem__, limits_domain=False)
        batch.create_free_run = partial(
            self._create_free_run, batch.values, batch.rows.times, batch.corrects
        )

    def get_row_equations(self, has_terms: bool) -> Equations:
        names = [name for name in self.system.symbols if name not in self.formula.constants]
        return self.get_equations([*self.results, *self.term_names], names, has_terms)

    def _create_free_run(self, values: Values, times: np.ndarray, corrects: bool) -> FreeRun:
        symbols, count = self.formula.bind_symbols(values), len(times)
        equations = self.get_row_equations(corrects)
        columns = [torch.as_tensor(times), *(symbols[x].expand(count) for x in equations.inputs)]
        states = np.empty((count, len(equations.constants), 0))
        never = np.zeros((count, len(self.results)), bool)
        return FreeRun(equations, times, torch.stack(columns, 1)[:, 1:], states, never, never[:, 0])

    @cached_property
    def _check_terms(self) -> dict[str, Node]:
        return {f"(excess {k})": check.excess for k, check in enumerate(self.argument_checks)}

    @cached_property
    def _ungated_terms(self) -> FittedTerms:
        assert self.terms is not None
        return replace(self.terms, unknowns=[replace(u, fade=None) for u in self.terms.unknowns])

    @cached_property
    def _gates(self) -> list[Node]:
        assert self.terms is not None
        return [
            u.build_gate(x) for u, x in zip(self.terms.unknowns, self.system.learned, strict=True)
        ]

    def _evaluate_members(self, values: Values, bare: Values) -> dict[str, Tensor]:
        """The `results`, `term_names` and `_check_terms`, each (members, rows).

        The members' constants were fitted beside the learned terms, so they fade with them.
        """
        assert self.terms is not None
        symbols, faded = self.bind_symbols(values), [*self.results, *self.term_names]
        constants = self._bind_member_constants(values)
        terms, names = self.system.terms | self._check_terms, [*faded, *self._check_terms]
        if not self.system.unknowns:
            weight = reduce(torch.maximum, (evaluate_node(gate, bare) for gate in self._gates))
            for name, members in constants.items():
                symbols[name] = symbols[name] + weight * (members - symbols[name])
            return self.terms(replace(self.system, terms=terms), symbols, names)
        # A gate inside an implicit equation would add roots, so the solution fades instead.
        system = replace(
            self.system, terms=terms | {WEIGHT: reduce(partial(make_call, "*"), self._gates)}
        )
        results = self._ungated_terms(system, symbols | constants, [*names, WEIGHT])
        results = _fill_unsolved_members(results, is_finite(results[faded[0]]))
        weight = results.pop(WEIGHT)
        return results | {n: bare[n] + weight * (results[n] - bare[n]) for n in faded}

    def _add_unsolved_rows(self, batch: Batch) -> None:
        """Name the equation that has no solution, without the learned terms or for a member."""
        rows, symbols = batch.rows, self.bind_symbols(batch.values)
        is_failed = rows.is_valid & batch.outputs[0].base.isnan().numpy()
        if not is_failed.any():
            return
        failures = [describe_unsolved_rows(self.system.terms, symbols)]
        if self.terms and batch.corrects:
            inputs = symbols | self._bind_member_constants(batch.values)
            failures.append(describe_unsolved_rows(*self._ungated_terms.bind(self.system, inputs)))
        for note, mask in (item for masks in failures for item in masks.items()):
            is_unsolved = is_failed & rows.is_valid & np.atleast_2d(mask.numpy()).any(0)
            rows.messages.add(is_unsolved, note)
            rows.is_valid &= ~is_unsolved

    def _bind_member_constants(self, values: Values) -> dict[str, Tensor]:
        """Each (members, 1), or (members, rows) if it differs by group."""
        assert self.terms is not None
        common = self.terms.constants
        return self.groups.bind_constants(common, values, slice(1, None)) if self.groups else common


def _fill_unsolved_members(results: dict[str, Tensor], is_solved: Tensor) -> dict[str, Tensor]:
    """A member without a root takes the others' mean, if more than half have one."""
    share = is_solved.double().mean(0)
    return {
        name: x.where(is_solved | (share <= 0.5), x.where(is_solved, 0).mean(0) / share.clamp(0.5))
        for name, x in results.items()
    }
