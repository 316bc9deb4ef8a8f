"""The search as a LightningModule, so that loggers, callbacks and limits apply to it."""

from collections.abc import Callable
from typing import Any, cast

import torch
from lightning import LightningDataModule, LightningModule
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hybridml.estimation.equations.ridge_path import RidgePathSearch
from hybridml.evaluation.targets import combine_scores, score_arrays
from hybridml.learners.terms import TermTraining


class RidgeDataModule(LightningDataModule):
    """Every step sees all the runs, so a batch is one ridge of the search."""

    def __init__(self, search: RidgePathSearch) -> None:
        super().__init__()
        self.rounds = len(search.ridges)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(cast(Any, range(self.rounds)), batch_size=None)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(cast(Any, range(1)), batch_size=None)


class SearchOptimizer(Optimizer):
    """One step for every fold. The solver's sensitivities replace autograd."""

    def __init__(self, search: RidgePathSearch) -> None:
        super().__init__([torch.zeros(0)], {})
        self.search = search

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None:
            closure()
        self.search.step()


class TermModule(LightningModule):
    """Logs `loss/train`, `ridge`, and the out-of-fold scores as `validation/mae` and so on.

    With several targets, a score is the geometric mean of theirs.
    """

    def __init__(self, search: RidgePathSearch, steps: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.search, self.steps, self.data = search, steps, RidgeDataModule(search)
        self.recipe = TermTraining(steps=steps * (self.data.rounds + 1))
        self.scores: dict[str, float] = {}
        self.curves: list[dict[str, float | None]] = []

    def configure_optimizers(self) -> Optimizer:
        return SearchOptimizer(self.search)

    def training_step(self, _ridge: int) -> None:
        search = self.search
        search.begin_stage()
        self._run_optimizer()
        predicted = search.finish_stage().out_of_fold
        measured = search.final.objective.experiment.measured
        scores = combine_scores(list(map(score_arrays, predicted.T, measured.T)))
        self.scores = {f"validation/{name}": x for name, x in scores.items() if x is not None}
        progress = {"loss/train": search.loss, "ridge": search.ridge, "step": self.global_step}
        self.log_dict({name: float(x) for name, x in progress.items()}, batch_size=1)
        self.curves.append({**progress, **self.scores})
        if search.done:
            search.begin_final_stage()
            self._run_optimizer()
            self.trainer.should_stop = True

    def _run_optimizer(self) -> None:
        search, limit = self.search, self.trainer.max_steps
        while not search.converged and search.step_count < self.steps and self.global_step != limit:
            cast(Optimizer, self.optimizers()).step()

    def validation_step(self, _batch: int) -> None:
        self.log_dict({**self.scores, "step": float(self.global_step)}, batch_size=1)
