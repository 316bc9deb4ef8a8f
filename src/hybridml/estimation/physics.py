"""Fits the physics stage, and evaluates it on the training rows, in and out of fold."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from hybridml.config.data import Data
from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.data.features import Features, to_numeric_tensors
from hybridml.data.messages import RowMessages
from hybridml.data.selection import Selection
from hybridml.data.splits import Folds
from hybridml.errors import InputError
from hybridml.estimation.equations.estimates import compute_covariance
from hybridml.estimation.equations.experiment import Experiment, check_measurement_counts
from hybridml.estimation.equations.fit import EquationFit, EquationParameters, fit_equations
from hybridml.learners.task import Monitor
from hybridml.model.stages.batch import Batch, RowContext
from hybridml.model.stages.dynamics import DynamicPhysics
from hybridml.model.stages.groups import GROUP_INDEX, GroupEffects
from hybridml.model.stages.physics import RESULT, AlgebraicPhysics, Physics
from hybridml.model.stages.runs import concatenate_runs
from hybridml.physics.mechanisms.balances import Balances
from hybridml.physics.mechanisms.formula import Formula
from hybridml.physics.mechanisms.targets import find_target_terms
from hybridml.stats.sampling import subsample_evenly

EXAMPLE_ROW_COUNT = 32


@dataclass(frozen=True)
class PhysicsFit:
    """Each target's frame in `predictions` is indexed as the dataset is, and has these columns:

    - mechanism, base: as in `TargetOutput`
    - mechanism_out_of_fold, base_out_of_fold: by the fold that scores the row, as a new group's
    - base_shift: the part of base_out_of_fold − base that a residual learner could not absorb
    - leverage: of the row on its own prediction, through its group's `per_group` constants
    - message: why the physics gives no value, if it says so
    """

    stage: Physics
    dataset: Dataset  # with the fitted mechanism, and with the columns that the physics adds
    predictions: list[pd.DataFrame]
    equations: EquationFit | None  # None if there was nothing to fit
    problem: "AlgebraicProblem | DynamicProblem"
    fold_stages: list[tuple[Physics, np.ndarray]]  # each with a mask of the rows that it scores


class AlgebraicProblem:
    """A dataset's rows as the input of equations without states."""

    def __init__(self, dataset: Dataset, data: Data) -> None:
        self.dataset, self.values = dataset, to_numeric_tensors(dataset.frame)
        self.rows = np.arange(len(dataset))  # of the dataset within a batch
        self.targets = find_target_terms(data)
        self.positions = dataset.frame.index  # of a batch's rows in the table
        self.order = self.rows  # of the dataset's rows in the experiment
        self.labels = np.empty(0, object)  # of a batch's rows, with `per_group` constants
        if data.group_constants:
            assert dataset.groups is not None
            self.labels = dataset.group_labels
            self.order = np.argsort(dataset.groups, kind="stable")
        self.experiment_rows = self.order.argsort()

    def create_stage(self) -> Physics:
        """At the constants' start values. Only a learned term's arguments limit the domain."""
        mechanism, frame = self.dataset.mechanism, self.dataset.frame
        covered = {*self.dataset.physics_selection.formulas, *self.dataset.indicators}
        others = (
            [c for c in mechanism.columns if c not in covered]
            if mechanism.has_learned_terms
            else []
        )
        ranges = {column: _get_range(frame[column]) for column in others}
        return AlgebraicPhysics(mechanism, None, ranges, self.targets)

    def run(self, stage: Physics) -> Batch:
        context = _create_context(len(self.dataset), [])
        batch = Batch(dict(self.values), Features([], [], []), context=context)
        return _run_stage(stage, batch, self.labels)

    def create_experiment(
        self, settings: Settings, folds: Folds | None
    ) -> tuple[Experiment, Folds | None]:
        formula = self.dataset.mechanism
        assert isinstance(formula, Formula)
        dataset, order = self.dataset.select_rows(self.order), self.order
        values = {name: column[order] for name, column in self.values.items()}
        check_measurement_counts(dataset.targets, dataset.measured)
        experiment = Experiment.from_formula(
            formula, values, dataset.measured, settings, dataset.sigma, self.targets or [RESULT]
        )
        if settings.data.group_constants:
            assert dataset.groups is not None
            edges = np.flatnonzero(np.diff(dataset.groups, prepend=-1, append=-1))
            groups = _create_groups(dataset, settings.data, dataset.group_labels[edges[:-1]])
            experiment = experiment.with_groups(groups, edges)
        return experiment, folds and replace(
            folds, trains=folds.trains[:, order], scored_by=folds.scored_by[order]
        )


