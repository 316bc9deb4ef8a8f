"""What the user asks for: an objective, and the limits within which to reach it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from hybridml.config.section import as_list
from hybridml.decisions.cases import Cases, Columns
from hybridml.decisions.formulas import BoundFormula, build_margins, has_equality, is_comparison
from hybridml.decisions.simulator import DOMAIN, Response, Simulator, describe_range_limit
from hybridml.errors import InputError
from hybridml.tables.headers import match_column, split_unit


class Request(NamedTuple):
    """The arguments that `HybridModel.optimize` and `HybridModel.suggest` share, as given."""

    maximize: str | None
    minimize: str | None
    vary: Mapping[str, Any] | None
    profile: str | Sequence[str] | None
    subject_to: str | Sequence[str] | None
    extrapolate: bool


@dataclass(frozen=True)
class Goal:
    simulator: Simulator
    objective: BoundFormula | None
    sign: int  # 1 to maximise, and −1 to minimise
    margins: list[BoundFormula]  # each is non-negative where its condition holds
    equalities: list[BoundFormula]  # those of `margins` that come from an equality
    extrapolate: bool  # the domain is no limit
    other_columns: list[str]  # of the table, which only these formulas read

    @classmethod
    def parse(cls, simulator: Simulator, request: Request, headers: Collection[str]) -> Self:
        """`headers` are those of the user's table, whose other columns a formula may read too."""
        maximize, minimize = request.maximize, request.minimize
        if maximize is not None and minimize is not None:
            raise InputError("give either maximize or minimize, and not both")
        targets, inputs = simulator.targets, simulator.known_inputs
        own_names = [*inputs.columns, *simulator.term_names, *simulator.constants]
        if simulator.timeline:
            own_names.append(str(simulator.timeline.time))
        names = {name: name for name in [*own_names, *targets.values()]} | targets
        bare_names = [*names, *(split_unit(name)[0] for name in names)]
        others = [h for h in headers if not any(match_column(name, [h]) for name in bare_names)]
        names |= {header: header for header in others}

        key, text = ("maximize", maximize) if minimize is None else ("minimize", minimize)
        objective = None if text is None else BoundFormula.parse(text, names, key)
        if objective and not objective.names:
            raise InputError(f"{key}={text}: should read an input, a target or a named term")
        formulas = [
            BoundFormula.parse(condition, names, "subject_to")
            for condition in as_list(request.subject_to or [])
        ]
        for formula in formulas:
            _check_condition(formula, simulator)
        if simulator.where:
            formulas.append(BoundFormula.parse(simulator.where, names, "data.where"))
        margins = [replace(f, result=node) for f in formulas for node in build_margins(f.result)]
        texts = {formula.text for formula in formulas if has_equality(formula.result)}
        equalities = [margin for margin in margins if margin.text in texts]

        formulas += [objective] if objective else []
        for formula in formulas:
            _check_types(formula, simulator, others)
        others = [header for header in others if any(header in f.names for f in formulas)]
        return cls(
            simulator,
            objective,
            1 if minimize is None else -1,
            margins,
            equalities,
            request.extrapolate,
            others,
        )

    @cached_property
    def formulas(self) -> list[BoundFormula]:
        return [self.objective, *self.margins] if self.objective else self.margins

    @cached_property
    def term_names(self) -> list[str]:
        """The named terms that a formula reads."""
        return [n for n in self.simulator.term_names if any(n in f.names for f in self.formulas)]

    @property
    def quantities(self) -> list[str]:
        """The names of the predicted values, in the order of a `LinearResponse`."""
        return [*self.simulator.targets.values(), *self.term_names]

    def reads_prediction(self, formula: BoundFormula) -> bool:
        return not formula.names.isdisjoint(self.quantities)

    def get_known_values(self, cases: Cases) -> Columns:
        """What a formula may read besides `quantities`, each (rows,)."""
        simulator = self.simulator
        values = {n: np.full(len(cases.times), x) for n, x in simulator.constants.items()}
        if simulator.timeline:
            values[str(simulator.timeline.time)] = cases.times
        return cases.columns | values

    def compute_margins(self, cases: Cases, response: Response) -> np.ndarray:
        """(rows, margins), at the unfavourable interval ends. A row without a prediction has 1."""
        values = self.get_known_values(cases) | response.values
        margins = np.ones((len(cases.times), len(self.margins)))
        for index, margin in enumerate(self.margins):
            margins[:, index] = margin.evaluate_range(values, response.lower, response.upper)[0]
        return np.where(response.is_valid[:, None], margins, 1)

    def check_labels(self, labels: Mapping[str, Collection[str]]) -> None:
        """Refuse a test for a label that neither training nor `labels`, by column, has."""
        for formula in self.formulas:
            tests = formula.label_tests.values() if formula.text != self.simulator.where else ()
            for column, label in tests:
                levels = self.simulator.levels.get(column)
                if levels and label not in (known := {*levels, *labels[column]} - {""}):
                    raise InputError(
                        f"{formula.text}: '{column}' has no label '{label}'; "
                        f"choose from {', '.join(sorted(known))}"
                    )

    def check_intervals(self, response: Response) -> None:
        """Refuse a condition on a target that has no interval."""
        for margin, (target, lower) in product(self.margins, response.lower.items()):
            if target in margin.names and response.is_valid.any() and np.isnan(lower).all():
                raise InputError(
                    f"subject_to={margin.text} must hold at the end of the interval of '{target}', "
                    f"but the model has none at this level; lower the level, or train with more "
                    f"rows and validation=folds"
                )

    def compute_domain_margins(
        self, cases: Cases, response: Response, varied: Collection[str]
    ) -> Columns:
        """By a description of the limit, each (rows,)."""
        if self.extrapolate:
            return {}
        margins = dict(response.domain_margins)
        for column, values in response.range_margins.items():
            if column in varied:
                margins.setdefault(describe_range_limit(column), values)
        is_negative = (np.array([np.ones(len(cases.times)), *margins.values()]) < 0).any(0)
        # The flag has no slope, and persists along a run. So it counts only in a case that no
        # margin excludes, such as one with an unseen label.
        is_excluded = np.logical_or.reduceat(is_negative & response.is_valid, cases.edges[:-1])
        flag = np.where(response.in_domain | is_excluded.repeat(cases.row_counts), 1.0, -1.0)
        margins[DOMAIN] = np.minimum(margins.get(DOMAIN, 1), flag)
        return {name: np.where(response.is_valid, x, 1) for name, x in margins.items()}


def _check_condition(formula: BoundFormula, simulator: Simulator) -> None:
    if not is_comparison(formula.result) or not formula.names:
        raise InputError(f"subject_to={formula.text}: should be a condition, such as 'y <= 0.5'")
    predicted = formula.names & {*simulator.targets.values(), *simulator.term_names}
    if predicted and has_equality(formula.result):
        raise InputError(
            f"subject_to={formula.text}: '{min(predicted)}' is predicted, so it cannot meet an "
            f"equality; give a band such as '4 <= y <= 6', or minimize the squared difference"
        )


def _check_types(formula: BoundFormula, simulator: Simulator, others: list[str]) -> None:
    if labelled := sorted(simulator.levels.keys() & formula.bindings.values()):
        raise InputError(
            f"{formula.text}: '{labelled[0]}' holds labels; compare it with one in quotation "
            f'marks, as in {labelled[0]} == "{simulator.levels[labelled[0]][0]}"'
        )
    for column, _ in formula.label_tests.values():
        if column not in simulator.levels and column not in others:
            raise InputError(f"{formula.text}: '{column}' holds numbers, and not labels")
