"""Synthetic runs with a closed-form solution, and helpers for models of the user's equations."""

import numpy as np
import pandas as pd

import hybridml
from hybridml.config.presets import make_settings
from hybridml.estimation.holdout import evaluate
from hybridml.learners.task import Monitor
from hybridml.tables.table import Table

DECAY = "dc/dt = -k * c + u"
FAST_TERMS = {"model.units": 2, "members": 2, "model.ridge": 1, "always_correct": True}


def solve_decay(t, start, u, k=0.3):
    """The solution of `DECAY`."""
    return u / k + (start - u / k) * np.exp(-k * t)


def make_decay_runs(run_count=6, noise=0.01, seed=0):
    """15 rows for each run, with k = 0.3. The first row has no noise."""
    rng, frames = np.random.default_rng(seed), []
    for run in range(run_count):
        t = np.r_[0, np.sort(rng.uniform(0, 10, 14))]
        u, start = rng.uniform(0, 1), rng.uniform(4, 9)
        c = solve_decay(t, start, u) + (t > 0) * rng.normal(0, noise, 15)
        frames.append(pd.DataFrame({"run": f"r{run}", "t": t, "u": u, "c": c}))
    return pd.concat(frames, ignore_index=True)


def evaluate_formula(frame, mechanism, constants, **overrides):
    """Split, fit and test as `train` does. The default target is the column c."""
    data = {"data.target": "c", "data.mechanism": mechanism, "data.constants": constants}
    settings = make_settings(data | overrides)
    return evaluate(Table.from_frame(frame), settings, settings.data.target[0], Monitor())


def evaluate_balances(frame, mechanism=DECAY, constants=None, **overrides):
    constants = {"k": 1} if constants is None else constants
    overrides = {"data.time": "t", "data.group": "run"} | overrides
    return evaluate_formula(frame, mechanism, constants, **overrides)


def assert_all_paths_agree(model, frame, directory):
    """A reloaded model, chunks of 4 rows, and a stream that is resumed must all match `predict`."""
    expected = model.compute_outputs(Table.from_frame(frame))
    model.save(directory / "model")
    model = hybridml.load(directory / "model")
    session = model.create_session()
    chunks = (Table.from_frame(frame.iloc[k : k + 4]) for k in range(0, len(frame), 4))
    chunked = pd.concat(session.predict(chunk).outputs for chunk in chunks)
    stream, rows = model.stream(), []
    for index, row in enumerate(frame.to_dict("records")):
        if index == len(frame) // 2:
            stream.save(directory / "state.safetensors")
            stream = model.stream(directory / "state.safetensors")
        rows.append(stream.predict(row))
    for outputs in (chunked, pd.DataFrame(rows, frame.index)):
        pd.testing.assert_frame_equal(
            outputs, expected, check_dtype=False, check_like=True, rtol=1e-5, atol=1e-7
        )
    return expected
