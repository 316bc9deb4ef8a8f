"""The input and the result of every learner."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hybridml.config.trainer import Trainer
from hybridml.data.scaling import Residual, Scaler, needs_log_transform
from hybridml.data.splits import Folds
from hybridml.model.chunks import apply_in_chunks
from hybridml.model.coupling import Corrector, Coupling, append_mechanism
from hybridml.model.domain import Domain
from hybridml.model.predictors import Predictor
from hybridml.physics.expressions.evaluation import Values
from hybridml.physics.mechanisms.base import Mechanism

MIN_MECHANISM_SLOPE = 0.5  # of the prediction in the mechanism, under constraints


@dataclass(frozen=True)
class Task:
    """The training rows, in float64 and the user's units."""

    features: Tensor  # (rows, n)
    mechanism: Tensor  # (rows,): the value of `physics`, or zero if there is none
    truth: Tensor
    has_mechanism: bool
    members: int
    folds: Folds | None  # one for each member; None without validation
    clusters: np.ndarray  # rows with dependent errors share a label
    sort_feature: int
    ratio: bool  # learn ln(truth / mechanism), and not truth − mechanism
    reach: float  # how many ranges past the training rows an input is followed
    seed: int
    trainer: Trainer
    feature_names: Sequence[str] = ()
    values: Values = field(default_factory=dict)  # the input columns by name, each (rows,)
    physics: Mechanism = field(default_factory=Mechanism)  # to evaluate or differentiate again
    domain: Domain | None = None
    smooth: bool = False  # the prediction's slope must be continuous
    # (n,): 1 or −1 for a feature that the prediction must rise or fall with, and otherwise 0.
    directions: Tensor | None = None
    constraints: Mapping[str, int] = field(default_factory=dict)  # the same, by input column

    @classmethod
    def from_arrays(
        cls,
        features: ArrayLike,
        truth: ArrayLike,
        mechanism: ArrayLike | None = None,
        *,
        members: int = 5,
        seed: int = 0,
        sort_feature: int = 0,
        ratio: bool = False,
        trainer: Trainer | None = None,
    ) -> Self:
        """A task with random folds, from features (rows, n) and a truth and mechanism (rows,)."""
        x, y = (torch.tensor(np.asarray(array, float)) for array in (features, truth))
        base = 0 * y if mechanism is None else torch.tensor(np.asarray(mechanism, float))
        rows = np.random.default_rng(seed).permutation(len(y))
        folds = Folds.from_labels(rows % members) if members > 1 else None
        trainer = trainer or Trainer(accelerator="cpu", devices=1, threads=1)
        options = (sort_feature, ratio, 0.05, seed, trainer)
        return cls(x, base, y, mechanism is not None, members, folds, rows, *options)

    def without_folds(self) -> Self:
        """The same task, with every member trained on all rows."""
        return replace(self, folds=None)

    def get_training_rows(self, member: int) -> np.ndarray:
        """The rows that a member trains on."""
        return (
            np.flatnonzero(self.folds.trains[member]) if self.folds else np.arange(len(self.truth))
        )

    def get_scored_rows(self, member: int) -> np.ndarray:
        """The rows that a member is scored on."""
        return np.flatnonzero(self.folds.scored_by == member) if self.folds else np.arange(0)

    @property
    def scored(self) -> np.ndarray:
        """A mask of the rows that some fold scores."""
        return self.folds.scored_by >= 0 if self.folds else np.zeros(len(self.truth), bool)

    @property
    def forward(self) -> bool:
        """Whether each fold trains on earlier rows only."""
        return self.folds is not None and self.folds.forward

    def compute_baseline(self) -> Tensor:
        """What a correction has to beat: the mechanism, or with none, the truth's median."""
        return self.mechanism if self.has_mechanism else self.mechanism + self.truth.median()


