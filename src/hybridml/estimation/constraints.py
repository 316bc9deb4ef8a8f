"""Makes the whole prediction rise or fall with some inputs, and measures what that costs.

The learner is made monotonic in each feature that follows such an input, and rising in the
mechanism's value. The prediction is then monotonic wherever the mechanism is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hybridml.data.dataset import Dataset
from hybridml.data.directions import InputSweep, find_discontinuity
from hybridml.data.features import Features
from hybridml.errors import InputError
from hybridml.estimation.result import FitResult
from hybridml.evaluation.effects import compute_local_effects
from hybridml.evaluation.verdict import estimate_paired_gain
from hybridml.learners.base import Learner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.coupling import WithoutMechanism
from hybridml.model.stages.batch import Batch
from hybridml.model.stages.physics import Physics
from hybridml.physics.expressions.evaluation import Values
from hybridml.stats.sampling import subsample_evenly
from hybridml.tables.headers import match_column

CHECKED_BEYOND = 3.0  # ranges past the data
EFFECT_ROWS = 1_000
VERBS = {1: ("rising", "rise", "falls"), -1: ("falling", "fall", "rises")}


@dataclass(frozen=True)
class Constraints:
    columns: dict[str, int]  # 1 for a rising input and −1 for a falling one
    features: Tensor  # (n,): the way in which the learner must run with each feature, or 0
    uses_mechanism: bool  # false if the mechanism itself runs the other way within the data
    notes: list[str]


def parse_directions(
    dataset: Dataset, rising: Sequence[str], falling: Sequence[str]
) -> dict[str, int]:
    """1 for each rising column and −1 for each falling one."""
    if (rising or falling) and len(dataset.targets) > 1:
        raise InputError("rising and falling apply to one target; train each target separately")
    numeric, directions = dataset.numeric_columns, dict[str, int]()
    for direction, names in ((1, rising), (-1, falling)):
        for name in names:
            if (column := match_column(name, numeric)) is None:
                key, listed = VERBS[direction][0], ", ".join(numeric)
                raise InputError(f"{key}: '{name}' is not one of the numeric inputs ({listed})")
            if directions.setdefault(column, direction) != direction:
                raise InputError(f"'{column}' cannot be both rising and falling")
    return directions


def find_constraints(
    features: Features, task: Task, physics: Physics, columns: Mapping[str, int]
) -> Constraints:
    def evaluate_physics(values: Values) -> Tensor:
        physics(batch := Batch.from_inputs(values, features))
        return batch.outputs[0].base

    directions, notes, uses_mechanism = torch.zeros(task.features.shape[1]).long(), [], True
    for column, direction in columns.items():
        within = InputSweep.from_values(task.values, column)
        beyond = InputSweep.from_values(task.values, column, CHECKED_BEYOND)
        for index, (name, formula) in enumerate(
            zip(features.numeric_names, features.numeric, strict=True)
        ):
            sign = beyond.find_direction(formula) if column in formula.columns else 0
            if sign is None or sign * direction * directions[index] < 0:
                raise InputError(
                    f"the feature {name} does not move one way with the rising and falling "
                    f"inputs, such as '{column}'; remove it from data.features"
                )
            directions[index] = sign * direction or directions[index]
        _, expected, opposite = VERBS[direction]
        if violation := within.find_violation(evaluate_physics, direction):
            uses_mechanism = False
            outcome = (
                f"so that the prediction can {expected} throughout, it does without the formula"
            )
        elif violation := beyond.find_violation(evaluate_physics, direction):
            outcome = "that is outside the data, and there the prediction may do so too"
        if violation:
            span = f"between {violation[0]:.4g} and {violation[1]:.4g}"
            notes.append(f"the formula itself {opposite} with '{column}' {span}; {outcome}")
    return Constraints(dict(columns), directions, uses_mechanism, notes)


def fit_constrained(
    constraints: Constraints, learner: Learner, task: Task, monitor: Monitor
) -> LearnerResult:
    constrained = replace(task, directions=constraints.features, constraints=constraints.columns)
    if not constraints.uses_mechanism:
        constrained = replace(constrained, mechanism=0 * task.mechanism, has_mechanism=False)
    learned = learner.fit(constrained, monitor)
    if not constraints.uses_mechanism:
        learned.corrector = WithoutMechanism(learned.corrector)
    learned.notes += constraints.notes
    return learned


def list_jumps(task: Task) -> list[str]:
    """Where the mechanism jumps, which no smooth correction can mend."""
    columns = task.physics.row_columns if task.physics.follows_inputs else []
    jumps = {column: find_discontinuity(task.physics, task.values, column) for column in columns}
    return [
        f"the formula itself jumps at '{column}' = {at:.4g}, so the prediction is not smooth there"
        for column, at in jumps.items()
        if at is not None
    ]


def describe_constraint_cost(
    directions: Mapping[str, int], constrained: FitResult, free: FitResult
) -> list[str]:
    """Both out-of-fold errors, and where the unconstrained fit runs against a direction."""
    (target,), pipeline = free.targets, free.model.pipeline
    frame = target.out_of_fold.assign(constrained=constrained.targets[0].out_of_fold["hybrid"])
    truth, unconstrained, out_of_fold = frame[["truth", "hybrid", "constrained"]].to_numpy().T

    def predict_rows(values: Values) -> Tensor:
        return pipeline.evaluate_rows(values).prediction

    rows = subsample_evenly(np.arange(len(target.dataset)), EFFECT_ROWS)
    sample = {name: column[rows] for name, column in target.task.values.items()}
    with_them, without = (np.nanmean(np.abs(x - truth)) for x in (out_of_fold, unconstrained))
    notes = [
        f"the out-of-fold MAE is {with_them:.3g} with the constraints, and {without:.3g} without"
    ]
    clusters = target.dataset.plan.get_clusters(frame.index.to_numpy())
    if estimate_paired_gain(unconstrained, out_of_fold, truth, clusters).clear:
        for column, direction in directions.items():
            edges, effect = compute_local_effects(predict_rows, sample, column)
            reversal = np.maximum.accumulate(direction * effect) - direction * effect
            if reversal.max() > without:
                end = int(reversal.argmax())
                start = int((direction * effect[:end]).argmax())
                notes.append(
                    f"the data clearly contradict {VERBS[direction][0]}: the target "
                    f"{VERBS[direction][2]} by about {reversal.max():.2g} as '{column}' goes from "
                    f"{edges[start]:.4g} to {edges[end]:.4g}"
                )
    return notes
