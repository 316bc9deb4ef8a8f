"""Tree ensembles on the residual: boosted trees from LightGBM, or scikit-learn's extra trees."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from lightgbm.basic import LightGBMError

from hybridml.config.section import Count
from hybridml.errors import InputError
from hybridml.learners.base import ScaledLearner
from hybridml.learners.task import LearnerResult, Monitor, ScaledTask, Task
from hybridml.learners.tree_trainers import BoostedTreesTrainer, ExtraTreesTrainer, TreeTrainingTask
from hybridml.model.capabilities import Capabilities
from hybridml.model.pairs import Pairs, PairwisePredictor
from hybridml.model.predictors import Forest, Predictor
from hybridml.stats.sampling import subsample_evenly

MAX_PAIRS = 60  # the most closely correlated ones
CORRELATED_ROWS = 10_000


class TreesLearner(ScaledLearner):
    """A sum of decision trees. conf/model/trees.yaml describes the fields."""

    method: Literal["boosted", "extra"]
    trees: Count
    linear_base: bool
    pairs: bool
    options: dict[str, Any]

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(differentiable=False, monotonic=True)

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        """The folds give the out-of-fold predictions, and the final fit uses every row."""
        try:
            return self._fit(task, monitor)
        except (TypeError, ValueError, LightGBMError) as error:
            if not self.options:
                raise
            raise InputError(f"model.options: {' '.join(str(error).split())}") from error

    def _fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        data = self.scale(task)
        count = data.x.shape[1]
        directions = np.zeros(count, int) if data.directions is None else data.directions.numpy()
        pairs = _select_pairs(data, np.flatnonzero(directions == 0)) if self.pairs else None
        x = (pairs(data.x) if pairs else data.x).float().numpy()
        added = (0, x.shape[1] - count)
        tree_task = TreeTrainingTask(
            x=x,
            y=data.y.numpy(),
            directions=np.pad(directions, added),
            # Monotonic trees cannot correct a linear slope that is too steep.
            linear=np.pad(self.linear_base & (directions == 0), added),
            options=self.options,
            seed=task.seed % 2**31,
            check_time=monitor.check_time,
        )
        create_trainer = partial(
            BoostedTreesTrainer if self.method == "boosted" else ExtraTreesTrainer, tree_task
        )

        def wrap_forest(forest: Forest) -> Predictor:
            return PairwisePredictor(pairs, forest) if pairs else forest

        out_of_fold, tree_count = None, self.trees
        if task.folds is not None and self.method == "boosted":
            trainers = [
                create_trainer(task.get_training_rows(fold)) for fold in range(task.members)
            ]
            curves = np.array(
                [g.train_trees(tree_count, task.get_scored_rows(k)) for k, g in enumerate(trainers)]
            )
            # A fold stops at the round that was best on the other folds, never on itself.
            others = curves.sum(0) - curves
            rounds = others.argmin(1) + 1 if len(curves) > 1 else [tree_count]
            out_of_fold = data.predict_out_of_fold(
                lambda k: wrap_forest(trainers[k].create_forest(rounds[k]))
            )
            tree_count = int(curves.sum(0).argmin()) + 1
        elif task.folds is not None:
            out_of_fold = data.predict_out_of_fold(
                lambda k: wrap_forest(
                    create_trainer(task.get_training_rows(k)).train_forest(tree_count // 2 + 1)
                )
            )
        final = wrap_forest(create_trainer(np.arange(len(x))).train_forest(tree_count))
        return LearnerResult(data.create_corrector(final), out_of_fold)


def _select_pairs(data: ScaledTask, columns: np.ndarray) -> Pairs | None:
    """Derived features: the ratio of two log-scaled columns, else their difference or sum.

    A tree splits on one column at a time, so it needs many splits for a function of two.
    """
    if len(columns) < 2:
        return None
    sample = data.x[subsample_evenly(np.arange(len(data.x)), CORRELATED_ROWS)]
    correlations = sample.T.corrcoef().nan_to_num(0)
    first, second = torch.combinations(torch.from_numpy(columns)).T
    closest = correlations[first, second].abs().argsort(descending=True, stable=True)[:MAX_PAIRS]
    first, second = first[closest], second[closest]
    factors = torch.where(correlations[first, second] < 0, 1.0, -1.0).double()
    if (logged := data.scaler.logged) is not None:
        ratios = -data.scaler.spread[second] / data.scaler.spread[first]
        factors = ratios.where(logged[first] & logged[second], factors)
    return Pairs(first, second, factors)
