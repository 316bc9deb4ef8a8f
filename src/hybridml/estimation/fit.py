"""The one `fit`: from a dataset and its settings to a `HybridModel`, one stage after another."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from hybridml.config.settings import Settings
from hybridml.config.unknowns import has_unknowns
from hybridml.data.dataset import Dataset
from hybridml.data.definition import define_dataset, get_mechanism_spec
from hybridml.data.loading import prepare_training_table
from hybridml.data.messages import RowMessages
from hybridml.data.screening import find_outlier_rows
from hybridml.errors import InputError
from hybridml.estimation.constraints import describe_constraint_cost, parse_directions
from hybridml.estimation.feedback.fit import fit_feedback, select_feedback_windows
from hybridml.estimation.frozen_inputs import fit_frozen_inputs
from hybridml.estimation.head import calibrate_head, fit_heads
from hybridml.estimation.history.fit import (
    calibrate_interpolation,
    create_history,
    describe_search,
    fit_history,
    measure_short_history,
)
from hybridml.estimation.kalman.fit import fit_state_filter
from hybridml.estimation.observations import collect_observations
from hybridml.estimation.physics import EXAMPLE_ROW_COUNT, fit_physics
from hybridml.estimation.result import FitResult, TargetFit
from hybridml.estimation.task import create_folds
from hybridml.estimation.threads import limit_threads
from hybridml.estimation.wrong_term import StageFits, search_terms
from hybridml.evaluation.comparison import Comparison
from hybridml.evaluation.verdict import Verdict
from hybridml.learners.base import Learner, make_learner
from hybridml.learners.task import Monitor
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.pipeline import Pipeline
from hybridml.model.stages.operation import RowFilter
from hybridml.progress import show_progress
from hybridml.stats.sampling import subsample_evenly
from hybridml.tables.table import Table


def create_dataset(
    table: Table,
    settings: Settings,
    target: str,
    function: Callable[..., Any] | None = None,
    trust_columns: bool = False,
) -> tuple[Dataset, RowMessages]:
    """`define_dataset`, with features only if `settings.model` learns a residual.

    Positions refer to the result of `prepare_training_table`, which may have fewer rows.
    """
    table = prepare_training_table(table, settings.data)
    has_terms = has_unknowns(get_mechanism_spec(settings.data, target))
    has_residual = make_learner(settings.model).corrects(has_terms)
    options: dict[str, Any] = {"has_residual": has_residual, "trust_columns": trust_columns}
    return define_dataset(table, settings.data, settings.split, target, function, **options)


def fit(dataset: Dataset, settings: Settings, monitor: Monitor | None = None) -> FitResult:
    """Fit on all of the dataset's rows. The result does not depend on their order."""
    monitor = monitor or Monitor()
    with limit_threads(settings.trainer.threads):
        result = _fit_stages(dataset, settings, monitor)
        if (settings.rising or settings.falling) and result.gain:
            unconstrained = settings.model_copy(update={"rising": [], "falling": []})
            quiet = Monitor(progress_bar=monitor.progress_bar, profiles=False)
            free = _fit_stages(dataset, unconstrained, quiet)
            directions = parse_directions(result.dataset, settings.rising, settings.falling)
            result.notes += describe_constraint_cost(directions, result, free)
    return result


def _fit_stages(dataset: Dataset, settings: Settings, monitor: Monitor) -> FitResult:
    has_residual = _get_learner(dataset, settings) is not None
    show_step = partial(show_progress, is_enabled=monitor.progress_bar)
    with show_step("finding lags"):
        history = fit_history(dataset, settings.data, settings.model, has_residual)
    settings = settings.model_copy(update={"model": history.model})
    dataset, outliers = _screen_rows(history.dataset, settings)
    observations = collect_observations(dataset)
    directions = parse_directions(dataset, settings.rising, settings.falling)
    deadline = time.monotonic() + settings.time_budget
    with show_step("fitting the equations"):
        physics = fit_physics(
            dataset, create_folds(dataset, settings), settings, monitor, directions
        )

    learner, lags = _get_learner(dataset, settings), history.windows
    with show_step(f"fitting {settings.model.name}"):
        pipeline, targets = fit_heads(physics, learner, settings, monitor, directions)
    notes = [note for target in targets for note in target.notes]
    if learner and not any(head.residual for head in pipeline.heads):
        # The model must not ask for, or be limited by, columns that only the learner read.
        physics, lags = replace(physics, dataset=physics.dataset.drop_features()), []
        pipeline, targets = fit_heads(physics, None, settings, monitor, directions)
    fits, wrong_term = StageFits(physics, pipeline, targets, notes), None
    if learner and learner.searches_terms:
        timed = replace(monitor, deadline=deadline)
        with show_step("searching for a wrong term"):
            fits, wrong_term = search_terms(dataset, fits, settings, timed, directions)
        lags = [] if wrong_term and wrong_term.applied else lags
    physics, pipeline, targets, notes = fits
    dataset, equations = physics.dataset, physics.equations

    verdict = _judge_correction(pipeline, targets, settings)
    corrects = settings.always_correct or not verdict.prefers_mechanism
    for target in targets:
        calibrate_head(target, corrects, settings.level)
    delay = settings.data.delay
    is_tracked = dataset.mechanism.has_states or physics.stage.groups is not None
    feedback_windows = select_feedback_windows(
        dataset, lags, history.max_lag, None if is_tracked else delay
    )
    pipeline.history = create_history(dataset, feedback_windows.windows)
    row_pipelines = pipeline.list_row_pipelines()
    if pipeline.history and row_pipelines:
        factor = measure_short_history(row_pipelines[0], corrects, targets[0].dataset)
        pipeline.history.max_factor = factor
    if pipeline.history and delay:
        if any(target.head.interval.uncertainty is None for target in targets):
            raise InputError(
                f"data.delay={delay} leaves no training rows that are known early enough to "
                f"validate on"
            )
        if is_tracked:
            pipeline.state_filter = fit_state_filter(physics, targets, corrects, settings, monitor)
        for target in [] if is_tracked else targets:
            with show_step("fitting the feedback"):
                note = fit_feedback(target, pipeline.history, feedback_windows, corrects, delay)
            notes.append(note)
        verdict = _compare_targets(targets).judge_feedback()
    if row_pipelines:
        calibrate_interpolation(row_pipelines[0], corrects, targets[0].dataset)

    pipeline.frozen_inputs = fit_frozen_inputs(dataset)
    if dataset.condition:
        pipeline.row_filter = RowFilter(dataset.condition, pipeline.history is not None)

    examples = dataset.frame.reindex(columns=dataset.inputs.numeric).to_numpy(float)
    examples = examples[subsample_evenly(np.arange(len(dataset)), EXAMPLE_ROW_COUNT)]
    interval = (settings.level, settings.side, settings.confidence, settings.group_offsets)
    model = HybridModel(pipeline, torch.from_numpy(examples), *interval, corrects)
    model.observations = observations
    constants, mechanism_constants, curves = {}, {}, targets[0].curves
    if equations:
        constants, curves = equations.estimates, curves or equations.curves
        notes = equations.notes + equations.term_notes + notes
        if equations.term_estimates and corrects:
            constants, mechanism_constants = equations.term_estimates, constants
        elif equations.term_estimates and monitor.profiles:
            with show_step("profiling the constants"):
                constants = equations.profile_constants()
    notes = dataset.notes + history.notes + describe_search(dataset, lags, history.max_lag) + notes
    excluded = pd.concat([outliers, *(target.excluded for target in targets)])
    excluded = excluded[~excluded.reset_index().duplicated().to_numpy()]
    parts = (verdict, constants, mechanism_constants, lags, excluded, notes, curves)
    return FitResult(model.eval(), dataset, targets, *parts, wrong_term=wrong_term)


