"""Fits one target's residual and guard, and calibrates its interval."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.data.features import Features
from hybridml.data.messages import RowMessages
from hybridml.data.validity import add_invalid_rows, find_invalid_rows
from hybridml.errors import InputError
from hybridml.estimation.calibration import (
    compute_error_quantiles,
    fit_relation_slopes,
    fit_uncertainty,
    predict_leave_one_out,
)
from hybridml.estimation.constraints import find_constraints, fit_constrained, list_jumps
from hybridml.estimation.physics import PhysicsFit
from hybridml.estimation.result import TargetFit
from hybridml.estimation.task import create_features, create_task, prefers_ratio
from hybridml.evaluation.verdict import estimate_paired_gain, select_refit
from hybridml.learners.base import Learner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.pipeline import Head, Pipeline
from hybridml.model.quantiles import check_sample_size
from hybridml.model.sample import Sample
from hybridml.model.stages.guard import Guard
from hybridml.model.stages.interval import Interval
from hybridml.model.stages.residual import ResidualCorrection

MAX_INVALID_FRACTION = 0.25  # past this, the mechanism or the correction's form is wrong
SIGNED_UNITS = ("°C", "°F", "degC", "degF", "C", "F")  # whose zero is no limit


def fit_heads(
    physics: PhysicsFit,
    learner: Learner | None,
    settings: Settings,
    monitor: Monitor,
    directions: Mapping[str, int],
) -> tuple[Pipeline, list[TargetFit]]:
    dataset, columns = physics.dataset, physics.stage.added_columns
    features = create_features(dataset, columns if learner else columns[:1])
    targets = [
        fit_head(physics, index, features, learner, settings, monitor, directions)
        for index in range(len(dataset.targets))
    ]
    heads = [target.head for target in targets]
    return Pipeline(dataset.inputs, features, None, physics.stage, heads), targets


def fit_head(
    physics: PhysicsFit,
    index: int,
    features: Features,
    learner: Learner | None,
    settings: Settings,
    monitor: Monitor,
    directions: Mapping[str, int],
) -> TargetFit:
    """Fit the target `index`. Its interval is calibrated later, once the verdict is known."""
    mechanism_of_target = physics.stage.select_target(index).mechanism
    dataset = replace(physics.dataset.select_target(index), mechanism=mechanism_of_target)
    ratio = prefers_ratio(dataset, settings)
    dataset, excluded = _drop_invalid_rows(dataset, physics.predictions[index], ratio)
    predictions = physics.predictions[index].loc[dataset.positions]
    task = create_task(dataset, features, predictions["base"].to_numpy(), ratio, settings)
    if settings.confidence is not None:  # before the training, which may take minutes
        clusters = task.clusters if task.folds else np.empty(0, int)
        check_sample_size(clusters, settings.level, settings.confidence, settings.group_offsets)
    guard = _create_guard(dataset, task, settings, index)
    notes = ["the target is positive and spans decades, so correction=ratio was chosen"]
    notes = notes * (ratio and settings.correction == "auto")

    learned, hybrid, signs = None, predictions["base_out_of_fold"].to_numpy(), None
    if learner is not None and directions:
        constraints = find_constraints(features, task, physics.stage, directions)
        learned, signs = fit_constrained(constraints, learner, task, monitor), constraints.features
        guard.fades_along = signs == 0
        # A mechanism that violates the constraints is nothing to fall back on.
        guard.fade = guard.fade if constraints.uses_mechanism else None
    elif learner is not None:
        learned = learner.fit(task, monitor)
    is_optional = physics.stage.terms is not None or len(physics.dataset.targets) > 1
    if (
        learned
        and is_optional
        and not settings.always_correct
        and not _improves_base(learned, task)
    ):
        learned = None
        notes.append(
            f"a residual learner does not clearly improve '{dataset.target}', and is left out"
        )
    if learned is None:
        guard.fade = None
    else:
        guard.relation_slopes = fit_relation_slopes(task)
        if learned.out_of_fold is not None:
            hybrid = _add_shift(learned.out_of_fold.numpy(), predictions, ratio)

    mechanism, refit = predictions["mechanism_out_of_fold"].to_numpy(), None
    in_fold = predictions["mechanism"].fillna(predictions["base"]).to_numpy()
    columns = {"truth": dataset.truth, "hybrid": guard.clip(hybrid, mechanism)}
    columns["mechanism"] = mechanism if task.has_mechanism else task.compute_baseline().numpy()
    if task.has_mechanism and len(physics.dataset.targets) == 1:
        refit, columns["refit"] = select_refit(in_fold, mechanism, dataset.truth, task.folds)
    out_of_fold = pd.DataFrame(columns, dataset.frame.index)
    head = Head(
        dataset.target,
        physics.stage.name_target(index) or dataset.target,
        dataset.target_units[dataset.target],
        ResidualCorrection(learned.corrector, target_index=index) if learned else None,
        guard,
        None,
        Interval(ratio, None, target_index=index),
        # Only the distillation of an export reads the sample, and balances are not distilled.
        None if dataset.runs else _create_sample(task, columns["hybrid"], signs),
    )
    result = TargetFit(
        head, dataset, task, in_fold, out_of_fold.dropna(), excluded, refit, notes=notes
    )
    if physics.stage.groups:
        own = learned.out_of_fold if learned and learned.out_of_fold is not None else task.mechanism
        result.known_groups = predict_leave_one_out(task, own.numpy(), in_fold, predictions)
    if learned:
        result.notes += learned.notes
        result.curves, result.details = learned.curves, learned.details
    result.notes += list_jumps(task) if task.smooth else []
    return result


def calibrate_head(fit: TargetFit, corrects: bool, level: float) -> None:
    """Fit the interval to the out-of-fold errors, and record those of the saved model."""
    head, task, frame = fit.head, fit.task, fit.out_of_fold.reindex(fit.dataset.positions)
    if fit.out_of_fold.empty:
        return
    times = fit.dataset.times if fit.dataset.plan.is_by_time else None
    mechanism = (
        torch.tensor(frame["mechanism"].to_numpy()) if task.has_mechanism else task.mechanism
    )
    prediction = frame["hybrid"].to_numpy()
    interval = head.interval
    interval.uncertainty = fit_uncertainty(task, mechanism, torch.tensor(prediction), level, times)
    interval.mechanism_errors = compute_error_quantiles(fit.out_of_fold, task.ratio)
    if not corrects:
        prediction = head.guard.clip(mechanism.numpy(), mechanism.numpy())
        bare = torch.tensor(prediction)
        interval.mechanism_uncertainty = fit_uncertainty(task, mechanism, bare, level, times)
    if fit.known_groups is not None:
        own, bare = (torch.tensor(fit.known_groups[x].to_numpy()) for x in ("hybrid", "mechanism"))
        own = own if corrects else bare
        interval.known_group_uncertainty = fit_uncertainty(task, bare, own, level, times)
    head.validation = summarize_errors(prediction - fit.dataset.truth)


def summarize_errors(errors: np.ndarray) -> dict[str, float]:
    return {"mae": float(np.nanmean(np.abs(errors))), "bias": float(np.nanmean(errors))}


def _drop_invalid_rows(
    dataset: Dataset, predictions: pd.DataFrame, ratio: bool
) -> tuple[Dataset, pd.Series]:
    """The rows that the fitted physics and the ratio can serve, and the reason for each other."""
    predictions, errors = predictions.loc[dataset.positions], RowMessages(len(dataset))
    base, messages = torch.tensor(predictions["base"].to_numpy()), predictions["message"].to_numpy()
    is_unsolved = base.isnan().numpy() & (messages != "")
    errors.add(is_unsolved, messages[is_unsolved].tolist())
    masks = find_invalid_rows({}, None if dataset.mechanism.is_absent else base, ratio)
    if ratio:
        masks[f"a ratio needs a positive '{dataset.target}'"] = torch.tensor(dataset.truth <= 0)
    add_invalid_rows(errors, masks)
    is_invalid = errors.mask & ~is_unsolved
    if is_invalid.mean() > MAX_INVALID_FRACTION or (~errors.mask).sum() < 2:
        cause = "correction=ratio needs positive values" if ratio else "check data.constants"
        raise InputError(
            f"{cause}: {errors.mask.sum()} of {len(dataset)} training rows cannot be used, because "
            f"{errors.text[errors.mask][0]}"
        )
    return dataset.select_rows(~errors.mask), errors.as_series(dataset.frame.index)[errors.mask]


def _create_guard(dataset: Dataset, task: Task, settings: Settings, index: int) -> Guard:
    bounds, has_states = settings.bounds, dataset.mechanism.has_states
    if bounds.max_correction is not None and not task.has_mechanism:
        raise InputError("bounds.max_correction needs a mechanism to measure the correction from")
    cap, low, high = (
        None if limit is None else torch.tensor(limit, dtype=torch.float64)
        for limit in (bounds.max_correction, bounds.low, bounds.high)
    )
    is_signed = dataset.target_units[dataset.target] in SIGNED_UNITS or (dataset.truth < 0).any()
    assert task.domain is not None
    return Guard(
        task.domain,
        task.reach,
        settings.extrapolation.fade if task.has_mechanism else None,
        *(cap, low, high),
        smooth=task.smooth,
        requires_positive=task.ratio and not has_states,
        non_negative=low is None and not is_signed and not task.ratio,
        checks_domain=not has_states or len(task.feature_names) > 1 + len(dataset.indicators),
        persistent=has_states,
        target_index=index,
    )


def _improves_base(learned: LearnerResult, task: Task) -> bool:
    """The base has seen the rows and the learner has not, so this errs towards leaving it out."""
    if learned.out_of_fold is None:
        return True
    arrays = learned.out_of_fold.numpy(), task.mechanism.numpy(), task.truth.numpy()
    return estimate_paired_gain(*arrays, task.clusters).clear


def _add_shift(prediction: np.ndarray, physics: pd.DataFrame, ratio: bool) -> np.ndarray:
    shift, base = physics["base_shift"].to_numpy(), physics["base"].to_numpy()
    if ratio and shift.any():
        return np.asarray(prediction * (1 + shift / base).clip(1e-6))
    return np.asarray(prediction + shift)


def _create_sample(task: Task, out_of_fold: np.ndarray, directions: Tensor | None) -> Sample:
    return Sample.from_values(
        task.values,
        mechanism=task.mechanism,
        truth=task.truth,
        clusters=task.clusters,
        out_of_fold=out_of_fold if task.folds else None,
        scored_by=task.folds.scored_by if task.folds else None,
        trains=task.folds.trains if task.folds else None,
        directions=directions,
    )
