"""The six scores of the RP-CATE paper, as torchmetrics.

They use float64 and no absolute epsilon, so they hold at any physical scale. A score that is
undefined is NaN, which `as_numbers` turns into None.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

METRIC_NAMES = ("mae", "rmse", "are", "err_lt_1pct", "err_gt_5pct", "mir")
Scores = dict[str, float | None]


def compute_relative_error(prediction: Tensor, truth: Tensor) -> Tensor:
    """|error / truth|. Where the truth is zero: 0 for an exact prediction, and otherwise inf."""
    return ((prediction - truth) / truth).abs().where(prediction != truth, 0)


class SummedMetric(Metric):
    """A score that is a function of sums over rows, and so is exact across batches."""

    full_state_update = False
    higher_is_better: bool | None = False
    term_count = 1
    sums: Tensor
    row_count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(self.term_count, dtype=torch.float64), "sum")
        self.add_state("row_count", torch.zeros((), dtype=torch.float64), "sum")

    def update(self, prediction: Tensor, truth: Tensor, mechanism: Tensor | None = None) -> None:
        """All three are (rows,), in the user's units. Only MIR needs the mechanism."""
        prediction, truth = prediction.double().flatten(), truth.double().flatten()
        baseline = truth * math.nan if mechanism is None else mechanism.double().flatten()
        terms = self.get_terms(prediction, truth, baseline)
        self.sums = self.sums + torch.stack([term.double().sum() for term in terms])
        self.row_count = self.row_count + len(truth)

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def compute(self) -> Tensor:
        return self.sums[0]


class MAE(SummedMetric):
    """mean |prediction − truth|"""

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        return [(prediction - truth).abs()]

    def compute(self) -> Tensor:
        return self.sums[0] / self.row_count


class RMSE(SummedMetric):
    """√mean (prediction − truth)²"""

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        return [(prediction - truth).square()]

    def compute(self) -> Tensor:
        return (self.sums[0] / self.row_count).sqrt()


class ARE(SummedMetric):
    """The mean relative error in percent, over the rows whose truth is not zero."""

    term_count = 2

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        return [compute_relative_error(prediction, truth).where(truth != 0, 0), truth != 0]

    def compute(self) -> Tensor:
        return 100 * self.sums[0] / self.sums[1]


class ErrBelow1Percent(SummedMetric):
    """#Err<1%: the rows with a relative error under 1%."""

    higher_is_better = True

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        return [compute_relative_error(prediction, truth) < 0.01]


class ErrAbove5Percent(SummedMetric):
    """#Err>5%: the rows with a relative error over 5%, or with no prediction."""

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        return [~(compute_relative_error(prediction, truth) <= 0.05)]


class MIR(SummedMetric):
    """The model improvement rate (Eq. 16), in percent.

    It averages the share of the mechanism's error that is removed, and the share of the
    mechanism's rows beyond 1% that come within 1%. It is undefined where either has nothing to
    improve: an exact mechanism, or one with every row within 1%.
    """

    higher_is_better = True
    term_count = 4

    def get_terms(self, prediction: Tensor, truth: Tensor, mechanism: Tensor) -> list[Tensor]:
        pair = (prediction, mechanism)
        return [(p - truth).abs() for p in pair] + [
            compute_relative_error(p, truth) < 0.01 for p in pair
        ]

    def compute(self) -> Tensor:
        error, mechanism_error, within, mechanism_within = self.sums
        gained_fraction = (within - mechanism_within) / (self.row_count - mechanism_within)
        rate = 50 * (1 - error / mechanism_error + gained_fraction)
        return rate.where(rate.isfinite(), math.nan)


def create_metrics() -> MetricCollection:
    """The six metrics of `METRIC_NAMES`, ready for `update` and for `self.log_dict`."""
    classes = (MAE, RMSE, ARE, ErrBelow1Percent, ErrAbove5Percent, MIR)
    metrics: dict[str, Metric | MetricCollection] = {
        name: metric() for name, metric in zip(METRIC_NAMES, classes, strict=True)
    }
    return MetricCollection(metrics, compute_groups=False)


def compute_scores(prediction: Tensor, truth: Tensor, mechanism: Tensor | None) -> Scores:
    """All six scores of one set of rows.

    Parameters
    ----------
    prediction, truth : Tensor of shape (rows,)
        In the user's units.
    mechanism : Tensor of shape (rows,), or None
        The formula's prediction. Only MIR needs it.

    Returns
    -------
    dict
        Each score by its name in `METRIC_NAMES`, or None where it is undefined.

    Examples
    --------
    >>> scores = compute_scores(torch.tensor([100.5, 96.0]), torch.tensor([100.0, 100.0]), None)
    >>> scores["mae"], scores["err_lt_1pct"], scores["mir"]
    (2.25, 1, None)
    """
    metrics = create_metrics()
    metrics.update(prediction, truth, mechanism)
    return as_numbers(metrics.compute())


def as_numbers(computed: Mapping[str, Tensor]) -> Scores:
    numbers = {name: float(computed[name]) for name in METRIC_NAMES}
    return {
        name: None if not math.isfinite(x) else int(x) if name.startswith("err_") else x
        for name, x in numbers.items()
    }