def _get_learner(dataset: Dataset, settings: Settings) -> Learner | None:
    """The residual learner, if there is one. Refuses settings that cannot work together."""
    learner, mechanism = make_learner(settings.model), dataset.mechanism
    has_terms, delay = mechanism.has_learned_terms or mechanism.has_states, settings.data.delay
    if settings.smooth and not learner.capabilities.smooth:
        raise InputError(f"model={learner.name} cannot meet smooth=true; use auto, gp or mlp")
    if settings.rising or settings.falling:
        if not learner.capabilities.monotonic:
            raise InputError(
                f"model={learner.name} cannot meet rising or falling; use auto, trees, mlp or "
                f"equation"
            )
        if delay or mechanism.has_states:
            cause = "feedback" if delay else "a solution of balances"
            raise InputError(f"{cause} cannot be held to rising or falling; remove them")
    if delay and not settings.has_validation_folds:
        raise InputError("data.delay needs validation=folds and members of 2 or more")
    if len(dataset) < 2:
        raise InputError(
            f"training needs at least 2 rows whose measurements are known before the test rows, "
            f"and the split leaves {len(dataset)}"
        )
    if learner.name == "learn" and not has_terms:
        raise InputError("model=learn needs learn(...) or a line dX/dt = ... in data.mechanism")
    return learner if learner.corrects(has_terms) else None


def _screen_rows(dataset: Dataset, settings: Settings) -> tuple[Dataset, pd.Series]:
    """The dataset without outliers and in a canonical order, and the reason for each outlier."""
    measured, reasons = dataset.measured.copy(), [pd.Series(dtype="str")]
    for index in range(0 if settings.data.keep_suspects else len(dataset.targets)):
        target = dataset.select_target(index)
        outliers = find_outlier_rows(target)
        measured[np.flatnonzero(np.isfinite(measured[:, index]))[outliers.mask], index] = np.nan
        reasons.append(outliers.as_series(target.frame.index)[outliers.mask])
    dataset = replace(dataset, measured=measured)
    dataset = dataset.select_rows(dataset.has_result)
    ties = [key for key in (dataset.groups, dataset.times) if key is not None]
    order = np.lexsort([*ties, *dataset.measured.T, dataset.row_hashes])
    return dataset.select_rows(order), pd.concat(reasons)


def _compare_targets(targets: list[TargetFit]) -> Comparison:
    dataset = targets[0].dataset
    unit = targets[0].head.unit if len(targets) == 1 else None
    frames = [target.out_of_fold for target in targets]
    return Comparison(frames, dataset.plan, unit, dataset.mechanism)


def _judge_correction(pipeline: Pipeline, targets: list[TargetFit], settings: Settings) -> Verdict:
    comparison = _compare_targets(targets)
    if pipeline.physics.terms is None and not any(head.residual for head in pipeline.heads):
        return comparison.abstain("Nothing is learned, so the model is the equations as fitted.")
    if any(target.out_of_fold.empty for target in targets):
        cause = (
            "the rows form a single group"
            if settings.has_validation_folds
            else "validation=none or members=1"
        )
        return comparison.abstain(
            f"No validation ({cause}), so there is no verdict and there are no intervals.", True
        )
    # `WithoutMechanism` replaces a mechanism that violates a constraint, so it is no fallback.
    couplings = [head.residual.coupling for head in pipeline.heads if head.residual]
    can_fall_back = all(coupling.tag != "without_mechanism" for coupling in couplings)
    return comparison.judge_correction(targets[0].refit, can_fall_back)
