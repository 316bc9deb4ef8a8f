"""Searches within each fold for formulas of every length, and keeps the shortest that does well."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field

from hybridml.learners.equation.correction import CorrectionProblem
from hybridml.learners.equation.forms import ClosedForm
from hybridml.learners.equation.named_terms import add_named_terms
from hybridml.learners.equation.search import ERROR_TOLERANCE
from hybridml.learners.equation.wording import choose_symbols, format_formula_note
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.learners.terms import TermLearner
from hybridml.model.capabilities import ALL_CAPABILITIES, Capabilities

MIN_GAIN_PER_NUMBER = 0.003  # the share by which each further number must cut the error
ROUNDING_ERROR = 0.01  # of the fit's error


class EquationLearner(TermLearner):
    """conf/model/equation.yaml describes the fields. Those of its base serve `learn(...)`."""

    max_numbers: Annotated[int, Field(ge=1, le=60)]
    max_rows: Annotated[int, Field(ge=10)]
    form: Literal["auto", "additive", "ratio"]

    @property
    def capabilities(self) -> Capabilities:
        return ALL_CAPABILITIES

    def corrects(self, has_terms: bool) -> bool:
        return not has_terms

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        task, terms = add_named_terms(task)
        rng, all_rows = np.random.default_rng(task.seed), np.arange(len(task.truth))
        corrections = [
            CorrectionProblem(task, ratio, choose_symbols(task))
            for ratio in self._get_ratio_flags(task)
        ]
        candidates: dict[CorrectionProblem, list[ClosedForm]] = {
            correction: [] for correction in corrections
        }

        def search_forms(
            correction: CorrectionProblem, pool: np.ndarray, seeded: bool
        ) -> list[ClosedForm]:
            monitor.check_time()
            rows, seeds = rng.permutation(pool)[: self.max_rows], candidates[correction] * seeded
            return correction.find_best_forms(rows, self.max_numbers, seeds)

        # (forms, lengths, rows). With no folds, the training error decides.
        predictions = np.full((len(corrections), self.max_numbers, len(all_rows)), np.nan)
        folds = [(task.get_training_rows(k), task.get_scored_rows(k)) for k in range(task.members)]
        for pool, rows in folds if task.folds else [(all_rows, all_rows)]:
            for correction, form_predictions in zip(corrections, predictions, strict=True):
                candidates[correction] += (forms := search_forms(correction, pool, seeded=False))
                equations = [correction.build_equation(form, pool) for form in forms]
                form_predictions[:, rows] = [
                    correction.predict(equation, rows) for equation in equations
                ]
        errors = np.abs(predictions - task.truth.numpy())
        losses = np.abs(np.log(predictions / task.truth.numpy())) if task.ratio else errors
        scored = task.scored if task.folds else all_rows >= 0

        out_of_fold = np.full(len(all_rows), np.nan)
        for _, rows in folds:  # a fold's form and length are chosen by the other folds
            others = scored & ~np.isin(all_rows, rows)
            form_index, length_index = _select_form(losses, others if others.any() else scored)
            out_of_fold[rows] = predictions[form_index, length_index, rows]
        form_index, length_index = _select_form(losses, scored)
        correction = corrections[form_index]
        form = search_forms(correction, all_rows, seeded=True)[length_index]
        digits = _count_digits(correction, form)
        curve = {"errors": errors[form_index][:, scored].mean(1).tolist(), "kept": length_index}
        return LearnerResult(
            replace(correction.build_equation(form, all_rows, digits), terms=terms),
            torch.from_numpy(out_of_fold) if task.folds else None,
            [format_formula_note(correction, form, digits)],
            details={"lengths": curve if task.folds else None},
        )

    def _get_ratio_flags(self, task: Task) -> list[bool]:
        """Whether each form that is tried is a factor."""
        positive = (task.truth > 0) & ((task.mechanism > 0) | (not task.has_mechanism))
        needed = 0.95 if task.directions is None else 1
        tries_both = self.form == "auto" and not task.ratio and positive.double().mean() >= needed
        return [False, True] if tries_both else [task.ratio]


def _select_form(losses: np.ndarray, rows: np.ndarray) -> tuple[int, int]:
    """The indices of the form and length with the least penalized loss on `rows`."""
    means = np.nan_to_num(losses[..., rows].mean(-1), nan=np.inf, posinf=np.inf)
    means += ERROR_TOLERANCE * means[:, 0].min()
    # Each length's score is of other formulas, and noisy. The next two lengths smooth it.
    ahead = np.pad(means, [(0, 0), (0, 2)], "edge")
    smoothed = (2 * means + ahead[:, 1:-1] + ahead[:, 2:]) / 4
    penalized = smoothed * (1 + MIN_GAIN_PER_NUMBER) ** np.arange(means.shape[1])
    return divmod(int(penalized.argmin()), means.shape[1])


def _count_digits(correction: CorrectionProblem, form: ClosedForm) -> int:
    """The fewest significant digits that do not change the predictions."""
    rows = np.arange(len(correction.targets))
    exact = correction.predict(correction.build_equation(form, rows), rows)
    task = correction.task
    allowed = ROUNDING_ERROR * (exact - task.truth).abs().mean()
    allowed += ERROR_TOLERANCE * (task.compute_baseline() - task.truth).abs().mean()
    for digits in range(4, 17):
        rounded = correction.predict(correction.build_equation(form, rows, digits), rows)
        if (rounded - exact).abs().mean() <= allowed:
            break
    return digits
