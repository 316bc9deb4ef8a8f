"""Selects the candidates that apply to a task, fits them, and blends them."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from pydantic import ConfigDict
from torch import Tensor

from hybridml.config.presets import make_settings
from hybridml.config.section import Positive, Section
from hybridml.errors import InputError
from hybridml.learners.auto.candidates import Candidate, fit_candidates
from hybridml.learners.auto.weights import fit_blend_weights
from hybridml.learners.base import Learner, make_learner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.capabilities import Capabilities
from hybridml.model.chunks import apply_in_chunks
from hybridml.model.coupling import Blend, Coupling
from hybridml.model.trimmed_blend import TrimmedBlend, compute_interquartile_mean

MIN_REFIT_WEIGHT = 0.15
REFIT_MEMBER_COUNT = 2


class CandidateSettings(Section):
    """An entry of `model.candidates`. Extra keys are overrides for the candidate's model."""

    model_config = ConfigDict(extra="allow")

    from_rows: int = 0
    below_rows: int | None = None

    def accepts_row_count(self, row_count: int) -> bool:
        is_below_limit = self.below_rows is None or row_count < self.below_rows
        return self.from_rows <= row_count and is_below_limit


class AutoLearner(Learner):
    """A blend of the candidates of conf/model/auto.yaml and the bare formula."""

    smooth: bool
    time_budget: Positive
    candidates: dict[str, CandidateSettings | None]
    term_search: bool = True

    @property
    def searches_terms(self) -> bool:
        return self.term_search

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(differentiable=self.smooth, smooth=self.smooth, monotonic=True)

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        if task.folds is None:
            raise InputError(
                "model=auto chooses out of fold, so it needs validation=folds, members >= 2 "
                "and at least two groups of rows"
            )
        monitor = replace(monitor, deadline=time.monotonic() + self.time_budget)
        candidates = self.select_candidates(task)
        results, notes = fit_candidates(task, candidates, monitor)
        if not results:
            raise InputError(notes[0] if notes else "none of model.candidates suits these settings")
        baseline = task.compute_baseline()
        out_of_fold = [result.out_of_fold for result in results.values()]
        # Rows of a fold whose network member diverged get the baseline's prediction.
        filled = [x.where(x.isfinite(), baseline) for x in out_of_fold if x is not None]
        predictions = torch.stack([baseline, *filled], 1)
        errors = (predictions - task.truth[:, None]).numpy()
        weights = fit_blend_weights(errors[task.scored])
        names = ["the bare formula" if task.has_mechanism else "a constant", *results]
        shares = [f"{weights[i]:.0%} {names[i]}" for i in np.argsort(-weights) if weights[i]]

        couplings = {name: result.corrector for name, result in results.items()}
        couplings |= _refit_on_all_rows(task, candidates, couplings, weights[1:], monitor)
        return LearnerResult(
            self._build_blend(task, list(couplings.values()), weights),
            self._blend_out_of_fold(task, predictions, errors),
            [f"auto chose {', '.join(shares)}", *notes],
        )

    def select_candidates(self, task: Task) -> dict[str, Candidate]:
        """The candidates that apply to `task`, in config order."""
        is_positive = bool((task.truth > 0).all())
        is_positive &= not task.has_mechanism or bool((task.mechanism > 0).all())
        selected: dict[str, Candidate] = {}
        for name, entry in self.candidates.items():
            if entry is None or not entry.accepts_row_count(len(task.truth)):
                continue
            overrides = {"data.target": "unused", **(entry.model_extra or {})}
            settings = make_settings(overrides, allow_unused=True)
            learner = make_learner(settings.model)
            if isinstance(learner, AutoLearner):
                raise InputError(f"model.candidates.{name}: a candidate cannot be auto")
            ratio = task.ratio or (settings.correction == "ratio" and is_positive)
            candidate = Candidate(learner, ratio)
            meets_smooth = learner.capabilities.smooth or not self.smooth
            meets_constraints = learner.capabilities.monotonic or not task.constraints
            if meets_smooth and meets_constraints and candidate not in selected.values():
                selected[name] = candidate
        return selected

    def _build_blend(self, task: Task, couplings: list[Coupling], weights: np.ndarray) -> Coupling:
        """The coupling to save. Index 0 of `weights` is the uncorrected formula."""
        constant = (task.compute_baseline() - task.mechanism)[0]
        used_indices = np.flatnonzero(weights[1:])
        correctors = [couplings[index] for index in used_indices]
        used_weights = torch.from_numpy(weights[np.r_[0, used_indices + 1]])
        if self.smooth:
            return Blend(correctors, used_weights[1:].clone(), constant)
        return TrimmedBlend(correctors, used_weights, constant)

    def _blend_out_of_fold(self, task: Task, predictions: Tensor, errors: np.ndarray) -> Tensor:
        """Blend each fold with weights fitted on its training rows only, to avoid leakage."""
        weights = torch.full_like(predictions, torch.nan)
        for rows, weight_rows in _iterate_weight_splits(task):
            if len(weight_rows):
                weights[rows] = torch.from_numpy(fit_blend_weights(errors[weight_rows]))
            else:  # no scored rows precede these, so use equal weights
                weights[rows] = 1 / (predictions.shape[1] - 1)
                weights[rows, 0] = 0
        if self.smooth:
            return (predictions * weights).sum(1)
        (blended,) = apply_in_chunks(
            lambda chunk, chunk_weights: [compute_interquartile_mean(chunk.T, chunk_weights.T)],
            [predictions, weights],
        )
        return blended


def _iterate_weight_splits(task: Task) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (held-out rows, the scored rows on which their blend weights may be fitted)."""
    for fold in range(task.members):
        rows, pool = task.get_scored_rows(fold), task.get_training_rows(fold)
        if task.scored[pool].any() or not task.forward:
            yield rows, pool[task.scored[pool]]
        else:  # no scored row precedes the first forward fold, so expand block by block
            blocks = task.clusters[rows]
            for block in np.unique(blocks):
                yield rows[blocks == block], rows[blocks < block]


def _refit_on_all_rows(
    task: Task,
    candidates: dict[str, Candidate],
    couplings: dict[str, Coupling],
    weights: np.ndarray,
    monitor: Monitor,
) -> dict[str, Coupling]:
    """Average each high-weight network ensemble with a refit on all rows."""
    names = {
        f"{name} on all rows": name
        for name, weight in zip(couplings, weights, strict=True)
        if candidates[name].learner.is_network and weight >= MIN_REFIT_WEIGHT and not task.forward
    }
    full_task = replace(task.without_folds(), members=REFIT_MEMBER_COUNT)
    results, _ = fit_candidates(
        full_task, {label: candidates[name] for label, name in names.items()}, monitor
    )
    halves, zero = task.truth.new_full((2,), 0.5), task.truth.new_zeros(())
    return {
        names[name]: Blend([couplings[names[name]], learned.corrector], halves, zero)
        for name, learned in results.items()
    }
