"""`suggest`: the next experiments, from a table of candidates or from the ranges of `vary`."""

import zlib
from dataclasses import dataclass, replace
from numbers import Integral

import pandas as pd

from hybridml.decisions.acquisition import compute_outlook
from hybridml.decisions.cases import Cases
from hybridml.decisions.goal import Goal, Request
from hybridml.decisions.selection import Selector, Tier
from hybridml.decisions.simulator import Simulator
from hybridml.decisions.sources import PoolSource, SpaceSource
from hybridml.decisions.space import Space, Variable, parse_variables
from hybridml.decisions.tables import (
    create_typical_table,
    get_observations,
    read_cases,
    write_settings,
)
from hybridml.errors import InputError
from hybridml.progress import show_progress
from hybridml.tables.table import Table

MIN_MARGIN_SCORE = -6.0  # in standard deviations; below it, a condition cannot be met


@dataclass(frozen=True)
class Suggestion:
    table: Table  # the experiments, in the order in which they were chosen
    outputs: pd.DataFrame  # of `predict`, for `table`
    # Each constant's, now and after these and the pending experiments; NaN if undetermined.
    standard_errors: dict[str, tuple[float, float]]
    notes: list[str]


def suggest(
    simulator: Simulator,
    request: Request,
    count: int,
    table: Table | None,
    candidates: Table | None,
    pending: Table | None,
    seed: int,
) -> Suggestion:
    """See `HybridModel.suggest`."""
    for name, value, least in (("count", count, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
            raise InputError(f"{name}={value}: should be a whole number of at least {least}")
    if (candidates is None) == (not request.vary) or (candidates and (table or request.profile)):
        raise InputError("give either vary, or else candidates without profile and input")
    get_observations(simulator)
    variables = [] if candidates else parse_variables(simulator, request)
    varied, table = [variable.column for variable in variables], candidates or table
    table, notes = (table, []) if table else create_typical_table(simulator, varied)
    goal = Goal.parse(simulator, request, table.headers)
    if goal.objective and not goal.reads_prediction(goal.objective):
        raise InputError(f"the objective '{goal.objective.text}' reads no target and no named term")
    cases, positions = read_cases(goal, table, varied)
    goal.check_labels(cases.columns | {v.column: v.choices for v in variables})
    if variables:
        if len(cases) > 1:
            raise InputError(
                f"the table beside vary should hold one row, or for balances one run, and has "
                f"{len(cases)}; to choose among them, pass it as candidates"
            )
        table = _prepare_new_experiment(simulator, table.take(positions), 0)
        cases = read_cases(goal, table, varied)[0]

    tables, tiers = list[Table](), []
    with show_progress("suggest", get_count=tables.__len__, total=count, unit="experiments"):
        source = _create_source(goal, variables, cases, pending, seed)
        selector = source.selector
        for number in range(count):
            best = source.find_best(selector.score)
            case = source.get_case(best)
            _check_choice(selector, case, best.violations[0], number, count)
            source.add_experiments(case)
            tiers.append(int(best.violations[0]))
            if variables:
                rows = write_settings(simulator, table, variables, case.columns)
                tables.append(_prepare_new_experiment(simulator, rows, number))
            else:
                tables.append(table.take(positions[cases.get_rows(best.points[0])]))

    joined = replace(
        table, cells=pd.concat([x.cells for x in tables], ignore_index=bool(variables))
    )
    # A run must not continue another, even if the model has no group column.
    outputs = pd.concat(map(simulator.predict, tables if simulator.timeline else [joined]))
    if uncertain_count := tiers.count(Tier.UNCERTAIN):
        notes.append(
            f"{uncertain_count} of them may break a condition: no other setting was found that "
            f"meets the conditions at the unfavourable end of the interval."
        )
    if measured_count := tiers.count(Tier.MEASURED):
        notes.append(f"{measured_count} of them repeat a training case, since no other is left.")
    standard_errors = {} if goal.objective else selector.predict_standard_errors()
    return Suggestion(joined, outputs.set_axis(joined.cells.index), standard_errors, notes)


def _create_source(
    goal: Goal, variables: list[Variable], cases: Cases, pending: Table | None, seed: int
) -> SpaceSource | PoolSource:
    """The source, with its incumbent and the pending experiments."""
    source = (
        SpaceSource(goal, Space(variables, cases), seed) if variables else PoolSource(goal, cases)
    )
    if goal.objective:
        # The best mean on offer: a training case may differ in the inputs that cannot be chosen.
        source.selector.incumbent = source.find_incumbent()
    if pending and len(pending.cells):
        try:
            started, positions = read_cases(replace(goal, other_columns=[]), pending)
        except InputError as error:
            raise InputError(f"pending: {error}") from None
        last_rows = started.edges[1:] - 1
        if not (is_valid := goal.simulator.evaluate(started, ()).is_valid[last_rows]).all():
            row = positions[last_rows[is_valid.argmin()]]
            note = goal.simulator.predict(pending).iloc[row, -1]
            raise InputError(f"pending: row {pending.cells.index[row]} has no prediction: {note}")
        source.add_experiments(started)
    return source


def _check_choice(selector: Selector, case: Cases, tier: float, number: int, count: int) -> None:
    """Refuse the best remaining experiment if it is of no use."""
    goal = selector.goal
    if tier >= Tier.EXCLUDED:
        limits = [f"'{m.text}'" for m in goal.margins if not goal.reads_prediction(m)]
        limits = [*dict.fromkeys(limits), *["the domain"] * (not goal.extrapolate)]
        raise InputError(
            f"count={count}, but only {number} distinct experiments were found that are not "
            f"pending and have a prediction" + f" within {' and '.join(limits)}" * bool(limits)
        )
    if tier >= Tier.UNCERTAIN and goal.margins and not number:
        options = selector.create_options(case)
        scores = compute_outlook(
            goal, selector.posterior, options.sites, options.known
        ).margin_scores[0]
        if scores.min() < MIN_MARGIN_SCORE:
            raise InputError(
                f"no experiment is expected to meet '{goal.margins[scores.argmin()].text}'"
            )


def _prepare_new_experiment(simulator: Simulator, rows: Table, number: int) -> Table:
    """Blank the measurements of the case that it was derived from, and give a run a new label."""
    cells, timeline = rows.cells.copy(), simulator.timeline
    for target in simulator.targets.values():
        if target in cells:
            is_start = rows.is_filled(target).cumsum() <= 1
            cells[target] = cells[target].where(is_start & (target in simulator.start_columns))
    if timeline:
        # The checksum keeps the label apart from those of earlier and of pending runs.
        measured = get_observations(simulator).measured.numpy().tobytes()
        checksum = zlib.crc32(measured + cells.to_csv().encode()) % 0x10000
        group = timeline.group or "experiment"
        cells = cells.drop(
            columns=[rows.find_header(group, "data.group")] if rows.has_column(group) else []
        )
        cells.insert(0, group, f"next-{checksum:04x}-{number + 1}")
    return replace(rows, cells=cells)
