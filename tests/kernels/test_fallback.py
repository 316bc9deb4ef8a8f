"""Training and prediction when a kernel fails to compile."""

from importlib import import_module

import numpy as np
import pytest
import torch

from hybridml import HybridRegressor
from hybridml.kernels import dispatch, search
from hybridml.kernels.jit import jit_entry_point
from hybridml.kernels.scan import run_sigmoid_scan, run_sigmoid_scan_portable
from hybridml.model import predictors

X = np.random.default_rng(0).uniform(1, 3, (60, 2))
Y = np.sin(2 * X[:, 0]) + X[:, 1]
X_LARGE = np.tile(X, (50, 1))  # more than one chunk
OPTIONS = {"steps": 150, "members": 2, "always_correct": True}


@pytest.fixture
def break_kernel(monkeypatch):
    """Replaces a kernel by a function that numba cannot compile."""
    monkeypatch.setattr(dispatch, "_failures", [])

    def replace_kernel(module_name, function_name):
        module = import_module(f"hybridml.kernels.compiled.{module_name}")
        monkeypatch.setattr(module, function_name, jit_entry_point(lambda *arguments: object()))
        return pytest.warns(UserWarning, match=f"the kernel {function_name} failed to compile")

    return replace_kernel


def test_training_falls_back_to_autograd(break_kernel):
    expected = HybridRegressor("ann", options=OPTIONS).fit(X, Y).predict(X)
    with break_kernel("descent", "run_optimizer_steps") as warnings:
        actual = HybridRegressor("ann", options=OPTIONS).fit(X, Y).predict(X)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert sum("failed to compile" in str(warning.message) for warning in warnings) == 1


@pytest.mark.parametrize("function_name", ["run_forward_pass", "run_backward_pass"])
def test_an_operation_falls_back_to_its_portable_form(break_kernel, function_name):
    drive, weight = torch.randn(2, 3, 9), torch.randn(2, 3, 3, requires_grad=True)
    expected = torch.autograd.grad(run_sigmoid_scan_portable(drive, weight).sum(), weight)
    with break_kernel("passes", function_name):
        actual = torch.autograd.grad(run_sigmoid_scan(drive, weight).sum(), weight)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "options", "kernel"),
    [
        ("rpcate", OPTIONS, ("prediction", "predict_rows")),
        ("ann", OPTIONS, ("prediction", "predict_rows")),
        ("trees", {"model.trees": 10, "always_correct": True}, ("trees", "traverse_trees")),
    ],
)
def test_bulk_prediction_falls_back_to_torch(break_kernel, monkeypatch, model, options, kernel):
    estimator = HybridRegressor(model, options=options).fit(X, Y)
    expected = estimator.predict(X_LARGE)
    monkeypatch.setattr(predictors, "MIN_COMPILED_PRODUCTS", 0)
    monkeypatch.setattr(search, "MIN_COMPILED_VISITS", 0)
    with break_kernel(*kernel):
        np.testing.assert_allclose(estimator.predict(X_LARGE), expected, atol=1e-5)
