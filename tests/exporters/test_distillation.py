import re
import runpy
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_mae, fit_model, make_curved_table, make_fast_overrides

from hybridml.errors import InputError
from hybridml.exporters.formats import export
from hybridml.exporters.languages import excel


@cache
def fit_forest():
    return fit_model(make_curved_table(240, noise=0.1), make_fast_overrides("trees")).model


def test_a_forest_is_copied_and_the_stated_error_and_interval_hold_on_new_rows():
    summary, rows = (
        export(fit_forest(), Path("model.py")),
        make_curved_table(4000, seed=1, noise=0.1),
    )
    copy, model_mae, formula = map(
        float, re.findall(r"(?:MAE is|against|model and) ([\d.]+)", summary)
    )
    actual = runpy.run_path("model.py")["answer"](**rows[["a", "b"]])
    assert model_mae <= copy < formula / 3 and "Accuracy lost" in Path("model.py").read_text()
    assert np.abs(actual["prediction"] - rows["y"]).mean() < 1.1 * copy
    assert model_mae == pytest.approx(compute_mae(fit_forest(), rows), rel=0.25)
    assert 0.87 < rows["y"].between(actual["lower"], actual["upper"]).mean() < 0.98


def test_a_copy_that_loses_the_gain_is_refused():
    frame = make_curved_table(100).assign(
        y=lambda f: 2 * f["a"] + 5 + np.random.default_rng(0).normal(size=100)
    )
    model = fit_model(frame, make_fast_overrides("trees") | {"always_correct": True}).model
    with pytest.raises(InputError, match="no longer clearly beats the formula"):
        export(model, Path("model.c"))
    assert not list(Path().iterdir())


def test_a_model_without_rows_for_distillation_is_refused():
    model = deepcopy(fit_forest())
    model.pipeline.heads[0].sample = None
    with pytest.raises(InputError, match="saved without training rows"):
        export(model, Path("model.c"))


def test_a_network_too_wide_for_a_sheet_is_distilled(monkeypatch):
    monkeypatch.setattr(excel, "MAX_COLUMNS", 200)
    monkeypatch.setattr(excel, "READY_ROWS", 4)
    monkeypatch.setattr(excel, "run_file", lambda *_: None)
    assert "distilled" in export(
        fit_model(make_curved_table(), make_fast_overrides("mlp", 100)).model, Path("model.xlsx")
    )


def test_a_copy_keeps_a_constraint():
    model = fit_model(make_curved_table(), make_fast_overrides("trees") | {"rising": ["b"]}).model
    assert "distilled" in export(model, Path("model.py"))
    a, b = np.meshgrid(np.linspace(0, 4, 9), np.linspace(-2, 6, 200))
    rises = np.diff(runpy.run_path("model.py")["predict"](a=a, b=b), axis=0)
    assert rises.min() > -1e-12 and rises.sum(0)[4] > 0.5