@dataclass(frozen=True)
class Monitor:
    """Where training shows its progress."""

    progress_bar: bool = False
    loggers: Sequence[Any] = ()  # Lightning's
    curves: bool = False  # score the folds during training
    checkpoints: Path | None = None  # where `auto` keeps its finished candidates
    deadline: float = math.inf  # by time.monotonic
    profiles: bool = True  # compute the constants' intervals, which only a reported fit needs

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError


@dataclass
class LearnerResult:
    corrector: Coupling
    out_of_fold: Tensor | None  # each training row's prediction by a fit that never saw it
    notes: list[str] = field(default_factory=list)
    curves: list[dict[str, float | None]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # plain JSON, for the report


class ScaledTask:
    """A task's features x (rows, n) and residuals y (rows,), scaled by its own rows only.

    Under constraints, `directions` (n,) says which way the predictor must run with each column of
    x. The last column is then the mechanism, if there is one.
    """

    def __init__(
        self, task: Task, *, logarithms: bool | Literal["all"], reads_mechanism: bool
    ) -> None:
        self.task, self.directions, self.discount = task, task.directions, 0.0
        constrained = task.directions is not None
        self.reads_mechanism = (reads_mechanism or constrained) and task.has_mechanism
        x = (
            append_mechanism(task.features, task.mechanism)
            if self.reads_mechanism
            else task.features
        )
        self.residual, self.y = Residual.fit(
            task.truth,
            task.mechanism,
            ratio=task.ratio,
            has_mechanism=task.has_mechanism,
            reach=task.reach,
            smooth=task.smooth,
        )
        is_logarithmic = x.amin(0) > 0
        if logarithms != "all":
            is_logarithmic = torch.tensor(
                [logarithms and needs_log_transform(column) for column in x.numpy().T]
            )
        if task.directions is not None and task.has_mechanism:
            self.directions = torch.cat([task.directions, torch.ones(1).long()])
            is_logarithmic[-1] = task.ratio  # on the residual's own scale
        self.scaler = Scaler.fit(
            x, task.reach, is_logarithmic if is_logarithmic.any() else None, task.smooth
        )
        self.x = self.scaler(x)
        if constrained and task.has_mechanism:
            scales = float(self.scaler.spread[-1] / self.residual.scaler.spread)
            self.discount = _compute_relearned_fraction(task) * scales
            self.y = self.y + self.discount * self.x[:, -1]

    def to_predictions(self, scaled: Tensor, rows: np.ndarray) -> Tensor:
        """A predictor's outputs (..., rows) on these rows, in the user's units."""
        return self.residual(scaled - self.discount * self.x[rows, -1], self.task.mechanism[rows])

    def create_corrector(
        self, predictor: Predictor, member_indices: Tensor | None = None
    ) -> Corrector:
        parts = (self.scaler, self.reads_mechanism, predictor, self.residual)
        return Corrector(*parts, member_indices, self.discount)

    def apply(self, predictor: Predictor, rows: np.ndarray) -> Tensor:
        """Scaled predictions (members, rows)."""
        predictor = predictor.optimise_for_rows(len(rows))
        return apply_in_chunks(lambda x: [predictor(x)], [self.x[rows]])[0]

    def predict_out_of_fold(self, get_fold_predictor: Callable[[int], Predictor]) -> Tensor | None:
        """Predictions in the user's units, from one single-member predictor for each fold."""
        if self.task.folds is None:
            return None
        scaled = torch.full_like(self.y, torch.nan)
        for fold in range(self.task.members):
            rows = self.task.get_scored_rows(fold)
            scaled[rows] = self.apply(get_fold_predictor(fold), rows)[0].double()
        return self.to_predictions(scaled, np.arange(len(scaled)))


def _compute_relearned_fraction(task: Task) -> float:
    """The fraction of the mechanism's slope that a monotonic predictor has to supply."""
    pair = torch.stack([task.mechanism, task.truth])
    (variance, covariance), _ = (pair.log() if task.ratio else pair).cov()
    return 1 - MIN_MECHANISM_SLOPE * float((covariance / variance).nan_to_num(0).clamp(0, 1))
