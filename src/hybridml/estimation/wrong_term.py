"""Finds the wrong term, fits a `learn` on it, and compares that with the output correction."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from hybridml.config.settings import Model, Settings
from hybridml.data.dataset import Dataset
from hybridml.data.splits import Folds
from hybridml.errors import InputError
from hybridml.estimation.equations.ridge_path import compute_default_ridge
from hybridml.estimation.head import fit_heads
from hybridml.estimation.physics import PhysicsFit, create_problem, fit_physics
from hybridml.estimation.result import TargetFit
from hybridml.estimation.task import create_folds
from hybridml.estimation.term_search.factors import EquationEditor, LearnedFactor
from hybridml.estimation.term_search.findings import TermFindings
from hybridml.estimation.term_search.screening import FactorCandidate, RankedTerm, rank_terms
from hybridml.evaluation.comparison import Comparison
from hybridml.learners.task import Monitor
from hybridml.learners.terms import get_term_learner
from hybridml.model.pipeline import Pipeline
from hybridml.physics.mechanisms.base import TextMechanism

log = logging.getLogger(__name__)

MAX_SCREENED_ERROR_RATIO = 1.15  # to the output correction's MAE; a worse term is not fitted
MAX_ERROR_RATIO = 1.05  # likewise out of fold; a worse term is not preferred, even within chance


class StageFits(NamedTuple):
    """The physics and the heads of one candidate model."""

    physics: PhysicsFit
    pipeline: Pipeline
    targets: list[TargetFit]
    notes: list[str]


def search_terms(
    dataset: Dataset,
    corrected: StageFits,
    settings: Settings,
    monitor: Monitor,
    directions: Mapping[str, int],
) -> tuple[StageFits, TermFindings | None]:
    """The model to keep, and the findings if a term is named. The arguments are `TermSearch`'s."""
    mechanism, folds = dataset.mechanism, create_folds(dataset, settings)
    if not (folds and isinstance(mechanism, TextMechanism)) or mechanism.has_learned_terms:
        return corrected, None
    try:
        fits, findings = TermSearch(dataset, folds, corrected, settings, monitor, directions).run()
        notes = findings.list_notes() if findings else []
    except (TimeoutError, InputError) as error:
        fits, findings = corrected, None
        notes = [f"auto went without a learned term: {str(error) or 'time_budget ran out'}"]
    return fits._replace(notes=fits.notes + notes), findings


