"""Small synthetic tables, and helpers that fit models to them."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hybridml.config.presets import list_choices, make_settings
from hybridml.estimation.fit import create_dataset, fit
from hybridml.tables.table import Table

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = Path(os.environ.get("HYBRIDML_BENCHMARKS", ROOT.parent / "shared" / "data"))
needs_benchmarks = pytest.mark.skipif(
    not (BENCHMARKS / "tasks.json").is_file(), reason="HYBRIDML_BENCHMARKS has no benchmark data"
)
MODELS = [
    name for name in list_choices("model") if name not in ("learn", "none")
]  # those that correct a formula


def make_curved_table(rows=120, seed=0, noise=0.02):
    """y = 2a + 5, which the formula knows, plus a wave and a slope, which it does not."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(1, 3, (rows, 2)), columns=["a", "b"])
    missed = np.sin(2 * frame["a"]) + 0.5 * frame["b"]
    return frame.assign(y=2 * frame["a"] + 5 + missed + rng.normal(0, noise, rows))


def make_batch_table(seed, scatter=1e-3, count=20):
    """Five near-identical rows from each batch. The formula misses only each batch's noise."""
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(1, 3, (count, 2)).repeat(5, 0) + rng.normal(0, scatter, (5 * count, 2))
    noise = rng.normal(0, 0.5, count).repeat(5) + rng.normal(0, 0.02, 5 * count)
    return pd.DataFrame(inputs, columns=["a", "b"]).assign(y=lambda f: 2 * f["a"] + 5 + noise)


def make_fast_overrides(model, steps=40):
    """Settings under which any model fits in a moment, and is applied however poor it is."""
    overrides = {"model": model, "steps": steps, "w": 4, "members": 3, "always_correct": True}
    if model == "trees":
        overrides["model.trees"] = 60
    if model == "auto":
        overrides["model.candidates"] = dict.fromkeys(
            make_settings(add_default_overrides(overrides), allow_unused=True).model.candidates
        ) | {
            "small_gp": {"model": "gp"},
            "small_trees": {"model": "trees", "model.trees": 60},
            "small_mlp": {"model": "mlp", "steps": steps},
        }
    return overrides


def add_default_overrides(overrides):
    return {"data.target": "y", "data.mechanism": "2 * a + 5", **overrides}


def make_dataset(frame, overrides=None, function=None):
    settings = make_settings(add_default_overrides(overrides or {}), allow_unused=True)
    table = Table.from_frame(frame)
    return create_dataset(table, settings, "y", function)[0], settings


def fit_model(frame, overrides=None, function=None):
    return fit(*make_dataset(frame, {"model": "gp", **(overrides or {})}, function))


def compute_mae(model, frame):
    return (model.predict(frame)["prediction"] - frame["y"]).abs().mean()


def read_metrics(directory):
    return json.loads((Path(directory) / "metrics.json").read_text())


def get_out_of_fold(result):
    """The hybrid's predictions (rows,) in the order of the task; NaN where no fold scores a row."""
    (target,) = result.targets
    return target.out_of_fold["hybrid"].reindex(target.dataset.positions).to_numpy()


def instantiate_unit(path):
    """The FMU as FMPy validates and loads it, and its value references by name."""
    fmpy = pytest.importorskip("fmpy")
    description = fmpy.read_model_description(path, validate=True)
    unit = fmpy.instantiate_fmu(fmpy.extract(path, Path("unit").resolve()), description)
    return unit, {x.name: x.valueReference for x in description.modelVariables}