class DynamicProblem:
    """Each run's rows up to its last training measurement, as the input of balances."""

    def __init__(self, dataset: Dataset, data: Data) -> None:
        series, balances = dataset.series, dataset.mechanism
        assert series is not None and isinstance(balances, Balances)
        self.dataset, self.balances = dataset, balances
        frame = series.compute_columns(dataset.windows).join(
            series.frame[list(dataset.inputs.optional)]
        )
        targets = pd.DataFrame(dataset.measured, dataset.positions, dataset.targets)
        frame[dataset.targets] = targets  # the measurements of all other rows stay hidden
        frame[list(dataset.indicators)] = series.frame[list(dataset.indicators)]
        is_needed = series.find_rows_up_to(dataset.positions)
        self.values, self.times = to_numeric_tensors(frame[is_needed]), series.times[is_needed]
        self.positions = frame.index[is_needed]  # of a batch's rows in the table
        self.rows = self.positions.get_indexer(dataset.frame.index)
        edges = np.flatnonzero(np.diff(series.groups[is_needed], prepend=-1, append=-1)).tolist()
        self.segments = list(map(slice, edges, edges[1:]))
        self.dated = series.timeline.dated
        self.start_time = self._choose_start_time(data, series.times[np.isinf(series.steps)])

        stage = DynamicPhysics(
            balances, None, {}, np.inf, torch.empty(0), self.start_time, self.dated
        )
        states = [stage.create_state() for _ in self.segments]
        self.runs = stage.build_runs(states, self._create_batch())
        self.experiment_rows = self.runs.solver_rows[self.rows]  # of the dataset's rows, or −1
        self.labels = np.empty(0, object)  # of a batch's rows, with `per_group` constants
        if data.group_constants:
            stamps, positions = dataset.plan.stamps, series.positions[is_needed]
            self.labels = np.array([stamps.get_label(row) for row in positions], object)

    def _choose_start_time(self, data: Data, first_times: np.ndarray) -> float | None:
        if data.start_time is not None:
            return None if data.start_time == "first_row" else float(data.start_time)
        if self.dated or not self.balances.has_explicit_start:
            return None
        if first_times.any():
            raise InputError(
                f"the equations give a start at time 0, but a run's first row is at "
                f"{self.balances.time} = {first_times[first_times != 0][0]:g}; set data.start_time "
                f"to 0 or another time, or to first_row if each run starts at its first row"
            )
        return 0.0

    def _create_batch(self) -> Batch:
        context = replace(_create_context(len(self.times), self.segments), times=self.times)
        return Batch(dict(self.values), Features([], [], []), context=context)

    def create_stage(self) -> Physics:
        balances, runs = self.balances, [run for run in self.runs.runs if not run.error]
        if not runs:
            raise InputError(f"the table has no run that can be used ({self.runs.runs[0].error})")
        if not (duration := max(run.times[-1] - run.start_time for run in runs)):
            raise InputError(
                f"time never moves within a run; check '{balances.time}' and data.group"
            )
        inputs = dict(zip(balances.bindings.values(), self.runs.joined.inputs.T, strict=True))
        unchecked = [balances.time, *self.dataset.indicators]
        ranges = {name: _get_range(x) for name, x in inputs.items() if name not in unchecked}
        options = (self.start_time, self.dated)
        return DynamicPhysics(balances, None, ranges, float(duration), torch.empty(0), *options)

    def run(self, stage: Physics) -> Batch:
        return _run_stage(stage, self._create_batch(), self.labels)

    def create_experiment(
        self, settings: Settings, folds: Folds | None
    ) -> tuple[Experiment, Folds | None]:
        """An unmeasured row joins the fold of the next measured row."""
        solver_rows, row_count = self.experiment_rows, len(self.runs.joined.times)
        sources = np.flatnonzero(solver_rows >= 0)
        sources = sources[solver_rows[sources].argsort()]
        measured, sigma = np.full((2, row_count, len(self.dataset.targets)), np.nan)
        measured[solver_rows[sources]] = self.dataset.measured[sources]
        if self.dataset.sigma is not None:
            sigma[solver_rows[sources]] = self.dataset.sigma[sources]
        runs = concatenate_runs([run for run in self.runs.runs if not run.error])
        if folds is not None:
            following = solver_rows[sources].searchsorted(np.arange(row_count))
            rows = sources[following.clip(max=len(sources) - 1)]
            folds = Folds(folds.trains[:, rows], folds.scored_by[rows])
        experiment = Experiment.from_balances(self.balances, runs, measured, settings, sigma)
        if settings.data.group_constants:
            pairs = zip(self.segments, self.runs.runs, strict=True)
            labels = self.labels[[segment.start for segment, run in pairs if not run.error]]
            groups = _create_groups(self.dataset, settings.data, labels)
            experiment = experiment.with_groups(groups, runs.edges)
        return experiment, folds


