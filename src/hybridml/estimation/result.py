"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from hybridml.data.dataset import Dataset
from hybridml.data.windows import LagWindow
from hybridml.estimation.equations.estimates import Estimate
from hybridml.estimation.term_search.findings import TermFindings
from hybridml.evaluation.verdict import Gain, Refit, Verdict
from hybridml.learners.task import Task
from hybridml.model.hybrid_model import HybridModel
from hybridml.model.pipeline import Head


@dataclass
class TargetFit:
    """`out_of_fold` has a row for each training row that a fold scores, indexed as the dataset is.

    Its columns are `truth`, `hybrid` (whatever the verdict), and each baseline: `mechanism` (a
    constant if there is none), `refit`, and with feedback those of `evaluation.baselines`.
    """

    head: Head
    dataset: Dataset  # the rows that were trained on, in the order of `task`
    task: Task
    mechanism: np.ndarray  # (rows,): the equations without their learned terms
    out_of_fold: pd.DataFrame
    excluded: pd.Series  # why each other row was left out, by its position in the table
    refit: Refit | None = None
    bias_gain: float = 1.0  # of the baselines' running bias
    notes: list[str] = field(default_factory=list)
    curves: list[dict[str, float | None]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # from the learner, for the report
    # With `per_group`: `hybrid` and `mechanism` from each group's own values, leaving one row out.
    known_groups: pd.DataFrame | None = None


@dataclass
class FitResult:
    model: HybridModel
    dataset: Dataset  # with the fitted mechanism
    targets: list[TargetFit]
    verdict: Verdict
    constants: dict[str, Estimate]  # of the saved model
    mechanism_constants: dict[str, Estimate]  # without the learned terms, if the model applies any
    lags: list[LagWindow]  # that the search found and the model reads, the most useful first
    excluded: pd.Series  # why each row or cell was left out, by its position in the table
    notes: list[str]
    curves: list[dict[str, float | None]]
    wrong_term: TermFindings | None = None  # if the search names one

    @property
    def gain(self) -> Gain | None:
        return self.verdict.gain

    @property
    def sort_by(self) -> str | None:
        """The feature that the rows were sorted by, if the model sorts them."""
        task = self.targets[0].task
        sorts = any(getattr(part, "sorts_rows", False) for part in self.model.modules())
        return task.feature_names[task.sort_feature] if sorts else None
