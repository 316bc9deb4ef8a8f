import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn_metrics

from hybridml.evaluation.metrics import as_numbers, compute_scores, create_metrics


def make_predictions(scale=1.0):
    rng = np.random.default_rng(0)
    truth = rng.uniform(1, 2, 200)
    prediction, mechanism = truth * (1 + rng.normal(size=(2, 200)) * [[0.02], [0.06]])
    return [torch.tensor(x * scale) for x in (prediction, truth, mechanism)]


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_scores_match_scikit_learn_at_any_scale(scale):
    prediction, truth, mechanism = make_predictions()
    scores = compute_scores(*make_predictions(scale))
    assert scores["mae"] / scale == pytest.approx(
        sklearn_metrics.mean_absolute_error(truth, prediction)
    )
    assert scores["rmse"] / scale == pytest.approx(
        sklearn_metrics.root_mean_squared_error(truth, prediction)
    )
    assert scores["are"] == pytest.approx(
        100 * sklearn_metrics.mean_absolute_percentage_error(truth, prediction)
    )
    assert scores["mir"] == pytest.approx(compute_scores(prediction, truth, mechanism)["mir"])


def test_counts_and_mir_by_hand():
    truth = torch.full((4,), 100.0)
    scores = compute_scores(
        truth + torch.tensor([0.5, 0, 2, -7.5]), truth, truth + torch.tensor([0.5, 4.5, 15, 20])
    )
    assert (scores["err_lt_1pct"], scores["err_gt_5pct"]) == (2, 1)
    assert scores["mir"] == pytest.approx(100 * ((1 - 10 / 40) / 2 + (2 - 1) / (4 - 1) / 2))


def test_uneven_batches_give_the_whole_sets_scores():
    metrics = create_metrics()
    for batch in zip(*(x.split([1, 150, 49]) for x in make_predictions()), strict=True):
        metrics.update(*batch)
    assert as_numbers(metrics.compute()) == pytest.approx(compute_scores(*make_predictions()))


def test_a_true_zero_is_left_out_of_are_and_counts_as_a_miss_unless_exact():
    scores = compute_scores(torch.tensor([0.0, 1, 11]), torch.tensor([0.0, 0, 10]), None)
    assert (scores["are"], scores["err_lt_1pct"], scores["err_gt_5pct"]) == (
        pytest.approx(10),
        1,
        2,
    )
    assert compute_scores(torch.ones(2), torch.zeros(2), None)["are"] is None


@pytest.mark.parametrize("mechanism", [None, torch.ones(3), torch.full((3,), 1.001)])
def test_mir_is_undefined_with_nothing_to_improve(mechanism):
    assert compute_scores(torch.tensor([1, 1, 1.5]), torch.ones(3), mechanism)["mir"] is None
