"""Trees as tensors, against the libraries that trained them."""

import numpy as np
import pytest
import torch
from helpers import compute_mae, fit_model, get_out_of_fold, make_curved_table

from hybridml.errors import InputError
from hybridml.learners.tree_trainers import BoostedTreesTrainer, ExtraTreesTrainer, TreeTrainingTask


@pytest.mark.parametrize("create_trainer", [BoostedTreesTrainer, ExtraTreesTrainer])
@pytest.mark.parametrize("rows", [50, 8000], ids=["portable", "compiled"])
def test_trees_as_tensors_predict_as_their_library(create_trainer, rows):
    x = np.random.default_rng(0).normal(size=(8000, 3)).astype(np.float32)
    unconstrained = np.zeros(3, bool)
    tree_task = TreeTrainingTask(
        x, np.sin(x[:, 0]) * x[:, 1], unconstrained, unconstrained, {}, 0, lambda: None
    )
    trees = create_trainer(tree_task, np.arange(300))
    actual = trees.train_forest(40)(torch.tensor(x[:rows]).double())[0]
    np.testing.assert_allclose(
        actual, trees.estimator.predict(x[:rows]) + trees.intercept, atol=1e-5
    )


def fit_with_options(**options):
    overrides = {"model": "trees", "model.trees": 10, "members": 2, "model.options": options}
    return fit_model(make_curved_table(), overrides)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_leafs": 4}, "no option 'num_leafs'; did you mean num_leaf"),
        ({"zero_as_missing": True}, "zero_as_missing cannot be set"),
        ({"linear_tree": True}, "linear_tree cannot be set"),
        ({"linear_trees": True}, "linear_trees cannot be set"),
        ({"n_estimators": 5}, "set model.trees"),
        ({"early_stopping": 5}, "the other folds"),
        ({"reg_sqrt": True}, "not the plain sum"),
        ({"boosting": "rf"}, "not the plain sum"),
    ],
)
def test_an_option_that_would_be_skipped_or_stored_wrongly_is_refused(options, cause):
    with pytest.raises(InputError, match=f"^model.options: .*{cause}"):
        fit_with_options(**options)


def test_an_option_takes_effect_under_its_alias():
    by_alias = get_out_of_fold(fit_with_options(eta=0.5))
    assert np.array_equal(by_alias, get_out_of_fold(fit_with_options(learning_rate=0.5)))
    assert not np.array_equal(by_alias, get_out_of_fold(fit_with_options()))


def test_a_lone_fold_in_time_is_scored_with_all_its_trees():
    frame = make_curved_table().assign(year=np.arange(120) // 60)
    overrides = {"model": "trees", "model.trees": 100, "data.time": "year"}
    fit = fit_model(frame, overrides | {"data.features": ["a", "b"]})
    (target,) = fit.targets
    assert target.task.members == 1
    assert (target.out_of_fold["hybrid"] - target.out_of_fold["truth"]).abs().mean() < 0.15


def test_pairs_let_trees_find_a_ratio():
    def make_ratio_table(seed):
        frame = make_curved_table(150, seed).assign(b=lambda f: f["a"] * f["b"] ** 0.2)
        return frame.assign(y=2 * frame["a"] + 5 + 10 * frame["b"] / frame["a"])

    common = {"model": "trees", "model.method": "extra", "model.trees": 20, "members": 1}
    common["model.logarithms"] = "all"
    plain, paired = (
        fit_model(make_ratio_table(0), common | {"model.pairs": on}).model for on in (False, True)
    )
    assert compute_mae(paired, make_ratio_table(1)) < 0.3 * compute_mae(plain, make_ratio_table(1))
