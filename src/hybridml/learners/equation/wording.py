"""Formats the corrected formula in the syntax of data.mechanism."""

from collections.abc import Iterator, Sequence

from hybridml.learners.equation.correction import CorrectionProblem
from hybridml.learners.equation.forms import ClosedForm, join_terms
from hybridml.learners.task import Task
from hybridml.physics.expressions.text import format_terms, quote_name, to_text
from hybridml.physics.expressions.tree import Name
from hybridml.physics.mechanisms.base import Mechanism
from hybridml.physics.mechanisms.formula import Formula
from hybridml.tables.headers import split_unit


def choose_symbols(task: Task) -> list[str]:
    """The symbol of each feature, followed by that of the mechanism."""
    features = list(task.feature_names) or [f"x{k + 1}" for k in range(task.features.shape[1])]
    unitless_names = [name if name.isidentifier() else split_unit(name)[0] for name in features]
    for k, name in enumerate(features):  # drop the unit where the name stays unique
        if (
            name in task.values
            and unitless_names.count(unitless_names[k]) == 1
            and _is_name_available(name, unitless_names[k], task)
        ):
            features[k] = unitless_names[k]
    is_column = task.has_mechanism and not task.physics.follows_inputs
    base = task.physics.columns[0] if is_column else _make_unique_name("formula", task, features)
    return [*features, base]


def format_formula_note(correction: CorrectionProblem, form: ClosedForm, digits: int) -> str:
    """A heading, and then a line for each term."""
    task, base = correction.task, to_text(Name(correction.symbols[-1]))
    constant, *terms = form.format_terms(correction.scale, digits)
    for name in task.feature_names:
        if name not in task.values and "=" not in name:  # the feature is a formula, not a label
            terms = [term.replace(quote_name(name), f"({name})") for term in terms]
    names = [_make_unique_name(f"g{k + 1}", task, correction.symbols) for k in range(len(terms))]
    bases, summands = [base] * task.has_mechanism, [constant, *names]
    result = (
        " * ".join([*bases, f"exp({join_terms(summands)})"])
        if correction.ratio
        else join_terms(bases + summands)
    )
    lines = [
        f"The corrected formula has {form.length} fitted number{'s' * (form.length != 1)}:",
        *(_format_mechanism_lines(task.physics, base) if task.has_mechanism else []),
        *(f"{name} = {term}" for name, term in zip(names, terms, strict=True)),
        f"{_make_unique_name('prediction', task, correction.symbols)} = {result}",
    ]
    return "\n  ".join(lines)


def _format_mechanism_lines(mechanism: Mechanism, base: str) -> Iterator[str]:
    if isinstance(mechanism, Formula):
        constants = {name: x for name, x in mechanism.constants.items() if name != "pi"}
        yield from (f"{to_text(Name(name))} = {value:.10g}" for name, value in constants.items())
        terms = mechanism.expression.terms | {base: mechanism.expression.result}
        yield from format_terms(terms)
    elif mechanism.follows_inputs:
        yield f"{base} = {mechanism.describe()}"


def _is_name_available(column: str, name: str, task: Task) -> bool:
    bindings = getattr(task.physics, "bindings", {})
    return name.isidentifier() and (
        bindings.get(name) == column or _make_unique_name(name, task) == name
    )


def _make_unique_name(name: str, task: Task, extra_reserved_names: Sequence[str] = ()) -> str:
    reserved_names = {*task.feature_names, *task.values, *extra_reserved_names}
    if isinstance(task.physics, Formula):
        reserved_names |= {*task.physics.expression.terms, *task.physics.expression.symbols}
    while name in reserved_names:
        name += "_"
    return name