def create_problem(dataset: Dataset, data: Data) -> AlgebraicProblem | DynamicProblem:
    return (DynamicProblem if dataset.mechanism.has_states else AlgebraicProblem)(dataset, data)


def evaluate_at_start_values(dataset: Dataset, data: Data) -> np.ndarray:
    """The mechanism (rows, targets), before any constant is fitted."""
    problem = create_problem(dataset, data)
    return _stack_outputs(problem.run(problem.create_stage()), problem.rows)[0]


def fit_physics(
    dataset: Dataset,
    folds: Folds | None,
    settings: Settings,
    monitor: Monitor,
    directions: Mapping[str, int],
) -> PhysicsFit:
    problem, equations = create_problem(dataset, settings.data), None
    initial = stage = problem.create_stage()

    def create_stage(parameters: EquationParameters) -> Physics:
        mechanism = initial.mechanism.replace_constants(parameters.constants)
        return replace(initial, mechanism=mechanism, terms=parameters.terms)

    if settings.data.constants or dataset.mechanism.has_learned_terms:
        experiment, experiment_folds = problem.create_experiment(settings, folds)
        if dataset.limits is not None:
            limits = np.full((*experiment.measured.shape, 2), np.nan)
            is_solved = problem.experiment_rows >= 0
            limits[problem.experiment_rows[is_solved]] = dataset.limits[is_solved]
            experiment = experiment.with_limits(limits)
        equations = fit_equations(experiment, experiment_folds, settings, monitor, directions)
        stage = create_stage(equations.final)
        stage.covariance = compute_covariance(equations.estimates)
        stage.term_covariance = compute_covariance(equations.term_estimates)
        stage.groups = equations.groups
    batch = problem.run(stage)
    final = _stack_outputs(batch, problem.rows)  # (2, rows, targets)
    out_of_fold, shift = np.full_like(final, np.nan), np.zeros_like(final[1])
    common, leverages = final, np.zeros_like(shift)
    if equations and equations.groups:  # the folds' stages use the common values too
        common = _stack_outputs(problem.run(replace(stage, groups=None)), problem.rows)
        leverages = equations.group_estimates[-1].leverages[problem.experiment_rows]

    fold_stages = []
    for index, training in enumerate(folds.trains if folds else []):
        assert folds is not None
        fold, scored = final, folds.scored_by == index
        fold_stages.append((create_stage(equations.folds[index]) if equations else stage, scored))
        if equations:
            fold = _stack_outputs(problem.run(fold_stages[-1][0]), problem.rows)
        out_of_fold[:, scored] = _replace_failures(fold, dataset.measured[training])[:, scored]
        shift[scored] = _compute_unseen_shift(fold[1] - common[1], training)[scored]
    shift += np.nan_to_num(common[1] - final[1], posinf=0, neginf=0)

    batch.values.pop(GROUP_INDEX, None)
    added = {n: x[problem.rows].numpy() for n, x in batch.values.items() if n not in problem.values}
    stage.store_examples(batch, subsample_evenly(problem.rows, EXAMPLE_ROW_COUNT))
    names = [
        "mechanism",
        "base",
        "mechanism_out_of_fold",
        "base_out_of_fold",
        "base_shift",
        "leverage",
    ]
    predictions = [
        pd.DataFrame(columns.T, dataset.frame.index, names).assign(
            message=messages.text[problem.rows]
        )
        for columns, messages in zip(
            np.stack([*final, *out_of_fold, shift, leverages]).transpose(2, 0, 1),
            (output.messages for output in batch.outputs),
            strict=True,
        )
    ]
    fitted = replace(dataset, mechanism=stage.mechanism, frame=dataset.frame.assign(**added))
    if equations:  # an argument of a `learn` is a feature, and may read constants
        constants = equations.final.constants
        arguments = _set_constants(dataset.physics_selection, constants)
        selection = _set_constants(dataset.selection, constants)
        fitted = replace(fitted, physics_selection=arguments, selection=selection)
    return PhysicsFit(stage, fitted, predictions, equations, problem, fold_stages)