class TermSearch:
    """`dataset` has the mechanism at its start values, and `corrected` is the output correction."""

    def __init__(
        self,
        dataset: Dataset,
        folds: Folds,
        corrected: StageFits,
        settings: Settings,
        monitor: Monitor,
        directions: Mapping[str, int],
    ) -> None:
        self.dataset, self.folds, self.corrected = dataset, folds, corrected
        self.settings, self.directions = settings, directions
        self.monitor = replace(monitor, loggers=(), curves=False)
        self.editor = EquationEditor(dataset, list(settings.data.constants))
        self.candidates: list[FactorCandidate] = []
        for factor in self.editor.list_factors():
            with suppress(InputError):  # such as a factor of a state in that state's own start
                mechanism = self.editor.write_mechanism(factor, self.editor.other_columns)
                problem = create_problem(replace(dataset, mechanism=mechanism), settings.data)
                experiment, self.experiment_folds = problem.create_experiment(settings, folds)
                is_derived = list(map(self.editor.is_derived, factor.arguments))
                self.candidates.append(FactorCandidate(factor, experiment, is_derived))

    def run(self) -> tuple[StageFits, TermFindings | None]:
        """The model to keep, and the ranking if a term is named."""
        if not (self.candidates and (ranking := self._rank_terms(None))):
            return self.corrected, None
        frames = [target.out_of_fold for target in self.corrected.targets]
        correction_ratio = _compute_error_ratio(frames, "hybrid", "mechanism")
        findings = TermFindings.from_ranking(ranking, self.editor)
        is_inexact = self._compare(frames).compute_gain("hybrid", "mechanism").clear
        if is_inexact and ranking[0].error_ratio > MAX_SCREENED_ERROR_RATIO * correction_ratio:
            return self.corrected, findings

        log.info("auto: fitting %s", "; ".join(findings.lines))
        learned = self._fit_factor(ranking[0].factor)
        frames = [
            target.out_of_fold.assign(correction=frame["hybrid"]).dropna()
            for target, frame in zip(learned.targets, frames, strict=True)
        ]
        if not self._compare(frames).compute_gain("hybrid", "mechanism").clear:
            return self.corrected, None
        is_applied = self._prefers_term(frames)
        kept = learned if is_applied else self.corrected
        for target, frame in zip(kept.targets, frames, strict=True):
            target.out_of_fold.update(self._select_out_of_fold(frames, frame).rename("hybrid"))
        return kept, replace(findings, applied=is_applied)

    def _rank_terms(self, fold: int | None) -> list[RankedTerm]:
        """On the training rows of `fold`, or on all rows."""
        experiment, equations = self.candidates[0].experiment, self.corrected.physics.equations
        assert self.experiment_folds is not None
        rows, constants = np.ones(len(experiment.measured), bool), {}
        if fold is not None:
            rows = self.experiment_folds.trains[fold]
        if equations:
            constants = (equations.final if fold is None else equations.folds[fold]).constants
        values = np.array([constants[name] for name in experiment.names], float)
        return rank_terms(self.candidates, rows, values, self.monitor.check_time)

    def _fit_factor(self, factor: LearnedFactor) -> StageFits:
        """Each fold is predicted with the term that its own training rows rank first."""
        dataset, settings = self.editor.create_dataset(factor), self.settings
        physics = fit_physics(dataset, self.folds, settings, self.monitor, self.directions)
        for fold in range(len(self.folds)):
            ranking = self._rank_terms(fold)
            if ranking and ranking[0].factor == factor:
                continue
            fit = self._fit_fold(ranking[0].factor, fold) if ranking else physics
            source = "base_out_of_fold" if ranking else "mechanism_out_of_fold"
            is_scored = self.folds.scored_by == fold
            for frame, other in zip(physics.predictions, fit.predictions, strict=True):
                frame.loc[is_scored, "base_out_of_fold"] = other.loc[is_scored, source]
        pipeline, targets = fit_heads(physics, None, settings, self.monitor, self.directions)
        return StageFits(physics, pipeline, targets, [note for x in targets for note in x.notes])

    def _fit_fold(self, factor: LearnedFactor, fold: int) -> PhysicsFit:
        """A single fold has no others on which to select the ridge, so it takes the default."""
        scored_by = np.where(self.folds.scored_by == fold, 0, -1)
        folds = replace(self.folds, trains=self.folds.trains[[fold]], scored_by=scored_by)
        ridge = compute_default_ridge(int(np.isfinite(self.dataset.measured).sum()))
        learner = get_term_learner(self.settings.model, has_learn=True)
        model = Model.model_validate(learner.model_dump() | {"ridge": ridge})
        settings = self.settings.model_copy(update={"model": model})
        dataset = self.editor.create_dataset(factor)
        monitor = replace(self.monitor, progress_bar=False, profiles=False)
        return fit_physics(dataset, folds, settings, monitor, self.directions)

    def _compare(self, frames: list[pd.DataFrame]) -> Comparison:
        return Comparison(frames, self.dataset.plan, None, self.dataset.mechanism)

    def _prefers_term(self, frames: list[pd.DataFrame]) -> bool:
        """A tie goes to the term, since the equations then carry the extrapolation."""
        if any(frame.empty for frame in frames):
            return True
        is_worse = self._compare(frames).compute_gain("correction", "hybrid").clear
        ratio = _compute_error_ratio(frames, "hybrid", "correction")
        return not is_worse and ratio <= MAX_ERROR_RATIO

    def _select_out_of_fold(self, frames: list[pd.DataFrame], frame: pd.DataFrame) -> pd.Series:
        """For each fold, the prediction of the model that its training rows prefer."""
        positions, prediction = self.dataset.positions, frame["hybrid"]
        for fold, training in enumerate(self.folds.trains):
            if not self._prefers_term([x[x.index.isin(positions[training])] for x in frames]):
                is_scored = frame.index.isin(positions[self.folds.scored_by == fold])
                prediction = prediction.mask(is_scored, frame["correction"])
        return prediction


def _compute_error_ratio(frames: list[pd.DataFrame], column: str, baseline: str) -> float:
    """The MAE of `column` over that of `baseline`, as a mean over the targets."""
    maes = [x[[column, baseline]].sub(x["truth"], axis=0).abs().mean() for x in frames]
    return float(np.mean([mae[column] / (mae[baseline] + 1e-300) for mae in maes]))
