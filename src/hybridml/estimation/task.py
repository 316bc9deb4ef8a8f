"""Builds the features and one target's `Task`, which the residual learner is fitted to."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hybridml.config import limits
from hybridml.config.settings import Settings
from hybridml.data.dataset import Dataset
from hybridml.data.features import Categories, Features, to_numeric_tensors
from hybridml.data.scaling import needs_log_transform
from hybridml.data.selection import select_columns
from hybridml.data.splits import Folds
from hybridml.errors import InputError
from hybridml.estimation.domain import FOLD_COUNT, fit_domain
from hybridml.learners.task import Task
from hybridml.model.domain import Domain
from hybridml.stats.sampling import subsample_evenly
from hybridml.tables.headers import match_column

MAX_RANKED_ROWS = 20_000
MIN_RATIO_SPAN = 100  # between the target's 2nd and 98th percentiles


def create_folds(dataset: Dataset, settings: Settings) -> Folds | None:
    """None without validation, or if the rows cannot be divided."""
    folds = dataset.create_folds(settings.members) if settings.has_validation_folds else None
    return folds if folds and all(training.any() for training in folds.trains) else None


def create_features(dataset: Dataset, physics_columns: list[str]) -> Features:
    """The selected features, and then the `physics_columns` as they are."""
    formulas = dataset.selection.add_formulas(select_columns(physics_columns)).formulas
    categorical = [Categories.fit(dataset.frame[name]) for name in dataset.selection.categorical]
    features = Features(list(formulas), list(formulas.values()), categorical, dataset.indicators)
    limits.check_feature_count(len(features.names))
    return features


def prefers_ratio(dataset: Dataset, settings: Settings) -> bool:
    """For `correction=auto`, whether one additive error cannot suit both ends of the target."""
    mechanism = dataset.mechanism
    if settings.correction != "auto":
        return settings.correction == "ratio"
    low, high = np.quantile(dataset.truth, [0.02, 0.98], method="nearest")
    if not (0 < MIN_RATIO_SPAN * low < high and needs_log_transform(dataset.truth.clip(low))):
        return False
    base = mechanism.evaluate_rows(to_numeric_tensors(dataset.frame))
    # Balances give no such value, and stay additive, since a state often starts at zero.
    return mechanism.is_absent if base is None else bool((base > 0).double().mean() >= 0.95)


def create_task(
    dataset: Dataset, features: Features, base: np.ndarray, ratio: bool, settings: Settings
) -> Task:
    """`base` (rows,) is the value of the physics, with its learned terms."""
    values, mechanism = features.to_tensors(dataset.frame), dataset.mechanism
    matrix, physics, truth = features(values), torch.tensor(base), torch.tensor(dataset.truth)
    residual = truth / physics if ratio and physics.all() else truth - physics
    folds = create_folds(dataset, settings)
    task = Task(
        features=matrix,
        mechanism=physics,
        truth=truth,
        has_mechanism=not mechanism.is_absent,
        members=len(folds) if folds else settings.members,
        folds=folds,
        clusters=dataset.clusters,
        sort_feature=_choose_sort_feature(
            features.numeric_names, matrix, residual, settings.data.sort_by
        ),
        ratio=ratio,
        reach=settings.extrapolation.get_reach(not mechanism.is_absent),
        seed=settings.seed,
        trainer=settings.trainer,
        feature_names=features.names,
        values=values,
        physics=mechanism,
        smooth=settings.smooth,
    )
    return replace(task, domain=_fit_domain(dataset, features, task))


def _fit_domain(dataset: Dataset, features: Features, task: Task) -> Domain:
    """Equations with learned terms or states check their other inputs themselves."""
    mechanism = dataset.mechanism
    columns = [] if mechanism.has_learned_terms else mechanism.row_columns
    others = [column for column in columns if column not in features.numeric_names]
    inputs = torch.cat([task.features, *(task.values[name][:, None] for name in others)], 1)
    one_hot = slice(len(features.numeric_names), len(features.names))
    fold_labels = (task.folds or dataset.create_folds(FOLD_COUNT)).scored_by
    return fit_domain(inputs, others, one_hot, fold_labels, dataset.plan.is_by_time)


def _choose_sort_feature(
    names: list[str], matrix: Tensor, residual: Tensor, requested: str | None
) -> int:
    """`data.sort_by`, or else the numeric feature most rank-correlated with the residual."""
    if requested is not None:
        if (name := match_column(requested, names)) is None:
            raise InputError(
                f"data.sort_by={requested}: not a numeric feature ({', '.join(names)})"
            )
        return names.index(name)
    rows = subsample_evenly(np.arange(len(residual)), MAX_RANKED_ROWS)
    ranks = pd.DataFrame(matrix[rows, : max(len(names), 1)].numpy()).rank()
    with np.errstate(all="ignore"):
        correlations = ranks.corrwith(pd.Series(residual[rows].numpy()).rank())
    return int(correlations.abs().fillna(-1).argmax())
