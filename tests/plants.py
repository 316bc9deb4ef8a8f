"""Synthetic plant logs, and helpers to fit and score a soft sensor."""

import numpy as np
import pandas as pd
from helpers import fit_model

DELAY = 4
SENSOR = {
    "model": "linear",
    "data.mechanism": None,
    "data.features": ["a", "b"],
    "data.time": "t",
    "data.lags": 6,
    "data.delay": DELAY,
}
NUMBERS = ["prediction", "lower", "upper"]


def make_plant(rows=500, seed=0, lab_interval=1, drift=0.05, noise=0.05):
    """y = 10 + a three rows ago + b / 2, plus a random walk. `truth` has y on every row."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, rows + 3))
    y = 10 + a[:-3] + b[3:] / 2 + rng.normal(0, drift, rows).cumsum() + rng.normal(0, noise, rows)
    measured = np.where(np.arange(rows) % lab_interval == 0, y, np.nan)
    return pd.DataFrame({"t": np.arange(rows), "a": a[3:], "b": b[3:], "y": measured, "truth": y})


def add_dates(frame, step="10min"):
    return frame.assign(t=pd.Timestamp("2024-01-01") + frame["t"] * pd.Timedelta(step))


def fit_sensor(frame, overrides=None):
    return fit_model(frame, SENSOR | (overrides or {})).model


def compute_errors(outputs):
    return (outputs["prediction"] - outputs["truth"]).abs()


def compute_coverage(outputs):
    return outputs["truth"].between(outputs["lower"], outputs["upper"]).mean()