def _run_stage(stage: Physics, batch: Batch, labels: np.ndarray) -> Batch:
    if stage.groups:
        batch.values |= stage.groups.encode_labels(pd.Series(labels))
    stage.run([stage.create_state() for _ in batch.rows.segments], batch)
    return batch


def _create_groups(dataset: Dataset, data: Data, labels: np.ndarray) -> GroupEffects:
    constants, column = data.group_constants, str(dataset.plan.stamps.group_column)
    if len(labels) < 2:
        raise InputError(
            f"per_group needs at least 2 groups in the training rows, but '{column}' has 1"
        )
    bounds = [[constant.low, constant.high] for constant in constants.values()]
    return GroupEffects(column, labels.tolist(), list(constants), bounds)


def _set_constants(selection: Selection, values: Mapping[str, float]) -> Selection:
    formulas = {
        name: replace(f, constants={key: values.get(key, x) for key, x in f.constants.items()})
        for name, f in selection.formulas.items()
    }
    return selection.add_formulas(formulas)


def _create_context(row_count: int, segments: list[slice]) -> RowContext:
    zeros = np.zeros(row_count)
    return RowContext(RowMessages(row_count), zeros == 0, {}, zeros[:, None], zeros, segments)


def _get_range(values: pd.Series | np.ndarray) -> list[float]:
    return [float(np.nanmin(values)), float(np.nanmax(values))]


def _stack_outputs(batch: Batch, rows: np.ndarray) -> np.ndarray:
    """(2, rows, targets): the mechanism and the base."""
    return np.array([[x.mechanism, x.base] for x in batch.outputs]).transpose(1, 2, 0)[:, rows]


def _replace_failures(outputs: np.ndarray, training_measurements: np.ndarray) -> np.ndarray:
    """A fold that gives no value is scored as its mechanism, or failing that, as a constant."""
    constant = pd.DataFrame(training_measurements).median().to_numpy()
    mechanism = np.where(np.isfinite(outputs[0]), outputs[0], constant)
    return np.stack([mechanism, np.where(np.isfinite(outputs[1]), outputs[1], mechanism)])


def _compute_unseen_shift(differences: np.ndarray, training: np.ndarray) -> np.ndarray:
    """How far a fold's differences from the final physics exceed those on its training rows.

    The residual learner is trained on the residual of the final physics. Trained on the fold's, it
    would have absorbed differences like those of the training rows, but no others.
    """
    differences = np.nan_to_num(differences, posinf=0, neginf=0)
    seen = differences[training]
    return np.asarray(differences - differences.clip(seen.min(0), seen.max(0)))
