"""`model=linear`: a robust ridge regression of the residual."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

from hybridml.config.section import Positive
from hybridml.learners.base import ScaledLearner
from hybridml.learners.task import LearnerResult, Monitor, Task
from hybridml.model.capabilities import Capabilities
from hybridml.model.linear import Linear
from hybridml.stats.sampling import subsample_evenly

PENALTIES = np.logspace(-4, 4, 17)
REWEIGHTING_STEPS = 3
MAX_ROWS = 100_000  # more rows barely change the coefficients


class LinearLearner(ScaledLearner):
    """Ridge regression, with the penalty that gives the least leave-one-out error."""

    huber: Positive  # the Huber threshold, in multiples of the median absolute error

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(smooth=True, printable=True)

    def fit(self, task: Task, monitor: Monitor) -> LearnerResult:
        data = self.scale(task)

        def fit_on_rows(pool: np.ndarray) -> Linear:
            rows = subsample_evenly(pool, MAX_ROWS)
            return self._fit_robust_ridge(data.x[rows].numpy(), data.y[rows].numpy())

        out_of_fold = data.predict_out_of_fold(
            lambda fold: fit_on_rows(task.get_training_rows(fold))
        )
        return LearnerResult(
            data.create_corrector(fit_on_rows(np.arange(len(data.y)))), out_of_fold
        )

    def _fit_robust_ridge(self, x: np.ndarray, y: np.ndarray) -> Linear:
        if len(y) < 2:
            return Linear(torch.zeros(x.shape[1], dtype=torch.float64), torch.tensor(y.mean()))
        ridge = RidgeCV(PENALTIES).fit(x, y)
        for _ in range(REWEIGHTING_STEPS):
            errors = np.abs(y - ridge.predict(x))
            threshold = max(self.huber * float(np.median(errors)), 1e-9)
            ridge.fit(x, y, sample_weight=threshold / errors.clip(threshold))
        return Linear(torch.tensor(ridge.coef_), torch.tensor(ridge.intercept_))
