"""`optimize`: the best feasible settings of each case."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hybridml.decisions.cases import Cases, concatenate_cases
from hybridml.decisions.goal import Goal, Request
from hybridml.decisions.problem import Problem
from hybridml.decisions.simulator import Simulator
from hybridml.decisions.space import Space, Variable, parse_variables
from hybridml.decisions.tables import create_typical_table, read_cases, write_settings
from hybridml.errors import InputError
from hybridml.progress import show_progress
from hybridml.tables.table import Table


@dataclass(frozen=True)
class Optimum:
    name: str  # such as "row 3"
    space: Space  # its case has the table's own settings
    point: np.ndarray
    binding_limits: list[str]

    @property
    def case(self) -> Cases:
        return self.space.decode(self.point[None])


@dataclass(frozen=True)
class Optimization:
    goal: Goal
    optima: list[Optimum]  # of the feasible cases
    failures: list[str]  # why each other case has none
    table: Table  # the rows of the feasible cases, with the chosen settings
    outputs: pd.DataFrame  # of `predict`, for `table`
    notes: list[str]


def optimize(simulator: Simulator, request: Request, table: Table | None) -> Optimization:
    """See `HybridModel.optimize`. Raises InputError if no case is feasible."""
    if request.maximize is None and request.minimize is None:
        raise InputError("give an objective as maximize or minimize")
    variables = parse_variables(simulator, request)
    varied = [variable.column for variable in variables]
    if not request.extrapolate:
        _check_labels(simulator, variables)
    is_typical = table is None
    table, notes = (table, []) if table else create_typical_table(simulator, varied)
    goal = Goal.parse(simulator, request, table.headers)
    cases, positions = read_cases(goal, table, varied)
    goal.check_labels(cases.columns | {v.column: v.choices for v in variables})

    # Cases that differ in the varied inputs alone share one search.
    keys = cases.compute_hashes(name for name in cases.columns if name not in varied)
    problems: dict[int, Problem] = {}
    optima, failures, solved = list[Optimum](), list[str](), []
    with show_progress(
        "optimize", get_count=lambda: len(optima) + len(failures), total=len(cases), unit="cases"
    ):
        for index, key in enumerate(keys):
            rows = table.take(positions[cases.get_rows([index])])
            name = "the typical case" if is_typical else _name_case(simulator, rows)
            space = Space(variables, cases.select([index]))
            problem = problems.setdefault(key, Problem(goal, space))
            best = problem.solve(space.case)
            if best.violations[0] > 0:
                failures.append(f"{name}: {problem.describe_failure(best, rows)}")
            else:
                limits = problem.list_binding_limits(best)
                optima.append(Optimum(name, space.refine(), best.points[0], limits))
                solved.append(index)
    if not optima:
        raise InputError(failures[0] + "; no other case is feasible either" * (len(failures) > 1))

    positions = positions[cases.get_rows(solved)]
    order, chosen = positions.argsort(), concatenate_cases([optimum.case for optimum in optima])
    columns = {c: chosen.columns[c][order] for c in varied}
    table = write_settings(simulator, table.take(positions[order]), variables, columns)
    return Optimization(goal, optima, failures, table, simulator.predict(table), notes)


def _check_labels(simulator: Simulator, variables: list[Variable]) -> None:
    for variable in variables:
        levels = simulator.levels.get(variable.column)
        if levels and (unseen := [x for x in variable.choices if x not in levels]):
            raise InputError(
                f"vary.{variable.column}: no training row has the label '{unseen[0]}', so it is "
                f"outside the domain; choose from {', '.join(levels)}"
            )


def _name_case(simulator: Simulator, rows: Table) -> str:
    if not simulator.timeline:
        return f"row {rows.cells.index[0]}"
    group = simulator.timeline.group
    if group and rows.has_column(group):
        return f"run {rows.read_labels(rows.find_header(group, 'data.group')).iloc[0]}"
    return "the run"
