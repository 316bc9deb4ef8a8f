"""The Gaussian process, against scikit-learn's and against known answers."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import add_default_overrides, compute_mae, fit_model, make_curved_table
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from hybridml.config.presets import make_settings
from hybridml.learners.base import make_learner
from hybridml.learners.gp import GpData
from hybridml.learners.task import Monitor
from hybridml.model.predictors import GaussianProcess
from hybridml.stats.matern import Kernel


@pytest.mark.parametrize("smoothness", [1, 3, 5])
def test_the_gp_matches_scikit_learn(smoothness):
    rng = np.random.default_rng(0)
    x, new_x = rng.normal(size=(2, 40, 3))
    y, lengths = np.sin(x[:, 0]) + x[:, 1], np.array([1.0, 2, 5])
    y -= y.mean()
    kernel = WhiteKernel(0.01 + 1e-6) + ConstantKernel(2.0001) * Matern(
        lengths + 1e-3, nu=smoothness / 2
    )
    reference = GaussianProcessRegressor(kernel, optimizer=None).fit(x, y)
    log_parameters = np.log([0.01, 2, 1, *lengths])
    rows = GpData(torch.tensor(x), torch.tensor(y), torch.full((40,), -1))

    model = make_learner(
        make_settings(add_default_overrides({"model": "gp", "model.smoothness": smoothness})).model
    )
    predictions = model.compute_posterior(rows, log_parameters, Monitor())(torch.tensor(new_x))[0]
    np.testing.assert_allclose(predictions, reference.predict(new_x), atol=1e-5)
    loss, gradient = Kernel(
        0.01 + 1e-6, 2.0001, lengths + 1e-3, smoothness
    ).compute_negative_log_likelihood(rows.x, rows.y, torch.zeros(40, 40).double())
    likelihood, expected_gradient = reference.log_marginal_likelihood(
        kernel.theta, eval_gradient=True
    )
    np.testing.assert_allclose(
        [loss, *np.delete(gradient, 2)], [-likelihood, *-expected_gradient], rtol=1e-4
    )


def test_the_gp_is_sparse_above_max_rows():
    model = fit_model(
        make_curved_table(1500), {"model.max_rows": 100, "model.tuning_rows": 100}
    ).model
    (predictor,) = (part for part in model.modules() if isinstance(part, GaussianProcess))
    assert len(predictor.centres) == 50
    assert compute_mae(model, make_curved_table(200, seed=1, noise=0)) < 0.01


def test_the_gp_fits_near_duplicate_rows():
    frame = make_curved_table(30, noise=0)
    assert compute_mae(fit_model(pd.concat([frame, frame + 1e-12, frame])).model, frame) < 0.01


@pytest.mark.parametrize("max_rows", [2000, 120], ids=["exact", "sparse"])
def test_group_effects_keep_each_batchs_offset_out_of_the_correction(max_rows):
    frame = make_curved_table(160).sort_values("a").assign(batch=np.arange(160) // 4)
    frame["y"] += np.random.default_rng(0).normal(0, 0.3, 40).repeat(4)
    overrides = {"data.group": "batch", "members": 2, "model.max_rows": max_rows}
    errors = [
        compute_mae(
            fit_model(frame, overrides | {"model.group_effects": is_enabled}).model,
            make_curved_table(seed=1, noise=0),
        )
        for is_enabled in (False, True)
    ]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("max_rows", [2000, 120], ids=["exact", "sparse"])
def test_a_robust_gp_resists_outliers(max_rows):
    frame = make_curved_table(160)
    frame.loc[::10, "y"] -= 1
    overrides = {"members": 1, "model.max_rows": max_rows}
    errors = [
        compute_mae(
            fit_model(frame, overrides | {"model.robust": is_enabled}).model,
            make_curved_table(seed=1, noise=0),
        )
        for is_enabled in (False, True)
    ]
    assert errors[1] < 0.5 * errors[0]
